"""The Tune button, and the History that it goes on from."""

import threading

import pytest

import workbench as wb
from tests.ui.subjects import SAXPY, floats, press, take, text_of, tiled
from tuning.benchmarks import four_kernels as four
from workbench import ir
from workbench.wording import duration

PATIENCE_S = 60
LARGE = (four.saxpy, 2.0, floats(2**22), floats(2**22))


def needle(s, knob):
    """Of ten thousand choices, one alone gives the fast schedule."""
    key = knob("key", range(10_000))
    config = {"lanes": 4, "threads": 256} if key == 7777 else {"lanes": 1, "threads": 32 + key % 64}
    return tiled(s, lambda name, _: config[name])


def is_on_the_fastest(w):
    return not w.stale and w.profile.time_ms == w.frame["time_ms"].min() == w.result.fastest.time_ms


def test_tune_sets_the_controls_to_the_best(explore):
    w = explore(four.saxpy, 2.0, floats(2**17), floats(2**17), space=tiled, view="history", trials=5)
    w.controls["threads"].value = 2048
    press(w, "Tune")
    w.wait()
    assert w.config == w.result.config and is_on_the_fastest(w) and "Tuned." in text_of(w)
    assert len(w.result.frame.merge(w.frame, on=["lanes", "threads", "time_ms"])) == 5
    assert not w.tuner.button.disabled


def test_each_press_tries_new_schedules_until_none_is_left(explore):
    w, earlier = explore(*LARGE, space=tiled, trials=4), []
    for count in (4, 8, 9, 9):
        w.tune(wait=True)
        tried = [trial.config for trial in w.result.trials]
        assert len(tried) == len(w.frame) == count and tried[: len(earlier)] == earlier
        assert is_on_the_fastest(w) and w.config == w.result.config
        earlier = tried
    assert "The space has no others" in text_of(w)


def test_a_faster_schedule_made_by_hand_wins(explore):
    w = explore(*LARGE, space=needle, trials=2)
    for key in (7777, 3, 4, 5):
        w.controls["key"].value = key
    w.tune(wait=True)
    assert w.config == w.result.config == {"key": 7777} and is_on_the_fastest(w)
    assert w.frame["tried_by"][1] == "hand"


def test_a_schedule_made_in_the_editor_can_win_though_the_derived_space_lacks_it(explore, monkeypatch):
    def slow(s, knob):
        return tiled(s, lambda name, _: knob("threads", [32, 40, 48, 56]) if name == "threads" else 1)

    monkeypatch.setattr("workbench.search.tunables.program.derive", lambda *_: slow)
    own = tiled(four.saxpy.schedule(*LARGE[1:]), lambda name, _: {"lanes": 4, "threads": 192}[name])
    w = explore(*LARGE, start=own, trials=2)
    press(w, "Clear")
    for count in (3, 5):
        w.tune(wait=True)
        assert w.schedule.steps == own.steps and is_on_the_fastest(w) and len(w.result.trials) == count
        assert ": your own schedule: " in str(w.result)


def test_a_fast_schedule_with_wrong_results_does_not_win_and_says_so(explore):
    def drop_the_sum(function):
        def rule(node):
            is_sum = isinstance(node, ir.Apply) and node.op == "add" and node.dtype.is_float
            return node.args[0] if is_sum else node

        return ir.rewrite(function, rule)

    def space(s, knob):
        passes = (
            (wb.PIPELINE[0], drop_the_sum, *wb.PIPELINE[1:]) if knob("cheat", [True, False]) else wb.PIPELINE
        )
        return four.wide_threads(s).build("sim", passes=passes)

    w = explore(*LARGE, space=space)
    cheats = w.profile.time_ms
    w.tune(wait=True)
    assert cheats < w.profile.time_ms
    assert w.config == w.result.config == {"cheat": False} and is_on_the_fastest(w)
    w.pick(0)
    assert "Cannot trust this schedule" in text_of(w) and w.frame["status"][0] != "ok"


def test_a_double_click_is_one_search_and_an_early_stop_loses_nothing(explore):
    w = explore(*LARGE, space=needle, trials=3)
    w.tuner.button.click(), w.tuner.button.click()
    w.wait()
    assert len(w.result.trials) == 3 and "Tuned." in text_of(w)
    w.tune(), w.stop(), w.wait()
    assert len(w.result.trials) >= 3 and is_on_the_fastest(w) and "Stopped." in text_of(w)


