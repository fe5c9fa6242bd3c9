"""Lesson 16: atomics, trees and shuffles in the learner's own CUDA."""

import numpy as np

from workbench.course import counts, cuda_hints
from workbench.course.attempts import CudaAttempt
from workbench.course.cuda_hints import WRONG_RESULT, FailedRun
from workbench.course.cuda_tasks import CudaTask, blank, exact_numbers
from workbench.course.marking import Exercise, condition
from workbench.targets import WARP

# A tree takes at most 21 reads, and adding up the warps' sums 32. The compiler may save a few of either.
_MOST_SHARED_READS = 48
_BRING_A_ZERO = "A thread past the end must not read the arrays. But it takes part in the sum, with a 0."
_WHOLE_WARP = (
    "Every thread of a warp must reach each shuffle. Keep the shuffles out of any `if` or loop that only "
    "some of them enter."
)
_WARP_PER_ROW = "Give each row a warp: its threads take every 32nd column, and then shuffle their maxima."


def is_shared_out(attempt: CudaAttempt) -> bool:
    """Whether the threads neither queue for an atomic each, nor leave one of them to add up shared memory."""
    reads = attempt.in_busiest_thread(("shared", "load")) // counts.ELEMENT_BYTES
    # A warp may add its sum to the block's, and a block its own to the result.
    most_atomics = counts.warps.of(attempt) + counts.blocks.of(attempt)
    return reads <= _MOST_SHARED_READS and counts.atomics.of(attempt) <= most_atomics


def _dot(X: np.ndarray, Y: np.ndarray, total: np.ndarray) -> None:
    total += X @ Y


def _row_max(X: np.ndarray, M: np.ndarray) -> None:
    M[:] = X.max(axis=1)


def _dot_arrays(n: int) -> tuple[np.ndarray, ...]:
    X, Y = exact_numbers(2, n, high=20)
    return X, Y, np.zeros(1, np.float32)


def _race_on_the_total(run: FailedRun) -> str:
    if run.is_in_shared_memory:
        return ""
    return "All blocks add to one total, which starts at 0. Touch it only with atomicAdd."


def _wrong_sum(run: FailedRun) -> str:
    if not run.is_first:
        return f"{_BRING_A_ZERO} Check too that the grid is rounded up."
    return "Each product must count once. Go down to 1 apart, and let only thread 0 add the block's sum."


def _fewer_atomics(attempt: CudaAttempt) -> str:
    if attempt.in_all_threads(("shared", "atomic")):
        return "Atomics on shared memory queue up too. Add up the block's products with a tree, or shuffles."
    if counts.atomics.of(attempt) > counts.warps.of(attempt):
        return "First add up each block's products in shared memory. Then one thread adds that to the total."
    return "Let each atomic stand for 256 products or more: add up a whole block of 256 threads first."


def _wrong_maximum(run: FailedRun) -> str:
    if run.kernel.block[0] > WARP and run.kernel.grid[0] == run.sizes[0]:
        return f"A shuffle reaches only the 32 threads of one warp. {_WARP_PER_ROW}"
    if run.is_first:
        return (
            "Shuffle 16, 8, 4, 2 and 1 apart, keep the larger with fmaxf, and let the warp's thread 0 store."
        )
    return "Some rows are all negative, or shorter than a warp. Start each thread's maximum at -INFINITY."


def _rows_of_both_signs(rows: int, cols: int) -> tuple[np.ndarray, ...]:
    """At awkward sizes every third row is far below 0, which a maximum that starts higher gets wrong."""
    X = exact_numbers(rows, cols)
    X[::3] *= -(2**40) if cols % 32 else 1
    return X, blank(rows)


_DOT = CudaTask(
    "const float* X, const float* Y, float* total, int n",
    _dot_arrays,
    _dot,
    [(2048,), (1003,), (1,), (16384,)],
    {
        "race": _race_on_the_total,
        "out of bounds": lambda run: "" if run.is_in_shared_memory else _BRING_A_ZERO,
        "uninitialized": lambda run: "" if run.is_first else _BRING_A_ZERO,
        "divergent warp": _WHOLE_WARP,
        WRONG_RESULT: _wrong_sum,
    },
)
_ROW_MAX = CudaTask(
    "const float* X, float* M, int rows, int cols",
    _rows_of_both_signs,
    _row_max,
    [(32, 128), (37, 70), (5, 3), (64, 256)],
    {
        "divergent warp": _WHOLE_WARP,
        "race": f"Only one thread may store a row's result. {_WARP_PER_ROW}",
        "never written": "Every row needs its warp. With a block for each row, the grid is `rows`.",
        WRONG_RESULT: _wrong_maximum,
    },
)

EXERCISES = {
    "16.1": Exercise(
        _DOT,
        [
            counts.atomics.at_most(64, _fewer_atomics),
            counts.reads_per_thread.at_most(64, "Spread the products over more threads and blocks."),
            condition(
                "The block's threads add up together",
                is_shared_out,
                "One thread adds up the block while the others wait. Halve the sums in rounds, as a tree.",
            ),
            counts.sectors.at_most(
                4160, lambda attempt: cuda_hints.coalesce(attempt, "Give them neighbouring elements.")
            ),
            counts.conflicts.at_most(
                0,
                lambda attempt: cuda_hints.conflicts(
                    attempt, "Let the first half of the threads add the second half's sums to their own."
                ),
            ),
        ],
    ),
    "16.2": Exercise(
        _ROW_MAX,
        [
            # Both leave room for one more load, with which a thread may start its maximum.
            counts.reads_per_thread.at_most(9, _WARP_PER_ROW),
            counts.sectors.at_most(
                2368, lambda attempt: cuda_hints.coalesce(attempt, "Let each take every 32nd column.")
            ),
            counts.shared_bytes.at_most(0, "A warp needs no shared memory: use __shfl_down_sync."),
            counts.atomics.at_most(0, "A row has only one warp, so its thread 0 can store the result."),
        ],
    ),
}
