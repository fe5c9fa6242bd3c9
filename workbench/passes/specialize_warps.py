"""The pass that gives bulk loads a warp of their own."""

import math

from workbench import ir
from workbench.errors import ScheduleError
from workbench.passes.warpgroup_registers import (
    PRODUCER_REGISTERS,
    consumer_registers,
    needs_more_registers,
)
from workbench.targets import THREAD_AXES, WARP, WARPGROUP
from workbench.wording import counted


def specialize_warps(function: ir.Function) -> ir.Function:
    """Add a producer warp to the block, which starts the bulk loads while the other warps compute.

    The producer keeps only the loops around its copies, so it runs as far ahead as there are empty buffers.

    Before, with 2 x 128 threads:          After, with 3 x 128:
        for k in range(64):                    if threadIdx.y >= 2:
            with producer(): fill(k)               if threadIdx.x == 0:
            use(k)                                     for k in range(64): fill(k)
                                               else:
                                                   for k in range(64): use(k)
    """
    if not function.target.has_bulk_copy or not any(map(_is_producer, ir.walk(function.body))):
        return function
    # All threads set up the barriers together. After that, the two roles meet only at those.
    cut = next((n + 1 for n, statement in enumerate(function.body) if isinstance(statement, ir.Barrier)), 0)
    setup, work = function.body[:cut], function.body[cut:]

    block = [int(extent) for extent in function.block]  # type: ignore[call-overload]
    consumers, side = math.prod(block), max((n for n, extent in enumerate(block) if extent > 1), default=0)
    layer, old = consumers // block[side], block[side]
    moves_registers = (
        needs_more_registers(function, consumers) and WARPGROUP % layer == consumers % WARPGROUP == 0
    )
    block[side] += math.ceil((WARPGROUP if moves_registers else WARP) / layer)
    added = math.prod(block) - consumers
    grown = function.with_body((), block=tuple(map(ir.const, block)))
    ids = [grown.id(axis) for axis in THREAD_AXES[: side + 1]]
    is_first = ir.all_of(id.equals(old * (n == side)) for n, id in enumerate(ids) if block[n] > 1)

    def for_consumers(statement: ir.Stmt) -> ir.Stmt | ir.Body:
        if isinstance(statement, ir.Barrier):
            return ir.Barrier(consumers)
        is_empty = statement.body_fields and not any(ir.bodies(statement))
        return () if is_empty or _is_producer(statement) else statement

    producing: ir.Body = (ir.If(is_first, _producer_slice(work)),)
    consuming = ir.map_statements(work, for_consumers)
    notes = [f"{counted(added, 'more thread')} join the {consumers} that compute, and one of them copies."]
    if moves_registers:
        count = consumer_registers(function, consumers)
        producing = ir.SetRegisters(PRODUCER_REGISTERS, False), *producing
        consuming = ir.SetRegisters(count, True), *consuming
        notes.append(f"They keep {PRODUCER_REGISTERS} registers each, which leaves {count} for the others.")
    # Before the roles part, an id may be one of the new threads'.
    setup = ir.substitute(setup, {function.id(THREAD_AXES[side]): ids[-1]})
    body = *setup, ir.If(ids[-1] >= old, producing, consuming)
    return grown.with_body(body, *notes, min_blocks=function.min_blocks or int(moves_registers))


def _is_producer(statement: ir.Stmt) -> bool:
    return isinstance(statement, ir.Leader) and statement.is_producer


def _producer_slice(work: ir.Body) -> ir.Body:
    """The copies, the loops and conditions around them, and whatever computes the values that those use."""
    placed = ir.walk_with_context(work)
    kept = {inner for statement, _ in placed if _is_producer(statement) for inner in ir.walk((statement,))}
    while True:
        kept |= {outer for statement, context in placed if statement in kept for outer in context.path}
        roots = [root for statement in kept for root in ir.expressions(statement)]
        names: set[object] = {var for root in roots for var in root.variables}
        names |= {buffer for root in roots for buffer in root.buffers if buffer.scope is ir.Scope.LOCAL}
        needed = {
            statement
            for statement, _ in placed
            if not names.isdisjoint([getattr(statement, "buffer", None), *ir.defined_by(statement)])
        }
        if needed <= kept:
            break
        kept |= needed
    for statement in kept:
        if not isinstance(statement, ir.TensorCopy | ir.BarrierStatement):
            read = [access.element.buffer for access in ir.accesses(statement)]
        else:
            read = [b for index in getattr(statement, "origin", ()) for b in index.buffers]
        ids = [var for root in ir.expressions(statement) for var in root.variables if var.name in THREAD_AXES]
        if ids or statement.waits_for is ir.Sync.BLOCK or any(b.scope is ir.Scope.SHARED for b in read):
            reason = f"its copies depend on `{str(statement).splitlines()[0]}`, which other threads compute"
            raise ScheduleError("add", "a producer warp", reason, "leave out the step `specialize`")

    def sliced(statement: ir.Stmt, _: ir.Context) -> ir.Stmt | ir.Body:
        return statement if statement in kept else ()

    return ir.rewrite(work, before=sliced, after=lambda s, _: s.body if isinstance(s, ir.Leader) else s)
