"""Reductions along axes, with means, variances and norms."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from workbench.frontend import functions
from workbench.frontend.arrays import shapes
from workbench.frontend.arrays.definition import Cell, derive
from workbench.frontend.arrays.dispatch import implements, unsupported
from workbench.frontend.arrays.elementwise import elementwise
from workbench.frontend.arrays.operands import as_operand, as_tensor, as_type, element_of, type_of
from workbench.frontend.arrays.shapes import Extents, axes_of, axis_of
from workbench.frontend.arrays.views import broadcast_to, diagonal, reshaped
from workbench.frontend.tensors import Tensor
from workbench.frontend.traced_values import Value, typed
from workbench.ir import BOOL, FLOAT64, ONE, ZERO, DType, as_dtype

Total = Callable[[Value, Sequence[Value]], Value]  # reduces a term over some `wb.axis` values


def reduction_axes(extents: Extents, names: Sequence[str] | None = None) -> list[Value]:
    """A `wb.axis` for each extent, by default named k, k2, k3 and so on."""
    names = names or [f"k{n + 1 if n else ''}" for n in range(len(extents))]
    return [functions.axis(extent, name) for extent, name in zip(extents, names)]


def reduce_with(reducer: str, term: Value, loops: Sequence[Value]) -> Value:
    """`wb.sum` or one of its kin, over any number of axes."""
    if loops:
        return getattr(functions, reducer)(term, *loops)
    dtype = getattr(functions, reducer)(term, functions.axis(1)).typed.type
    return as_type(Value(typed(0)) if reducer.startswith("arg") else term, dtype)


def _axis_for(a: Tensor, axis: Any) -> Any:
    """NumPy's reductions take a single number to have an axis 0, or -1. Its `mean` and `var` do not."""
    return None if not a.ndim and isinstance(axis, int) and axis in (0, -1) else axis


def _reduce(a: Tensor, axis: Any, keepdims: bool, hint: str, total: Total) -> Tensor:
    """Reduce a tensor along some axes. `keepdims` is a view of the result."""
    axes = sorted(axes_of(_axis_for(a, axis), a.ndim))
    loops = reduction_axes([a.extents[n] for n in axes])

    def element(cell: Cell) -> Value:
        kept = iter(cell)
        source = [loops[axes.index(n)].typed.expr if n in axes else next(kept) for n in range(a.ndim)]
        return total(a.element_at(source), loops)

    result = derive([extent for n, extent in enumerate(a.extents) if n not in axes], element, hint)
    if not keepdims:
        return result
    return Tensor(reshaped(result, [ONE if n in axes else extent for n, extent in enumerate(a.extents)]).held)


def masked(a: Any, where: Any, neutral: Any) -> Tensor:
    """The operand, with a value that changes nothing where the `where=` of a reduction is false."""
    a = as_tensor(a)
    if where is True:
        return a
    shapes.require_broadcast(as_tensor(where).extents, a.extents)
    operands = (as_tensor(where), a, neutral)
    return as_tensor(elementwise(lambda m, x, y: np.where(m, x, as_type(y, type_of(a))), operands, "where"))


def _count(a: Tensor, axis: Any) -> Value:
    return Value(typed(shapes.product([a.extents[n] for n in axes_of(axis, a.ndim)])))


