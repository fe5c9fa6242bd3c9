"""Beginners' mistakes: each gets a short error that points at their line."""

import math

import numpy as np
import pytest
import sympy

import workbench as wb

X = wb.spec((8, 4))
WEIGHTS = np.arange(8.0)
K = wb.axis(4, "k")

# Each is an element of an 8 x 4 result, with what the message must say.
ELEMENTS = [
    (lambda X, i, j: X[i, j] if X[i, j] > 0 else 0, "wb.where"),
    (lambda X, i, j: i > 0 and j > 0, "&, | and ~"),
    (lambda X, i, j: 0 < i < 5, "&, | and ~"),
    (lambda X, i, j: i in (1, 2), "wb.where"),
    (lambda X, i, j: max(X[i, j], 0), "wb.maximum"),
    (lambda X, i, j: wb.max(X[i, j], 0), "wb.maximum(a, b)"),
    (lambda X, i, j: math.exp(X[i, j]), "wb.exp"),
    (lambda X, i, j: float(i), "astype"),
    (lambda X, i, j: int(X[i, j]), "astype"),
    (lambda X, i, j: np.float32(i), "astype"),
    (lambda X, i, j: sum(X[i, k] for k in range(j)), "wb.axis"),
    (lambda X, i, j: np.spacing(X[i, j]), "np.spacing"),
    (lambda X, i, j: X[i, j].exp(), "wb's functions"),
    (lambda X, i, j: wb.sum(X[i, j], j), "wb.axis"),
    (lambda X, i, j: wb.sum(X[i, K], K, K), "distinct"),
    (lambda X, i, j: wb.sum(X[i, j], wb.axis(j / 2)), "as a bound"),
    (lambda X, i, j: X[i + 1, j], "at i = 7 that is element [8, j], outside the shape (8, 4)"),
    (lambda X, i, j: X[i - 1, j], "at i = 0 that is element [-1, j]"),
    (lambda X, i, j: X[j, i], "at i = 4"),
    (lambda X, i, j: X[8, 0], "element [8, 0]"),
    (lambda X, i, j: X[-9, 0], "element [-9, 0]"),
    (lambda X, i, j: wb.where(i > 0, X[i + 1, j], 0), "at i = 7"),
    (lambda X, i, j: wb.sum(X[i, K + 1], K), "at k = 3"),
    (lambda X, i, j: WEIGHTS[i], "pass the array as an argument"),
    (lambda X, i, j: [1, 2, 3, 4][j], "lists"),
    (lambda X, i, j: {0: 1.0}[j], "pass the table"),
    (lambda X, i, j: X[i, j][0], "not a tensor"),
    (lambda X, i, j: X[i / 2, j], "divide with //"),
    (lambda X, i, j: X[X[i, j] > 0, j], "that is a bool"),
    (lambda X, i, j: 1 if X > 0 else 0, "one element is needed"),
    (lambda X, i, j: X @ X, "4 is not 8"),
    (lambda X, i, j: X(i, j), "not callable"),
    (lambda X, i, j: f"{X[i, j]:.2f}", "does not take traced values"),
    (lambda X, i, j: X[i, j] & 1, "not defined for that type"),
    (lambda X, i, j: X[i, j] + "1", "a str"),
    (lambda X, i, j: X[i, j].astype("float23"), "did you mean 'float32'"),
    (lambda X, i, j: wb.relu(X[i, j]), "wb.maximum(x, 0)"),
    (lambda X, i, j: wb.where(i > 0, X[i, j]), "call wb.where(condition, then, otherwise)"),
    (lambda X, i, j: wb.exp(X[i, j], 2), "call wb.exp(x)"),
    (lambda X, i, j: sympy.exp(X[i, j]), "wb.exp"),
    (lambda X, i, j: X.shape[2], "X has shape (8, 4)"),
]


def refusal(program, *args):
    with pytest.raises(wb.Error) as caught:
        wb.program(program).graph(*args or [X])
    assert len(str(caught.value).splitlines()) == 3 and len(str(caught.value)) < 450
    return caught.value


