"""Tuning kernels that have no program and no schedule."""

import threading
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import workbench as wb
from tests.support import handwritten
from tests.support.handwritten import X, Y, axpy, double, elementwise, floats, numpy_axpy
from workbench import ir

tune = partial(wb.tune, target="sim", progress=False, seed=0)
x, y = floats(0), floats(1)


def space(code, knob):
    threads, factor = knob("threads", [96, 32, 64, 2048]), knob("factor", [2.0, 3.0])
    return None if threads == 96 else code.build(threads=threads, factor=factor)


def twice(x):
    return 2 * x


def statuses(result):
    return {(trial.config["threads"], trial.config["factor"]): trial.status[:12] for trial in result.trials}


@pytest.mark.parametrize("given", [x, wb.spec(256)])
def test_candidates_are_checked_in_the_worker_against_a_lambda(given):
    result = tune(double, given, space=space, against=lambda x: 2 * x)
    assert statuses(result) == {
        (32, 2): "ok",
        (64, 2): "ok",
        (32, 3): "wrong result",
        (64, 3): "wrong result",
    }
    assert result.exhausted and "against <lambda> in every element" in result.checked
    assert any("rules it out" in status for status in result.rejected["status"])
    assert any("2048 threads" in status for status in result.rejected["status"])
    assert_array_equal(result.best(x), 2 * x)


def test_without_a_function_candidates_must_agree_with_the_default():
    result = tune(double, x, space=lambda code, knob: code.build(factor=knob("factor", [3.0, 2.0])))
    assert result.config == {"factor": 3.0} and "Default kernel" in repr(result)
    assert "from the default kernel" in next(trial.status for trial in result.trials if not trial.ok)


def test_without_a_space_there_is_one_kernel():
    assert [trial.status for trial in tune(double, x, against=twice).trials] == ["ok"]


def signs(code, knob):
    return code.build(threads=knob("threads", [32, 64]), sign=knob("sign", [1.0, -1.0]))


@pytest.mark.parametrize("against", [numpy_axpy, None])
def test_candidates_are_measured_on_a_gpu(gpu, against):
    result = tune(axpy, 2.0, gpu.asarray(x), gpu.asarray(y), space=signs, against=against, target="cuda")
    assert result.measured and len(result.trials) == 4
    assert all(trial.ok == (trial.config["sign"] == 1) for trial in result.trials)


def test_each_candidate_updates_a_fresh_copy():
    updated = y.copy()
    result = tune(axpy, 2.0, x, updated, space=signs, against=numpy_axpy)
    assert (
        sorted((trial.config["sign"], trial.ok) for trial in result.trials)
        == [(-1, False)] * 2 + [(1, True)] * 2
    )
    assert_array_equal(updated, y)


def test_a_stored_search_resumes_and_loads(tmp_path):
    options, new = {"space": space, "against": twice, "storage": tmp_path / "journal"}, []
    first = tune(double, x, trials=2, **options)
    whole = tune(double, x, on_trial=new.append, **options)
    assert len(new) == 2 and [t.digest for t in whole.trials[:2]] == [t.digest for t in first.trials]
    assert wb.search.load_tuned(double, x, target="sim", **options).best.source == whole.best.source
    # Trials that were checked against another function say nothing of this one.
    assert tune(double, x, **options | {"against": lambda x: 3 * x}).config["factor"] == 3


FACTOR = 2


def scaling(factor):
    return lambda x: factor * x


class Scaler:
    def __init__(self, factor):
        self.factors = np.full(256, factor, np.float32)

    def scale(self, x):
        return self.factors * x


def with_global(factor):
    globals()["FACTOR"] = factor
    return lambda x: FACTOR * x


