"""The widget on CUDA and PTX, and editing the source of any kernel in it."""

import threading
import types

import numpy as np
import pytest

import workbench as wb
from tests.ui.subjects import (
    SAXPY,
    TRANSPOSE,
    TRANSPOSE_ARGS,
    Reading,
    X,
    Y,
    html_of,
    marked_lines,
    open_widgets,
    press,
    text_of,
    tiled,
    tiles,
    transposed,
)
from workbench.ui.widget import controls, deferred_results, source_editor, verdicts

pytest.importorskip("cuda.bindings.nvrtc")

PADDED = TRANSPOSE.replace("TILE + PAD", "TILE + PAD + 1")
RACY = TRANSPOSE.replace("__syncthreads();", "")
BROKEN = TRANSPOSE.replace("__syncthreads();", "sync(); // </textarea><img src=x>")
PATIENCE_S = 60


@pytest.fixture(autouse=True)
def no_settling(monkeypatch):
    monkeypatch.setattr(deferred_results, "SETTLE_S", 0)


@pytest.fixture
def explore_transpose(explore):
    def opened(source=TRANSPOSE, **options):
        options = {"space": tiles, "against": transposed} | options
        return explore(wb.from_cuda(source), *TRANSPOSE_ARGS, **options)

    return opened


@pytest.fixture
def w(explore_transpose):
    return explore_transpose()


def edit(w, text):
    w.source = text
    w.wait()


def type_without_a_pause(w, text, monkeypatch):
    monkeypatch.setattr(source_editor, "TYPING_PAUSE_S", PATIENCE_S)
    w.source_editor.text.value = text


def wrong_lines_in_the_margin(w):
    return marked_lines(html_of(w.source_editor.widget))


def pasted(w, **names):
    w.view = "python"
    exec(Reading(w.viewer.pane.value.partition("</pre>")[0]).text, names)
    return names["kernel"]


def test_the_check_and_the_counters_follow_the_knobs(w):
    w.wait()
    assert "32-way conflict" in text_of(w) and "No faults in 4,096 threads in 4 blocks" in text_of(w)
    assert "transposed" in w.report.comparison and not TRANSPOSE_ARGS[1].any()
    w.controls["pad"].value = 1
    assert w.profile.bank_conflicts == 0 and "32-way" not in text_of(w)
    w.controls["tile"].value = 8
    assert w.stale and w.report is None and "not allowed" in text_of(w) and "No faults" not in text_of(w)


def test_every_view_of_cuda_and_of_ptx_draws(w, explore):
    code = wb.from_ptx(w.kernel.entry.ptx)
    ptx = explore(code, *TRANSPOSE_ARGS, space=lambda code, knob: code.build((2, 2), (32, 32)))
    assert ptx.view == "ptx" and "32-way conflict" in text_of(ptx)
    for explorer, lacking in ((w, "passes"), (ptx, "cuda")):
        explorer.pin()
        explorer.wait()
        for _, view in explorer.viewer.tabs.options:
            explorer.view = view
            assert explorer.viewer.pane.value and "wb-problem" not in html_of(explorer.viewer.widget)
        with pytest.raises(wb.ArgumentError, match="no such view of hand-written code"):
            explorer.view = lacking
    edit(ptx, ptx.source.replace("bar.sync", "// bar.sync"))
    assert ptx.error.kind == "race" and pasted(ptx).source == ptx.source


def test_an_edit_of_handwritten_code_holds_for_all_knobs_and_comes_back_in_python(w):
    edit(w, PADDED)
    assert w.edited and w.profile.bank_conflicts == 0 and w.report
    w.controls["tile"].value = 16
    assert w.source == w.kernel.source == w.code.source == PADDED and w.kernel.block == (16, 16, 1)
    assert pasted(w).identity == w.kernel.identity
    assert list(w.frame["edit_number"]) == [0, 1, 1]

    press(w, "Revert")
    assert w.source == w.kernel.source == TRANSPOSE and "kept, as row 2" in text_of(w)
    press(w, "Restore edit")
    assert w.kernel.source == PADDED
    w.pick(0)
    assert (w.source, w.config["tile"]) == (TRANSPOSE, 32)


