"""Runs a captured FX graph on traced tensors, one operator at a time, which records it as a program."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.fx import Node, map_arg

from workbench.errors import Error, ProgramError
from workbench.frontend import CURRENT_TRACE, Tensor, Value, compute
from workbench.frontend.arrays import define, named
from workbench.ir import as_dtype
from workbench.pytorch.capture import Captured
from workbench.pytorch.operators import OPERATORS
from workbench.pytorch.origins import NodeOrigin, node_names
from workbench.runtime.launcher.arrays import to_numpy

MAX_LITERAL = 1024  # elements of a tensor that is written out in the code, and so in the CUDA

# What PyTorch records for arithmetic on sizes and floats, besides Python's own operators.
_ON_NUMBERS: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.sym_size.int: lambda tensor, dim: tensor.shape[dim],
    torch.ops.aten.sym_numel.default: lambda tensor: tensor.size,
    torch.sym_float: lambda x: x * 1.0,
    torch.sym_int: lambda x: _to_integer(np.where(x < 0, np.ceil(x), np.floor(x))),
    torch.sym_max: np.maximum,
    torch.sym_min: np.minimum,
    torch.sym_not: np.logical_not,
    torch.sym_ite: np.where,
    torch.sym_sum: sum,
    torch._sym_sqrt: lambda x: x**0.5,
    math.floor: lambda x: _to_integer(np.floor(x)),
    math.ceil: lambda x: _to_integer(np.ceil(x)),
    math.pow: operator.pow,
}
_ON_NUMBERS[math.trunc] = _ON_NUMBERS[torch.sym_int]


def interpret(captured: Captured, inputs: Sequence[Any], output_names: Sequence[str] = ()) -> list[Tensor]:
    """The graph's outputs for these stand-ins of its placeholders. It must run inside a trace.

    `output_names` are for the last outputs.
    """
    graph = captured.module.graph
    values: dict[Node, Any] = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
    state = CURRENT_TRACE.get()
    state.preconditions.setdefault(None, []).extend(captured.preconditions)
    for node in graph.nodes:
        origin = node.meta.get("origin", NodeOrigin())
        try:
            if node.op == "get_attr":
                values[node] = _literal(getattr(captured.module, node.target))
            elif node.op == "call_function":
                args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = _conformed(_lowering(node, origin)(*args, **kwargs), node)
        except Error as error:
            if origin.is_backward:
                raise _in_gradient(error, node, origin) from None
            error.where = origin.line or error.where
            raise
    outputs = [values[node] for node in graph.output_node().args[0]]
    for place, name in enumerate(output_names, len(outputs) - len(output_names)):
        outputs[place] = _under_name(outputs[place], name)
    for node, name in node_names(graph.nodes, state.names).items():
        if isinstance(values[node], Tensor) and name:
            named(values[node], name)
    return outputs


def _under_name(tensor: Tensor, name: str) -> Tensor:
    """The tensor with this name, or a copy if it is an input or has another."""
    state = CURRENT_TRACE.get()
    if tensor.buffer in state.origins and tensor.buffer not in state.variables.holders:
        return named(tensor, name)
    return compute(tensor.shape, lambda *index: tensor[index], name)


def _lowering(node: Node, origin: NodeOrigin) -> Callable[..., Any]:
    """The function that computes a node from traced tensors."""
    target = node.target
    if target in _ON_NUMBERS:
        return _ON_NUMBERS[target]
    if getattr(target, "__module__", "") == "_operator":
        return target
    packet = getattr(target, "overloadpacket", None)
    if found := OPERATORS.get(target) or OPERATORS.get(packet):
        return found
    has_others = any(getattr(key, "overloadpacket", key) is packet for key in OPERATORS)
    name = str(target if has_others else packet or target.__name__)
    called = f"`{origin.function}`" if origin.function else name
    if torch.Tag.nondeterministic_seeded in getattr(target, "tags", ()):
        fix = "put the module in eval() mode, or draw the numbers outside and pass them as an argument"
        raise ProgramError("trace", called, f"it draws random numbers ({name}), and kernels have none", fix)
    fix = "write it with other operators, or leave this step to PyTorch"
    raise ProgramError("trace", called, f"it needs the operator {name}, which kernels do not have", fix)


def _in_gradient(error: Error, node: Node, origin: NodeOrigin) -> ProgramError:
    """The error of a node in the backward pass, put down to the forward pass's call."""
    name = str(getattr(node.target, "overloadpacket", node.target))
    reason = f"its gradient fails at {name}: {error.reason}"
    fix = "detach what it reads, freeze that with requires_grad_(False), or leave this step to PyTorch"
    return ProgramError("differentiate", f"`{origin.function}`", reason, fix, origin.line)


def _conformed(result: Any, node: Node) -> Any:
    """An operator's result as a tensor of the dtype that PyTorch gives it. Other results stay as they are."""
    fake = node.meta.get("val")
    if not isinstance(fake, torch.Tensor):
        return result
    if not isinstance(result, Tensor):
        result = define((), lambda value=result: value, "value")
    if node.target is operator.getitem and result.ndim == 1 and [*map(str, fake.shape)] == ["0"]:
        result = result[:0]  # PyTorch's way to leave out one of several results, as `embedding_bag` does
    sizes = zip(result.shape, fake.shape)
    if result.ndim != fake.ndim or any(type(a) is type(b) is int and a != b for a, b in sizes):
        reason = f"its lowering gives the shape {result.shape}, and PyTorch {tuple(fake.shape)}"
        raise ProgramError("trace", str(node.target), reason, "report this as a fault in workbench")
    dtype = as_dtype(fake.dtype)
    return result if result.dtype == dtype.numpy else result.astype(dtype.numpy)


def _literal(tensor: torch.Tensor) -> Tensor:
    """A tensor such as `torch.tensor([1, 2, 4])`, as a tree of selections by position."""
    if tensor.numel() > MAX_LITERAL:
        reason = f"a tensor that is made from Python data may have {MAX_LITERAL}"
        fix = "make it outside the function, or register it as a buffer"
        raise ProgramError("write out", f"{tensor.numel():,} elements", reason, fix)
    dtype = as_dtype(tensor.dtype).numpy

    def element(values: np.ndarray, index: Sequence[Any], start: int = 0) -> Any:
        if not values.size or values.tobytes() == values.flat[0].tobytes() * values.size:
            return values.flat[0] if values.size else dtype.type(0)
        if (half := len(values) // 2) == 0:
            return element(values[0], index[1:])
        low, high = element(values[:half], index, start), element(values[half:], index, start + half)
        return np.where(index[0] < start + half, low, high)

    return define(tuple(tensor.shape), lambda *index: element(to_numpy(tensor), index), "constant")


def _to_integer(x: Any) -> Any:
    return x.astype("int64") if isinstance(x, Value) else int(x)
