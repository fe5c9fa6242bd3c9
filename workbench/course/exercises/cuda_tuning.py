"""Lesson 18: the answer is CUDA with a search space, and every configuration of it must be right."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from workbench.api import HandwrittenCode
from workbench.course import counts, cuda_hints
from workbench.course.attempts import CudaAttempt
from workbench.course.cuda_hints import ROUND_UP, WRONG_RESULT, FailedRun
from workbench.course.cuda_tasks import CudaTask, Sizes, blank, exact_numbers
from workbench.course.exercises.cuda_reductions import is_shared_out
from workbench.course.exercises.spaces import points_of
from workbench.course.marking import Count, Exercise, WrongAnswer, condition
from workbench.course.verifiers import own_mistakes, wrong_kind
from workbench.runtime import HandwrittenKernel, resolve_target

_MOST_POINTS = 12  # of the learner's space: each is compiled, and run on every size

Attempts = Sequence[CudaAttempt]  # one for each configuration


@dataclass(frozen=True)
class _SpaceVerifier:
    """Verifies a pair of code and a space. The space takes the task's sizes after `knob`."""

    task: CudaTask

    def __call__(self, answer: Any) -> Attempts:
        match answer:
            case (HandwrittenCode() as code, space) if callable(space):
                code = replace(code, target=resolve_target("sim"))
                return [self._verify_at(sizes, code, space) for sizes in self.task.sizes][-1]
        hint = "Hand in your code and your space together in brackets, and call neither."
        raise wrong_kind(answer, "a pair of CUDA and a space", hint)

    def _verify_at(self, sizes: Sizes, code: HandwrittenCode, space: Callable[..., Any]) -> Attempts:
        attempts = []
        with own_mistakes("the space"):
            points = list(islice(points_of(lambda *given: space(*given, *sizes), code), _MOST_POINTS + 1))
        if len(points) > _MOST_POINTS:
            reason = f"the space has more than {_MOST_POINTS} configurations"
            raise WrongAnswer(reason, "Offer fewer choices here, as each is run on several sizes.")
        for point in points:
            knobs = ", ".join(f"{name} = {value}" for name, value in point.config.items())
            if point.error:
                raise self.task.explain_refusal(point.error, sizes, knobs)
            if isinstance(point.returned, HandwrittenKernel):
                attempts.append(self.task.verify([point.returned], sizes, knobs))
            elif point.returned is not None:
                reason = f"the space returns a {type(point.returned).__name__}, and no kernel"
                raise WrongAnswer(reason, "Return code.build(grid, block, defines=...).")
        if not attempts:
            raise WrongAnswer("the space gives no kernel", "Return code.build(grid, block, defines=...).")
        return attempts


def _in_the_worst(count: Count[Any]) -> Count[Attempts]:
    return Count(f"{count.label}, in its worst configuration", lambda attempts: max(map(count.of, attempts)))


def _choices(label: str, count: Count[Any]) -> Count[Attempts]:
    return Count(label, lambda attempts: len(set(map(count.of, attempts))))


def _coalesce(attempts: Attempts, cure: str) -> str:
    return cuda_hints.coalesce(max(attempts, key=counts.sectors.of), cure)


def _square(X: np.ndarray, Y: np.ndarray) -> None:
    Y[:] = X * X


def _row_sums(X: np.ndarray, S: np.ndarray) -> None:
    S[:] = X.sum(axis=1)


def _follow_the_knobs(run: FailedRun) -> str:
    cuda = run.kernel.entry.cuda
    if cuda and cuda.unused_defines:
        return f"The CUDA never uses {cuda.unused_defines[0]}. Write it wherever its number stands now."
    if not run.is_first:
        return f"Keep the guard on each element. {ROUND_UP}"
    return (
        "The kernel and the grid must agree on what one block takes. Has a number in either been left as it "
        "was, where a knob should be?"
    )


def _any_block_size(run: FailedRun) -> str:
    threads = run.kernel.block[0]
    if threads.bit_count() == 1:
        return ""
    return (
        f"Halving {threads} comes to an odd number, and then one sum has no partner. Start `apart` at a "
        "power of two, such as 512, and add only if the partner exists."
    )


def _has_odd_block(attempts: Attempts) -> bool:
    return any(attempt.block_size.bit_count() > 1 for attempt in attempts)


_SQUARE = CudaTask(
    "const float* X, float* Y, int n",
    lambda n: (exact_numbers(n, high=4000), blank(n)),
    _square,
    [(4096,), (1003,), (8192,)],
    {"never written": _follow_the_knobs, "race": _follow_the_knobs, "out of bounds": _follow_the_knobs},
)
_ROW_SUMS = CudaTask(
    "const float* X, float* S, int rows, int cols",
    lambda rows, cols: (exact_numbers(rows, cols), blank(rows)),
    _row_sums,
    [(4, 1024), (3, 77), (16, 1024)],
    {
        WRONG_RESULT: _any_block_size,
        "out of bounds": lambda run: (
            "Add only if the partner exists: t + apart < THREADS." if run.is_in_shared_memory else ""
        ),
    },
)

EXERCISES = {
    "18.1": Exercise(
        _SpaceVerifier(_SQUARE),
        [
            _choices("Amounts of work for a thread that it offers", counts.results_per_thread).at_least(
                3, "Give a knob three choices for a thread's elements, and pass it to the CUDA as a define."
            ),
            _choices("Block sizes that it offers", counts.threads).at_least(
                2, "Add a knob for the block's size. The grid must follow it, and the CUDA has blockDim.x."
            ),
            _in_the_worst(counts.sectors).at_most(
                2048, partial(_coalesce, cure="Let a thread's elements lie a whole block's width apart.")
            ),
        ],
    ),
    "18.2": Exercise(
        _SpaceVerifier(_ROW_SUMS),
        [
            condition(
                "It offers a block size that is no power of two",
                _has_odd_block,
                "Keep 96 among the choices, and mend the kernel.",
            ),
            _choices("Block sizes that it offers", counts.threads).at_least(3, "Offer three sizes or more."),
            _in_the_worst(counts.reads_per_thread).at_most(32, "Share each row among a warp or more."),
            condition(
                "The block's threads add up together",
                lambda attempts: all(map(is_shared_out, attempts)),
                "The threads take turns, or one adds up the block while the others wait. Keep the tree.",
            ),
        ],
    ),
}
