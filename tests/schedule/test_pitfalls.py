"""Faults that people have met in the code that similar tools generate. Each runs on every back end."""

import numpy as np
import pytest

import workbench as wb
from tests.support.host import run_on_host
from tests.support.programs import matmul, on_threads, row_sums, vectors_on_threads
from workbench import ir
from workbench.passes import insert_barriers

NAN, INF = np.nan, np.inf


def run(backend, schedule, *arrays):
    result = schedule.build(backend.target)(*map(backend.array, arrays))
    return [*map(backend.numpy, result)] if isinstance(result, tuple) else backend.numpy(result)


@wb.program
def twice_plus_one(A):
    return wb.compute(A.shape, lambda i: 2 * A[i] + 1, name="B")


@pytest.mark.parametrize("length", [1003, 1, 3])
def test_a_vector_tail_stays_inside_the_array(backend, length):
    a = np.arange(length, dtype=np.float32)
    schedule = vectors_on_threads(twice_plus_one.schedule(a))
    np.testing.assert_array_equal(run(backend, schedule, a), np.arange(1, 2 * length, 2))
    schedule.build("sim").check(a)


def test_a_vector_tail_passes_the_address_sanitizer():
    a = np.arange(1003, dtype=np.float32)
    assert run_on_host(vectors_on_threads(twice_plus_one.schedule(a)).build("sim"), a).sum() == 1006009


@wb.program
def sixth_column(A):
    return wb.compute((3,), lambda i: A[i, 5], name="B")


HUGE = wb.spec((3, 2**30), "int8")
ACROSS_ROWS = [lambda s: s.bind("i", "threadIdx.x"), lambda s: s.unroll("i")]


@pytest.mark.parametrize("steps", ACROSS_ROWS)
def test_an_offset_past_32_bits_is_computed_in_64(steps):
    kernel = steps(sixth_column.schedule(HUGE)).build("sim")
    assert kernel.functions[0].index_bits == 64
    assert "long long" in kernel.source and " int " not in kernel.source
    assert "2,147,483,648" in str(kernel.passes["narrow_indices"].notes)

    a = np.zeros((3, 2**30), np.int8)  # the system maps only the pages that are touched
    a[2, 5] = 7
    assert kernel(a).tolist() == [0, 0, 7]


def test_a_folded_offset_past_32_bits_is_a_64_bit_constant():
    last_row = wb.program(lambda A: wb.compute((1,), lambda i: A[2, 5], name="B"))
    assert "A[2147483653LL]" in last_row.schedule(HUGE).build("sim").source


@pytest.mark.gpu
@pytest.mark.parametrize("steps", ACROSS_ROWS)
def test_an_offset_past_32_bits_on_a_gpu(steps):
    import cupy

    a = cupy.zeros((3, 2**30), np.int8)
    a[2, 5] = 7
    assert steps(sixth_column.schedule(HUGE)).build("cuda")(a).tolist() == [0, 0, 7]


@wb.program
def neighbours(A):
    return wb.compute((A.shape[0] - 1,), lambda i: A[i] + A[i + 1], name="B")


def test_threads_without_an_output_still_reach_the_barrier(backend):
    a = np.arange(71, dtype=np.float32)
    schedule = on_threads(neighbours.schedule(a), 64).stage("A", "shared", at="thread")
    np.testing.assert_array_equal(run(backend, schedule, a), np.arange(1, 140, 2))
    [function] = schedule.build("sim").functions
    barriers = [statement for statement in ir.walk(function.body) if isinstance(statement, ir.Barrier)]
    assert len(barriers) == 1 and barriers[0] in function.body


def test_the_simulator_refuses_a_barrier_under_the_tail_guard():
    def guard_barriers(function):
        has_output = 64 * function.id("blockIdx.x") + function.id("threadIdx.x") < 70
        return ir.rewrite(function, lambda n: ir.If(has_output, (n,)) if isinstance(n, ir.Barrier) else n)

    a = np.arange(71, dtype=np.float32)
    schedule = on_threads(neighbours.schedule(a), 64).stage("A", "shared", at="thread")
    with pytest.raises(wb.Error, match="barrier"):
        schedule.build("sim", passes=(*wb.PIPELINE, guard_barriers)).check(a)


COUNTING, ONES = np.tile(np.arange(48, dtype=np.float32), (16, 1)), np.ones((48, 16), np.float32)


def staged_matmul():
    s = matmul.schedule(COUNTING, ONES).split("k", 16, into=("step", "k"))
    s = s.bind("i", "threadIdx.y").bind("j", "threadIdx.x")
    return s.stage("A", "shared", at="step", width=1).stage("B", "shared", at="step", width=1)


