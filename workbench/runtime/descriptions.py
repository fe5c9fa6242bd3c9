"""Translating graphs and IR functions into the plain data that the launcher takes."""

from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from typing import TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from workbench import cuda, ir
from workbench.frontend.graph import PYTHON_NUMBER, Graph
from workbench.ir.operators import OPERATORS
from workbench.runtime.launcher.launches import LaunchConfig
from workbench.runtime.launcher.signature import ArrayParam, Formula, ScalarParam, Signature
from workbench.runtime.launcher.tensor_maps import TensorMapParam

T = TypeVar("T")


def cached_per_graph(function: Callable[[Graph], T]) -> Callable[[Graph], T]:
    """Cache a function of a graph without keeping the graph alive."""
    results: WeakKeyDictionary[Graph, T] = WeakKeyDictionary()
    return wraps(function)(lambda g: results[g] if g in results else results.setdefault(g, function(g)))


def formula_of(size: ir.Expr) -> Formula:
    match size:
        case ir.Const(value, dtype):
            return value if dtype is ir.INDEX else (dtype.numpy_name, value)
        case ir.Var(name):
            return name
        case ir.Apply(op):
            function = OPERATORS[op].numpy
            return function.__name__ if isinstance(function, np.ufunc) else op, *_formulas(size.operands)
        case ir.Cast(value, dtype):
            return dtype.numpy_name, formula_of(value)
        case ir.Select():
            return "where", *_formulas(size.operands)
    raise TypeError(f"`{size}` is not a size")


def _formulas(sizes: Iterable[ir.Expr]) -> tuple[Formula, ...]:
    return tuple(map(formula_of, sizes))


def array_of(buffer: ir.Buffer) -> ArrayParam:
    return ArrayParam(buffer.name, buffer.dtype.numpy_name, _formulas(buffer.shape), buffer.type_text)


def param_of(param: ir.Buffer | ir.Var) -> ArrayParam | ScalarParam:
    if isinstance(param, ir.Buffer):
        return array_of(param)
    return ScalarParam(param.name, param.dtype.numpy_name, param.owner == PYTHON_NUMBER)


@cached_per_graph
def signature_of(graph: Graph) -> Signature:
    params, outputs = tuple(map(param_of, graph.params)), tuple(map(array_of, graph.outputs))
    preconditions = tuple(map(tuple, graph.preconditions))
    return Signature(
        graph.name, params, outputs, graph.returns_tuple, preconditions, graph.defaults, adapter=graph.adapter
    )


def launches_of(functions: Sequence[ir.Function], source: cuda.Source) -> tuple[LaunchConfig, ...]:
    return tuple(
        LaunchConfig(
            entry=source.entries[number],
            grid=_formulas(function.grid),
            block=_formulas(function.block),
            dynamic_shared_bytes=source.dynamic_shared_bytes[number],
            index_bits=function.index_bits or 64,
            params=tuple([param.name for param in function.params]),
            takes_fault_flag=source.takes_fault_flag[number],
            role=function.role,
            tensor_maps=tuple(
                TensorMapParam(
                    tensor.name,
                    tensor.dtype.itemsize,
                    _formulas(view.shape),
                    box,
                    swizzle,
                    view.strides,
                    view.start,
                )
                for tensor, view, box, swizzle in source.tensor_maps[number]
            ),
        )
        for number, function in enumerate(functions)
    )
