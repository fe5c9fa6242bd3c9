"""Cuts a traced FX graph down to its results and updates, and refuses effects that a call cannot repeat."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from workbench.errors import ProgramError
from workbench.pytorch.weights import Weight


def prune(
    graph: Graph, input_count: int, weights: Sequence[Weight], stored: Sequence[Any], keeps_updates: bool
) -> tuple[tuple[Weight, ...], tuple[int, ...]]:
    """Drop what no result needs. Return the weights that are left, and the places of what is updated.

    The graph gives the results, each placeholder's last value, and a tensor for each key in `stored`.
    """
    placeholders, output = list(graph.find_nodes(op="placeholder")), graph.output_node()
    inputs, given = placeholders[:input_count], list(output.args[0])
    count = len(given) - len(placeholders) - len(stored)
    results, finals = given[:count], given[count : count + len(placeholders)]
    changes = {old: new for old, new in zip(placeholders, finals) if new is not old and keeps_updates}
    from_inputs = _computed_from(graph, inputs)

    def keep_only_needed() -> None:
        output.args = ([*results, *[new for new in changes.values() if isinstance(new, Node)]],)
        graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))

    def require_cache(key: Any, new: Any) -> None:
        """A tensor that the code stores is lost. That is harmless only if each call would store the same."""
        if new in from_inputs:
            place = f"in {key!r}" if isinstance(key, str) else "outside the function"
            reason = "it is computed from the arguments, and a call runs a kernel, not the Python code"
            fix = "return it, or register a buffer and update that"
            raise ProgramError("store", f"a tensor {place}", reason, fix, _line_of(new))

    for key, new in zip(stored, given[count + len(placeholders) :]):
        require_cache(key, new)
    keep_only_needed()
    for old, weight in zip(placeholders, [None] * input_count + list(weights)):
        if old not in changes:
            continue
        before, after = old.meta["val"], getattr(changes[old], "meta", {}).get("val")
        fits = after is not None and (after.shape, after.dtype) == (before.shape, before.dtype)
        if weight and not old.users and not (weight.is_registered and fits):
            require_cache(weight.name, changes.pop(old))  # such as a table of positions that grows
        elif not fits:
            reason = "the code replaces it by something of another shape or type"
            culprit = repr(weight.name) if weight else "an argument"
            raise ProgramError("update", culprit, reason, "return the new value", _line_of(changes[old]))
    keep_only_needed()
    kept = inputs + [p for p in placeholders[input_count:] if p.users or p in changes]
    used = tuple([weight for old, weight in zip(placeholders[input_count:], weights) if old in kept])
    for unused in set(placeholders).difference(kept):
        graph.erase_node(unused)
    return used, tuple(map(kept.index, changes))


def _computed_from(graph: Graph, sources: Collection[Node]) -> set[Node]:
    """The nodes that depend on the values of `sources`, and not only on their shapes."""
    found = set(sources)
    for node in graph.nodes:
        reads_values = isinstance(node.meta.get("val"), torch.Tensor | tuple | list | torch.SymFloat)
        if reads_values and "_like" not in str(node.target) and not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def _line_of(node: Any) -> str:
    return getattr(getattr(node, "meta", {}).get("origin"), "line", "")
