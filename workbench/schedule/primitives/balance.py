"""The `balance` primitive: the long rows of a ragged reduction are shared among many blocks.

The array that the rows lie in is cut into runs of `size` terms. A run that lies inside one row is reduced in
a new tensor, whose elements are all equally much work. Another adds each long row's two ends to its runs.

    owner[run]  = the row that holds the run's first term, by a binary search of the rows' starts
    runs[run]   = the run's total, if its owner holds all of it
    long[run]   = for a row's first whole run: the terms before and after its runs, and runs[run] for each
    Y[i]        = long[its first whole run], or else the row's few terms

If rows overlap or are out of order, a run may have another owner. The row then reduces those terms itself.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

from workbench import ir
from workbench.arith import ceil_div, linear, simplify
from workbench.errors import ScheduleError
from workbench.frontend import Computed
from workbench.ir.names import claim_name
from workbench.schedule.primitives.loops import whole_number
from workbench.schedule.reductions import extents_of, reductions_in, tensor_of
from workbench.schedule.state import State


class Segments(NamedTuple):
    """A ragged reduction whose rows are runs of one array, from `first` up to `last`."""

    total: ir.RaggedReduce
    row: ir.Var
    first: ir.Checked
    last: ir.Checked

    @staticmethod
    def of(body: ir.Expr) -> "Segments | None":
        match reductions_in(body):
            case [ir.RaggedReduce(axes=(k,), term=(ir.Select(test),)) as total] if k in total.lengths:
                form = linear(total.lengths[k])
                ends = {step: atom for atom, step in form.terms.items() if isinstance(atom, ir.Checked)}
                rows = [var for var in total.lengths[k].variables if var.role is ir.Role.LOOP]
                is_plain = len(ir.conjuncts(test)) == 1 and k in test.variables and not total.reducer.locates
                if is_plain and len(form.terms) == 2 and set(ends) == {1, -1} and len(rows) == 1:
                    return Segments(total, rows[0], ends[-1], ends[1])
        return None

    def term_at(self, position: ir.Expr) -> ir.Expr:
        """The term at a position of the whole array, without its mask."""
        _mask, term, _identity = self.total.term[0].operands
        return simplify(ir.substitute(term, {self.total.axes[0]: position - self.first}))

    @property
    def offsets(self) -> tuple[ir.Expr, ir.Expr]:
        """`first` and `last` before their checks, which make both 0 in an empty row and so out of order."""
        start, stop = (end.value.operands[1] for end in (self.first, self.last))  # where(start < stop, _, 0)
        return start, stop


def balance(state: State, tensor: str, size: int, into: str | None) -> State:
    nest, refusal = state.nest("balance", tensor), partial(ScheduleError, "balance", repr(tensor))
    whole_number("balance", repr(tensor), "size", size, 2)
    if not (rows := Segments.of(simplify(nest.tensor.body))) or not state.is_unscheduled(nest):
        reason = "it must be one unscheduled reduction, over an axis whose start and stop are a row's offsets"
        raise refusal(reason, "take this step first, on a tensor such as a CSR product")
    total, row, names, stem = rows.total, rows.row, state.names, into or nest.name
    reducer, [identity], (limit,) = total.reducer, total.reducer.identity, extents_of(total.axes)
    run, k = ir.variable("run", 0, simplify(limit // size), "balance"), ir.variable("k", 0, size, "balance")
    others = tuple([axis for axis in nest.tensor.axes if axis is not row and axis in total.variables])

    def define(name: str, old: tuple[ir.Var, ...], body: ir.Expr) -> Computed:
        buffer = ir.Buffer(claim_name(f"{stem}_{name}", names), body.dtype, extents_of(old))
        return tensor_of(buffer, old, body)

    def masked(axis: ir.Var, length: ir.Expr, term: ir.Expr) -> ir.Expr:
        return ir.RaggedReduce(
            reducer, (ir.Select(axis < simplify(length), term, identity),), (axis,), total.dtype
        )

    owner = define("owner", (run,), _owner_of(rows, run * size, size))
    found = _clamped(owner.buffer[run], extents_of((row,))[0])
    term = ir.substitute(rows.term_at(run * size + k), {row: found})
    runs = define(
        "runs", (run, *others), masked(k, ir.Select(owner.buffer[run] >= 0, ir.const(size), ir.ZERO), term)
    )

    # One loop takes the terms before the row's first whole run, then its runs, then the terms after them.
    first_run = ceil_div(rows.first, size)
    count = ir.apply("max", rows.last // size - first_run, 0)  # of whole runs
    head = first_run * size - rows.first  # the terms before them
    saved = count * (size - 1)  # steps, as each run takes one
    step = replace(total.axes[0], stop=simplify(2 * size + limit // size))
    own_run = first_run + step - head
    direct = ir.Reduce(reducer, (rows.term_at(own_run * size + k),), (k,), total.dtype)
    is_owner = owner.buffer[own_run].equals(row.astype(ir.INT64))
    of_run = ir.Select(is_owner, runs.buffer[(own_run, *others)], direct)
    position = rows.first + step + ir.Select(step < head, ir.ZERO, saved)
    term = ir.Select((step >= head) & (step < head + count), of_run, rows.term_at(position))
    length, is_owned = rows.last - rows.first, owner.buffer[run] >= 0
    steps = ir.Select(is_owned, ir.Select(first_run.equals(run), length - saved, ir.ZERO), ir.ZERO)
    of_owner = (simplify(ir.substitute(x, {row: found})) for x in (steps, term))
    long = define("long", (run, *others), masked(step, *of_owner))

    # Any other row keeps a plain loop, whose loads can overlap.
    [place] = total.axes
    is_long = ir.Select(count > 0, owner.buffer[first_run].equals(row.astype(ir.INT64)), ir.FALSE)
    plain = masked(place, ir.Select(is_long, ir.ZERO, length), rows.term_at(rows.first + place))
    [merged] = reducer.combine((ir.Select(is_long, long.buffer[(first_run, *others)], identity),), (plain,))
    body = ir.transform(
        simplify(nest.tensor.body), lambda n: merged if n is total else n, lambda n: n is not total
    )
    return state.with_tensors(nest.name, [owner, runs, long, replace(nest.tensor, body=body)])


def _clamped(number: ir.Expr, count: ir.Expr) -> ir.Expr:
    return ir.apply("max", ir.apply("min", number, simplify(count - 1).astype(ir.INT64)), 0).astype(ir.INDEX)


def _owner_of(rows: Segments, position: ir.Expr, size: int) -> ir.Expr:
    """The last row that starts by `position`, if it holds the whole run from there, and else -1."""
    (count,), wanted = extents_of((rows.row,)), position.astype(ir.INT64)
    low, high = (ir.Var(name, ir.INT64, role=ir.Role.LOOP, owner="balance") for name in ("low", "high"))

    def offset(end: int, number: ir.Expr) -> ir.Expr:
        return ir.substitute(rows.offsets[end], {rows.row: _clamped(number, count)})

    middle = ir.apply("rshift", low + high, 1)
    is_before = offset(0, middle) <= wanted
    step = (ir.Select(is_before, middle, low), ir.Select(is_before, high, middle))
    start = (ir.const(0, ir.INT64), count.astype(ir.INT64))
    found = ir.Iterate((low, high), ir.const(64), start, high - low <= 1, step, 0, ir.INT64)
    holds = (offset(0, found) <= wanted) & (offset(1, found) >= wanted + size)
    none = ir.const(-1, ir.INT64)
    return simplify(ir.Select(count > 0, ir.Select(holds, found, none), none))
