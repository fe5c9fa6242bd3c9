import os
import signal
import threading

import numpy as np
import optuna
import pandas as pd
import pytest
import sympy

import workbench as wb
from tests.support import tuning as fixtures
from tests.support.tuning import Troubled, add, ones, runs_in, six, ten, tile
from workbench.runtime.verify.oracles import GraphOracle

X = wb.spec((4099,), "float32")


def tune(*args, **options):
    return wb.tune(*args, **{"target": "sim", "seed": 0, **options})


def test_the_callers_arrays_are_left_alone_and_the_winner_runs_in_place():
    y, x = 5 * ones(256), 2 * ones(256)
    result = tune(add, y, x, space=six, trials=6)
    assert (y == 5).all() and (x == 2).all()
    result.best(y, x, out=y)
    assert (y == 7).all()


def test_six_configurations_are_tried_once_each_and_then_the_space_is_exhausted(tmp_path):
    log = tmp_path / "runs"
    result = tune(add, X, X, space=lambda s, knob: Troubled(six(s, knob), log=log), trials=25)
    assert sorted(zip(result.frame.threads, result.frame.lanes)) == [
        (t, n) for t in (32, 64, 128) for n in (1, 4)
    ]
    assert list(result.frame.status) == ["ok"] * 6
    kinds = len(GraphOracle(add.graph(X, X), {}).test_inputs().kinds)
    reused = sum(trial.digest == result.baseline.digest for trial in result.trials)
    assert len(log.read_text().splitlines()) == kinds * (6 - reused)
    assert result.exhausted and "the space is exhausted" in str(result)
    assert result.study.best_params == result.config


def test_times_on_the_simulator_are_predictions_and_the_cost_model_orders_the_trials():
    big = wb.spec((2**20,), "float32")
    result = tune(add, big, big, space=six, trials=2, target="sim:t4")
    plain = add.schedule(big, big)
    times = [tile(plain, t, n).build("sim:t4").profile().time_ms for t in (32, 64, 128) for n in (1, 4)]
    assert result.trials[0].time_ms == min(times)
    assert result.time_ms == result.best.profile().time_ms
    assert not result.measured and "predicted for the T4" in str(result)
    with pytest.raises(wb.Error, match="all times are predicted"):
        result.plot_predictions()


def test_illegal_and_same_code_configurations_cost_no_trial():
    def space(s, knob):
        knob("ignored", ["a", "b"])
        return tile(s, knob("threads", [64, 128, 2048]))

    result = tune(add, X, X, space=space, trials=10)
    assert sorted(result.frame.threads) == [64, 128]
    reasons = sorted(result.rejected.status)
    assert len(reasons) == 4 and "2048" in reasons[0] and reasons[-1].startswith("same code as")


def test_a_space_with_nothing_legal_gives_the_reason():
    with pytest.raises(wb.ScheduleError, match=r"none of the 2 configurations tried is valid.*2048|4096"):
        tune(add, X, X, space=lambda s, knob: tile(s, knob("threads", [2048, 4096])))


@pytest.mark.parametrize(
    "sampler", [lambda: None, lambda: optuna.samplers.TPESampler(seed=0, n_startup_trials=2)]
)
def test_knobs_may_depend_on_earlier_ones(sampler):
    def space(s, knob):
        if not knob("wide", [False, True]):
            return tile(s, knob("threads", [32, 64]))
        return tile(s, *knob("shape", [(knob("threads", [96, 128]), lanes) for lanes in (2, 4)]))

    result = tune(add, X, X, space=space, sampler=sampler())
    assert result.exhausted
    assert sorted(result.frame["shape"].dropna()) == [(96, 2), (96, 4), (128, 2), (128, 4)]
    assert sorted(result.frame.threads) == [32, 64, 96, 96, 128, 128]


def test_a_space_of_a_billion_points_is_searched_without_being_listed():
    def space(s, knob):
        threads = 32 + sum(knob(f"part{n}", range(10)) * (n + 1) for n in range(9))
        return tile(s, threads)

    assert len(tune(add, X, X, space=space, trials=5).frame) == 5


def test_the_default_schedule_wins_only_over_a_space_that_is_slower():
    big = wb.spec((2**20,), "float32")
    result = tune(add, big, big, space=lambda s, knob: tile(s, knob("threads", [1, 2])))
    assert len(result.frame) == 2 and result.default_won and "Best: the default schedule" in str(result)
    assert result.best.source == add.kernel(big, big, target="sim").source
    assert result.time_ms < result.frame.time_ms.min()


def test_a_derived_space_starts_with_the_default_schedule_and_a_seed_repeats_it():
    rows, x = fixtures.row_reduction(), np.random.default_rng(0).random((40, 300), np.float32)
    first, again = (tune(rows, x, trials=5) for _ in range(2))
    assert first.trials[0].digest == first.baseline.digest and len(first.frame) == 5
    assert first.time_ms <= first.baseline.time_ms and not first.default_won
    pd.testing.assert_frame_equal(first.frame, again.frame)
    np.testing.assert_allclose(first.best(x), x.sum(axis=1), rtol=1e-5)


