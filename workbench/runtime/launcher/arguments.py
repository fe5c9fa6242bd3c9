"""Checking a call's arguments. The simulator, the GPU and exported launchers share this, so they agree."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations
from textwrap import indent
from typing import Any

import numpy as np

from workbench.errors import ArgumentError, KernelError
from workbench.runtime.launcher.arrays import (
    Array,
    as_array,
    assign,
    device_of,
    dtype_name,
    first_on_gpu,
    is_plain,
    is_same_view,
    is_torch,
    like,
    numpy_dtype,
    overlap,
)
from workbench.runtime.launcher.pointers import resolve_pointers, why_not_writable
from workbench.runtime.launcher.scalars import describe, scalar_converter
from workbench.runtime.launcher.signature import ArrayParam, ScalarParam, Signature, Sizes, symbols_in
from workbench.runtime.launcher.structs import take_apart

_NUMPY = (np.ndarray, np.generic)
_BACKWARD = "requires a gradient, which a plain call does not record"
_FORWARD = "has a forward-mode gradient, which kernels do not compute"


@dataclass(slots=True)
class Arguments:
    """Arguments that are known to fit a signature."""

    signature: Signature
    given: Sequence[Any]  # as the caller passed them, one for each parameter; see structs.py for structs
    values: dict[str, Any]  # by parameter: an array or a NumPy scalar. Specs are left out.
    sizes: Sizes
    out: Any  # as the caller passed it
    destinations: dict[str, Array]  # the caller's arrays that it writes: `out`, and updated arguments
    same_specs: frozenset[tuple[str, str]] = frozenset()  # the (output, input) names that are one spec

    @property
    def inputs(self) -> dict[str, Array]:
        values = self.values
        return {
            p.name: values[p.name]
            for p in self.signature.params
            if type(p) is ArrayParam and p.name in values
        }

    @property
    def arrays(self) -> list[Array]:
        return [*self.destinations.values(), *self.inputs.values()]

    @property
    def model(self) -> Array | None:
        """The argument that decides the results' array library and device."""
        return choose_model(self.arrays)

    def deliver(self, results: Mapping[str, Array]) -> Any:
        """Fill the destinations, and return `out`, or else the outputs as the caller's kind of array."""
        for name, destination in self.destinations.items():
            if results[name] is not destination and destination.nbytes:
                assign(destination, results[name])
        if self.out is not None or not self.signature.outputs:
            return self.out
        model = self.model
        returned = [like(model, results[output.name]) for output in self.signature.outputs]
        for param, given in zip(self.signature.params, self.given):
            is_foreign = self.values[param.name] is model and given is not model
            if is_foreign and hasattr(given, "__array_namespace__") and not isinstance(given, _NUMPY):
                returned = list(map(given.__array_namespace__().from_dlpack, returned))
        return tuple(returned) if self.signature.returns_tuple else returned[0]


def choose_model(arrays: Sequence[Array]) -> Array | None:
    """The first array on the GPU that the call runs on, else the first tensor, else the first."""
    if (first := first_on_gpu(arrays)) is None:
        return next(filter(is_torch, arrays), arrays[0] if arrays else None)
    return first if first is arrays[0] else next(a for a in arrays if device_of(a) == device_of(first))


def check_arguments(
    signature: Signature, given: Sequence[Any], out: Any = None, specs: Collection[str] = ()
) -> Arguments:
    """Check all that can be known before a call runs. The arrays named in `specs` have no data."""
    signature, given = take_apart(signature, given)
    if signature.has_pointers:
        signature = resolve_pointers(signature, given, specs)
    values: dict[str, Any] = {}
    described: dict[ArrayParam, Any] = {}
    for param, value in zip(signature.params, given):
        if isinstance(param, ScalarParam):
            values[param.name] = scalar_converter(signature.name, param)(value)
        elif param.name in specs:
            described[param] = value
        else:
            described[param] = values[param.name] = _array(signature.name, param, value)
    sizes = _bind_sizes(described)
    for param, array in described.items():
        _check_array(signature.name, f"argument {param.name!r}", param, array, sizes)
    _check_preconditions(signature, values | sizes)
    destinations = _destinations(signature, given, out, specs, sizes)
    arguments = Arguments(signature, given, values, sizes, out, destinations)
    _check_one_device(arguments)
    if signature.follows_c:
        _check_aliases(arguments)
    return arguments


