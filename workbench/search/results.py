"""The results of a search: its best configuration, its table of trials, its report and its plots."""

from __future__ import annotations

import html
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pandas as pd

from workbench.display import styled
from workbench.errors import Error, KernelError
from workbench.runtime import HandwrittenKernel, Kernel
from workbench.search.space.labels import describe
from workbench.search.stopping.search_limits import Ending
from workbench.search.storage import table_cells
from workbench.search.strategy.candidate_pool import Rejection
from workbench.search.trials import SAMPLED, UNCHECKED, TimeSource, Trial

if TYPE_CHECKING:
    import optuna
    from matplotlib.figure import Figure

    from workbench.search.plots import SearchPlots

MARGIN = 0.01  # the default schedule takes the place of a measured winner only if it is this much faster
ROWS_SHOWN = 5
NATURAL_ENDINGS = (Ending.BUDGET, Ending.EXHAUSTED, Ending.NO_NEW_CONFIGS, Ending.SAMPLER_DONE)


@dataclass(repr=False, eq=False)
class SearchResult:
    """The trials of a search, as a table, a report and plots. `wb.replay` returns one."""

    name: str
    trials: tuple[Trial, ...]
    study: optuna.Study
    time_source: TimeSource
    ending: Ending
    rejections: Sequence[Rejection] = ()
    baseline: Trial | None = None  # the default schedule, which is a row only if the space holds it
    finals: Mapping[str, float] = field(default_factory=dict)  # the finalists' second times, by digest
    checked: str = ""  # how the candidates were verified
    caveats: Sequence[str] = ()  # why the best could be wrong, although it passed those checks
    passed_over: Mapping[str, str] = field(default_factory=dict)  # why stored kernels now fail, by digest
    noun: str = "schedule"  # what the report calls the default

    @cached_property
    def comparable(self) -> tuple[Trial, ...]:
        """The rows whose times can be ranked together: all but those that an earlier version measured."""
        return tuple([trial for trial in self.trials if not trial.dated])

    @cached_property
    def fastest(self) -> Trial | None:
        """The best row. If the fastest few were timed again (`finals`), those times decide."""
        valid = [trial for trial in self.comparable if trial.ok and trial.digest not in self.passed_over]
        finalists = [trial for trial in valid if trial.digest in self.finals]
        return min(finalists or valid, key=self._time, default=None)

    @property
    def default_won(self) -> bool:
        """Whether the default schedule beat every row."""
        if not (self.baseline and self.baseline.ok) or self.baseline.digest in self.passed_over:
            return False
        margin = MARGIN if self.measured else 1e-9
        return self.fastest is None or self._time(self.baseline) < self._time(self.fastest) * (1 - margin)

    @property
    def winner(self) -> Trial:
        """The fastest row, or the default schedule's trial if that won. It raises if neither is valid."""
        if winner := self.baseline if self.default_won else self.fastest:
            return winner
        reason = f"{self.ending}, and no trial gave a valid result"
        if self.passed_over:
            reason = f"no stored kernel holds today; the fastest: {next(iter(self.passed_over.values()))}"
        raise KernelError("choose", f"the best of {self.name}", reason, "search for longer")

    @property
    def config(self) -> dict[str, Any]:
        """The knobs of the fastest row."""
        return dict(self.fastest.config) if self.fastest else {}

    @property
    def time_ms(self) -> float:
        return self._time(self.winner)

    @property
    def speedup(self) -> float | None:
        """The default schedule's time over the winner's."""
        return self._time(self.baseline) / self.time_ms if self.baseline and self.baseline.ok else None

    @property
    def measured(self) -> bool:
        return self.time_source.is_measured

    @property
    def device(self) -> str:
        return self.time_source.device

    @property
    def exhausted(self) -> bool:
        return self.ending is Ending.EXHAUSTED

    @property
    def interrupted(self) -> bool:
        """Whether Ctrl-C ended the search. A loop over searches should then end too."""
        return self.ending is Ending.INTERRUPTED

    @property
    def stop_reason(self) -> str:
        return str(self.ending)

    @property
    def knobs(self) -> list[str]:
        return list(dict.fromkeys(name for trial in self.trials for name in trial.config))

    @cached_property
    def frame(self) -> pd.DataFrame:
        """A row for each trial. A knob that a configuration was not asked for is NaN."""
        trials = self.trials
        frame = table_cells.knob_frame([trial.config for trial in trials])
        frame["time_ms"] = pd.Series([trial.time_ms for trial in trials], dtype=float)
        frame["status"] = [trial.status for trial in trials]
        if any(trial.predicted_ms for trial in trials):
            frame["predicted_ms"] = pd.Series([trial.predicted_ms for trial in trials], dtype=float)
        if self.finals:
            frame["final_ms"] = pd.Series([self.finals.get(trial.digest) for trial in trials], dtype=float)
        dates = [trial.dated or self.time_source.dated for trial in trials]
        frame["time_source"] = [str(replace(self.time_source, dated=date)) for date in dates]
        if any(trial.remarks for trial in trials):
            frame["remarks"] = [trial.remarks for trial in trials]
        return frame

    @property
    def rejected(self) -> pd.DataFrame:
        """The illegal, duplicate and broken configurations that got no trial. The status says why."""
        frame = table_cells.knob_frame([rejection.point.config for rejection in self.rejections])
        return frame.assign(status=[rejection.reason for rejection in self.rejections])

    def leaders(self, count: int) -> pd.DataFrame:
        """The `count` fastest rows of `frame`, without those of earlier versions or that now fail."""
        could_win = [not trial.dated and trial.digest not in self.passed_over for trial in self.trials]
        return self.frame.loc[could_win].sort_values("time_ms", kind="stable").head(count)

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Write the table for `wb.replay` or a spreadsheet. Text that looks like a formula is escaped."""
        table_cells.write_csv(self.frame, path, [(trial.config, trial.labels) for trial in self.trials])

    def plot(self) -> Figure:
        """Each trial's time, and the best so far."""
        return self._plots().history(self.baseline)

    def plot_importance(self) -> Figure:
        """How much each knob matters to the time."""
        return self._plots().importance()

    def plot_heatmap(self, x: str | None = None, y: str | None = None) -> Figure:
        """The best time for each pair of values of two knobs: by default the two that matter most."""
        return self._plots().heatmap(x, y)

    def plot_predictions(self) -> Figure:
        """The cost model's times against the measured ones."""
        return self._plots().predictions()

    def _plots(self) -> SearchPlots:
        from workbench.search.plots import SearchPlots  # matplotlib is slow to load

        return SearchPlots(self.name, self.trials, self.time_source, self.knobs)

    def __repr__(self) -> str:
        count, failed = len(self.trials), sum(not trial.ok for trial in self.trials)
        summary = f"{self.name}: {count} trial{'s' * (count != 1)}" + f", {failed} failed" * bool(failed)
        lines = [f"{summary}; {self.ending}. Times are {self.time_source}."]
        if earlier := count - len(self.comparable):
            lines.append(f"Measured by an earlier version, and not ranked with the rest: {earlier} of them.")
        for trial in (*self.trials, self.baseline):
            if trial and (fault := self.passed_over.get(trial.digest)):
                lines.append(f"Passed over {self._name(trial)}: {fault.rstrip('.')}.")
        if self.default_won:
            lines.append(f"Best: the default {self.noun}, {self.time_ms:.4g} ms.")
        if self.fastest:
            title = "Fastest in the space" if self.default_won else "Best"
            lines.append(f"{title}: {self._name(self.fastest)}: {self._time(self.fastest):.4g} ms.")
        lines += self._how_to_build()
        if self.baseline and self.fastest and self.speedup and not self.default_won:
            default_ms = self._time(self.baseline)
            lines.append(f"Default {self.noun}: {default_ms:.4g} ms; speed-up {self.speedup:.2f}.")
        elif self.baseline and not self.baseline.ok:
            lines.append(f"The default {self.noun} failed: {self.baseline.status}")
        if self.rejections:
            kinds = Counter(map(_kind_of, self.rejections))
            counts = ", ".join(f"{number} {kind}" for kind, number in sorted(kinds.items()))
            lines.append(f"Skipped at no cost: {counts}.")
        if self.fastest and not self.default_won and UNCHECKED in self.fastest.remarks:
            lines.append(f"Beware: for the best, {self.fastest.remarks}.")
        elif self.fastest and self.winner.remarks.startswith(SAMPLED):
            lines.append(f"Beware: for the best, {self.winner.remarks}. `best.check` runs all blocks.")
        lines += [f"Beware: {caveat}." for caveat in self.caveats]
        return "\n".join([*lines, f"Checked: {self.checked}."] if self.checked else lines)

    def _repr_html_(self) -> str:
        report = "<br>".join(map(html.escape, repr(self).splitlines()))
        rows = self.leaders(ROWS_SHOWN)[["time_ms", *self.knobs, "status"]]
        table = rows.to_html(float_format="{:.4g}".format, na_rep="", border=0)
        return styled(f"<p>{report}</p>{table}")

    def _how_to_build(self) -> list[str]:
        return []

    def _name(self, trial: Trial) -> str:
        if trial.config:
            return describe(trial.config, trial.labels)
        is_default = self.baseline and trial.digest == self.baseline.digest
        return f"the default {self.noun}" if is_default else f"your own {self.noun}"

    def _time(self, trial: Trial) -> float:
        return self.finals.get(trial.digest, trial.cost)


