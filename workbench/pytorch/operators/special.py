"""Elementwise exponentials, trigonometry and special functions. Integers become floats first."""

from workbench.frontend import functions as wb
from workbench.pytorch.operators.elements import pointwise
from workbench.pytorch.operators.table import aten

_IN_WORKBENCH = "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sin cos tan tanh erf sigmoid"
for _name in _IN_WORKBENCH.split():
    pointwise(getattr(aten, _name), floating=True)(getattr(wb, _name))
pointwise(aten.atan2, floating=True)(wb.arctan2)
