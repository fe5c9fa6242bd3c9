"""Staging an input in registers: each thread loads just the cells that it reads."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from workbench import ir
from workbench.arith import bounds
from workbench.schedule.lowering.bounds_inference import (
    OuterLoops,
    cooperative_axes,
    infer_region,
    thread_ids,
    without,
)
from workbench.schedule.lowering.edges import Edges, continued, within
from workbench.schedule.lowering.leaves import LeafTable, is_gathered
from workbench.schedule.lowering.register_tiles import MergedView, cells_of_thread
from workbench.schedule.lowering.staging import cell_variables
from workbench.schedule.state import Staging

_MOST_LANES = 64  # in the vectorized loop that fills a local tile


def local_input(
    leaves: LeafTable,
    staging: Staging,
    reads: list[ir.Use],
    body: ir.Body,
    outer: OuterLoops,
    shared: Staging | None,
    needs_zeros: bool,
) -> ir.Body:
    """Start a body by loading a thread's tile, from the `shared` tile if any, and have it read that.

    `needs_zeros` says that a sum overshoots its end, and may rely on zeros beyond the tensor's edges.
    """
    tensor, edges = reads[0].element.buffer, Edges.zeros(reads[0].element.buffer)
    if not (shared or needs_zeros) and (found := continued(leaves, reads, body, outer)):
        edges, reads = found
    leaves.rewrite(tensor, body, edges.plain)
    regular = [read for read in reads if not is_gathered(read.element)]
    reads = regular or reads  # registers cannot be indexed by data, so gathers stay where they are
    axes = cooperative_axes(reads)
    fixed = without(outer, axes)
    view = MergedView.fitting(tensor.shape, [read.element.indices for read in reads], staging.width or 1)
    whole = replace(tensor, shape=view.shape)
    reads = [read._replace(element=ir.Element(whole, view.merge(read.element.indices))) for read in reads]
    cells = math.prod(infer_region(reads, fixed).extents)  # refuses a part whose size is symbolic
    is_window = not shared and regular and _most_reads(reads, fixed) > cells
    types = _conversions(tensor, leaves.values(tensor, body)) if is_window else []
    dtype = [tensor.dtype, *types][-1]
    tile = ir.Buffer(leaves.new_name(f"{tensor.name}_local"), dtype, view.shape, ir.Scope.LOCAL)

    def converted(value: ir.Expr) -> ir.Expr:
        return reduce(ir.Expr.astype, types, value)

    cell = cell_variables(tile, len(tile.shape))
    fill: ir.Stmt = ir.Store(tile[cell], converted(tensor[view.split(cell)]))
    if cell and not shared:  # a shared tile is filled to its edges, so reading it needs no guard
        beyond = ir.Store(tile[cell], converted(edges.outside(view.split(cell))))
        fill = ir.when(within(tile[cell]), fill, otherwise=beyond)
    stored = shared.layout.order if shared and shared.layout.order else range(len(tensor.shape))
    order = sorted(range(len(cell)), key=lambda dimension: stored.index(view.groups[dimension][-1]))
    fill = _over_cells(leaves, tile, fill, order, reads, fixed, staging.width)

    def in_tile(node: ir.Expr) -> ir.Expr:
        read = node
        for _ in types:
            read = read.operands[0] if isinstance(read, ir.Cast) else ir.ZERO
        if isinstance(read, ir.Element) and read.buffer is tensor and not (regular and is_gathered(read)):
            return ir.Element(tile, view.merge(read.indices))
        return node

    leaves.rewrite(tensor, body, in_tile)
    region = infer_region([*reads, *leaves.uses(tile, (fill,), ir.Context(), writes=True)], fixed)
    together = ir.Cooperative(tuple(sorted(axes)), (fill,)) if axes else fill
    return ir.Allocate(tile, *region), together, *body


def _most_reads(reads: Sequence[ir.Use], fixed: OuterLoops) -> float:
    """The most reads that one statement makes of the tile, not counting loops that repeat the same read."""
    counts: Counter[ir.Stmt] = Counter()
    for read in reads:
        moving = (
            loop for loop in read.context.loops if loop not in fixed and loop.var in read.element.variables
        )
        counts[read.statement] += math.prod(bounds(loop.stop)[1] for loop in moving)
    return max(counts.values())


def _conversions(tensor: ir.Buffer, values: Sequence[ir.Expr]) -> list[ir.DType]:
    """The types that every read is converted to, one after another, before anything else is done with it.

    Overlapping windows read a cell many times, and a tile of the last type converts it only once.
    """
    nodes = [node for value in values for node in ir.postorder(value, lambda node: tensor in node.buffers)]
    held: set[ir.Expr] = {node for node in nodes if isinstance(node, ir.Element) and node.buffer is tensor}
    types: list[ir.DType] = []
    while held.isdisjoint(values):
        held = {node for node in nodes if not held.isdisjoint(node.operands)}
        found = {node.dtype if isinstance(node, ir.Cast) else ir.INDEX for node in held}
        if len(found) != 1 or ir.INDEX in found:
            break
        types += found
    return types


def _over_cells(
    leaves: LeafTable,
    tile: ir.Buffer,
    statement: ir.Stmt,
    order: Sequence[int],
    reads: list[ir.Use],
    fixed: OuterLoops,
    width: int | None,
) -> ir.Stmt:
    """The loops that run a statement for each of a thread's cells, with the dimensions in this `order`."""
    ids, cells = thread_ids(reads, fixed, tile.name)
    held = {*ids.values(), *(loop.var for loop in fixed)}
    cell = cell_variables(tile, len(tile.shape))
    dimensions = [
        cells_of_thread(indices, held, cell[dimension], (width or 1) if dimension == order[-1] else 1)
        for dimension, indices in enumerate(zip(*cells))
    ]
    counters = [counter for dimension in order for counter in dimensions[dimension][1]]
    values = {var: index for var, (index, _) in zip(cell, dimensions)}
    fill: ir.Stmt = leaves.call(f"fill_{tile.name}", values, (statement,))
    for counter in reversed(counters):
        is_wide = counter is counters[-1] and width != 1 and bounds(counter)[1] < _MOST_LANES
        fill = ir.loop(counter, fill, kind=ir.LoopKind.VECTORIZED if is_wide else ir.LoopKind.SERIAL)
    for axis, id in ids.items():
        if any(id in index.variables for index in values.values()):
            fill = ir.loop(id, fill, axis=axis)
    return fill
