"""Checking a call against a traced program. The simulator and the GPU share this, so their errors agree."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from decimal import Decimal
from itertools import combinations
from typing import Any

import numpy as np

from workbench.errors import ArgumentError, KernelError, suggest
from workbench.frontend import Spec
from workbench.frontend.graph import Graph
from workbench.ir import BOOL, Buffer, DType, Var, as_dtype, convert, evaluate_size
from workbench.ir.printing import buffer_text
from workbench.runtime import arrays
from workbench.runtime.arrays import Array
from workbench.runtime.floats import FORMATS

Sizes = dict[str, int]


@dataclass(slots=True)
class Call:
    """Arguments that are known to fit a program."""

    graph: Graph
    given: Sequence[Any]  # as the caller passed them, one for each of the graph's parameters
    values: dict[str, Any]  # by parameter: an array or a NumPy scalar. Specs are left out.
    sizes: Sizes
    out: Any  # as the caller passed it
    destinations: dict[str, Array]  # the arrays of `out`, by output

    @property
    def inputs(self) -> dict[str, Array]:
        return {each.name: self.values[each.name] for each in self.graph.inputs if each.name in self.values}

    @property
    def model(self) -> Array | None:
        """The array whose library and device the results take: the first on a GPU, else the first tensor."""
        passed = [*self.destinations.values(), *self.inputs.values()]
        on_gpu = [array for array in passed if arrays.device_of(array) is not None]
        return next(iter(on_gpu or list(filter(arrays.is_torch, passed)) or passed), None)

    def deliver(self, results: Mapping[str, Array]) -> Any:
        """What the call returns: `out`, filled, or the results as the caller's kind of array."""
        if self.out is not None:
            for name, destination in self.destinations.items():
                if results[name] is not destination:
                    arrays.assign(destination, results[name])
            return self.out
        model = self.model
        returned = [arrays.like(model, results[output.name]) for output in self.graph.outputs]
        for param, given in zip(self.graph.params, self.given):
            foreign = self.values[param.name] is model and given is not model
            if (
                foreign
                and hasattr(given, "__array_namespace__")
                and not isinstance(given, np.ndarray | np.generic)
            ):
                returned = list(map(given.__array_namespace__().from_dlpack, returned))
        return tuple(returned) if self.graph.returns_tuple else returned[0]


def bind(
    graph: Graph,
    args: Sequence[Any],
    named: Mapping[str, Any] | None = None,
    out: Any = None,
    needs_data: bool = True,
) -> Call:
    """Check everything about a call that can be known before it runs."""
    given = in_order(graph, args, named or {})
    values: dict[str, Any] = {}
    described: dict[Buffer, Array | Spec] = {}
    for param, value in zip(graph.params, given):
        if isinstance(value, Spec) and needs_data:
            reason = f"argument {param.name!r} is a wb.spec, which holds no data"
            raise ArgumentError("call", graph.name, reason, "pass an array")
        if isinstance(param, Var):
            values[param.name] = scalar_converter(graph.name, param)(value)
        elif isinstance(value, Spec):
            described[param] = value
        else:
            described[param] = values[param.name] = _array(graph, param, value)
    sizes = _bind_sizes(graph, described)
    for param, array in described.items():
        _check_array(graph, f"argument {param.name!r}", param, array, sizes)
    call = Call(graph, given, values, sizes, out, {} if out is None else _destinations(graph, out, sizes))
    _check_one_device(call)
    return call


def in_order(graph: Graph, args: Sequence[Any], named: Mapping[str, Any]) -> Sequence[Any]:
    """One argument for each parameter, whether it came by position, by name or as a default."""
    if len(args) == len(graph.params) and not named:
        return args
    names = [param.name for param in graph.params]
    for name in named:
        if name not in names:
            reason = f"it has no run-time parameter {name!r}, and constants are fixed when a kernel is built"
            raise ArgumentError("call", graph.name, reason, suggest(name, names))
        if name in names[: len(args)]:
            raise ArgumentError("call", graph.name, f"it got argument {name!r} twice", "pass it once")
    by_name = {**dict(graph.defaults), **dict(zip(names, args)), **named}
    missing = [name for name in names if name not in by_name]
    if missing or len(args) > len(names):
        reason = f"it takes {len(names)} argument{'s' * (len(names) != 1)} and got {len(args) + len(named)}"
        reason += f", so {missing[0]!r} is missing" if missing else ""
        expected = (f"{p.name}: {buffer_text(p) if isinstance(p, Buffer) else p.dtype}" for p in graph.params)
        raise ArgumentError("call", graph.name, reason, f"pass ({', '.join(expected)})")
    return [by_name[name] for name in names]


