"""Finds the arrays that a kernel's addresses or branches depend on, and the valid range of index arrays."""

from collections.abc import Iterator, Mapping

import numpy as np

from workbench import ir
from workbench.frontend.axes import FREE_AXIS
from workbench.frontend.graph import Graph
from workbench.runtime.launcher.signature import ArrayParam

_USUAL_BOUND = 64
_LARGEST_INDEX = 100  # nodes; a larger index is not taken apart


def body_of(graph: Graph) -> ir.Body:
    """A graph as one statement for each tensor."""
    return tuple([ir.Store(tensor.buffer[tensor.axes], tensor.body) for tensor in graph.tensors])


def steering_arrays(body: ir.Body) -> frozenset[str]:
    """The names of the buffers whose values may decide an address or a branch, and so the profile."""
    roots = [part for root in ir.all_expressions(body) for part in ir.deciders(root)]
    roots += [node.operands[0] for node in ir.all_nodes(body) if isinstance(node, ir.Checked | ir.Select)]
    roots += [x for node in ir.all_nodes(body) if isinstance(node, ir.Iterate) for x in node.operands]
    roots += [root for s in ir.walk(body) if isinstance(s, ir.If | ir.For) for root in ir.expressions(s)]
    return frozenset([buffer.name for buffer in ir.DataFlow(body).buffers(roots)])


class Offsets(int):
    """The limit of an array that holds both starts and stops of ragged rows, and so must be sorted."""


def offset_limits(body: ir.Body, sizes: Mapping[str, int]) -> dict[str, Offsets]:
    """Those of `index_limits` that are for offsets."""
    return {name: limit for name, limit in index_limits(body, sizes).items() if isinstance(limit, Offsets)}


def even_offsets(param: ArrayParam, sizes: Mapping[str, int], limit: int) -> np.ndarray:
    """Offsets that divide an array into rows of one length."""
    shape, dtype = param.shape_at(sizes), ir.as_dtype(param.dtype)
    line = np.linspace(0, min(limit - 1, dtype.highest), shape[-1] if shape else 1).astype(dtype.numpy)
    return np.broadcast_to(line, shape or (1,)).reshape(shape).copy()


def index_limits(body: ir.Body, sizes: Mapping[str, int], unchecked: bool = False) -> dict[str, int]:
    """For each buffer that holds indices, the n for which values in [0, n) keep all its uses in range.

    Integers that are compared with a loop's index, such as labels and lengths, count as indices too. A traced
    program marks risky indices as `ir.Checked`. With `unchecked`, for hand-written IR, every index counts.
    """
    flow, limits, offsets = ir.DataFlow(body), dict[str, int](), set[str]()
    for node in ir.all_nodes(body):
        for data, limit in _bounds(node, sizes, unchecked):
            limits |= {
                buffer.name: min(limits.get(buffer.name, limit), limit) for buffer in flow.buffers([data])
            }
        match node:
            case ir.Checked(ir.Select(ir.Apply("lt", (start, stop)))):  # a bound of a wb.axis
                offsets |= {buffer.name for buffer in start.buffers & stop.buffers}
    return {name: Offsets(limit) if name in offsets else limit for name, limit in limits.items()}


def _bounds(node: ir.Expr, sizes: Mapping[str, int], unchecked: bool) -> Iterator[tuple[ir.Expr, int]]:
    """Yield each operand that this node uses as an index, with the exclusive upper bound on its data."""
    if isinstance(node, ir.Checked):
        # A bound of a wb.axis that indexes no array is limited only by the time that its loop takes.
        is_free = node.tensor.startswith(FREE_AXIS)
        yield node.value, _USUAL_BOUND if is_free else _limit_of(node.value, node.extent, sizes)
    elif isinstance(node, ir.Element) and unchecked:
        yield from ((index, _limit_of(index, n, sizes)) for index, n in zip(node.indices, node.buffer.shape))
    elif (
        isinstance(node, ir.Apply) and ir.OPERATORS[node.op].rule == "test" and node.args[0].dtype.is_integer
    ):
        for data, index in (node.args, node.args[::-1]):
            stops = [stop for var in index.variables if (stop := _stop_of(var, sizes)) is not None]
            if stops and not index.buffers and data.dtype is not ir.INDEX:
                yield data, max(stops)


def _stop_of(var: ir.Var, sizes: Mapping[str, int]) -> int | None:
    """A loop variable's exclusive upper bound, or None if it depends on more than the symbolic sizes."""
    stop = var.stop if var.role is ir.Role.LOOP else None
    is_known = stop is not None and not stop.buffers and all(v.name in sizes for v in stop.variables)
    return ir.evaluate_size(stop, sizes) if stop is not None and is_known else None


def _limit_of(index: ir.Expr, length: ir.Expr, sizes: Mapping[str, int]) -> int:
    """How many values the data in an index may take. In `T[4 * I[i] + k]` that is a quarter of T's length."""
    extent, (stride, offset) = ir.evaluate_size(length, sizes), _stride_and_offset(index, sizes)
    return (extent - 1 - offset) // stride + 1 if stride and 0 <= offset < extent else extent


def _stride_and_offset(index: ir.Expr, sizes: Mapping[str, int]) -> tuple[int, int]:
    """Bound an index by `stride * data + offset`, where `data` is any non-affine part that reads memory."""
    match index:
        case ir.Const(value):
            return 0, int(value)
        case ir.Var() if (stop := _stop_of(index, sizes)) is not None:
            return 0, stop - 1
        case ir.Var(name) if name in sizes:
            return 0, sizes[name]
        case ir.Cast(value) if not value.dtype.is_float:
            return _stride_and_offset(value, sizes)
        case ir.Apply("add" | "mul" as op, args) if index.size <= _LARGEST_INDEX:
            (a, b), (c, d) = (_stride_and_offset(arg, sizes) for arg in args)
            stride, offset = (a + c, b + d) if op == "add" else (a * d + c * b, b * d)
            if stride >= 0 and not (op == "mul" and a and c):
                return stride, offset
    return int(bool(index.buffers)), 0
