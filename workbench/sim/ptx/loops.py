"""Watching loops, to notice one that waits for another thread, and one that never ends.

A loop is *stuck* if it comes back to a state that it was in before: only another thread can free it. A loop
that is not stuck may still never end, which no simulator can decide. So one that has run for some seconds
with no thread leaving it, and with none of its tests coming closer to their bounds, is reported too.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from math import inf
from time import thread_time

import numpy as np

from workbench.ptx import Instruction
from workbench.ptx.control_flow import PtxLoop
from workbench.ptx.data_flow import RegisterFlow
from workbench.sim.lanes import Mask, Value, of_active
from workbench.sim.ptx.instructions.special_registers import reads_clock
from workbench.sim.ptx.operations.packing import unsigned
from workbench.sim.ptx.paths import ThreadPath
from workbench.sim.ptx.steps import PtxStep, Waits
from workbench.sim.ptx.uses import calls, ending_slice, is_strong_read, polling_slice

MOST_ITERATIONS = 2**24  # that a loop may still need, at the rate at which its tests near their bounds
PATIENCE_ITERATIONS, PATIENCE_SECONDS = 2**9, 5.0  # both must pass without progress
_CHECK_EVERY, _YIELD_EVERY = 16, 32  # iterations

Comparisons = Mapping[PtxStep, tuple[Value, Value, Mask]]  # the latest operands of the tests of loops


@dataclass(frozen=True)
class LoopSummary:
    """What decides whether a loop goes on."""

    site: int  # of its last test, or else of its jump back
    steering: tuple[str, ...]  # the registers on which its branches depend, as an iteration starts
    tests: tuple[PtxStep, ...]  # the comparisons on which its end depends
    reads_memory: bool  # whether its branches depend on memory
    polls: bool  # whether its end depends on an atomic or volatile read
    spins: bool  # whether it polls a lock or a flag, and has no counter besides
    has_barrier: bool
    has_exit: bool


def summary_of(
    loop: PtxLoop, flow: RegisterFlow, steps: Mapping[Instruction, PtxStep], strong_readers: set[str]
) -> LoopSummary:
    """Analyse a loop, and mark the steps that compare for it.

    `strong_readers` are the functions that make an atomic or volatile read.
    """
    instructions, exits = loop.instructions, loop.exits
    inside = set(instructions)
    conditions = [one.guard.name for one in instructions if one.guard]
    conditions += [name for one in instructions if one.name in ("brx", "call") for name in flow.reads[one]]
    steering = flow.slice(conditions, inside)
    names = {*conditions, *(name for one in steering for name in flow.reads[one])} & flow.live[loop.header]
    ending = ending_slice(loop, flow)
    tests = [
        one for one in instructions if one in ending and one.name == "setp" and steps[one].semantics.compute
    ]
    for test in tests:
        steps[test].decides_loop = True
    polls = [one for one in polling_slice(loop, flow) if is_strong_read(one) or calls(one, strong_readers)]
    counted = (
        test
        for test in tests
        if all(steps[one].semantics.compute for one in flow.slice(flow.reads[test], inside))
    )
    has_calls = any(one.name == "call" for one in instructions)
    return LoopSummary(
        site=steps[max(exits or loop.jumps_back, key=lambda one: one.line)].site,
        steering=tuple(sorted(names)),
        tests=tuple([steps[test] for test in tests]),
        reads_memory=has_calls
        or any(one.name in ("ld", "atom", "mbarrier") or reads_clock(one) for one in steering),
        polls=bool(polls),
        spins=any(one.name != "mbarrier" for one in polls) and not any(counted),
        has_barrier=has_calls or any(steps[one].waits is Waits.BARRIER for one in instructions),
        has_exit=bool(exits) or has_calls,
    )


class LoopVerdict(Enum):
    RUNS = "it goes on at once"
    YIELDS = "it may be waiting, so other threads go first"
    STUCK = "it repeats itself until memory changes"
    ENDLESS = "it has run long, with no end in sight"


class LoopWatch:
    """The iterations of a loop since threads last entered it."""

    def __init__(self, loop: LoopSummary) -> None:
        self.loop, self.iterations = loop, 0
        self.saved: tuple[Mask, list[Value], int] | None = None  # an earlier state
        self.threads = inf
        self.distances: dict[tuple[PtxStep, int], float] = {}
        self.progress_at = self.measured_at = 0  # iterations
        self.progress_time = inf

    @property
    def is_suspect(self) -> bool:
        """Whether it has gone on for a while with no sign of an end."""
        return self.iterations - self.progress_at > 16 * _CHECK_EVERY

    def count_iteration(self) -> bool:
        """Count an iteration, and say whether to `judge` it."""
        self.iterations += 1
        return self.loop.polls or self.iterations % _CHECK_EVERY == 0

    def judge(self, path: ThreadPath, threads: int, changes: int, compared: Comparisons) -> LoopVerdict:
        """Look at a path of so many threads, at the end of an iteration. `changes` counts those of memory."""
        loop, count = self.loop, self.iterations
        state = (
            path.mask,
            [path.registers.values[name] for name in loop.steering],
            changes * loop.reads_memory,
        )
        repeats = threads == self.threads and self.saved is not None and _is_same(state, self.saved)
        if repeats or (not loop.has_exit and not loop.reads_memory and count >= 4 * _CHECK_EVERY):
            return LoopVerdict.STUCK
        if loop.polls or count & (count - 1) == 0:  # as in Brent's algorithm, so that any period is found
            self.saved = state
        if threads < self.threads or (count % (8 * _CHECK_EVERY) == 0 and self._nears_bound(compared)):
            self.progress_at, self.progress_time = count, thread_time()
            if threads < self.threads:
                self.threads, self.distances = threads, {}
        elif (
            count - self.progress_at >= PATIENCE_ITERATIONS
            and thread_time() - self.progress_time > PATIENCE_SECONDS
        ):
            return LoopVerdict.ENDLESS
        elif loop.polls and (count - self.progress_at) % _YIELD_EVERY == 0:
            return LoopVerdict.YIELDS
        return LoopVerdict.RUNS

    def _nears_bound(self, compared: Comparisons) -> bool:
        """Whether the two sides of some test are closer than ever, by enough to meet in MOST_ITERATIONS."""
        share, self.measured_at = (self.iterations - self.measured_at) / MOST_ITERATIONS, self.iterations
        is_nearer = False
        for test in (test for test in self.loop.tests if test in compared):
            *sides, mask = compared[test]
            left, right = (side.astype(np.float64) for side in of_active(mask, *sides))
            # An unsigned counter may also end a loop by passing zero.
            for way, gap in enumerate([left - right, *[left] * (sides[0].dtype.kind == "u")]):
                distance, nearest = float(np.abs(gap).sum()), self.distances.get((test, way), inf)
                is_nearer |= distance < nearest * (1 - share)
                self.distances[test, way] = min(nearest, distance)
        return is_nearer


def _is_same(first: tuple[Mask, list[Value], int], second: tuple[Mask, list[Value], int]) -> bool:
    """Whether two states have the same threads and memory, and the same bits in those threads' registers."""
    mask = first[0]
    if first[2] != second[2] or not np.all(mask == second[0]):
        return False
    for new, old in zip(first[1], second[1]):
        bits = unsigned(new), unsigned(old)
        if new is not old and (new.itemsize != old.itemsize or ((bits[0] != bits[1]) & mask).any()):
            return False
    return True
