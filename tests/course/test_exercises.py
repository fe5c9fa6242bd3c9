"""Each solution passes, each starting point does not, and a failure is never an exception."""

from functools import wraps

import numpy as np
import pytest

import workbench as wb
from tests.course.lessons import (
    CUDA_LESSONS,
    LESSONS,
    case_of,
    run_cell,
    set_up,
    solutions,
    starting_points,
    value_of,
)
from workbench.api import Program, Schedule
from workbench.auto import default_schedule
from workbench.course import EXERCISES, check
from workbench.runtime import resolve_target
from workbench.runtime.verify.oracles import GraphOracle

LESSON_OF = {number: lesson for lesson in LESSONS for number in starting_points(lesson)}
WRONG_RESULT_AT_FIRST = {"1.1", "8.1", "12.2", "13.1", "14.1", "14.2", "17.1", "17.2", "17.3", "18.2", "19.3"}
HAND_IN_PROGRAMS = {"1.1", "13.1", "19.3"}
ON_PROGRAMS = [number for number in EXERCISES if LESSON_OF[number] not in CUDA_LESSONS]

each_exercise = pytest.mark.parametrize(
    "number", [case_of(number, LESSON_OF[number]) for number in EXERCISES]
)


def run(number, sources):
    if number == "9.2":
        pytest.importorskip("islpy")
    return value_of(sources(LESSON_OF[number])[number], LESSON_OF[number])


def test_each_exercise_is_in_its_lesson_and_has_a_solution():
    assert list(LESSON_OF) == list(EXERCISES)
    for position, lesson in enumerate(LESSONS, 1):
        numbers = list(starting_points(lesson))
        assert numbers and all(number.startswith(f"{position}.") for number in numbers)
        assert list(solutions(lesson)) == numbers


@each_exercise
def test_the_solution_passes(number):
    verdict = run(number, solutions)
    assert verdict, verdict
    assert len(verdict.findings) > 1
    assert "Hint" not in repr(verdict)


@each_exercise
def test_the_starting_point_fails_for_the_reason_meant(number):
    verdict = run(number, starting_points)
    assert not verdict
    assert verdict.findings[0].passed == (number not in WRONG_RESULT_AT_FIRST), verdict
    assert verdict.hint and repr(verdict).endswith(f"Hint: {verdict.hint}")


@pytest.mark.parametrize("number", EXERCISES)
def test_an_answer_of_the_wrong_kind_gets_a_verdict(number):
    for answer in (None, ..., "s", np.zeros(3)):
        verdict = check(number, answer)
        assert not verdict and len(verdict.findings) == 1


@pytest.mark.parametrize("number", ON_PROGRAMS)
def test_the_solutions_steps_on_another_program_fail(number, monkeypatch):
    compute, program = wb.compute, wb.program

    def another(shape, formula, name):
        if number.startswith("21.") and name != "O":  # the steps need the softmax as it is
            return compute(shape, formula, name=name)
        return compute(shape, wraps(formula)(lambda *indices: 3 * formula(*indices) + 1), name=name)

    if number in ("7.1", "11.1"):  # these answers hold no program
        assert not check(number, wb.kernels.transpose)
    elif number in ("1.1", "1.2", "13.1"):  # these are written on whole arrays
        monkeypatch.setattr(wb, "program", lambda f: program(wraps(f)(lambda *args: 3 * f(*args) + 1)))
        assert "The result is wrong" in repr(run(number, solutions))
    elif number.startswith(("19.", "20.")):  # the steps name a scan's or a scatter's own loops
        monkeypatch.setattr(wb, "program", lambda f: program(wraps(f)(lambda X, *more: f(X // 2, *more))))
        assert "The result is wrong" in repr(run(number, solutions))
    else:
        monkeypatch.setattr(wb, "compute", another)
        assert "The result is wrong" in repr(run(number, solutions))


@pytest.mark.parametrize("number", [number for number in ON_PROGRAMS if number not in HAND_IN_PROGRAMS])
def test_a_bare_program_and_its_default_schedule_are_no_answer(number, monkeypatch):
    # Plain loops simulate slowly. With fewer kinds of test input, an answer can only pass more easily.
    test_inputs = GraphOracle.test_inputs

    def first_kind(oracle):
        generator = test_inputs(oracle)
        generator.kinds = dict([next(iter(generator.kinds.items()))])
        return generator

    monkeypatch.setattr(GraphOracle, "test_inputs", first_kind)
    if number == "9.2":
        pytest.importorskip("islpy")
    namespace = set_up(LESSON_OF[number])
    answer = run_cell(solutions(LESSON_OF[number])[number], namespace | {"check": lambda _, given: given})
    graph = getattr(answer, "graph", None)
    if graph is not None:
        default = default_schedule(Schedule(graph), resolve_target("sim"))
        assert not check(number, default) and not check(number, default.build("sim"))
        assert not check(number, Schedule(graph))
    run_cell(starting_points(LESSON_OF[number])[number], namespace)
    for program in (value for value in namespace.values() if isinstance(value, Program)):
        assert "The answer should be" in repr(check(number, program))


def test_a_schedule_that_cannot_build_keeps_its_errors_fix():
    source = 'check("2.1", spread(add_one.schedule(wb.spec(100_000, "float32")), "i", 4000))'
    verdict = value_of(source, LESSON_OF["2.1"])
    assert not verdict and "4000 threads" in repr(verdict) and verdict.hint.startswith("Split the loop")


def test_a_wrong_index_gets_a_counterexample():
    verdict = check("7.1", 3 * wb.var("block") + wb.var("thread") // 33)
    assert "at block = 0, thread = 32 it is 0, not 1" in repr(verdict)


def test_a_learners_names_stay_text():
    odd = wb.program(lambda X, Y: wb.compute(X.shape, lambda i: X[i], name="<img src=x>"))
    html = check("1.1", odd)._repr_html_()
    assert "&lt;img src=x&gt;" in html and "<img" not in html


def test_an_unknown_exercise_is_an_error():
    with pytest.raises(wb.Error, match="did you mean"):
        check("1.11", None)
