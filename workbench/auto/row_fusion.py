"""Row fusion: decides which reductions share a launch with their readers, as those of a softmax do."""

from collections.abc import Collection

from workbench.auto.analysis import Computation, FusionGroup, fastest_axis, is_symbolic, volume
from workbench.auto.fusion import Uses, computations_of, non_unit, own_axes, readers_of
from workbench.ir import Buffer
from workbench.schedule import BaseSchedule
from workbench.targets import Target

_MOST_FOR_ONE_BLOCK = 1 << 15  # elements; up to this, one block's reduction is quicker than an extra launch
_COLUMNS_PER_BLOCK = 16  # the fewest that a block takes when it reduces down columns, to use whole sectors


def groups_of(
    schedule: BaseSchedule, target: Target, fuses_rows: bool, apart: Collection[str] = ()
) -> list[FusionGroup]:
    """One group for each launch. With `fuses_rows`, a reduction joins its readers' group where it can.

    The tensors in `apart` neither join a group nor take members.
    """
    comps = computations_of(schedule)
    readers = readers_of(comps)
    group_of: dict[Computation, FusionGroup] = {}
    for comp in reversed(comps):
        group_of[comp] = FusionGroup(comp)
        if not fuses_rows or not comp.reducing or comp.name in apart:
            continue
        uses = readers[comp.buffer] or _sibling_use(comp, group_of)
        hosts = {group_of[reader] for reader, _ in uses}
        if (
            len(hosts) == 1
            and (host := hosts.pop()).root.name not in apart
            and _try_join(host, comp, uses, target)
        ):
            group_of[comp] = host
    return [group for comp, group in reversed(group_of.items()) if group.root is comp]


def _sibling_use(comp: Computation, group_of: dict[Computation, FusionGroup]) -> Uses:
    """Treat an unread reduction as read by a later one of the same shape and input, to fuse the two."""
    for other, group in group_of.items():
        alike = other is not comp and other.reducing and other.buffer.shape == comp.buffer.shape
        if alike and group.root is other and _sweep_alike(comp, other):
            return [(other, comp.buffer[other.spatial])]
    return []


def _sweep_alike(first: Computation, second: Computation) -> bool:
    """Whether both read the same tensor in the same direction, unlike a matrix's row and column sums."""

    def sweep(comp: Computation) -> tuple[Buffer, bool]:
        return comp.main_accesses[0].buffer, fastest_axis(comp.main_accesses[0]) in comp.spatial

    return sweep(first) == sweep(second)


def _try_join(group: FusionGroup, comp: Computation, uses: Uses, target: Target) -> bool:
    """Add a reduction to the group if its uses read one result per row and fusing pays. True if added."""
    root, own = group.root, non_unit(comp.spatial)
    orders = set()
    for reader, read in uses:
        axes = own_axes(read, reader)
        if axes is None or (reader is not root and len(axes) != len(group.rows)):
            return False
        in_root = dict(zip(group.members[reader], group.rows)) if reader is not root else {}
        orders.add(tuple(in_root.get(axis, axis) for axis in axes))
    as_read = orders.pop()
    rows = tuple(axis for axis in root.spatial if axis in as_read)
    differs = (group.members and rows != group.rows) or (root.reducing and rows != non_unit(root.spatial))
    has_no_loop = not rows and (not root.spatial + root.reducing or is_symbolic(root.spatial + root.reducing))
    if orders or differs or has_no_loop or len(own) != len(as_read):
        return False

    # A block reduces a whole row, or 16 or more columns, so long reductions need enough to fill the GPU.
    per_block = _COLUMNS_PER_BLOCK if fastest_axis(comp.main_accesses[0]) in comp.spatial else 1
    has_few_blocks = volume(rows) < per_block * target.multiprocessors // 2
    if has_few_blocks and per_block * volume(comp.reducing) > _MOST_FOR_ONE_BLOCK:
        return False
    group.rows = rows
    group.members[comp] = tuple(own[as_read.index(axis)] for axis in rows)
    return True
