"""Every operator on every pair of types, beside NumPy itself."""

import itertools
import operator
import warnings

import numpy as np
import pytest

import workbench as wb
from workbench import frontend, ir

TYPES = [dtype for dtype in ir.DATA_TYPES.values() if dtype is not ir.BFLOAT16]
NUMBERS = (True, 0, 1, 2, 3, -3, 200, 2**40, 2**63, 0.5, -1.0, 2.0, 0.1, -2.5)
BINARY = [
    *(np.add, np.subtract, np.multiply, np.divide, np.floor_divide, np.remainder, np.power, np.arctan2),
    *(np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal, np.minimum, np.maximum),
    *(np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.left_shift, np.right_shift),
    *(np.logical_and, np.logical_or, np.logical_xor),
]
UNARY = [
    *(np.negative, np.absolute, np.invert, np.square, np.sign, np.floor, np.ceil, np.rint, np.sqrt),
    *(np.exp, np.exp2, np.expm1, np.log, np.log2, np.log10, np.log1p, np.sin, np.cos, np.tan, np.tanh),
    *(np.isnan, np.isinf, np.isfinite, np.logical_not),
]


def samples(dtype):
    if dtype.is_float:
        return np.array(
            [0, -0.0, 1, -1, 0.1, 0.5, 2, -2.5, 3, 7.25, 100, np.inf, -np.inf, np.nan], dtype.numpy
        )
    edges = [
        dtype.lowest,
        dtype.lowest + 1,
        -7,
        -1,
        0,
        1,
        2,
        3,
        7,
        8,
        33,
        64,
        dtype.highest - 1,
        dtype.highest,
    ]
    return np.array([n for n in edges if dtype.lowest <= n <= dtype.highest], dtype.numpy)


def traced(function, *args):
    """The traced expression, evaluated with an array for each NumPy scalar."""
    arrays = {f"x{place}": arg for place, arg in enumerate(args) if isinstance(arg, np.ndarray)}

    def program(*values):
        given = dict(zip(arrays, values))
        return function(*(given.get(f"x{place}", arg) for place, arg in enumerate(args)))

    graph = frontend.trace(program, {name: ir.as_dtype(array.dtype) for name, array in arrays.items()}, {})
    return ir.evaluate(graph.tensors[-1].body, arrays)


def in_numpy(function, *args):
    """NumPy's result, or None where it refuses."""
    with warnings.catch_warnings(action="ignore"):
        try:
            return function(*args)
        except (TypeError, OverflowError, ValueError):
            return None


def assert_same(ours, expected, about):
    assert ours.dtype == expected.dtype, about
    ours = np.broadcast_to(ours, expected.shape)
    if expected.dtype.kind == "f":
        close = np.isclose(ours, expected, rtol=4 * np.finfo(expected.dtype).eps, atol=0, equal_nan=True)
    else:
        close = ours == expected
    assert close.all(), (about, ours[~close], expected[~close])


def agree(function, *args):
    about = function, [getattr(arg, "dtype", arg) for arg in args]
    expected = in_numpy(function, *args)
    if expected is None:
        with pytest.raises(wb.Error):
            traced(function, *args)
    else:
        assert_same(traced(function, *args), expected, about)


def without_negative_powers(function, base, exponent):
    """NumPy raises on those, and a kernel cannot."""
    is_integer = function is np.power and np.result_type(base, exponent).kind != "f"
    return exponent[exponent >= 0] if is_integer and isinstance(exponent, np.ndarray) else exponent


@pytest.mark.parametrize("function", BINARY, ids=lambda function: function.__name__)
def test_two_arrays(function):
    for left, right in itertools.product(TYPES, repeat=2):
        a = samples(left)[:, None]
        agree(function, a, without_negative_powers(function, a, samples(right)))


