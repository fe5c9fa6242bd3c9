"""The stand-in for one element that a program sees while it is traced, with its overloaded operators."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import numpy as np

from workbench import ir
from workbench.arith import negated, prove, simplify
from workbench.errors import ProgramError
from workbench.frontend.promotion.operators import clipped, converted, operate, select
from workbench.frontend.promotion.powers import power
from workbench.frontend.promotion.typed_expr import Typed, cast, resolved, weak_number
from workbench.ir import BOOL, FLOAT64, INDEX, INT64, OPERATORS, Const, Expr, as_dtype, const
from workbench.wording import shortened


def _sign(x: Value) -> Any:
    """np.sign: 1 or -1, but NaN for NaN and 0.0 for both zeros."""
    rest = abs(x) if x.typed.type.is_float else x
    return np.where(x > 0, 1, np.where(x < 0, -1, rest) if x.dtype.kind != "u" else x)


_UFUNCS: dict[Any, Callable[..., Typed]] = {
    **{row.numpy: partial(operate, name) for name, row in OPERATORS.items()},
    np.power: power,
    np.where: select,
    np.clip: clipped,
}
# NumPy's functions that are written in terms of the others. They take and give traced values.
_COMPOSED: dict[Any, Callable[..., Any]] = {
    np.positive: lambda x: x,
    np.square: lambda x: np.power(x, np.int8(2) if x.dtype == bool else 2),
    np.sign: _sign,
    np.isnan: lambda x: x != x,
    np.isinf: lambda x: abs(x) == np.inf,
    np.isfinite: lambda x: abs(x) < np.inf,
    np.log10: lambda x: np.log2(x) * math.log10(2),
    np.logical_and: lambda a, b: a.astype(bool) & b.astype(bool),
    np.logical_or: lambda a, b: a.astype(bool) | b.astype(bool),
    np.logical_xor: lambda a, b: a.astype(bool) ^ b.astype(bool),
    np.logical_not: lambda x: ~x.astype(bool),
}


def typed(given: Any) -> Typed:
    """A traced value, a number or an index expression as an operand."""
    match given:
        case Value():
            return given.typed
        case np.generic() | np.ndarray(ndim=0):
            dtype = as_dtype(given.dtype)
            return Typed(const(given.item(), dtype.computed_as), dtype)
        case bool():
            return Typed(const(given, BOOL), BOOL, weak=True)
        case int():
            return weak_number(int(given))
        case float():
            return Typed(const(given, FLOAT64), FLOAT64, weak=True)
        case Expr():
            return Typed(given, INT64 if given.dtype is INDEX else given.dtype, weak=given.dtype is INDEX)
        case _ if hasattr(given, "as_operand"):
            return typed(given.as_operand())
        case _ if hasattr(given, "free_symbols"):
            return typed(ir.from_sympy(given))
    fix = "pass arrays as arguments of the program, and index them inside wb.compute"
    raise ProgramError("compute with", f"a {type(given).__name__}", "it is not a number or one element", fix)


def _binary(function: Callable[..., Typed]) -> tuple[Callable[..., Value], Callable[..., Value]]:
    """The two methods for a binary operator, such as `__add__` and `__radd__`."""
    return (
        lambda self, other: Value(function(typed(self), typed(other))),
        lambda self, other: Value(function(typed(other), typed(self))),
    )


class Arithmetic:
    """The base of Value and Tensor, which traces Python's operators and NumPy's functions on them."""

    __slots__ = ()

    __add__, __radd__ = _binary(partial(operate, "add"))
    __sub__, __rsub__ = _binary(partial(operate, "sub"))
    __mul__, __rmul__ = _binary(partial(operate, "mul"))
    __truediv__, __rtruediv__ = _binary(partial(operate, "div"))
    __floordiv__, __rfloordiv__ = _binary(partial(operate, "floordiv"))
    __mod__, __rmod__ = _binary(partial(operate, "mod"))
    __rpow__ = _binary(power)[1]
    __and__, __rand__ = _binary(partial(operate, "and"))
    __or__, __ror__ = _binary(partial(operate, "or"))
    __xor__, __rxor__ = _binary(partial(operate, "xor"))
    __lshift__, __rlshift__ = _binary(partial(operate, "lshift"))
    __rshift__, __rrshift__ = _binary(partial(operate, "rshift"))
    __lt__ = _binary(partial(operate, "lt"))[0]
    __le__ = _binary(partial(operate, "le"))[0]
    __gt__ = _binary(partial(operate, "gt"))[0]
    __ge__ = _binary(partial(operate, "ge"))[0]
    __eq__ = _binary(partial(operate, "eq"))[0]  # type: ignore[assignment]
    __ne__ = _binary(partial(operate, "ne"))[0]  # type: ignore[assignment]

    def __hash__(self) -> int:
        """Only a constant has a hash: a set or a dict would silently miss a key that the value equals."""
        value = resolved(typed(self))
        if isinstance(expr := simplify(value.expr), Const):
            return hash(expr.value)
        reason = "it is only known in the kernel, and sets, dicts and caches work while tracing"
        fix = "compare with ==, choose with wb.where, use wb.exp and its kin, or pass the table as an array"
        raise ProgramError("look up", f"`{_brief(value.expr)}` in Python", reason, fix)

    def __pow__(self, other: Any, modulus: Any = None) -> Value:
        if modulus is not None:
            fix = "take % after each multiplication"
            raise ProgramError("trace", "pow with a modulus", "NumPy does not have it either", fix)
        return Value(power(typed(self), typed(other)))

    def __pos__(self) -> Value:
        return Value(typed(self))

    def __neg__(self) -> Value:
        return Value(operate("neg", typed(self)))

    def __abs__(self) -> Value:
        return Value(operate("abs", typed(self)))

    def __invert__(self) -> Value:
        return Value(operate("not", typed(self)))

    def __divmod__(self, other: Any) -> tuple[Value, Value]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Value, Value]:
        return other // self, other % self

    def __matmul__(self, other: Any) -> NoReturn:
        fix = "write k = wb.axis(n) and wb.compute(shape, lambda i, j: wb.sum(A[i, k] * B[k, j], k))"
        raise ProgramError("trace", "`@`", "operators take single elements", fix)

    def astype(self, dtype: Any) -> Value:
        """Convert as NumPy does. Converting to a 16-bit float rounds."""
        return Value(converted(typed(self), as_dtype(dtype)))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Value:
        return _through_numpy(ufunc if method == "__call__" else getattr(ufunc, method), *inputs, **options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Value:
        return _through_numpy(function, *args, **options)

    @classmethod
    def __torch_function__(cls, function: Any, *call: Any) -> NoReturn:
        fix = "use wb's functions, such as wb.sigmoid or wb.where, and pass tensors as arguments"
        raise ProgramError("trace", f"PyTorch's {function.__name__}", "it cannot take traced values", fix)

    def __array__(self, *args: Any, **options: Any) -> NoReturn:
        reason = "it is only known in the kernel, so it cannot go into a NumPy array, or index one"
        fix = "pass the array as an argument of the program; convert an element with astype"
        raise ProgramError("give NumPy", f"`{_brief(self)}`", reason, fix)

    def __bool__(self) -> bool:
        condition = simplify(cast(resolved(typed(self)).expr, BOOL))
        if prove(condition) or prove(negated(condition)):
            return prove(condition)
        reason = "it is only known in the kernel, and `if`, `and`, `or`, `min` and `max` run while tracing"
        fix = "use wb.where, wb.minimum or wb.maximum, and combine conditions with &, | and ~"
        raise ProgramError("decide", f"`{_brief(condition)}` in Python", reason, fix)

    def _number(self) -> Any:
        """The value as a Python number. Raises unless it is a constant."""
        expr = simplify(resolved(typed(self)).expr)
        if isinstance(expr, Const):
            return expr.value
        reason = "it is only known in the kernel, so `math`, `int`, `float`, `range` and lists cannot take it"
        fix = "use wb.exp and its kin, astype or wb.axis; or make it a constant, as a keyword-only parameter"
        raise ProgramError("turn", f"`{_brief(expr)}` into a Python number", reason, fix)

    def __float__(self) -> float:
        return float(self._number())

    def __index__(self) -> int:
        return operator.index(self._number())

    def __int__(self) -> int:
        return int(self._number())

    def __round__(self, digits: int | None = None) -> Value:
        value = resolved(typed(self))
        if value.type.is_float:
            return round(self * 10.0**digits) / 10.0**digits if digits else Value(operate("rint", value))
        if not digits or digits > 0:
            return Value(value)
        unit = 10**-digits
        below, rest = divmod(self, unit)
        return (below + ((rest > unit // 2) | (rest == unit // 2) & (below % 2 == 1))) * unit  # ties to even


class Value(Arithmetic):
    """One element, as an expression. It behaves like a NumPy scalar."""

    __slots__ = ("typed",)

    def __init__(self, value: Typed) -> None:
        self.typed = value

    @property
    def dtype(self) -> np.dtype[Any]:
        return resolved(self.typed).type.numpy

    def __repr__(self) -> str:
        return str(self.typed.expr)

    def __getitem__(self, index: Any) -> NoReturn:
        fix = "pass an array for it, and give all of a tensor's indices at once, as in X[i, j]"
        raise ProgramError("index", f"`{_brief(self.typed.expr)}`", "it is one number, not a tensor", fix)


def _brief(shown: object) -> str:
    return shortened(str(shown), 60)


def _through_numpy(function: Any, /, *args: Any, **options: Any) -> Value:
    """One of NumPy's element functions on traced values."""
    if not options and len(args) == getattr(function, "nin", 3):
        if function in _UFUNCS:
            return Value(_UFUNCS[function](*map(typed, args)))
        if function in _COMPOSED:
            return _COMPOSED[function](*(Value(typed(arg)) for arg in args))
    fix = "use wb's functions, such as wb.where, wb.exp, or wb.sum over a wb.axis"
    raise ProgramError("trace", f"this call of np.{function.__name__}", "it cannot take traced values", fix)
