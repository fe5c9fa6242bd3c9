"""Chooses the advice for a hand-written kernel: the remedy with the lowest predicted time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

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
# They are more work and their counts are rougher, so they must gain more.
_REWRITES: Sequence[Finder] = (
    launch_shapes.idle_hardware,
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
        for finders, least_gain in ((_FIXES, LEAST_GAIN), (_REWRITES, NEAR_LIMIT)):
            found = [
                (now - evidence.time_ms + remedy.time_ms, remedy)
                for evidence in launches
                if least_gain * (now - evidence.time_ms + evidence.figures.terms["launch"]) <= now
                for finder in finders
                if not cancelled()
                for remedy in finder(evidence)
                if not (remedy.changes_launch and self.keeps_launch)
            ]
            if gains := [(time, remedy) for time, remedy in found if least_gain * time <= now]:
                # A bound is seldom reached, so it competes as the geometric mean of itself and the time now.
                time, best = min(gains, key=lambda gain: gain[0] * (now if gain[1].is_bound else gain[0]))
                gain = f"{gain_words(time, now, 'about ')}{' at best' * best.is_bound}"
                words = f"{best.seen[0].upper()}{best.seen[1:]}. {best.change}. The {gain}."
                return Advice(
                    words, predicted_ms=time, kind=best.kind, line=best.line, is_bound=best.is_bound
                )
        return None
