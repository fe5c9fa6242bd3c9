"""Cumulative sums, products and extremes, and the gradients that PyTorch derives poorly."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from workbench.frontend import Tensor
from workbench.frontend import functions as wb
from workbench.frontend.arrays import define, scan
from workbench.pytorch.operators.creation import full_like
from workbench.pytorch.operators.elements import elementwise, guarded, replaced, within
from workbench.pytorch.operators.promotion import converted, dtype_of, widened
from workbench.pytorch.operators.table import aten, implements


def _cumulative(function: Callable[..., Any], x: Tensor, dim: int, dtype: Any = None) -> Any:
    dtype = dtype or (dtype_of(x) if dtype_of(x).is_float else "int64")
    x = converted(x, dtype)
    return function(x, dim, x.dtype) if x.ndim else x


implements(aten.cumsum.default)(partial(_cumulative, np.cumsum))
implements(aten.cumprod.default)(partial(_cumulative, np.cumprod))


@implements(aten._logcumsumexp.default)
def logcumsumexp(x: Tensor, dim: int) -> Any:
    return np.logaddexp.accumulate(widened(x), dim) if x.ndim else x


def _running_extreme(is_as_good: Callable[[Any, Any], Any], x: Tensor, dim: int) -> Any:
    """The values and their positions. The last of equal ones wins, and NaN beats any number."""
    if not x.ndim:
        return x, 0

    def combine(earlier: Any, later: Any) -> tuple[Any, ...]:
        wins = is_as_good(later[0], earlier[0]) | wb.isnan(later[0])
        return tuple(wb.where(wins, new, old) for new, old in zip(later, earlier))

    return scan(combine, (x, define(x.shape, lambda *i: i[dim].astype("int64"), "position")), dim)


implements(aten.cummax.default)(partial(_running_extreme, operator.ge))
implements(aten.cummin.default)(partial(_running_extreme, operator.le))


def _times(a: Any, b: Any) -> Any:
    """A product in which a zero wins over a partial product that has overflowed."""
    return wb.where((a == 0) | (b == 0), 0, a * b)


def _shifted(x: Any, dim: int, by: int, fill: float) -> Tensor:
    """At each position, the element that is `by` places further on."""

    def element(*index: Any) -> Any:
        return guarded(within(index[dim] + by, x.shape[dim]), x[replaced(index, dim, index[dim] + by)], fill)

    return define(x.shape, element, "shifted", view=True)


def _weighted_tails(weights: Tensor, links: Any, grad: Tensor, dim: int) -> Tensor:
    """`weights[i] * s[i]`, where `s[i] = grad[i] + links[i + 1] * s[i + 1]`. That is a scan from the end."""

    def combine(first: Any, then: Any) -> tuple[Any, Any]:
        return _times(first[0], then[0]), _times(first[1], then[0]) + then[1]

    # It scans `links * s`, whose terms need no shift, and so load as vectors.
    links = widened(links)
    terms: Any = np.flip(links, dim), np.flip(elementwise(_times, links, grad, name="term"), dim)
    later = _shifted(np.flip(scan(combine, terms, dim)[1], dim), dim, 1, 0)
    return elementwise(_times, weights, grad + later, name="scan_grad")


# ATen has no single operators for these gradients, so a trace gets two of ours. See `decomposed.py`.
_LIBRARY = torch.library.Library("workbench_table", "FRAGMENT")
_LIBRARY.define("cumprod_backward(Tensor grad, Tensor x, int dim, Tensor products) -> Tensor")
_LIBRARY.define("logcumsumexp_backward(Tensor grad, Tensor x, int dim) -> Tensor")
for _name in ("cumprod_backward", "logcumsumexp_backward"):
    _LIBRARY.impl(_name, lambda grad, x, *others: torch.empty_like(x), "Meta")
GRADIENTS = torch.ops.workbench_table


@implements(GRADIENTS.cumprod_backward)
def cumprod_backward(grad: Tensor, x: Tensor, dim: int, products: Tensor) -> Tensor:
    """It divides by nothing, so zeros need no case of their own."""
    return _weighted_tails(_shifted(products, dim, -1, 1), x, grad, dim) if x.ndim else grad


@implements(GRADIENTS.logcumsumexp_backward)
def logcumsumexp_backward(grad: Tensor, x: Tensor, dim: int) -> Tensor:
    """Each element has a share of the sum up to it, and leaves the rest to those before it."""

    def scaled_to(top: Any, value: Any) -> Any:
        return wb.where(value == top, 1, wb.exp(value - top))

    def combine(earlier: Any, later: Any) -> tuple[Any, Any]:
        top = wb.maximum(earlier[0], later[0])
        return top, earlier[1] * scaled_to(top, earlier[0]) + later[1] * scaled_to(top, later[0])

    if not x.ndim:
        return grad
    # The largest so far and the sum stay apart, as a large result has too few digits left for a share.
    tops, totals = scan(combine, (x := widened(x), full_like(x, 1)), dim)
    shares = elementwise(scaled_to, tops, x, name="share") / totals
    return _weighted_tails(shares, 1 - shares, grad, dim)
