"""Values that statements use more than once are computed once, under a name."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from workbench.errors import ProgramError
from workbench.ir import (
    INDEX,
    Allocate,
    Body,
    Buffer,
    Cast,
    Checked,
    Const,
    Element,
    Expr,
    If,
    Let,
    Role,
    Scope,
    Select,
    Shuffle,
    Stmt,
    Store,
    Var,
    map_parts,
    postorder,
)

_LONG = 100  # nodes in a branch past which `where` becomes `if`, so that the branch can have names too
MAX_OPERATIONS = 100_000


class CommonValues:
    def __init__(self) -> None:
        self.names = self.operations = 0
        self._sure: dict[Expr, set[Expr]] = {}

    def named(self, body: Body) -> Body:
        rebuilt: list[Stmt] = []
        for run in _runs(body):
            rebuilt += self._stores(run) if isinstance(run, list) else [map_parts(run, None, self.named)]
        return tuple(rebuilt)

    def _stores(self, stores: list[Store]) -> list[Stmt]:
        roots = [store.value for store in stores]
        nodes = list(dict.fromkeys(node for root in roots for node in postorder(root, is_value)))
        nodes = [node for node in nodes if is_value(node)]
        uses = Counter([*roots, *(operand for node in nodes for operand in node.operands)])
        self.operations += len(nodes)
        if self.operations > MAX_OPERATIONS:
            reason = f"written out with its branches, it has over {MAX_OPERATIONS:,} operations"
            raise ProgramError("lower", "this kernel", reason, "inline fewer tensors, or keep a part in one")
        if all(uses[node] == 1 for node in nodes) and all(root.size <= _LONG for root in roots):
            return list(stores)
        sure = set().union(*map(self._surely_evaluated, roots))

        before: list[Stmt] = []
        new: dict[Expr, Expr] = {}
        risky: set[Expr] = set()  # what only its branch may evaluate
        for node in nodes:
            operands = tuple([new.get(operand, operand) for operand in node.operands])
            value = new[node] = node if operands == node.operands else node.with_operands(operands)
            if node not in sure:
                may_fail = isinstance(node, Element | Checked) or any(map(_may_fail, node.operands))
                if may_fail or not risky.isdisjoint(node.operands):
                    risky.add(node)
                if node in risky or value.size <= _LONG:
                    continue
            if isinstance(value, Select) and max(value.then.size, value.otherwise.size) > _LONG:
                new[node] = result = Buffer(self._name("chosen"), value.dtype, (), Scope.LOCAL)[()]
                branches = (self.named((Store(result, branch),)) for branch in (value.then, value.otherwise))
                before += [Allocate(result.buffer), If(value.condition, *branches)]
            elif uses[node] > 1 and not _is_trivial(value):
                new[node] = var = Var(self._name(_hint(value)), value.dtype, role=Role.TEMPORARY)
                before.append(Let(var, value))
        return [*before, *(Store(store.target, new.get(store.value, store.value)) for store in stores)]

    def _surely_evaluated(self, root: Expr) -> set[Expr]:
        """A branch that is not taken must not read memory, so only what both branches need is sure."""
        if root not in self._sure:
            found: set[Expr] = set()
            pending = [root]
            while pending:
                if (node := pending.pop()) not in found and is_value(node):
                    found.add(node)
                    pending += node.operands[:1] if isinstance(node, Select) else node.operands
                    if isinstance(node, Select) and node.then.operands and node.otherwise.operands:
                        pending += self._surely_evaluated(node.then) & self._surely_evaluated(node.otherwise)
            self._sure[root] = found
        return self._sure[root]

    def _name(self, hint: str) -> str:
        self.names += 1
        return f"{hint}{self.names}"


def is_value(node: Expr) -> bool:
    """Whether it is anything but plain index arithmetic."""
    return node.dtype is not INDEX or bool(node.buffers)


def _runs(body: Body) -> Iterator[Stmt | list[Store]]:
    """The statements, with neighbouring stores together as long as none reads what another writes."""
    run: list[Store] = []
    for each in body:
        if run and not (
            isinstance(each, Store) and all(s.target.buffer not in each.value.buffers for s in run)
        ):
            yield run
            run = []
        if isinstance(each, Store):
            run.append(each)
        else:
            yield each
    if run:
        yield run


def _may_fail(index: Expr) -> bool:
    return not is_value(index) and index.nesting > 0


def _is_trivial(value: Expr) -> bool:
    while isinstance(value, Cast):
        value = value.value
    is_register = isinstance(value, Element) and value.buffer.scope is Scope.LOCAL
    return is_register or isinstance(value, Const | Var | Shuffle)


def _hint(value: Expr) -> str:
    while isinstance(value, Cast):
        value = value.value
    return value.buffer.name.lower() if isinstance(value, Element) else "t"
