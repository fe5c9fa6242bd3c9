"""Scans: `np.cumsum` and its kin, a ufunc's `accumulate`, and `wb.scan`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from workbench import ir
from workbench.errors import ProgramError
from workbench.frontend.array_syntax import OPERATIONS
from workbench.frontend.arrays import shapes
from workbench.frontend.arrays.definition import Cell, derive
from workbench.frontend.arrays.dispatch import implements, name_of, unsupported
from workbench.frontend.arrays.operands import as_tensor, as_type, element_of, is_traced, type_of
from workbench.frontend.arrays.views import ravel
from workbench.frontend.states import StateForm, as_values, held_as, traced_combine
from workbench.frontend.tensors import Tensor
from workbench.frontend.traced_values import Value
from workbench.ir import DType, as_dtype

_BUILT_IN = {np.add: "sum", np.multiply: "prod", np.maximum: "max", np.minimum: "min"}
_ASSOCIATIVE = (
    *(np.fmax, np.fmin, np.logaddexp, np.logaddexp2, np.hypot),
    *(np.logical_and, np.logical_or, np.logical_xor, np.bitwise_and, np.bitwise_or, np.bitwise_xor),
)


def whole_tensor(result: Tensor, what: str) -> Tensor:
    """Refuse a scan or a scatter of something that depends on a loop around it."""
    if result.held.formula:
        reason = "it would be repeated for each element around it"
        raise ProgramError("trace", f"{what} inside wb.compute", reason, "apply it to the whole tensor first")
    return result


def _along(
    extents: shapes.Extents, axis: int, reducer: ir.Reducer, term: Sequence[ir.Expr], cell: Cell
) -> ir.Expr:
    """One element of a scan. A line of one element or none needs no loop."""
    if extents[axis] in (ir.ZERO, ir.ONE):
        return reducer.finish(tuple(term))
    return ir.Scan(reducer, tuple(term), cell[axis], reducer.result.dtype)


def scan(combine: Callable[[Any, Any], Any], tensors: Any, axis: int = -1) -> Any:
    """The inclusive scan of a tensor, or of a tuple of them, with an associative `combine(earlier, later)`.

    `combine` takes elements, or tuples of them. It need not be commutative.
    """
    form = StateForm.of("wb.scan", tensors)
    given = form.parts(tensors, "its second argument")
    if not is_traced(given):
        return _scan_in_numpy(form, combine, given, axis)
    operands = [as_tensor(x) for x in given]
    extents = shapes.broadcast(*(x.extents for x in operands))
    along = shapes.axis_of(axis, len(extents))
    corner = [ir.ZERO] * len(extents)
    traced = traced_combine(form, combine, [[element_of(x, corner).typed] for x in operands])

    def element(part: int, cell: Cell) -> Value:
        values, required = held_as([element_of(x, cell).typed for x in operands], traced.types)
        result = _along(extents, along, traced.reducer_for(part), traced.term(values), cell)
        return as_values([result], [traced.types[part]], required | traced.requirements)[0]

    results = [derive(extents, partial(element, n), "scan", in_range=False) for n in range(form.size)]
    return form.packed([whole_tensor(result, "a scan") for result in results])


def _scan_in_numpy(form: StateForm, combine: Any, given: Sequence[Any], axis: int) -> Any:
    """The same on NumPy's arrays, so that a program's function also runs on them."""
    lines = [np.moveaxis(x, axis, 0) for x in np.broadcast_arrays(*given)]
    states: list[Sequence[Any]] = []
    for term in zip(*lines):
        states.append(
            form.parts(combine(form.packed(states[-1]), form.packed(term)), "`combine`") if states else term
        )
    parts = [np.stack(np.broadcast_arrays(*steps)) for steps in zip(*states)] or lines
    return form.packed([np.moveaxis(part, 0, axis) for part in parts])


def _built_in(reducer: str, a: Tensor, axis: Any, dtype: DType) -> Tensor:
    along = shapes.axis_of(axis, a.ndim)
    name = {"sum": "max", "prod": "min"}.get(reducer, reducer) if dtype is ir.BOOL else reducer
    combining = ir.builtin_reducer(name, dtype.computed_as, ir.ZERO)
    if name == "sum" and dtype.is_float:  # the first element stays as it is, and 0.0 + -0.0 is not -0.0
        combining = replace(combining, identity=(ir.const(-0.0, dtype.computed_as),))

    def element(cell: Cell) -> Value:
        term = as_type(a.element_at(cell), dtype).typed
        return as_values(
            [_along(a.extents, along, combining, [term.expr], cell)], [dtype], term.requirements
        )[0]

    return whole_tensor(derive(a.extents, element, f"cum{reducer}"), "a scan")


@implements("ufunc.accumulate")
def accumulate(ufunc: np.ufunc, array: Any, /, axis: Any = 0, dtype: Any = None) -> Tensor:
    a = as_tensor(array)
    if ufunc not in _BUILT_IN and ufunc not in _ASSOCIATIVE:
        raise unsupported(f"{name_of(ufunc)}.accumulate", "a scan needs an associative operation")
    stand_in = np.float16 if type_of(a) is ir.BFLOAT16 else a.dtype
    try:
        wanted = as_dtype(ufunc.accumulate(np.ones(1, stand_in), dtype=dtype and as_dtype(dtype).numpy).dtype)
    except TypeError:
        culprit = f"{name_of(ufunc)}.accumulate of {type_of(a)}"
        raise ProgramError("trace", culprit, "NumPy refuses it too", "convert with astype") from None
    axis = (
        axis[0] if isinstance(axis, tuple) and len(axis) == 1 else 0 if axis is None and a.ndim == 1 else axis
    )
    wanted = ir.BFLOAT16 if dtype is None and wanted is ir.FLOAT16 and type_of(a) is ir.BFLOAT16 else wanted
    if ufunc in _BUILT_IN:
        return _built_in(_BUILT_IN[ufunc], a, axis, wanted)
    result: Tensor = scan(ufunc, a.astype(wanted.numpy, copy=False), axis)
    return result


def _cumulative(ufunc: np.ufunc, /, a: Any, axis: Any = None, dtype: Any = None) -> Tensor:
    """np.cumsum and np.cumprod."""
    a = as_tensor(a)
    return accumulate(ufunc, ravel(a) if axis is None or not a.ndim else a, axis or 0, dtype)


def _skipping_nan(ufunc: np.ufunc, /, a: Any, axis: Any = None, dtype: Any = None) -> Tensor:
    a = as_tensor(a)
    return _cumulative(
        ufunc, np.where(np.isnan(a), ufunc.identity, a) if type_of(a).is_float else a, axis, dtype
    )


def _with_initial(
    ufunc: np.ufunc, x: Any, /, *, axis: Any = None, dtype: Any = None, include_initial: bool = False
) -> Any:
    """np.cumulative_sum and np.cumulative_prod. The identity goes in before the scan, to save a launch."""
    a = as_tensor(x) if as_tensor(x).ndim else ravel(x)
    if axis is None and a.ndim > 1:
        raise ProgramError("scan", f"an array of shape {a.shape}", "NumPy needs an axis too", "give axis=")
    along = shapes.axis_of(axis or 0, a.ndim)
    widths = [(int(n == along), 0) for n in range(a.ndim)]
    return accumulate(
        ufunc, np.pad(a, widths, constant_values=ufunc.identity) if include_initial else a, along, dtype
    )


for _ufunc, _name in ((np.add, "sum"), (np.multiply, "prod")):
    OPERATIONS[getattr(np, f"cum{_name}")] = partial(_cumulative, _ufunc)
    OPERATIONS[getattr(np, f"nancum{_name}")] = partial(_skipping_nan, _ufunc)
    OPERATIONS[getattr(np, f"cumulative_{_name}", _name)] = partial(_with_initial, _ufunc)  # new in NumPy 2.1
