"""Turning configurations into kernels, and kernels into outcomes."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any

from workbench.api.schedule import Schedule
from workbench.errors import Error
from workbench.frontend.graph import Graph
from workbench.runtime import Kernel
from workbench.search.problems import Problem, work_of
from workbench.search.records import digest_of
from workbench.search.rig import describe_checks
from workbench.search.sites import Site
from workbench.search.spaces import Point
from workbench.search.stations import Failure, Job, for_travel, run_final, run_trial
from workbench.search.trials import Candidate, Outcome
from workbench.targets import Target

MAX_SIMULATED_WORK = 2**23  # a larger problem is too slow to simulate for every trial
SHRUNK_WORK = 2**19
UNCHECKED = "values not checked"


def candidate_of(point: Point, target: Target) -> Candidate:
    """Lower a configuration. It raises wb.Error if that shows it to be illegal."""
    built = point.schedule
    kernel = built.on(target) if isinstance(built, Kernel) else Kernel(built, target)
    launches = [(function.grid, function.block) for function in kernel.functions]
    return Candidate(point, digest_of(kernel.source, launches), kernel.schedule.to_json(), kernel)


class Lab:
    """Runs the trials of one search. `trace` gives the program's graph for other arguments."""

    def __init__(self, problem: Problem, trace: Callable[..., Graph], site: Site, timeout_s: float) -> None:
        self.problem, self.site = problem, site
        self._checked_on: Problem | None = problem
        if problem.target.simulated and work_of(problem.graph) > MAX_SIMULATED_WORK:
            self._checked_on = problem.shrunk(trace, SHRUNK_WORK)
        self._job = Job(self._checked_on or problem, 0, timeout_s, threading.Event())
        self._threads = ThreadPoolExecutor(thread_name_prefix="tune", max_workers=256)
        self._lowered: dict[str, Candidate] = {}  # by steps, and without their kernels
        self._predictions: dict[str, float | Error] = {}

    def __enter__(self) -> Lab:
        return self

    def __exit__(self, *error: object) -> None:
        assert self._job.cancelled
        self._job.cancelled.set()
        self._threads.shutdown()
        self.site.close(self._job)

    @property
    def checks(self) -> str:
        """What each candidate goes through, for the result's report."""
        problem, smaller = self.problem, self._checked_on
        if smaller is problem:
            return f"each candidate {'simulated' if problem.target.simulated else 'run'} {describe_checks(problem)}"
        whole = (
            f"{problem.shapes} is too large to simulate, so at that size only sampled blocks were profiled"
        )
        if smaller is None:
            return f"no values; {whole}, and the program does not trace at a smaller size"
        return f"each schedule simulated at {smaller.shapes} {describe_checks(smaller)}; {whole}"

    def prepare(self, point: Point) -> Candidate:
        if not isinstance(point.schedule, Schedule) or point.schedule.graph is not self.problem.graph:
            return candidate_of(point, self.problem.target)
        # A knob that makes no difference to the steps costs no second lowering.
        if twin := self._lowered.get(point.schedule.to_json()):
            return replace(twin, point=point)
        candidate = candidate_of(point, self.problem.target)
        self._lowered[candidate.steps] = replace(candidate, kernel=None)
        return candidate

    def predict(self, candidate: Candidate) -> float | None:
        if candidate.digest not in self._predictions:
            try:
                self._predictions[candidate.digest] = candidate.kernel.predict(
                    *self.problem.args
                ).predicted_ms
            except Error as error:
                self._predictions[candidate.digest] = error
        found = self._predictions[candidate.digest]
        return None if isinstance(found, Error) else found

    def submit(self, candidate: Candidate, best_ms: float | None) -> Future[Outcome]:
        self.predict(candidate)
        return self._threads.submit(self._run, candidate, best_ms)

    def final(self, kernels: Mapping[str, Kernel]) -> dict[str, float]:
        travelling = {digest: for_travel(kernel) for digest, kernel in kernels.items()}
        with suppress(Failure):
            return self.site.call(run_final, self._job, travelling)
        return {}

    def _run(self, candidate: Candidate, best_ms: float | None) -> Outcome:
        kernel: Any = candidate.kernel
        try:
            if self._checked_on is not self.problem:
                kernel = self._smaller(kernel)
            outcome = self.site.call(run_trial, self._job, for_travel(kernel), best_ms)
        except Failure as failure:
            return Outcome(str(failure))
        except _Uncheckable as obstacle:
            outcome = Outcome(remarks=f"{UNCHECKED}: {obstacle}")
        if not self.problem.target.simulated or outcome.status != Outcome().status:
            return outcome
        predicted = self._predictions[candidate.digest]
        if isinstance(predicted, Error):
            return Outcome(f"failed: {predicted.reason}")
        return replace(outcome, time_ms=predicted)

    def _smaller(self, kernel: Kernel) -> Kernel:
        """The same steps and passes, applied to the smaller problem."""
        if repr(kernel.graph) != repr(self.problem.graph):
            raise Failure("wrong result: it is a schedule of another program")
        if self._checked_on is None:
            raise _Uncheckable("the problem is too large")
        try:
            schedule = Schedule(self._checked_on.graph).apply(kernel.schedule.to_json())
            return Kernel(schedule, kernel.target, kernel.variants.passes, kernel.index_bits)
        except Error as error:
            raise _Uncheckable(f"at the smaller size, {error.reason}") from None


class _Uncheckable(Exception):
    pass
