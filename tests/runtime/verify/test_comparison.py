import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from tests.runtime.programs import add_one, floats, matmul, numpy_softmax, softmax, total
from workbench.runtime import expect


def compare(program, args, result, **options):
    return expect(*program.bind(*args), **options).compare([np.asarray(result)])


def elementwise(function):
    return wb.program(lambda X, Y: wb.compute(X.shape, lambda i: function(wb, X[i], Y[i]), name="Z"))


def test_992_against_1000_is_wrong():
    found = compare(total, [np.ones(1000, np.float32)], np.float32(992))
    assert not found.ok
    assert found.message.startswith("S is 992 against 1000")


def test_whole_numbers_catch_one_dropped_element_in_millions():
    ones = [np.ones(3_000_000, np.float32)]
    assert compare(total, ones, np.float32(3_000_000))
    assert not compare(total, ones, np.float32(2_999_999))


@pytest.mark.parametrize("x", [np.full(100_000, 0.1, np.float32), floats(100_000), np.sort(floats(100_000))])
def test_a_serial_float32_sum_is_no_false_alarm(x):
    assert compare(total, [x], np.cumsum(x)[-1])


def test_a_matrix_product_passes_and_one_lost_term_does_not():
    a, b = floats(40, 300), floats(300, 50, seed=1)
    assert compare(matmul, [a, b], a @ b).checked == 2000
    assert compare(matmul, [a, b], a @ b)
    assert not compare(matmul, [a, b], a[:, 1:] @ b[1:])
    assert not compare(matmul, [a, b], a.astype(np.float16).astype(np.float32) @ b * 1.001)


def test_the_tolerance_follows_each_element():
    x = floats(4, 100) * 10
    x[0, :50] = -np.inf
    right = numpy_softmax(x)
    assert compare(softmax, [x], right).checked == 400
    assert compare(softmax, [x], right)
    right[1, right[1].argmin()] *= 1.001  # far below any absolute tolerance
    assert not compare(softmax, [x], right)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_fused_multiply_add_may_differ_under_cancellation(dtype):
    program = elementwise(lambda xp, x, y: x * y - 1)
    x, y = np.array([0.1], dtype), np.array([10], dtype)
    assert compare(program, [x, y], x * y - 1)
    assert compare(program, [x, y], (x.astype(np.longdouble) * y - 1).astype(dtype))
    assert not compare(program, [x, y], x * 0 + 20 * np.finfo(dtype).eps)


def test_either_side_of_a_near_tie_is_right():
    @wb.program
    def best(X):
        k = wb.axis(X.shape[0], "k")
        return wb.compute((), lambda: wb.argmax(wb.tanh(X[k]), k))

    x = np.array([21, 20, 0.5, 0.1], np.float32)
    assert [compare(best, [x], np.int64(k)).ok for k in range(4)] == [True, True, False, False]
    assert [compare(best, [x[2:]], np.int64(k)).ok for k in range(2)] == [True, False]


def test_nan_and_infinity_must_match():
    x = np.array([np.nan, np.inf, 1], np.float32)
    assert compare(add_one, [x], x + 1).checked == 3
    for wrong in ([0, np.inf, 2], [np.nan, -np.inf, 2], [np.nan, np.inf, np.nan]):
        assert not compare(add_one, [x], np.float32(wrong))


def test_large_integers_are_compared_exactly():
    x = np.array([2**62])
    assert compare(add_one, [x], x + 1)
    assert not compare(add_one, [x], x)


def test_elements_that_overflow_are_reported_as_not_checked():
    x = np.array([1, 100], np.float32)
    found = compare(elementwise(lambda xp, x, y: xp.exp(x) / xp.exp(y)), [x, x], np.float32([1, np.nan]))
    assert found.ok
    assert "1 of 2" in found.message


def test_a_sample_holds_the_corners_and_tile_edges():
    x = floats(700, 900)
    expected = pickle.loads(pickle.dumps(expect(*softmax.bind(x), sample=1000)))
    right = numpy_softmax(x)
    assert expected.compare([right])
    assert 500 < expected.compare([right]).checked <= 1100
    for place in [(0, 0), (699, 899), (640, 895), (127, 128)]:
        wrong = right.copy()
        wrong[place] *= 2
        assert expected.compare([wrong]).message.startswith(f"Y{list(place)} is")


def test_the_caller_may_pick_the_elements():
    x = floats(70, 90)
    expected, result = expect(*softmax.bind(x), at={"Y": ([41], [17])}), numpy_softmax(x)
    assert (expected.compare([result]).ok, expected.compare([result]).checked) == (True, 1)
    result[41, 17] = 1
    assert expected.compare([result]).message.startswith("Y[41, 17] is 1 against")


def test_a_sample_of_a_huge_product_reads_only_the_sample_from_the_gpu(cupy):
    a = np.broadcast_to(np.float32(1), (2048, 2048))
    expected = expect(*matmul.bind(a, a), sample=400)
    assert expected.compare([cupy.asarray(a * 2048)])
    assert not expected.compare([cupy.asarray(a * 2047)])


UNARY = [f"xp.{name}({{}})" for name in ("exp", "log", "sqrt", "tanh", "sin", "tan", "floor", "rint", "abs")]
BINARY = [f"({{}} {symbol} {{}})" for symbol in ("+", "-", "*", "/", "//", "%", "**")] + [
    "xp.maximum({}, {})",
    "xp.arctan2({}, {})",
    "xp.where({0} < {1}, {0}, y * 3)",
    "xp.where({} == {}, x + 1, y)",
    "({}.astype('float16').astype('float32') - {})",
]
formulas = st.recursive(
    st.sampled_from(["x", "y"]),
    lambda inner: st.builds(str.format, st.sampled_from(UNARY + BINARY), inner, inner),
    max_leaves=10,
)


@settings(max_examples=4 * settings.default.max_examples)
@given(formulas)
def test_numpy_in_float32_is_always_within_the_tolerance(formula):
    function = eval(f"lambda xp, x, y: {formula}")
    special = np.float32([0, 1, -1, 2, 3, 0.1, 0.3, 1e-20, 1e-40, 1e20, 88.7, -104, np.inf, -np.inf, np.nan])
    x, y = (grid.ravel() for grid in np.meshgrid(*[np.concatenate([special, floats(25)])] * 2))
    with np.errstate(all="ignore"):
        found = compare(elementwise(function), [x, y], function(np, x, y))
    assert found, found.message
