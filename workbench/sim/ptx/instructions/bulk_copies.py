"""`cp.async.bulk`, with and without a tensor map. sanitizer/bulk_copies.py moves the data and checks it."""

from collections.abc import Iterator, Sequence
from math import gcd
from typing import NamedTuple

import numpy as np

from workbench.ptx import Instruction
from workbench.ptx.syntax import MemoryOperand, flattened
from workbench.shared_layouts import TENSOR_MAP_ALIGNMENT, TENSOR_MAP_BYTES, TensorMap
from workbench.sim.lanes import Mask, Tracked, by_value
from workbench.sim.ptx.group_state import GroupState
from workbench.sim.ptx.instructions.mbarriers import barriers_at
from workbench.sim.ptx.instructions.memory import decode_hint, with_cache_policy
from workbench.sim.ptx.steps import InstructionUse, PtxStep, Semantics
from workbench.sim.ptx.tensor_maps import read_tensor_map
from workbench.sim.ptx.values import ADDRESS, U32, Dtype, lanes
from workbench.sim.sanitizer.bulk_copies import BulkTransfer, ByteRun

_S32 = np.dtype(np.int32)
_SHARED = ("shared::cta", "shared::cluster")


class BulkForm(NamedTuple):
    """A copy's direction and operands. Its sources are the two addresses, with any coordinates after that of
    the tensor map, then the size if there is no map, and then a load's `mbarrier`.
    """

    is_load: bool
    rank: int  # of its tensor map, or 0
    places: Sequence[MemoryOperand]

    @property
    def operands(self) -> list[Dtype | None]:
        """Those that say what is copied."""
        array: list[Dtype | None] = [None, *[_S32] * self.rank]
        return ([None, *array] if self.is_load else [*array, None]) + [U32] * (not self.rank)

    def transfers(
        self, state: GroupState, step: PtxStep, mask: Mask, operands: Sequence[Tracked]
    ) -> Iterator[tuple[BulkTransfer, Mask]]:
        """What the threads copy. Threads that differ in their arrays or their boxes are taken apart."""
        first, last = int(self.is_load), self.rank + self.is_load
        corner = [state.decided(step, one, mask, "a coordinate") for one in operands[first + 1 : last + 1]]
        shared, offset = operands[0 if self.is_load else last + 1], self.places[1 - first].offset
        for tile, start, threads in state.locate(step, shared, offset, "shared", mask, self.is_load):
            for box, address, part in self._boxes(state, step, threads, operands):
                for array, base, own in state.locate(step, address, 0, "global", part, not self.is_load):
                    cell, row = array.buffer.dtype.itemsize, 0
                    if isinstance(box, TensorMap):  # no cell may lie across the tensor's edge
                        row = box.sizes[0] * box.itemsize
                    if state.moves_data and (row % cell or not (self.is_load or array.is_written)):
                        raise state.space.replan(array, gcd(row, cell), not self.is_load)
                    yield BulkTransfer(box, array.buffer, base, corner, tile.buffer, start), own

    def _boxes(
        self, state: GroupState, step: PtxStep, mask: Mask, operands: Sequence[Tracked]
    ) -> Iterator[tuple[TensorMap | ByteRun, Tracked, Mask]]:
        """Each box, with the global address that it counts from, and its threads."""
        base, offset = operands[self.is_load], self.places[self.is_load].offset
        if not self.rank:
            for size, threads in by_value(state.decided(step, operands[2], mask, "a size"), mask):
                if size:
                    yield ByteRun(size), Tracked(base.value.astype(ADDRESS) + offset, base.poison), threads
            return
        for region, starts, part in state.locate(step, base, offset, "", mask, False):
            for start, threads in by_value(starts, part):
                cell = np.int64(start // region.buffer.dtype.itemsize)
                data = (
                    b"" if region.data is None else region.data[max(start, 0) :][:TENSOR_MAP_BYTES].tobytes()
                )
                if start % TENSOR_MAP_ALIGNMENT or not (found := read_tensor_map(data)):
                    verb, why = "copies with the tensor map at", "is not one"
                    state.memory.forbid("tensor map", step.site, region.buffer, cell, threads, verb, why)
                    return
                address, tensor = found
                if len(tensor.sizes) != self.rank:
                    verb, why = (
                        f"makes a {self.rank}d copy with the tensor map at",
                        f"is {len(tensor.sizes)}d",
                    )
                    state.memory.forbid(
                        "tensor map", step.site, region.buffer, cell, threads, verb, why, "rank"
                    )
                yield tensor, Tracked(lanes(address, ADDRESS)), threads


def bulk_form_of(instruction: Instruction) -> BulkForm | None:
    """None for any other instruction, and for a form that is not simulated, such as one for clusters."""
    modifiers = ["shared" if one in _SHARED else one for one in instruction.modifiers]
    places = [operand for operand in instruction.operands if isinstance(operand, MemoryOperand)]
    rank = sum(len(list(flattened(*place.rest))) for place in places)
    tensor = {"tensor", f"{rank}d"} if rank else set()
    if instruction.name != "cp" or not tensor <= set(modifiers):
        return None
    match [one for one in modifiers if one not in {"tile", "L2::cache_hint", *tensor}], len(places):
        case ["async", "bulk", "shared", "global", "mbarrier::complete_tx::bytes"], 3:
            return BulkForm(True, rank, places)
        case ["async", "bulk", "global", "shared", "bulk_group"], 2:
            return BulkForm(False, rank, places)
    return None


def decode_bulk_copy(instruction: Instruction, use: InstructionUse) -> Semantics | None:
    match instruction.modifiers[2:]:
        case ("commit_group",):
            return Semantics((), _commit)
        case ("wait_group",) | ("wait_group", "read"):
            return Semantics((U32,), _wait)
        case ("prefetch", *_):
            return decode_hint(instruction, use)
    if not (form := bulk_form_of(instruction)):
        return None
    count = len(form.operands)

    def load(state: GroupState, step: PtxStep, mask: Mask, *operands: Tracked) -> list[Tracked]:
        for barrier, threads in barriers_at(state, step, mask, operands[count], form.places[2].offset):
            for transfer, part in form.transfers(state, step, threads, operands):
                state.bulk.load(step.site, transfer, barrier, part)
        state.progress.signal()
        return []

    def store(state: GroupState, step: PtxStep, mask: Mask, *operands: Tracked) -> list[Tracked]:
        for transfer, part in form.transfers(state, step, mask, operands):
            state.bulk.store(step.site, transfer, part)
        state.progress.changes += 1
        return []

    operands = with_cache_policy(instruction, *form.operands, *[None] * form.is_load)
    return Semantics(operands, load if form.is_load else store, orders=True)


def _commit(state: GroupState, step: PtxStep, mask: Mask) -> list[Tracked]:
    state.bulk.commit(mask)
    return []


def _wait(state: GroupState, step: PtxStep, mask: Mask, pending: Tracked) -> list[Tracked]:
    state.bulk.wait(pending.value.item(0), mask)
    return []
