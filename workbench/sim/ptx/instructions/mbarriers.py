"""`mbarrier` objects, which count the arrivals of threads and of asynchronous copies."""

import numpy as np

from workbench.ptx import Instruction
from workbench.ptx.data_flow import results_and_sources
from workbench.ptx.syntax import MemoryOperand
from workbench.sim.lanes import Mask, Tracked, Value, both, of_active
from workbench.sim.ptx.group_state import AccessShape, GroupState
from workbench.sim.ptx.instructions import memory
from workbench.sim.ptx.instructions.atomics import update
from workbench.sim.ptx.steps import InstructionUse, PtxStep, Semantics
from workbench.sim.ptx.values import ADDRESS, U32, U64, lanes
from workbench.sim.sanitizer.async_copies import BulkCopy
from workbench.sim.sanitizer.ordering import StrongAccess

# An mbarrier's 64 bits are opaque. Here they hold, from the lowest: the arrivals that its current phase still
# needs, those that a new phase needs, the parity of the phase, and the bytes of copies that it expects.
_COUNT_BITS = 20
_COUNTS = 2**_COUNT_BITS
_PHASE_SHIFT = 2 * _COUNT_BITS
_BYTES_SHIFT = _PHASE_SHIFT + 1
_MBARRIER = AccessShape(0, 8, 1, ("shared",))


def _after_change(old: Value, change: Value) -> Value:
    """An mbarrier's bits with `change` added. Its phase ends once it expects no thread and no byte."""
    new = (old + change) & 2**64 - 1
    is_complete = (new % _COUNTS == 0) & (new >> _BYTES_SHIFT == 0)
    return new + is_complete * ((new ^ 2**_PHASE_SHIFT) - new + new // _COUNTS % _COUNTS)


def _change(
    state: GroupState,
    step: PtxStep,
    mask: Mask,
    base: Tracked,
    shape: AccessShape,
    arrivals: Value = 0,
    expected_bytes: Value = 0,
    drops: bool = False,
    releases: bool = True,
) -> Value:
    """Update mbarriers, and return the bits that each thread found there."""
    found, ordering = lanes(0, U64), state.memory.ordering
    counts, sizes = (np.asarray(number, np.int64) for number in (arrivals, expected_bytes))
    change = lanes((sizes << _BYTES_SHIFT) - counts * (1 + drops * _COUNTS), sizes.dtype).view(U64)[None]
    for target in state.resolve(step, base, shape, mask, writes=True):
        old = update(state, step, target, shape, StrongAccess(False, True), _after_change, [change])
        state.memory.check_poison(step.site, old.poison, target.mask, "an mbarrier")
        ordering.arrive(target.region.buffer, target.cells[0], target.mask, releases)
        flipped = (_after_change(old.value, change) ^ old.value)[0] >> _PHASE_SHIFT & 1 == 1
        if (completing := both(target.mask, flipped)) is not False:
            ordering.complete(target.region.buffer, target.cells[0], completing)
        found = np.where(target.mask, old.value[0], found)
    return found


def _land_bulk_copies(state: GroupState, step: PtxStep, mask: Mask, barriers: Value) -> None:
    """Complete the bulk copies that report to the mbarriers which these threads test."""
    for address in np.unique(of_active(mask, barriers)[0]) if state.copies.bulk else ():
        blocks = np.broadcast_to(mask & (barriers == address), state.group.shape).any((0, 1, 2))
        for copy, threads in state.copies.land_bulk(address, blocks):
            _change(state, step, threads, Tracked(copy.barrier), _MBARRIER, expected_bytes=-copy.size)


def decode_mbarrier(instruction: Instruction, use: InstructionUse) -> Semantics | None:
    ignored = {"b64", "noComplete", *memory.SCOPES, *memory.MEMORY_ORDERS}
    action = [modifier for modifier in instruction.modifiers if modifier not in ignored]
    if action == ["pending_count"]:
        return Semantics((U64,), compute=lambda token: (token % _COUNTS).astype(U32))
    sources = results_and_sources(instruction)[1]
    if not sources or not isinstance(sources[0], MemoryOperand):
        return None
    shape = _MBARRIER._replace(offset=sources[0].offset)

    def initialize(
        state: GroupState, step: PtxStep, mask: Mask, base: Tracked, count: Tracked
    ) -> list[Tracked]:
        bits = state.decided(step, count, mask, "a count").astype(U64) * (_COUNTS + 1)
        state.store(step, base, shape, mask, Tracked(bits[None]))
        return []

    def arrive(state: GroupState, step: PtxStep, mask: Mask, base: Tracked, *count: Tracked) -> list[Tracked]:
        number = state.decided(step, count[0], mask, "a count") if count else 1
        threads, size = (1, number) if "expect_tx" in action else (number, 0)
        drops, releases = "arrive_drop" in action, "relaxed" not in instruction.modifiers
        return [Tracked(_change(state, step, mask, base, shape, threads, size, drops, releases))]

    def count_bytes(
        state: GroupState, step: PtxStep, mask: Mask, base: Tracked, count: Tracked
    ) -> list[Tracked]:
        size = state.decided(step, count, mask, "a count").astype(np.int64)
        _change(state, step, mask, base, shape, 0, size if "expect_tx" in action else -size, releases=False)
        return []

    def arrive_after_copies(state: GroupState, step: PtxStep, mask: Mask, base: Tracked) -> list[Tracked]:
        """The phase cannot end until the copies land, so they count as one byte that it expects."""
        _change(state, step, mask, base, shape, int("noinc" in action), expected_bytes=1)
        barrier = base.value.astype(np.int64) + shape.offset
        state.copies.bulk.append(BulkCopy(barrier, lanes(1, ADDRESS), mask, list(state.copies.copies)))
        state.progress.signals += 1  # wakes the threads that already wait for it
        return []

    def test(
        state: GroupState, step: PtxStep, mask: Mask, base: Tracked, token: Tracked, *_: Tracked
    ) -> list[Tracked]:
        _land_bulk_copies(state, step, mask, base.value.astype(np.int64) + shape.offset)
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
        case ["expect_tx" | "complete_tx"]:
            return Semantics((None, U32), count_bytes, orders=True)
        case ["arrive" | "arrive_drop"] | ["arrive" | "arrive_drop", "expect_tx"]:
            return Semantics((None, U32)[: len(sources)], arrive, orders=True)
        case ["async", "mbarrier", "arrive"] | ["async", "mbarrier", "arrive", "noinc"]:
            return Semantics((None,), arrive_after_copies, orders=True)
        case ["test_wait" | "try_wait"] | ["test_wait" | "try_wait", "parity"]:
            return Semantics((None, U64, U32)[: len(sources)], test)
    return None


DECODERS = {"mbarrier": decode_mbarrier}
