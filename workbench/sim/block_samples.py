"""Running some of a large kernel's blocks, with the blocks of earlier launches that they depend on."""

from collections.abc import Collection, Iterator, Mapping
from math import prod
from typing import Any

import numpy as np

from workbench import ir
from workbench.integer_sets import distinct
from workbench.ir import Buffer, Scope
from workbench.sim.lanes import LaunchShape, Mask, Value, in_batches, of_active
from workbench.sim.launch import Functions, Launch, Site, prepare
from workbench.sim.profiler.address_interpreter import AddressInterpreter
from workbench.sim.profiler.address_slice import address_slice
from workbench.sim.running import GROUP_LANES, GROUP_THREADS, check_blocks, in_groups, require_written

SAMPLE_STEPS = 2**22  # statements over all threads, for the blocks that are picked in one launch
SAMPLE_BLOCKS = (3, 64)  # the fewest and the most
_NOBODY = -1

Marks = dict[Buffer, Value]  # an array with an entry for each cell


class BlockSample:
    """The first, the last and some random blocks of each launch that writes an output.

    The constructor computes the store addresses of all blocks, and raises if an output is not fully written.
    """

    def __init__(self, functions: Functions, values: Mapping[str, Any], outputs: Collection[str]) -> None:
        self.launches = [launch for launch in prepare(functions, values) if not launch.is_empty]
        self.outputs = outputs
        writers = [_writers(launch, values) for launch in self.launches]
        for name in outputs:
            written = np.zeros(values[name].shape, bool)
            for owners in (by_name[name] for by_name in writers if name in by_name):
                written |= owners.reshape(written.shape) != _NOBODY
            require_written(self.launches, name, written)

        self.blocks: list[Value] = []
        read: dict[str, Value] = {}  # which cells of each buffer the blocks of later launches read
        for launch, owners in zip(self.launches[::-1], writers[::-1]):
            needed = [owners[name][read[name]] for name in owners.keys() & read.keys()]
            picked = picked_blocks(launch, launch.steps) if owners.keys() & set(outputs) else np.arange(0)
            blocks = distinct(np.concatenate([picked, *needed]))
            blocks = blocks[blocks != _NOBODY]
            self.blocks.insert(0, blocks)
            _mark_reads(launch, blocks, values, set[str]().union(*writers), read)

    def check(self, values: Mapping[str, Any]) -> dict[str, Value]:
        """Run the blocks with every check on. It gives, by output, which elements they wrote."""
        return check_blocks(self.launches, self.blocks, values, self.outputs)


def can_sample(functions: Functions, values: Mapping[str, Any]) -> bool:
    """Whether some blocks can be checked alone: none waits for others, and each cell has one writer."""
    launches = prepare(functions, values)
    written = [buffer for launch in launches for buffer in launch.written if buffer.scope is Scope.GLOBAL]
    return len(set(written)) == len(written) and not any(launch.needs_all_blocks for launch in launches)


def picked_blocks(launch: LaunchShape, steps: int) -> Value:
    """The first block, the last, and as many random ones as SAMPLE_STEPS allows at `steps` a thread."""
    count = int(np.clip(SAMPLE_STEPS // max(launch.threads * steps, 1), *SAMPLE_BLOCKS))
    others = np.random.default_rng(0).choice(launch.blocks, min(count, launch.blocks), replace=False)
    return np.union1d([0, launch.blocks - 1], others[: count - 2] if count < launch.blocks else others)


def _writers(launch: Launch, values: Mapping[str, Any]) -> dict[str, Value]:
    """For each global buffer that the launch writes, the block that writes each cell."""
    owners = {
        buffer: np.full(launch.size(buffer), _NOBODY, np.min_scalar_type(-launch.blocks))
        for buffer in launch.written
        if buffer.scope is Scope.GLOBAL
    }
    _mark_cells(launch, range(launch.blocks), values, owners, writes=True)
    return {buffer.name: blocks for buffer, blocks in owners.items()}


def _mark_reads(
    launch: Launch, blocks: Value, values: Mapping[str, Any], names: set[str], read: dict[str, Value]
) -> None:
    """Set in `read` the flags of the cells that these blocks read of the buffers in `names`."""
    buffers = [param for param in launch.function.params if isinstance(param, Buffer) and param.name in names]
    flags = {buffer: read.setdefault(buffer.name, np.zeros(launch.size(buffer), bool)) for buffer in buffers}
    if address_slice(launch).buffers:  # which cells it reads is not known before it runs
        for cells in flags.values():
            cells.fill(True)
    else:
        _mark_cells(launch, blocks, values, flags, writes=False)


def _mark_cells(launch: Launch, blocks: Value, values: Mapping[str, Any], marks: Marks, writes: bool) -> None:
    """Mark the cells that these blocks write with the writer's number, or those they read with True."""
    for group in in_groups(blocks, GROUP_THREADS // launch.threads) if marks else ():
        _CellMarker(launch, group, values, marks, writes).run()


class _CellMarker(AddressInterpreter):
    """Does the work of `_mark_cells` for one group of blocks, computing no data."""

    def __init__(self, launch: Launch, blocks: Value, values: Mapping[str, Any], marks: Marks, writes: bool):
        self.marks, self.writes = marks, writes
        sites = [site for site in launch.sites if any(map(self._is_wanted, site.accesses))]
        super().__init__(launch, blocks, values, only=sites)

    def _is_wanted(self, access: ir.Access) -> bool:
        return access.writes == self.writes and access.element.buffer in self.marks

    def batches(self, loop: Site, trips: int) -> Iterator[Value]:
        lanes = self.group.size * prod(len(steps) for _, steps in self.batched)
        return in_batches(trips, 8 * GROUP_LANES // lanes)

    def perform(self, site: Site, mask: Mask) -> None:
        if not isinstance(copy := site.statement, ir.TensorCopy):
            return super().perform(site, mask)
        if self._is_wanted(copy.memory_operands()[0]):
            cells, blocks, _ = self.box_cells(site, copy, mask)
            self.marks[copy.cell.buffer].put(cells, blocks if self.writes else True, mode="clip")

    def on_access(self, site: Site, access: ir.Access, offset: Value, mask: Mask) -> None:
        if mask is not False and self._is_wanted(access) and self.marks[access.element.buffer].size:
            cells, blocks = of_active(mask, self.widened(offset, access.lanes), self.group.blocks)
            self.marks[access.element.buffer].put(cells, blocks if self.writes else True, mode="clip")
