"""Data-flow analysis: which data a kernel's addresses and branches depend on.

The profiler computes only that data, and test inputs keep it in range. A kernel that has none makes the same
accesses whatever its arrays hold.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable

from workbench.ir.dag import postorder
from workbench.ir.effects import loads, written
from workbench.ir.expressions import Buffer, Const, Element, Expr, Select, Shuffle, Var
from workbench.ir.statements import Body, Let, Stmt
from workbench.ir.traversal import expressions, walk

Name = Var | Buffer


def defined_by(statement: Stmt) -> list[Name]:
    """The variable or the buffers that a statement gives a value."""
    return [statement.var] if isinstance(statement, Let) else [cell.buffer for cell in written(statement)]


class DataFlow:
    """For a body, which variables and buffers each value is computed from."""

    def __init__(self, body: Body, is_followed: Callable[[Buffer], bool] = lambda _: True) -> None:
        """A buffer for which `is_followed` is false counts as a constant."""
        self._is_followed = is_followed
        self._definitions: dict[Name, list[Stmt]] = defaultdict(list)
        for statement in walk(body):
            for name in defined_by(statement):
                self._definitions[name].append(statement)

    def sources(self, roots: Iterable[Expr]) -> set[Name]:
        """The names that these expressions use, and those that their definitions use, and so on."""
        names: set[Name] = set()
        pending = list(roots)
        while pending:
            root = pending.pop()
            for name in set[Name](root.variables).union(filter(self._is_followed, root.buffers)) - names:
                names.add(name)
                for statement in self._definitions.get(name, ()):
                    pending += expressions(statement)
        return names

    def buffers(self, roots: Iterable[Expr]) -> set[Buffer]:
        """The buffers among those sources."""
        return {name for name in self.sources(roots) if isinstance(name, Buffer)}


def deciders(root: Expr, matters: Callable[[Element], bool] = lambda _: True) -> list[Expr]:
    """The subexpressions that decide the address of each load that `matters` accepts, and if it is made.

    They are those loads' indices, the `where` conditions around them, and the distances of shuffles.
    """
    parts: list[Expr] = []
    for node in postorder(root):
        if isinstance(node, Element) and matters(node):
            parts += node.indices
        elif isinstance(node, Shuffle) and not isinstance(node.distance, Const):
            parts.append(node.distance)
        elif isinstance(node, Select) and any(map(matters, _conditional_loads(node))):
            parts.append(node.condition)
    return parts


def _conditional_loads(choice: Select) -> set[Element]:
    """The loads in the branches, other than those that the condition is sure to make anyway."""
    always = postorder(choice.condition, lambda node: not isinstance(node, Select))
    return {*loads(choice.then), *loads(choice.otherwise)}.difference(always)
