"""Matching the pointers of a hand-written kernel with the arrays of one call."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from workbench.errors import ArgumentError
from workbench.runtime.launcher.arrays import (
    Array,
    as_array,
    byte_strides,
    cuda_interface,
    dtype_name,
    is_struct,
)
from workbench.runtime.launcher.scalars import describe
from workbench.runtime.launcher.signature import ArrayParam, PointerParam, ScalarParam, Signature
from workbench.runtime.launcher.struct_dtypes import check_struct_dtype, padding_of, struct_advice

_STORABLE = ("bool", "int", "uint", "float", "bfloat", "complex", "void", "bytes")  # how dtypes' names begin
_ADDRESSES_ADVICE = (
    "a pointer to pointers takes only GPU addresses, as uint64, which the simulator cannot follow; "
    "use one array and a stride, or a struct with a fixed array of pointers"
)


def resolve_pointers(signature: Signature, given: Sequence[Any], specs: Collection[str]) -> Signature:
    """The signature of this call: each pointer becomes an array of its argument's shape and dtype."""
    params, unwritable = list(signature.params), []
    for position, (param, value) in enumerate(zip(signature.params, given)):
        if not isinstance(param, PointerParam):
            continue
        if not param.or_scalar and _is_zero(value):
            value = None  # as in C
        if value is None or (param.or_scalar and isinstance(value, int | float | np.generic)):
            dtype = "null" if value is None else param.or_scalar
            params[position] = ScalarParam(param.name, dtype, declared=param.text)
            continue
        array = value if param.name in specs else _pointed_array(signature.name, param, value)
        _check_elements(signature.name, param, array)
        is_writable = param.name in specs or not why_not_writable(value, array)
        unwritable += [param.name] * (param.updated and not is_writable)
        dtype, shape = dtype_name(array), tuple(array.shape)
        text = f"{dtype}[{', '.join(map(str, shape))}]"
        updated, padding = param.updated and is_writable, padding_of(param) if param.fields else b""
        params[position] = ArrayParam(param.name, dtype, shape, text, updated, padding)
    return signature._replace(params=tuple(params), unwritable=tuple(unwritable))


def _is_zero(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool) and bool(value == 0)


def _pointed_array(program: str, param: PointerParam, value: Any) -> Array:
    # A list would be copied, and what the kernel wrote to it lost.
    array = None if isinstance(value, list | tuple | range) else as_array(value, param.name)
    if array is None:
        reason = f"argument {param.name!r} is for a {param.text}, and is {describe(value)}"
        fix = "pass a NumPy, CuPy or PyTorch array, or None for a null pointer"
        if _takes_addresses(param):
            fix = _ADDRESSES_ADVICE
        elif param.fields:
            fix = f"take the struct by value, or pass an array {struct_advice(param)}"
        raise ArgumentError("call", program, reason, fix)
    return array


def _takes_addresses(param: PointerParam) -> bool:
    return bool(param.dtypes) and param.text.count("*") > 1


def _check_elements(program: str, param: PointerParam, array: Any) -> None:
    dtype, itemsize = dtype_name(array), array.dtype.itemsize
    if not dtype.startswith(_STORABLE) or getattr(array.dtype, "hasobject", False):
        fits, fix = False, "pass an array of numbers"
    elif not param.size:
        return
    elif is_struct(array) and itemsize == param.size:
        fits = True
    elif param.dtypes:
        fits, fix = dtype in param.dtypes, f"convert it to {param.dtypes[0]}, or change the parameter's type"
        fix = _ADDRESSES_ADVICE if _takes_addresses(param) else fix
    else:  # a struct, which may also be a row of numbers
        fits = dtype == "uint8" or param.size in (
            itemsize,
            itemsize * (array.shape[-1] if array.shape else 1),
        )
        fix = f"pass an array {struct_advice(param)}; one element has {param.size} bytes"
    if not fits:
        got = f"an array of {itemsize}-byte structs" if is_struct(array) else describe(array)
        raise ArgumentError(
            "call", program, f"argument {param.name!r} is for a {param.text}, and is {got}", fix
        )
    check_struct_dtype(program, param, array)


def read_only_error(signature: Signature, name: str) -> ArgumentError:
    """What a call raises when the kernel writes to an array that cannot take the results."""
    if name in signature.unwritable:
        reason, fix = f"it writes to {name!r}, and that array is read-only", "pass a copy"
    else:
        reason, fix = f"it writes to {name!r}, which it declares const", "remove the `const`"
    return ArgumentError("call", signature.name, reason, fix)


def why_not_writable(value: Any, array: Array) -> str:
    _, read_only = cuda_interface(value).get("data", (0, False))
    if read_only or (isinstance(array, np.ndarray) and not array.flags.writeable):
        return "is read-only"
    if array.nbytes and any(n > 1 and not step for n, step in zip(array.shape, byte_strides(array))):
        return "is broadcast, so its elements share memory"
    return ""
