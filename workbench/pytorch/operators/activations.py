"""The common activations, each as one tensor. Their gradients, and the rarer ones, are PyTorch's formulas."""

import math
from typing import Any

from workbench.frontend import Value
from workbench.frontend import functions as wb
from workbench.pytorch.operators.elements import pointwise
from workbench.pytorch.operators.promotion import dtype_of, operand
from workbench.pytorch.operators.table import aten


@pointwise(aten.relu)
def relu(x: Value) -> Value:
    return wb.maximum(x, 0)


@pointwise(aten.leaky_relu, operands=1)
def leaky_relu(x: Value, slope: Any = 0.01) -> Value:
    return wb.where(x > 0, x, x * slope)


@pointwise(aten.elu, operands=1)
def elu(x: Value, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Value:
    return wb.where(x > 0, x * scale, wb.expm1(x * input_scale) * (alpha * scale))


@pointwise(aten.gelu)
def gelu(x: Value, approximate: str = "none") -> Value:
    if approximate == "tanh":
        return 0.5 * x * (1 + wb.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return 0.5 * x * (1 + wb.erf(x * math.sqrt(0.5)))


@pointwise(aten.silu)
def silu(x: Value) -> Value:
    return x / (1 + wb.exp(-x))


@pointwise(aten.softplus, operands=1)
def softplus(x: Value, beta: Any = 1, threshold: Any = 20) -> Value:
    return wb.where(x * beta > threshold, x, wb.log1p(wb.exp(x * beta)) / beta)


@pointwise(aten.mish)
def mish(x: Value) -> Value:
    return x * wb.tanh(wb.log1p(wb.exp(x)))


@pointwise(aten.hardtanh, operands=1)
def hardtanh(x: Value, low: Any = -1, high: Any = 1) -> Value:
    if dtype_of(x).is_float or isinstance(low, Value) or isinstance(high, Value):
        return wb.clip(x, operand(low, dtype_of(x)), operand(high, dtype_of(x)))
    return wb.clip(x, int(low), int(high))


@pointwise(aten.hardsigmoid)
def hardsigmoid(x: Value) -> Value:
    return wb.clip(x + 3, 0, 6) / 6


@pointwise(aten.hardswish)
def hardswish(x: Value) -> Value:
    return x * hardsigmoid(x)
