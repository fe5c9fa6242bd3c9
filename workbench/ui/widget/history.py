"""The History tab: every configuration tried, by hand or by the tuner, and the table of the fastest."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import partial
from math import inf
from numbers import Integral
from typing import TYPE_CHECKING, Any, NamedTuple

import ipywidgets as widgets

from workbench.errors import ArgumentError
from workbench.schedule.steps import Step, as_calls
from workbench.search.history import Dot
from workbench.search.space.labels import Labels, describe
from workbench.search.trials import OK
from workbench.targets import Target
from workbench.ui.markup import escape, paragraph
from workbench.ui.pictures.canvas import Picture
from workbench.ui.pictures.charts import BY_HAND, BY_TUNER, history
from workbench.ui.widget.controls import button, pane, set_class, set_visible
from workbench.wording import counted, duration, shortened, time_source

if TYPE_CHECKING:
    import pandas as pd

_DOTS_SHOWN = 300  # the latest rows, in the chart
_ROWS_SHOWN = 10  # the fastest rows, in the table


class SourceEdit(NamedTuple):
    """A text that the user put in place of a kernel's source."""

    number: int  # from 1
    text: str


def configuration_key(labels: Labels, steps: Sequence[Step] | None) -> Hashable:
    return tuple(labels.items()) if steps is None else as_calls(steps)


@dataclass(slots=True, eq=False)
class HistoryRow:
    """One configuration that was tried, with its times. It holds no kernel, to keep a long session small."""

    number: int
    config: dict[str, Any]
    labels: Labels
    steps: tuple[Step, ...] | None  # None unless the schedule editor is open
    by_tuner: bool
    edit: SourceEdit | None = None
    failed_check: str = ""  # the status that the widget's own check gave it; no trial overrules that
    had_trial: bool = False  # whether the tuner has evaluated it, even if it was made by hand
    status: str = OK
    predicted_ms: float | None = None
    measured_ms: float | None = None

    @property
    def code(self) -> str:
        return "s" + as_calls(self.steps or ())

    @property
    def key(self) -> Hashable:
        """What it shares with the rows of its configuration that have other text."""
        return configuration_key(self.labels, self.steps)

    @property
    def text(self) -> str | None:
        return self.edit.text if self.edit else None

    def __str__(self) -> str:
        edit = f", edit {self.edit.number}" if self.edit else ""
        if self.config or self.steps is None:
            return describe(self.config, self.labels) + edit
        return (self.code if self.steps else "no steps") + edit

    def differences_from(self, other: HistoryRow) -> str:
        """In words, how its configuration and its text differ from another row's."""
        parts = [self._changes_from(other)] * (self.key != other.key)
        if self.edit != other.edit:
            parts.append(f"with edit {self.edit.number}" if self.edit else "unedited")
        return ", ".join(parts)

    def _changes_from(self, other: HistoryRow) -> str:
        """The knobs that differ from another row's, or else the steps added and removed."""
        if self.config and other.config:
            unlike = dict(self.labels.items() - other.labels.items()) or self.config
            changed = {name: value for name, value in self.config.items() if name in unlike}
            return f"with {describe(changed, self.labels)}"
        old, new = other.steps or (), self.steps or ()
        changes = SequenceMatcher(None, [*map(str, old)], [*map(str, new)], autojunk=False).get_opcodes()
        added = [step for kind, _, _, start, stop in changes if kind != "equal" for step in new[start:stop]]
        gone = [step for kind, start, stop, _, _ in changes if kind != "equal" for step in old[start:stop]]
        parts = (f"{word} {as_calls(steps)}" for word, steps in (("with", added), ("without", gone)) if steps)
        return " and ".join(parts)


