"""Memory that checks every access for bounds, alignment, races and uninitialized values."""

from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from workbench.errors import KernelError
from workbench.sim.lanes import BlockGroup, LaunchShape, Mask, Tracked, Value, both
from workbench.sim.sanitizer.faults import Fault, SourceMap
from workbench.sim.sanitizer.races import AccessHistory, Race, SharedAccessHistory, Stamps
from workbench.sim.storage import Storage, inside

_UNWRITTEN = -1
_CLEAN = np.int64(0)
_OFFSET_BITS = 32  # poison is the number of its origin, above this many bits for the cell


@dataclass(frozen=True, eq=False)
class Allocation:
    """A buffer's description for the sanitizer, which does not use the IR. Offsets count elements."""

    name: str
    scope: str  # "global", "shared" or "local"
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    is_misaligned: bool = False  # whether it may start off a 16-byte boundary

    def describe(self, offset: int) -> tuple[str, dict[str, Any]]:
        """How to name a cell in a message, and in a fault's attributes."""
        element = element_at(self.shape, offset)
        text = f"{self.scope} {self.name}{list(element) if element else ''}"
        return text, {"buffer": self.name, "element": element}


def uninitialized(size: int, dtype: np.dtype[Any]) -> Value:
    """The contents of uninitialized memory: NaN for floats, so that a use shows, and otherwise zero."""
    return np.zeros(size, dtype) if dtype.kind in "biu" else np.full(size, np.nan, dtype)


