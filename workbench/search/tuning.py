"""`wb.tune`, which joins the search space, the strategy, the evaluator and the storage into one search."""

import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import optuna

from workbench.errors import Error, SetupError
from workbench.ir import fewer_collections
from workbench.runtime.launcher.arrays import cupy_dtype, device_among
from workbench.search.loop import Options, Search
from workbench.search.measure.cluster import DaskExecutor
from workbench.search.measure.evaluator import Evaluator
from workbench.search.measure.executors import Executor, LocalExecutor
from workbench.search.progress import show_progress
from workbench.search.rebuilding import Rebuilder
from workbench.search.results import Result, require_a_valid_trial
from workbench.search.sizes import SizedCall, tune_at_sizes
from workbench.search.space.knobs import Space, SpacePoint, choosing
from workbench.search.space.labels import Labels
from workbench.search.space.search_space import KnobSearchSpace
from workbench.search.stopping.search_limits import TRIAL_TIMEOUT_S, Ending, SearchLimits, SearchStopped
from workbench.search.stopping.timeouts import POLL_S, BackgroundCall, PhaseTimeout
from workbench.search.storage.identity import StudyKey
from workbench.search.storage.journal import Journal
from workbench.search.storage.resuming import Resumption
from workbench.search.storage.studies import TrialStore
from workbench.search.strategy.candidate_pool import CandidatePool
from workbench.search.strategy.sampler import PredictionBudget
from workbench.search.trials import CHECKS, FINALISTS, Candidate, Outcome, TimeSource, Trial
from workbench.search.tunables.registry import tunable_for
from workbench.search.tunables.tunable import Tunable
from workbench.targets import Target

FINALIST_FACTOR = 1.1  # a trial within this factor of the best may owe its place to noise
StoragePath = str | os.PathLike[str]


def tune(
    program: Any,
    /,
    *args: Any,
    space: Space | Literal["auto"] | None = None,
    out: Any = None,
    sizes: Mapping[Any, Any] | Sequence[Mapping[Any, Any]] | None = None,
    trials: int = 40,
    timeout: float | None = None,
    seed: int | None = None,
    storage: StoragePath | None = None,
    target: Target | str | None = None,
    executor: Any = None,
    sampler: optuna.samplers.BaseSampler | None = None,
    trial_timeout: float = TRIAL_TIMEOUT_S,
    progress: bool = True,
    on_trial: Callable[[Trial], object] | None = None,
    stop: threading.Event | None = None,
    constants: Mapping[str, Any] | None = None,
    **named: Any,
) -> Any:
    """Search a space of schedules for the fastest kernel that computes what the program says.

    `args` are arrays or specs, and scalars; the arrays are never written. Other keywords go to the program,
    as do `constants`, which is for names that this function has too.

    `program` may be code from `wb.from_cuda`, `wb.from_ptx` or `wb.from_ir`. Then `space(code, knob)` returns
    a built kernel or None, and the keyword `against` is a NumPy function to check it by, as in its `check`.
    CUDA and PTX also take `rtol` and `atol`, and `sanitize=False` to tune a kernel with races on a GPU.

    space: `space(s, knob)` returns a schedule. Without it, or with "auto", one is derived from the program.
    out: the arguments that calls will update in place, as `out` of a call. Candidates are then timed so.
    sizes: the values to tune each symbolic size at, as in {n: [1, 64, 4096]}. Each gets a search, and the
        Result becomes a SizedResult, whose best kernel runs any size with the schedule of the nearest.
    trials: how many distinct configurations to evaluate, counting those already in `storage`.
    timeout, trial_timeout: in seconds, for the search and for each phase of one candidate.
    storage: the path of a file that keeps each trial as it ends. The same call resumes from it.
    executor: a `dask.distributed.Client` to spread the trials over.
    sampler: an Optuna sampler, in place of the one that the cost model guides.
    on_trial, stop: a function that sees each trial, and an event that ends the search as Ctrl-C does.
    """
    options = Options(trials, timeout, seed, sampler, on_trial, stop, trial_timeout)
    limits, named = options.start_limits(), {**(constants or {}), **named}

    def search(tunable: Tunable, limits: SearchLimits) -> Result:
        if out is not None:
            tunable.use_out(out)
        return _Tuning(_evaluator_for(tunable, target, executor, limits), options, storage, progress).run()

    if call := SizedCall.of("tune", program, args, named, space, sizes):
        return tune_at_sizes(call, sizes, limits, search)
    return search(tunable_for("tune", program, args, named, space), limits)


