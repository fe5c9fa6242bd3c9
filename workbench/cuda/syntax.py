"""C++ types, literals and operator precedence."""

import math
from typing import NamedTuple

import numpy as np

from workbench import ir

C_TYPES = {
    ir.BOOL: "bool",
    ir.INT8: "signed char",
    ir.INT16: "short",
    ir.INT32: "int",
    ir.INT64: "long long",
    ir.UINT8: "unsigned char",
    ir.UINT16: "unsigned short",
    ir.UINT32: "unsigned",
    ir.UINT64: "unsigned long long",
    ir.FLOAT16: "float16",
    ir.BFLOAT16: "bfloat16",
    ir.FLOAT32: "float",
    ir.FLOAT64: "double",
}

CHOICE, OR, AND, BITWISE, COMPARISON, SHIFT, SUM, PRODUCT, PREFIX, ATOM = range(10)
_PRECEDENCE = {
    "||": OR,
    "&&": AND,
    **dict.fromkeys(("&", "|", "^"), BITWISE),
    **dict.fromkeys(("<", "<=", ">", ">=", "==", "!="), COMPARISON),
    **dict.fromkeys(("<<", ">>"), SHIFT),
    **dict.fromkeys(("+", "-"), SUM),
    **dict.fromkeys(("*", "/", "%"), PRODUCT),
}
# How tightly the left and right operands must bind to go without parentheses. Around bitwise operators
# and between comparisons this asks for more than C++ does, since few readers know that order.
_OPERANDS_NEED = {
    OR: (BITWISE, BITWISE),
    AND: (COMPARISON, COMPARISON),
    BITWISE: (PREFIX, PREFIX),
    COMPARISON: (SUM, SUM),
    SHIFT: (PREFIX, PREFIX),
    SUM: (SUM, PRODUCT),
    PRODUCT: (PRODUCT, PREFIX),
}


class CppExpr(NamedTuple):
    """A C++ expression."""

    text: str
    precedence: int = ATOM
    is_int: bool = False  # C++ sees an `int`, whatever the IR's type: a small literal, or a promoted short
    symbol: str = ""  # its outermost operator, if that stands between two operands

    def within(self, precedence: int) -> str:
        """The text, in parentheses if it binds less tightly than `precedence`."""
        return self.text if self.precedence >= precedence else f"({self.text})"


def infix(left: CppExpr, symbol: str, right: CppExpr, is_int: bool = False) -> CppExpr:
    """A binary operation. It keeps the tree's association, as `a + (b + c)` rounds unlike `a + b + c`."""
    precedence = _PRECEDENCE[symbol]
    left_needs, right_needs = _OPERANDS_NEED[precedence]
    if left.symbol == symbol and precedence <= BITWISE:
        left_needs = precedence
    if right.symbol == symbol and precedence <= AND:
        right_needs = precedence
    text = f"{left.within(left_needs)} {symbol} {right.within(right_needs)}"
    return CppExpr(text, precedence, is_int, symbol)


def prefix(symbol: str, operand: CppExpr, is_int: bool = False) -> CppExpr:
    doubled = symbol == "-" and operand.text.startswith("-")  # `--x` would be a decrement
    return CppExpr(symbol + operand.within(ATOM if doubled else PREFIX), PREFIX, is_int)


def call(function: str, *arguments: CppExpr, is_int: bool = False) -> CppExpr:
    return CppExpr(f"{function}({', '.join([argument.text for argument in arguments])})", ATOM, is_int)


def cast(operand: CppExpr, c_type: str) -> CppExpr:
    if c_type == "long long" and operand.text.lstrip("-").isdigit():
        return CppExpr(f"{operand.text}LL", operand.precedence)
    return prefix(f"({c_type})", operand)


@ir.cached
def integer_literal(value: int, dtype: ir.DType) -> CppExpr:
    if dtype.kind == "u" and dtype.itemsize >= 4:
        return CppExpr(f"{value}u" if dtype is ir.UINT32 else f"{value}ull")
    is_int = -(2**31) <= value < 2**31
    suffix = "" if is_int else "LL"
    if value in (-(2**31), -(2**63)):  # C++ negates a positive literal, and this one would not fit its type
        return CppExpr(f"{value + 1}{suffix} - 1", SUM, is_int)
    return CppExpr(f"{value}{suffix}", PREFIX if value < 0 else ATOM, is_int)


def float_literal(value: float, dtype: ir.DType) -> CppExpr:
    """The fewest digits that give the same finite float or double."""
    text = repr(float(value)) if dtype is ir.FLOAT64 else f"{np.float32(value)!s}f"
    return CppExpr(text, PREFIX if math.copysign(1, value) < 0 else ATOM)
