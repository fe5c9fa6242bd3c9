"""The shared memory that bulk copies and `wgmma` are using, a chunk of 16 bytes at a time.

These instructions reach memory through the *async proxy*, apart from a thread's *plain* loads and stores.
Each leaves a *ticket* on its chunks, which says what must be complete before they may be used again.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from workbench.shared_layouts import CHUNK
from workbench.sim.lanes import Mask, Value, both
from workbench.sim.sanitizer.allocation import Allocation
from workbench.sim.sanitizer.completions import CompletionClocks
from workbench.sim.storage import Storage

_SITE_BITS, _AGENT_BITS = 24, 12


class Ticket(NamedTuple):
    """The operation at `site` is complete once its agent's count has reached `count`."""

    count: Value
    agent: Value
    site: Value

    @property
    def bits(self) -> Value:
        """As one integer, which is larger for a later count. Zero stands for no ticket."""
        return (np.asarray(self.count, np.int64) << _AGENT_BITS | self.agent) << _SITE_BITS | self.site

    @classmethod
    def from_bits(cls, bits: Value) -> "Ticket":
        return cls(
            bits >> _AGENT_BITS + _SITE_BITS, (bits >> _SITE_BITS) % 2**_AGENT_BITS, bits % 2**_SITE_BITS
        )


class TileUser(NamedTuple):
    """A kind of operation that holds chunks, and what a fault says of it."""

    kind: str  # of the fault
    case: str
    name: str
    doing: str
    warpgroup: int = 0  # as several may read one tile, each has its own tickets


BULK_LOAD = TileUser("copy in flight", "bulk", "bulk copy", "filling")
BULK_STORE = TileUser("tile in use", "by a store", "bulk store", "reading")
WGMMA = TileUser("tile in use", "by wgmma", "wgmma", "reading")


class TileTickets:
    """The tickets on one shared buffer, and the plain writes to it that no proxy fence has followed."""

    def __init__(self, buffer: Allocation) -> None:
        self.buffer = buffer
        self.size = (buffer.address + buffer.nbytes) // CHUNK + 1
        self.tickets: dict[TileUser, Storage] = {}
        self.unfenced = self._zeros()  # the stamp of each chunk's last plain write
        # Whether any block has used each chunk in either way. Most see only one, and need fewer checks.
        self.has_ticket, self.has_plain = np.zeros((2, self.size), bool)

    def chunks_of(self, cells: Value) -> Value:
        return ((self.buffer.address + cells * self.buffer.dtype.itemsize) // CHUNK).clip(0, self.size - 1)

    def cells_of(self, chunks: Value) -> Value:
        """The cells of the chunks along a first axis, each chunk's in turn."""
        width = self.buffer.dtype.itemsize
        within = np.arange(CHUNK // width).reshape(-1, *[1] * (chunks.ndim - 1))
        cells = ((chunks * CHUNK - self.buffer.address) // width)[:, None] + within
        return cells.reshape(-1, *chunks.shape[1:])

    def hold(self, user: TileUser, chunks: Value, ticket: Ticket, mask: Mask) -> None:
        """Leave a ticket. A load's ticket replaces all others, which it has been checked against."""
        if user is BULK_LOAD:
            for other in self.tickets.keys() - {user}:
                self.tickets[other].store(chunks, np.int64(0), mask)
            self.unfenced.store(chunks, np.int64(0), mask)
        if user not in self.tickets:
            self.tickets[user] = self._zeros()
        self.tickets[user].store(chunks, ticket.bits, mask)
        self.has_ticket[chunks.clip(0, self.size - 1)] = True

    def conflicts(
        self, clocks: CompletionClocks, chunks: Value, threads: Value, mask: Mask, writes: bool
    ) -> Iterator[tuple[TileUser, Value, Mask]]:
        """The tickets in the way of an access, and where. The threads are numbered as `mask` is laid out."""
        for user, held in self.tickets.items():
            if (writes or user is BULK_LOAD) and (bits := held.load(chunks)).any():
                if len(bits) > 1 and bits.ndim == chunks.ndim and (bits == bits[0]).all():
                    bits = bits[:1]  # a whole tile usually has one ticket
                count, agent, _ = Ticket.from_bits(bits)
                if (early := both(mask, clocks.counts(agent, threads) < count)) is not False:
                    yield user, bits, early

    def _zeros(self) -> Storage:
        return Storage(np.zeros(self.size, np.int64), 1)
