"""Asynchronous copies from global to shared memory: `cp.async`, and Hopper's bulk copies."""

from collections.abc import Iterator

import numpy as np

from workbench.ptx import Instruction
from workbench.ptx.syntax import MemoryOperand
from workbench.sim.lanes import LAUNCH_AXES, Mask, Tracked, Value, along, both, of_active
from workbench.sim.ptx.group_state import AccessShape, GroupState
from workbench.sim.ptx.instructions.mbarriers import decode_mbarrier
from workbench.sim.ptx.instructions.memory import with_cache_policy
from workbench.sim.ptx.steps import InstructionUse, PtxStep, Semantics
from workbench.sim.ptx.values import U32
from workbench.sim.sanitizer.async_copies import BulkCopy

BULK_UNIT = 16  # a bulk copy's addresses and size are multiples of it
_WIDEST_PIECE = 256  # of a bulk copy, in bytes


def decode_copy(instruction: Instruction, use: InstructionUse) -> Semantics | None:
    if is_bulk_copy(instruction):
        return _decode_bulk_copy(instruction)
    is_arrival = instruction.modifiers[:2] == ("async", "mbarrier")
    return decode_mbarrier(instruction, use) if is_arrival else _decode_grouped_copy(instruction)


def _decode_grouped_copy(instruction: Instruction) -> Semantics | None:
    """`cp.async`, from global to shared memory, with its commits and waits."""
    match instruction.modifiers, instruction.operands:
        case ("async", "commit_group"), ():
            return Semantics((), _commit)
        case ("async", "wait_group"), (_,):
            return Semantics((U32,), _wait)
        case ("async", "wait_all"), ():
            return Semantics((), _wait_for_all)
        case ("async", "ca" | "cg", *_), (MemoryOperand() as target, MemoryOperand() as origin, _, *rest):
            has_limit = len(rest) > ("L2::cache_hint" in instruction.modifiers)
        case _:
            return None

    def copy(
        state: GroupState, step: PtxStep, mask: Mask, to: Tracked, base: Tracked, *sizes: Tracked
    ) -> list[Tracked]:
        width = sizes[0].value.item(0)
        limit = state.decided(step, sizes[1], mask, "a size") if has_limit else sizes[0].value
        limit = (
            np.where(limit, 0, width) if limit.dtype == bool else limit
        )  # a predicate says to read nothing
        words = _read_up_to(
            state, step, base, AccessShape(origin.offset, 4, width // 4, ("global",)), limit, mask
        )
        _start_copy(state, step, mask, to, AccessShape(target.offset, 4, width // 4, ("shared",)), words)
        return []

    return Semantics(with_cache_policy(instruction, None, None, U32, *[None] * has_limit), copy)


def _start_copy(
    state: GroupState,
    step: PtxStep,
    mask: Mask,
    to: Tracked,
    shape: AccessShape,
    words: Tracked,
    bulk: BulkCopy | None = None,
) -> None:
    for access in state.resolve(step, to, shape, mask, writes=True):
        tracked = state.before_write(access, words, is_strong=False)
        state.copies.start(step.site, access.region.buffer, access.cells, tracked, access.mask, bulk)


def _read_up_to(
    state: GroupState, step: PtxStep, base: Tracked, shape: AccessShape, limit: np.ndarray, mask: Mask
) -> Tracked:
    """The words of an access of which each thread reads only `limit` bytes. The rest are zero."""
    width = shape.size * shape.elements
    words = np.zeros((shape.elements,) + (1,) * LAUNCH_AXES, U32)
    if (whole := both(mask, limit >= width)) is not False:
        words = state.load(step, base, shape, whole).value * (limit >= width)
    if (some := both(mask, (limit > 0) & (limit < width))) is not False:
        for byte in range(width - 1):
            if (reading := both(some, limit > byte)) is not False:
                value = state.load(
                    step, base, shape._replace(offset=shape.offset + byte, size=1, elements=1), reading
                ).value
                word = along(np.arange(shape.elements), LAUNCH_AXES) == byte // 4
                words = words | (value.astype(U32) << 8 * (byte % 4)) * (word & reading)
    return Tracked(words)


def _commit(state: GroupState, step: PtxStep, mask: Mask) -> list[Tracked]:
    state.copies.commit(mask)
    return []


def _wait(state: GroupState, step: PtxStep, mask: Mask, pending: Tracked) -> list[Tracked]:
    state.copies.wait(pending.value.item(0), mask)
    return []


def _wait_for_all(state: GroupState, step: PtxStep, mask: Mask) -> list[Tracked]:
    state.copies.commit(mask)
    state.copies.wait(0, mask)
    return []


def is_bulk_copy(instruction: Instruction) -> bool:
    """Whether it is `cp.async.bulk` from global to shared memory, as in `cuda::memcpy_async` on sm_90."""
    others = {"shared::cta", "shared::cluster", "L2::cache_hint"}
    rest = [modifier for modifier in instruction.modifiers if modifier not in others]
    return instruction.name == "cp" and rest == ["async", "bulk", "global", "mbarrier::complete_tx::bytes"]


def _pieces(mask: Mask, size: Value, *addresses: Value) -> Iterator[tuple[int, int, Mask]]:
    """A bulk copy as aligned accesses: the offset, the width and the threads of each."""
    sizes, *starts = of_active(mask, size, *addresses)
    bits = int(np.bitwise_or.reduce(np.concatenate([sizes, *starts]))) | _WIDEST_PIECE
    width = max(bits & -bits, BULK_UNIT)
    for offset in range(0, int(sizes.max()), width):
        yield offset, width, both(mask, size > offset)


def _decode_bulk_copy(instruction: Instruction) -> Semantics | None:
    places = [one.offset for one in instruction.operands if isinstance(one, MemoryOperand)]

    def copy(state: GroupState, step: PtxStep, mask: Mask, *operands: Tracked) -> list[Tracked]:
        size = state.decided(step, operands[2], mask, "a size").astype(np.int64)
        to, origin, barrier = (
            state.decided(step, operands[at], mask, "an address").astype(np.int64) + offset
            for at, offset in zip((0, 1, 3), places)
        )
        if (odd := both(mask, size % BULK_UNIT != 0)) is not False:
            thread, count = state.group.first(odd, size)
            reason = f"misaligned: {thread} copies {count} bytes in bulk, which is no multiple of {BULK_UNIT}"
            raise state.source.fault("misaligned", reason, step.site, threads=(thread,))
        bulk = BulkCopy(barrier, size, mask)
        for offset, width, part in _pieces(mask, size, to, origin):
            shape = AccessShape(offset, 4, width // 4, ("global",))
            words = state.load(step, Tracked(origin), shape, part)
            _start_copy(state, step, part, Tracked(to), shape._replace(scopes=("shared",)), words, bulk)
        state.copies.bulk.append(bulk)
        state.progress.changes += 1
        state.progress.signals += 1  # wakes the threads that already wait for it
        return []

    operands = with_cache_policy(instruction, None, None, U32, None)
    return Semantics(operands, copy, orders=True) if len(places) == 3 else None


DECODERS = {"cp": decode_copy}
