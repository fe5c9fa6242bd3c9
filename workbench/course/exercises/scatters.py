"""Lesson 20: atomics and histograms."""

from math import ceil, prod
from typing import Any

import numpy as np

from workbench.course import counts
from workbench.course.attempts import Attempt
from workbench.course.marking import Count, Exercise
from workbench.course.verifiers import Verify, schedules
from workbench.frontend import spec
from workbench.targets import WARP

_PIXELS, _CELLS = 2**16, 256
_PRIVATE = 'Give each block a private copy: scatter("H", "shared", at="block").'

_histograms = schedules(lambda x: np.bincount(x, minlength=_CELLS), spec(_PIXELS, "uint8"))


def _on_pixels(pixels: Any) -> Verify:
    """A verifier that checks a histogram on random pixels, and counts it on these."""
    return lambda answer: Attempt(_histograms(answer).kernel, [pixels])


def _global_atomics(attempt: Attempt) -> int:
    return attempt.profile.atomics["global"].requests


def _contention(attempt: Attempt) -> int:
    return ceil(max(atomics.contention for atomics in attempt.profile.atomics.values()))


def _fewer_blocks(attempt: Attempt) -> str:
    if "shared" not in attempt.profile.atomics:
        return f"Every update is a global atomic. {_PRIVATE}"
    blocks, each = prod(attempt.profile.launches[-1].grid), _CELLS // WARP
    if _global_atomics(attempt) > blocks * each:
        return 'A block adds its copy to H more than once. Keep it for the whole block, with at="block".'
    return (
        f"Each of the {blocks} blocks adds its copy to H in {each} requests. Raise `turns`, for fewer blocks."
    )


def _more_copies(attempt: Attempt) -> str:
    if "shared" not in attempt.profile.atomics:
        return f"Every thread updates H[0] itself. {_PRIVATE}"
    return f"A warp's {WARP} threads are dealt out among the copies. How many `copies` leave four for each?"


_requests = Count("Requests for atomics on global memory", _global_atomics)

EXERCISES = {
    "20.1": Exercise(
        _on_pixels(np.arange(_PIXELS).astype(np.uint8)),
        [
            _requests.at_most(128, _fewer_blocks),
            counts.reads_per_thread.at_most(
                16, "A thread makes too many updates. Use more blocks or more threads, by lowering `turns`."
            ),
        ],
    ),
    "20.2": Exercise(
        _on_pixels(np.zeros(_PIXELS, np.uint8)),
        [
            Count("Threads of a warp on one address", _contention).at_most(4, _more_copies),
            counts.shared_bytes.at_most(8192, f"A copy takes {_CELLS} × 4 bytes. Use fewer `copies`."),
            counts.reads_per_thread.at_most(
                16, "Keep the blocks and the threads that the exercise starts with."
            ),
        ],
    ),
}
