"""What a workbench has to draw. The controls, the search and the background thread all change it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from workbench.api import Schedule
from workbench.runtime import Kernel
from workbench.search.space.labels import Labels
from workbench.search.trials import Trial
from workbench.targets import Target
from workbench.ui.widget.history import Attempt, Attempts
from workbench.ui.profiled_kernel import Snapshot


class Built(Snapshot):
    """The snapshot of a row of History. A schedule is measured once, so both give the same time."""

    def __init__(self, kernel: Kernel, args: Sequence[Any], row: Attempt) -> None:
        super().__init__(kernel, args)
        self.row, self.measured = row, row.measured_ms


class Scene:
    """`plain` is given in the editor, whose rows go by their steps and not by their knobs."""

    def __init__(self, target: Target, plain: Schedule | None, as_cell: Callable[[Kernel], str]) -> None:
        self.lock = threading.RLock()
        self.attempts, self._plain, self.as_cell = Attempts(target), plain, as_cell
        self.current: Built | None = None  # the last kernel that built
        self.pinned: Built | None = None

    def choice_of(self, row: Attempt) -> Labels | Schedule:
        """What brings a row back: its knobs, or its schedule."""
        if self._plain is None or row.steps is None:
            return row.labels
        return reduce(lambda schedule, step: step.take(schedule), row.steps, self._plain)

    def row_of(self, trial: Trial) -> Attempt:
        # A trial that timed out before it had a schedule has only its knobs.
        steps = self._plain.apply(trial.steps).steps if self._plain is not None and trial.steps else None
        with self.lock:
            return self.attempts.note(trial.config, trial.labels, steps, by_tuner=True)

    def record(self, trial: Trial, time_ms: float | None) -> None:
        """Take in what the tuner found of a schedule."""
        with self.lock:
            row = self.row_of(trial)
            row.had_trial, row.status = True, trial.status
            row.predicted_ms = trial.predicted_ms or row.predicted_ms  # one from outside the space has none
            if not self.attempts.target.simulated:
                self.measure(row, time_ms)

    def measure(self, row: Attempt, time_ms: float | None) -> None:
        row.measured_ms = time_ms
        for built in (self.current, self.pinned):
            if built and built.row is row:
                built.measured = time_ms
