"""Which arrays a kernel may read or write, and which elements a whole launch stores to, without its data."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from workbench.ptx.data_flow import pointer_key
from workbench.sim.lanes import BlockGroup, Value, of_active
from workbench.sim.ptx.address_space import MemoryPlan
from workbench.sim.ptx.launch import GlobalArray, PtxLaunch
from workbench.sim.ptx.paths import Position, ThreadPath
from workbench.sim.ptx.profiler.counted_loops import FEWEST_SAMPLES
from workbench.sim.ptx.profiler.slice_runner import EnoughSeen, MadeAccess, SliceRunner, run_slice
from workbench.sim.ptx.profiler.sliced_program import ATOMICS, SlicedProgram, is_write, sliced
from workbench.sim.ptx.program import PtxProgram
from workbench.sim.running import GROUP_THREADS, in_groups


class PointerUses(NamedTuple):
    """The arrays, by the caller's numbers, and the variables that a kernel may reach in global memory."""

    read: frozenset[int]
    written: frozenset[int]
    written_variables: frozenset[str]  # the `__device__` ones


def pointer_uses(program: PtxProgram, arrays: Mapping[int, tuple[int, int]]) -> PointerUses:
    """`arrays` has, by each array's number, the position of its parameter and its pointer's offset in that.

    An access whose pointer cannot be followed, as in a called function, counts for every array.
    """
    params = program.kernel.params
    keys = {pointer_key(params[at].name, offset): number for number, (at, offset) in arrays.items()}
    # A 64-bit number that is added to a pointer looks like one.
    numbers = {pointer_key(param.name, at) for param in params for at in range(param.size)} - keys.keys()
    variables = {name for name, v in program.module.variables.items() if v.space == "global"} & program.used
    read, written = set[str](), set[str]()
    for instruction, places in sliced(program).places.items():
        for number, (scopes, origins) in enumerate(places):
            if not scopes or "global" in scopes:
                writes = number == 0 and is_write(instruction)
                reached = origins - numbers or keys.keys() | variables
                written.update(reached if writes else ())
                read.update(reached if not writes or instruction.name in ATOMICS else ())
    positions = (frozenset([keys[key] for key in found & keys.keys()]) for found in (read, written))
    return PointerUses(next(positions), next(positions), frozenset(written & variables))


class _StoreRunner(SliceRunner):
    """Runs every store to global memory that a group of blocks makes."""

    def __init__(self, sliced: SlicedProgram, launch: PtxLaunch, group: BlockGroup, plan: MemoryPlan) -> None:
        super().__init__(sliced, launch, group, plan)
        # Loops that write global memory, or that read or write what decides an address, run in full.
        decisive = {
            one
            for one, (place, *_) in sliced.places.items()
            if one in sliced.kept or (is_write(one) and (not place.scopes or "global" in place.scopes))
        }
        self.storing = {
            latch
            for nest, block in zip(sliced.latches, self.blocks)
            if any(step.instruction in decisive for step in block.steps)
            or (block.last and block.last.instruction.name == "call")
            for latch in nest
        }

    def samples_of(self, latch: Position) -> int:
        return 0 if latch[-1] in self.storing else FEWEST_SAMPLES


class _StoreMarker(_StoreRunner):
    """Flags the bytes of global memory that a group of blocks writes."""

    patience = 2**62  # no loop is cut short

    def __init__(
        self,
        sliced: SlicedProgram,
        launch: PtxLaunch,
        group: BlockGroup,
        plan: MemoryPlan,
        starts: dict[tuple[int, int], Value],
    ) -> None:
        super().__init__(sliced, launch, group, plan)
        self.starts = starts  # by the region's address and the access's width: a flag for each first byte

    def on_access(self, made: MadeAccess) -> None:
        access, region, base, offset, mask = made
        if access.scope == "global" and access.kind != "load" and mask is not False:
            size, width = region.buffer.nbytes, access.width
            if (region.start, width) not in self.starts:
                self.starts[region.start, width] = np.zeros(size, bool)
            [offsets] = of_active(mask, base + offset)
            if len(outside := offsets[(offsets < 0) | (offsets + width > size)]):
                reason = f"a thread writes at byte {outside[0]:,} of {access.buffer}, which has {size:,}"
                raise self.program.source.fault("out of bounds", reason, access.step.site)
            self.starts[region.start, width][offsets] = True


def stored_elements(program: PtxProgram, launch: PtxLaunch) -> dict[GlobalArray, Value]:
    """For each array, a flag for each element that any block writes. Only addresses are computed."""
    starts: dict[tuple[int, int], Value] = {}
    for blocks in in_groups(range(launch.blocks), max(GROUP_THREADS // launch.threads, 1)):
        runner = run_slice(_StoreMarker, sliced(program), launch, BlockGroup(launch, blocks), starts)
    masks = {}
    for array, (region, offset) in runner.state.space.arrays.items():
        written = np.zeros(region.buffer.nbytes, bool)
        for (start, width), flags in starts.items():
            for byte in range(width) if start == region.start else ():
                written[byte:] |= flags[: len(flags) - byte]
        own = written[offset : offset + array.size].reshape(math.prod(array.shape), array.dtype.itemsize)
        masks[array] = own.any(axis=1).reshape(array.shape)
    return masks


class _StoreReporter(_StoreRunner):
    """Reports the stores to one array, for a short while."""

    patience = 2**13

    def __init__(
        self,
        sliced: SlicedProgram,
        launch: PtxLaunch,
        group: BlockGroup,
        plan: MemoryPlan,
        array: GlobalArray,
        report: Callable[[Value, Value, Value], bool],
    ) -> None:
        super().__init__(sliced, launch, group, plan)
        self.array, self.report = array, report

    def on_block(self, path: ThreadPath) -> None:
        if self.work > 4 * self.patience:
            raise EnoughSeen

    def on_access(self, made: MadeAccess) -> None:
        access, region, base, offset, mask = made
        (home, start), item = self.state.space.arrays[self.array], self.array.dtype.itemsize
        if region is home and access.kind != "load" and mask is not False:
            firsts, *owners = of_active(mask, base + offset, self.group.blocks, self.group.thread_numbers)
            for byte in range(0, access.width, item):
                if self.report((firsts + byte - start) // item, *owners):
                    raise EnoughSeen


def report_stores(
    program: PtxProgram,
    launch: PtxLaunch,
    array: GlobalArray,
    blocks: Value,
    report: Callable[[Value, Value, Value], bool],
) -> None:
    """Call `report(elements, blocks, threads)` for some blocks' stores to an array, until it gives True."""
    run_slice(_StoreReporter, sliced(program), launch, BlockGroup(launch, blocks), array, report)