@pytest.mark.parametrize("text", ['// \\n """ \\\n\n' + TRANSPOSE, TRANSPOSE + ' // "é"'])
def test_the_python_tab_holds_any_text(w, text):
    w.source = text
    assert pasted(w).source == text


def test_a_compiler_error_shows_at_its_line_and_keeps_the_text(w):
    edit(w, BROKEN)
    assert w.stale and w.error.line == 5 and w.source == BROKEN and w.kernel.source == TRANSPOSE
    assert "line 5 of the CUDA" in text_of(w) and "kernel.cu" not in text_of(w)
    assert wrong_lines_in_the_margin(w) == [5] and "img" not in Reading(html_of(w)).tags
    w.controls["pad"].value = 1
    assert w.source == BROKEN
    press(w, "Hide editor")
    assert marked_lines(html_of(w._problem)) == [5]
    w.revert()
    assert not w.stale
    w.pick(1)
    assert w.source == BROKEN


@pytest.mark.parametrize("text", ["", "kernel.cu", "int x;", TRANSPOSE.replace("int n", "int n, int m")])
def test_text_that_is_no_such_kernel_is_an_error_in_the_page(w, text):
    edit(w, text)
    assert w.stale and w.error.reason in text_of(w) and w.source == text
    w.revert()
    press(w, "Restore edit")
    assert w.source == text


def test_drafts_that_do_not_compile_do_not_fill_history(w):
    for typed in ("+", "+ (", "+ (1"):
        w.source = TRANSPOSE.replace("+ PAD", f"+ PAD {typed}")
    assert len(w.frame) == 2
    w.source = PADDED
    assert list(w.frame["status"]) == ["ok", "ok"] and list(w.frame["edit_number"]) == [0, 1]


def test_a_fault_or_a_wrong_result_shows_and_cannot_rank(w):
    edit(w, RACY)
    assert w.error.kind == "race" and not w.stale and wrong_lines_in_the_margin(w) == [4, 6]
    edit(w, PADDED.replace("tile[x][y]", "tile[y][x]"))
    assert w.error.step == "verify" and w.error.reason in text_of(w) and w.report is None
    w.pick(1)
    assert list(w.frame["time_ms"].isna()) == [False, True, True]


def test_what_the_kernel_prints_shows_in_the_widget(w, capsys):
    edit(w, TRANSPOSE.replace("__sync", 'if (i + j + x + y == 0) printf("<b>%d", n); __sync'))
    assert "<b>64" in text_of(w) and not capsys.readouterr().out


def test_typing_is_compiled_after_a_pause(w, monkeypatch):
    monkeypatch.setattr(source_editor, "TYPING_PAUSE_S", 0.01)
    w.wait()
    followed = threading.Event()
    w.viewer.pane.observe(lambda _: followed.set(), "value")
    w.source_editor.text.value = PADDED
    assert followed.wait(PATIENCE_S) and w.kernel.source == PADDED


def test_a_redraw_or_a_knob_loses_nothing_that_is_being_typed(w, monkeypatch):
    type_without_a_pause(w, PADDED, monkeypatch)
    w.view = "banks"
    assert w.source == PADDED and w.kernel.source == TRANSPOSE
    w.controls["tile"].value = 16
    assert w.source == w.kernel.source == PADDED


def test_tune_searches_the_edited_code(w):
    w.tune(wait=True)
    assert w.config == w.result.config and w.result.best.source == TRANSPOSE
    w.source = PADDED
    assert w.result is None and "Tuned." not in text_of(w)
    w.tune(wait=True)
    assert w.result.best.source == w.kernel.source == PADDED and w.config == w.result.config
    assert list(w.frame["edit_number"]).count(1) == 5


def test_the_end_of_a_search_leaves_an_edit_that_was_made_meanwhile(explore, monkeypatch):
    w = explore(*SAXPY, space=tiled, trials=2)
    with w._state.lock:  # the search cannot end before the typing
        w.tune()
        type_without_a_pause(w, text := "// mine\n" + w.source, monkeypatch)
    w.tuner.wait()
    assert w.source == w.kernel.source == text and w.config == {"lanes": 1, "threads": 64}


def test_a_space_that_ignores_its_code_cannot_hide_an_edit(explore_transpose):
    w = explore_transpose(space=lambda _, knob: tiles(wb.from_cuda(TRANSPOSE), knob))
    w.source = PADDED
    assert w.stale and "builds the unedited code" in text_of(w)


