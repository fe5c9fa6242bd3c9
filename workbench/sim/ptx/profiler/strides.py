"""Where each access of global memory goes as threads, loops and blocks advance.

The cache model needs this to tell how often data is used again. PTX has no index expressions to read it
from, so it is measured.
"""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from workbench.errors import KernelError
from workbench.sim.lanes import BlockGroup, LaunchShape, Mask, Value, either
from workbench.sim.ptx.address_space import MemoryPlan, MemoryRegion
from workbench.sim.ptx.launch import PtxLaunch
from workbench.sim.ptx.paths import Position, ThreadPath
from workbench.sim.ptx.profiler.counted_loops import FEWEST_SAMPLES
from workbench.sim.ptx.profiler.slice_runner import MadeAccess, SliceRunner, run_slice
from workbench.sim.ptx.profiler.sliced_program import SlicedProgram
from workbench.sim.ptx.steps import PtxStep
from workbench.targets import THREAD_AXES

Lane = tuple[int, ...]  # a thread's index along the axes of a value


def at_lane(value: Value, lane: Lane) -> int:
    """One thread's entry of a value."""
    return int(value.item(0) if value.size == 1 else value[tuple(i % n for i, n in zip(lane, value.shape))])


class FirstThreads(SliceRunner):
    """Runs only the first thread of each of many blocks, to find their addresses and the loops' lengths."""

    patience = 2**13

    def __init__(self, sliced: SlicedProgram, launch: PtxLaunch, group: BlockGroup, plan: MemoryPlan) -> None:
        super().__init__(sliced, launch, group, plan)
        self.origins: dict[tuple[PtxStep, str], Value] = {}  # at the first access, by region
        self.trips: dict[int, int] = defaultdict(int)  # by latch
        self._reached: dict[int, Mask] = defaultdict(bool)  # which threads, by basic block

    def resume(self) -> None:
        with suppress(KernelError):  # a block of one thread may fail where a whole one does not
            super().resume()

    def samples_of(self, latch: Position) -> int:
        return FEWEST_SAMPLES

    def on_block(self, path: ThreadPath) -> None:
        self._reached[path.position[-1]] = either(self._reached[path.position[-1]], path.mask)
        if self.around:
            (*_, latch), sampler = self.around[-1]
            self.trips[latch] = max(self.trips[latch], int((sampler.iteration * path.mask).max()) + 1)

    def on_access(self, made: MadeAccess) -> None:
        if made.access.scope == "global":
            self.origins.setdefault((made.access.step, made.access.buffer), made.base)

    @property
    def routes(self) -> Value:
        """Whether a thread ran a basic block, over the axes (basic block, block of the grid)."""
        return np.array([np.broadcast_to(mask, self.group.shape).ravel() for mask in self._reached.values()])

    def origins_of(self, step: PtxStep, name: str) -> Value | None:
        """For each block in order, how far its access is from the first block's. None if none made it.

        An address is computed for every lane, so a block whose guard failed has one too.
        """
        if (base := self.origins.get((step, name))) is None:
            return None
        return np.broadcast_to(base, self.group.shape).ravel() - base.item(0)


def first_threads(
    sliced: SlicedProgram, launch: PtxLaunch, blocks: Value, thread: Lane = (0, 0, 0)
) -> FirstThreads:
    """`thread` has the z, y and x of the one to run, which may be the first of a later warp."""
    group = BlockGroup(LaunchShape(launch.grid, (1, 1, 1)), blocks)
    group.ids |= dict(zip(THREAD_AXES, map(np.int64, thread[::-1])))
    return run_slice(FirstThreads, sliced, launch, group)


@dataclass
class AddressSweep:
    """The addresses of one instruction in one array, as one block and one of its threads meet them."""

    region: MemoryRegion
    writes: bool
    width: int
    loops: tuple[Position, ...]
    lane: Lane  # the thread that is followed
    threads: Value  # the distinct base addresses of its block, the first time
    offsets: set[int] = field(default_factory=set)  # that the instruction adds to those
    visits: list[tuple[int, ...]] = field(default_factory=list)  # each loop's iteration, and then the address

    @property
    def points(self) -> Value:
        """The block's addresses in the first iteration."""
        return np.add.outer(list(self.offsets or [0]), self.threads).ravel()

    def loop_strides(self) -> tuple[tuple[int, int], ...]:
        """For each loop, the bytes by which an iteration typically moves the address, and the iterations."""
        found = []
        for depth in range(len(self.loops)):
            starts: dict[int, int] = {}  # the first address of each iteration, in the outer loops' first
            for visit in self.visits:
                if visit[:depth] == self.visits[0][:depth]:
                    starts.setdefault(visit[depth], visit[-1])
            iterations, addresses = list(starts), list(starts.values())
            moves = sorted(
                abs(after - before) // max(late - early, 1)
                for before, after, early, late in zip(addresses, addresses[1:], iterations, iterations[1:])
            )
            found.append((moves[len(moves) // 2], iterations[-1] - iterations[0] + 1) if moves else (0, 1))
        return tuple(found)