def test_tiles_are_filled_between_two_barriers(backend):
    np.testing.assert_array_equal(run(backend, staged_matmul(), COUNTING, ONES), np.full((16, 16), 1128))
    assert staged_matmul().build("sim").source.count("__syncthreads()") == 2


@pytest.mark.parametrize("dropped", [0, 1])
def test_either_barrier_is_needed(dropped):
    def insert_one_barrier(function):
        places = iter(range(2))
        return ir.rewrite(
            insert_barriers(function),
            lambda node: () if isinstance(node, ir.Barrier) and next(places) == dropped else node,
        )

    passes = [insert_one_barrier if step is insert_barriers else step for step in wb.PIPELINE]
    with pytest.raises(wb.Error, match=r"race on shared [AB]_shared"):
        staged_matmul().build("sim", passes=passes).check(COUNTING, ONES)


def test_a_reduction_over_threads_that_are_not_whole_warps(backend):
    a = (100 * np.arange(3)[:, None] + np.arange(37)).astype(np.float32)
    schedule = row_sums.schedule(a).bind("i", "threadIdx.y").bind("k", "threadIdx.x")
    assert run(backend, schedule, a).tolist() == [666, 4366, 8066]


def test_float16_is_summed_in_float32(backend):
    ones = np.ones((1, 5000), np.float16)
    serial = row_sums.schedule(ones)
    for schedule in serial, serial.split("k", 128, into=("k", "thread")).bind("thread", "threadIdx.x"):
        result = run(backend, schedule, ones)
        assert result.dtype == np.float16 and result.tolist() == [5000]


@wb.program
def extremes(X):
    k = wb.axis(X.shape[1], "k")
    reducers = wb.max, wb.min, wb.argmax, wb.argmin
    return [wb.compute(X.shape[:1], lambda i, f=f: f(X[i, k], k), name=f.__name__) for f in reducers]


@pytest.mark.parametrize(
    "steps",
    [
        lambda s, k: s,
        lambda s, k: s.vectorize(k),
        lambda s, k: s.bind(k, "threadIdx.x"),
        lambda s, k: s.bind(k, "blockIdx.x"),
        lambda s, k: s.split(k, 32).bind(f"{k}_inner", "threadIdx.x"),
        lambda s, k: s.split(k, 2).reorder(f"{k}_inner", f"{k}_outer"),
    ],
)
def test_nan_wins_max_and_min_under_every_schedule(backend, steps):
    x = np.array([[NAN, 4, 9], [4, NAN, 9], [4, 9, NAN], [4, INF, 9], [NAN, 4, NAN], [9, 9, 9]], np.float32)
    schedule = extremes.schedule(x)
    for name in "max", "min", "argmax", "argmin":
        schedule = steps(schedule, f"{name}.k")
    for result, expected in zip(run(backend, schedule, x), (x.max(1), x.min(1), x.argmax(1), x.argmin(1))):
        np.testing.assert_array_equal(result, expected)


def test_division_and_remainder_round_down(backend):
    @wb.program
    def rounding(A, X):
        quotient = wb.compute(A.shape, lambda i: A[i] // 4, name="Q")
        remainder = wb.compute(A.shape, lambda i: A[i] % 4, name="R")
        return quotient, remainder, wb.compute(X.shape, lambda i: X[(i - 1) % 5], name="B")

    a, x = np.array([-9, -1, 0, 9], np.int32), np.array([10, 20, 30, 40, 50], np.int32)
    plain = rounding.schedule(a, x)
    for schedule in plain, plain.vectorize("Q.i").unroll("R.i").bind("B.i", "threadIdx.x"):
        results = [result.tolist() for result in run(backend, schedule, a, x)]
        assert results == [[-3, -1, 0, 2], [3, 3, 0, 1], [50, 10, 20, 30, 40]]


def test_names_that_cuda_reserves(backend):
    @wb.program
    def double(int, threadIdx):
        return wb.compute(int.shape, lambda register: int[register] + threadIdx[register], name="min")

    a, b = np.array([1, 2], np.int32), np.array([10, 20], np.int32)
    plain = double.schedule(a, b)
    assert "min[register] = int[register] + threadIdx[register]" in str(plain)
    for schedule in plain, plain.bind("register", "threadIdx.x").stage("int", "shared", at="register"):
        assert run(backend, schedule, a, b).tolist() == [11, 22]
        assert schedule.build("sim").compile().cubin
