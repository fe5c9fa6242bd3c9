"""Lessons 3 and 4: coalescing and vectors."""

from __future__ import annotations

from workbench.course import counts, hints
from workbench.course.attempts import Attempt
from workbench.course.marking import Exercise
from workbench.course.verifiers import floats, schedules
from workbench.frontend import spec


def _eight_each(attempt: Attempt) -> str:
    threads, results = attempt.block_size, counts.results_per_thread.of(attempt)
    if (loops := attempt.serial_loops()) and 1 in (counts.blocks.of(attempt), threads):
        return hints.bind_loop(attempt, loops[-1 if threads == 1 else 0])
    return (
        f"A block has {threads} threads, and each computes {results}. A split's number is the length of its "
        f"inner loop. How many threads share {threads * results:,} elements, at eight each?"
    )


def _widen_halves(attempt: Attempt) -> str:
    return hints.widen(attempt, "The lanes are not neighbours. Vectorize the inner loop of the first split.")


def _widen_rows(attempt: Attempt) -> str:
    if attempt.took("fuse"):
        tip = 'The lanes are not neighbours. Fuse "i" and "j" in that order, and split the lanes off first.'
        return hints.widen(attempt, tip)
    return (
        "Every other row starts off a 16-byte boundary. But rows lie end to end: "
        'fuse "i" and "j" before you split off the lanes.'
    )


EXERCISES = {
    "3.1": Exercise(
        schedules(lambda x, bias: x + bias[:, None], floats(64, 256), floats(64)),
        [counts.sectors.at_most(4608, hints.coalesce)],
    ),
    "3.2": Exercise(
        schedules(lambda x: x + 1, floats(16384)),
        [
            counts.results_per_thread.exactly(8, _eight_each),
            counts.sectors.at_most(4096, hints.coalesce),
            counts.warps.at_most(64, lambda attempt: hints.fill_warps(attempt, 2048)),
        ],
    ),
    "4.1": Exercise(
        schedules(lambda x: 2 * x, spec(16384, "float16")),
        [
            counts.access_bytes.exactly(16, _widen_halves),
            counts.sectors.at_most(2048, hints.coalesce),
            counts.requests.at_most(128, lambda attempt: hints.fill_warps(attempt, 2048)),
        ],
    ),
    "4.2": Exercise(
        schedules(lambda x: 2 * x, floats(256, 30)),
        [counts.access_bytes.exactly(16, _widen_rows), counts.sectors.at_most(1920, hints.coalesce)],
    ),
}
