"""Every phase of a search has a limit. What hangs here would hang until the test ends, so none is timed."""

import os
import signal
import subprocess
import sys
import threading
import time
from dataclasses import replace

import optuna
import pytest

import workbench as wb
from tests.support import tuning as fixtures
from tests.support.tuning import Troubled, add, ones, tile, with_pass
from workbench.search import tuning
from workbench.search.measure import evaluator, worker_process, workers
from workbench.search.problems import Problem
from workbench.search.stopping import search_limits, timeouts
from workbench.search.storage import journal, studies
from workbench.search.trials import TimeAllowed
from workbench.search.tunables import program as tunable_program
from workbench.search.tunables.program import TunableProgram
from workbench.targets import H100

X = wb.spec((4099,), "float32")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tuning.jsonl"


@pytest.fixture
def hang():
    over = threading.Event()
    yield over.wait
    over.set()


@pytest.fixture
def own_worker(monkeypatch):
    worker = workers.Worker()
    monkeypatch.setattr(workers, "worker_for", lambda job: worker)
    yield worker
    worker.stop()


def tune(*args, **options):
    return wb.tune(*args, **{"target": "sim", "seed": 0, **options})


def three(s, knob):
    return tile(s, knob("threads", [32, 64, 96]))


def statuses(result):
    return dict(zip(result.frame.threads, result.frame.status))


def stuck_at_64(phase, stick, monkeypatch):
    """A space, one of whose configurations calls `stick` in this phase."""

    def space(s, knob):
        threads = knob("threads", [32, 64, 96])
        if threads == 64 and phase == "space":
            stick()
        if threads == 64 and phase == "pass":
            return with_pass(tile(s, threads), lambda node: stick() and node)
        return tile(s, threads)

    def sticking(owner, name, is_64):
        function = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda first, *rest: (is_64(first) and stick(), function(first, *rest))[1]
        )

    if phase == "lowering":
        sticking(evaluator, "candidate_of", lambda point: point.labels.get("threads") == 64)
    if phase == "cost model":
        sticking(wb.Kernel, "predict", lambda kernel: kernel.functions[0].block[0].value == 64)
    return space


@pytest.mark.parametrize("phase", ["space", "pass", "lowering", "cost model"])
def test_a_phase_that_hangs_is_a_row_and_a_longer_limit_tries_it_again(phase, hang, path, monkeypatch):
    fixtures.spare_the_timeout(monkeypatch, lambda kernel: False)
    hangs = []
    space = stuck_at_64(phase, lambda: hangs.append(1) or len(hangs) > 1 or hang(), monkeypatch)
    status = statuses(tune(add, X, X, space=space, trial_timeout=0.5, storage=path))
    assert status[32] == status[96] == "ok" and status[64].startswith("timed out") and len(hangs) == 1
    result = tune(add, X, X, space=space, storage=path)
    assert list(result.frame.status) == ["ok"] * 3 and len(result.study.trials) == 3


@pytest.mark.parametrize("phase", ["space", "cost model"])
def test_the_timeout_ends_a_phase_that_hangs(phase, hang, monkeypatch):
    monkeypatch.setattr(search_limits, "GRACE_S", 0.1)
    space = stuck_at_64(phase, hang, monkeypatch)
    result = tune(add, X, X, space=space, timeout=1, trial_timeout=1e9)
    assert result.stop_reason == "the time is up" and (result.best(ones(4099), ones(4099)) == 2).all()


def test_a_slow_sampler_costs_no_candidate_its_time(monkeypatch):
    class Slow(optuna.samplers.RandomSampler):
        def sample_independent(self, *args):
            time.sleep(1.2 * timeouts.SHORTEST_PHASE_S)
            return super().sample_independent(*args)

    fixtures.spare_the_timeout(monkeypatch, lambda kernel: False)
    result = tune(add, X, X, space=three, sampler=Slow(seed=0), trials=1, trial_timeout=0.1)
    assert list(result.frame.status) == ["ok"]


