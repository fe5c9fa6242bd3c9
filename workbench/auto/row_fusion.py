"""Row fusion: decides which reductions share a launch with their readers, as those of a softmax do."""

from collections.abc import Collection

from workbench.arith import linear
from workbench.auto.analysis import Computation, FusionGroup, fastest_axis, is_symbolic, volume
from workbench.auto.fusion import Uses, computations_of, readers_of
from workbench.auto.templates.all_pairs import AllPairs
from workbench.auto.templates.elementwise import is_long
from workbench.auto.templates.nested_reductions import NestedReductions
from workbench.auto.templates.row_sweeps import result_axes, short_axes
from workbench.auto.templates.stencil_tiles import Stencil
from workbench.auto.templates.tournaments import has_short_rows
from workbench.ir import Buffer, Element, Expr, Ranked, Var
from workbench.schedule import BaseSchedule
from workbench.schedule.reductions import extents_of, folds_of, non_unit, reductions_in
from workbench.targets import Target

_MOST_FOR_ONE_BLOCK = 1 << 15  # elements; up to this, one block's reduction is quicker than an extra launch
_MOST_LONG_ROWS = 1024
_COLUMNS_PER_BLOCK = 16  # the fewest that a block takes when it reduces down columns, to use whole sectors


def groups_of(
    schedule: BaseSchedule, target: Target, fuses_rows: bool, apart: Collection[str] = ()
) -> list[FusionGroup]:
    """One group for each launch. With `fuses_rows`, a reduction joins its readers' group where it can.

    The tensors in `apart` neither join a group nor take members.
    """
    comps = computations_of(schedule)
    readers = readers_of(comps)
    apart = {*apart, *(comp.name for comp in comps if comp.is_irregular or _needs_own_threads(comp))}
    apart |= {base.name for base in schedule.state.bases.values()}
    group_of: dict[Computation, FusionGroup] = {}
    for comp in reversed(comps):
        group_of[comp] = FusionGroup(comp)
        if not fuses_rows or not comp.reducing or comp.name in apart:
            continue
        uses = readers[comp.buffer] or _sibling_use(comp, group_of)
        hosts = {group_of[reader] for reader, _ in uses}
        host = hosts.pop() if len(hosts) == 1 else None
        if host and host.root.name not in apart and _try_join(host, comp, uses, target):
            group_of[comp] = host
    groups = {comp: group for comp, group in reversed(group_of.items()) if group.root is comp}
    alone = {
        comp for comp, group in groups.items() if comp.reducing and not (group.members or comp.name in apart)
    }
    for comp in comps if fuses_rows else ():
        reader, *others = {reader for reader, _ in readers[comp.buffer]} or [comp]
        is_private = not others and comp.buffer not in schedule.graph.outputs and reader is not comp
        if is_private and {comp, reader} <= alone and NestedReductions.of(reader, comp, target):
            groups[reader].inner = groups.pop(comp).root
            alone.remove(reader)
    for comp in comps:
        if isinstance(comp.body, Ranked):
            gathers = [
                reader
                for reader, read in readers[comp.buffer]
                if _gathers_by(reader, read) and reader in groups
            ]
            is_last = all(reader is gathers[0] for reader, _ in readers[comp.buffer]) if gathers else False
            is_last &= not has_short_rows(comp)
            root = gathers[0] if is_last and fuses_rows and not groups[gathers[0]].members else comp
            groups[root].positions = comp if root is comp else groups.pop(comp).root
        elif (
            fuses_rows
            and comp in groups
            and not (comp.reducing or comp.name in apart or groups[comp].members)
        ):
            _take_long_rows(
                groups[comp],
                groups,
                readers,
                alone.difference(c for c in alone if c.buffer in schedule.graph.outputs),
            )
    return list(groups.values())


def _gathers_by(reader: Computation, read: Element) -> bool:
    """Whether the reader has one element for each of these positions, and no loop."""
    is_plain = not (reader.reducing or reader.is_irregular) and reader.cell is None
    return is_plain and reader.buffer.shape == read.buffer.shape and read.indices == reader.store.indices


def _take_long_rows(
    group: FusionGroup,
    groups: dict[Computation, FusionGroup],
    readers: dict[Buffer, Uses],
    alone: set[Computation],
) -> None:
    """Have the root finish the reductions of its rows, if those are too few and long for a block each."""
    root, found, orders = group.root, [], set()
    for comp in (comp for comp in groups if comp in alone and comp.buffer in root.reads_of):
        uses, totals = readers[comp.buffer], reductions_in(comp.body)
        is_plain = comp.cell is None and not (
            _reads_columns(comp) or is_symbolic(comp.spatial + comp.reducing)
        )
        is_long = volume(comp.reducing) > _MOST_FOR_ONE_BLOCK and volume(root.spatial) >= volume(
            comp.reducing
        )
        is_float = all(part.dtype.is_float for total in totals for part in total.reducer.old)
        if (
            is_plain
            and is_long
            and is_float
            and all(reader is root for reader, _ in uses)
            and not groups[comp].inner
        ):
            orders |= {(_axes_read(read, comp, root), extents_of(comp.reducing)) for _, read in uses}
            found.append(comp)
    rows = orders.pop()[0] if len(orders) == 1 and len({comp.buffer.shape for comp in found}) == 1 else None
    if rows is not None and volume(rows) < _MOST_LONG_ROWS and fastest_axis(root.store) not in rows:
        group.rows = tuple(axis for axis in root.spatial if axis in rows)
        group.factored = tuple(groups.pop(comp).root for comp in found)