@dataclass(frozen=True)
class WarmStart:
    """What the widget's search begins with: an earlier result, and configurations that were tried by hand."""

    earlier: Result | None = None  # of the same program, arguments, target and space
    first: Any = None  # for the first trial: labels, or a build, which need not be in the space
    others: Sequence[Labels] = ()  # the cost model ranks these, and the sampler may try them

    def fill(self, store: TrialStore) -> dict[str, SpacePoint | None]:
        """Copy the earlier trials into the store, and return the digests of those with no knobs."""
        if self.earlier is None:
            return {}
        store.study.add_trials(self.earlier.study.trials)
        if self.earlier.baseline:
            store.set_baseline(self.earlier.baseline, self.earlier.checked)
        return {trial.digest: None for trial in self.earlier.trials if not trial.labels}

    def offer(self, search: Search, lower: Callable[[SpacePoint], Candidate], default_digest: str) -> None:
        """Enqueue `first` for a trial, and add `others` to the candidate pool."""
        if isinstance(self.first, dict):
            search.enqueued.insert(0, self.first)
        elif self.first is not None:
            candidate = lower(SpacePoint({}, {}, self.first))
            if candidate.digest != default_digest:  # the default is enqueued already, with its knobs
                search.enqueue_candidate(candidate)
        for labels in self.others:
            search.limits.check()
            search.pool.visit(choosing(labels))


def tune_further(tunable: Tunable, target: Target, options: Options, start: WarmStart) -> Result:
    """`tune` for the widget. The earlier trials of `start` count towards `options.trials`."""
    return _Tuning(_evaluator_for(tunable, target, None, options.start_limits()), options, start=start).run()


def _evaluator_for(
    tunable: Tunable, target: Target | str | None, client: Any, limits: SearchLimits
) -> Evaluator:
    """Open an evaluator on this machine, or on a Dask client's cluster."""
    limits.needs_a_result = True
    if client is None:
        executor: Executor = LocalExecutor(target, device_among(tunable.args))
        if not (executor.target.simulated or tunable.signature.follows_c):
            for array in (*tunable.signature.inputs, *tunable.signature.outputs):
                cupy_dtype(array.dtype)  # CuPy holds the test data, whatever the caller's arrays are
    else:
        try:
            executor = limits.run_setup(lambda: DaskExecutor(client, target))
        except SearchStopped as stopped:
            reason = f"{stopped.ending}, and no worker has answered"
            raise SetupError("tune on", "the cluster", reason, "start one") from None
    return Evaluator(tunable, executor, limits)