def _accumulate(
    reducer: str,
    /,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Tensor:
    """np.sum and np.prod."""
    start = None if initial is None else as_operand(initial)

    def total(term: Value, loops: Sequence[Value]) -> Value:
        result = reduce_with(reducer, term if dtype is None else as_type(term, as_dtype(dtype)), loops)
        wanted = result.typed.type if dtype is None else as_dtype(dtype)
        if start is not None:
            first = as_type(as_type(element_of(start, ()), wanted), result.typed.type)
            result = result + first if reducer == "sum" else result * first
        return as_type(result, wanted)

    return _reduce(masked(a, where, int(reducer == "prod")), axis, keepdims, reducer, total)


def _or_identity(reducer: str, term: Value, loops: Sequence[Value]) -> Value:
    """The "max" or "min" of a term, or else the type's lowest or highest value if there are no terms."""
    dtype = term.typed.type
    if any(getattr(loop.typed.expr, "stop", None) is ZERO for loop in loops):
        return Value(typed(dtype.numpy.type(dtype.lowest if reducer == "max" else dtype.highest)))
    result = reduce_with(reducer, term, loops).typed
    required = {need: line for need, line in result.requirements.items() if need.claim.about != reducer}
    return Value(replace(result, requirements=required))


def _extreme(
    reducer: str,
    /,
    a: Any,
    axis: Any = None,
    *,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Tensor:
    """np.max and np.min."""
    if initial is None:
        if where is not True:
            raise unsupported(f"np.{reducer} with where= and no initial=", "NumPy refuses it too")
        return _reduce(as_tensor(a), axis, keepdims, reducer, partial(reduce_with, reducer))
    start, pick = as_operand(initial), np.maximum if reducer == "max" else np.minimum

    def total(term: Value, loops: Sequence[Value]) -> Any:
        return pick(_or_identity(reducer, term, loops), as_type(element_of(start, ()), term.typed.type))

    return _reduce(masked(a, where, start), axis, keepdims, reducer, total)


def _locate(reducer: str, /, a: Any, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """np.argmax and np.argmin."""
    a = as_tensor(a)
    axis = None if _axis_for(a, axis) is None else axis_of(axis, a.ndim)
    return _reduce(a, axis, keepdims, reducer, partial(reduce_with, reducer))


def _test(hint: str, /, a: Any, axis: Any = None, *, keepdims: bool = False, where: Any = True) -> Tensor:
    """np.any and np.all."""

    def total(term: Value, loops: Sequence[Value]) -> Value:
        return _or_identity("max" if hint == "any" else "min", as_type(term, BOOL), loops)

    return _reduce(masked(a, where, hint == "all"), axis, keepdims, hint, total)


sum_of = implements(np.sum)(partial(_accumulate, "sum"))
implements(np.prod)(partial(_accumulate, "prod"))
max_of = implements(np.max, np.amax)(partial(_extreme, "max"))
min_of = implements(np.min, np.amin)(partial(_extreme, "min"))
implements(np.argmax)(partial(_locate, "argmax"))
implements(np.argmin)(partial(_locate, "argmin"))
implements(np.any)(partial(_test, "any"))
implements(np.all)(partial(_test, "all"))


@implements(np.count_nonzero)
def count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    return _reduce(
        as_tensor(a), axis, keepdims, "count", lambda x, k: reduce_with("sum", as_type(x, BOOL), k)
    )


@implements(np.ptp)
def _ptp(a: Any, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    return max_of(a, axis, keepdims=keepdims) - min_of(a, axis, keepdims=keepdims)


@implements(np.trace)
def _trace(a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1, dtype: Any = None) -> Tensor:
    return sum_of(diagonal(a, offset, axis1, axis2), -1, dtype)


def _count_where(a: Tensor, axis: Any, keepdims: bool, where: Any, dtype: DType) -> Tensor:
    """How many elements the `where=` of a reduction leaves, in the type that `dtype` is computed in."""
    return count_nonzero(broadcast_to(where, a.extents), axis, keepdims=keepdims).astype(dtype.computed_as)


def float_type(a: Tensor, dtype: Any = None) -> DType:
    """The type in which NumPy takes a mean."""
    return as_dtype(dtype) if dtype is not None else type_of(a) if type_of(a).is_float else FLOAT64


@implements(np.mean)
def mean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Any = True) -> Tensor:
    a = as_tensor(a)
    wanted = float_type(a, dtype)
    if where is not True:
        summed = sum_of(a, axis, wanted.computed_as, keepdims=keepdims, where=where)
        return (summed / _count_where(a, axis, keepdims, where, wanted)).astype(wanted, copy=False)

    def total(term: Value, loops: Sequence[Value]) -> Value:
        return as_type(
            as_type(reduce_with("sum", as_type(term, wanted), loops), wanted) / _count(a, axis), wanted
        )

    return _reduce(a, axis, keepdims, "mean", total)


def spread(
    hint: str,
    /,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    ddof: Any = 0,
    keepdims: bool = False,
    where: Any = True,
    mean: Any = None,
    correction: Any = None,
) -> Tensor:
    """np.var and np.std, in two passes as in NumPy: the mean first, and then the squares around it."""
    a = as_tensor(a)
    wanted = float_type(a, dtype)
    if not wanted.is_float:
        raise unsupported(f"np.{hint} with dtype={wanted}", "it needs a float type")
    lost = ddof if correction is None else correction
    count = _count(a, axis) if where is True else _count_where(a, axis, keepdims, where, wanted)
    freedom = functions.maximum(count - (lost.item() if isinstance(lost, np.generic) else lost), 0)
    deviations = a - (np.mean(a, axis, dtype, keepdims=True, where=where) if mean is None else mean)
    if where is not True:
        squares = sum_of(deviations * deviations, axis, wanted.computed_as, keepdims=keepdims, where=where)
        return (squares / freedom if hint == "var" else np.sqrt(squares / freedom)).astype(wanted, copy=False)

    def total(deviation: Value, loops: Sequence[Value]) -> Any:
        variance = as_type(
            reduce_with("sum", as_type(deviation * deviation, wanted), loops) / freedom, wanted
        )
        return variance if hint == "var" else np.sqrt(variance)

    return _reduce(deviations, axis, keepdims, hint, total)


implements(np.var)(partial(spread, "var"))
implements(np.std)(partial(spread, "std"))


@implements(np.linalg.vector_norm)
def vector_norm(x: Any, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Tensor:
    if isinstance(ord, str):
        raise unsupported(f"np.linalg.vector_norm with ord={ord!r}", "NumPy refuses it too")
    x = as_tensor(x)
    dtype = float_type(x)

    def total(term: Value, loops: Sequence[Value]) -> Any:
        term = as_type(term, dtype)
        if ord == 2:
            return np.sqrt(reduce_with("sum", term * term, loops))
        if ord == np.inf:
            return np.maximum(_or_identity("max", abs(term), loops), 0)
        if ord == -np.inf:
            return reduce_with("min", abs(term), loops)
        if ord == 0:
            return reduce_with("sum", as_type(term != 0, dtype), loops)
        return reduce_with("sum", abs(term) ** float(ord), loops) ** (1 / float(ord))

    return _reduce(x, axis, keepdims, "norm", total)


@implements(np.linalg.norm)
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Tensor:
    x = as_tensor(x)
    axes = axes_of(axis, x.ndim)
    if (ord is None and (axis is None or len(axes) in (1, 2))) or (ord in ("fro", "f") and len(axes) == 2):
        return vector_norm(x, axis=axis, keepdims=keepdims)
    if len(axes) == 1 and not isinstance(ord, str):
        return vector_norm(x, axis=axis, keepdims=keepdims, ord=ord)
    if len(axes) != 2 or ord not in (1, -1, np.inf, -np.inf):
        reason = "it takes a vector's norms, and those of a matrix that need no singular values"
        raise unsupported(f"np.linalg.norm with ord={ord!r} over {len(axes)} axes", reason)
    sums = vector_norm(x, axis=axes[abs(ord) != 1], keepdims=True, ord=1)
    return (
        max_of(sums, axes, keepdims=keepdims, initial=0) if ord > 0 else min_of(sums, axes, keepdims=keepdims)
    )


implements(np.linalg.matrix_norm)(
    lambda x, /, *, keepdims=False, ord="fro": _norm(x, ord, (-2, -1), keepdims)
)
