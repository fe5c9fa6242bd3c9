"""The Tune and Stop buttons, and the thread that runs the search."""

from __future__ import annotations

import threading
from collections.abc import Callable
from math import inf
from typing import TYPE_CHECKING, Any

import ipywidgets as widgets

from workbench.search.trials import OK, Trial
from workbench.ui import markup
from workbench.ui.views import summaries
from workbench.ui.widget.background import on_this_device, result_or_error
from workbench.ui.widget.controls import button, pane, set_visible
from workbench.ui.widget.history import HistoryRow
from workbench.ui.widget.state import ExplorerState
from workbench.wording import counted, duration, ratio

if TYPE_CHECKING:
    from workbench.search.results import Result


_MOST_BY_HAND = 100  # the most hand-made rows that warm-start a search; each must be lowered


class Tuner:
    """Runs a search on its own thread, warm-started from the rows in History.

    The last two callbacks run on that thread. `on_end` gets the fastest row, or None if no row has a time.
    """

    def __init__(
        self,
        state: ExplorerState,
        trials: int,  # for each press
        on_start: Callable[[], None],
        on_trial: Callable[[Trial], None],
        on_end: Callable[[HistoryRow | None], None],
    ) -> None:
        self._state, self._trials, self._on_trial, self._on_end = state, trials, on_trial, on_end
        self._on_start = on_start
        self._search = on_this_device(state.target, self._search_and_check_best)
        self.results: dict[str | None, Result] = {}  # by the edit of hand-written code that was searched
        self.running = self.has_gpu = False
        # With a button for each, a double click can neither stop a new search nor start one after Stop.
        self.button = button("Tune", "Search on from all that was tried, and go to the fastest", self.start)
        self.button.button_style = "primary"
        self._stop_button = button("Stop", "End the search, and go to the fastest so far", self.stop)
        self.progress = widgets.IntProgress(max=trials, layout={"width": "120px"})
        self.status = pane()
        self.status.layout.flex = "1 1 240px"
        self.widgets = (self.progress, self._stop_button, self.status)
        self._stop, self._closed = threading.Event(), threading.Event()
        self._thread: threading.Thread | None = None
        self._set_running(False)

    @property
    def result(self) -> Result | None:
        """That of the latest search."""
        return self.results.get(self._state.searched_edit)

    def start(self) -> None:
        with self._state.lock:
            if self.running:
                return
            self._on_start()
            self._state.searched_edit = self._state.code_edit
            self._stop, self.has_gpu, self.progress.value = threading.Event(), True, 0
            self._set_running(True)
            self._say("Starting the search…")
            self._thread = threading.Thread(target=self._run, name="workbench-tuner", daemon=True)
            self._thread.start()

    def stop(self) -> None:
        with self._state.lock:
            if self.running:
                self._say("Stopping after this trial…")
                self._stop.set()

    def close(self) -> None:
        self._closed.set()
        self.stop()

    def wait(self) -> None:
        try:
            if self._thread:
                self._thread.join()
        except KeyboardInterrupt:
            self.stop()
            raise

    def _say(self, text: str) -> None:
        self.status.value = markup.paragraph(text)

    def _set_running(self, running: bool) -> None:
        self.running = self.button.disabled = running
        for widget in (self.progress, self._stop_button):
            set_visible(widget, running)

    def _run(self) -> None:
        failure = result_or_error("tune", self._state.tunable.name, self._search)
        with self._state.lock:
            try:
                self.has_gpu, best = False, self._best_row()
                self._on_end(best)
                self.status.value = summaries.problem(failure, context=0) if failure else self._report(best)
            finally:
                self._set_running(False)

    def _search_and_check_best(self) -> None:
        """Search, then evaluate each hand-made row that looks faster than the winner, even after Stop."""
        self._search_once(self._trials, self._stop)
        offered = set()  # a row that duplicates an evaluated kernel gets no trial, so offer each only once
        while self.result and not self._closed.is_set():
            if (best := self._best_row()) is None or best.had_trial or best in offered:
                return
            offered.add(best)
            self._search_once(1, self._closed)

    def _search_once(self, trials: int, stop: threading.Event) -> None:
        """Run up to `trials` more trials, starting from the earlier result and the rows made by hand."""
        # The search's libraries take seconds to load.
        from workbench.search.loop import Options
        from workbench.search.tuning import WarmStart, tune_further

        done = len(self.result.trials) if self.result else 0
        with self._state.lock:
            best, ranked = self._best_row(), self._state.history.ranked()
        untried = [row for row in ranked if self._is_searched(row) and not row.had_trial]
        others = [row.labels for row in untried if row.labels and row.status == OK]
        # An editor row may be unscheduled and very slow, so it is evaluated only if it beats a search's best.
        is_contender = best and not best.had_trial and (self.result or best.steps is None)
        first = self._state.choice_of(best) if best and is_contender else None
        start = WarmStart(self.result, first, others[:_MOST_BY_HAND])
        options = Options(done + trials, on_trial=self._record, stop=stop)
        tunable: Any = self._state.tunable
        if (edit := self._state.searched_edit) is not None:
            tunable = tunable.with_source(edit)
        result = tune_further(tunable, self._state.target, options, start)
        # A search that is stopped at once has not loaded the earlier trials, so keep the old result.
        if result.fastest and not (stop.is_set() and len(result.trials) <= done):
            self.results[edit] = result
        for trial in result.trials:
            if trial.digest in result.finals:
                self._state.record(trial, result.finals[trial.digest])

    def _record(self, trial: Trial) -> None:
        self._state.record(trial, trial.time_ms)
        self.progress.value += 1
        if not self._stop.is_set():
            self._say(f"Trial {self.progress.value} of at most {self.progress.max}…")
        self._on_trial(trial)

    def _is_searched(self, row: HistoryRow) -> bool:
        """Whether a row has the text that is searched. The edit of a generated kernel is in no space."""
        return row.text == self._state.searched_edit

    def _best_row(self) -> HistoryRow | None:
        """The search's winner, unless a row that has had no trial is faster."""
        history, fastest = self._state.history, self.result and self.result.fastest
        rows = [self._state.row_of(fastest)] if fastest else []
        with self._state.lock:
            rows += [row for row in filter(self._is_searched, history) if not (fastest and row.had_trial)]
        return min(filter(history.time, rows), key=lambda row: history.time(row) or inf, default=None)

    def _report(self, best: HistoryRow | None) -> str:
        result, lead = self.result, "Stopped." if self._stop.is_set() else "Tuned."
        if best is None or not (time := self._state.history.time(best)):
            return markup.paragraph("No trial has given a valid result.", lead)
        trials = counted(len(result.trials) if result else 0, "trial")
        text = f"After {trials} the fastest was row {best.number}, at {duration(time)}"
        if result and result.speedup:
            text += f": {ratio(time, result.speedup * result.time_ms)} the default {result.noun}"
        text += ". The space has no others." if result and result.exhausted else ". Tune again to go on."
        return markup.paragraph(text, lead)
