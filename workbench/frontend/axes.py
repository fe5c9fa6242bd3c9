"""`wb.axis`, whose bounds may depend on the indices around it or on data.

A reduction's loops always run from 0 to a size. So `for k in range(start, stop)` becomes

    for k in range(most): where(k < stop - start, term(start + k), identity)

and lowering turns that mask into the loop's bound again.
"""

from collections.abc import Sequence
from functools import partial, reduce
from itertools import count
from typing import Any, NamedTuple

from workbench import ir
from workbench.arith import bounds, depends_only_on_sizes, greatest, least, linear, simplify
from workbench.errors import ProgramError
from workbench.frontend.promotion.typed_expr import Typed, cast, requirements_of
from workbench.frontend.range_checks.reads import needs_data
from workbench.frontend.range_checks.requirements import Requirements, inside_loops, on_branches, renamed
from workbench.frontend.tensors import as_extent, as_integer
from workbench.frontend.trace_state import CURRENT_TRACE, current_trace
from workbench.frontend.traced_values import Value, typed
from workbench.ir import INDEX, INT64, ZERO, Checked, Expr, Var
from workbench.ir.names import claim_name

LARGEST_BOUND = 2**30  # of a bound from data, in magnitude, unless the axis indexes an array that is longer
FREE_AXIS = "the axis "  # starts the name in the check of a bound, if the axis indexes no array
_AXIS = "axis "  # starts the owner of a variable that wb.axis made
_serials = count()


def axis(stop: Any, name: str = "k", start: Any = 0) -> Value:
    """An index to reduce over, as in `range(start, stop)`. Its loop gets `name`."""
    if not isinstance(name, str) or not name:
        raise ProgramError("name", f"an axis {name!r}", "a name must be text", "write wb.axis(stop, 'k')")
    owner, ends = f"{_AXIS}{next(_serials)}", (as_integer(start), as_integer(stop))
    if ends[0].expr is ZERO and not _varies(ends[1].expr):
        return Value(typed(ir.variable(name, 0, as_extent(stop), owner)))
    for given, end in zip((start, stop), ends):
        if not end.type.is_integer:
            fix = "divide with //, or convert with astype('int64')"
            raise ProgramError("use", f"`{given}` as a bound of {name!r}", f"it is a {end.type}", fix)
    first, last = (cast(end.expr, INDEX) for end in ends)
    low, high = least(first, _varies), greatest(last, _varies)
    if low is None or high is None or _follows_data(first, last):
        low, high = (ir.const(n) for n in (max(bounds(first)[0], -LARGEST_BOUND), 2 * LARGEST_BOUND))
    index = ir.variable(name, low, simplify(ir.apply("max", high, low + 2)), owner)
    current_trace("wb.axis with such bounds").bounds[index] = ends
    return Value(typed(index))


def _varies(index: Expr) -> bool:
    return needs_data(index) or not depends_only_on_sizes(index)


def _follows_data(*ends: Expr) -> bool:
    """Whether a bound reads data, or uses an axis whose own bounds do."""
    return any(needs_data(end) or any(map(is_ragged_axis, end.variables)) for end in ends)


def is_ragged_axis(index: Var) -> bool:
    return _follows_data(*(end.expr for end in _bounds_of(index) or ()))


def is_axis(given: Any) -> bool:
    return isinstance(given, Var) and given.owner.startswith(_AXIS)


def _bounds_of(index: Var) -> tuple[Typed, Typed] | None:
    state = CURRENT_TRACE.get(None)
    return state.bounds.get(index) if state else None


def nested_groups(axes: Sequence[Var]) -> list[list[Var]]:
    """The axes in groups, outermost first, so that no axis's bounds use another of its group."""
    uses = {k: {var for end in _bounds_of(k) or () for var in end.expr.variables} for k in axes}
    outer = [k for k in axes if uses[k].isdisjoint(axes)]
    return [outer, *nested_groups([k for k in axes if k not in outer])] if outer else []


class Loops(NamedTuple):
    """The loops of one reduction, and its terms in their terms."""

    axes: tuple[Var, ...]
    terms: tuple[Expr, ...]
    mask: Expr
    starts: tuple[Expr, ...]  # the value of each `wb.axis` in the first iteration
    requirements: Requirements

    def reduced(self, reducer: ir.Reducer, term: Sequence[Expr], dtype: ir.DType) -> Expr:
        if self.mask is not ir.TRUE:
            term = [ir.Select(self.mask, x, start) for x, start in zip(term, reducer.identity[-len(term) :])]
        return (ir.RaggedReduce if needs_data(self.mask) else ir.Reduce)(
            reducer, tuple(term), self.axes, dtype
        )


