"""Every operator, cast and constant, for every dtype, on edge values, against NumPy.

The same kernels run on the CPU under the sanitizers and, where there is one, on the GPU.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import pytest

from tests.support.host import run_all_functions
from tests.support.host_kernels import kernel, on_host_and_gpu, run_on_gpu, thread
from workbench import ir
from workbench.cuda import compile_source, render

DTYPES = list(ir.DATA_TYPES.values())
# CUDA's maths library is within a few units in the last place. All else has to be exact.
ROUNDED = {
    "pow",
    "exp",
    "fast_exp2",
    "exp2",
    "expm1",
    "log",
    "log2",
    "log1p",
    "rsqrt",
    "sin",
    "cos",
    "tan",
    "arctan2",
    "tanh",
    *("erf", "erfc", "erfinv", "lgamma"),
    *("sinh", "cosh", "arcsin", "arccos", "arctan", "arcsinh", "arccosh", "arctanh", "cbrt", "hypot"),
}
BOOL_OPERATORS = {"and", "or", "xor", "not", "eq", "ne"}


def edge_values(dtype):
    if dtype is ir.BOOL:
        return np.array([False, True])
    if dtype.is_integer:
        bits = 8 * dtype.itemsize
        near = [0, 1, 2, 3, 7, 9, bits - 1, bits, 100, 2049, 65520, 2**24 + 1, 2**32 + 1, 2**53 + 1]
        ends = [dtype.lowest, dtype.lowest + 1, dtype.highest // 2 + 1, dtype.highest - 1, dtype.highest]
        fitting = {n for n in [*near, *(-n for n in near), *ends] if dtype.lowest <= n <= dtype.highest}
        return np.array(sorted(fitting), dtype.numpy)
    ties = [0.5, 1.5, 2.5, 1 + 2**-11, 1 + 2**-11 + 2**-40, 1 + 2**-8, 1 + 3 * 2**-8, 2**-25, 65519.9, 65520]
    limits = [127.5, 129, 256, 2.0**31, 2.0**32, 2.0**63, 2.0**64, 3.4e38, 1e308, 1e-40, 5e-324, np.inf]
    positive = np.array([0, 0.1, 1, 3, 7, *ties, *limits])
    with np.errstate(over="ignore"):
        return np.array([*positive, *-positive, np.nan]).astype(dtype.numpy)


def operators_for(dtype):
    if dtype.computed_as is not dtype:
        return []
    excluded = "bits" if dtype.is_float else "float"
    usable = [
        operator for operator in ir.OPERATORS.values() if operator.rule != excluded and operator.arity < 3
    ]
    return [operator for operator in usable if dtype is not ir.BOOL or operator.name in BOOL_OPERATORS]


def expressions_of(a, b):
    dtype = a.dtype
    values = edge_values(dtype)
    constants = [ir.const(value.item(), dtype) for value in values]
    yield from constants
    yield from (a.astype(target) for target in DTYPES)
    yield ir.Select(a.astype(ir.BOOL), b, constants[-1])
    for operator in operators_for(dtype):
        yield ir.apply(operator.name, *(a, b)[: operator.arity])
        if operator.arity == 2 and operator.name not in ROUNDED:
            # Literals have types of their own in C++, and some operators are printed otherwise for them.
            small = ir.const(3, dtype)
            yield ir.apply(operator.name, a, small)
            yield ir.apply(operator.name, constants[0], b)
            yield ir.apply(operator.name, constants[-1], small)
    if dtype.is_integer:
        yield (a + b) // 2 > ir.apply("neg", -a)  # a sum that C++ computes in an int still wraps
        yield ir.apply("rshift", ir.apply("lshift", ~a, 1), 1)
        yield ir.apply("max", a, 3) * ir.Select(a < b, constants[1], constants[-1])
    if dtype in (ir.FLOAT32, ir.FLOAT64):
        yield a - (b - a) - ir.apply("neg", -b)
        yield a / (b / ir.const(-3, dtype))


class Case(NamedTuple):
    function: ir.Function
    inputs: dict
    expressions: dict  # by the element that gets each: (buffer name, row)


def case_of(a, b, values, expressions, bits=32):
    """A kernel that stores each expression of `a` and `b` for each pair of values."""
    count, storage = len(values), ir.as_dtype(values.dtype)
    i, j = ir.gpu_variable("blockIdx.x", count), thread(count)
    A, rows = ir.buffer("A", storage, [count]), {}
    for expression in dict.fromkeys(expressions):
        rows.setdefault(expression.dtype, []).append(expression)
    outputs, body, placed = [], [ir.Let(a, A[i].astype(a.dtype)), ir.Let(b, A[j].astype(b.dtype))], {}
    for dtype, row in rows.items():
        outputs.append(ir.buffer(f"out_{dtype}", dtype, [len(row), count, count]))
        body += [ir.Store(outputs[-1][n, i, j], expression) for n, expression in enumerate(row)]
        placed |= {(outputs[-1].name, n): expression for n, expression in enumerate(row)}
    return Case(kernel([A, *outputs], *body, threads=count, blocks=count, bits=bits), {"A": values}, placed)


def data_case(dtype):
    a, b = (ir.Var(name, dtype, role=ir.Role.TEMPORARY) for name in "ab")
    return case_of(a, b, edge_values(dtype), expressions_of(a, b))


def index_case(bits):
    a, b = (ir.variable(name, None, None) for name in "ab")
    found = [ir.apply("lshift", 1, b % 8), ir.apply("lshift", a, 2), ir.apply("rshift", a, 2)]
    for operator in operators_for(ir.INDEX):
        if "shift" not in operator.name:
            found += [
                ir.apply(operator.name, *args[: operator.arity]) for args in ((a, b), (a, 4), (-9, b), (9, 4))
            ]
    results = [result.astype(ir.INT64) for result in found] + [a.astype(dtype) for dtype in DTYPES]
    return case_of(a, b, np.array([-40_000, -9, -4, -1, 0, 1, 4, 9, 40_000]), results, bits)


@cache
def cases():
    return {dtype.name: data_case(dtype) for dtype in DTYPES} | {f"index{n}": index_case(n) for n in (32, 64)}


NAMES = [*ir.DATA_TYPES, "index32", "index64"]


def disagreements(case, result):
    values = case.inputs["A"]
    a, b = np.meshgrid(values, values, indexing="ij")
    found = []
    for (name, row), expression in case.expressions.items():
        op = getattr(expression, "op", "")
        actual, expected = (
            result[name][row],
            np.broadcast_to(ir.evaluate(expression, {"a": a, "b": b}), a.shape),
        )
        if expression.dtype.is_float:
            actual, expected = actual.astype(np.float64), expected.astype(np.float64)
            precision = np.finfo(expression.dtype.computed_as.numpy)
            ulps = 8 * (op in ROUNDED)
            same = np.isclose(
                actual, expected, ulps * precision.eps, ulps * precision.smallest_subnormal, True
            )
            if op not in ("min", "max"):  # of 0.0 and -0.0, NumPy's choice depends on the CPU
                same &= (np.signbit(actual) == np.signbit(expected)) | np.isnan(expected)
        else:
            same = actual == expected
        for at in map(tuple, np.argwhere(~same)[:2]):
            found.append(f"{expression} for a={a[at]!r}, b={b[at]!r} is {actual[at]!r}, not {expected[at]!r}")
    return found


@cache
def host_results():
    return dict(zip(NAMES, run_all_functions([cases()[name][:2] for name in NAMES])))


@pytest.mark.parametrize("name", NAMES)
def test_operators_agree_with_numpy_under_the_sanitizers(name):
    assert not disagreements(cases()[name], host_results()[name])


@pytest.mark.parametrize("arch", ["sm_75", "sm_90"])
def test_operators_compile(arch):
    compiled = compile_source(render([case.function for case in cases().values()]).text, arch)
    assert ("max.NaN.f32" in compiled.ptx) == (arch == "sm_90")
    assert "div.rn.f32" in compiled.ptx and "add.ftz" not in compiled.ptx


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_operators_agree_with_numpy_on_the_gpu(name):
    case = cases()[name]
    assert not disagreements(case, run_on_gpu(case.function, **case.inputs))


@on_host_and_gpu
def test_a_double_becomes_a_bfloat16_in_one_rounding(run):
    # Through a float, a double just beside a tie would land on the tie, and then go to the even side.
    tie, hair = 1 + 2**-8, 2**-40
    expected = {
        tie: 1,
        tie + hair: 1 + 2**-7,
        -tie - hair: -1 - 2**-7,
        tie + 2**-7 - hair: 1 + 2**-7,
        2**-134 + 2**-170: 2**-133,
        1e39: np.inf,
    }
    A, B, t = ir.buffer("A", ir.FLOAT64, [6]), ir.buffer("B", ir.BFLOAT16, [6]), thread(6)
    result = run(kernel([A, B], ir.Store(B[t], A[t].astype(ir.BFLOAT16)), threads=6), A=list(expected))
    assert result["B"].astype(np.float64).tolist() == list(expected.values())


@on_host_and_gpu
def test_an_integer_becomes_a_bfloat16_in_one_rounding(run):
    A, B, t = ir.buffer("A", ir.INT64, [4]), ir.buffer("B", ir.BFLOAT16, [4]), thread(4)
    past_ties = [2**30 + 2**22 + 1, 2**60 + 2**52 + 1, -(2**60 + 2**52 + 1), 2**60 + 2**52]
    result = run(kernel([A, B], ir.Store(B[t], A[t].astype(ir.BFLOAT16)), threads=4), A=past_ties)
    assert result["B"].astype(np.float64).tolist() == [2**30 + 2**23, 2**60 + 2**53, -(2**60 + 2**53), 2**60]
