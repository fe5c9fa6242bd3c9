"""`wb.replay`: the tuner's search, over times that were recorded earlier."""

import math
import statistics
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

import optuna

from workbench.errors import ArgumentError, KernelError, ScheduleError
from workbench.search.loop import Options, Search
from workbench.search.progress import show_progress
from workbench.search.results import SearchResult, require_a_valid_trial
from workbench.search.space.knobs import SpacePoint
from workbench.search.space.search_space import LabelsKey, TableSearchSpace, key_of
from workbench.search.storage.studies import TrialStore
from workbench.search.storage.tables import Row, TimingTable, read_table
from workbench.search.strategy.candidate_pool import CandidatePool
from workbench.search.strategy.sampler import PredictionBudget
from workbench.search.trials import Candidate, Outcome, TimeSource, Trial
from workbench.wording import shortened

_UNDER_WAY = ("queued", "pending", "waiting", "started", "running")  # a log has these before the outcome


class ReplayTable:
    """A TimingTable that stands in for the cost model and the GPU. A row's position is its digest."""

    def __init__(self, table: TimingTable) -> None:
        self.name, self.knobs = table.name, table.knobs
        self.choices = {name: table.choices[name] for name in table.knobs if name in table.choices}
        self.time_source = TimeSource("recorded", table.time_source)
        repeats: dict[LabelsKey, list[Row]] = {}
        for row in table.rows:
            repeats.setdefault(key_of(row.labels), []).append(row)
        # In a fixed order, so that sorting the table, perhaps by time, changes nothing.
        self.rows = sorted(map(_merge_repeats, repeats.values()), key=self._order)
        self._positions = {key_of(row.labels): position for position, row in enumerate(self.rows)}
        # Predictions that are the times themselves would give the answers away.
        self.has_predictions = any(
            row.time_ms and row.predicted_ms not in (None, row.time_ms) for row in self.rows
        )

    def _order(self, row: Row) -> list[tuple[float, str]]:
        cells = [row.labels.get(name, "") for name in sorted(self.knobs)]
        return [(cell, "") if isinstance(cell, int | float) else (0, f" {cell}") for cell in cells]

    def prepare(self, point: SpacePoint) -> Candidate:
        if point.error:
            raise point.error
        return Candidate(point, str(self._positions[key_of(point.labels)]))

    def predict(self, candidate: Candidate) -> float | None:
        return self.rows[int(candidate.digest)].predicted_ms

    def submit(self, candidate: Candidate, best_ms: float | None) -> Future[Outcome]:
        row, future = self.rows[int(candidate.digest)], Future[Outcome]()
        future.set_result(Outcome(row.status, row.time_ms))
        return future


def _merge_repeats(repeats: list[Row]) -> Row:
    """Merge the rows of one configuration into one, with their median time or their failures."""
    timed = [row for row in repeats if row.time_ms]
    if not timed:
        statuses = sorted({row.status for row in repeats})
        outcomes = [status for status in statuses if status.lower() not in _UNDER_WAY]
        return replace(repeats[0], status="; ".join(outcomes or statuses))
    return replace(timed[0], time_ms=statistics.median(row.time_ms or 0 for row in timed))


def _ask(predict: Callable[[dict[str, Any]], float | None], candidate: Candidate) -> float | None:
    """A user's prediction, or None for a configuration that does not build or cannot be predicted."""
    try:
        time_ms = predict(candidate.point.config)
    except (KernelError, ScheduleError):
        return None
    if time_ms is not None and not (isinstance(time_ms, Real) and 0 < time_ms < math.inf):
        fix = "return positive milliseconds, such as kernel.predict(...).predicted_ms"
        raise ArgumentError("replay with", "`predict`", f"it returned {shortened(repr(time_ms))}", fix)
    return time_ms and float(time_ms)


def replay(
    table: Any,
    trials: int = 50,
    seed: int | None = None,
    *,
    knobs: Sequence[str] | None = None,
    decimal: str | None = None,
    predict: Callable[[dict[str, Any]], float | None] | None = None,
    sampler: optuna.samplers.BaseSampler | None = None,
    timeout: float | None = None,
    progress: bool = True,
    on_trial: Callable[[Trial], object] | None = None,
    stop: threading.Event | None = None,
) -> SearchResult:
    """Run the search of `wb.tune` on recorded measurements: each trial looks up one row's time.

    `table` is a DataFrame or the path of a CSV file, with a column for each knob and `time_ms`, which is
    empty where a run failed. A `predicted_ms` column stands in for the cost model. `decimal`, "." or ",", is
    needed only if no number in the file shows which it uses. `knobs` names the knobs' columns, if others hold
    metrics. `table` may also be the path of a Kernel Tuner cache file or of T4 results, gzipped or not.

    `predict(config)` gives predicted milliseconds, in place of that column. It is called sparingly, as
    if it compiled a kernel. None, or a kernel that fails to build, leaves a configuration unranked.
    """
    options = Options(trials, timeout, seed, sampler, on_trial, stop)
    recorded = table if isinstance(table, ReplayTable) else ReplayTable(read_table(table, decimal, knobs))
    search_space = TableSearchSpace(recorded.choices, [row.labels for row in recorded.rows])
    if not (predict is None or callable(predict)):
        fix = "pass one that takes a dict of knobs, and returns milliseconds"
        raise ArgumentError("replay with", f"predict={predict!r}", "it is not a function", fix)
    from_table = recorded.predict if recorded.has_predictions else None
    pool = CandidatePool(search_space, recorded.prepare, partial(_ask, predict) if predict else from_table)
    store = TrialStore(recorded.name)
    search = Search(
        pool, store, options, recorded.submit, budget=PredictionBudget.of(trials, costly=bool(predict))
    )
    with show_progress(progress, recorded.name, trials, recorded.time_source, search.trials) as show:
        ending = search.run(show)
    result = SearchResult(recorded.name, tuple(search.trials), store.study, recorded.time_source, ending)
    require_a_valid_trial(result)
    return result
