"""Structs that are passed by value, given as tuples, dicts or objects.

A call takes each apart into arguments of their own, such as `A.width` and `A.elements`. So the checks, the
oracles and the tuner see only numbers and arrays. A launch packs them into the struct's bytes again.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral
from types import SimpleNamespace
from typing import Any

import numpy as np

from workbench.errors import ArgumentError
from workbench.runtime.launcher.arrays import is_struct, numpy_dtype
from workbench.runtime.launcher.scalars import describe
from workbench.runtime.launcher.signature import Container, Packing, PointerParam, ScalarParam, Signature

ADDRESS_BYTES = 8


def take_apart(signature: Signature, given: Sequence[Any]) -> tuple[Signature, Sequence[Any]]:
    """The signature and the arguments with each struct's fields in its place. NumPy's structs stay whole."""
    if not signature.has_structs or not any(map(_has_parts, signature.params, given)):
        return signature, given
    leaves, packings = [], []
    for param, value in zip(signature.params, given):
        if _describes_tensor(param, value):
            boxes = _box_and_swizzle(signature.name, param, value)
            leaves.append((PointerParam(param.name, "tensor map", (), 0, True), value[0]))
            rest = Container(tuple(value[1:]), (), (None,))
            packings.append(Packing(param.name, _size_of(param), ((param.name, 0),), rest, boxes))
            continue
        parts = _StructParts(signature.name)
        container = parts.add(param, (), 0, value)
        leaves += parts.leaves
        packings.append(Packing(param.name, _size_of(param), tuple(parts.offsets.items()), container))
    params, values = tuple([param for param, _ in leaves]), [value for _, value in leaves]
    return signature._replace(params=params, has_structs=False, packings=tuple(packings)), values


def put_together(signature: Signature, values: Sequence[Any]) -> list[Any]:
    """The inverse of `take_apart`: one argument for each C parameter, of the kind that the caller passed."""
    if not signature.packings:
        return list(values)
    leaves = iter(values)
    return [_rebuilt(packing.container, leaves) for packing in signature.packings]


def packed_bytes(packing: Packing, scalars: Mapping[str, Any]) -> bytes:
    """A struct's bytes, from NumPy scalars by name. Padding is zero, and so is a field that has no scalar."""
    data = bytearray(packing.size)
    for name, offset in packing.offsets:
        if name in scalars:
            data[offset : offset + scalars[name].nbytes] = scalars[name].tobytes()
    return bytes(data)


def _has_parts(param: Any, value: Any) -> bool:
    is_known_struct = isinstance(param, ScalarParam) and param.fields is not None
    return (is_known_struct and not isinstance(value, np.ndarray | np.generic)) or _describes_tensor(
        param, value
    )


def _describes_tensor(param: Any, value: Any) -> bool:
    """Whether it is for a tensor map, and is not the 128 bytes themselves."""
    return (
        isinstance(param, ScalarParam)
        and param.is_tensor_map
        and not (isinstance(value, np.ndarray | np.generic) and is_struct(value))
    )


def _box_and_swizzle(program: str, param: ScalarParam, value: Any) -> tuple[tuple[int, ...], int]:
    match value:
        case tuple((array, [*box], *swizzle)) if len(swizzle) <= 1 and all(
            isinstance(n, Integral) for n in (*box, *swizzle)
        ):
            if len(box) == len(getattr(array, "shape", ())) > 0 and {*swizzle} <= {0, 32, 64, 128}:
                return tuple(map(int, box)), int(sum(swizzle))
    fix = "pass (array, box, swizzle), with an extent in the box for each of the array's dimensions"
    fix += ", and a swizzle of 0, 32, 64 or 128 bytes"
    raise ArgumentError("call", program, f"argument {param.name!r} does not describe a tensor map", fix)


def _size_of(param: ScalarParam | PointerParam) -> int:
    if isinstance(param, PointerParam):
        return ADDRESS_BYTES
    return numpy_dtype(param.dtype.replace("integer", "int")).itemsize * param.lanes


