"""Element functions and reductions, with NumPy's meaning. They also take whole tensors and NumPy arrays."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from itertools import count
from typing import Any

import numpy as np

from workbench import ir
from workbench.arith import simplify
from workbench.errors import ProgramError
from workbench.frontend.array_syntax import OPERATIONS, is_array
from workbench.frontend.promotion.operators import clipped, extreme, operate, select
from workbench.frontend.promotion.typed_expr import Rounding, Typed, as_int_or_float, cast, fitted
from workbench.frontend.range_checks.requirements import inside_loops, not_empty, renamed, total_fits
from workbench.frontend.tensors import as_extent
from workbench.frontend.trace_state import CURRENT_TRACE
from workbench.frontend.traced_values import Arithmetic, Value, on_elements, typed
from workbench.ir.names import claim_name

_AXIS = "axis "  # starts the owner of a variable that wb.axis made
_serials = count()


def _call_typed(name: str, function: Callable[..., Typed], in_numpy: Callable[..., Any], *args: Any) -> Any:
    """Call `function` on typed arguments. It gives an ir.Expr if some are IR and none traced.

    NumPy's own values go to `in_numpy`, so that a program's function also runs on them.
    """
    if any(isinstance(x, Arithmetic) for x in args):
        return on_elements(function, name, *args)
    if any(isinstance(x, ir.Expr) for x in args):
        return function(*map(typed, args)).expr
    if any(map(is_array, args)):
        return in_numpy(*args)
    if CURRENT_TRACE.get(None) or any(hasattr(x, "free_symbols") for x in args):
        return Value(function(*map(typed, args)))
    result = np.asarray(in_numpy(*args))
    return result[()] if any(hasattr(x, "dtype") for x in args) else result.item()


def _unary(op: str | np.ufunc) -> Callable[[Any], Any]:
    """The public function for an operator of the IR, or for a NumPy function that is made of those."""
    name = op if isinstance(op, str) else op.__name__

    def on_typed(value: Typed) -> Typed:
        return operate(op, value) if isinstance(op, str) else op(Value(value)).typed

    def function(x: Any) -> Any:
        return _call_typed(name, on_typed, partial(_in_numpy, op) if isinstance(op, str) else op, x)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"`{name}` of each element."
    return function


def _in_numpy(op: str, x: Any) -> Any:
    result = ir.OPERATORS[op].numpy(x)
    return result.astype(np.tanh(np.asarray(x).ravel()[:0]).dtype) if op == "erf" else result  # SciPy widens


abs, floor, ceil, rint = map(_unary, ("abs", "floor", "ceil", "rint"))
exp, exp2, expm1, log, log2, log1p = map(_unary, ("exp", "exp2", "expm1", "log", "log2", "log1p"))
sqrt, rsqrt, sin, cos, tan, tanh, erf = map(_unary, ("sqrt", "rsqrt", "sin", "cos", "tan", "tanh", "erf"))
isnan, isinf, isfinite, sign, log10 = map(_unary, (np.isnan, np.isinf, np.isfinite, np.sign, np.log10))


def arctan2(y: Any, x: Any) -> Any:
    """The angle of the point (x, y)."""
    return _call_typed("arctan2", partial(operate, "arctan2"), np.arctan2, y, x)


def maximum(a: Any, b: Any) -> Any:
    """The larger of two elements, or NaN if either is."""
    return _call_typed("maximum", partial(extreme, "max"), np.maximum, a, b)


def minimum(a: Any, b: Any) -> Any:
    """The smaller of two elements, or NaN if either is."""
    return _call_typed("minimum", partial(extreme, "min"), np.minimum, a, b)


def where(condition: Any, then: Any, otherwise: Any) -> Any:
    """`then if condition else otherwise`. It reads only the branch that it takes, so it expresses padding."""
    return _call_typed("where", select, np.where, condition, then, otherwise)


def clip(x: Any, low: Any, high: Any) -> Any:
    """`x`, moved into [low, high]."""
    return _call_typed("clip", clipped, np.clip, x, low, high)


def sigmoid(x: Any) -> Any:
    """1 / (1 + exp(-x))."""
    if isinstance(x, Arithmetic) and x.is_array:
        return OPERATIONS["elementwise"](sigmoid, (x,), "sigmoid")
    is_float = ir.as_dtype(x.dtype).is_float if is_array(x) else typed(x).type.is_float
    with np.errstate(over="ignore"):
        return 1 / (1 + exp(-x if is_float else -1.0 * x))


def axis(extent: Any, name: str = "k") -> Value:
    """An index to reduce over, from 0 up to `extent`. Its loop gets `name`."""
    if not isinstance(name, str) or not name:
        raise ProgramError("name", f"an axis {name!r}", "a name must be text", "write wb.axis(extent, 'k')")
    return Value(typed(ir.variable(name, 0, as_extent(extent), owner=f"{_AXIS}{next(_serials)}")))


def _reduction(reducer: str, doc: str) -> Callable[..., Any]:
    """The public function for a reducer, such as `wb.sum`. It checks its axes, and traces the reduction."""

    def function(element: Any, *axes: Any, axis: Any = (), **options: Any) -> Any:
        listed = [k for part in (*axes, axis) for k in (part if isinstance(part, tuple | list) else (part,))]
        given = [k.typed.expr if isinstance(k, Value) else k for k in listed]
        loops = [k for k in given if isinstance(k, ir.Var) and k.owner.startswith(_AXIS)]
        if is_array(element) and not loops:
            return getattr(np, reducer)(
                element, given[0] if len(given) == 1 else tuple(given) or None, **options
            )
        if options or not given or len(set(loops)) != len(given):
            of_two = {"max": "wb.maximum", "min": "wb.minimum"}.get(reducer)
            fix = f"write k = wb.axis(extent, 'k') and wb.{reducer}(X[i, k], k)"
            reason = "it needs an element, and then one or more distinct wb.axis values"
            fix += f", or {of_two}(a, b)" if of_two else ""
            raise ProgramError("reduce with", f"wb.{reducer}", reason, fix)
        reduced = partial(_reduced, reducer, axes=loops)
        return on_elements(lambda value: as_int_or_float(reduced, [value]), reducer, element)

    function.__name__, function.__qualname__, function.__doc__ = reducer, reducer, doc
    return function


def _reduced(reducer: str, value: Typed, axes: list[ir.Var]) -> Typed:
    """Build a Reduce node. A sum or product of Python ints must fit int64; min and max need an element."""
    value, dtype, needs_terms = fitted(value, value.type), value.type, reducer not in ("sum", "prod")
    if not needs_terms:
        dtype = dtype if dtype.is_float else ir.UINT64 if dtype.kind == "u" else ir.INT64
    elif any(loop.stop is ir.ZERO for loop in axes):
        raise ProgramError("take", f"the {reducer} of nothing", "an axis is empty", "pass a non-empty array")

    # The reduction gets its own copies of the axes, so one axis can serve nested reductions too.
    own: dict[ir.Var, ir.Var] = {}
    taken = {other.name for other in value.expr.variables.difference(axes) if other.role is not ir.Role.SIZE}
    for position, loop in enumerate(axes):
        own[loop] = replace(loop, name=claim_name(loop.name, taken), owner=f"{value.expr.nesting}.{position}")
    body = ir.substitute(cast(value.expr, dtype.computed_as), own)
    length = simplify(reduce(ir.Expr.__mul__, [loop.stop for loop in axes if loop.stop is not None]))
    combining = ir.builtin_reducer(reducer, body.dtype, length)
    result = ir.INT64 if combining.locates else dtype
    required = value.requirements
    if not needs_terms and value.weak and value.type is ir.INT64:  # typed data may wrap, as in NumPy
        required = required | total_fits(reducer, value.meaning, axes)
    required = inside_loops(renamed(required, own), axes)
    return Typed(
        ir.Reduce(combining, (body,), tuple(own.values()), result.computed_as),
        result,
        requirements=required | not_empty(reducer, axes) if needs_terms else required,
        rounding=value.rounding if needs_terms else Rounding.COMPUTED,
    )


_ROW_MAJOR = "Several axes count in row-major order."
sum = _reduction("sum", "The sum over the axes. Integers add up in 64 bits, and 16-bit floats in float32.")
prod = _reduction("prod", "The product over the axes.")
max = _reduction("max", "The largest element over the axes, or NaN if there is one.")
min = _reduction("min", "The smallest element over the axes, or NaN if there is one.")
argmax = _reduction("argmax", f"Where the first NaN is, or else the first largest element. {_ROW_MAJOR}")
argmin = _reduction("argmin", f"Where the first NaN is, or else the first smallest element. {_ROW_MAJOR}")
