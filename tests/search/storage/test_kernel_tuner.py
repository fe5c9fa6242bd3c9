import gzip
import json

import pandas as pd
import pytest

import workbench as wb
from workbench.search.storage.tables import read_table

CONFIGS = [{"block": block, "kind": kind, "width": 15} for block in (32, 64) for kind in ("float", "half")]
TIMES = [2.0, 0.5, 1.25, None]
EXPECTED = list(zip(CONFIGS, TIMES))


def entries(failure=None):
    rows = []
    for config, time in EXPECTED:
        timed = {"time": time, "times": [time, time]} if time else failure or {"time": "InvalidConfig"}
        metrics = {"GFLOP/s": 7 / time, "joules": time / 3} if time else {}
        rows.append({**config, **timed, "compile_time": 91.5, **metrics, "timestamp": "2024-01-01 10:00:00"})
    return rows


def cache(rows=None, end="}\n}", knobs=("block", "kind", "width")):
    head = json.dumps({"device_name": "A100", "tune_params_keys": knobs, "objective": "joules"})[:-1]
    lines = [f'\n"{n}": {json.dumps(row)}' for n, row in enumerate(entries() if rows is None else rows)]
    return head + ', "cache": {' + ",".join(lines) + end


def t4(timeunit="miliseconds", **fields):
    result = {"configuration": CONFIGS[0], "times": {}, "invalidity": "correct", "correctness": 1, **fields}
    return json.dumps({"metadata": {"timeunit": timeunit}, "results": [result]})


def measured(name, value, unit=""):
    return [{"name": "GFLOP/s", "value": 9.0, "unit": ""}, {"name": name, "value": value, "unit": unit}]


def rows_of(table, **options):
    return [(row.labels, row.time_ms) for row in read_table(table, **options).rows]


@pytest.fixture
def saved(tmp_path):
    def save(content, name="results.json"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


@pytest.mark.parametrize("end", ["}\n}", ",", ",\r\n", ""])
def test_a_cache_is_read_closed_or_not_whatever_its_name(saved, end):
    text = "\ufeff" + cache(end=end)
    assert rows_of(saved(text, "cache")) == rows_of(saved(gzip.compress(text.encode()))) == EXPECTED


@pytest.mark.parametrize(
    "failure",
    [
        {"joules": "RuntimeFailedConfig"},
        {"__error__": "CompilationFailedConfig", "time": 0.1},
        {"time": 1e20},
    ],
)
def test_each_version_marks_failures_in_its_own_way(saved, failure):
    assert rows_of(saved(cache(entries(failure)))) == EXPECTED


def test_a_replay_keeps_the_types_of_values(saved):
    values = ["32", 32, 4.0, 0.5, True, [1, 2], None, "InvalidConfig"]
    path = saved(
        cache([{"timestamp": value, "time": n + 1} for n, value in enumerate(values)], knobs=["timestamp"])
    )
    trials = sorted(wb.replay(path, trials=8, seed=0, progress=False).trials, key=lambda trial: trial.cost)
    assert repr([trial.config for trial in trials]) == repr([{"timestamp": value} for value in values])


@pytest.mark.parametrize(
    "text, time_ms",
    [
        (t4(measurements=measured("time", 2)), 2),
        (t4("seconds", measurements=measured("time", 2)), 2000),
        (t4("seconds", measurements=measured("Runtime", 2000, "us")), 2),
        (t4("nanoseconds", times={"runtimes": [1e6, 3e6]}, measurements=measured("compile_time", 5)), 2),
        (t4(measurements=measured("time", 2), invalidity="timeout"), None),
        (t4(measurements=measured("time", 2), correctness=0), None),
        (t4(measurements=measured("time", "RuntimeFailedConfig")), None),
    ],
)
def test_t4_units_names_and_failures(saved, text, time_ms):
    assert rows_of(saved(text)) == [(CONFIGS[0], pytest.approx(time_ms))]


@pytest.mark.parametrize(
    "text, message",
    [
        ("", "it is empty"),
        (cache()[:-20], "cut short or damaged at line 5"),
        (t4()[:-2], "cut short"),
        ("[1]", "neither"),
        (cache([], end=""), "no results"),
        ('{"cache": {}}', '"tune_params_keys" is missing'),
        (cache([3]), "entry '0' is 3, not an object"),
        (cache([{"block": 1, "time": 1}]), "no value for the knob 'kind'"),
        (cache([{"status": 1, "time": 1}], knobs=["status"]), "its knob 'status'"),
        (t4(invalidity="fine"), "of result 1 is 'fine'"),
        (t4(measurements=measured("energy", 2)), "result 1 has no time"),
        (t4(measurements=measured("time", "soon")), "'soon', not a number"),
        (t4(measurements=measured("time", 2, "cycles")), "is in 'cycles'"),
    ],
)
def test_a_bad_file_is_refused_with_its_fault(saved, text, message):
    with pytest.raises(wb.Error, match=message):
        read_table(saved(text))


@pytest.mark.parametrize("time", ["time", "time_ms"])
def test_a_table_of_results_has_no_metric_for_a_knob(saved, time):
    frame = pd.DataFrame(entries()).rename(columns={"time": time})
    assert rows_of(frame) == rows_of(saved(frame.to_csv(), "results.csv")) == EXPECTED


@pytest.mark.parametrize("metric", ["GFLOP/s", "compile_time", "times", "timestamp"])
def test_one_known_metric_shows_that_others_may_follow(metric):
    frame = pd.DataFrame(entries()).rename(columns={"time": "time_ms"})
    assert rows_of(frame[[*CONFIGS[0], "time_ms", metric, "joules"]]) == EXPECTED


@pytest.mark.parametrize("first", [["joules", "block", "kind"], ["block", "compile_time"], ["time"]])
def test_reordered_columns_need_their_knobs_named(first):
    frame = pd.DataFrame(entries())
    frame = frame[[*first, *frame.columns.drop(first)]]
    with pytest.raises(wb.Error, match="knobs="):
        read_table(frame)
    assert rows_of(frame, knobs=list(CONFIGS[0])) == EXPECTED


@pytest.mark.parametrize(
    "knobs, message", [("block", "no list"), ([], "no list"), (["blok"], "'blok' is not")]
)
def test_wrong_knobs_are_refused(knobs, message):
    with pytest.raises(wb.Error, match=message):
        wb.replay(pd.DataFrame(entries()), knobs=knobs)
