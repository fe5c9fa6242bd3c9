"""Guarding a body while some of the statements in it stay free."""

from __future__ import annotations

from collections.abc import Callable

from workbench.ir import Allocate, Body, Expr, Let, Select, Stmt, bodies, const, guarded, map_parts, walk


def guard_around(
    condition: Expr, body: Body, is_free: Callable[[Stmt], bool], freed: Callable[[Stmt], Body]
) -> Body:
    """`if condition: body`, in pieces, so that all threads run the free statements, as `freed` has them."""
    if not any(map(is_free, walk(body))):
        return guarded(condition, body)
    rebuilt: list[Stmt] = []
    piece: list[Stmt] = []
    for statement in body:
        if is_free(statement):
            outside = freed(statement)
        elif isinstance(statement, Allocate):  # later pieces must see what is declared
            outside = (statement,)
        elif isinstance(statement, Let):
            outside = (
                Let(statement.var, Select(condition, statement.value, const(0, statement.value.dtype))),
            )
        elif any(is_free(each) for inner in bodies(statement) for each in walk(inner)):
            outside = (
                map_parts(statement, None, lambda inner: guard_around(condition, inner, is_free, freed)),
            )
        else:
            piece.append(statement)
            continue
        rebuilt += guarded(condition, tuple(piece)) + outside
        piece = []
    return (*rebuilt, *guarded(condition, tuple(piece)))
