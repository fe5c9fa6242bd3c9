"""Accesses of shared memory by bulk copies and `wgmma`, and the fence that plain writes need before them.

A buffer starts at the byte address `Allocation.address` here, so that addresses swizzle as on a GPU.
`memory` is a view of only the threads that issue the operation.
"""

import numpy as np

from workbench.shared_layouts import BOX_ALIGNMENT, CHUNK, pattern_bytes
from workbench.sim.lanes import Mask, Tracked, Value, both
from workbench.sim.sanitizer.allocation import Allocation
from workbench.sim.sanitizer.memory import CheckedMemory
from workbench.sim.sanitizer.tiles import BULK_LOAD, Ticket, TileUser
from workbench.targets import WARP

_ANY_SITE = -1


def read_tile(
    memory: CheckedMemory, buffer: Allocation, addresses: Value, mask: Mask, user: TileUser, ticket: Ticket
) -> None:
    """Check a read of the chunks at these addresses, which lie along a first axis, and hold them."""
    site, tiles, chunks = ticket.site, memory.tiles[buffer], addresses // CHUNK
    verb = f"starts a {user.name} that reads"
    _check_chunks(memory, site, buffer, chunks, mask, verb, writes=False)
    if tiles.has_plain.take(chunks, mode="clip").any():
        memory.check_after_plain(site, buffer, tiles.cells_of(chunks), mask, verb, writes=False)
        writers = tiles.unfenced.load(chunks)
        if (unfenced := both(mask, writers != 0)) is not False:
            line = memory.source.line(memory.stamps.site(memory.group.first(unfenced, writers)[1]))
            why = f"line {line} wrote with no fence.proxy.async since"
            cells = buffer.cell_at(addresses)
            memory.forbid("missing fence", site, buffer, cells, unfenced, verb, why, "proxy", line)
    tiles.hold(user, chunks, ticket, mask)


def fill_tile(
    memory: CheckedMemory, buffer: Allocation, addresses: Value, cells: Tracked, mask: Mask, ticket: Ticket
) -> None:
    """Check a bulk load into the chunks at these addresses, and make it. `cells` has each chunk's in turn."""
    site, tiles, chunks = ticket.site, memory.tiles[buffer], addresses // CHUNK
    verb, offsets = f"starts a {BULK_LOAD.name} that overwrites", tiles.cells_of(chunks)
    _check_chunks(memory, site, buffer, chunks, mask, verb, writes=True)
    if tiles.has_plain.take(chunks, mode="clip").any():
        memory.check_after_plain(site, buffer, offsets, mask, verb, writes=True)
    memory.put(site, buffer, offsets, cells, mask)
    tiles.hold(BULK_LOAD, chunks, ticket, mask)


def _check_chunks(
    memory: CheckedMemory, site: int, buffer: Allocation, chunks: Value, mask: Mask, verb: str, writes: bool
) -> None:
    cells = buffer.cell_at(chunks * CHUNK)
    last = buffer.cell_at(chunks.max(0, keepdims=True) * CHUNK + CHUNK - 1)
    for ends in (cells, last):
        memory.check_inside(site, buffer, ends, mask, verb)
    memory.check_tickets(site, buffer, cells, chunks, mask, verb, writes)


def note_shifted_swizzle(
    memory: CheckedMemory, site: int, tile: Allocation, swizzle: int, start: Value, mask: Mask
) -> None:
    """Add a note, once for a buffer, if a tile does not start in the first line of its swizzle's pattern.

    That is no fault, since bulk copies and `wgmma` agree with each other wherever a tile is.
    """
    period = pattern_bytes(swizzle)
    if both(mask, start % period >= BOX_ALIGNMENT) is not False:
        what = f"a tile in {tile.name} has a {swizzle}-byte swizzle and is not on a {period:,}-byte boundary"
        why = "The pattern follows addresses, so code that swizzles by row number will disagree with it"
        note = f"Note, line {memory.source.line(site)}: {what}. {why}. __align__(1024) cures that."
        memory.notes.setdefault((_ANY_SITE, tile.name), note)


def fence_proxy(memory: CheckedMemory, mask: Mask) -> None:
    """`fence.proxy.async`: it covers the threads' own writes, and those that happen before it."""
    if not memory.tiles:
        return
    group, stamps, ordering = memory.group, memory.stamps, memory.ordering
    blocks = len(group.blocks)
    fencing = np.broadcast_to(mask, group.shape).reshape(-1, blocks)
    now = np.broadcast_to(ordering.stamp(0, False), group.shape).reshape(-1, blocks)
    for tiles in memory.tiles.values():
        pending = np.flatnonzero(tiles.unfenced.data.any(1))
        writers = np.broadcast_to(tiles.unfenced.data[pending], (len(pending), blocks)).copy()
        writers[fencing[stamps.thread(writers), np.arange(blocks)]] = 0
        for first in range(0, len(fencing), WARP):  # one thread stands for its warp
            rows, columns = np.nonzero(writers * fencing[first : first + WARP].any(0))
            earlier, later = writers[rows, columns], now[first + fencing[first:].argmax(0)[columns], columns]
            covered = ~stamps.unordered(earlier, later)
            covered[~covered] = ordering.orders(earlier[~covered], later[~covered], columns[~covered], True)
            writers[rows[covered], columns[covered]] = 0
        tiles.unfenced.store(pending[:, None], writers)


def check_nothing_in_flight(memory: CheckedMemory) -> None:
    """At the end of a group of blocks: their shared memory may go to other blocks at once."""
    clocks = memory.ordering.clocks
    clocks.pass_barrier(True)
    for buffer, tiles in memory.tiles.items():
        chunks = np.flatnonzero(tiles.has_ticket).reshape(-1, 1, 1, 1, 1)
        for user, bits, early in tiles.conflicts(clocks, chunks, np.int64(0), True, writes=True):
            first = memory.of_threads(np.zeros(1, int)).group.first
            thread, ticket, cell = first(early, bits, buffer.cell_at(chunks * CHUNK))
            text, details = buffer.describe(cell)
            reason = f"block {thread.block} ends while this {user.name} may still be {user.doing} {text}"
            site = Ticket.from_bits(ticket).site
            raise memory.source.fault("copy in flight", reason, site, f"at the end {user.case}", **details)
