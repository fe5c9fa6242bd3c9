"""Checking a symbolic kernel at other sizes than the one that it is tuned at, as it will serve them too."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from workbench.errors import Error, SetupError
from workbench.search.measure.small_problems import QUICK_CHECK, RunTrial
from workbench.search.measure.workers import Job
from workbench.search.problems import Problem
from workbench.search.trials import FAULTS
from workbench.search.tunables.tunable import Tunable


class OtherSizes:
    """The problems of `Tunable.at_other_sizes`, each with one kind of test input and quick to simulate."""

    def __init__(self, job: Job, tunable: Tunable) -> None:
        self.job, target = job, job.problem.target
        self._checks: list[tuple[Tunable, Problem, bool]] = []  # the last says whether it was shrunk
        for other in tunable.at_other_sizes():
            with suppress(Error):  # the program may refuse these sizes, or have an empty result there
                whole = Problem.of(other, target).with_first_kinds(1)
                is_large = target.simulated and whole.oracle.work > QUICK_CHECK[0]
                if problem := whole.shrunk(other, *QUICK_CHECK) if is_large else whole:
                    self._checks.append((other, problem, is_large))

    def __iter__(self) -> Iterator[Problem]:
        return (problem for _, problem, _ in self._checks)

    def describe(self) -> str:
        """The end of `result.checked`."""
        shapes = " and at ".join(problem.shapes for problem in self)
        return f"; those that could win also ran at {shapes}" if shapes else ""

    def fault_of(self, kernel: Any, run: RunTrial) -> str:
        """The status of the first run that goes wrong, or "" if none does."""
        for other, problem, is_shrunk in list(self._checks):
            try:
                resize = partial(other.resized, kernel, problem.oracle)
                tried: Any = self.job.run_phase("lowering", resize) if is_shrunk else kernel
                tried.variants.select(problem.oracle.sizes, frozenset())
            except Error:
                continue  # it is over a limit at these sizes, where a call would get another kernel
            try:
                status = run(tried, problem).status
            except SetupError:  # there is no room or time for these inputs, so `describe` must not list them
                self._checks = [check for check in self._checks if check[1] is not problem]
                continue
            if status.startswith(FAULTS):
                return f"{status.rstrip('.')}, at {problem.shapes}"
        return ""
