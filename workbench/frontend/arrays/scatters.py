"""Scatters: `X.at[index].add(values)` and its kin, and NumPy's functions that come down to them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench import ir
from workbench.arith import prove
from workbench.frontend.array_syntax import OPERATIONS
from workbench.frontend.arrays import shapes
from workbench.frontend.arrays.creation import zeros
from workbench.frontend.arrays.definition import Cell, derive
from workbench.frontend.arrays.dispatch import implements, name_of, shaped_by_data, unsupported
from workbench.frontend.arrays.elementwise import elementwise, require_same_kind
from workbench.frontend.arrays.indexing import is_mask, selection
from workbench.frontend.arrays.operands import as_operand, as_tensor, as_type, element_of, extents_of, type_of
from workbench.frontend.arrays.scans import whole_tensor
from workbench.frontend.arrays.views import reshaped
from workbench.frontend.promotion.typed_expr import requirements_of
from workbench.frontend.range_checks.requirements import Complaint, Requirements, inside_loops, within
from workbench.frontend.states import as_values
from workbench.frontend.tensors import Tensor
from workbench.frontend.traced_values import Value

_UFUNCS: dict[str, Any] = {"add": np.add, "max": np.maximum, "min": np.minimum}


@implements("at")
@dataclass(frozen=True)
class Updates:
    """What `X.at` and `X.at[index]` give."""

    tensor: Tensor
    key: Any = ...

    def __getitem__(self, key: Any) -> "Updates":
        return Updates(self.tensor, key)

    def add(self, values: Any) -> Tensor:
        """A new tensor, as after `np.add.at` on a copy: each of repeated indices adds its value."""
        return scatter("add", self.tensor, self.key, values)

    def max(self, values: Any) -> Tensor:
        """A new tensor, as after `np.maximum.at` on a copy."""
        return scatter("max", self.tensor, self.key, values)

    def min(self, values: Any) -> Tensor:
        """A new tensor, as after `np.minimum.at` on a copy."""
        return scatter("min", self.tensor, self.key, values)

    def set(self, values: Any) -> Tensor:
        """A new tensor, as after `X[index] = values` on a copy: of repeated indices, the last wins."""
        return scatter("set", self.tensor, self.key, values)


@implements("scatter")
def scatter(op: str, a: Tensor, key: Any, given: Any) -> Tensor:
    """The tensor with `given` combined into the elements that `a[key]` would read."""
    dtype, values = type_of(a), as_operand(given)
    if op != "set":
        require_same_kind(type_of(a, values), dtype, f"a scatter's {op}", "each update would lose digits")
    if any(map(is_mask, key if isinstance(key, tuple) else (key,))):
        return _masked(op, a, key, values)
    if op != "set" and dtype.itemsize == 1:  # a GPU has no atomics on bytes
        narrow = elementwise(
            lambda x: as_type(x, dtype), [as_tensor(values) if extents_of(values) else values], "value"
        )
        wide = scatter(op, a.astype("int32"), key, narrow.astype("int32"))
        return wide.astype(dtype.numpy)  # type: ignore[no-any-return]
    extents, cell_of = selection(a, key)
    while isinstance(values, Tensor) and values.ndim > len(extents) and values.extents[0] is ir.ONE:
        values = reshaped(values, values.extents[1:])
    shapes.require_broadcast(extents_of(values), extents)
    return scattered(op, a, extents, cell_of, lambda at: element_of(values, at))


def scattered(
    op: str,
    a: Tensor,
    extents: shapes.Extents,
    cell_of: Callable[[Cell], Cell],
    value_of: Callable[[Cell], Value],
) -> Tensor:
    """The tensor after an update at each point of `extents`. The cells must be in range, or be checked."""
    dtype = type_of(a)
    names = [f"k{n + 1 if n else ''}" for n in range(len(extents))]
    axes = tuple([ir.variable(name, 0, extent, "updates") for name, extent in zip(names, extents)])
    cell, value = list(cell_of(axes)), as_type(value_of(axes), dtype).typed
    # A bad index is replaced by 0 while the error is on its way, so that element must exist.
    empty = Complaint(
        "scatter", f"into {a.name!r}", "it is empty, so each index is out of range", "pass a larger array"
    )
    required = requirements_of([value])
    for place, (index, extent) in enumerate(zip(cell, a.extents)):
        match index:
            case ir.Checked(ir.Var(dtype=ir.INT64, role=ir.Role.SCALAR) as number, wraps=True):
                cell[place], in_range = _checked_on_host(number, extent, a.name)
                required = required | in_range
            case ir.Checked(number) if number.dtype.kind == "u" and prove(extent > number.dtype.highest):
                cell[place] = number.astype(ir.INDEX)
            case ir.Checked():
                required = required | within(extent, 1, None, empty)
    update = ir.Update(op, tuple(cell), value.expr, dtype.computed_as)

    def element(at: Cell) -> Value:
        result = ir.Scatter(a.element_at(at).typed.expr, update, axes, dtype.computed_as)
        return as_values([result], [dtype], inside_loops(required, axes))[0]

    return whole_tensor(derive(a.extents, element, "updated"), "a scatter")


def _checked_on_host(number: ir.Expr, extent: ir.Expr, name: str) -> tuple[ir.Expr, Requirements]:
    """A Python number as an index, and the host's test of it, with which a call need not wait for the GPU."""
    outside = Complaint("scatter", f"into {name!r}", "that index is out of range", "pass one in [-n, n)")
    size = extent.astype(ir.INT64)
    in_range = within(size + number, 0, None, outside) | within(size - 1 - number, 0, None, outside)
    wrapped = ir.Select(number < 0, number + size, number)
    # Clamping changes nothing, but it shows that the access needs no check.
    return ir.apply("min", ir.apply("max", wrapped, 0), size - 1).astype(ir.INDEX), in_range


