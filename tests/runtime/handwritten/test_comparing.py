"""`check` of a hand-written kernel against a NumPy function."""

import math
import pickle

import numpy as np
import pytest

import workbench as wb
from tests.support.ptx_runs import build
from workbench.runtime.binding import bind

MAP = """__global__ void k(const float* x, float* y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = VALUE;
}"""
# Only to give a signature to results that the tests work out themselves.
ANY = "__global__ void k(const float* a, const float* b, float* out) {}"


def mapping(value, blocks=4):
    return build(MAP, blocks, 256, defines={"VALUE": value})


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def doubled(x, y, n):
    y[:] = 2 * x


def mismatch(result, against, a, b):
    args = a, b, np.full(np.shape(result), np.nan, np.float32)
    return build(ANY).oracle({}, against).expect(args).compare([np.asarray(result)]).mismatch


def dot(a, b, out):
    out[...] = a @ b


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("signed", [False, True])
def test_a_million_terms_may_be_added_one_by_one(signed, seed):
    a = normal(10**6, seed=seed) if signed else np.random.default_rng(seed).random(10**6, np.float32)
    for b in (np.ones_like(a), a[::-1].copy()):
        assert not mismatch(np.cumsum(a * b)[-1], dot, a, b)


@pytest.mark.parametrize("count", [100, 4096, 30_000])
def test_one_dropped_term_shows(count):
    a, b = np.random.default_rng(0).random(count, np.float32), np.ones(count, np.float32)
    a[-1] = 0.5
    assert not mismatch(np.cumsum(a)[-1], dot, a, b) and mismatch(np.cumsum(a)[-2], dot, a, b)


def test_a_product_of_matrices_may_cancel():
    a, b = normal(200, 64), normal(64, 200, seed=1)
    result = sum(a[:, [k]] * b[k] for k in range(64))
    assert not mismatch(result, dot, a, b)
    result[7, 9] -= a[7, 3] * b[3, 9]
    assert mismatch(result, dot, a, b).startswith("out[7, 9] is")


def test_a_wrong_small_element_shows_beside_large_ones():
    x = 1000 * normal(1000)
    x[5] = 1e-6
    with pytest.raises(wb.KernelError, match=r"y\[5\] is 0 against 1.99.*e-06 from doubled"):
        mapping("i == 5 ? 0 : 2 * x[i]").check(x, np.empty_like(x), 1000, against=doubled)


def test_a_formula_may_cancel_against_a_constant():
    def gelu(x, y, n):
        y[:] = [0.5 * v * (1 + math.erf(v / math.sqrt(2))) for v in x.tolist()]

    def wave(x, y, n):
        y[:] = np.sin(0.1 * np.arange(n))

    x = 2 * normal(1000)
    mapping("0.5f * x[i] * (1 + erff(x[i] * 0.70710678f))").check(x, np.empty_like(x), 1000, against=gelu)
    mapping("sinf(0.1f * i)").check(x, np.empty_like(x), 1000, against=wave)
    with pytest.raises(wb.KernelError, match="pass rtol or atol"):
        mapping("0.5f * x[i] * (1 + erff(x[i] * 0.707f))").check(x, np.empty_like(x), 1000, against=gelu)


def test_tolerances_may_be_given():
    args = normal(1000), np.empty(1000, np.float32), 1000
    for options in ({"rtol": 1e-2}, {"atol": 1e-2}):
        mapping("2.002f * x[i]").check(*args, against=doubled, **options)
    mapping("2.000001f * x[i]").check(*args, against=doubled)
    with pytest.raises(wb.KernelError, match="differ"):
        mapping("2.000001f * x[i]").check(*args, against=doubled, rtol=1e-8)
    with pytest.raises(wb.ArgumentError, match="rtol is -1"):
        mapping("0").check(*args, against=doubled, rtol=-1)


def test_integers_must_be_equal():
    kernel = build("__global__ void k(long long* x) { *x += 1; }")
    with pytest.raises(wb.KernelError, match=r"x\[0\] is 1152921504606846977 against"):
        kernel.check(np.int64([2**60]), against=lambda x: np.add(x, 2, out=x), rtol=0.5)


