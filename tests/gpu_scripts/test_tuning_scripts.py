"""The GPU scripts, on a mocked GPU."""

import json
import subprocess
from dataclasses import replace

import pandas as pd
import pytest

from tuning import calibrate, counters
from workbench.cost_model import time_model

pytest.importorskip("cuda.bindings")


def test_recorded_schedules_are_rebuilt_and_a_fit_finds_the_constants_behind_their_times(fake_gpu, tmp_path):
    cases = [("saxpy", [3000]), ("embedding", [20, 64]), ("row_sum", [16, 300])]
    path = calibrate.record(tmp_path, seconds=60, each=4, cases=cases)
    frame, target = calibrate.load(path)
    assert frame.program.value_counts().tolist() == [4, 4, 4]
    assert not frame.changed.any()
    assert json.loads(path.with_suffix(".json").read_text())["card"] == target.name

    times = calibrate.predicted(frame, replace(time_model.Constants(), launch_us=9.0))
    pd.read_csv(path).assign(time_ms=times).to_csv(path, index=False)
    assert calibrate.fit(path, write=False).median_error.max() < 0.05


def test_counters_are_set_beside_those_in_nsight_computes_log(fake_gpu, tmp_path, monkeypatch):
    every_case = counters.cases
    monkeypatch.setattr(counters, "cases", lambda target: list(every_case(target))[:2])
    monkeypatch.setenv("WORKBENCH_COMMIT", "abc")

    def ncu(command):
        counters.launch_each()
        rows = [
            f'"{n}","pick_kernel","{metric}","{2048 * (n + 1):,}"'
            for n in (0, 1)
            for metric in counters.METRICS.values()
        ]
        header = ["==PROF== Connected to process 1", '"ID","Kernel Name","Metric Name","Metric Value"']
        command[command.index("--log-file") + 1].write_text("\n".join(header + rows))
        return subprocess.CompletedProcess(command, 0)

    monkeypatch.setattr(counters.subprocess, "run", ncu)
    loads = pd.read_csv(counters.compare(tmp_path, "ncu")).query("counter == 'load sectors'")
    assert loads.simulated.tolist() == loads.measured.tolist() == [2048, 4096]
    assert len(fake_gpu.launches) == 2