class CheckedMemory:
    """The buffers of one launch. Shared and local ones belong to the group of blocks that is running.

    An interpreter declares the global buffers with `attach`, calls `begin` for each group of blocks, and then
    reports every access and barrier with its site. The first fault is raised.
    """

    group: BlockGroup

    def __init__(self, launch: LaunchShape, source: SourceMap, written: dict[str, Value] | None) -> None:
        """`written` flags initialized cells of outputs and workspaces. None turns off tracking of them."""
        self.source, self.written = source, written
        self.stamps = Stamps(launch.blocks, source.sites)
        self.storage: dict[Allocation, Storage] = {}
        self.histories: dict[Allocation, AccessHistory] = {}
        self.poison: dict[Allocation, Storage] = {}
        self.in_flight: dict[Allocation, Storage] = {}  # 1 + the site of the copy that is filling each cell
        self.origins: dict[tuple[int, Allocation | None], int] = {}  # the reads that poison has come from

    def attach(self, buffer: Allocation, array: Value, is_written: bool) -> None:
        """Declare a global buffer. One that the launch never writes cannot have a race."""
        self.storage[buffer] = Storage(array.reshape(-1))
        if is_written:
            self.histories[buffer] = AccessHistory(array.size, self.stamps)

    def begin(self, group: BlockGroup) -> None:
        """Start on a new group of blocks."""
        self.group, self.phase, self.in_flight = group, np.int64(1), {}
        self.histories = {b: history for b, history in self.histories.items() if b.scope == "global"}

    def finish(self) -> None:
        """End the launch, and add the cells that it wrote to `written`."""
        for buffer, history in self.histories.items():
            if self.written and buffer.scope == "global" and buffer.name in self.written:
                self.written[buffer.name] |= history.writers != 0

    def allocate(self, buffer: Allocation, axes: int) -> None:
        """Give each block a fresh shared buffer, or each lane along the last `axes` axes a local one."""
        size, owners = prod(buffer.shape), 1 if buffer.scope == "shared" else axes
        self.storage[buffer] = Storage(uninitialized(size, buffer.dtype), owners)
        if self.written is not None:
            self.poison[buffer] = Storage(np.full(size, _UNWRITTEN), owners)
        if buffer.scope == "shared" and buffer not in self.histories:
            self.histories[buffer] = SharedAccessHistory(size, self.stamps, len(self.group.blocks))

    def pass_barrier(self, blocks: Mask) -> None:
        """Order the accesses that these blocks have made before those that they will make."""
        self.phase = self.phase + blocks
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

    def origin(self, site: int, buffer: Allocation | None) -> int:
        """The poison code for an uninitialized read at a site, or with no buffer for a bad shuffle source."""
        return self.origins.setdefault((site, buffer), len(self.origins) + 1) << _OFFSET_BITS

    def check_read(self, site: int, buffer: Allocation, offset: Value, mask: Mask) -> None:
        self._check(site, buffer, offset, mask, writes=False)
        if self.written and buffer.scope == "global" and buffer.name in self.written:
            unwritten = ~self.written[buffer.name].take(offset, mode="clip")
            if buffer in self.histories:
                unwritten &= self.histories[buffer].writers.take(offset, mode="clip") == 0
            guilty = both(mask, unwritten)
            self._forbid("uninitialized", site, buffer, offset, guilty, "reads", "nothing wrote")

    def write(self, site: int, buffer: Allocation, offset: Value, tracked: Tracked, mask: Mask) -> None:
        self._check(site, buffer, offset, mask, writes=True)
        if buffer.scope == "global":
            self.check_poison(site, tracked.poison, mask, f"a value stored in {buffer.name}")
        elif self.written is not None:
            self.poison[buffer].store(offset, _CLEAN if tracked.poison is None else tracked.poison, mask)
        self.storage[buffer].store(offset, tracked.value, mask)

    def start_copy(self, site: int, buffer: Allocation, offset: Value, mask: Mask) -> None:
        """Mark the target of an asynchronous copy, which may be written at any time until `end_copy`."""
        self._check(site, buffer, offset, mask, writes=True)
        if buffer not in self.in_flight:
            self.in_flight[buffer] = Storage(np.zeros(prod(buffer.shape), np.int32), 1)
        self.in_flight[buffer].store(offset, np.int32(site + 1), mask)

    def end_copy(self, site: int, buffer: Allocation, offset: Value, tracked: Tracked, mask: Mask) -> None:
        if buffer in self.in_flight:
            self.in_flight[buffer].store(offset, np.int32(0), mask)
        self.write(site, buffer, offset, tracked, mask)

    def _check(self, site: int, buffer: Allocation, offset: Value, mask: Mask, writes: bool) -> None:
        """The checks that reads and writes share: bounds, copies in flight and races."""
        size, verb = self._storage(buffer).size, "writes" if writes else "reads"
        if not inside(offset, size):
            outside, why = both(mask, (offset < 0) | (offset >= size)), f"is outside its {size:,} elements"
            self._forbid("out of bounds", site, buffer, offset, outside, verb, why)
        if buffer in self.in_flight:
            copies = self.in_flight[buffer].load(offset)
            if (early := both(mask, copies != 0)) is not False:
                line = self.source.line(self.group.first(early, copies)[1] - 1)
                why = f"the asynchronous copy on line {line} is still filling"
                self._forbid("copy in flight", site, buffer, offset, early, verb, why)
        if history := self.histories.get(buffer):
            blocks = self.group.blocks if buffer.scope == "global" else 0
            stamp = self.stamps.pack(blocks, self.phase, self.group.thread_numbers, site)
            if race := (history.write if writes else history.read)(offset, stamp, mask):
                raise self._race_fault(site, buffer, race, verb)

    def check_aligned(self, site: int, buffer: Allocation, offset: Value, lanes: int, mask: Mask) -> None:
        """Check that an access of `lanes` elements starts at a multiple of its own size."""
        if (odd := (offset & (lanes - 1)) | (buffer.is_misaligned and lanes > 1)).any():
            guilty, why = both(mask, odd != 0), f"is not on a {lanes * buffer.dtype.itemsize}-byte boundary"
            self._forbid("misaligned", site, buffer, offset, guilty, "makes a wide access at", why)

    def check_poison(self, site: int, poison: Value | None, mask: Mask, use: str) -> None:
        """Check that no active lane uses a poisoned value. `use` says what for, in words."""
        if poison is None or (poisoned := both(mask, poison != 0)) is False:
            return
        thread, code = self.group.first(poisoned, poison)
        number, offset = divmod(code, 2**_OFFSET_BITS)
        origin, buffer = list(self.origins)[number - 1]
        used = f"{thread} uses it for {use} on line {self.source.line(site)}"
        if buffer is None:
            reason = f"a shuffle reads from a thread that the block does not have, and {used}"
            raise self.source.fault("divergent warp", reason, origin, threads=(thread,))
        cell, details = buffer.describe(offset)
        reason = f"uninitialized read of {cell}: nothing wrote it, and {used}"
        raise self.source.fault("uninitialized", reason, origin, threads=(thread,), **details)

    def _forbid(
        self, kind: str, site: int, buffer: Allocation, offset: Value, guilty: Mask, verb: str, why: str
    ) -> None:
        """Raise a fault for the first thread in `guilty`, if there is one."""
        if guilty is not False:
            thread, first = self.group.first(guilty, offset)
            cell, details = buffer.describe(first)
            reason = f"{kind}: {thread} {verb} {cell}, which {why}"
            raise self.source.fault(kind, reason, site, threads=(thread,), **details)

    def _race_fault(self, site: int, buffer: Allocation, race: Race, verb: str) -> Fault:
        base = self.group.blocks[race.column] if buffer.scope == "shared" else 0
        earlier, later = self.stamps.unpack(race.earlier), self.stamps.unpack(race.later)
        first, second = (self.group.thread(base + block, thread) for block, thread, _ in (earlier, later))
        cell, details = buffer.describe(race.offset)
        order = "with no barrier between" if first.block == second.block else "and blocks run in any order"
        did, line = "writes" if race.earlier_writes else "reads", self.source.line(earlier[2])
        reason = f"race on {cell}: {first} {did} it on line {line} and {second} {verb} it, {order}"
        return self.source.fault("race", reason, site, threads=(first, second), **details)


def element_at(shape: tuple[int, ...], offset: int) -> tuple[int, ...]:
    """The indices of an offset. One that is out of bounds shows in the first index."""
    indices: list[int] = []
    for extent in shape[:0:-1]:
        offset, index = divmod(offset, max(extent, 1))
        indices.insert(0, index)
    return (offset, *indices) if shape or offset else ()
