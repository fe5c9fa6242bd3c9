"""What the lanes of a warp compute together: shuffles, votes, matches and reductions.

Here a value lies over the axes (warp, lane, block). A set of lanes is 32 bits, with one for each lane.
"""

import numpy as np

from workbench.ptx import Instruction
from workbench.sim.lanes import BlockGroup, Mask, Tracked, Value, along, both
from workbench.sim.ptx.group_state import GroupState
from workbench.sim.ptx.steps import InstructionUse, PtxStep, Semantics
from workbench.sim.ptx.values import BOOL, U32, U64, UNSIGNED, lanes
from workbench.sim.sanitizer.memory import ABSENT_LANE
from workbench.sim.warp_instructions import from_lanes
from workbench.targets import WARP

LANE = along(np.arange(WARP, dtype=U32), 1)
WHOLE_WARP = lanes(2**WARP - 1, U32)
_REDUCTIONS: dict[str, np.ufunc] = {"add": np.add, "min": np.minimum, "max": np.maximum}
_REDUCTIONS |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


def lane_bits(group: BlockGroup, mask: Mask) -> Value:
    """For each warp, the set of its lanes that are in the mask."""
    return np.bitwise_or.reduce(group.to_warps(mask, False) << LANE, axis=-2, keepdims=True)


def lanes_with_equal(group: BlockGroup, values: Value, mask: Mask) -> Value:
    """For each lane, the set of lanes in the mask that have the same value."""
    if values.size == 1:
        return lane_bits(group, mask)
    warps = group.to_warps(values)
    return np.bitwise_or.reduce((warps[:, :, None] == warps[:, None]) << LANE, axis=2) & lane_bits(
        group, mask
    )


def for_threads(group: BlockGroup, by_warp: Value) -> Value:
    """A value over (warp, lane or 1, block), as a value over the launch's axes."""
    return group.from_warps(np.broadcast_to(by_warp, (len(by_warp), WARP, by_warp.shape[-1])))


def _sync_first(instruction: Instruction) -> list[str]:
    """Its modifiers in the manual's order. CUB writes `vote.ballot.sync`, which ptxas takes too."""
    return sorted(instruction.modifiers, key=lambda modifier: modifier != "sync")


def decode_shuffle(instruction: Instruction, use: InstructionUse) -> Semantics | None:
    match _sync_first(instruction):
        case ("sync", "up" | "down" | "bfly" | "idx" as mode, "b32"):
            pass
        case _:
            return None

    def shuffle(
        state: GroupState, step: PtxStep, mask: Mask, value: Tracked, *operands: Tracked
    ) -> list[Tracked]:
        group = state.group
        given, bounds, members = (state.decided(step, operand, mask, "a shuffle") for operand in operands)
        lane, given = group.thread_numbers % WARP, given.astype(np.int64) % WARP
        segment = (bounds >> 8) % WARP  # the bits that keep a lane within its part of the warp
        first = lane & segment
        limit = first | bounds % WARP & ~segment
        wanted = {
            "up": lane - given,
            "down": lane + given,
            "bfly": lane ^ given,
            "idx": first | given & ~segment,
        }[mode]
        is_valid = wanted >= limit if mode == "up" else wanted <= limit
        source = np.where(is_valid, wanted, lane)
        poison = None if value.poison is None else from_lanes(group, value.poison, source)
        if mask is not True or group.launch.threads % WARP or (members != 2**WARP - 1).any():
            present = for_threads(group, lane_bits(group, mask)) & members
            if (
                absent := both(mask, present >> source & 1 == 0)
            ) is not False and state.memory.written is not None:
                poison = np.where(
                    absent, state.memory.origin(step.site, ABSENT_LANE), 0 if poison is None else poison
                )
        return [Tracked(from_lanes(group, value.value, source), poison), Tracked(is_valid)]

    return Semantics((U32,) * 4, shuffle)


def decode_vote(instruction: Instruction, use: InstructionUse) -> Semantics | None:
    match _sync_first(instruction):
        case ("sync", "all" | "any" | "uni" as mode, "pred") | ("sync", "ballot" as mode, "b32"):
            pass
        case _:
            return None

    def vote(state: GroupState, step: PtxStep, mask: Mask, holds: Tracked, members: Tracked) -> list[Tracked]:
        ayes, noes = (
            for_threads(state.group, lane_bits(state.group, side & mask)) & members.value
            for side in (state.decided(step, holds, mask, "a vote"), ~holds.value)
        )
        results = {"ballot": ayes, "any": ayes != 0, "all": noes == 0, "uni": (ayes == 0) | (noes == 0)}
        return [Tracked(results[mode])]

    return Semantics((BOOL, U32), vote)


def decode_match(instruction: Instruction, use: InstructionUse) -> Semantics | None:
    modifiers = set(instruction.modifiers)
    if "sync" not in modifiers or not modifiers <= {"sync", "any", "all", "b32", "b64"}:
        return None

    def match(
        state: GroupState, step: PtxStep, mask: Mask, value: Tracked, members: Tracked
    ) -> list[Tracked]:
        group, values = state.group, state.decided(step, value, mask, "a match")
        equal = for_threads(group, lanes_with_equal(group, values, mask)) & members.value
        if "any" in modifiers:
            return [Tracked(equal)]
        all_equal = equal == for_threads(group, lane_bits(group, mask)) & members.value
        return [Tracked(equal * all_equal), Tracked(all_equal)]

    return Semantics((U64 if "b64" in modifiers else U32, U32), match)


def decode_reduction(instruction: Instruction, use: InstructionUse) -> Semantics | None:
    match _sync_first(instruction):
        case ("sync", name, "s32" | "u32" | "b32" as element) if name in _REDUCTIONS:
            dtype, combine = np.dtype(np.int32) if element == "s32" else UNSIGNED[4], _REDUCTIONS[name]
        case _:
            return None
    limits = np.iinfo(dtype)
    identity = {"min": limits.max, "max": limits.min, "and": limits.max}.get(name, 0)

    def reduce(
        state: GroupState, step: PtxStep, mask: Mask, value: Tracked, members: Tracked
    ) -> list[Tracked]:
        group = state.group
        named = members.value[0] if members.value.size == 1 else group.to_warps(members.value)
        takes_part = (named & lane_bits(group, mask))[:, :, None] >> LANE & 1 == 1
        terms = np.where(
            takes_part, group.to_warps(state.decided(step, value, mask, "a reduction"))[:, None], identity
        )
        return [Tracked(for_threads(group, combine.reduce(terms, axis=2, dtype=dtype)))]

    return Semantics((dtype, U32), reduce)


def _active_mask(state: GroupState, step: PtxStep, mask: Mask) -> list[Tracked]:
    return [Tracked(for_threads(state.group, lane_bits(state.group, mask)))]


def _elect(state: GroupState, step: PtxStep, mask: Mask, members: Tracked) -> list[Tracked]:
    present = _active_mask(state, step, mask)[0].value & members.value
    lowest = np.bitwise_count((present & -present) - 1).astype(U32)
    return [Tracked(lowest), Tracked(lowest == state.group.thread_numbers % WARP)]


DECODERS = {
    "shfl": decode_shuffle,
    "vote": decode_vote,
    "match": decode_match,
    "redux": decode_reduction,
    "activemask": lambda instruction, use: Semantics((), _active_mask),
    "elect": lambda instruction, use: Semantics((U32,), _elect),
}
