"""Each test runs on the fake GPU, in a real worker process, and again on a real GPU where there is one."""

import numpy as np
import pytest

import workbench as wb
from tests.support import tuning_gpu
from tests.support.tuning import add, ones, tile
from tests.support.tuning_gpu import Sabotaged
from workbench.runtime import devices
from workbench.search.measure import evaluator, workers
from workbench.search.trials import CHECKS

X = wb.spec((4099,), "float32")


def with_faults(faults, choices):
    def space(s, knob):
        threads = knob("threads", choices)
        return Sabotaged(tile(s, threads, 2), faults.get(threads))

    return space


@pytest.mark.usefixtures("short_survey")
def test_the_search_runs_on_the_gpu_that_holds_the_arrays(gpu, monkeypatch, tmp_path):
    if devices.find_gpu().count < 2:
        pytest.skip("needs two GPUs")
    with gpu.cuda.Device(1):
        x = gpu.asarray(np.ones(4099, np.float32))
    used, find = set(), workers.worker_for
    monkeypatch.setattr(workers, "worker_for", lambda job: used.add(job.device) or find(job))
    result = wb.tune(add, x, x, trials=2, storage=tmp_path / "trials.log", progress=False)
    assert wb.load_tuned(add, x, x, storage=tmp_path / "trials.log").best.source == result.best.source
    assert (used, result.best(x, x).data.device_id) == ({1}, 1)


def test_a_compile_error_an_illegal_address_and_a_hang_are_rows_and_this_process_runs_on(gpu, monkeypatch):
    pytest.importorskip("cuda.bindings")
    space = with_faults({64: "compile", 128: "stray", 288: "spin"}, range(32, 320, 32))
    monkeypatch.setattr(evaluator, "LAUNCH_OF_TRIAL", 0)
    result = wb.tune(add, X, X, space=space, trials=9, target="cuda")
    frame = result.frame.set_index("threads")
    assert frame.status[64].startswith("compile error")
    assert frame.status[128].startswith("illegal memory access")
    assert frame.status[288].startswith("failed: never finishes")
    assert (frame.status == "ok").sum() == frame.time_ms.count() == 6
    assert frame.status[result.config["threads"]] == "ok"
    assert (gpu.asnumpy(result.best(gpu.asarray(ones(4099)), gpu.asarray(ones(4099)))) == 2).all()


def test_faults_outside_the_references_sample_and_outside_the_output_are_caught(gpu):
    faults = {
        64: tuning_gpu.nudge_one_element,
        96: tuning_gpu.poison_one_element,
        128: tuning_gpu.scribble_on_an_input,
        160: tuning_gpu.write_past_the_end,
    }
    x = wb.spec((2**18 + 2,), "float32")
    result = wb.tune(add, x, x, space=with_faults(faults, [*faults, 192]), target="cuda")
    status = result.frame.set_index("threads").status
    assert status[64].startswith("wrong result: Z[12345] is")
    assert status[96].startswith("wrong result: Z[12345] is nan")
    assert status[128].startswith("wrong result: it changed its input Y")
    assert status[160].startswith("wrong result: it wrote outside Z")
    assert result.config == {"threads": 192}
    assert "in about 16,384 of 262,146 elements" in result.checked


def test_a_full_tune_measures_cold_holds_a_final_and_is_stored(gpu, tmp_path):
    from workbench.kernels import softmax

    x = np.random.default_rng(0).standard_normal((8, 520), np.float32)
    on_gpu, options = gpu.asarray(x), {"storage": tmp_path / "tuning.jsonl", "target": "cuda"}
    result = wb.tune(softmax, on_gpu, trials=5, seed=0, **options)
    assert list(result.frame.status) == ["ok"] * 5
    assert result.measured and set(result.frame.time_source) == {f"measured on the {result.device}, cold L2"}
    assert result.frame.predicted_ms.notna().all() and result.frame.remarks.str.contains("registers").all()
    assert result.speedup >= 0.99
    contenders = (result.frame.time_ms <= 1.1 * result.frame.time_ms.min()).sum()
    assert contenders == 1 or result.time_ms == result.frame.final_ms.min() or result.default_won
    np.testing.assert_array_equal(gpu.asnumpy(on_gpu), x)
    np.testing.assert_allclose(gpu.asnumpy(result.best(on_gpu)), softmax.reference(x), rtol=1e-4)
    loaded = wb.load_tuned(softmax, x, **options)
    assert (loaded.time_ms, loaded.best.source) == (result.time_ms, result.best.source)


@pytest.mark.parametrize("cupy", ["fake"], indirect=True)
def test_even_the_first_candidate_stops_early_if_the_default_schedule_is_far_faster(gpu):
    result = wb.tune(add, X, X, space=with_faults({96: tuning_gpu.take_longer}, [96, 160]), target="cuda")
    remarks = result.frame.set_index("threads").remarks
    assert "2 runs" in remarks[96] and "stopped early" in remarks[96] and "5 runs" in remarks[160]


@pytest.mark.parametrize("cupy", ["fake"], indirect=True)
def test_a_trial_that_skipped_test_inputs_is_checked_in_full_before_it_wins(
    gpu, monkeypatch, tmp_path, request
):
    (tmp_path / "sitecustomize.py").write_text(
        "import tests.support.tuning_gpu as t\nt.install_fake_gpu()\n"
        "t.load_cupy().cuda.runtime.memGetInfo = lambda: (0, 0)\n"  # so only one test input is kept
    )
    monkeypatch.syspath_prepend(tmp_path)
    worker = workers.Worker()
    request.addfinalizer(worker.stop)
    monkeypatch.setattr(workers, "worker_for", lambda job: worker)
    options = {"target": "cuda", "storage": tmp_path / "tuning.jsonl"}
    faults = {96: tuning_gpu.take_longer_and_fail_on_large_inputs}
    wb.tune(add, X, X, space=with_faults(faults, [160]), **options)
    first = wb.tune(add, X, X, space=with_faults(faults, [160, 96]), **options)
    assert [(trial.status, trial.checks) for trial in first.trials] == [("ok", CHECKS), ("ok", 0)]
    with pytest.raises(wb.Error, match="threads=96: wrong result"):
        wb.tune(add, X, X, space=with_faults(faults, [96]), **options)
    # The default schedule is far faster, but the first row has no row to lose to.
    with pytest.raises(wb.Error, match="threads=96: wrong result"):
        wb.tune(add, X, X, space=with_faults(faults, [96]), target="cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_large_matmul_is_checked_and_hopeless_candidates_stop_early(dtype):
    from workbench.kernels import matmul

    def space(s, knob):
        s = s.split("j", knob("threads", [1, 64]), into=("block", "thread"))
        return s.bind("i", "blockIdx.y").bind("block", "blockIdx.x").bind("thread", "threadIdx.x")

    a = wb.spec((1024, 1024), dtype)
    frame = wb.tune(matmul, a, a, space=space, target="cuda").frame.set_index("threads")
    assert list(frame.status) == ["ok", "ok"]
    assert "2 runs" in frame.remarks[1] and "stopped early" in frame.remarks[1]


def test_candidates_are_measured_in_their_variant_for_a_misaligned_array(gpu):
    shifted = wb.spec((4099,), offset=1)
    result = wb.tune(add, shifted, X, space=with_faults({}, [64, 128]), target="cuda")
    assert list(result.frame.status) == ["ok", "ok"] and result.baseline.ok
