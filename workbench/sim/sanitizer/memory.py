"""Memory that checks every access."""

from __future__ import annotations

from typing import Any

import numpy as np

from workbench import ir
from workbench.errors import KernelError
from workbench.ir import Buffer, Scope
from workbench.sim.interpreter.base import Datum
from workbench.sim.lanes import Group, Mask, Value, both
from workbench.sim.launch import Launch, Site
from workbench.sim.sanitizer.faults import Fault, Listing
from workbench.sim.sanitizer.races import History, Race, SharedHistory, Stamps
from workbench.sim.storage import Cells, inside

_UNWRITTEN = -1
_CLEAN = np.int64(0)
_OFFSET_BITS = 32


def rubbish(size: int, dtype: ir.DType) -> Value:
    """What fresh memory holds. NaN makes a use of it show in the result."""
    return np.full(size, np.nan, dtype.numpy) if dtype.is_float else np.zeros(size, dtype.numpy)


class Memory:
    """The buffers of one launch. Shared and local ones belong to the group of blocks that is running."""

    group: Group

    def __init__(
        self, launch: Launch, listing: Listing, arrays: dict[str, Value], written: dict[str, Value] | None
    ) -> None:
        """`written` says which cells of outputs and workspaces hold a value. None turns that check off."""
        self.launch, self.listing, self.written = launch, listing, written
        self.stamps = Stamps(launch)
        buffers = [param for param in launch.function.params if isinstance(param, Buffer)]
        self.cells = {buffer: Cells(arrays[buffer.name].reshape(-1)) for buffer in buffers}
        self.histories = {b: History(launch.size(b), self.stamps) for b in buffers if b in launch.written}
        self.poison: dict[Buffer, Cells] = {}
        self.in_flight: dict[Buffer, Cells] = {}  # 1 + the site of the copy that is on its way to each cell
        self.origins: dict[tuple[Site, Buffer | None], int] = {}  # the reads that poison has come from

    def begin(self, group: Group) -> None:
        self.group, self.phase, self.in_flight = group, np.int64(1), {}
        self.histories = {b: history for b, history in self.histories.items() if b.scope is Scope.GLOBAL}

    def finish(self) -> None:
        for buffer, history in self.histories.items():
            if self.written and buffer.scope is Scope.GLOBAL and buffer.name in self.written:
                self.written[buffer.name] |= history.writers != 0

    def allocate(self, buffer: Buffer, axes: int) -> None:
        size, owners = self.launch.size(buffer), 1 if buffer.scope is Scope.SHARED else axes
        self.cells[buffer] = Cells(rubbish(size, buffer.dtype), owners)
        if self.written is not None:
            self.poison[buffer] = Cells(np.full(size, _UNWRITTEN), owners)
        if buffer.scope is Scope.SHARED and buffer not in self.histories:
            self.histories[buffer] = SharedHistory(size, self.stamps, len(self.group.blocks))

    def pass_barrier(self, blocks: Mask) -> None:
        self.phase = self.phase + blocks
        if blocks is True:
            for history in self.histories.values():
                if isinstance(history, SharedHistory):
                    history.pass_barrier()

    def _cells(self, buffer: Buffer) -> Cells:
        if buffer not in self.cells:
            reason = "it is neither a parameter nor allocated before this"
            raise KernelError("simulate", f"the use of {buffer.name!r}", reason, "declare it first")
        return self.cells[buffer]

    def fetch(self, site: Site, buffer: Buffer, offset: Value) -> Datum:
        value = self._cells(buffer).load(offset)
        if buffer not in self.poison or not (poison := self.poison[buffer].load(offset)).any():
            return Datum(value)
        fresh = self.origin(site, buffer) + offset % 2**_OFFSET_BITS
        return Datum(value, np.where(poison == _UNWRITTEN, fresh, poison))

    def registers(self, buffer: Buffer, offset: Value, value: Value) -> Value | None:
        """Local cells that may be updated in place, since no check could fail on them."""
        cells = self._cells(buffer).view(offset, value) if buffer.scope is Scope.LOCAL else None
        if cells is None or (buffer in self.poison and self.poison[buffer].load(offset).any()):
            return None
        return cells

    def origin(self, site: Site, buffer: Buffer | None) -> int:
        return self.origins.setdefault((site, buffer), len(self.origins) + 1) << _OFFSET_BITS

    def check_read(self, site: Site, buffer: Buffer, offset: Value, mask: Mask) -> None:
        self._check(site, buffer, offset, mask, writes=False)
        if self.written and buffer.scope is Scope.GLOBAL and buffer.name in self.written:
            unwritten = ~self.written[buffer.name].take(offset, mode="clip")
            if buffer in self.histories:
                unwritten &= self.histories[buffer].writers.take(offset, mode="clip") == 0
            self.forbid(
                "uninitialized", site, buffer, offset, both(mask, unwritten), "reads", "nothing wrote"
            )

    def write(self, site: Site, buffer: Buffer, offset: Value, datum: Datum, mask: Mask) -> None:
        self._check(site, buffer, offset, mask, writes=True)
        if buffer.scope is Scope.GLOBAL:
            self.check_poison(site, datum.poison, mask, f"a value stored in {buffer.name}")
        elif self.written is not None:
            self.poison[buffer].store(offset, _CLEAN if datum.poison is None else datum.poison, mask)
        self.cells[buffer].store(offset, datum.value, mask)

    def send(self, site: Site, buffer: Buffer, offset: Value, mask: Mask) -> None:
        """Start an asynchronous copy. It may write at any time from now until it lands."""
        self._check(site, buffer, offset, mask, writes=True)
        if buffer not in self.in_flight:
            self.in_flight[buffer] = Cells(np.zeros(self.launch.size(buffer), np.int32), 1)
        self.in_flight[buffer].store(offset, np.int32(site.number + 1), mask)

    def land(self, site: Site, buffer: Buffer, offset: Value, datum: Datum, mask: Mask) -> None:
        self.in_flight[buffer].store(offset, np.int32(0), mask)
        self.write(site, buffer, offset, datum, mask)

    def _check(self, site: Site, buffer: Buffer, offset: Value, mask: Mask, writes: bool) -> None:
        size, verb = self._cells(buffer).size, "writes" if writes else "reads"
        if not inside(offset, size):
            outside = both(mask, (offset < 0) | (offset >= size))
            self.forbid(
                "out of bounds", site, buffer, offset, outside, verb, f"is outside its {size:,} elements"
            )
        if buffer in self.in_flight:
            copies = self.in_flight[buffer].load(offset)
            if (early := both(mask, copies != 0)) is not False:
                copy = self.launch.sites[self.group.first(early, copies)[1] - 1]
                why = f"the asynchronous copy on line {self.listing.line(copy.statement)} is still filling"
                self.forbid("copy in flight", site, buffer, offset, early, verb, why)
        if history := self.histories.get(buffer):
            blocks = self.group.blocks if buffer.scope is Scope.GLOBAL else 0
            stamp = self.stamps.pack(blocks, self.phase, self.group.thread_numbers, site.number)
            if race := (history.write if writes else history.read)(offset, stamp, mask):
                raise self._race(site, buffer, race, verb)

    def check_aligned(self, site: Site, buffer: Buffer, offset: Value, lanes: int, mask: Mask) -> None:
        why = f"is not on a {lanes * buffer.dtype.itemsize}-byte boundary"
        if lanes > 1 and buffer.name in self.launch.function.misaligned and buffer.scope is Scope.GLOBAL:
            self.forbid("misaligned", site, buffer, offset, mask, "makes a wide access at", why)
        if (odd := offset & (lanes - 1)).any():
            self.forbid(
                "misaligned", site, buffer, offset, both(mask, odd != 0), "makes a wide access at", why
            )

    def check_poison(self, site: Site, poison: Value | None, mask: Mask, use: str) -> None:
        if poison is None or (poisoned := both(mask, poison != 0)) is False:
            return
        thread, code = self.group.first(poisoned, poison)
        number, offset = divmod(code, 2**_OFFSET_BITS)
        source, buffer = list(self.origins)[number - 1]
        used = f"{thread} uses it for {use} on line {self.listing.line(site.statement)}"
        if buffer is None:
            reason = f"a shuffle reads from a thread that the block does not have, and {used}"
            raise self.fault("divergent warp", reason, source, threads=(thread,))
        name, details = self.cell(buffer, offset)
        reason = f"uninitialized read of {name}: nothing wrote it, and {used}"
        raise self.fault("uninitialized", reason, source, threads=(thread,), **details)

    def forbid(
        self, kind: str, site: Site, buffer: Buffer, offset: Value, guilty: Mask, verb: str, why: str
    ) -> None:
        if guilty is not False:
            thread, first = self.group.first(guilty, offset)
            name, details = self.cell(buffer, first)
            reason = f"{kind}: {thread} {verb} {name}, which {why}"
            raise self.fault(kind, reason, site, threads=(thread,), **details)

    def _race(self, site: Site, buffer: Buffer, race: Race, verb: str) -> Fault:
        base = self.group.blocks[race.column] if buffer.scope is Scope.SHARED else 0
        earlier, later = self.stamps.unpack(race.earlier), self.stamps.unpack(race.later)
        first, second = (self.group.thread(base + block, thread) for block, thread, _ in (earlier, later))
        line = self.listing.line(self.launch.sites[earlier[2]].statement)
        name, details = self.cell(buffer, race.offset)
        order = "with no barrier between" if first.block == second.block else "and blocks run in any order"
        did = "writes" if race.earlier_writes else "reads"
        reason = f"race on {name}: {first} {did} it on line {line} and {second} {verb} it, {order}"
        return self.fault("race", reason, site, threads=(first, second), **details)

    def cell(self, buffer: Buffer, offset: int) -> tuple[str, dict[str, Any]]:
        """How to name a cell in a message, and in a fault's fields."""
        element = element_at(self.launch.shape(buffer), offset)
        name = f"{buffer.scope} {buffer.name}{list(element) if element else ''}"
        return name, {"buffer": buffer.name, "element": element}

    def fault(self, kind: str, reason: str, site: Site, **details: Any) -> Fault:
        return self.listing.fault(kind, reason, self.launch.function.name, site.statement, **details)


def element_at(shape: tuple[int, ...], offset: int) -> tuple[int, ...]:
    """The indices of an offset. One that is out of bounds shows in the first index."""
    indices: list[int] = []
    for extent in shape[:0:-1]:
        offset, index = divmod(offset, max(extent, 1))
        indices.insert(0, index)
    return (offset, *indices) if shape or offset else ()
