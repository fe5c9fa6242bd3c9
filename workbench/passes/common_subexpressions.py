"""Common subexpression elimination: a value that is used more than once is computed once, under a name."""

from collections import Counter

from workbench import ir
from workbench.errors import ProgramError

_LONG = 100  # nodes in a branch past which `where` becomes `if`, so that the branch can have names too
MAX_OPERATIONS = 100_000


class SubexpressionEliminator:
    """Eliminates common subexpressions within each run of neighbouring stores. Indices are left alone."""

    def __init__(self) -> None:
        self.names = self.operations = 0
        self._sure: dict[ir.Expr, set[ir.Expr]] = {}

    def eliminate(self, body: ir.Body) -> ir.Body:
        """The body with Lets for repeated values. A run ends before a store that reads the run's results."""
        rebuilt: list[ir.Stmt] = []
        run: list[ir.Store] = []
        for statement in body:
            written = {store.target.buffer for store in run}
            if run and not (isinstance(statement, ir.Store) and written.isdisjoint(statement.value.buffers)):
                rebuilt += self._stores(run)
                run = []
            if isinstance(statement, ir.Store):
                run.append(statement)
            else:
                rebuilt.append(ir.map_parts(statement, None, self.eliminate))
        return (*rebuilt, *self._stores(run)) if run else tuple(rebuilt)

    def _stores(self, stores: list[ir.Store]) -> list[ir.Stmt]:
        """The stores, after a Let for each value that they share.

        A value that only one branch of a `where` needs stays in that branch if it could fail elsewhere, as a
        load can. A `where` with a long branch becomes an If, inside which values can be named in turn.
        """
        roots = [store.value for store in stores]
        nodes = list(dict.fromkeys(node for root in roots for node in ir.postorder(root, is_value)))
        nodes = [node for node in nodes if is_value(node)]
        uses = Counter([*roots, *(operand for node in nodes for operand in node.operands)])
        self.operations += len(nodes)
        if self.operations > MAX_OPERATIONS:
            reason = f"written out with its branches, it has over {MAX_OPERATIONS:,} operations"
            raise ProgramError("lower", "this kernel", reason, "inline fewer tensors, or keep a part in one")
        if all(uses[node] == 1 for node in nodes) and all(root.size <= _LONG for root in roots):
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
        return [*before, *(ir.Store(store.target, new.get(store.value, store.value)) for store in stores)]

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


def _may_fail(index: ir.Expr) -> bool:
    """Whether it is index arithmetic with a division, check or the like, so that hoisting it is unsafe."""
    return not is_value(index) and index.nesting > 0


def _name_for(value: ir.Expr) -> str | None:
    """What to call a value, or None if a name would gain nothing. A load is named after its buffer."""
    while isinstance(value, ir.Cast):
        value = value.value
    if isinstance(value, ir.Element):
        return None if value.buffer.scope is ir.Scope.LOCAL else value.buffer.name.lower()
    return None if isinstance(value, ir.Const | ir.Var | ir.Shuffle) else "t"
