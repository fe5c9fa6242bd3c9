"""Statistics that are made of reductions: weighted averages, covariances, and those that leave NaNs out."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from workbench.frontend.arrays import shapes
from workbench.frontend.arrays.dispatch import implements, unsupported
from workbench.frontend.arrays.operands import Operand, as_tensor, type_of
from workbench.frontend.arrays.reductions import count_nonzero, masked, mean, spread, sum_of
from workbench.frontend.arrays.views import broadcast_to, reshaped, transpose, with_rank
from workbench.frontend.functions import maximum
from workbench.frontend.range_checks.requirements import Complaint
from workbench.frontend.tensors import Tensor
from workbench.frontend.traced_values import Value, typed
from workbench.ir import FLOAT64, ONE


def _numbers(a: Tensor) -> Any:
    """The `where=` that leaves NaNs out."""
    return a == a if type_of(a).is_float else True


@implements(np.nansum)
def _nansum(a: Tensor, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    return sum_of(a, axis, dtype, keepdims=keepdims, where=_numbers(a))


@implements(np.nanprod)
def _nanprod(a: Tensor, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    return masked(a, _numbers(a), 1).prod(axis, dtype, keepdims=keepdims)


@implements(np.nanmean)
def _nanmean(a: Tensor, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    return mean(a, axis, dtype, keepdims=keepdims, where=_numbers(a))


def _nan_spread(
    hint: str, /, a: Tensor, axis: Any = None, dtype: Any = None, *, ddof: Any = 0, keepdims: bool = False
) -> Any:
    """np.nanvar and np.nanstd. With too few numbers they are NaN, where np.var is infinite."""
    result = spread(hint, a, axis, dtype, ddof=ddof, keepdims=keepdims, where=(numbers := _numbers(a)))
    if numbers is True:
        return result
    return np.where(count_nonzero(numbers, axis, keepdims=keepdims) > ddof, result, np.nan)


def _nan_extreme(
    pick: Callable[..., Any], neutral: float, /, a: Tensor, axis: Any = None, *, keepdims: bool = False
) -> Any:
    """np.nanmax and np.nanmin, which are NaN only if all the elements are."""
    result = pick(masked(a, numbers := _numbers(a), neutral), axis, keepdims=keepdims)
    return result if numbers is True else np.where(numbers.any(axis, keepdims=keepdims), result, np.nan)


implements(np.nanvar)(partial(_nan_spread, "var"))
implements(np.nanstd)(partial(_nan_spread, "std"))
implements(np.nanmax)(partial(_nan_extreme, np.max, -np.inf))
implements(np.nanmin)(partial(_nan_extreme, np.min, np.inf))


def log_sum_exp(a: Tensor, axis: Any = None, *, keepdims: bool = False) -> Any:
    """np.logaddexp.reduce. The largest element is taken off first, unless it is infinite."""
    a = a.astype(np.logaddexp.resolve_dtypes((a.dtype, a.dtype, None))[-1], copy=False)
    top = a.max(axis, keepdims=True, initial=-np.inf)
    shift = np.where(np.isfinite(top), top, 0)
    result: Any = np.log(sum_of(np.exp(a - shift), axis, keepdims=True)) + shift
    return result if keepdims else Tensor(result.squeeze(tuple(shapes.axes_of(axis, a.ndim))).contents)


@implements(np.average)
def _average(
    a: Any, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: bool = False
) -> Any:
    a = as_tensor(a)
    if weights is None:
        result = mean(a, axis, keepdims=keepdims)
        total: Operand = Value(typed(shapes.product([a.extents[n] for n in shapes.axes_of(axis, a.ndim)])))
    else:
        weights = _aligned(as_tensor(weights), a, axis)
        dtype = type_of(a, weights, *([] if type_of(a).is_float else [Value(typed(np.float64(0)))]))
        total = sum_of(weights, axis, dtype, keepdims=keepdims)
        result = sum_of(np.multiply(a, weights, dtype=dtype.numpy), axis, keepdims=keepdims) / total
    return (result, broadcast_to(total, result.extents).astype(result.dtype)) if returned else result


def _aligned(weights: Tensor, a: Tensor, axis: Any) -> Tensor:
    """The weights of an average, with as many axes as the array."""
    axes = shapes.axes_of(None if weights.ndim == a.ndim else axis, a.ndim)
    if len(axes) != weights.ndim:
        raise unsupported("np.average with these weights", "they need the array's shape, or that of the axes")
    for extent, along in zip(weights.extents, axes):
        shapes.same_extent(extent, a.extents[along], "average with", weights.extents, a.extents)
    in_order = transpose(weights, np.argsort(axes).tolist())
    return reshaped(in_order, [weights.extents[axes.index(n)] if n in axes else ONE for n in range(a.ndim)])


@implements(np.cov)
def _cov(
    m: Any, y: Any = None, rowvar: bool = True, bias: bool = False, ddof: Any = None, *, dtype: Any = None
) -> Any:
    given = [as_tensor(x) for x in (m, y) if x is not None]
    if any(x.ndim > 2 for x in given):
        raise unsupported("np.cov of more than two axes", "NumPy refuses it too")
    rows = [with_rank(x, 2) if rowvar or x.ndim < 2 else x.T for x in given]
    data: Any = rows[0] if y is None else np.concatenate(rows)
    data = data.astype(FLOAT64 if dtype is None else dtype, copy=False)
    centred = data - data.mean(1, keepdims=True)
    freedom = maximum(data.shape[1] - (int(not bias) if ddof is None else int(ddof)), 0)
    result = centred @ centred.T / freedom
    if (variables := data.extents[0]).variables:
        reason, fix = (
            "NumPy gives a number for one variable, and a matrix for more",
            "give that axis a fixed size",
        )
        shapes.require(
            variables - 2, Complaint("take", f"a covariance of {variables} variables", reason, fix)
        )
    return result.squeeze().copy() if variables is ONE else result


@implements(np.corrcoef)
def _corrcoef(x: Any, y: Any = None, rowvar: bool = True, *, dtype: Any = None) -> Any:
    covariance = _cov(x, y, rowvar, dtype=dtype)
    if not covariance.ndim:
        return covariance / covariance
    deviations = np.sqrt(covariance.diagonal())
    return np.clip(covariance / deviations[:, None] / deviations, -1, 1)
