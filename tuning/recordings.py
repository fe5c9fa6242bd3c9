"""Rebuild the kernels that were measured for data/, and score the cost model on them.

    python -m tuning.recordings data/h100-80gb-hbm3/spaces.csv

A recording is read as a table with a row for each measured kernel: its `program` and `sizes`, its `time_ms`,
and its `schedule` as saved steps. No template takes part in rebuilding it, so a measurement is still compared
with the kernel that was measured after the default schedules have changed.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import pandas as pd

from tuning.programs import PROGRAMS
from tuning.records import Record, card_in
from tuning.step_table import StepTable
from workbench import cost_model
from workbench.cost_model import time_model

CASE = ["program", "sizes"]


def plain_schedule(name, sizes):
    return PROGRAMS[name].program.schedule(*PROGRAMS[name].make_arguments(*sizes))


def target_of(path):
    """The card that a recording was made on."""
    return card_in(path.parent)


def read(path):
    """The timed kernels of a part of `tuning.gpu`, or of a table that `tuning.record_spaces` wrote."""
    if not path.is_file() or not StepTable(path).path.exists():
        raise SystemExit(f"{path} is no recording with the steps of its kernels beside it")
    if path.suffix == ".csv":
        table = pd.read_csv(path, dtype={"steps": str})
        sizes = [json.dumps(PROGRAMS[name].sizes[size]) for name, size in zip(table.kernel, table["size"])]
        table = table[["time_ms", "registers", "steps"]].assign(program=table.kernel, sizes=sizes)
    else:
        table = pd.DataFrame(
            {"program": row["program"], "sizes": json.dumps(row["sizes"]), **kernel}
            for row in Record(path).results
            for kernel in row.get("kernels", ())
        )
    return table.assign(schedule=table.steps.map(StepTable(path).saved, na_action="ignore"))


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
