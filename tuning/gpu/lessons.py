"""What the lessons say about speed, measured. tests/course/test_claims.py does so for predictions.

A claim that does not hold is a result and no failure: the lesson or the cost model should then change.
"""

import tempfile
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from io import StringIO
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from workbench.api import Schedule
from workbench.runtime import resolve_target, time_interleaved


def falls(times, by=1.02):
    return all(before > by * after for before, after in pairwise(times))


def are_level(times):
    return max(times) < 1.15 * min(times)


class Claim(NamedTuple):
    lesson: int
    words: str
    holds: Callable  # of the kernels' times
    kernels: Callable  # from the lesson, once it has run: schedules or kernels
    arguments: Callable = lambda lesson: lesson.args  # by default, those of its widget
    is_for_hopper: bool = False

    @property
    def case(self):
        """Hopper's claims run apart, as other cards cannot run them, and a hang would lose the others."""
        return f"lesson {self.lesson}" + ", Hopper" * self.is_for_hopper


def named(*names):
    return lambda lesson: [getattr(lesson, name) for name in names]


def moved(knob, values, **setting):
    """The widget's kernels, as one control takes these values."""
    return lambda lesson: [lesson.kernel(**{knob: value}, **setting) for value in values]


def as_built(lesson):
    """The kernels have arguments of their own, for which random ones will do."""
    return ()


CLAIMS = (
    Claim(3, "eight times as many sectors move", falls, named("down_columns", "along_rows"), as_built),
    Claim(3, "At 2, half the bytes go unused, and yet the time stays", are_level, moved("chunk", (1, 2))),
    Claim(3, "From 4 on they cannot, and the time climbs", falls, moved("chunk", (16, 8, 4, 2))),
    Claim(
        4,
        "The same sectors move, in a quarter of the requests",
        falls,
        lambda lesson: [lesson.vectors(lesson.plain, "i", lanes) for lanes in (1, 4)],
        as_built,
    ),
    Claim(4, "why is that worse than four?", falls, moved("lanes", (8, 4))),
    Claim(5, "Staging alone swaps one waste for another", are_level, named("direct", "staged"), as_built),
    Claim(5, "With the pad, both are gone", falls, named("staged", "padded"), as_built),
    Claim(5, "Only the tallest stack shows in the time", are_level, moved("pad", (1, 2, 4, 8, 16))),
    Claim(
        6,
        "But then a warp reads down a column",
        falls,
        lambda lesson: [lesson.thread_per_row(lesson.plain), lesson.together],
        as_built,
    ),
    Claim(6, "That is fusion: one launch", falls, named("separate", "fused"), as_built),
    Claim(6, "The time hardly changes", are_level, named("fused", "kept"), as_built),
    Claim(8, "in about twice the time", partial(falls, by=1.5), moved("index_bits", (64, 32))),
    Claim(8, "Where do more blocks stop helping?", falls, moved("blocks", (8, 33, 132, 528))),
    Claim(8, "each thread has one element, and it is slower again", falls, moved("blocks", (65536, 1056))),
    Claim(
        9,
        "Is computing `exp` three times dearer than a trip to global memory?",
        falls,
        moved("E", ("own launch", "inline"), P="inline"),
    ),
    Claim(
        10, "Occupancy fell, and yet the kernel got faster", falls, lambda ten: ten.steps.values(), as_built
    ),
    Claim(10, "A swizzle removes the bank conflicts", falls, lambda ten: ten.more_steps.values(), as_built),
    Claim(
        10,
        "Occupancy rises, and yet the kernel is slower",
        falls,
        lambda ten: [ten.kernel(each=2), ten.kernel()],
    ),
    Claim(10, "At 4 and at 8 the times are close", are_level, moved("each", (4, 8), tile=128)),
    Claim(10, "That costs far more than the reuse gains", falls, moved("each", (16, 8), tile=128)),
    Claim(
        10,
        "takes the bottleneck off shared memory",
        falls,
        lambda ten: [list(ten.more_steps.values())[-1], next(iter(ten.hopper.values()))],
        as_built,
        is_for_hopper=True,
    ),
    Claim(15, "Counts show waste", falls, named("direct", "tiled", "padded", "coarse")),
    Claim(15, "Where does the gain stop?", are_level, moved("rows", (8, 4), pad=1)),
    Claim(16, "The cheapest way to combine", falls, named("atomic", "tree", "shuffles", "coarse")),
    Claim(16, "The time falls, and then rises again", falls, moved("elements_each", (4096, 32))),
    Claim(16, "so why is it slower?", falls, lambda sums: [sums.kernel(threads=32), sums.kernel()]),
    Claim(
        19,
        "The block is slower until its threads take four items",
        falls,
        lambda scans: list(scans.steps.values())[2:],
        as_built,
    ),
    Claim(19, "The time falls by more than half", partial(falls, by=2), moved("look_back", (False, True))),
    Claim(20, "each thread of a warp has a bank to itself", falls, named("direct", "private", "copied")),
    Claim(20, "for the sake of 256 updates", falls, moved("turns", (1, 32), copies=32)),
    Claim(
        20, "Each block has plenty to do, so why is it slower?", falls, moved("turns", (2048, 32), copies=32)
    ),
    Claim(21, "only the traffic has changed", falls, lambda last: last.steps.values()),
    Claim(21, "Raise rows to 32", falls, lambda last: [last.kernel(), last.kernel(rows=32)]),
    Claim(21, "rescaled four times as often", falls, lambda last: [last.kernel(keys=16), last.kernel()]),
    Claim(21, "The compiler solves the mask's condition", falls, lambda last: last.masked.values()),
)


def cases(small):
    return {claim.case: partial(run, claim.case) for claim in CLAIMS}


def run(case):
    from tests.course.test_claims import Lesson

    claims = [claim for claim in CLAIMS if claim.case == case]
    if claims[0].is_for_hopper and not resolve_target("cuda").has_wgmma:
        return {"skipped": 1}
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(StringIO()):
        lesson = Lesson(claims[0].lesson, Path(folder))
        return {"claims": [measured(claim, lesson) for claim in claims]}


def measured(claim, lesson):
    args = claim.arguments(lesson)
    kernels = [x.build("cuda") if isinstance(x, Schedule) else x.on("cuda") for x in claim.kernels(lesson)]
    timings = time_interleaved({n: kernel.prepare(*args) for n, kernel in enumerate(kernels)}, min_runs=10)
    times = [round(timing.time_ms, 5) for timing in timings.values()]
    predicted = [round(kernel.predict(*args).predicted_ms, 5) for kernel in kernels]
    return {"words": claim.words, "holds": claim.holds(times), "ms": times, "predicted_ms": predicted}