def loops_over(axes: Sequence[Var], terms: Sequence[Expr], required: Requirements) -> Loops:
    """Give a reduction its own copies of the axes, so that one axis can serve nested reductions too."""
    ends = [end for k in axes for end in _bounds_of(k) or ()]
    roots = [*terms, *(end.expr for end in ends)]
    taken = {v.name for root in roots for v in root.variables.difference(axes) if v.role is not ir.Role.SIZE}
    depth = max(root.nesting for root in roots)
    own, starts, tests = list[Var](), list[Expr](), list[Expr]()
    values: dict[Var, Expr] = {}
    for position, k in enumerate(axes):
        first, length, most = _range_of(k, terms)
        own.append(loop := ir.variable(claim_name(k.name, taken), 0, most, f"{depth}.{position}"))
        starts.append(
            cast(own_ends[0].expr, INT64) if (own_ends := _bounds_of(k)) and first is not ZERO else ZERO
        )
        values[k] = loop if first is ZERO else simplify(first + loop)
        tests += [] if length is most else [simplify(loop < length)]
        if needs_data(first):  # range checks know nothing of data, so they see only where it must lie
            low, high = bounds(first)
            required = renamed(required, {k: ir.variable(k.name, low, min(high, 2 * LARGEST_BOUND), k.owner)})
    known = ir.all_of(test for test in tests if not needs_data(test))
    required = renamed(required, values)
    required = inside_loops(required if known is ir.TRUE else on_branches(known, required, {}), own)
    in_loops = tuple([ir.substitute(term, values) for term in terms])
    return Loops(tuple(own), in_loops, ir.all_of(tests), tuple(starts), required | requirements_of(ends))


def _range_of(k: Var, terms: Sequence[Expr]) -> tuple[Expr, Expr, Expr]:
    """An axis's first value, its length, and a size that the length never passes."""
    assert k.start is not None and k.stop is not None
    if not (ends := _bounds_of(k)):
        return ZERO, k.stop, k.stop
    first, last = (simplify(cast(end.expr, INDEX)) for end in ends)
    if not _follows_data(first, last) and (most := greatest(last - first, _varies)) is not None:
        return first, simplify(last - first), simplify(ir.apply("max", most, 0))

    # The kernel checks the bounds of a row that is not empty. Its reads then need no check of their own.
    low, high, name = _window(k, terms)
    start, stop = (cast(end.expr, INT64) for end in ends)

    def checked(end: Expr) -> Expr:
        moved = end if low is ZERO else end - cast(low, INT64)
        return Checked(
            ir.Select(start < stop, moved, ir.const(0, INT64)), simplify(high - low + 1), name, False, True
        )

    if first is low is ZERO:
        return ZERO, checked(stop), high
    # A start that fails its check counts as `low`. With no array in its way, that loop would be very long.
    end = ir.Select(start < cast(low, INT64), start, stop) if name.startswith(FREE_AXIS) else stop
    length = simplify(checked(end) - checked(start))
    return simplify(checked(start) + low), length, simplify(high - low)


def _window(k: Var, terms: Sequence[Expr]) -> tuple[Expr, Expr, str]:
    """The range outside which an axis would surely leave an array, and that array's name."""
    ends: list[tuple[Expr, Expr, str]] = []
    for node in (x for term in terms for x in ir.postorder(term, _is_always_evaluated)):
        reads = zip(node.indices, node.buffer.shape) if isinstance(node, ir.Element) else ()
        for index, extent in reads:
            form = linear(index.value if isinstance(index, Checked) and not index.wraps else index)
            if list(form.terms) == [k] and (step := form.terms[k]) > 0:
                low, high = -(form.constant // step), simplify((extent - 1 - form.constant) // step + 1)
                ends.append((ir.const(low), high, node.buffer.name))  # type: ignore[attr-defined]
    assert k.start is not None
    if not ends:
        return simplify(ir.apply("min", k.start, 0)), ir.const(LARGEST_BOUND), FREE_AXIS + k.name
    lows, highs, names = zip(*ends)
    lowest = reduce(partial(ir.apply, "max"), lows)
    return (
        simplify(lowest),
        simplify(ir.apply("max", reduce(partial(ir.apply, "min"), highs), lowest)),
        names[0],
    )


def _is_always_evaluated(node: Expr) -> bool:
    """Whether a node evaluates all its operands whenever it is evaluated itself."""
    if isinstance(node, ir.Reduce):
        return all(bounds(k.stop)[0] > 0 for k in node.axes if k.stop is not None)
    return not isinstance(node, ir.Select | ir.Iterate)
