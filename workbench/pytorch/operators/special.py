"""Elementwise exponentials, trigonometry and special functions. Integers become floats first."""

import math
from functools import partial, reduce
from typing import Any

import numpy as np

from workbench.frontend import Value
from workbench.frontend import functions as wb
from workbench.frontend.arrays.element_functions import on_values
from workbench.frontend.promotion.operators import operate
from workbench.pytorch.operators.elements import pointwise
from workbench.pytorch.operators.table import aten

_IN_NUMPY = """
    exp exp2 expm1 log log2 log10 log1p logaddexp logaddexp2 sqrt hypot copysign
    sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh
"""
for _name in _IN_NUMPY.split():
    pointwise(getattr(aten, _name), floating=True)(getattr(np, _name))
for _name in ("rsqrt", "erf", "erfc", "erfinv", "lgamma"):
    pointwise(getattr(aten, _name), floating=True)(on_values(partial(operate, _name)))
pointwise(aten.sigmoid, floating=True)(wb.sigmoid)

_SHIFT = 8  # from here on, the asymptotic series of digamma is good to float64
_SERIES = (1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760, 1 / 12)  # Bernoulli's B(2n) / 2n


@pointwise(aten.angle, floating=True)
def angle(x: Value) -> Any:
    return wb.where(x < 0, math.pi, wb.where(wb.isnan(x), x, 0))


@pointwise(aten.digamma, floating=True)
def digamma(x: Value) -> Any:
    """The derivative of `lgamma`: reflect a negative argument, shift it up, and sum the asymptotic series."""
    positive = wb.where(x < 0, 1 - x, x)
    far = positive + _SHIFT
    series = reduce(lambda total, term: (total + term) / (far * far), reversed(_SERIES), 0.0)
    value = (
        wb.log(far) - 0.5 / far - series - 1 / positive - sum(1 / (positive + n) for n in range(1, _SHIFT))
    )
    rest = x - wb.rint(x)  # the tangent's period is taken off exactly
    return wb.where(x < 0, wb.where(rest == 0, math.nan, value - math.pi / wb.tan(math.pi * rest)), value)
