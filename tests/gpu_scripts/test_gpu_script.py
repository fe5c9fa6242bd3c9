import json
import time

import numpy as np
import pytest

from tuning import gpu, peers, record_spaces, report
from tuning.cases import example_arguments
from workbench.kernels import GALLERY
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


@pytest.mark.parametrize("name", GALLERY)
def test_pytorch_is_timed_on_the_same_work(name):
    torch = pytest.importorskip("torch")
    program = GALLERY[name].program
    args = example_arguments(program.graph(*GALLERY[name].arguments()))
    theirs = peers.TORCH[name](
        torch, *(torch.from_numpy(a) if isinstance(a, np.ndarray) else a for a in args)
    )
    ours = program.reference(*args)
    for mine, other in zip(*(each if isinstance(each, tuple) else (each,) for each in (ours, theirs))):
        np.testing.assert_allclose(other.numpy(), mine, rtol=2e-3, atol=1e-4)
