"""Lessons 1 and 2: a first program, and spreading it over threads."""

import numpy as np

from workbench.course import counts, hints
from workbench.course.attempts import Attempt
from workbench.course.marking import Exercise
from workbench.course.verifiers import computes, floats, schedules

_VECTOR = floats(4096)


def _four_each(attempt: Attempt) -> str:
    loops = attempt.serial_loops()
    if loops and (len(loops) > 1 or attempt.vector or not attempt.bound_to("blockIdx.x")):
        return hints.bind_loop(attempt, loops[0])
    loop = attempt.vector or loops[0]
    return f'The loop "{loop.label}" gives a thread {loop.extent} elements. Split off 4.'


def _one_vector(attempt: Attempt) -> str:
    return hints.widen(
        attempt,
        "The lanes are not neighbours in memory. Split them off first, as the inner loop: "
        'split("i", 4, into=("i", "lane")).',
    )


def _larger_blocks(attempt: Attempt) -> str:
    return f"Blocks of {attempt.block_size} are too small. 100,000 is 32 * 5 * 5 * 5 * 5 * 5."


def _warps_across_rows(attempt: Attempt) -> str:
    if attempt.took("fuse"):
        return hints.fill_warps(attempt, 512 * 33)
    return (
        "A row of 33 does not fill whole warps, however it is split. "
        'Make one long loop with s.fuse("i", "j", into="pixel"), then split that.'
    )


EXERCISES = {
    "1.1": Exercise(
        computes(
            lambda x, y: (x - y) ** 2,
            _VECTOR,
            _VECTOR,
            mistakes={
                "Nothing is squared yet. A program takes NumPy's operators, ** among them.": np.subtract,
                "Only Y is squared, as ** comes before -. Put the difference in brackets.": (
                    lambda x, y: x - y**2
                ),
                "That is the difference of the squares. Subtract first.": lambda x, y: x**2 - y**2,
                "That doubles the difference. A power is **, with two stars.": lambda x, y: (x - y) * 2,
            },
            hint="Write the task's formula as you would in NumPy, with X for x and Y for y.",
        ),
        [counts.launches.at_most(1, "One formula is enough. Hand in the program itself.")],
    ),
    "1.2": Exercise(
        schedules(lambda a, x, y: a * x + y, 2.0, _VECTOR, _VECTOR),
        [
            counts.results_per_thread.at_most(4, _four_each),
            counts.access_bytes.exactly(16, _one_vector),
            counts.requests.at_most(128, lambda attempt: hints.fill_warps(attempt, 1024)),
        ],
    ),
    "2.1": Exercise(
        schedules(lambda x: x + 1, floats(100_000)),
        [
            counts.results_per_thread.at_most(1, hints.one_element_each),
            counts.warps.at_most(3125, lambda attempt: hints.fill_warps(attempt, 100_000)),
            counts.blocks.at_most(1000, _larger_blocks),
        ],
    ),
    "2.2": Exercise(
        schedules(lambda x: 2 * x, floats(512, 33)),
        [
            counts.results_per_thread.at_most(1, hints.one_element_each),
            counts.warps.at_most(528, _warps_across_rows),
        ],
    ),
}
