"""The controls, and what follows them at once."""

import gc
import sys
import types

import numpy as np
import pytest

import workbench as wb
from tests.ui.subjects import (
    SAXPY,
    Reading,
    X,
    Y,
    floats,
    html_of,
    open_widgets,
    press,
    text_of,
    tiled,
    widgets,
)
from tuning.benchmarks import four_kernels as four
from workbench.ui.widget import controls as widget_controls
from workbench.ui.widget.viewer import VIEWS


def test_a_control_moves_the_config_the_kernel_and_the_view_before_it_returns(explore):
    w = explore(*SAXPY, space=tiled)
    assert isinstance(w, widgets.Widget)
    assert w.config == {"lanes": 1, "threads": 64}
    assert "float4" not in text_of(w)

    w.controls["lanes"].value = 4
    assert w.config == {"lanes": 4, "threads": 64}
    assert "float4" in w.kernel.source
    assert all(line in text_of(w) for line in w.kernel.source.splitlines())
    assert "predicted for the H100" in text_of(w)
    np.testing.assert_allclose(w.kernel(*SAXPY[1:]), 2 * X + Y, rtol=1e-6)


@pytest.mark.parametrize(
    ("choices", "kind"),
    [
        ([False, True], "Checkbox"),
        ([1, 2, 4], "ToggleButtons"),
        (["rows", "columns"], "ToggleButtons"),
        ([(1, 2), (3, 4)], "ToggleButtons"),
        ([8, None, "all"], "ToggleButtons"),
        ([64, 8, 16, 32], "SelectionSlider"),
        (list("abcde"), "Dropdown"),
        ([[1], [2], {}, min, None], "Dropdown"),
    ],
)
def test_each_knob_gets_a_fitting_control_whose_value_is_the_choice_itself(explore, choices, kind):
    seen = []
    w = explore(*SAXPY, space=lambda s, knob: seen.append(knob("k", choices)) or s)
    control = w.controls["k"]
    assert type(control).__name__ == kind
    assert control.value == choices[0]
    for choice in reversed(choices):
        control.value = choice
        assert seen[-1] == w.config["k"] == choice
        assert kind == "Checkbox" or control.index is not None


def test_dependent_knobs_come_go_and_change_their_choices(explore):
    def space(s, knob):
        tile = knob("tile", [256, 64, 2])
        lanes = knob("lanes", [n for n in (1, 2, 4) if n <= tile]) if knob("wide", [True, False]) else 1
        return s.split("i", tile, into=("block", "i")).split("i", lanes, into=("thread", "lane"))

    w = explore(*SAXPY, space=space, config={"lanes": 4})
    w.controls["wide"].value = False
    assert w.config == {"tile": 256, "wide": False}
    w.controls["wide"].value = True
    w.controls["tile"].value = 64
    assert w.config == {"tile": 64, "wide": True, "lanes": 4}
    w.controls["tile"].value = 2
    assert [value for _, value in w.controls["lanes"].options] == [1, 2]
    assert w.config["lanes"] == 1
    assert [loop.extent for loop in w.schedule.loops] == [2050, 2, 1]


def test_an_illegal_choice_shows_its_fix_and_marks_the_old_result_stale(explore):
    w = explore(*SAXPY, space=tiled)
    old = w.kernel
    w.controls["threads"].value = 2048
    assert w.stale and w.kernel is old and w.config["threads"] == 2048
    assert all(part in text_of(w) for part in (w.error.reason, w.error.fix, "stale"))
    assert "wb-stale" in w.viewer.pane._dom_classes

    w.controls["threads"].value = 128
    assert not w.stale and "stale" not in text_of(w) and "wb-stale" not in w.viewer.pane._dom_classes
    assert [status.split(":")[0] for status in w.frame["status"]] == ["ok", "illegal", "ok"]
    assert list(w.frame["time_ms"].isna()) == [False, True, False]


