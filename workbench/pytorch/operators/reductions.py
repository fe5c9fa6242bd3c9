"""Reductions over whole dimensions, and softmax."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from workbench.frontend import Tensor
from workbench.frontend import functions as wb
from workbench.ir import BOOL
from workbench.pytorch.operators.creation import full_like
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


def _kept(x: Any, axes: tuple[int, ...], keepdim: bool = True) -> Any:
    """A result with its reduced axes put back. Done last, that is only a view, and nothing stores them."""
    return np.expand_dims(x, axes) if keepdim else x


def moments(x: Tensor, axes: tuple[int, ...], correction: Any = 0) -> tuple[Any, Any]:
    """The mean and the variance, in at least 32 bits."""
    mean = widened(x).mean(axes)
    squares = ((x - _kept(mean, axes)) ** 2).sum(axes)
    return mean, squares / wb.maximum(count_along(x, axes) - correction, 0)


@implements(aten.var_mean.correction)
def var_mean(x: Tensor, dim: Dims = None, correction: Any = None, keepdim: bool = False) -> tuple[Any, Any]:
    axes = axes_of(x, dim)
    mean, variance = moments(x, axes, 1 if correction is None else correction)
    return _kept(variance, axes, keepdim), _kept(mean, axes, keepdim)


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
    x, axes = widened(converted(x, dtype)), axes_of(x, dim)
    if order == 0:
        norm = converted(x != 0, x.dtype).sum(axes)
    elif order in (1, math.inf, -math.inf):
        norm = _reduce("sum" if order == 1 else "max" if order > 0 else "min", abs(x), axes)
    else:
        norm = ((x if order == 2 else abs(x)) ** order).sum(axes) ** (1 / order)
    return _kept(norm, axes, keepdim)


def exponentials(x: Tensor, axes: tuple[int, ...], may_be_infinite: bool) -> tuple[Any, Any, Any]:
    """The parts of a softmax: the largest element, `exp` of each less that, and the sum of those."""
    top = x.max(axes) if not is_empty(x) else x.sum(axes)
    if may_be_infinite:  # subtracting an infinity from itself would give NaN
        top = elementwise(lambda value: wb.where(wb.isinf(value), 0, value), top, name="max")
    terms = np.exp(x - _kept(top, axes))
    return top, terms, terms.sum(axes)


@implements(aten.logsumexp)
def logsumexp(x: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    x, axes = widened(converted(x, result_type([x], floating=True))), axes_of(x, dim)
    top, _, total = exponentials(x, axes, may_be_infinite=True)
    return _kept(np.log(total) + top, axes, keepdim)


@implements(aten._softmax)
def softmax(x: Tensor, dim: int, half_to_float: bool = False) -> Tensor:
    _, terms, total = exponentials(widened(x), axes := axes_of(x, dim), may_be_infinite=False)
    return terms / _kept(total, axes)


@implements(aten._safe_softmax)
def safe_softmax(x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    """A softmax in which a row of nothing but -inf gives zeros. The sum of any other row is at least 1."""
    _, terms, total = exponentials(
        widened(converted(x, dtype)), axes := axes_of(x, dim), may_be_infinite=True
    )
    return terms / _kept(np.maximum(total, 1), axes)


@implements(aten._log_softmax)
def log_softmax(x: Tensor, dim: int, half_to_float: bool = False) -> Tensor:
    top, _, total = exponentials(widened(x), axes := axes_of(x, dim), may_be_infinite=False)
    return elementwise(
        lambda value, shift, log: value - shift - log,
        x,
        _kept(top, axes),
        _kept(np.log(total), axes),
        name="log_softmax",
    )


@implements(aten._cdist_forward)
def distances(a: Tensor, b: Tensor, order: Any, method: Any = None) -> Tensor:
    return vector_norm(widened(a)[..., :, None, :] - b[..., None, :, :], order, -1)


@implements(aten._cdist_backward)
def distances_backward(grad: Tensor, a: Tensor, b: Tensor, order: Any, distance: Tensor) -> Tensor:
    def slope(gap: Any, whole: Any) -> Any:
        size = (abs(gap) == whole) if order == math.inf else (abs(gap) / whole) ** (order - 1)
        return wb.where((gap == 0) | (whole == 0) | (order == 0), 0, wb.sign(gap) * size)

    if is_empty(distance) or is_empty(a):
        return full_like(a, 0)
    slopes = elementwise(slope, a[..., :, None, :] - b[..., None, :, :], distance[..., None], name="slope")
    return (grad[..., None] * slopes).sum(-2)
