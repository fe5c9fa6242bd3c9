"""The Tune button: a search on a thread of its own, which can be stopped."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import ipywidgets as widgets

from workbench import search
from workbench.errors import Error
from workbench.ui import markup, summaries
from workbench.ui.background import on_this_device, outcome
from workbench.ui.parts import button, pane
from workbench.ui.wording import counted, duration, ratio

if TYPE_CHECKING:
    from workbench.search.results import Result
    from workbench.search.trials import Trial


class Tuner:
    """`request` holds the arguments of `wb.tune`. The two callbacks run on the search's thread."""

    def __init__(
        self,
        request: tuple[tuple[Any, ...], dict[str, Any]],
        on_trial: Callable[[Trial], None],
        on_end: Callable[[Result | None], None],
    ) -> None:
        (self._args, self._options), self._on_trial, self._on_end = request, on_trial, on_end
        self._search = on_this_device(self._options["target"], self._search_and_report)
        self.result: Result | None = None
        self.running = False
        self.button = button(
            "Tune", "Search for the fastest schedule, and set the controls to it", self._pressed
        )
        self.button.button_style = "primary"
        self.progress = widgets.IntProgress(
            max=self._options["trials"], layout={"display": "none", "width": "120px"}
        )
        self.status = pane()
        self.status.layout.flex = "1 1 240px"
        self._stop = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        if self.running:
            return
        self.running, self._stop = True, threading.Event()
        self.button.description, self.progress.value, self.progress.layout.display = "Stop", 0, None
        self.status.value = markup.paragraph("Starting the search…")
        self._thread = threading.Thread(target=self._run, name="workbench-tuner", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        if self.running:
            self.status.value = markup.paragraph("Stopping after this trial…")
            self._stop.set()

    def wait(self) -> None:
        try:
            if self._thread:
                self._thread.join()
        except KeyboardInterrupt:
            self.stop()
            raise

    def _pressed(self) -> None:
        self.stop() if self.running else self.start()

    def _run(self) -> None:
        found = outcome("tune", self._args[0].name, self._search)
        try:
            self.running = False
            self._on_end(None if isinstance(found, Error) else self.result)
        finally:
            self.status.value = summaries.problem(found) if isinstance(found, Error) else found
            self.button.description, self.progress.layout.display = "Tune", "none"

    def _search_and_report(self) -> str:
        result = search.tune(
            *self._args, **self._options, progress=False, on_trial=self._saw, stop=self._stop
        )
        report = _report(result)
        self.result = result
        return markup.paragraph(report, lead="Stopped." if self._stop.is_set() else "Tuned.")

    def _saw(self, trial: Trial) -> None:
        self.progress.value += 1
        if not self._stop.is_set():
            self.status.value = markup.paragraph(
                f"Trial {self.progress.value} of at most {self.progress.max}…"
            )
        self._on_trial(trial)


def _report(result: Result) -> str:
    if not (best := result.fastest):
        return "No trial has given a valid result."
    time = best.cost if result.default_won else result.time_ms
    text = f"The best of {counted(len(result.trials), 'trial')} takes {duration(time)}, {result.clock}"
    if result.baseline and result.baseline.ok:
        against = time / result.time_ms if result.default_won else 1 / (result.speedup or 1)
        text += f": {ratio(against, 1)} the default schedule"
    return f"{text}."
