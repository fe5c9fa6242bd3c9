"""The walks over an expression, which is a directed acyclic graph since equal parts are shared.

None recurses, so an expression may be thousands of operations deep.
"""

from collections.abc import Callable, Iterable
from typing import Any, Protocol, TypeVar


class Node(Protocol):
    """What the walks need of an expression."""

    operands: tuple[Any, ...]

    def with_operands(self, operands: tuple[Any, ...]) -> Any: ...


NodeType = TypeVar("NodeType", bound=Node)


def postorder(root: NodeType, enter: Callable[[NodeType], Any] | None = None) -> list[NodeType]:
    """List each distinct node once, operands first. It does not look into a node that `enter` rejects."""
    if not root.operands or (enter and not enter(root)):
        return [root]
    return postorder_of_all((root,), enter)


def postorder_of_all(
    roots: Iterable[NodeType], enter: Callable[[NodeType], Any] | None = None
) -> list[NodeType]:
    """`postorder` of several expressions. A node that they share is listed once."""
    done: dict[NodeType, None] = {}
    above, pending = [], iter(roots)
    while True:
        for node in pending:
            if node not in done:
                if node.operands and (not enter or enter(node)):
                    above.append((node, pending))
                    pending = iter(node.operands)
                    break
                done[node] = None
        else:
            if not above:
                return list(done)
            node, pending = above.pop()
            done[node] = None


def transform(
    root: NodeType,
    rule: Callable[[NodeType], NodeType] | None,
    enter: Callable[[NodeType], Any] | None = None,
    new: dict[NodeType, NodeType] | None = None,
) -> NodeType:
    """Rebuild an expression, operands first, passing each distinct node through `rule`.

    A node that `enter` rejects goes to `rule` with its operands as they are. `new` has the results that are
    known already, and gets the others, so that calls can share their work.
    """
    if new is None:
        new = {}
    elif root in new:
        return new[root]
    if not root.operands or (enter and not enter(root)):
        return rule(root) if rule else root
    result_of, above = new.__getitem__, []
    parent, pending = root, iter(root.operands)
    while True:
        for node in pending:
            if node not in new:
                if node.operands and (not enter or enter(node)):
                    above.append((parent, pending))
                    parent, pending = node, iter(node.operands)
                    break
                new[node] = rule(node) if rule else node
        else:
            operands = tuple(map(result_of, parent.operands))
            node = parent if operands == parent.operands else parent.with_operands(operands)
            new[parent] = rule(node) if rule else node
            if not above:
                return new[root]
            parent, pending = above.pop()
