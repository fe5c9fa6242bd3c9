"""What follows a change without blocking it: the compiler, the GPU and the tuner."""

import threading

import pytest

import workbench as wb
from tests.ui.subjects import SAXPY, floats, text_of, tiled
from tuning.benchmarks import four_kernels as four
from workbench import cost_model, cuda
from workbench.runtime import resolve_target
from workbench.ui.widget import background, deferred_results
from workbench.wording import duration

PATIENCE_S = 60


@pytest.fixture(autouse=True)
def no_settling(monkeypatch):
    monkeypatch.setattr(deferred_results, "SETTLE_S", 0)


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


def test_the_sentence_the_tiles_and_the_views_all_take_nvrtcs_registers(explore, monkeypatch):
    def greedy_compiler(text, arch, line_info):
        return cuda.Compiled(arch, b"", ".version", "", 255, 0, 0, 0)

    monkeypatch.setattr(cuda, "compile_source", greedy_compiler)
    w = explore(four.saxpy, 2.0, floats(2**24), floats(2**24), space=tiled, config={"threads": 256})
    w.pin()
    w.wait()
    refined = cost_model.profile(w.kernel.functions, registers=255)
    assert refined.occupancy == 0.125 and w.profile.occupancy == 1
    assert "12% occupancy" in text_of(w) and "255 registers, by NVRTC" in text_of(w)
    assert w.profile.verdict not in text_of(w) and "latency" in text_of(w)
    # The time stays the one that History and Tune rank by, and the other is named beside it.
    assert f"{duration(w.frame['time_ms'][0])} predicted" in text_of(w)
    assert f"With NVRTC's figures this one would be {duration(refined.predicted_ms)}" in text_of(w)
    for view, words in (("occupancy", "8 of its 64 warp slots: 12%"), ("compare", "occupancy12%12%")):
        w.view = view
        assert words in text_of(w)


def test_the_advice_follows_with_its_steps(explore):
    w = explore(four.saxpy, 2.0, floats(2**24), floats(2**24), space=tiled)
    w.wait()
    advice = w.profile.advise()
    assert advice.steps and advice.words in text_of(w) and advice.steps in text_of(w)


def test_a_schedule_that_was_pinned_in_passing_is_measured_too(cupy, explore, monkeypatch):
    monkeypatch.setattr(deferred_results, "SETTLE_S", PATIENCE_S)
    w = explore(*SAXPY, space=tiled, target="cuda")
    w.pin()
    monkeypatch.setattr(deferred_results, "SETTLE_S", 0)
    w.controls["lanes"].value = 4
    w.wait()
    assert "pinned, measured" in text_of(w) and w.frame["time_ms"].notna().all()
