"""flatten_buffers: each access gets one index, its position in memory."""

from __future__ import annotations

from dataclasses import replace

from workbench.arith import ceil_div, known_factor, simplify
from workbench.errors import ScheduleError
from workbench.ir import (
    Allocate,
    Buffer,
    Element,
    Expr,
    Function,
    Layout,
    LoadMatrix,
    Stmt,
    map_elements,
    map_statements,
    walk,
)

_BANK_BYTES = 128  # shared memory's 32 banks, side by side


def flatten_buffers(function: Function) -> Function:
    """Lay out each tile as it was staged, and turn indices into offsets.

    Before, with a 32 x 32 tile padded by 1:      After:
        T[i, j] = tile[j, i]                          T[32*i + j] = tile[33*j + i]
    """
    layouts = {
        s.buffer: s.layout for s in walk(function.body) if isinstance(s, Allocate) and s.layout != Layout()
    }
    stored = {buffer: _as_stored(buffer, layout) for buffer, layout in layouts.items() if buffer.shape}

    def flatten(element: Element) -> Element:
        if element.buffer in stored:
            element = _placed(element, stored[element.buffer], layouts[element.buffer])
        return Element(element.buffer, (simplify(element.offset),)) if element.indices else element

    def declare(statement: Stmt) -> Stmt:
        match statement:
            case Allocate(buffer) if buffer in stored:
                return Allocate(stored[buffer])
            case LoadMatrix(source=source) if known_factor(source.offset) % 8:
                reason = "each row of a fragment must start on a 16-byte boundary"
                fix = "use multiples of 8 elements for a pad or a swizzle"
                raise ScheduleError("load", f"fragments from {source.buffer.name!r}", reason, fix)
        return statement

    notes = [
        f"{buffer.name} is stored as {list(new.shape)}{_remark(layouts[buffer])}."
        for buffer, new in stored.items()
    ]
    return function.with_body(map_statements(map_elements(function.body, flatten), declare), *notes)


def _remark(layout: Layout) -> str:
    return f", swizzled in groups of {layout.swizzle}" if layout.swizzle else ""


def _as_stored(buffer: Buffer, layout: Layout) -> Buffer:
    *slow, row = (buffer.shape[dimension] for dimension in layout.order or range(len(buffer.shape)))
    if layout.swizzle:
        row = ceil_div(row, layout.swizzle) * layout.swizzle
    return replace(buffer, shape=(*slow, simplify(row + layout.pad)))


def _placed(element: Element, stored: Buffer, layout: Layout) -> Element:
    *slow, column = (element.indices[dimension] for dimension in layout.order or range(len(element.indices)))
    if layout.swizzle and slow:
        length = simplify(stored.shape[-1] - layout.pad)
        column = _swizzled(slow[-1], column, known_factor(length), layout.swizzle, stored.dtype.itemsize)
    return Element(stored, (*slow, column))


def _swizzled(row: Expr, column: Expr, length: int, group: int, itemsize: int) -> Expr:
    """XOR a column's group with its row, so that going down a column visits all the banks."""
    across_banks = max(_BANK_BYTES // (group * itemsize), 1)
    groups = length // group
    patterns = min(across_banks, groups & -groups)  # XOR must not leave the row
    return ((column // group) ^ (row // (across_banks // patterns) % patterns)) * group + column % group
