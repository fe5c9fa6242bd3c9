"""The layout of the swizzled tiles that bulk copies and `wgmma` use.

The hardware swizzles rows of 128 bytes at most. So a wider tile is stored as strips of that width, each with
all the tile's rows: the tile [buffers, rows, 256] of float16 becomes [4, buffers * rows, 64].
"""

import math
from collections.abc import Mapping
from dataclasses import replace

from workbench import ir
from workbench.arith import bounds, known_factor, simplify
from workbench.errors import ScheduleError
from workbench.shared_layouts import PATTERN_ROWS
from workbench.targets import WIDEST_ACCESS


def with_descriptors(
    function: ir.Function, layouts: Mapping[ir.Buffer, ir.Layout]
) -> tuple[ir.Body, dict[ir.Buffer, ir.Buffer]]:
    """The body with its asynchronous statements on tiles in strips, and each such tile as it is stored.

    Those statements take the address that a cell would have without the swizzle, which the hardware applies.
    """
    tiles = ir.async_tiles(function.body) if function.target.has_bulk_copy else set()
    stored = {tile: _as_strips(tile, layouts[tile]) for tile in tiles if tile in layouts}

    def describe(statement: ir.Stmt) -> ir.Stmt:
        if isinstance(statement, ir.TensorCopy) and statement.tile.buffer in stored:
            return replace(statement, tile=in_strips(statement.tile, stored[statement.tile.buffer]))
        if not isinstance(statement, ir.WarpgroupMultiply) or not statement.over:
            return statement
        starts, descriptors, (i, j, k) = [], [], statement.over
        for matrix, side in zip(statement.matrices, (i, j)[-len(statement.matrices) :]):
            if matrix.buffer not in stored:
                raise _refusal(matrix.buffer)
            start = matrix.buffer[tuple(simplify(ir.substitute(x, {side: 0, k: 0})) for x in matrix.indices)]
            starts.append(in_strips(start, stored[matrix.buffer]))
            descriptors.append(_descriptor(start, matrix, side, k, stored[matrix.buffer]))
        a, b = [statement.a, *starts][-2:]
        return replace(statement, a=a, b=b, over=(), descriptors=tuple(descriptors))

    return ir.map_statements(function.body, describe) if tiles else function.body, stored


def in_strips(element: ir.Element, stored: ir.Buffer) -> ir.Element:
    """The (strip, row, column) that holds an element, before the swizzle."""
    column, width = element.indices[-1], stored.shape[-1]
    return stored[simplify(column // width), _row(element), simplify(column % width)]


def _row(element: ir.Element) -> ir.Expr:
    """Which of all its tile's rows an element is in."""
    tile = element.buffer
    return simplify(replace(tile, shape=tile.shape[:-1])[element.indices[:-1]].offset)


def _as_strips(tile: ir.Buffer, layout: ir.Layout) -> ir.Buffer:
    *slow, columns = tile.static_shape or (1,)
    itemsize = tile.dtype.itemsize
    width = ir.strip_bytes(columns * itemsize) // itemsize
    if layout != ir.Layout(swizzle=WIDEST_ACCESS // itemsize) or not width:
        raise _refusal(tile)
    rows = -(-math.prod(slow) // PATTERN_ROWS) * PATTERN_ROWS
    return replace(tile, shape=tuple(map(ir.const, (columns // width, rows, width))))


def _descriptor(
    start: ir.Element, cell: ir.Element, side: ir.Var, depth: ir.Var, stored: ir.Buffer
) -> ir.MatrixLayout:
    """How a matrix lies in its tile. It has this `cell` at a place along its `side` and its `depth`."""
    _, rows, width = stored.static_shape or ()
    down, along = simplify(_row(cell) - _row(start)), simplify(cell.indices[-1] - start.indices[-1])
    is_transposed, is_dense = along is side, {down, along} == {side, depth}
    length = bounds(depth)[1] + 1
    starts_strip = known_factor(start.indices[-1]) % (width if is_transposed else length) == 0
    if not is_dense or not starts_strip or known_factor(_row(start)) % PATTERN_ROWS:
        where = f"a multiple of {PATTERN_ROWS} rows and of {width if is_transposed else length} columns"
        reason = f"each of its matrices must be a plain block of rows of the tile, and start at {where}"
        fix = "give one instruction more columns, or precompute the operand"
        raise ScheduleError("run wgmma on", repr(stored.name), reason, fix)
    swizzle = width * stored.dtype.itemsize
    leading = rows * swizzle if is_transposed else WIDEST_ACCESS  # a matrix 32 bytes deep is in one strip
    return ir.MatrixLayout(leading, PATTERN_ROWS * swizzle, swizzle, is_transposed)


def _refusal(tile: ir.Buffer) -> ScheduleError:
    reason = "it reads tiles with the hardware's swizzle, whose rows are multiples of 32 bytes"
    fix = "stage it with swizzle=True and no pad, in a tile whose rows are that long"
    return ScheduleError("run wgmma on", repr(tile.name), reason, fix)
