"""Chooses the advice for a hand-written kernel: the remedy with the lowest predicted time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from math import sqrt

from workbench.advice.gains import gain_words
from workbench.advice.handwritten import (
    banks,
    coalescing,
    contention,
    instructions,
    launch_shapes,
    resources,
    rewrites,
)
from workbench.advice.handwritten.evidence import Evidence
from workbench.advice.handwritten.what_if import Remedy
from workbench.cost_model import Advice, Profile
from workbench.cost_model.diagnosis import LEAST_GAIN, NEAR_LIMIT

Finder = Callable[[Evidence], Iterator[Remedy]]

_ROUGH_GAIN = NEAR_LIMIT  # the least speed-up for a rewrite or a bound, whose counts are rougher
_FIXES: Sequence[Finder] = (
    launch_shapes.better_launch,
    coalescing.strided_accesses,
    banks.bank_conflicts,
    contention.contended_atomics,
    contention.constant_reads,
    instructions.divergence,
    instructions.double_precision,
    instructions.integer_division,
    resources.local_arrays,
    resources.spills,
)
# These change the kernel's design. A flaw would be carried into the new design, so its fix goes first.
_REWRITES: Sequence[Finder] = (
    launch_shapes.too_few_blocks,
    resources.low_occupancy,
    rewrites.tensor_cores,
    rewrites.repeated_loads,
    rewrites.short_reduction,
    rewrites.narrow_accesses,
)


@dataclass(frozen=True)
class CudaAdviser:
    """Looks for changes to a kernel's CUDA, when a profile's advice is first read."""

    keeps_launch: bool  # whether the grid and the block are fixed, as in an edit of a generated kernel
    tensors: frozenset[str] = frozenset()

    def aligned(self) -> None:
        """The same text runs on arrays of any alignment, so there is no other variant to compare with."""

    def improve(self, profile: Profile, cancelled: Callable[[], bool]) -> Advice | None:
        """The fix that gains most, or else the rewrite that does. None if nothing gains enough."""
        launches, now = [Evidence(launch) for launch in profile.launches], profile.predicted_ms
        for finders, least_gain in ((_FIXES, LEAST_GAIN), (_REWRITES, _ROUGH_GAIN)):
            gains = []
            for evidence, finder in product(launches, finders):
                rest = now - evidence.time_ms  # of the other launches
                if cancelled() or least_gain * (rest + evidence.figures.terms["launch"]) > now:
                    continue
                for remedy in finder(evidence):
                    time, needed = rest + remedy.time_ms, _ROUGH_GAIN if remedy.is_bound else least_gain
                    if needed * time <= now and not (remedy.changes_launch and self.keeps_launch):
                        gains.append(_advice(remedy, time, now))
            if gains:
                return min(gains, key=lambda advice: _likely_ms(advice, now))
        return None


def _advice(remedy: Remedy, time_ms: float, now_ms: float) -> Advice:
    gain = gain_words(time_ms, now_ms, "about ") + " at best" * remedy.is_bound
    words = f"{remedy.seen[0].upper()}{remedy.seen[1:]}. {remedy.change}. The {gain}."
    return Advice(words, predicted_ms=time_ms, kind=remedy.kind, line=remedy.line, is_bound=remedy.is_bound)


def _likely_ms(advice: Advice, now_ms: float) -> float:
    """A bound is seldom reached, so it competes as the geometric mean of itself and the time now."""
    time = advice.predicted_ms or now_ms
    return sqrt(time * now_ms) if advice.is_bound else time
