"""Common subexpression elimination: a value that is used more than once is computed once, under a name."""

from collections import Counter
from typing import TypeGuard

from workbench import ir
from workbench.errors import ProgramError

_LONG = 100  # nodes in a branch past which `where` becomes `if`, so that the branch can have names too
MAX_OPERATIONS = 100_000

Assignment = ir.Store | ir.Let


class SubexpressionEliminator:
    """Eliminates common subexpressions within each run of assignments. Indices are left alone."""

    def __init__(self) -> None:
        self.names = self.operations = 0
        self._sure: dict[ir.Expr, set[ir.Expr]] = {}

    def eliminate(self, body: ir.Body) -> ir.Body:
        """The body with Lets for repeated values. A run ends before a statement that reads its results."""
        rebuilt: list[ir.Stmt] = []
        run: list[Assignment] = []
        for statement in [part for whole in body for part in self._with_invariants_first(whole)]:
            if run and not (_is_assignment(statement) and _is_independent(statement, run)):
                rebuilt += self._stores(run)
                run = []
            if _is_assignment(statement):
                run.append(statement)
            else:
                rebuilt.append(ir.map_parts(statement, None, self.eliminate))
        return (*rebuilt, *self._stores(run)) if run else tuple(rebuilt)

    def _with_invariants_first(self, loop: ir.Stmt) -> ir.Body:
        """Loop-invariant code motion, for an unrolled loop of assignments whose values get names anyway."""
        if not isinstance(loop, ir.For) or loop.kind is not ir.LoopKind.UNROLLED:
            return (loop,)
        run = [statement for statement in loop.body if _is_assignment(statement)]
        repeats = loop.until is None and isinstance(loop.start, ir.Const) and isinstance(loop.stop, ir.Const)
        if len(run) < len(loop.body) or not repeats or int(loop.stop) - int(loop.start) < 2:  # type: ignore[call-overload]
            return (loop,)
        lets, written = {s.var for s in run if isinstance(s, ir.Let)}, ir.written_buffers(loop.body)

        def changes(node: ir.Expr) -> bool:
            return not (node.variables.isdisjoint({loop.var, *lets}) and written.isdisjoint(node.buffers))

        names: dict[ir.Expr, ir.Expr] = {}
        for root in (statement.value for statement in run):
            for node in ir.postorder(root, lambda node: is_value(node) and changes(node)):
                if node not in names and not changes(node) and node in self._surely_evaluated(root):
                    parts = [part for part in ir.postorder(node, is_value) if is_value(part)]
                    uses = Counter(operand for part in parts for operand in part.operands)
                    is_named = lets or any(uses[part] > 1 and _name_for(part) for part in parts)
                    if is_named and any(isinstance(part, ir.Apply) for part in parts):
                        names[node] = ir.Var(self._name("t"), node.dtype, role=ir.Role.TEMPORARY)
        if not names:
            return (loop,)
        inside = ir.map_expressions(
            loop.body, lambda root: ir.transform(root, lambda n: names.get(n, n), changes)
        )
        return *(ir.Let(var, value) for value, var in names.items()), ir.replace(loop, body=inside)  # type: ignore[arg-type]

    def _stores(self, stores: list[Assignment]) -> list[ir.Stmt]:
        """The assignments, after a Let for each value that they share.

        A value that only one branch of a `where` needs stays in that branch if it could fail elsewhere, as a
        load can. A `where` with a long branch becomes an If, inside which values can be named in turn.
        """
        roots = [store.value for store in stores]
        nodes = list(filter(is_value, ir.postorder_of_all(roots, is_value)))
        self.operations += len(nodes)
        if self.operations > MAX_OPERATIONS:
            reason = f"written out with its branches, it has over {MAX_OPERATIONS:,} operations"
            raise ProgramError("lower", "this kernel", reason, "inline fewer tensors, or keep a part in one")
        uses = Counter(roots + [operand for node in nodes for operand in node.operands])
        is_repeated = any(_name_for(node) for node in nodes if uses[node] > 1)
        if not is_repeated and all(root.size <= _LONG for root in roots):
            return list(stores)
        sure = set().union(*map(self._surely_evaluated, roots))

        before: list[ir.Stmt] = []
        new: dict[ir.Expr, ir.Expr] = {}
        risky: set[ir.Expr] = set()  # what only its branch may evaluate
        for node in nodes:
            operands = tuple([new.get(operand, operand) for operand in node.operands])
            value = new[node] = node if operands == node.operands else node.with_operands(operands)
            if node not in sure:
                may_fail = isinstance(node, ir.Element | ir.Checked) or any(map(_may_fail, node.operands))
                if may_fail or not risky.isdisjoint(node.operands):
                    risky.add(node)
                if node in risky or value.size <= _LONG:
                    continue
            if isinstance(value, ir.Select) and max(value.then.size, value.otherwise.size) > _LONG:
                new[node] = result = ir.Buffer(self._name("chosen"), value.dtype, (), ir.Scope.LOCAL)[()]
                branches = (
                    self.eliminate((ir.Store(result, branch),)) for branch in (value.then, value.otherwise)
                )
                before += [ir.Allocate(result.buffer), ir.If(value.condition, *branches)]
            elif uses[node] > 1 and (hint := _name_for(value)) is not None:
                new[node] = var = ir.Var(self._name(hint), value.dtype, role=ir.Role.TEMPORARY)
                before.append(ir.Let(var, value))
        return [*before, *(ir.replace(store, value=new.get(store.value, store.value)) for store in stores)]

    def _surely_evaluated(self, root: ir.Expr) -> set[ir.Expr]:
        """The values that `root` computes whichever branch each `where` in it takes."""
        if root not in self._sure:
            sure: set[ir.Expr] = set()
            pending = [root]
            while pending:
                if (node := pending.pop()) not in sure and is_value(node):
                    sure.add(node)
                    pending += node.operands[:1] if isinstance(node, ir.Select) else node.operands
                    if isinstance(node, ir.Select) and node.then.operands and node.otherwise.operands:
                        pending += self._surely_evaluated(node.then) & self._surely_evaluated(node.otherwise)
            self._sure[root] = sure
        return self._sure[root]

    def _name(self, hint: str) -> str:
        self.names += 1
        return f"{hint}{self.names}"


def is_value(node: ir.Expr) -> bool:
    """Whether a node is subject to elimination, as all are but index arithmetic that reads no memory."""
    return node.dtype is not ir.INDEX or bool(node.buffers)


def _is_assignment(statement: ir.Stmt) -> TypeGuard[Assignment]:
    """Whether it is a store, or names a float, as the update of a reducer with several parts does."""
    return isinstance(statement, ir.Store) or (isinstance(statement, ir.Let) and statement.var.dtype.is_float)


def _is_independent(statement: Assignment, run: list[Assignment]) -> bool:
    """Whether the statement's value reads nothing that the run assigns."""
    value = statement.value
    return not any(
        other.var in value.variables if isinstance(other, ir.Let) else other.target.buffer in value.buffers
        for other in run
    )


def _may_fail(index: ir.Expr) -> bool:
    """Whether it is index arithmetic with a division, check or the like, so that hoisting it is unsafe."""
    return not is_value(index) and index.nesting > 0


def _name_for(value: ir.Expr) -> str | None:
    """What to call a value, or None if a name would gain nothing. A load is named after its buffer."""
    while isinstance(value, ir.Cast):
        value = value.value
    if isinstance(value, ir.Element):
        return None if value.buffer.scope is ir.Scope.LOCAL else value.buffer.name.lower()
    return None if isinstance(value, (ir.Const, ir.Var, ir.Shuffle)) else "t"
