"""History's table: the fastest rows with what tells them apart, each of which can be picked."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import ipywidgets as widgets

from workbench.search.trials import OK
from workbench.ui.widget.history import Attempt, Attempts
from workbench.ui.markup import escape, paragraph
from workbench.ui.widget.controls import button, pane
from workbench.ui.formatting import counted, duration, shortened

ROWS_SHOWN = 10


class Ranking:
    """Its lines are made once and filled anew. The last is for the current row, if that is not a fast one."""

    def __init__(self, attempts: Attempts, on_pick: Callable[[int], None]) -> None:
        self._attempts, self._on_pick = attempts, on_pick
        self._shown: list[Attempt] = []
        self._lines: list[widgets.HBox] = []
        self._remark = pane()
        self.widget = widgets.VBox([self._remark])

    def draw(self) -> None:
        attempts, ranked = self._attempts, self._attempts.ranked()
        self._shown = ranked[:ROWS_SHOWN] + [row for row in ranked[ROWS_SHOWN:] if row is attempts.current]
        while len(self._lines) < len(self._shown):
            pick = button("", "Go back to this schedule", partial(self._pick, len(self._lines)))
            self._lines.append(widgets.HBox([pick, pane()]).add_class("wb-row"))
        self.widget.children = (self._remark, *self._lines)
        for line, row, words in zip(self._lines, self._shown, _descriptions(self._shown)):
            pick, cells = line.children
            pick.description, cells.value = f"row {row.number}", self._cells(row, words)
            (line.add_class if row is attempts.current else line.remove_class)("wb-new")
        for place, line in enumerate(self._lines):
            line.layout.display = None if place < len(self._shown) else "none"
        remark = f"The fastest first, of {counted(len(ranked), 'row')}. Click one to go back to it."
        self._remark.value = paragraph(remark, quiet=True)

    def _cells(self, row: Attempt, words: str) -> str:
        time = self._attempts.time(row)
        remarks = ["current"] * (row is self._attempts.current)
        remarks += [shortened(row.status, 120)] if row.status != OK else ["not measured"] * (time is None)
        remark = f" <b>({escape('; '.join(remarks))})</b>" * bool(remarks)
        cells = (duration(time) if time else "", "tuner" if row.by_tuner else "hand", escape(words) + remark)
        return " ".join(f"<span>{cell}</span>" for cell in cells)

    def _pick(self, place: int) -> None:
        if place < len(self._shown):
            self._on_pick(self._shown[place].number)


def _descriptions(rows: Sequence[Attempt]) -> Iterator[str]:
    """The first row with knobs, and the first with only steps, are given whole. The others refer to those."""
    firsts: dict[bool, Attempt] = {}
    for row in rows:
        first = firsts.setdefault(bool(row.config), row)
        relative = f"as row {first.number}, {row.differences_from(first)}"
        yield str(row) if row is first else min(str(row), relative, key=len)
