"""Tensors, as a program's Python code sees them."""

from __future__ import annotations

import inspect
import math
import sys
from collections.abc import Callable, Container, Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np

from workbench.arith import bounds, simplify
from workbench.errors import ProgramError
from workbench.frontend.access import Place, confine_reads
from workbench.frontend.graph import Computed
from workbench.frontend.promotion import Typed, cast
from workbench.frontend.specs import MAX_RANK
from workbench.frontend.values import Arithmetic, Value, typed
from workbench.ir import INDEX, Buffer, Checked, Const, Element, Expr, Role, variable

_DEFAULT_LOOPS = "ijlmnopq"  # k is left for reductions


@dataclass
class Recording:
    """What one trace has met so far."""

    names: set[str] = field(default_factory=set)
    known: set[Buffer] = field(default_factory=set)
    tensors: list[Computed] = field(default_factory=list)
    places: dict[Element, Place] = field(default_factory=dict)


RECORDING: ContextVar[Recording] = ContextVar("recording")


def fresh_name(wanted: str, taken: Container[str]) -> str:
    name, number = wanted, 1
    while name in taken:
        number += 1
        name = f"{wanted}_{number}"
    return name


class Tensor(Arithmetic):
    """An input or a computed tensor. Index it to get an element; one of shape () is an element itself."""

    __slots__ = ("buffer",)

    def __init__(self, buffer: Buffer) -> None:
        if len(buffer.shape) > MAX_RANK or math.prod(buffer.static_shape or ()) >= 2**62:
            reason = f"the limits are {MAX_RANK} dimensions and 2**62 elements"
            raise ProgramError("make", f"the tensor {buffer.name!r}", reason, "use a smaller shape")
        self.buffer = buffer

    @property
    def name(self) -> str:
        return self.buffer.name

    @property
    def shape(self) -> tuple[Any, ...]:
        """Plain ints, and traced values for symbolic sizes."""
        return tuple(
            size.value if isinstance(size, Const) else Value(typed(size)) for size in self.buffer.shape
        )

    @property
    def ndim(self) -> int:
        return len(self.buffer.shape)

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.buffer.dtype.numpy

    def __len__(self) -> int:
        return int(self.shape[0])

    def __repr__(self) -> str:
        return f"Tensor({self.name!r}, {self.shape}, {self.buffer.dtype})"

    def as_operand(self) -> Value:
        if self.ndim:
            fix = f"work on one element, as in wb.compute({self.name}.shape, lambda *i: 2 * {self.name}[i])"
            raise ProgramError("compute with", f"all of {self.name!r}", "operators take single elements", fix)
        return self[()]

    def __iter__(self) -> NoReturn:
        raise ProgramError(
            "iterate over", repr(self.name), "it has no data while tracing", "reduce over a wb.axis"
        )

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        fix = "define a new tensor with wb.compute and return it"
        raise ProgramError("assign to", repr(self.name), "a tensor is defined once, element by element", fix)

    def __getitem__(self, key: Any) -> Value:
        given = key if isinstance(key, tuple) else (key,)
        if len(given) != self.ndim or any(isinstance(index, slice | list) or index is ... for index in given):
            reason = f"it takes {self.ndim} integer indices, and no slices"
            raise ProgramError(
                "index", f"{self.name!r} with {key}", reason, "give one index for each dimension"
            )
        element = Element(self.buffer, tuple(map(self._index, given, self.buffer.shape)))
        if recording := RECORDING.get(None):
            caller = sys._getframe(1)
            recording.places.setdefault(element, (caller.f_code.co_filename, caller.f_lineno))
        return Value(Typed(cast(element, element.dtype.computed_as), element.dtype))

    def _index(self, given: Any, extent: Expr) -> Expr:
        index = typed(given).expr
        if not index.dtype.is_integer:
            fix = "divide with //, or convert with astype('int64')"
            raise ProgramError("index", f"{self.name!r} with `{index}`", f"that is a {index.dtype}", fix)
        if index.dtype is not INDEX and not isinstance(index, Const):
            return Checked(index, extent, self.name)
        index = simplify(cast(index, INDEX)) if not index.variables else index
        return simplify(extent + index) if isinstance(index, Const) and index.value < 0 else index


def as_extent(given: Any) -> Expr:
    extent = typed(given).expr
    extent = simplify(cast(extent, INDEX)) if extent.dtype.is_integer else extent
    if (
        extent.dtype is not INDEX
        or extent.buffers
        or any(var.role is not Role.SIZE for var in extent.variables)
    ):
        fix = (
            "use whole numbers and tensors' sizes; a keyword-only parameter is a constant, and wb.where masks"
        )
        raise ProgramError(
            "use", f"`{given}` as a size", "a size must be an integer that the shapes decide", fix
        )
    if bounds(extent)[1] < 0:
        raise ProgramError("use", f"{given} as a size", "it is negative", "check the shapes of the arguments")
    return extent


def compute(shape: Any, fn: Callable[..., Any], name: str | None = None) -> Tensor:
    """A tensor whose element at (i, j, ...) is `fn(i, j, ...)`. Its loops take the names of fn's parameters."""
    recording = RECORDING.get(None)
    if recording is None:
        raise ProgramError(
            "call", "wb.compute here", "no program is being traced", "call it inside a @wb.program"
        )
    name = fresh_name(str(name) if name else f"T{len(recording.tensors)}", recording.names)
    recording.names.add(name)
    sizes = shape if isinstance(shape, Iterable) else (shape,)
    extents = tuple(map(as_extent, sizes))
    axes = tuple(variable(n, 0, e, f"{name}[]") for n, e in zip(_loop_names(fn, len(extents), name), extents))

    result = fn(*(Value(typed(axis)) for axis in axes))
    if result is None:
        raise ProgramError("define", repr(name), "its function returned None", "return the element's value")
    value = typed(result)
    for stray in sorted(value.expr.variables.difference(axes), key=str):
        if stray.role is Role.LOOP:
            reason = f"{stray.name!r} is used outside the reduction or tensor that it belongs to"
            fix = f"reduce over it, as in wb.sum(..., {stray.name}), or make it a parameter of this function"
            raise ProgramError("define", repr(name), reason, fix)
    for foreign in value.expr.buffers - recording.known:
        reason = f"it reads {foreign.name!r}, which belongs to another trace"
        raise ProgramError("define", repr(name), reason, "pass that tensor as an argument")

    tensor = Tensor(Buffer(name, value.type, extents))
    body = confine_reads(cast(value.expr, value.type.computed_as), axes, recording.places)
    recording.tensors.append(Computed(tensor.buffer, axes, body))
    recording.known.add(tensor.buffer)
    return tensor


def _loop_names(fn: Callable[..., Any], rank: int, tensor: str) -> list[str]:
    try:
        bound = inspect.signature(fn).bind(*range(rank))
    except (TypeError, ValueError):
        reason = f"its shape has {rank} dimensions, so it needs a function of {rank} indices"
        raise ProgramError("define", repr(tensor), reason, "write one parameter for each, or *idx") from None
    names = [name for name, index in bound.arguments.items() if isinstance(index, int)]
    spare = [*_DEFAULT_LOOPS, *(f"i{place}" for place in range(len(_DEFAULT_LOOPS), rank + len(names)))]
    return (names + [name for name in spare if name not in names])[:rank]
