"""Checking candidates at smaller sizes, where the problem is too large to simulate for every trial."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from workbench import ir, sim
from workbench.errors import Error
from workbench.runtime import Kernel
from workbench.runtime.ir_kernel import IRKernel
from workbench.search.measure.inputs import Refusals, describe_checks, kinds_for, kinds_run
from workbench.search.measure.workers import Job
from workbench.search.problems import MAX_DATA_BYTES, Problem
from workbench.search.trials import OK, UNCHECKED, Candidate, Outcome
from workbench.search.tunables.tunable import Tunable

# The most loop iterations and elements of a small problem: for any candidate, and for the best so far.
QUICK_CHECK = (2**19, 2**20)
THOROUGH_CHECK = (2**25, 2**21)
BRIEF_KINDS = 3  # of test input, for a candidate that cannot win

RunTrial = Callable[[Kernel, Problem], Outcome]


class SmallProblems:
    """Reduced forms of a large problem, and the choice of those that a candidate is simulated on.

    Most candidates run on `brief`: a small size with few kinds of test input. The best so far, or one with
    custom passes, runs on `quick` (every kind) and then in sampled blocks on `full` or `middle` size.
    """

    def __init__(self, job: Job, tunable: Tunable) -> None:
        self.job, self.problem, self.tunable = job, job.problem, tunable
        self.quick = self.problem.shrunk(tunable, *QUICK_CHECK)
        self.brief = self.quick and self.quick.with_first_kinds(BRIEF_KINDS)
        middle = self.problem.shrunk(tunable, *THOROUGH_CHECK)
        self.middle = middle and middle.with_first_kinds(2)
        self.fits = self.problem.nbytes <= 2 * MAX_DATA_BYTES
        self.full = self.problem.with_first_kinds(1) if self.fits else None
        self._has_skipped_full = False
        self._fallback = self.problem if self.fits else self.middle  # where the quick check can judge nothing

    def __iter__(self) -> Iterator[Problem]:
        return filter(None, (self.brief, self.quick, self.middle, self.full))

    def describe(self, refusals: Refusals) -> str:
        """Say how candidates are checked, for `result.checked`."""
        large = f"{self.problem.shapes} is too large to simulate for every trial"
        if self.quick is None:
            return f"each candidate simulated {describe_checks(self.problem, refusals)}; {large}"
        if not (kinds := kinds_run(self.quick, refusals)):
            used = self._fallback or self.quick
            return f"each candidate simulated at {used.shapes}, {describe_checks(used, refusals)}"
        text = f"each schedule simulated at {self.quick.shapes}"
        checks = describe_checks(self.quick, refusals)
        if 0 < (brief := len(set(kinds_for(self.quick)[:BRIEF_KINDS]).intersection(kinds))) < len(kinds):
            checks += f" (the first {brief} of these for one that was slower than an earlier one)"
        if self.full and self.problem.has_data and not self._has_skipped_full:
            whole = describe_checks(self.full, refusals)
            return f"{text}, {checks}; {large}, so the best was run at that size {whole}"
        if self.middle and kinds_run(self.middle, refusals):
            text += f" (the best at {self.middle.shapes})"
        return f"{text}, {checks}; {large}, and was only profiled"

    def check(self, candidate: Candidate, leads: bool, run: RunTrial) -> Outcome:
        """Run the checks that a candidate needs. `leads` is whether it may be the fastest so far."""
        kernel = candidate.kernel
        if fault := self.tunable.fault_at_full_size(kernel):
            return Outcome(fault)
        if not leads and not candidate.needs_space:
            outcome = self._check_on(self.brief, kernel, run)
            if not outcome.status.startswith(UNCHECKED):
                return replace(outcome, is_partly_checked=outcome.status == OK)
        outcome = self._check_on(self.quick, kernel, run)
        if outcome.status.startswith(UNCHECKED):
            return self._check_on(self._fallback, kernel, run)
        if outcome.status != OK:
            return outcome
        # Passes of the user's own may be wrong in ways that only the full size shows.
        if self.full and (candidate.needs_space or self.problem.has_data):
            if self._is_quick_in_full(kernel):
                return run(kernel, self.full)
            self._has_skipped_full = True
        further = self._check_on(self.middle, kernel, run)
        return outcome if further.status.startswith(UNCHECKED) else further

    def _is_quick_in_full(self, kernel: Kernel) -> bool:
        """Sampling saves little where loops follow data, and is impossible where blocks share results."""
        oracle = self.problem.oracle
        if any(isinstance(node, ir.Iterate | ir.RaggedReduce) for node in ir.all_nodes(oracle.body)):
            return False
        if oracle.work <= THOROUGH_CHECK[0] or not isinstance(kernel, IRKernel):
            return True
        return sim.can_sample(kernel.functions, oracle.sizes)

    def _check_on(self, problem: Problem | None, kernel: Kernel, run: RunTrial) -> Outcome:
        """Apply the kernel's steps and passes to a problem, which may be smaller, and check the result."""
        if problem is None:
            return Outcome(f"{UNCHECKED}: it is too large to simulate, and does not trace at a smaller size")
        if problem.oracle is not self.problem.oracle:
            try:
                kernel = self.job.run_phase("lowering", partial(self.tunable.resized, kernel, problem.oracle))
            except Error as error:
                reason = f"it is too large to simulate, and at a smaller size {error.reason}"
                return Outcome(f"{UNCHECKED}: {reason}")
        return run(kernel, problem)
