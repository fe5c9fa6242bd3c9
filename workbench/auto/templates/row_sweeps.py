"""Analysis for the template of reductions: which loops pick a row, and which run along it."""

from collections import Counter
from dataclasses import dataclass
from itertools import pairwise, takewhile

from workbench.arith import linear, simple_form, simplify
from workbench.auto.analysis import Computation, FusionGroup, fastest_axis, is_symbolic, volume
from workbench.auto.templates.elementwise import MOST_UNROLLED_TERMS, is_long
from workbench.frontend.range_checks.reads import needs_data
from workbench.ir import Buffer, Element, Expr, Role, Var, loads, substitute, variable
from workbench.schedule.lowering.loop_bounds import mask_conditions
from workbench.schedule.reductions import non_unit, reductions_in

MOST_SHARING = 8  # results that one thread keeps, so that it loads their common terms once
_MOST_PACKED = 32  # terms that come from one element, as the bits of a word do
_LEAST_RUN = 64  # bytes; a block that reads less at a time wastes some of each access to DRAM
_LEAST_SERIAL_RESULTS = 1024  # with fewer, a thread for each result would leave the GPU idle


@dataclass(frozen=True, eq=False)
class RowSweep:
    """One tensor's loop over a row: `rows` are the axes that pick the row, and `along` those inside it.

    A thread runs the short axes that the largest read does not depend on: `sharing` over results, as in a
    skinny matmul, and `packed` over terms, as with two 4-bit weights in a byte. A `short_run` is packed too.
    """

    comp: Computation
    rows: tuple[Var, ...]
    along: tuple[Var, ...]
    sharing: tuple[Var, ...] = ()
    packed: tuple[Var, ...] = ()

    @property
    def accesses(self) -> list[Element]:
        return [access for access in self.comp.main_accesses if not access.variables.isdisjoint(self.along)]

    @property
    def window(self) -> int:
        """The elements of its largest read that one term takes: several if a short reduction is inlined."""
        known = {*self.comp.spatial, *self.comp.reducing}
        inner = (var for read in self.accesses[:1] for var in read.variables - known)
        return volume(var for var in inner if var.role is Role.LOOP)

    @property
    def is_heavy(self) -> bool:
        """Whether combining the threads' states takes long, as they are tuples or there are many."""
        has_tuples = any(len(node.term) > 1 for node in reductions_in(self.comp.body))
        return has_tuples or bool(self.packed) or not set(self.sharing) <= set(result_axes(self.comp))

    @property
    def follows_data(self) -> bool:
        """Whether data says where its terms end, so that its loop can stop there."""
        totals = reductions_in(self.comp.body)
        return any(needs_data(test) for x in totals for test in mask_conditions(x.term, x.reducer, x.axes))

    @property
    def reused(self) -> list[Element]:
        """The reads along the row that are the same for neighbouring rows, like a matrix's vector."""
        last = [axis for axis in self.rows if volume([axis]) > 1][-1:]
        reads = [read for read in term_reads(self.comp) if not read.variables.isdisjoint(self.along[-1:])]
        return [read for read in reads if last and last[0] not in read.variables]


def term_reads(comp: Computation) -> list[Element]:
    """The reads in the terms of a computation's reductions."""
    terms = (term for reduction in reductions_in(comp.body) for term in reduction.term)
    return list(dict.fromkeys(read for term in terms for read in loads(term)))


def result_axes(comp: Computation) -> tuple[Var, ...]:
    """The short axes that only choose among the finished reductions, as the `which` of a stack does."""
    used = {var for reduction in reductions_in(comp.body) for var in reduction.variables}
    axes = tuple(axis for axis in comp.spatial if axis not in used and volume([axis]) > 1)
    return axes if comp.reducing and volume(axes) <= MOST_SHARING and not is_symbolic(axes) else ()


def sweeps_of(group: FusionGroup) -> list[RowSweep]:
    """The loops over a row of the group's root, and then of each of its members."""
    root = group.root
    members = [RowSweep(comp, axes, comp.reducing) for comp, axes in group.members.items()]
    if not root.reducing:
        return [RowSweep(root, group.rows, tuple(a for a in root.spatial if a not in group.rows)), *members]
    sharing, packed = (result_axes(root), ()) if members else short_axes(root)
    rows = tuple(axis for axis in root.spatial if axis not in sharing)
    along = tuple(axis for axis in root.reducing if axis not in packed)
    return [RowSweep(root, rows, along, sharing, packed), *members]


def short_axes(comp: Computation) -> tuple[tuple[Var, ...], tuple[Var, ...]]:
    """A reduction's `sharing` and `packed` axes."""
    largest = comp.main_accesses[0]
    if largest is comp.store:
        return result_axes(comp), ()
    sharing = tuple(axis for axis in comp.spatial if axis not in largest.variables and volume([axis]) > 1)
    packed = tuple(takewhile(lambda axis: axis not in largest.variables, reversed(comp.reducing[1:])))[::-1]
    packed = packed or short_run(comp)
    return (
        sharing if volume(sharing) <= MOST_SHARING and not is_symbolic(sharing) else result_axes(comp),
        packed if 1 < volume(packed) <= _MOST_PACKED and not is_symbolic(packed) else (),
    )