@pytest.mark.parametrize(
    "reference",
    [
        scaling,
        with_global,
        lambda factor: partial(np.multiply, factor),
        lambda factor: eval(f"lambda x: {factor} * x"),
        lambda factor: Scaler(factor).scale,
        lambda factor: lambda x, inner=scaling(factor): inner(x),  # noqa: B008
        lambda factor: double.build("sim", factor=float(factor)),
    ],
)
def test_stored_trials_count_only_for_what_the_reference_computed(reference, tmp_path):
    options = {"space": space, "storage": tmp_path / "journal", "target": "sim"}
    assert tune(double, x, against=reference(2), **options).config["factor"] == 2
    with pytest.raises(wb.Error, match="it has no result"):
        wb.load_tuned(double, x, against=reference(3), **options)
    assert tune(double, x, against=reference(3), **options).config["factor"] == 3
    assert wb.load_tuned(double, x, against=reference(2), **options).config["factor"] == 2


def test_a_lambda_is_the_same_reference_wherever_it_is_written(tmp_path):
    options = {"space": space, "storage": tmp_path / "journal", "target": "sim"}
    tuned = tune(double, x, against=lambda x: np.add(x, x), **options)
    assert wb.load_tuned(double, x, against=lambda x: np.add(x, x), **options).config == tuned.config


def test_stored_trials_count_only_for_the_default_kernel_that_they_agreed_with(tmp_path):
    def search(factors):
        def factor_space(code, knob):
            return code.build(factor=knob("factor", factors))

        return tune(double, x, space=factor_space, storage=tmp_path / "journal")

    assert [search(factors).config["factor"] for factors in ([2.0, 3.0], [3.0, 2.0])] == [2, 3]


@pytest.mark.parametrize(("a", "lost"), [(0.0, lambda a: 0 * a), (1.0, lambda a: a * a)])
def test_a_scalar_of_0_or_1_does_not_hide_a_wrong_kernel(a, lost):
    def scaled(right):
        return elementwise(lambda i: ir.Store(Y[i], (handwritten.a if right else lost(handwritten.a)) * X[i]))

    result = tune(wb.from_ir(scaled, "Y"), x, a, space=right_or_wrong, against=lambda x, a: a * x)
    assert [trial.config["right"] for trial in result.trials if trial.ok] == [True] and len(
        result.trials
    ) == 2


def test_integer_zeros_do_not_hide_a_wrong_kernel():
    A, B = (ir.buffer(name, "int32", 256) for name in "AB")
    code = wb.from_ir(lambda right: elementwise(lambda i: ir.Store(B[i], 2 * A[i] if right else A[i])), "B")
    result = tune(code, np.zeros(256, np.int32), space=right_or_wrong, against=twice)
    assert [trial.config["right"] for trial in result.trials if trial.ok] == [True] and len(
        result.trials
    ) == 2


def right_or_wrong(code, knob):
    return code.build(right=knob("right", [True, False]))


def test_the_default_kernel_can_win_and_be_rebuilt():
    result = tune(double, x, space=space, against=twice, trials=1)
    assert result.build(result.baseline).launch_shapes


def test_a_configuration_with_other_parameters_is_illegal():
    def writing(name):
        return elementwise(lambda i: ir.Store(Y[i], ir.buffer(name, "float32", X.shape)[i]))

    result = tune(
        wb.from_ir(writing, "Y"), x, space=lambda code, knob: code.build(name=knob("name", ["X", "Z"]))
    )
    assert len(result.trials) == 1 and "not those of the default kernel" in result.rejected["status"][0]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"space": lambda code, knob: code}, "not a kernel"),
        ({"space": lambda code, knob: None}, "the space rules it out"),
        ({"against": 3}, "`against` is not a function"),
        ({"against": lambda x: x[:3]}, "has shape"),
        ({"against": partial(lambda lock, x: 2 * x, threading.Lock())}, "cannot send"),
    ],
)
@pytest.mark.parametrize("given", [x, wb.spec(256)])
def test_mistakes_are_errors(given, options, cause):
    with pytest.raises(wb.Error, match=cause):
        tune(double, given, **options)
