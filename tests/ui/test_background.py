"""What follows a change without blocking it: the compiler, the GPU and the tuner."""

import threading

import pytest

import workbench as wb
from tests.ui.subjects import SAXPY, floats, press, text_of, tiled
from tuning.benchmarks import four_kernels as four
from workbench import cuda
from workbench.runtime import resolve_target
from workbench.ui import background

PATIENCE_S = 60


@pytest.fixture(autouse=True)
def no_settling(monkeypatch):
    monkeypatch.setattr(background, "SETTLE_S", 0)


def test_a_late_answer_never_replaces_a_newer_one(explore, monkeypatch):
    started, may_answer, asked = threading.Event(), threading.Semaphore(0), []

    def slow_compiler(text, arch, line_info):
        asked.append(text)
        started.set()
        assert may_answer.acquire(timeout=PATIENCE_S)
        return cuda.Compiled(arch, b"", f".version answer{len(asked)}", "", 100 + len(asked), 0, 0, 0)

    monkeypatch.setattr(cuda, "compile_source", slow_compiler)
    w = explore(*SAXPY, space=tiled, view="ptx")
    assert started.wait(PATIENCE_S)
    started.clear()
    for lanes in (2, 4):  # these return while the compiler is still busy
        w.controls["lanes"].value = lanes
    may_answer.release()
    assert started.wait(PATIENCE_S)
    assert "is compiling" in text_of(w) and "answer1" not in text_of(w) and "101" not in text_of(w)
    may_answer.release()
    w.wait()
    assert "answer2" in text_of(w) and "102 registers, by NVRTC" in text_of(w)
    assert asked[1:] == [w.kernel.source]  # the kernel in between was never compiled


def test_without_nvrtc_only_the_ptx_is_missing(explore, monkeypatch):
    def missing(text, arch, line_info):
        raise wb.SetupError("compile", "CUDA", "NVRTC is not installed", "install it")

    monkeypatch.setattr(cuda, "compile_source", missing)
    w = explore(*SAXPY, space=tiled)
    w.wait()
    assert "NVRTC" not in text_of(w) and "registers, estimated" in text_of(w) and not w.stale
    w.view = "ptx"
    assert "NVRTC is not installed" in text_of(w)


def test_on_a_gpu_the_measured_time_follows(cupy, explore):
    w = explore(*SAXPY, space=tiled, target="cuda")
    w.wait()
    assert f"measured on the {w.kernel.target.name}" in text_of(w)
    (row,) = w.frame.itertuples()
    assert row.time_source.startswith("measured") and 0 < row.time_ms != row.predicted_ms


def test_background_work_runs_on_the_device_that_was_current_at_the_start(fake_gpu):
    import cupy

    with cupy.cuda.Device(1):
        work = background.on_this_device(resolve_target("cuda"), cupy.cuda.runtime.getDevice)
    assert (cupy.cuda.runtime.getDevice(), work()) == (0, 1)


def test_a_kernel_that_would_hold_the_gpu_is_not_launched(fake_gpu, explore):
    w = explore(four.matmul, floats(4096, 4096), floats(4096, 4096), target="cuda")
    w.wait()
    assert "Not measured" in text_of(w) and "predicted for" in text_of(w)
    assert not fake_gpu.launches and w.frame["time_ms"].isna().all()


def test_tune_sets_the_controls_to_the_best(explore):
    w = explore(four.saxpy, 2.0, floats(2**17), floats(2**17), space=tiled, view="history", trials=5)
    w.controls["threads"].value = 2048
    press(w, "Tune")
    w.wait()
    assert w.config == w.result.config and not w.stale and "Tuned." in text_of(w)
    assert w.profile.time_ms == w.result.frame["time_ms"].min()
    assert len(w.result.frame.merge(w.frame, on=["lanes", "threads", "time_ms"])) == 5
    assert w.tuner.button.description == "Tune"


def test_controls_work_during_a_search_and_stop_keeps_the_best_so_far(explore, monkeypatch):
    w = explore(*SAXPY, space=tiled)
    reached, may_go_on = threading.Event(), threading.Event()
    monkeypatch.setattr(w.tuner, "_on_trial", lambda trial: reached.set() or may_go_on.wait(PATIENCE_S))
    press(w, "Tune")
    assert reached.wait(PATIENCE_S)
    w.controls["lanes"].value = 2
    assert "float2" in text_of(w)
    press(w, "Stop")
    may_go_on.set()
    w.wait()
    assert "Stopped." in text_of(w) and 1 <= len(w.result.trials) < 9 and w.config == w.result.config


def test_in_the_editor_tune_searches_the_derived_space_and_can_be_undone(explore):
    w = explore(*SAXPY, trials=3)
    w.tune(wait=True)
    assert w.kernel.source == w.result.best.source and "tuner" in set(w.frame["tried_by"])
    press(w, "Undo")
    assert not w.schedule.steps


def test_a_search_that_fails_says_why(explore):
    w = explore(*SAXPY, space=lambda s, knob: s.bind("i", knob("axis", ["threadIdx.x", "threadIdx.y"])))
    w.tune(wait=True)
    assert "Cannot tune" in text_of(w) and w.result is None and w.tuner.button.description == "Tune"
