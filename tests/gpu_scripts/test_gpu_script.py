"""The GPU script's order, its records and its runner. Cases here are calls of the standard library."""

import os
import time
from functools import partial

import pytest

from tuning import provenance, record_spaces, records
from tuning.gpu import __main__ as script
from tuning.gpu import report, runner
from tuning.gpu.parts import PARTS
from tuning.gpu.plan import Part, plan
from tuning.records import Record
from workbench.targets import H100

PASSES = partial(dict, passed=1)
ABOUT = {"card": "Some GPU", "commit": "abc", "sources": "today's"}


def part(name, cases, seconds=600, **options):
    cases = cases if isinstance(cases, dict) else dict.fromkeys(cases, PASSES)
    return Part(name, "", lambda small: cases, seconds, **options)


def due(parts, folder):
    return [(turn.part.name, "".join(turn.cases)) for turn in plan(parts, folder, ABOUT["sources"])]


def run(parts, folder, seconds=600):
    return runner.run(plan(parts, folder, ABOUT["sources"]), folder, ABOUT, seconds)


def test_what_has_never_passed_comes_first_and_then_the_oldest(tmp_path):
    rows = {
        "newer": {"a": {"date": "2027-03-01"}, "b": {"date": "2027-02-01"}},
        "older": {"a": {"date": "2027-01-01"}, "c": {"date": "2027-04-01", "error": "a hang"}},
        "table": {"a": {"date": "2027-05-01"}},
        "done": {"a": {"date": "2027-01-01", **ABOUT}, "b": {"date": "2027-01-01", "error": "", **ABOUT}},
    }
    for name, cases in rows.items():
        for case, row in cases.items():
            Record.of(tmp_path, name).add({"case": case, **row})
    parts = (
        part("done", "ab"),
        part("newer", "ab"),
        part("older", "abc"),
        part("table", "ab", is_one_table=True),
    )
    assert due(parts, tmp_path) == [("older", "bc"), ("table", "ba"), ("older", "a"), ("newer", "ba")]


def test_a_result_supersedes_all_before_it_and_a_failure_only_failures(tmp_path):
    record, seen = Record.of(tmp_path, "part"), []
    for row in ({"ms": 1}, {"error": "one"}, {"error": "two"}, {"ms": 2}):
        record.add({"case": "a", **row})
        seen.append([each.get("ms") or each["error"] for each in Record(record.path).rows])
    assert seen == [[1], [1, "one"], [1, "two"], [2]]


def test_an_error_a_crash_and_a_hang_lose_no_other_case(tmp_path):
    cases = {"raises": partial(int, "x"), "crashes": partial(os._exit, 3), "passes": PASSES}
    parts = [part("hanging", {"hangs": partial(time.sleep, 600)}, case_seconds=0.1), part("mixed", cases)]
    assert run(parts, tmp_path) == ["hanging: hangs", "mixed: raises", "mixed: crashes"]
    rows = [*Record.of(tmp_path, "hanging").rows, *Record.of(tmp_path, "mixed").rows]
    assert [row.get("error") for row in rows] == [
        "it had not ended after 0.1 s",
        "ValueError: invalid literal for int() with base 10: 'x'",
        "it crashed, with exit code 3",
        None,
    ]
    assert all(ABOUT.items() <= row.items() and row["date"] for row in rows)
    assert not due(parts, tmp_path)


def test_a_run_goes_on_where_a_budget_or_the_end_of_the_last_one_stopped_it(tmp_path, capsys):
    parts = [part("short", "ab", seconds=1e-9), part("lacking", "a", commands=("no-such-tool",))]
    assert not run(parts, tmp_path)
    assert due(parts, tmp_path) == [("short", "b"), ("lacking", "a")]
    assert "lacking: left out, as it needs no-such-tool" in capsys.readouterr().out
    slow = [part("slow", {"a": partial(time.sleep, 600)})]
    assert not run(slow, tmp_path, seconds=0.1)
    assert due(slow, tmp_path) == [("slow", "a")]


def test_a_table_waits_for_a_run_with_time_for_all_of_it(tmp_path):
    parts = [part("first", "a"), part("table", "ab", seconds=600, is_one_table=True), part("last", "a")]
    run(parts, tmp_path, seconds=600)
    assert due(parts, tmp_path) == [("table", "ab")]
    run(parts, tmp_path, seconds=600)
    assert not due(parts, tmp_path)


def test_every_part_fits_one_run():
    assert all(max(each.seconds, each.case_seconds) <= script.SECONDS < 600 for each in PARTS.values())


def test_the_report_gives_ratios_to_the_tuned_time():
    kernels = [{"label": "tuned", "time_ms": 0.2}, {"label": "default", "time_ms": 0.25}]
    row = {"case": "saxpy large", "program": "saxpy", "bytes": 6 * 10**8, "kernels": kernels, **ABOUT}
    lines = report.speeds([row | {"peers": {"copy": 0.18, "cupy": 0.5}}])
    assert lines[-1] == "| saxpy large | 200.0 | 3.00 TB/s | 90% | 80% | 2.50 | abc |"


def test_the_manual_has_the_latest_times():
    manual = (records.DATA.parent / "docs/benchmarks.md").read_text("utf-8").splitlines()
    timed = [PARTS[name] for name in ("targets", "irregular", "gallery")]
    lines = report.text(records.DATA / "h100-80gb-hbm3", timed).splitlines()
    assert not [line for line in lines if line.startswith("|") and line not in manual]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["galery"], "no part 'galery'"),
        (["gallery", "--case", "sofmax"], "no case of these parts has"),
        (["--rehearse", "--data", str(records.DATA)], "measures nothing"),
    ],
)
def test_a_mistaken_command_is_refused(capsys, words, message):
    with pytest.raises(SystemExit):
        script.main(words)
    assert message in capsys.readouterr().err


def test_a_machine_that_runs_no_kernel_leaves_no_record(tmp_path, fake_gpu, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # this process has the fake GPU, and its child has none
    with pytest.raises(SystemExit, match="Not even saxpy runs here"):
        script.main(["--data", str(tmp_path)])
    assert not list(tmp_path.iterdir())


def test_the_list_needs_no_gpu(capsys, monkeypatch):
    monkeypatch.setattr(provenance, "sources", lambda: "edited")
    assert script.main(["counters", "--list"]) == 0
    assert "counters       16 due, last run on" in capsys.readouterr().out


def test_a_small_space_is_recorded_whole_with_its_default_first():
    configs = [job[-1] for job in record_spaces.points(("saxpy", "small", H100, 100))]
    assert configs[0] == {"lanes": 4, "items": 1, "threads": 256}
    assert len({tuple(config.items()) for config in configs}) == len(configs) == 3 * 3 * 5
