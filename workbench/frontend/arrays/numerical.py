"""Numerical methods on samples: derivatives, integrals, polynomials, and look-ups in tables."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from workbench.frontend.arrays import shapes
from workbench.frontend.arrays.creation import zeros
from workbench.frontend.arrays.dispatch import implements, unsupported
from workbench.frontend.arrays.elementwise import elementwise
from workbench.frontend.arrays.operands import (
    MAX_CONSTANTS,
    as_numpy,
    as_operand,
    as_tensor,
    extents_of,
    is_traced,
)
from workbench.frontend.arrays.reductions import float_type
from workbench.frontend.arrays.views import moveaxis, ravel
from workbench.frontend.functions import maximum, minimum
from workbench.frontend.range_checks.requirements import Complaint
from workbench.frontend.tensors import Tensor
from workbench.frontend.traced_values import Value
from workbench.ir import FLOAT64, INT64, Const

_MOST_COMPARED = 32  # entries of a table. A longer one is bisected.
Order = Callable[[Any, Any], Any]  # whether a table's entry comes before a value


@implements(np.gradient)
def _gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: int = 1) -> Any:
    samples = as_tensor(f)
    if samples.dtype == bool:
        raise unsupported("np.gradient of bools", "NumPy refuses it too")
    axes, dtype = shapes.axes_of(axis, samples.ndim), float_type(samples)
    is_shared = len(varargs) == 1 and not np.ndim(varargs[0])
    spacings = (varargs or (1,)) * (len(axes) if is_shared or not varargs else 1)
    if len(spacings) != len(axes) or edge_order not in (1, 2):
        raise unsupported(
            "this np.gradient", "it takes one spacing or one for each axis, and edge_order 1 or 2"
        )
    results = []
    for along, spacing in zip(axes, spacings):
        culprit, reason = (
            f"a gradient of {shapes.shown(samples.extents)}",
            f"it needs {edge_order + 1} samples",
        )
        shapes.require(
            samples.extents[along] - edge_order - 1, Complaint("take", culprit, reason, "pass more")
        )
        rows = np.moveaxis(samples.astype(dtype, copy=False), along, -1)
        result = _derivative(rows, spacing, edge_order).astype(dtype, copy=False)
        results.append(np.moveaxis(result, -1, along).copy())
    return results[0] if len(axes) == 1 else tuple(results)


def _derivative(f: Any, spacing: Any, edge_order: int) -> Any:
    """Along the last axis: the slope of the parabola through each sample and its neighbours."""
    if extents_of(given := as_operand(spacing)):
        places = _table(given, "np.gradient")
        shapes.same_extent(places.extents[0], f.extents[-1], "differentiate", places.extents, f.extents)
        gaps = np.diff(places.astype(float_type(places), copy=False))
        slopes, before, after = np.diff(f) / gaps, gaps[:-1], gaps[1:]
        inner = (slopes[..., :-1] * after + slopes[..., 1:] * before) / (before + after)
    else:
        slopes, inner = np.diff(f) / spacing, (f[..., 2:] - f[..., :-2]) / (2.0 * spacing)
    first, last = slopes[..., 0, None], slopes[..., -1, None]
    if edge_order == 2:  # a chord's slope is the mean of the parabola's slopes at its ends
        first, last = 2 * first - inner[..., 0, None], 2 * last - inner[..., -1, None]
    return np.concatenate([first, inner, last], -1)


@implements(np.trapezoid)
def _trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    rows = moveaxis(as_tensor(y), axis, -1)
    if x is not None:
        places = as_tensor(x)
        dx = np.diff(places if places.ndim == 1 else moveaxis(places, axis, -1))
    elif np.ndim(dx):
        raise unsupported("np.trapezoid with an array for dx", "it takes a number, or the places as x")
    return (dx * (rows[..., 1:] + rows[..., :-1]) / 2.0).sum(-1)


@implements(np.polyval)
def _polyval(p: Any, x: Any) -> Any:
    x = as_tensor(x)
    total = np.zeros_like(x)
    for coefficient in as_tensor(p) if is_traced(p) else as_numpy(p):
        total = total * x + coefficient
    return total


def _table(given: Any, name: str) -> Any:
    if (table := as_tensor(given)).ndim != 1:
        raise unsupported(f"{name} with a table of shape {table.shape}", "it takes a vector")
    return table


@implements(np.searchsorted)
def _searchsorted(a: Any, v: Any, side: str = "left") -> Any:
    if side not in ("left", "right"):
        raise unsupported(f"np.searchsorted with side={side!r}", "it must be 'left' or 'right'")
    table, values = _table(a, "np.searchsorted"), as_tensor(v)

    def comes_before(entry: Any, value: Any) -> Any:
        """NaNs come last."""
        if side == "left":
            return (entry < value) | (value != value) & (entry == entry)
        return (entry <= value) | (value != value)

    (length,) = table.extents
    if not is_traced(a) and len(table) <= MAX_CONSTANTS:
        return elementwise(partial(_decide, as_numpy(a), 0, comes_before), [values], "position")
    if isinstance(length, Const) and length.value > _MOST_COMPARED:
        return _bisect(table, values, comes_before)
    return comes_before(table, values[..., None]).sum(-1)


def _decide(entries: np.ndarray, start: int, comes_before: Order, value: Value) -> Any:
    """The bisection of a constant table, written out as a tree of selects."""
    if not len(entries):
        return np.int64(start)
    half = len(entries) // 2
    later = _decide(entries[half + 1 :], start + half + 1, comes_before, value)
    earlier = _decide(entries[:half], start, comes_before, value)
    return np.where(comes_before(entries[half], value), later, earlier)


def _bisect(table: Tensor, values: Tensor, comes_before: Order) -> Any:
    """How many entries come before each value. The answer is always from `low` to `low + left`."""
    low, left = zeros(values.extents, INT64), len(table)
    while left:
        half = (left + 1) // 2
        low, left = low + comes_before(table[low + half - 1], values) * half, left - half
    return low


@implements(np.digitize)
def _digitize(x: Any, bins: Any, right: bool = False) -> Any:
    table, side = _table(bins, "np.digitize"), "left" if right else "right"
    rising, falling = _searchsorted(bins, x, side), table.size - _searchsorted(bins[::-1], x, side)
    if is_traced(bins):
        return np.where(table[0] > table[-1], falling, rising)
    bins = as_numpy(bins)
    if (bins[1:] < bins[:-1]).any() and (bins[1:] > bins[:-1]).any():
        raise unsupported("np.digitize with bins that rise and fall", "NumPy refuses it too")
    return falling if len(bins) and bins[0] > bins[-1] else rising


@implements(np.interp)
def _interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    places, heights = (_table(given, "np.interp") for given in (xp, fp))
    shapes.same_extent(places.extents[0], heights.extents[0], "interpolate", places.extents, heights.extents)
    x, last = as_tensor(x).astype(FLOAT64), places.size - 1
    low = maximum(_searchsorted(xp, x, "right") - 1, 0)
    ends = low, minimum(low + 1, last)
    x0, x1, y0, y1 = (table[end].astype(FLOAT64) for table in (places, heights) for end in ends)
    slope = (y1 - y0) / (x1 - x0)
    line = slope * (x - x0) + y0
    # Beside an infinite height that is NaN. NumPy then tries from the other end, and then for a level line.
    line = np.where(line == line, line, slope * (x - x1) + y1)
    inside = np.where((x == x0) | (line != line) & (y0 == y1) & (x == x), y0, line)
    beyond = np.where(x > places[-1], heights[-1] if right is None else right, inside)
    return np.where(x < places[0], heights[0] if left is None else left, beyond)


@implements(np.isin)
def _isin(element: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False) -> Any:
    found = (as_tensor(element)[..., None] == ravel(test_elements)).any(-1)
    return ~found if invert else found
