"""Turning configurations into kernels, and kernels into outcomes."""

from __future__ import annotations

import threading
import warnings
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from workbench.api.schedule import Schedule
from workbench.cost_model import Profile
from workbench.errors import Error
from workbench.frontend.graph import Graph
from workbench.passes import PIPELINE
from workbench.runtime import Kernel
from workbench.runtime.extents import work_of
from workbench.search.measure.executors import Executor
from workbench.search.measure.inputs import MAX_WHOLE_WORK
from workbench.search.measure.runner import describe_checks
from workbench.search.measure.small_problems import SmallProblems
from workbench.search.measure.workers import (
    Job,
    TrialFailure,
    retime_finalists,
    run_trial,
    stripped_for_pickling,
)
from workbench.search.problems import Problem
from workbench.search.space.knobs import SpacePoint
from workbench.search.space.labels import describe
from workbench.search.stopping.search_limits import GRACE_S, SearchLimits
from workbench.search.stopping.timeouts import PhaseTimeout, in_background
from workbench.search.storage.studies import digest_of
from workbench.search.trials import OK, Candidate, Outcome
from workbench.targets import Target


def candidate_of(point: SpacePoint, target: Target) -> Candidate:
    """Lower a configuration. It raises wb.Error if that shows it to be illegal."""
    built = point.schedule
    kernel = built.on(target) if isinstance(built, Kernel) else Kernel(built, target)
    launches = [(function.grid, function.block) for function in kernel.functions]
    needs_space = kernel.variants.passes != tuple(PIPELINE) or kernel.index_bits is not None
    return Candidate(
        point, digest_of(kernel.source, launches), kernel.schedule.to_json(), kernel, needs_space
    )


def _stage_times(profile: Profile, graph: Graph) -> dict[str, float]:
    times: dict[str, float] = defaultdict(float)
    for launch in profile.launches:
        times[launch.name.removeprefix(f"{graph.name}_").removesuffix("_finish")] += launch.predicted_ms
    return times


@contextmanager
def _as_error(point: SpacePoint) -> Iterator[None]:
    """A bug that one configuration meets in a pass or the cost model should not cost the whole search."""
    try:
        yield
    except Error:
        raise
    except Exception as bug:
        warnings.warn(f"The tuner passed over a bug at {describe(point.labels)}: {bug!r}", stacklevel=2)
        raise Error("evaluate", describe(point.labels), f"it meets a bug, {bug!r}") from bug