def test_an_edit_of_generated_cuda_stays_with_its_configuration(explore, monkeypatch):
    w = explore(*SAXPY, space=tiled)
    generated, schedule = w.source, w.python
    assert generated == w.kernel.source and "Checking" not in text_of(w)
    edit(w, generated.replace("a * X", "3 * X"))
    assert w.error.step == "verify"
    type_without_a_pause(w, mine := generated.replace("a * X", "1.0f * a * X"), monkeypatch)

    w.controls["lanes"].value = 4
    assert "float4" in w.source and not w.edited and "Your last edit is kept" in text_of(w)
    press(w, "Restore edit")
    w.wait()
    assert w.config["lanes"] == 1 and w.source == w.kernel.source == mine and w.report
    assert w.python == schedule and pasted(w).source == mine
    np.testing.assert_allclose(w.kernel(*SAXPY[1:]), 2 * X + Y, rtol=1e-6)
    for _, view in w.viewer.tabs.options:
        w.view = view
        assert "wb-problem" not in html_of(w.viewer.widget), w.view

    w.controls["threads"].value = 2048
    with pytest.raises(wb.ArgumentError, match="does not build"):
        w.source = mine
    w.controls["threads"].value = 64
    assert w.source == mine
    w.revert()
    assert w.kernel.source == generated


def test_an_edit_survives_the_steps_of_the_schedule_editor(explore):
    w = explore(*SAXPY)
    press(w, "Default schedule")
    w.source = mine = "// mine\n" + w.source
    press(w, "Clear")
    assert not w.edited
    press(w, "Undo")
    assert w.kernel.source == mine
    w.pick(1)
    assert not w.edited


def test_running_the_cell_again_offers_the_last_edit(explore_transpose, monkeypatch):
    def run_cell(run):
        request = {"metadata": {"cellId": "cell"}, "header": {"msg_id": run}}
        monkeypatch.setattr(
            controls, "get_ipython", lambda: types.SimpleNamespace(get_parent=lambda: request)
        )
        return explore_transpose()

    monkeypatch.setattr(controls, "_by_cell", {})
    first, count = run_cell("1"), open_widgets()
    type_without_a_pause(first, PADDED, monkeypatch)
    second = run_cell("2")
    assert second.source == TRANSPOSE and open_widgets() == count
    press(second, "Restore edit")
    assert second.kernel.source == PADDED


def test_a_newer_change_abandons_a_check(explore_transpose):
    started, calls = threading.Event(), []

    def slow_at_first(A, T, n):
        calls.append(started.set())
        while len(calls) == 1:
            pass
        T[:] = A.T

    w = explore_transpose(against=slow_at_first)
    assert started.wait(PATIENCE_S) and "Checking…" in text_of(w)
    edit(w, PADDED)
    assert w.report


def test_a_check_that_takes_too_long_is_given_up_and_the_next_edit_is_checked(w, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(verdicts, "LONGEST_CHECK_S", 1)
        edit(w, TRANSPOSE.replace("__sync", "for (int k = 0; k < 2000000000; k++) tile[y][x] += 1; __sync"))
    assert "over 1 s to simulate" in w.error.reason and w.report is None
    assert "The kernel is not checked." in text_of(w) and not w.stale
    edit(w, PADDED)
    assert w.report and w.error is None


def test_a_loop_with_no_end_is_an_error_on_its_line(w):
    edit(w, TRANSPOSE.replace("__sync", "while (n) {} __sync"))
    assert w.error.kind == "never finishes" and wrong_lines_in_the_margin(w) == [5]


def test_only_a_kernel_that_passed_its_check_runs_on_the_gpu(fake_gpu, explore_transpose, monkeypatch):
    w = explore_transpose(RACY, target="cuda")
    w.wait()
    assert w.error.kind == "race"
    monkeypatch.setattr(verdicts, "MOST_ELEMENTS", 100)
    edit(w, TRANSPOSE)
    assert "8,192 elements" in text_of(w) and "Not measured: it is not checked" in text_of(w)
    assert not fake_gpu.launches and w.frame["status"][1] == "ok"