def test_constants_reach_the_program_even_under_the_names_of_options():
    @wb.program
    def scale(A, *, factor, seed=0):
        return wb.compute(A.shape, lambda i: A[i] * factor + seed)

    result = tune(scale, X, space=six, trials=1, factor=3, constants={"seed": 1})
    assert (result.best(ones(4099)) == 4).all()


def test_a_crash_a_kill_and_a_hang_become_rows_and_the_search_goes_on(monkeypatch):
    troubles = {64: fixtures.segfault, 96: fixtures.be_killed, 160: fixtures.hang}

    def space(s, knob):
        threads = knob("threads", [32, 64, 96, 160, 192])
        return Troubled(tile(s, threads), troubles.get(threads))

    fixtures.spare_the_timeout(monkeypatch, lambda kernel: getattr(kernel, "trouble", None) is fixtures.hang)
    status = tune(add, X, X, space=space, trial_timeout=0.2).frame.set_index("threads").status
    assert status[32] == status[192] == "ok"
    assert "signal 11" in status[64] and "signal 9" in status[96] and status[160].startswith("timed out")


def test_ctrl_c_during_a_trial_returns_the_best_so_far(tmp_path, request):
    log = tmp_path / "runs"
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))

    def press_ctrl_c():
        fixtures.wait_until(lambda: len(runs_in(log)) == 5)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=press_ctrl_c, daemon=True).start()
    result = tune(
        add,
        X,
        X,
        space=lambda s, knob: Troubled(
            tile(s, knob("threads", range(33, 43))), fixtures.hang_in_the_fifth, log
        ),
    )
    assert (len(result.frame), result.stop_reason) == (4, "it was interrupted")
    assert (result.best(ones(4099), ones(4099)) == 2).all()


def test_a_background_thread_can_watch_and_stop_a_search():
    stop, seen, results = threading.Event(), [], []

    def watch(trial):
        seen.append(trial)
        if len(seen) == 3:
            stop.set()

    thread = threading.Thread(
        target=lambda: results.append(tune(add, X, X, space=ten, on_trial=watch, stop=stop))
    )
    thread.start()
    thread.join()
    assert results[0].trials == tuple(seen) and len(seen) == 3


def test_a_search_with_no_time_still_gives_a_kernel():
    result = tune(add, X, X, space=ten, timeout=0)
    assert len(result.frame) <= 1 and result.stop_reason == "the time is up"
    assert (result.best(ones(4099), ones(4099)) == 2).all()


def test_a_bug_that_one_configuration_meets_costs_only_that_one(monkeypatch):
    predict = wb.Kernel.predict

    def buggy(kernel, *args):
        return 1 / 0 if kernel.functions[0].block[0].value == 32 else predict(kernel, *args)

    monkeypatch.setattr(wb.Kernel, "predict", buggy)
    with pytest.warns(UserWarning, match="threads=32.*ZeroDivisionError"):
        result = tune(add, X, X, space=six)
    assert sorted(result.frame.threads[result.frame.status == "ok"]) == [64, 64, 128, 128]


def test_a_problem_too_large_to_simulate_says_what_was_checked():
    huge = wb.spec((2**28 + 3,), "float32")
    result = tune(add, huge, huge, space=six, trials=1)
    assert "simulated at Y[262147], X[262147] (the best at Y[524291], X[524291])" in result.checked
    assert "Y[268435459], X[268435459] is too large to simulate" in str(result)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: tune(add.function, X, X), "it is not a program"),
        (lambda: tune(add, *[wb.spec((sympy.Symbol("n"),), "float32")] * 2), "symbolic size n"),
        (lambda: tune(add, ones(0), ones(0)), "its result is empty"),
        (lambda: tune(add, X, X, trails=3), "trails"),
        (lambda: tune(add, X, X, executor=object()), "not a Dask client"),
        (lambda: tune(add, X, X, space=lambda s, knob: tile(s, knob("status", [32]))), "column of that name"),
    ],
)
def test_bad_requests_are_explained(call, cause):
    with pytest.raises(wb.Error, match=cause):
        call()


def test_a_sweep_has_a_row_for_each_size_and_outlives_one_that_fails():
    def space(s, knob):
        return s.bind("i", knob("axis", ["threadIdx.x", "threadIdx.y"]))

    sweep = wb.sweep(add, [64, 4096, 512], lambda n: [wb.spec((n,))] * 2, space=space, target="sim")
    assert list(sweep.frame["size"]) == [64, 4096, 512]
    assert list(sweep.frame.status == "ok") == [True, False, True]
    assert sweep.frame.time_ms[2] == sweep.results[512].time_ms
    assert list(sweep.plot().axes[0].lines[1].get_xdata()) == [64, 512, 4096]


def test_auto_names_the_derived_space_as_it_does_for_explore():
    named, left_out = (tune(add, X, X, trials=2, **options) for options in ({"space": "auto"}, {}))
    pd.testing.assert_frame_equal(named.frame, left_out.frame)
