"""`wb.tune`."""

from __future__ import annotations

import gc
import numbers
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal

import optuna

from workbench.api import Program
from workbench.api.schedule import Schedule
from workbench.auto import default_schedule, derive
from workbench.errors import ArgumentError, Error, SetupError
from workbench.runtime import Kernel
from workbench.runtime.arrays import cupy_dtype, device_among
from workbench.search.loop import Options, Search, require
from workbench.search.measure.cluster import DaskExecutor
from workbench.search.measure.evaluator import Evaluator, candidate_of
from workbench.search.measure.executors import Executor, LocalExecutor
from workbench.search.problems import Problem, as_program
from workbench.search.progress import show_progress
from workbench.search.results import Result, require_a_valid_trial
from workbench.search.space.knobs import Space, SpacePoint, configure
from workbench.search.space.labels import Labels
from workbench.search.space.search_space import KnobSearchSpace
from workbench.search.stopping.search_limits import TRIAL_TIMEOUT_S, Ending, SearchLimits, SearchStopped
from workbench.search.stopping.timeouts import POLL_S, PhaseTimeout
from workbench.search.storage.identity import StudyKey
from workbench.search.storage.journal import Journal
from workbench.search.storage.resuming import Resumption
from workbench.search.storage.studies import TrialStore
from workbench.search.storage.warm_start import WarmStart
from workbench.search.strategy.candidate_pool import CandidatePool
from workbench.search.strategy.sampler import PredictionBudget
from workbench.search.trials import FINALISTS, Candidate, Outcome, TimeSource, Trial
from workbench.targets import Target

CONTENDING = 1.1  # a trial within this factor of the best may owe its place to noise
COLLECT_AFTER = 100_000  # new objects
Path = str | os.PathLike[str]


def tune(
    program: Program,
    /,
    *args: Any,
    space: Space | Literal["auto"] | None = None,
    trials: int = 40,
    timeout: float | None = None,
    seed: int | None = None,
    storage: Path | None = None,
    target: Target | str | None = None,
    executor: Any = None,
    sampler: optuna.samplers.BaseSampler | None = None,
    trial_timeout: float = TRIAL_TIMEOUT_S,
    progress: bool = True,
    on_trial: Callable[[Trial], object] | None = None,
    stop: threading.Event | None = None,
    constants: Mapping[str, Any] | None = None,
    **named: Any,
) -> Result:
    """Search a space of schedules for the fastest kernel that computes what the program says.

    `args` are arrays or specs, and scalars; the arrays are never written. Other keywords go to the program,
    as do `constants`, which is for names that this function has too.

    space: `space(s, knob)` returns a schedule. Without it, or with "auto", one is derived from the program.
    trials: how many distinct configurations to evaluate, counting those already in `storage`.
    timeout, trial_timeout: in seconds, for the search and for each stage of one candidate.
    storage: the path of a file that keeps each trial as it ends. The same call resumes from it.
    executor: a `dask.distributed.Client` to spread the trials over.
    sampler: an Optuna sampler, in place of the one that the cost model guides.
    on_trial, stop: a function that sees each trial, and an event that ends the search as Ctrl-C does.
    """
    options = Options(trials, timeout, seed, sampler, on_trial, stop)
    require("trial_timeout", trial_timeout, numbers.Real, "a number of seconds", optional=False)
    limits = SearchLimits(timeout, stop, trial_timeout)
    evaluator = _evaluator_for(program, args, {**(constants or {}), **named}, target, executor, limits)
    own_space = None if isinstance(space, str) and space == "auto" else space
    return _Tuning(evaluator, own_space, storage, options, progress).run()


def tune_further(
    program: Program,
    args: Sequence[Any],
    named: Mapping[str, Any],
    space: Space | None,
    target: Target,
    options: Options,
    start: WarmStart,
) -> Result:
    """`tune` for the widget. The earlier trials of `start` count towards `options.trials`."""
    evaluator = _evaluator_for(
        program, args, dict(named), target, None, SearchLimits(options.timeout, options.stop)
    )
    return _Tuning(evaluator, space, None, options, False, start).run()


def _evaluator_for(
    program: Program,
    args: Sequence[Any],
    named: dict[str, Any],
    target: Target | str | None,
    client: Any,
    limits: SearchLimits,
) -> Evaluator:
    limits.needs_a_result = True
    graph, ordered = as_program(program, "tune").bind(*args, **named)
    executor: Executor = (
        LocalExecutor(target, device_among(ordered)) if client is None else _join(client, target, limits)
    )
    if client is None and not executor.target.simulated:
        for buffer in (*graph.inputs, *graph.outputs):
            cupy_dtype(buffer.dtype.numpy.name)  # CuPy holds the test data, whatever the caller's arrays are
    return open_evaluator(program, args, named, executor, limits)


