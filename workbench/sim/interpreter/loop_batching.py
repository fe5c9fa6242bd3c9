"""Loop batching: which loops can run many iterations at once, as one more array axis.

That needs each thread's iterations to touch different cells. The exception is a fold (a reduction such as
`x = x + term`): its terms are computed at once, and then accumulated in the loop's own order.
"""

from collections import defaultdict
from dataclasses import dataclass
from math import gcd, inf

from workbench import ir
from workbench.ir import ONE, Buffer, Expr, Role, Scope, Var
from workbench.sim.launch import Site
from workbench.sim.ranges import range_of, range_of_terms


@dataclass(frozen=True)
class Batching:
    """How to run a loop's iterations at once."""

    folds: frozenset[Site]  # the stores that fold over this loop
    cost: int  # array elements for one iteration of one thread, if the loops inside are batched too


def as_fold(statement: ir.Stmt) -> tuple[str, Expr] | None:
    """The operator and the term of `x = op(x, term)`."""
    match statement:
        case ir.Store(target, ir.Apply("add" | "mul" | "rounded_mul" | "min" | "max" as op, (first, second))):
            term = second if first is target else first
            if target in (first, second) and target.buffer not in term.buffers:
                return op.removeprefix("rounded_"), term
    return None


def batching_of(loop: Site) -> Batching | None:
    """How to batch a loop, or None if its iterations must run one by one."""
    if "batching" not in loop.cache:
        loop.cache["batching"] = _analyse(loop)
    batching: Batching | None = loop.cache["batching"]
    return batching


def _analyse(loop: Site) -> Batching | None:
    sites = list(loop.inside())
    if loop.until is not None or any(site.statement.is_fence for site in sites):
        return None
    private = {site.statement.buffer for site in sites if isinstance(site.statement, ir.Allocate)}
    inner = {site.loop_variable for site in sites}
    if loop.loop_variable in inner or any(buffer.scope is not Scope.LOCAL for buffer in private):
        return None
    uses: dict[Buffer, list[tuple[Site, ir.Access]]] = defaultdict(list)
    for site in sites:
        for access in site.accesses:
            uses[access.element.buffer].append((site, access))
    folds = set()
    for buffer, accesses in uses.items():
        if buffer in private or not any(access.writes for _, access in accesses):
            continue
        if all(access.writes and isinstance(site.statement, ir.Atomic) for site, access in accesses):
            continue
        if not all(_is_plain(atom, site) for site, access in accesses for atom in site.terms(access.element)):
            return None
        if _folds(loop, accesses):
            folds.add(accesses[0][0])
        elif not _disjoint(loop, accesses, inner):
            return None
    return Batching(frozenset(folds), _cost(loop.bodies[0]))


def _is_plain(atom: Expr, site: Site) -> bool:
    """Whether it is made of nothing but GPU ids, loop variables and parameters."""
    counters = [loop.loop_variable for loop in site.loops]
    return not atom.buffers and all(
        var in counters or (var.role is not Role.TEMPORARY and var not in site.ranges)
        for var in atom.variables
    )


def _folds(loop: Site, accesses: list[tuple[Site, ir.Access]]) -> bool:
    """Whether a buffer is only accessed by one fold, at an index that does not depend on the loop."""
    site, access = accesses[0]
    if len(accesses) != 2 or accesses[1][0] is not site or as_fold(site.statement) is None:
        return False
    if any(loop.loop_variable in atom.variables for atom in site.terms(access.element)):
        return False
    # A serial loop in between would change the order of the terms.
    return all(batching_of(between) for between in site.loops[len(loop.loops) + 1 :])


def _disjoint(loop: Site, accesses: list[tuple[Site, ir.Access]], inner: set[Var | None]) -> bool:
    """Whether iterations touch different cells of a buffer, judged from the offsets' linear forms.

    Each must be `fixed + stride * counter + rest`, where the range of `rest` is under a stride. Inner loops
    may also add multiples of a period that is longer than the span of the whole loop.
    """
    counter = loop.loop_variable
    assert counter is not None
    first, last = range_of(counter, accesses[0][0].ranges)
    shapes, period, low, high = set(), 0, inf, -inf
    for site, access in accesses:
        terms = dict(site.terms(access.element))
        stride = abs(step := terms.pop(counter, 0))
        if not stride or any(counter in atom.variables for atom in terms):
            return False
        moving = {atom: n for atom, n in terms.items() if atom is ONE or not inner.isdisjoint(atom.variables)}
        shapes.add((step, frozenset(terms.items() - moving.items())))
        rest = {atom: n for atom, n in moving.items() if atom is ONE or abs(n) <= stride * (last - first)}
        period = gcd(period, *(n for atom, n in moving.items() if atom not in rest))
        least, most = range_of_terms(rest, site.ranges)
        low, high = min(low, least), max(high, most + access.lanes - 1)
    reach = stride * (last - first) + high - low
    return len(shapes) == 1 and high - low < stride and (not period or reach < period)


def _cost(body: list[Site]) -> int:
    """The most array elements that any statement of a body needs for each thread."""
    most = 1
    for site in body:
        if site.loop_variable is not None and (batching := batching_of(site)):
            most = max(most, (1 if site.has_bounds_from_data else site.trips) * batching.cost)
        else:
            most = max(most, *map(_cost, site.bodies), *(access.lanes for access in site.accesses), 1)
    return most
