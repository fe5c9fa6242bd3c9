"""The evaluator: it lowers a configuration to a kernel, predicts its time, and runs its trial."""

import math
import time
import warnings
import zlib
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from workbench.errors import Error
from workbench.runtime import Kernel
from workbench.runtime.launcher.structs import put_together
from workbench.search.measure import workers
from workbench.search.measure.executors import Executor
from workbench.search.measure.inputs import (
    MAX_WHOLE_WORK,
    describe_checks,
    describe_in_place_checks,
    sample_size,
)
from workbench.search.measure.other_sizes import OtherSizes
from workbench.search.measure.runner import SLOW_FACTOR
from workbench.search.measure.small_problems import SmallProblems
from workbench.search.problems import Problem
from workbench.search.space.knobs import SpacePoint
from workbench.search.space.labels import describe
from workbench.search.stopping.search_limits import GRACE_S, SearchLimits
from workbench.search.stopping.timeouts import SHORTEST_PHASE_S, BackgroundCall, PhaseTimeout, T
from workbench.search.storage.studies import digest_of
from workbench.search.trials import OK, Candidate, Outcome, TimeAllowed
from workbench.search.tunables.tunable import Tunable
from workbench.targets import Target

# Optional checks may take these shares of a trial's time limit, and of the time that the search has left.
SPARE_OF_TRIAL, SPARE_OF_SEARCH = 0.4, 0.2
# A trial runs its kernel about ten times, so a run that takes this share of its time limit is a hang.
LAUNCH_OF_TRIAL = 0.1


def candidate_of(point: SpacePoint, tunable: Tunable, target: Target) -> Candidate:
    """Lower a configuration to a candidate, or raise wb.Error if it is illegal."""
    kernel = tunable.kernel_of(point.returned, target)
    digest = digest_of(*tunable.code_of(kernel))
    return Candidate(point, digest, tunable.steps_of(kernel), kernel, not tunable.is_restorable(kernel))


