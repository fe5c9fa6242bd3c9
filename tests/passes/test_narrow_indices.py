"""32-bit indices where every value fits, and only there."""

import re

import numpy as np
import pytest
from sympy import Symbol

import workbench as wb
from tests.support.host import run_functions, run_on_host
from tests.support.nests import N, blocks, counter, gives, lowered, ptx, ramp, said, tensor, threads
from workbench import cuda, ir, sim
from workbench.ir import Store, function_of, loop, when
from workbench.passes import for_sizes, narrow_indices

t = counter("t", 1024)


def source(function):
    return cuda.render(function).text


def square_copy(size):
    A, B = tensor("A", size, size), tensor("B", size, size)
    i, j = counter("i", size), counter("j", size)
    return function_of(blocks(i, loop(j, Store(B[i, j], A[j, i]))))


def split_fill(size, factor):
    B, b, t = (
        tensor("B", size, dtype="int8"),
        counter("b", (size + factor - 1) // factor),
        counter("t", factor),
    )
    return function_of(blocks(b, threads(t, when(factor * b + t < size, Store(B[factor * b + t], 1)))))


def test_small_tensors_leave_no_64_bit_index_arithmetic():
    final = lowered(square_copy(1024))
    assert final.index_bits == 32 and "long" not in source(final) and "LL" not in source(final)
    assert "fits in 32 bits" in said(final)
    gives([square_copy(16), lowered(square_copy(16))], {"B": ramp(16, 16).T}, A=ramp(16, 16))


def test_a_product_of_loops_that_each_fit_stays_64_bit():
    final = lowered(square_copy(65536))
    assert final.index_bits == 64 and re.search(r"`65536\*\S+` can reach 4,294,901,760", said(final))


def test_the_pass_sees_the_offset_of_an_element_with_several_indices():
    assert narrow_indices(square_copy(65536)).index_bits == 64
    assert narrow_indices(square_copy(1024)).index_bits == 32


def test_so_does_a_short_loop_with_a_long_stride():
    A, B, i = tensor("A", 2**33, dtype="int8"), tensor("B", 8, dtype="int8"), counter("i", 8)
    assert lowered(function_of(loop(i, Store(B[i], A[i * 2**30])))).index_bits == 64


def test_the_guarded_index_of_the_last_block_counts():
    final = lowered(split_fill(2**31 - 1, 1000))
    assert final.index_bits == 64 and "2,147,483,999" in said(final)
    assert lowered(split_fill(2_147_483_000, 1000)).index_bits == 32


def test_symbolic_sizes_get_both_variants_and_the_launch_size_counts():
    final = lowered(split_fill(N, 1024))
    widths = [for_sizes(final, {"n": n}).index_bits for n in (0, 5000, 2**31 - 1, 2**31, 2**40)]
    assert widths == [32, 32, 32, 64, 64]
    # The launch size is n + 1023 over 1024, which the host works out in 64 bits.
    assert ir.evaluate_size(final.grid[0], {"n": 2**31 - 1}) == 2**21
    assert for_sizes(lowered(split_fill(N, 1000)), {"n": 2**31 - 1}).index_bits == 64
    narrow, wide = (for_sizes(final, {"n": n}) for n in (1, 2**40))
    assert "int n)" in source(narrow) and "long long n)" in source(wide)
    gives([narrow, wide], {"B": np.ones(1500)}, n=1500)


def test_the_last_step_of_a_grid_stride_loop_counts():
    stride = 64 * 1024
    B, b, step = tensor("B", N, dtype="int8"), counter("b", 64), counter("step", (N - 1) // stride + 1)
    i = stride * step + 1024 * b + t + 7
    final = lowered(function_of(blocks(b, threads(t, loop(step, when(i < N, Store(B[i], 1)))))))
    assert [for_sizes(final, {"n": n}).index_bits for n in (2**31 - stride, 2**31 - stride + 1)] == [32, 64]


@pytest.mark.parametrize(
    "statement",
    [
        lambda B, big: when(big % 7 < 3, Store(B[t], 1)),
        lambda B, big: Store(B[t], wb.where(big % 7 < 3, 1, 0)),
        lambda B, big: Store(B[wb.maximum(big, 7) % 1023], 1),
        lambda B, big: Store(B[t], big),
        lambda B, big: ir.For(ir.variable("k"), ir.ZERO, big % 7, (Store(B[t], 1),)),
    ],
)
def test_conditions_selections_values_and_loop_bounds_count(statement):
    B = tensor("B", 1024)
    widths = [
        lowered(function_of(threads(t, statement(B, t * scale + 1)))).index_bits for scale in (3, 3**15)
    ]
    assert widths == [32, 64]


def test_forcing_32_bits_makes_the_simulator_report_the_overflow():
    B = tensor("B", 1024, dtype="int32")
    nest = threads(t, Store(B[t], t * 3**15 % 1000))
    gives([lowered(function_of(nest))], {"B": np.arange(1024) * 3**15 % 1000})
    forced = lowered(function_of(nest, index_bits=32))
    assert forced.index_bits == 32
    with pytest.raises(sim.Fault, match="overflow"):
        sim.simulate(forced)
    assert "long long" in source(lowered(function_of(square_copy(8).body, index_bits=64)))


def test_an_index_read_from_data_is_checked_before_it_is_narrowed():
    @wb.program
    def gather(T, at):
        return wb.compute(at.shape, lambda i: T[at[i]])

    kernel = gather.kernel(ramp(4), np.array([1, 2]), target="sim")
    assert kernel.functions[0].index_bits == 32
    assert kernel(ramp(4), np.array([1, -1])).tolist() == [2, 4]
    with pytest.raises(wb.Error, match="'T'"):
        kernel(ramp(4), np.array([0, 2**32 + 1]))


@pytest.mark.parametrize(
    "element",
    [
        lambda x, i, n: np.minimum(x, n),
        lambda x, i, n: np.where(x < i, 1, 0),
        lambda x, i, n: np.maximum(x, -(2**31) - 5),
        lambda x, i, n: x + i * n,
    ],
)
def test_int64_data_is_never_narrowed(element):
    program = wb.program(lambda X: wb.compute(X.shape, lambda i: element(X[i], i, X.shape[0])))
    kernel = program.kernel(wb.spec((Symbol("n"),), "int64"), target="sim")
    x = np.array([2**32, 2**32 + 1, -(2**40) + 9, 2**31, 3])
    assert kernel.functions[0].index_bits == 32
    for result in (kernel(x), run_on_host(kernel, x)):
        np.testing.assert_array_equal(result, element(x, np.arange(5), 5))


def test_a_block_id_is_widened_before_it_is_multiplied():
    final = lowered(split_fill(2**32, 1024))
    assert re.search(r"long long bx = blockIdx.x", source(final))
    assert re.search(r"mul\.wide\.u32|shl\.b64", ptx(final))


@pytest.mark.parametrize("bits", [32, 64])
def test_a_thread_id_minus_one_is_signed(bits):
    B, t = tensor("B", 4, dtype="int64"), counter("t", 4)
    final = lowered(
        function_of(threads(t, Store(B[t], wb.minimum(t - 1, 1) + (t - 1) // 2)), index_bits=bits)
    )
    gives([final], {"B": [-2, 0, 1, 2]})
    assert run_functions(final)["B"].tolist() == [-2, 0, 1, 2]
