"""Tracing a user's function of a state, which is an element or a tuple of them."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from workbench import ir
from workbench.errors import ProgramError
from workbench.frontend.array_syntax import is_array
from workbench.frontend.promotion.typed_expr import Rounding, Typed, fitted, promoted, resolved, result_type
from workbench.frontend.range_checks.requirements import Requirements
from workbench.frontend.traced_values import Value, typed
from workbench.ir import DType, Expr, Var

_MOST_ROUNDS = 8  # of widening a state's types
_serials = count()


class StateForm(NamedTuple):
    """How the user spells a state, and whose it is, for messages."""

    caller: str
    is_tuple: bool
    size: int

    @staticmethod
    def of(caller: str, state: Any) -> "StateForm":
        is_tuple = isinstance(state, tuple | list)
        if is_tuple and not state:
            raise ProgramError("call", caller, "its tuple is empty", "give at least one value")
        return StateForm(caller, is_tuple, len(state) if is_tuple else 1)

    def parts(self, state: Any, source: str) -> list[Any]:
        parts = list(state) if isinstance(state, tuple | list) else [state]
        if len(parts) != self.size or any(part is None for part in parts):
            wanted = f"a tuple of {self.size}" if self.is_tuple else "one value"
            raise ProgramError("call", self.caller, f"{source} gives {state!r}", f"make that {wanted}")
        return parts

    def elements(self, state: Any, source: str) -> list[Typed]:
        """The parts of a state, which must be single elements."""
        parts = self.parts(state, source)
        if any(is_array(part) and getattr(part, "ndim", 1) for part in parts):
            fix = "use it inside wb.compute, on elements such as X[i], and pass a short vector as a tuple"
            raise ProgramError("call", self.caller, f"{source} gives a whole array", fix)
        return [resolved(typed(part)) for part in parts]

    def packed(self, parts: Sequence[Any]) -> Any:
        return tuple(parts) if self.is_tuple else parts[0]


def stand_ins(types: Sequence[DType], name: str, owner: str = "") -> tuple[Var, ...]:
    """A variable for each part of a state. Like a loop's index, it has a value only inside its loop."""
    owner = owner or f"state {next(_serials)}"
    names = [f"{name}{n}" for n in range(len(types))] if len(types) > 1 else [name]
    return tuple(
        [Var(x, dtype.computed_as, role=ir.Role.LOOP, owner=owner) for x, dtype in zip(names, types)]
    )


def as_values(
    parts: Sequence[Expr], types: Sequence[DType], required: Requirements | None = None
) -> list[Value]:
    return [
        Value(Typed(part, dtype, requirements=required or {}, rounding=_rounding(dtype)))
        for part, dtype in zip(parts, types)
    ]


def _rounding(dtype: DType) -> Rounding:
    return Rounding.EXACT if dtype.computed_as is dtype else Rounding.COMPUTED


def settled_types(
    given: Sequence[Sequence[Typed]], apply: Callable[[list[Value]], list[Typed]]
) -> list[DType]:
    """The types that hold each part's `given` values, and all that `apply` makes of the state.

    A Python number takes the type of what is combined with it, so `0.0` may become a float32.
    """
    kinds = [(result_type(values), all(value.weak for value in values)) for values in given]
    for _ in range(_MOST_ROUNDS):
        parts = stand_ins([dtype for dtype, _ in kinds], "state")
        state = [Typed(part, dtype, weak) for part, (dtype, weak) in zip(parts, kinds)]
        pairs = zip(state, apply(list(map(Value, state))))
        kinds, before = [(result_type(pair), all(x.weak for x in pair)) for pair in pairs], kinds
        if kinds == before:
            break
    return [dtype for dtype, _ in kinds]


def held_as(values: Sequence[Typed], types: Sequence[DType]) -> tuple[tuple[Expr, ...], Requirements]:
    """The values in a state's types, and what must hold for them to be right."""
    checked = [fitted(value, dtype) for value, dtype in zip(values, types)]
    required = {need: line for value in checked for need, line in value.requirements.items()}
    return tuple([promoted(value, dtype) for value, dtype in zip(checked, types)]), required


