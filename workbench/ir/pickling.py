"""Deep expressions as flat lists, because pickle recurses and the tuner sends kernels to its workers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from workbench.ir.expressions import Expr
from workbench.ir.traversal import postorder

_SHALLOW = 30  # pickle takes a few frames of the stack for each level


@dataclass(frozen=True, slots=True)
class _Earlier:
    """Stands for the node at this position of the list."""

    position: int


def reduced(root: Expr) -> tuple[Any, ...]:
    """What `__reduce__` returns."""
    if root.depth <= _SHALLOW:
        return type(root), root.fields()
    deep = [node for node in postorder(root, lambda node: node.depth > _SHALLOW) if node.depth > _SHALLOW]
    markers = {node: _Earlier(position) for position, node in enumerate(deep)}
    return _rebuilt, ([(type(node), _swapped(node.fields(), markers)) for node in deep],)


def _rebuilt(nodes: list[tuple[Any, tuple[Any, ...]]]) -> Expr:
    built: dict[_Earlier, Expr] = {}
    for position, (kind, fields) in enumerate(nodes):
        built[_Earlier(position)] = kind(*_swapped(fields, built))
    return built[_Earlier(len(nodes) - 1)]


def _swapped(fields: tuple[Any, ...], swaps: dict[Any, Any]) -> tuple[Any, ...]:
    return tuple([_swapped(each, swaps) if type(each) is tuple else swaps.get(each, each) for each in fields])