@pytest.mark.parametrize("function", BINARY[:-3], ids=lambda function: function.__name__)
def test_a_python_number_takes_the_arrays_type(function):
    for dtype, number in itertools.product(TYPES, NUMBERS):
        if dtype is ir.FLOAT16 and number != float(np.float16(min(number, 2048))):
            continue  # NumPy rounds the number to 16 bits first, and a kernel computes in 32
        if (function, dtype, number) == (np.power, ir.FLOAT16, 0.5):
            continue  # NumPy takes a square root for every float but this one, which differs at -inf
        if dtype is ir.BOOL and number == 2**63:
            continue  # NumPy cannot even compare these
        agree(function, samples(dtype), number)
        agree(function, number, without_negative_powers(function, number, samples(dtype)))


@pytest.mark.parametrize("function", UNARY, ids=lambda function: function.__name__)
def test_one_array(function):
    for dtype in TYPES[function is np.sign :]:  # NumPy has no sign of a bool
        agree(function, samples(dtype))
    x = samples(ir.FLOAT32)
    if ours := getattr(wb, function.__name__, None):
        assert_same(traced(ours, x), in_numpy(function, x), function)


def test_pythons_operators_are_numpys_functions():
    a, b = np.array([[-7], [0], [5]], np.int32), np.array([1, 2, 3], np.int8)
    names = "add sub mul truediv floordiv mod pow lshift rshift and_ or_ xor lt le gt ge eq ne"
    for function in [getattr(operator, name) for name in names.split()]:
        agree(function, a, b)
        agree(function, 3, b)
        agree(function, np.int16(3), b)
    for function in (operator.neg, operator.pos, operator.invert, abs, lambda x: divmod(x, 4)[1]):
        agree(function, a)
    x = np.array([0.5, 1.5, -2.26])
    assert_same(traced(round, x), np.round(x), "round")
    assert_same(traced(lambda value: round(value, 1), x), np.round(x, 1), "round")
    agree(lambda value: np.clip(value, -1, 1), x)


def test_where_promotes_its_branches():
    for left, right in itertools.product(TYPES, repeat=2):
        agree(np.where, np.array([[[0.0]], [[np.nan]]]), samples(left)[:, None], samples(right))
    for dtype, number in itertools.product(TYPES, (True, 1, 0.5)):
        agree(np.where, np.array([[True], [False]]), samples(dtype), number)


def test_astype_converts_as_numpy_does_and_saturates_where_that_is_left_open():
    for source, wanted in itertools.product(TYPES, repeat=2):
        values = samples(source)
        if source.is_float and wanted.is_integer:
            values = values[np.isfinite(values) & (values.astype(float) >= wanted.lowest)]
        agree(operator.methodcaller("astype", wanted.name), values)
    beyond = np.array([np.nan, 1e9, -1e9], np.float32)
    assert traced(lambda x: x.astype("int8"), beyond).tolist() == [0, 127, -128]


def test_a_number_is_compared_at_the_precision_of_16_bit_data():
    for function in (np.equal, np.greater, np.less):
        agree(function, np.array([0.1, 0.3], np.float16), 0.3)


def test_a_negative_integer_power_truncates():
    base, exponent = np.array([1, -1, -1, 2, 0]), np.array([-2, -2, -3, -1, -1])
    assert traced(operator.pow, base, exponent).tolist() == [1, 1, -1, 0, 0]


@pytest.mark.parametrize(
    ("other", "expected"),
    [("bfloat16", "bfloat16"), ("int8", "bfloat16"), ("bool", "bfloat16"), ("float16", "float32"),
     ("float32", "float32"), ("int16", "float32"), ("int64", "float64"), ("float64", "float64")],
)  # fmt: skip
def test_bfloat16_promotes_as_a_16_bit_float(other, expected):
    a, b = np.array([1.5], ir.BFLOAT16.numpy), np.array([1], ir.as_dtype(other).numpy)
    result = traced(lambda x, y: (x + y) * 0.5, a, b)
    assert (result.dtype.name, float(result[0])) == (expected, 1.25)


