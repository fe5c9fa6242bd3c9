"""The pass that turns the variables of bound loops into block and thread ids."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from workbench import ir
from workbench.passes.launch_shape import with_launch_shape


def bind_axes(function: ir.Function) -> ir.Function:
    """Replace each bound loop's variable by its GPU id, and remove the unbound loops that run once.

    Before:                                  After:
        for i in range(128):  # threadIdx.x      for threadIdx.x in range(128):
            for j in range(1):                       B[threadIdx.x, 0] = 0.0
                B[i, j] = 0.0
    """
    function = with_launch_shape(function)
    loops = [statement for statement in ir.walk(function.body) if isinstance(statement, ir.For)]
    value_of = {
        loop: ir.ZERO if _runs_once(loop) else function.id(loop.axis) if loop.axis else loop.var
        for loop in loops
    }

    def bind(statement: ir.Stmt, context: ir.Context) -> ir.Stmt | ir.Body:
        values = {loop.var: value_of[loop] for loop in context.loops}
        statement = ir.map_parts(statement, lambda root: ir.substitute(root, values))
        if isinstance(statement, ir.For) and statement.axis:
            return replace(statement, var=function.id(statement.axis))
        return statement.body if isinstance(statement, ir.For) and _runs_once(statement) else statement

    notes = []
    for loop in loops:
        if loop.axis:
            launched = function.extent(loop.axis)
            share = f", and uses {loop.stop} of the {launched} launched" if loop.stop is not launched else ""
            notes.append(f"The loop {loop.var.name!r} becomes {loop.axis}{share}.")
    notes.append(
        f"The launch has {_counted(function.grid, 'block')} of {_counted(function.block, 'thread')}."
    )
    values = {loop.var: value for loop, value in value_of.items()}
    labels = tuple((name, ir.substitute(index, values)) for name, index in function.labels)
    return replace(function, labels=labels).with_body(ir.rewrite(function.body, after=bind), *notes)


def _runs_once(loop: ir.For) -> bool:
    return loop.start is ir.ZERO and loop.stop is ir.ONE


def _counted(extents: Sequence[ir.Expr], what: str) -> str:
    """Extents in words, such as "32 x 8 threads"."""
    sides = [f"({extent})" if extent.operands else str(extent) for extent in extents]
    while len(sides) > 1 and sides[-1] == "1":
        sides.pop()
    return f"{' x '.join(sides)} {what}{'s' * (sides != ['1'])}"
