"""The schedule editor, used through its fields and buttons."""

import numpy as np

import workbench as wb
from tests.ui.subjects import SAXPY, X, Y, floats, press, take, text_of
from tuning.benchmarks import four_kernels as four


def test_what_was_clicked_runs_and_can_be_copied_out_as_python(explore):
    w = explore(*SAXPY)
    assert w.controls == w.config == {}
    take(w, "split", "i", factor=4, inner="lane")
    take(w, "split", "i", factor=128, outer="block", inner="thread")
    take(w, "bind", "block", axis="blockIdx.x")
    take(w, "bind", "thread", axis="threadIdx.x")
    take(w, "vectorize", "lane")
    assert "float4" in w.kernel.source and "for thread in range(128)" in text_of(w)
    np.testing.assert_allclose(w.kernel(*SAXPY[1:]), 2 * X + Y, rtol=1e-6)

    pasted = {}
    exec(w.python, pasted)
    assert pasted["schedule"](four.saxpy.schedule(*SAXPY[1:])).build("sim").source == w.kernel.source
    w.view = "python"
    assert w.python in text_of(w)
    assert len(w.frame) == 6 and w.frame["steps"][5].endswith(".vectorize('lane')")


def test_fuse_reorder_unroll_and_stage(explore):
    w = explore(four.matmul, floats(8, 4), floats(4, 8))
    take(w, "reorder", "i", place="j")
    assert [loop.label for loop in w.schedule.loops] == ["j", "i", "k"]
    take(w, "fuse", "j")
    fused = w.editor.fields["loop"].value
    assert [(loop.label, loop.extent) for loop in w.schedule.loops] == [(fused, 64), ("k", 4)]
    take(w, "bind", fused, axis="threadIdx.x")
    take(w, "stage", fused, tensor="A", scope="shared", pad=1)
    take(w, "unroll", "k")
    assert not w.stale and "__shared__" in w.kernel.source
    w.kernel.check()


def test_producers_can_be_fused(explore):
    w = explore(four.softmax, floats(4, 8))
    take(w, "compute_at", "Y.i", producer="S")
    take(w, "compute_at", "Y.i", producer="M")
    assert len(w.kernel.functions) == 1
    press(w, "Clear")
    take(w, "inline", producer="S")
    assert len(w.kernel.functions) == 2


def test_undo_and_redo(explore):
    w = explore(*SAXPY, start=four.wide_threads(four.saxpy.schedule(*SAXPY[1:])))
    sources = [w.kernel.source]
    for button in ("Clear", "Default schedule"):
        press(w, button)
        sources.append(w.kernel.source)
    assert sources[2] == four.saxpy.kernel(*SAXPY[1:], target="sim").source
    for button, position in (("Undo", 1), ("Undo", 0), ("Redo", 1)):
        press(w, button)
        assert w.kernel.source == sources[position]
    take(w, "split", "i")
    assert w.editor.buttons["redo"].disabled


def test_a_refused_step_changes_nothing(explore):
    w = explore(*SAXPY)
    take(w, "split", "i", factor=32)
    for step, fields, words in (
        ("split", {"factor": 0}, "Cannot split"),
        ("fuse", {}, "no loop stands inside"),
    ):
        take(w, step, w.schedule.loops[-1].label, **fields)
        assert words in text_of(w) and w.error.reason in text_of(w) and len(w.editor.schedule.steps) == 1
        assert not w.stale and "stale" not in text_of(w) and "wb-stale" not in w.viewer.pane._dom_classes
    press(w, "Undo")
    assert not w.error and len(w.schedule.steps) == 1 and len(w.frame) == 2


def test_a_step_that_does_not_build_is_kept_until_it_is_undone(explore):
    w = explore(*SAXPY)
    take(w, "bind", "i", axis="threadIdx.x")
    assert "4099 threads" in text_of(w) and len(w.editor.schedule.steps) == 1 and not w.schedule.steps
    take(w, "fuse", "i")
    assert w.stale and "4099 threads" in text_of(w) and "Nothing was changed" in text_of(w)
    press(w, "Undo")
    press(w, "Undo")
    assert not w.stale


def offered(w):
    return {value for _, value in w.editor.fields["step"].options}


def test_the_editor_reaches_a_hopper_kernel(explore):
    a = wb.spec((128, 128), "float16")
    w = explore(four.matmul, a, a, target="sim:h100")
    take(w, "split", "i", factor=64, inner="m")
    take(w, "split", "j", factor=64, inner="n")
    take(w, "split", "k", factor=16, outer="step", inner="k")
    take(w, "reorder", "j", place="m")
    take(w, "reorder", "step", place="m")
    take(w, "raster", "i", band=2)
    take(w, "persistent", "i_j", blocks=2)
    take(w, "tensorize", "m", instruction="wgmma")
    assert "specialize" not in offered(w)
    for tensor in "AB":
        take(w, "stage", "step", tensor=tensor, swizzle=True, buffers=3, bulk=True)
    take(w, "specialize")
    assert not w.error and ".stage('B', 'shared', at='step', swizzle=True, buffers=3, bulk=True)" in w.python
    assert "wgmma" in w.kernel.source and w.profile.launches[0].grid == (2, 1, 1)
    w.kernel.check()


def test_fields_that_are_out_of_sight_take_no_part_in_a_step(explore):
    w = explore(four.matmul, floats(8, 4), floats(4, 8), target="sim:a100")
    take(w, "stage", "k", tensor="A", buffers=2, pad=1)
    assert w.editor.fields["bulk"].layout.display == "none"
    take(w, "stage", "j", tensor="B", scope="local")
    assert [step.options for step in w.editor.schedule.steps] == [
        (("at", "k"), ("pad", 1), ("buffers", 2)),
        (("at", "j"),),
    ]


def test_the_editor_precomputes_an_operand(explore):
    @wb.program
    def scaled(A, B):
        k = wb.axis(A.shape[1], "k")
        return wb.compute((8, 8), lambda i, j: wb.sum(A[i, k] * wb.tanh(B[k, j]), k), name="C")

    w = explore(scaled, floats(8, 4), floats(4, 8))
    take(w, "precompute", name="W")
    assert "no loop is chosen" in w.error.reason
    take(w, "precompute", over=("j", "k"))
    assert w.schedule.state.nests["W"].tensor.buffer.static_shape == (8, 4)
    w.kernel.check()


def test_the_editor_narrows_only_a_tensor_that_allows_it(explore):
    @wb.program
    def twice(A, B):
        H = A @ B
        return H @ B

    a = wb.spec((8, 8), "float16")
    w = explore(twice, a, a)
    take(w, "narrow")
    assert w.schedule.state.nests["H"].tensor.buffer.dtype.name == "float16" and "narrow" not in offered(w)
    w.kernel.check()
