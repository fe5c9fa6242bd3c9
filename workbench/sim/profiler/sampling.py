"""Counting a launch's accesses from a sample of its blocks and loop iterations.

Every loop becomes an array axis, so each statement is visited once. A small launch is counted in full.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from math import inf, prod
from typing import Any, NamedTuple

import numpy as np

from workbench import ir
from workbench.ir import Buffer, Expr, Role, Var
from workbench.sim.lanes import Mask, Value, both, of_active
from workbench.sim.launch import Launch, Site
from workbench.sim.profiler.address_interpreter import AddressInterpreter, kind_of, may_pair
from workbench.sim.profiler.address_slice import address_slice, is_memory
from workbench.sim.profiler.counters import count_access, count_block_transfer
from workbench.sim.profiler.uneven_loops import blocks_by_work, sample_trips, uneven_loops
from workbench.sim.profiler.unrolling import merged_loads, unrolled_size
from workbench.sim.ranges import range_of_terms, terms_of
from workbench.targets import BLOCK_AXES, WARP

LANES_FOR_ALL = 2**19  # how many addresses are looked at, over all the accesses of a launch
LANES_FOR_ONE = 2**15  # and the least that one access gets
_MOST_POSITIONS = 2**20  # of one loop
_LANES_STEPPED, _MOST_STEPPED = 2**13, 2048  # for a loop with an early exit, whose iterations run one by one
_MOST_AXES = 24  # NumPy broadcasts no more than 32

Axis = Site | str  # a loop, or a block axis


def sample_positions(extent: int, count: int, tail: int = 0) -> tuple[Value, Value]:
    """Sample `count` positions of range(extent), and weight each by how many positions it represents.

    The ends have weight 1, since edges and tails differ. The rest are an odd step apart, so that they
    meet every alignment. The last `tail` positions are added, each with weight 1.
    """
    if tail := min(tail, max(extent - count, 0)):
        positions, shares = sample_positions(extent - tail, count)
        return np.append(positions, np.arange(extent - tail, extent)), np.append(shares, np.ones(tail))
    if extent <= count:
        return np.arange(extent), np.ones(extent)
    first, last = [0] * (count > 3), [extent - 1] * (count > 1)
    inner, span = count - len(first + last), extent - len(first + last)
    step = (span // inner - 1) | 1
    start = len(first) + (span - 1 - step * (inner - 1)) // 2
    weights = [1] * len(first) + [span // inner + (i < span % inner) for i in range(inner)] + [1] * len(last)
    return np.array([*first, *range(start, start + step * inner, step), *last]), np.array(weights, float)


def _dependences(launch: Launch) -> Iterator[set[Axis]]:
    """For each address and condition, the axes that it varies along."""
    sliced = address_slice(launch)
    varies: dict[Var | Buffer, set[Axis]] = defaultdict(set)
    masks: dict[Site, set[Axis]] = {}

    def axes_of(roots: list[Expr]) -> set[Axis]:
        axes: set[Axis] = set()
        for root in roots:
            if any(var.role is Role.GPU and var.name in BLOCK_AXES for var in root.variables):
                axes.update(BLOCK_AXES)  # blocks lie along one array axis
            axes.update(*(varies[name] for name in root.variables | root.buffers))
        return axes

    for site in launch.sites:
        outer = masks[site.around[-1]] if site.around else set()
        roots = ir.expressions(site.statement) if site in sliced.sites else sliced.parts[site]
        axes = masks[site] = outer | axes_of(roots)
        if site.loop_variable is not None:
            varies[site.loop_variable] = {site} | axes_of(roots)
            if axes_of(roots) or any(var.name.startswith("threadIdx") for r in roots for var in r.variables):
                axes.add(site)
        elif isinstance(site.statement, ir.Let):
            varies[site.statement.var] = axes_of(roots)
        elif site in sliced.sites:
            varies[site.accesses[-1].element.buffer] |= axes
        if roots:
            yield axes


def plan_samples(launch: Launch) -> dict[Axis, int]:
    """How many positions to sample along each block axis and loop, so that no array grows too large."""
    counts: dict[Axis, int] = dict(zip(BLOCK_AXES, launch.grid))
    # A loop that no address varies along is thinned by nothing else, and data may make it very long.
    counts |= {
        site: min(site.trips, _MOST_POSITIONS) for site in launch.sites if site.loop_variable is not None
    }
    accesses = sum(is_memory(access.element.buffer) for site in launch.sites for access in site.accesses)
    room = max(LANES_FOR_ALL // max(accesses, 1), LANES_FOR_ONE) // (launch.warps * WARP)
    if stepped := [site for site in launch.sites if site.until is not None]:
        counts |= dict.fromkeys(stepped, 1)
        room = max(min(room, _LANES_STEPPED // (launch.warps * WARP)), 4)
    for axes in dict.fromkeys(map(frozenset, [BLOCK_AXES, *_dependences(launch)])):
        thin_out(counts, axes, room)
    return counts


def thin_out(counts: dict[Any, int], axes: Collection[Any], room: int) -> None:
    """Lower the `counts` of some axes, the longest first, until their product is about `room` at most."""
    order = {axis: position for position, axis in enumerate(counts)}
    while (lanes := prod(counts[axis] for axis in axes)) > room:
        longest = max(axes, key=lambda axis: (counts[axis], order[axis]))
        if counts[longest] <= 4 and lanes <= 4 * room:
            break
        fewer = 2 ** ((counts[longest] - 3).bit_length() - 1) + 2  # both ends, and a power of two
        counts[longest] = fewer if counts[longest] > 4 else (counts[longest] + 1) // 2


class Stretch(NamedTuple):
    """Blocks that follow one another along an axis, and behave alike."""

    start: int
    length: int
    is_main: bool = True  # whether its blocks do the most; the other stretches get only a few samples


def _sample_stretches(stretches: Sequence[Stretch], count: int) -> tuple[Value, Value]:
    parts = [sample_positions(one.length, count if one.is_main else min(count, 4)) for one in stretches]
    positions = [one.start + places for one, (places, _) in zip(stretches, parts)]
    return np.concatenate(positions), np.concatenate([weights for _, weights in parts])


def sample_blocks(
    grid: tuple[int, ...], counts: Mapping[Any, int], stretches: Mapping[str, Sequence[Stretch]] | None = None
) -> tuple[Value, Value]:
    """The numbers and the weights of a sample of blocks, with `counts` positions along each block axis."""
    x, y, z = (
        _sample_stretches((stretches or {}).get(axis, [Stretch(0, extent)]), counts[axis])
        for axis, extent in zip(BLOCK_AXES, grid)
    )
    blocks = np.ravel_multi_index(np.ix_(x[0], y[0], z[0]), grid, order="F").ravel()
    return blocks, np.multiply.outer(np.outer(x[1], y[1]), z[1]).ravel()


def _live_trips(loop: Site, trips: int, tail: int) -> int:
    """How many iterations come before a guard fails in every thread, as after a split by a large factor."""
    counter, ends = loop.loop_variable, []
    assert counter is not None
    guards = [site for site in loop.inside() if isinstance(site.statement, ir.If)]
    for site in guards:
        for part in ir.conjuncts(ir.expressions(site.statement)[0]):
            if isinstance(part, ir.Apply) and part.op in ("lt", "le") and part.args[0].dtype is ir.INDEX:
                terms = terms_of(site.expanded(part.args[0] - part.args[1]))
                stride, least = terms.get(counter, 0), range_of_terms(terms, site.ranges)[0]
                if stride > 0 and -inf < least < 0:
                    ends.append(int(-least - (part.op == "lt")) // stride + 1)
    # The last iteration and the `tail` are sampled anyway.
    return max((end for end in ends if end < trips - max(tail, 1)), default=trips)


class SamplingProfiler(AddressInterpreter):
    """Profiles a launch in its constructor. Counts are scaled to the whole; `exact` if all of it ran."""

    def __init__(self, launch: Launch, values: Mapping[str, Any]) -> None:
        self.counts = plan_samples(launch)
        blocks, weights = sample_blocks(launch.grid, self.counts)
        blocks, weights = blocks_by_work(launch, values, len(blocks)) or (blocks, weights)
        super().__init__(launch, blocks, values)
        self.block_weights = weights
        self.weights = [weights]  # the blocks', and then each loop's
        self.exact = len(blocks) == launch.blocks
        self.accesses: dict[tuple[Site, ir.Access], Counter[str]] = defaultdict(Counter)
        self.warps: dict[Site, float] = defaultdict(float)  # how often a warp runs each statement
        self.threads: dict[Site, float] = defaultdict(float)
        self.split_warps: dict[Site, float] = defaultdict(float)  # how often a branch splits a warp
        # Where loops differ in length: the statements that each sampled warp runs, by (warp, block).
        self.uneven = set(uneven_loops(launch))
        is_uneven = self.uneven or any(site.until is not None for site in launch.sites)
        self.work = np.ones((launch.warps, len(blocks))) if is_uneven else None
        self.cache: dict[Any, Any] = {}  # what analyses have worked out from these counts
        self.run()

    def batches_for(self, loop: Site, trips: Value, mask: Mask) -> Iterator[Value]:
        if loop.until is not None:
            return self._one_by_one(int(np.max(np.where(mask, trips, 0))))
        if loop in self.uneven and trips.ndim and self.axes < _MOST_AXES:
            [running] = of_active(mask, trips)
            if running.max() > self.counts[loop] > 1 and running.min() < running.max():
                self.exact = False
                return self._weighted(*sample_trips(running, self.counts[loop]))
        return super().batches_for(loop, trips, mask)

    def _one_by_one(self, trips: int) -> Iterator[Value]:
        """Threads that are still running after very many iterations are taken to run to the limit."""
        yield from map(np.int64, range(min(trips, _MOST_STEPPED)))
        if trips > _MOST_STEPPED:
            self.exact = False
            yield from self._weighted(np.array([_MOST_STEPPED]), np.array([trips - _MOST_STEPPED], float))

    def _weighted(self, steps: Value, weights: Value) -> Iterator[Value]:
        outer = self.weights
        self.weights = [*outer, weights] if len(steps) > 1 else [outer[0] * weights.sum(), *outer[1:]]
        try:
            yield steps if len(steps) > 1 else steps[0]
        finally:
            self.weights = outer

    def batches(self, loop: Site, trips: int) -> Iterator[Value]:
        # A loop that copies ahead stops copying some iterations before its end.
        waits = [site.statement for site in loop.inside() if isinstance(site.statement, ir.WaitCopies)]
        tail = max((wait.pending for wait in waits), default=0)
        count = self.counts[loop] if self.axes < _MOST_AXES else 1
        live = _live_trips(loop, trips, tail) if 1 < count < trips else trips
        steps, weights = sample_positions(live, count, tail)
        if live < trips:  # the rest fail a guard, so one stands for them all
            steps, weights = np.append(steps, trips - 1), np.append(weights, trips - live)
        self.exact &= len(steps) == trips
        return self._weighted(steps, weights)

    def total(self, counts: Value) -> float:
        """Extrapolate sampled counts, over the axes (..., warp, block), to a total for the whole launch."""
        counts = counts.sum(-2, dtype=float)
        for weights in self.weights:
            if counts.ndim and counts.shape[-1] > 1:
                counts = counts @ weights
            else:
                counts = (counts[..., 0] if counts.ndim else counts) * weights.sum()
        return float(counts)

    def _by_warp(self, counts: Value) -> Value:
        """Like `total`, for each warp of each sampled block."""
        counts = np.moveaxis(counts.astype(float), (-2, -1), (0, 1))
        for weights in self.weights[1:]:
            is_spread = counts.ndim > 2 and counts.shape[-1] > 1
            counts = (
                counts @ weights
                if is_spread
                else (counts[..., 0] if counts.ndim > 2 else counts) * weights.sum()
            )
        return counts * self.weights[0] / self.block_weights

    def run_body(self, body: list[Site], mask: Mask, counter: Any = None) -> None:
        if body and mask is not False:
            active = self.group.to_warps(mask, False).sum(-2)
            warps, threads = self.total(active > 0), self.total(active)
            for site in body:
                self.warps[site] += warps
                self.threads[site] += threads
            if self.work is not None:
                self.work += self._by_warp(active > 0) * unrolled_size(
                    [site for site in body if not site.bodies]
                )
            super().run_body(body, mask, counter)

    def branch(self, site: Site, holds: Value, mask: Mask) -> None:
        if holds.ndim:
            sides = [self.group.to_warps(both(mask, side), False).any(-2) for side in (holds, ~holds)]
            self.split_warps[site] += self.total(sides[0] & sides[1])
        super().branch(site, holds, mask)

    def _count(self, site: Site, access: ir.Access, offset: Value, mask: Mask) -> dict[str, float]:
        buffer = access.element.buffer
        addresses, width = self.addresses(buffer, offset), access.lanes * buffer.dtype.itemsize
        counts = count_access(
            self.group,
            buffer.scope,
            addresses,
            width,
            mask,
            may_pair(site, access),
            kind_of(site, access) == "atomic",
        )
        return {name: self.total(count) for name, count in counts.items()}

    def _at_hottest_cell(self, offset: Value, mask: Mask) -> float:
        """The updates of the cell that most sampled threads meet at. 0 if that is one block's alone."""
        cells, active = np.broadcast_arrays(self.group.to_warps(offset), self.group.to_warps(mask, False))
        values, counts = np.unique(cells[active], return_counts=True)
        if not len(values):
            return 0
        hits = (active & (cells == values[counts.argmax()])).sum(-2)
        return self.total(hits) if hits.reshape(-1, hits.shape[-1]).any(0).sum() > 1 or self.exact else 0

    def _bytes_by_async_unit(self, site: Site, access: ir.Access, mask: Mask) -> tuple[Value, Value] | None:
        """The rows that a bulk copy or a `wgmma` moves for each thread, and the bytes of one."""
        itemsize = access.element.dtype.itemsize
        match site.statement:
            case ir.TensorCopy(tile, box=box) if access.element is tile:
                return prod(box[:-1]), box[-1] * itemsize
            case ir.TensorCopy(_, cell, view, origin, box) if access.element is cell:
                starts = (self.decide(site, index, mask) for index in origin)
                sizes = (ir.evaluate_size(extent, self.launch.sizes) for extent in view.shape)
                sides = [
                    np.clip(i + n, 0, size) - np.clip(i, 0, size) for i, n, size in zip(starts, box, sizes)
                ]
                return prod(sides[:-1]), sides[-1] * itemsize
            case ir.WarpgroupMultiply(mma, a=a):  # the four warps share their reads of b
                rows, columns, depth = mma.shape
                return (rows if access.element is a else columns / mma.warps) / WARP, depth * itemsize
        return None

    def on_access(self, site: Site, access: ir.Access, offset: Value, mask: Mask) -> None:
        if mask is False:
            return
        if (moved := self._bytes_by_async_unit(site, access, mask)) is not None:
            counts = count_block_transfer(self.group, access.element.buffer.scope, *moved, mask)
            return self.accesses[site, access].update({name: self.total(n) for name, n in counts.items()})
        counts = self._count(site, access, offset, mask)
        if kind_of(site, access) == "atomic" and access.element.buffer.scope is ir.Scope.GLOBAL:
            counts["hottest"] = self._at_hottest_cell(offset, mask)
        if (lanes := merged_loads(site, access)) > 1:
            wide = self._count(site, access._replace(lanes=lanes), offset // lanes * lanes, mask)
            counts |= {f"merged {name}": count / lanes for name, count in wide.items()}
        self.accesses[site, access].update(counts)
