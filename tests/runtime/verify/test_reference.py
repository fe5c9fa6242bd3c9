import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import correlate2d

import workbench as wb
from tests.runtime.programs import floats, gather, matmul, numpy_softmax, saxpy, softmax, total


def row_reduction(reducer):
    @wb.program
    def reduce_rows(X):
        k = wb.axis(X.shape[1], "k")
        return wb.compute(X.shape[:1], lambda i: getattr(wb, reducer)(X[i, k], k))

    return reduce_rows


def test_floats_are_computed_in_float64():
    x, y = floats(100_000), floats(100_000, seed=1)
    result = saxpy.reference(3.0, x, y)
    assert result.dtype == np.float64
    assert_array_equal(result, 3.0 * x.astype(float) + y)


def test_stages_and_contractions_agree_with_numpy_across_tiles():
    a, b = floats(300, 1100), floats(1100, 310, seed=1)
    assert_allclose(softmax.reference(a), numpy_softmax(a.astype(float)), rtol=1e-13)
    assert_allclose(matmul.reference(a, b), a.astype(float) @ b, atol=1e-11)


def test_a_narrowing_astype_rounds_and_nothing_else_does():
    @wb.program
    def through_half(X):
        return wb.compute(X.shape, lambda i: (X[i] / 3).astype("float16").astype("float32") / 3)

    x = floats(50)
    assert_array_equal(through_half.reference(x), (x.astype(float) / 3).astype(np.float16).astype(float) / 3)


def test_integers_wrap_and_round_down():
    @wb.program
    def mix(X):
        return wb.compute(X.shape, lambda i: X[i] * X[i] + X[i] // 4 + X[i] % 4)

    x = np.array([-128, -9, -1, 0, 9, 127], np.int8)
    assert_array_equal(mix.reference(x), x * x + x // 4 + x % 4, strict=True)


def test_where_reads_only_the_branch_that_it_takes():
    @wb.program
    def convolve(X, W):
        rows, cols = X.shape
        r, s = wb.axis(3, "r"), wb.axis(3, "s")

        def padded(y, x):
            return wb.where((y >= 0) & (y < rows) & (x >= 0) & (x < cols), X[y, x], 0)

        return wb.compute(X.shape, lambda i, j: wb.sum(padded(i + r - 1, j + s - 1) * W[r, s], r, s))

    @wb.program
    def guarded_gather(T, Index):
        return wb.compute(Index.shape, lambda i: wb.where(Index[i] < T.shape[0], T[Index[i]], -1))

    x, w = floats(600, 610), floats(3, 3)
    assert_allclose(convolve.reference(x, w), correlate2d(x.astype(float), w, "same"), atol=1e-13)
    assert guarded_gather.reference(np.array([5, 6]), np.array([1, 9, -2])).tolist() == [6, -1, 5]


@pytest.mark.parametrize("index", [3, -4, 2**40])
def test_a_gather_out_of_range_raises(index):
    with pytest.raises(wb.KernelError, match="an index into 'T' is out of range"):
        gather.reference(floats(3), np.array([0, index]))


@pytest.mark.parametrize("reducer", ["sum", "prod", "max", "min", "argmax", "argmin"])
def test_reductions_follow_numpy_on_ties_and_nan(reducer):
    x = np.array([[np.nan, 4, np.nan], [4, 9, 9], [4, np.inf, 4], [-np.inf] * 3, [1, 2, np.nan]], np.float32)
    assert_array_equal(row_reduction(reducer).reference(x), getattr(np, reducer)(x, axis=1))


def test_argmax_counts_row_major_over_its_axes_across_tiles():
    @wb.program
    def where_is_the_peak(X):
        r, c = wb.axis(X.shape[0], "r"), wb.axis(X.shape[1], "c")
        return wb.compute((), lambda: wb.argmax(X[r, c], r, c))

    x = np.zeros((500, 500), np.int32)
    x[200, 3] = x[10, 499] = 7
    assert where_is_the_peak.reference(x) == x.argmax()


def test_empty_sums_and_products_give_their_identity():
    assert row_reduction("sum").reference(floats(2, 0)).tolist() == [0, 0]
    assert row_reduction("prod").reference(floats(2, 0)).tolist() == [1, 1]
    assert matmul.reference(floats(0, 3), floats(3, 2)).shape == (0, 2)


def test_reductions_nest_and_stand_inside_expressions():
    @wb.program
    def log_softmax(X):
        k, r = wb.axis(X.shape[1], "k"), wb.axis(X.shape[1], "r")

        def shifted(i, j):
            return X[i, j] - wb.max(X[i, k], k)

        return wb.compute(X.shape, lambda i, j: shifted(i, j) - wb.log(wb.sum(wb.exp(shifted(i, r)), r)))

    x = floats(300, 700)
    assert_allclose(log_softmax.reference(x), np.log(numpy_softmax(x.astype(float))), atol=1e-12)


def test_views_are_read_by_index_and_not_in_memory_order():
    a = floats(6, 8)
    assert_allclose(matmul.reference(a[::-1, ::2], a.T[:4]), a[::-1, ::2].astype(float) @ a.T[:4])


def test_a_deep_expression_needs_no_recursion():
    @wb.program
    def chain(X):
        def element(i):
            value = X[i]
            for _ in range(2_000):
                value = value + X[i]
            return value

        return wb.compute(X.shape, element)

    assert chain.reference(np.ones(3, np.float32)).tolist() == [2001] * 3


def test_memory_does_not_grow_with_the_number_of_terms():
    x = np.broadcast_to(np.float32(0.5), 20_000_000)
    tracemalloc.start()
    result, peak = total.reference(x), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result == 10_000_000
    assert peak < 4_000_000


def test_an_infinite_factor_is_not_taken_out_of_a_sum():
    @wb.program
    def program(scale, X):
        k = wb.axis(2, "k")
        return wb.compute((1, 1), lambda i, j: wb.sum(scale[i] * X[j, k], k))

    assert np.isnan(program.reference(np.float32([np.inf]), np.float32([[2, -1]]))).all()
