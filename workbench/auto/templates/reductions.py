"""The template for reductions, and for tensors that are fused with them row by row, as in softmax."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from workbench.auto.analysis import Computation, FusionGroup, fastest_axis, is_symbolic, vector_lanes, volume
from workbench.auto.builder import ScheduleBuilder, ceil_pow2, powers_of_two
from workbench.auto.templates.elementwise import is_long
from workbench.ir import Buffer, Element, Expr, Var, substitute, variable
from workbench.targets import THREAD_AXES, WARP

_MOST_CACHED_BYTES = 256  # of rows, in one thread's registers
_MOST_CACHED_BYTES_OF_BLOCK = 160 * 1024  # of a multiprocessor's 256 KB of registers
_MOST_SHARING = 8  # results that one thread keeps, so that it loads their common terms once
_THREADS_TO_FILL = 2048  # for each multiprocessor
# Threads in a block. Under 64, the limit on blocks leaves a multiprocessor part empty. Over 512, few blocks
# fit on one, and it idles while they combine their values.
_SMALL_BLOCK, _USUAL_BLOCK, _LARGE_BLOCK, _LARGEST_BLOCK = 64, 128, 512, 1024
_USUAL_GROUP = 256  # the most threads for a row, unless they must cache it or fill the GPU
_VECTOR_LOADS, _SCALAR_LOADS = 4, 12  # for each thread: about 64 bytes, to outweigh combining the values
_VECTORS_IN_LINE = 8  # threads whose 16-byte loads cover one cache line
_MOST_COLUMNS = 256  # groups in a block, which leaves each column 4 threads
_CACHED_LOADS = 8  # for each thread that caches a column, to keep it within its registers
_LEAST_SPLIT_STEPS = 32  # a shorter loop ends before split-K's second launch could start
_LEAST_SERIAL_RESULTS = 1024  # with fewer, a thread for each result would leave the GPU idle


@dataclass(frozen=True, eq=False)
class _RowSweep:
    """One tensor's loop over a row: `rows` are the axes that pick the row, and `along` those inside it."""

    comp: Computation
    rows: tuple[Var, ...]
    along: tuple[Var, ...]

    @property
    def accesses(self) -> list[Element]:
        return [access for access in self.comp.main_accesses if not access.variables.isdisjoint(self.along)]


def _sharing_axes(group: FusionGroup) -> tuple[Var, ...]:
    """The short result axes that the largest input does not depend on, as in a skinny matmul."""
    root, largest = group.root, group.root.main_accesses[0]
    if group.members or largest is root.store:
        return ()
    axes = tuple(axis for axis in root.spatial if axis not in largest.variables and volume([axis]) > 1)
    return axes if volume(axes) <= _MOST_SHARING and not is_symbolic(axes) else ()


def _sweeps(group: FusionGroup) -> list[_RowSweep]:
    """The loops over a row of the group's root, and then of each of its members."""
    root, sharing = group.root, _sharing_axes(group)
    own = tuple(axis for axis in root.spatial if axis not in sharing)
    rows = group.rows if group.members else own
    along = root.reducing or tuple(axis for axis in root.spatial if axis not in rows)
    members = [_RowSweep(comp, axes, comp.reducing) for comp, axes in group.members.items()]
    return [_RowSweep(root, own if root.reducing else rows, along), *members]


def _runs_along_rows(group: FusionGroup) -> bool:
    """Whether memory is contiguous along what is reduced, rather than across the results."""
    sweep = max(_sweeps(group), key=lambda sweep: (bool(sweep.comp.reducing), volume(sweep.along)))
    return not sweep.accesses or fastest_axis(sweep.accesses[0]) not in sweep.rows


def suits_one_thread(group: FusionGroup) -> bool:
    """Whether one thread should compute each whole reduction, as in pooling or a small filter."""
    root = group.root
    if is_symbolic(root.reducing) or is_long(root) or volume(root.spatial) < _LEAST_SERIAL_RESULTS:
        return False
    read = next((read for read in root.main_reads if read.indices), None)
    if read is None or not _runs_along_rows(group) or not read.indices[-1].variables.isdisjoint(root.spatial):
        return True
    return volume(root.reducing) <= 8 and root.spatial[-1] not in read.variables  # neighbours share a row


class _ThreadLayout(NamedTuple):
    """How a block's threads are arranged: a group of threads reduces a row, and a block has several."""

    along_rows: bool  # whether adjacent threads take adjacent terms; if not, they take adjacent results
    lanes: int  # elements in one access
    threads: int  # in a group
    groups: int  # in a block
    steps: int  # iterations that a group needs for its row
    total_groups: int