@pytest.mark.parametrize("before", [np.nan, 0, "the right results"])
def test_elements_that_only_the_function_writes_are_never_written(before):
    x = normal(1000)
    y = 2 * x if isinstance(before, str) else np.full_like(x, before)
    kept = y.copy()
    assert "all 1,000 elements" in mapping("2 * x[i]").check(x, y, 1000, against=doubled).comparison
    with pytest.raises(wb.sim.Fault, match="no thread writes 232 elements") as caught:
        mapping("2 * x[i]", blocks=3).check(x, y, 1000, against=doubled)
    assert (caught.value.kind, caught.value.element, caught.value.line) == ("never written", (768,), 3)
    np.testing.assert_array_equal(y, kept)


def test_a_kernel_may_leave_what_is_right_already():
    def count(x, bins):
        bins[:] = np.bincount(x, minlength=8)

    histogram = build("__global__ void k(int* x, int* bins) { atomicAdd(bins + x[threadIdx.x], 1); }", 1, 3)
    histogram.check(np.int32([1, 1, 5]), np.zeros(8, np.int32), against=count)
    relu = build("__global__ void k(float* x) { if (x[threadIdx.x] < 0) x[threadIdx.x] = 0; }", 1, 64)
    relu.check(normal(64), against=lambda x: np.maximum(x, 0, out=x))


def test_a_write_that_the_function_does_not_make_is_a_mismatch():
    def first_ten(x, y, n):
        y[:10] = x[:10]

    with pytest.raises(wb.KernelError, match=r"y\[10\] is .* against nan"):
        mapping("x[i]").check(normal(12), np.full(12, np.nan, np.float32), 12, against=first_ten)


@pytest.mark.parametrize(
    ("against", "complaint"),
    [
        (lambda x, y, n: 2 * x, "returns a value and changes no array"),
        (lambda x, y, n: None, "changed no array: let it write in place"),
        (lambda x, y, n: x.fill(0), "changes x, which the kernel may only read"),
        (lambda x, y: None, r"the kernel's parameters: \(x, y, n\)"),
        (3, "not a function"),
    ],
)
def test_a_function_that_does_not_act_like_a_kernel_is_told_so(against, complaint):
    with pytest.raises(wb.Error, match=complaint):
        mapping("2 * x[i]").check(normal(8), np.zeros(8, np.float32), 8, against=against)


def test_a_match_that_shows_nothing_gets_a_note():
    kernel, x = mapping("2 * x[i]"), normal(8)
    assert not kernel.check(x, 2 * x, 8, against=doubled).notes
    assert "changed no array" in kernel.check(x, 2 * x, 8, against=lambda x, y, n: None).notes[0]


def test_specs_are_filled_and_one_array_may_be_passed_twice():
    kernel, x = mapping("2 * x[i]"), normal(8)
    assert "not compared" in kernel.check(wb.spec(8), wb.spec(8), 8).comparison
    assert "matches" in kernel.check(wb.spec(8), wb.spec(8), 8, against=doubled).comparison
    assert "matches" in kernel.check(x, x, 8, against=doubled).comparison


def test_a_sample_of_blocks_stands_for_a_large_launch_unless_they_share_results():
    x = normal(2**16)
    kernel = mapping("2 * x[i]", blocks=256)
    run = kernel.checked_run(call := bind(kernel.signature, (x, np.zeros_like(x), x.size)), samples={})
    assert run.written["y"][[0, -1]].all() and run.written["y"].mean() <= 0.25
    assert pickle.loads(pickle.dumps(kernel.oracle({}, doubled))).compare(run).ok
    adding = kernel.with_source(MAP.replace("y[i] = VALUE", "atomicAdd(y, VALUE)"))
    assert adding.checked_run(call, samples={}).written is None


