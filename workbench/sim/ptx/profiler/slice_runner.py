"""Runs a kernel's address slice for some blocks, and reports each access to a subclass.

Only those blocks run, so a loop that waits for another thread passes at once. After a fixed amount of work,
a loop whose end depends on data skips to its counter's bound, or is cut short if it has none.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple, TypeVar

import numpy as np

from workbench.errors import KernelError
from workbench.sim.lanes import LAUNCH_AXES, BlockGroup, Mask, Tracked, Value, along
from workbench.sim.ptx.address_space import AddressSpace, MemoryPlan, MemoryRegion, PlanChanged
from workbench.sim.ptx.group_state import AccessShape, CellAccess, GroupState, LaunchProgress
from workbench.sim.ptx.instructions.builtins import BUILTINS
from workbench.sim.ptx.launch import PtxLaunch
from workbench.sim.ptx.loops import LoopSummary
from workbench.sim.ptx.paths import Position, ThreadPath
from workbench.sim.ptx.profiler.counted_loops import FEWEST_SAMPLES, LoopSampler
from workbench.sim.ptx.profiler.sliced_program import ATOMICS, SlicedProgram, is_write
from workbench.sim.ptx.profiler.unchecked import UncheckedMemory
from workbench.sim.ptx.program import DecodedBlock
from workbench.sim.ptx.scheduler import Scheduler
from workbench.sim.ptx.steps import PtxStep
from workbench.sim.ptx.values import ADDRESS, BOOL, lanes, reinterpreted
from workbench.sim.sanitizer.faults import Fault

_LANES_PER_STEP = 2**11  # the lanes that take as long as the interpreter's own work for a step
_MOST_POLLS = 32  # iterations of a loop that follows other threads' flags from place to place

# A region, the offsets of a base address in it, and the threads whose address is there.
_Part = tuple[MemoryRegion, Value, Mask]


class EnoughSeen(Exception):
    """A runner raises this to end its run early."""


class PtxAccess(NamedTuple):
    """One instruction's loads or stores of one array or variable."""

    step: PtxStep
    buffer: str
    scope: str
    kind: str  # "load", "store" or "atomic"
    width: int  # bytes for each thread


class MadeAccess(NamedTuple):
    """One run of an access: the threads in `mask` are at `base + offset` bytes into the region."""

    access: PtxAccess
    region: MemoryRegion
    base: Value
    offset: int
    mask: Mask


