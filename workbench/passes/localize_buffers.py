"""localize_buffers: each block's or thread's copy of a buffer shrinks to what it uses."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from workbench.arith import (
    Linear,
    common_terms,
    digits,
    form_bounds,
    is_bounded,
    may_overlap,
    simple_form,
    simplify,
    span,
    tells_apart,
)
from workbench.errors import ScheduleError
from workbench.ir import (
    ONE,
    ZERO,
    Allocate,
    Body,
    Buffer,
    Const,
    Copy,
    Element,
    Expr,
    For,
    Function,
    LoadMatrix,
    LoopKind,
    MatrixMultiply,
    Role,
    Scope,
    Stmt,
    Use,
    Var,
    bodies,
    const,
    loads,
    map_expressions,
    map_statements,
    transform,
    uses,
)
from workbench.passes.bind_axes import foreign_reads
from workbench.targets import BLOCK_AXES, GPU_AXES

MOST_REGISTERS = 512  # a larger local array cannot stay in registers, so unrolling its loops gains nothing


@dataclass(frozen=True, slots=True)
class _Shrunk:
    shape: tuple[int, ...]
    indices: list[tuple[Expr, ...]]  # for each distinct element


def localize_buffers(function: Function) -> Function:
    """Drop from indices what is the same for all of a block's (or a thread's) accesses, and close the gaps.

    Before:                                After:
        t = local(float32[4096])               t = local(float32[8])
        t[32*threadIdx.x + 4*k] = 0.0          t[k] = 0.0
    """
    by_buffer: dict[Buffer, list[Use]] = defaultdict(list)
    for use in uses(function.body):
        by_buffer[use.element.buffer].append(use)
    declared: dict[Buffer, tuple[Allocate, set[Var]]] = {}
    _find_allocations(function.body, set(), declared)

    moved: dict[Element, Element] = {}
    smaller: dict[Buffer, Buffer] = {}
    notes = []
    for buffer, found in by_buffer.items():
        if buffer.scope is Scope.GLOBAL:
            _require_own_block(function, found)
        elif buffer in declared and (shrunk := _shrink(found, *declared[buffer])):
            smaller[buffer] = replace(buffer, shape=tuple(map(const, shrunk.shape)))
            moved.update(zip(_distinct(found), (Element(smaller[buffer], cell) for cell in shrunk.indices)))
            holder = "block" if buffer.scope is Scope.SHARED else "thread"
            notes.append(f"{buffer.name}: each {holder} keeps {list(shrunk.shape)} of {list(buffer.shape)}.")

    # A register has no address, so every index of a local array must be a constant in the end.
    in_registers = [
        moved.get(use.element, use.element)
        for buffer, found in by_buffer.items()
        if buffer.scope is Scope.LOCAL
        and math.prod(smaller.get(buffer, buffer).static_shape or ()) <= MOST_REGISTERS
        for use in found
    ]
    unrolled = {var for element in in_registers for var in element.variables}

    def update(statement: Stmt) -> Stmt:
        match statement:
            case Allocate(buffer) if buffer in smaller:
                return Allocate(smaller[buffer], layout=statement.layout)
            case For(var, Const(), Const(), kind=LoopKind.SERIAL, axis=None) if var in unrolled:
                return replace(statement, kind=LoopKind.UNROLLED)
        return statement

    body = _moved(function.body, moved) if moved else function.body
    return function.with_body(map_statements(body, update), *notes)


def _moved(body: Body, moved: dict[Element, Element]) -> Body:
    """An element may stand in another's index, so each is looked up as it was, and then looked into."""
    changed = {element.buffer for element in moved}
    for element in [inner for outer in moved for index in outer.indices for inner in loads(index)]:
        while element in moved and (simpler := simplify(element)) not in moved:
            assert isinstance(simpler, Element)  # it was simplified along with the index that it stands in
            moved[simpler], element = moved[element], simpler

    def change(root: Expr) -> Expr:
        if changed.isdisjoint(root.buffers):
            return root
        return transform(root, rule, lambda node: node not in moved and not changed.isdisjoint(node.buffers))

    def rule(node: Expr) -> Expr:
        if isinstance(node, Element) and node in moved:
            return moved[node].with_operands(tuple(map(change, moved[node].indices)))
        return node

    return map_expressions(body, change)


def _find_allocations(body: Body, outer: set[Var], declared: dict[Buffer, tuple[Allocate, set[Var]]]) -> None:
    for statement in body:
        if isinstance(statement, Allocate):
            declared[statement.buffer] = statement, outer
        for inner in bodies(statement):
            _find_allocations(
                inner, outer | {statement.var} if isinstance(statement, For) else outer, declared
            )


def _distinct(found: Sequence[Use]) -> list[Element]:
    return list(dict.fromkeys(use.element for use in found))


