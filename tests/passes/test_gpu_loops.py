"""bind_axes, remove_gpu_loops and unguard_barriers."""

import numpy as np
import pytest

import workbench as wb
from tests.support.nests import (
    N,
    blocks,
    counter,
    finished,
    gives,
    local,
    lowered,
    ramp,
    reads,
    said,
    shared,
    tensor,
    threads,
    through,
)
from workbench import ir, sim
from workbench.ir import Allocate, AllReduce, Barrier, Store, function_of, loop, when
from workbench.passes import bind_axes, remove_gpu_loops, unguard_barriers

A, B, C = (tensor(name, 128) for name in "ABC")
a = ramp(128)
zeros = np.zeros(128, np.float32)
cell = np.arange(128)


def test_bound_variables_become_ids_and_set_the_launch():
    Y = tensor("Y", 3, 1, 4, 8)
    b, one, row, t = counter("b", 3), counter("one", 1), counter("row", 4), counter("t", 8)
    copy = threads(t, Store(Y[b, one, row, t], A[8 * row + t + one]))
    before = function_of(loop(b, loop(one, loop(row, copy, axis="threadIdx.z")), axis="blockIdx.y"))
    after = bind_axes(before)
    reads(
        after,
        """
        for blockIdx.y in range(3):
            for threadIdx.z in range(4):
                for threadIdx.x in range(8):
                    Y[blockIdx.y, 0, threadIdx.z, threadIdx.x] = A[8*threadIdx.z + threadIdx.x + 0]
        """,
    )
    assert (str(after.grid), str(after.block)) == ("(1, 3, 1)", "(8, 1, 4)")
    gives([before, after, lowered(before)], {"Y": [ramp(1, 4, 8)] * 3}, A=a)


def test_only_the_shorter_of_two_loops_is_guarded():
    i, j = counter("i", 128), counter("j", 100)
    given = function_of(threads(i, Store(B[i], A[i])), threads(j, Store(C[j], A[j])))
    _, after = through(given, remove_gpu_loops)
    assert str(after.block) == "(128, 1, 1)"
    reads(
        after,
        """
        B[threadIdx.x] = A[threadIdx.x]
        if threadIdx.x < 100:
            C[threadIdx.x] = A[threadIdx.x]
        """,
    )
    assert "needs no guard" in said(after) and "threadIdx.x < 100" in said(after)
    gives([given, after], {"B": a, "C": np.where(cell < 100, a, 0)}, A=a, C=zeros)


def test_a_loop_that_starts_late_gets_both_bounds():
    i, j = counter("i", 128), ir.variable("j", 2, 100)
    given = function_of(threads(i, Store(B[i], A[i])), threads(j, Store(C[j], A[j - 2])))
    _, after = through(given, remove_gpu_loops)
    assert "if (threadIdx.x >= 2) & (threadIdx.x < 100):" in str(after)
    expected = np.where((cell >= 2) & (cell < 100), a - 2, 0)
    gives([given, after, lowered(given)], {"C": expected}, A=a, C=zeros)


@pytest.mark.parametrize("size", [7, 20, 50])
def test_a_symbolic_extent_is_guarded_only_if_it_may_be_shorter(size):
    X, Y, Z = (tensor(name, N) for name in "XYZ")
    i, j = counter("i", N), counter("j", wb.minimum(N, 20))
    given = function_of(blocks(i, Store(Y[i], X[i])), blocks(j, Store(Z[j], X[j])))
    _, after = through(given, remove_gpu_loops)
    assert str(after.grid) == "(n, 1, 1)"
    reads(
        after,
        """
        Y[blockIdx.x] = X[blockIdx.x]
        if blockIdx.x < min(n, 20):
            Z[blockIdx.x] = X[blockIdx.x]
        """,
    )
    expected = {"Y": a[:size], "Z": np.where(cell < 20, a, 0)[:size]}
    gives([given, after], expected, X=a[:size], Z=zeros[:size])