@pytest.mark.parametrize("stops", [False, True])
def test_a_faster_schedule_made_during_a_search_is_kept(explore, monkeypatch, stops):
    w = explore(*LARGE, space=needle, trials=4)
    reached, may_go_on = threading.Event(), threading.Event()
    monkeypatch.setattr(w.tuner, "_on_trial", lambda trial: reached.set() or may_go_on.wait(PATIENCE_S))
    press(w, "Tune")
    assert reached.wait(PATIENCE_S)
    w.controls["key"].value = 7777
    assert "float4" in text_of(w)
    w.controls["key"].value = 1
    if stops:
        press(w, "Stop")
    may_go_on.set()
    w.wait()
    assert ("Stopped." in text_of(w)) == stops == (len(w.result.trials) < 4)
    assert w.config == w.result.config == {"key": 7777}


def test_on_a_gpu_a_schedule_has_one_time_in_the_result_in_history_and_in_the_headline(gpu, explore):
    w = explore(*SAXPY, space=tiled, target="cuda", trials=2)
    for count in (2, 4):
        w.tune(wait=True)
        assert w.config == w.result.config and len(w.result.trials) == count
        (time,) = w.frame.query("lanes == @w.config['lanes'] and threads == @w.config['threads']")["time_ms"]
        assert time == w.result.finals.get(w.result.fastest.digest, w.result.fastest.time_ms)
        assert f"{duration(time)} measured" in text_of(w)


def test_in_the_editor_tune_searches_the_derived_space_and_can_be_undone(explore):
    w = explore(*SAXPY, trials=3)
    w.tune(wait=True)
    assert w.kernel.source == w.result.best.source and "tuner" in set(w.frame["tried_by"])
    press(w, "Undo")
    assert not w.schedule.steps


def test_a_search_that_fails_says_why(explore):
    w = explore(*SAXPY, space=lambda s, knob: s.bind("i", knob("axis", ["threadIdx.x", "threadIdx.y"])))
    w.tune(wait=True)
    assert "Cannot tune" in text_of(w) and w.result is None and not w.tuner.button.disabled


def test_a_row_of_history_can_be_picked_and_says_how_it_differs(explore):
    def space(s, knob):
        for number in range(30):
            knob(f"a long name for knob {number}", [0, 1])
        return tiled(s, knob)

    w = explore(*LARGE, space=space, view="history", config={"threads": 256})
    w.controls["lanes"].value = 4
    w.controls["threads"].value = 2048
    assert "as row 1, with lanes=1" in text_of(w) and "as row 1, with threads=2048" in text_of(w)
    press(w, "row 0")
    assert (w.config["lanes"], w.config["threads"], w.stale, len(w.frame)) == (1, 256, False, 3)
    w.viewer.fields["row"].value = 1
    assert w.config["lanes"] == 4
    with pytest.raises(wb.Error, match="from 0 up to 2"):
        w.pick(3)


def test_in_the_editor_rows_differ_by_their_steps_and_a_pick_can_be_undone(explore):
    w = explore(*LARGE, view="history")
    take(w, "split", "i", factor=256, outer="block", inner="thread")
    take(w, "bind", "block", axis="blockIdx.x")
    take(w, "bind", "thread", axis="threadIdx.x")
    assert "as row 3, without .bind('thread', 'threadIdx.x')" in text_of(w)
    press(w, "row 1")
    assert len(w.schedule.steps) == 1
    press(w, "Undo")
    assert len(w.schedule.steps) == 3


def test_a_trial_that_ends_after_the_widget_was_closed_leaves_no_widget_behind(explore, monkeypatch):
    w = explore(*LARGE, space=tiled, view="history", trials=4)
    record = w._state.record

    def close_and_record(trial, time_ms):
        if len(w.frame) == 1 and trial.config != w.config:
            w.close()
        record(trial, time_ms)

    monkeypatch.setattr(w._state, "record", close_and_record)
    w.tune(wait=True)
    assert len(w.frame) > 1
    assert all(line.comm is None for line in w.viewer.results.children[1].children)