class HistoryRows:
    """The rows of History in the order tried, one for each distinct configuration and text."""

    def __init__(self, target: Target) -> None:
        self.target, self._rows = target, dict[Hashable, HistoryRow]()
        self._edits: dict[str, SourceEdit] = {}
        self.current: HistoryRow | None = None  # the row of the controls' values, even if it is illegal

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[HistoryRow]:
        return iter(self._rows.values())

    def __getitem__(self, number: int) -> HistoryRow:
        if not isinstance(number, Integral) or number not in range(len(self)):
            fix = f"choose from 0 up to {len(self) - 1}"
            raise ArgumentError("pick", f"row {number!r}", "History has no such row", fix)
        return list(self)[number]

    def add(
        self,
        config: Mapping[str, Any],
        labels: Labels,
        steps: Sequence[Step] | None,
        text: str | None,
        by_tuner: bool = False,
    ) -> HistoryRow:
        """Return the row of this configuration and edit, adding one if it was not tried before."""
        row = HistoryRow(len(self), dict(config), labels, None if steps is None else tuple(steps), by_tuner)
        if text is not None:
            row.edit = self._edits.setdefault(text, SourceEdit(len(self._edits) + 1, text))
        return self._rows.setdefault((row.key, text), row)

    def drop_draft(self) -> None:
        """Forget the current row if it is the only one of a new edit that does not build.

        Text is rarely right while it is being typed, and would fill History.
        """
        row = self.current
        if not (row and row.edit) or row.predicted_ms is not None:
            return
        is_last = (row.number, row.edit.number) == (len(self) - 1, len(self._edits))
        if is_last and sum(other.edit is row.edit for other in self) == 1:
            del self._rows[row.key, row.text], self._edits[row.edit.text]
            self.current = None

    def time(self, row: HistoryRow) -> float | None:
        """A valid row's time: predicted on the simulator, and measured on a GPU."""
        if row.status != OK:
            return None
        return row.predicted_ms if self.target.simulated else row.measured_ms

    def ranked(self) -> list[HistoryRow]:
        """The rows from fastest to slowest, followed by those that have no time."""
        return sorted(
            self, key=lambda row: (self.time(row) or inf, row.status != OK, row.predicted_ms or inf)
        )

    def frame(self) -> pd.DataFrame:
        import pandas as pd

        from workbench.search.storage.table_cells import knob_frame

        rows = list(self)
        steps = {"steps": [row.code for row in rows]} if any(row.steps is not None for row in rows) else {}
        edits = {"edit_number": [row.edit.number if row.edit else 0 for row in rows]} if self._edits else {}
        return knob_frame([row.config for row in rows]).assign(
            **steps,
            **edits,
            time_ms=pd.Series(map(self.time, rows), dtype=float),
            status=[row.status for row in rows],
            predicted_ms=pd.Series([row.predicted_ms for row in rows], dtype=float),
            time_source=self._source,
            tried_by=["tuner" if row.by_tuner else "hand" for row in rows],
        )

    def plot(self) -> Picture:
        timed = [(row, time) for row in self if (time := self.time(row))]
        dots = [Dot(row.number, time, BY_TUNER if row.by_tuner else BY_HAND) for row, time in timed]
        return history(dots[-_DOTS_SHOWN:], self.current.number if self.current else None, self._source)

    @property
    def _source(self) -> str:
        return time_source(self.target.name, measured=not self.target.simulated)


class Leaderboard:
    """A clickable table of the fastest rows and the current one. Its widgets are reused on each redraw."""

    def __init__(self, history: HistoryRows, on_pick: Callable[[int], None]) -> None:
        self._history, self._on_pick = history, on_pick
        self._shown: list[HistoryRow] = []
        self._lines: list[widgets.HBox] = []
        self._remark = pane()
        self.widget = widgets.VBox([self._remark])

    def draw(self) -> None:
        history, ranked = self._history, self._history.ranked()
        self._shown = ranked[:_ROWS_SHOWN] + [row for row in ranked[_ROWS_SHOWN:] if row is history.current]
        while len(self._lines) < len(self._shown):
            pick = button("", "Go back to this row", partial(self._pick, len(self._lines)))
            self._lines.append(widgets.HBox([pick, pane()]).add_class("wb-row"))
        self.widget.children = (self._remark, *self._lines)
        for line, row, words in zip(self._lines, self._shown, _descriptions(self._shown)):
            pick, cells = line.children
            pick.description, cells.value = f"row {row.number}", self._cells(row, words)
            set_class(line, "wb-new", row is history.current)
        for place, line in enumerate(self._lines):
            set_visible(line, place < len(self._shown))
        remark = f"The fastest first, of {counted(len(ranked), 'row')}. Click one to go back to it."
        self._remark.value = paragraph(remark, quiet=True)

    def _cells(self, row: HistoryRow, words: str) -> str:
        time = self._history.time(row)
        remarks = ["current"] * (row is self._history.current)
        remarks += [shortened(row.status, 120)] if row.status != OK else ["not measured"] * (time is None)
        remark = f" <b>({escape('; '.join(remarks))})</b>" * bool(remarks)
        cells = (duration(time) if time else "", "tuner" if row.by_tuner else "hand", escape(words) + remark)
        return " ".join(f"<span>{cell}</span>" for cell in cells)

    def _pick(self, place: int) -> None:
        if place < len(self._shown):
            self._on_pick(self._shown[place].number)


def _descriptions(rows: Sequence[HistoryRow]) -> Iterator[str]:
    """Describe each row in full or, if shorter, as changes to the first of its kind (knobs or steps)."""
    firsts: dict[bool, HistoryRow] = {}
    for row in rows:
        first = firsts.setdefault(bool(row.config), row)
        relative = f"as row {first.number}, {row.differences_from(first)}"
        yield str(row) if row is first else min(str(row), relative, key=len)