def test_bound_loops_in_an_else_branch_are_lowered_too():
    Y = tensor("Y", 2, 128)
    b, i, j = counter("b", 2), counter("i", 128), counter("j", 64)
    choice = when(b < 1, threads(i, Store(Y[b, i], A[i])), otherwise=threads(j, Store(Y[b, j], -A[j])))
    given = function_of(blocks(b, choice))
    _, after = through(given, remove_gpu_loops)
    assert "for " not in str(after) and "else:\n    if threadIdx.x < 64:" in str(after)
    expected = np.stack([a, np.where(cell < 64, -a, 0)])
    gives([given, after], {"Y": expected}, A=a, Y=0 * expected)


def test_a_store_outside_the_bound_loops_is_made_by_one_thread():
    Y, Count, PerBlock = tensor("Y", 4, 32), tensor("Count", 1), tensor("PerBlock", 4)
    own, first = local("own"), shared("first")
    b, t = counter("b", 4), counter("t", 32)
    given = function_of(
        Store(Count[0], Count[0] + 1),
        blocks(
            b,
            Allocate(own),
            Allocate(first),
            Store(own[()], A[b]),
            Store(first[()], A[0]),
            Store(PerBlock[b], PerBlock[b] + 1),
            threads(t, Store(Y[b, t], own[()] + first[()])),
        ),
    )
    _, after = through(given, remove_gpu_loops)
    assert "if (blockIdx.x == 0) & (threadIdx.x == 0):\n    Count[0] += 1.0" in str(after)
    assert "\nown = A[blockIdx.x]\nif threadIdx.x == 0:\n    first = A[0]" in str(after)
    expected = {"Count": [1], "PerBlock": [1] * 4, "Y": np.repeat(a[:4, None] + 1, 32, 1)}
    gives([given, lowered(given)], expected, A=a, Count=zeros[:1], PerBlock=zeros[:4])


def test_a_value_that_other_blocks_read_needs_a_launch_of_its_own():
    b = counter("b", 128)
    with pytest.raises(wb.ScheduleError, match=r"(?s)'B' between blocks.*launch of its own"):
        lowered(function_of(blocks(b, Store(B[b], A[b]), Store(C[b], B[127 - b]))))
    with pytest.raises(wb.ScheduleError, match="launch of its own"):
        lowered(function_of(Store(B[0], A[5]), blocks(b, Store(C[b], B[0]))))
    own_cell = function_of(blocks(b, Store(B[b], A[b]), Store(C[b], B[b])))
    gives([lowered(own_cell)], {"C": a}, A=a)


def reversal(condition, size):
    tile, t = shared("tile", 128), counter("t", 128)
    steps = Store(tile[t], A[t]), Barrier(), Store(B[t], tile[size - 1 - t])
    return function_of(Allocate(tile), threads(t, when(condition(t), *steps)))


