import json
import time
from functools import partial

import numpy as np
import pytest

from tests.support import fake_cupy
from tuning import gpu, measurements, peers, record_spaces, report
from tuning.cases import example_arguments
from tuning.step_table import StepTable
from workbench.kernels import GALLERY
from workbench.runtime.launcher.arrays import to_numpy, to_torch
from workbench.targets import H100


def results_file(folder):
    path = folder / "results.json"
    path.write_text(json.dumps({"card": "Some GPU", "commit": "abc", "rows": []}))
    return path


def test_a_kernel_that_fails_does_not_end_the_run(tmp_path):
    path, pending = results_file(tmp_path), [("first", "large"), ("second", "large")]
    gpu.measure_in_children(path, pending, trials=1, deadline=time.monotonic() + 300)
    rows = json.loads(path.read_text())["rows"]
    assert [(row["kernel"], "error" in row) for row in rows] == [("first", True), ("second", True)]


def test_the_report_gives_ratios_to_the_tuned_time(tmp_path):
    path = results_file(tmp_path)
    ms = {"tuned": 0.2, "default": 0.25, "copy": 0.18, "cupy": 0.5}
    row = {"kernel": "saxpy", "size": "large", "bytes": 6 * 10**8, "flops": 1, "ms": ms}
    gpu.save(path, lambda results: results["rows"].append(row))
    assert "| saxpy | large | 200.0 | 3.00 TB/s | 90% | 80% | 2.50 |" in report.text(
        json.loads(path.read_text())
    )


def test_a_small_space_is_recorded_whole_with_its_default_first():
    configs = [job[-1] for job in record_spaces.points(("saxpy", "small", H100, 100))]
    assert configs[0] == {"lanes": 4, "items": 1, "threads": 256}
    assert len({tuple(config.items()) for config in configs}) == len(configs) == 3 * 3 * 5


def assert_same_work(name, peer, convert=lambda array: array):
    program = GALLERY[name].program
    args = example_arguments(program.graph(*GALLERY[name].arguments()), GALLERY[name].arguments())
    ours = program.reference(*args)
    theirs = peer(*(convert(a) if isinstance(a, np.ndarray) else a for a in args))
    for mine, other in zip(*(each if isinstance(each, tuple) else (each,) for each in (ours, theirs))):
        other = to_numpy(other)
        rtol = 2e-2 if other.dtype.name == "bfloat16" else 2e-3
        np.testing.assert_allclose(other.astype(float), mine, rtol=rtol, atol=1e-4)


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support")
@pytest.mark.parametrize("name", GALLERY)
def test_pytorch_is_timed_on_the_same_work(name):
    assert_same_work(name, partial(peers.TORCH[name], pytest.importorskip("torch")), to_torch)


@pytest.mark.parametrize("name", [name for name in peers.CUPY if name != "bias_gelu"])  # it needs cupyx
def test_cupy_is_timed_on_the_same_work(name):
    assert_same_work(name, partial(peers.CUPY[name], np))


@pytest.mark.gpu
@pytest.mark.parametrize("name", peers.NATIVE)
def test_nvidias_libraries_are_timed_on_the_same_work(name):
    import cupy

    assert_same_work(name, lambda *args: peers.NATIVE[name][1](cupy, *args)(), cupy.asarray)


@pytest.mark.parametrize("name", ["kv_append", "spmv"])
def test_a_case_is_checked_and_timed_though_a_peer_fails(fake_gpu, monkeypatch, tmp_path, name):
    def with_copies(array, *args, start=fake_cupy.ndarray.__init__):
        start(array, *args)
        array.data.copy_from_device_async = lambda source, size: None

    monkeypatch.setattr(fake_cupy.ndarray, "__init__", with_copies)
    monkeypatch.setattr(fake_cupy.ndarray, "fill", lambda array, x: array._values.fill(x), raising=False)
    monkeypatch.setattr(measurements, "_torch", lambda: None)
    path = results_file(tmp_path)
    StepTable.emptied(path)
    gpu.measure_all(path, [(name, "small")], trials=0)
    text = report.text(json.loads(path.read_text()))
    assert f"| {name} | small |" in text and "untuned" in text
    assert ("cusparse failed" in text) == (name == "spmv")
    if name == "kv_append":
        assert {launch.function.role[0] for launch in fake_gpu.launches[-4:]} == {"check", "update"}