def sizes_of(graph: Graph, args: Sequence[Any]) -> Sizes:
    """The symbolic sizes that these arrays or specs give."""
    return bind(graph, args, needs_data=False).sizes


def shape_of(buffer: Buffer, sizes: Mapping[str, int]) -> tuple[int, ...]:
    """A dimension such as n - 2 is empty where it would be negative, as a slice is."""
    return tuple([max(evaluate_size(extent, sizes), 0) for extent in buffer.shape])


def placeholders(graph: Graph) -> list[Any]:
    """Arguments like those of the trace: a spec for each tensor, and for each scalar its default or 1."""
    defaults = dict(graph.defaults)
    return [spec_of(p) if isinstance(p, Buffer) else defaults.get(p.name, True) for p in graph.params]


def spec_of(buffer: Buffer) -> Spec:
    shape = buffer.static_shape or tuple(
        [size.to_sympy() if size.variables else evaluate_size(size, {}) for size in buffer.shape]
    )
    return Spec(shape, buffer.dtype)


def scalar_converter(program: str, param: Var) -> Callable[[Any], Any]:
    """A function from a number to the NumPy scalar that the kernel takes. It refuses a misfit."""
    dtype, make = param.dtype, param.dtype.numpy.type
    high = FORMATS[dtype].overflow if dtype.is_float else dtype.highest + 1
    low = -high if dtype.is_float else dtype.lowest - 1
    accepted = (float, int, bool) if dtype.is_float else (bool,) if dtype is BOOL else (int, bool)

    def to_scalar(value: Any) -> Any:
        number = value if type(value) in accepted else _python_number(value)
        if type(number) not in accepted:
            reason = f"argument {param.name!r} should be a scalar of {dtype.numpy}, and is {_describe(value)}"
            fix = "pass such a number, or build a kernel for this argument"
            raise ArgumentError("call", program, reason, fix)
        if low < number < high or (type(number) is float and not math.isfinite(number)):
            return make(number)
        reason = f"argument {param.name!r} is {_short(number)}, which does not fit {dtype.numpy}"
        raise ArgumentError("call", program, reason, "pass a NumPy scalar of a wider type to the program")

    return to_scalar


def _short(number: Any) -> str:
    return f"{Decimal(number):.3g}" if isinstance(number, int) and abs(number) > 10**30 else str(number)


def _python_number(value: Any) -> Any:
    if getattr(value, "shape", None) == () and hasattr(value, "item"):
        return value.item()
    return next((kind(value) for kind in (bool, int, float) if isinstance(value, kind)), value)


def _describe(value: Any) -> str:
    if hasattr(value, "shape") and hasattr(value, "dtype") and not isinstance(value, np.generic | type):
        dtype = (
            value.dtype.name if isinstance(value.dtype, np.dtype) else str(value.dtype).removeprefix("torch.")
        )
        return f"{dtype}[{', '.join(map(str, value.shape))}]"
    return (
        f"the {type(value).__name__} {_short(value)}"
        if isinstance(value, int | float | np.generic)
        else f"a {type(value).__name__}"
    )


def _array(graph: Graph, param: Buffer, value: Any) -> Array:
    array = np.asarray(value) if isinstance(value, np.generic) else arrays.as_array(value, param.name)
    if array is None:
        reason = f"argument {param.name!r} should be {buffer_text(param)}, and is {_describe(value)}"
        raise ArgumentError("call", graph.name, reason, "pass a NumPy, CuPy or PyTorch array")
    if isinstance(value, list | tuple | range) and array.dtype.kind in "biuf":
        # A list has no dtype of its own, so it takes the parameter's if that keeps its numbers.
        typed = convert(array, param.dtype)
        if param.dtype.is_float or np.array_equal(typed, array):
            return typed
    return array


def _bind_sizes(graph: Graph, described: Mapping[Buffer, Array | Spec]) -> Sizes:
    sizes: Sizes = {}
    for param, array in described.items():
        for extent, length in zip(param.shape, array.shape):
            if not isinstance(length, int):
                reason = f"argument {param.name!r} has the symbolic size {length}, and this needs a number"
                raise ArgumentError(
                    "call", graph.name, reason, "pass arrays, or specs with numbers for sizes"
                )
            if isinstance(extent, Var) and len(param.shape) == len(array.shape):
                sizes.setdefault(extent.name, length)
    return sizes