@pytest.mark.parametrize(("element", "advice"), ELEMENTS)
def test_a_mistake_in_an_element(element, advice):
    error = refusal(lambda X: wb.compute(X.shape, lambda i, j: element(X, i, j)))
    assert advice in f"cannot {error.step} {error.culprit}: {error.reason}. {error.fix}"
    assert error.where.startswith(
        f"test_error_messages.py, line {element.__code__.co_firstlineno}: (lambda X, i, j"
    )


@pytest.mark.parametrize(
    ("program", "advice"),
    [
        (lambda X: wb.compute(X.shape, lambda i, j: X[i, K]), "'k' is used outside the reduction"),
        (lambda X: wb.compute(X.shape, lambda i: X[i, 0]), "function of 2 indices"),
        (lambda X: wb.compute(X.shape, X[0, 0]), "function of 2 indices"),
        (lambda X: wb.compute(X.shape, lambda i, j: None), "returned None"),
        (lambda X: wb.compute(X.shape, lambda i, j: (i, j)), "several values"),
        (lambda X: wb.compute((8 / 2,), lambda i: i), "as a size"),
        (lambda X: wb.compute((-1,), lambda i: i), "negative"),
        (lambda X: wb.compute(sympy.Symbol("q"), lambda i: i), "no argument of this program"),
        (lambda X: wb.compute(8, lambda i: wb.compute(4, lambda j: X[i, j])[0]), "'i' is used outside"),
        (lambda X: X.__setitem__((0, 0), 1), "does not change its arguments"),
        (lambda X: wb.compute(8, lambda i: X[i]), "a whole array, of shape (4,)"),
        (lambda X: wb.compute(8, lambda i: WEIGHTS * X[i, 0]), "index the array or reduce it"),
        (lambda X: None, "it returned None"),
        (lambda X: WEIGHTS[:2], "return a tensor"),
    ],
)
def test_a_mistake_in_a_program(program, advice):
    error = refusal(program)
    assert advice in str(error).replace(error.where, "")
    assert error.where.startswith(f"test_error_messages.py, line {program.__code__.co_firstlineno}:")


def test_unpacking_a_shape_of_another_rank_shows_the_shapes():
    def program(X, scale):
        batch, rows, cols = X.shape
        return wb.compute((batch, rows, cols), lambda *i: X[i] * scale)

    error = refusal(program, X, 2.0)
    assert error.reason == "not enough values to unpack (expected 3, got 2); X has shape (8, 4)"
    assert error.where.endswith("batch, rows, cols = X.shape")


def test_a_run_time_scalar_cannot_steer_python_or_be_a_size():
    assert "wb.where" in refusal(lambda X, flag: X if flag else None, X, True).fix
    assert "keyword-only" in refusal(lambda X, n: wb.compute(n, lambda i: i), X, 3).fix


def test_a_read_that_is_outside_at_every_size_is_refused_at_once():
    error = refusal(lambda X: wb.compute(X.shape, lambda i, j: X[i, j + 1]), wb.spec(sympy.symbols("n m")))
    assert error.reason.startswith("at m = 2, j = 1 that is element [i, 2]")
    error = refusal(lambda X: wb.compute(X.shape, lambda i, j: X[i, j + 1]), wb.spec((10**6, 10**6)))
    assert error.reason.startswith("at j = 999999")


def test_tensors_do_not_outlive_their_trace():
    kept = []
    wb.program(lambda X: kept.append(X) or X).graph(X)
    assert "another trace" in refusal(lambda Y: wb.compute(8, lambda i: kept[0][i, 0])).reason
    with pytest.raises(wb.Error, match=r"inside a @wb\.program"):
        wb.compute(8, lambda i: i)


def test_the_users_own_exceptions_stay_theirs():
    def program(X):
        raise ValueError("the width must be odd")

    with pytest.raises(ValueError, match="the width must be odd"):
        wb.program(program).graph(X)


@pytest.mark.parametrize(
    "arguments",
    [((-1,),), ((2.0,),), ("ab",), (None,), ((4,), "complex64"), ((sympy.Symbol("n") / 2,),)],
    ids=str,
)
def test_a_spec_takes_only_sizes_and_known_types(arguments):
    with pytest.raises(wb.ArgumentError):
        wb.spec(*arguments).extents()