@dataclass
class _Tuning:
    """One call of `tune`: resume stored trials, measure the default schedule, search, retime the finalists.

    It may be stopped in any of these, and its result then has what there is so far.
    """

    evaluator: Evaluator
    options: Options
    storage: StoragePath | None = None
    progress: bool = False
    start: WarmStart = field(default_factory=WarmStart)

    def __post_init__(self) -> None:
        self.limits, self.problem = self.evaluator.limits, self.evaluator.problem
        self.target, self.tunable = self.problem.target, self.evaluator.tunable
        self.space = self.tunable.own_space  # or, once the search opens, the derived one
        self.name, self.time_source = self.tunable.title, TimeSource.of(self.target)
        self.journal = None if self.storage is None else Journal(self.storage, check=self.limits.check)
        self.resumption: Resumption | None = None
        self.search: Search | None = None
        self.baseline: Trial | None = None
        self.finals: dict[str, float] = {}

    def run(self) -> Result:
        with fewer_collections():
            ending = self.limits.guard(self._tune, self._close)
        search, resumption = self.search, self.resumption
        trials = tuple(search.trials if search else resumption.trusted_trials if resumption else ())
        result = Result(
            self.name,
            trials,
            (search.store if search else TrialStore(self.name)).study,
            self.time_source,
            ending,
            rejections=search.pool.rejections if search else [],
            baseline=self.baseline,
            finals=self.finals,
            checked=self.evaluator.describe_checks(search.store.checked if search else ""),
            caveats=[*self.tunable.caveats(trials), *self.evaluator.caveats],
            noun=self.tunable.noun,
            build=Rebuilder(self.tunable, self.target, self.space).exact,
        )
        if ending is Ending.INTERRUPTED and not (result.trials or result.baseline):
            raise KeyboardInterrupt  # there is no best so far
        require_a_valid_trial(result)
        if self.tunable.signature.follows_c and self.target.simulated and result.fastest:
            result.checked += f"; for the best, {result.winner.remarks or 'every block ran'}"
        return result

    def _close(self) -> None:
        if self.journal:
            self.journal.release_all()
        self.evaluator.close()

    def _tune(self) -> Ending:
        default = self._default()
        search = self.search = self._open_search(default)
        trials = search.trials
        with show_progress(
            self.progress, self.name, self.options.trials, self.time_source, trials, lambda: self.baseline
        ) as show:
            self._measure_baseline(search, default)
            if self.baseline and self.baseline.ok and isinstance(default, Candidate):
                self.evaluator.trust(default)  # in a resumed search it has not run
            self.limits.needs_a_result = False
            ending = search.run(show)
        self.finals = search.store.finals(len(trials))
        is_cut_short = ending in (Ending.STOPPED, Ending.INTERRUPTED) or not search.is_idle
        if not (is_cut_short or self.target.simulated or self.finals):
            self._retime_finalists(search)
        return ending

    def _default(self) -> Candidate | Trial:
        """The default schedule as a candidate, or its failed trial if it has no kernel."""
        try:
            build = self.limits.run_phase("scheduling", lambda: self.tunable.default(self.target))
            candidate = self.evaluator.lower(SpacePoint({}, {}, build))
        except PhaseTimeout as timeout:
            return Trial(-1, {}, timeout.reason, None)
        except Error as error:
            return Trial(-1, {}, f"illegal: {error.reason}", None)
        return Trial(-1, {}, candidate.failure, None) if candidate.failure else candidate

    def _open_search(self, default: Candidate | Trial) -> Search:
        """Set up the space, the store with the earlier trials that are still valid, and the search loop."""
        evaluator, kind = self.evaluator, "derived" if self.space is None else "own"
        if self.space is None:
            self.space = self.limits.run_setup(lambda: self.tunable.derived_space(self.target))
        space = KnobSearchSpace(self.space, self.tunable.base(self.target), self.limits.run_phase)
        enqueued: list[Labels] = [{}] if kind == "derived" else []  # its first row is the default schedule
        known = {}
        if self.journal:
            self.journal.create()
            arrays = self.problem.misaligned, self.problem.orders.items(), self.problem.in_place
            key = StudyKey.of(self.tunable.identity, self.target, evaluator.executor.nvrtc, kind, *arrays)
            resumption = Resumption(self.journal, key, evaluator, space.peek)
            self.resumption = resumption
            resumption.run(default)
            store = resumption.open_store()
            enqueued += resumption.to_repeat
            for digest, reused in resumption.reused.items():
                known[digest] = space.mark_seen(reused.point) if reused.is_offered else None
        else:
            store = TrialStore(self.name)
            known = self.start.fill(store)
        pool = CandidatePool(space, evaluator.prepare, evaluator.predict, evaluator.predicted_by_tensor)
        budget = PredictionBudget.of(
            self.options.trials, self.target.simulated, self.tunable.has_costly_builds
        )
        concurrency = evaluator.executor.concurrency
        search = Search(pool, store, self.options, self._submit, concurrency, budget, self.limits, known)
        search.enqueued = enqueued
        self.start.offer(search, evaluator.lower, default.digest)
        return search

    def _measure_baseline(self, search: Search, default: Candidate | Trial) -> None:
        """Run the default schedule once for each study. If another process is running it, wait for that."""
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
            if isinstance(default, Trial):
                self.baseline = default
            else:
                self._try_default(search, default)
        finally:
            if self.baseline:
                store.set_baseline(self.baseline, self.evaluator.describe_checks())
        store.release("baseline")

    def _try_default(self, search: Search, default: Candidate) -> None:
        """Run the default schedule's trial and set `baseline`. The sampler works ahead in the meantime."""
        running, predicted = self.evaluator.submit(default, None), self.evaluator.predict(default)
        running.add_done_callback(lambda _: setattr(self.limits, "needs_a_result", False))
        try:
            search.look_ahead()  # the cost model ranks while the worker starts
            self.limits.wait(running)
        finally:
            if running.done():
                self.baseline = Trial.of(default, running.result(), predicted)

    def _submit(self, candidate: Candidate, best_ms: float | None) -> BackgroundCall[Outcome]:
        """Start a trial. A candidate with the default schedule's code reuses its outcome."""
        if (baseline := self.baseline) and candidate.digest == baseline.digest:
            outcome = Outcome(baseline.status, baseline.time_ms, baseline.remarks, baseline.data)
            return BackgroundCall(lambda: outcome)
        return self.evaluator.submit(candidate, best_ms)

    def _retime_finalists(self, search: Search) -> None:
        """Time the fastest trials and the default schedule again, if they are within FINALIST_FACTOR."""
        valid = [trial for trial in search.trials if trial.ok and not trial.dated]
        ranked = sorted(valid, key=lambda trial: trial.cost)[:FINALISTS]
        bound = FINALIST_FACTOR * ranked[0].cost if ranked else 0
        contenders = (*ranked, self.baseline)
        finalists = {t.digest: t for t in contenders if t and t.cost <= bound and t.checks >= CHECKS}
        if len(finalists) > 1:
            build = Rebuilder(self.tunable, self.target, self.space).exact
            with suppress(PhaseTimeout):  # their first times then stand
                kernels = {
                    digest: self.limits.run_phase("lowering", partial(build, trial))
                    for digest, trial in finalists.items()
                }
                self.finals = self.evaluator.retime(kernels)
                search.store.set_finals(len(search.trials), self.finals)
