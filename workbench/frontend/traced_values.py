"""The stand-in for one element that a program sees while it is traced, with its overloaded operators."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import numpy as np

from workbench import ir
from workbench.arith import negated, prove, simplify
from workbench.errors import ProgramError
from workbench.frontend.array_syntax import OPERATIONS, ArraySyntax, is_array
from workbench.frontend.promotion.operators import converted, operate, positive
from workbench.frontend.promotion.powers import power
from workbench.frontend.promotion.typed_expr import Typed, cast, resolved, weak_number
from workbench.frontend.source_lines import current_callee
from workbench.ir import BOOL, FLOAT64, INDEX, INT64, Const, Expr, as_dtype, const
from workbench.wording import shortened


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
    reason = "it is not a real number or one element"
    fix = "pass arrays as arguments of the program" if hasattr(given, "shape") else "use a bool, int or float"
    raise ProgramError("compute with", f"a {type(given).__name__}", reason, fix)


def on_elements(function: Callable[..., Typed], hint: str, *operands: Any) -> Any:
    """Apply a function of typed elements: once, or at each position if an operand is a whole array."""
    if any(map(is_array, operands)):
        return OPERATIONS["elementwise"](lambda *x: Value(function(*map(typed, x))), operands, hint)
    result = function(*map(typed, operands))
    return NumpyScalar(result) if result.weak and NumpyScalar in map(type, operands) else Value(result)


def _binary(op: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """The two methods for a binary operator, such as `__add__` and `__radd__`."""
    function = power if op == "pow" else partial(operate, op)
    return (
        lambda self, other: on_elements(function, op, self, other),
        lambda self, other: on_elements(function, op, other, self),
    )


class Arithmetic(ArraySyntax):
    """The base of Value and Tensor, which traces Python's operators on them."""

    __slots__ = ()

    __add__, __radd__ = _binary("add")
    __sub__, __rsub__ = _binary("sub")
    __mul__, __rmul__ = _binary("mul")
    __truediv__, __rtruediv__ = _binary("div")
    __floordiv__, __rfloordiv__ = _binary("floordiv")
    __mod__, __rmod__ = _binary("mod")
    __rpow__ = _binary("pow")[1]
    __and__, __rand__ = _binary("and")
    __or__, __ror__ = _binary("or")
    __xor__, __rxor__ = _binary("xor")
    __lshift__, __rlshift__ = _binary("lshift")
    __rshift__, __rrshift__ = _binary("rshift")
    __lt__ = _binary("lt")[0]
    __le__ = _binary("le")[0]
    __gt__ = _binary("gt")[0]
    __ge__ = _binary("ge")[0]
    __eq__ = _binary("eq")[0]  # type: ignore[assignment]
    __ne__ = _binary("ne")[0]  # type: ignore[assignment]

    def __hash__(self) -> int:
        """Only a constant has a hash: a set or a dict would silently miss a key that the value equals."""
        value = resolved(typed(self))
        if isinstance(expr := simplify(value.expr), Const):
            return hash(expr.value)
        reason = "it is only known in the kernel, and sets, dicts and caches work while tracing"
        fix = "compare with ==, choose with wb.where, use wb.exp and its kin, or pass the table as an array"
        raise ProgramError("look up", f"`{_brief(value.expr)}` in Python", reason, fix)

    def __pow__(self, other: Any, modulus: Any = None) -> Any:
        if modulus is not None:
            fix = "take % after each multiplication"
            raise ProgramError("trace", "pow with a modulus", "NumPy does not have it either", fix)
        if not self.may_be_scalar and type(other) is int and other == 2:
            return OPERATIONS["ufunc"](np.square, "__call__", self)  # as in NumPy; it differs on bools
        return on_elements(power, "pow", self, other)

    def __pos__(self) -> Any:
        return on_elements(positive, "copy", self)

    def __neg__(self) -> Any:
        return on_elements(partial(operate, "neg"), "neg", self)

    def __abs__(self) -> Any:
        return on_elements(partial(operate, "abs"), "abs", self)

    def __invert__(self) -> Any:
        return on_elements(partial(operate, "not"), "not", self)

    def __divmod__(self, other: Any) -> tuple[Value, Value]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Value, Value]:
        return other // self, other % self

    def astype(self, dtype: Any, order: str = "K", casting: Any = "unsafe", *, copy: bool = True) -> Any:
        """Convert as NumPy does. Converting to a 16-bit float rounds."""
        wanted = as_dtype(dtype)
        if casting != "unsafe" and not np.can_cast(source := np.result_type(self), wanted.numpy, casting):
            reason = f"casting={casting!r} does not allow it"
            raise ProgramError("convert", f"{source} to {wanted}", reason, "leave out casting=")
        if not copy and self.is_array and wanted.numpy == np.result_type(self):
            return self
        return on_elements(partial(converted, dtype=wanted), wanted.name, self)

    @classmethod
    def __torch_function__(cls, function: Any, *call: Any) -> NoReturn:
        fix = "use wb's functions, such as wb.sigmoid or wb.where, and pass tensors as arguments"
        raise ProgramError("trace", f"PyTorch's {function.__name__}", "it cannot take traced values", fix)

    def __array__(self, *args: Any, **options: Any) -> NoReturn:
        reason = "it is only known in the kernel, so it cannot go into a NumPy array, or index one"
        fix = (
            "leave out np.asarray, join tensors with np.stack, and convert with astype; "
            "to index or fill a NumPy array, pass the array as an argument, or make it with like=X"
        )
        raise ProgramError("give", f"`{_brief(self)}` to {current_callee() or 'NumPy'}", reason, fix)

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
    shape, ndim, size = (), 0, 1

    def __init__(self, value: Typed) -> None:
        self.typed = value

    @property
    def dtype(self) -> np.dtype[Any]:
        return resolved(self.typed).type.numpy

    def __repr__(self) -> str:
        return str(self.typed.expr)

    def __getitem__(self, key: Any) -> Any:
        if all(part is None or part is ... for part in (key if isinstance(key, tuple) else (key,))):
            return OPERATIONS["getitem"](self, key)
        fix = "pass an array for it, or leave an index out"
        raise ProgramError("index", f"`{_brief(self.typed.expr)}`", "it is one number, not a tensor", fix)

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        fix = "assign to a .copy() of it, or bind the variable again"
        raise ProgramError("assign to", f"`{_brief(self.typed.expr)}`", "it is one number, not a tensor", fix)


class NumpyScalar(Value):
    """What NumPy's functions make of Python's numbers, such as `np.sqrt(size)`.

    Beside a whole array it keeps its own type, as in NumPy. Beside one element it is weak.
    """

    __slots__ = ()


def _brief(shown: object) -> str:
    return shortened(str(shown), 60)
