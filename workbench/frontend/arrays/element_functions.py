"""NumPy's ufuncs, and its other functions that work element by element, on one traced element."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from workbench.frontend.promotion.operators import operate
from workbench.frontend.promotion.powers import power
from workbench.frontend.promotion.typed_expr import Typed
from workbench.frontend.traced_values import Value, typed
from workbench.ir import OPERATORS


def on_values(function: Callable[..., Typed]) -> Callable[..., Value]:
    return lambda *values: Value(function(*map(typed, values)))


def _sign(x: Value) -> Any:
    """np.sign: 1 or -1, but NaN for NaN and 0.0 for both zeros."""
    rest = abs(x) if x.typed.type.is_float else x
    return np.where(x > 0, 1, np.where(x < 0, -1, rest) if x.dtype.kind != "u" else x)


UFUNCS: dict[Any, Callable[..., Any]] = {
    **{row.numpy: on_values(partial(operate, name)) for name, row in OPERATORS.items()},
    np.power: on_values(power),
    np.positive: lambda x: x,
    np.conjugate: lambda x: x,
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