def test_an_endless_loop_that_was_given_up_on_is_ended():
    threads = []

    def spin():
        threads.append(threading.current_thread())
        while True:
            pass

    with pytest.raises(timeouts.PhaseTimeout, match="lowering had not ended after 1 s"):
        timeouts.run_phase(spin, "lowering", 0, lambda: None)
    fixtures.wait_until(lambda: not threads[0].is_alive())


def test_nvrtc_is_under_the_limit(hang, monkeypatch):
    gpu = replace(H100, simulated=False)
    kernel = add.kernel(X, X, target=gpu)
    monkeypatch.setattr(wb.Kernel, "compile", lambda kernel: hang())
    job = workers.Job(Problem.of(TunableProgram(add, (X, X), {}, None), gpu), 0, 0.1)
    assert workers.run_trial(job, kernel, None, TimeAllowed()).status.startswith("timed out: NVRTC")


def test_the_timeout_ends_a_default_schedule_that_hangs(hang, monkeypatch):
    monkeypatch.setattr(search_limits, "FIRST_GRACE_S", 0.1)
    monkeypatch.setattr(tunable_program, "default_schedule", lambda *_: hang())
    sweep = wb.sweep(add, {1: (X, X)}, space=three, timeout=0, target="sim")
    assert list(sweep.frame.status) == ["the time is up, and no trial gave a valid result"]


def test_stopping_ends_a_final_that_hangs(hang, monkeypatch):
    class Remote(tuning.LocalExecutor):
        def __init__(self, client, target):
            self.target, self.concurrency, self.nvrtc = target, 1, ""

        def call(self, function, job, *args):
            if function is workers.retime_finalists:
                stop.set()
                hang()
            return tuning.Outcome(time_ms=1.0)

    stop = threading.Event()
    monkeypatch.setattr(tuning, "DaskExecutor", Remote)
    result = tune(add, X, X, space=three, target=replace(H100, simulated=False), executor=1, stop=stop)
    assert result.time_ms == 1.0 and len(result.trials) == 3 and not result.finals