@lru_cache(maxsize=1024)
def failure_finder(code: str) -> Callable[[Mapping[str, int]], int | None]:
    """Compile a precondition into a function that returns the number of the check that fails, or None."""
    scope: dict[str, Any] = {}
    # The tracer generated `code`, and users' names appear in it only as string literals.
    exec(f"def find_failure(n):\n{indent(code, '    ')}", scope)
    return scope["find_failure"]


def _check_preconditions(signature: Signature, values: Mapping[str, Any]) -> None:
    for code, names, failures in signature.preconditions:
        numbers = {name: int(values[name]) for name in names}  # Python's, which do not wrap
        if (failure := failure_finder(code)(numbers)) is not None:
            given = ", ".join(f"{name} = {number}" for name, number in numbers.items())
            raise ArgumentError("call", f"{signature.name} with {given}", *failures[failure])


def _array(program: str, param: ArrayParam, value: Any) -> Array:
    array = np.asarray(value) if isinstance(value, np.generic) else as_array(value, param.name)
    if array is None:
        reason = f"argument {param.name!r} should be {param.text}, and is {describe(value)}"
        raise ArgumentError("call", program, reason, "pass a NumPy, CuPy or PyTorch array")
    if isinstance(value, list | tuple | range) and array.dtype.kind in "biuf":
        # A list has no dtype of its own, so it takes the parameter's if that keeps its numbers.
        with np.errstate(all="ignore"):
            typed = array.astype(numpy_dtype(param.dtype))
        if typed.dtype.kind not in "biu" or np.array_equal(typed, array):
            return typed
    return array


def _bind_sizes(described: Mapping[ArrayParam, Any]) -> Sizes:
    """Read each symbolic size off the first array that has it as a whole dimension."""
    sizes: Sizes = {}
    for param, array in described.items():
        for extent, length in zip(param.shape, array.shape):
            if isinstance(extent, str) and len(param.shape) == len(array.shape):
                sizes.setdefault(extent, length)
    return sizes


def _check_array(program: str, label: str, param: ArrayParam, array: Any, sizes: Sizes) -> None:
    symbols = sorted(set(symbols_in(param.shape)))
    if dtype_name(array) != param.dtype:
        fix = f"convert it to {param.dtype}, or build a kernel for this dtype"
    elif len(array.shape) == len(param.shape) and any(name not in sizes for name in symbols):
        return  # the argument that should have given this size has the wrong rank, and is reported
    elif len(array.shape) != len(param.shape) or tuple(array.shape) != param.shape_at(sizes):
        fix = "pass an array of that shape, or build a kernel for this one"
    else:
        return
    known = ", ".join(f"{name} = {sizes[name]}" for name in symbols if name in sizes)
    expected = param.text + (f" with {known}" if known else "")
    raise ArgumentError("call", program, f"{label} should be {expected}, and is {describe(array)}", fix)


def outs_of(out: Any, returns_tuple: bool) -> Sequence[Any]:
    """What the caller passed as `out`, one for each result."""
    if out is None:
        return ()
    return out if isinstance(out, tuple) or (isinstance(out, list) and returns_tuple) else (out,)


