"""Reductions over a `wb.axis`: `wb.sum` and its kin, which also take whole arrays, and `wb.reduce`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from workbench import ir
from workbench.arith import simplify
from workbench.errors import ProgramError
from workbench.frontend.array_syntax import is_array
from workbench.frontend.axes import is_axis, is_ragged_axis, loops_over, nested_groups
from workbench.frontend.promotion.typed_expr import Rounding, Typed, as_int_or_float, cast, fitted
from workbench.frontend.range_checks.requirements import not_empty, total_fits
from workbench.frontend.states import StateForm, as_values, held_as, traced_combine
from workbench.frontend.traced_values import Value, on_elements


def _listed(axes: Sequence[Any]) -> list[Any]:
    flat = [k for part in axes for k in (part if isinstance(part, tuple | list) else (part,))]
    return [k.typed.expr if isinstance(k, Value) else k for k in flat]


def _require_axes(reducer: str, given: Sequence[Any], is_valid: bool = True) -> None:
    if not is_valid or not given or len(set(filter(is_axis, given))) != len(given):
        of_two = {"max": "wb.maximum", "min": "wb.minimum"}.get(reducer)
        fix = f"write k = wb.axis(extent, 'k') and wb.{reducer}(X[i, k], k)"
        reason = "it needs an element, and then one or more distinct wb.axis values"
        raise ProgramError(
            "reduce with", f"wb.{reducer}", reason, fix + (f", or {of_two}(a, b)" if of_two else "")
        )


def _reduction(reducer: str, doc: str) -> Callable[..., Any]:
    """The public function for a reducer, such as `wb.sum`. It checks its axes, and traces the reduction."""

    def function(element: Any, *axes: Any, axis: Any = (), **options: Any) -> Any:
        given = _listed([*axes, axis])
        if is_array(element) and not any(map(is_axis, given)):
            return getattr(np, reducer)(
                element, given[0] if len(given) == 1 else tuple(given) or None, **options
            )
        _require_axes(reducer, given, not options)
        groups = nested_groups(given)

        def reduced(value: Typed) -> Typed:
            return functools.reduce(lambda inner, loops: _reduced(reducer, inner, loops), groups[::-1], value)

        result = on_elements(lambda value: as_int_or_float(reduced, [value]), reducer, element)
        if reducer.startswith("arg") and len(groups) > 1:
            raise _one_axis_error(reducer)
        return result

    function.__name__, function.__qualname__, function.__doc__ = reducer, reducer, doc
    return function


def _one_axis_error(reducer: str) -> ProgramError:
    reason = "their terms have no row-major position"
    return ProgramError(
        "take", f"the {reducer} over axes with such bounds", reason, "reduce one axis at a time"
    )


def _reduced(reducer: str, value: Typed, axes: list[ir.Var]) -> Typed:
    """Build a Reduce node. A sum or product of Python ints must fit int64; min and max need an element."""
    value, dtype, needs_terms = fitted(value, value.type), value.type, reducer not in ("sum", "prod")
    if not needs_terms:
        dtype = dtype if dtype.is_float else ir.UINT64 if dtype.kind == "u" else ir.INT64
    elif any(loop.stop is ir.ZERO for loop in axes):
        raise ProgramError("take", f"the {reducer} of nothing", "an axis is empty", "pass a non-empty array")

    required = value.requirements
    # Typed data may wrap, as in NumPy, and so may a total whose number of terms is data.
    if not needs_terms and value.weak and value.type is ir.INT64 and not any(map(is_ragged_axis, axes)):
        required = required | total_fits(reducer, value.meaning, axes)
    loops = loops_over(axes, [cast(value.expr, dtype.computed_as)], required)
    length = simplify(functools.reduce(ir.Expr.__mul__, [k.stop for k in loops.axes if k.stop is not None]))
    is_ragged = loops.mask is not ir.TRUE
    # A ragged row may be empty. Its result is then the identity, at its first position.
    combining = ir.builtin_reducer(reducer, dtype.computed_as, ir.ZERO if is_ragged else length)
    result = ir.INT64 if combining.locates else dtype
    total = loops.reduced(combining, loops.terms, result.computed_as)
    if combining.locates and len(axes) == 1 and loops.starts[0] is not ir.ZERO:
        total = total + loops.starts[0]
    elif combining.locates and is_ragged and len(axes) > 1:
        raise _one_axis_error(reducer)
    return Typed(
        total,
        result,
        requirements=loops.requirements
        | (not_empty(reducer, loops.axes) if needs_terms and not is_ragged else {}),
        rounding=value.rounding if needs_terms else Rounding.COMPUTED,
    )


def reduce(values: Any, *axes: Any, init: Any, combine: Callable[[Any, Any], Any]) -> Any:
    """Reduce an element, or a tuple of them, with an associative and commutative `combine(old, new)`.

    `init` is combined in exactly once, so it need not be an identity. It is the result if there are no terms.
    """
    form, given = StateForm.of("wb.reduce", values), _listed(axes)
    _require_axes("reduce", given)
    if len(groups := nested_groups(given)) > 1:
        reason, fix = "one axis's bounds use another", "put one wb.reduce inside another"
        raise ProgramError("reduce over", " and ".join(k.name for k in given), reason, fix)
    terms, starts = form.elements(values, "its first argument"), form.elements(init, "`init`")
    traced = traced_combine(form, combine, list(zip(terms, starts)))
    types = traced.types
    (parts, required), (first, for_init) = held_as(terms, types), held_as(starts, types)
    loops = loops_over(groups[0], traced.term(parts), required | traced.requirements)
    reducers = [traced.reducer_for(n) for n in range(len(loops.terms))]
    totals = tuple([loops.reduced(reducer, loops.terms, reducer.result.dtype) for reducer in reducers])
    if first != reducers[0].identity:
        totals = tuple(map(_decided, reducers[0].combine(traced.term(first), totals)))
    if any(not total.variables.isdisjoint(given) for total in totals[: form.size]):
        reason = "`init` or `combine` uses the axis that is reduced"
        raise ProgramError("call", "wb.reduce", reason, "make that index one of the values")
    return form.packed(as_values(totals, types, loops.requirements | for_init))


def _decided(total: ir.Expr) -> ir.Expr:
    """Without the branch for a state that holds nothing, which `init` never takes."""
    return ir.transform(total, lambda x: x.then if isinstance(x, ir.Select) and x.condition is ir.TRUE else x)


_ROW_MAJOR = "Several axes count in row-major order."
sum = _reduction("sum", "The sum over the axes. Integers add up in 64 bits, and 16-bit floats in float32.")
prod = _reduction("prod", "The product over the axes.")
max = _reduction("max", "The largest element over the axes, or NaN if there is one.")
min = _reduction("min", "The smallest element over the axes, or NaN if there is one.")
argmax = _reduction("argmax", f"Where the first NaN is, or else the first largest element. {_ROW_MAJOR}")
argmin = _reduction("argmin", f"Where the first NaN is, or else the first smallest element. {_ROW_MAJOR}")
