"""Lessons 6, 9 and 13: reductions, fusion and remapping."""

from typing import Any

import numpy as np

from workbench.course import counts, hints
from workbench.course.attempts import Attempt
from workbench.course.marking import Exercise, condition
from workbench.course.verifiers import computes, floats, schedules
from workbench.schedule.state import State


def _threads_along_rows(attempt: Attempt) -> str:
    threads = attempt.bound_to("threadIdx.x")
    if threads and threads.is_reduction:
        return hints.coalesce(attempt)
    if threads:
        return (
            f'With threads on "{threads.label}", a warp reads down a column. '
            'Start again, and bind "i" to "blockIdx.x".'
        )
    if not attempt.bound_to("blockIdx.x"):
        return 'Give each row a block: bind "i" to "blockIdx.x".'
    return 'Each block has one thread. Have several share the loop over a row, as share(s, "k", ...) does.'


def _four_of_a_row(attempt: Attempt) -> str:
    if rows := [loop for loop in attempt.serial_loops() if not loop.is_reduction]:
        return hints.bind_loop(attempt, rows[0])
    return f"{attempt.block_size} threads share a row of 512. How many does it take, at four elements each?"


def _separately_launched(attempt: Attempt) -> list[str]:
    """The tensors, other than the output, that are neither inlined nor computed at a loop."""
    placed = {*attempt.state.attached, *(output.name for output in attempt.kernel.graph.outputs)}
    return [name for name in attempt.state.nests if name not in placed]


def _fuse_the_mean(attempt: Attempt) -> str:
    step = 'compute it inside Y\'s loop over rows, with compute_at("M", "Y.i").'
    if rows := attempt.bound_to("blockIdx.x", "M"):
        return (
            f'M has blocks of its own. Delete the line that binds "M.{rows.label}", and in its place {step}'
        )
    return f"M has a launch of its own, so {step}"


def _read_once(attempt: Attempt) -> str:
    name, at = attempt.kernel.graph.inputs[0].name, f'at="{attempt.kernel.graph.outputs[0].name}.i"'
    plain = State.plain(attempt.kernel.graph).nests
    if any(nest.reduction_axes and nest.name not in attempt.state.nests for nest in plain.values()):
        return "An inlined sum is done again for each element. Use compute_at in place of inline."
    if counts.blocks.of(attempt) == 1 and (loops := attempt.serial_loops()):
        return hints.bind_loop(attempt, loops[0])
    if name in attempt.staged("local") | attempt.staged("shared"):
        return f"Stage {name} once for each row, {at}, and deal out both loops over a row in the same way."
    return f'The sum and the result each read the row. Keep it in registers: stage("{name}", "local", {at}).'


def _smoothed_scores(x: Any, w: Any) -> Any:
    scores = np.exp(x * w)
    return scores[:-2] + scores[1:-1] + scores[2:]


def _at_blocks(attempt: Attempt) -> str:
    """The text of the step that computes E once in each block."""
    return f'compute_at("E", "{(attempt.bound_to("blockIdx.x") or attempt.loops()[0]).label}")'


def _place_the_rest(attempt: Attempt) -> str:
    if (name := next(iter(_separately_launched(attempt)), "E")) == "E":
        return f"E has a launch of its own. Have each block compute its part: {_at_blocks(attempt)}."
    return f'{name} has a launch of its own. It is read once, so inline("{name}") costs nothing.'


def _exp_once(attempt: Attempt) -> str:
    if "E" not in attempt.state.attached:
        return (
            f'Inlined, E is computed for each of three reads. Replace inline("E") with {_at_blocks(attempt)}.'
        )
    site = attempt.state.attached["E"].key[0]
    if site != attempt.loops()[0].label:
        return f'E is computed again for each "{site}". Use {_at_blocks(attempt)}.'
    return (
        f"Each of the {attempt.loops()[0].extent} blocks computes two elements of E again. Use larger ones."
    )


