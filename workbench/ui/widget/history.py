"""Every schedule that was tried, by hand or by the tuner."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from math import inf
from numbers import Integral
from typing import TYPE_CHECKING, Any

from workbench.errors import ArgumentError
from workbench.schedule.steps import Step, as_calls
from workbench.search.space.labels import Labels, describe
from workbench.search.trials import OK
from workbench.targets import Target
from workbench.ui.pictures import charts
from workbench.ui.pictures.canvas import Picture
from workbench.ui.formatting import time_source

if TYPE_CHECKING:
    import pandas as pd

_DOTS_SHOWN = 300


@dataclass(slots=True, eq=False)
class Attempt:
    """It keeps no kernel, so a long session stays small."""

    number: int
    config: dict[str, Any]
    labels: Labels
    steps: tuple[Step, ...] | None  # only in the editor; elsewhere the knobs say it all
    by_tuner: bool
    had_trial: bool = False  # whether the tuner has checked it, whoever made it
    status: str = OK
    predicted_ms: float | None = None
    measured_ms: float | None = None

    @property
    def code(self) -> str:
        return "s" + as_calls(self.steps or ())

    def __str__(self) -> str:
        if self.config or self.steps is None:
            return describe(self.config, self.labels)
        return self.code if self.steps else "no steps"

    def differences_from(self, other: Attempt) -> str:
        """The knobs that it sets otherwise, or else the steps that it adds and lacks."""
        if self.config and other.config:
            unlike = [
                name for name, label in self.labels.items() if (name, label) not in other.labels.items()
            ]
            return (
                f"with {describe({name: self.config[name] for name in unlike or self.config}, self.labels)}"
            )
        old, new = other.steps or (), self.steps or ()
        changes = SequenceMatcher(
            None, list(map(str, old)), list(map(str, new)), autojunk=False
        ).get_opcodes()
        added = [step for kind, _, _, start, stop in changes if kind != "equal" for step in new[start:stop]]
        gone = [step for kind, start, stop, _, _ in changes if kind != "equal" for step in old[start:stop]]
        parts = (f"{word} {as_calls(steps)}" for word, steps in (("with", added), ("without", gone)) if steps)
        return " and ".join(parts)


class Attempts:
    """One row for each distinct schedule. On a GPU its time is the measured one, and else the predicted."""

    def __init__(self, target: Target) -> None:
        self.target, self._rows = target, dict[Hashable, Attempt]()
        self.current: Attempt | None = None  # that of the controls, even if it is illegal

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[Attempt]:
        return iter(self._rows.values())

    def __getitem__(self, number: int) -> Attempt:
        if not isinstance(number, Integral) or number not in range(len(self)):
            fix = f"choose from 0 up to {len(self) - 1}"
            raise ArgumentError("pick", f"row {number!r}", "History has no such row", fix)
        return list(self)[number]

    def note(
        self, config: Mapping[str, Any], labels: Labels, steps: Sequence[Step] | None, by_tuner: bool = False
    ) -> Attempt:
        """The row of this schedule, which is new if it was not tried before."""
        row = Attempt(len(self), dict(config), labels, None if steps is None else tuple(steps), by_tuner)
        return self._rows.setdefault(tuple(labels.items()) if steps is None else row.code, row)

    def time(self, row: Attempt) -> float | None:
        if row.status != OK:
            return None
        return row.predicted_ms if self.target.simulated else row.measured_ms

    def ranked(self) -> list[Attempt]:
        """The fastest first, and last those that have no time."""
        return sorted(
            self, key=lambda row: (self.time(row) or inf, row.status != OK, row.predicted_ms or inf)
        )

    def frame(self) -> pd.DataFrame:
        import pandas as pd

        from workbench.search.storage.table_cells import knob_frame

        rows = list(self)
        steps = {"steps": [row.code for row in rows]} if any(row.steps is not None for row in rows) else {}
        return knob_frame([row.config for row in rows]).assign(
            **steps,
            time_ms=pd.Series(map(self.time, rows), dtype=float),
            status=[row.status for row in rows],
            predicted_ms=pd.Series([row.predicted_ms for row in rows], dtype=float),
            time_source=self._source,
            tried_by=["tuner" if row.by_tuner else "hand" for row in rows],
        )

    def plot(self) -> Picture:
        timed = [(row, time) for row in self if (time := self.time(row))]
        dots = [charts.Dot(row.number, time, row.by_tuner, row is self.current) for row, time in timed]
        return charts.history(dots[-_DOTS_SHOWN:], self._source)

    @property
    def _source(self) -> str:
        return time_source(self.target, measured=not self.target.simulated)
