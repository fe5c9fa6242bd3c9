"""Running one piece of NumPy code on arrays and as a program, to compare the two."""

import copy
import re
import warnings

import numpy as np
import sympy
from numpy.lib.stride_tricks import sliding_window_view
from scipy import special

import workbench as wb

N, M = sympy.symbols("n m")
# Each argument that a piece of code may name: its shape in terms of n and m, and its type.
ARGUMENTS = {
    "X": ((N, M), "float32"),
    "Z": ((N, M), "float64"),
    "W": ((M, 3), "float32"),
    "T": ((2, N, M), "float32"),
    "H": ((N, M), "float16"),
    "K": ((N, M), "int8"),
    "U": ((N, M), "uint8"),
    "B": ((N, M), "bool"),
    "v": ((M,), "float32"),
    "u": ((N,), "float32"),
    "I": ((3,), "int32"),
}


def listed(text):
    """The pieces of code in a text. An indented line continues the one before it."""
    return text.strip().replace("\n    ", " ").splitlines()


def function_of(code):
    """The function that runs `code`, whose last statement is the result, and the arguments that it names."""
    names = [name for name in ARGUMENTS if re.search(rf"(?<![\w.'])\b{name}\b(?!')", code)]
    *steps, result = code.split("; ")
    namespace = {"np": np, "wb": wb, "windows": sliding_window_view, "__name__": "case"}
    namespace |= {"copy": copy, "special": special}
    exec(f"def case({', '.join(names)}): {'; '.join([*steps, f'return {result}'])}", namespace)
    return namespace["case"], names


def array_for(name, n=4, m=6):
    shape, dtype = ARGUMENTS[name]
    shape = [{N: n, M: m}.get(size, size) for size in shape]
    random = np.random.default_rng(ord(name))
    if name == "I":
        return np.array([2, -1, 0], dtype)
    if dtype.startswith("float"):
        return (random.integers(-24, 25, shape) / 8).astype(dtype)
    return random.integers(0, 2 if dtype == "bool" else 256, shape).astype(dtype)


def in_numpy(function, arrays):
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return function(*[array.copy() for array in arrays])


def assert_same(got, expected):
    """Equal in shape, dtype and, up to rounding, in value."""
    if isinstance(expected, tuple | list):
        for pair in zip(got, expected, strict=True):
            assert_same(*pair)
        return
    got, expected = np.asarray(got), np.asarray(expected)
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(got, expected)
    else:
        tolerance = 30 * np.finfo(expected.dtype).eps if expected.itemsize > 2 else 4e-3
        np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance)


def check_with_fixed_sizes(code, n=4, m=6):
    function, names = function_of(code)
    arrays = [array_for(name, n, m) for name in names]
    kernel = wb.program(function).schedule(*arrays).build("sim")
    assert_same(kernel(*arrays), in_numpy(function, arrays))


def symbolic_kernel(function, names):
    return wb.program(function).schedule(*[wb.spec(*ARGUMENTS[name]) for name in names]).build("sim")


def check_with_symbolic_sizes(code, sizes=((4, 6), (5, 8))):
    function, names = function_of(code)
    kernel = symbolic_kernel(function, names)
    for n, m in sizes:
        arrays = [array_for(name, n, m) for name in names]
        assert_same(kernel(*arrays), in_numpy(function, arrays))


def graph_of(code):
    function, names = function_of(code)
    return wb.program(function).graph(*map(array_for, names))