def _check_array(graph: Graph, label: str, param: Buffer, array: Array | Spec, sizes: Sizes) -> None:
    symbols = sorted({size.name for extent in param.shape for size in extent.variables})
    if not _has_dtype(array, param.dtype):
        fix = f"convert it to {param.dtype}, or build a kernel for this dtype"
    elif len(array.shape) == len(param.shape) and any(name not in sizes for name in symbols):
        return  # the argument that should have given this size has the wrong rank, and is reported
    elif len(array.shape) != len(param.shape) or tuple(array.shape) != shape_of(param, sizes):
        fix = "pass an array of that shape, or build a kernel for this one"
    else:
        return
    known = ", ".join(f"{name} = {sizes[name]}" for name in symbols if name in sizes)
    expected = buffer_text(param) + (f" with {known}" if known else "")
    raise ArgumentError("call", graph.name, f"{label} should be {expected}, and is {_describe(array)}", fix)


def _has_dtype(array: Array | Spec, dtype: DType) -> bool:
    try:
        return array.dtype is dtype.numpy or as_dtype(array.dtype).numpy is dtype.numpy
    except ArgumentError:
        return False


def _destinations(graph: Graph, out: Any, sizes: Sizes) -> dict[str, Array]:
    given = out if isinstance(out, tuple) or (isinstance(out, list) and graph.returns_tuple) else (out,)
    if len(given) != len(graph.outputs):
        reason = f"it gives {len(graph.outputs)} results, and `out` has room for {len(given)}"
        raise ArgumentError("call", graph.name, reason, "pass a tuple with one array for each result")
    destinations = {}
    for output, value in zip(graph.outputs, given):
        label = f"`out` for {output.name!r}"
        array = arrays.as_array(value, "out")
        is_copy = isinstance(array, np.ndarray) and array is not value and array.flags.owndata  # as of a list
        if array is None or is_copy:
            reason = f"{label} should be {buffer_text(output)}, and is {_describe(value)}"
            raise ArgumentError("call", graph.name, reason, "pass a NumPy, CuPy or PyTorch array")
        _check_array(graph, label, output, array, sizes)
        if obstacle := _why_not_writable(array):
            raise ArgumentError("call", graph.name, f"{label} {obstacle}", "pass a copy, or leave `out` out")
        destinations[output.name] = array
    for first, second in combinations(destinations, 2):
        if arrays.overlap(destinations[first], destinations[second], exactly=True):
            reason = f"`out` for {first!r} and for {second!r} share memory"
            raise ArgumentError("call", graph.name, reason, "give each result an array of its own")
    return destinations


def _why_not_writable(array: Array) -> str:
    if isinstance(array, np.ndarray) and not array.flags.writeable:
        return "is read-only"
    if array.nbytes and any(n > 1 and not step for n, step in zip(array.shape, arrays.byte_strides(array))):
        return "is broadcast, so its elements share memory"
    if arrays.is_torch(array) and array.requires_grad and sys.modules["torch"].is_grad_enabled():
        return "requires a gradient, which a kernel does not record"
    return ""


def _check_one_device(call: Call) -> None:
    named = {**call.inputs, **{f"out ({name})": array for name, array in call.destinations.items()}}
    holders = {arrays.device_of(array): name for name, array in named.items()}
    holders.pop(None, None)
    if len(holders) > 1:
        reason = " and ".join(f"{name!r} is on GPU {device}" for device, name in holders.items())
        raise ArgumentError("call", call.graph.name, reason, "move the arrays to one GPU")


@contextmanager
def within_memory(graph: Graph) -> Iterator[None]:
    """Turn NumPy's refusal to allocate an array into an error of ours."""
    try:
        yield
    except MemoryError as error:
        fix = "use smaller arrays; kernel.predict takes specs of any size"
        raise ArgumentError(
            "find memory for", graph.name, str(error).rstrip(".") or "none is left", fix
        ) from None


def index_error(graph: Graph, tensor: str) -> KernelError:
    """What a call raises when an index that was read from data is out of range."""
    reason = f"an index into {tensor!r} is out of range"
    return KernelError(
        "run", graph.name, reason, "keep each index in [-n, n), where n is that dimension's length"
    )
