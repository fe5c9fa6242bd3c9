"""The rewrite engine. A pass gives it rules, and mentions only the nodes that it changes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple, TypeVar

from workbench.errors import ProgramError
from workbench.ir.dag import transform
from workbench.ir.expressions import Buffer, Element, Expr, Operand, Var, const
from workbench.ir.function import Function
from workbench.ir.records import replace, with_fields
from workbench.ir.statements import Body, Stmt, as_body
from workbench.ir.traversal import TOP_LEVEL, Context

Tree = TypeVar("Tree", Function, Body, Expr)
Statement = TypeVar("Statement", bound=Stmt)
StatementRule = Callable[[Stmt, Context], Stmt | Body]


def rewrite(
    tree: Tree,
    rule: Callable[[Any], Any] | None = None,
    *,
    before: StatementRule | None = None,
    after: StatementRule | None = None,
) -> Tree:
    """Rebuild a function, a body or an expression. Each rule returns the node that it got, or a replacement.

    rule(node): sees every expression and statement, children first.
    before(statement, context): sees a statement before the statements inside it.
    after(statement, context): sees a statement after them.

    A statement may be replaced by a tuple of any number. Those that `before` gives are rewritten in turn,
    but it does not see the replaced statement again among them. Only `rule` sees a function's definitions.
    """
    if isinstance(tree, Function):
        definitions = tuple(replace(d, body=rewrite(d.body, rule)) for d in tree.definitions if rule)  # type: ignore[type-var]
        body = rewrite(tree.body, rule, before=before, after=after)
        return replace(tree, body=body, definitions=definitions or tree.definitions)

    rules = _Rules(rule, before, after)
    return (
        transform(tree, rules.on_node) if isinstance(tree, Expr) else rules.rebuild(as_body(tree), TOP_LEVEL)
    )


class _Rules(NamedTuple):
    """The rules of one `rewrite`."""

    rule: Callable[[Any], Any] | None
    before: StatementRule | None
    after: StatementRule | None

    def on_node(self, node: Any) -> Any:
        return _checked(node, self.rule(node)) if self.rule else node

    def on_statement(self, statement: Stmt) -> Body:
        return self.on_node(map_parts(statement, lambda root: transform(root, self.on_node)))

    def rebuild(self, body: Body, context: Context, replaced_above: Body = ()) -> Body:
        rule, before, after = self
        rebuilt: list[Stmt] = []
        for statement in body:
            replaced = replaced_above
            changed = before(statement, context) if before and statement not in replaced else statement
            if changed is not statement:
                replaced += (statement,)
                if not isinstance(changed, Stmt):
                    rebuilt += self.rebuild(_checked(statement, changed), context, replaced)
                    continue
                statement = changed
            if statement.body_fields:
                changes = {}
                for name in statement.body_fields:
                    old = getattr(statement, name)
                    if old and (new := self.rebuild(old, context.inside(statement, name), replaced)) != old:
                        changes[name] = new
                if changes:
                    statement = with_fields(statement, changes)
            for result in self.on_statement(statement) if rule else (statement,):
                if not after or (changed := after(result, context)) is result:
                    rebuilt.append(result)
                else:
                    rebuilt += _checked(result, changed)
        return tuple(rebuilt)


def _checked(node: Expr | Stmt, result: Any) -> Any:
    """Check that a rule returned an expression for an expression, or statements for a statement."""
    if not isinstance(result, Expr if isinstance(node, Expr) else (Stmt, tuple, list)):
        fix = "return the node itself where the rule does not apply, and ir.const(...) for a number"
        raise ProgramError("rewrite", f"`{str(node).splitlines()[0]}`", f"the rule gave {result!r}", fix)
    return result if isinstance(result, Expr) else as_body(result)


def map_parts(
    statement: Statement,
    on_expr: Callable[[Expr], Expr] | None = None,
    on_body: Callable[[Body], Body] | None = None,
) -> Statement:
    """The statement with its own expressions and bodies passed through these functions, one level deep."""
    changes: dict[str, Any] = {}
    if on_expr:
        for name in statement.expression_fields:
            if (old := getattr(statement, name)) is not None:
                new = tuple(map(on_expr, old)) if type(old) is tuple else on_expr(old)
                if new != old:
                    changes[name] = new
    if on_body:
        for name in statement.body_fields:
            if (inner := on_body(old := getattr(statement, name))) != old:
                changes[name] = inner
    return with_fields(statement, changes) if changes else statement


def map_statements(body: Body, rule: Callable[[Stmt], Stmt | Body]) -> Body:
    """`rewrite` with a rule for statements alone that needs no context."""
    return _map_statements(rule, as_body(body))


def _map_statements(rule: Callable[[Stmt], Stmt | Body], body: Body) -> Body:
    rebuilt: list[Stmt] = []
    for statement in body:
        if statement.body_fields:
            statement = map_parts(statement, None, partial(_map_statements, rule))
        if (changed := rule(statement)) is statement:
            rebuilt.append(statement)
        else:
            rebuilt += _checked(statement, changed)
    return tuple(rebuilt)


def map_expressions(body: Body, change: Callable[[Expr], Expr]) -> Body:
    """Pass each whole expression in a body through `change`."""
    return tuple(map(map_parts, body, repeat(change), repeat(partial(map_expressions, change=change))))


def map_elements(body: Body, change: Callable[[Element], Expr], only: Iterable[Buffer] | None = None) -> Body:
    """Pass each load and store target through `change`, or those of the buffers in `only`."""
    wanted = None if only is None else frozenset(only)

    def holds_one(node: Expr) -> frozenset[Buffer]:
        return node.buffers if wanted is None else node.buffers & wanted

    def rule(node: Expr) -> Expr:
        if isinstance(node, Element) and (wanted is None or node.buffer in wanted):
            return change(node)
        return node

    new: dict[Expr, Expr] = {}
    return map_expressions(body, lambda root: transform(root, rule, holds_one, new) if root.buffers else root)


def replace_expressions(body: Body, new: Mapping[Expr, Expr]) -> Body:
    """Replace each outermost expression that is a key of `new`."""
    known = dict(new)
    return map_expressions(body, lambda root: transform(root, None, None, known)) if new else body


def substitute(tree: Tree, values: Mapping[Var, Operand]) -> Tree:
    """Replace variables, all at once, so that swapping two of them works."""
    if isinstance(tree, Expr):
        return tree if tree.variables.isdisjoint(values) else substitution(values)(tree)
    if all(var is value for var, value in values.items()):
        return tree
    if isinstance(tree, Function):
        return tree.with_body(map_expressions(tree.body, substitution(values)))
    return map_expressions(tree, substitution(values))


def substitution(values: Mapping[Var, Operand]) -> Callable[[Expr], Expr]:
    """`substitute` as a function of one expression. It rebuilds a part that several of them share once."""
    new: dict[Expr, Expr] = {}
    for var, value in values.items():
        if var is not value:
            new[var] = value if isinstance(value, Expr) else const(value, var.dtype)
    lacks = frozenset(new).isdisjoint

    def change(root: Expr) -> Expr:
        if lacks(root.variables):
            return root
        return transform(root, None, lambda node: not lacks(node.variables), new)

    return change
