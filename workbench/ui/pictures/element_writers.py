"""Finds which thread writes each element in the top left corner of a tensor, without running every block."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod
from typing import Self

import numpy as np

from workbench import cost_model, ir
from workbench.cost_model.ptx_profile import PtxLaunchProfile
from workbench.sim.lanes import Mask, Value, of_active
from workbench.sim.launch import Site
from workbench.sim.profiler.address_interpreter import AddressInterpreter
from workbench.sim.ptx.profiler import report_stores
from workbench.targets import THREAD_AXES

ROWS, COLUMNS, VECTOR = 16, 32, 256  # the size of the corner that is drawn, for a matrix and for a vector
UNKNOWN = -1
_MOST_BLOCKS = 2**15  # that are probed for the first element they write
_MOST_LANES = 2**18  # threads times loop iterations, for one store


@dataclass(frozen=True, eq=False)
class Writers:
    """For each element of the corner, the number of the block and of the thread that write it, or UNKNOWN."""

    shape: tuple[int, ...]  # of the whole tensor
    launch: cost_model.LaunchProfile | PtxLaunchProfile
    blocks: Value
    threads: Value
    are_updates: bool = False  # whether the launch changes a scatter's cells, which an earlier one filled

    @classmethod
    def unknown(cls, shape: tuple[int, ...], launch: cost_model.LaunchProfile | PtxLaunchProfile) -> Self:
        height, width = (1, 1, *shape)[-2:]
        corner = min(height, ROWS), min(width, COLUMNS if len(shape) > 1 else VECTOR)
        return cls(shape, launch, *np.full((2, *corner), UNKNOWN))

    @property
    def is_complete(self) -> bool:
        return bool((self.threads != UNKNOWN).all())

    def record(self, offsets: Value, blocks: Value, threads: Value) -> bool:
        """Add some writes, and say whether the corner is now complete. An element's first writer wins."""
        row, column = np.divmod(offsets, (1, *self.shape)[-1])
        rows, columns = self.threads.shape
        new = np.flatnonzero((offsets >= 0) & (row < rows) & (column < columns))[::-1]
        new = new[self.threads[row[new], column[new]] == UNKNOWN]
        self.blocks[row[new], column[new]], self.threads[row[new], column[new]] = blocks[new], threads[new]
        return self.is_complete


class _StoreRecorder(AddressInterpreter):
    """Records the stores to one buffer by some blocks, in at most `budget` iterations of their loops."""

    def __init__(
        self, launch: cost_model.LaunchProfile, buffer: ir.Buffer, blocks: Value, budget: int
    ) -> None:
        stores = [site for site in launch.sample.launch.sites if _writes(site, buffer)]
        super().__init__(launch.sample.launch, blocks, launch.sample.values, only=stores)
        self.buffer, self.recorded = buffer, list[list[Value]]()
        needed = [site for site in self.launch.sites if site in (self.needed or ())]
        self.iterations = {loop: loop.trips for site in needed for loop in site.loops}
        for site in needed:
            while prod(self.iterations[loop] for loop in site.loops) > max(budget, 1):
                longest = max(site.loops, key=self.iterations.__getitem__)
                self.iterations[longest] = (self.iterations[longest] + 1) // 2

    def skim(self, site: Site, root: ir.Expr, mask: Mask) -> None:
        """Skip the loads in an expression, since only stores are recorded."""

    def batches(self, loop: Site, trips: int) -> Iterator[Value]:
        yield np.arange(min(trips, self.iterations.get(loop, 1)))

    def on_access(self, site: Site, access: ir.Access, offset: Value, mask: Mask) -> None:
        if access.writes and access.element.buffer is self.buffer and mask is not False:
            if isinstance(site.statement, ir.TensorCopy):
                return self.recorded.append(self.box_cells(site, site.statement, mask))
            offsets = self.widened(offset, access.lanes)
            self.recorded.append(of_active(mask, offsets, self.group.blocks, self.group.thread_numbers))

    def writes(self) -> list[Value]:
        """Run, and give three arrays: the offset, the block and the thread of each element written."""
        self.run()
        return [np.concatenate([np.zeros(0, int), *(store[n] for store in self.recorded)]) for n in range(3)]


