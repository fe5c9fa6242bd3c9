"""Counting a PTX launch's accesses and instructions from a sample of its blocks and loop iterations."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache, partial
from math import prod
from typing import Any

import numpy as np

from workbench.memory_system import BANK_BYTES, LINE
from workbench.ptx.syntax import MemoryOperand
from workbench.sim.lanes import BlockGroup, Mask, Value, both
from workbench.sim.profiler.counters import count_access
from workbench.sim.profiler.sampling import sample_blocks, thin_out
from workbench.sim.ptx.address_space import MemoryPlan, MemoryRegion
from workbench.sim.ptx.launch import PtxLaunch
from workbench.sim.ptx.paths import Position, ThreadPath
from workbench.sim.ptx.profiler.counted_loops import FEWEST_SAMPLES
from workbench.sim.ptx.profiler.slice_runner import MadeAccess, PtxAccess, SliceRunner, run_slice
from workbench.sim.ptx.profiler.sliced_program import SlicedProgram, may_pair, sliced
from workbench.sim.ptx.profiler.stretches import stretches_of
from workbench.sim.ptx.profiler.strides import AddressSweep, at_lane, first_threads
from workbench.sim.ptx.program import PtxProgram
from workbench.sim.ptx.steps import PtxStep
from workbench.targets import BLOCK_AXES, WARP

_LANES = 2**22  # how many addresses are counted, over all the accesses of a launch
_FEW_THREADS, _MOST_THREADS = 2**12, 2**18
_STEPS = 2**14  # that the iterations of a nest of loops may take
_STORED_BYTES = 2**26  # of shared and local memory, if addresses depend on their contents
_FIRST_BLOCKS = 2**13  # more than any GPU holds at once
_SHORT = 9  # blocks along an axis, or iterations
_UNSEEN_TRIPS = 10  # for a loop that no block's first thread enters


class PtxSample:
    """Profiles a launch in its constructor. Counts are scaled to the whole; `exact` if all of it ran."""

    def __init__(self, program: PtxProgram, launch: PtxLaunch) -> None:
        self.program, self.launch, self.sliced = program, launch, sliced(program)
        variables = [v for one in program.functions.values() for v in one.function.variables.values()]
        self.local_bytes = sum(variable.size for variable in variables if variable.space == "local")
        self.shared_bytes = program.static_shared_bytes + launch.shared
        most = self._most_blocks(1)
        first = np.arange(min(launch.blocks, _FIRST_BLOCKS, most))
        self._alone = cache(partial(first_threads, self.sliced, launch, first))
        self.first_threads = self._alone()
        counts = self._plan()
        stretches = {
            axis: stretches_of(self.sliced, launch, number, most)
            for number, axis in enumerate(BLOCK_AXES)
            if counts[axis] < launch.grid[number]
        }
        while True:
            blocks, weights = sample_blocks(launch.grid, counts, stretches)
            run = run_slice(_Counter, self.sliced, launch, BlockGroup(launch, blocks), weights, counts)
            if (
                not (run.remarks and run.work > run.patience)
                or run.group.size <= _FEW_THREADS
                or len(blocks) <= 4
            ):
                break
            thin_out(counts, BLOCK_AXES, max(len(blocks) // 32, 1))  # fewer blocks get further in a long loop
            stretches = {}
        self.exact = run.is_exact and len(blocks) == launch.blocks
        is_idle = ~run.is_busy & run.is_busy.any()  # those that touch no memory, when others do
        self.idle_blocks = round(weights[is_idle].sum())
        self.idle_warps = {number: float(runs[is_idle].sum()) for number, runs in run.early_warps.items()}
        self.busy_weights = weights[~is_idle]
        # Instructions, by warp and block. Even a warp of an empty kernel takes one, to end.
        self.busy_work = np.maximum(run.instructions[:, ~is_idle] / self.busy_weights, 1)
        self.invented = run.state.memory.invented
        self.accesses, self.sweeps = run.accesses, run.sweeps
        self.warps, self.threads, self.split_warps = run.warps, run.threads, run.split_warps
        line = program.source.line
        notes = [f"The loop on line {line(site)} {what}." for site, what in run.remarks]
        notes += [
            f"The loop on line {line(closes.site)} runs for as long as the data says, so the sample "
            "may miss its longest runs, or count them too often."
            for latch, loop in self.sliced.loops.items()
            if loop.follows_data and len(blocks) < launch.blocks and (closes := program.blocks[latch].closes)
        ][:1]
        notes += [
            f"Line {line(site)} goes outside {name}, which `check` reports. It is counted as it stands."
            for site, name in ([] if self.invented else run.outside)
        ]
        self.notes = tuple(dict.fromkeys(notes))

    def origins_of(self, access: PtxAccess) -> Value | None:
        """For each of the first blocks, how far an access is from the first block's, if that is known."""
        found = self.first_threads.origins_of(access.step, access.buffer)
        if found is None and "bulk" in access.step.instruction.modifiers:  # a producer warp's
            return self._alone(self.sweeps[access].lane[:3]).origins_of(access.step, access.buffer)
        return found

    def _most_blocks(self, threads: int) -> int:
        stored = self.shared_bytes + threads * self.local_bytes
        return max(min(_MOST_THREADS // threads, _STORED_BYTES // max(stored * self.sliced.has_stores, 1)), 1)

    def _plan(self) -> dict[Any, int]:
        """How many positions to sample along each block axis, and in each loop, by its latch."""
        launch, loops = self.launch, self.sliced.loops
        counts: dict[Any, int] = dict(zip(BLOCK_AXES, launch.grid))
        counts |= {latch: self.first_threads.trips.get(latch, _UNSEEN_TRIPS) + 1 for latch in loops}
        thin_out(counts, BLOCK_AXES, self._most_blocks(launch.warps * WARP))
        if any(loop.takes_work for loop in loops.values()):  # blocks that are left out would leave their work
            return counts
        steps: Counter[tuple[int, ...]] = Counter()
        patterns: dict[tuple[int, ...], set[object]] = defaultdict(set)  # of addresses that must be counted
        for number, (nest, block) in enumerate(zip(self.sliced.latches, self.sliced.program.blocks)):
            steps[nest] += len(block.steps) + 4
            for one in (step.instruction for step in block.steps):
                for at in one.operands if one in self.sliced.addressing else ():
                    if isinstance(at, MemoryOperand) and "const" not in one.modifiers:
                        patterns[nest].add(
                            (number, at.base, at.offset % LINE * ("shared" not in one.modifiers))
                        )
        for nest in sorted(steps, key=len, reverse=True):
            _thin_long_first(counts, nest, max(_STEPS // steps[nest], 1))
        room = max(_LANES // max(sum(map(len, patterns.values())), 1) // (launch.warps * WARP), 1)
        for nest in sorted(patterns, key=len, reverse=True):
            _thin_long_first(counts, (*BLOCK_AXES, *nest), room)
        return counts


def _thin_long_first(counts: dict[Any, int], axes: Sequence[Any], room: int) -> None:
    """As `thin_out`. Short axes are kept whole if they can be, since a few positions judge them badly."""
    short = [axis for axis in axes if counts[axis] <= _SHORT]
    long = [axis for axis in axes if axis not in short]
    thin_out(counts, long, max(room // prod(counts[axis] for axis in short), FEWEST_SAMPLES ** len(long)))
    thin_out(counts, axes, max(16 * room, FEWEST_SAMPLES ** sum(counts[axis] > 1 for axis in axes) // 4))


class _Counter(SliceRunner):
    """Counts what the sampled blocks do. Each has a weight: the number of blocks that it stands for."""

    def __init__(
        self,
        sliced: SlicedProgram,
        launch: PtxLaunch,
        group: BlockGroup,
        plan: MemoryPlan,
        block_weights: Value,
        counts: dict[Any, int],
    ) -> None:
        super().__init__(sliced, launch, group, plan)
        self.block_weights, self.counts = block_weights, counts
        self.weights = np.broadcast_to(block_weights, (launch.warps, len(block_weights)))  # by warp and block
        self.accesses: dict[PtxAccess, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        self.sweeps: dict[PtxAccess, AddressSweep] = {}
        self.warps: dict[int, float] = defaultdict(float)  # how often a warp runs each basic block
        self.threads: dict[int, float] = defaultdict(float)
        self.split_warps: dict[PtxStep, float] = defaultdict(float)  # how often a branch splits a warp
        self.is_busy = np.zeros(len(block_weights), bool)  # whether a block has touched memory
        self.early_warps: dict[int, Value] = defaultdict(float)  # `warps` by block, while some are not busy
        self.sizes = {  # of the basic blocks, before slicing
            decoded.entry + block.number: len(block.instructions)
            for decoded in sliced.program.functions.values()
            for block in decoded.blocks
        }
        self.instructions = np.zeros(self.weights.shape)  # by warp and block, with their weights
        self.outside: dict[tuple[int, str], None] = {}  # the sites that go out of bounds, and of what
        self.patterns: dict[tuple[int, int], _Pattern] = {}  # of the current block, by the ids of its arrays
        self.totals: dict[tuple[Any, ...], dict[str, float]] = {}  # at the current weights
        self.counted: dict[tuple[Any, ...], dict[str, Value]] = {}

    def samples_of(self, latch: Position) -> int:
        return max(self.counts[latch[-1]], FEWEST_SAMPLES)

    def total(self, counts: Value) -> float:
        """Extrapolate counts over the axes (warp, block) to the whole launch."""
        return float((counts * self.weights).sum())

    def on_block(self, path: ThreadPath) -> None:
        self.patterns, self.totals = {}, {}
        weights = self.block_weights[None]
        for _, sampler in self.around:
            if sampler.weight is not None:
                weights = weights * self.group.to_warps(sampler.weight)[:, 0]
        self.weights = weights
        active = self.group.to_warps(path.mask, False).sum(-2)
        number, runs = path.position[-1], (active > 0) * weights
        self.warps[number] += float(runs.sum())
        self.threads[number] += self.total(active)
        self.instructions += runs * self.sizes[number]
        if not self.is_busy.all():
            self.early_warps[number] += runs.sum(0)

    def on_last_step(self, step: PtxStep, active: Mask, taking: Mask) -> None:
        if taking is not False and taking is not active:
            sides = [self.group.to_warps(side, False).any(-2) for side in (taking, both(active, ~taking))]
            self.split_warps[step] += self.total(sides[0] & sides[1])

    def on_access(self, made: MadeAccess) -> None:
        access, region, base, offset, mask = made
        if (pattern := self.patterns.get((id(base), id(mask)))) is None:
            pattern = self.patterns[id(base), id(mask)] = _Pattern(base, mask, self.group)
            self.is_busy |= mask is True or mask.reshape(-1, mask.shape[-1]).any(0)
        step, width, buffer = access.step, access.width, region.buffer
        tally = self.accesses[access]
        for name, count in self._count(access, pattern, offset + region.start, width).items():
            # A bulk copy passes by the L1 cache, and has no bank conflicts.
            tally[name] += 0 if name == "l1 wavefronts" and "bulk" in step.instruction.modifiers else count
        if wide := self.sliced.joined.get(step.instruction):
            for name, count in self._count(access, pattern, wide.offset + region.start, wide.width).items():
                tally[f"merged {name}"] += count / wide.members
        if pattern.lowest + offset < 0 or pattern.highest + offset + width > buffer.nbytes:
            self.outside[step.site, buffer.name] = None
        if access.scope == "global":
            self._follow(access, region, pattern, offset)

    def _count(self, access: PtxAccess, pattern: "_Pattern", shift: int, width: int) -> dict[str, float]:
        """Counts do not change when all addresses move by a line, or in shared memory by a word."""
        scope, pairs, is_atomic = access.scope, may_pair(access.step.instruction), access.kind == "atomic"
        start = (pattern.lowest + shift) % (LINE if scope == "global" else max(width, BANK_BYTES))
        if (key := (pattern.key, start, scope, width, pairs, is_atomic)) not in self.totals:
            if key not in self.counted:
                addresses = pattern.relative + start
                self.counted[key] = count_access(
                    self.group, scope, addresses, width, pattern.mask, pairs, is_atomic
                )
            self.totals[key] = {name: self.total(count) for name, count in self.counted[key].items()}
        return self.totals[key]

    def _follow(self, access: PtxAccess, region: MemoryRegion, pattern: "_Pattern", offset: int) -> None:
        if (sweep := self.sweeps.get(access)) is None:
            loops = tuple(latch for latch, _ in self.around)
            lane, threads = pattern.in_typical_block(self.block_weights)
            sweep = self.sweeps[access] = AddressSweep(
                region, access.kind != "load", access.width, loops, lane, threads
            )
        is_active = pattern.mask is True or at_lane(pattern.mask, sweep.lane)
        if is_active and len(self.around) == len(sweep.loops):
            address = at_lane(pattern.base, sweep.lane)
            visit = (*(at_lane(sampler.iteration, sweep.lane) for _, sampler in self.around), address)
            sweep.visits.append(visit)
            if visit[:-1] == sweep.visits[0][:-1]:  # a tile is several accesses by one instruction
                sweep.offsets.add(offset + address - sweep.visits[0][-1])


class _Pattern:
    """A base address in the threads of a mask. Two with one `key` differ only by a constant."""

    def __init__(self, base: Value, mask: Mask, group: BlockGroup) -> None:
        self.base, self.mask, self.group = base, mask, group
        first = base.item(0) if mask is True else at_lane(base, np.unravel_index(mask.argmax(), self._shape))
        active = base if mask is True else np.where(mask, base, first)
        self.lowest, self.highest = int(active.min()), int(active.max())
        self.relative = active - self.lowest
        self.key = (
            self.relative.shape,
            hash(self.relative.tobytes()),
            mask is True or (mask.shape, hash(mask.tobytes())),
        )
        self._typical: tuple[tuple[int, ...], Value] | None = None

    @property
    def _shape(self) -> tuple[int, ...]:
        return (1,) * (len(self.group.shape) - self.mask.ndim) + self.mask.shape

    def in_typical_block(self, weights: Value) -> tuple[tuple[int, ...], Value]:
        """The first active thread of the block that has most weight, and that block's distinct addresses."""
        if self._typical is None:
            active = np.broadcast_to(self.mask, self.group.shape)
            column = int((active.any((0, 1, 2)) * weights).argmax())
            here, addresses = active[..., column], np.broadcast_to(self.base, active.shape)[..., column]
            lane = (*map(int, np.unravel_index(here.argmax(), here.shape)), column)
            self._typical = lane, np.unique(addresses[here])
        return self._typical
