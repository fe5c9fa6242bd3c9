"""Race detection. Lock step hides races from the results, so they are found from each cell's history.

Two accesses to a cell race if one writes, they are not both atomic, and neither happens before the other.
"""

from collections.abc import Callable
from functools import cached_property
from heapq import heappop, heappush
from itertools import chain
from typing import NamedTuple

import numpy as np

from workbench.sim.lanes import Mask, Value, of_active
from workbench.sim.sanitizer.ordering import Ordering, StrongAccess
from workbench.sim.sanitizer.stamps import Stamps

_MOST_DEFERRED = 2**22  # lanes
# The kinds of access of which a cell remembers two, named by the verb that a message uses.
READS, POLLS, UPDATES = "reads", "polls", "updates"
_BLOCK_UPDATES, WRITES = "makes a block-scoped update of", "writes"
_Read = tuple[Value, Value, Mask]  # the offsets, the stamps and the threads


class Race(NamedTuple):
    """Two unordered accesses to one cell, as stamps. At least one is a write."""

    offset: int
    column: int  # which block of the group, for shared memory
    earlier: int
    earlier_kind: str
    later: int


class HarmlessReads(NamedTuple):
    """The sites of reads that do not race with a certain write by another thread of their block."""

    shuffled: list[int]  # their values pass a shuffle before the write, so the whole warp has made them
    only_stored: list[int]  # only this write uses their values, so a thread that skips it does not need them


# Given the stamps of earlier and later accesses that would race, it says which pairs do no harm.
Excuse = Callable[[Value, Value], Value]


class StoredValues:
    """The values of a plain write, for a history that lets threads store the same value to one cell."""

    def __init__(
        self, value: Value, before: Value, after: Callable[[], Value], excuse: Excuse | None
    ) -> None:
        """`before` and `after` are what each lane's cell holds on either side of the write."""
        self.value, self.before, self.after, self.excuse = value, before, after, excuse
        self.repeat: Race | None = None  # set by the history: a race that equal values made harmless

    @cached_property
    def is_unchanged(self) -> Value:
        return self.before == self.value

    @cached_property
    def is_kept(self) -> Value:
        return self.after() == self.value


