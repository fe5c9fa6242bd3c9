"""Ctrl-C at any point ends the search, and leaves nothing that would hold up the next."""

import dis
import gc
import signal
import sys
from concurrent.futures import Future
from itertools import count
from pathlib import Path

import pandas as pd
import pytest
from filelock import FileLock

import workbench as wb
from tests.support.tuning import add, six, tile
from workbench import ir
from workbench.cli import main
from workbench.ir import interning
from workbench.search import loop, tuning
from workbench.search.measure import evaluator, workers
from workbench.search.space.knobs import Knob
from workbench.search.space.search_space import TableSearchSpace
from workbench.search.stopping import search_limits
from workbench.search.storage import journal, resuming, studies
from workbench.search.strategy.candidate_pool import CandidatePool
from workbench.search.trials import Candidate, Outcome

X = wb.spec((64,), "float32")
# These change nothing, so an interrupt at one is the same as at the bytecode after it.
LOADS = {
    code for name, code in dis.opmap.items() if name.startswith(("LOAD_", "PUSH_NULL", "KW_NAMES", "PRECALL"))
}


@pytest.fixture(autouse=True)
def ordinary_ctrl_c():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def instant_trials(monkeypatch):
    monkeypatch.setattr(workers.Worker, "ask", lambda *_: Outcome())
    monkeypatch.setattr(journal.os, "fsync", lambda file: None)


def press_ctrl_c(*_):
    signal.raise_signal(signal.SIGINT)


def tune(*args, **options):
    return wb.tune(*args, **{"target": "sim", "seed": 0, "progress": False, **options})


def interrupted_everywhere(modules, event, work):
    """Run `work(n)` again and again, each time with a KeyboardInterrupt at one more line or bytecode."""
    files, tried, raised = {module.__file__ for module in modules}, set(), []

    def trace(frame, kind, _):
        if frame.f_code.co_filename not in files:
            return None
        frame.f_trace_opcodes = event == "opcode"
        # In a generator that is being thrown away, Python drops an exception. A real Ctrl-C sets a flag.
        place = (frame.f_code, frame.f_lasti, frame.f_back.f_code)
        if kind == "opcode" and frame.f_code.co_code[frame.f_lasti] in LOADS:
            return trace
        if kind == event and place not in tried and frame.f_code.co_name != "<genexpr>":
            tried.add(place)
            raised.append(place)
            raise KeyboardInterrupt
        return trace

    for number in count():
        before = sys.gettrace()
        sys.settrace(trace)
        try:
            outcome = work(number)
        except KeyboardInterrupt as interrupt:
            outcome = interrupt  # its traceback keeps the search alive, as a notebook's does
        finally:
            sys.settrace(before)
        if len(raised) == number:
            assert number > 100
            return
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler, raised[-1]
        yield number, outcome


def assert_nothing_is_held(path):
    for lock in Path(f"{path}.locks").glob("*"):
        with FileLock(lock, blocking=False):
            pass


def test_an_interrupt_at_any_bytecode_of_the_loop_leaks_no_claim_and_loses_no_trial(tmp_path, instant_trials):
    def submit(candidate, best_ms):
        future = Future()
        future.set_result(Outcome(time_ms=1.0))
        return future

    def search_in(number):
        file = journal.Journal(tmp_path / str(number))
        file.create()
        search_space = TableSearchSpace({"n": Knob("n", [0, 1])}, [{"n": 0}, {"n": 1}])
        pool = CandidatePool(search_space, lambda point: Candidate(point, str(point.labels["n"])))
        search = loop.Search(pool, studies.TrialStore("study", file), loop.Options(2), submit)
        search.enqueued = [{"n": 0}, {"n": 1}]
        return search

    def work(number):
        trace = sys.gettrace()
        sys.settrace(None)
        search = search_in(number)
        sys.settrace(trace)
        return search, search.run()

    for number, outcome in interrupted_everywhere([loop, journal, search_limits], "opcode", work):
        assert_nothing_is_held(tmp_path / str(number))
        again = search_in(number)
        if not isinstance(outcome, KeyboardInterrupt):
            assert outcome[1] is loop.Ending.INTERRUPTED and list(outcome[0].trials) == list(again.trials)
        again.run()
        assert len(again.trials) == len(again.store.study.trials) == 2


def test_an_interrupt_at_any_line_of_a_tune_leaks_no_claim(tmp_path, instant_trials):
    def work(number):
        return tune(add, X, X, space=lambda s, knob: tile(s, 32), storage=tmp_path / str(number))

    for number, outcome in interrupted_everywhere([tuning, studies, resuming, evaluator], "line", work):
        assert isinstance(outcome, KeyboardInterrupt) or outcome.interrupted
        assert_nothing_is_held(tmp_path / str(number))


def test_ctrl_c_in_a_finalizer_still_ends_the_search(monkeypatch):
    class Doomed:
        __del__ = press_ctrl_c

    add_trial = studies.TrialStore.add
    monkeypatch.setattr(studies.TrialStore, "add", lambda *args: (Doomed() and None, add_trial(*args)))
    result = tune(add, X, X, space=six)
    assert result.interrupted and len(result.trials) == 1
    table = pd.DataFrame({"n": [1, 2, 3], "time_ms": 1.0})
    assert wb.replay(table, progress=False).stop_reason == "it was interrupted"


def test_freeing_a_node_runs_no_python_code_in_which_ctrl_c_could_be_lost():
    gc.collect()
    nodes, calls = [ir.const(0.123456789 + n, ir.as_dtype("float64")) for n in range(10)], []
    alive = len(interning._alive)
    sys.setprofile(lambda frame, kind, _: kind == "call" and calls.append(frame))
    del nodes
    sys.setprofile(None)
    assert not calls and len(interning._alive) == alive - 10


@pytest.mark.parametrize("where", ["on_trial", "space", "arguments", "an error"])
def test_ctrl_c_ends_a_whole_sweep(where, monkeypatch):
    sizes = []

    def arguments(n):
        sizes.append(n)
        if where == "arguments" and n == 128:
            press_ctrl_c()
        return [wb.spec((n,))] * 2

    def space(s, knob):
        if where == "space" and sizes[-1] == 128:
            raise KeyboardInterrupt
        return six(s, knob)

    def fail(*_):
        if sizes[-1] == 128:
            press_ctrl_c()
            raise wb.KernelError("tune", "add", "it failed just then")

    if where == "an error":
        monkeypatch.setattr(tuning.Evaluator, "close", fail)
    watch = lambda trial: where == "on_trial" and sizes[-1] == 128 and press_ctrl_c()  # noqa: E731
    sweep = wb.sweep(add, [64, 128, 256], arguments, space=space, trials=2, target="sim", on_trial=watch)
    assert sweep.interrupted and sizes == [64, 128] and "interrupted" in str(sweep)
    assert len(sweep.results[64].trials) == 2


def test_the_command_reports_the_best_so_far_and_exits_as_interrupted(monkeypatch, capsys):
    add_trial = studies.TrialStore.add
    monkeypatch.setattr(studies.TrialStore, "add", lambda *args: (press_ctrl_c(), add_trial(*args)))
    assert main(["tune", "saxpy", "--target", "sim"]) == 130
    assert "The best schedule" in capsys.readouterr().out
