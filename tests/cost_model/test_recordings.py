"""The cost model's error on the measurements in data/ must not grow.

Each sampled kernel is lowered from its recorded steps, then counted and predicted by today's code. When the
model improves, lower the figures here to those that `pytest -s` prints.
"""

from dataclasses import replace
from functools import cache
from pathlib import Path

import pandas as pd
import pytest

from tuning import counters, recordings, records
from workbench.cost_model import time_model

DATA = records.DATA / "h100-80gb-hbm3"
COUNTERS = DATA / "counters.jsonl"
MARGIN = 1.03  # on errors, and on what a rank correlation lacks from 1

# The schedules sampled from each case, how many of them have steps, and `recordings.scores`. A gallery
# run times three schedules that are mostly within noise of each other, so their order is not held.
SCORES = {
    "calibration.jsonl": (10, 200, (0.0367, 0.1941, 0.0721, 0.8848)),
    "spaces.csv": (5, 211, (0.0504, 0.2858, 0.1124, 0.7093)),
    "mm.csv": (24, 35, (0.0735, 0.1982, 0.1207, 0.6793)),
    "gallery.jsonl": (3, 43, (0.0259, 0.0592, 0.0285, None)),
    "targets.jsonl": (3, 15, (0.0964, 0.2148, 0.1031, None)),
}
# How many recorded counts ours equal, and the mean of the difference over the larger of the two.
COUNTS = {
    "load sectors": (16, 0),
    "store sectors": (16, 0),
    "shared load wavefronts": (13, 0.145),
    "shared store wavefronts": (16, 0),
    "bank conflicts": (15, 0.0625),
    "instructions": (5, 0.0923),
}


@cache
def sample(name):
    rows = recordings.stratified(recordings.read(DATA / name), SCORES[name][0])
    return recordings.with_workloads(rows, recordings.target_of(DATA / name))


def worse_scores(name, frame, constants=None):
    *errors, rank = recordings.scores(frame.assign(predicted_ms=recordings.predicted(frame, constants)))
    print(name, len(frame), *(f"{score:.4f}" for score in (*errors, rank)))
    *held_errors, held_rank = SCORES[name][2]
    labels = "median error", "90th percentile of the error", "mean error"
    worse = [label for label, now, held in zip(labels, errors, held_errors) if not now <= MARGIN * held]
    return worse + ["rank correlation"] * (held_rank is not None and not 1 - rank <= MARGIN * (1 - held_rank))


def test_every_recording_is_held():
    with_kernels = {path.name.split(".")[0] for path in DATA.glob("*.steps.jsonl")}
    assert with_kernels == {Path(name).stem for name in (*SCORES, COUNTERS)}


@pytest.mark.parametrize("name", SCORES)
def test_predicted_times_are_no_further_from_the_measured_ones(name):
    worse, rebuilt = worse_scores(name, sample(name)), len(sample(name))
    assert not worse
    assert rebuilt >= SCORES[name][1]


@pytest.mark.parametrize("factor", [0.8, 1.2])
@pytest.mark.parametrize("constant", ["launch_us", "dram_efficiency", "issue_efficiency", "l2_latency"])
def test_a_constant_that_is_off_by_a_fifth_is_noticed(constant, factor):
    fitted = time_model.calibration()[0]
    planted = replace(fitted, **{constant: factor * getattr(fitted, constant)})
    assert any(worse_scores(name, sample(name), planted) for name in SCORES)


@pytest.mark.parametrize("term", ["l2_reads", "l2_write_lines", "l1_wavefronts", "wavefronts"])
def test_a_dropped_term_is_noticed(term):
    def without(frame):
        return frame.assign(work=[[replace(work, **{term: 0}) for work in works] for works in frame.work])

    assert any(worse_scores(name, without(sample(name))) for name in SCORES)


def test_counts_are_no_further_from_nsight_computes():
    record, target = records.Record(COUNTERS), records.card_in(DATA)
    measured = pd.DataFrame(row["counts"] for row in record.results)
    counted = pd.DataFrame(counters.counted_today(row, record, target) for row in record.results)
    errors = ((counted - measured).abs() / counted.clip(lower=measured)).fillna(0)
    now = {name: (int((column == 0).sum()), float(column.mean())) for name, column in errors.items()}
    print(now)
    assert now.keys() == COUNTS.keys()
    for name, (equal, error) in COUNTS.items():
        assert now[name][0] >= equal and now[name][1] <= MARGIN * error, name
