"""A wrong candidate never wins, however it is wrong and whatever inputs the caller gave."""

import numpy as np
import pytest

import workbench as wb
from tests.support.tuning import across_threads, add, ones, row_reduction, tile, with_pass
from workbench import ir
from workbench.search.probes import probes_for
from workbench.search.problems import Problem, work_of
from workbench.search.rig import Rig
from workbench.targets import H100


def rig_for(program, *args):
    return Rig(Problem.of(*program.bind(*args), H100))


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
    assert rig_for(row_reduction(), x).judge(faulty, None).status.startswith("wrong result")


@pytest.mark.parametrize("reduce", [wb.sum, wb.max, wb.min, wb.argmax])
@pytest.mark.parametrize(
    "x", [np.zeros((1, 3001), np.float32), wb.spec((3, 3001), "float16")], ids=["zeros", "spec"]
)
def test_a_dropped_tail_is_caught_with_zeros_or_specs_and_a_right_kernel_passes(reduce, x):
    rig = rig_for(row_reduction(reduce), x)
    faulty, right = (across_threads(row_reduction(reduce, dropped).schedule(x), 128) for dropped in (1, 0))
    assert rig.judge(faulty.build("sim"), None).status.startswith("wrong result")
    assert rig.judge(right.build("sim"), None).status == "ok"
    assert rig.judge(faulty.build("sim"), None).status.startswith("wrong result")


def test_a_sum_of_more_terms_than_float32_can_count_still_has_an_exact_probe():
    length = 2**25 + 5
    problem = Problem.of(*sum_of_first(length).bind(wb.spec((length,), "float32")), H100)
    probe = next(probe for probe in probes_for(problem) if probe.name == "whole numbers")
    [x] = probe.args
    assert probe.expected.compare([x.sum(keepdims=True)]).ok
    assert not probe.expected.compare([x[:-1].sum(keepdims=True)]).ok


def test_a_factor_of_zero_hides_nothing():
    def scaled(shift):
        return wb.program(lambda a, X: wb.compute(X.shape, lambda i: a * (X[i] + shift), name="Z"))

    faulty = tile(scaled(1).schedule(0.0, ones(64)), 32).build("sim")
    assert rig_for(scaled(0), 0.0, ones(64)).judge(faulty, None).status.startswith("wrong result")


def test_indices_that_obey_rules_of_their_own_are_kept():
    @wb.program
    def gather(T, I):  # noqa: E741
        return wb.compute(I.shape, lambda i: T[I[i] - 1000], name="G")

    args = ones(50), np.arange(1000, 1040, dtype=np.int32)
    assert rig_for(gather, *args).judge(tile(gather.schedule(*args), 32).build("sim"), None).status == "ok"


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
    program = row_reduction()
    problem = Problem.of(*program.bind(wb.spec((4096, 2**20 + 3), "float32")), H100)
    assert work_of(problem.graph) == 4096 * (2**20 + 3)
    assert problem.shrunk(program.graph, 2**17, 2**20).shapes == "X[256, 259]"
