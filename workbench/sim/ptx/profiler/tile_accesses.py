"""The accesses of bulk copies and of `wgmma`, as if a warp made them 16 bytes a lane.

The hardware moves these bytes apart from any thread, but in the same sectors and through the same banks.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from workbench.shared_layouts import CHUNK, OPERAND_DEPTH, MatrixDescriptor, swizzled
from workbench.sim.lanes import Mask, Tracked, Value, both, by_value
from workbench.sim.ptx.group_state import AccessShape, GroupState
from workbench.sim.ptx.instructions.bulk_copies import BulkForm
from workbench.sim.ptx.instructions.warps import for_threads
from workbench.sim.ptx.instructions.wgmma import ProductForm
from workbench.sim.ptx.steps import PtxStep
from workbench.sim.ptx.values import ADDRESS, lanes
from workbench.targets import WARP, WARPGROUP

GLOBAL_CHUNK, SHARED_CHUNK = (AccessShape(0, 4, CHUNK // 4, (scope,)) for scope in ("global", "shared"))


class CopiedChunks(NamedTuple):
    """One warp-wide part of a bulk copy. Chunks beyond a tensor's edge are only in shared memory."""

    in_array: Tracked
    inside: Mask
    in_tile: Tracked
    threads: Mask


def copied_chunks(
    form: BulkForm, state: GroupState, step: PtxStep, mask: Mask, operands: Sequence[Tracked]
) -> Iterator[CopiedChunks]:
    """Each copy is shared out among the warp of the thread that starts it."""
    group = state.group
    lane = group.thread_numbers % WARP
    for transfer, issuers in form.transfers(state, step, mask, operands):
        box, starts = transfer.box, {region.buffer: region.start for region in state.space.regions.values()}
        for _, own in by_value(lane, issuers):

            def to_warp(value: Value, own: Mask = own) -> Value:
                value = lanes(value, ADDRESS)
                if value.size == value.shape[-1]:
                    return value
                return for_threads(group, group.to_warps(value * own).sum(-2, keepdims=True))

            warps = for_threads(group, group.to_warps(own, False).any(-2, keepdims=True))
            corner = [to_warp(coordinate) for coordinate in transfer.corner]
            array = starts[transfer.array] + to_warp(transfer.array_offset)
            tile = starts[transfer.tile] + to_warp(transfer.tile_offset)
            for first in range(0, box.box_bytes, WARP * CHUNK):
                byte = first + lane * CHUNK
                threads, (offsets, inside) = (
                    both(warps, byte < box.box_bytes),
                    box.global_offset(corner, byte),
                )
                in_tile = Tracked(swizzled(tile + byte, box.swizzle))
                yield CopiedChunks(Tracked(array + offsets), both(threads, inside), in_tile, threads)


def operand_chunks(
    form: ProductForm, state: GroupState, step: PtxStep, mask: Mask, descriptors: Sequence[Tracked]
) -> Iterator[tuple[Tracked, Mask]]:
    """A warpgroup reads each operand once. Its layouts have no bank conflicts, so it counts as one run."""
    extents = (form.mma.warps * form.mma.shape[0], form.mma.shape[1])[-len(descriptors) :]
    byte = state.group.thread_numbers % WARPGROUP * CHUNK
    for extent, operand in zip(extents, descriptors):
        start = MatrixDescriptor.from_bits(state.group.first(mask, operand.value)[1]).start
        base, size = Tracked(state.shared_at(step, start, mask)[0].start + byte), extent * OPERAND_DEPTH
        for first in range(0, size, WARPGROUP * CHUNK):
            yield base, both(mask, first + byte < size)
