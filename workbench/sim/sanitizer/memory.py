"""Memory that checks every access for bounds, alignment, races and uninitialized values."""

from collections import defaultdict
from collections.abc import Callable
from copy import copy
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from workbench.errors import KernelError
from workbench.sim.lanes import BlockGroup, LaunchShape, Mask, Thread, Tracked, Value, both
from workbench.sim.sanitizer.allocation import Allocation
from workbench.sim.sanitizer.faults import SourceMap
from workbench.sim.sanitizer.ordering import Ordering, Released, StrongAccess
from workbench.sim.sanitizer.races import (
    POLLS,
    UPDATES,
    AccessHistory,
    HarmlessReads,
    Race,
    SharedAccessHistory,
    StoredValues,
)
from workbench.sim.sanitizer.stamps import Stamps
from workbench.sim.sanitizer.tiles import Ticket, TileTickets
from workbench.sim.storage import Storage, inside
from workbench.targets import WARP

_UNWRITTEN = -1
_CLEAN = np.int64(0)
_OFFSET_BITS = 32  # poison is the number of its origin, above this many bits for the cell
_PER_GROUP = ("shared", "local")


class UndefinedValue(NamedTuple):
    """A source of poison other than a read of memory: the kind of fault that a use is, and the cause."""

    kind: str
    cause: str


ABSENT_LANE = UndefinedValue("divergent warp", "a shuffle reads from a thread that takes no part in it")


