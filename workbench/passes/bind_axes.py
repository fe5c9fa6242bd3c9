"""The pass that turns the variables of bound loops into block and thread ids."""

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
    notes = []
    values_inside: dict[ir.Stmt, dict[ir.Var, ir.Expr]] = {}  # of the loop variables in a statement's bodies

    def bind(statement: ir.Stmt, context: ir.Context) -> ir.Stmt:
        values = values_inside[context.path[-1]] if context.path else {}
        if values:
            statement = ir.map_parts(statement, lambda root: ir.substitute(root, values))
        if isinstance(statement, ir.For):
            var, stop = function.id(statement.axis) if statement.axis else statement.var, statement.stop
            values = values | {statement.var: ir.ZERO if _runs_once(statement) else var}
            if statement.axis:
                share = f", and uses {stop} of the {var.stop} launched" if stop is not var.stop else ""
                notes.append(f"The loop {statement.var.name!r} becomes {statement.axis}{share}.")
                statement = replace(statement, var=var)
        values_inside[statement] = values
        return statement

    def drop_unit_loop(statement: ir.Stmt, _: ir.Context) -> ir.Stmt | ir.Body:
        if isinstance(statement, ir.For) and not statement.axis and _runs_once(statement):
            return statement.body
        return statement

    body = ir.rewrite(function.body, before=bind, after=drop_unit_loop)
    everywhere = {var: value for values in values_inside.values() for var, value in values.items()}
    labels = tuple((name, ir.substitute(index, everywhere)) for name, index in function.labels)
    launch = f"The launch has {_counted(function.grid, 'block')} of {_counted(function.block, 'thread')}."
    return function.with_body(body, *notes, launch, labels=labels)


def _runs_once(loop: ir.For) -> bool:
    return loop.start is ir.ZERO and loop.stop is ir.ONE and loop.until is None


def _counted(extents: Sequence[ir.Expr], what: str) -> str:
    """Extents in words, such as "32 x 8 threads"."""
    sides = [f"({extent})" if extent.operands else str(extent) for extent in extents]
    while len(sides) > 1 and sides[-1] == "1":
        sides.pop()
    return f"{' x '.join(sides)} {what}{'s' * (sides != ['1'])}"
