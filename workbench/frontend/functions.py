"""Element functions and, from reductions.py, `sum` and its kin, with NumPy's meaning.

They also take whole tensors and NumPy arrays.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from workbench import ir
from workbench.frontend.array_syntax import OPERATIONS, is_array
from workbench.frontend.axes import axis  # noqa: F401
from workbench.frontend.promotion.operators import clipped, extreme, operate, select
from workbench.frontend.promotion.typed_expr import Typed
from workbench.frontend.reductions import argmax, argmin, max, min, prod, sum  # noqa: F401
from workbench.frontend.trace_state import CURRENT_TRACE
from workbench.frontend.traced_values import Arithmetic, Value, on_elements, typed


def _call_typed(name: str, function: Callable[..., Typed], in_numpy: Callable[..., Any], *args: Any) -> Any:
    """Call `function` on typed arguments. It gives an ir.Expr if some are IR and none traced.

    NumPy's own values go to `in_numpy`, so that a program's function also runs on them.
    """
    if any(isinstance(x, Arithmetic) for x in args):
        return on_elements(function, name, *args)
    if any(isinstance(x, ir.Expr) for x in args):
        return function(*map(typed, args)).expr
    if any(map(is_array, args)):
        return in_numpy(*args)
    if CURRENT_TRACE.get(None) or any(hasattr(x, "free_symbols") for x in args):
        return Value(function(*map(typed, args)))
    result = np.asarray(in_numpy(*args))
    return result[()] if any(hasattr(x, "dtype") for x in args) else result.item()


def _unary(op: str | np.ufunc) -> Callable[[Any], Any]:
    """The public function for an operator of the IR, or for a NumPy function that is made of those."""
    name = op if isinstance(op, str) else op.__name__

    def on_typed(value: Typed) -> Typed:
        return operate(op, value) if isinstance(op, str) else op(Value(value)).typed

    def function(x: Any) -> Any:
        return _call_typed(name, on_typed, partial(_in_numpy, op) if isinstance(op, str) else op, x)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"`{name}` of each element."
    return function


def _in_numpy(op: str, x: Any) -> Any:
    result = ir.OPERATORS[op].numpy(x)
    return result.astype(np.tanh(np.asarray(x).ravel()[:0]).dtype) if op == "erf" else result  # SciPy widens


abs, floor, ceil, rint = map(_unary, ("abs", "floor", "ceil", "rint"))
exp, exp2, expm1, log, log2, log1p = map(_unary, ("exp", "exp2", "expm1", "log", "log2", "log1p"))
sqrt, rsqrt, sin, cos, tan, tanh, erf = map(_unary, ("sqrt", "rsqrt", "sin", "cos", "tan", "tanh", "erf"))
isnan, isinf, isfinite, sign, log10 = map(_unary, (np.isnan, np.isinf, np.isfinite, np.sign, np.log10))


def arctan2(y: Any, x: Any) -> Any:
    """The angle of the point (x, y)."""
    return _call_typed("arctan2", partial(operate, "arctan2"), np.arctan2, y, x)


def maximum(a: Any, b: Any) -> Any:
    """The larger of two elements, or NaN if either is."""
    return _call_typed("maximum", partial(extreme, "max"), np.maximum, a, b)


def minimum(a: Any, b: Any) -> Any:
    """The smaller of two elements, or NaN if either is."""
    return _call_typed("minimum", partial(extreme, "min"), np.minimum, a, b)


def where(condition: Any, then: Any, otherwise: Any) -> Any:
    """`then if condition else otherwise`. It reads only the branch that it takes, so it expresses padding."""
    return _call_typed("where", select, np.where, condition, then, otherwise)


def clip(x: Any, low: Any, high: Any) -> Any:
    """`x`, moved into [low, high]."""
    return _call_typed("clip", clipped, np.clip, x, low, high)


def sigmoid(x: Any) -> Any:
    """1 / (1 + exp(-x))."""
    if isinstance(x, Arithmetic) and x.is_array:
        return OPERATIONS["elementwise"](sigmoid, (x,), "sigmoid")
    is_float = ir.as_dtype(x.dtype).is_float if is_array(x) else typed(x).type.is_float
    with np.errstate(over="ignore"):
        return 1 / (1 + exp(-x if is_float else -1.0 * x))


def tf32(x: Any) -> Any:
    """`x` as a float32 with 10 bits of fraction. Sums of products of such values run on tensor cores."""

    def in_numpy(x: Any) -> Any:
        return ir.OPERATORS["tf32"].numpy(np.asarray(x, np.float32))

    def on_typed(value: Typed) -> Typed:
        return operate("tf32", Value(value).astype("float32").typed)

    return _call_typed("tf32", on_typed, in_numpy, x)
