"""Converting the arguments that are passed by value: numbers, and C's vectors and structs."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from decimal import Decimal
from functools import partial
from typing import Any

import numpy as np

from workbench.errors import ArgumentError
from workbench.runtime.launcher.arrays import dtype_name, is_struct, numpy_dtype, on_device_of, plain_numpy
from workbench.runtime.launcher.signature import ScalarParam
from workbench.runtime.launcher.struct_dtypes import check_struct_dtype, lanes_as_fields, struct_advice


def scalar_converter(program: str, param: ScalarParam) -> Callable[[Any], Any]:
    """A function that converts a number to the parameter's dtype, and raises if the number does not fit."""
    if param.dtype == "null":
        return lambda value: np.uint64(0)
    if param.dtype.startswith("void") or param.lanes > 1:
        return partial(_packed, program, param)
    if param.dtype.startswith(("integer", "number")):
        return partial(_untyped, program, param)
    dtype = numpy_dtype(param.dtype)
    if dtype.kind == "c":
        return partial(_complex, program, param)
    make, (low, high) = dtype.type, _open_range(dtype)
    accepted = (bool,) if dtype.kind == "b" else (int, bool) if dtype.kind in "iu" else (float, int, bool)

    def to_scalar(value: Any) -> Any:
        number = value if type(value) in accepted else python_number(value)
        if param.declared and type(number) in (int, float) and type(number) not in accepted:
            number = int(number) if number % 1 == 0 else None  # 3.0 is an int, and 1 a bool
        elif type(number) not in accepted:
            number = None
        if number is None:
            reason = f"argument {param.name!r} should be a scalar of {param.text}, and is {describe(value)}"
            fix = "pass such a number" + ", or build a kernel for this argument" * (not param.declared)
            raise ArgumentError("call", program, reason, fix)
        if low < number < high or (type(number) is float and not math.isfinite(number)):
            return make(number)
        if param.overflows:
            return make(math.inf if number > 0 else -math.inf)
        reason = f"argument {param.name!r} is {_short(number)}, which does not fit {param.text}"
        fix = (
            "give it a wider type" if param.declared else "pass a NumPy scalar of a wider type to the program"
        )
        raise ArgumentError("call", program, reason, fix)

    return to_scalar


def _untyped(program: str, param: ScalarParam, value: Any) -> Any:
    """A number for a PTX parameter, which has a width but no sign, and may not say whether it is a float."""
    bits, number = param.dtype.removeprefix("integer").removeprefix("number"), python_number(value)
    if param.dtype.startswith("number") and isinstance(number, float) and bits != "8":
        dtype = "bfloat16" if bits == "16" and dtype_name(np.asarray(value)) == "bfloat16" else f"float{bits}"
    else:
        dtype = "u" * (isinstance(number, int | float) and number >= 2 ** (int(bits) - 1)) + f"int{bits}"
    return scalar_converter(program, param._replace(dtype=dtype))(value)


def _complex(program: str, param: ScalarParam, value: Any) -> Any:
    if not isinstance(number := python_number(value), int | float | complex):
        reason = f"argument {param.name!r} should be a complex number, and is {describe(value)}"
        raise ArgumentError("call", program, reason, "pass such a number")
    return numpy_dtype(param.dtype).type(number)


def _packed(program: str, param: ScalarParam, value: Any) -> np.void:
    """A struct or a vector, such as a float4, as its bytes."""
    size = numpy_dtype(param.dtype).itemsize * param.lanes
    is_numpy = isinstance(value, np.ndarray | np.generic)
    if param.lanes > 1 and (isinstance(value, list | tuple) or (is_numpy and value.ndim == 1)):
        if len(value) == param.lanes:
            lanes = map(scalar_converter(program, param._replace(lanes=1)), value)
            return np.void(b"".join(lane.tobytes() for lane in lanes))
    elif is_numpy and value.nbytes == size and _may_give_bytes(param, value):
        check_struct_dtype(program, lanes_as_fields(param), value)
        return np.void(plain_numpy(np.asarray(value)).tobytes())
    got = describe(value) + (f" of {value.nbytes} bytes" if is_numpy else "")
    reason = f"argument {param.name!r} should be a {param.text} of {size} bytes, and is {got}"
    fix = f"pass {param.lanes} numbers" if param.lanes > 1 else f"pass one element {struct_advice(param)}"
    if param.fields is not None:
        fix = f"pass a tuple, a dict or a dataclass with its fields, or one element {struct_advice(param)}"
    elif param.lanes == 1 and not is_numpy:
        reason += "; the fields of a union, of a struct with bit-fields and of a struct in PTX are not known"
    raise ArgumentError("call", program, reason, fix)


def _may_give_bytes(param: ScalarParam, value: Any) -> bool:
    """Whether NumPy's value may be copied as it is. A vector's lanes must have the right type for that."""
    if is_struct(value):
        return not value.dtype.hasobject
    return value.ndim > 0 and (dtype_name(value) == param.dtype if param.lanes > 1 else value.dtype != object)


def _open_range(dtype: np.dtype[Any]) -> tuple[float, float]:
    """The exclusive bounds of the dtype's values. For floats, they are the first that round to infinity."""
    if dtype.kind in "biu":
        return (-1, 2) if dtype.kind == "b" else (np.iinfo(dtype).min - 1, np.iinfo(dtype).max + 1)
    info = (np if issubclass(dtype.type, np.floating) else sys.modules["ml_dtypes"]).finfo(dtype)
    if dtype.itemsize == 1:
        return -math.nextafter(info.max, math.inf), math.nextafter(info.max, math.inf)
    limit = 2**info.maxexp - 2 ** (info.maxexp - info.nmant - 2)
    return (-limit, limit) if dtype.itemsize == 8 else (-float(limit), float(limit))  # floats compare faster


def _short(number: Any) -> str:
    return f"{Decimal(number):.3g}" if isinstance(number, int) and abs(number) > 10**30 else str(number)


def python_number(value: Any) -> Any:
    """The bool, int or float that a scalar or a 0-d array holds. Anything else comes back as it is."""
    if getattr(value, "shape", None) == () and hasattr(value, "item"):
        with on_device_of(value):
            return value.item()
    return next((kind(value) for kind in (bool, int, float) if isinstance(value, kind)), value)


def describe(value: Any) -> str:
    if hasattr(value, "shape") and hasattr(value, "dtype") and not isinstance(value, np.generic | type):
        return f"{dtype_name(value)}[{', '.join(map(str, value.shape))}]"
    return (
        f"the {type(value).__name__} {_short(value)}"
        if isinstance(value, int | float | np.generic)
        else f"a {type(value).__name__}"
    )
