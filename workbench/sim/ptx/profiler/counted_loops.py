"""Skipping iterations of counted loops, so that a sample of them stands for the rest.

A *counter* is a register that gains the same amount in each iteration. Two iterations show that amount, and
how fast the two sides of each of the loop's tests approach each other, and so how many iterations are left.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

import numpy as np

from workbench.ptx import Instruction
from workbench.ptx.control_flow import BasicBlock, PtxLoop
from workbench.ptx.data_flow import names_in
from workbench.sim.lanes import BlockGroup, Mask, Value
from workbench.sim.profiler.sampling import sample_positions
from workbench.sim.ptx.instructions.warps import for_threads
from workbench.sim.ptx.paths import ThreadPath
from workbench.sim.ptx.program import DecodedFunction
from workbench.sim.ptx.steps import PtxStep
from workbench.sim.ptx.uses import is_strong_read
from workbench.sim.ptx.values import ADDRESS, lanes, reinterpreted, selected

_ADDITIVE = frozenset({"add", "sub", "mov", "cvt", "cvta", "mad"})
_LINEAR = _ADDITIVE | {"mul", "shl", "neg"}
FEWEST_SAMPLES = 4  # of a loop: the first two iterations, one between, and the last
_MOST_GUARDS = 8  # in a loop with more, a sample pays no heed to them
_ENDLESS = 2**40  # iterations


@dataclass(frozen=True)
class LoopCounters:
    """What a profile needs to know of a loop."""

    counters: tuple[str, ...]
    tests: tuple[PtxStep, ...]  # the comparisons of counters on which its end depends
    guards: tuple[PtxStep, ...]  # other comparisons of counters, such as that which stops a prefetch
    is_counted: bool  # whether its end depends on nothing else
    exits: Mapping[Instruction, bool]  # for each guarded way out: whether threads leave if the guard holds
    waits: bool  # whether it repeats a read of one address until another thread changes the value
    tests_mbarrier: bool  # whether those reads are all tests of an `mbarrier`
    takes_work: bool  # whether an atomic counter hands out its iterations
    follows_data: bool  # whether its end depends on an array's contents


def counters_of(loop: PtxLoop, decoded: DecodedFunction, needed: set[str]) -> LoopCounters:
    """Analyse a loop. `needed` has the registers of the address slice."""
    flow, inside = decoded.flow, set(loop.instructions)
    blocks = {one: block for block in loop.blocks for one in block.instructions}
    carried = {name for one in inside for name in flow.writes[one]} & flow.live[loop.header] & needed
    regular = {block for block in loop.blocks if _is_in_every_iteration(block, loop)}

    def changes(names: list[str]) -> bool:
        found = flow.slice(names, inside)
        return not carried.isdisjoint([*names, *(name for one in found for name in flow.reads[one])]) or any(
            not decoded.steps[one].semantics.compute and "param" not in one.modifiers for one in found
        )

    @cache
    def inputs(name: str) -> set[str]:
        return carried.intersection(read for one in flow.slice([name], inside) for read in flow.reads[one])

    @cache
    def is_linear(name: str, within_inner_loops: bool = False) -> bool:
        for own in inputs(name):
            if any(own in inputs(other) for other in inputs(own) - {own}):  # such as buffers that are swapped
                return False
        for one in flow.slice([name], inside):
            if carried.isdisjoint(flow.writes[one]) and not changes(flow.writes[one]):
                continue
            feeds_itself = one in flow.slice(flow.reads[one], inside)
            if one.guard or one.name not in (_ADDITIVE if feeds_itself else _LINEAR):
                return False
            if blocks[one] not in regular and not within_inner_loops:
                return False
            sides = [list(names_in([operand])) for operand in one.operands[1:]]
            if one.name == "mad" and feeds_itself and changes(sides[0] + sides[1]):
                return False
            if (
                one.name in ("mul", "mad", "shl")
                and changes(sides[1])
                and (one.name == "shl" or changes(sides[0]))
            ):
                return False  # as in `k * k` and `1 << k`
            if one.name == "sub" and feeds_itself and changes(sides[1]):  # `k = 1 - k` alternates
                return False
            if feeds_itself and sum(map(changes, sides)) > 1:
                return False
        return True

    guards = [one.guard.name for one in loop.exits if one.guard]
    ending = flow.slice(guards, inside)
    comparisons = [
        one
        for one in loop.instructions
        if one.name == "setp" and not one.guard and decoded.steps[one].semantics.compute
        if blocks[one] in regular and not needed.isdisjoint(flow.writes[one])
        if all(map(is_linear, names_in(one.operands[1:3])))
    ]
    tests = [one for one in comparisons if one in ending]
    others = [
        one
        for one in comparisons
        if one not in ending and blocks[one].loops[-1] is loop and changes(flow.reads[one])
    ]
    explained = flow.slice([name for one in tests for name in flow.reads[one]], inside).union(tests)
    rest = [one for one in ending - explained if one.name not in ("and", "or", "not", "mov")]
    polls = [one for one in ending if is_strong_read(one)]
    takes_work = any(one.name == "atom" and {"add", "inc", "dec"} & set(one.modifiers) for one in polls)
    is_steady = not any(changes(list(names_in(one.operands[1:2]))) for one in polls)
    # An inner loop that goes on from where it stopped, as a prefetch does, must not make up for skipped work.
    inner = {block.loops[-1] for block in loop.blocks} - {loop}
    resumed = {name for one in inner for way in one.exits if way.guard for name in inputs(way.guard.name)}
    ways_out = {one: blocks[one].next in loop.blocks for one in loop.exits if one.guard}
    for block in loop.blocks if polls else ():  # `while (!a || !b);` jumps back before it reaches its exit
        if len(block.successors) == 2 and loop.latch in block.successors:
            ways_out.setdefault(block.instructions[-1], block.next is loop.latch)
    return LoopCounters(
        counters=tuple(sorted(name for name in carried if is_linear(name, name in resumed))),
        tests=tuple(decoded.steps[one] for one in tests),
        guards=tuple(decoded.steps[one] for one in others if len(others) <= _MOST_GUARDS),
        is_counted=not any(changes(flow.writes[one]) for one in rest),
        exits=ways_out,
        waits=bool(polls) and is_steady and not (tests or takes_work),
        tests_mbarrier=all(one.name == "mbarrier" for one in polls),
        takes_work=takes_work,
        follows_data=not polls
        and any(one.name == "ld" and "global" in one.modifiers for one in flow.slice(guards)),
    )


def _is_in_every_iteration(block: BasicBlock, loop: PtxLoop) -> bool:
    """Whether a block dominates the latch. In a loop of very many blocks, only the ends are tried."""
    if len(loop.blocks) > 256 and block is not loop.header and loop.latch not in block.successors:
        return False
    seen, unvisited = {block}, [loop.header]
    while unvisited:
        if (current := unvisited.pop()) not in seen and current in loop.blocks:
            seen.add(current)
            unvisited += current.successors
    return loop.latch not in seen


class LoopSampler:
    """The iterations that threads run of a loop, since they last entered it.

    Each warp has its own sample. It covers the iterations until one of the warp's threads meets a bound, and
    then the others get a new one. `iteration` and `weight` are those of the iteration that is running.
    """

    def __init__(self, loop: LoopCounters, group: BlockGroup, samples: int) -> None:
        """A sample has about `samples` iterations, with the first two."""
        self.loop, self.group, self.samples = loop, group, samples
        self.runs = 0  # the iterations that have been simulated
        self.iteration: Value = lanes(0, ADDRESS)
        self.weight: Value = None  # for 1
        self.is_cut = loop.waits  # whether threads leave at the next exit
        self.has_skipped = False
        self.first: tuple[list[Value], list[Value]] | None = None  # counters and gaps, an iteration ago
        self.gains: list[Value] = []
        self.slopes: list[Value] = []
        self.plan: list[tuple[Value, Value]] = []  # how far to advance, and the weight there, last first

    def advance(self, path: ThreadPath, compared: Mapping[PtxStep, tuple[Value, Value, Mask]]) -> bool:
        """At the latch, set the counters for the next sampled iteration. False if no end is in sight."""
        values = path.registers.values
        if not self.plan:
            gaps = [_gap(*compared[test][:2]) for test in (*self.loop.tests, *self.loop.guards)]
            counters = [values[name] for name in self.loop.counters]
            if not self.slopes:
                if self.first is None:
                    self.first = counters, gaps
                    self.step()
                    return True
                pairs = zip(counters, self.first[0])
                self.gains = [new - reinterpreted(old, new.dtype) for new, old in pairs]
                self.slopes = [new - old for new, old in zip(gaps, self.first[1])]
            left = self._iterations_left(gaps, path.mask)
            if (left >= _ENDLESS).all():
                self.step()
                return False
            self.plan = self._planned(np.where(left < _ENDLESS, left, 1))
        distance, weight = self.plan.pop()
        self.iteration, self.weight = self.iteration + distance, weight if (weight != 1).any() else None
        if (distance > 1).any():
            self.has_skipped = True
            for name, gain in zip(self.loop.counters, self.gains):
                value = reinterpreted(values[name], gain.dtype)
                values[name] = value + gain * np.maximum(distance - 1, 0).astype(gain.dtype)
        return True

    def step(self) -> None:
        """Go on to the very next iteration."""
        self.iteration, self.weight = self.iteration + 1, None

    def _iterations_left(self, gaps: list[Value], mask: Mask) -> Value:
        """For each warp, the iterations until the two sides of a test first meet in one of its threads."""
        left = lanes(_ENDLESS, np.dtype(float))
        for number, (gap, slope) in enumerate(zip(gaps, self.slopes)):
            is_guard = number >= len(self.loop.tests)
            if is_guard and (gap.size > gap.shape[-1] or (left >= _ENDLESS).all()):
                continue  # one that differs between threads would cut the sample into too many pieces
            meeting = -gap / slope
            left = np.minimum(left, np.where(meeting >= 0, np.maximum(np.ceil(meeting), 1), _ENDLESS))
        if left.size == left.shape[-1] or self.group.launch.threads == 1:
            return left.astype(ADDRESS)
        by_warp = self.group.to_warps(selected(mask, left, lanes(_ENDLESS, left.dtype)), _ENDLESS)
        return _narrowed(by_warp.min(-2, keepdims=True).astype(ADDRESS), self.group)

    def _planned(self, left: Value) -> list[tuple[Value, Value]]:
        lengths, which = np.unique(left, return_inverse=True)
        count = min(self.samples - 2, int(lengths[-1]))
        distances, weights = np.ones((count, len(lengths)), ADDRESS), np.ones((count, len(lengths)))
        for column, length in enumerate(lengths.tolist()):
            positions, shares = _after_the_start(length, count)
            distances[: len(positions), column] = np.diff(positions, prepend=-1)
            weights[: len(positions), column] = shares
        which = which.reshape(left.shape)
        return [(distance[which], weight[which]) for distance, weight in zip(distances[::-1], weights[::-1])]


def _after_the_start(extent: int, count: int) -> tuple[Value, Value]:
    """As `sample_positions`, for positions that follow a first one which has been run already."""
    if count < 3:
        return sample_positions(extent, count)
    positions, weights = sample_positions(extent + 1, count + 1)
    return positions[1:] - 1, weights[1:]


def _gap(left: Value, right: Value) -> Value:
    """The difference of a comparison's sides. That of integers wraps around, as counters do."""
    if left.dtype.kind in "iu":
        return (left - right).view(f"i{left.itemsize}").astype(float)
    return left.astype(float) - right.astype(float)


def _narrowed(by_warp: Value, group: BlockGroup) -> Value:
    """A value over (warp, 1, block) as one over the launch's axes, kept small if the warps agree."""
    return by_warp[None, :1] if (by_warp == by_warp[:1]).all() else for_threads(group, by_warp)
