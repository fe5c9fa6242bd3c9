"""Asynchronous copies. Each completes as late as CUDA allows, so that a missing wait shows as a fault."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from workbench.sim.lanes import Mask, Tracked, Value, both
from workbench.sim.sanitizer.allocation import Allocation
from workbench.sim.sanitizer.memory import CheckedMemory


@dataclass
class _PendingCopy:
    site: int
    buffer: Allocation
    offset: Value
    tracked: Tracked
    mask: Mask  # the threads in which it has not landed
    group: Value  # how many groups each thread had committed before it


@dataclass
class BulkCopy:
    """Copies that report to an `mbarrier`, which counts their bytes. They land when a thread tests it."""

    barrier: Value  # its address
    size: Value
    mask: Mask  # the threads in which it has not landed
    pieces: list[_PendingCopy] = field(default_factory=list)


class CopyQueue:
    """The copies that the threads of a group of blocks have started, as `cp.async` groups them."""

    def __init__(self, memory: CheckedMemory) -> None:
        self.memory, self.committed = memory, np.int64(0)
        self.copies: list[_PendingCopy] = []
        self.bulk: list[BulkCopy] = []

    def start(
        self,
        site: int,
        buffer: Allocation,
        offset: Value,
        tracked: Tracked,
        mask: Mask,
        bulk: BulkCopy | None = None,
    ) -> None:
        self.memory.start_copy(site, buffer, offset, tracked, mask)
        queue = bulk.pieces if bulk else self.copies
        queue.append(_PendingCopy(site, buffer, offset, tracked, mask, self.committed))

    def commit(self, mask: Mask) -> None:
        self.committed = self.committed + mask

    def wait(self, pending: int, mask: Mask) -> None:
        """Complete all of each thread's committed groups but the latest `pending`."""
        for copy in self.copies:
            self._land(copy, both(mask, copy.group < self.committed - pending))
        self.copies = [copy for copy in self.copies if copy.mask is not False]

    def land_bulk(self, barrier: int, blocks: Value) -> Iterator[tuple[BulkCopy, Mask]]:
        """Complete these blocks' bulk copies for one `mbarrier`, and yield each with its threads."""
        for bulk in self.bulk:
            if (threads := both(bulk.mask, (bulk.barrier == barrier) & blocks)) is not False:
                for piece in bulk.pieces:
                    self._land(piece, threads)
                bulk.mask = both(bulk.mask, np.logical_not(threads))
                yield bulk, threads
        self.bulk = [bulk for bulk in self.bulk if bulk.mask is not False]

    def _land(self, copy: _PendingCopy, mask: Mask) -> None:
        if (landing := both(copy.mask, mask)) is not False:
            self.memory.end_copy(copy.site, copy.buffer, copy.offset, copy.tracked, landing)
            copy.mask = both(copy.mask, np.logical_not(landing))
