"""Running a launch of a PTX kernel with the sanitizer, a group of blocks at a time."""

from collections.abc import Callable
from contextlib import closing
from copy import copy
from dataclasses import dataclass
from math import inf, prod
from typing import NamedTuple, TypeGuard

import numpy as np

from workbench.errors import KernelError
from workbench.sim.lanes import BlockGroup, Value
from workbench.sim.ptx.address_space import AddressSpace, MemoryRegion, PlanChanged
from workbench.sim.ptx.group_state import GroupState, LaunchProgress
from workbench.sim.ptx.instructions.builtins import MOST_PRINTED
from workbench.sim.ptx.launch import GlobalArray, PtxLaunch
from workbench.sim.ptx.program import PtxProgram
from workbench.sim.ptx.scheduler import Scheduler
from workbench.sim.running import GROUP_BYTES, GROUP_THREADS, MAX_THREADS, ProgressBar, in_groups
from workbench.sim.sanitizer.faults import Fault
from workbench.sim.sanitizer.memory import CheckedMemory
from workbench.sim.sanitizer.register_pool import RegisterPool, registers_at_launch

_SPINNING_GROUP_THREADS = 2**11  # threads at a lock get through one at a time, and each turn runs them all
_PROBED_BASIC_BLOCKS = 1000  # about a tenth of a second
_CHECKED_CELL_BYTES = 40  # a cell's value, poison and history


