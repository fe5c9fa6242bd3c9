"""name_temporaries: what is used twice is computed once, under a name."""

from __future__ import annotations

from collections import Counter
from itertools import groupby

from workbench.arith import Linear, bounds, linear, simple_form
from workbench.errors import ProgramError
from workbench.frontend import fresh_name
from workbench.ir import (
    INDEX,
    Allocate,
    Apply,
    Body,
    Buffer,
    Cast,
    Checked,
    Const,
    Element,
    Expr,
    Function,
    If,
    Let,
    Role,
    Scope,
    Select,
    Shuffle,
    Stmt,
    Store,
    Var,
    const,
    expressions,
    map_expressions,
    map_parts,
    postorder,
    transform,
    walk,
)

_LONG_BRANCH = (
    100  # nodes in a `where` past which it becomes an `if`, so that its branches can have names too
)
MAX_TEMPORARIES = 50_000


def name_temporaries(function: Function) -> Function:
    """Name the thread's position after the user's axes, and values that are used more than once.

    Before:                                            After:
        Y[256*blockIdx.x + threadIdx.x] = ...              i = 256*blockIdx.x + threadIdx.x
            X[256*blockIdx.x + threadIdx.x] ** 2           x = X[i]
                                                           Y[i] = x * x
    """
    positions, body = _name_positions(function)
    notes = [f"`{each.value}` is called {each.var.name}." for each in positions]
    return function.with_body((*positions, *_Values().named(body)), *notes)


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
    def is_open(node: Expr) -> bool:
        return node.dtype is not INDEX or bool(node.buffers)

    roots = [root for statement in walk(function.body) for root in expressions(statement)]
    indices = Counter(
        node for root in roots for node in postorder(root, is_open) if not is_open(node) and node.operands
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
        function.body, lambda root: transform(root, lambda n: renamed.get(n, n), is_open)
    )


class _Values:
    def __init__(self) -> None:
        self.count = 0

    def named(self, body: Body) -> Body:
        rebuilt: list[Stmt] = []
        for are_stores, run in groupby(body, lambda statement: isinstance(statement, Store)):
            if are_stores:
                rebuilt += self._stores([each for each in run if isinstance(each, Store)])
            else:
                rebuilt += [map_parts(each, None, self.named) for each in run]
        return tuple(rebuilt)

    def _stores(self, stores: list[Store]) -> list[Stmt]:
        def is_value(node: Expr) -> bool:
            return node.dtype is not INDEX or bool(node.buffers)

        changed = {store.target.buffer for store in stores[:-1]}
        nodes = list(dict.fromkeys(node for store in stores for node in postorder(store.value, is_value)))
        uses = Counter(
            [*(store.value for store in stores), *(o for n in nodes if is_value(n) for o in n.operands)]
        )
        always = self._always_evaluated([store.value for store in stores])

        before: list[Stmt] = []
        new: dict[Expr, Expr] = {}
        for node in nodes:
            operands = tuple([new.get(operand, operand) for operand in node.operands])
            value = new[node] = node if operands == node.operands else node.with_operands(operands)
            if not is_value(node) or not changed.isdisjoint(node.buffers) or node not in always:
                continue
            if isinstance(value, Select) and max(value.then.size, value.otherwise.size) > _LONG_BRANCH:
                new[node] = result = Buffer(self._name("chosen"), value.dtype, (), Scope.LOCAL)[()]
                branches = (self.named((Store(result, branch),)) for branch in (value.then, value.otherwise))
                before += [Allocate(result.buffer), If(value.condition, *branches)]
            elif uses[node] > 1 and not _is_trivial(value):
                var = Var(self._name(_hint(value)), value.dtype, role=Role.TEMPORARY)
                before.append(Let(var, value))
                new[node] = var
        return [*before, *(Store(store.target, new[store.value]) for store in stores)]

    @staticmethod
    def _always_evaluated(roots: list[Expr]) -> set[Expr]:
        """A branch that is not taken must not read memory, so its parts cannot be computed ahead."""
        found: set[Expr] = set()
        pending = list(roots)
        while pending:
            if (node := pending.pop()) not in found:
                found.add(node)
                pending += node.operands[:1] if isinstance(node, Select) else node.operands
        return found

    def _name(self, hint: str) -> str:
        self.count += 1
        if self.count > MAX_TEMPORARIES:
            reason = f"its statements would need over {MAX_TEMPORARIES} temporaries"
            raise ProgramError("lower", "this kernel", reason, "inline fewer tensors")
        return f"{hint}{self.count}"


def _is_trivial(value: Expr) -> bool:
    while isinstance(value, Cast):
        value = value.value
    is_register = isinstance(value, Element) and value.buffer.scope is Scope.LOCAL
    return is_register or isinstance(value, Const | Var | Shuffle)


def _hint(value: Expr) -> str:
    while isinstance(value, Cast):
        value = value.value
    return value.buffer.name.lower() if isinstance(value, Element) else "t"
