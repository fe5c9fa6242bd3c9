"""The pass that shrinks each block's or thread's copy of a buffer to the cells that it uses."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from workbench import arith, ir
from workbench.errors import ScheduleError
from workbench.passes.ownership import foreign_reads
from workbench.targets import BLOCK_AXES, GPU_AXES

MOST_REGISTERS = 512  # a larger local array cannot stay in registers, so unrolling its loops gains nothing


@dataclass(frozen=True, slots=True)
class _Shrunk:
    """A buffer's smaller shape, and the new indices of each distinct element that is accessed."""

    shape: tuple[int, ...]
    indices: list[tuple[ir.Expr, ...]]  # for each distinct element


def localize_buffers(function: ir.Function) -> ir.Function:
    """Shrink shared and local buffers to what one block or thread uses, and unroll loops over registers.

    Before:                                After:
        t = local(float32[4096])               t = local(float32[8])
        t[32*threadIdx.x + 4*k] = 0.0          t[k] = 0.0
    """
    by_buffer = ir.uses_by_buffer(function.body)
    declared = {
        statement.buffer: (statement, {loop.var for loop in context.loops})
        for statement, context in ir.walk_with_context(function.body)
        if isinstance(statement, ir.Allocate)
    }
    moved: dict[ir.Element, ir.Element] = {}
    smaller: dict[ir.Buffer, ir.Buffer] = {}
    notes = []
    for buffer, uses in by_buffer.items():
        if buffer.scope is ir.Scope.GLOBAL:
            _require_own_block(function, uses)
        elif buffer in declared and (shrunk := _shrink(uses, *declared[buffer])):
            smaller[buffer] = ir.replace(buffer, shape=tuple(map(ir.const, shrunk.shape)))
            moved.update(zip(_distinct(uses), (ir.Element(smaller[buffer], cell) for cell in shrunk.indices)))
            holder = "block" if buffer.scope is ir.Scope.SHARED else "thread"
            notes.append(f"{buffer.name}: each {holder} keeps {list(shrunk.shape)} of {list(buffer.shape)}.")

    # A register has no address, so every index of a local array must be a constant in the end.
    in_registers = [
        moved.get(use.element, use.element)
        for buffer, uses in by_buffer.items()
        if buffer.scope is ir.Scope.LOCAL
        and math.prod(smaller.get(buffer, buffer).static_shape or ()) <= MOST_REGISTERS
        for use in uses
    ]
    unrolled = {var for element in in_registers for var in element.variables}

    def update(statement: ir.Stmt) -> ir.Stmt:
        match statement:
            case ir.Allocate(buffer) if buffer in smaller:
                return ir.Allocate(smaller[buffer], layout=statement.layout)
            case ir.For(var, ir.Const(), ir.Const(), kind=ir.LoopKind.SERIAL, axis=None) if var in unrolled:
                return ir.replace(statement, kind=ir.LoopKind.UNROLLED)
        return statement

    body = _moved(function.body, moved) if moved else function.body
    return function.with_body(ir.map_statements(body, update) if smaller or unrolled else body, *notes)


def _moved(body: ir.Body, moved: dict[ir.Element, ir.Element]) -> ir.Body:
    """The body with each element replaced as `moved` says, also where one stands in another's index."""
    changed = {element.buffer for element in moved}
    for element in [inner for outer in moved for index in outer.indices for inner in ir.loads(index)]:
        while element in moved and (simpler := arith.simplify(element)) not in moved:
            assert isinstance(simpler, ir.Element)  # it was simplified along with the index that it stands in
            moved[simpler], element = moved[element], simpler

    new: dict[ir.Expr, ir.Expr] = {}

    def change(root: ir.Expr) -> ir.Expr:
        return root if changed.isdisjoint(root.buffers) else ir.transform(root, rule, holds_one, new)

    def holds_one(node: ir.Expr) -> bool:
        return node not in moved and not changed.isdisjoint(node.buffers)

    def rule(node: ir.Expr) -> ir.Expr:
        if isinstance(node, ir.Element) and node in moved:
            return moved[node].with_operands(tuple(map(change, moved[node].indices)))
        return node

    return ir.map_expressions(body, change)


def _distinct(uses: Sequence[ir.Use]) -> list[ir.Element]:
    return list(dict.fromkeys(use.element for use in uses))