def _masked(op: str, a: Tensor, key: Any, values: Any) -> Tensor:
    """A mask picks no element twice, so its update is a choice at each element."""
    result = a.copy()
    if op == "set":
        result[key] = values
        return result  # type: ignore[no-any-return]
    chosen, spread = zeros(a.shape, bool), zeros(a.shape, a.dtype)
    chosen[key], spread[key] = True, values
    return np.where(chosen, _UFUNCS[op](a, spread), a)  # type: ignore[return-value]


@implements("ufunc.at")
def _ufunc_at(ufunc: np.ufunc, a: Any, indices: Any, b: Any = None, /) -> None:
    ops = {function: op for op, function in _UFUNCS.items()} | {np.subtract: "add"}
    if ufunc not in ops or not isinstance(a, Tensor):
        reason = (
            "it takes np.add, np.subtract, np.maximum or np.minimum, and a traced tensor such as wb.zeros"
        )
        raise unsupported(f"this {name_of(ufunc)}.at", reason)
    values = (
        -elementwise(lambda x: as_type(x, type_of(a, as_operand(b))), [b], "value")
        if ufunc is np.subtract
        else b
    )
    OPERATIONS["out"](a, scatter(ops[ufunc], a, indices, values), "at")  # `a[...] =` would add a copy


@implements(np.bincount)
def _bincount(x: Any, /, weights: Any = None, minlength: Any = 0) -> Tensor:
    """It has exactly `minlength` bins, as a shape cannot follow the data. A value beyond them raises."""
    bins, (length,) = as_tensor(x), shapes.as_extents(minlength)
    if length is ir.ZERO:
        raise shaped_by_data("np.bincount without minlength")
    if bins.ndim != 1 or bins.dtype.kind not in "biu":
        raise unsupported("this np.bincount", "it takes a vector of integers")
    values = as_operand(1 if weights is None else weights)
    if weights is not None:  # they do not broadcast
        shapes.require_broadcast(extents_of(values), bins.extents)
        shapes.require_broadcast(bins.extents, extents_of(values))

    def cell_of(at: Cell) -> Cell:
        value = bins.element_at(at).typed.expr
        return [
            ir.Checked(value.astype(ir.UINT8) if value.dtype is ir.BOOL else value, length, "the bins", False)
        ]

    counts = zeros(minlength, "int64" if weights is None else "float64")
    return scattered("add", counts, bins.extents, cell_of, lambda at: element_of(values, at))


@implements(np.put_along_axis)
def _put_along_axis(arr: Tensor, indices: Any, values: Any, axis: Any) -> None:
    if axis is None or as_tensor(indices).ndim != arr.ndim:
        raise unsupported(
            "this np.put_along_axis", "it takes an axis, and indices with as many axes as the array"
        )
    along, arange = shapes.axis_of(axis, arr.ndim), OPERATIONS[np.arange]
    others = np.ix_(*(arange(n) for n in arr.shape))
    arr[tuple(indices if n == along else x for n, x in enumerate(others))] = values