def test_a_space_that_fails_keeps_its_later_controls(explore):
    def space(s, knob):
        s = s.split("i", 64 // knob("divisor", [1, 0, 128]))
        return s.unroll(s.loops[-1].label) if knob("unroll", [False, True]) else s

    w = explore(*SAXPY, space=space)
    for divisor, words in ((0, "ZeroDivisionError"), (128, "Cannot split")):
        w.controls["divisor"].value = divisor
        assert words in text_of(w) and list(w.controls) == ["divisor", "unroll"]
    w.controls["divisor"].value = 1
    assert not w.stale


def test_it_opens_on_an_illegal_choice(explore):
    w = explore(*SAXPY, space=tiled, config={"threads": 2048})
    for view in VIEWS:
        w.view = view
        assert w.kernel is None and "2048 threads" in text_of(w)
    w.controls["threads"].value = 64
    assert w.kernel is not None


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"space": 3}, "not a function"),
        ({"space": lambda s, knob: None}, "not a schedule"),
        ({"space": tiled, "view": "cdua"}, "did you mean 'cuda'"),
        ({"space": tiled, "config": {"lane": 4}}, "did you mean 'lanes'"),
        ({"space": tiled, "config": {"lanes": 3}}, "use one of 1, 2, 4"),
        ({"trials": 0}, "`trials` is 0"),
        ({"start": "s"}, "`start` is a Schedule"),
    ],
)
def test_a_bad_request_is_refused_in_the_cell_and_leaves_nothing_open(explore, options, words):
    before = open_widgets()
    with pytest.raises(wb.Error, match=words):
        explore(*SAXPY, **options)
    assert open_widgets() == before


def test_what_is_not_a_program_is_refused(explore):
    with pytest.raises(wb.Error, match=r"decorated with @wb\.program"):
        explore(len, X)


@wb.program
def lookup(T, where, *, scale=1):
    return wb.compute(where.shape, lambda i: scale * T[where[i]], name="G")


@pytest.mark.parametrize(
    "problem",
    [
        (four.softmax, floats(33, 300)),
        (four.matmul, floats(4096, 4096), floats(4096, 4096)),
        (four.matmul, wb.spec((256, 256), "float16"), wb.spec((256, 256), "float16")),
        (four.transpose, wb.spec((70, 50), "int8")),
        (four.transpose, floats(0, 6)),
        (lookup, X, np.arange(100)[::-1]),
    ],
    ids=["softmax", "matmul", "tensor cores", "bytes", "empty", "gather"],
)
@pytest.mark.parametrize("space", ["auto", None])
def test_every_view_draws(explore, problem, space):
    w = explore(*problem, space=space)
    w.pin()
    drawn = set()
    for view in VIEWS:
        w.view = view
        assert "wb-problem" not in w.viewer.pane.value or "NVRTC is not installed" in text_of(w)
        drawn.add(w.viewer.pane.value)
    assert len(drawn) == len(VIEWS)


def test_constants_reach_the_program(explore):
    assert "7" in explore(lookup, X, wb.spec((9,), "int32"), scale=7).kernel.source


def test_the_stepper_walks_through_the_passes(explore):
    w = explore(*SAXPY, space=tiled, view="passes", config={"lanes": 4})
    for step in list(w.kernel.passes)[1:]:
        press(w, "Next ▶")
        assert all(part in text_of(w) for part in (f"{step.name}:", *step.notes))
    assert w.viewer.fields["next"].disabled
    press(w, "◀ Previous")
    assert f"{w.kernel.passes[-2].name}:" in text_of(w)


def test_the_chosen_warp_stays_within_the_block(explore):
    w = explore(*SAXPY, space=tiled, view="sectors", config={"threads": 256})
    w.viewer.fields["warp"].value = 7
    assert "warp 7 of block 0" in text_of(w)
    w.controls["threads"].value = 64
    assert "warp 1 of block 0" in text_of(w)


def test_a_pinned_schedule_is_compared_with_the_current_one(explore):
    w = explore(*SAXPY, space=tiled, view="compare")
    press(w, "Pin")
    first = w.kernel
    w.controls["lanes"].value = 4
    assert w.pinned is first
    assert "blocks6517" in text_of(w) and "pinned, predicted" in text_of(w)
    assert any(line.startswith("+") and "float4" in line for line in text_of(w).splitlines())
    press(w, "Unpin")
    assert w.pinned is None and "Press Pin" in text_of(w)


