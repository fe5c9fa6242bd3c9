"""Reductions. A reducer is an identity, a combine and a finish, over a state that is any tuple."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import itemgetter
from typing import Any

from workbench.errors import ProgramError
from workbench.ir.dag import transform
from workbench.ir.dtypes import BOOL, DType
from workbench.ir.expressions import (
    FALSE,
    TRUE,
    ZERO,
    Apply,
    Const,
    Element,
    Expr,
    Role,
    Select,
    Var,
    apply,
    conjuncts,
    const,
)
from workbench.ir.interning import Interned, interned
from workbench.ir.printing import Piece, call_text

Parts = tuple[Expr, ...]  # of a state


@interned
class Reducer(Interned):
    """An associative, commutative reduction. Its functions are held as expressions, so it is plain IR.

    Each term is itself a state. With `locates`, as in argmax, a state's first part is the term's position.
    """

    name: str
    identity: Parts
    old: tuple[Var, ...]  # the parameters of `combined` and `result`
    new: tuple[Var, ...]
    combined: Parts
    result: Expr
    locates: bool

    def combine(self, old: Parts, new: Parts) -> Parts:
        """Merge two partial states into one."""
        return _instantiated(self.combined, self.old + self.new, old + new)

    @property
    def is_commutative(self) -> bool:
        """Whether that is known. A scan's reducer need not be."""
        return all(_identity_of(*parts) is not None for parts in zip(self.old, self.new, self.combined))

    def finish(self, state: Parts) -> Expr:
        """The reduction's result, from its final state."""
        return _instantiated((self.result,), self.old, state)[0]


@interned
class SweepingReducer(Reducer):
    """A reducer whose `combine` is costly, and which has a cheaper way to reduce a few terms in registers.

    From the identity, each sweep updates the state with every term, and sees what the sweeps before it found.
    """

    sweeps: tuple[Parts, ...]

    def sweep(self, number: int, state: Parts, term: Parts) -> Parts:
        return _instantiated(self.sweeps[number], self.old + self.new, state + term)


@interned
class ExpSumReducer(SweepingReducer):
    """The online softmax. A term is `(x, w)`. The state is the peak of `x`, and `sum(w * exp(x - peak))`.

    `rounds_to` is the 16-bit type to which the program lets each exponential be rounded, if it has one.
    """

    rate: float  # it multiplies each exponent, as 1 / temperature does
    rounds_to: DType | None


def with_sweeps(reducer: Reducer, *sweeps: Callable[[Parts, Parts], Parts]) -> SweepingReducer:
    """Trace the sweeps of a reducer. Each takes the state and a term, and gives the next state."""
    return SweepingReducer(*reducer.fields(), tuple(sweep(reducer.old, reducer.new) for sweep in sweeps))  # type: ignore[call-arg]


def _instantiated(roots: Parts, params: Sequence[Var], args: Parts) -> Parts:
    values: dict[Expr, Expr] = {
        param: arg.astype(param.dtype) for param, arg in zip(params, args, strict=True)
    }

    def rule(node: Expr) -> Expr:
        match node:  # a single term has a count of 1
            case Apply("mul" | "rounded_mul", (Const(1), Element() as x) | (Element() as x, Const(1))):
                return x
        return values.get(node, node)

    return tuple([transform(root, rule) for root in roots])


def make_reducer(
    name: str,
    identity: dict[str, Expr],
    combine: Callable[[Parts, Parts], Parts],
    finish: Callable[[Parts], Expr] = itemgetter(0),
    locates: bool = False,
) -> Reducer:
    """Trace a reducer's functions. `identity` names each part of the state, and gives its starting value."""

    def checked(parts: Any, source: str) -> Parts:
        is_sequence = isinstance(parts, tuple | list)
        if not (
            is_sequence and len(parts) == len(identity) and all(isinstance(part, Expr) for part in parts)
        ):
            fix = "give one expression for each part of the state, and ir.const(...) for a number"
            raise ProgramError("make", f"the reducer {name!r}", f"its {source} gives {parts!r}", fix)
        return tuple(parts)

    starts = checked(list(identity.values()), "identity")
    old, new = (
        tuple([Var(part, start.dtype, role=Role.TEMPORARY, owner=side) for part, start in identity.items()])
        for side in ("old", "new")
    )
    combined = checked(combine(old, new), "combine")
    return Reducer(name, starts, old, new, combined, finish(old), locates)


def builtin_reducer(name: str, dtype: DType, length: Expr) -> Reducer:
    """The sum, prod, max, min, argmax or argmin of `length` values."""
    starts = {"sum": 0, "prod": 1, "max": dtype.lowest, "min": dtype.highest}
    plain = name.removeprefix("arg")
    identity: dict[str, Expr] = {"value": const(starts[plain], dtype)}
    if name == plain:
        return make_reducer(name, identity, partial(_combine_values, name))
    # A position past the end loses every tie.
    return make_reducer(name, {"position": length} | identity, partial(_combine_located, plain), locates=True)