def run(function, *args):
    return wb.program(function).kernel(*args, target="sim")(*args)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int32", "uint64", "float16", "float32"])
def test_a_kernel_gives_the_same(dtype):
    a, b = (grid.ravel() for grid in np.meshgrid(*[samples(ir.as_dtype(dtype))] * 2))
    b = np.where(b < 0, 0, b).astype(dtype) if dtype.startswith("int") else b
    functions = [function for function in BINARY if in_numpy(function, a, b) is not None]

    def each_operator(A, B):
        return tuple(wb.compute(A.shape, lambda i, f=f: f(A[i], B[i])) for f in functions)

    for function, ours in zip(functions, run(each_operator, a, b)):
        assert_same(ours, in_numpy(function, a, b), function)


INDEX_FORMULAS = [
    lambda i: (i - 5) // 3 + (i - 5) % -4,
    lambda i: 7 // (i - 3) + 7 % (i - 3),
    lambda i: (i - 4 >> 1) + (i << 3) + (1 << i) + (~i & 7) + (i ^ 5) + (i - 3 | 2) + (i - 6 & 10),
    lambda i: abs(i - 4) ** 3 + 2**i + i**i,
    lambda i: i / 4 + np.sqrt(i),
    lambda i: np.where((i > 2) & ~(i == 5), i, -1) * (i < 7),
    lambda i: (i.astype("int64") * 6364136223846793005 + 1442695040888963407) // 7 % 1000,  # a hash wraps
    lambda i: (i + np.int64(2**62) + 2**62) >> 60,
    lambda i: ((i + np.int64(3)) ** 32 > 0) ^ ((i << 61).astype("int64") < 0),
]


@pytest.mark.parametrize("formula", INDEX_FORMULAS)
def test_a_loop_index_computes_as_an_int64(formula):
    ours = run(lambda X: wb.compute(X.shape, formula), np.zeros(10))
    assert_same(ours, in_numpy(formula, np.arange(10)), formula)


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32"])
def test_sizes_indices_and_python_scalars_keep_the_datas_type(dtype):
    def scaled(X, a):
        return wb.compute(X.shape, lambda i: X[i] * a + i - X.shape[0])

    x = np.arange(6).astype(dtype)
    assert_same(run(scaled, x, 2), 3 * x - 6, dtype)
    assert run(scaled, x, np.float64(2)).dtype == np.float64
    assert run(scaled, x, 2.0).dtype == (x * 2.0).dtype


def test_16_bit_floats_are_rounded_at_outputs_and_at_astype_alone():
    def steps(X):
        Big = wb.compute(X.shape, lambda i: X[i] + 2048, name="Big")
        exact = wb.compute(X.shape, lambda i: Big[i] - 2048)
        return exact, wb.compute(X.shape, lambda i: Big[i].astype("float16") - 2048)

    exact, rounded = run(steps, np.ones(3, np.float16))
    assert (exact.dtype, exact[0], rounded[0]) == (np.float16, 1, 0)


@pytest.mark.parametrize("name", ["sum", "prod", "max", "min", "argmax", "argmin"])
def test_reductions(name):
    def over_rows(X):
        k = wb.axis(X.shape[1])
        return wb.compute(X.shape[:1], lambda i: getattr(wb, name)(X[i, k], k))

    rows = [[1, 3, 3, 0, 2], [100, 100, 2, 1, 1], [0, 0, 0, 0, 0], [1, 2, 1, 2, 1]]
    for dtype in ("bool", "int8", "uint8", "uint64", "float16", "float64"):
        special = [[1, np.nan, 5, np.nan, 0], [-np.inf] * 5, [np.inf] * 5] * dtype.startswith("float")
        x = np.array(rows + special).astype(dtype)
        assert_same(run(over_rows, x), in_numpy(lambda a: getattr(a, name)(1), x), dtype)