def _join(client: Any, target: Target | str | None, limits: SearchLimits) -> DaskExecutor:
    try:
        return limits.run_setup(lambda: DaskExecutor(client, target))
    except SearchStopped as cut:
        reason = f"{cut.ending}, and no worker has answered"
        raise SetupError("tune on", "the cluster", reason, "start one") from None


def open_evaluator(
    program: Program, args: Sequence[Any], named: dict[str, Any], executor: Executor, limits: SearchLimits
) -> Evaluator:
    graph, args = program.bind(*args, **named)
    constants = {name: value for name, value in named.items() if name not in {p.name for p in graph.params}}
    return Evaluator(
        Problem.of(graph, args, executor.target), partial(program.graph, **constants), executor, limits
    )


@contextmanager
def _fewer_collections() -> Iterator[None]:
    """Lowered kernels pile up, and going through them for cycles would take a quarter of the search."""
    usual = gc.get_threshold()
    if not 0 < usual[0] < COLLECT_AFTER:  # another search may have raised it, and will put it back
        yield
        return
    gc.set_threshold(COLLECT_AFTER, *usual[1:])
    try:
        yield
    finally:
        gc.set_threshold(*usual)


class _Tuning:
    """One call of `tune`: the stored trials, the default schedule, the search, and then the final.

    It may be cut short in any of these, and its result then has what there is so far.
    """

    def __init__(
        self,
        evaluator: Evaluator,
        space: Space | None,
        storage: Path | None,
        options: Options,
        progress: bool,
        start: WarmStart | None = None,
    ) -> None:
        self.start = start or WarmStart()
        self.evaluator, self.limits, self.options, self.progress = (
            evaluator,
            evaluator.limits,
            options,
            progress,
        )
        self.target, self.plain = evaluator.problem.target, Schedule(evaluator.problem.graph)
        self.name, self.space, self.time_source = self.plain.graph.name, space, TimeSource.of(self.target)
        self.journal = None if storage is None else Journal(storage, check=self.limits.check)
        self.resumption: Resumption | None = None
        self.search: Search | None = None
        self.baseline: Trial | None = None
        self.finals: dict[str, float] = {}

    def run(self) -> Result:
        with _fewer_collections():
            ending = self.limits.guard(self._tune, self._close)
        search, resumption = self.search, self.resumption
        result = Result(
            self.name,
            tuple(search.trials if search else resumption.trusted_trials if resumption else ()),
            (search.store if search else TrialStore(self.name)).study,
            self.time_source,
            ending,
            rejections=list(search.pool.rejected.values()) if search else [],
            baseline=self.baseline,
            finals=self.finals,
            checked=self.evaluator.describe_checks(search.store.checked if search else ""),
            build=partial(rebuild, self.plain, self.target, self.space),
        )
        if ending is Ending.INTERRUPTED and not (result.trials or result.baseline):
            raise KeyboardInterrupt  # there is no best so far
        require_a_valid_trial(result)
        return result

    def _close(self) -> None:
        if self.journal:
            self.journal.release_all()
        self.evaluator.close()

    def _tune(self) -> Ending:
        default = self._default()
        search = self.search = self._open_search(default)
        total, trials = self.options.trials, search.trials
        with show_progress(
            self.progress, self.name, total, self.time_source, trials, lambda: self.baseline
        ) as show:
            self._measure_baseline(search, default)
            self.limits.needs_a_result = False
            ending = search.run(show)
        self.finals = search.store.finals(len(trials))
        is_cut_short = ending in (Ending.STOPPED, Ending.INTERRUPTED) or not search.is_idle
        if not (is_cut_short or self.target.simulated or self.finals):
            self._retime_finalists(search)
        return ending

    def _default(self) -> Candidate | Trial:
        """The default schedule, or its trial if it has no kernel."""
        try:
            schedule = self.limits.run_phase("scheduling", lambda: default_schedule(self.plain, self.target))
            candidate = self.evaluator.lower(SpacePoint({}, {}, schedule))
        except PhaseTimeout as overrun:
            return Trial(-1, {}, overrun.reason, None)
        except Error as error:
            return Trial(-1, {}, f"illegal: {error.reason}", None)
        return Trial(-1, {}, candidate.timeout_status, None) if candidate.timeout_status else candidate

    def _open_search(self, default: Candidate | Trial) -> Search:
        evaluator, kind = self.evaluator, "derived" if self.space is None else "own"
        if self.space is None:
            self.space = self.limits.run_setup(lambda: derive(self.plain.graph, self.target))
        search_space = KnobSearchSpace(self.space, self.plain, self.limits.run_phase)
        enqueued: list[Labels] = [{}] if kind == "derived" else []  # its first row is the default schedule
        known = {}
        if self.journal:
            self.journal.create()
            key = StudyKey.of(
                self.plain.graph, self.target, evaluator.executor.nvrtc, kind, evaluator.problem.misaligned
            )
            resumption = self.resumption = Resumption(
                self.journal, key, evaluator, self.plain, search_space.peek
            )
            resumption.run(default)
            store = resumption.open_store()
            enqueued += resumption.to_repeat
            for digest, reused in resumption.reused.items():
                known[digest] = search_space.mark_seen(reused.point) if reused.is_offered else None
        else:
            store = TrialStore(self.name)
            known = self.start.fill(store)
        pool = CandidatePool(
            search_space, evaluator.prepare, evaluator.predict, evaluator.predicted_by_tensor
        )
        budget = PredictionBudget.of(self.options.trials, self.target.simulated)
        search = Search(
            pool,
            store,
            self.options,
            self._submit,
            evaluator.executor.concurrency,
            budget,
            self.limits,
            known,
        )
        search.enqueued = enqueued
        self.start.offer(search, evaluator.lower, default.digest)
        return search

    def _measure_baseline(self, search: Search, default: Candidate | Trial) -> None:
        """Once for a study: if another process is at it, wait for that one's result."""
        store = search.store
        while True:
            with store.locked():
                if store.baseline:
                    self.baseline = store.baseline
                    return
                if "baseline" not in store.claims_of_others(self.limits.setup_timeout):
                    store.claim("baseline")
                    break
            self.limits.check()
            time.sleep(POLL_S)
        try:
            self._try_default(search, default)
        finally:
            if self.baseline:
                store.set_baseline(self.baseline, self.evaluator.describe_checks())
        store.release("baseline")

    def _try_default(self, search: Search, default: Candidate | Trial) -> None:
        if isinstance(default, Trial):
            self.baseline = default
            return
        running, predicted = self.evaluator.submit(default, None), self.evaluator.predict(default)
        running.add_done_callback(lambda _: setattr(self.limits, "needs_a_result", False))
        try:
            search.look_ahead()  # the cost model ranks while the worker starts
            self.limits.wait(running)
        finally:
            if running.done():
                self.baseline = Trial.of(default, running.result(), predicted)

    def _submit(self, candidate: Candidate, best_ms: float | None) -> Future[Outcome]:
        assert self.baseline
        if candidate.digest != self.baseline.digest:
            return self.evaluator.submit(candidate, best_ms)
        known = Future[Outcome]()
        known.set_result(
            Outcome(self.baseline.status, self.baseline.time_ms, self.baseline.remarks, self.baseline.data)
        )
        return known

    def _retime_finalists(self, search: Search) -> None:
        valid = [trial for trial in search.trials if trial.ok and not trial.dated]
        ranked = sorted(valid, key=lambda trial: trial.cost)[:FINALISTS]
        finalists = [trial for trial in ranked if trial.cost <= CONTENDING * ranked[0].cost]
        if self.baseline and ranked and self.baseline.cost <= CONTENDING * ranked[0].cost:
            finalists.append(self.baseline)
        if len({trial.digest for trial in finalists}) > 1:
            build = partial(rebuild, self.plain, self.target, self.space)
            try:
                kernels = {
                    each.digest: self.limits.run_phase("lowering", partial(build, each)) for each in finalists
                }
            except PhaseTimeout:
                return  # their first times stand
            self.finals = self.evaluator.retime(kernels)
            search.store.set_finals(len(search.trials), self.finals)


def rebuilds(
    plain: Schedule, target: Target, space: Space | None, trial: Trial
) -> Iterator[Candidate | Error]:
    """What a trial's stored steps give today, and then what its knobs give in the space."""
    ways = [lambda: SpacePoint({}, trial.labels, plain.apply(trial.steps))]
    if space and trial.number >= 0:  # the default schedule is not the space's
        ways.append(lambda: configure(space, plain, trial.labels))
    for way in ways:
        try:
            point = way()
            yield point.error or candidate_of(point, target)
        except Error as error:
            yield error


def rebuild(plain: Schedule, target: Target, space: Space | None, trial: Trial) -> Kernel:
    """The very kernel that a trial verified."""
    for candidate in rebuilds(plain, target, space, trial):
        if isinstance(candidate, Candidate) and candidate.digest == trial.digest:
            return candidate.kernel
    reason = "its steps no longer give the code that was verified"
    raise ArgumentError(
        "rebuild", f"the best {plain.graph.name}", reason, "pass the `space` that it came from"
    )