@pytest.mark.parametrize(
    ("code", "phase"),
    [
        ("import time; time.sleep(600)", "starting the worker"),
        (
            "import time, workbench.search.measure.runner as r\n"
            "r.BenchmarkRunner.__init__ = lambda *_: time.sleep(600)",
            "the reference",
        ),
    ],
)
def test_a_worker_that_never_gets_ready_is_given_up_on(code, phase, tmp_path, own_worker, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    exchange = workers.Worker._exchange

    def impatient(worker, job, name, *args):
        return exchange(worker, replace(job, timeout_s=0.2 if phase in name else 600), name, *args)

    with monkeypatch.context() as patch:
        patch.setattr(workers.Worker, "_exchange", impatient)
        with pytest.raises(wb.SetupError, match=f"{phase} had not ended"):
            tune(add, X, X, space=three)
    monkeypatch.setattr(search_limits, "FIRST_GRACE_S", 0.1)
    assert tune(add, X, X, space=three, timeout=0.2).stop_reason == "the time is up"


@pytest.mark.skipif(sys.platform == "win32", reason="it needs SIGSTOP")
def test_sending_to_a_frozen_worker_is_under_the_limit(own_worker):
    job = workers.Job(Problem.of(TunableProgram(add, (X, X), {}, None), H100), 0, 600)
    own_worker._load(job)
    os.kill(own_worker._process.pid, signal.SIGSTOP)
    with pytest.raises(workers.TrialFailure, match="timed out"):
        own_worker.ask(replace(job, timeout_s=0.1), "check_and_time", bytes(2**22))


def test_a_timed_out_trial_is_tried_again_only_under_a_longer_limit(path, monkeypatch):
    def new_trials(seconds):
        seen = []
        result = tune(
            add, X, X, space=three, trials=3, storage=path, trial_timeout=seconds, on_trial=seen.append
        )
        return len(seen), list(result.frame.status).count("ok"), result.baseline.ok

    def slow(worker, job, method, kernel, *rest):
        if job.timeout_s < 60 and kernel.functions[0].block[0].value != 32:
            raise workers.TrialFailure(
                f"timed out: it had not ended after {job.timeout_s:g} s"
            )  # as in 0.1.0
        return tuning.Outcome()

    monkeypatch.setattr(workers.Worker, "ask", slow)
    assert [new_trials(seconds) for seconds in (10 / 3, 10 / 3, 2, 60, 2)] == [
        (3, 1, False),
        (0, 1, False),
        (0, 1, False),
        (2, 3, True),
        (0, 3, True),
    ]


def test_a_trial_whose_worker_was_killed_is_tried_again_and_one_that_segfaulted_is_not(path):
    troubles = {64: fixtures.segfault, 96: fixtures.be_killed}

    def space(s, knob):
        threads = knob("threads", [32, 64, 96])
        return Troubled(tile(s, threads), troubles.pop(threads, None))

    assert "signal 9" in statuses(tune(add, X, X, space=space, storage=path))[96]
    status = statuses(tune(add, X, X, space=space, storage=path))
    assert "signal 11" in status[64] and status[96] == "ok"


def test_a_claim_of_a_stuck_process_is_waited_for_only_so_long(path, monkeypatch):
    stuck = journal.Journal(path)
    monkeypatch.setattr(search_limits, "SHORTEST_SETUP_S", 0)
    fixtures.spare_the_timeout(monkeypatch, lambda kernel: False)
    with monkeypatch.context() as patch:
        patch.setattr(studies.TrialStore, "claim", lambda store, digest: stuck.claim(store._prefix + digest))
        patch.setattr(studies.TrialStore, "set_baseline", lambda *_: None)
        patch.setattr(studies.TrialStore, "add", lambda *_: signal.default_int_handler(0, None))
        patch.setattr(studies.TrialStore, "claims_of_others", lambda *_: set())
        tune(add, X, X, space=three, storage=path)
    assert len(stuck._claims) == 2
    with monkeypatch.context() as patch:
        patch.setattr(search_limits, "FIRST_GRACE_S", 0.1)
        assert tune(add, X, X, space=three, storage=path, timeout=0.2).stop_reason == "the time is up"
    assert list(tune(add, X, X, space=three, storage=path, trial_timeout=0.2).frame.status) == ["ok"] * 3
    stuck.release_all()


def test_the_lock_of_a_stuck_process_is_waited_for_only_so_long(path, monkeypatch):
    stuck = journal.Journal(path)
    stuck.create()
    monkeypatch.setattr(journal, "LOCK_PATIENCE_S", 0.1)
    with stuck.locked(), pytest.raises(wb.Error, match="another process has kept it locked"):
        tune(add, X, X, space=three, storage=path)


SPY = """
import os, sys, threading, traceback

def note(event, args):
    if event == "import" and args[0] in ("numpy", "colorsys"):
        others = [frame for ident, frame in sys._current_frames().items() if ident != threading.get_ident()]
        names = {each.name for frame in others for each in traceback.extract_stack(frame)}
        is_null = os.path.samestat(os.fstat(0), os.stat(os.devnull))
        print("imported", args[0], is_null, "receive" in names, len(others), file=sys.stderr, flush=True)

sys.addaudithook(note)
"""


def test_nothing_reads_standard_input_while_the_worker_imports(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SPY)
    command = [sys.executable, "-m", worker_process.__name__, str(os.getpid())]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, env=environment, **pipes) as process:
        worker_process.send(process.stdin, b"ccolorsys\nrgb_to_hsv\n.")  # a pickle that needs one more module
        assert worker_process.receive(process.stdout)
        log = process.communicate()[1].decode()
    # The one other thread watches the parent.
    assert set(log.splitlines()) == {"imported numpy True False 1", "imported colorsys True False 1"}
