"""Asynchronous copies. Each completes as late as CUDA allows, so that a missing wait shows as a fault."""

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


class CopyQueue:
    """The copies that the threads of a group of blocks have started, as `cp.async` groups them."""

    def __init__(self, memory: CheckedMemory) -> None:
        self.memory, self.committed = memory, np.int64(0)
        self.copies: list[_PendingCopy] = []

    def start(self, site: int, buffer: Allocation, offset: Value, tracked: Tracked, mask: Mask) -> None:
        self.memory.start_copy(site, buffer, offset, tracked, mask)
        self.copies.append(_PendingCopy(site, buffer, offset, tracked, mask, self.committed))

    def commit(self, mask: Mask) -> None:
        self.committed = self.committed + mask

    def wait(self, pending: int, mask: Mask) -> None:
        """Complete all of each thread's committed groups but the latest `pending`."""
        for copy in self.copies:
            landing = both(both(copy.mask, mask), copy.group < self.committed - pending)
            if landing is not False:
                self.memory.end_copy(copy.site, copy.buffer, copy.offset, copy.tracked, landing)
                copy.mask = both(copy.mask, np.logical_not(landing))
        self.copies = [copy for copy in self.copies if copy.mask is not False]
