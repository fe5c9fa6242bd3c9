"""Advice on schedules whose steps add tensors, or rewrite those of the program."""

import pytest

import workbench as wb
from tests.support.advice import Case, check_advice
from tests.support.rewritten_programs import CALLS, MATRIX, softmax
from workbench.advice.edits import edits_for

REWRITES = ("layout", "inline", "precompute", "simplify", "online", "stack")


@pytest.mark.parametrize("step", CALLS)
def test_advice_is_true_after_the_rewriting_steps_alone(step):
    program, *args = CALLS[step]
    default = program.kernel(*args, target="sim").variant_for(*args)
    profile = default.predict(*args)
    assert profile.predicted_ms > profile.limit_ms
    assert all(edit.steps != default.schedule.steps for edit in edits_for(default.schedule, profile))

    schedule = program.schedule(*args)
    for taken in default.schedule.steps:
        schedule = taken.take(schedule) if taken.name in REWRITES else schedule
    case = Case(step, tuple(args), schedule, "sim")
    assert check_advice(case, case.predict()) in ("edit", "default")


def test_the_default_that_is_advised_keeps_an_inputs_layout():
    turned = wb.spec(MATRIX.shape, order=(1, 0))
    profile = softmax.schedule(MATRIX).layout("X", (1, 0)).build("sim").predict(turned)
    assert "auto_schedule" in profile.advice and profile.suggestion.state.layouts == {"X": (1, 0)}


@pytest.mark.parametrize("step", ["simplify", "precompute"])
def test_the_limit_counts_on_tensor_cores_however_a_product_is_spelt(step):
    program, *args = CALLS[step]
    (rows, depth), (_, columns) = (arg.shape for arg in args)
    work = program.schedule(*args).build("sim").predict().least_work
    assert work.tensor_flops == 2 * rows * depth * columns
