"""Fences and barriers. `waiting.py` decides when a barrier's threads may go on."""

import numpy as np

from workbench.ptx import Instruction
from workbench.ptx.data_flow import results_and_sources
from workbench.sim.lanes import Mask, Tracked
from workbench.sim.ptx.group_state import GroupState
from workbench.sim.ptx.instructions import memory
from workbench.sim.ptx.steps import InstructionUse, PtxStep, Semantics
from workbench.sim.ptx.values import BOOL, U32, lanes
from workbench.sim.sanitizer.async_proxy import fence_proxy


def decode_fence(instruction: Instruction, use: InstructionUse) -> Semantics | None:
    modifiers = set(instruction.modifiers)
    if not modifiers <= {"sc", "gl", *memory.MEMORY_ORDERS}:
        if "async" in modifiers:  # only shared memory is checked for its proxies
            return (
                memory.decode_hint(instruction, use) if "global" in modifiers else Semantics((), _fence_proxy)
            )
        is_for_proxy = bool(modifiers & {"proxy", "mbarrier_init"})
        return memory.decode_hint(instruction, use) if is_for_proxy else None

    def fence(state: GroupState, step: PtxStep, mask: Mask) -> list[Tracked]:
        state.memory.ordering.fence(mask, within_block=bool(modifiers & {"cta", "cluster"}))
        return []

    return Semantics((), fence, orders=True)


def _fence_proxy(state: GroupState, step: PtxStep, mask: Mask) -> list[Tracked]:
    fence_proxy(state.memory, mask)
    return []


def decode_barrier(instruction: Instruction, use: InstructionUse) -> Semantics | None:
    """`bar` and `barrier`. They take a number, perhaps a count of threads, and for `red` a predicate."""
    sources = len(results_and_sources(instruction)[1])
    match [modifier for modifier in instruction.modifiers if modifier not in ("cta", "aligned")]:
        case ["warp", "sync"]:
            return Semantics((U32,), _pass_warp_barrier, orders=True)
        case ["sync"] | ["arrive"] if sources in (1, 2):
            return Semantics((U32,) * sources, lambda *arguments: [], orders=sources > 1)
        case ["red", "popc" | "and" | "or" as reduction, _] if sources in (2, 3):

            def reduce(state: GroupState, step: PtxStep, mask: Mask, *operands: Tracked) -> list[Tracked]:
                holds = state.decided(step, operands[-1], mask, "a vote") ^ (reduction == "and")
                count = np.broadcast_to(holds & mask, state.group.shape).sum((0, 1, 2))
                return [
                    Tracked(
                        lanes(count, U32)
                        if reduction == "popc"
                        else lanes((count > 0) ^ (reduction == "and"), BOOL)
                    )
                ]

            return Semantics((*[U32] * (sources - 1), BOOL), reduce, orders=sources > 2)
    return None


def _pass_warp_barrier(state: GroupState, step: PtxStep, mask: Mask, members: Tracked) -> list[Tracked]:
    state.memory.ordering.pass_warp_barrier(mask, members.value)
    return []


DECODERS = {
    "membar": decode_fence,
    "fence": decode_fence,
    "bar": decode_barrier,
    "barrier": decode_barrier,
}
