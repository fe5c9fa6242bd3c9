"""The records of a search: a candidate, the outcome of running it, and the trial that holds both."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any

from workbench.search.space.knobs import SpacePoint
from workbench.search.space.labels import Labels
from workbench.targets import Target

OK = "ok"
# How the status begins if a trial's values could not be judged. An older file may have it in the remarks.
UNCHECKED = "values not checked"
FAULTS = ("wrong result", "illegal memory access", "failed")  # statuses that are the kernel's own fault
# How the remarks begin if the simulator ran only some blocks of a hand-written kernel.
SAMPLED = "values checked in only"
# Raise this when the checks catch a new kind of fault: a stored trial that passed older ones must pass these
# before it wins.
CHECKS = 2
FINALISTS = 4  # how many of the fastest trials are timed again at the end of a search on a GPU
# The columns of a result's table that are not knobs.
COLUMNS = ("time_ms", "status", "predicted_ms", "final_ms", "time_source", "remarks")


@dataclass(frozen=True, eq=False)
class Candidate:
    """A legal configuration. Two that would run the same code have the same digest."""

    point: SpacePoint
    digest: str
    steps: str = ""  # its schedule, as JSON
    kernel: Any = None
    needs_space: bool = False  # whether the space built it with passes or options that its steps do not hold
    failure: str = ""  # its status, if it has no kernel: building it took too long, or failed


@dataclass(frozen=True)
class TimeAllowed:
    """The seconds that a worker has for a trial, and those of them for checks that it could do without."""

    limit_s: float = math.inf
    spare_s: float = math.inf
    launch_s: float = math.inf  # for the GPU to end one run of the kernel


@dataclass(frozen=True)
class Outcome:
    """What running a candidate showed. It has a time only if its status is "ok"."""

    status: str = OK
    time_ms: float | None = None
    remarks: str = ""
    data: str = ""  # a checksum of the caller's arrays, if it was checked on any
    is_partly_checked: bool = False  # whether it skipped some checks because it was too slow to win
    refused: frozenset[str] = frozenset()  # the kinds of test input that the program does not accept


@dataclass(frozen=True)
class Trial:
    """One evaluated candidate, with its knobs, status and time. It is one row of a result."""

    number: int
    config: dict[str, Any]
    status: str
    time_ms: float | None
    predicted_ms: float | None = None
    remarks: str = ""
    labels: Labels = field(default_factory=dict, repr=False)
    digest: str = field(default="", repr=False)
    steps: str = field(default="", repr=False)
    needs_space: bool = field(default=False, repr=False)
    checks: int = field(default=0, repr=False)  # the CHECKS that it ran under, or 0 if not all of them
    data: str = field(default="", repr=False)
    dated: str = field(default="", repr=False)  # the date it was measured, if by an earlier version

    @classmethod
    def of(cls, candidate: Candidate, outcome: Outcome, predicted_ms: float | None) -> Trial:
        """The trial of a candidate that has run. Its number is -1 until it enters a study."""
        return cls(
            -1,
            candidate.point.config if candidate.point.knobs else {},
            outcome.status,
            outcome.time_ms,
            predicted_ms,
            outcome.remarks,
            candidate.point.labels,
            candidate.digest,
            candidate.steps,
            candidate.needs_space,
            0 if outcome.is_partly_checked else CHECKS,
            outcome.data,
        )

    @property
    def ok(self) -> bool:
        return self.status == OK

    @property
    def cost(self) -> float:
        """Its time, or infinity if it failed."""
        return float("inf") if self.time_ms is None else self.time_ms


@dataclass(frozen=True)
class TimeSource:
    """Where a search's times come from."""

    kind: str  # "measured", "predicted" or "recorded"
    device: str = ""
    dated: str = ""  # the date of times that an earlier version of workbench or of NVRTC gave

    @classmethod
    def of(cls, target: Target, dated: str = "") -> TimeSource:
        return cls("predicted" if target.simulated else "measured", target.name, dated)

    @property
    def is_measured(self) -> bool:
        """False for predictions, and for a replayed table of them, whose `device` is its time_source cell."""
        return self.kind != "predicted" and not self.device.startswith("predicted")

    def __str__(self) -> str:
        if self.dated:
            return f"{replace(self, dated='')}, by an earlier version ({self.dated})"
        if self.kind == "measured":
            return f"measured on the {self.device}, cold L2"
        return f"predicted for the {self.device}" if self.kind == "predicted" else self.device or "recorded"
