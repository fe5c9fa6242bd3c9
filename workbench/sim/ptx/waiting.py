"""Threads that wait at barriers and warp instructions, and when they may go on."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from workbench.sim.lanes import THREADS, Mask, Tracked, Value, both, by_value, either, settled
from workbench.sim.ptx.group_state import GroupState, merged
from workbench.sim.ptx.instructions.warps import WHOLE_WARP, for_threads, lane_bits, lanes_with_equal
from workbench.sim.ptx.paths import ThreadPath
from workbench.sim.ptx.steps import PtxStep, Waits
from workbench.sim.ptx.values import U32, lanes
from workbench.sim.sanitizer.divergence import (
    blocks_reaching_barrier,
    check_whole_warpgroups,
    check_whole_warps,
)
from workbench.sim.sanitizer.faults import Fault
from workbench.targets import WARP, WARPGROUP


@dataclass(eq=False)
class Waiter:
    """A path at an instruction that waits, with the operands that it brought."""

    path: ThreadPath
    step: PtxStep
    operands: list[Tracked]

    @property
    def count(self) -> Value | None:
        """At a barrier, how many threads it waits for. None means the whole block."""
        has_count = len(self.operands) - ("red" in self.step.instruction.modifiers) > 1
        return self.operands[1].value if has_count else None

    @property
    def members(self) -> Value:
        """At a warp instruction, the lanes that it waits for."""
        return self.operands[-1].value if self.step.waits is Waits.MEMBERS else WHOLE_WARP


Freed = tuple[ThreadPath, PtxStep, Sequence[Tracked]]  # threads that may go on, and their step's results


class WaitingRoom:
    """The waiters of one group of blocks."""

    def __init__(self, state: GroupState) -> None:
        self.state, self.group = state, state.group
        self.waiters: list[Waiter] = []
        # For barriers with a count, by number: how often each thread has arrived, and each block's count.
        self.arrivals: dict[int, Value] = defaultdict(int)
        self.counts: dict[int, Value] = defaultdict(int)

    def enter(self, waiter: Waiter) -> list[Freed]:
        """Add a waiter, and return all who may now go on."""
        state, step, mask = self.state, waiter.step, waiter.path.mask
        if step.waits is not Waits.BARRIER:
            self._check_members(waiter)
        elif waiter.count is not None:
            numbers = state.decided(step, waiter.operands[0], mask, "a barrier")
            state.memory.ordering.arrive("barrier", numbers, mask)
            for number, part in by_value(numbers, mask):
                self.arrivals[number] = self.arrivals[number] + np.asarray(part, np.int32)
                counts = np.broadcast_to(waiter.count * part, self.group.shape).max(THREADS)
                self.counts[number] = np.where(counts > 0, counts, self.counts[number])
            if "arrive" in step.instruction.modifiers:
                return [(waiter.path, step, ()), *self.release()]
        self.waiters.append(waiter)
        return self.release()

    def release(self) -> list[Freed]:
        """Take out the threads that need wait no longer."""
        meetings: dict[object, list[tuple[Waiter, Mask]]] = defaultdict(list)
        for waiter in self.waiters:
            step, mask = waiter.step, waiter.path.mask
            if step.waits is Waits.BARRIER:
                for number, part in by_value(waiter.operands[0].value, mask):
                    meetings[number, waiter.count is None].append((waiter, part))
            else:
                meetings[step.instruction.opcode if step.waits is Waits.MEMBERS else step].append(
                    (waiter, mask)
                )
        for number in self.arrivals:  # a barrier may be completed by arrivals alone
            meetings[number, False] += []
        freed = [one for key, parties in meetings.items() for one in self._meet(key, parties)]
        self.waiters = [waiter for waiter in self.waiters if waiter.path.mask is not False]
        return freed

    def _meet(self, key: object, parties: list[tuple[Waiter, Mask]]) -> Iterator[Freed]:
        """Free those of the waiters at one barrier, or at one kind of warp instruction, who are complete."""
        present = reduce(either, (mask for _, mask in parties), False)
        if isinstance(key, tuple):
            going = (
                self._complete_blocks(parties, present) if key[1] else self._complete_counts(key[0], present)
            )
        elif isinstance(key, PtxStep) and key.waits is Waits.WARPGROUP:
            going = self._complete_warpgroups(key, present)
        else:
            going = self._complete_warps(parties, present)
        parties = [(waiter, part) for waiter, mask in parties if (part := both(mask, going)) is not False]
        if not parties:
            return
        first = max((waiter for waiter, _ in parties), key=lambda waiter: len(waiter.step.results))
        operands = first.operands
        for waiter, part in parties:
            if waiter is not first and len(waiter.operands) == len(operands):
                operands = [merged(part, *pair) for pair in zip(waiter.operands, operands)]
        assert first.step.semantics.perform
        results = first.step.semantics.perform(self.state, first.step, going, *operands)
        for waiter, part in parties:
            yield waiter.path.part(part), waiter.step, results
            waiter.path.mask = part is not True and both(waiter.path.mask, ~part)

    def _complete_blocks(self, parties: list[tuple[Waiter, Mask]], present: Mask) -> Mask:
        """The waiting threads of the blocks in which all that have not ended are at a barrier."""
        state, blocks = self.state, True
        if present is not True:
            waiting = np.broadcast_to(present, self.group.shape)
            blocks = settled(waiting.any(THREADS) & (waiting == state.alive).all(THREADS))
        if (going := both(present, blocks)) is False:
            return False
        if present is not True or len(parties) > 1:
            for site in {waiter.step.site for waiter, _ in parties}:
                steps = [(waiter.step, mask) for waiter, mask in parties if waiter.step.site == site]
                here = both(reduce(either, (mask for _, mask in steps)), blocks)
                if here is not False and state.source.language == "CUDA":
                    if state.alive is not True and steps[0][0].allows_exits():
                        here = either(here, self._returned_before(site, here))
                    blocks_reaching_barrier(self.group, state.source, site, here)
        state.memory.pass_barrier(blocks)
        return going

    def _returned_before(self, site: int, here: Mask) -> Mask:
        """The threads that have ended, and that the barrier at which these wait can do without."""
        state, group = self.state, self.group
        ended = both(np.logical_not(state.alive), np.broadcast_to(here, group.shape).any(THREADS))
        if state.returned is not None:
            return both(ended, state.returned)
        if ended is not False:
            state.progress.excused.setdefault(site, group.first(ended, group.blocks)[1])
        return ended

    def _complete_counts(self, number: int, present: Mask) -> Mask:
        """The waiting threads of the blocks whose barrier has its count. A warp counts as 32 threads."""
        group, ordering = self.group, self.state.memory.ordering
        arrivals = group.to_warps(self.arrivals[number])
        # A warp has arrived once all its threads that are left have.
        pending = (group.to_warps(self.state.alive, False) & (arrivals == 0)).any(-2)
        arrived = WARP * (arrivals.max(-2) * ~pending).sum(0)
        if (blocks := settled((arrived > 0) & (arrived >= self.counts[number]))) is False:
            return False
        self.arrivals[number] = self.arrivals[number] * np.logical_not(blocks)
        ordering.complete("barrier", lanes(number, U32), both(group.thread_numbers == 0, blocks))
        if (going := both(present, blocks)) is not False:
            ordering.depart("barrier", lanes(number, U32), going)
        return going

    def _complete_warps(self, parties: list[tuple[Waiter, Mask]], present: Mask) -> Mask:
        """The waiting threads whose members have all come, with the same members, or have ended."""
        state, group, step = self.state, self.group, parties[0][0].step
        members = parties[0][0].members
        for waiter, mask in parties[1:]:
            members = merged(mask, Tracked(waiter.members), Tracked(members)).value
        going = present
        if present is not True or members.size > 1:
            missing = members & ~for_threads(group, lanes_with_equal(group, members, present))
            going = both(present, missing & for_threads(group, lane_bits(group, state.alive)) == 0)
            if state.alive is not True and step.waits is Waits.MEMBERS:
                skipped = both(going, missing & for_threads(group, lane_bits(group, True)) != 0)
                if skipped is not False and not step.allows_exits():
                    raise self._missing_member(step, skipped, missing)
        if going is not False and step.waits is Waits.WARP:
            check_whole_warps(group, state.source, step.site, going, step.instruction.name)
        return going

    def _complete_warpgroups(self, step: PtxStep, present: Mask) -> Mask:
        """The waiting threads of the warpgroups in which all that have not ended are there."""
        state, group, going = self.state, self.group, present
        if present is not True:
            missing = group.to_warpgroups(state.alive & ~present, False).any(1)
            going = both(present, ~missing[group.thread_numbers[..., 0] // WARPGROUP])
        if going is not False:
            check_whole_warpgroups(group, state.source, step.site, going, _called(step))
        return going

    def _check_members(self, waiter: Waiter) -> None:
        state, step, mask = self.state, waiter.step, waiter.path.mask
        if (
            step.waits is Waits.MEMBERS
            and (state.decided(step, waiter.operands[-1], mask, "a mask") != WHOLE_WARP).any()
        ):
            unnamed = both(mask, waiter.members >> self.group.thread_numbers % WARP & 1 == 0)
            if unnamed is not False:
                thread, members = self.group.first(unnamed, waiter.members)
                why = f"with the mask {members:#010x}, which leaves it out"
                reason = f"divergent warp: {thread} runs {_called(step)} {why}"
                raise state.source.fault("divergent warp", reason, step.site, threads=(thread,))

    def _missing_member(self, step: PtxStep, mask: Mask, missing: Value) -> Fault:
        """The fault of a thread in `mask` whose `missing` lanes do not come."""
        group = self.group
        thread, block, number, absent = group.first(mask, group.blocks, group.thread_numbers, missing)
        other = group.thread(block, number // WARP * WARP + (absent & -absent).bit_length() - 1)
        reason = (
            f"divergent warp: {thread} reaches {_called(step)} and waits for {other}, which does not join it"
        )
        return self.state.source.fault("divergent warp", reason, step.site, threads=(thread, other))

    def has_split_warpgroup(self, asleep: Mask) -> bool:
        """Whether part of a warpgroup waits at a `wgmma` for a rest that is not merely `asleep` in a loop."""
        at_wgmma = (waiter.path.mask for waiter in self.waiters if waiter.step.waits is Waits.WARPGROUP)
        waiting, late = (
            self.group.to_warpgroups(one, False).any(1) for one in (reduce(either, at_wgmma, False), asleep)
        )
        return bool((waiting & ~late).any())

    def deadlock(self) -> Fault:
        """The fault of the first waiter, when no thread is left that could free it. It may raise that."""
        group, state = self.group, self.state
        waiter = min(self.waiters, key=lambda one: (one.step.waits is not Waits.WARPGROUP, one.path.position))
        step = waiter.step
        mask = reduce(either, (other.path.mask for other in self.waiters if other.step is step))
        if step.waits is Waits.WARPGROUP:
            check_whole_warpgroups(group, state.source, step.site, mask, _called(step))
        if step.waits is not Waits.BARRIER:
            missing = waiter.members & ~for_threads(group, lanes_with_equal(group, waiter.members, mask))
            missing = missing & for_threads(group, lane_bits(group, state.alive))
            return self._missing_member(step, both(mask, missing != 0), missing)
        if waiter.count is None:
            try:
                blocks_reaching_barrier(group, state.source, step.site, mask)
            except Fault as fault:
                return fault
        count = group.launch.threads if waiter.count is None else waiter.count
        thread, number, count = group.first(waiter.path.mask, waiter.operands[0].value, count)
        reason = (
            f"it never finishes: {thread} waits at barrier {number} for {count} threads, and too few arrive"
        )
        return state.source.fault("never finishes", reason, step.site, "at a barrier", threads=(thread,))


def _called(step: PtxStep) -> str:
    """What CUDA's programmers call a warp instruction."""
    name = step.instruction.name
    if name == "wgmma":
        return f"wgmma.{step.instruction.modifiers[0]}"
    return {"shfl": "a shuffle", "vote": "a vote", "bar": "__syncwarp", "redux": "a warp reduction"}.get(
        name, name
    )
