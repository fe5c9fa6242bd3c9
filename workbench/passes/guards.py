"""Guarding a body with a condition, except for statements, such as barriers, that all threads must run."""

from collections.abc import Callable
from functools import partial

from workbench import ir


def guard_around(
    condition: ir.Expr,
    body: ir.Body,
    is_exempt: Callable[[ir.Stmt], bool],
    unguarded: Callable[[ir.Stmt], ir.Body],
) -> ir.Body:
    """`if condition: body`, split around each exempt statement, which becomes `unguarded(statement)`."""
    if not any(map(is_exempt, ir.walk(body))):
        return ir.guarded(condition, body)
    inside = partial(guard_around, condition, is_exempt=is_exempt, unguarded=unguarded)
    rebuilt: list[ir.Stmt] = []
    piece: list[ir.Stmt] = []
    for statement in body:
        if is_exempt(statement):
            outside = unguarded(statement)
        elif isinstance(statement, ir.Allocate):  # later pieces must see what is declared
            outside = (statement,)
        elif isinstance(statement, ir.Let):
            value = ir.Select(condition, statement.value, ir.const(0, statement.value.dtype))
            outside = (ir.Let(statement.var, value),)
        elif any(map(is_exempt, ir.walk((statement,)))):
            outside = (ir.map_parts(statement, None, inside),)
        else:
            piece.append(statement)
            continue
        rebuilt += ir.guarded(condition, tuple(piece)) + outside
        piece = []
    return (*rebuilt, *ir.guarded(condition, tuple(piece)))