def _needs_own_threads(comp: Computation) -> bool:
    """Whether a reduction's threads each keep several results or terms, which fused rows cannot."""
    if not is_long(comp):
        stencil = Stencil.of(comp) if comp.reducing else None
        return bool(stencil and any(w.overlaps_along(a) for w in stencil.reused for a in comp.spatial))
    sharing, packed = short_axes(comp)
    return bool(packed or AllPairs.of(comp)) or sharing != result_axes(comp)


def _reads_columns(comp: Computation) -> bool:
    return fastest_axis(comp.main_accesses[0]) in comp.spatial


def _row_axes(comp: Computation) -> tuple[Var, ...]:
    return tuple(axis for axis in non_unit(comp.spatial) if axis not in result_axes(comp))


def _sibling_use(comp: Computation, group_of: dict[Computation, FusionGroup]) -> Uses:
    """Treat an unread reduction as read by a later one of the same shape and input, to fuse the two."""
    for other, group in group_of.items():
        alike = other is not comp and other.reducing and other.buffer.shape == comp.buffer.shape
        if alike and group.root is other and _sweep(comp) == _sweep(other):
            return [(other, comp.buffer[other.store.indices])]
    return []


def _sweep(comp: Computation) -> tuple[Buffer, bool]:
    """The tensor that a reduction reads, and the direction, in which a row sum and a column sum differ."""
    return comp.main_accesses[0].buffer, _reads_columns(comp)


def _axes_read(read: Element, comp: Computation, reader: Computation) -> tuple[Var, ...] | None:
    """The reader's axis for each of a reduction's row axes, if it reads each row at one point of those."""
    own, found = _row_axes(comp), dict[Expr, Var]()
    for stored, index in zip(comp.store.indices, read.indices):
        if stored.variables.isdisjoint(own):
            continue
        wanted, given = linear(stored), linear(index)
        axis_at = {(step, a.stop): a for a, step in given.terms.items() if isinstance(a, Var)}
        if given.constant or len(given.terms) != len(wanted.terms):
            return None
        for axis, step in wanted.terms.items():
            if not isinstance(axis, Var) or (match := axis_at.get((step, axis.stop))) not in reader.spatial:
                return None
            found[axis] = match  # type: ignore[assignment]
    return tuple(found[axis] for axis in own) if len(set(found.values())) == len(own) else None


def _try_join(group: FusionGroup, comp: Computation, uses: Uses, target: Target) -> bool:
    """Add a reduction to the group if its uses read one result per row and fusing pays. True if added."""
    root, own = group.root, _row_axes(comp)
    orders = set()
    for reader, read in uses:
        axes = _axes_read(read, comp, reader)
        if axes is None or (reader is not root and len(axes) != len(group.rows)):
            return False
        in_root = dict(zip(group.members[reader], group.rows)) if reader is not root else {}
        orders.add(tuple(in_root.get(axis, axis) for axis in axes))
    as_read = orders.pop()
    rows = tuple(axis for axis in root.spatial if axis in as_read)
    differs = (group.members and rows != group.rows) or (root.reducing and rows != _row_axes(root))
    has_no_loop = not rows and (not root.spatial + root.reducing or is_symbolic(root.spatial + root.reducing))
    # Without rows, the root finishes its result outside all the loops that could hold the reduction.
    has_no_loop |= bool(not rows and root.reducing) and comp.buffer in folds_of(root.body)[1].buffers
    if orders or differs or has_no_loop or len(rows) != len(as_read):
        return False

    # Threads that read down columns would scatter stores that run along rows, and the reverse.
    is_wide = not root.reducing and volume(root.spatial) > volume(rows) * _COLUMNS_PER_BLOCK > 0
    if is_wide and rows and _reads_columns(comp) != (fastest_axis(root.store) in rows):
        return False
    # A block reduces a whole row, or 16 or more columns, so long reductions need enough to fill the GPU.
    per_block = _COLUMNS_PER_BLOCK if _reads_columns(comp) else 1
    # Half of the multiprocessors can keep memory busy, but not do the arithmetic on 16-bit values too.
    needed = target.multiprocessors // (2 if comp.main_accesses[0].dtype.itemsize > 2 else 1)
    has_few_blocks = volume(rows) < per_block * needed
    if has_few_blocks and per_block * volume(comp.reducing) > _MOST_FOR_ONE_BLOCK:
        return False
    group.rows = rows
    group.members[comp] = tuple(own[as_read.index(axis)] for axis in rows)
    return True
