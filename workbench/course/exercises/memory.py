"""Lessons 3 to 5: coalescing and vectors in global memory, and banks in shared memory."""

import numpy as np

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


def _pad_halves(attempt: Attempt) -> str:
    layout = next(iter(attempt.staged("shared").values()), None)
    if layout is None or layout.swizzle:
        return 'Stage the tile with a pad, and no swizzle: stage("A", "shared", at="bj", width=1, pad=...).'
    if layout.pad % 2 or not layout.pad:
        return (
            f"The pad takes {2 * layout.pad} bytes, and a bank's word has 4. "
            "How many elements shift each row by one whole bank?"
        )
    if layout.pad % 4 == 0:
        return f"The pad takes {layout.pad // 2} words, so a column misses some banks. Make it an odd number."
    return "Keep the threads as tiled() has them, and fill the tile with width=1."


def _tile_size(attempt: Attempt) -> str:
    layouts = attempt.staged("shared").values()
    if not layouts:
        return 'Keep the tile in shared memory: stage("A", "shared", at="bj", width=1).'
    if any(layout.pad for layout in layouts):
        other_cure = "" if any(layout.swizzle for layout in layouts) else " The lesson has another cure."
        return f"Any pad takes room, so leave it out.{other_cure}"
    return 'Stage one whole tile of 32 × 32 elements, at="bj".'


def _swizzle(attempt: Attempt) -> str:
    layout = next(iter(attempt.staged("shared").values()))
    if not layout.swizzle:
        return "A line of the tile still lies all in one bank. A swizzle cures that and takes no room."
    if layout.swizzle > 1:
        return (
            f"Groups of {layout.swizzle} elements change places, so {layout.swizzle} threads still meet in "
            "each bank. Use smaller groups."
        )
    return "Keep the threads as tiled() has them, and fill the tile with width=1."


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
    "5.1": Exercise(
        schedules(np.transpose, spec((128, 128), "float16")),
        [
            counts.sectors.at_most(2048, 'Keep the tile: stage("A", "shared", at="bj", width=1, pad=...).'),
            counts.conflicts.at_most(0, _pad_halves),
        ],
    ),
    "5.2": Exercise(
        schedules(np.transpose, floats(128, 128)),
        [
            counts.shared_bytes.exactly(4096, _tile_size),
            counts.sectors.at_most(4096, hints.coalesce),
            counts.conflicts.at_most(0, _swizzle),
        ],
    ),
}
