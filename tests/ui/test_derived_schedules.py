"""The views of default schedules: their notes, and the tensors that their steps add."""

import pytest

import workbench as wb
from tests.support.rewritten_programs import CALLS, MATRIX, add
from tests.ui.subjects import Reading, press, take, text_of
from workbench.ui.widget.viewer import VIEWS


def assert_every_view_draws(w):
    for w.view in VIEWS:
        assert "wb-problem" not in w.viewer.pane.value, w.view


@pytest.mark.parametrize("step", CALLS)
def test_the_editor_shows_a_default_schedule_with_its_notes(explore, step):
    w = explore(*CALLS[step])
    press(w, "Default schedule")
    assert step in [taken.name for taken in w.schedule.steps] and w.schedule.notes
    assert_every_view_draws(w)
    for w.view in ("loops", "passes"):
        assert all(note in text_of(w) for note in w.schedule.notes)
    assert w.editor.fields["loop"].value.rpartition(".")[2] in [loop.label for loop in w.schedule.loops]
    assert set(w.schedule.state.nests) <= {name for name, _ in w.editor.fields["tensor"].options}


def test_notes_are_text_wherever_they_show():
    odd = wb.program(lambda X: wb.compute(X.shape, lambda i, j: X[j, i], name="<img src=x>"))
    s = odd.auto_schedule(MATRIX, target="sim")
    [note], kernel = s.notes, s.build("sim")
    assert "<img src=x>" in note and note in repr(wb.show(kernel))
    for shown in (s, kernel, kernel.passes, wb.show(s), wb.show.diff(kernel, "schedule")):
        reading = Reading(shown._repr_html_())
        assert note in reading.text and "img" not in reading.tags
    assert "Why" not in odd.schedule(MATRIX)._repr_html_() + s.min_blocks(1)._repr_html_()


def test_a_start_keeps_its_notes_until_the_next_step(explore):
    start = add.auto_schedule(MATRIX, MATRIX, target="sim")
    w = explore(add, MATRIX, MATRIX, start=start)
    assert start.notes[0] in text_of(w)
    take(w, "stage", tensor="X", scope="shared")
    assert not w.editor.refusal and start.notes[0] not in text_of(w)


def test_a_tensor_that_a_step_made_can_be_scheduled(explore):
    program = wb.program(lambda X, W: wb.compute(X.shape, lambda i, j: (X[i] * 2) @ W[:, j], name="C"))
    start = program.schedule(MATRIX, MATRIX).precompute("P", "i", "k")
    w = explore(program, MATRIX, MATRIX, start=start)
    take(w, "bind", "P.i", axis="blockIdx.x")
    press(w, "Undo")
    take(w, "inline", producer="P")
    take(w, "bind", "i", axis="blockIdx.x")
    take(w, "stage", "i", tensor="P", scope="shared")
    assert not w.error and len(w.kernel.functions) == 1 and "P_shared" in w.kernel.source


def test_clear_still_reads_a_permuted_argument_in_place(explore):
    w = explore(*CALLS["layout"])
    press(w, "Default schedule")
    press(w, "Clear")
    assert [step.name for step in w.editor.schedule.steps] == ["layout"] and w.editor.buttons[
        "clear"
    ].disabled


def test_a_module_is_shown_and_explored(explore):
    torch = pytest.importorskip("torch")
    program = wb.from_torch(torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.GELU()))
    assert "Linear(in_features=32" in Reading(program._repr_html_()).text
    assert "def softmax(" in Reading(wb.from_torch(torch.softmax)._repr_html_()).text  # it has no source
    w = explore(program, torch.randn(64, 32))
    press(w, "Default schedule")
    assert "is a matmul" in text_of(w)
    assert_every_view_draws(w)


def test_another_instruction_brings_its_own_defaults_and_keeps_what_was_set():
    a = wb.spec((4096, 4096), "float16")
    w = wb.explore(wb.kernels.matmul, a, a, space="auto", target="sim", config={"buffers": 2})
    w.controls["instruction"].value = "wgmma"
    assert (w.config["tile_columns"], w.config["buffers"]) == (256, 2)


def test_the_pictures_of_a_bulk_copy_show_no_request_of_a_warp():
    a = wb.spec((128, 128), "float16")
    kernel = wb.kernels.matmul.schedule_with({"instruction": "wgmma"}, a, a).build("sim")
    assert "makes no such request" in repr(wb.show.sectors(kernel, a, a))
    assert not {"k_full", "k_empty"} & set(kernel.profile(a, a).frame.buffer)
