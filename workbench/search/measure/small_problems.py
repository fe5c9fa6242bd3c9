"""How a problem that is too large to simulate for every trial is checked."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from workbench.api.schedule import Schedule
from workbench.errors import Error
from workbench.frontend.graph import Graph
from workbench.passes import index_overflow
from workbench.runtime import Kernel
from workbench.runtime.extents import bytes_of
from workbench.search.measure.inputs import kinds_for
from workbench.search.measure.runner import Refusals, describe_checks, kinds_run
from workbench.search.measure.workers import Job
from workbench.search.problems import MAX_DATA_BYTES, Problem
from workbench.search.trials import OK, UNCHECKED, Candidate, Outcome

# The work and the elements of the problems that stand in for it: for any candidate, and for one that leads.
QUICK_CHECK = (2**19, 2**20)
THOROUGH_CHECK = (2**25, 2**21)
BRIEF_KINDS = 3  # of test input, for a candidate that cannot win

Check = Callable[[Kernel, Problem], Outcome]


class SmallProblems:
    """Each candidate is simulated at a smaller size.

    One that leads, or has passes of the user's own, gets every kind of test input there. It also runs
    sampled blocks: at full size on the caller's arrays, or else at a middle size.
    """

    def __init__(self, job: Job, trace: Callable[..., Graph]) -> None:
        self.job, self.problem, graph = job, job.problem, job.problem.graph
        self.quick = self.problem.shrunk(trace, *QUICK_CHECK)
        self.brief = self.quick and self.quick.only(BRIEF_KINDS)
        middle = self.problem.shrunk(trace, *THOROUGH_CHECK)
        self.middle = middle and middle.only(2)
        self.fits = bytes_of([*graph.inputs, *graph.outputs]) <= 2 * MAX_DATA_BYTES
        self.full = self.problem.only(1) if self.fits else None
        self._fallback = self.problem if self.fits else self.middle  # where the quick check can judge nothing

    def __iter__(self) -> Iterator[Problem]:
        return filter(None, (self.brief, self.quick, self.middle, self.full))

    def describe(self, refusals: Refusals) -> str:
        large = f"{self.problem.shapes} is too large to simulate for every trial"
        if self.quick is None:
            return f"each candidate simulated {describe_checks(self.problem, refusals)}; {large}"
        if not (kinds := kinds_run(self.quick, refusals)):
            used = self._fallback or self.quick
            return f"each candidate simulated at {used.shapes}, {describe_checks(used, refusals)}"
        text, checks = (
            f"each schedule simulated at {self.quick.shapes}",
            describe_checks(self.quick, refusals),
        )
        if 0 < (brief := len(set(kinds_for(self.quick)[:BRIEF_KINDS]).intersection(kinds))) < len(kinds):
            checks += f" (the first {brief} of these for one that was slower than an earlier one)"
        if self.full and self.problem.has_data:
            whole = describe_checks(self.full, refusals)
            return f"{text}, {checks}; {large}, so the best was run at that size {whole}"
        if self.middle and kinds_run(self.middle, refusals):
            text += f" (the best at {self.middle.shapes})"
        return f"{text}, {checks}; {large}, and was only profiled"

    def judge(self, candidate: Candidate, leads: bool, check: Check) -> Outcome:
        """The outcome of the checks that a candidate needs. It is "ok" only if its values were compared."""
        kernel = candidate.kernel
        if kernel.graph.fingerprint != self.problem.graph.fingerprint:
            return Outcome("wrong result: it is a schedule of another program")
        for index, reach in filter(None, map(index_overflow, kernel.functions)):
            return Outcome(f"failed: 32-bit overflow: `{index}` can reach {reach:,}")
        if not leads and not candidate.needs_space:
            outcome = self._at(self.brief, kernel, check)
            if not outcome.status.startswith(UNCHECKED):
                return replace(outcome, is_partly_checked=outcome.status == OK)
        outcome = self._at(self.quick, kernel, check)
        if outcome.status.startswith(UNCHECKED):
            return self._at(self._fallback, kernel, check)
        if outcome.status != OK:
            return outcome
        # Passes of the user's own may be wrong in ways that only the full size shows.
        if self.full and (candidate.needs_space or self.problem.has_data):
            return check(kernel, self.full)
        further = self._at(self.middle, kernel, check)
        return outcome if further.status.startswith(UNCHECKED) else further

    def _at(self, problem: Problem | None, kernel: Kernel, check: Check) -> Outcome:
        """Check the same steps and passes, applied to a problem that may be smaller."""
        if problem is None:
            return Outcome(f"{UNCHECKED}: it is too large to simulate, and does not trace at a smaller size")
        if problem.graph is not self.problem.graph:
            try:
                kernel = self.job.run_phase("lowering", partial(_rebuilt, kernel, problem.graph))
            except Error as error:
                return Outcome(
                    f"{UNCHECKED}: it is too large to simulate, and at a smaller size {error.reason}"
                )
        return check(kernel, problem)


def _rebuilt(kernel: Kernel, graph: Graph) -> Kernel:
    schedule = Schedule(graph).apply(kernel.schedule.to_json())
    return Kernel(schedule, kernel.target, kernel.variants.passes, kernel.index_bits)
