"""Pickling deep expressions, which would overflow pickle's stack. The tuner sends kernels to its workers."""

from dataclasses import dataclass
from typing import Any

from workbench.ir.dag import postorder

_SHALLOW = 30  # pickle takes a few frames of the stack for each level


@dataclass(frozen=True, slots=True)
class _Earlier:
    """A reference to an earlier node, by its position in the pickled list."""

    position: int


def reduced(root: Any) -> tuple[Any, ...]:
    """The `__reduce__` of an expression. Its deep nodes go in a list, and refer to each other by position."""
    if root.depth <= _SHALLOW:
        return type(root), root.fields()
    deep = [node for node in postorder(root, lambda node: node.depth > _SHALLOW) if node.depth > _SHALLOW]
    markers = {node: _Earlier(position) for position, node in enumerate(deep)}
    return _rebuilt, ([(type(node), _swapped(node.fields(), markers)) for node in deep],)


def _rebuilt(nodes: list[tuple[Any, tuple[Any, ...]]]) -> Any:
    built: dict[_Earlier, Any] = {}
    for position, (kind, fields) in enumerate(nodes):
        built[_Earlier(position)] = kind(*_swapped(fields, built))
    return built[_Earlier(len(nodes) - 1)]


def _swapped(fields: tuple[Any, ...], swaps: dict[Any, Any]) -> tuple[Any, ...]:
    return tuple([_swapped(part, swaps) if type(part) is tuple else swaps.get(part, part) for part in fields])
