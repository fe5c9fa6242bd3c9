"""Lesson 11: the answer is a search space, which is marked by building and profiling its schedules."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from workbench import ir
from workbench.api import Program
from workbench.course import counts
from workbench.course.attempts import Attempt
from workbench.course.marking import Count, Exercise, condition
from workbench.course.verifiers import floats, own_mistakes, require_result, simulated_kernel, wrong_kind
from workbench.errors import Error
from workbench.kernels import transpose
from workbench.search.space.knobs import Knob, Space, SpacePoint, run_space
from workbench.search.space.labels import Label, Labels
from workbench.search.tunables.program import space_of_schedules

_MATRIX = floats(128, 128)
_MOST_POINTS = 200  # of the learner's space, which are built


def points_of(space: Space, base: Any) -> Iterator[SpacePoint]:
    """Every configuration, breadth first: those with fewer knobs off their first choice come earlier."""
    waiting = deque[Labels]([{}])
    while waiting:
        fixed = waiting.popleft()
        point = run_space(space, base, lambda knob: _chosen(knob, fixed))  # noqa: B023
        yield point
        earlier = dict(fixed)
        for name, knob in point.knobs.items():
            if name not in fixed:
                waiting += [earlier | {name: label} for label in knob.labels[1:_MOST_POINTS]]
                earlier[name] = point.labels[name]


def _chosen(knob: Knob, fixed: Labels) -> Label:
    return fixed.get(knob.name, knob.labels[0])


@dataclass(frozen=True)
class Survey:
    """A summary of a learner's search space. `best` has the fewest sectors, then the fewest conflicts."""

    knobs: dict[str, Knob]
    layouts: set[ir.Layout]  # of its tiles in shared memory
    best: Attempt


def _survey(answer: Any) -> Survey:
    """Build the schedules of a space, and verify the best of them."""
    if not callable(answer) or isinstance(answer, Program):
        raise wrong_kind(answer, "a space", "Hand in the function my_space, without calling it.")
    with own_mistakes("the space"):
        points = list(
            islice(points_of(space_of_schedules(answer), transpose.schedule(_MATRIX)), _MOST_POINTS)
        )
    attempts, refusals = [], [point.error for point in points if point.error]
    for point in (point for point in points if not point.error):
        try:
            attempts.append(Attempt(simulated_kernel(point.returned), [_MATRIX]))
        except Error as error:
            refusals.append(error)
    if not attempts:
        raise refusals[0]
    best = min(attempts, key=lambda attempt: (attempt.profile.sectors, attempt.profile.bank_conflicts))
    require_result(best.kernel, np.transpose, [_MATRIX], "Return a schedule that is made from `s`.")
    knobs = {name: knob for point in points for name, knob in point.knobs.items()}
    return Survey(
        knobs, {layout for attempt in attempts for layout in attempt.staged("shared").values()}, best
    )


def _add_a_knob(survey: Survey) -> str:
    if not survey.layouts:
        return 'Keep the tile in shared memory: stage("A", "shared", at="bj", width=1).'
    new = [knob for name, knob in survey.knobs.items() if name != "rows"]
    if single := [knob.name for knob in new if len(knob.labels) == 1]:
        return f'The knob "{single[0]}" has one choice, so there is nothing to search. Offer several.'
    (layout,) = survey.layouts
    if layout != ir.Layout():
        return "You have chosen the tile's layout yourself. Leave that to the search: make the number a knob."
    if new:
        return (
            f"The knob \"{new[-1].name}\" leaves the tile's layout as it is. Pass a knob as the stage's pad."
        )
    return "A tuner finds only what is in its space. Which option of stage cured conflicts in lesson 5?"


def _has_new_knob(survey: Survey) -> bool:
    return any(name != "rows" and len(knob.labels) > 1 for name, knob in survey.knobs.items())


def _offer_more(survey: Survey) -> str:
    if any(layout.swizzle for layout in survey.layouts):
        return (
            "Each layout on offer has conflicts. Offer swizzle=1 with no pad, or an odd pad with no swizzle."
        )
    pads = sorted({layout.pad for layout in survey.layouts})
    if any(pad % 2 for pad in pads):
        return "The pads will do. Keep the tile 32 wide, and fill it with width=1."
    return f"With pads of {', '.join(map(str, pads))}, a column misses some banks. Offer an odd one too."


def _in_the_best(count: Count[Attempt]) -> Count[Survey]:
    return Count(f"{count.label} in its best schedule", lambda survey: count.of(survey.best))


EXERCISES = {
    "11.1": Exercise(
        _survey,
        [
            Count[Survey](
                "Layouts of the tile that the space offers", lambda survey: len(survey.layouts)
            ).at_least(2, _add_a_knob),
            condition(
                "It has a new knob",
                _has_new_knob,
                'The layout follows "rows", so no search can set them apart. Give it a knob of its own.',
            ),
            _in_the_best(counts.sectors).at_most(4096, "Keep the threads as tiled(s, 32, ...) has them."),
            _in_the_best(counts.conflicts).at_most(0, _offer_more),
        ],
    )
}
