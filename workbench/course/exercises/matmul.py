"""Lesson 10: matmul."""

from typing import Any

import numpy as np

from workbench.course import counts
from workbench.course.attempts import Attempt
from workbench.course.marking import Exercise, condition
from workbench.course.verifiers import floats, schedules
from workbench.frontend import spec

_HALVES = spec((128, 128), "float16")


def _product(a: Any, b: Any) -> Any:
    return a.astype(np.float64) @ b.astype(np.float64)


def _larger_tiles(attempt: Attempt) -> str:
    blocks, results = counts.blocks.of(attempt), counts.results_per_thread.of(attempt)
    if blocks > 4:
        return (
            f"Each of the {blocks} blocks loads whole rows and columns. Raise `tile`, and `each` with it, "
            "since a block has (tile / each) ** 2 threads."
        )
    return (
        f"The tiles are large enough, but with {results} results each, a block has too few threads. "
        "Lower `each`."
    )


def _fewer_each(attempt: Attempt) -> str:
    return (
        f"{counts.results_per_thread.of(attempt):,} results and the values that feed them do not fit a "
        "thread's 255 registers. Lower `each`."
    )


def _more_each(attempt: Attempt) -> str:
    if len(attempt.staged("local")) < 3:
        return "Keep in_registers, so that a thread loads each value from shared memory once."
    return (
        f"A thread has {counts.results_per_thread.of(attempt)} results. With n × n of them, it loads "
        "2n values for n * n products: raise `each`."
    )


def _pad(attempt: Attempt) -> str:
    def conflicts(name: str) -> int:
        accesses = attempt.profile.accesses
        return sum(access.conflicts for access in accesses if access.buffer == f"{name}_shared")

    name = max(layouts := attempt.staged("shared"), key=conflicts)
    pad = layouts[name].pad
    start = f"With pad={pad}, which is {2 * pad} bytes, " if pad else "With no pad, "
    return (
        f"{start}the tile of {name} has {conflicts(name):,} conflicts. "
        "A fragment is loaded in rows of 16 bytes, "
        "so shift each row by just that much. `pad` counts elements, and a float16 has 2 bytes."
    )


def _both_shared(attempt: Attempt) -> bool:
    return all(buffer.name in attempt.staged("shared") for buffer in attempt.kernel.graph.inputs)


EXERCISES = {
    "10.1": Exercise(
        schedules(_product, floats(128, 128), floats(128, 128)),
        [
            condition("A and B go through shared memory", _both_shared, "Keep in_shared(...)."),
            counts.results_per_thread.at_most(128, _fewer_each),
            counts.sectors.at_most(10_240, _larger_tiles),
            counts.shared_requests.at_most(34_000, _more_each),
        ],
    ),
    "10.2": Exercise(
        schedules(_product, _HALVES, _HALVES),
        [
            condition(
                "It runs on tensor cores",
                lambda attempt: attempt.took("tensorize"),
                "Keep on_tensor_cores(...), and change only the pads.",
            ),
            condition(
                "It uses no swizzle",
                lambda attempt: not any(layout.swizzle for layout in attempt.staged("shared").values()),
                "A swizzle works, but this exercise is about the other cure. Replace it with a pad.",
            ),
            counts.conflicts.at_most(256, _pad),
        ],
    ),
}