def _share_exp(attempt: Attempt) -> str:
    if "E" in attempt.state.nests and not attempt.bound_to("threadIdx.x", "E"):
        return 'One thread computes all of a block\'s E. Split "e", and bind its inner part to "threadIdx.x".'
    if loops := attempt.serial_loops():
        return hints.bind_loop(attempt, loops[0])
    return f'The block has {attempt.block_size} threads, and few of them work on E. Split "e" by that number.'


def _along_diagonals(a: Any, b: Any) -> Any:
    i, j = np.indices((32, 32))
    return a[i + j, j] * b[i + j, j]


def _rows_of_the_inputs(attempt: Attempt) -> str:
    threads = attempt.bound_to("threadIdx.x")
    if threads != attempt.loops()[-1]:
        return 'Bind the map\'s first loop to "blockIdx.x", and its second to "threadIdx.x".'
    return (
        "With this map, a block reads from several rows of A. "
        "Which row does iteration [i, j] read? Make that the map's first loop, and keep j as the second."
    )


def _lengths(x: Any, axis: int = 1, order: int = 2) -> Any:
    return np.linalg.norm(x.astype(np.float64), order, axis, keepdims=True)


def _fuse_the_lengths(attempt: Attempt) -> str:
    name = next(iter(_separately_launched(attempt)), "The sum")
    return f"{name} has a launch of its own. Use compute_at as in lesson 6, or hand in the program itself."


EXERCISES = {
    "6.1": Exercise(
        schedules(lambda x: x.max(axis=1), floats(64, 512)),
        [
            counts.sectors.at_most(4160, _threads_along_rows),
            counts.reads_per_thread.at_most(4, _four_of_a_row),
        ],
    ),
    "6.2": Exercise(
        schedules(lambda x: x - x.mean(axis=1, keepdims=True), floats(64, 512)),
        [
            counts.launches.at_most(1, _fuse_the_mean),
            counts.input_reads.at_most(1, _read_once),
            counts.sectors.at_most(8192, hints.coalesce),
        ],
    ),
    "9.1": Exercise(
        schedules(_smoothed_scores, floats(4098), floats(4098)),
        [
            counts.launches.at_most(1, _place_the_rest),
            counts.calls("exp").at_most(4200, _exp_once),
            counts.calls_per_thread("exp").at_most(2, _share_exp),
        ],
    ),
    "9.2": Exercise(
        schedules(_along_diagonals, floats(63, 32), floats(63, 32)),
        [
            condition(
                "The loops are remapped, and nothing is staged",
                lambda attempt: attempt.took("remap") and not attempt.took("stage"),
                "Keep the steps that the exercise starts with, and change only the map.",
            ),
            counts.sectors.at_most(1400, _rows_of_the_inputs),
        ],
    ),
    "13.1": Exercise(
        computes(
            lambda x: x / _lengths(x),
            floats(64, 1024),
            mistakes={
                "Nothing is scaled yet. The rows' lengths need a sum along each, with keepdims=True.": (
                    lambda x: x
                ),
                "That divides by the sum of the squares. A length is its np.sqrt.": (
                    lambda x: x / _lengths(x) ** 2
                ),
                "That scales the columns. Sum along each row: axis=1, or k in X[i, k].": (
                    lambda x: x / _lengths(x, axis=0)
                ),
                "That adds up the sizes. Square each element, and take the root of the sum.": (
                    lambda x: x / _lengths(x, order=1)
                ),
                "Those are the lengths. Now return a second tensor: each element over its row's length.": (
                    lambda x: _lengths(x)[:, 0]
                ),
            },
            hint="The rows' lengths are np.sqrt((X**2).sum(axis=1, keepdims=True)). Divide X by them.",
        ),
        [counts.launches.at_most(1, _fuse_the_lengths), counts.input_reads.at_most(1, _read_once)],
    ),
}
