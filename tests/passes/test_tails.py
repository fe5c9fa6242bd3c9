import numpy as np
import pytest

import workbench as wb
from workbench.kernels import saxpy


def four_items_each(length):
    x = np.arange(length, dtype=np.float32)
    s = saxpy.schedule(2.0, x, x).split("i", 32, into=("i", "thread")).split("i", 4, into=("block", "item"))
    return s.bind("block", "blockIdx.x").bind("thread", "threadIdx.x").unroll("item").build("sim"), x


@pytest.mark.parametrize("length", [129, 200, 255, 353])
def test_threads_inside_the_edge_run_the_loop_unguarded(length):
    kernel, x = four_items_each(length)
    [branch] = kernel.passes["separate_tails"].functions[0].body
    assert str(branch.condition) == f"128*blockIdx.x + threadIdx.x + 96 < {length}"
    guards = [
        sum(isinstance(each, wb.ir.If) for each in wb.ir.walk(b)) for b in (branch.then, branch.otherwise)
    ]
    assert guards == [0, 1]
    np.testing.assert_array_equal(kernel.simulate(2.0, x, x), 3 * x)


@pytest.mark.parametrize("length", [256, 90])
def test_a_loop_with_no_guard_or_no_thread_inside_the_edge_stays(length):
    assert not four_items_each(length)[0].passes["separate_tails"].changed


def test_a_counter_that_cancels_out_of_a_guard_stays_inside_its_loop():
    ir = wb.ir
    A, B = (ir.buffer(name, ir.FLOAT32, [8]) for name in "AB")
    t, u, v = ir.variable("t", 0, 4), ir.variable("u", 0, 2), ir.variable("v", 0, 2)
    copy = ir.If(2 * t + u + v < 7 + v, (ir.Store(B[2 * t + u], A[2 * t + u]),))
    body = ir.loop(t, ir.loop(u, ir.loop(v, copy, kind="unrolled"), kind="unrolled"))
    after = wb.passes.separate_tails(ir.Function("copy", (A, B), (body,)))
    assert after.notes
    result = wb.simulate(after, A=np.ones(8, np.float32), B=np.zeros(8, np.float32))
    assert list(result["B"]) == [1] * 7 + [0]