class Evaluator:
    """Runs the trials of one search. `trace` gives the program's graph for other arguments."""

    def __init__(
        self, problem: Problem, trace: Callable[..., Graph], executor: Executor, limits: SearchLimits
    ) -> None:
        self.problem, self.executor, self.limits = problem, executor, limits
        self._job = Job(problem, 0, limits.trial_timeout, threading.Event())
        is_too_large = problem.target.simulated and work_of(problem.graph) > MAX_WHOLE_WORK
        self._small_problems = SmallProblems(self._job, trace) if is_too_large else None
        self._refusals: dict[str, frozenset[str]] = {}
        self._overruns: dict[str, Candidate] = {}
        self._lowered: dict[str, Candidate] = {}  # by steps, and without their kernels
        self._predictions: dict[str, float | Error] = {}
        self._stage_times: dict[str, dict[str, float]] = {}

    def close(self) -> None:
        """End the trials that still run, and free the workers' memory."""
        assert self._job.cancelled
        self._job.cancelled.set()
        jobs = [
            replace(self._job, problem=problem) for problem in (self.problem, *(self._small_problems or ()))
        ]
        # Another search may have the worker, and then this goes on unwatched.
        wait([in_background(partial(self.executor.close, job)) for job in jobs], GRACE_S)

    @cached_property
    def data_checksum(self) -> str:
        """A checksum of the caller's arrays and scalars, or nothing if there are no arrays."""
        args = [
            zlib.crc32(arg.reshape(-1).view(np.uint8).data) if isinstance(arg, np.ndarray) else arg
            for arg in self.problem.args
        ]
        return digest_of(args) if self.problem.has_data else ""

    def describe_checks(self, earlier: str = "") -> str:
        """What each candidate goes through, for the result's report.

        Only a trial shows which inputs the program accepts, so until there is one an `earlier` report stands.
        """
        if earlier and not self._refusals:
            return earlier
        problem = self.problem
        verb = "simulated" if problem.target.simulated else "run between guard zones"
        text = (
            self._small_problems.describe(self._refusals)
            if self._small_problems
            else f"each candidate {verb}, {describe_checks(problem, self._refusals)}"
        )
        misaligned = ", ".join(sorted(problem.misaligned))
        return text + f"; the times are of the variant for a misaligned {misaligned}" * bool(misaligned)

    def lower(self, point: SpacePoint) -> Candidate:
        """As `candidate_of`, but one that takes too long gives a candidate that has already timed out."""
        name = digest_of("timed out", point.labels)
        if point.labels and name in self._overruns:
            return replace(self._overruns[name], point=point)
        try:
            if point.error:
                raise point.error
            with _as_error(point):
                return self.limits.run_phase("lowering", lambda: candidate_of(point, self.problem.target))
        except PhaseTimeout as overrun:
            self._overruns[name] = Candidate(point, name, timeout_status=overrun.reason)
            return self._overruns[name]

    def prepare(self, point: SpacePoint) -> Candidate:
        if not isinstance(point.schedule, Schedule) or point.schedule.graph is not self.problem.graph:
            return self.lower(point)
        # A knob that makes no difference to the steps costs no second lowering.
        if twin := self._lowered.get(point.schedule.to_json()):
            return replace(twin, point=point)
        candidate = self.lower(point)
        self._lowered[point.schedule.to_json()] = replace(candidate, kernel=None)
        return candidate

    def predict(self, candidate: Candidate) -> float | None:
        if candidate.timeout_status:
            return None
        if candidate.digest not in self._predictions:
            try:
                with _as_error(candidate.point):
                    profile = self.limits.run_phase(
                        "the cost model",
                        lambda: candidate.kernel.assuming(self.problem.misaligned).predict(
                            *self.problem.args
                        ),
                    )
                self._predictions[candidate.digest] = profile.predicted_ms
                self._stage_times[candidate.digest] = _stage_times(profile, self.problem.graph)
            except Error as error:
                self._predictions[candidate.digest] = error
        found = self._predictions[candidate.digest]
        return None if isinstance(found, Error) else found

    def predicted_by_tensor(self, candidate: Candidate) -> dict[str, float]:
        """The parts of a prediction that has been made, by the tensor that the launches compute."""
        return self._stage_times[candidate.digest]

    def submit(self, candidate: Candidate, best_ms: float | None) -> Future[Outcome]:
        self.predict(candidate)
        return in_background(lambda: replace(self._run(candidate, best_ms), data=self.data_checksum))

    def retime(self, kernels: Mapping[str, Kernel]) -> dict[str, float]:
        travelling = {digest: stripped_for_pickling(kernel) for digest, kernel in kernels.items()}
        with suppress(TrialFailure):
            return self.limits.wait(
                in_background(lambda: self.executor.call(retime_finalists, self._job, travelling))
            )
        return {}

    def _run(self, candidate: Candidate, best_ms: float | None) -> Outcome:
        if candidate.timeout_status:
            return Outcome(candidate.timeout_status)
        predicted = self._predictions[candidate.digest]
        if isinstance(predicted, PhaseTimeout) and self.problem.target.simulated:
            return Outcome(predicted.reason)

        def check(kernel: Kernel, problem: Problem) -> Outcome:
            job = replace(self._job, problem=problem)
            outcome = self.executor.call(run_trial, job, stripped_for_pickling(kernel), best_ms)
            self._refusals[problem.token] = outcome.refused.union(self._refusals.get(problem.token, ()))
            return outcome

        try:
            if self._small_problems:
                leads = best_ms is None or isinstance(predicted, Error) or predicted <= best_ms
                outcome = self._small_problems.judge(candidate, leads, check)
            else:
                outcome = check(candidate.kernel, self.problem)
        except TrialFailure as failure:
            return Outcome(str(failure))
        if not self.problem.target.simulated or outcome.status != OK:
            return outcome
        if isinstance(predicted, Error):
            return Outcome(f"failed: {predicted.reason}")
        return replace(outcome, time_ms=predicted)
