"""Hopper's bulk copies between global and shared memory: of a run of bytes, or of a box of a tensor.

A copy's data moves as it starts. That hides nothing, since any use before the wait for it is a fault.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from workbench.shared_layouts import BOX_ALIGNMENT, CHUNK, TensorMap, pattern_bytes, swizzled
from workbench.sim.lanes import LAUNCH_AXES, Mask, Tracked, Value, along, both, by_value
from workbench.sim.sanitizer.allocation import Allocation
from workbench.sim.sanitizer.async_proxy import fill_tile, note_shifted_swizzle, read_tile
from workbench.sim.sanitizer.mbarriers import BarrierObjects, BarrierPlace
from workbench.sim.sanitizer.memory import CheckedMemory
from workbench.sim.sanitizer.tiles import BULK_STORE, Ticket
from workbench.sim.storage import regrouped, regrouped_poison


@dataclass(frozen=True)
class ByteRun:
    """What a copy with no tensor map moves. It answers the same questions as a `TensorMap`."""

    box_bytes: int
    swizzle: int = 0

    def global_offset(self, corner: Sequence[Value], byte: Value) -> tuple[Value, Value]:
        return byte, np.True_


class BulkTransfer(NamedTuple):
    """The two sides of a copy. Offsets are in bytes from their buffers' starts, and may differ by thread."""

    box: TensorMap | ByteRun
    array: Allocation
    array_offset: Value  # of the tensor's first element, or of the run
    corner: Sequence[Value]  # the box's coordinates, the innermost first
    tile: Allocation
    tile_offset: Value


class _IssuedTransfer(NamedTuple):
    """A transfer as only the threads that issue it see it."""

    memory: CheckedMemory
    mask: Mask
    cells: Value  # of the array
    inside: Mask  # which of those to access
    addresses: Value  # of the tile's chunks


class BulkCopies:
    """The bulk copies of a group of blocks. Loads report to an `mbarrier`, and stores form groups."""

    def __init__(self, memory: CheckedMemory, barriers: BarrierObjects) -> None:
        self.memory, self.barriers, self.group = memory, barriers, memory.group
        self.committed: Value = np.int64(0)  # each thread's groups of stores
        self.storers: dict[int, int] = {}  # the agent of each thread that has stored

    def load(self, site: int, transfer: BulkTransfer, barrier: BarrierPlace, mask: Mask) -> None:
        memory, issuing, cells, inside, addresses = self._issued(site, transfer, mask)
        ticket = self.barriers.ticket(site, barrier, mask)
        if inside is not False:
            memory.check_read(site, transfer.array, cells, inside)
        value = _bits(memory.fetch(site, transfer.array, cells).value)
        value = value if inside is issuing else value * inside
        value = regrouped(value, transfer.tile.dtype.itemsize).view(transfer.tile.dtype)
        fill_tile(memory, transfer.tile, addresses, Tracked(value), issuing, ticket)
        self.barriers.deliver(site, barrier, mask, transfer.box.box_bytes)

    def store(self, site: int, transfer: BulkTransfer, mask: Mask) -> None:
        memory, issuing, cells, inside, addresses = self._issued(site, transfer, mask)
        clocks, threads = memory.ordering.clocks, memory.group.thread_numbers
        self.storers |= {thread: clocks.agent(("stores", thread)) for thread in threads.ravel().tolist()}
        agents = np.reshape([self.storers[thread] for thread in threads.ravel().tolist()], threads.shape)
        ticket = Ticket(memory.group.narrowed(self.committed) + 1, agents, site)
        read_tile(memory, transfer.tile, addresses, issuing, BULK_STORE, ticket)
        value, poison = memory.fetch(
            site, transfer.tile, memory.tiles[transfer.tile].cells_of(addresses // CHUNK)
        )
        value = regrouped(_bits(value), transfer.array.dtype.itemsize).view(transfer.array.dtype)
        if inside is not False:
            memory.write(
                site, transfer.array, cells, Tracked(value, regrouped_poison(poison, len(value))), inside
            )

    def commit(self, mask: Mask) -> None:
        self.committed = self.committed + mask

    def wait(self, pending: int, mask: Mask) -> None:
        """Each thread waits until all its groups but the latest `pending` have read their tiles."""
        for thread, agent in self.storers.items():
            own = mask & (self.group.thread_numbers == thread)
            self.memory.ordering.clocks.learn(agent, self.committed - pending, own)

    def _issued(self, site: int, transfer: BulkTransfer, mask: Mask) -> _IssuedTransfer:
        box, array, array_offset, corner, tile, tile_offset = transfer
        memory = self.memory.of_threads(self.group.threads_with(mask))
        narrowed, unit = memory.group.narrowed, array.dtype.itemsize
        mask = mask is True or both(True, narrowed(mask))
        start, base, *corner = (
            _uniform(narrowed(value).astype(np.int64), mask)
            for value in (tile.address + np.asarray(tile_offset), array_offset, *corner)
        )
        _check_alignment(memory, site, transfer._replace(array_offset=base, corner=corner), start, mask)
        by_cell, by_chunk = (along(np.arange(0, box.box_bytes, step), LAUNCH_AXES) for step in (unit, CHUNK))
        offsets, inside = box.global_offset(corner, by_cell)
        return _IssuedTransfer(
            memory,
            mask,
            (base + offsets) // unit,
            both(mask, inside),
            swizzled(start + by_chunk, box.swizzle),
        )


def _bits(value: Value) -> Value:
    return value.view(f"u{value.itemsize}")


def _uniform(value: Value, mask: Mask) -> Value:
    """The value, as one number if the active threads agree on it, which makes accesses faster."""
    found = by_value(value, mask)
    return np.full((1,) * LAUNCH_AXES, found[0][0]) if len(found) == 1 else value


def _check_alignment(
    memory: CheckedMemory, site: int, transfer: BulkTransfer, start: Value, mask: Mask
) -> None:
    box, array, base, corner, tile, _ = transfer
    verb, cell = "starts a bulk copy at", tile.cell_at(start)
    if box.box_bytes % CHUNK:
        why = f"would move {box.box_bytes:,} bytes, and that is no multiple of {CHUNK}"
        memory.forbid("misaligned", site, tile, cell, mask, verb, why, "bulk")
    boundary = BOX_ALIGNMENT if corner else CHUNK
    why = f"is not on a {boundary}-byte boundary"
    memory.forbid("misaligned", site, tile, cell, both(mask, start % boundary != 0), verb, why, "shared tile")
    first = base + corner[0] * box.itemsize if isinstance(box, TensorMap) else base
    odd = both(mask, ((array.address + base) | (array.address + first)) % CHUNK != 0)
    why = f"is not on a {CHUNK}-byte boundary"
    memory.forbid("misaligned", site, array, first // array.dtype.itemsize, odd, verb, why, "bulk")
    if box.box_bytes >= pattern_bytes(box.swizzle):  # a smaller box is only a part of a tile
        note_shifted_swizzle(memory, site, tile, box.swizzle, start, mask)
