"""A candidate that never ends on the GPU is a failed row, and those after it are checked as strictly."""

import threading

import numpy as np
import pandas as pd
import pytest

import workbench as wb
from tests.support import tuning_gpu
from tests.support.tuning import add, spare_the_timeout, tile
from tests.support.tuning_gpu import Sabotaged
from workbench.cli import main
from workbench.search.measure import evaluator, workers

only_fake = pytest.mark.parametrize("cupy", ["fake"], indirect=True)

# Each of 64 threads arrives once, so a barrier that counts more never completes.
BARRIER = r"""
__global__ void twice(const float* X, float* Y) {
    __shared__ unsigned long long barrier;
    const unsigned at = __cvta_generic_to_shared(&barrier);
    if (threadIdx.x == 0) asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(at), "r"(ARRIVALS));
    __syncthreads();
    unsigned long long phase;
    asm volatile("mbarrier.arrive.shared.b64 %0, [%1];" : "=l"(phase) : "r"(at) : "memory");
    for (unsigned done = 0; !done;)
        asm volatile("{ .reg .pred p; mbarrier.test_wait.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                     : "=r"(done) : "r"(at), "l"(phase) : "memory");
    Y[threadIdx.x] = 2 * X[threadIdx.x];
}
"""


@pytest.fixture
def impatient(monkeypatch):
    """A hang costs one second, and not the six of the defaults."""
    monkeypatch.setattr(evaluator, "LAUNCH_OF_TRIAL", 0)


def space_of(faults):
    def space(s, knob):
        threads = knob("threads", list(faults))
        return Sabotaged(tile(s, threads, 2), faults[threads])

    return space


def test_by_default_the_command_ends_a_barrier_that_never_completes(gpu, tmp_path, monkeypatch):
    pytest.importorskip("cuda.bindings.nvrtc")
    if int(gpu.cuda.Device().compute_capability) < 80:
        pytest.skip("needs sm_80 or later")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "twice.cu").write_text(BARRIER)
    (tmp_path / "doubled.py").write_text("def expected(X, Y):\n    Y[:] = 2 * X\n")
    words = "twice.cu 64 64:zeros --knob ARRIVALS=65,64 --block 64 --grid 1 --against doubled.py"
    assert main(["tune", *words.split(), "--csv", "rows.csv", "--target", "cuda"]) == 0
    assert pd.read_csv("rows.csv").set_index("ARRIVALS").status.to_dict() == {
        65: "failed: never finishes: it was still running on the GPU after 6 s, and was ended",
        64: "ok",
    }


def test_the_widget_ends_on_a_kernel_that_passed(gpu, impatient):
    x = wb.spec(4099)
    widget = wb.explore(add, x, x, space=space_of({64: None, 128: "spin"}), target="cuda")
    try:
        widget.tune(wait=True)
        status = widget.result.frame.set_index("threads").status
        assert status[64] == "ok" and status[128].startswith("failed: never finishes")
        assert widget.config == {"threads": 64}
    finally:
        widget.close()
        widget.wait()


@only_fake
def test_the_widget_leaves_unproven_instructions_to_the_tuners_worker(gpu, fake_gpu, monkeypatch):
    monkeypatch.setattr(wb.ir, "PROVEN_INSTRUCTIONS", ("mma",))
    a, program = wb.spec((64, 64), "float16"), wb.kernels.matmul
    schedule = program.schedule_with({"instruction": "wgmma"}, a, a)
    widget = wb.explore(program, a, a, space=lambda s, knob: schedule, target="cuda")
    try:
        widget.wait()
        assert not fake_gpu.launches and widget.frame.time_ms.isna().all()
        widget.tune(wait=True)
        assert list(widget.result.frame.status) == ["ok"] and widget.frame.time_ms.notna().all()
    finally:
        widget.close()
        widget.wait()


def test_a_candidate_that_cannot_be_sent_to_the_worker_is_a_row():
    def space(s, knob):
        kernel = tile(s, threads := knob("threads", [64, 128])).build("sim")
        if threads == 64:
            kernel.for_worker = threading.Lock  # which cannot be pickled
        return kernel

    result = wb.tune(add, wb.spec(999), wb.spec(999), space=space, target="sim", progress=False)
    status = result.frame.set_index("threads").status
    assert status[64].startswith("crashed: it cannot be sent to the worker") and status[128] == "ok"


@only_fake
def test_a_fault_outside_the_references_sample_cannot_win_in_a_new_worker(gpu, impatient, tmp_path):
    x = wb.spec(2**18 + 2)
    options = {"target": "cuda", "storage": tmp_path / "trials.jsonl", "progress": False}
    with pytest.raises(wb.Error, match="never finishes"):
        wb.tune(add, x, x, space=space_of({64: "spin"}), **options)
    # The default schedule's trial is stored, so this candidate is the first that the new worker gets.
    with pytest.raises(wb.Error, match=r"wrong result: Z\[12345\] is"):
        wb.tune(add, x, x, space=space_of({96: tuning_gpu.nudge_one_element}), **options)


@only_fake
def test_a_hang_in_the_final_leaves_a_result_and_a_warning(gpu, monkeypatch):
    spare_the_timeout(monkeypatch, lambda subject: isinstance(subject, dict))
    x, space = np.ones(4099, np.float32), space_of({64: None, 128: tuning_gpu.hang_in_the_final})
    result = wb.tune(add, x, x, space=space, target="cuda", trial_timeout=2, progress=False)
    assert list(result.frame.status) == ["ok", "ok"] and len(result.finals) == 3  # each passed alone
    assert "Beware: one of the fastest may fail now and then" in str(result)


@only_fake
def test_a_finalist_that_fails_again_alone_cannot_win(gpu, monkeypatch):
    def retime(job, kernels):
        if any("__launch_bounds__(64)" in kernel.source for kernel in kernels.values()):
            raise workers.TrialFailure("never finishes")
        return dict.fromkeys(kernels, 1e3)

    monkeypatch.setattr(workers, "retime_finalists", retime)
    x, space = np.ones(4099, np.float32), space_of({64: None, 128: None})
    assert wb.tune(add, x, x, space=space, target="cuda", progress=False).config == {"threads": 128}
