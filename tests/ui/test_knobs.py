import numpy as np
import pytest

import workbench as wb
from tests.search.space.test_knobs import ALIKE, ARGS, blocks_of


def explore(choices, seen, **options):
    def space(s, knob):
        seen.append(knob("x", choices()))
        return blocks_of(s, 64)

    return wb.explore(wb.kernels.saxpy, *ARGS, space=space, target="sim", **options)


@pytest.mark.parametrize("choices", [*ALIKE, [0, 0.0, 1, True], np.arange(6).reshape(3, 2)], ids=str)
def test_a_control_tells_choices_apart_by_value_and_by_position(choices):
    seen = []
    w = explore(lambda: choices, seen, config={"x": choices[1]})
    control = w.controls["x"]
    assert repr(seen[-1]) == repr(choices[1])
    for choice in choices:
        control.value = choice
        assert repr(seen[-1]) == repr(w.config["x"]) == repr(choice)
    for position, (_, choice) in enumerate(control.options):
        control.index = position
        assert repr(seen[-1]) == repr(control.value) == repr(choice)
    assert len(w.frame) == len({text for text, _ in control.options}) == len(choices)
    w.close()


def test_functions_that_the_space_makes_anew_can_be_chosen():
    seen = []
    w = explore(lambda: [lambda: 1, lambda: 2], seen)
    w.controls["x"].index = 1
    assert seen[-1]() == w.config["x"]() == 2 and len(w.frame) == 2
    w.close()


def test_a_long_range_is_a_slider_that_lists_nothing():
    seen = []
    w = explore(lambda: range(4, 10**12, 4), seen, config={"x": 4000})
    assert w.controls["x"].value == 4000 and len(str(w.controls["x"].get_state())) < 1000
    w.controls["x"].value = 10**9 + 1
    assert seen[-1] == w.config["x"] == 10**9
    w.close()
