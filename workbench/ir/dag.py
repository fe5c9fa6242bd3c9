"""The two walks over an expression, which is a directed acyclic graph since equal parts are shared.

Neither recurses, so an expression may be thousands of operations deep.
"""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar


class Node(Protocol):
    """What the walks need of an expression."""

    operands: tuple[Any, ...]

    def with_operands(self, operands: tuple[Any, ...]) -> Any: ...


NodeType = TypeVar("NodeType", bound=Node)


def postorder(root: NodeType, enter: Callable[[NodeType], Any] | None = None) -> list[NodeType]:
    """List each distinct node once, operands first. It does not look into a node that `enter` rejects."""
    done: dict[NodeType, None] = {}
    path = [(root, iter(root.operands if enter is None or enter(root) else ()))]
    while path:
        for node in path[-1][1]:
            if node not in done:
                if node.operands and (enter is None or enter(node)):
                    path.append((node, iter(node.operands)))
                    break
                done[node] = None
        else:
            done[path.pop()[0]] = None
    return list(done)


def transform(
    root: NodeType, rule: Callable[[NodeType], NodeType], enter: Callable[[NodeType], Any] | None = None
) -> NodeType:
    """Rebuild an expression, operands first, passing each distinct node through `rule`.

    A node that `enter` rejects goes to `rule` with its operands as they are.
    """
    if not root.operands or (enter is not None and not enter(root)):
        return rule(root)
    new: dict[NodeType, NodeType] = {}
    path = [(root, iter(root.operands))]
    while path:
        for node in path[-1][1]:
            if node not in new:
                if node.operands and (enter is None or enter(node)):
                    path.append((node, iter(node.operands)))
                    break
                new[node] = rule(node)
        else:
            node = path.pop()[0]
            operands = tuple(map(new.__getitem__, node.operands))
            new[node] = rule(node if operands == node.operands else node.with_operands(operands))
    return new[root]
