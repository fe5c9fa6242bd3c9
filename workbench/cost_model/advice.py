"""Advice as a profile gives it. The edits themselves come from `workbench.advice`, which knows schedules."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil
from typing import TYPE_CHECKING, Any, Protocol

from workbench.wording import duration, times

if TYPE_CHECKING:
    from workbench.cost_model.profiles import Profile

BELOW_LIMIT, NEAR_LIMIT = 0.95, 1.15  # times the limit
LEAST_GAIN = 1.05  # a smaller one is within the model's error


@dataclass(frozen=True)
class Advice:
    words: str
    steps: str = ""  # how to change the schedule's text, an instruction to a line
    schedule: Any = None  # with those changes made
    predicted_ms: float | None = None  # after following the advice; None if there is nothing to follow

    def __str__(self) -> str:
        return f"{self.words}\n{self.steps}".rstrip()


class Adviser(Protocol):
    """What a kernel hands to its profile. It does no work until it is asked."""

    @property
    def tensors(self) -> frozenset[str]: ...

    def aligned(self) -> Profile: ...

    def improve(self, profile: Profile, cancelled: Callable[[], bool]) -> Advice | None: ...


def never() -> bool:
    return False


def without_change(profile: Profile, searched: bool) -> Advice:
    """How far a kernel is from its limit, when no change is known to help."""
    if not profile.launches:
        return Advice("There is nothing to speed up.")
    # A measured time that is far from the limit counts, whatever the model says.
    slowest = max(profile.time_ms, profile.predicted_ms)
    ratio, limit = slowest / profile.limit_ms, f"the program's limit of {duration(profile.limit_ms)}"
    time = f"the {'measured' if slowest > profile.predicted_ms else 'predicted'} time"
    if ratio < BELOW_LIMIT:
        return Advice(f"The model has missed some of this kernel's work: {time} is below {limit}.")
    if ratio > NEAR_LIMIT:
        distance = f"{time} is {times(ratio)} {limit}"
        if not searched:
            return Advice(f"There is no schedule to edit; {distance}.")
        outcome = f"None of the edits tried gains {LEAST_GAIN - 1:.0%}"
        return Advice(f"{outcome}, though {distance}. wb.tune searches more widely.")
    distance = f"{time} is within {max(ceil(100 * abs(ratio - 1)), 1)}% of {limit}"
    if profile.diagnosis.flaw:
        return Advice(f"That costs little here: {distance}.")
    return Advice(f"Little is left to gain: {distance}.")