def _shrink(found: Sequence[Use], allocation: Allocate, outer: set[Var]) -> _Shrunk | None:
    buffer, elements = allocation.buffer, _distinct(found)
    variables = {var for element in elements for var in element.variables}
    axes = BLOCK_AXES if buffer.scope is Scope.SHARED else GPU_AXES
    ids = {var for var in variables if var.role is Role.GPU and var.name in axes}
    varying = {
        var for var in variables if (var.role is Role.GPU or var not in outer) and var.role is not Role.SIZE
    } - ids

    if allocation.origin is not None and allocation.extents is not None:  # the schedule has proved the window
        cells = [
            tuple(simplify(i - start) for i, start in zip(each.indices, allocation.origin))
            for each in elements
        ]
        window = _Shrunk(tuple(max(extent, 1) for extent in allocation.extents), cells)
        if buffer.scope is Scope.SHARED:
            return window
        packed = _packed(
            [Buffer("", buffer.dtype, tuple(map(const, window.shape)))[c].offset for c in cells], varying
        )
        return packed if packed and math.prod(packed.shape) <= math.prod(window.shape) else window

    _require_own_cells(found, ids - outer, varying)  # in its loop, each id has its own buffer
    is_tight = len(elements) == 1 and all(
        (isinstance(i, Var) and i in varying and i.start is ZERO and i.stop is size)
        or (i is ZERO and size is ONE)
        for i, size in zip(elements[0].indices, buffer.shape)
    )
    if is_tight or any(isinstance(use.statement, Copy | LoadMatrix | MatrixMultiply) for use in found):
        return None
    if buffer.scope is Scope.LOCAL:
        return _packed([element.offset for element in elements], varying)
    origin, shape = [], []
    for dimension, size in enumerate(buffer.shape):
        interval = span([element.indices[dimension] for element in elements], varying)
        if interval is None:
            return None
        keeps_padding = dimension > 0 and interval[0] is ZERO and isinstance(size, Const)
        origin.append(interval[0])
        shape.append(size.value if keeps_padding and isinstance(size, Const) else interval[1])
    return _Shrunk(
        tuple(shape), [tuple(simplify(i - o) for i, o in zip(each.indices, origin)) for each in elements]
    )


def _varying_parts(offsets: Sequence[Expr], varying: set[Var]) -> list[Linear]:
    forms = [simple_form(offset) for offset in offsets]
    fixed = common_terms(forms).only(lambda atom: not atom.buffers and atom.variables.isdisjoint(varying))
    return [form - fixed for form in forms]


def _packed(offsets: Sequence[Expr], varying: set[Var]) -> _Shrunk | None:
    parts = _varying_parts(offsets, varying)
    if not all(map(is_bounded, parts)):
        return None
    found = digits(parts)
    return _Shrunk(found.counts, [tuple(digit.expr() for digit in cell) for cell in found.digits])


def _reads_own_writes(found: Sequence[Use], ids: set[Var], varying: set[Var]) -> bool:
    """Whether each thread or block, told apart by `ids`, reads only cells that it writes itself."""
    if tells_apart([simple_form(element.offset) for element in _distinct(found)], ids):
        return True
    parts = _varying_parts([use.element.offset for use in found], varying)
    if any(part.involving(ids).terms or not is_bounded(part) for part in parts):
        return False
    boxes = [[form_bounds(digit) for digit in cell] for cell in digits(parts).digits]
    filled = [box for box, use in zip(boxes, found) if use.writes]
    return all(
        any(all(low <= a and b <= high for (a, b), (low, high) in zip(box, whole)) for whole in filled)
        for box in boxes
    )


def _require_own_cells(found: Sequence[Use], ids: set[Var], varying: set[Var]) -> None:
    dividing = {id for use in found if use.writes for id in use.element.variables & ids}
    if dividing and not _reads_own_writes(found, dividing, varying):
        buffer = found[0].element.buffer
        other = "block" if all(id.name in BLOCK_AXES for id in dividing) else "thread"
        accesses = " and ".join(map(str, _distinct(found)[:3]))
        raise ScheduleError(
            "keep",
            f"{buffer.name!r} in {buffer.scope} memory",
            f"with {accesses}, a {other} may read a cell that another {other} wrote",
            "keep it in shared memory" if other == "thread" else "compute it in a launch of its own",
        )


def _require_own_block(function: Function, found: Sequence[Use]) -> None:
    """Nothing orders blocks within a launch, so none may read what another writes."""
    written = {use.element for use in found if use.writes}
    for read in foreign_reads(function, found, BLOCK_AXES):
        ids = {function.id(axis) for axis in BLOCK_AXES if function.extent(axis) is not ONE}
        for write in written:
            forms = [simple_form(read.offset), simple_form(write.offset)]
            if may_overlap(*forms) and not tells_apart(forms, ids):
                reason = f"a block may read {read} while another writes {write}"
                raise ScheduleError(
                    "share",
                    f"{read.buffer.name!r} between blocks",
                    reason,
                    "compute it in a launch of its own",
                )
