"""Lesson 15: tiles in shared memory, in the learner's own CUDA."""

from collections.abc import Callable

import numpy as np

from workbench.course import counts, cuda_hints
from workbench.course.attempts import CudaAttempt
from workbench.course.cuda_hints import WRONG_RESULT, FailedRun
from workbench.course.cuda_tasks import CudaTask, blank, exact_numbers
from workbench.course.marking import Exercise
from workbench.targets import WARP

_GUARDS = (
    "The load and the store each need a guard of their own, as a thread stores another element than it loads."
)
_THROUGH_A_TILE = "Go through a tile in shared memory, and let threadIdx.x run along a row on both sides."


def _rearranging(function: Callable[[np.ndarray], np.ndarray], if_wrong: str, if_missed: str) -> CudaTask:
    """A task whose result has the input's elements, with its rows as columns."""

    def formula(A: np.ndarray, T: np.ndarray) -> None:
        T[:] = function(A)

    def out_of_bounds(run: FailedRun) -> str:
        if run.is_in_shared_memory:
            return ""
        return (
            "A row of the input has cols elements, and one of the result has rows."
            if run.is_first
            else _GUARDS
        )

    def uninitialized(run: FailedRun) -> str:
        if not run.is_in_shared_memory:
            return ""
        return if_missed if run.is_first else _GUARDS

    return CudaTask(
        "const float* A, float* T, int rows, int cols",
        lambda rows, cols: (exact_numbers(rows, cols), blank(cols, rows)),
        formula,
        [(64, 128), (45, 70), (33, 1), (128, 128)],
        {
            "out of bounds": out_of_bounds,
            "uninitialized": uninitialized,
            "never written": lambda run: if_missed if run.is_first else f"{_GUARDS} And round the grid up.",
            WRONG_RESULT: lambda run: if_wrong if run.is_first else "",
        },
    )


def _coalesce(attempt: CudaAttempt) -> str:
    has_tile = attempt.profile.shared_bytes
    cure = "Let threadIdx.x run along a row there too, and turn inside the tile."
    return cuda_hints.coalesce(attempt, cure if has_tile else _THROUGH_A_TILE)


def _pad(attempt: CudaAttempt) -> str:
    if attempt.profile.launches[0].block[0] < WARP:
        return cuda_hints.conflicts(attempt, "It spans several rows. Make the tile and the block 32 wide.")
    return cuda_hints.conflicts(attempt, "Make the tile's rows an odd number of elements long.")


def _swizzle(attempt: CudaAttempt) -> str:
    return cuda_hints.conflicts(attempt, "Keep element (r, c) in tile[r][c ^ r], and fetch it from there.")


def _tile_size(attempt: CudaAttempt) -> str:
    if not attempt.profile.shared_bytes:
        return _THROUGH_A_TILE
    return "Declare the tile as 32 × 32 floats, with no pad."


_FOUR_EACH = (
    "A tile has 32 rows, and the block may have fewer. Let each thread take several, in the load and in the "
    "store: for (int y = threadIdx.y; y < 32; y += blockDim.y)."
)

EXERCISES = {
    "15.1": Exercise(
        _rearranging(
            np.rot90,
            if_wrong="Column c of A becomes row cols - 1 - c of T. Fill tile[y][x], and read tile[x][y].",
            if_missed="Each block must fill all of its tile, and store all of it. Check the grid's sizes.",
        ),
        [counts.sectors.at_most(4096, _coalesce), counts.conflicts.at_most(0, _pad)],
    ),
    "15.2": Exercise(
        _rearranging(
            np.transpose,
            if_wrong="Fetch each element from the cell that it was put in: swizzle both sides, or neither.",
            if_missed=_FOUR_EACH,
        ),
        [
            counts.threads.at_most(256, "Launch blocks of (32, 8) threads, and keep the tile 32 × 32."),
            counts.shared_bytes.exactly(4096, _tile_size),
            counts.results_per_thread.at_most(32, "Give each tile a block, and share it among its threads."),
            counts.sectors.at_most(4096, _coalesce),
            counts.conflicts.at_most(0, _swizzle),
        ],
    ),
}
