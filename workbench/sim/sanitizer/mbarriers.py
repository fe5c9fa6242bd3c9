"""`mbarrier` objects. A phase of one ends when its arrivals, and the bytes that it expects, have come."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from workbench.sim.lanes import LAUNCH_AXES, THREADS, Mask, Tracked, Value, along, both
from workbench.sim.sanitizer.allocation import Allocation
from workbench.sim.sanitizer.faults import Fault
from workbench.sim.sanitizer.memory import CheckedMemory
from workbench.sim.sanitizer.ordering import StrongAccess
from workbench.sim.sanitizer.tiles import Ticket
from workbench.wording import counted

BARRIER_BYTES, MOST_ARRIVALS = 8, 2**20 - 1


class BarrierPlace(NamedTuple):
    """Where an `mbarrier` is: its first cell in a shared buffer."""

    buffer: Allocation
    cell: int


@dataclass
class _BarrierState:
    """Each field is an array over the blocks."""

    count: Value  # the arrivals that a new phase needs
    pending: Value  # those that the current phase still needs
    expected: Value  # bytes, in the current phase
    delivered: Value
    clock: Value  # 1 for each `initialize` and each phase that has ended
    start: Value  # the clock as `initialize` left it, or 0 before that


class BarrierObjects:
    """The `mbarrier`s of a group of blocks. The caller decides what a thread does when its test fails."""

    def __init__(self, memory: CheckedMemory) -> None:
        self.memory, self.group = memory, memory.group
        self.clocks = memory.ordering.clocks
        self.changes = 0  # goes up whenever a waiting thread may be able to go on, or does
        self.states: dict[BarrierPlace, _BarrierState] = {}
        self.waiting: dict[tuple[int, BarrierPlace], Mask] = {}  # by site, the threads whose last test failed

    def initialize(self, site: int, place: BarrierPlace, count: Value, mask: Mask) -> None:
        buffer = place.buffer  # a plain write, so that races with it are found
        cells = place.cell + along(np.arange(BARRIER_BYTES // buffer.dtype.itemsize), LAUNCH_AXES)
        self.memory.write(site, buffer, cells, Tracked(np.asarray(count).astype(buffer.dtype)), mask)
        if (wrong := both(mask, (count < 1) | (count > MOST_ARRIVALS))) is not False:
            why = f"cannot count {self.group.first(wrong, count)[1]:,} arrivals"
            self._forbid("never finishes", site, place, wrong, "initializes", why, "arrivals")
        state, blocks = self._state(place), self.group.blocks_with(mask)
        count = np.broadcast_to(count * mask, self.group.shape).max(THREADS)
        state.clock += blocks
        for field, value in zip(vars(state).values(), (count, count, 0, 0, state.clock, state.clock)):
            np.copyto(field, value, where=blocks, casting="unsafe")
        self.clocks.learn(self.clocks.agent(place), state.clock, mask)

    def phase(self, place: BarrierPlace) -> Value:
        """For each block, the number of the current phase, from 0."""
        state = self._state(place)
        return state.clock - state.start

    def pending(self, place: BarrierPlace) -> Value:
        return self._state(place).pending.copy()

    def arrive(
        self,
        site: int,
        place: BarrierPlace,
        mask: Mask,
        arrivals: Value = 1,
        expected_bytes: Value = 0,
        drops: bool = False,
        releases: bool = True,
    ) -> None:
        """Each thread adds to the bytes that the phase expects, and then arrives so many times."""
        state, arriving = self._in_use(site, place, mask), self._total(arrivals, mask)
        if (extra := both(mask, arriving > state.pending)) is not False:
            _, came, needed = self.group.first(extra, arriving, state.pending)
            why = f"needs {counted(needed, 'more arrival')} in this phase and gets {came:,}"
            self._forbid("never finishes", site, place, extra, "arrives at", why, "arrivals")
        self.memory.ordering.arrive(place.buffer, np.int64(place.cell), mask, releases)
        state.expected += self._total(expected_bytes, mask)
        state.pending -= arriving
        state.count -= arriving * drops
        self._end_phases(place, mask)

    def ticket(self, site: int, place: BarrierPlace, mask: Mask) -> Ticket:
        """For a copy that is about to deliver bytes: it is complete with the current phase."""
        return Ticket(self._in_use(site, place, mask).clock + 1, self.clocks.agent(place), site)

    def deliver(self, site: int, place: BarrierPlace, mask: Mask, size: Value) -> None:
        """Count the bytes of each thread's copy as having come."""
        self._in_use(site, place, mask).delivered += self._total(size, mask)
        self._end_phases(place, mask)

    def test(self, site: int, place: BarrierPlace, mask: Mask, parity: Value) -> Value:
        """Whether the phase of this parity has ended. If so, the thread acquires what it released."""
        state = self._in_use(site, place, mask)
        parity = np.asarray(parity % 2, np.int64)
        is_over = self.phase(place) % 2 != parity
        self.waiting[site, place] = _replaced(self.waiting.get((site, place), False), mask, ~is_over)
        if (passing := both(mask, is_over)) is False:
            return is_over
        self.changes += 1
        # A parity proves only the first such phase that the thread did not know to be over. On a GPU, later
        # ones may not have ended yet.
        known = self.clocks.known[self.clocks.agent(place)]
        proven = known + (known - state.start + 1 + parity) % 2 * passing
        self.memory.ordering.depart(place.buffer, np.int64(place.cell), passing)
        known[...] = proven
        return is_over

    def stalled(self, mask: Mask = True) -> Fault | None:
        """The fault of these threads, which cannot go on, if any of them waits for an `mbarrier`.

        Of several, it names the likeliest cause: wrong bytes, missing arrivals, a phase that the thread has
        missed, and last one that has not begun.
        """
        found = []
        for (site, place), waiting in self.waiting.items():
            state = self.states[place]
            causes = [
                ("bytes", (state.expected != state.delivered) & (state.pending == 0)),
                ("arrivals", state.pending < state.count),
                ("parity", self.clocks.known[self.clocks.agent(place)] < state.clock),
                ("parity", True),
            ]
            for rank, (case, applies) in enumerate(causes):
                if (threads := both(both(waiting, mask), applies)) is not False:
                    found.append((rank, site, case, place, threads))
        if not found:
            return None
        _, site, case, place, threads = min(found, key=lambda one: one[:2])
        state = self.states[place]
        fields = self.phase(place), state.count, state.pending, state.expected, state.delivered
        thread, phase, count, pending, expected, delivered = self.group.first(threads, *fields)
        why = f"it has had {count - pending:,} of its {counted(count, 'arrival')}"
        if expected or delivered:
            why += f", expects {expected:,} bytes, and copies bring {delivered:,}"
        cell, details = place.buffer.describe(place.cell)
        waits = f"waits for phase {phase:,} (parity {phase % 2}) of the mbarrier at {cell}"
        reason = f"it never finishes: {thread} {waits}, but {why}"
        return self.memory.source.fault("never finishes", reason, site, case, threads=(thread,), **details)

    def _state(self, place: BarrierPlace) -> _BarrierState:
        if place not in self.states:
            self.states[place] = _BarrierState(*np.zeros((6, len(self.group.blocks)), np.int64))
        return self.states[place]

    def _in_use(self, site: int, place: BarrierPlace, mask: Mask) -> _BarrierState:
        """The state of a barrier, whose initialization must happen before this."""
        state, clocks = self._state(place), self.clocks
        self._forbid(
            "uninitialized",
            site,
            place,
            both(mask, state.start == 0),
            "uses",
            "nothing initialized",
            "mbarrier",
        )
        agent = clocks.agent(place)
        if (unsure := both(mask, clocks.known[agent] < state.start)) is not False:
            self.memory.check_strong(
                site, place.buffer, np.int64(place.cell), unsure, StrongAccess(False, False)
            )
            clocks.learn(agent, state.start, unsure)
        return state

    def _total(self, number: Value, mask: Mask) -> Value:
        return np.broadcast_to(np.asarray(number, np.int64) * mask, self.group.shape).sum(THREADS)

    def _end_phases(self, place: BarrierPlace, mask: Mask) -> None:
        state = self.states[place]
        ending = self.group.blocks_with(mask) & (state.pending == 0) & (state.expected == state.delivered)
        if ending.any():
            self.changes += 1
            state.clock += ending
            state.pending[ending] = state.count[ending]
            state.expected[ending] = state.delivered[ending] = 0
            self.memory.ordering.complete(place.buffer, np.int64(place.cell), both(mask, ending))

    def _forbid(
        self, kind: str, site: int, place: BarrierPlace, guilty: Mask, verb: str, why: str, case: str
    ) -> None:
        self.memory.forbid(
            kind, site, place.buffer, np.int64(place.cell), guilty, f"{verb} the mbarrier at", why, case
        )


def _replaced(old: Mask, mask: Mask, new: Value) -> Mask:
    """`new` for the threads in `mask`, and `old` for the others."""
    return both(True, np.where(mask, new, old))