def _shrink(uses: Sequence[ir.Use], allocation: ir.Allocate, outer: set[ir.Var]) -> _Shrunk | None:
    """A buffer's smallest shape, or None to keep it. `outer` has the loop variables around its allocation.

    The indices keep only the terms that vary during the lifetime of one block's or thread's copy.
    """
    buffer, elements = allocation.buffer, _distinct(uses)
    variables = {var for element in elements for var in element.variables}
    axes = BLOCK_AXES if buffer.scope is ir.Scope.SHARED else GPU_AXES
    ids = {var for var in variables if var.role is ir.Role.GPU and var.name in axes}
    varying = {var for var in variables - ids if var.role is ir.Role.GPU or var not in outer}
    varying = {var for var in varying if var.role is not ir.Role.SIZE}

    if allocation.origin is not None and allocation.extents is not None:  # the schedule has proved the window
        cells = _relative(elements, allocation.origin)
        window = _Shrunk(tuple(max(extent, 1) for extent in allocation.extents), cells)
        if buffer.scope is ir.Scope.SHARED:
            return window
        whole = ir.buffer("", buffer.dtype, window.shape)
        packed = _packed([whole[cell].offset for cell in cells], varying)
        return packed if packed and math.prod(packed.shape) <= math.prod(window.shape) else window

    _require_own_cells(uses, ids - outer, varying)  # in its loop, each id has its own buffer
    is_tight = len(elements) == 1 and all(
        (isinstance(i, ir.Var) and i in varying and i.start is ir.ZERO and i.stop is size)
        or (i is ir.ZERO and size is ir.ONE)
        for i, size in zip(elements[0].indices, buffer.shape)
    )
    if is_tight or any(use.lanes > 1 for use in uses):
        return None
    if buffer.scope is ir.Scope.LOCAL:
        return _packed([element.offset for element in elements], varying)
    origin, shape = [], []
    for dimension, size in enumerate(buffer.shape):
        interval = arith.span([element.indices[dimension] for element in elements], varying)
        if interval is None:
            return None
        keeps_padding = dimension > 0 and interval[0] is ir.ZERO and isinstance(size, ir.Const)
        origin.append(interval[0])
        shape.append(size.value if keeps_padding and isinstance(size, ir.Const) else interval[1])
    return _Shrunk(tuple(shape), _relative(elements, origin))


def _relative(elements: Sequence[ir.Element], origin: Sequence[ir.Expr]) -> list[tuple[ir.Expr, ...]]:
    """Each element's indices, counted from `origin`."""
    return [tuple(map(arith.simplify, map(operator.sub, cell.indices, origin))) for cell in elements]


def _varying_parts(offsets: Sequence[ir.Expr], varying: set[ir.Var]) -> list[arith.Linear]:
    """The offsets as linear forms, without the terms that are common to all and use no `varying` variable."""
    forms = [arith.simple_form(offset) for offset in offsets]
    shared = arith.common_terms(forms)
    fixed = shared.only(lambda atom: not atom.buffers and atom.variables.isdisjoint(varying))
    return [form - fixed for form in forms]


def _packed(offsets: Sequence[ir.Expr], varying: set[ir.Var]) -> _Shrunk | None:
    """A shape with no gaps for the cells that these offsets reach, or None if they are unbounded."""
    parts = _varying_parts(offsets, varying)
    if not all(map(arith.is_bounded, parts)):
        return None
    packing = arith.digits(parts)
    return _Shrunk(packing.counts, [tuple(digit.expr() for digit in cell) for cell in packing.digits])


def _reads_own_writes(uses: Sequence[ir.Use], ids: set[ir.Var], varying: set[ir.Var]) -> bool:
    """Whether each thread or block, told apart by `ids`, reads only cells that it writes itself."""
    if arith.tells_apart([arith.simple_form(element.offset) for element in _distinct(uses)], ids):
        return True
    parts = _varying_parts([use.element.offset for use in uses], varying)
    if any(part.involving(ids).terms or not arith.is_bounded(part) for part in parts):
        return False
    boxes = [[arith.form_bounds(digit) for digit in cell] for cell in arith.digits(parts).digits]
    filled = [box for box, use in zip(boxes, uses) if use.writes]
    return all(
        any(all(low <= a and b <= high for (a, b), (low, high) in zip(box, whole)) for whole in filled)
        for box in boxes
    )


def _require_own_cells(uses: Sequence[ir.Use], ids: set[ir.Var], varying: set[ir.Var]) -> None:
    """Refuse a shared or local buffer in which one block or thread would need another's copy."""
    dividing = {id for use in uses if use.writes for id in use.element.variables & ids}
    if dividing and not _reads_own_writes(uses, dividing, varying):
        buffer = uses[0].element.buffer
        other = "block" if all(id.name in BLOCK_AXES for id in dividing) else "thread"
        accesses = " and ".join(map(str, _distinct(uses)[:3]))
        reason = f"with {accesses}, a {other} may read a cell that another {other} wrote"
        fix = "keep it in shared memory" if other == "thread" else "compute it in a launch of its own"
        raise ScheduleError("keep", f"{buffer.name!r} in {buffer.scope} memory", reason, fix)


def _require_own_block(function: ir.Function, uses: Sequence[ir.Use]) -> None:
    """Refuse a global buffer that one block writes and another reads, since blocks run in any order."""
    written = {use.element for use in uses if use.writes}
    for read in foreign_reads(function, uses, BLOCK_AXES):
        ids = {function.id(axis) for axis in BLOCK_AXES if function.extent(axis) is not ir.ONE}
        for write in written:
            forms = [arith.simple_form(read.offset), arith.simple_form(write.offset)]
            if arith.may_overlap(*forms) and not arith.tells_apart(forms, ids):
                reason = f"a block may read {read} while another writes {write}"
                fix = "compute it in a launch of its own"
                raise ScheduleError("share", f"{read.buffer.name!r} between blocks", reason, fix)
