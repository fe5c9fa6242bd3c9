"""The widget's state, which the controls, the search and the background thread share."""

import threading
from collections.abc import Sequence
from functools import reduce
from typing import Any

from workbench.api import HandwrittenCode
from workbench.runtime import EditedKernel, Kernel, PtxKernel
from workbench.search.trials import Trial
from workbench.search.tunables.tunable import Tunable
from workbench.targets import Target
from workbench.ui.profiled_kernel import ProfiledKernel
from workbench.ui.widget.history import HistoryRow, HistoryRows
from workbench.ui.widget.verdicts import CheckVerdict


class RowKernel(ProfiledKernel):
    """A profiled kernel with its row of History. It reuses the row's measured time, if there is one."""

    def __init__(self, kernel: Kernel, args: Sequence[Any], row: HistoryRow) -> None:
        super().__init__(kernel, args)
        self.row, self.measured = row, row.measured_ms
        self.verdict: CheckVerdict | None = None
        self.needs_check = isinstance(kernel, PtxKernel)

    @property
    def unedited(self) -> Any:
        """The generated kernel that it is an edit of, or else the kernel itself."""
        return self.kernel.generated if isinstance(self.kernel, EditedKernel) else self.kernel


class ExplorerState:
    """The history, and the current and the pinned kernel. Hold `lock` to read or change them.

    Rows are identified by their steps if the editor is open, and else by their knobs.
    """

    def __init__(self, tunable: Tunable, target: Target, has_editor: bool) -> None:
        self.lock = threading.RLock()
        self.tunable, self.target, self.has_editor = tunable, target, has_editor
        code = getattr(tunable, "code", None)
        self.code = code if isinstance(code, HandwrittenCode) else None  # None if the CUDA is generated
        self.language = self.code.language if self.code else "cuda"
        self.code_edit: str | None = None  # the user's present edit of `code`
        self.searched_edit: str | None = None  # the one that the latest search was of
        self.history = HistoryRows(target)
        self._plain = tunable.base(target) if has_editor else None
        self.current: RowKernel | None = None  # the last kernel that built
        self.pinned: RowKernel | None = None

    def choice_of(self, row: HistoryRow) -> Any:
        """What reproduces a row: its schedule if the editor is open, and else its knobs' labels."""
        if self._plain is None or row.steps is None:
            return row.labels
        return reduce(lambda schedule, step: step.take(schedule), row.steps, self._plain)

    def row_of(self, trial: Trial) -> HistoryRow:
        """The row of a trial, which is added if it is new."""
        # A trial that timed out before it had a schedule has only its knobs.
        steps = self._plain.apply(trial.steps).steps if self._plain is not None and trial.steps else None
        with self.lock:
            return self.history.add(trial.config, trial.labels, steps, self.searched_edit, by_tuner=True)

    def record(self, trial: Trial, time_ms: float | None) -> None:
        """Copy a trial's status and times to its row."""
        with self.lock:
            row = self.row_of(trial)
            row.had_trial, row.status = True, row.failed_check or trial.status
            row.predicted_ms = trial.predicted_ms or row.predicted_ms  # none if outside the space
            if not self.target.simulated:
                self.set_measured(row, time_ms)

    def set_measured(self, row: HistoryRow, time_ms: float | None) -> None:
        row.measured_ms = time_ms
        for built in (self.current, self.pinned):
            if built and built.row is row:
                built.measured = time_ms
