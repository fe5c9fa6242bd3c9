"""Deep programs and long schedules either lower or are refused clearly. None ends in a RecursionError."""

import pytest

import workbench as wb
from tests.support.programs import add_one, checked, vectors_on_threads, whole_numbers

X = whole_numbers(10)


def repeated(step, times):
    def element(X, i):
        value = X[i]
        for count in range(times):
            value = step(value, X, i, count)
        return value

    return wb.program(lambda X: wb.compute(X.shape, lambda i: element(X, i), name="Y"))


def stages(count, step=lambda T, i: T[i] + 1):
    def chain(X):
        for stage in range(count):
            X = wb.compute(X.shape, lambda i, T=X: step(T, i), name=f"T{stage}")
        return X

    return wb.program(chain).schedule(X)


def inlined(schedule, count):
    for stage in range(count - 1):
        schedule = schedule.inline(f"T{stage}")
    return schedule


@pytest.mark.parametrize(
    ("step", "times"),
    [
        (lambda value, X, i, count: value + X[i], 3000),
        (lambda value, X, i, count: wb.maximum(value, value) - value, 300),
        (lambda value, X, i, count: wb.where(X[i] > count, value, X[9 - i]), 95),
        (lambda value, X, i, count: wb.where(i != count, value + X[i], 0), 95),
        (lambda value, X, i, count: wb.where(value > 1, value - 1, value + 1), 40),
        (lambda value, X, i, count: X[value.astype("int32")], 95),
    ],
)
def test_a_deep_expression_lowers(step, times):
    schedule = vectors_on_threads(repeated(step, times).schedule(X)).stage("X", "shared", at="block")
    assert len(checked(schedule, X).source) < 3000 * times and str(schedule)


def test_a_long_chain_of_tensors_inlines():
    assert len(checked(inlined(stages(1000), 1000), X).functions) == 1


def test_inlining_past_the_limits_on_depth_is_refused():
    schedule = stages(60, lambda T, i: wb.where(i > 1, wb.where(i < 8, T[i], 1), 2))
    with pytest.raises(wb.Error, match="100 nested selections"):
        inlined(schedule, 60).build("sim")


def test_inlining_that_doubles_the_work_at_each_stage_is_refused():
    schedule = stages(40, lambda T, i: T[(3 * i + 1) % 10 // 2] + T[(i * i + 7) % 9])
    with pytest.raises(wb.Error, match="inline fewer tensors"):
        inlined(schedule, 40).build("sim")


def nested(count, loops=1):
    schedule = stages(count)
    for stage in range(count):
        for _ in range(loops - 1):
            schedule = schedule.split(f"T{stage}.i", 1, into=(f"outer{_}", "i"))
        if stage:
            schedule = schedule.compute_at(f"T{stage - 1}", f"T{stage}.i")
    return schedule


def test_producers_nest_up_to_the_limit():
    assert checked(nested(32, loops=2), X).source
    for schedule in nested(200), nested(20, loops=60):
        with pytest.raises(wb.ScheduleError, match="loops deep"):
            schedule.build("sim")


def test_a_tensor_has_at_most_64_loops():
    schedule = add_one.schedule(X)
    for count in range(63):
        schedule = schedule.split("i", 1, into=(f"outer{count}", "i"))
    checked(schedule, X)
    with pytest.raises(wb.ScheduleError, match="at most 64 loops"):
        schedule.split("i", 1)
