"""Reductions over whole dimensions, and softmax."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from workbench.frontend import Tensor
from workbench.frontend import functions as wb
from workbench.ir import BOOL
from workbench.pytorch.operators.elements import axes_of, elementwise, is_empty
from workbench.pytorch.operators.promotion import converted, result_type, widened
from workbench.pytorch.operators.table import aten, implements

Dims = int | Sequence[int] | None


def _reduce(method: str, x: Tensor, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Any:
    return getattr(converted(x, dtype), method)(axes_of(x, dim), keepdims=keepdim)


implements(aten.sum)(partial(_reduce, "sum"))
implements(aten.prod)(partial(_reduce, "prod"))
implements(aten.mean)(partial(_reduce, "mean"))
implements(aten.amax, aten.max.default)(partial(_reduce, "max"))
implements(aten.amin, aten.min.default)(partial(_reduce, "min"))


def _truth(method: str, x: Tensor, dim: Dims = None, keepdim: bool = False) -> Any:
    """`any` or `all`. For these alone, an empty list of dimensions means none."""
    return converted(x, BOOL) if dim == [] else _reduce(method, x, dim, keepdim, BOOL)


implements(aten.any)(partial(_truth, "any"))
implements(aten.all)(partial(_truth, "all"))


def _position(method: str, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    return getattr(x, method)(dim, keepdims=keepdim) if x.ndim else 0


implements(aten.argmax)(partial(_position, "argmax"))
implements(aten.argmin)(partial(_position, "argmin"))


def _extreme(method: str, x: Tensor, dim: int, keepdim: bool = False) -> tuple[Any, Any]:
    return _reduce(method, x, dim, keepdim), _position(f"arg{method}", x, dim, keepdim)


implements(aten.max.dim)(partial(_extreme, "max"))
implements(aten.min.dim)(partial(_extreme, "min"))


def count_along(x: Tensor, axes: Sequence[int]) -> Any:
    return math.prod(x.shape[axis] for axis in axes)


def moments(x: Tensor, axes: tuple[int, ...], correction: Any = 0) -> tuple[Tensor, Tensor]:
    """The mean and the variance, in at least 32 bits, with the reduced axes kept."""
    mean = widened(x).mean(axes, keepdims=True)
    squares = (x - mean) ** 2
    if correction == 0:
        return mean, squares.mean(axes, keepdims=True)
    return mean, squares.sum(axes, keepdims=True) / wb.maximum(count_along(x, axes) - correction, 0)


def _dropped(x: Tensor, axes: tuple[int, ...], keepdim: bool) -> Tensor:
    return x if keepdim else np.squeeze(x, axes)


@implements(aten.var_mean.correction)
def var_mean(x: Tensor, dim: Dims = None, correction: Any = None, keepdim: bool = False) -> tuple[Any, Any]:
    axes = axes_of(x, dim)
    mean, variance = moments(x, axes, 1 if correction is None else correction)
    return _dropped(variance, axes, keepdim), _dropped(mean, axes, keepdim)


@implements(aten.var.correction)
def var(*args: Any, **options: Any) -> Any:
    return var_mean(*args, **options)[0]


@implements(aten.std_mean.correction)
def std_mean(*args: Any, **options: Any) -> tuple[Any, Any]:
    variance, mean = var_mean(*args, **options)
    return np.sqrt(variance), mean


@implements(aten.std.correction)
def std(*args: Any, **options: Any) -> Any:
    return std_mean(*args, **options)[0]


@implements(aten.linalg_vector_norm)
def vector_norm(x: Tensor, order: Any = 2, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Any:
    x, over = widened(converted(x, dtype)), partial(_reduce, dim=dim, keepdim=keepdim)
    if order == 0:
        return over("sum", converted(x != 0, x.dtype))
    if order in (1, math.inf, -math.inf):
        return over("sum" if order == 1 else "max" if order > 0 else "min", abs(x))
    return over("sum", (x if order == 2 else abs(x)) ** order) ** (1 / order)


def _finite_max(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """What to subtract before `exp` so that nothing overflows, and infinities give no NaN."""
    return elementwise(lambda top: wb.where(wb.isinf(top), 0, top), x.max(axes, keepdims=True), name="max")


@implements(aten.logsumexp)
def logsumexp(x: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    x, axes = widened(converted(x, result_type([x], floating=True))), axes_of(x, dim)
    top = 0 if is_empty(x) else _finite_max(x, axes)
    return _dropped(np.log(np.exp(x - top).sum(axes, keepdims=True)) + top, axes, keepdim)


@implements(aten._softmax)
def softmax(x: Tensor, dim: int, half_to_float: bool = False) -> Tensor:
    if is_empty(x):
        return x
    x, axes = widened(x), axes_of(x, dim)
    Exp = np.exp(x - x.max(axes, keepdims=True))
    return Exp / Exp.sum(axes, keepdims=True)


@implements(aten._safe_softmax)
def safe_softmax(x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    """Attention's softmax, in which a row that is masked out altogether gives zeros."""
    if is_empty(x):
        return x
    x, axes = widened(converted(x, dtype)), axes_of(x, dim)
    Exp = np.exp(x - _finite_max(x, axes))
    return Exp / np.maximum(Exp.sum(axes, keepdims=True), 1)  # the largest term of any other row is 1


@implements(aten._log_softmax)
def log_softmax(x: Tensor, dim: int, half_to_float: bool = False) -> Tensor:
    if is_empty(x):
        return x
    x, axes = widened(x), axes_of(x, dim)
    Shifted = x - x.max(axes, keepdims=True)
    return Shifted - np.log(np.exp(Shifted).sum(axes, keepdims=True))


@implements(aten._cdist_forward)
def distances(a: Tensor, b: Tensor, order: Any, method: Any = None) -> Tensor:
    return vector_norm(widened(a)[..., :, None, :] - b[..., None, :, :], order, -1)


@implements(aten._cdist_backward)
def distances_backward(grad: Tensor, a: Tensor, b: Tensor, order: Any, distance: Tensor) -> Tensor:
    def slope(gap: Any, whole: Any) -> Any:
        size = (abs(gap) == whole) if order == math.inf else (abs(gap) / whole) ** (order - 1)
        return wb.where((gap == 0) | (whole == 0) | (order == 0), 0, wb.sign(gap) * size)

    slopes = elementwise(slope, a[..., :, None, :] - b[..., None, :, :], distance[..., None], name="slope")
    return (grad[..., None] * slopes).sum(-2)