def _destinations(
    signature: Signature, given: Sequence[Any], out: Any, specs: Collection[str], sizes: Sizes
) -> dict[str, Array]:
    """Check the caller's arrays that the call writes, and return them by name."""
    program, outputs, outs = signature.name, signature.outputs, outs_of(out, signature.returns_tuple)
    if out is not None and len(outs) != len(outputs):
        reason = f"it gives {len(outputs)} results, and `out` has room for {len(outs)}"
        raise ArgumentError("call", program, reason, "pass a tuple with one array for each result")
    updated = [
        (param, value)
        for param, value in zip(signature.params, given)
        if isinstance(param, ArrayParam) and param.updated and param.name not in specs
    ]
    destinations, labels = {}, {}
    for param, value in [*zip(outputs, outs), *updated]:
        label = labels[param.name] = f"{'updated argument' if param.updated else '`out` for'} {param.name!r}"
        if param.name in specs:
            _check_array(program, label, param, value, sizes)
            continue
        array = as_array(value, "out")
        is_copy = isinstance(array, np.ndarray) and array is not value and array.flags.owndata  # as of a list
        if array is None or is_copy:
            reason = f"{label} should be {param.text}, and is {describe(value)}"
            raise ArgumentError("call", program, reason, "pass a NumPy, CuPy or PyTorch array")
        _check_array(program, label, param, array, sizes)
        if obstacle := why_not_writable(value, array) or _gradient_needed(array):
            fix = "pass a copy" if param.updated else "pass a copy, or leave `out` out"
            raise ArgumentError("call", program, f"{label} {obstacle}", fix)
        destinations[param.name] = array
    for first, second in () if signature.follows_c else combinations(destinations, 2):
        if overlap(destinations[first], destinations[second], exactly=True):
            reason = f"{labels[first]} and {labels[second].removeprefix('`out` ')} share memory"
            raise ArgumentError("call", program, reason, "give each result an array of its own")
    return destinations


def _check_aliases(arguments: Arguments) -> None:
    """Raise if a written array overlaps another in a way that no two pointers could."""
    for (name, first), (other, second) in combinations(arguments.inputs.items(), 2):
        is_written = name in arguments.destinations or other in arguments.destinations
        fits_pointers = is_same_view(first, second) or (is_plain(first) and is_plain(second))
        if is_written and not fits_pointers and overlap(first, second, exactly=True):
            reason = f"arguments {name!r} and {other!r} share memory, and one of them is not contiguous"
            raise ArgumentError("call", arguments.signature.name, reason, "pass a copy of one")


def _check_one_device(arguments: Arguments) -> None:
    named = arguments.inputs | {f"out ({name})": array for name, array in arguments.destinations.items()}
    holders = {device_of(array): name for name, array in named.items() if array.nbytes}
    holders.pop(None, None)
    if len(holders) > 1:
        reason = " and ".join(f"{name!r} is on GPU {device}" for device, name in holders.items())
        raise ArgumentError("call", arguments.signature.name, reason, "move the arrays to one GPU")


def refuse_gradients(arguments: Arguments) -> None:
    """Raise if an argument needs a gradient: autograd would treat the kernel's result as a constant."""
    if "torch" not in sys.modules:
        return
    for param, value in zip(arguments.signature.params, arguments.given):
        if why := _gradient_needed(value):
            fix = f"pass {param.name}.detach()"
            if why == _BACKWARD:
                fix += ", or call under torch.no_grad(); to get gradients, use as_torch_op with backward=..."
            raise ArgumentError("call", arguments.signature.name, f"argument {param.name!r} {why}", fix)


def _gradient_needed(value: Any) -> str:
    """The reason to refuse a tensor (or a list of them) that autograd tracks, or "" if it tracks none."""
    if isinstance(value, list | tuple):
        return next(filter(None, map(_gradient_needed, value)), "")
    if not is_torch(value):
        return ""
    torch = sys.modules["torch"]
    if torch.autograd.forward_ad.unpack_dual(value).tangent is not None:
        return _FORWARD
    return _BACKWARD if value.requires_grad and torch.is_grad_enabled() else ""


def check_narrow_sizes(program: str, sizes: Mapping[str, int]) -> None:
    """Raise if a symbolic size does not fit in int32, as it must for a kernel with 32-bit indices."""
    if (largest := max(sizes.values(), default=0)) >= 2**31:
        reason = f"its indices have 32 bits, and a size is {largest}"
        raise ArgumentError("call", program, reason, "build it without index_bits=32")


def index_error(program: str, tensor: str) -> KernelError:
    """What a call raises when an index that was read from data is out of range."""
    reason = f"an index into {tensor!r} is out of range"
    return KernelError(
        "run", program, reason, "keep each index in [-n, n), where n is that dimension's length"
    )