class CheckedMemory:
    """The buffers of one launch. Shared and local ones belong to the group of blocks that is running.

    An interpreter declares the global buffers with `attach`, calls `begin` for each group of blocks, and then
    reports every access and barrier with its site. The first fault is raised. For several groups to be under
    way at once, each begins on its own shallow copy.
    """

    group: BlockGroup
    ordering: Ordering  # to be told of warp barriers, fences and named barriers

    def __init__(
        self,
        launch: LaunchShape,
        source: SourceMap,
        written: dict[str, Value] | None,
        has_epochs: bool = False,
        allows_repeats: bool = False,
        has_tiles: bool = False,
    ) -> None:
        """`written` flags initialized cells of outputs and workspaces. None turns off tracking of them.

        `has_epochs` says that the kernel synchronizes by more than block-wide barriers. If it
        `allows_repeats`, threads that store the same value to one cell get a note and no fault.
        `has_tiles` says that it has bulk copies or `wgmma`.
        """
        self.source, self.written, self.allows_repeats = source, written, allows_repeats
        self.stamps = Stamps(launch.blocks, source.sites, has_epochs)
        self.storage: dict[Allocation, Storage] = {}
        self.histories: dict[Allocation, AccessHistory] = {}
        self.poison: dict[Allocation, Storage] = {}
        self.in_flight: dict[Allocation, Storage] = {}  # 1 + the site of the copy that is filling each cell
        self.has_tiles = has_tiles
        self.tiles: dict[Allocation, TileTickets] = {}
        self.threads: Value = None  # in a view of only some threads, their numbers
        self.origins: dict[tuple[int, Allocation | UndefinedValue], int] = {}  # where poison has come from
        self.released: Released = defaultdict(dict)
        # The prefixes that a look-back's blocks have left for later ones, by the array of their status.
        self.published: dict[Allocation, Any] = {}
        self.notes: dict[tuple[int, str], str] = {}

    def attach(self, buffer: Allocation, array: Value, is_written: bool) -> None:
        """Declare a buffer that all blocks share. One that the launch never writes cannot have a race."""
        self.storage[buffer] = Storage(array.reshape(-1))
        if is_written:
            self.histories[buffer] = AccessHistory(array.size, self.stamps)

    def begin(self, group: BlockGroup) -> None:
        """Start on a new group of blocks."""
        self.group, self.ordering = group, Ordering(group, self.stamps, self.released)
        self.storage = {b: cells for b, cells in self.storage.items() if b.scope not in _PER_GROUP}
        self.histories = {b: history for b, history in self.histories.items() if b.scope not in _PER_GROUP}
        self.poison, self.in_flight, self.tiles = {}, {}, {}

    def of_threads(self, threads: Value) -> "CheckedMemory":
        """A view of the same memory, for accesses whose values lie over only these threads."""
        view = copy(self)
        view.group = self.group.of_threads(threads)
        view.threads = view.group.thread_numbers
        return view

    def finish(self) -> None:
        """End the launch, and add the cells that it wrote to `written`."""
        for buffer, history in self.histories.items():
            if self.written and buffer.scope == "global" and buffer.name in self.written:
                self.written[buffer.name] |= history.written

    def allocate(self, buffer: Allocation, axes: int) -> None:
        """Give each block a fresh shared buffer, or each lane along the last `axes` axes a local one."""
        size, owners = buffer.cells, 1 if buffer.scope == "shared" else axes
        self.storage[buffer] = Storage(buffer.uninitialized(), owners)
        if self.written is not None:
            self.poison[buffer] = Storage(np.full(size, _UNWRITTEN), owners)
        if buffer.scope == "shared" and buffer not in self.histories:
            self.histories[buffer] = SharedAccessHistory(size, self.stamps, len(self.group.blocks))
            if self.has_tiles:
                self.tiles[buffer] = TileTickets(buffer)

    def pass_barrier(self, blocks: Mask) -> None:
        """Order the accesses that these blocks have made before those that they will make."""
        self.ordering.pass_barrier(blocks)
        if blocks is True:
            for history in self.histories.values():
                if isinstance(history, SharedAccessHistory):
                    history.pass_barrier()

    def _storage(self, buffer: Allocation) -> Storage:
        if buffer not in self.storage:
            reason = "it is neither a parameter nor allocated before this"
            raise KernelError("simulate", f"the use of {buffer.name!r}", reason, "declare it first")
        return self.storage[buffer]

    def fetch(self, site: int, buffer: Allocation, offset: Value) -> Tracked:
        """Read for every lane, with no check. Call `check_read` for the lanes that really need the value."""
        value = self._storage(buffer).load(offset)
        if buffer not in self.poison or not (poison := self.poison[buffer].load(offset)).any():
            return Tracked(value)
        fresh = self.origin(site, buffer) + offset % 2**_OFFSET_BITS
        return Tracked(value, np.where(poison == _UNWRITTEN, fresh, poison))

    def registers(self, buffer: Allocation, offset: Value, value: Value) -> Value | None:
        """A view of local cells to combine with `value` in place, if no check could fail on them."""
        cells = self._storage(buffer).view(offset, value) if buffer.scope == "local" else None
        if cells is None or (buffer in self.poison and self.poison[buffer].load(offset).any()):
            return None
        return cells

    def origin(self, site: int, cause: Allocation | UndefinedValue) -> int:
        """The poison code for an uninitialized read of a buffer at a site, or for another undefined value."""
        return self.origins.setdefault((site, cause), len(self.origins) + 1) << _OFFSET_BITS

    def check_read(
        self, site: int, buffer: Allocation, offset: Value, mask: Mask, is_volatile: bool = False
    ) -> None:
        self.check_bounds(site, buffer, offset, mask, "reads")
        if history := self.histories.get(buffer):
            race = history.read(offset, self._stamp(site, buffer), mask, self.ordering, is_volatile)
            self._forbid_race(site, buffer, race, "reads")
        if self.written and buffer.scope == "global" and buffer.name in self.written:
            unwritten = ~self.written[buffer.name].take(offset, mode="clip")
            if buffer in self.histories:
                unwritten &= self.histories[buffer].writers.take(offset, mode="clip") == 0
            guilty = both(mask, unwritten)
            self.forbid("uninitialized", site, buffer, offset, guilty, "reads", "nothing wrote")

    def write(
        self,
        site: int,
        buffer: Allocation,
        offset: Value,
        tracked: Tracked,
        mask: Mask,
        harmless: Callable[[], HarmlessReads] | None = None,
    ) -> None:
        """Check a plain write, and make it. `harmless` is called only if it would race with a read."""
        self.check_bounds(site, buffer, offset, mask, "writes", writes=True)
        history, values = self.histories.get(buffer), None
        if history and self.allows_repeats:
            load = partial(self.storage[buffer].load, offset)
            excuse = (
                partial(self._is_harmless, harmless, mask) if harmless and buffer.scope == "global" else None
            )
            values = StoredValues(tracked.value, load(), load, excuse)
        self.storage[buffer].store(offset, tracked.value, mask)
        if history:
            race = history.write(offset, self._stamp(site, buffer), mask, self.ordering, values)
            self._forbid_race(site, buffer, race, "writes")
            if values and values.repeat and (site, buffer.name) not in self.notes:
                self.notes[site, buffer.name] = self._repeat_note(site, buffer, values.repeat)
        self._store_poison(site, buffer, offset, tracked.poison, mask)

    def _is_harmless(
        self, harmless: Callable[[], HarmlessReads], mask: Mask, read: Value, write: Value
    ) -> Value:
        """Whether it is safe that each write, by the threads in `mask`, is not ordered after that read."""
        stamps, group, (shuffled, only_stored) = self.stamps, self.group, harmless()
        readers, sites = stamps.thread(read), stamps.site(read)
        in_warp = readers // WARP == stamps.thread(write) // WARP
        writing = np.broadcast_to(mask, group.shape).reshape(-1, len(group.blocks))
        skips = ~writing[readers, np.searchsorted(group.blocks, stamps.block(write))]
        is_safe = in_warp & np.isin(sites, shuffled) | skips & np.isin(sites, only_stored)
        return is_safe & stamps.in_one_block(read, write)

    def check_strong(
        self, site: int, buffer: Allocation, offset: Value, mask: Mask, access: StrongAccess
    ) -> None:
        """Check an atomic or volatile access. `offset` has a leading axis if that covers several cells."""
        verb = UPDATES if access.writes else POLLS
        self.check_bounds(site, buffer, offset, mask, verb, access.writes)
        if history := self.histories.get(buffer):
            race = history.strong(offset, self._stamp(site, buffer), mask, self.ordering, access)
            self._forbid_race(site, buffer, race, verb)
            first = offset[0] if offset.ndim > len(self.group.shape) else offset
            self.ordering.exchange(buffer, first, mask, access, buffer.scope == "global")

    def update(
        self,
        site: int,
        buffer: Allocation,
        offset: Value,
        tracked: Tracked,
        mask: Mask,
        combine: Any,
        spread: tuple[int, ...],
    ) -> None:
        """Check an atomic whose result is not used, and make it in each lane of `spread`."""
        self.check_poison(site, tracked.poison, mask, f"an update of {buffer.name}")
        self.check_strong(site, buffer, offset, mask, StrongAccess(reads=False, writes=True))
        if combine is None:
            return self.put(site, buffer, offset, Tracked(tracked.value), mask)
        self.check_poison(
            site,
            self.fetch(site, buffer, offset).poison if buffer in self.poison else None,
            mask,
            "an update",
        )
        self.storage[buffer].combine(combine, offset, tracked.value, np.broadcast_to(mask, spread))

    def put(self, site: int, buffer: Allocation, offset: Value, tracked: Tracked, mask: Mask) -> None:
        """Make a write that `check_strong` has checked."""
        self._store_poison(site, buffer, offset, tracked.poison, mask)
        self.storage[buffer].store(offset, tracked.value, mask)

    def note_lost_writes(
        self, site: int, buffer: Allocation, offset: Value, value: Value, mask: Mask
    ) -> None:
        """Add a note if threads have just stored different values to one cell with `volatile`."""
        lost = (site, buffer.name) not in self.notes and both(
            mask, self.storage[buffer].load(offset) != value
        )
        if lost is not False:
            cell = buffer.describe(self.group.first(lost, offset)[1])[0]
            what = f"threads store different values to {cell} at once, and any one of them may stay"
            self.notes[site, buffer.name] = (
                f"Note, line {self.source.line(site)}: {what}. `volatile` orders nothing."
            )

    def _store_poison(
        self, site: int, buffer: Allocation, offset: Value, poison: Value | None, mask: Mask
    ) -> None:
        if buffer.scope == "global":
            if poison is not None and buffer.padding:
                poison = poison * ~buffer.is_padding(offset)
            self.check_poison(site, poison, mask, f"a value stored in {buffer.name}")
        elif self.written is not None:
            self.poison[buffer].store(offset, _CLEAN if poison is None else poison, mask)

    def start_copy(self, site: int, buffer: Allocation, offset: Value, tracked: Tracked, mask: Mask) -> None:
        """Mark the target of an asynchronous copy, which may be written at any time until `end_copy`."""
        self.write(site, buffer, offset, tracked, mask)
        if buffer not in self.in_flight:
            self.in_flight[buffer] = Storage(np.zeros(buffer.cells, np.int32), 1)
        self.in_flight[buffer].store(offset, np.int32(site + 1), mask)

    def end_copy(self, site: int, buffer: Allocation, offset: Value, tracked: Tracked, mask: Mask) -> None:
        if buffer in self.in_flight:
            self.in_flight[buffer].store(offset, np.int32(0), mask)
        self.write(site, buffer, offset, tracked, mask)

    def _stamp(self, site: int, buffer: Allocation) -> Value:
        return self.ordering.stamp(site, buffer.scope == "global", self.threads)

    def check_bounds(
        self, site: int, buffer: Allocation, offset: Value, mask: Mask, verb: str, writes: bool = False
    ) -> None:
        """Check that a plain access is within its buffer, and that nothing asynchronous uses its cells."""
        self.check_inside(site, buffer, offset, mask, verb)
        self._check_not_filling(site, buffer, offset, mask, verb)
        if tiles := self.tiles.get(buffer):
            chunks = tiles.chunks_of(offset)
            tiles.has_plain[chunks] = True
            self.check_tickets(site, buffer, offset, chunks, mask, verb, writes)
            if writes:
                tiles.unfenced.store(chunks, self._stamp(site, buffer), mask)

    def check_inside(self, site: int, buffer: Allocation, offset: Value, mask: Mask, verb: str) -> None:
        size = self._storage(buffer).size
        if not inside(offset, size):
            outside = both(mask, (offset < 0) | (offset >= size))
            why = f"is outside its {prod(buffer.shape):,} elements"
            self.forbid("out of bounds", site, buffer, offset, outside, verb, why)

    def check_tickets(
        self, site: int, buffer: Allocation, offset: Value, chunks: Value, mask: Mask, verb: str, writes: bool
    ) -> None:
        """Check that the threads know of no bulk copy or `wgmma` that may still be using these chunks."""
        tiles, threads = self.tiles[buffer], self.group.thread_numbers
        if tiles.has_ticket.take(chunks, mode="clip").any():
            for user, bits, early in tiles.conflicts(self.ordering.clocks, chunks, threads, mask, writes):
                line = self.source.line(Ticket.from_bits(self.group.first(early, bits)[1]).site)
                why = f"the {user.name} on line {line} may still be {user.doing}"
                self.forbid(user.kind, site, buffer, offset, early, verb, why, user.case, line)

    def check_after_plain(
        self, site: int, buffer: Allocation, offset: Value, mask: Mask, verb: str, writes: bool
    ) -> None:
        """Check that a bulk copy or a `wgmma` starts after the plain accesses of its shared cells."""
        self._check_not_filling(site, buffer, offset, mask, verb)
        race = self.histories[buffer].before_async(
            offset, self._stamp(site, buffer), mask, self.ordering, writes
        )
        self._forbid_race(site, buffer, race, verb)

    def _check_not_filling(self, site: int, buffer: Allocation, offset: Value, mask: Mask, verb: str) -> None:
        if buffer in self.in_flight:
            copies = self.in_flight[buffer].load(offset)
            if (early := both(mask, copies != 0)) is not False:
                line = self.source.line(self.group.first(early, copies)[1] - 1)
                why = f"the asynchronous copy on line {line} is still filling"
                self.forbid("copy in flight", site, buffer, offset, early, verb, why)

    def check_aligned(self, site: int, buffer: Allocation, offset: Value, lanes: int, mask: Mask) -> None:
        """Check that an access of `lanes` elements starts at a multiple of its own size."""
        if (odd := (offset & (lanes - 1)) | (buffer.is_misaligned and lanes > 1)).any():
            guilty, why = both(mask, odd != 0), f"is not on a {lanes * buffer.dtype.itemsize}-byte boundary"
            self.forbid("misaligned", site, buffer, offset, guilty, "makes a wide access at", why)

    def check_poison(self, site: int, poison: Value | None, mask: Mask, use: str) -> None:
        """Check that no active lane uses a poisoned value. `use` says what for, in words."""
        if poison is None or (poisoned := both(mask, poison != 0)) is False:
            return
        thread, code = self.group.first(poisoned, poison)
        number, offset = divmod(code, 2**_OFFSET_BITS)
        origin, buffer = list(self.origins)[number - 1]
        used = f"{thread} uses it for {use} on line {self.source.line(site)}"
        if isinstance(buffer, UndefinedValue):
            raise self.source.fault(buffer.kind, f"{buffer.cause}, and {used}", origin, threads=(thread,))
        cell, details = buffer.describe(offset)
        reason = f"uninitialized read of {cell}: nothing wrote it, and {used}"
        raise self.source.fault("uninitialized", reason, origin, threads=(thread,), **details)

    def forbid(
        self,
        kind: str,
        site: int,
        buffer: Allocation,
        offset: Value,
        guilty: Mask,
        verb: str,
        why: str,
        case: str = "",
        other_line: int | None = None,
    ) -> None:
        """Raise a fault for the first thread in `guilty`, if there is one."""
        if guilty is not False:
            thread, first = self.group.first(guilty, offset)
            cell, details = buffer.describe(first)
            reason = f"{kind}: {thread} {verb} {cell}, which {why}"
            raise self.source.fault(
                kind, reason, site, case, threads=(thread,), other_line=other_line, **details
            )

    def _racers(self, buffer: Allocation, race: Race) -> list[Thread]:
        base = self.group.blocks[race.column] if buffer.scope == "shared" else 0
        stamps = race.earlier, race.later
        return [
            self.group.thread(base + self.stamps.block(stamp), self.stamps.thread(stamp)) for stamp in stamps
        ]

    def _forbid_race(self, site: int, buffer: Allocation, race: Race | None, verb: str) -> None:
        if race is None:
            return
        (first, second), (cell, details) = self._racers(buffer, race), buffer.describe(race.offset)
        order, case = "with no barrier between", ""
        if first.block != second.block:
            order, case = "and blocks run in any order", "between blocks"
        elif (self.stamps.thread(race.earlier) ^ self.stamps.thread(race.later)) < WARP:
            case = "in a warp"
        line = self.source.line(earlier := self.stamps.site(race.earlier))
        details |= {"other_line": line, "other_source": self.source.text_of(earlier)}
        reason = (
            f"race on {cell}: {first} {race.earlier_kind} it on line {line} and {second} {verb} it, {order}"
        )
        raise self.source.fault("race", reason, site, case, threads=(first, second), **details)

    def _repeat_note(self, site: int, buffer: Allocation, race: Race) -> str:
        (first, second), cell = self._racers(buffer, race), buffer.describe(race.offset)[0]
        what = f"{first} and {second} store the same value to {cell}, in no fixed order"
        return f"Note, line {self.source.line(site)}: {what}. That is harmless while the values are equal."