@dataclass(frozen=True)
class PtxRun:
    """What a launch that found no fault has done."""

    space: AddressSpace
    memory: CheckedMemory

    @property
    def notes(self) -> tuple[str, ...]:
        return tuple(self.memory.notes.values())

    def written(self, array: GlobalArray) -> Value | None:
        """For each element of an array, whether a thread wrote any of it. None if none wrote to the array."""
        region, offset = self.space.arrays[array]
        if not self._is_changed(region):
            return None
        flags, cell, item = (
            self.memory.histories[region.buffer].written,
            region.buffer.dtype.itemsize,
            array.dtype.itemsize,
        )
        unit = int(np.gcd.reduce([cell, item, offset]))
        flags = flags.repeat(cell // unit)[offset // unit : (offset + array.size) // unit]
        return (flags if item == unit else flags.reshape(-1, item // unit).any(1)).reshape(array.shape)

    def contents(self, array: GlobalArray) -> Value:
        """An array as the kernel left it. It is the array's own `data` if the kernel did not write to it."""
        region, offset = self.space.arrays[array]
        if not self._is_changed(region):
            return array.data
        return region.data[offset : offset + array.size].view(array.dtype).reshape(array.shape)

    @property
    def symbols(self) -> dict[str, bytes]:
        """The `__device__` variables that the kernel wrote, by name in the PTX."""
        variables = self.space.variables.items()
        return {name: region.data.tobytes() for name, region in variables if self._is_changed(region)}

    def _is_changed(self, region: MemoryRegion) -> bool:
        history = self.memory.histories.get(region.buffer)
        return history is not None and history.has_writes


def address_space(program: PtxProgram, launch: PtxLaunch) -> AddressSpace:
    functions = [decoded.function for decoded in program.functions.values()]
    return AddressSpace(program.module, functions, program.used, program.lines, program.plan, launch)


def run(
    program: PtxProgram,
    launch: PtxLaunch,
    every_check: bool = True,
    blocks: Value = None,
    output: Callable[[str], object] | None = None,
) -> PtxRun:
    """Run a launch, or only the blocks with these numbers, and raise at the first fault.

    The launch's arrays stay as they are. Only with `every_check` does it look for uninitialized values.
    `output` gets what the kernel prints, even if it then fails.
    """
    blocks = range(0 if launch.is_empty else launch.blocks) if blocks is None else blocks
    if len(blocks) * launch.threads > MAX_THREADS:
        reason = f"it has {len(blocks) * launch.threads:,} threads, and the limit is {MAX_THREADS:,}"
        raise KernelError(
            "simulate", repr(program.name), reason, "check it at a smaller size, and profile it at this one"
        )
    attempt = _attempt(program, launch, every_check, blocks)
    if _may_be_the_compilers(fault := attempt.outcome, launch) and program.unoptimized:
        second = _attempt(program.unoptimized, launch, every_check, blocks)
        if isinstance(second.outcome, PtxRun) or _is_another_mistake(second.outcome, fault):
            attempt = second
    if every_check and isinstance(attempt.outcome, PtxRun) and len(blocks):
        hidden = _skipped_barrier(program, launch, attempt.progress) or _overrun_array(program, launch)
        attempt = attempt._replace(outcome=hidden or attempt.outcome)
    if output and (printed := attempt.progress.printed):
        cut = f"(Only the first {MOST_PRINTED:,} calls of printf are shown.)\n"
        output("".join(printed[:MOST_PRINTED]) + cut * (len(printed) > MOST_PRINTED))
    if isinstance(attempt.outcome, KernelError):
        raise attempt.outcome
    return attempt.outcome


class _TriedRun(NamedTuple):
    outcome: PtxRun | KernelError
    progress: LaunchProgress


def _may_be_the_compilers(outcome: PtxRun | KernelError, launch: PtxLaunch) -> TypeGuard[Fault]:
    """Whether it is a fault that a load which the compiler added could cause.

    NVRTC knows the size of a variable, so it may load from one before the test that guards the load, or load
    four elements for three. It drops the extra values, so that is no mistake of the user's.
    """
    return (
        isinstance(outcome, Fault)
        and outcome.kind in ("race", "copy in flight", "out of bounds")
        and outcome.buffer not in (None, *(array.name for array in launch.arrays))
    )


def _is_another_mistake(error: KernelError, first: Fault) -> bool:
    """Whether the unoptimized code has a fault elsewhere. A loop that seems endless may only be slow."""
    return (
        isinstance(error, Fault)
        and error.line not in (first.line, first.other_line)
        and error.kind != "never finishes"
    )


def _skipped_barrier(program: PtxProgram, launch: PtxLaunch, progress: LaunchProgress) -> Fault | None:
    """The fault if threads that ended before a barrier did not `return`, which only -G code shows."""
    if not progress.excused or not program.unoptimized:
        return None
    outcome = _attempt(program.unoptimized, launch, False, np.unique([*progress.excused.values()])).outcome
    return outcome if isinstance(outcome, Fault) and outcome.kind == "divergent barrier" else None


def _overrun_array(program: PtxProgram, launch: PtxLaunch) -> Fault | None:
    """The fault if the first block soon leaves a local array, at an index that the compiler can work out.

    The compiler drops such an access, as in `for (i = 0; i <= 4; i++)` over `int a[4]`, but not with -G.
    """
    if not program.uses_local_array or not program.unoptimized:
        return None
    outcome = _attempt(program.unoptimized, launch, False, range(1), _PROBED_BASIC_BLOCKS).outcome
    if isinstance(outcome, Fault) and (outcome.kind, outcome.scope) == ("out of bounds", "local"):
        return outcome
    return None


def _attempt(
    program: PtxProgram, launch: PtxLaunch, every_check: bool, blocks: Value, budget: float = inf
) -> _TriedRun:
    """`budget` is how many basic blocks it may run."""
    with closing(ProgressBar(program.name, len(blocks))) as bar, np.errstate(all="ignore"):
        while True:
            progress, bar.done = LaunchProgress(budget=budget), 0
            try:
                return _TriedRun(_run_planned(program, launch, every_check, blocks, progress, bar), progress)
            except PlanChanged:
                continue
            except KernelError as error:
                return _TriedRun(error, progress)


def _run_planned(
    program: PtxProgram,
    launch: PtxLaunch,
    every_check: bool,
    blocks: Value,
    progress: LaunchProgress,
    bar: ProgressBar,
) -> PtxRun:
    """Run the groups in turn. While one waits for other blocks, more start, as far as the GPU has room."""
    space = address_space(program, launch)
    memory = CheckedMemory(
        launch,
        program.source,
        _initialized(space) if every_check else None,
        program.has_epochs,
        allows_repeats=True,
        has_tiles=program.has_tiles,
    )
    for region in space.regions.values():
        if region.data is not None:
            memory.attach(region.buffer, region.data.view(region.buffer.dtype), region.is_written)
    running: list[Scheduler] = []
    size, started = _group_size(program, launch, space), 0
    while running or started < len(blocks):
        room = launch.most_running - sum(len(scheduler.state.group.blocks) for scheduler in running)
        if room > 0 and started < len(blocks):
            group = BlockGroup(launch, next(in_groups(blocks[started:], min(size, room))))
            state = GroupState(launch, group, space, copy(memory), progress)
            state.registers = _register_pool(program, state)
            running.append(Scheduler(program, state))
            started += len(group.blocks)
        elif not any(scheduler.can_go_on for scheduler in running):
            raise running[0].deadlock(unstarted=len(blocks) - started)
        for scheduler in running if started == len(blocks) or room <= size else running[-1:]:
            scheduler.resume()
            if scheduler.is_finished:
                scheduler.state.finish()
                bar.advance(len(scheduler.state.group.blocks))
        running = [scheduler for scheduler in running if not scheduler.is_finished]
    return PtxRun(space, memory)


def _register_pool(program: PtxProgram, state: GroupState) -> RegisterPool | None:
    """None unless the launch bounds give both threads and blocks, as ptxas otherwise ignores `setmaxnreg`."""
    directives = program.kernel.directives
    if count := directives.get("maxnreg"):
        return RegisterPool(state.memory, count[0])
    block, blocks = directives.get("maxntid") or directives.get("reqntid"), directives.get("minnctapersm")
    if not block or not blocks:
        return None
    counts = (step.constants[0].item(0) for one, step in program.steps.items() if one.name == "setmaxnreg")
    return RegisterPool(
        state.memory, registers_at_launch(state.launch.target, prod(block), blocks[0], counts)
    )


def _initialized(space: AddressSpace) -> dict[str, Value]:
    """For each array that says which of its elements hold values, the same for its cells."""
    flags = {}
    for array, (region, _) in space.arrays.items():
        if array.initialized is not None:
            by_byte = array.initialized.repeat(array.dtype.itemsize)
            flags[region.buffer.name] = by_byte.reshape(-1, region.buffer.dtype.itemsize).any(1)
    return flags


def _group_size(program: PtxProgram, launch: PtxLaunch, space: AddressSpace) -> int:
    """The blocks that run together: as many as GROUP_THREADS and GROUP_BYTES allow."""
    variables = (v for decoded in program.functions.values() for v in decoded.function.variables.values())
    thread_bytes = 2 * program.most_live + 2 * sum(v.size for v in variables if v.space in ("local", "param"))
    cells = sum(region.buffer.cells for region in space.regions.values() if region.buffer.scope == "shared")
    block_bytes = max(thread_bytes * launch.threads + _CHECKED_CELL_BYTES * cells // 2, 1)
    threads = _SPINNING_GROUP_THREADS if program.may_spin else GROUP_THREADS
    return max(min(threads // max(launch.threads, 1), GROUP_BYTES // block_bytes), 1)
