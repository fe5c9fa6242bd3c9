"""A wrong candidate never wins, however it is wrong and whatever inputs the caller gave."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import workbench as wb
from tests.runtime.programs import floats
from tests.runtime.verify.test_checking import one_pass_norm
from tests.support.tuning import across_threads, add, ones, row_reduction, six, tile, with_pass
from workbench import ir
from workbench.auto import default_schedule
from workbench.search.measure.inputs import make_test_input
from workbench.search.measure.runner import BenchmarkRunner
from workbench.search.problems import Problem
from workbench.search.trials import CHECKS
from workbench.search.tunables.program import TunableProgram
from workbench.targets import H100


def runner_for(program, *args):
    return BenchmarkRunner(Problem.of(TunableProgram(program, args, {}, None), H100))


def sum_of_first(count):
    @wb.program
    def total(X):
        k = wb.axis(count, "k")
        return wb.compute((1,), lambda i: wb.sum(X[k], k), name="S")

    return total


def test_a_fast_sum_that_gives_992_for_1000_cannot_win():
    x = ones(1000)

    def space(s, knob):
        if knob("broken", [False, True]):
            return across_threads(sum_of_first(992).schedule(x), 32)
        return across_threads(s, 2)

    result = wb.tune(sum_of_first(1000), x, space=space, target="sim")
    right, broken = result.frame.sort_values("broken").itertuples()
    assert broken.predicted_ms < right.predicted_ms and np.isnan(broken.time_ms)
    assert broken.status.startswith("wrong result: S[0] is 992 against 1000")
    assert result.config == {"broken": False} and result.best(x) == 1000


def test_if_all_candidates_are_wrong_none_is_returned():
    def space(s, knob):
        return across_threads(sum_of_first(992).schedule(ones(1000)), knob("threads", [32, 64]))

    with pytest.raises(wb.Error, match=r"none of the 2 candidates is valid.*992 against 1000"):
        wb.tune(sum_of_first(1000), ones(1000), space=space, target="sim")


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int8"])
@pytest.mark.parametrize("weight", [0, 2])
@pytest.mark.parametrize("position", [0, 1023, 1024, 4098])
def test_one_dropped_or_doubled_term_of_a_long_sum_is_caught(dtype, weight, position):
    @wb.program
    def rows(X):
        k = wb.axis(X.shape[1], "k")
        return wb.compute(
            X.shape[:1], lambda i: wb.sum(wb.where(k == position, weight, 1) * X[i, k], k), name="S"
        )

    x = wb.spec((2, 4099), dtype)
    faulty = across_threads(rows.schedule(x), 256).build("sim")
    assert runner_for(row_reduction(), x).check_and_time(faulty, None).status.startswith("wrong result")


@pytest.mark.parametrize("reduce", [wb.sum, wb.max, wb.min, wb.argmax])
@pytest.mark.parametrize(
    "x", [np.zeros((1, 3001), np.float32), wb.spec((3, 3001), "float16")], ids=["zeros", "spec"]
)
def test_a_dropped_tail_is_caught_with_zeros_or_specs_and_a_right_kernel_passes(reduce, x):
    runner = runner_for(row_reduction(reduce), x)
    faulty, right = (across_threads(row_reduction(reduce, dropped).schedule(x), 128) for dropped in (1, 0))
    assert runner.check_and_time(faulty.build("sim"), None).status.startswith("wrong result")
    assert runner.check_and_time(right.build("sim"), None).status == "ok"
    assert runner.check_and_time(faulty.build("sim"), None).status.startswith("wrong result")


def test_a_sum_of_more_terms_than_float32_can_count_still_has_an_exact_probe():
    length = 2**25 + 5
    problem = Problem.of(
        TunableProgram(sum_of_first(length), [wb.spec((length,), "float32")], {}, None), H100
    )
    test_input = make_test_input(problem, "whole numbers")
    [x] = test_input.args
    assert test_input.expected.compare([x.sum(keepdims=True)]).ok
    assert not test_input.expected.compare([x[:-1].sum(keepdims=True)]).ok


def test_a_factor_of_zero_hides_nothing():
    def scaled(shift):
        return wb.program(lambda a, X: wb.compute(X.shape, lambda i: a * (X[i] + shift), name="Z"))

    faulty = tile(scaled(1).schedule(0.0, ones(64)), 32).build("sim")
    assert runner_for(scaled(0), 0.0, ones(64)).check_and_time(faulty, None).status.startswith("wrong result")


def test_indices_that_obey_rules_of_their_own_are_kept():
    @wb.program
    def gather(T, I):  # noqa: E741
        return wb.compute(I.shape, lambda i: T[I[i] - 1000], name="G")

    args = ones(50), np.arange(1000, 1040, dtype=np.int32)
    assert (
        runner_for(gather, *args).check_and_time(tile(gather.schedule(*args), 32).build("sim"), None).status
        == "ok"
    )


@pytest.mark.parametrize("length", [64, 2**26])
def test_a_pass_that_breaks_a_kernel_is_caught_at_any_size(length):
    def subtract(node):
        is_sum = isinstance(node, ir.Apply) and node.op == "add" and node.dtype.is_float
        return node.args[0] - node.args[1] if is_sum else node

    def space(s, knob):
        return with_pass(tile(s, 64), subtract) if knob("broken", [True, False]) else tile(s, 64)

    x = wb.spec((length,), "float32")
    frame = wb.tune(add, x, x, space=space, target="sim").frame.sort_values("broken")
    assert [status.split(":")[0] for status in frame.status] == ["ok", "wrong result"]


def test_a_smaller_problem_keeps_its_tails():
    tunable = TunableProgram(row_reduction(), [wb.spec((4096, 2**20 + 3), "float32")], {}, None)
    problem = Problem.of(tunable, H100)
    assert problem.oracle.work == 4096 * (2**20 + 3)
    assert problem.shrunk(tunable, 2**17, 2**20).shapes == "X[256, 259]"


def right_and_broken(schedule_of, rule):
    return lambda s, knob: (
        with_pass(schedule_of(s), rule) if knob("broken", [True, False]) else schedule_of(s)
    )


def statuses(result):
    return result.frame.sort_values("broken").status.tolist()


def without(op):
    def rule(node):
        return node.args[0] if isinstance(node, ir.Apply) and node.op == op and node.dtype.is_float else node

    return rule


@wb.program
def capped_product(A, B):
    k = wb.axis(A.shape[1], "k")
    return wb.compute(
        (len(A), B.shape[1]), lambda i, j: wb.sum(wb.minimum(A[i, k], 6) * B[k, j], k), name="C"
    )


def default(s):
    return default_schedule(s, H100)


def test_a_large_product_whose_pass_drops_a_clamp_cannot_win():
    a = np.random.default_rng(0).uniform(0, 30, (256, 256)).astype(np.float32)
    result = wb.tune(capped_product, a, a, space=right_and_broken(default, without("min")), target="sim")
    assert [status.split(":")[0] for status in statuses(result)] == ["ok", "wrong result"]
    np.testing.assert_allclose(result.best(a, a), np.minimum(a, 6) @ a, rtol=1e-4)


@pytest.mark.parametrize("size", [2**23 + 5, 2**24])
def test_a_fault_that_only_the_users_data_shows_cannot_win_at_any_size(size):
    def rule(node):
        is_sum = isinstance(node, ir.Apply) and node.op == "add" and node.dtype.is_float
        return ir.Select(node.equals(84.5), ir.const(0, node.dtype), node) if is_sum else node

    x = np.full(size, 42.25, np.float32)
    result = wb.tune(add, x, x, space=right_and_broken(lambda s: tile(s, 256, 4), rule), target="sim")
    assert statuses(result)[0] == "ok" and statuses(result)[1].endswith("(on your inputs)")
    assert "at that size against the reference in sampled blocks, on your inputs" in result.checked


def test_a_grid_that_is_too_small_only_at_full_size_cannot_win():
    def cap(function):
        return replace(function, grid=(ir.const(min(function.grid[0].value, 4096)), ir.ONE, ir.ONE))

    def space(s, knob):
        return tile(s, 256).build(
            "sim", (*wb.PIPELINE, cap) if knob("broken", [True, False]) else wb.PIPELINE
        )

    x = wb.spec((2**24,))
    assert "is never written" in statuses(wb.tune(add, x, x, space=space, target="sim"))[1]


def test_indices_that_overflow_only_at_full_size_cannot_win():
    def space(s, knob):
        return tile(s, 256, 4).build("sim", index_bits=32 if knob("broken", [True, False]) else 64)

    x = wb.spec((3 * 2**30,))
    right, broken = statuses(wb.tune(add, x, x, space=space, target="sim"))
    assert right == "ok" and broken.startswith("failed: 32-bit overflow")


def insisting_on(size):
    @wb.program
    def double(X):
        assert X.shape == (size,)
        return wb.compute(X.shape, lambda i: 2 * X[i], name="Y")

    return double


def test_a_program_that_cannot_shrink_is_checked_in_sampled_blocks():
    space = right_and_broken(lambda s: tile(s, 256, 4), without("mul"))
    result = wb.tune(insisting_on(2**23 + 4), wb.spec((2**23 + 4,)), space=space, target="sim")
    assert [status.split(":")[0] for status in statuses(result)] == ["ok", "wrong result"]


def test_a_candidate_whose_values_cannot_be_checked_cannot_win():
    with pytest.raises(wb.Error, match="values not checked"):
        wb.tune(insisting_on(2**32), wb.spec((2**32,)), space=six, target="sim")


def test_tuning_on_data_that_no_kernel_can_be_judged_on_fails_with_advice():
    with pytest.raises(wb.Error, match=r"values not checked.*elements of Y could be judged"):
        wb.tune(one_pass_norm, 1000 + floats(8, 1024), trials=2, target="sim")


@pytest.mark.parametrize(
    "unusual", [lambda x: x.astype(">f4"), lambda x: x[::-1], lambda x: np.broadcast_to(x[:1], x.shape)]
)
def test_unusual_arrays_tune_like_plain_ones(unusual):
    x = unusual(floats(256))
    assert set(wb.tune(add, x, x, space=six, trials=2, target="sim").frame.status) == {"ok"}


def test_a_made_up_index_that_is_out_of_range_fails_no_candidate():
    @wb.program
    def following(T, ids):
        return wb.compute(ids.shape, lambda i: T[ids[i] | 1], name="G")

    args = floats(10**5 + 1), np.arange(2**21, dtype=np.int32) % 99_999
    assert wb.tune(following, *args, trials=1, target="sim").frame.status.tolist() == ["ok"]


@wb.program
def at_squares(T, ids):
    """Made-up ids run up to the length of T, so most of their squares are out of range."""
    return wb.compute(ids.shape, lambda i: T[ids[i] * ids[i]], name="G")


def test_a_program_that_refuses_every_test_input_has_no_winner():
    with pytest.raises(wb.Error, match=r"values not checked.*pass arrays"):
        wb.tune(at_squares, wb.spec((70,)), wb.spec((300,), "int32"), trials=2, target="sim")


@wb.program
def at_values(T, X):
    """Of the test inputs, only those near 0 give an index in range."""
    return wb.compute(X.shape, lambda i: T[abs(X[i]).astype("int32")], name="G")


@pytest.mark.parametrize("size", [300, 2**23 + 5])
def test_the_report_lists_only_the_inputs_that_were_run(size, tmp_path):
    args = floats(70), np.full(size, 3, np.float32)
    tune = partial(wb.tune, at_values, *args, trials=1, target="sim", storage=tmp_path / "tuning.jsonl")
    checked = tune().checked
    assert "your inputs" in checked and "random inputs" in checked and "large" not in checked.split(";")[0]
    assert tune().checked == checked


def test_stored_trials_that_could_not_be_judged_are_tried_again_on_other_arrays(tmp_path):
    tune = partial(wb.tune, one_pass_norm, trials=2, seed=0, target="sim", storage=tmp_path / "tuning.jsonl")
    with pytest.raises(wb.Error, match="values not checked"):
        tune(1000 + floats(8, 1024))
    result = tune(floats(8, 1024))
    assert result.frame.status.tolist() == ["ok", "ok"] and result.baseline.ok


def test_probes_that_there_is_no_room_for_are_still_run(monkeypatch):
    monkeypatch.setattr("workbench.search.measure.runner.HOST_BYTES", 0)
    a = wb.spec((16, 16))
    runner, schedule = runner_for(capped_product, a, a), capped_product.schedule(a, a)
    assert len(runner.test_inputs) == 1 and runner.check_and_time(schedule.build("sim"), None).status == "ok"
    assert runner.check_and_time(with_pass(schedule, without("min")), None).status.startswith("wrong result")


def test_a_trial_that_was_checked_briefly_is_checked_in_full_before_it_wins(tmp_path):
    x = wb.spec((2**24,))
    options = {"storage": tmp_path / "tuning.jsonl", "target": "sim"}
    first = wb.tune(add, x, x, space=six, **options)
    slowest = max(first.trials, key=lambda trial: trial.cost)
    assert (first.fastest.checks, slowest.checks) == (CHECKS, 0)

    def only_the_slowest(s, knob):
        return six(s, lambda name, choices: knob(name, [slowest.config[name]]))

    [again] = wb.tune(add, x, x, space=only_the_slowest, **options).trials
    assert (again.digest, again.checks) == (slowest.digest, CHECKS)


@pytest.mark.parametrize("length", [4096, 2**24], ids=["whole", "shrunk"])
def test_candidates_with_local_passes_are_checked_on_misaligned_arrays(length):
    def space(s, knob):
        return with_pass(tile(s, knob("threads", [64, 128]), 4), lambda node: node)

    result = wb.tune(add, wb.spec((length,), offset=1), wb.spec((length,)), space=space, target="sim")
    assert list(result.frame.status) == ["ok", "ok"] and result.baseline.ok
