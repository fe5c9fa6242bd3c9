"""The quick form of `python -m tuning.gpu --rehearse`: a cheap case of each kind, in one child process."""

from dataclasses import replace

import pytest

from tests.course.lessons import LESSONS, prose
from tests.support import rehearsal
from tuning import calibrate, provenance, recordings, records
from tuning.gpu import lessons, report, runner
from tuning.gpu.__main__ import ALL_DAY, slowed
from tuning.gpu.parts import PARTS
from tuning.gpu.plan import Turn
from workbench.cost_model import time_model
from workbench.runtime import resolve_target

pytest.importorskip("cuda.bindings")
pytest.importorskip("torch")

# The parts that are left out are other runs of pytest.
QUICK = {
    "instructions": ["wgmma int8"],
    "targets": ["transpose small"],
    "random": ["seeds from 7000008"],
    "streams": ["tests/runtime/test_side_streams.py"],
    "widget": ["saxpy"],
    "lessons": ["lesson 3"],
    "irregular": [
        "full_cumsum small",
        "histogram small",
        "kv_append small",
        "spmv small",
        "mandelbrot small",
    ],
    "calibration": ["saxpy 100003", "adam_step 1003", "row_sum 70 1000"],
    "sanitizer": ["out of bounds"],
    "gallery": ["host time"],
    "counters": ["stride 2, offset 0"],
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, turns = tmp_path_factory.mktemp("rehearsal"), []
    with rehearsal.everywhere(folder):
        for name, chosen in QUICK.items():
            part, cases = slowed(PARTS[name]), PARTS[name].cases(True)
            turns.append(Turn(part, {case: cases[case] for case in chosen}, ""))
        records.describe_card(folder, resolve_target("cuda"))
        runner.run(turns, folder, provenance.provenance(), ALL_DAY)
    return folder


def test_each_case_passes_and_is_reported(folder):
    text = report.text(folder, PARTS.values())
    assert all(f"## {name}: {len(cases)} run, 0 failed" in text for name, cases in QUICK.items()), text
    assert " failed, " not in text and "not tuned" not in text and "untuned" in text
    assert all(f"× {peer} " in text for peer in ("cupy", "torch", "cub", "cusparse", "c"))
    assert "test_side_streams.py: 5 passed" in text and "DOES NOT HOLD" not in text
    assert "load sectors: we count 4,096, and Nsight Compute 1,024" in text


def test_a_fit_finds_the_constants_behind_recorded_times(folder):
    record = records.Record.of(folder, "calibration")
    frame, _ = calibrate.load(record.path)
    assert frame.program.value_counts().tolist() == [4, 4, 4] and not frame.changed.any()
    frame["time_ms"] = recordings.predicted(frame, replace(time_model.Constants(), launch_us=9.0))
    assert calibrate.fitted(frame).launch_us == pytest.approx(9.0, rel=0.1)
    assert calibrate.fit(record.path, write=False).median_error.max() < 0.1


def test_the_measured_claims_are_in_the_lessons():
    texts = [" ".join(prose(path).replace("*", "").split()) for path in LESSONS]
    assert not [claim.words for claim in lessons.CLAIMS if claim.words not in texts[claim.lesson - 1]]