@pytest.mark.parametrize(
    ("condition", "size"),
    [(lambda t: t < 6, 6), (lambda t: t.equals(0), 1), (lambda t: (t // 4 < 10) & (A[t] > 0), 40)],
)
def test_a_barrier_leaves_any_guard_that_differs_between_threads(condition, size):
    before, after = through(reversal(condition, size), unguard_barriers)
    assert "\n    barrier()" in str(before)
    assert "\nbarrier()\nif active:" in str(after) and str(after).count("barrier()") == 1
    with pytest.raises(sim.Fault, match="barrier"):
        sim.simulate(before, A=a)
    gives([after], {"B": np.r_[a[:size][::-1], zeros[size:]]}, A=a, B=zeros)


def test_a_barrier_under_a_condition_that_the_whole_block_shares_stays():
    before, after = through(reversal(lambda t: N > 3, 128), unguard_barriers)
    assert str(after) == str(before) and "\n    barrier()" in str(after)
    gives([after], {"B": a[::-1]}, A=a, n=4)


def test_barriers_leave_nested_guards_and_else_branches():
    tile, t = shared("tile", 128), counter("t", 128)
    inner = when(t % 2 < 1, Store(tile[t], A[t]), Barrier(), Store(B[t], tile[(t + 2) % 64]))
    given = function_of(Allocate(tile), threads(t, when(t >= 64, Store(B[t], -1), otherwise=inner)))
    final = lowered(given)
    assert " barrier()" not in str(final)
    expected = np.where(cell >= 64, -1, np.where(cell % 2, 0, a[(cell + 2) % 64]))
    gives([final], {"B": expected}, A=a, B=zeros)


def test_the_guard_is_evaluated_once():
    t = counter("t", 128)
    given = function_of(threads(t, when(A[t] > 100, Store(A[t], 0), Barrier(), Store(B[t], 1))))
    _, after = through(given, unguard_barriers)
    reads(
        after,
        """
        active = A[threadIdx.x] > 100.0
        if active:
            A[threadIdx.x] = 0.0
        barrier()
        if active:
            B[threadIdx.x] = 1.0
        """,
    )
    gives([after, lowered(given)], {"B": a > 100}, A=a, B=zeros)


def test_a_cooperative_load_is_not_guarded_by_which_threads_have_an_output():
    @wb.program
    def pairs(A):
        return wb.compute(70, lambda i: A[i] + A[i + 1], name="B")

    x = ramp(71) - 1
    split = pairs.schedule(x).split("i", 64, into=("b", "t")).bind("b", "blockIdx.x").bind("t", "threadIdx.x")
    kernel = split.stage("A", "shared", at="b").build("sim")
    fill, use = str(kernel.functions[0]).split("\nbarrier()\n")
    assert "< 71" in fill and "< 70" not in fill and "< 70" in use
    kernel.check(x)
    np.testing.assert_array_equal(kernel(x), np.arange(1, 140, 2))


@pytest.mark.parametrize(("reducer", "identity", "expected"), [("sum", 0, -703), ("max", -np.inf, -1)])
def test_masked_threads_give_an_all_reduce_its_identity_and_all_get_the_result(reducer, identity, expected):
    total, t = local("total"), counter("t", 128)
    combine = AllReduce(ir.builtin_reducer(reducer, ir.FLOAT32, ir.ONE), (total[()],), ("threadIdx.x",))
    given = function_of(
        Allocate(total),
        threads(
            t, Store(total[()], 5), when(t < 37, Store(total[()], -A[t]), combine), Store(B[t], total[()])
        ),
    )
    _, after = through(given, unguard_barriers)
    assert f"if ~active:\n    total = {float(identity)}\nall_reduce({reducer}, total, threadIdx.x)" in str(
        after
    )
    gives([finished(after, unguard_barriers)], {"B": [expected] * 128}, A=a)


def test_a_barrier_in_a_loop_whose_length_differs_between_threads_is_made_uniform():
    t, k = counter("t", 128), counter("k", 4)
    steps = ir.For(k, ir.ZERO, t % 4 + 1, (Store(B[t], B[t] + A[k]), Barrier()))
    before, after = through(function_of(threads(t, steps)), unguard_barriers)
    assert "for k in range(4):" in str(after) and "\n    barrier()" in str(after)
    with pytest.raises(sim.Fault, match="barrier"):
        sim.simulate(before, A=a, B=zeros)
    gives([after], {"B": np.cumsum(a)[cell % 4]}, A=a, B=zeros)


def test_such_a_loop_is_refused_if_no_limit_is_known():
    t, k = counter("t", 128), ir.variable("k")
    steps = ir.For(k, ir.ZERO, t * N, (Store(B[t], 1), Barrier()))
    with pytest.raises(wb.ScheduleError, match="differs between threads"):
        lowered(function_of(threads(t, steps)))


def test_a_loop_that_runs_once_only_after_an_outer_one_is_gone_loses_its_variable_too():
    i, j = ir.variable("i", 0, 1), ir.variable("j", 0, 4)
    function = function_of(loop(i, ir.For(j, i, ir.ONE, (Store(B[j], 1.0),))))
    assert str(ir.verify(bind_axes(function))) == "B[0] = 1.0"
