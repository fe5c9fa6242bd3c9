"""The `wgmma` instructions that are in flight, with the registers and the tiles that they hold.

An interpreter computes each product as it starts, and reports here what else touches its registers.
A register is any name that the interpreter chooses.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from workbench.shared_layouts import CHUNK, MatrixDescriptor
from workbench.sim.lanes import LAUNCH_AXES, Mask, Tracked, Value, along, both, by_value, either
from workbench.sim.sanitizer.allocation import Allocation
from workbench.sim.sanitizer.async_proxy import note_shifted_swizzle, read_tile
from workbench.sim.sanitizer.memory import CheckedMemory
from workbench.sim.sanitizer.tiles import WGMMA, Ticket
from workbench.sim.storage import regrouped, regrouped_poison
from workbench.targets import WARP, WARPGROUP

_NO_TICKET = np.int64(0)


class SharedOperand(NamedTuple):
    """An operand of `wgmma` in shared memory."""

    keys: Value  # each thread's descriptor, or any number that stands for it
    # From a key and its threads: the tile, and a descriptor whose start is an address as in async_proxy.py.
    locate: Callable[[int, Mask], tuple[Allocation, MatrixDescriptor]]
    is_k_major: bool


class WarpgroupProducts:
    """The `wgmma`s of a group of blocks. Whole warpgroups call `fence`, `start`, `commit` and `wait`."""

    def __init__(self, memory: CheckedMemory) -> None:
        self.memory, self.group = memory, memory.group
        self.committed: Value = np.int64(0)  # each thread's groups
        self.completed: Value = np.int64(0)
        # The ticket of the last product that writes each register, and of the last that reads it as A.
        self.accumulators: dict[Hashable, Value] = {}
        self.inputs: dict[Hashable, Value] = {}
        self.has_fenced: Mask = False
        self.is_fence_new: Mask = False  # whether the last fence came after the last commit
        # For each register that was used since the last fence: the site, the threads, and `may_have_moved`.
        self.unfenced: dict[Hashable, tuple[int, Mask, bool]] = {}

    def fence(self, mask: Mask) -> None:
        self.has_fenced, self.is_fence_new = either(self.has_fenced, mask), either(self.is_fence_new, mask)
        others, left = np.logical_not(mask), {}
        for register, (site, threads, may_have_moved) in self.unfenced.items():
            if threads is not mask and (threads := both(threads, others)) is not False:
                left[register] = site, threads, may_have_moved
        self.unfenced = left

    def start(
        self, site: int, accumulators: Sequence[Hashable], inputs: Sequence[Hashable], mask: Mask
    ) -> None:
        """Check and hold the registers of a product. `inputs` are those of A, if it has any."""
        if (first := both(mask, np.logical_not(self.has_fenced))) is not False:
            self._raise("missing fence", "wgmma", site, first, "starts a wgmma with no wgmma.fence before it")
        self._check_free(site, self.accumulators, inputs, mask, "reads an accumulator")
        for register in self.unfenced.keys() & {*accumulators, *inputs}:
            used, threads, may_have_moved = self.unfenced[register]
            threads = both(threads, np.logical_not(self.is_fence_new)) if may_have_moved else threads
            if (guilty := both(mask, threads)) is not False:
                line = self.memory.source.line(used)
                what = f"starts a wgmma on a register that line {line} used, with no wgmma.fence between"
                self._raise("missing fence", "wgmma", site, guilty, what, line)
        ticket = Ticket(self.committed + 1, 0, site).bits
        _assign(self.accumulators, accumulators, ticket, mask)
        _assign(self.inputs, inputs, ticket, mask)

    def read_operand(
        self,
        site: int,
        operand: SharedOperand,
        extent: int,
        itemsize: int,
        is_a: bool,
        warpgroup: int,
        blocks: Mask,
    ) -> Tracked:
        """Check, hold and read one warpgroup's operand, as unsigned elements over (block, mn, k).

        `extent` is 64 for A, or n.
        """
        group, keys = self.group, operand.keys
        threads = both(blocks, group.thread_numbers // WARPGROUP == warpgroup)
        first = group.of_threads(np.array([warpgroup * WARPGROUP])).narrowed(keys).reshape(-1)
        if keys.size > 1 and (others := both(threads, keys != first)) is not False:
            (thread,) = group.first(others)
            reason = f"divergent warpgroup: {thread} has another descriptor than its warpgroup's first thread"
            raise self.memory.source.fault("divergent warp", reason, site, "group", threads=(thread,))
        value = poison = None
        for key, part in by_value(first, blocks):  # blocks may be at different stages of a pipeline
            tile, descriptor = operand.locate(key, both(threads, part))
            own = self._read(
                site, tile, descriptor, extent, itemsize, operand.is_k_major, is_a, warpgroup, part
            )
            if value is None:
                value, poison = own
                continue
            chosen = part.reshape(-1, 1, 1)
            value = np.where(chosen, own.value, value)
            if poison is not None or own.poison is not None:
                poison = np.where(chosen, *(0 if one is None else one for one in (own.poison, poison)))
        return Tracked(value, poison)

    def _read(
        self,
        site: int,
        tile: Allocation,
        descriptor: MatrixDescriptor,
        extent: int,
        itemsize: int,
        is_k_major: bool,
        is_a: bool,
        warpgroup: int,
        blocks: Mask,
    ) -> Tracked:
        memory = self.memory.of_threads(warpgroup * WARPGROUP + np.arange(0, WARPGROUP, WARP))
        clocks = memory.ordering.clocks
        note_shifted_swizzle(memory, site, tile, descriptor.swizzle, np.int64(descriptor.start), blocks)
        count = memory.group.narrowed(self.committed)[:, :, :1] + 1
        ticket = Ticket(count, clocks.agent(("wgmma", warpgroup)), site)
        addresses, by_warp = _chunks(descriptor, extent, itemsize, is_k_major, is_a)
        read_tile(memory, tile, by_warp, blocks, WGMMA._replace(warpgroup=warpgroup), ticket)
        value, poison = memory.fetch(site, tile, memory.tiles[tile].cells_of(addresses // CHUNK))
        value = regrouped(value.view(f"u{value.itemsize}"), itemsize)

        def as_matrix(cells: Value) -> Value:
            cells = cells.reshape(len(cells), -1).T
            return (
                cells.reshape(len(cells), extent, -1)
                if is_k_major
                else cells.reshape(len(cells), -1, extent).mT
            )

        poison = regrouped_poison(poison, len(value))
        return Tracked(as_matrix(value), None if poison is None else as_matrix(poison))

    def commit(self, mask: Mask) -> None:
        self.committed = self.committed + mask
        self.is_fence_new = both(self.is_fence_new, np.logical_not(mask))

    def wait(self, pending: int, mask: Mask) -> None:
        """Complete all of the warpgroups' committed groups but the latest `pending`.

        Any one thread then knows that the whole product has read its tiles, which CUTLASS relies on too.
        """
        self.completed = np.maximum(self.completed, (self.committed - pending) * mask)
        for held in (self.accumulators, self.inputs):
            tickets = {id(bits): bits for bits in held.values()}
            over = {key for key, bits in tickets.items() if self._in_flight(bits, True) is False}
            for register in [register for register, bits in held.items() if id(bits) in over]:
                del held[register]
        clocks, warpgroups = self.memory.ordering.clocks, self.group.thread_numbers // WARPGROUP
        for warpgroup in np.unique(self.group.threads_with(mask) // WARPGROUP).tolist():
            clocks.learn(clocks.agent(("wgmma", warpgroup)), self.completed, warpgroups == warpgroup)

    def access(
        self,
        site: int,
        reads: Sequence[Hashable],
        writes: Sequence[Hashable],
        mask: Mask,
        may_have_moved: bool = False,
    ) -> None:
        """Check any other use of registers: `reads` of accumulators, and `writes` of those or of an A.

        `may_have_moved` says that a compiler may have put it after a fence that it came before.
        """
        self._check_free(site, self.accumulators, reads, mask, "reads an accumulator")
        self._check_free(site, self.accumulators, writes, mask, "writes an accumulator")
        self._check_free(site, self.inputs, writes, mask, "writes a register")
        for register in (*reads, *writes):
            threads = self.unfenced[register][1] if register in self.unfenced else False
            self.unfenced[register] = site, either(threads, mask), may_have_moved

    def rename(self, site: int, sources: Sequence[Hashable], targets: Sequence[Hashable], mask: Mask) -> None:
        """A move between registers. Compilers make them while a product is in flight; ptxas drops them."""
        ticket = next((self.accumulators[source] for source in sources if source in self.accumulators), None)
        flying = False if ticket is None else self._in_flight(ticket, mask)
        if (others := both(mask, np.logical_not(flying))) is not False:
            self._check_free(site, self.accumulators, targets, others, "writes an accumulator")
            self._check_free(site, self.inputs, targets, others, "writes a register")
        if ticket is not None:
            _assign(self.accumulators, targets, ticket, mask)
        for source in self.unfenced.keys() & sources:
            self.unfenced |= dict.fromkeys(targets, self.unfenced[source])

    def _in_flight(self, bits: Value, mask: Mask) -> Mask:
        return both(mask, Ticket.from_bits(bits).count > self.completed)

    def _check_free(
        self, site: int, held: dict[Hashable, Value], registers: Iterable[Hashable], mask: Mask, does: str
    ) -> None:
        for bits in (held[register] for register in registers if register in held):
            if (early := self._in_flight(bits, mask)) is not False:
                _, ticket, committed = self.group.first(early, bits, self.committed)
                count, _, product = Ticket.from_bits(ticket)
                line = self.memory.source.line(product)
                why = "is in no committed group" if count > committed else "may still be running"
                what = f"{does} of the wgmma on line {line}, which {why}"
                self._raise("wgmma in flight", "", site, early, what, line)

    def _raise(
        self, kind: str, case: str, site: int, guilty: Mask, what: str, line: int | None = None
    ) -> None:
        (thread,) = self.group.first(guilty)
        reason = f"{kind}: {thread} {what}"
        raise self.memory.source.fault(kind, reason, site, case, threads=(thread,), other_line=line)


def _assign(held: dict[Hashable, Value], registers: Iterable[Hashable], ticket: Value, mask: Mask) -> None:
    """Give these threads' registers a ticket. Registers that shared one array still do."""
    merged: dict[int, tuple[Value, Value]] = {}
    for register in registers:
        old = held.get(register, _NO_TICKET)
        if id(old) not in merged:
            merged[id(old)] = old, ticket if mask is True else np.where(mask, ticket, old)
        held[register] = merged[id(old)][1]


@lru_cache(maxsize=1024)
def _chunks(
    descriptor: MatrixDescriptor, extent: int, itemsize: int, is_k_major: bool, is_a: bool
) -> tuple[Value, Value]:
    """The addresses of an operand's chunks, row by row. Then the same over (chunk, 1, 1, warp, 1)."""
    elements, step = descriptor.operand(extent, itemsize, is_k_major), CHUNK // itemsize
    by_mn = elements[:, ::step] if is_k_major else elements[::step]
    addresses = along((by_mn if is_k_major else by_mn.T).ravel(), LAUNCH_AXES)
    if not is_a:
        return addresses, addresses
    return addresses, by_mn.reshape(WARPGROUP // WARP, -1).T[:, None, None, :, None]  # each warp's own rows
