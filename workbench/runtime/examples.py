"""Seeded random data to time a kernel on, for arguments that were given as specs."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from workbench import ir
from workbench.frontend.graph import Graph
from workbench.runtime.binding import bind, placeholders
from workbench.runtime.descriptions import signature_of
from workbench.runtime.devices import load_cupy
from workbench.runtime.launcher.arguments import Arguments
from workbench.runtime.launcher.arrays import cupy_dtype

_SMALL_INTEGERS = 10
_LARGEST_INDEX = 100  # nodes


def example_arguments(
    graph: Graph, args: Sequence[Any] = (), seed: int = 0, on_gpu: bool = False
) -> list[Any]:
    """The arguments, with a random array for each spec. With none, those of the trace stand in."""
    signature = signature_of(graph)
    call = bind(signature, args or placeholders(signature), needs_data=False)
    return list(filled(call, index_limits(graph, call.sizes), seed, on_gpu).given)


def filled(call: Arguments, limits: Mapping[str, int], seed: int = 0, on_gpu: bool = False) -> Arguments:
    """The call with a random array for each spec.

    Floats lie in [0, 1), where log and sqrt are defined. Integers stay below their array's entry in `limits`.
    """
    values, given = dict(call.values), list(call.given)
    random = (load_cupy() if on_gpu else np).random.default_rng(seed)
    for position, (param, spec) in enumerate(zip(call.signature.params, call.given)):
        if param.name in values:
            continue
        count, dtype = spec.offset + math.prod(spec.shape), spec.dtype
        if dtype.is_float:
            drawn = random.random(count, dtype.computed_as.numpy)
        else:
            drawn = random.integers(
                0, max(min(limits.get(param.name, _SMALL_INTEGERS), dtype.highest + 1), 1), count
            )
        array = drawn.astype(cupy_dtype(param.dtype) if on_gpu else dtype.numpy, copy=False)
        given[position] = values[param.name] = array[spec.offset :].reshape(spec.shape)
    return replace(call, given=given, values=values)


def index_limits(graph: Graph, sizes: Mapping[str, int]) -> dict[str, int]:
    """For each buffer that an index is read from, how many values keep all those indices in range.

    Integers that are compared with a loop's index, such as labels and lengths, count as indices too.
    """
    limits: dict[ir.Buffer, int] = {}
    for tensor in reversed(graph.tensors):
        bounds = [bound for node in ir.postorder(tensor.body) for bound in _bounds(node, sizes)]
        if tensor.buffer in limits:
            bounds.append((tensor.body.buffers, limits[tensor.buffer]))
        for buffers, extent in bounds:
            limits |= {buffer: min(limits.get(buffer, extent), extent) for buffer in buffers}
    return {buffer.name: limit for buffer, limit in limits.items()}


def _limit_of(index: ir.Checked, sizes: Mapping[str, int]) -> int:
    """How many values the data in an index may take. In `T[4 * I[i] + k]` that is a quarter of T's length."""
    extent = ir.evaluate_size(index.extent, sizes)
    stride, offset = _stride_and_offset(index.value, sizes)
    return (extent - 1 - offset) // stride + 1 if stride and 0 <= offset < extent else extent


def _stride_and_offset(index: ir.Expr, sizes: Mapping[str, int]) -> tuple[int, int]:
    """The index is at most `stride * data + offset`. What is not a sum or a multiple counts as data."""
    match index:
        case ir.Const(value):
            return 0, int(value)
        case ir.Var(role=ir.Role.LOOP, stop=ir.Expr() as stop):
            return 0, ir.evaluate_size(stop, sizes) - 1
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


def _bounds(node: ir.Expr, sizes: Mapping[str, int]) -> Iterator[tuple[frozenset[ir.Buffer], int]]:
    if isinstance(node, ir.Checked):
        yield node.value.buffers, _limit_of(node, sizes)
    elif (
        isinstance(node, ir.Apply) and ir.OPERATORS[node.op].rule == "test" and node.args[0].dtype.is_integer
    ):
        for data, index in (node.args, node.args[::-1]):
            stops = [var.stop for var in index.variables if var.role is ir.Role.LOOP and var.stop is not None]
            if stops and not index.buffers:
                yield data.buffers, max(ir.evaluate_size(stop, sizes) for stop in stops)