def _writes(site: Site, buffer: ir.Buffer) -> bool:
    return any(access.writes and access.element.buffer is buffer for access in site.accesses)


def _blocks_near(
    launch: cost_model.LaunchProfile, buffer: ir.Buffer, row_starts: Value, columns: int
) -> Value:
    """The blocks that may write the corner. In a large grid, they are found from thread 0's first store."""
    sizes = launch.sample.launch
    if sizes.blocks * sizes.threads <= _MOST_LANES // 64:
        return np.arange(sizes.blocks)
    near = np.ix_(*(np.arange(min(extent, COLUMNS)) for extent in sizes.grid))
    blocks = np.union1d(
        np.arange(min(sizes.blocks, _MOST_BLOCKS)), np.ravel_multi_index(near, sizes.grid, order="F")
    )
    probe = _StoreRecorder(launch, buffer, blocks, budget=1)
    probe.group.thread_numbers = np.zeros((1, 1, 1, 1), int)
    probe.scope |= {axis: probe.scope[axis]._replace(value=np.int64(0)) for axis in THREAD_AXES}
    offsets, owners, _ = probe.writes()
    if not len(offsets):
        return blocks[:COLUMNS]
    order = np.argsort(offsets, kind="stable")
    firsts: Value = np.searchsorted(offsets[order], row_starts, side="right") - 1
    lasts = np.searchsorted(offsets[order], row_starts + columns)
    return np.unique(np.concatenate([owners[order[max(a, 0) : max(b, 1)]] for a, b in zip(firsts, lasts)]))


def _nearest_first(grid: tuple[int, ...]) -> Value:
    """The numbers of a grid's first blocks: alternately in their own order, and outwards from block 0."""
    places = np.indices([min(extent, COLUMNS) for extent in grid]).reshape(len(grid), -1)
    outwards = np.ravel_multi_index(
        tuple(places[:, np.argsort(places.max(0), kind="stable")]), grid, order="F"
    )
    in_order = np.arange(min(prod(grid), _MOST_BLOCKS))
    turns = np.concatenate([np.arange(len(outwards)), in_order])
    blocks = np.concatenate([outwards, in_order])[np.argsort(turns, kind="stable")]
    return blocks[np.sort(np.unique(blocks, return_index=True)[1])]


def _ptx_writers(profile: cost_model.Profile, name: str) -> Writers | None:
    """Run ever more blocks of the last launch that writes the array, until the corner is complete."""
    writing = [
        one for one in profile.launches if any(a.buffer == name and a.kind != "load" for a in one.accesses)
    ]
    if not writing:
        return None
    program, launch = writing[-1].sample.program, writing[-1].sample.launch
    array = next(array for array in launch.arrays if array.name == name)
    if not array.size:
        return None
    writers = Writers.unknown(array.shape, writing[-1])
    blocks = _nearest_first(launch.grid)[: 2 * _MOST_LANES // launch.threads]
    for some in np.split(blocks, [lanes // launch.threads for lanes in (2**13, 2**16)]):
        if len(some) and not writers.is_complete:
            report_stores(program, launch, array, np.sort(some), writers.record)
    return writers


def writers_of(profile: cost_model.Profile, name: str) -> Writers | None:
    """The writers of a tensor's corner, in its last two dimensions. None if no launch writes it."""
    if profile.is_handwritten:
        return _ptx_writers(profile, name)
    written = [
        (launch, buffer)
        for launch in profile.launches
        for buffer in launch.sample.launch.written
        if buffer.name == name and buffer.scope is ir.Scope.GLOBAL
    ]
    if not written:
        return None
    launch, buffer = written[-1]
    shape = launch.sample.launch.shape(buffer)
    if not prod(shape):
        return None
    has_atomics = any(row.kind == "atomic" and row.buffer == name for row in launch.accesses)
    writers = replace(Writers.unknown(shape, launch), are_updates=has_atomics or len(written) > 1)
    rows, columns = writers.threads.shape
    chosen = _blocks_near(launch, buffer, np.arange(rows) * (1, *shape)[-1], columns)
    budget = _MOST_LANES // (len(chosen) * launch.sample.launch.threads)
    writers.record(*_StoreRecorder(launch, buffer, chosen, budget).writes())
    return writers
