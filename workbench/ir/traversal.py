"""Looking through statements without changing them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from workbench.ir.dag import postorder
from workbench.ir.expressions import Buffer, Expr, Scope
from workbench.ir.statements import Allocate, Body, Cooperative, For, If, Stmt


class Context(NamedTuple):
    """The statements that enclose a statement, and the conditions under which it runs."""

    path: tuple[Stmt, ...] = ()  # the statements around it, outermost first
    guards: tuple[Expr, ...] = ()  # the conditions of those that are Ifs and have it in their `then`

    def inside(self, statement: Stmt, field: str) -> Context:
        """The context of one of the statement's bodies, which goes by the name of its field."""
        guard = (statement.condition,) if field == "then" and isinstance(statement, If) else ()
        return Context((*self.path, statement), self.guards + guard)

    @property
    def is_in_else(self) -> bool:
        return len(self.guards) < sum(isinstance(outer, If) for outer in self.path)

    @property
    def loops(self) -> list[For]:
        return [outer for outer in self.path if isinstance(outer, For)]

    @property
    def cooperatives(self) -> list[Cooperative]:
        return [outer for outer in self.path if isinstance(outer, Cooperative)]

    @property
    def bound_loops(self) -> dict[str, For]:
        """For each GPU axis, the innermost enclosing loop bound to it, unless a Cooperative lies between."""
        loops: dict[str, For] = {}
        for outer in self.path:
            if isinstance(outer, Cooperative):
                loops = {axis: loop for axis, loop in loops.items() if axis not in outer.axes}
            elif isinstance(outer, For) and outer.axis:
                loops[outer.axis] = outer
        return loops


TOP_LEVEL = Context()


def bodies(statement: Stmt) -> list[Body]:
    """The bodies directly inside a statement."""
    return [getattr(statement, name) for name in statement.body_fields]


def walk(body: Body) -> Iterator[Stmt]:
    """Every statement, each before those inside it."""
    pending = list(reversed(body))
    while pending:
        statement = pending.pop()
        yield statement
        for name in statement.body_fields[::-1]:
            pending += getattr(statement, name)[::-1]


def walk_with_context(body: Body, context: Context = TOP_LEVEL) -> list[tuple[Stmt, Context]]:
    """Like `walk`, but pairs each statement with its context."""
    placed = []
    for statement in body:
        placed.append((statement, context))
        for name in statement.body_fields:
            placed += walk_with_context(getattr(statement, name), context.inside(statement, name))
    return placed


def expressions(statement: Stmt) -> list[Expr]:
    """The statement's own expressions, with store targets and without those of its bodies."""
    roots: list[Expr] = []
    for name in statement.expression_fields:
        value = getattr(statement, name)
        if value is not None:
            roots += value if type(value) is tuple else (value,)
    return roots


def all_expressions(body: Body) -> list[Expr]:
    """The expressions of every statement in a body, at any depth."""
    return [root for statement in walk(body) for root in expressions(statement)]


def all_nodes(body: Body) -> list[Expr]:
    """Every expression and subexpression in a body, operands first."""
    return [node for root in all_expressions(body) for node in postorder(root)]


def allocations(body: Body, scope: Scope) -> list[Buffer]:
    """The distinct buffers of one scope that a body declares."""
    declared = (statement.buffer for statement in walk(body) if isinstance(statement, Allocate))
    return list(dict.fromkeys(buffer for buffer in declared if buffer.scope is scope))
