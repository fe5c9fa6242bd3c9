"""The machine that computes a kernel's results, and stops at the first fault."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from workbench import ir
from workbench.ir import Buffer, Checked, Element, Expr, Shuffle
from workbench.sim import warp_instructions
from workbench.sim.interpreter.base import Datum, Evaluation, Machine, merged
from workbench.sim.interpreter.expressions import Recipe, in_range
from workbench.sim.interpreter.loop_batching import as_fold, spread_of
from workbench.sim.lanes import LAUNCH_AXES, Group, Mask, Value, both, settled
from workbench.sim.launch import Site
from workbench.sim.sanitizer.memory import Memory
from workbench.targets import WARP
from workbench.wording import shortened

_LONG_ROW = 512  # from this many elements on, a Python loop over rows beats ufunc.accumulate


@dataclass
class _Transfer:
    """An asynchronous copy that has not landed in all its threads."""

    site: Site
    buffer: Buffer
    offset: Value
    datum: Datum
    mask: Mask
    group: Value  # how many groups each thread had committed before it


class Checker(Machine):
    def __init__(
        self,
        group: Group,
        scalars: Mapping[str, Value],
        memory: Memory,
        room: int,
        advance: Callable[[int], None],
    ) -> None:
        """`room` is how many lanes each thread may become. `advance` is told of the statements run."""
        super().__init__(group, scalars)
        self.memory, self.room, self.advance = memory, room, advance
        self.transfers: list[_Transfer] = []
        self.committed = np.int64(0)
        memory.begin(group)

    def recipe(self, site: Site, root: Expr) -> Recipe:
        return Recipe(root, site.ranges if self.launch.function.index_bits == 32 else None)

    def batches(self, loop: Site, trips: int) -> Iterator[Value]:
        copies = prod(len(steps) for _, steps in self.spread)
        spread = spread_of(loop) if trips > 1 and self.room >= 2 * copies else None
        width = max(self.room // (copies * spread.cost), 1) if spread else 1
        work = self.group.size * copies * sum(not site.bodies for site in loop.bodies[0])
        for first in range(0, trips, width):
            count = min(width, trips - first)
            yield np.arange(first, first + count) if count > 1 else np.int64(first)
            self.advance(work * count)

    def allocate(self, buffer: Buffer) -> None:
        self.memory.allocate(buffer, self.axes)

    def fetch(self, site: Site, buffer: Buffer, offset: Value) -> Datum:
        return self.memory.fetch(site, buffer, offset)

    def decide(self, site: Site, root: Expr, mask: Mask) -> Value:
        value, poison = self.evaluate(site, root, mask)
        self.memory.check_poison(site, poison, mask, "a condition" if root.dtype is ir.BOOL else "an index")
        return value

    def shuffle(self, site: Site, datum: Datum, distance: Value) -> Datum:
        value = warp_instructions.shuffle(self.group, datum.value, distance)
        if self.memory.written is None or (datum.poison is None and self.launch.threads % WARP == 0):
            return Datum(value)
        poison = np.int64(0) if datum.poison is None else datum.poison
        return Datum(
            value, warp_instructions.shuffle(self.group, poison, distance, self.memory.origin(site, None))
        )

    def watch(self, site: Site, node: Expr, done: Evaluation, mask: Mask) -> None:
        recipe, known, poison = done
        if poison and isinstance(node, Element | Checked):
            self.memory.check_poison(site, poison.get(node.operands[0]), mask, "an index")
        if isinstance(node, Element):
            self.memory.check_read(site, node.buffer, known[node.indices[0]], mask)
        elif isinstance(node, Shuffle):
            self._check_whole_warps(site, mask, "a shuffle", absent=True)
        elif isinstance(node, Checked):
            self._check_index(site, node, known[node.value], known[node.extent], mask)
        if node in recipe.risky:
            self._check_fits(site, node, known[node], mask)

    def _check_index(self, site: Site, node: Checked, value: Value, extent: Value, mask: Mask) -> None:
        if (outside := both(mask, ~in_range(node, value, extent))) is not False:
            thread, index, size = self.group.first(outside, value, extent)
            reason = f"index {index} is out of range for a dimension of {node.tensor!r} with {size} elements"
            details = {"buffer": node.tensor, "element": (index,), "threads": (thread,)}
            raise self.memory.fault("index", f"{reason}, in {thread}", site, **details)

    def _check_fits(self, site: Site, node: Expr, value: Value, mask: Mask) -> None:
        if (wide := both(mask, (value < ir.INT32.lowest) | (value > ir.INT32.highest))) is False:
            return
        thread, number = self.group.first(wide, value)
        part = site.expanded(node)
        indexed = (
            touch.element.buffer.name
            for later in self.launch.sites[site.number :]
            for touch in later.touches
            if part in ir.postorder(later.expanded(touch.element.offset))
        )
        buffer = next(indexed, None)
        what = f"`{shortened(str(node), 60)}`" + (f", in an index of {buffer}," if buffer else "")
        reason = f"32-bit overflow: {what} reaches {number:,} in {thread}"
        raise self.memory.fault("overflow", reason, site, buffer=buffer, element=(number,), threads=(thread,))

    def store(self, site: Site, store: ir.Store, mask: Mask) -> None:
        folded = [
            -LAUNCH_AXES - 1 - depth
            for depth, (loop, _) in enumerate(self.spread)
            if site in loop.cache["spread"].folds
        ]
        large = mask is True and self.group.size >= _LONG_ROW and store.target.buffer.scope is ir.Scope.LOCAL
        if (folded or large) and (fold := as_fold(store)):
            self._fold(site, store.target, *fold, folded, mask)
        else:
            datum = self.evaluate(site, store.value, mask)
            self.memory.write(site, store.target.buffer, self.offset(site, store.target, mask), datum, mask)

    def _fold(self, site: Site, target: Element, op: str, term: Expr, axes: list[int], mask: Mask) -> None:
        """`target = op(target, term)` for all the iterations along `axes`, in their order."""
        combine: Any = ir.OPERATORS[op].numpy
        terms, poison = self.evaluate(site, term, mask)
        offset = _collapsed(self.offset(site, target, mask), axes, np.max)
        if mask is not True:
            identity = {"add": -0.0, "mul": 1, "min": target.dtype.highest, "max": target.dtype.lowest}[op]
            terms = np.where(mask, terms, target.dtype.numpy.type(identity))
            poison = None if poison is None else np.where(mask, poison, 0)
            mask = settled(_collapsed(mask, axes, np.any))
        rows = self._rows(terms, axes)
        long = len(rows) == 1 or rows[0].size >= _LONG_ROW
        if (
            long
            and poison is None
            and (cells := self.memory.registers(target.buffer, offset, rows[0])) is not None
        ):
            for row in rows:
                combine(cells, row, out=cells)
            return
        self.memory.check_read(site, target.buffer, offset, mask)
        total, earlier = self.memory.fetch(site, target.buffer, offset)
        total = combine(total, rows[0])
        if long:
            for row in rows[1:]:
                combine(total, row, out=total)
        else:
            rest = np.broadcast_to(rows[1:], (len(rows) - 1, *total.shape))
            total = combine.accumulate(np.concatenate([total[None], rest]), dtype=total.dtype)[-1]
        poison = merged(earlier, None if poison is None else _collapsed(poison, axes, np.max))
        self.memory.write(site, target.buffer, offset, Datum(total, poison), mask)

    def _rows(self, terms: Value, axes: list[int]) -> Value:
        """The terms along one new first axis, in the order that the loops of `axes` would meet them."""
        if not axes:
            return terms[None]
        whole = [1] * (self.axes - terms.ndim) + list(terms.shape)
        row = whole.copy()
        for axis in axes:
            whole[axis], row[axis] = len(self.spread[-axis - LAUNCH_AXES - 1][1]), 1
        return np.moveaxis(np.broadcast_to(terms, whole), axes, range(len(axes))).reshape(-1, *row)

    def perform(self, site: Site, mask: Mask) -> None:
        match site.statement:
            case ir.Barrier():
                self._barrier(site, mask)
            case ir.Copy(target, source, lanes, asynchronous):
                datum = self._read_wide(site, source, lanes, mask)
                offset = self._wide_offset(site, target, lanes, mask)
                if asynchronous:
                    self.memory.send(site, target.buffer, offset, mask)
                    self.transfers.append(_Transfer(site, target.buffer, offset, datum, mask, self.committed))
                else:
                    self.memory.write(site, target.buffer, offset, datum, mask)
            case ir.CommitCopies():
                self.committed = self.committed + mask
            case ir.WaitCopies(pending):
                for copy in self.transfers:
                    landing = both(both(copy.mask, mask), copy.group < self.committed - pending)
                    if landing is not False:
                        self.memory.land(copy.site, copy.buffer, copy.offset, copy.datum, landing)
                        copy.mask = both(copy.mask, np.logical_not(landing))
                self.transfers = [copy for copy in self.transfers if copy.mask is not False]
            case ir.LoadMatrix(target, source, count, transposed):
                self._check_whole_warps(site, mask, "ldmatrix")
                rows = self._read_wide(site, source, 8, both(mask, self.row_lanes(count)))
                parts = [
                    None
                    if part is None
                    else warp_instructions.load_matrices(self.group, part, count, transposed)
                    for part in rows
                ]
                offset = self.widened(self.offset(site, target, mask), 2 * count)
                self.memory.write(site, target.buffer, offset, Datum(*parts), mask)
            case ir.MatrixMultiply() as multiply:
                self._multiply(site, multiply, mask)

    def _wide_offset(
        self, site: Site, element: Element, lanes: int, mask: Mask, aligned: bool = True
    ) -> Value:
        offset = self.offset(site, element, mask)
        if aligned:
            self.memory.check_aligned(site, element.buffer, offset, lanes, mask)
        return self.widened(offset, lanes)

    def _read_wide(self, site: Site, element: Element, lanes: int, mask: Mask, aligned: bool = True) -> Datum:
        offset = self._wide_offset(site, element, lanes, mask, aligned)
        self.memory.check_read(site, element.buffer, offset, mask)
        return self.memory.fetch(site, element.buffer, offset)

    def _multiply(self, site: Site, multiply: ir.MatrixMultiply, mask: Mask) -> None:
        self._check_whole_warps(site, mask, "mma")
        operands = (multiply.a, 8), (multiply.b, 4), (multiply.accumulator, 4)
        a, b, total = (self._read_wide(site, element, lanes, mask, False) for element, lanes in operands)
        product = warp_instructions.multiply(
            self.group, a.value.astype(np.float32), b.value.astype(np.float32)
        )
        poison = None
        if a.poison is not None or b.poison is not None:
            taints = [np.zeros(x.value.shape, np.int64) if x.poison is None else x.poison for x in (a, b)]
            poison = warp_instructions.multiply(self.group, taints[0], taints[1], _poison_of_product)
        offset = self._wide_offset(site, multiply.accumulator, 4, mask, False)
        result = Datum(total.value + product, merged(total.poison, poison))
        self.memory.write(site, multiply.accumulator.buffer, offset, result, mask)

    def _barrier(self, site: Site, mask: Mask) -> None:
        if mask is not True:
            everyone = np.broadcast_to(mask, self.group.shape)
            reached = everyone.any(axis=(0, 1, 2))
            if (missing := reached & ~everyone).any():
                (absent,) = self.group.first(missing)
                (present,) = self.group.first(everyone & missing.any(axis=(0, 1, 2)))
                reason = f"divergent barrier: {present} reaches it and {absent} does not"
                raise self.memory.fault("divergent barrier", reason, site, threads=(present, absent))
            mask = settled(reached)
        self.memory.pass_barrier(mask)

    def _check_whole_warps(self, site: Site, mask: Mask, what: str, absent: bool = False) -> None:
        """`absent` is whether the lanes that a last warp lacks count as taking part."""
        if mask is True and (absent or self.launch.threads % WARP == 0):
            return
        some = self.group.to_warps(mask, False)
        partial = some.any(-2, keepdims=True) & ~self.group.to_warps(mask, absent).all(-2, keepdims=True)
        if partial.any():
            sides = (self.group.from_warps(partial & side) for side in (some, ~some))
            threads = tuple(self.group.first(side)[0] for side in sides if side.any())
            other = f"{threads[1]}, in the same warp, does not" if threads[1:] else "its warp is not whole"
            reason = f"divergent warp: {threads[0]} reaches {what} and {other}"
            raise self.memory.fault("divergent warp", reason, site, threads=threads)


def _poison_of_product(a: Value, b: Value) -> Value:
    return np.maximum(a.max(-1, keepdims=True), b.max(-2, keepdims=True))


def _collapsed(value: Value, axes: list[int], how: Callable[..., Value]) -> Value:
    present = tuple(axis for axis in axes if -axis <= value.ndim)
    return how(value, axis=present, keepdims=True) if present else value