def test_each_distinct_schedule_is_one_row_and_one_dot(explore):
    w = explore(*SAXPY, space=tiled, view="history")
    for lanes in (2, 4, 2, 1):
        w.controls["lanes"].value = lanes
    assert list(w.frame["lanes"]) == [1, 2, 4]
    assert w.frame["time_ms"][0] == w.kernel.predict(*SAXPY[1:]).time_ms
    assert set(w.frame["time_source"]) == {"predicted for the H100"}
    assert w.plot().svg.count("m-4.5 0a") == 3 + 1  # and one in the key


def test_a_slider_moved_then_its_cell_run_again_leaves_one_set_of_controls(explore, monkeypatch):
    from matplotlib import pyplot

    def space(s, knob):
        s = s.split("i", knob("tile", [4, 8, 16, 32, 64]), into=("block", "thread"))
        return s.bind("block", "blockIdx.x").bind("thread", "threadIdx.x")

    def run_cell(cell, run):
        request = {"metadata": {"cellId": cell}, "header": {"msg_id": run}}
        monkeypatch.setattr(
            widget_controls, "get_ipython", lambda: types.SimpleNamespace(get_parent=lambda: request)
        )
        return explore(*SAXPY, space=space, view="threads")

    monkeypatch.setattr(widget_controls, "_by_cell", {})
    other, first = run_cell("other", "1"), run_cell("this", "2")
    count, figures, redraws = open_widgets(), pyplot.get_fignums(), []
    first.viewer.pane.observe(lambda change: redraws.append(change.new), "value")
    for tile in (8, 16, 32):
        first.controls["tile"].value = tile
    first.wait()
    # One redraw a move, and never a blank between two pictures.
    assert [f"of {n} threads" in html and html.count("<svg") for n, html in zip((8, 16, 32), redraws)] == [
        1
    ] * 3
    assert len(redraws) == 3

    second = run_cell("this", "3")
    second.controls["tile"].value = 64
    assert first.comm is None and other.comm is not None and open_widgets() == count
    assert html_of(second).count("<svg") == 1 and "of 64 threads" in text_of(second)
    assert pyplot.get_fignums() == figures


def test_memory_stays_flat_over_a_thousand_updates(explore):
    def space(s, knob):
        if knob("other", [False, True]):  # so that controls come and go too
            knob("extra", [1, 2])
        return s.bind("i", knob("axis", ["threadIdx.x", "blockIdx.x"]))

    w = explore(four.saxpy, 2.0, floats(8), floats(8), space=space)

    def held_after(updates):
        for number in range(updates):
            if number % 10:
                w.controls["axis"].index = 1 - w.controls["axis"].index
            else:
                w.controls["other"].value = not w.config["other"]
        w.wait()
        gc.collect()
        return sys.getallocatedblocks(), open_widgets()

    (blocks, count), (blocks_after, count_after) = held_after(100), held_after(1000)
    assert count_after == count
    assert blocks_after - blocks < 1000  # under one object an update


def test_names_stay_text_and_nothing_loads_from_the_network(explore):
    name = "<img src=x>&amp;"

    @wb.program
    def double(X):
        return wb.compute(X.shape, lambda i: 2 * X[i], name=name)

    def space(s, knob):
        s = s.split("i", 8, into=(name + "1", name + "2")).bind(name + "1", "blockIdx.x")
        s = s.bind(name + "2", "threadIdx.x")
        return s if knob(name, [name, "bad"]) == name else s.unroll(name + "3")

    w = explore(double, floats(64), space=space)
    w.pin()
    w.controls[name].value = "bad"
    assert w.controls[name].description == name and not w.controls[name].description_allow_html
    values = (double, w.schedule, w.kernel, w.kernel.passes, w.profile)
    pages = [value._repr_html_() for value in values] + [wb.show.times({name: w.kernel}).svg]
    for view in VIEWS:
        w.view = view
        pages.append(html_of(w))
        assert name in text_of(w)
    for page in map(Reading, pages):
        assert not page.tags & {"img", "script", "link", "iframe"} and not page.attributes & {"src", "href"}
    assert not any("url(" in page or "@import" in page for page in pages)


def test_no_garbage_is_collected_in_the_middle_of_a_move(explore):
    collecting = []
    w = explore(*SAXPY, space=lambda s, knob: collecting.append(gc.isenabled()) or tiled(s, knob))
    w.controls["lanes"].value = 4
    assert collecting[-1] is False and gc.isenabled()