class AccessHistory:
    """For each cell of a buffer, the stamps of its last plain write, and of two accesses of each other kind.

    The two are from the highest and the lowest block, and within a block's latest phase from the highest and
    the lowest thread. If a write is ordered after both by barriers, it is ordered after all. Finer ordering
    can hide a race with a third access, but never makes one up.
    """

    is_shared = False

    def __init__(self, size: int, stamps: Stamps) -> None:
        self.size, self.stamps = size, stamps
        self.columns, self.has_writes = 1, False
        self.writers = np.zeros(size, np.int64)
        self.others: dict[str, list[Value]] = {}  # the highest stamps, and the highest mirrored ones

    @property
    def written(self) -> Value:
        """Whether anything has written each cell."""
        return (self.writers != 0) | (UPDATES in self.others and self.others[UPDATES][0] != 0)

    def read(
        self, offset: Value, stamp: Value, mask: Mask, ordering: Ordering, is_coherent: bool
    ) -> Race | None:
        cells, stamp = self._lanes(offset, stamp, mask)
        self._record(READS, cells, stamp)
        return self._race_with((WRITES, UPDATES), cells, stamp, ordering, is_coherent)

    def write(
        self, offset: Value, stamp: Value, mask: Mask, ordering: Ordering, values: StoredValues | None
    ) -> Race | None:
        """Check and record a plain write. With `values`, writes of the same value do not race."""
        (cells, stamps), self.has_writes = self._lanes(offset, stamp, mask), True

        def where(condition: Value) -> Value:
            """The lanes for which it holds, in all the blocks that they stand for."""
            shape = np.broadcast(offset, stamp, mask, np.empty(self.columns)).shape
            condition = condition.all(-1, keepdims=True) if shape[-1] == 1 else condition
            return of_active(mask, np.broadcast_to(condition, shape))[0]

        if race := self._race_with(
            (READS, POLLS), cells, stamps, ordering, excuse=values.excuse if values else None
        ):
            return race
        if race := self._race_with((WRITES, UPDATES), cells, stamps, ordering):
            if values is None:
                return race
            same, values.repeat = where(values.is_unchanged), race
            if race := self._race_with((WRITES, UPDATES), cells[~same], stamps[~same], ordering):
                return race
            same = same & (self.writers.take(cells) != 0)
            self._record(UPDATES, cells[same], self.writers.take(cells[same]))  # so that it is not forgotten
        elif ordering.observed:  # older accesses are ordered before this one, and would hide newer ones
            for stamps_of_kind in self.others.values():
                stamps_of_kind[0][cells] = stamps_of_kind[1][cells] = 0
        self.writers[cells] = stamps
        kept = self.writers.take(cells)  # where two lanes wrote one cell, one of them finds the other's stamp
        if not (lost := kept != stamps).any():
            return None
        if values is not None:
            values.repeat = self._first(lost, cells, kept, WRITES, stamps)
            self._record(UPDATES, cells[lost], stamps[lost])
            lost = ~where(values.is_kept)
            if lost.any():  # name two threads whose values differ
                self.writers[cells[~lost]] = stamps[~lost]
                kept = self.writers.take(cells)
        return self._first(lost, cells, kept, WRITES, stamps) if lost.any() else None

    def strong(
        self, offset: Value, stamp: Value, mask: Mask, ordering: Ordering, access: StrongAccess
    ) -> Race | None:
        """Check and record an atomic or volatile access."""
        cells, stamp = self._lanes(offset, stamp, mask)
        race = self._race_with((WRITES, READS) if access.writes else (WRITES,), cells, stamp, ordering)
        self._record(UPDATES if access.writes else POLLS, cells, stamp)
        self.has_writes |= access.writes
        if not self.is_shared:  # an atomic whose scope is the block is not atomic for other blocks
            kind = UPDATES if access.within_block else _BLOCK_UPDATES
            race = race or self._race_with((kind,), cells, stamp, ordering, excuse=self.stamps.in_one_block)
            if access.within_block and access.writes:
                self._record(_BLOCK_UPDATES, cells, stamp)
        # A thread that tests its ticket may know that it came last, so keep only the last one's stamp.
        if access.reads and access.writes and access.is_tested:
            highest, mirrored = self.others[UPDATES]
            highest[cells] = 0
            np.maximum.at(highest, cells, stamp)
            mirrored[cells] = 0
        return race

    def before_async(
        self, offset: Value, stamp: Value, mask: Mask, ordering: Ordering, writes: bool
    ) -> Race | None:
        """Check that an asynchronous access starts after these ones. A write then stands for them all."""
        cells, stamp = self._lanes(offset, stamp, mask)
        race = self._race_with((WRITES, UPDATES, READS, POLLS)[: 4 if writes else 2], cells, stamp, ordering)
        for record in [self.writers, *chain(*self.others.values())] if writes else ():
            record[cells] = 0
        return race

    def _lanes(self, offset: Value, stamp: Value, mask: Mask) -> list[Value]:
        """The cell and the stamp of each active lane."""
        return of_active(mask, offset, stamp)

    def _record(self, kind: str, cells: Value, stamp: Value) -> None:
        if kind not in self.others:
            self.others[kind] = [np.zeros(len(self.writers), np.int64) for _ in range(2)]
        np.maximum.at(self.others[kind][0], cells, stamp)
        np.maximum.at(self.others[kind][1], cells, stamp ^ self.stamps.mirror)

    def _race_with(
        self,
        kinds: tuple[str, ...],
        cells: Value,
        later: Value,
        ordering: Ordering,
        is_coherent: bool = True,
        excuse: Excuse | None = None,
    ) -> Race | None:
        """The first lane whose access races with one of these kinds on record, if any does."""
        for kind in kinds:
            records = [self.writers] if kind == WRITES else self.others.get(kind, [])
            for record, mirror in zip(records, (0, self.stamps.mirror)):
                if not (found := record.take(cells)).any():
                    continue
                earlier: Value = found ^ mirror if mirror else found
                racing = (found != 0) & self.stamps.unordered(earlier, later)
                if excuse and racing.any():
                    racing[racing] = ~excuse(earlier[racing], later[racing])
                if racing.any():
                    columns = cells[racing] % self.columns if self.is_shared else None
                    racing[racing] = ~ordering.orders(earlier[racing], later[racing], columns, is_coherent)
                    if racing.any():
                        return self._first(racing, cells, earlier, kind, later)
        return None

    def _first(self, racing: Value, cells: Value, earlier: Value, kind: str, later: Value) -> Race:
        lane = racing.argmax()
        return Race(*divmod(int(cells[lane]), self.columns), int(earlier[lane]), kind, int(later[lane]))


