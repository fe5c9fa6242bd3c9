"""The value that a program's Python code sees while it is traced."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import numpy as np

from workbench.arith import negated, prove, simplify
from workbench.errors import ProgramError
from workbench.frontend.promotion import Typed, cast, operate, power, select
from workbench.ir import BOOL, FLOAT64, INDEX, INT64, OPERATORS, Const, Expr, as_dtype, const

_UFUNCS: dict[Any, Callable[..., Typed]] = {
    **{operator.numpy: partial(operate, name) for name, operator in OPERATORS.items()},
    np.power: power,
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
        case int() if INT64.lowest <= given < 2**64:
            return Typed(const(given), INT64, weak=True)
        case int() | float():
            return Typed(const(given, FLOAT64), FLOAT64, weak=True)
        case Expr():
            return Typed(given, INT64 if given.dtype is INDEX else given.dtype, weak=given.dtype is INDEX)
        case _ if hasattr(given, "as_operand"):
            return typed(given.as_operand())
    fix = "pass arrays as arguments of the program, and index them inside wb.compute"
    raise ProgramError("compute with", f"a {type(given).__name__}", "it is not a number or one element", fix)


def _binary(function: Callable[..., Typed]) -> tuple[Callable[..., Value], Callable[..., Value]]:
    """A method, and its reflected twin."""
    return (
        lambda self, other: Value(function(typed(self), typed(other))),
        lambda self, other: Value(function(typed(other), typed(self))),
    )


class Arithmetic:
    """Python's operators and NumPy's functions, for anything that `typed` takes."""

    __slots__ = ()

    __add__, __radd__ = _binary(partial(operate, "add"))
    __sub__, __rsub__ = _binary(partial(operate, "sub"))
    __mul__, __rmul__ = _binary(partial(operate, "mul"))
    __truediv__, __rtruediv__ = _binary(partial(operate, "div"))
    __floordiv__, __rfloordiv__ = _binary(partial(operate, "floordiv"))
    __mod__, __rmod__ = _binary(partial(operate, "mod"))
    __pow__, __rpow__ = _binary(power)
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
    __hash__ = object.__hash__

    def __pos__(self) -> Value:
        return Value(typed(self))

    def __neg__(self) -> Value:
        return Value(operate("neg", typed(self)))

    def __abs__(self) -> Value:
        return Value(operate("abs", typed(self)))

    def __invert__(self) -> Value:
        return Value(operate("not", typed(self)))

    def astype(self, dtype: Any) -> Value:
        """Convert as NumPy does. Converting to a 16-bit float rounds."""
        wanted = as_dtype(dtype)
        return Value(Typed(cast(cast(typed(self).expr, wanted), wanted.computed_as), wanted))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Value:
        if ufunc not in _UFUNCS or method != "__call__" or options:
            _refuse_numpy(ufunc.__name__)
        return Value(_UFUNCS[ufunc](*map(typed, inputs)))

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Value:
        if function is not np.where or len(args) != 3:
            _refuse_numpy(function.__name__)
        return Value(select(*map(typed, args)))

    def __bool__(self) -> bool:
        condition = simplify(cast(typed(self).expr, BOOL))
        if prove(condition) or prove(negated(condition)):
            return prove(condition)
        raise ProgramError(
            "decide",
            f"`{_brief(condition)}` in Python",
            "`if`, `and`, `or`, `not`, `min` and `max` run once, while tracing, and this is only known in the kernel",
            "use wb.where, wb.minimum or wb.maximum, and combine conditions with &, | and ~",
        )

    def _number(self) -> Any:
        expr = simplify(typed(self).expr)
        if isinstance(expr, Const):
            return expr.value
        raise ProgramError(
            "turn",
            f"`{_brief(expr)}` into a Python number",
            "it is only known in the kernel, so `math`, `int`, `float`, `range` and lists cannot take it",
            "use wb.exp and its kin, astype, or wb.axis; a keyword-only parameter is a constant that they can take",
        )

    def __float__(self) -> float:
        return float(self._number())

    def __index__(self) -> int:
        return int(self._number())

    def __round__(self) -> Value:
        return Value(operate("rint", typed(self)))


class Value(Arithmetic):
    """One element, as an expression. It behaves like a NumPy scalar."""

    __slots__ = ("typed",)

    def __init__(self, value: Typed) -> None:
        self.typed = value

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.typed.type.numpy

    def __repr__(self) -> str:
        return str(self.typed.expr)

    def __getitem__(self, index: Any) -> NoReturn:
        fix = "pass an array for it, and give all of a tensor's indices at once, as in X[i, j]"
        raise ProgramError("index", f"`{_brief(self.typed.expr)}`", "it is one number, not a tensor", fix)


def _brief(expr: Expr) -> str:
    text = str(expr)
    return text if len(text) <= 60 else text[:57] + "..."


def _refuse_numpy(name: str) -> NoReturn:
    fix = "use wb's functions, such as wb.where, wb.exp, or wb.sum over a wb.axis"
    raise ProgramError("trace", f"np.{name}", "it does not take traced values", fix)
