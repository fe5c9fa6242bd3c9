import gzip

import numpy as np
import pandas as pd
import pytest

import workbench as wb
from workbench.search.storage.tables import read_table

CLEAN = "threads,layout,padded,time_ms\n32,row,True,1234.5\n1024,column,False,0.25\n64,row,False,\n"
ROWS = [
    ({"threads": 32, "layout": "row", "padded": True}, 1234.5),
    ({"threads": 1024, "layout": "column", "padded": False}, 0.25),
    ({"threads": 64, "layout": "row", "padded": False}, None),
]
HEADER, BODY = CLEAN.split("\n", 1)


def read(tmp_path, content):
    path = tmp_path / "times.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [(row.labels, row.time_ms) for row in read_table(path).rows]


SPELLINGS = {
    "clean": CLEAN,
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", " , "),
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "German thousands": "sep=;\n"
    + CLEAN.replace(",", ";").replace("1234.5", "1.234,5").replace("0.25", "0,25").replace("1024", "1.024"),
    "English thousands": CLEAN.replace("1234.5", '"1,234.5"').replace("1024", '"1,024"'),
    "quoted decimal commas": CLEAN.replace("1234.5", '"1234,5"').replace("0.25", '"0,25"'),
    "title, units, footer": f"Times, all\n\n{HEADER}\n,,,ms\n,,,\n{BODY}Total,,,1234.75\nFrom Monday\n",
    "header again": f"{CLEAN}{HEADER}\n",
    "empty columns": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "row numbers": "".join(f"{n or ''},{line}\n" for n, line in enumerate(CLEAN.splitlines())),
    "formatted cells": CLEAN.replace("True", "TRUE").replace("32", "32.00").replace("0.25", "2.50E-01 ms"),
    "header in words": CLEAN.replace("time_ms", "Time (ms)"),
    "failure in words": CLEAN.replace("False,\n", "False,CompilationFailed\n"),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spreadsheets_csv_reads_as_the_clean_one(tmp_path, name):
    assert read(tmp_path, SPELLINGS[name]) == ROWS


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "it is empty"),
        (HEADER, "no rows"),
        ("threads,seconds\n32,1\n", "no line names a time_ms column"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        ("x,x,time_ms\n1,2,3\n", "two columns named 'x'"),
        ("x,time_ms\n1,0,5\n", "line 2 has more cells than the header"),
        ("x;time_ms\n1;1,234\n2;2,500\n", "'1,234' on line 2 may mark decimals or thousands"),
        ("x;time_ms\n1;950\n2;1.250\n3;2.100\n", "(?s)'1.250' on line 3 may mark decimals or.*decimal="),
        ("Title\n\nx\ttime_ms\n1\t950\n\n2\t1.250\n", "'1.250' on line 6"),
        ("x;time_ms\n1.024;950\n2;12\n", "'1.024' on line 2"),
        ('x,time_ms\n"a\nb",1\nc,1 s\n', "'1 s' on line 4"),
        ("x,y,time_ms\n1,1,2\n2,1,4\nAverage,,3\n", "(?s)'Average' on line 4 may be a summary.*'Average"),
        ("x,time_ms\n1,2\n2,4\nMin,2\n", "'Min' on line 4 may be a summary"),
        ("op,y,time_ms\nadd,1,2\nmul,1,4\nTotal,,5\n", "'Total' on line 4 may be a summary"),
        ("op,y,time_ms\nadd,1,2\nmul,1,4\nTotal,2,6\n", "'Total' on line 4 may be a summary"),
        ("x,y,time_ms\n,,us\n1,1,2\n", "line 2 has no knob, only 'us'"),
        ("x,y,time_ms\n1,1,2\n,,0.1\n", "line 3 has no knob, only '0.1'"),
        ("x;time_ms\n1;0,5\n2;0.7\n", "mix decimal points and commas"),
        ("x,time_ms\n1,2\n2,12-Mar\n", "time_ms is '12-Mar' on line 3"),
        ("x,time_ms\n1,-2\n", "time_ms is '-2' on line 2"),
        ('x,time_ms\n"1,2\n3,4\n', "unexpected end of data"),
        (
            "x,time_ms,time_source\n1,2,measured on the T4\n2,1,measured on the A100\n",
            "cannot be ranked together",
        ),
    ],
)
def test_a_file_that_cannot_be_read_gets_its_cause(tmp_path, content, cause):
    with pytest.raises(wb.Error, match=cause):
        read(tmp_path, content)


def test_gzip_and_missing_files(tmp_path):
    (tmp_path / "times.csv.gz").write_bytes(gzip.compress(CLEAN.encode()))
    assert wb.replay(tmp_path / "times.csv.gz").time_ms == 0.25
    with pytest.raises(wb.Error, match="No such file"):
        wb.replay(tmp_path / "absent.csv")