def _combine_values(name: str, old: Parts, new: Parts) -> Parts:
    dtype = old[-1].dtype
    # A product's last step could otherwise be fused into one use of it, and not into another.
    ops = {"sum": "add", "prod": "rounded_mul" if dtype.is_float else "mul"}
    ops |= {"max": "or", "min": "and"} if dtype is BOOL else {}
    return (apply(ops.get(name, name), old[-1], new[-1]),)


def _combine_located(name: str, old: Parts, new: Parts) -> Parts:
    """The better of two (position, value) pairs. As in NumPy, the first of equals wins, and NaN beats all."""
    best, value = old[1], new[1]
    better, tied = value > best if name == "max" else value < best, value.equals(best)
    if value.dtype.is_float:
        is_nan, had_nan = apply("ne", value, value), apply("ne", best, best)
        better, tied = better | (is_nan & ~had_nan), tied | (is_nan & had_nan)
    return Select(better | (tied & (new[0] < old[0])), new[0], old[0]), *_combine_values(name, old, new)


@interned
class Reduce(Expr):
    """A reduction of `term` over `axes`. Schedules lower it to loops, so no pass sees one."""

    reducer: Reducer
    term: Parts
    axes: tuple[Var, ...]
    dtype: DType

    def __post_init__(self) -> None:
        self._derive(self.term, nests=True)
        self.variables = self.variables.difference(self.axes)

    @property
    def value(self) -> Expr:
        """The term of a built-in reducer, which has one part."""
        (value,) = self.term
        return value

    def with_operands(self, operands: Parts) -> Expr:
        return type(self)(self.reducer, operands, self.axes, self.dtype)

    def spell(self, operands: Sequence[Piece]) -> Piece:
        return call_text(self.reducer.name, operands, *(axis.name for axis in self.axes))


@interned
class RaggedReduce(Reduce):
    """A reduction with bounds from data. Its terms are masked by `axis < length`, and are mostly masked out.

    So an axis's own extent is only a limit, and nothing may be stored for each of its values.
    """

    @property
    def lengths(self) -> dict[Var, Expr]:
        """The length of each ragged axis. It is 0 where a condition on the whole row fails."""
        lengths, term, tests = dict[Var, Expr](), self.term[0], list[Expr]()
        while isinstance(term, Select):
            for part in conjuncts(term.condition):
                match part:
                    case Apply("lt", (Var() as axis, length)) if axis in self.axes and axis not in lengths:
                        if length.variables.isdisjoint(self.axes):
                            lengths[axis] = reduce(lambda n, test: Select(test, n, ZERO), tests[::-1], length)
            if not term.condition.variables.isdisjoint(self.axes):
                break
            tests.append(term.condition)
            term = term.then
        return lengths


def traced_reducer(
    old: Sequence[Var], new: Sequence[Var], combined: Parts
) -> tuple[Callable[[int], Reducer], Callable[[Parts], Parts]]:
    """For a user's `combine`: the reducer whose result is each part, and the term for some values.

    Unless each part has a known identity, the state ends with a flag that says whether it holds any term.
    """
    identities = [_identity_of(*parts) for parts in zip(old, new, combined)]
    is_flagged = any(start is None for start in identities)
    identity: dict[str, Expr] = {
        var.name: const(0, var.dtype) if start is None else start for var, start in zip(old, identities)
    }

    def combine(first: Parts, second: Parts) -> Parts:
        both = _instantiated(combined, [*old, *new], first[: len(old)] + second[: len(old)])
        if not is_flagged:
            return both
        parts = (Select(second[-1], Select(first[-1], x, b), a) for a, b, x in zip(first, second, both))
        return *parts, first[-1] | second[-1]

    def reducer(part: int) -> Reducer:
        return make_reducer(
            "combine", identity | {"any": FALSE} if is_flagged else identity, combine, itemgetter(part)
        )

    return reducer, lambda values: (*values, TRUE) if is_flagged else values


def _identity_of(old: Var, new: Var, combined: Expr) -> Expr | None:
    """The identity of a part that is only added, multiplied or the like."""
    dtype = old.dtype
    starts = {"add": 0, "mul": 1, "max": dtype.lowest, "min": dtype.highest, "or": 0, "xor": 0}
    starts |= {"and": -1 if dtype.kind == "i" else dtype.highest}
    if isinstance(combined, Apply) and combined.op in starts and set(combined.args) == {old, new}:
        return const(starts[combined.op], dtype)
    return None
