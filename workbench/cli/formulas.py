"""Arithmetic from the command line, such as `ceil(n / TILE)`. It is parsed and walked, and never run."""

import ast
import math
import operator
import re
from collections.abc import Callable, Collection, Mapping
from fractions import Fraction
from itertools import pairwise
from typing import Any

from workbench.errors import ArgumentError, suggest

_MOST_BITS, _MOST_CHARACTERS = 128, 500  # of a power's result, and of a formula
_FORMS = "use numbers, knobs, + - * / // % ** << >>, comparisons, and, or, not, min, max, ceil and floor"


def _power(base: Any, exponent: Any) -> Any:
    if abs(exponent) * math.log2(max(abs(base), 2)) > _MOST_BITS:
        raise OverflowError("a power is too large")
    return base**exponent


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Mod: operator.mod,
    ast.FloorDiv: operator.floordiv,
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.Div: lambda a, b: Fraction(a) / Fraction(b),
    ast.Pow: _power,
    ast.LShift: lambda a, b: a * _power(2, b),
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {"min": min, "max": max, "ceil": math.ceil, "floor": math.floor}
_NODES = (ast.Constant, ast.Name, ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.Call)


class Formulas:
    """The value of one option: formulas with commas between them, or whole numbers as in 16x16."""

    def __init__(self, option: str, text: str, names: Collection[str]) -> None:
        self.culprit, text = f"{option} {text.strip()!r}", text.strip()
        if len(text) > _MOST_CHARACTERS:
            raise ArgumentError("read", option, f"it has over {_MOST_CHARACTERS} characters", "shorten it")
        try:
            tree = ast.parse(
                text.replace("x", ",") if re.fullmatch(r"\d+(x\d+)+", text) else text, mode="eval"
            )
        except (SyntaxError, ValueError):
            raise ArgumentError("read", self.culprit, "it is not a formula", _FORMS) from None
        self.parts = tree.body.elts if isinstance(tree.body, ast.Tuple) else [tree.body]
        for part in self.parts:
            self._check(part, names)

    def _check(self, part: ast.expr, names: Collection[str]) -> None:
        called = [node.func for node in ast.walk(part) if isinstance(node, ast.Call)]
        for node in ast.walk(part):
            if node in called:
                is_known = isinstance(node, ast.Name) and node.id in _FUNCTIONS
            elif isinstance(node, ast.Name) and node.id not in names:
                reason = f"{node.id} is not a knob, a define or a whole number given as {node.id}=VALUE"
                raise ArgumentError("read", self.culprit, reason, suggest(node.id, names) if names else "")
            else:
                is_known = isinstance(node, (*_NODES, *_OPERATORS, ast.And, ast.Or, ast.Load))
            if not is_known:
                raise ArgumentError("read", self.culprit, "it is more than arithmetic", _FORMS)

    def values(self, known: Mapping[str, Any]) -> list[Any]:
        try:
            return [_value(part, known) for part in self.parts]
        except (ArithmeticError, TypeError, ValueError) as error:
            reason = "it divides by zero" if isinstance(error, ZeroDivisionError) else str(error)
            raise ArgumentError("work out", self.culprit, reason, "correct the formula") from None

    def whole_numbers(self, known: Mapping[str, Any]) -> list[int]:
        values = self.values(known)
        for value in values:
            if not isinstance(value, int | float | Fraction) or value % 1 != 0:
                fix = "round it with ceil(...) or //"
                raise ArgumentError("work out", self.culprit, f"{value} is not a whole number", fix)
        return list(map(int, values))


def _value(node: ast.expr, known: Mapping[str, Any]) -> Any:
    def number(operand: ast.expr) -> Any:
        if not isinstance(value := _value(operand, known), int | float | Fraction):
            raise TypeError(f"{value!r} is not a number")
        return value

    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            return known[name]
        case ast.BinOp(left, op, right):
            return _OPERATORS[type(op)](number(left), number(right))
        case ast.UnaryOp(op, operand):
            return _OPERATORS[type(op)](number(operand))
        case ast.BoolOp(op, operands):
            for operand in operands:  # as in Python, the result is the operand that decides it
                if bool(decider := _value(operand, known)) == isinstance(op, ast.Or):
                    break
            return decider
        case ast.Compare(left, ops, others):
            pairs = pairwise(_value(operand, known) for operand in (left, *others))
            return all(_OPERATORS[type(op)](*pair) for op, pair in zip(ops, pairs))
        case ast.IfExp(test, body, otherwise):
            return _value(body if _value(test, known) else otherwise, known)
        case ast.Call(ast.Name(name), args):
            return _FUNCTIONS[name](*map(number, args))
    raise AssertionError(node)
