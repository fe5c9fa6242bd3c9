"""A Python integer, a size or an index gives Python's answer or an error, and never wraps."""

import random
from functools import reduce

import numpy as np
import pytest
import sympy

import workbench as wb

N, M = sympy.symbols("n m")
BYTES = np.array([1, 100, 200], np.uint8)


def elementwise(element):
    return wb.program(lambda X, t: wb.compute(X.shape, lambda i: element(X[i], i, t, X.shape[0])))


def run(element, x, t=0, symbolic=False):
    """The simulator's result, which the reference must share."""
    program = elementwise(element)
    result = program.kernel(wb.spec((N,), x.dtype) if symbolic else x, t, target="sim")(x, t)
    np.testing.assert_allclose(program.reference(x, t), result, rtol=1e-6)
    return result


both_sizes = pytest.mark.parametrize("symbolic", [False, True], ids=["fixed", "symbolic"])


@pytest.mark.parametrize(
    ("element", "t", "expected"),
    [
        (lambda x, i, t, n: wb.minimum(x, t), 256, [1, 100, 200]),
        (lambda x, i, t, n: wb.minimum(t, x), 50, [1, 50, 50]),
        (lambda x, i, t, n: wb.maximum(x, t), -1, [1, 100, 200]),
        (lambda x, i, t, n: wb.minimum(x, t + 1), 255, [1, 100, 200]),
        (lambda x, i, t, n: wb.minimum(x, i * 1000), 0, [0, 100, 200]),
        (lambda x, i, t, n: wb.clip(x, -t, t), 2**40, [1, 100, 200]),
        (lambda x, i, t, n: np.clip(x, -5, 2**70), 0, [1, 100, 200]),
        (lambda x, i, t, n: x & t, -2, [0, 100, 200]),
        (lambda x, i, t, n: x + t, 255, [0, 99, 199]),  # the data's own arithmetic wraps, as in NumPy
        (lambda x, i, t, n: x + t.astype("uint8"), 257, [2, 101, 201]),
        (lambda x, i, t, n: wb.where(t < 256, x // t, 0), 256, [0, 0, 0]),
        (lambda x, i, t, n: x + wb.where(t > 0, 1, 300), 1, [2, 101, 201]),
    ],
)
def test_bytes_with_a_scalar_give_the_true_answer(element, t, expected):
    result = run(element, BYTES, t)
    assert (result.dtype, result.tolist()) == (np.uint8, expected)


@both_sizes
@pytest.mark.parametrize(
    ("element", "expected"),
    [
        (lambda x, i, t, n: wb.minimum(x, i), lambda i: min(200, i)),
        (lambda x, i, t, n: wb.minimum(x, n * n), lambda i: 200),
        (lambda x, i, t, n: wb.maximum(x, 210 - i), lambda i: max(200, 210 - i)),
        (lambda x, i, t, n: x ^ (i % 256), lambda i: 200 ^ (i % 256)),
        (lambda x, i, t, n: wb.where(i < 256, i, x), lambda i: i if i < 256 else 200),
        (lambda x, i, t, n: wb.where(i < t, i, x), lambda i: i if i < 9 else 200),
        (lambda x, i, t, n: wb.where(i >= 100, x ^ (i - 100), x), lambda i: 200 ^ max(i - 100, 0)),
        (lambda x, i, t, n: wb.where(i < 8, x | 1 << i, x), lambda i: 200 | 1 << i if i < 8 else 200),
        (lambda x, i, t, n: wb.where(i * i > 255, x, i * i), lambda i: 200 if i > 15 else i * i),
        (lambda x, i, t, n: x < i, lambda i: i > 200),
        (lambda x, i, t, n: x < 2**64, lambda i: True),
        (
            lambda x, i, t, n: (i * 6364136223846793005 + t) & 255,
            lambda i: (i * 6364136223846793005 + 9) & 255,
        ),
        (lambda x, i, t, n: (t * 2**62 + i) % 1024, lambda i: i),
    ],
)
def test_bytes_with_an_index_give_the_true_answer(element, expected, symbolic):
    result = run(element, np.full(300, 200, np.uint8), 9, symbolic)
    assert result.tolist() == list(map(expected, range(300)))


@both_sizes
@pytest.mark.parametrize(
    "element",
    [
        lambda x, i, t, n: x + i,
        lambda x, i, t, n: x // n,
        lambda x, i, t, n: x % (t + 1),
        lambda x, i, t, n: x >> (t + 1),
        lambda x, i, t, n: x * -t,
        lambda x, i, t, n: x | i,
        lambda x, i, t, n: i**x,
        lambda x, i, t, n: x**-t,
        lambda x, i, t, n: wb.maximum(x, i),
        lambda x, i, t, n: wb.minimum(x, i - 1),
        lambda x, i, t, n: wb.where(x > 0, i, x),
        lambda x, i, t, n: wb.where(i < 257, i, x),
        lambda x, i, t, n: x + wb.where(x > 0, 300, 0),
        lambda x, i, t, n: wb.sum(x + i, wb.axis(2)),
        lambda x, i, t, n: i * 2**62,
        lambda x, i, t, n: 1 << i,
        lambda x, i, t, n: 2**i,
        lambda x, i, t, n: t**9 > 0,
        lambda x, i, t, n: (n + i) ** 8 * 1.0,
        lambda x, i, t, n: (i * 6364136223846793005) // 7,
        lambda x, i, t, n: wb.maximum(2**62, 1) * 4,
        lambda x, i, t, n: x + 2**64,
        lambda x, i, t, n: x / 10**400,
    ],
)
def test_what_does_not_fit_is_refused_with_its_line(element, symbolic):
    with pytest.raises(wb.Error) as caught:
        run(element, np.full(300, 200, np.uint8), 255, symbolic)
    assert caught.value.where.startswith(f"test_python_numbers.py, line {element.__code__.co_firstlineno}:")


def test_a_refusal_shows_where_the_index_leaves_the_type():
    with pytest.raises(wb.ProgramError, match=r"`i` as uint8: at i = 256 it can leave \[0, 255\]"):
        run(lambda x, i, t, n: x + i, np.zeros(300, np.uint8))


def test_a_constant_beyond_int64_is_no_result_and_no_index():
    for element in (lambda X, i: 2**63, lambda X, i: X[np.uint64(2**64 - 1)], lambda X, i: X[2**64 - 1]):
        with pytest.raises(wb.ProgramError, match="out of that type's range"):
            wb.program(lambda X, *, f: wb.compute(X.shape, lambda i: f(X, i))).graph(BYTES, f=element)


def test_a_condition_on_an_axis_says_nothing_of_an_inner_reduction_over_it():
    def nested(X):
        k = wb.axis(300)
        return wb.sum(wb.where(k < 5, wb.sum(X[k] + k, k), 0), k)

    with pytest.raises(wb.ProgramError, match="as uint8"):
        wb.program(nested).graph(np.zeros(300, np.uint8))


def test_a_condition_on_wrapping_data_proves_nothing():
    with pytest.raises(wb.Error, match="as uint8"):
        run(lambda x, i, t, n: wb.where(i.astype("int64") * 2**62 < 256, x + i, x), np.zeros(300, np.uint8))


def test_what_is_known_to_fit_leaves_nothing_to_check():
    program = elementwise(lambda x, i, t, n: x * t + i % 7 + wb.where(i < 100, i, 0) + (n - 1 - i > 5))
    assert not program.graph(wb.spec((N,), "float32"), 2).preconditions
    assert not elementwise(lambda x, i, t, n: x + i % 7).graph(wb.spec((N,), "uint8"), 2).preconditions


@both_sizes
@pytest.mark.parametrize(
    ("element", "dtype", "t", "expected", "kind"),
    [
        (lambda x, i, t, n: x * 2**-i, "float32", 0, [1, 0.5, 0.25, 0.125], "float32"),
        (lambda x, i, t, n: x * 2**-i, "int32", 0, [1, 0.5, 0.25, 0.125], "float64"),
        (lambda x, i, t, n: 2 ** (i - 1) + 1, "int32", 0, [1.5, 2, 3, 5], "float64"),
        (lambda x, i, t, n: 10**-t, "int32", 3, [0.001] * 4, "float64"),
        (lambda x, i, t, n: x * 10**t, "float32", -3, [0.001] * 4, "float32"),
        (lambda x, i, t, n: x * (2**t - 1), "float32", 70, [2.0**70] * 4, "float32"),
        (lambda x, i, t, n: x * (i + 1) ** t, "float64", -1, [1, 1 / 2, 1 / 3, 1 / 4], "float64"),
        (lambda x, i, t, n: 2**-i > 0.3, "int32", 0, [True, True, False, False], "bool"),
        (lambda x, i, t, n: 2**-i > 0, "int32", 0, [True] * 4, "bool"),
        (lambda x, i, t, n: wb.sum(x * 2**-i, wb.axis(2)), "int32", 0, [2, 1, 0.5, 0.25], "float64"),
        (lambda x, i, t, n: x * 2**t, "int32", 3, [8] * 4, "int32"),
        (lambda x, i, t, n: x * (2 ** (t - 1) - 1), "int8", 8, [127] * 4, "int8"),
        (lambda x, i, t, n: x * 2 ** (n - 1 - i), "uint8", 0, [8, 4, 2, 1], "uint8"),
        (lambda x, i, t, n: wb.where(i > 0, x * 2 ** (i - 1), 0), "int32", 0, [0, 1, 2, 4], "int32"),
        (lambda x, i, t, n: x * (3**t % 7), "float32", 39, [3**39 % 7] * 4, "float32"),
        (lambda x, i, t, n: x * (-1) ** i, "int8", 0, [1, -1, 1, -1], "int8"),
    ],
)
def test_a_power_of_python_integers_is_pythons(element, dtype, t, expected, kind, symbolic):
    result = run(element, np.ones(4, dtype), t, symbolic)
    assert result.dtype == kind
    np.testing.assert_allclose(result, expected, rtol=1e-6)


def test_an_integer_power_is_exact_and_can_index():
    assert run(lambda x, i, t, n: 3**t, BYTES, 39).tolist() == [3**39] * 3
    program = wb.program(lambda X, t: wb.compute(3, lambda i: X[2**i] + X[2**t]))
    assert program(np.arange(9), 3).tolist() == [9, 10, 12]
    with pytest.raises(wb.Error, match="t = -1: it would raise an integer to the power `t`"):
        program(np.arange(9), -1)


def test_rounding_an_integer_keeps_it_one():
    x = np.array([-25, -15, 14, 15, 25, 2**60 + 1])
    for digits in (1, -1):
        assert run(lambda x, *_, d=digits: round(x, d), x).tolist() == [round(v, digits) for v in x.tolist()]


@pytest.mark.parametrize("name", ["max", "min", "argmax", "argmin"])
def test_an_extreme_over_a_symbolic_size_of_zero_is_refused_as_numpy_refuses_it(name):
    @wb.program
    def over_rows(X):
        k = wb.axis(X.shape[1])
        return wb.compute(X.shape[:1], lambda i: getattr(wb, name)(X[i, k], k))

    kernel = over_rows.kernel(wb.spec((N, M), "float64"), target="sim")
    assert kernel(np.zeros((0, 3))).shape == (0,)
    for shape in ((2, 0), (0, 0)):
        with pytest.raises(wb.ArgumentError, match=f"m = 0: it would take the {name} of nothing"):
            kernel(np.zeros(shape))


def test_an_empty_maximum_may_be_guarded():
    @wb.program
    def largest_or_zero(X):
        k = wb.axis(X.shape[0])
        return wb.where(X.shape[0] > 0, wb.max(X[k], k), 0)

    assert largest_or_zero.kernel(wb.spec((N,), "float64"), target="sim")(np.zeros(0)) == 0


@pytest.mark.parametrize(
    "step", [lambda h, i, t, k: (h * t + k) % 251, lambda h, i, t, k: wb.where(i + t > k, h + 1, h - t)]
)
def test_the_check_of_a_chain_grows_in_step_with_it(step):
    def length_of_check(steps):
        program = elementwise(lambda x, i, t, n: x + reduce(lambda h, k: step(h, i, t, k), range(steps), i))
        return sum(len(check.code) for check in program.graph(wb.spec((8,), "int8"), 1).preconditions)

    assert 0 < length_of_check(90) < 4 * length_of_check(30)


def random_formula(rng, depth):
    if depth == 0:
        return f"({rng.choice(['i', 'i', 't', 'n', 1, 3, -5, 255, 2**31, 2**62])})"
    a, b, c = (random_formula(rng, rng.randrange(depth)) for _ in range(3))
    forms = ["{} + {}", "{} - {}", "{} * {}", "{} & {}", "{} | {}", "{} ^ {}", "abs({})", "~{}"]
    forms += ["{} // ({} | 1)", "{} % ({} | 1)", "{} << i % 70", "{} >> i", "{} ** (i % 9)"]
    forms += ["least({}, {})", "most({}, {})", "where({} < {}, {}, i)", "where({} != {}, t, {})"]
    return f"({rng.choice(forms).format(a, b, c)})"


def test_random_formulas_agree_with_python_or_are_refused():
    rng, right = random.Random(0), 0
    in_python = {"least": min, "most": max, "where": lambda test, a, b: a if test else b}
    traced = {"least": wb.minimum, "most": wb.maximum, "where": wb.where}
    for _ in range(150):
        text = f"lambda x, i, t, n: x + {random_formula(rng, 3)}"
        x = np.zeros(rng.choice([5, 300]), rng.choice(["uint8", "int16", "int32", "int64", "uint64"]))
        t = rng.choice([0, 2, -3, 256, 2**40, -(2**63)])
        try:
            result = run(eval(text, traced), x, t, symbolic=rng.random() < 0.5)
        except wb.Error:
            continue
        formula, right = eval(text, in_python), right + 1
        assert result.tolist() == [formula(0, i, t, len(x)) for i in range(len(x))], (text, t, x.dtype)
    assert right > 60


@pytest.mark.parametrize("length", range(300, 310))
def test_loops_of_one_name_are_listed_in_a_fixed_order(length):
    def program(X):
        k = wb.axis(length)
        return wb.sum(wb.where(k < 3, wb.sum(X[0] + k, k), 0), k)

    with pytest.raises(wb.Error, match="at k = 256, k = 0 it can leave"):
        wb.program(program).graph(wb.spec((8,), "uint8"))


def test_a_tower_of_powers_is_checked_without_computing_its_digits():
    def tower(x, i, t, n):
        return (((t**t) ** t) ** t) ** t % 7

    assert run(tower, BYTES, 2).tolist() == [2**16 % 7] * 3
    with pytest.raises(wb.Error, match="64 bits"):
        elementwise(tower)(BYTES, 1000)
