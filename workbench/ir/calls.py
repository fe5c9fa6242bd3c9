"""Inlining: replacing each call with the body of its definition."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from workbench.errors import ProgramError
from workbench.ir.dag import postorder, transform
from workbench.ir.expressions import Call, Expr, Var
from workbench.ir.function import Definition
from workbench.ir.rewriting import map_parts, map_statements, substitute
from workbench.ir.statements import Body, Invoke, Stmt

MAX_EXPANSIONS = 20_000


def _arguments(call: Call, definition: Definition) -> dict[Var, Expr]:
    """The argument that a call gives for each parameter."""
    by_position = len(call.args) - len(call.keywords)
    rest = {param.name: param for param in definition.params[by_position:]}
    if len(call.args) != len(definition.params) or set(call.keywords) != set(rest):
        reason = f"it is defined as {call.name}({', '.join(param.name for param in definition.params)})"
        raise ProgramError("replace", f"the call {call}", reason, "give each argument once")
    return dict(zip([*definition.params[:by_position], *(rest[name] for name in call.keywords)], call.args))


def expand_calls(
    body: Body,
    definitions: Mapping[str, Definition],
    tidy: Callable[[Expr], Expr] = lambda argument: argument,
) -> Body:
    """Replace every call that has a definition, also those in arguments and in the definitions themselves.

    Arguments are substituted simultaneously, after `tidy`, so that equal calls are expanded only once.
    """
    expanded: dict[Expr, Expr] = {}
    any_values = any(isinstance(definition.body, Expr) for definition in definitions.values())

    def is_defined(node: Expr) -> bool:
        return isinstance(node, Call) and node.name in definitions

    def put_in(root: Expr) -> Expr:
        return transform(root, lambda node: expanded.get(node, node), lambda node: not is_defined(node))

    def waiting(*roots: Expr) -> list[Expr]:
        nodes = (node for root in roots for node in postorder(root, lambda node: not is_defined(node)))
        return [node for node in nodes if is_defined(node) and node not in expanded]

    def in_expression(root: Expr) -> Expr:
        pending = waiting(root)  # a stack of its own, as a chain of calls can be thousands long
        while pending:
            call = pending[-1]
            assert isinstance(call, Call)
            definition = definitions[call.name]
            if len(expanded) + len(pending) > MAX_EXPANSIONS or not isinstance(definition.body, Expr):
                reason = f"it stands for statements, for itself, or for over {MAX_EXPANSIONS} further calls"
                raise ProgramError("replace", f"the call of {call.name!r}", reason, "inline fewer tensors")
            if not (needed := waiting(*call.args)):
                values = {param: tidy(put_in(value)) for param, value in _arguments(call, definition).items()}
                instance = substitute(definition.body, values)
                if not (needed := waiting(instance)):
                    expanded[pending.pop()] = put_in(instance)
            pending += needed
        return put_in(root)

    def in_statement(statement: Stmt, callers: tuple[str, ...] = ()) -> Stmt | Body:
        if not isinstance(statement, Invoke) or statement.call.name not in definitions:
            return map_parts(statement, in_expression) if any_values else statement
        call = statement.call
        definition = definitions[call.name]
        if isinstance(definition.body, Expr) or call.name in callers:
            reason, fix = "it stands for a value, or for itself", "define it as a tuple of statements"
            raise ProgramError("replace", f"the statement {call}", reason, fix)
        instance = substitute(definition.body, _arguments(call, definition))
        return map_statements(instance, lambda inner: in_statement(inner, (*callers, call.name)))

    return map_statements(body, in_statement)
