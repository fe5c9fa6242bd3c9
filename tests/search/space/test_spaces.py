import itertools
import types

import numpy as np
import pytest

import workbench as wb
from workbench.search.space.knobs import configure
from workbench.search.space.search_space import KnobSearchSpace
from workbench.search.tunables.program import space_of_schedules

PLAIN = types.SimpleNamespace(graph=None)


def dependent(s, knob):
    tile = knob("tile", [2, 4, 8], default=4)
    knob("lanes", [lanes for lanes in (1, 2, 4, 8) if lanes <= tile])
    if knob("staged", [False, True]):
        knob("shape", [(1, 2), (2, 1)])
    return s


def test_missing_and_withdrawn_values_fall_back_to_the_default():
    assert configure(dependent, PLAIN).config == {"tile": 4, "lanes": 1, "staged": False}
    point = configure(dependent, PLAIN, {"tile": np.int64(2), "lanes": 8, "staged": True, "shape": (2, 1)})
    assert point.config == {"tile": 2, "lanes": 1, "staged": True, "shape": (2, 1)}
    assert point.knobs["lanes"].choices == (1, 2)
    assert configure(dependent, PLAIN, point.labels).config == point.config


def test_an_illegal_step_is_kept_with_the_knobs_before_it():
    def space(s, knob):
        raise wb.ScheduleError("split", str(knob("factor", [0])), "it is 0")

    point = configure(space, PLAIN)
    assert (point.config, point.returned, point.error.reason) == ({"factor": 0}, None, "it is 0")


def test_choices_that_print_alike_stay_apart():
    steps = [lambda s: s, lambda s: s]
    knob = configure(lambda s, knob: knob("step", steps)(s), PLAIN).knobs["step"]
    assert list(knob.by_label.values()) == steps
    assert knob.find(steps[1]) != knob.find(steps[0])


def test_a_tree_of_knobs_is_walked_once_and_then_exhausted():
    search_space, rng, seen = KnobSearchSpace(dependent, PLAIN), np.random.default_rng(0), []
    while not search_space.exhausted:
        seen.append(str(search_space.run(search_space.choose_unseen(rng)).labels))
    assert len(seen) == len(set(seen)) == (2 + 3 + 4) * 3


@pytest.mark.parametrize(
    ("space", "cause"),
    [
        ({"x": [1]}, "not a function"),
        (lambda s: s, "not a function of `s` and `knob`"),
        (lambda s, knob: None, "returned NoneType"),
        (lambda s, knob: knob("x", 4), "not a list"),
        (lambda s, knob: knob("x", [1], default=2), "not among its choices"),
        (lambda s, knob: knob("x", itertools.count()), "more than 100000 choices"),
        (lambda s, knob: knob("x", range(10**30)), "goes beyond"),
        (lambda s, knob: knob("x", np.array(3)), "not a list"),
        (lambda s, knob: (knob("x", [1]), knob("x", [2])), "twice with different choices"),
    ],
)
def test_a_malformed_space_is_an_error(space, cause):
    with pytest.raises(wb.Error, match=cause):
        configure(space_of_schedules(space), PLAIN)