NARROW_DOTS = """#include <cuda_fp16.h>
__global__ void k(const float* a, const float* b, float* out) {
    half sum = 0;
    for (int j = 0; j < TERMS; j++) sum = __hfma(half(a[threadIdx.x * 64 + j]), half(b[j]), sum);
    out[threadIdx.x] = sum;
}"""
TF32_PRODUCT = """#include <mma.h>
using namespace nvcuda::wmma;
__global__ void k(const float* a, const float* b, float* out) {
    fragment<matrix_a, 16, 16, 8, precision::tf32, row_major> x;
    fragment<matrix_b, 16, 16, 8, precision::tf32, row_major> y;
    fragment<accumulator, 16, 16, 8, float> sum;
    fill_fragment(sum, 0);
    load_matrix_sync(x, a, 8);
    load_matrix_sync(y, b, 16);
    for (float& value : x.x) value = __float_to_tf32(value);
    for (float& value : y.x) value = __float_to_tf32(value);
    mma_sync(sum, x, y, sum);
    store_matrix_sync(out, sum, 16, mem_row_major);
}"""


def test_a_sum_in_half_precision_passes_unless_it_drops_a_term():
    args = normal(32, 64), normal(64, seed=1), np.empty(32, np.float32)
    report = build(NARROW_DOTS, 1, 32, defines={"TERMS": 64}).check(*args, against=dot)
    assert "arithmetic in float16" in report.comparison
    with pytest.raises(wb.KernelError, match="differ"):
        build(NARROW_DOTS, 1, 32, defines={"TERMS": 63}).check(*args, against=dot)


def test_a_product_in_tf32_passes_unless_more_is_asked():
    kernel, args = build(TF32_PRODUCT, 1, 32), (normal(16, 8), normal(8, 16), np.empty((16, 16), np.float32))
    assert "arithmetic in tf32" in kernel.check(*args, against=dot).comparison
    with pytest.raises(wb.KernelError, match="differ"):
        kernel.check(*args, against=dot, rtol=1e-5)


def test_whole_numbers_must_add_up_exactly():
    ones = np.ones(2**20, np.float32)
    assert not mismatch(np.float32(2**20), dot, ones, ones)
    assert mismatch(np.float32(2**20 - 1), dot, ones, ones)


def test_whole_numbers_need_not_add_up_exactly_once_the_type_rounds_them():
    x = np.arange(2**16, dtype=np.float32)
    assert not mismatch(x.cumsum()[-1], dot, x, np.ones_like(x))


def test_a_table_with_many_tiny_values_gets_the_tolerance_of_its_others():
    def wave(x, y, n):
        y[:] = np.sin(2 * np.pi * np.arange(n) / 20)

    mapping("sinf(2 * 3.14159265f * i / 20)").check(normal(1000), normal(1000), 1000, against=wave)


def test_a_match_of_results_that_cancel_is_not_called_a_match():
    def rest(x, y, n):
        y[:] = x[1:] - x[:-1]

    x = np.linspace(2, 2.001, 1001, dtype=np.float32)
    with pytest.raises(wb.KernelError, match="its results cancel"):
        mapping("0 * x[i]").check(x, normal(1000), 1000, against=rest)
    mapping("x[i + 1] - x[i]").check(x, normal(1000), 1000, against=rest)


def test_results_that_cancel_are_not_blamed_for_the_errors_of_a_larger_array():
    source = """__global__ void k(const float* x, float* rest, float* large) {
        int i = threadIdx.x;
        rest[i] = 1.01f * (x[i + 1] - x[i]);
        large[i] = x[i] * (1e6f / 3);
    }"""

    def expected(x, rest, large):
        rest[:], large[:] = x[1:] - x[:-1], x[:-1] * 1e6 / 3

    x = np.linspace(2, 2.001, 101, dtype=np.float32)
    report = build(source, 1, 100).check(x, normal(100), normal(100), against=expected)
    assert "In 100 of them the terms cancel" in report.comparison


@pytest.mark.parametrize("start", [1, 2**31 - 1])
def test_a_flag_or_a_minimum_may_keep_its_starting_value(start):
    kernel = build(
        "__global__ void k(const int* x, int* y) { if (x[threadIdx.x] < 0) atomicMin(y, 0); }", 1, 8
    )
    report = kernel.check(np.ones(8, np.int32), np.int32([start]), against=lambda x, y: y.fill(start))
    assert "matches" in report.comparison