class SharedAccessHistory(AccessHistory):
    """The access history of a shared buffer, with two optimizations.

    All blocks share one history while their accesses are the same. And a read is only recorded once a write
    of the same phase may overlap it, which in a correct kernel is rare.
    """

    is_shared = True

    def __init__(self, size: int, stamps: Stamps, blocks: int) -> None:
        super().__init__(size, stamps)
        self.blocks = blocks
        self.deferred: list[_Read] = []
        # Deferred reads that a write has missed, below and above its span, in heaps with the nearest first.
        self.missed: tuple[list[tuple[int, int, _Read]], ...] = [], []
        self.deferred_lanes = 0
        self.span: tuple[int, int] | None = None  # of this phase's writes

    def read(
        self, offset: Value, stamp: Value, mask: Mask, ordering: Ordering, is_coherent: bool
    ) -> Race | None:
        size = offset.size + stamp.size + np.size(mask)
        if self.deferred_lanes + size > _MOST_DEFERRED or self._near_writes(offset):
            return super().read(offset, stamp, mask, ordering, True)
        self.deferred_lanes += size
        self.deferred.append((offset, stamp, mask))
        return None

    def write(
        self, offset: Value, stamp: Value, mask: Mask, ordering: Ordering, values: StoredValues | None
    ) -> Race | None:
        self._widen_span(offset)
        return super().write(offset, stamp, mask, ordering, values)

    def strong(
        self, offset: Value, stamp: Value, mask: Mask, ordering: Ordering, access: StrongAccess
    ) -> Race | None:
        if access.writes:
            self._widen_span(offset)
        return super().strong(offset, stamp, mask, ordering, access)

    def before_async(
        self, offset: Value, stamp: Value, mask: Mask, ordering: Ordering, writes: bool
    ) -> Race | None:
        if writes and (self.span or self.deferred):
            self._widen_span(offset)
        return (
            super().before_async(offset, stamp, mask, ordering, writes) if self._near_writes(offset) else None
        )

    def pass_barrier(self) -> None:
        """Forget the deferred reads: once every block has passed a barrier, nothing can race with them."""
        self.deferred, self.missed, self.deferred_lanes, self.span = [], ([], []), 0, None

    def _lanes(self, offset: Value, stamp: Value, mask: Mask) -> list[Value]:
        if self.columns == 1 and np.broadcast(offset, stamp, mask).shape[-1] > 1:
            self.columns, self.writers = self.blocks, np.repeat(self.writers, self.blocks)
            for records in self.others.values():
                records[:] = [np.repeat(record, self.blocks) for record in records]
        if self.columns > 1:
            offset = offset * self.columns + np.arange(self.columns)
        return of_active(mask, offset, stamp)

    def _near_writes(self, offset: Value) -> bool:
        return bool(self.span and offset.max() >= self.span[0] and offset.min() <= self.span[1])

    def _widen_span(self, offset: Value) -> None:
        """Add a write to the span, and record the deferred reads that the span now reaches."""
        low, high = self.span or (self.size, 0)
        self.span = low, high = min(low, int(offset.min())), max(high, int(offset.max()))
        below, above = self.missed
        for read in self.deferred:
            if (last := int(read[0].max())) < low:
                heappush(below, (-last, id(read), read))
            else:
                heappush(above, (int(read[0].min()), id(read), read))
        self.deferred = []
        for heap, reach in (below, -low), (above, high):
            while heap and heap[0][0] <= reach:
                self._record(READS, *self._lanes(*heappop(heap)[2]))
