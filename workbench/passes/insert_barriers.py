"""The pass that inserts barriers between memory accesses of different threads that may conflict."""

from dataclasses import dataclass, field
from itertools import product

from workbench import ir
from workbench.arith import form_bounds, linear, may_overlap, tells_apart
from workbench.passes.ownership import foreign_reads
from workbench.targets import THREAD_AXES


def insert_barriers(function: ir.Function) -> ir.Function:
    """Place a barrier between a write and another thread's read of it, and before the cell is overwritten.

    Before:                                After:
        tile[threadIdx.x] = A[i]               tile[threadIdx.x] = A[i]
        B[i] = tile[31 - threadIdx.x]          barrier()
                                               B[i] = tile[31 - threadIdx.x]
    """
    placer = _BarrierPlacer(function)
    if not placer.watched:
        note = "No thread reads what another wrote, so no barrier is needed."
        return function.with_body(function.body, note)
    body, _ = placer.in_body(function.body, ir.Context())
    return function.with_body(body, *placer.notes)


@dataclass(slots=True)
class _Summary:
    """The accesses of some statements before their first barrier (`head`), and after their last (`tail`)."""

    head: list[ir.Use] = field(default_factory=list)
    tail: list[ir.Use] = field(default_factory=list)
    synchronizes: bool = False  # whether a barrier is always reached


class _BarrierPlacer:
    """A dataflow analysis that summarises statements bottom-up, and puts barriers between racing ones."""

    def __init__(self, function: ir.Function) -> None:
        self.ids = [function.id(axis) for axis in THREAD_AXES if function.extent(axis) is not ir.ONE]
        self.notes: list[str] = []
        self.watched = {
            buffer
            for buffer, uses in ir.uses_by_buffer(function.body if self.ids else ()).items()
            if buffer.scope is ir.Scope.SHARED
            or (buffer.scope is ir.Scope.GLOBAL and foreign_reads(function, uses, THREAD_AXES))
        }
        if function.target.has_bulk_copy and self.watched:  # their tiles have barriers of their own
            copies = ir.find_all(function.body, ir.TensorCopy)
            self.watched -= {copy.tile.buffer for copy in copies}

    def in_body(self, body: ir.Body, context: ir.Context) -> tuple[ir.Body, _Summary]:
        """The body with its barriers, and its summary."""
        rebuilt: list[ir.Stmt] = []
        whole = _Summary()
        for statement in body:
            statements, part = self._in_statement(statement, context)
            if self._needs_barrier(whole.tail, part.head):
                rebuilt.append(ir.Barrier())
                whole.tail, whole.synchronizes = [], True
            rebuilt += statements
            whole.head += [] if whole.synchronizes else part.head
            whole.tail = part.tail if part.synchronizes else whole.tail + part.tail
            whole.synchronizes |= part.synchronizes
        return tuple(rebuilt), whole

    def _in_statement(self, statement: ir.Stmt, context: ir.Context) -> tuple[ir.Body, _Summary]:
        match statement:
            case ir.Barrier():
                return (statement,), _Summary(synchronizes=True)
            case ir.WaitCopies():
                self.notes.append("A barrier follows the wait, as each thread waits only for its own copies.")
                return (statement, ir.Barrier()), _Summary(synchronizes=True)
            case ir.Cooperative(prefetch=True):
                return (statement,), _Summary()
        accesses = [access for access in ir.accesses(statement) if access.element.buffer in self.watched]
        own = [ir.Use(*access, statement, context) for access in accesses]
        serial_loop = statement if isinstance(statement, ir.For) and not statement.axis else None
        parts: list[_Summary] = []

        def in_inner_body(inner: ir.Body) -> ir.Body:
            body, part = self.in_body(inner, ir.Context((*context.path, statement)))
            if serial_loop and self._needs_barrier(part.tail, part.head):  # from one iteration to the next
                body, part = (*body, ir.Barrier()), _Summary(part.head, [], True)
            if self._needs_barrier(own, part.head):
                body, part = (ir.Barrier(), *body), _Summary([], part.tail, True)
            parts.append(part)
            return body

        rebuilt = ir.map_parts(statement, None, in_inner_body)
        may_skip = serial_loop and (
            serial_loop.until is not None
            or form_bounds(linear(serial_loop.stop) - linear(serial_loop.start))[0] < 1
        )
        synchronizes = bool(parts) and not may_skip and all(part.synchronizes for part in parts)
        head = [use for part in parts for use in part.head]
        tail = [use for part in parts for use in part.tail]
        return (rebuilt,), _Summary(own + head, tail if synchronizes else own + tail, synchronizes)

    def _needs_barrier(self, earlier: list[ir.Use], later: list[ir.Use]) -> bool:
        for b, a in product(later, earlier):
            if a.element.buffer is b.element.buffer and (a.writes or b.writes) and self._may_race(a, b):
                name = a.element.buffer.name
                first, then = ("written" if a.writes else "read"), ("overwritten" if b.writes else "read")
                self.notes.append(f"A barrier comes after {name} is {first}, before it is {then}.")
                return True
        return False

    def _may_race(self, a: ir.Use, b: ir.Use) -> bool:
        """Whether two different threads may touch one cell with these accesses."""
        if (
            isinstance(a.statement, ir.Atomic)
            and isinstance(b.statement, ir.Atomic)
            and a.writes
            and b.writes
        ):
            return False
        work = a.context.cooperatives[-1:]
        if a.writes and b.writes and work and work == b.context.cooperatives[-1:]:
            return False  # a Cooperative promises that no two threads write one cell
        forms = [linear(a.element.offset), linear(b.element.offset)]
        return max(a.lanes, b.lanes) > 1 or (may_overlap(*forms) and not tells_apart(forms, self.ids))
