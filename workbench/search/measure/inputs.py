"""The inputs that candidates are checked on, with the results that they should give."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.runtime import Expected
from workbench.runtime.verify.checking import MAX_REPEATED_WORK
from workbench.runtime.verify.inputs import OWN_INPUTS
from workbench.search.problems import Problem
from workbench.wording import listed

MAX_WHOLE_WORK = 2**23  # loop iterations; a larger problem is simulated and checked only in samples
MAX_WHOLE_OUTPUT = 2**18  # elements; on a GPU, the reference computes only a sample of a larger output
SAMPLE_SIZES = (256, 2**14)  # the fewest and the most elements in a sample of the reference

Refusals = Mapping[str, frozenset[str]]  # the kinds of input that the program refused, by the problem's token


@dataclass(frozen=True)
class TestInput:
    """One set of arguments, such as "random inputs", with the reference's results for them."""

    name: str
    args: list[Any]
    expected: Expected


def kinds_for(problem: Problem) -> list[str]:
    """The names of the kinds of test input for a problem. Times are taken on the first."""
    return [*[OWN_INPUTS] * problem.has_data, *problem.oracle.test_inputs().kinds][: problem.most_kinds]


def make_test_input(problem: Problem, kind: str) -> TestInput | None:
    """Generate one kind of test input, or return None if it is not valid for the program."""
    oracle = problem.oracle
    sample = SAMPLE_SIZES[0] if samples_blocks(problem, kind) else sample_size(problem)
    if kind == OWN_INPUTS:
        generator = oracle.test_inputs()
        args = generator.arguments(next(iter(generator.kinds)), problem.args)
        return TestInput(kind, args, oracle.expect(args, sample=sample))
    case = oracle.test_case(kind, problem.args, sample=sample, seed=kinds_for(problem).index(kind))
    return TestInput(kind, *case) if case else None


def samples_blocks(problem: Problem, kind: str) -> bool:
    """Whether the simulator runs only some of the blocks on this kind of input."""
    limit = MAX_WHOLE_WORK if kind == kinds_for(problem)[0] else MAX_REPEATED_WORK
    return problem.target.simulated and problem.oracle.work > limit


def sample_size(problem: Problem) -> int | None:
    """How many elements of each output the reference gives for a run of all blocks, or None for all."""
    work, elements = problem.oracle.work, problem.result_elements
    if problem.target.simulated or not work or (work <= MAX_WHOLE_WORK and elements <= MAX_WHOLE_OUTPUT):
        return None
    size = int(np.clip(MAX_WHOLE_WORK * elements // work, *SAMPLE_SIZES))
    return size if size < elements else None


def kinds_run(problem: Problem, refusals: Refusals) -> list[str]:
    return [kind for kind in kinds_for(problem) if kind not in refusals.get(problem.token, ())]


def describe_checks(problem: Problem, refusals: Refusals) -> str:
    """Say on which inputs and elements results are compared. It is empty if no test input is valid."""
    if not (kinds := kinds_run(problem, refusals)):
        return ""
    sampled = [kind for kind in kinds if samples_blocks(problem, kind)]
    if (sample := sample_size(problem)) is not None:
        total = problem.result_elements
        return (
            f"on {listed(kinds)}: against the reference in about {sample:,} of {total:,} elements, ends and "
            "tile edges among them, and in all against the first kernel that passed"
        )
    whole = [kind for kind in kinds if kind not in sampled]
    coverage = {"every element": whole, "sampled blocks": sampled}
    parts = [f"in {where}, on {listed(names)}" for where, names in coverage.items() if names]
    return f"against {problem.oracle.source} {'; and '.join(parts)}"


def describe_in_place_checks(problem: Problem) -> str:
    """The same for a kernel in CUDA or PTX, which has one input."""
    compared = f"on copies of your arguments, and compared with {problem.oracle.source}"
    if problem.target.simulated:
        return f"each candidate simulated with every check {compared}"
    text = f"each candidate run between guard zones {compared} in every element"
    if problem.sanitizes:
        return (
            f"{text}; those that could win were also searched for races on the simulator, in sampled blocks"
        )
    return f"{text}; races were not looked for"
