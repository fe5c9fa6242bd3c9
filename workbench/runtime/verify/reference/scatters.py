"""The reference's scatters, with error bounds that hold for every order of the updates."""

import math
from typing import Any

import numpy as np

from workbench import ir
from workbench.frontend.graph import Computed
from workbench.runtime.verify.reference import error_bounds as bounds
from workbench.runtime.verify.reference.domains import TILE, Domain, axis_range, shape, tiles
from workbench.runtime.verify.reference.error_bounds import Estimate, finfo, merge_present, working_dtype
from workbench.runtime.verify.reference.loops import ExpressionEvaluator


def scatter(interpreter: ExpressionEvaluator, node: Any, tensor: Computed, domain: Domain) -> Estimate:
    """All the elements of a tensor that is defined by the `ir.Scatter` `node`."""
    dtype, update, extents = tensor.buffer.dtype, node.update, shape(domain)
    base = interpreter.evaluate(node.base.astype(dtype), domain).spread(extents)
    cells, error = (
        np.array(base.value, working_dtype(dtype)).ravel(),
        np.array(np.broadcast_to(base.radius, extents)).ravel(),
    )
    rounds = interpreter.bounded and dtype.is_float and update.op == "add"
    magnitude, counts, is_whole = (
        np.abs(cells) if rounds else None,
        np.zeros(len(cells) * rounds),
        bounds.is_whole(cells * 1.0),
    )
    fault, is_lost = None if base.fault is None else base.fault.max(initial=0), False
    axes: Domain = {axis: axis_range(axis, interpreter.scalars) for axis in node.axes}
    # Only the first axis is cut, so that the tiles follow one another in row-major order.
    for _, tile in tiles(axes, [node.axes[:1]], max(16 * TILE // max(math.prod(shape(axes)[1:]), 1), 1)):
        *cell, value = (
            interpreter.evaluate(root, tile).spread(shape(tile)).map(np.ravel)
            for root in (*update.cell, update.value.astype(dtype))
        )
        fault = merge_present(
            np.maximum, [fault, *(x.fault.max(initial=0) for x in (*cell, value) if x.fault is not None)]
        )
        is_lost |= any(np.any(index.error) for index in cell)  # rounding may have moved an update anywhere
        places = (
            np.ravel_multi_index([x.value for x in cell], extents, "clip")
            if cell and cells.size
            else np.zeros(len(value.value), int)
        )
        if not cells.size:
            continue
        if update.op == "set":
            last = len(places) - 1 - np.unique(places[::-1], return_index=True)[1]
            cells[places[last]], error[places[last]] = (
                value.value[last],
                0 if value.error is None else value.error[last],
            )
            continue
        combine: Any = ir.OPERATORS[update.op].numpy
        combine.at(cells, places, value.value)
        if value.error is not None:
            (np.add if update.op == "add" else np.maximum).at(error, places, value.error)
        if magnitude is not None:
            np.add.at(magnitude, places, np.abs(value.value))
            np.add.at(counts, places, 1)
            is_whole = is_whole and bounds.is_whole(value.value)
    if magnitude is not None and not (
        is_whole and not error.any() and bounds.holds_whole_numbers(dtype, magnitude)
    ):
        peak = (magnitude + np.abs(cells)) / 2 + error  # as for a sum
        # A GPU's atomic additions flush subnormal numbers to zero.
        own = peak * np.expm1(np.minimum(counts * bounds.roundoff(dtype), 100)) + 2 * counts * float(
            finfo(dtype).smallest_normal
        )
        error = bounds.with_overflow(cells, error, error + np.where(counts > 0, own, 0), peak + own, dtype)
    error = np.full(len(cells), np.inf) if is_lost else error
    return Estimate(cells.reshape(extents), error.reshape(extents) if error.any() else None, fault)
