"""The memory accesses of one block of a PTX launch, in order."""

from collections.abc import Sequence

import numpy as np

from workbench.memory_system import IDLE, LINE
from workbench.sim.lanes import BlockGroup, Value, both, of_active
from workbench.sim.profiler.tracing import Event, Trace, traced_block
from workbench.sim.ptx.address_space import MemoryPlan
from workbench.sim.ptx.launch import PtxLaunch
from workbench.sim.ptx.paths import Position, ThreadPath
from workbench.sim.ptx.profiler.counted_loops import FEWEST_SAMPLES
from workbench.sim.ptx.profiler.slice_runner import EnoughSeen, MadeAccess, PtxAccess, SliceRunner, run_slice
from workbench.sim.ptx.profiler.sliced_program import SlicedProgram, sliced
from workbench.sim.ptx.program import PtxProgram
from workbench.sim.ptx.steps import Waits
from workbench.targets import WARP


class _Watcher(SliceRunner):
    """Runs one block, and watches one of its warps or all."""

    def __init__(
        self, sliced: SlicedProgram, launch: PtxLaunch, group: BlockGroup, plan: MemoryPlan, warp: int | None
    ) -> None:
        super().__init__(sliced, launch, group, plan)
        self.watched = True if warp is None else group.thread_numbers // WARP == warp
        self.addresses: dict[PtxAccess, Value] = {}

    def samples_of(self, latch: Position) -> int:
        return FEWEST_SAMPLES

    def on_access(self, made: MadeAccess) -> None:
        access, region, base, offset, mask = made
        if access not in self.addresses and (mask := both(mask, self.watched)) is not False:
            threads, offsets = of_active(mask, self.group.thread_numbers, base + offset)
            self.addresses[access] = np.full(WARP, IDLE)
            self.addresses[access][threads % WARP] = np.abs(offsets + region.start % LINE)


class _EventRecorder(_Watcher):
    """Runs every iteration of a loop that touches memory, until it has `limit` events."""

    def __init__(
        self,
        sliced: SlicedProgram,
        launch: PtxLaunch,
        group: BlockGroup,
        plan: MemoryPlan,
        warp: int | None,
        limit: int,
    ) -> None:
        super().__init__(sliced, launch, group, plan, warp)
        self.limit, self.phase, self.is_truncated = limit, 0, False
        self.events: list[Event] = []
        self.ends_phase = False  # whether the block that ran last ends in a barrier
        self.touching = {
            latch
            for nest, block in zip(sliced.latches, self.blocks)
            if any(step.instruction in sliced.addressing for step in block.steps)
            or (block.last and (block.last.waits or block.last.instruction.name == "call"))
            for latch in nest
        }

    def samples_of(self, latch: Position) -> int:
        return 0 if latch[-1] in self.touching else FEWEST_SAMPLES

    def on_block(self, path: ThreadPath) -> None:
        self.phase += self.ends_phase
        last = self.sliced.last_steps[path.position[-1]]
        self.ends_phase = last is not None and last.waits is Waits.BARRIER
        if self.work > self.patience:
            self.is_truncated = True
            raise EnoughSeen

    def on_access(self, made: MadeAccess) -> None:
        access, region, base, offset, mask = made
        buffer, width = region.buffer, access.width
        if buffer.scope not in ("global", "shared") or (mask := both(mask, self.watched)) is False:
            return
        if len(self.events) >= self.limit:
            self.is_truncated = True
            raise EnoughSeen
        threads, offsets = of_active(mask, self.group.thread_numbers, base + offset)
        shape, itemsize = buffer.shape, buffer.element_bytes
        if width < itemsize:  # a part of a struct, so elements are counted in such parts
            shape, itemsize = (*shape, itemsize // width), width
        when = len(self.events), self.phase, self.program.source.line(access.step.site)
        what = buffer.name, buffer.scope, access.kind
        where = threads, offsets // itemsize, offsets + region.start % LINE
        self.events.append(Event(*when, *what, shape, itemsize, width // itemsize, *where))


def trace_ptx(
    launches: Sequence[tuple[PtxProgram, PtxLaunch]],
    *,
    block: int | Sequence[int] = (0, 0, 0),
    warp: int | None = None,
    launch: int = 0,
    limit: int = 2000,
) -> Trace:
    """As `sim.trace`, for launches of PTX."""
    place, number = traced_block([shape for _, shape in launches], launch, block, warp, limit)
    program, shape = launches[launch]
    run = run_slice(
        _EventRecorder, sliced(program), shape, BlockGroup(shape, np.array([number])), warp, limit
    )
    return Trace(place, shape.block, tuple(run.events), run.is_truncated)


def first_addresses(program: PtxProgram, launch: PtxLaunch, block: int, warp: int) -> dict[PtxAccess, Value]:
    """The byte address of each lane of one warp, or IDLE, the first time that it makes each access."""
    return run_slice(_Watcher, sliced(program), launch, BlockGroup(launch, np.array([block])), warp).addresses
