"""Expressions that stand for a whole loop, other than reductions. No pass sees one: schedules lower them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from workbench.ir.dag import postorder
from workbench.ir.dtypes import BOOL, INT64, DType
from workbench.ir.expressions import FALSE, TRUE, Expr, Role, Var, apply
from workbench.ir.interning import cached, interned
from workbench.ir.printing import Piece, call_text
from workbench.ir.reducers import Parts, Reducer


@interned
class Iterate(Expr):
    """One `part` of the last state. From `start`, the state becomes `step` while `until` is false.

    That happens at most `limit` times. `until` and `step` are in terms of the variables in `state`.
    """

    state: tuple[Var, ...]
    limit: Expr
    start: Parts
    until: Expr
    step: Parts
    part: int
    dtype: DType

    def __post_init__(self) -> None:
        self._derive((self.limit, *self.start, self.until, *self.step), nests=True)
        self.variables = self.variables.difference(self.state)

    @property
    def loop(self) -> Iterate:
        """The node for the first part, which is the same for all the parts of one loop."""
        return replace(self, part=0, dtype=self.state[0].dtype)

    def with_operands(self, operands: Parts) -> Expr:
        count = len(self.state)
        start, (until, *step) = operands[1 : 1 + count], operands[1 + count :]
        return Iterate(self.state, operands[0], start, until, tuple(step), self.part, self.dtype)

    def spell(self, operands: Sequence[Piece]) -> Piece:
        count, names = len(self.state), ", ".join(var.name for var in self.state)
        start, step = (", ".join(x.text for x in xs) for xs in (operands[1 : 1 + count], operands[-count:]))
        until = "" if self.until is FALSE else f", until={operands[1 + count].text}"
        text = f"iterate({names}: ({step}), from=({start}), limit={operands[0].text}{until})"
        return Piece(f"{text}[{self.part}]" if count > 1 else text)


@interned
class Scan(Expr):
    """An inclusive scan along one of its tensor's own axes. The reducer need not be commutative.

    `position` is that axis, or counts from its end. The terms up to this element's are combined in its order.
    """

    reducer: Reducer
    term: Parts
    position: Expr
    dtype: DType

    def __post_init__(self) -> None:
        self._derive((*self.term, self.position), nests=True)

    @property
    def axis(self) -> Var:
        (axis,) = (var for var in self.position.variables if var.role is Role.LOOP)
        return axis

    @property
    def is_reversed(self) -> bool:
        return self.position is not self.axis

    def with_operands(self, operands: Parts) -> Expr:
        return Scan(self.reducer, operands[:-1], operands[-1], self.dtype)

    def spell(self, operands: Sequence[Piece]) -> Piece:
        return call_text("scan" if self.reducer.name == "combine" else f"scan_{self.reducer.name}", operands)


@interned
class Update(Expr):
    """One update of a scatter: where `when` holds, `op` combines `value` into the tensor's `cell`.

    `op` is "add", "max", "min" or "set". With `is_distinct`, no two updates that are made have one cell.
    """

    op: str
    cell: Parts
    value: Expr
    dtype: DType
    when: Expr = TRUE
    is_distinct: bool = False

    def __post_init__(self) -> None:
        self._derive((*self.cell, self.value, self.when), nests=True)

    def with_operands(self, operands: Parts) -> Expr:
        return Update(self.op, operands[:-2], operands[-2], self.dtype, operands[-1], self.is_distinct)

    def spell(self, operands: Sequence[Piece]) -> Piece:
        cell = ", ".join(index.text for index in operands[:-2])
        when = [] if self.when is TRUE else [f"when={operands[-1].text}"]
        return Piece(f"at[{cell}].{call_text(self.op, operands[-2:-1], *when).text}")


@interned
class Scatter(Expr):
    """A whole tensor's definition: `base`, after an update for each value of `axes`, in row-major order."""

    base: Expr
    update: Update
    axes: tuple[Var, ...]
    dtype: DType

    def __post_init__(self) -> None:
        self._derive((self.base, self.update), nests=True)
        self.variables = self.variables.difference(self.axes)

    def with_operands(self, operands: Parts) -> Expr:
        base, update = operands
        assert isinstance(update, Update)
        return Scatter(base, update, self.axes, self.dtype)

    def spell(self, operands: Sequence[Piece]) -> Piece:
        return call_text("scatter", operands, *(axis.name for axis in self.axes))


@interned
class Ranked(Expr):
    """The position along `axis` of the `value` that has `rank` others ahead of it. See `is_ahead`."""

    value: Expr
    axis: Var
    rank: Expr
    dtype: DType = INT64

    def __post_init__(self) -> None:
        self._derive((self.value, self.rank), nests=True)
        self.variables = self.variables - {self.axis}

    def with_operands(self, operands: Parts) -> Expr:
        return Ranked(operands[0], self.axis, operands[1], self.dtype)

    def spell(self, operands: Sequence[Piece]) -> Piece:
        return call_text("position_of_rank", operands, self.axis.name)


def is_ahead(value: Expr, place: Expr, other: Expr, other_place: Expr) -> Expr:
    """The order of `wb.top_k`: NaN, then the largest, and of equal values the one at the earlier place."""
    if not value.dtype.is_float:
        return (value > other) | (value.equals(other) & (place < other_place))
    is_nan, other_is_nan = apply("ne", value, value), apply("ne", other, other)
    return ((place < other_place) & (is_nan | (value >= other))) | ~((value <= other) | other_is_nan)


def updated(op: str, old: Expr, new: Expr) -> Expr:
    """A cell's value after an update. 16-bit floats are computed in float32."""
    if op == "set":
        return new.astype(old.dtype)
    op = {"add": "or", "max": "or", "min": "and"}[op] if old.dtype is BOOL else op
    return apply(op, *(x.astype(old.dtype.computed_as) for x in (old, new))).astype(old.dtype)


@cached
def nodes_of_kind(root: Expr, kinds: type | tuple[type, ...]) -> tuple[Expr, ...]:
    """The reductions or composites of these classes, at any depth."""
    return tuple([node for node in postorder(root, lambda node: node.nesting) if isinstance(node, kinds)])


def is_pointwise(body: Expr) -> bool:
    """Whether a tensor's definition gives an element by itself, so that a reader may compute it."""
    return not nodes_of_kind(body, (Scan, Scatter, Update))
