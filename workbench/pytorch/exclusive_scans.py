"""Makes an exclusive scan one pass. PyTorch has no operator for it, so code shifts an inclusive one:

    cat([zeros, cumsum(x)[:-1]])      becomes      cumsum(cat([zeros, x[:-1]]))

A scan can compute what it reads as it goes, but a shifted copy of its result would be another launch.
"""

from typing import Any

import torch
from torch.fx import Graph, Node

aten = torch.ops.aten

_IDENTITIES = {aten.cumsum.default: 0, aten.cumprod.default: 1}
_FILLED_WITH = {
    aten.zeros.default: 0,
    aten.zeros_like.default: 0,
    aten.ones.default: 1,
    aten.ones_like.default: 1,
}


def delay_scans(graph: Graph) -> None:
    """Move each scan after its only reader, for as long as that gives the same result."""
    for scan in graph.nodes:
        if scan.target not in _IDENTITIES or len(scan.users) != 1:
            continue
        (reader,), (source, dim) = scan.users, scan.args
        if _commutes(reader, scan, dim):
            with graph.inserting_before(reader):
                moved = graph.node_copy(reader)
            moved.replace_input_with(scan, source)
            moved.meta.pop("held_as", None)
            # The reader becomes the scan, so it keeps its name, and this loop comes to it again.
            reader.target, reader.args, reader.kwargs = scan.target, (moved, dim), scan.kwargs
            graph.erase_node(scan)


def _commutes(reader: Node, scan: Node, dim: int) -> bool:
    """Whether the reader only cuts off the ends of the lines, or puts the identity before their starts."""
    rank, identity = scan.meta["val"].ndim, _IDENTITIES[scan.target]
    if not rank or reader.target not in (aten.slice.Tensor, aten.cat.default, aten.constant_pad_nd.default):
        return False
    if reader.meta["val"].dtype != scan.meta["val"].dtype:
        return False
    args = reader.normalized_arguments(reader.graph.owning_module, normalize_to_only_use_kwargs=True).kwargs
    if reader.target is aten.slice.Tensor:
        return (args["dim"] - dim) % rank == 0 and args["start"] in (None, 0) and args["step"] == 1
    if reader.target is aten.cat.default:
        *before, last = args["tensors"]
        return (args["dim"] - dim) % rank == 0 and last is scan and all(_fill(x) == identity for x in before)
    pads, front = args["pad"], 2 * (rank - 1 - dim % rank)  # in pairs, from the last dimension on
    return args["value"] == identity and all(
        isinstance(pad, int) and (pad >= 0 if n == front else pad <= 0 if n == front + 1 else pad == 0)
        for n, pad in enumerate(pads)
    )


def _fill(node: Node) -> Any:
    """The value of all of a tensor's elements, or None if it is not made of one."""
    return (
        node.args[1]
        if node.target in (aten.full.default, aten.full_like.default)
        else _FILLED_WITH.get(node.target)
    )
