"""One value is rounded in one way, whatever the compiler fuses."""

import numpy as np
import pytest

import workbench as wb
from tests.support.host import run_all_on_host, with_and_without_fusion
from workbench.kernels import GALLERY

ROW = [0, 0, 0, 0, 0.7]
SCORES = {
    "product": lambda x, scale: x * scale,
    "negated": lambda x, scale: -(x * -scale),
    "masked": lambda x, scale: wb.where(x >= 0, x * scale, -np.inf),
    "biased": lambda x, scale: x * scale + 123.456,
    "bias first": lambda x, scale: 123.456 - x * -scale,
    "bias subtracted": lambda x, scale: x * scale - 123.456,
    "times 1": lambda x, scale: x * scale * 1,
    "over -1": lambda x, scale: x * -scale / -1,
    "minus 0": lambda x, scale: x * scale - 0,
    "no limits": lambda x, scale: wb.clip(x * scale, -np.inf, np.inf),
    "widened and back": lambda x, scale: (x * scale).astype("float64").astype(x.dtype),
    "magnitude of a square": lambda x, scale: abs((x * scale) * (x * scale)),
    "two products": lambda x, scale: x * scale + x * x * 3e9,
    "masked and biased": lambda x, scale: wb.where(x >= 0, x * scale, -np.inf) + 123.456,
}


@wb.program
def softmax_of(X, scale, *, score, named):
    rows, cols = X.shape
    k = wb.axis(cols, "k")
    S = wb.compute(X.shape, lambda i, j: score(X[i, j], scale), name="S")

    def at(i, j):
        return S[i, j] if named else score(X[i, j], scale)

    M = wb.compute((rows,), lambda i: wb.max(at(i, k), k), name="M")
    Z = wb.compute((rows,), lambda i: wb.sum(wb.exp(at(i, k) - M[i]), k), name="Z")
    return wb.compute(X.shape, lambda i, j: wb.exp(at(i, j) - M[i]) / Z[i], name="Y")


def softmaxes(target):
    for dtype, scale in ((np.float32, 1e10), (np.float64, 1.1e20)):
        for score in SCORES.values():
            for named in (True, False):
                args = np.array([ROW], dtype), scale
                yield softmax_of.kernel(*args, score=score, named=named, target=target), args


@with_and_without_fusion
def test_a_softmax_of_huge_scaled_scores_is_right_as_cuda_text(fused):
    assert {tuple(result[0]) for result in run_all_on_host(list(softmaxes("sim")), fused)} == {
        (0, 0, 0, 0, 1)
    }


@pytest.mark.parametrize("target", ["sim", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_softmax_of_huge_scaled_scores_is_right(target):
    assert {tuple(kernel(*args)[0]) for kernel, args in softmaxes(target)} == {(0, 0, 0, 0, 1)}


def test_the_ptx_asks_for_the_rounding():
    pytest.importorskip("cuda.bindings")
    kernel = softmax_of.kernel(np.float32([ROW]), 1e10, score=SCORES["product"], named=True, target="sim")
    assert "mul.rn.f32" in kernel.compile().ptx  # which ptxas may not fuse, unlike mul.f32


def test_equal_values_have_a_difference_of_zero():
    def scaled(X, s):
        return wb.compute(X.shape, lambda i: X[i] * s, name="T")

    def pairs(X, s):
        return wb.compute(X.shape * 2, lambda i, j: X[i] * s - X[j] * s)

    def neighbours(X, s):
        T = scaled(X, s)
        return wb.compute((len(X) - 1,), lambda i: T[i + 1] - T[i])

    def twice(X, s):
        return wb.compute(X.shape, lambda i: X[i] * s - s * X[i])

    def first(X, s):
        k = wb.axis(len(X))
        return X[0] * s - wb.max(X[k] * s, k)

    args = np.full(5, 0.7, np.float32), 1e10
    calls = [
        (wb.program(function).kernel(*args, target="sim"), args)
        for function in (pairs, neighbours, twice, first)
    ]
    assert not any(result.any() for result in run_all_on_host(calls, fused=True))


def test_a_result_is_used_as_it_was_stored():
    @wb.program
    def both(X, s, Y):
        T = wb.compute(X.shape, lambda i: X[i] * s, name="T")
        return T, wb.compute(X.shape, lambda i: T[i] - Y[i], name="D")

    x = np.float32([0.7, 0.3])
    args = x, 1e10, x * np.float32(1e10)
    [(_, difference)] = run_all_on_host([(both.kernel(*args, target="sim"), args)], fused=True)
    assert difference.tolist() == [0, 0]


def test_a_value_that_is_used_once_is_left_to_the_compiler():
    @wb.program
    def blur(X):
        return wb.compute((len(X) - 2,), lambda i: 0.3 * X[i] + 0.4 * X[i + 1] + 0.3 * X[i + 2])

    @wb.program
    def gram(X):
        k = wb.axis(X.shape[1])
        G = wb.compute((len(X), len(X)), lambda i, j: wb.sum(X[i, k] * X[j, k], k))
        return G, wb.compute(X.shape, lambda i, j: X[i, j] * X[i, j] + 1)

    kernels = [blur.kernel(wb.spec((66,))), gram.kernel(wb.spec((8, 8)))]
    kernels += [GALLERY[name].program.kernel(*GALLERY[name].arguments()) for name in ("saxpy", "matmul")]
    assert not any("__fmul_rn" in kernel.source or "fmaf" in kernel.source for kernel in kernels)


def test_a_product_over_an_axis_is_rounded_before_it_is_used():
    @wb.program
    def below_the_largest(X):
        k = wb.axis(len(X), "k")
        return wb.compute(
            X.shape, lambda i: wb.prod(X[i], wb.axis(2, "r")) - wb.max(wb.prod(X[k], wb.axis(2, "r")), k)
        )

    x = np.full(4, 70_000.7, np.float32)
    [result] = run_all_on_host([(below_the_largest.kernel(x, target="sim"), (x,))], fused=True)
    assert not result.any()
