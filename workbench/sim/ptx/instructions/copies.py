"""Asynchronous copies from global to shared memory: `cp.async`, with its commits and waits."""

import numpy as np

from workbench.ptx import Instruction
from workbench.ptx.syntax import MemoryOperand
from workbench.sim.lanes import LAUNCH_AXES, Mask, Tracked, along, both
from workbench.sim.ptx.group_state import AccessShape, GroupState
from workbench.sim.ptx.instructions.bulk_copies import decode_bulk_copy
from workbench.sim.ptx.instructions.mbarriers import decode_mbarrier
from workbench.sim.ptx.instructions.memory import with_cache_policy
from workbench.sim.ptx.steps import InstructionUse, PtxStep, Semantics
from workbench.sim.ptx.values import U32


def decode_copy(instruction: Instruction, use: InstructionUse) -> Semantics | None:
    if instruction.modifiers[:2] == ("async", "bulk"):
        return decode_bulk_copy(instruction, use)
    is_arrival = instruction.modifiers[:2] == ("async", "mbarrier")
    return decode_mbarrier(instruction, use) if is_arrival else _decode_grouped_copy(instruction)


def _decode_grouped_copy(instruction: Instruction) -> Semantics | None:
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
        # A predicate says to read nothing.
        limit = np.where(limit, 0, width) if limit.dtype == bool else limit
        words = _read_up_to(
            state, step, base, AccessShape(origin.offset, 4, width // 4, ("global",)), limit, mask
        )
        shape = AccessShape(target.offset, 4, width // 4, ("shared",))
        for access in state.resolve(step, to, shape, mask, writes=True):
            tracked = state.before_write(access, words, is_strong=False)
            state.copies.start(step.site, access.region.buffer, access.cells, tracked, access.mask)
        return []

    return Semantics(with_cache_policy(instruction, None, None, U32, *[None] * has_limit), copy)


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


DECODERS = {"cp": decode_copy}