def test_a_dataframes_words_stay_as_they_are():
    words = ["none", "None", "007", "n/a"]
    assert sorted(wb.replay(pd.DataFrame({"x": words, "time_ms": [1, 2, 3, 4]})).frame.x) == sorted(words)


def test_repeated_rows_count_as_their_median():
    result = wb.replay(pd.DataFrame({"x": [1, 1, 1, 2], "time_ms": [0.1, 5, 6, 3]}))
    assert sorted(result.frame.time_ms) == [3, 5]


def test_an_exported_table_replays_as_it_was_and_holds_no_formula(tmp_path):
    table = pd.DataFrame(
        {
            "=kind": ["=1+1", "-x", "'quoted", "plain"],
            "pad": pd.Series([-1, np.nan, None, 4], dtype=object),
            "time_ms": [1 / 3, 2.0, 3.0, np.nan],
        }
    )
    first = wb.replay(table, seed=0)
    first.to_csv(tmp_path / "out.csv")
    assert not any(line.startswith(("=", "-")) for line in (tmp_path / "out.csv").read_text().splitlines())
    assert {"=kind": "-x"} in [trial.config for trial in first.trials]
    for exported in (tmp_path / "out.csv", first.frame):
        again = wb.replay(exported, seed=0)
        assert [(t.config, t.time_ms, t.status) for t in again.trials] == [
            (t.config, t.time_ms, t.status) for t in first.trials
        ]


@pytest.mark.parametrize(("decimal", "best"), [(",", 950), (".", 1.25)])
def test_the_decimal_mark_can_be_given(tmp_path, decimal, best):
    (tmp_path / "times.csv").write_text("x;time_ms\n1;950\n2;1.250\n3;2.100\n")
    assert wb.replay(tmp_path / "times.csv", decimal=decimal).time_ms == best


def test_one_number_that_shows_the_decimal_mark_settles_the_rest(tmp_path):
    assert [time for _, time in read(tmp_path, "x;time_ms\n1;950,5\n2;1.250\n")] == [950.5, 1250]
    assert [time for _, time in read(tmp_path, "x;time_ms\n1;0.950\n2;1.250\n")] == [0.95, 1.25]
    assert [time for _, time in read(tmp_path, "x,time_ms\n1,950\n2,1.250\n")] == [950, 1.25]


def test_knobs_whose_values_sound_like_totals_keep_their_rows(tmp_path):
    assert read(tmp_path, "op,tile,time_ms\nsum,,0.1\nmax,,0.2\nmean,4,0.3\nmin,,\n") == [
        ({"op": "sum"}, 0.1),
        ({"op": "max"}, 0.2),
        ({"op": "mean", "tile": 4}, 0.3),
        ({"op": "min"}, None),
    ]
    assert read(tmp_path, "unroll,y,time_ms\n1,1,2\nmax,1,3\n'max,,1\n")[1:] == [
        ({"unroll": "max", "y": 1}, 3),
        ({"unroll": "max"}, 1),
    ]


@pytest.mark.parametrize("statuses", [["started", "error"], ["error", "started"]])
def test_a_row_that_says_started_hides_no_outcome(statuses):
    table = pd.DataFrame(
        {"x": [1, 1, 2, 2], "time_ms": [None] * 3 + [3], "status": [*statuses, "started", "ok"]}
    )
    assert {trial.config["x"]: trial.status for trial in wb.replay(table).trials} == {1: "error", 2: "ok"}


@pytest.mark.parametrize(
    "values",
    [
        [False, 0, 0.0, -0.0, "0", "False", None, "None", True, 1, 1.0, "1", "1.0"],
        [float("nan"), "nan", "NaN", float("inf"), -float("inf"), "inf", 1e-7, 1e22, 2**70, 1.125],
        ["", " ", " a ", "a,b", 'say "a"', "two\nlines", "a\rb", "007", "1,5", "1 000", "−1", "é", "Total"],
        [(1, 2), (1, True), (1.0, 2), "(1, 2)", (), [1, 2], {"a": 1}, ("a", "b")],
        [1.0, 2.0],
    ],
)
def test_every_value_comes_back_from_a_csv_with_its_type(tmp_path, values):
    column = pd.Series([*values, pd.NA], dtype=object)
    table = pd.DataFrame({"'Status": column, "time_ms": np.arange(1.0, len(column) + 1)})
    first = wb.replay(table.assign(y=1, time_source="recorded"), trials=len(column), seed=0)
    first.to_csv(tmp_path / "out.csv")
    for result in (first, wb.replay(first.frame), wb.replay(tmp_path / "out.csv")):
        configs = [trial.config for trial in sorted(result.trials, key=lambda trial: trial.time_ms)]
        assert [repr(config.get("Status", "absent")) for config in configs] == [
            *map(repr, values),
            "'absent'",
        ]
