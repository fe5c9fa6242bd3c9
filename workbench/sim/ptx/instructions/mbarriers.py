"""The instructions on `mbarrier` objects. sanitizer/mbarriers.py keeps their phases and counts."""

from collections.abc import Callable, Iterator

import numpy as np

from workbench.ptx import Instruction
from workbench.ptx.data_flow import results_and_sources
from workbench.ptx.syntax import MemoryOperand
from workbench.sim.lanes import Mask, Tracked, Value, by_value
from workbench.sim.ptx.group_state import AccessShape, GroupState
from workbench.sim.ptx.instructions import memory
from workbench.sim.ptx.steps import InstructionUse, PtxStep, Semantics
from workbench.sim.ptx.values import BOOL, U32, U64, Dtype, lanes
from workbench.sim.sanitizer.mbarriers import BARRIER_BYTES, BarrierPlace

# The token of an arrival is opaque. Here it has the number of the phase, above the arrivals that it needed.
_PHASE_SHIFT = 32
_MBARRIER = AccessShape(0, BARRIER_BYTES, 1, ("shared",))


def barriers_at(
    state: GroupState, step: PtxStep, mask: Mask, base: Tracked, offset: int
) -> Iterator[tuple[BarrierPlace, Mask]]:
    """Each `mbarrier` that the threads address, with those threads."""
    for region, cells, part in state.resolve(
        step, base, _MBARRIER._replace(offset=offset), mask, writes=True
    ):
        state.memory.check_inside(step.site, region.buffer, cells, part, "uses the mbarrier at")
        for cell, threads in by_value(cells[0], part):
            yield BarrierPlace(region.buffer, cell), threads


def decode_mbarrier(instruction: Instruction, use: InstructionUse) -> Semantics | None:
    ignored = {"b64", "noComplete", *memory.SCOPES, *memory.MEMORY_ORDERS}
    action = [modifier for modifier in instruction.modifiers if modifier not in ignored]
    if action == ["pending_count"]:
        return Semantics((U64,), compute=lambda token: token.astype(U32))
    sources = results_and_sources(instruction)[1]
    if not sources or not isinstance(sources[0], MemoryOperand):
        return None
    offset = sources[0].offset

    def on_each(act: Callable[..., Value], operands: tuple[Dtype, ...], result: Dtype = U64) -> Semantics:
        """`act(state, step, place, mask, *numbers)` gives any result of the threads at one barrier."""

        def perform(
            state: GroupState, step: PtxStep, mask: Mask, base: Tracked, *rest: Tracked
        ) -> list[Tracked]:
            numbers = [state.decided(step, one, mask, "an mbarrier").astype(np.int64) for one in rest]
            found = lanes(0, result)
            for place, threads in barriers_at(state, step, mask, base, offset):
                if (own := act(state, step, place, threads, *numbers)) is not None:
                    found = lanes(own if threads is mask else np.where(threads, own, found), result)
            if act is not test:
                state.progress.signal()
            return [Tracked(found)]

        return Semantics((None, *operands)[: len(sources)], perform, orders=True)

    def initialize(state: GroupState, step: PtxStep, place: BarrierPlace, mask: Mask, count: Value) -> None:
        state.barriers.initialize(step.site, place, count, mask)

    def arrive(state: GroupState, step: PtxStep, place: BarrierPlace, mask: Mask, number: Value = 1) -> Value:
        arrivals, size = (1, number) if "expect_tx" in action else (number, 0)
        pending = state.barriers.pending(place)
        if "noComplete" in instruction.modifiers:  # only its token tells of the threads that came before
            own = np.broadcast_to(arrivals * mask, state.group.shape).reshape(-1, len(pending))
            pending = (pending - own.cumsum(0) + own).reshape(state.group.shape)
        token = state.barriers.phase(place) << _PHASE_SHIFT | pending
        drops, releases = "arrive_drop" in action, "relaxed" not in instruction.modifiers
        state.barriers.arrive(step.site, place, mask, arrivals, size, drops, releases)
        return token

    def count_bytes(state: GroupState, step: PtxStep, place: BarrierPlace, mask: Mask, size: Value) -> None:
        if "expect_tx" in action:
            state.barriers.arrive(step.site, place, mask, 0, size, releases=False)
        else:
            state.barriers.deliver(step.site, place, mask, size)

    def arrive_after_copies(state: GroupState, step: PtxStep, place: BarrierPlace, mask: Mask) -> None:
        """The phase cannot end until the copies land, so they count as one byte that it expects."""
        state.barriers.arrive(step.site, place, mask, int("noinc" in action), expected_bytes=1)
        state.copies.report_to(place, mask)

    def test(
        state: GroupState, step: PtxStep, place: BarrierPlace, mask: Mask, token: Value, *_: Value
    ) -> Value:
        for threads in (
            state.copies.land_for(place, state.group.blocks_with(mask)) if state.copies.arrivals else ()
        ):
            state.barriers.arrive(step.site, place, threads, 0, expected_bytes=-1)
            state.progress.signal()
        return state.barriers.test(
            step.site, place, mask, token if "parity" in action else token >> _PHASE_SHIFT
        )

    match action:
        case ["init"]:
            return on_each(initialize, (U32,))
        case ["inval"]:
            return memory.decode_hint(instruction, use)
        case ["expect_tx" | "complete_tx"]:
            return on_each(count_bytes, (U32,))
        case ["arrive" | "arrive_drop"] | ["arrive" | "arrive_drop", "expect_tx"]:
            return on_each(arrive, (U32,))
        case ["async", "mbarrier", "arrive"] | ["async", "mbarrier", "arrive", "noinc"]:
            return on_each(arrive_after_copies, ())
        case ["test_wait" | "try_wait"] | ["test_wait" | "try_wait", "parity"]:
            return on_each(test, (U64, U32), BOOL)
    return None


DECODERS = {"mbarrier": decode_mbarrier}
