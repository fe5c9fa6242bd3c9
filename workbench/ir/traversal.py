"""Looking through statements without changing them."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple, TypeVar

from workbench.ir.dag import postorder
from workbench.ir.expressions import Buffer, Expr, Scope
from workbench.ir.interning import cached
from workbench.ir.statements import Allocate, Body, Cooperative, For, If, Stmt

Kind = TypeVar("Kind", bound=Stmt)


class Context(NamedTuple):
    """The statements that enclose a statement, and the conditions under which it runs."""

    path: tuple[Stmt, ...] = ()  # the statements around it, outermost first
    guards: tuple[Expr, ...] = ()  # the conditions of those that are Ifs and have it in their `then`

    def inside(self, statement: Stmt, field: str) -> Context:
        """The context of one of the statement's bodies, which goes by the name of its field."""
        path, guards = self
        if field == "then" and isinstance(statement, If):
            guards += (statement.condition,)
        return tuple.__new__(Context, ((*path, statement), guards))  # half the cost of Context(...)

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


def walk(body: Body) -> Body:
    """Every statement, each before those inside it."""
    return _walk(tuple(body))


@partial(cached, kept=64)  # one pass after another looks through the same body
def _walk(body: Body) -> Body:
    found: list[Stmt] = []
    pending = [*body[::-1]]
    while pending:
        found.append(statement := pending.pop())
        if statement.body_fields:
            for name in statement.body_fields[::-1]:
                pending += getattr(statement, name)[::-1]
    return tuple(found)


def find_all(body: Body, kind: type[Kind]) -> list[Kind]:
    """The statements of one class, at any depth."""
    return [statement for statement in _walk(tuple(body)) if isinstance(statement, kind)]


def walk_with_context(body: Body, context: Context = TOP_LEVEL) -> list[tuple[Stmt, Context]]:
    """Like `walk`, but pairs each statement with its context."""
    placed = []
    for statement in body:
        placed.append((statement, context))
        for name in statement.body_fields:
            if inner := getattr(statement, name):
                placed += walk_with_context(inner, context.inside(statement, name))
    return placed


def expressions(statement: Stmt) -> list[Expr]:
    """The statement's own expressions, with store targets and without those of its bodies."""
    return _expressions_of((statement,))


def all_expressions(body: Body) -> list[Expr]:
    """The expressions of every statement in a body, at any depth."""
    return _expressions_of(walk(body))


def _expressions_of(statements: Body) -> list[Expr]:
    roots: list[Expr] = []
    for statement in statements:
        for name in statement.expression_fields:
            if type(value := getattr(statement, name)) is tuple:
                roots += value
            elif value is not None:
                roots.append(value)
    return roots


def all_nodes(body: Body) -> list[Expr]:
    """Every expression and subexpression in a body, operands first."""
    return [node for root in all_expressions(body) for node in postorder(root)]


def allocations(body: Body, scope: Scope) -> list[Buffer]:
    """The distinct buffers of one scope that a body declares."""
    declared = [allocate.buffer for allocate in find_all(body, Allocate) if allocate.buffer.scope is scope]
    return list(dict.fromkeys(declared))
