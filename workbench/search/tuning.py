"""`wb.tune`, and loading what it stored."""

from __future__ import annotations

import numbers
import os
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from typing import Any, Literal

import optuna

from workbench.api import Program
from workbench.api.schedule import Schedule
from workbench.auto import default_schedule, derive
from workbench.errors import ArgumentError, Error
from workbench.runtime import Kernel, resolve_target
from workbench.search.cluster import Cluster
from workbench.search.frontier import Frontier
from workbench.search.identity import open_record, problem_key
from workbench.search.journal import Journal
from workbench.search.lab import Lab, candidate_of
from workbench.search.loop import POLL_S, Ending, Options, Search, require
from workbench.search.problems import Problem, as_program
from workbench.search.progress import show_progress
from workbench.search.records import Record, as_trial
from workbench.search.results import Clock, Result, require_a_valid_trial
from workbench.search.sampler import Effort
from workbench.search.sites import Site, ThisMachine
from workbench.search.spaces import Point, Space, configure, following
from workbench.search.territories import SpaceTerritory
from workbench.search.trials import Candidate, Outcome, Trial
from workbench.targets import Target

FINALISTS = 4
CONTENDING = 1.1  # a trial within this factor of the best may owe its place to noise
# On the simulator a trial's time is its prediction, so ranking many more than are tried would be waste.
SIMULATED_EFFORT = Effort(first=12, each=1)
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
    trial_timeout: float = 60,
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
    timeout, trial_timeout: in seconds, for the search and for one candidate.
    storage: the path of a file that keeps each trial as it ends. The same call resumes from it.
    executor: a `dask.distributed.Client` to spread the trials over.
    sampler: an Optuna sampler, in place of the one that the cost model guides.
    on_trial, stop: a function that sees each trial, and an event that ends the search as Ctrl-C does.
    """
    options = Options(trials, timeout, seed, sampler, on_trial, stop)
    require("trial_timeout", trial_timeout, numbers.Real, "a number of seconds", optional=False)
    named = {**(constants or {}), **named}
    graph, args = as_program(program, "tune").bind(*args, **named)
    site: Site = ThisMachine(target) if executor is None else Cluster(executor, target)
    problem = Problem.of(graph, args, site.target)
    only_constants = {
        name: value for name, value in named.items() if name not in {p.name for p in graph.params}
    }
    with Lab(problem, partial(program.graph, **only_constants), site, trial_timeout) as lab:
        own_space = None if isinstance(space, str) and space == "auto" else space
        return _Tuning(lab, own_space, storage, options).run(progress)


class _Tuning:
    """One call of `tune`: the default schedule, then the search, then the final."""

    def __init__(self, lab: Lab, space: Space | None, storage: Path | None, options: Options) -> None:
        self.lab, self.options = lab, options
        self.target, self.plain = lab.problem.target, Schedule(lab.problem.graph)
        self.name, self.is_derived = self.plain.graph.name, space is None
        self.space = derive(self.plain.graph, self.target) if space is None else space
        self.record = (
            Record(self.name)
            if storage is None
            else open_record(Journal(storage), self.space, self.plain, self.target)
        )
        self.frontier = Frontier(SpaceTerritory(self.space, self.plain), lab.prepare, lab.predict)
        effort = SIMULATED_EFFORT if self.target.simulated else Effort()
        self.search = Search(self.frontier, self.record, options, self._submit, lab.site.depth, effort)
        self.baseline: Trial | None = None

    def run(self, progress: bool) -> Result:
        self._measure_baseline()
        clock, trials = _clock(self.target), self.search.trials
        with show_progress(progress, self.name, self.options.trials, clock, trials, self.baseline) as show:
            ending = self.search.run(show)
        is_cut_short = ending in (Ending.STOPPED, Ending.INTERRUPTED) or not self.search.is_idle
        if not (is_cut_short or self.target.simulated):
            try:
                self._hold_final()
            except KeyboardInterrupt:
                ending = Ending.INTERRUPTED
        result = _result(self.record.study, self.plain, self.target, self.space, ending, tuple(trials))
        result.rejections = list(self.frontier.rejected.values())
        require_a_valid_trial(result)
        return result

    def _measure_baseline(self) -> None:
        """Once for a study: if another process is at it, wait for that one's result."""
        record, study = self.record, self.record.study
        if self.is_derived and (first := self.frontier.visit(following({}))) in self.frontier.waiting:
            self.search.queue.append(self.frontier.start(first))
        while True:
            with record.locked():
                if "baseline" in study.user_attrs:
                    break
                if is_mine := "baseline" not in record.claims_of_others():
                    record.claim("baseline")
            if not is_mine:
                time.sleep(POLL_S)
                continue
            try:
                study.set_user_attr("checked", self.lab.checks)
                study.set_user_attr("baseline", asdict(self._try_default()))
            finally:
                record.release("baseline")
        self.baseline = Trial(**study.user_attrs["baseline"])

    def _try_default(self) -> Trial:
        try:
            candidate = candidate_of(Point({}, {}, default_schedule(self.plain, self.target)), self.target)
        except Error as error:
            return Trial(-1, {}, f"illegal: {error.reason}", None)
        running = self.lab.submit(candidate, None)
        self.search.look_ahead()  # the cost model ranks while the worker starts
        outcome, predicted = running.result(), self.lab.predict(candidate)
        return Trial(
            -1, {}, **asdict(outcome), predicted_ms=predicted, digest=candidate.digest, steps=candidate.steps
        )

    def _submit(self, candidate: Candidate, best_ms: float | None) -> Future[Outcome]:
        assert self.baseline
        if candidate.digest != self.baseline.digest:
            return self.lab.submit(candidate, best_ms)
        known = Future[Outcome]()
        known.set_result(Outcome(self.baseline.status, self.baseline.time_ms, self.baseline.remarks))
        return known

    def _hold_final(self) -> None:
        study, trials = self.record.study, self.search.trials
        ranked = sorted((trial for trial in trials if trial.ok), key=lambda trial: trial.cost)[:FINALISTS]
        finalists = [trial for trial in ranked if trial.cost <= CONTENDING * ranked[0].cost]
        if self.baseline and ranked and self.baseline.cost <= CONTENDING * ranked[0].cost:
            finalists.append(self.baseline)
        if len({trial.digest for trial in finalists}) > 1 and not _finals(study, len(trials)):
            kernels = {
                trial.digest: _rebuild(self.plain, self.target, self.space, trial) for trial in finalists
            }
            study.set_user_attr("final", {"trials": len(trials), "times": self.lab.final(kernels)})


