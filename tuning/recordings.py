"""Rebuild the kernels that were measured for data/, and score the cost model on them.

    python -m tuning.recordings data/h100-80gb-hbm3-spaces.csv

A recording is read as a table with a row for each measured kernel: its `program` and `sizes` in the gallery,
its `time_ms`, and its `schedule`, as saved steps, as the knobs of the derived space, or as "hand".
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from workbench import cost_model
from workbench.auto import derive
from workbench.cost_model import time_model
from workbench.kernels import GALLERY
from workbench.search.space.knobs import configure
from workbench.targets import H100, Target

VERSION = 1  # of the files that tuning.calibrate records
CASE = ["program", "sizes"]


def plain_schedule(name, sizes):
    return GALLERY[name].program.schedule(*GALLERY[name].make_arguments(*sizes))


def target_of(path):
    """The card that a recording was made on. Only a calibration stores its limits and rates."""
    about = json.loads(path.with_suffix(".json").read_text())
    if about.get("version", VERSION) != VERSION:
        raise SystemExit(f"{path} has version {about['version']}, and this script reads {VERSION}")
    if "target" in about:
        card = {
            key: tuple(value) if isinstance(value, list) else value for key, value in about["target"].items()
        }
        return replace(Target(**card), simulated=True)
    if about["card"] != "NVIDIA H100 80GB HBM3":
        raise SystemExit(f"{path} does not hold the limits and rates of its card, the {about['card']}")
    return H100


def _row(kernel, size, time_ms, schedule, registers=None):
    sizes = json.dumps(GALLERY[kernel].sizes[size])
    return {
        "program": kernel,
        "sizes": sizes,
        "time_ms": time_ms,
        "schedule": schedule,
        "registers": registers,
    }


def _gallery_rows(path):
    """The default, hand-written and tuned kernels that tuning.gpu timed."""
    for run in json.loads(path.read_text())["rows"]:
        tuned = {} if run.get("config") == "default" else run.get("config")
        for label, schedule in {"default": {}, "hand": "hand", "tuned": tuned}.items():
            if label in run.get("ms", ()):
                yield _row(run["kernel"], run["size"], run["ms"][label], schedule)


def _space_rows(table):
    """The points that tuning.record_spaces timed. A point's other knobs are empty in the table."""
    for kernel, size, time_ms, registers, *values in table.convert_dtypes().astype(object).to_numpy():
        config = {knob: value for knob, value in zip(table.columns[4:], values) if not pd.isna(value)}
        yield _row(kernel, size, time_ms, config, registers)


def read(path):
    """The rows of a recording of times, in any of the three formats."""
    if path.suffix == ".json":
        return pd.DataFrame(_gallery_rows(path))
    table = pd.read_csv(path, dtype={"source": str})
    return table if "schedule" in table else pd.DataFrame(_space_rows(table))


def stratified(frame, count):
    """`count` rows of each case, evenly spaced from its fastest schedule to its slowest."""
    cases = (rows.sort_values("time_ms", kind="stable") for _, rows in frame.groupby(CASE, sort=False))
    return pd.concat(rows.iloc[np.unique(np.linspace(0, len(rows) - 1, count, dtype=int))] for rows in cases)


def rebuild(row, target):
    """A row's kernel as the compiler builds it today, or None if the derived space has lost its point."""
    plain = plain_schedule(row.program, json.loads(row.sizes))
    if isinstance(row.schedule, dict):
        point = configure(derive(plain.graph, target), plain, row.schedule)
        return None if row.schedule and point.config != row.schedule else point.returned.build(target)
    schedule = GALLERY[row.program].schedule(plain) if row.schedule == "hand" else plain.apply(row.schedule)
    return schedule.build(target)


def with_workloads(frame, target):
    """The rows that can be rebuilt, each with its `kernel`, and its launches' workloads as `work`."""

    def workloads(row):
        compiled = {name: row.get(name) for name in ("registers", "spill_bytes")}
        return [launch.work for launch in cost_model.profile(row["kernel"].functions, **compiled).launches]

    frame = frame.assign(kernel=[rebuild(row, target) for row in frame.itertuples()]).dropna(subset="kernel")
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
