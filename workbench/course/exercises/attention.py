"""Lesson 21: attention."""

from collections.abc import Callable
from math import ceil
from typing import Any

import numpy as np

from workbench.course import counts
from workbench.course.attempts import Attempt
from workbench.course.marking import Count, Exercise, condition
from workbench.course.verifiers import KEEP_THE_PROGRAM, Verify, learners_kernel, require_result
from workbench.frontend import spec

_LENGTH, _WIDTH, _TILE = 256, 32, 64
_TILE_FLOPS = 2 * 2 * _TILE**2 * _WIDTH  # two products, of multiply-adds
_ARGS = (spec((_LENGTH, _WIDTH), "float16"),) * 3


def _attends(sees: Callable[[Any, Any], Any], hint: str) -> Verify:
    """A verifier for attention under a mask. `hint` is for a wrong result."""

    def formula(*arrays: Any) -> Any:
        q, k, v = (array.astype(np.float64) for array in arrays)
        scores = np.where(sees(*np.indices((_LENGTH, _LENGTH))), q @ k.T * _WIDTH**-0.5, -np.inf)
        weights = np.exp(scores - scores.max(axis=1, keepdims=True))
        return weights / weights.sum(axis=1, keepdims=True) @ v

    def verify(answer: object) -> Attempt:
        kernel = learners_kernel(answer)
        require_result(kernel, formula, _ARGS, hint)
        return Attempt(kernel, _ARGS)

    return verify


def _fuse_the_scores(attempt: Attempt) -> str:
    if not attempt.took("online"):
        return "O waits for M and L, which each need all the scores. Take one_pass first."
    return 'S has a launch of its own. Leave out stored_scores, and compute it at "step", as one_launch does.'


def _is_on_tensor_cores(attempt: Attempt) -> bool:
    return all(nest.tensorized for nest in attempt.state.nests.values() if nest.name in ("S", "O"))


def _tiles(attempt: Attempt) -> int:
    return ceil(attempt.profile.counted_work.tensor_flops / _TILE_FLOPS)


def _solvable_mask(attempt: Attempt) -> str:
    if _tiles(attempt) >= (_LENGTH // _TILE) ** 2:
        return "No tile is skipped. Say where j starts and ends, in two comparisons of integers joined by &."
    return "Only some of the masked tiles are skipped. Compare integers at both ends, with `keys` at most 64."


_one_launch = counts.launches.at_most(1, _fuse_the_scores)
_on_tensor_cores = condition(
    "Both products run on tensor cores",
    _is_on_tensor_cores,
    'O needs `results`, and S needs on_tensor_cores(s, "S", "i", "j", "d").',
)

EXERCISES = {
    "21.1": Exercise(
        _attends(lambda i, j: True, KEEP_THE_PROGRAM),
        [
            _one_launch,
            _on_tensor_cores,
            counts.shared_bytes.at_most(
                16384, "K and V have two tiles each in shared memory. Take fewer `keys`."
            ),
        ],
    ),
    "21.2": Exercise(
        _attends(
            lambda i, j: (j <= i) & (j > i - _TILE),
            "Query i sees the keys from i - 63 to i, and both of those too. Check each end of your mask.",
        ),
        [
            _one_launch,
            _on_tensor_cores,
            Count("Tiles of 64 × 64 scores that are computed", _tiles).at_most(7, _solvable_mask),
        ],
    ),
}
