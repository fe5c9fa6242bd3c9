"""Asynchronous copies. Each completes as late as CUDA allows, so that a missing wait shows as a fault."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass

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
class _ArrivalAfterCopies:
    """Copies that report to an `mbarrier`. They land when a thread tests it."""

    barrier: Hashable
    mask: Mask  # the threads in which they have not landed
    copies: list[_PendingCopy]


class CopyQueue:
    """The copies that the threads of a group of blocks have started, as `cp.async` groups them."""

    def __init__(self, memory: CheckedMemory) -> None:
        self.memory, self.committed = memory, np.int64(0)
        self.copies: list[_PendingCopy] = []
        self.arrivals: list[_ArrivalAfterCopies] = []

    def start(self, site: int, buffer: Allocation, offset: Value, tracked: Tracked, mask: Mask) -> None:
        self.memory.start_copy(site, buffer, offset, tracked, mask)
        self.copies.append(_PendingCopy(site, buffer, offset, tracked, mask, self.committed))

    def commit(self, mask: Mask) -> None:
        self.committed = self.committed + mask

    def wait(self, pending: int, mask: Mask) -> None:
        """Complete all of each thread's committed groups but the latest `pending`."""
        for copy in self.copies:
            self._land(copy, both(mask, copy.group < self.committed - pending))
        self.copies = [copy for copy in self.copies if copy.mask is not False]

    def report_to(self, barrier: Hashable, mask: Mask) -> None:
        """Tie all that these threads have started to an `mbarrier`."""
        self.arrivals.append(_ArrivalAfterCopies(barrier, mask, list(self.copies)))

    def land_for(self, barrier: Hashable, blocks: Value) -> Iterator[Mask]:
        """Complete these blocks' copies for one `mbarrier`, and yield the threads of each `report_to`."""
        for arrival in self.arrivals:
            if arrival.barrier == barrier and (threads := both(arrival.mask, blocks)) is not False:
                for copy in arrival.copies:
                    self._land(copy, threads)
                arrival.mask = both(arrival.mask, np.logical_not(threads))
                yield threads
        self.arrivals = [arrival for arrival in self.arrivals if arrival.mask is not False]
        self.copies = [copy for copy in self.copies if copy.mask is not False]

    def _land(self, copy: _PendingCopy, mask: Mask) -> None:
        if (landing := both(copy.mask, mask)) is not False:
            self.memory.end_copy(copy.site, copy.buffer, copy.offset, copy.tracked, landing)
            copy.mask = both(copy.mask, np.logical_not(landing))
