"""NumPy's and SciPy's ufuncs on one traced element: the IR's operators, and those that are made of them."""

import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from workbench.errors import ProgramError
from workbench.frontend.arrays.operands import as_type
from workbench.frontend.functions import sigmoid
from workbench.frontend.promotion.operators import operate, positive
from workbench.frontend.promotion.powers import power
from workbench.frontend.promotion.typed_expr import Typed
from workbench.frontend.traced_values import Value, typed
from workbench.ir import FLOAT64, OPERATORS, as_dtype


def on_values(function: Callable[..., Typed]) -> Callable[..., Value]:
    return lambda *values: Value(function(*map(typed, values)))


def _sign(x: Value) -> Any:
    """np.sign: 1 or -1, but NaN for NaN and 0.0 for both zeros."""
    if x.dtype == bool:
        raise ProgramError("apply", "np.sign to bools", "NumPy refuses it too", "convert with astype")
    rest = abs(x) if x.typed.type.is_float else x
    return np.where(x > 0, 1, np.where(x < 0, -1, rest) if x.dtype.kind != "u" else x)


def as_floats(*values: Value) -> list[Value]:
    """The operands in the type in which NumPy would apply a function such as `hypot` to them."""
    result = operate("arctan2", values[0].typed, values[-1].typed)
    return [value * 1.0 if result.weak else as_type(value, result.type) for value in values]


def _log_of_sum(base: float, first: Value, second: Value) -> Any:
    """log(base**first + base**second), with no overflow. Equal infinities have no difference to take."""
    a, b = as_floats(first, second)
    gap = np.where(a == b, 0, -abs(a - b))
    rest = np.log1p(np.exp2(gap)) / math.log(2) if base == 2 else np.log1p(np.exp(gap))
    return np.maximum(a, b) + rest


def _trunc(x: Any) -> Any:
    return np.copysign(np.floor(abs(x)), x) if x.typed.type.is_float else x


def _fmod(a: Any, b: Any) -> Any:
    """The remainder with the sign of `a`, as in C."""
    if (rest := a % b).typed.type.is_float:
        return Value(operate("fmod", a.typed, b.typed))
    return np.where((rest != 0) & ((a < 0) != (b < 0)), rest - b, rest)


def _reciprocal(x: Any) -> Any:
    return 1 / x if x.typed.type.is_float else np.where(abs(x) == 1, x // x * x, 0)


def _ignoring_nan(pick: np.ufunc, a: Any, b: Any) -> Any:
    picked = pick(a, b)
    return np.where(a != a, b, np.where(b != b, a, picked)) if picked.typed.type.is_float else picked


def _heaviside(step: Value, at_zero: Value) -> Any:
    x, middle = as_floats(step, at_zero)
    return np.where(x == 0, middle, np.maximum(_sign(x), 0))


def _scaled(factor: float) -> Callable[[Value], Any]:
    return lambda x: as_floats(x)[0] * factor


UFUNCS: dict[Any, Callable[..., Any]] = {
    **{row.numpy: on_values(partial(operate, name)) for name, row in OPERATORS.items()},
    np.power: on_values(power),
    np.positive: on_values(positive),
    np.conjugate: lambda x: x.astype(np.int8) if x.dtype == bool else x,
    np.float_power: lambda a, b: as_type(a, FLOAT64) ** (b if b.typed.weak else as_type(b, FLOAT64)),
    np.reciprocal: _reciprocal,
    np.fabs: lambda x: abs(as_floats(x)[0]),
    np.trunc: _trunc,
    np.fmod: _fmod,
    np.fmax: partial(_ignoring_nan, np.maximum),
    np.fmin: partial(_ignoring_nan, np.minimum),
    np.heaviside: _heaviside,
    np.signbit: lambda x: np.copysign(1, as_floats(x)[0]) < 0,
    np.logaddexp: partial(_log_of_sum, math.e),
    np.logaddexp2: partial(_log_of_sum, 2),
    **dict.fromkeys((np.deg2rad, np.radians), _scaled(math.pi / 180)),
    **dict.fromkeys((np.rad2deg, np.degrees), _scaled(180 / math.pi)),
    np.square: lambda x: np.power(x, np.int8(2) if x.dtype == bool else 2),
    np.sign: _sign,
    np.isnan: lambda x: x != x,
    np.isinf: lambda x: abs(x) == np.inf,
    np.isfinite: lambda x: abs(x) < np.inf,
    np.log10: lambda x: np.log2(x) * math.log10(2),
    np.logical_and: lambda a, b: a.astype(bool) & b.astype(bool),
    np.logical_or: lambda a, b: a.astype(bool) | b.astype(bool),
    np.logical_xor: lambda a, b: a.astype(bool) ^ b.astype(bool),
    np.logical_not: lambda x: ~x.astype(bool),
}

_erfc = on_values(partial(operate, "erfc"))
# Those of scipy.special go by name, so that it is loaded only if the user loads it.
_SPECIAL: dict[str, Callable[..., Any]] = {
    "erf": on_values(partial(operate, "erf")),
    "erfc": _erfc,
    "erfinv": on_values(partial(operate, "erfinv")),
    "gammaln": on_values(partial(operate, "lgamma")),
    "expit": sigmoid,
    "ndtr": lambda x: _erfc(x * -math.sqrt(0.5)) / 2,
    "xlogy": lambda x, y: np.where((x == 0) & (y == y), 0, x * np.log(y)),
}


def _special(ufunc: np.ufunc, *values: Value) -> Any:
    """One of SciPy's functions, in the type that SciPy picks for these operands."""
    given = [(float if x.typed.type.is_float else int) if x.typed.weak else x.dtype for x in values]
    dtype = as_dtype(ufunc.resolve_dtypes((*given, None))[-1])
    return _SPECIAL[ufunc.__name__](*(as_type(x, dtype) for x in values))


def element_function(ufunc: np.ufunc) -> Callable[..., Any] | None:
    """What a ufunc does to one element of each operand, if a kernel can do that."""
    name = ufunc.__name__
    if name in _SPECIAL and getattr(sys.modules.get("scipy.special"), name, None) is ufunc:
        return partial(_special, ufunc)
    return UFUNCS.get(ufunc)
