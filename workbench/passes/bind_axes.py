"""The pass that turns the variables of bound loops into block and thread ids."""

from collections.abc import Sequence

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
    everywhere: dict[ir.Var, ir.Expr] = {}

    def bound(body: ir.Body, values: dict[ir.Var, ir.Expr]) -> ir.Body:
        """The body with `values` in place of the variables of the loops around it."""
        rebuilt: list[ir.Stmt] = []
        put_in = ir.substitution(values)
        for statement in body:
            if not isinstance(statement, ir.For):
                rebuilt.append(ir.map_parts(statement, put_in, lambda inner: bound(inner, values)))
                continue
            loop = ir.map_parts(statement, put_in)
            var = function.id(loop.axis) if loop.axis else loop.var
            everywhere[loop.var] = value = ir.ZERO if _runs_once(loop) else var
            if loop.axis:
                share = "" if loop.stop is var.stop else f", and uses {loop.stop} of the {var.stop} launched"
                notes.append(f"The loop {loop.var.name!r} becomes {loop.axis}{share}.")
            inside = bound(loop.body, values | {loop.var: value})
            is_dropped = _runs_once(loop) and not loop.axis
            rebuilt += inside if is_dropped else (ir.replace(loop, var=var, body=inside),)
        return tuple(rebuilt)

    body = bound(function.body, {})
    in_ids = ir.substitution(everywhere)
    labels = tuple([(name, in_ids(index)) for name, index in function.labels])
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