def _choose_layout(build: ScheduleBuilder, group: FusionGroup, caches: bool) -> _ThreadLayout:
    """Choose the vector width, the threads that reduce one row, and the rows in one block.

    The defaults coalesce a warp's loads and give each thread several. Groups grow when there are too few
    rows to fill the GPU, and when `caches` says that a group is to hold its row in registers.
    """
    sweeps, along_rows = _sweeps(group), _runs_along_rows(group)
    widths = [vector_lanes(s.accesses, s.along if along_rows else s.rows) for s in sweeps if s.accesses]
    rows, widest = sweeps[0].rows, min(widths, default=1)
    if not along_rows and group.members:  # a member's region must be a plain run of the last axis
        widest = 1 if is_symbolic(rows) else math.gcd(widest, volume(rows[-1:]))
    lanes = build.choose("lanes", powers_of_two(1, widest), widest)
    loads = math.ceil(max(volume(sweep.along) for sweep in sweeps) / (lanes if along_rows else 1))
    total = math.ceil(volume(rows) / (1 if along_rows else lanes))
    most_threads, most_groups = min(ceil_pow2(loads), _LARGEST_BLOCK), ceil_pow2(total)
    to_fill = _THREADS_TO_FILL * build.target.multiprocessors / total  # threads in a group, at full occupancy

    if along_rows:
        per_thread, whole_line = (_VECTOR_LOADS, _VECTORS_IN_LINE) if lanes > 1 else (_SCALAR_LOADS, WARP)
        for_row = max(ceil_pow2(loads / per_thread), whole_line)
        for_gpu = min(ceil_pow2(to_fill / 4), _LARGE_BLOCK)  # a quarter of full occupancy keeps memory busy
        usual = min(max(for_row if caches else min(for_row, _USUAL_GROUP), for_gpu), most_threads)
        threads = build.choose("threads", powers_of_two(max(usual // 4, 1), most_threads), usual)
        counts = powers_of_two(_SMALL_BLOCK // threads, max(_LARGE_BLOCK // threads, 1))
        usual = min(max(_USUAL_BLOCK // threads, 1), most_groups)
        groups = build.choose("rows", [count for count in counts if count <= most_groups], usual)
    else:  # a warp spans the groups, or just one line of them if the columns are to fit in registers
        usual = min(most_groups, _VECTORS_IN_LINE if caches and lanes > 1 else WARP)
        counts = powers_of_two(_VECTORS_IN_LINE, min(most_groups, _MOST_COLUMNS))
        groups = build.choose("columns", counts, usual)
        wanted = ceil_pow2(max(to_fill, loads / _CACHED_LOADS if caches else 0))
        counts = powers_of_two(1, min(most_threads, _LARGEST_BLOCK // groups))
        threads = build.choose("threads", counts, min(wanted, _LARGE_BLOCK // groups, most_threads))
        groups = max(groups, min(_USUAL_BLOCK // threads, most_groups))
    return _ThreadLayout(along_rows, lanes, threads, groups, math.ceil(loads / threads), total)


def _choose_parts(build: ScheduleBuilder, layout: _ThreadLayout, unroll: int) -> int:
    """Choose the split-K factor: how many blocks share a row, when there are too few rows to fill the GPU."""
    threads = math.ceil(layout.total_groups / layout.groups) * layout.groups * layout.threads
    wanted, most = _THREADS_TO_FILL * build.target.multiprocessors / threads, ceil_pow2(layout.steps / unroll)
    usual = min(ceil_pow2(wanted), most) if wanted >= 2 and layout.steps >= _LEAST_SPLIT_STEPS else 1
    # The tuner may try up to 8 waves of blocks, unless there are two already.
    counts = powers_of_two(1, min(most, 8 * ceil_pow2(wanted))) if wanted > 0.5 else [1]
    return build.choose("parts", counts, usual)


def _choose_items(build: ScheduleBuilder, layout: _ThreadLayout, length: int) -> int:
    """Choose how many short rows each thread group reduces. It takes several only if the GPU stays full."""
    if not layout.along_rows or length >= WARP or layout.steps * layout.lanes > 2:
        return 1
    waves = layout.total_groups * layout.threads / (_THREADS_TO_FILL * build.target.multiprocessors)
    spare = ceil_pow2(waves / 2)
    return build.choose("items", powers_of_two(1, min(spare, 16)), min(spare, 8 // layout.lanes))


def schedule_reductions(build: ScheduleBuilder, group: FusionGroup) -> None:
    """Give each row to a group of threads, which computes the fused reductions and then the root tensor."""
    root, *members = sweeps = _sweeps(group)
    reread = _read_twice(sweeps) if build.may_stage else []
    layout = _choose_layout(build, group, bool(reread))
    held = layout.steps * layout.lanes * sum(tensor.dtype.itemsize for tensor in reread)
    fits = held <= min(_MOST_CACHED_BYTES, _MOST_CACHED_BYTES_OF_BLOCK / (layout.threads * layout.groups))
    cached = reread if reread and fits and build.choose("cache", (False, True), True) else []
    # Unrolling keeps 4 vector loads or 8 scalar ones in flight, if the row is that long.
    usual = min(ceil_pow2(layout.steps + 1) // 2, 4 if layout.lanes > 1 else 8)
    unroll = 1 if cached else build.choose("unroll", powers_of_two(1, min(16, layout.steps)), usual)
    parts = 1 if members else _choose_parts(build, layout, unroll)
    items = _choose_items(build, layout, max(volume(sweep.along) for sweep in sweeps))
    row_lanes, column_lanes = (layout.lanes, 1) if layout.along_rows else (1, layout.lanes)
    thread_axis, group_axis = THREAD_AXES[:2] if layout.along_rows else THREAD_AXES[1::-1]

    def split_row(sweep: _RowSweep) -> tuple[list[str], list[str]]:
        """Split a sweep's loop. Return the split-K loop, and the loops inside a block, outermost first."""
        if not sweep.along:
            return [], []
        loop = build.fuse(build.loops(sweep.comp.name, sweep.along), "term")
        lane = build.split_as(loop, row_lanes, "lane", "vectorize")
        thread = build.split_as(loop, layout.threads, "thread", thread_axis)
        unrolled = build.split_as(loop, unroll, "turn", "unroll")
        return build.split_as(loop, parts, "part", "blockIdx.y"), [loop, *unrolled, *thread, *lane]

    rows, column, item = build.loops(root.comp.name, root.rows), [], []
    sharing = build.loops(root.comp.name, _sharing_axes(group))
    build.reorder(*rows, *build.loops(root.comp.name, root.along), *sharing)
    if rows:
        block = build.fuse(rows, "row")
        column = build.split_as(block, column_lanes, "column", "vectorize")
        rows = [block, *build.split_as(block, layout.groups, "team", group_axis)]
        item = build.split_as(block, items, "item", "unroll")
        build.take("bind", block, "blockIdx.x")
    part, own = split_row(root)
    if members and not rows:  # compute_at needs a loop, so make one with a single iteration
        steps = math.ceil(volume(root.along) / (row_lanes * layout.threads * unroll))
        rows, own[0] = own[:1], build.split(own[0], steps, "step")
    if members:
        rows, item = [*rows[:1], *item, *rows[1:]], []
    steps_inward, lane = (own[:-1], own[-1:]) if row_lanes > 1 else (own, [])
    build.reorder(*part, *rows, *steps_inward, *item, *sharing, *lane, *column)
    for loop in sharing:
        build.take("unroll", loop)
    for read in root.comp.reads if sharing and build.may_stage else ():
        is_lone = len(root.comp.reads_of[read.buffer]) == 1 and root.comp.pattern(read.buffer)
        if is_lone and not read.variables.isdisjoint(root.along):
            build.take("stage", read.buffer.name, "local", at=[*steps_inward, *item][-1])

    for sweep in members:
        build.take("compute_at", sweep.comp.name, rows[-1])
        split_row(sweep)
        for loop in build.loops(sweep.comp.name, sweep.rows[-1:]) if column_lanes > 1 else ():
            build.take("vectorize", loop)
    for tensor in cached:
        build.take("stage", tensor.name, "local", at=rows[-1])


def _read_twice(sweeps: list[_RowSweep]) -> list[Buffer]:
    """The tensors whose row several sweeps read in the same order, so that threads can cache their share."""
    if any(is_symbolic(sweep.along) for sweep in sweeps):
        return []
    orders: dict[Buffer, set[Expr]] = {}
    counts: Counter[Buffer] = Counter()
    for sweep in sweeps:
        rows = [axis for axis in sweep.rows if volume([axis]) > 1 or is_symbolic([axis])]
        named = [(f"row{place}", axis) for place, axis in enumerate(rows)]
        named += [(f"term{n}", axis) for n, axis in enumerate(a for a in sweep.along if volume([a]) > 1)]
        common = {axis: variable(name, 0, axis.stop) for name, axis in named}
        main_accesses = set(sweep.accesses)
        for read in sweep.comp.reads:
            if any(index.buffers for index in read.indices):
                continue  # a gathered cell is read from memory in any case
            is_plain = all(isinstance(index, Var) or not index.variables for index in read.indices)
            orders.setdefault(read.buffer, set()).add(substitute(read, common) if is_plain else read)
            counts[read.buffer] += is_plain and read in main_accesses
    return [tensor for tensor, count in counts.items() if count > 1 and len(orders[tensor]) == 1]
