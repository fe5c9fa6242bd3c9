"""Interval arithmetic on Python's integers, where an endpoint may depend on a call's arguments.

An endpoint ("end") is a linear form. Each atom is a variable whose name is Python code, such as `n['w']` or
`min(n['hi'], 255)`, in which `n` holds the call's scalars and sizes. What is constant is folded at once.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

from workbench.arith import Linear
from workbench.ir import Var

Interval = tuple[Linear, Linear]  # both ends included

_LONGEST_INLINE = 60  # characters; longer code gets a variable, so that shared parts are written once
_MOST_ADDED = 16  # terms; Python's compiler recurses once for each +
# An interval beyond 2**128 is cut short, to keep the numbers small. It is then so wide that nothing which
# depends on it can seem to fit in 64 bits.
_LOW_BITS, _HIGH_BITS = 128, 256
_FUNCTIONS: dict[str, tuple[str, Callable[..., int]]] = {
    "mul": ("({0}) * ({1})", lambda a, b: a * b),
    "pow": ("({0}) ** ({1})", lambda a, b: a**b),
    "floordiv": ("(({0}) // ({1}) if {1} else 0)", lambda a, b: a // b if b else 0),
    "mod": ("(({0}) % ({1}) if {1} else 0)", lambda a, b: a % b if b else 0),
    "and": ("(({0}) & ({1}))", lambda a, b: a & b),
    "or": ("(({0}) | ({1}))", lambda a, b: a | b),
    "xor": ("(({0}) ^ ({1}))", lambda a, b: a ^ b),
    "power_above": ("(1 << ({0}).bit_length())", lambda a: 1 << a.bit_length()),
}


def number(value: int) -> Linear:
    return Linear(None, value)


def argument(name: str) -> Linear:
    """The value of a scalar or of a size in the call."""
    return Linear({Var(f"n[{name!r}]"): 1})


def code_of(form: Linear) -> str:
    """An end as Python code."""
    terms = [str(atom) if k == 1 else f"{k} * {atom}" for atom, k in form.terms.items()]
    terms += [str(form.constant)] * bool(form.constant or not terms)
    return " + ".join(terms) if len(terms) <= _MOST_ADDED else f"sum([{', '.join(terms)}])"


_ZERO, _ONE = number(0), number(1)


class IntervalArithmetic:
    """Operations on intervals and their endpoints. Long code is assigned to temporaries; see `body`."""

    def __init__(self) -> None:
        self._variables: dict[str, str] = {}  # by the code that each is assigned

    def body(self, statements: Sequence[str]) -> str:
        """Python code for these statements, preceded by the assignments of the temporaries that they use."""
        lines, used = [*reversed(statements)], set(re.findall(r"v\d+", " ".join(statements)))
        for code, name in reversed(self._variables.items()):
            if name in used:
                lines.append(f"{name} = {code}")
                used.update(re.findall(r"v\d+", code))
        return "\n".join(reversed(lines))

    def _atom(self, template: str, *operands: Linear) -> Linear:
        code = template.format(*map(code_of, operands))
        if len(code) > _LONGEST_INLINE:
            code = self._variables.setdefault(code, f"v{len(self._variables)}")
        return Linear({Var(code): 1})

    def _call(self, name: str, *operands: Linear) -> Linear:
        """A function of ends: folded if they are constants, and otherwise left as code."""
        template, function = _FUNCTIONS[name]
        if any(end.terms for end in operands):
            return self._atom(template, *operands)
        return number(function(*(end.constant for end in operands)))

    def least(self, *ends: Linear) -> Linear:
        return self._extreme(min, ends)

    def most(self, *ends: Linear) -> Linear:
        return self._extreme(max, ends)

    def _extreme(self, pick: Any, ends: tuple[Linear, ...]) -> Linear:
        constants: dict[Linear, int] = {}  # of ends that differ only by a constant, one is enough
        for end in ends:
            terms = Linear(end.terms)
            constants[terms] = pick(constants.get(terms, end.constant), end.constant)
        left = [terms + constant for terms, constant in constants.items()]
        template = f"{pick.__name__}({', '.join(['{}'] * len(left))})"
        return left[0] if len(left) == 1 else self._atom(template, *left)

    def choose(self, test: Linear, then: Linear, otherwise: Linear) -> Linear:
        """The endpoint `then if test >= 0 else otherwise`."""
        if not test.terms or then == otherwise:
            return then if test.constant >= 0 else otherwise
        return self._atom("({1} if {0} >= 0 else {2})", test, then, otherwise)

    def _clamp(self, end: Linear, low: Linear, high: Linear) -> Linear:
        return self.least(self.most(end, low), high)

    def _times(self, a: Linear, b: Linear) -> Linear:
        return self._call("mul", a, b) if a.terms and b.terms else a * b

    def _corners(self, function: Callable[[Linear, Linear], Linear], a: Any, b: Any) -> Interval:
        values = [function(x, y) for x in dict.fromkeys(a) for y in dict.fromkeys(b)]
        return self.least(*values), self.most(*values)

    def shortened(self, a: Interval) -> Interval:
        """The interval with ends far beyond 64 bits clamped, which keeps the numbers small."""
        near, far = number(2**_LOW_BITS), number(2**_HIGH_BITS)
        return self._clamp(a[0], -far, near), self._clamp(a[1], -near, far)

    def apply(self, op: str, a: Interval, b: Interval) -> Interval:
        """The interval of an operator's result. For one of a single operand, `b` repeats it."""
        match op:
            case "add":
                return a[0] + b[0], a[1] + b[1]
            case "sub":
                return a[0] - b[1], a[1] - b[0]
            case "neg":
                return -a[1], -a[0]
            case "not":
                return -a[1] - 1, -a[0] - 1
            case "abs":
                return self.most(a[0], -a[1], _ZERO), self.most(-a[0], a[1])
            case "min" | "max":
                pick = self.least if op == "min" else self.most
                return pick(a[0], b[0]), pick(a[1], b[1])
            case "mul":
                return self._corners(self._times, a, b)
            case "pow":
                return self._power(a, b)
            case "lshift":  # a negative count gives 0, as in NumPy
                factor = self._power((number(2), number(2)), b)
                return self.apply("mul", a, (self.choose(b[0], factor[0], _ZERO), factor[1]))
            case "rshift":  # a negative count shifts everything out
                everything = number(64)
                counts = self.least(b[0], everything), self._clamp(b[1], _ZERO, everything)
                counts = counts[0], self.choose(b[0], counts[1], everything)
                return self.apply("floordiv", a, self._power((number(2), number(2)), counts))
        if a[0] == a[1] and b[0] == b[1]:
            return (exactly := self._call(op, a[0], b[0])), exactly
        if op == "floordiv":
            near_zero = [] if b[0] == b[1] else [self._clamp(number(k), *b) for k in (-1, 0, 1)]
            return self._corners(lambda x, y: self._call(op, x, y), a, [*b, *near_zero])
        if op == "mod":
            high = self.most(b[1] - 1, _ZERO)
            return self.least(b[0] + 1, _ZERO), self.choose(a[0], self.least(high, a[1]), high)
        return self._bitwise(op, a, b)

    def _bitwise(self, op: str, a: Interval, b: Interval) -> Interval:
        limit = self._call("power_above", self.most(a[1], b[1], -a[0] - 1, -b[0] - 1))
        if op != "and":
            return self.choose(self.least(a[0], b[0]), _ZERO, -limit), limit - 1
        highs = [self.choose(low, high, limit - 1) for low, high in (a, b)]
        return self.choose(self.most(a[0], b[0]), _ZERO, -limit), self.least(*highs)

    def _power(self, base: Interval, exponent: Interval) -> Interval:
        """The interval of base ** exponent, over the exponents that are not negative."""
        fewest = self._clamp(exponent[0], _ZERO, number(_LOW_BITS))
        most = self._clamp(exponent[1], _ZERO, number(_HIGH_BITS))
        size = self.most(-base[0], base[1], _ONE)
        high = self._call("pow", size, most)
        from_lowest = self._call("pow", base[0], self.choose(base[0] - 1, fewest, most))
        return self.choose(base[0], from_lowest, -high), high
