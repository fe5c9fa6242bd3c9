import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import optuna
import pytest

import workbench as wb
from tests.support import tuning as fixtures
from tests.support.tuning import Troubled, add, ones, row_reduction, row_space, runs_in, six, ten, tile
from workbench.search.storage import identity

X = wb.spec((4099,), "float32")
# It has no `__main__` guard, on purpose.
SCRIPT = """
import sys
import workbench as wb
from tests.support import tuning as fixtures

storage, log, trouble = sys.argv[1:]
X = wb.spec((4099,), "float32")

def space(s, knob):
    s = fixtures.tile(s, knob("threads", range(33, 43)))
    return fixtures.Troubled(s, getattr(fixtures, trouble), log)

print(len(wb.tune(fixtures.add, X, X, space=space, trials=10, seed=0, storage=storage, target="sim").frame))
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tuning.jsonl"


def start_script(path, trouble):
    script = path.with_name("script.py")
    script.write_text(SCRIPT)
    return subprocess.Popen(
        [sys.executable, script, path, path.with_name("runs"), trouble],
        env={**os.environ, "PYTHONPATH": str(Path(__file__).parents[3])},
        stdout=subprocess.PIPE,
    )


def same_search(path, trouble):
    def space(s, knob):
        return Troubled(tile(s, knob("threads", range(33, 43))), trouble, path.with_name("runs"))

    return wb.tune(add, X, X, space=space, trials=10, seed=0, storage=path, target="sim")


def new_trials(program, *args, **options):
    seen = []
    wb.tune(program, *args, **{"target": "sim", "on_trial": seen.append, **options})
    return len(seen)


def test_a_search_killed_in_its_fifth_trial_resumes_there(path):
    psutil = pytest.importorskip("psutil")
    log = path.with_name("runs")
    with start_script(path, "hang_in_the_fifth") as script:
        fixtures.wait_until(lambda: len(runs_in(log)) == 5)
        [worker] = psutil.Process(script.pid).children()
        script.send_signal(signal.SIGKILL)
    with suppress(psutil.NoSuchProcess):
        fixtures.wait_until(lambda: worker.status() == psutil.STATUS_ZOMBIE)
    before = runs_in(log)
    path.with_name("runs.resumed").touch()

    result = same_search(path, fixtures.hang_in_the_fifth)
    assert list(result.frame.threads[:4]) == before[:4]
    assert sorted(result.frame.threads) == list(range(33, 43))
    assert sorted(runs_in(log)) == sorted([*range(33, 43), before[4]])
    assert {trial.state for trial in result.study.trials} == {optuna.trial.TrialState.COMPLETE}


def test_two_processes_share_a_search_and_measure_nothing_twice(path):
    log = path.with_name("runs")
    with start_script(path, "wait_for_company") as script:
        fixtures.wait_until(lambda: runs_in(log))
        result = same_search(path, fixtures.wait_for_company)
        assert script.communicate()[0] == b"10\n"
    assert sorted(runs_in(log)) == sorted(result.frame.threads) == list(range(33, 43))
    assert len(fixtures.processes_in(log)) == 2
    # The other process never saw this one's kernels, and its winner loads here all the same.
    assert wb.load_tuned(add, X, X, storage=path, target="sim").best.source == result.best.source


def test_only_an_unchanged_request_reuses_results(path, monkeypatch):
    options = {"space": row_space, "storage": path}
    first = ones(64, 64)
    assert new_trials(row_reduction(), first, **options) == 2
    assert new_trials(row_reduction(), ones(64, 512), **options) == 2
    assert new_trials(row_reduction(), first.astype(np.float16), **options) == 2
    assert new_trials(row_reduction(wb.max), first, **options) == 2
    assert new_trials(row_reduction(), first, **options, target="sim:t4") == 2
    assert new_trials(row_reduction(), first, **options) == 0


def test_an_edit_to_the_space_keeps_only_the_kernels_that_it_leaves_alone(path):
    def space_with(lanes):
        return lambda s, knob: tile(s, 64, lanes if knob("wide", [False, True]) else 1)

    counts = [new_trials(add, X, X, space=space_with(lanes), storage=path) for lanes in (2, 4, 2, 4)]
    assert counts == [2, 1, 0, 0]


def test_trials_counts_those_that_are_stored(path):
    assert [new_trials(add, X, X, space=ten, storage=path, trials=n) for n in (3, 5, 5, 2)] == [3, 2, 0, 0]


def test_a_stored_winner_loads_without_its_space_and_serves_later_calls(path):
    program = wb.program(add.function)
    tuned = wb.tune(program, X, X, space=ten, trials=3, storage=path, target="sim")
    before = path.read_bytes()
    loaded = wb.load_tuned(program, X, X, storage=path, target="sim")
    assert (loaded.config, loaded.time_ms) == (tuned.config, tuned.time_ms)
    assert program.use(loaded).kernel(X, X).source == tuned.best.source
    assert (program(ones(4099), ones(4099)) == 2).all()
    assert path.read_bytes() == before
    with pytest.raises(wb.Error, match="another device"):
        wb.load_tuned(program, X, X, storage=path, target="sim:t4")
    with pytest.raises(wb.Error, match="these shapes"):
        wb.load_tuned(program, ones(8), ones(8), storage=path, target="sim")


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    path = tmp_path_factory.mktemp("stored") / "tuning.jsonl"
    wb.tune(add, X, X, space=six, trials=2, storage=path, target="sim")
    return path.read_bytes()


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda data: b"my notes", "not a file of tuning results"),
        (lambda data: b"SQLite format 3\0" + bytes(range(256)), "not a file of tuning results"),
        (lambda data: data.split(b"\n", 1)[1], "not a file of tuning results"),
        (lambda data: data.replace(b'format":1', b'format":2'), "version 2"),
        (lambda data: data.replace(b'"value":0.', b'"value":1.'), r"damaged at line \d"),
        (lambda data: data[:300] + b"\0" * 40 + data[340:], r"damaged at line \d"),
        (lambda data: data + b"rubbish", r"damaged at line \d"),
        (lambda data: data + b'{"op_code":4}\n', "damaged"),
    ],
)
def test_a_foreign_or_damaged_file_is_reported_and_left_as_it_is(path, stored, spoil, cause):
    path.write_bytes(spoil(stored))
    with pytest.raises(wb.Error, match=cause):
        wb.tune(add, X, X, space=six, storage=path, target="sim")
    assert path.read_bytes() == spoil(stored)


def test_a_record_that_a_crash_cut_short_loses_only_its_own_trial(path, stored):
    path.write_bytes(stored[:-20])
    with pytest.warns(UserWarning, match="half-written"):
        assert new_trials(add, X, X, space=six, trials=2, storage=path) == 1
    assert all(json.loads(line) for line in path.read_text().splitlines())


def test_optunas_own_tools_read_the_file(path, stored):
    path.write_bytes(stored)
    storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(str(path)))
    study = optuna.load_study(study_name=None, storage=storage)
    assert len(study.trials) == 2 and set(study.best_params) == {"threads", "lanes"}
    study.set_user_attr("note", "from the dashboard")
    assert new_trials(add, X, X, space=six, trials=3, storage=path) == 1


@pytest.mark.parametrize("storage", ["sqlite:///tuning.db", 3, "."])
def test_what_is_not_the_path_of_a_file_is_refused(storage):
    with pytest.raises(wb.Error, match="storage"):
        wb.tune(add, X, X, space=six, storage=storage, target="sim")


def test_refitting_the_cost_model_makes_stored_predictions_stale(tmp_path, monkeypatch):
    (tmp_path / "cost_model").mkdir()
    monkeypatch.setattr(wb, "__file__", str(tmp_path / "__init__.py"))
    versions = set()
    for constants in ("1", "2"):
        (tmp_path / "cost_model" / "constants.json").write_text(constants)
        versions.add(identity.generator_version.__wrapped__(simulated=True))
    assert len(versions) == 2
