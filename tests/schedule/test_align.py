import numpy as np
import pytest
import sympy

import workbench as wb
from workbench import kernels


def aligned_sum(*specs, loop="k"):
    s = kernels.row_sum.schedule(*specs).align(loop, "X").split("k", 4, into=("k", "lane"))
    s = s.split("k", 32, into=("step", "thread")).vectorize("lane")
    return s.bind("i", "blockIdx.x").bind("thread", "threadIdx.x").build("sim")


@pytest.mark.parametrize("length", [2, 3, 127, 130, 1001])
def test_aligned_rows_keep_every_term(length):
    x = np.random.default_rng(0).integers(1, 9, (11, length)).astype(np.float32)
    np.testing.assert_array_equal(aligned_sum(x).simulate(x), x.sum(axis=1))


def test_rows_of_a_symbolic_length_get_wide_loads():
    kernel = aligned_sum(wb.spec((9, sympy.Symbol("n"))))
    x = np.random.default_rng(0).integers(1, 9, (9, 1001)).astype(np.float32)
    np.testing.assert_array_equal(kernel.simulate(x), x.sum(axis=1))
    assert kernel.profile(x).global_efficiency > 0.9


def test_a_loop_across_rows_is_refused():
    with pytest.raises(wb.ScheduleError, match="does not step through neighbouring elements of 'X'"):
        aligned_sum(wb.spec((8, 101)), loop="i")


def test_it_comes_before_the_rows_are_split():
    with pytest.raises(wb.ScheduleError, match="align it before"):
        kernels.row_sum.schedule(wb.spec((8, 101))).split("i", 2).align("k", "X")


@pytest.mark.parametrize("name", ["row_sum", "softmax", "layer_norm", "cross_entropy"])
def test_long_ragged_rows_of_halves_cost_little_more_than_aligned_ones(name):
    def arguments(rows, length):
        x, vector = wb.spec((rows, length), "bfloat16"), wb.spec(length, "bfloat16")
        return {"layer_norm": (x, vector, vector), "cross_entropy": (x, wb.spec(rows, "int32"))}.get(
            name, (x,)
        )

    program = getattr(kernels, name)
    ragged, even = (program.kernel(*arguments(4096, length), target="sim") for length in (50257, 50304))
    assert ragged.predict().time_ms < 1.1 * even.predict().time_ms
    small = arguments(3, 50257)
    assert ".align(" in ragged.schedule.to_python()
    program.schedule(*small).apply(ragged.schedule.to_json()).build("sim").check(*small)
