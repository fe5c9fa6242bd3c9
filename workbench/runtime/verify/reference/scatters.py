"""The reference's scatters, with error bounds that hold for every order of the updates."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from workbench import ir
from workbench.frontend.graph import Computed
from workbench.runtime.verify.reference import error_bounds as bounds
from workbench.runtime.verify.reference.domains import TILE, Domain, axis_range, shape, tiles
from workbench.runtime.verify.reference.error_bounds import Estimate, merge_present, working_dtype
from workbench.runtime.verify.reference.loops import ExpressionEvaluator


def scatter(interpreter: ExpressionEvaluator, node: Any, tensor: Computed, domain: Domain) -> Estimate:
    """All the elements of a tensor that is defined by the `ir.Scatter` `node`."""
    dtype, op, extents = tensor.buffer.dtype, node.update.op, shape(domain)
    base = interpreter.evaluate(node.base.astype(dtype), domain).spread(extents)
    cells = np.array(base.value, working_dtype(dtype)).ravel()
    error = np.array(np.broadcast_to(base.radius, extents)).ravel()
    sums = _Sums(cells, dtype) if interpreter.bounded and dtype.is_float and op == "add" else None
    fault, has_doubtful_index = None if base.fault is None else base.fault.max(initial=0), False
    fault = merge_present(np.maximum, [fault, *_faults_without_updates(interpreter, node)])
    for *cell, value in _updates(interpreter, node, dtype):
        faults = [x.fault.max(initial=0) for x in (*cell, value) if x.fault is not None]
        fault = merge_present(np.maximum, [fault, *faults])
        has_doubtful_index |= any(np.any(index.error) for index in cell)
        if not cells.size:
            continue
        indices = [index.value for index in cell]
        places = np.ravel_multi_index(indices, extents, "clip") if cell else np.zeros(len(value.value), int)
        if op == "set":
            last = len(places) - 1 - np.unique(places[::-1], return_index=True)[1]
            cells[places[last]] = value.value[last]
            error[places[last]] = 0 if value.error is None else value.error[last]
            continue
        combine: Any = ir.OPERATORS[op].numpy
        combine.at(cells, places, value.value)
        if value.error is not None:
            (np.add if op == "add" else np.maximum).at(error, places, value.error)
        if sums:
            sums.add(places, value.value)
    if sums:
        error = sums.with_rounding(cells, error)
    if has_doubtful_index:  # rounding may have moved an update anywhere
        error = np.full(len(cells), np.inf)
    return Estimate(cells.reshape(extents), error.reshape(extents) if error.any() else None, fault)


def _faults_without_updates(interpreter: ExpressionEvaluator, node: ir.Scatter) -> Iterator[Any]:
    """As in NumPy, a bad index is an error even if the rows that it selects are empty."""
    axes: Domain = {axis: axis_range(axis, interpreter.scalars) for axis in node.axes}
    for index in node.update.cell if 0 in shape(axes) else ():
        own = {axis: values for axis, values in axes.items() if axis in index.variables}
        if 0 not in shape(own) and (fault := interpreter.evaluate(index, own).fault) is not None:
            yield fault.max()


def _updates(interpreter: ExpressionEvaluator, node: ir.Scatter, dtype: ir.DType) -> Iterator[list[Estimate]]:
    """Runs of updates, each as a flat array for each index of the cell, and then one of the values."""
    axes: Domain = {axis: axis_range(axis, interpreter.scalars) for axis in node.axes}
    roots = (*node.update.cell, node.update.value.astype(dtype))
    # Only the first axis is cut, so that the tiles follow one another in row-major order.
    for _, tile in tiles(axes, [node.axes[:1]], max(16 * TILE // max(math.prod(shape(axes)[1:]), 1), 1)):
        yield [interpreter.evaluate(root, tile).spread(shape(tile)).map(np.ravel) for root in roots]


class _Sums:
    """What bounds the rounding of the additions into each cell: their number, and their terms' sizes."""

    def __init__(self, cells: np.ndarray, dtype: ir.DType) -> None:
        self.dtype, self.is_whole = dtype, bounds.is_whole(cells)
        self.magnitude, self.counts = np.abs(cells), np.zeros(len(cells))

    def add(self, places: np.ndarray, values: np.ndarray) -> None:
        np.add.at(self.magnitude, places, np.abs(values))
        np.add.at(self.counts, places, 1)
        self.is_whole = self.is_whole and bounds.is_whole(values)

    def with_rounding(self, totals: np.ndarray, inherited: np.ndarray) -> Any:
        """The error of the totals, given that of their terms."""
        dtype, counts = self.dtype, self.counts
        if self.is_whole and not inherited.any() and bounds.holds_whole_numbers(dtype, self.magnitude):
            return inherited
        peak = (self.magnitude + np.abs(totals)) / 2 + inherited  # as for a sum
        own = peak * np.expm1(np.minimum(counts * bounds.roundoff(dtype), 100))
        own += 2 * counts * bounds.underflow(dtype)  # an atomic may flush both its operand and its result
        error = inherited + np.where(counts > 0, own, 0)
        return bounds.with_overflow(totals, inherited, error, peak + own, dtype)
