"""Lesson 19: scans."""

from typing import Any

import numpy as np

from workbench.course import counts, hints
from workbench.course.attempts import Attempt
from workbench.course.marking import Count, Exercise, condition
from workbench.course.verifiers import computes, floats, schedules
from workbench.schedule.scans import ScanLoops, scan_loops, scans_in

_ROW = 16384  # the length of the row that blocks share


def _scan_loops(attempt: Attempt) -> ScanLoops:
    for nest in attempt.state.nests.values():
        if scans_in(nest.tensor.body):
            return scan_loops(nest, nest.domain())
    return ScanLoops([], [], [], [], [], [], [])


def _threads_across_columns(attempt: Attempt) -> str:
    if any(loop.axis == "threadIdx.x" for loop in _scan_loops(attempt).threads):
        return (
            'A warp reads down one column. Leave "i" serial, and give each column a thread: split "j", and '
            'bind its inner part to "threadIdx.x".'
        )
    return hints.coalesce(attempt)


def _a_column_each(attempt: Attempt) -> str:
    columns = {loop.var.name for loop in (*_scan_loops(attempt).outer, *_scan_loops(attempt).lines)}
    if loops := [loop for loop in attempt.serial_loops() if loop.label in columns]:
        return hints.bind_loop(attempt, loops[0])
    return (
        hints.one_element_each(attempt)
        if not attempt.vector
        else "A vector gives a thread several columns. Leave out vectorize."
    )


def _a_block_for_each_tile(attempt: Attempt) -> str:
    if not _scan_loops(attempt).tiles:
        return 'One block walks along the whole row. Bind "tile" to "blockIdx.x", so that blocks look back.'
    return "Each tile has its own block, but a thread has too many items. Use more threads and fewer items."


def _tiles(attempt: Attempt) -> int:
    names = {loop.var.name for loop in _scan_loops(attempt).tiles}
    return next((int(str(loop.extent)) for loop in attempt.loops() if loop.label in names), 1)


def _larger_tiles(attempt: Attempt) -> str:
    return f"A tile has {_ROW // _tiles(attempt)} elements: its threads times their items. Raise those."


def _restarting(x: Any, restarts: Any, first: Any = None) -> Any:
    """The running sums along rows. Where `restarts` holds they begin anew, from `first` or else from `x`."""
    sums, first = x.astype(np.float64), x if first is None else first
    sums[:, 0] = np.where(restarts[:, 0], first[:, 0], x[:, 0])
    for t in range(1, x.shape[1]):
        sums[:, t] = np.where(restarts[:, t], first[:, t], sums[:, t - 1] + x[:, t])
    return sums


def _has_a_scan(attempt: Attempt) -> bool:
    return any(scans_in(tensor.body) for tensor in attempt.kernel.graph.tensors)


EXERCISES = {
    "19.1": Exercise(
        schedules(lambda x: np.cumsum(x, axis=0, dtype=np.float64), floats(64, 512)),
        [
            counts.sectors.at_most(8192, _threads_across_columns),
            counts.reads_per_thread.at_most(64, _a_column_each),
        ],
    ),
    "19.2": Exercise(
        schedules(lambda x: np.cumsum(x, axis=1, dtype=np.float64), floats(1, _ROW)),
        [
            counts.reads_per_thread.at_most(4, _a_block_for_each_tile),
            Count("Tiles that have a block", _tiles).at_most(32, _larger_tiles),
        ],
    ),
    "19.3": Exercise(
        computes(
            lambda x, r: _restarting(x, r > 0),
            floats(8, 256),
            floats(8, 256),
            mistakes={
                "That never starts again. In h[t] = A[t] * h[t - 1] + B[t], which A[t] forgets the past?": (
                    lambda x, r: np.cumsum(x, axis=1)
                ),
                "That starts again where R is not positive. A is 0 to forget, and 1 to go on.": (
                    lambda x, r: _restarting(x, r <= 0)
                ),
                "That gives 0 where it starts again, and should give X there. B is X everywhere.": (
                    lambda x, r: _restarting(x, r > 0, 0 * x)
                ),
                "That is the first part of the pairs, the product of A. Return the second.": (
                    lambda x, r: np.cumprod(r <= 0, axis=1)
                ),
            },
            hint="Scan the pairs (A, X) with one_after_another, where A is 0 if R > 0 and 1 elsewhere.",
        ),
        [
            condition(
                "It is a scan", _has_a_scan, "A sum for each element repeats most of its work. Use wb.scan."
            )
        ],
    ),
}
