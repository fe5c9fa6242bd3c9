"""A kernel's parameters and outputs as plain data, with shapes as formulas of the symbolic sizes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

Sizes = dict[str, int]  # the values of the symbolic sizes, by name
# A number, a symbolic size's name, or a NumPy function's name and its operands: ("subtract", "n", 2).
Formula = int | float | str | tuple[Any, ...]
_NOT_IN_NUMPY = {"rsqrt": lambda x: 1 / np.sqrt(x), "erf": math.erf}


class ArrayParam(NamedTuple):
    """An array that a kernel takes, gives, or passes from one launch to the next."""

    name: str
    dtype: str
    shape: tuple[Formula, ...]
    text: str  # its dtype and shape as messages show them
    updated: bool = False  # whether it is an argument that the kernel writes in place
    padding: bytes = b""  # for C structs: 1 for each byte of one that is in no field
    order: tuple[int, ...] = ()  # of the dimensions in the memory that the kernel reads: see layouts.py

    def shape_at(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        return extents_at(self.shape, sizes)


class StructField(NamedTuple):
    offset: int  # in bytes
    param: Any  # a ScalarParam or a PointerParam, with the field's name and type
    shape: tuple[int, ...] = ()  # if it is a fixed array of those


class ScalarParam(NamedTuple):
    """A number that a kernel takes at run time. In C, it may also be a vector, a struct or a null pointer.

    Besides NumPy's names, `dtype` may be "null", or for PTX "integer32" (of either sign) or "number32" (an
    integer or a float), in any width. A struct of 12 bytes is a "void96", as in NumPy.
    """

    name: str
    dtype: str
    overflows: bool = False  # whether a number too large for the dtype becomes infinite, not an error
    declared: str = ""  # its type in C or PTX, if it was written by hand
    lanes: int = 1  # 4 for a float4
    fields: tuple[StructField, ...] | None = None  # of a struct, if they are known
    # Whether it may be a `CUtensorMap`, which takes an array, a box and a swizzle.
    is_tensor_map: bool = False

    @property
    def text(self) -> str:
        return self.declared or self.dtype


class PointerParam(NamedTuple):
    """A pointer in C or PTX, which takes an array of any shape. Each call turns it into an ArrayParam."""

    name: str
    text: str
    dtypes: tuple[str, ...]  # those that it takes; none for a pointer to void or to a struct
    size: int  # of the element or struct, in bytes; 0 for void
    updated: bool  # whether the kernel may write through it
    or_scalar: str = ""  # the dtype of a number in its place, as PTX cannot always tell one from a pointer
    fields: tuple[StructField, ...] | None = None  # of the struct that it points to, if they are known


class Container(NamedTuple):
    """The Python object that held a struct's fields, or the elements of a fixed array."""

    # Its class, or the dtype of a NumPy array. For a tensor map, the tuple's items after the array.
    kind: Any
    names: tuple[str, ...]
    parts: tuple[Any, ...]  # for each field or element, its own Container or None


class Packing(NamedTuple):
    """How a parameter in C is made of a call's parameters, once structs are taken apart."""

    name: str
    size: int  # in bytes
    offsets: tuple[tuple[str, int], ...]  # by the call's parameter
    container: Container | None  # None unless it is a struct that was taken apart
    # For a tensor map of its one array: the box and the swizzle.
    boxes: tuple[tuple[int, ...], int] | None = None


class Signature(NamedTuple):
    """A kernel's name, its parameters in the order of a call's arguments, and the arrays that it returns."""

    name: str
    params: tuple[Any, ...]  # ArrayParams and ScalarParams, and PointerParams until a call has resolved them
    outputs: tuple[ArrayParam, ...]
    returns_tuple: bool
    preconditions: tuple[tuple[Any, ...], ...] = ()  # each with the fields of frontend.graph.Precondition
    defaults: tuple[tuple[str, Any], ...] = ()  # by parameter
    follows_c: bool = False  # whether arguments that overlap are one piece of memory, as pointers are
    unwritable: tuple[str, ...] = ()  # the pointers that are not const, and got read-only arrays
    has_structs: bool = False  # whether a parameter is a tensor map, or a struct whose fields are known
    packings: tuple[Packing, ...] = ()  # one for each C parameter, if `params` has the fields of a struct
    adapter: Any = None  # as in frontend.graph.Graph

    @property
    def declared_names(self) -> list[str]:
        """The names of the parameters as the kernel declares them, where a struct is one."""
        return [param.name for param in self.packings or self.params]

    @property
    def array_places(self) -> dict[int, tuple[int, int]]:
        """By each array's position: that of the declared parameter with its pointer, and the offset there."""
        packed = [(at, offset) for at, packing in enumerate(self.packings) for _, offset in packing.offsets]
        arrays = (at for at, param in enumerate(self.params) if isinstance(param, ArrayParam))
        return {at: packed[at] if packed else (at, 0) for at in arrays}

    @property
    def has_pointers(self) -> bool:
        return self.follows_c and any(isinstance(param, PointerParam) for param in self.params)

    @property
    def inputs(self) -> list[ArrayParam]:
        return [param for param in self.params if isinstance(param, ArrayParam)]

    @property
    def orders(self) -> dict[str, tuple[int, ...]]:
        """The orders of the inputs that are not read as row-major."""
        return {param.name: param.order for param in self.inputs if param.order}

    def with_orders(self, orders: Mapping[str, tuple[int, ...]]) -> Self:
        params = [p._replace(order=orders[p.name]) if p.name in orders else p for p in self.params]
        return self._replace(params=tuple(params))

    @property
    def results(self) -> list[ArrayParam]:
        """The arrays that a call writes: the outputs, and then the arguments that it updates in place."""
        return [*self.outputs, *(param for param in self.inputs if param.updated)]

    @property
    def params_text(self) -> str:
        return ", ".join(f"{param.name}: {param.text}" for param in self.params)


def value_at(formula: Formula, sizes: Mapping[str, int]) -> Any:
    if not isinstance(formula, tuple):
        return sizes[formula] if isinstance(formula, str) else formula
    name, *operands = formula
    with np.errstate(all="ignore"):
        return (_NOT_IN_NUMPY.get(name) or getattr(np, name))(*[value_at(part, sizes) for part in operands])


def extents_at(formulas: Sequence[Formula], sizes: Mapping[str, int]) -> tuple[int, ...]:
    """Evaluate a shape. An extent such as n - 2 is empty where it would be negative, as a slice is."""
    return tuple([max(int(value_at(formula, sizes)), 0) for formula in formulas])


def symbols_in(formulas: Sequence[Formula]) -> Iterator[str]:
    """The names of the symbolic sizes that the formulas use."""
    for formula in formulas:
        if isinstance(formula, tuple):
            yield from symbols_in(formula[1:])
        elif isinstance(formula, str):
            yield formula