class Evaluator:
    """Lowers, predicts and runs the candidates of one search, each phase under the search's limits."""

    def __init__(self, tunable: Tunable, executor: Executor, limits: SearchLimits) -> None:
        self.problem = problem = Problem.of(tunable, executor.target)
        self.tunable, self.executor, self.limits = tunable, executor, limits
        self._job = workers.Job(problem, 0, limits.trial_timeout)
        is_too_large = problem.target.simulated and problem.oracle.work > MAX_WHOLE_WORK
        self._small_problems = SmallProblems(self._job, tunable) if is_too_large else None
        self._other_sizes = OtherSizes(self._job, tunable)
        self._refusals: dict[str, frozenset[str]] = {}
        self._trusted: Kernel | None = None
        self.caveats: list[str] = []
        self._timed_out: dict[str, Candidate] = {}
        self._lowered: dict[str, Candidate] = {}  # by steps, and without their kernels
        self._predictions: dict[str, float | Error] = {}  # by digest, as is the next
        self._by_tensor: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))

    def close(self) -> None:
        """End the trials that still run, and free the workers' memory."""
        self._job.cancelled.set()
        problems = (self.problem, *(self._small_problems or ()), *self._other_sizes)
        jobs = [replace(self._job, problem=problem) for problem in problems]
        # Another search may have the worker. The unloading then ends in the background.
        wait([BackgroundCall(partial(self.executor.close, job)) for job in jobs], GRACE_S)

    @cached_property
    def data_checksum(self) -> str:
        """A checksum of the caller's arrays and scalars, or nothing if there are no arrays."""
        return digest_of(self._checksums) if self.problem.has_data else ""

    @cached_property
    def _checksums(self) -> list[object]:
        return [
            zlib.crc32(arg.reshape(-1).view(np.uint8).data) if isinstance(arg, np.ndarray) else arg
            for arg in self.problem.args
        ]

    def checksum_of_reads(self, candidate: Candidate) -> str:
        """A checksum of the arguments that a kernel in C reads, or nothing for another kind of kernel.

        It leaves out the arrays that are only written, whose contents may come from `np.empty`.
        """
        if not self.problem.signature.follows_c:
            return ""
        unread = self.tunable.unread_arguments(candidate.kernel) if candidate.kernel else ()
        return digest_of([part for position, part in enumerate(self._checksums) if position not in unread])

    def data_of(self, candidate: Candidate) -> str:
        """What a candidate's trial records of the caller's data: both checksums, one after the other."""
        return self.checksum_of_reads(candidate) + self.data_checksum

    def describe_checks(self, earlier: str = "") -> str:
        """Say how candidates are checked, for `result.checked`.

        Until a trial has shown which inputs the program accepts, the `earlier` text is returned, if given.
        """
        if earlier and not self._refusals:
            return earlier
        problem = self.problem
        if problem.signature.follows_c:
            return describe_in_place_checks(problem)
        verb = "simulated" if problem.target.simulated else "run between guard zones"
        text = (
            self._small_problems.describe(self._refusals)
            if self._small_problems
            else f"each candidate {verb}, {describe_checks(problem, self._refusals)}"
        )
        text += self._other_sizes.describe()
        misaligned = ", ".join(sorted(problem.misaligned))
        return text + f"; the times are of the variant for a misaligned {misaligned}" * bool(misaligned)

    def _run_phase(self, name: str, point: SpacePoint, work: Callable[[], T]) -> T:
        """Run a phase under its timeout. An unexpected exception becomes a warning and a wb.Error."""
        try:
            return self.limits.run_phase(name, work)
        except Error:
            raise
        except Exception as bug:
            warnings.warn(f"The tuner passed over a bug at {describe(point.labels)}: {bug!r}", stacklevel=2)
            raise Error("evaluate", describe(point.labels), f"it meets a bug, {bug!r}") from bug

    def lower(self, point: SpacePoint) -> Candidate:
        """Lower a configuration. If it times out or fails, the candidate has a `failure` and no kernel."""
        digest = digest_of("timed out", point.labels)
        if point.labels and digest in self._timed_out:
            return replace(self._timed_out[digest], point=point)
        try:
            if point.error:
                raise point.error
            return self._run_phase(
                "lowering", point, lambda: candidate_of(point, self.tunable, self.problem.target)
            )
        except PhaseTimeout as timeout:
            self._timed_out[digest] = Candidate(point, digest, failure=timeout.reason)
            return self._timed_out[digest]
        except Error as error:
            if not (status := self.tunable.status_of(error)):
                raise
            return Candidate(point, digest_of(status, point.labels), failure=status)

    def prepare(self, point: SpacePoint) -> Candidate:
        """`lower` with a cache: a schedule seen before gets its earlier digest, and no kernel."""
        if point.error or not (steps := self.tunable.cache_key(point.returned)):
            return self.lower(point)
        if earlier := self._lowered.get(steps):
            return replace(earlier, point=point)
        candidate = self.lower(point)
        self._lowered[steps] = replace(candidate, kernel=None)
        return candidate

    def predict(self, candidate: Candidate) -> float | None:
        """The cost model's time in milliseconds, or None if it fails. Each digest is predicted once."""
        problem, digest = self.problem, candidate.digest
        if candidate.failure:
            return None
        if digest not in self._predictions:
            in_place = {"out": problem.out_for(problem.args)} if problem.in_place else {}
            try:
                profile = self._run_phase(
                    "the cost model",
                    candidate.point,
                    lambda: candidate.kernel.variant_for_misaligned(problem.misaligned).predict(
                        *put_together(problem.signature, problem.args), **in_place
                    ),
                )
                self._predictions[digest] = profile.predicted_ms
                for launch in profile.launches:
                    tensor = launch.name.removeprefix(f"{self.tunable.name}_").removesuffix("_finish")
                    self._by_tensor[digest][tensor] += launch.predicted_ms
            except Error as error:
                self._predictions[digest] = error
        prediction = self._predictions[digest]
        return None if isinstance(prediction, Error) else prediction

    def predicted_by_tensor(self, candidate: Candidate) -> dict[str, float]:
        """The time that `predict` gave, divided among the tensors that the launches compute."""
        return self._by_tensor[candidate.digest]

    def submit(self, candidate: Candidate, best_ms: float | None) -> BackgroundCall[Outcome]:
        """Start a trial. `best_ms` is the best recorded time; with None, no check is skipped."""
        self.predict(candidate)
        data = self.data_of(candidate)
        return BackgroundCall(lambda: replace(self._run(candidate, best_ms), data=data))

    def trust(self, candidate: Candidate) -> None:
        """Note a candidate that has passed. Each worker compares whole outputs with the first such."""
        if not self._trusted and not self.problem.signature.follows_c and sample_size(self.problem):
            with suppress(workers.TrialFailure):
                self._trusted = self._for_worker(candidate.kernel)

    def retime(self, kernels: Mapping[str, Kernel]) -> dict[str, float]:
        """The finalists' new times by digest. If the final fails, those that fail alone too are left out."""
        try:
            stripped = {digest: self._for_worker(kernel) for digest, kernel in kernels.items()}
            call = BackgroundCall(lambda: self.executor.call(workers.retime_finalists, self._job, stripped))
            return self.limits.wait(call)
        except workers.TrialFailure as failure:
            if len(kernels) == 1:
                return {}
            self.caveats.append(f"one of the fastest may fail now and then, as their final did ({failure})")
        return {
            digest: ms for name, one in kernels.items() for digest, ms in self.retime({name: one}).items()
        }

    def _for_worker(self, kernel: Kernel) -> Kernel:
        """The kernel to send to a worker. A variant for misaligned arrays is lowered here, beforehand."""
        try:
            if misaligned := self.problem.misaligned:
                kernel = self._job.run_phase("lowering", partial(kernel.variant_for_misaligned, misaligned))
        except Error as error:
            raise workers.TrialFailure(f"failed: {error.reason}") from None
        return kernel.for_worker()

    def time_allowed(self) -> TimeAllowed:
        limit_s, left_s = self.limits.trial_timeout, self.limits.deadline - time.monotonic()
        spare_s = min(SPARE_OF_TRIAL * limit_s, SPARE_OF_SEARCH * left_s)
        return TimeAllowed(limit_s, spare_s, max(LAUNCH_OF_TRIAL * limit_s, SHORTEST_PHASE_S))

    def _run(self, candidate: Candidate, best_ms: float | None) -> Outcome:
        """Check and time a candidate. On the simulator, its time is the prediction."""
        if candidate.failure:
            return Outcome(candidate.failure)
        predicted = self._predictions[candidate.digest]
        if isinstance(predicted, PhaseTimeout) and self.problem.target.simulated:
            return Outcome(predicted.reason)
        leads = best_ms is None or isinstance(predicted, Error) or predicted <= best_ms
        # On the simulator, a worker learns that a kernel leads from having no time to beat.
        to_beat = None if leads and self.problem.target.simulated else best_ms

        def check(kernel: Kernel, problem: Problem) -> Outcome:
            job = replace(self._job, problem=problem)
            trusted = self._trusted if problem is self.problem else None
            outcome = self.executor.call(
                workers.run_trial, job, self._for_worker(kernel), to_beat, self.time_allowed(), trusted
            )
            self._refusals[problem.token] = outcome.refused.union(self._refusals.get(problem.token, ()))
            return outcome

        try:
            if self._small_problems:
                outcome = self._small_problems.check(candidate, leads, check)
            else:
                outcome = check(candidate.kernel, self.problem)
            if outcome.status == OK and any(self._other_sizes):
                cannot_win = to_beat is not None and (outcome.time_ms or math.inf) > SLOW_FACTOR * to_beat
                if cannot_win:
                    outcome = replace(outcome, is_partly_checked=True)
                elif fault := self._other_sizes.fault_of(candidate.kernel, check):
                    return Outcome(fault)
        except workers.TrialFailure as failure:
            return Outcome(str(failure))
        if outcome.status == OK:
            self.trust(candidate)
        if not self.problem.target.simulated or outcome.status != OK:
            return outcome
        if isinstance(predicted, Error):
            return Outcome(f"failed: {predicted.reason}")
        return replace(outcome, time_ms=predicted)
