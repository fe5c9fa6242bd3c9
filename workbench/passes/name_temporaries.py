"""name_temporaries: what is used twice is computed once, under a name."""

from __future__ import annotations

from collections import Counter

from workbench.arith import Linear, bounds, linear, simple_form
from workbench.frontend import fresh_name
from workbench.ir import (
    INDEX,
    Apply,
    Body,
    Checked,
    Const,
    Expr,
    Function,
    Let,
    Role,
    Var,
    const,
    expressions,
    map_expressions,
    postorder,
    transform,
    walk,
)
from workbench.passes.common_subexpressions import CommonValues, is_value


def name_temporaries(function: Function) -> Function:
    """Name the thread's position after the user's axes, and values that are used more than once.

    Before:                                            After:
        Y[256*blockIdx.x + threadIdx.x] = ...              i = 256*blockIdx.x + threadIdx.x
            X[256*blockIdx.x + threadIdx.x] ** 2           x = X[i]
                                                           Y[i] = x * x
    """
    positions, body = _name_positions(function)
    notes = [f"`{each.value}` is called {each.var.name}." for each in positions]
    return function.with_body((*positions, *CommonValues().named(body)), *notes)


def _is_position(atom: Expr) -> bool:
    """Whether it depends on nothing but which thread this is, and can be computed anywhere."""
    roles = {var.role for var in atom.variables}
    if atom.buffers or Role.GPU not in roles or not roles <= {Role.GPU, Role.SIZE}:
        return False
    risky = (
        n for n in postorder(atom) if isinstance(n, Checked) or getattr(n, "op", "") in ("floordiv", "mod")
    )
    return all(isinstance(node, Apply) and isinstance(node.args[1], Const) for node in risky)


def _name_positions(function: Function) -> tuple[list[Let], Body]:
    roots = [root for statement in walk(function.body) for root in expressions(statement)]
    indices = Counter(
        node for root in roots for node in postorder(root, is_value) if not is_value(node) and node.operands
    )
    forms = {index: linear(index) for index in indices}
    lets: list[Let] = []

    def name(wanted: str, part: Linear, least_uses: int) -> None:
        if len(part.terms) < 2 and not any(atom.nesting for atom in part.terms):
            return
        lead, scale = next(iter(part.terms.items()))
        users = {}
        for index, form in forms.items():
            times = form.terms.get(lead, 0) // scale
            if times and all(form.terms.get(atom) == times * k for atom, k in part.terms.items()):
                users[index] = times
        if sum(indices[index] for index in users) >= least_uses:
            low, high = bounds(part.expr())
            start, stop = (const(end) if isinstance(end, int) else None for end in (low, high + 1))
            var = Var(
                fresh_name(wanted, [each.var.name for each in lets]), INDEX, start, stop, Role.TEMPORARY
            )
            lets.append(Let(var, part.expr()))
            for index, times in users.items():
                forms[index] = forms[index].plus(part, -times).plus(Linear({var: 1}), times)

    for label, value in function.labels:
        form = simple_form(value)
        part = form.only(_is_position)
        name(label if part.terms == form.terms else f"{label}0", part, 1 if len(part.terms) > 1 else 2)
    for index in indices:
        if len((part := forms[index].only(_is_position)).terms) > 1:
            name("offset", part, 2)

    renamed = {index: form.expr() for index, form in forms.items() if form != linear(index)}
    if not renamed:
        return lets, function.body
    return lets, map_expressions(
        function.body, lambda root: transform(root, lambda n: renamed.get(n, n), is_value)
    )
