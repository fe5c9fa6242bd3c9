"""A candidate before it runs, and the trial that it becomes."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from workbench.search.spaces import Labels, Point

OK = "ok"
UNCHECKED = "values not checked"  # how the remarks begin if a trial could not be simulated at any size
# The columns of a result's table that are not knobs.
COLUMNS = ("time_ms", "status", "predicted_ms", "final_ms", "time_source", "remarks")


@dataclass(frozen=True, eq=False)
class Candidate:
    """A legal configuration. Two that would run the same code have the same digest."""

    point: Point
    digest: str
    steps: str = ""  # its schedule, as JSON
    kernel: Any = None


@dataclass(frozen=True)
class Outcome:
    """What running a candidate showed. It has a time only if its status is "ok"."""

    status: str = OK
    time_ms: float | None = None
    remarks: str = ""


@dataclass(frozen=True)
class Trial:
    """One row of a result."""

    number: int
    config: dict[str, Any]
    status: str
    time_ms: float | None
    predicted_ms: float | None = None
    remarks: str = ""
    labels: Labels = field(default_factory=dict, repr=False)
    digest: str = field(default="", repr=False)
    steps: str = field(default="", repr=False)

    @property
    def ok(self) -> bool:
        return self.status == OK

    @property
    def cost(self) -> float:
        """Its time, with a failure counting as endless."""
        return float("inf") if self.time_ms is None else self.time_ms