class Combination(NamedTuple):
    """A user's `combine`, traced. `term` makes a term of values that have the `types`."""

    types: list[DType]
    reducer_for: Callable[[int], ir.Reducer]
    term: Callable[[Sequence[Expr]], tuple[Expr, ...]]
    requirements: Requirements


def traced_combine(form: StateForm, combine: Any, given: Sequence[Sequence[Typed]]) -> Combination:
    """Trace `combine(old, new)`. What it uses from around it becomes further parts, which it passes on."""
    if not callable(combine):
        fix = "pass a function of two states, such as lambda a, b: a + b"
        raise ProgramError("call", form.caller, f"`combine` is {combine!r}", fix)

    def combined(first: list[Value], second: list[Value]) -> list[Typed]:
        return form.elements(combine(form.packed(first), form.packed(second)), "`combine`")

    types = settled_types(given, lambda state: combined(state, state))
    old, new = stand_ins(types, "value"), stand_ins(types, "value")
    results, required = held_as(combined(as_values(old, types), as_values(new, types)), types)
    own = {*old, *new}

    def is_inside(node: Expr) -> bool:
        return not own.isdisjoint(node.variables)

    nodes = dict.fromkeys(node for root in results for node in ir.postorder(root, is_inside))
    if any(isinstance(x, ir.Element | ir.Reduce | ir.Iterate | ir.Checked) and is_inside(x) for x in nodes):
        reason = "its `combine` indexes an array by the state, or has a loop"
        raise ProgramError("call", form.caller, reason, "make what it looks up a part of the state")
    if any(map(_is_weighted_sum, results, old, new)):
        reason = "its `combine` scales or subtracts one side, so it is not associative"
        fix = "for h[t] = a * h[t - 1] + x[t], scan pairs (a, x) with (p[0] * q[0], p[1] * q[0] + q[1])"
        raise ProgramError("call", form.caller, reason, fix)
    captured = [node for node in nodes if not is_inside(node) and not isinstance(node, ir.Const)]
    kinds = [ir.INT64 if node.dtype is ir.INDEX else node.dtype for node in captured]
    more_old, more_new = stand_ins(kinds, "given"), stand_ins(kinds, "given")
    passed = {node: var.astype(node.dtype) for node, var in zip(captured, more_new)}
    results = tuple([ir.transform(root, lambda node: passed.get(node, node), is_inside) for root in results])
    reducer_for, term = ir.traced_reducer(old + more_old, new + more_new, results + more_new)
    extra = [node.astype(var.dtype) for node, var in zip(captured, more_new)]
    return Combination(types, reducer_for, lambda values: term((*values, *extra)), required)


def _is_weighted_sum(result: Expr, old: Var, new: Var) -> bool:
    """Whether it is like `0.9 * old + new`, with a weight other than 0 or 1. That is the usual mistake."""
    # Each node that is linear in the two has a weight for each, and a constant.
    forms: dict[Expr, np.ndarray] = {old: np.array([1.0, 0, 0]), new: np.array([0, 1.0, 0])}
    for node in ir.postorder(result):
        match node, [forms[x] for x in node.operands if x in forms]:
            case ir.Const(value), _ if np.isfinite(float(value)):
                forms[node] = np.array([0, 0, value], float)
            case ir.Var(role=ir.Role.SCALAR), _ if node.dtype.is_float:  # it may have any value
                forms[node] = np.array([0, 0, 0.75])
            case ir.Cast(), [x] if node.dtype.is_float:
                forms[node] = x
            case ir.Apply("add" | "sub" as op), [x, y]:
                forms[node] = x + y if op == "add" else x - y
            case ir.Apply("mul"), [x, y] if not (x[:2].any() and y[:2].any()):
                forms[node] = x * y[2] if x[:2].any() else y * x[2]
            case ir.Apply("div"), [x, y] if y[2] and not y[:2].any():
                forms[node] = x / y[2]
    return result in forms and any(min(abs(weight), abs(weight - 1)) > 1e-6 for weight in forms[result][:2])
