"""Lesson 17: races between a block's warps, within a warp, and between blocks."""

import numpy as np

from workbench.course import counts
from workbench.course.attempts import CudaAttempt
from workbench.course.cuda_hints import WRONG_RESULT, FailedRun
from workbench.course.cuda_tasks import CudaTask, blank, exact_numbers
from workbench.course.marking import Exercise, condition

_ROWS, _WIDTH = 4, 64  # of the matrix that 17.1 counts
_KEEP_THE_TILE = "Keep one block, and each row's way through the tile. Change only the barriers."
_TWO_LAUNCHES = (
    "A barrier holds only its own block. Split the kernel in two, and return both from launch, in a list: "
    "build(..., name=...) picks one."
)


def _mirror(X: np.ndarray, Y: np.ndarray) -> None:
    Y[:] = X[:, ::-1]


def _running_sums(X: np.ndarray, Y: np.ndarray) -> None:
    Y[:] = X.cumsum(axis=1)


def _below_the_top(X: np.ndarray, top: np.ndarray, Y: np.ndarray) -> None:
    top[:] = X.max()
    Y[:] = top - X


def _ending_on_the_largest(n: int) -> tuple[np.ndarray, ...]:
    """At awkward sizes the largest element is the last, which a launch that stops short misses."""
    X = exact_numbers(n, dtype=np.int32)
    if n % 256:
        X[-1] = X.max() + 1
    return X, np.zeros(1, np.int32), blank(n, dtype=np.int32)


def _passes_through_the_tile(attempt: CudaAttempt) -> bool:
    """Whether the first block's threads fetch every element from a cell that another thread filled."""
    writers, fetched = dict[tuple[str, int], int](), 0
    for event in (event for event in attempt.events() if event.scope == "shared"):
        for first, thread in zip(event.offsets, event.threads):
            for cell in range(first, first + event.lanes):
                if event.kind == "store":
                    writers[event.buffer, cell] = thread
                else:
                    fetched += int(writers.get((event.buffer, cell), thread) != thread)
    return fetched >= _ROWS * _WIDTH


def _part_the_warp(run: FailedRun) -> str:
    fault = run.fault
    if not run.is_in_shared_memory:
        return ""
    if fault.line == fault.other_line:
        return (
            f"Line {fault.line} both reads and writes the sums, and its threads need not do so in step. "
            "Read into a variable, wait with __syncwarp(), and then add."
        )
    return (
        f"A thread can reach line {fault.line} while another has yet to do line {fault.other_line}. "
        "Put __syncwarp() between the two, outside any `if`."
    )


def _race_on_the_top(run: FailedRun) -> str:
    if run.is_in_shared_memory:
        return ""
    if " updates " in run.fault.reason:  # an atomic, which races only with a plain access
        if run.fault.line == run.fault.other_line:
            return "While other threads update `top`, even reading it is a race. Leave the test to atomicMax."
        return _TWO_LAUNCHES
    return (
        "Many threads update the largest value. Reading it and then writing it is two steps: use atomicMax."
    )


EXERCISES = {
    "17.1": Exercise(
        CudaTask(
            "const float* X, float* Y, int rows",
            lambda rows: (exact_numbers(rows, _WIDTH), blank(rows, _WIDTH)),
            _mirror,
            [(2,), (1,), (7,), (_ROWS,)],
            {WRONG_RESULT: _KEEP_THE_TILE, "never written": _KEEP_THE_TILE},
        ),
        [
            condition(
                "One block passes every row through its tile", _passes_through_the_tile, _KEEP_THE_TILE
            ),
            counts.barriers.at_most(2 * _ROWS, "Two for each row are enough."),
        ],
    ),
    "17.2": Exercise(
        CudaTask(
            "const float* X, float* Y, int rows",
            lambda rows: (exact_numbers(rows, 32), blank(rows, 32)),
            _running_sums,
            [(8,), (1,), (37,), (64,)],
            {
                "race": _part_the_warp,
                "divergent warp": "All 32 threads must reach __syncwarp(), so keep it outside any `if`.",
                WRONG_RESULT: "In each round, add the sum from `apart` places before, or else 0.",
            },
        ),
        [
            counts.reads_per_thread.at_most(1, "Let each thread load one element, and pass the sums on."),
            counts.barriers.at_most(0, "A row has only one warp, so __syncwarp() will do, and costs less."),
        ],
    ),
    "17.3": Exercise(
        CudaTask(
            "const int* X, int* top, int* Y, int n",
            _ending_on_the_largest,
            _below_the_top,
            [(1024,), (777,), (1,), (16384,)],
            {
                "race": _race_on_the_top,
                "never finishes": _TWO_LAUNCHES,
                "never written": "Return both kernels in a list: first the one for `top`, then that for Y.",
                WRONG_RESULT: (
                    "`top` must be final before a thread subtracts. Find it in a first launch, with an "
                    "atomicMax that every element reaches."
                ),
            },
        ),
        [
            counts.reads_per_thread.at_most(8, "Keep a thread for each element. " + _TWO_LAUNCHES),
            counts.launches.exactly(2, "Use two launches: one finds the largest, and one subtracts."),
        ],
    ),
}
