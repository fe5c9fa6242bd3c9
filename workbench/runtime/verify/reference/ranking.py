"""The reference's `wb.top_k`, by sorting."""

import math

import numpy as np

from workbench import ir
from workbench.frontend.arrays.ranking import positions_by_rank
from workbench.runtime.verify.reference.domains import TILE, Domain, axis_range, shape, tiles
from workbench.runtime.verify.reference.error_bounds import Estimate, assembled, unbounded_where
from workbench.runtime.verify.reference.loops import ExpressionEvaluator


def positions(interpreter: ExpressionEvaluator, node: ir.Ranked, free: Domain) -> Estimate:
    """The position that has each rank. It is unbounded where rounding may swap it with a neighbour."""
    line, rows = (
        axis_range(node.axis, interpreter.scalars),
        [var for var in free if var in node.value.variables],
    )
    pieces = []
    for place, tile in tiles(free, [rows], max(16 * TILE // max(len(line), 1), 1)):
        lines = [len(at) if var in rows else 1 for var, at in tile.items()] + [len(line)]
        terms = interpreter.evaluate(node.value, tile | {node.axis: line}).spread(lines)
        order = positions_by_rank(terms.value)
        rank = np.broadcast_to(interpreter.evaluate(node.rank, tile).value, shape(tile))[..., None]
        error = None
        if terms.error is not None:
            values, radii = (np.take_along_axis(x, order, -1) * 1.0 for x in (terms.value, terms.error))
            lowest = np.fmin.accumulate(values - radii, -1)
            highest = np.fmax.accumulate((values + radii)[..., ::-1], -1)[..., ::-1]
            is_close = (lowest[..., :-1] <= highest[..., 1:]) & (radii.max(-1, keepdims=True) > 0)
            is_close |= radii.max(-1, keepdims=True) == math.inf
            edges = np.pad(is_close, [(0, 0)] * len(tile) + [(1, 1)])
            error = unbounded_where(np.take_along_axis(edges[..., :-1] | edges[..., 1:], rank, -1)[..., 0])
        fault = None if terms.fault is None else terms.fault.max(-1)
        pieces.append((place, Estimate(np.take_along_axis(order, rank, -1)[..., 0], error, fault)))
    return assembled(shape(free), pieces)
