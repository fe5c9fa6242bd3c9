"""Race detection. Lock step hides races from the results, so they are found from each cell's history.

Two accesses are ordered if one thread made both, or if they are from one block with a barrier between them.
"""

from typing import NamedTuple

import numpy as np

from workbench.sim.lanes import Mask, Value, of_active

_THREAD_BITS = 10
_MOST_DEFERRED = 2**22  # lanes


class Stamps:
    """Packs an access's (block, phase, thread, site) into an integer stamp. Phase is 1 + barriers passed."""

    def __init__(self, blocks: int, sites: int) -> None:
        self.thread_shift = sites.bit_length()
        self.phase_shift = self.thread_shift + _THREAD_BITS
        self.block_shift = 62 - blocks.bit_length()
        # XOR with this reverses the order of blocks and of threads, so that a maximum finds the lowest.
        self.mirror = 2**62 - 2**self.block_shift + 2**self.phase_shift - 2**self.thread_shift

    def pack(self, block: Value, phase: Value, thread: Value, site: int) -> Value:
        return (block << self.block_shift | phase << self.phase_shift | site) | thread << self.thread_shift

    def unpack(self, stamp: int) -> tuple[int, int, int]:
        """The block, the thread and the site."""
        thread, site = divmod(stamp % 2**self.phase_shift, 2**self.thread_shift)
        return stamp >> self.block_shift, thread, site

    def unordered(self, earlier: Value, later: Value) -> Value:
        """Whether they are from different blocks, or from different threads with no barrier between."""
        change = earlier ^ later
        same_phase_other_thread = (change >= 2**self.thread_shift) & (change < 2**self.phase_shift)
        return same_phase_other_thread | (change >= 2**self.block_shift)


class Race(NamedTuple):
    """Two unordered accesses to one cell, as stamps. At least one is a write."""

    offset: int
    column: int  # which block of the group, for shared memory
    earlier: int
    earlier_writes: bool
    later: int


class AccessHistory:
    """For each cell of a buffer, the stamps of its last write and of two reads.

    Two are enough: the highest and the lowest block, and within a block's latest phase the highest and the
    lowest thread. If a write is ordered after both, it is ordered after every read.
    """

    def __init__(self, size: int, stamps: Stamps) -> None:
        self.size, self.stamps = size, stamps
        self.columns = 1
        self.writers = np.zeros(size, np.int64)
        self.readers: list[Value] = []

    def _lanes(self, offset: Value, stamp: Value, mask: Mask) -> list[Value]:
        return of_active(mask, offset, stamp)

    def _race(self, cells: Value, earlier: Value, later: Value, writes: bool, mirror: int = 0) -> Race | None:
        """The first lane whose `later` access races with the `earlier` one on record, if any does."""
        if not earlier.any():
            return None
        racing = (earlier != 0) & self.stamps.unordered(earlier ^ mirror, later)
        if not racing.any():
            return None
        lane = racing.argmax()
        offset, column = divmod(int(cells[lane]), self.columns)
        return Race(offset, column, int(earlier[lane]) ^ mirror, writes, int(later[lane]))

    def read(self, offset: Value, stamp: Value, mask: Mask) -> Race | None:
        cells, stamp = self._lanes(offset, stamp, mask)
        self.readers = self.readers or [np.zeros(len(self.writers), np.int64) for _ in range(2)]
        np.maximum.at(self.readers[0], cells, stamp)
        np.maximum.at(self.readers[1], cells, stamp ^ self.stamps.mirror)
        return self._race(cells, self.writers.take(cells), stamp, True)

    def write(self, offset: Value, stamp: Value, mask: Mask) -> Race | None:
        cells, stamp = self._lanes(offset, stamp, mask)
        race = self._race(cells, self.writers.take(cells), stamp, True)
        for readers, mirror in zip(self.readers, (0, self.stamps.mirror)):
            race = race or self._race(cells, readers.take(cells), stamp, False, mirror)
        self.writers[cells] = stamp
        kept = self.writers.take(cells)  # where two lanes wrote one cell, one of them finds the other's stamp
        return race or (None if (kept == stamp).all() else self._race(cells, kept, stamp, True))


class SharedAccessHistory(AccessHistory):
    """The access history of a shared buffer, with two optimizations.

    All blocks share one history while their accesses are the same. And a read is only recorded once a write
    of the same phase may overlap it, which in a correct kernel is rare.
    """

    def __init__(self, size: int, stamps: Stamps, blocks: int) -> None:
        super().__init__(size, stamps)
        self.blocks = blocks
        self.deferred: list[tuple[Value, Value, Mask]] = []
        self.written: tuple[int, int] | None = None  # the span of this phase's writes

    def _lanes(self, offset: Value, stamp: Value, mask: Mask) -> list[Value]:
        if self.columns == 1 and np.broadcast(offset, stamp, mask).shape[-1] > 1:
            self.columns = self.blocks
            self.writers, *self.readers = (np.repeat(a, self.blocks) for a in (self.writers, *self.readers))
        if self.columns > 1:
            offset = offset * self.columns + np.arange(self.columns)
        return of_active(mask, offset, stamp)

    def _near_writes(self, offset: Value) -> bool:
        return bool(self.written and offset.max() >= self.written[0] and offset.min() <= self.written[1])

    def read(self, offset: Value, stamp: Value, mask: Mask) -> Race | None:
        size = offset.size + stamp.size + np.size(mask)
        if (len(self.deferred) + 1) * size > _MOST_DEFERRED or self._near_writes(offset):
            return super().read(offset, stamp, mask)
        self.deferred.append((offset, stamp, mask))
        return None

    def write(self, offset: Value, stamp: Value, mask: Mask) -> Race | None:
        low, high = self.written or (self.size, 0)
        self.written = min(low, offset.min()), max(high, offset.max())
        waiting, self.deferred = self.deferred, []
        for access in waiting:
            self.read(*access)
        return super().write(offset, stamp, mask)

    def pass_barrier(self) -> None:
        """Forget the deferred reads: once every block has passed a barrier, nothing can race with them."""
        self.deferred, self.written = [], None