def load_tuned(
    program: Program,
    /,
    *args: Any,
    storage: Path,
    space: Space | None = None,
    target: Target | str | None = None,
    constants: Mapping[str, Any] | None = None,
    **named: Any,
) -> Result:
    """The best stored result for these arguments and this device, from any space. Nothing is searched or run.

    `space` is needed only if it built its kernels itself, with passes of its own.
    """
    plain = as_program(program, "load").schedule(*args, **{**(constants or {}), **named})
    resolved, journal = resolve_target(target), Journal(storage, create=False)
    wanted, store = problem_key(plain.graph, resolved), journal.storage()
    results, differences = [], []
    for stored in store.get_all_studies():
        key = stored.user_attrs.get("key", {})
        differences.append([part for part in wanted if key.get(part) != wanted[part]])
        if not differences[-1] and "baseline" in stored.user_attrs:
            study = optuna.load_study(study_name=stored.study_name, storage=store)
            trials = tuple(
                [as_trial(each) for each in study.get_trials(False) if "digest" in each.user_attrs]
            )
            result = _result(study, plain, resolved, space, Ending.LOADED, trials)
            with suppress(Error):
                results.append((result.time_ms, result))
    if not results:
        nearest = min(differences, key=lambda parts: ("program" in parts, len(parts)), default=[])
        reason = {
            "device": f"its results are for another device: none are {_clock(resolved)}",
            "generator": "its results are from another version of the workbench or of NVRTC",
        }.get(nearest[0] if nearest else "")
        raise ArgumentError(
            "load",
            f"a tuned {program.name} from {journal.path.name}",
            reason or "it has no result for this program with these shapes, dtypes and constants",
            "run wb.tune with this storage first",
        )
    return min(results, key=lambda pair: pair[0])[1]


def _clock(target: Target) -> Clock:
    return Clock("predicted" if target.simulated else "measured", target.name)


def _finals(study: optuna.Study, trials: int) -> dict[str, float]:
    """The times of the final, unless there have been trials since."""
    final = study.user_attrs.get("final", {})
    return final["times"] if final.get("trials") == trials else {}


def _result(
    study: optuna.Study,
    plain: Schedule,
    target: Target,
    space: Space | None,
    ending: Ending,
    trials: tuple[Trial, ...],
) -> Result:
    return Result(
        plain.graph.name,
        trials,
        study,
        _clock(target),
        ending,
        baseline=Trial(**study.user_attrs["baseline"]),
        finals=_finals(study, len(trials)),
        checked=study.user_attrs["checked"],
        build=partial(_rebuild, plain, target, space),
    )


def _rebuild(plain: Schedule, target: Target, space: Space | None, trial: Trial) -> Kernel:
    """The very kernel that a trial verified: from its stored steps, or else from the space."""
    point = Point({}, trial.labels)
    with suppress(Error):
        if (
            candidate := candidate_of(replace(point, schedule=plain.apply(trial.steps)), target)
        ).digest == trial.digest:
            return candidate.kernel
    point = configure(space, plain, trial.labels) if space else point
    if point.schedule and (candidate := candidate_of(point, target)).digest == trial.digest:
        return candidate.kernel
    reason = "its steps no longer give the code that was verified"
    raise ArgumentError(
        "rebuild", f"the best {plain.graph.name}", reason, "pass the `space` that it came from"
    )