def short_run(comp: Computation) -> tuple[Var, ...]:
    """The last reduction axis, if it is contiguous but so short that the next result shares its lines."""
    axes = non_unit(comp.reducing)
    read = comp.main_accesses[0]
    if len(axes) < 2 or is_symbolic(axes[-1:]) or fastest_axis(read) is not axes[-1]:
        return ()
    is_short = volume(axes[-1:]) <= _MOST_PACKED and volume(axes[-1:]) * read.dtype.itemsize < _LEAST_RUN
    is_interleaved = _fastest_but(read, axes[-1:]) in comp.spatial and volume(axes[:-1]) > MOST_UNROLLED_TERMS
    return axes[-1:] if is_short and is_interleaved else ()


def _fastest_but(read: Element, axes: tuple[Var, ...]) -> Var | None:
    return fastest_axis(
        Element(read.buffer, tuple(substitute(i, dict.fromkeys(axes, 0)) for i in read.indices))
    )


def runs_along_rows(sweeps: list[RowSweep]) -> bool:
    """Whether memory is contiguous along what is reduced, rather than across the results."""
    sweep = max(sweeps, key=lambda sweep: (bool(sweep.comp.reducing), volume(sweep.along)))
    return not sweep.accesses or _fastest_but(sweep.accesses[0], sweep.packed) not in sweep.rows


def suits_one_thread(group: FusionGroup) -> bool:
    """Whether one thread should compute each whole reduction, as in pooling or a small filter."""
    root = group.root
    if is_symbolic(root.reducing) or is_long(root) or volume(root.spatial) < _LEAST_SERIAL_RESULTS:
        return False
    if result_axes(root):
        return False
    read = next((read for read in root.main_reads if read.indices), None)
    if read is None or not runs_along_rows(sweeps_of(group)):
        return True
    if not read.indices[-1].variables.isdisjoint(root.spatial) and not _is_split_row(read, root):
        return True
    return volume(root.reducing) <= 8 and root.spatial[-1] not in read.variables  # neighbours share a row


def _is_split_row(read: Element, comp: Computation) -> bool:
    """Whether the results take turns at runs of 16 or more of a dimension, as in X[16*g + k]."""
    steps = linear(read.indices[-1]).terms
    return all(steps.get(axis, 0) >= 16 for axis in read.indices[-1].variables.intersection(comp.spatial))


def read_twice(sweeps: list[RowSweep]) -> list[Buffer]:
    """The tensors whose row several sweeps read in the same order, so that threads can cache their share."""
    if any(is_symbolic(sweep.along) for sweep in sweeps):
        return []
    orders: dict[Buffer, set[Expr]] = {}
    counts: Counter[Buffer] = Counter()
    for sweep in sweeps:
        common = _common_axes(sweep)
        main_accesses = set(sweep.accesses)
        for read in sweep.comp.reads:
            if any(index.buffers for index in read.indices):
                continue  # a gathered cell is read from memory in any case
            is_plain = is_one_run(read, sweep.along)
            orders.setdefault(read.buffer, set()).add(substitute(read, common) if is_plain else read)
            counts[read.buffer] += is_plain and read in main_accesses
    return [tensor for tensor, count in counts.items() if count > 1 and len(orders[tensor]) == 1]


def _common_axes(sweep: RowSweep) -> dict[Var, Var]:
    """Names for a sweep's axes that are the same in every sweep of its group."""
    rows = [axis for axis in sweep.rows if volume([axis]) > 1 or is_symbolic([axis])]
    named = [(f"row{place}", axis) for place, axis in enumerate(rows)]
    named += [(f"term{n}", axis) for n, axis in enumerate(a for a in sweep.along if volume([a]) > 1)]
    return {axis: variable(name, 0, axis.stop) for name, axis in named}


def start_alike(sweeps: list[RowSweep]) -> bool:
    """Whether all the sweeps' rows are contiguous and start at one offset, so that one shift aligns them."""
    offsets = set()
    for sweep in (sweep for sweep in sweeps if sweep.along):
        comp, last = sweep.comp, non_unit(sweep.along)[-1:]
        is_split = len(comp.spatial) > len(comp.buffer.shape)
        if is_split or sweep.packed or sweep.window > 1 or not sweep.accesses or is_symbolic(sweep.along):
            return False
        for access in sweep.accesses:
            steps = [simple_form(access.offset).terms.get(axis) for axis in last]
            if steps != [1] or not is_one_run(access, sweep.along) or access.offset.buffers:
                return False
            offsets.add(simplify(substitute(access.offset, _common_axes(sweep))))
    return len(offsets) == 1 and set(sweeps[0].sharing) <= set(result_axes(sweeps[0].comp))


def is_one_run(read: Element, along: tuple[Var, ...]) -> bool:
    """Whether the row is evenly spaced in the tensor, so that a thread's share has a regular pattern."""
    moving = [linear(index).involving(along).terms for index in read.indices]
    if any(
        len(terms) > 1 or not all(atom in along and terms[atom] == 1 for atom in terms) for terms in moving
    ):
        return False
    strides, axes = simple_form(read.offset).terms, [axis for axis in along if volume([axis]) > 1]
    return all(strides.get(a) == strides.get(b, 0) * volume([b]) for a, b in pairwise(axes))
