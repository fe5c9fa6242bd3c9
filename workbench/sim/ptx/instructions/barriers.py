"""Fences, barriers and `mbarrier` objects. `waiting.py` decides when a barrier's threads may go on."""

import numpy as np

from workbench.ptx import Instruction
from workbench.ptx.data_flow import results_and_sources
from workbench.ptx.syntax import MemoryOperand
from workbench.sim.lanes import Mask, Tracked, Value, both
from workbench.sim.ptx.group_state import AccessShape, GroupState
from workbench.sim.ptx.instructions import memory
from workbench.sim.ptx.instructions.atomics import update
from workbench.sim.ptx.steps import InstructionUse, PtxStep, Semantics
from workbench.sim.ptx.values import BOOL, U32, U64, lanes
from workbench.sim.sanitizer.ordering import StrongAccess

# An mbarrier's 64 bits are opaque. Here they hold, from the lowest: the arrivals that its current phase still
# needs, those that a new phase needs, and the number of phases completed.
_COUNT_BITS = 20
_COUNTS = 2**_COUNT_BITS
_PHASE_SHIFT = 2 * _COUNT_BITS


def decode_fence(instruction: Instruction, use: InstructionUse) -> Semantics | None:
    modifiers = set(instruction.modifiers)
    if not modifiers <= {"sc", "gl", *memory.MEMORY_ORDERS}:
        is_for_proxy = bool(modifiers & {"proxy", "mbarrier_init"})  # no instruction here uses another proxy
        return memory.decode_hint(instruction, use) if is_for_proxy else None

    def fence(state: GroupState, step: PtxStep, mask: Mask) -> list[Tracked]:
        state.memory.ordering.fence(mask, within_block=bool(modifiers & {"cta", "cluster"}))
        return []

    return Semantics((), fence, orders=True)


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


def _after_arrival(old: Value, count: Value, dropped: Value) -> Value:
    """An mbarrier's bits once `count` threads have arrived, of which `dropped` will not come again."""
    new = old - count - dropped * _COUNTS
    return new + (new % _COUNTS == 0) * (2**_PHASE_SHIFT + new // _COUNTS % _COUNTS)


def _arrive(
    state: GroupState, step: PtxStep, mask: Mask, base: Tracked, shape: AccessShape, count: Value, drops: bool
) -> Value:
    """Arrive on mbarriers, and return the bits that each thread found there."""
    found, ordering, counts = lanes(0, U64), state.memory.ordering, lanes(count, U64)[None]
    for target in state.resolve(step, base, shape, mask, writes=True):
        operands = counts, counts * np.uint64(drops)
        old = update(state, step, target, shape, StrongAccess(False, True), _after_arrival, operands)
        state.memory.check_poison(step.site, old.poison, target.mask, "an mbarrier")
        ordering.arrive(target.region.buffer, target.cells[0], target.mask)
        if (completing := both(target.mask, old.value[0] % _COUNTS == counts[0])) is not False:
            ordering.complete(target.region.buffer, target.cells[0], completing)
        found = np.where(target.mask, old.value[0], found)
    return found


def decode_mbarrier(instruction: Instruction, use: InstructionUse) -> Semantics | None:
    ignored = {"b64", "noComplete", *memory.SCOPES, *memory.MEMORY_ORDERS}
    action = [modifier for modifier in instruction.modifiers if modifier not in ignored]
    if action == ["pending_count"]:
        return Semantics((U64,), compute=lambda token: (token % _COUNTS).astype(U32))
    sources = results_and_sources(instruction)[1]
    if not sources or not isinstance(sources[0], MemoryOperand):
        return None
    shape = AccessShape(sources[0].offset, 8, 1, ("shared",))

    def initialize(
        state: GroupState, step: PtxStep, mask: Mask, base: Tracked, count: Tracked
    ) -> list[Tracked]:
        bits = state.decided(step, count, mask, "a count").astype(U64) * (_COUNTS + 1)
        state.store(step, base, shape, mask, Tracked(bits[None]))
        return []

    def arrive(state: GroupState, step: PtxStep, mask: Mask, base: Tracked, *count: Tracked) -> list[Tracked]:
        threads = state.decided(step, count[0], mask, "a count") if count else 1
        return [Tracked(_arrive(state, step, mask, base, shape, threads, action == ["arrive_drop"]))]

    def arrive_after_copies(state: GroupState, step: PtxStep, mask: Mask, base: Tracked) -> list[Tracked]:
        memory.wait_for_all_copies(state, step, mask)
        _arrive(state, step, mask, base, shape, int("noinc" in action), drops=False)
        return []

    def test(
        state: GroupState, step: PtxStep, mask: Mask, base: Tracked, token: Tracked, *_: Tracked
    ) -> list[Tracked]:
        bits = state.decided(
            step, state.load(step, base, shape, mask, StrongAccess(False, False)), mask, "an mbarrier"
        )
        phase = token.value if "parity" in action else token.value >> _PHASE_SHIFT
        is_over = (bits[0] >> _PHASE_SHIFT ^ phase) % 2 == 1
        if (passing := both(mask, is_over)) is not False:
            for region, cells, part in state.resolve(step, base, shape, passing, writes=False):
                state.memory.ordering.depart(region.buffer, cells[0], part)
        return [Tracked(is_over)]

    match action:
        case ["init"]:
            return Semantics((None, U32), initialize)
        case ["inval"]:
            return memory.decode_hint(instruction, use)
        case ["arrive" | "arrive_drop"]:
            return Semantics((None, U32)[: len(sources)], arrive, orders=True)
        case ["async", "mbarrier", "arrive"] | ["async", "mbarrier", "arrive", "noinc"]:
            return Semantics((None,), arrive_after_copies, orders=True)
        case ["test_wait" | "try_wait"] | ["test_wait" | "try_wait", "parity"]:
            return Semantics((None, U64, U32)[: len(sources)], test)
    return None


def decode_copy(instruction: Instruction, use: InstructionUse) -> Semantics | None:
    is_arrival = instruction.modifiers[:2] == ("async", "mbarrier")
    return (decode_mbarrier if is_arrival else memory.decode_copy)(instruction, use)


DECODERS = {
    "membar": decode_fence,
    "fence": decode_fence,
    "bar": decode_barrier,
    "barrier": decode_barrier,
    "mbarrier": decode_mbarrier,
    "cp": decode_copy,
}
