"""The pass that gives each access one index: its position in memory."""

from dataclasses import replace

from workbench import ir
from workbench.arith import ceil_div, known_factor, simplify
from workbench.errors import ScheduleError
from workbench.memory_system import BANK_BYTES, BANKS
from workbench.passes.strips import in_strips, with_descriptors


def flatten_buffers(function: ir.Function) -> ir.Function:
    """Apply each tile's dimension order, padding and swizzle, and turn indices into offsets.

    Before, with a 32 x 32 tile padded by 1:      After:
        T[i, j] = tile[j, i]                          T[32*i + j] = tile[33*j + i]
    """
    declared = ir.find_all(function.body, ir.Allocate)
    layouts = {tile.buffer: tile.layout for tile in declared if tile.layout != ir.Layout()}
    stored = {buffer: _as_stored(buffer, layout) for buffer, layout in layouts.items() if buffer.shape}
    body, striped = with_descriptors(function, layouts)
    stored |= striped

    def flatten(element: ir.Element) -> ir.Element:
        if element.buffer in striped:
            *slow, column = in_strips(element, stored[element.buffer]).indices
            itemsize, width = element.dtype.itemsize, known_factor(stored[element.buffer].shape[-1])
            column = _swizzled(slow[-1], column, width, layouts[element.buffer].swizzle, itemsize)
            element = stored[element.buffer][(*slow, column)]
        elif element.buffer in stored:
            element = _placed(element, stored[element.buffer], layouts[element.buffer])
        return ir.Element(element.buffer, (simplify(element.offset),)) if element.indices else element

    def declare(statement: ir.Stmt) -> ir.Stmt:
        match statement:
            case ir.Allocate(buffer) if buffer in stored:
                return ir.Allocate(stored[buffer])
            case ir.LoadMatrix(source=source) if known_factor(source.offset) * source.dtype.itemsize % 16:
                reason = "each row of a fragment must start on a 16-byte boundary"
                fix = f"use multiples of {16 // source.dtype.itemsize} elements for a pad or a swizzle"
                raise ScheduleError("load", f"fragments from {source.buffer.name!r}", reason, fix)
        return statement

    notes = []
    for buffer, new in stored.items():
        swizzle = f", swizzled in groups of {layouts[buffer].swizzle}" if layouts[buffer].swizzle else ""
        notes.append(f"{buffer.name} is stored as {list(new.shape)}{swizzle}.")
    return function.with_body(ir.map_statements(ir.map_elements(body, flatten), declare), *notes)


def _as_stored(buffer: ir.Buffer, layout: ir.Layout) -> ir.Buffer:
    """The buffer with its dimensions in the layout's order, and its rows padded."""
    *slow, row = (buffer.shape[dimension] for dimension in layout.order or range(len(buffer.shape)))
    if layout.swizzle:
        row = ceil_div(row, layout.swizzle) * layout.swizzle
    return replace(buffer, shape=(*slow, simplify(row + layout.pad)))


def _placed(element: ir.Element, stored: ir.Buffer, layout: ir.Layout) -> ir.Element:
    """The cell of the `stored` buffer that holds an element."""
    *slow, column = (element.indices[dimension] for dimension in layout.order or range(len(element.indices)))
    if layout.swizzle and slow:
        length = simplify(stored.shape[-1] - layout.pad)
        column = _swizzled(slow[-1], column, known_factor(length), layout.swizzle, stored.dtype.itemsize)
    return ir.Element(stored, (*slow, column))


def _swizzled(row: ir.Expr, column: ir.Expr, length: int, group: int, itemsize: int) -> ir.Expr:
    """XOR a column's group number with bits of its row, to spread a column over the banks."""
    across_banks = max(BANKS * BANK_BYTES // (group * itemsize), 1)
    groups = length // group
    patterns = min(across_banks, groups & -groups)  # XOR must not leave the row
    return ((column // group) ^ (row // (across_banks // patterns) % patterns)) * group + column % group