def _kind_of(skipped: Rejection) -> str:
    return "with known code" if skipped.twin else "illegal" if skipped.error else "that failed to build"


@dataclass(repr=False, eq=False, kw_only=True)
class Result(SearchResult):
    """What `wb.tune` returns: a SearchResult that can also build the best kernel."""

    build: Callable[[Trial], Kernel]

    @cached_property
    def best(self) -> Kernel:
        """The kernel of the fastest row, or of the default schedule if that is faster still."""
        return self.build(self.winner)

    def _how_to_build(self) -> list[str]:
        """The winner's launch and defines, if it is CUDA or PTX."""
        with suppress(Error):
            if self.noun == "kernel" and isinstance(self.best, HandwrittenKernel):
                return [f"The best is {self.best.build_call}."]
        return []


def require_a_valid_trial(result: SearchResult) -> None:
    """Raise if no trial is valid, unless the search was ended by its timeout, stop event or Ctrl-C."""
    trials, rejections = result.trials, result.rejections
    if result.fastest or result.ending not in NATURAL_ENDINGS:
        return
    if trials:
        config = describe(trials[0].config, trials[0].labels)
        reason = f"none of the {len(trials)} candidates is valid; with {config}: "
        fix = "correct the space or the program, or allow more trials"
        raise KernelError("tune", result.name, reason + trials[0].status.rstrip("."), fix)
    if error := next((rejection.error for rejection in rejections if rejection.error), None):
        reason = f"none of the {len(rejections)} configurations tried is valid; "
        reason += f"with {describe(rejections[0].point.config)}, "
        reason += f"cannot {error.step} {error.culprit}: {error.reason}"
        raise type(error)("tune", result.name, reason, error.fix, error.where)
