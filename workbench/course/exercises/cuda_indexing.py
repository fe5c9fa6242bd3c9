"""Lesson 14: indices, guards and grid-stride loops in the learner's own CUDA."""

import numpy as np

from workbench.course import counts, cuda_hints
from workbench.course.cuda_hints import ROUND_UP, WRONG_RESULT, FailedRun
from workbench.course.cuda_tasks import CudaTask, blank, exact_numbers
from workbench.course.marking import Exercise

_ROW_MAJOR = (
    "Element (row, col) of a matrix is number row * cols + col, and B has one number for each column."
)
_STRIDE = "Each round of the loop must step by the threads of the whole grid, gridDim.x * blockDim.x."


def _add_bias(X: np.ndarray, B: np.ndarray, Y: np.ndarray) -> None:
    Y[:] = X + B


def _reverse(X: np.ndarray, Y: np.ndarray) -> None:
    Y[:] = X[::-1]


def _guard_both(run: FailedRun) -> str:
    if run.is_first:
        return f"{_ROW_MAJOR} Check too that the grid is no larger than the matrix, or has a guard."
    return "The last blocks stick out past the matrix. Guard both ways: if (row < rows && col < cols)."


def _cover_the_matrix(run: FailedRun) -> str:
    if run.is_first:
        return "The grid's sizes come as (x, y). Each must cover the index that you take from that axis."
    return ROUND_UP


def _loop_over_the_rest(run: FailedRun) -> str:
    (n,) = run.sizes
    if n <= run.threads:
        return "Start at the thread's own number in the grid, and go on while i < n."
    return f"The grid has {run.threads:,} threads for {n:,} elements, so each needs a loop. {_STRIDE}"


_BIAS = CudaTask(
    "const float* X, const float* B, float* Y, int rows, int cols",
    lambda rows, cols: (exact_numbers(rows, cols), exact_numbers(cols), blank(rows, cols)),
    _add_bias,
    # No block is 1,100 threads long.
    [(64, 128), (77, 150), (70, 33), (1, 1), (3, 1100), (1100, 3), (96, 256)],
    {
        "out of bounds": _guard_both,
        "race": lambda run: _ROW_MAJOR if run.is_first else _guard_both(run),
        "never written": _cover_the_matrix,
        WRONG_RESULT: lambda run: _ROW_MAJOR if run.is_first else "",
    },
)
_REVERSE = CudaTask(
    "const float* X, float* Y, int n",
    lambda n: (exact_numbers(n), blank(n)),
    _reverse,
    [(2048,), (2503,), (100,), (1,), (20011,), (8192,)],  # 8 blocks have at most 8,192 threads
    {
        "never written": _loop_over_the_rest,
        "race": _STRIDE,
        "out of bounds": "An index runs from 0 to n - 1. Stop while i < n, and pair i with n - 1 - i.",
        WRONG_RESULT: lambda run: "Y[i] should be X[n - 1 - i]." if run.is_first else "",
    },
)

EXERCISES = {
    "14.1": Exercise(
        _BIAS,
        [
            counts.results_per_thread.at_most(1, "Give each element a thread of its own, with no loop."),
            counts.sectors.at_most(
                9216,
                lambda attempt: cuda_hints.coalesce(
                    attempt, "Take the column from the x axis and the row from y, in the launch too."
                ),
            ),
        ],
    ),
    "14.2": Exercise(
        _REVERSE,
        [
            counts.blocks.at_most(8, "Keep the grid at 8 blocks, and give each thread a loop."),
            counts.results_per_thread.at_most(
                4, f"Share the work evenly among 8 blocks of 256 threads or more. {_STRIDE}"
            ),
            counts.sectors.at_most(
                2048, lambda attempt: cuda_hints.coalesce(attempt, f"Start them side by side. {_STRIDE}")
            ),
        ],
    ),
}
