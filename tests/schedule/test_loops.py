"""The primitives that rearrange and mark loops."""

import numpy as np
import pytest
import sympy

import workbench as wb
from tests.support.programs import (
    add_one,
    checked,
    matmul,
    on_threads,
    row_sums,
    softmax,
    vectors_on_threads,
    whole_numbers,
)

N = sympy.Symbol("n")


def loops(schedule):
    return [(loop.label, loop.extent) for loop in schedule.loops]


def test_a_step_leaves_its_schedule_as_it_was():
    plain = add_one.schedule(whole_numbers(10))
    split = plain.split("i", 4, into=("outer", "inner"))
    assert str(plain).splitlines() == ["for i in range(10):", "    B[i] = A[i] + 1.0"]
    assert str(split).splitlines() == [
        "for outer in range(3):",
        "    for inner in range(4):",
        "        if 4*outer + inner < 10:",
        "            B[4*outer + inner] = A[4*outer + inner] + 1.0",
    ]


@pytest.mark.parametrize("factor", [1, 3, 5, 10, 11, 10**12, np.int64(2)])
def test_any_factor_is_legal(factor):
    a = whole_numbers(10)
    schedule = add_one.schedule(a).split("i", factor)
    assert loops(schedule) == [("i_outer", -(-10 // factor)), ("i_inner", factor)]
    checked(schedule, a)


def test_an_inner_remainder_meets_no_term_twice():
    a = whole_numbers(3, 20)
    checked(row_sums.schedule(a).split("k", 7).split("k_inner", 3), a)


def test_fusing_what_was_split_leaves_no_division():
    a = whole_numbers(6, 8)
    schedule = on_threads(add_one.schedule(a).fuse("i", "j", into="i"), 16)
    source = checked(schedule, a).source
    assert "/" not in source and "%" not in source and "if" not in source


def test_reordered_loops_keep_the_places_that_they_held():
    a, b = whole_numbers(3, 4), whole_numbers(4, 5)
    schedule = matmul.schedule(a, b).reorder("k", "i")
    assert loops(schedule) == [("k", 4), ("j", 5), ("i", 3)]
    checked(schedule, a, b)


def test_a_reduction_outside_a_symbolic_loop_accumulates_in_global_memory():
    checked(row_sums.schedule(wb.spec((N, 5), "float32")).reorder("k", "i"), whole_numbers(7, 5))


def test_unrolling_is_left_to_the_cuda_compiler():
    a = whole_numbers(10)
    assert checked(add_one.schedule(a).unroll("i"), a).source.count("#pragma unroll") == 1


def test_a_bare_name_means_the_outputs_loop():
    schedule = softmax.schedule(whole_numbers(4, 8)).unroll("i").unroll("M.i").unroll("r")
    assert [loop.name for loop in schedule.loops if loop.kind == "unrolled"] == ["M.i", "S.r", "Y.i"]


@pytest.mark.parametrize("block", [(32, 1, 1), (64, 3, 1), (5, 7, 3), (4, 8, 2), (1024, 1, 1)])
@pytest.mark.parametrize("axis", "xyz")
def test_a_reduction_across_any_axis_of_any_block(block, axis):
    @wb.program
    def sums(A):
        k = wb.axis(A.shape[2], "k")
        return wb.compute(A.shape[:2], lambda i, j: wb.sum(A[i, j, k], k))

    sizes = dict(zip("xyz", block))
    axes = [*(other for other in "xyz" if other != axis), axis]
    a = whole_numbers(*(sizes[axis] for axis in axes))
    schedule = sums.schedule(a)
    for loop, axis in zip("ijk", axes):
        schedule = schedule.bind(loop, f"threadIdx.{axis}")
    checked(schedule, a)


@pytest.mark.parametrize("rows", [1, 3, 70])
def test_a_reduction_across_blocks_takes_a_second_launch_and_no_atomics(backend, rows):
    a = whole_numbers(rows, 1000)
    schedule = on_threads(row_sums.schedule(a), 64, loop="k").bind("i", "blockIdx.y")
    kernel = schedule.build(backend.target)
    assert len(kernel.functions) == 2 and "atomic" not in kernel.source
    np.testing.assert_array_equal(backend.numpy(kernel(backend.array(a))), a.sum(1))


@pytest.mark.parametrize("length", [0, 1, 64, 1001])
def test_a_grid_of_a_fixed_size_strides_over_any_length(length):
    schedule = add_one.schedule(wb.spec((N,), "float32")).grid_stride("i", blocks=3, threads=32)
    [function] = checked(schedule, whole_numbers(length)).functions
    assert (str(function.grid[0]), str(function.block[0])) == ("3", "32")


def test_one_build_serves_every_size_with_wide_accesses(backend):
    kernel = vectors_on_threads(add_one.schedule(wb.spec((N,), "float32"))).build(backend.target)
    assert "copy_as<float4>" in kernel.source
    for length in 0, 1, 4, 127, 1003:
        a = whole_numbers(length)
        np.testing.assert_array_equal(backend.numpy(kernel(backend.array(a))), a + 1)


@pytest.mark.parametrize("shape", [(0, 6), (6, 0)])
def test_an_empty_result_needs_no_launch(shape):
    a = whole_numbers(*shape)
    kernel = checked(on_threads(add_one.schedule(a).fuse("i", "j", into="i")), a)
    assert kernel(a).shape == shape and str(kernel.functions[0].grid[0]) == "0"


@pytest.mark.parametrize("axis", ["threadIdx.x", "blockIdx.x"])
def test_a_sum_of_nothing_is_zero(axis):
    a = whole_numbers(3, 0)
    assert checked(row_sums.schedule(a).bind("k", axis), a)(a).tolist() == [0, 0, 0]


def test_min_blocks_reaches_the_launch_bounds():
    a = whole_numbers(100)
    assert "__launch_bounds__(32, 4)" in on_threads(add_one.schedule(a)).min_blocks(4).build("sim").source


@pytest.mark.parametrize(
    "mapping",
    [
        "{ [i, j] -> [j, i] }",
        "{ [i, j] -> [i + j, j] }",
        "{ [i, j] -> [-i, 2*j] }",
        "{ [i, j] -> [floor(i/2), floor(j/3), i % 2, j % 3] }",
        "{ [j] -> [j % 2, floor(j/2)] }",
        "{ B[row, column] -> [column, row] }",
    ],
)
@pytest.mark.parametrize("rows", [5, N])
def test_a_remapped_nest_meets_each_element_once(mapping, rows):
    pytest.importorskip("islpy")
    schedule = add_one.schedule(wb.spec((rows, 7), "float32")).remap(mapping)
    checked(schedule, whole_numbers(5, 7))
    checked(schedule.bind(schedule.loops[-1].name, "blockIdx.x"), whole_numbers(5, 7))


def test_a_remapped_reduction_takes_each_term_once():
    pytest.importorskip("islpy")
    a, b = whole_numbers(3, 4), whole_numbers(4, 5)
    schedule = matmul.schedule(a, b).remap("{ [i, j, k] -> [wave, j, term] : wave = i + j and term = k - i }")
    assert [(loop.label, loop.is_reduction) for loop in schedule.loops] == [
        ("wave", False),
        ("j", False),
        ("term", True),
    ]
    checked(schedule.bind("term", "threadIdx.x"), a, b)


def test_a_vectorized_loop_may_hold_another():
    @wb.program
    def spread_sum(X):
        k = wb.axis(4, "k")
        total = wb.compute((), lambda: wb.sum(X[k], k), name="T")
        return wb.compute((4,), lambda i: total[()] + X[i], name="Y")

    x = whole_numbers(4)
    checked(spread_sum.schedule(x).vectorize("i").compute_at("T", "i").vectorize("k"), x)
