"""What each thread of a PTX launch does in all. Every block and every iteration runs."""

from typing import Any

import numpy as np

from workbench.sim.lanes import BlockGroup, Mask, Value
from workbench.sim.ptx.address_space import MemoryPlan
from workbench.sim.ptx.launch import PtxLaunch
from workbench.sim.ptx.paths import Position, ThreadPath
from workbench.sim.ptx.profiler.slice_runner import MadeAccess, SliceRunner, run_slice
from workbench.sim.ptx.profiler.sliced_program import SlicedProgram, sliced
from workbench.sim.ptx.program import PtxProgram
from workbench.sim.ptx.steps import Waits


class _ThreadTally(SliceRunner):
    def __init__(self, sliced: SlicedProgram, launch: PtxLaunch, group: BlockGroup, plan: MemoryPlan) -> None:
        super().__init__(sliced, launch, group, plan)
        self.totals: dict[Any, Value] = {}  # each has a number for every thread

    def samples_of(self, latch: Position) -> int:
        return 0

    def _add(self, key: Any, amount: int, mask: Mask) -> None:
        self.totals[key] = self.totals.get(key, 0) + amount * np.asarray(mask)

    def on_block(self, path: ThreadPath) -> None:
        last = self.sliced.last_steps[path.position[-1]]
        if last is not None and last.waits is Waits.BARRIER:
            self._add("barriers", 1, path.mask)

    def on_access(self, made: MadeAccess) -> None:
        self._add((made.access.scope, made.access.kind), made.access.width, made.mask)


def thread_totals(program: PtxProgram, launch: PtxLaunch) -> dict[Any, Value]:
    """For every thread, the "barriers" that it passes, and the bytes that it accesses by (scope, kind).

    All blocks run side by side, so it is for small launches.
    """
    run = run_slice(_ThreadTally, sliced(program), launch, BlockGroup(launch, np.arange(launch.blocks)))
    return {key: np.broadcast_to(total, run.group.shape) for key, total in run.totals.items()}
