"""Rebuild the kernels that were measured for data/, and score the cost model on them.

    python -m tuning.recordings data/h100-80gb-hbm3-spaces.csv

A recording is read as a table with a row for each measured kernel: its `program` and `sizes` in the gallery,
its `time_ms`, and its `schedule` as saved steps. No template takes part in rebuilding it, so a measurement
is still compared with the kernel that was measured after the default schedules have changed.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from tuning.step_table import StepTable
from workbench import cost_model
from workbench.cost_model import time_model
from workbench.kernels import GALLERY
from workbench.targets import H100, Target

VERSION = 2  # of the recordings that have a StepTable. The first had only knobs, and no version.
CALIBRATION_VERSION = 1  # a calibration has the steps in its rows
CASE = ["program", "sizes"]


def plain_schedule(name, sizes):
    return GALLERY[name].program.schedule(*GALLERY[name].make_arguments(*sizes))


def description(path):
    """The JSON file of a recording."""
    about = json.loads(path.with_suffix(".json").read_text())
    if "version" not in about:
        raise SystemExit(f"{path} does not hold the steps of its kernels, so record it again")
    known = CALIBRATION_VERSION if "target" in about else VERSION
    if about["version"] != known:
        raise SystemExit(f"{path} has version {about['version']}, and this script reads {known}")
    return about


def target_of(path):
    """The card that a recording was made on. Only a calibration stores its limits and rates."""
    about = description(path)
    if "target" in about:
        card = {
            key: tuple(value) if isinstance(value, list) else value for key, value in about["target"].items()
        }
        return replace(Target(**card), simulated=True)
    if about["card"] != "NVIDIA H100 80GB HBM3":
        raise SystemExit(f"{path} does not hold the limits and rates of its card, the {about['card']}")
    return H100


def _gallery_table(runs):
    """The default, hand-written and tuned kernels that tuning.gpu timed."""
    rows = [
        (run["kernel"], run["size"], run["ms"][label], None, steps)
        for run in runs
        for label, steps in run.get("steps", {}).items()
    ]
    return pd.DataFrame(rows, columns=["kernel", "size", "time_ms", "registers", "steps"])


def read(path):
    """The rows of a recording of times, in any of the three formats."""
    about, steps = description(path), StepTable(path)
    if path.suffix == ".json":
        table = _gallery_table(about["rows"])
    else:
        table = pd.read_csv(path, dtype={"source": str, "steps": str})
    if "schedule" in table:
        return table
    return table[["time_ms", "registers"]].assign(
        program=table.kernel,
        sizes=[json.dumps(GALLERY[name].sizes[size]) for name, size in zip(table.kernel, table["size"])],
        schedule=table.steps.map(steps.saved, na_action="ignore"),
    )


def stratified(frame, count):
    """`count` rows of each case, evenly spaced from its fastest schedule to its slowest."""
    cases = (rows.sort_values("time_ms", kind="stable") for _, rows in frame.groupby(CASE, sort=False))
    return pd.concat(rows.iloc[np.unique(np.linspace(0, len(rows) - 1, count, dtype=int))] for rows in cases)


def schedule_of(row):
    return plain_schedule(row.program, json.loads(row.sizes)).apply(row.schedule)


def with_workloads(frame, target):
    """The rows that have steps, each with its `kernel`, and its launches' workloads as `work`."""

    def workloads(row):
        compiled = {name: row.get(name) for name in ("registers", "spill_bytes")}
        return [launch.work for launch in cost_model.profile(row["kernel"].functions, **compiled).launches]

    frame = frame.dropna(subset="schedule")
    frame = frame.assign(kernel=[schedule_of(row).build(target) for row in frame.itertuples()])
    return frame.assign(work=list(map(workloads, frame.to_dict("records"))))


def predicted(frame, constants=None):
    """Each row's predicted time, by default under the package's constants."""
    return np.array([sum(time_model.time_ms(work, constants) for work in works) for works in frame.work])


def relative_errors(frame):
    return (frame.predicted_ms / frame.time_ms - 1).abs()


def accuracy(frame):
    """For each case, Spearman's rank correlation and the median relative error."""

    def of_case(rows):
        varies = min(rows.predicted_ms.nunique(), rows.time_ms.nunique()) > 1
        return pd.Series(
            {
                "schedules": len(rows),
                "rank_correlation": rows.predicted_ms.corr(rows.time_ms, method="spearman")
                if varies
                else 0.0,
                "median_error": relative_errors(rows).median(),
                "pick_over_best": rows.time_ms[rows.predicted_ms.idxmin()] / rows.time_ms.min(),
            }
        )

    return frame.groupby(CASE, sort=False).apply(of_case).astype({"schedules": int})


def scores(frame):
    """The relative error's median, 90th percentile and mean, and the mean rank correlation within cases."""
    errors = relative_errors(frame)
    return errors.median(), errors.quantile(0.9), errors.mean(), accuracy(frame).rank_correlation.mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", type=Path)
    path = parser.parse_args().path
    frame = with_workloads(read(path), target_of(path))
    frame["predicted_ms"] = predicted(frame)
    print(accuracy(frame).round(3).to_string())
    summary = "Error: median {:.1%}, 90th percentile {:.1%}, mean {:.1%}. Mean rank correlation {:.2f}."
    print(summary.format(*scores(frame)))


if __name__ == "__main__":
    main()
