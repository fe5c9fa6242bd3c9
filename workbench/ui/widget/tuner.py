"""The Tune button: a search on a thread of its own, which goes on from all that was tried."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import inf
from typing import TYPE_CHECKING, Any

import ipywidgets as widgets

from workbench.api import Program
from workbench.search.space.knobs import Space
from workbench.search.trials import OK, Trial
from workbench.targets import Target
from workbench.ui import markup
from workbench.ui.views import summaries
from workbench.ui.widget.history import Attempt
from workbench.ui.widget.background import on_this_device, outcome
from workbench.ui.widget.controls import button, pane
from workbench.ui.widget.state import Scene
from workbench.ui.formatting import counted, duration, ratio

if TYPE_CHECKING:
    from workbench.search.results import Result


_MOST_BY_HAND = 100  # of the rows that the search is told of; each costs it a lowering


@dataclass(frozen=True)
class Request:
    """What to tune. The space is None where it is derived."""

    program: Program
    args: tuple[Any, ...]
    named: Mapping[str, Any]
    space: Space | None
    target: Target
    trials: int  # for each press


class Tuner:
    """The callbacks run on the search's thread, and `on_end` gets the row to end on, if any has a time."""

    def __init__(
        self,
        request: Request,
        scene: Scene,
        on_trial: Callable[[Trial], None],
        on_end: Callable[[Attempt | None], None],
    ) -> None:
        self._request, self._scene, self._on_trial, self._on_end = request, scene, on_trial, on_end
        self._search = on_this_device(request.target, self._search_until_ahead)
        self.result: Result | None = None
        self.running = self.has_gpu = False
        # With a button for each, a double click can neither stop a new search nor start one after Stop.
        self.button = button("Tune", "Search on from all that was tried, and go to the fastest", self.start)
        self.button.button_style = "primary"
        self._stop_button = button("Stop", "End the search, and go to the fastest so far", self.stop)
        self.progress = widgets.IntProgress(max=request.trials, layout={"width": "120px"})
        self.status = pane()
        self.status.layout.flex = "1 1 240px"
        self.widgets = (self.progress, self._stop_button, self.status)
        self._stop, self._closed = threading.Event(), threading.Event()
        self._thread: threading.Thread | None = None
        self._set_running(False)

    def start(self) -> None:
        with self._scene.lock:
            if self.running:
                return
            self._stop, self.has_gpu, self.progress.value = threading.Event(), True, 0
            self._set_running(True)
            self.status.value = markup.paragraph("Starting the search…")
            self._thread = threading.Thread(target=self._run, name="workbench-tuner", daemon=True)
            self._thread.start()

    def stop(self) -> None:
        with self._scene.lock:
            if self.running:
                self.status.value = markup.paragraph("Stopping after this trial…")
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

    def _set_running(self, running: bool) -> None:
        self.running = self.button.disabled = running
        for each in (self.progress, self._stop_button):
            each.layout.display = None if running else "none"

    def _run(self) -> None:
        failure = outcome("tune", self._request.program.name, self._search)
        with self._scene.lock:
            try:
                self.has_gpu, best = False, self._best_row()
                self._on_end(best)
                self.status.value = summaries.problem(failure) if failure else self._report(best)
            finally:
                self._set_running(False)

    def _search_until_ahead(self) -> None:
        """A row made by hand that beats the result's winner gets a trial too, even after Stop."""
        self._search_once(self._request.trials, self._stop)
        offered = set()  # one whose code has had a trial under other knobs gets none
        while self.result and not self._closed.is_set():
            if (best := self._best_row()) is None or best.had_trial or best in offered:
                return
            offered.add(best)
            self._search_once(1, self._closed)

    def _search_once(self, trials: int, stop: threading.Event) -> None:
        from workbench.search.loop import Options
        from workbench.search.storage.warm_start import (
            HeadStart,  # the search's libraries take seconds to load
        )
        from workbench.search.tuning import tune_further

        request, done = self._request, len(self.result.trials) if self.result else 0
        with self._scene.lock:
            best, ranked = self._best_row(), self._scene.attempts.ranked()
        others = [row.labels for row in ranked if row.labels and row.status == OK and not row.had_trial]
        # The editor's rows may be plain loops, which take very long. One gets a trial once it beats a result.
        is_contender = best and not best.had_trial and (self.result or best.steps is None)
        first = self._scene.choice_of(best) if best and is_contender else None
        start = HeadStart(self.result, first, others[:_MOST_BY_HAND])
        options = Options(done + trials, on_trial=self._saw, stop=stop)
        result = tune_further(
            request.program, request.args, request.named, request.space, request.target, options, start
        )
        # One that is stopped as it starts has not yet taken in the earlier trials.
        if result.fastest and not (stop.is_set() and len(result.trials) <= done):
            self.result = result
        for trial in result.trials:
            if trial.digest in result.finals:
                self._scene.record(trial, result.finals[trial.digest])

    def _saw(self, trial: Trial) -> None:
        self._scene.record(trial, trial.time_ms)
        self.progress.value += 1
        if not self._stop.is_set():
            self.status.value = markup.paragraph(
                f"Trial {self.progress.value} of at most {self.progress.max}…"
            )
        self._on_trial(trial)

    def _best_row(self) -> Attempt | None:
        """The search's winner, unless a row that has had no trial is faster."""
        attempts, fastest = self._scene.attempts, self.result and self.result.fastest
        rows = [self._scene.row_of(fastest)] if fastest else []
        with self._scene.lock:
            rows += [row for row in attempts if not (fastest and row.had_trial)]
        return min(filter(attempts.time, rows), key=lambda row: attempts.time(row) or inf, default=None)

    def _report(self, best: Attempt | None) -> str:
        result, lead = self.result, "Stopped." if self._stop.is_set() else "Tuned."
        if best is None or not (time := self._scene.attempts.time(best)):
            return markup.paragraph("No trial has given a valid result.", lead)
        trials = counted(len(result.trials) if result else 0, "trial")
        text = f"After {trials} the fastest was row {best.number}, at {duration(time)}"
        if result and result.speedup:
            text += f": {ratio(time, result.speedup * result.time_ms)} the default schedule"
        text += ". The space has no others." if result and result.exhausted else ". Tune again to go on."
        return markup.paragraph(text, lead)
