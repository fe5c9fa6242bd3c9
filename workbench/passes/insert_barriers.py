"""insert_barriers: threads wait for each other where one may touch a cell that another has touched."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from workbench.arith import bounds, linear, may_overlap, tells_apart
from workbench.ir import (
    ONE,
    Barrier,
    Body,
    Buffer,
    Cooperative,
    Copy,
    Element,
    For,
    Function,
    LoadMatrix,
    Scope,
    Stmt,
    Use,
    WaitCopies,
    map_parts,
    read,
    uses,
    written,
)
from workbench.passes.bind_axes import foreign_reads
from workbench.targets import THREAD_AXES


@dataclass(frozen=True, slots=True)
class _Access:
    element: Element
    writes: bool
    team: Cooperative | None
    is_wide: bool  # it touches more cells than its index says


@dataclass(slots=True)
class _Stretch:
    """The accesses of some statements that lie before their first barrier, and after their last."""

    head: list[_Access] = field(default_factory=list)
    tail: list[_Access] = field(default_factory=list)
    synchronizes: bool = False  # whether a barrier is always reached


def insert_barriers(function: Function) -> Function:
    """Place a barrier between a write and another thread's read of it, and before the cell is overwritten.

    Before:                                After:
        tile[threadIdx.x] = A[i]               tile[threadIdx.x] = A[i]
        B[i] = tile[31 - threadIdx.x]          barrier()
                                               B[i] = tile[31 - threadIdx.x]
    """
    ids = [function.id(axis) for axis in THREAD_AXES if function.extent(axis) is not ONE]
    watched = _watched(function) if ids else set()
    notes: list[str] = []
    if not watched:
        return function.with_body(
            function.body, "No thread reads what another wrote, so no barrier is needed."
        )

    def needs_barrier(earlier: list[_Access], later: list[_Access]) -> bool:
        for b in later:
            for a in earlier:
                if a.element.buffer is b.element.buffer and (a.writes or b.writes) and collide(a, b):
                    first, then = ("written" if a.writes else "read"), ("overwritten" if b.writes else "read")
                    notes.append(
                        f"A barrier comes after {a.element.buffer.name} is {first}, before it is {then}."
                    )
                    return True
        return False

    def collide(a: _Access, b: _Access) -> bool:
        if a.writes and b.writes and a.team is not None and a.team is b.team:
            return False
        forms = [linear(a.element.offset), linear(b.element.offset)]
        return a.is_wide or b.is_wide or (may_overlap(*forms) and not tells_apart(forms, ids))

    def visit(body: Body, team: Cooperative | None) -> tuple[Body, _Stretch]:
        rebuilt: list[Stmt] = []
        whole = _Stretch()
        for statement in body:
            statements, part = visit_one(statement, team)
            if needs_barrier(whole.tail, part.head):
                rebuilt.append(Barrier())
                whole.tail, whole.synchronizes = [], True
            rebuilt += statements
            whole.head += [] if whole.synchronizes else part.head
            whole.tail = part.tail if part.synchronizes else whole.tail + part.tail
            whole.synchronizes |= part.synchronizes
        return tuple(rebuilt), whole

    def visit_one(statement: Stmt, team: Cooperative | None) -> tuple[Body, _Stretch]:
        match statement:
            case Barrier():
                return (statement,), _Stretch(synchronizes=True)
            case WaitCopies():
                notes.append("A barrier follows the wait, as each thread has waited only for its own copies.")
                return (statement, Barrier()), _Stretch(synchronizes=True)
            case Cooperative(prefetch=True):
                return (statement,), _Stretch()
        is_wide = isinstance(statement, Copy | LoadMatrix)
        own = [
            _Access(element, writes, team, is_wide)
            for writes, elements in ((False, read(statement)), (True, written(statement)))
            for element in elements
            if element.buffer in watched
        ]
        parts: list[_Stretch] = []

        def visit_inner(inner: Body) -> Body:
            body, part = visit(inner, statement if isinstance(statement, Cooperative) else team)
            repeats = isinstance(statement, For) and not statement.axis
            if repeats and needs_barrier(part.tail, part.head):
                body, part = (*body, Barrier()), _Stretch(part.head, [], True)
            if needs_barrier(own, part.head):
                body, part = (Barrier(), *body), _Stretch([], part.tail, True)
            parts.append(part)
            return body

        rebuilt = map_parts(statement, None, visit_inner)
        may_skip = (
            isinstance(statement, For)
            and not statement.axis
            and bounds(statement.stop - statement.start)[0] < 1
        )
        synchronizes = bool(parts) and not may_skip and all(part.synchronizes for part in parts)
        head, tail = ([each for part in parts for each in getattr(part, end)] for end in ("head", "tail"))
        return (rebuilt,), _Stretch(own + head, tail if synchronizes else own + tail, synchronizes)

    return function.with_body(visit(function.body, None)[0], *notes)


def _watched(function: Function) -> set[Buffer]:
    """Shared buffers, and global ones of which a thread may read what another wrote."""
    by_buffer: dict[Buffer, list[Use]] = defaultdict(list)
    for use in uses(function.body):
        by_buffer[use.element.buffer].append(use)
    return {
        buffer
        for buffer, found in by_buffer.items()
        if buffer.scope is Scope.SHARED
        or (buffer.scope is Scope.GLOBAL and foreign_reads(function, found, THREAD_AXES))
    }