class _StructParts:
    """Collects the numbers and pointers of one argument, each with its value and its offset."""

    def __init__(self, program: str) -> None:
        self.program = program
        self.leaves: list[tuple[Any, Any]] = []
        self.offsets: dict[str, int] = {}

    def add(self, param: Any, shape: tuple[int, ...], offset: int, value: Any) -> Container | None:
        """Add a parameter or a field, which is a fixed array if it has a shape."""
        if shape:
            return self._add_array(param, shape, offset, value)
        if not _has_parts(param, value):
            self.leaves.append((param, value))
            self.offsets[param.name] = offset
            return None
        kind, values = self._field_values(param, value)
        parts = [
            self.add(inner._replace(name=f"{param.name}.{inner.name}"), extents, offset + start, item)
            for (start, inner, extents), item in zip(param.fields, values)
        ]
        return Container(kind, tuple([field.param.name for field in param.fields]), tuple(parts))

    def _add_array(self, param: Any, shape: tuple[int, ...], offset: int, value: Any) -> Container:
        is_numpy = isinstance(value, np.ndarray) and value.ndim > 0 and isinstance(param, ScalarParam)
        if not (is_numpy or isinstance(value, list | tuple)) or len(value) != shape[0]:
            declared = param.text + "".join(f"[{extent}]" for extent in shape)
            got = describe(value) + (f" of {len(value)}" if isinstance(value, list | tuple) else "")
            reason = f"argument {param.name!r} should be a {declared}, and is {got}"
            raise ArgumentError("call", self.program, reason, f"pass a list of {shape[0]}")
        step = math.prod(shape[1:]) * _size_of(param)
        parts = [
            self.add(param._replace(name=f"{param.name}[{index}]"), shape[1:], offset + index * step, item)
            for index, item in enumerate(value.tolist() if is_numpy and not is_struct(value) else value)
        ]
        return Container(value.dtype if is_numpy else _sequence_kind(value), (), tuple(parts))

    def _field_values(self, param: Any, value: Any) -> tuple[type, Sequence[Any]]:
        """The kind of container that a struct came in, and its values in the order of the C fields."""
        names = [field.param.name for field in param.fields]
        subject = f"argument {param.name!r} is for a {param.text}"
        declared = ", ".join(
            f"{inner.name}: {inner.text}" + "".join(f"[{extent}]" for extent in shape)
            for _, inner, shape in param.fields
        )
        fix = f"pass a tuple, a dict or a dataclass with its fields ({declared})"
        if (named := _by_name(value)) is None:
            if not isinstance(value, list | tuple):
                raise ArgumentError("call", self.program, f"{subject}, and is {describe(value)}", fix)
            if len(value) != len(names):
                reason = f"{subject}, which has {len(names)} field{'s' * (len(names) != 1)}, not {len(value)}"
                raise ArgumentError("call", self.program, reason, fix)
            return _sequence_kind(value), value
        if extra := [name for name in named if name not in names]:
            raise ArgumentError("call", self.program, f"{subject}, which has no field {extra[0]!r}", fix)
        if missing := [name for name in names if name not in named]:
            raise ArgumentError("call", self.program, f"{subject}, and lacks the field {missing[0]!r}", fix)
        return dict if isinstance(value, Mapping) else type(value), [named[name] for name in names]


def _sequence_kind(value: Any) -> type:
    return list if isinstance(value, list) else tuple


def _by_name(value: Any) -> Mapping[str, Any] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, SimpleNamespace):
        return vars(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return dict(zip(value._fields, value)) if isinstance(value, tuple) and hasattr(value, "_fields") else None


def _rebuilt(container: Container | None, leaves: Iterator[Any]) -> Any:
    if container is None:
        return next(leaves)
    kind, values = container.kind, [_rebuilt(part, leaves) for part in container.parts]
    if isinstance(kind, tuple):
        return *values, *kind
    if isinstance(kind, np.dtype):
        return np.array(values, kind)
    if kind in (list, tuple):
        return kind(values)
    named = dict(zip(container.names, values))
    if kind is dict:
        return named
    if issubclass(kind, tuple):
        return kind._make(named[name] for name in kind._fields)
    made = kind.__new__(kind)  # its own __init__ may take other arguments, or change the values
    for name, value in named.items():
        object.__setattr__(made, name, value)
    return made