class _SliceState(GroupState):
    """Resolves addresses with no check, and reports them to the runner."""

    runner: "SliceRunner"
    memory: UncheckedMemory
    moves_data = False

    def touch(self, step: PtxStep, base: Value, shape: AccessShape, mask: Mask, writes: bool) -> list[_Part]:
        """Report an access. Unrolled code has many from one base address, which is resolved only once."""
        known = self.runner.resolved
        if (key := (id(base), id(mask))) not in known:
            known[key] = list(self._parts(step, base, shape, mask, writes)), base, mask  # which keeps the ids
        for region, offsets, part in (parts := known[key][0]):
            if region.buffer.scope != "param" and "param" not in step.instruction.modifiers:
                kind = "atomic" if step.instruction.name in ATOMICS else "store" if writes else "load"
                access = PtxAccess(
                    step, region.buffer.name, region.buffer.scope, kind, shape.size * shape.elements
                )
                self.runner.on_access(MadeAccess(access, region, offsets, shape.offset, part))
        return parts

    def _parts(
        self, step: PtxStep, base: Value, shape: AccessShape, mask: Mask, writes: bool
    ) -> Iterator[_Part]:
        address = reinterpreted(base.view(np.int32) if base.itemsize == 4 else base, ADDRESS)
        try:
            found = list(self._by_region(step, address, shape, mask, "writes" if writes else "reads"))
        except Fault:
            # A random value may lead anywhere, so it is taken as an index into the expected array.
            places = self.runner.sliced.places.get(step.instruction)
            keys = places[0 if writes else -1].origins if places else frozenset()
            region = next((one for one in self.space.regions.values() if keys.intersection(one.keys)), None)
            if region is None or not self.memory.invented:
                raise
            size = max(region.buffer.nbytes // 16 * 16, 16)
            found = [(region, (address + shape.offset - region.start) % size, 0, mask)]
        for region, offsets, _, part in found:
            yield region, offsets - shape.offset, part

    def resolve(
        self, step: PtxStep, base: Tracked, shape: AccessShape, mask: Mask, writes: bool
    ) -> Iterator[CellAccess]:
        width = shape.size * shape.elements
        for region, offsets, part in self.touch(step, base.value, shape, mask, writes):
            cell = region.buffer.dtype.itemsize
            if writes and region.buffer.scope in ("constant", "param"):
                why = "cannot be changed by a kernel"
                self.memory.forbid(
                    "read-only", step.site, region.buffer, offsets // cell, part, "writes", why
                )
            if width < cell or (writes and not region.is_written):
                raise self.space.replan(region, min(shape.size, cell), writes)
            first = (offsets + shape.offset >> cell.bit_length() - 1)[None]
            yield CellAccess(region, first + along(np.arange(width // cell), LAUNCH_AXES), part)

    def on_access(self, *access: object) -> None:  # type: ignore[override]
        """Nothing is checked, and `UncheckedMemory` allocates what is read."""

    def before_write(self, access: CellAccess, elements: Tracked, is_strong: bool) -> Tracked:
        return super().before_write(access, elements, is_strong=False)  # no thread sleeps until it changes


class SliceRunner(Scheduler, ABC):
    """One run of the slice. A subclass says how many iterations of each loop to sample."""

    state: _SliceState
    patience = 2**17  # steps, weighted by their lanes: about a second

    def __init__(self, sliced: SlicedProgram, launch: PtxLaunch, group: BlockGroup, plan: MemoryPlan) -> None:
        program = sliced.program
        functions = [decoded.function for decoded in program.functions.values()]
        space = AddressSpace(program.module, functions, program.used, program.lines, plan, launch)
        memory = UncheckedMemory(launch, program.source, space, sliced.indexed)
        state = _SliceState(launch, group, space, memory, LaunchProgress())
        state.runner, self.sliced, self.group = self, sliced, group
        super().__init__(program, state)
        self.samplers: dict[Position, LoopSampler] = {}  # by the position of the loop's latch
        self.around: list[tuple[Position, LoopSampler]] = []  # the loops of the block that is running
        self.resolved: dict[tuple[int, int], tuple[list[_Part], Value, Mask]] = {}
        self.work = 0.0
        self.remarks: dict[tuple[int, str], None] = {}  # a site, and how its counts are uncertain
        self.is_exact = True

    @abstractmethod
    def samples_of(self, latch: Position) -> int:
        """How many iterations of a counted loop to run. With 0, all run."""

    @abstractmethod
    def on_access(self, made: MadeAccess) -> None:
        """Called for each access to memory other than parameters."""

    def on_block(self, path: ThreadPath) -> None:
        """Called before a path runs a block, once `around` is set."""

    def run_block(self, path: ThreadPath) -> None:
        position = path.position
        self.around, self.resolved = [], {}
        for depth, number in enumerate(position):
            for latch in self.sliced.latches[number]:
                if (place := (*position[:depth], latch)) not in self.samplers:
                    samples = self.samples_of(place) if self.work < self.patience else FEWEST_SAMPLES
                    self.samplers[place] = LoopSampler(self.sliced.loops[latch], self.group, samples)
                self.around.append((place, self.samplers[place]))
        self.work += (len(self.blocks[position[-1]].steps) + 4) * (1 + self.group.size / _LANES_PER_STEP)
        if self.work > 16 * self.patience:
            reason = "its blocks run too long, in loops or calls that cannot be sampled"
            raise KernelError("profile", repr(self.program.name), reason, "profile it on a smaller input")
        self.on_block(path)
        super().run_block(path)

    def _move(self, path: ThreadPath, number: int | None) -> None:
        if number is not None and (latch := self.blocks[number].latch) is not None:  # a loop is entered anew
            self.samplers.pop((*path.position[:-1], latch), None)
        super()._move(path, number)

    def close_iteration(self, path: ThreadPath, latch: DecodedBlock, loop: LoopSummary) -> None:
        sampler, is_late = self.around[-1][1], self.work > self.patience
        counters = sampler.loop
        sampler.runs += 1
        if not loop.has_exit and (is_late or not loop.reads_memory):
            raise self._never_finishes(path, loop, "repeats this loop for ever", "")
        if counters.tests and sampler.samples and (counters.is_counted or is_late):
            has_end = sampler.advance(path, self.compared)
            if sampler.has_skipped and not counters.is_counted:
                self.remark(loop.site, "is taken to run to its bound in the threads that had not left it")
        else:
            has_end = False
            sampler.step()
        is_polling = loop.polls and not counters.takes_work and not counters.tests
        if not has_end and (is_late or (is_polling and sampler.runs >= _MOST_POLLS)):
            sampler.is_cut = True
            self.remark(loop.site, "was cut short, so its counts and the time are too low")
        self.is_exact &= not sampler.has_skipped
        path.position = (*path.position[:-1], latch.next or 0)
        self._make_ready(path)

    def remark(self, site: int, what: str) -> None:
        self.remarks[site, what], self.is_exact = None, False

    def _run_last(self, path: ThreadPath, block: DecodedBlock, step: PtxStep) -> None:
        one = step.instruction
        for _, sampler in self.around:
            if sampler.is_cut and one.guard and one in sampler.loop.exits:
                path.registers.values[one.guard.name] = lanes(
                    sampler.loop.exits[one] ^ one.guard.negated, BOOL
                )
                # Which warp waits at an mbarrier changes no count, unless addresses pass through memory.
                if sampler.loop.waits and (self.sliced.has_stores or not sampler.loop.tests_mbarrier):
                    self.remark(step.site, "waits for another thread, and is counted as passing at once")
        if one.name == "trap" and self.state.memory.invented and not one.guard:
            return self._end(path.mask)
        super()._run_last(path, block, step)

    def _call(self, path: ThreadPath, block: DecodedBlock, step: PtxStep) -> None:
        if BUILTINS.keys().isdisjoint(name for _, name, _ in step.registers):
            super()._call(path, block, step)
        elif "__assertfail" in (name for _, name, _ in step.registers):
            self._end(path.mask)
        else:
            self._move(path, block.next)


Runner = TypeVar("Runner", bound=SliceRunner)


def run_slice(
    kind: type[Runner], sliced: SlicedProgram, launch: PtxLaunch, group: BlockGroup, *options: object
) -> Runner:
    """Make a runner of this kind and run it to its end, or until it raises `EnoughSeen`."""
    # Only the arrays that the slice writes need to be copied.
    writes = (one for one in sliced.kept if one in sliced.places and is_write(one))
    written = {key for one in writes for key in sliced.places[one][0].origins}
    plan = MemoryPlan(sliced.program.plan.narrowest, written)
    while True:
        runner = kind(sliced, launch, group, plan, *options)
        with suppress(PlanChanged), np.errstate(all="ignore"):
            with suppress(EnoughSeen):
                runner.resume()
            return runner
