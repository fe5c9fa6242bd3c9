"""Constants, types, identity, text and formulas."""

import copy
import gc
import pickle
import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import sympy

import workbench as wb
from tests.support.indices import defined, random_index, random_variables, some_points
from workbench import ir

x, y = wb.var("x"), wb.var("y")


def load(dtype):
    return ir.buffer("A", dtype, (8,))[x]


@pytest.mark.parametrize("dtype", ir.DATA_TYPES.values(), ids=str)
def test_every_type_has_its_zero_and_one(dtype):
    for number in (0, 1):
        constant = ir.const(number, dtype)
        value = ir.evaluate(constant, {})
        assert (constant.dtype, value.dtype, value) == (dtype, dtype.numpy, number)
        assert constant is not ir.const(number)


def test_a_constant_is_rounded_to_its_type_or_refused():
    assert ir.const(0.1, ir.FLOAT16).value == float(np.float16(0.1))
    assert ir.const(-0.0, ir.FLOAT32) is not ir.const(0.0, ir.FLOAT32)
    assert ir.const(np.nan, ir.FLOAT32) is ir.const(float("nan"), ir.FLOAT32)
    for value, dtype in (
        (256, ir.UINT8),
        (-1, ir.UINT64),
        (0.5, ir.INT32),
        (float("inf"), ir.INDEX),
        ("1", ir.INDEX),
    ):
        with pytest.raises(wb.Error):
            ir.const(value, dtype)


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        (load("int32"), load("int64"), "int64"),
        (load("uint32"), load("uint64"), "uint64"),
        (load("int32"), load("uint32"), "int64"),
        (load("int32"), x, "index"),
        (load("int64"), x, "int64"),
        (load("int32"), 1, "int32"),
        (load("float32"), x, "float32"),
        (load("float16"), 1, "float32"),
    ],
    ids=str,
)
def test_mixed_operands_are_promoted(a, b, expected):
    for total in (a + b, b + a):
        assert {each.dtype.name for each in (total, *total.operands)} == {expected}


def test_equal_expressions_are_one_object_until_nothing_holds_them():
    assert (x + 1) * y is (wb.var("x") + 1) * y and ir.Var("x", start=ir.ZERO) is x
    assert wb.var("x", 0, 4) is not x
    dropped = weakref.ref(x * 987_654_321)
    gc.collect()
    assert dropped() is None


def test_threads_get_the_same_objects():
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: [x * number + y for number in range(2_000)], range(4)))
    assert all(each == results[0] for each in results)


@pytest.mark.parametrize("depth", [3, 700])
def test_pickling_gives_the_same_object_at_any_depth(depth):
    value = load("float32")
    for _ in range(depth):
        value = value * value + 1
    assert pickle.loads(pickle.dumps(value)) is value is copy.deepcopy(value)


@pytest.mark.parametrize(
    "text",
    [
        "x - (y - 1)",
        "x*(y // 2)",
        "(x // 2)*y",
        "x // (2*y)",
        "-(x + y)",
        "-(-x)",
        "x - -1",
        "(x < 1) & ~(y < x)",
    ],
)
def test_the_text_has_the_parentheses_that_it_needs_and_no_more(text):
    assert str(eval(text)) == text


def test_the_text_of_an_expression_that_doubles_stays_short_and_is_python():
    value = x
    for _ in range(80):
        value = value + value
    assert len(str(value)) < 5_000 and eval(str(value), {"x": 1}) == 2**80
    assert value._repr_latex_() is None


def test_sympy_gets_the_same_value():
    rng = random.Random(0)
    for _ in range(40):
        expr = random_index(rng, *random_variables(rng), depth=2)
        if any(symbol in str(expr) for symbol in "^&"):
            continue  # SymPy has no bitwise operators, so they stay unknown functions
        for at, (expected,) in defined([expr], some_points(rng, expr, most=1)):
            numbers = {sympy.Symbol(var.name): sympy.Integer(number) for var, number in at.items()}
            assert expr.to_sympy().xreplace(numbers).doit() == expected, (expr, at)


def test_an_index_is_a_formula_in_a_notebook():
    assert sympy.sympify(4 * x + y // 2) == 4 * sympy.Symbol("x") + sympy.floor(sympy.Symbol("y") / 2)
    assert (x // 4)._repr_latex_() == r"$\displaystyle \left\lfloor{\frac{x}{4}}\right\rfloor$"
    assert r"x \bmod 4" in (x % 4)._repr_latex_()
    assert "{A}_{x}" in (load("int32") + 1)._repr_latex_()


def test_sizes_come_from_sympy():
    n = sympy.Symbol("n")
    sizes = wb.spec((n, 2 * n + 1, n**2, (n + 3) // 4, sympy.Max(n, 9), n % 3)).extents()
    assert [ir.evaluate_size(size, {"n": 7}) for size in sizes] == [7, 15, 49, 2, 9, 1]
