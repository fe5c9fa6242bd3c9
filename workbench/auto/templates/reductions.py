"""The template for reductions, and for tensors that are fused with them row by row, as in softmax."""

from workbench.auto.analysis import FusionGroup, is_symbolic, volume
from workbench.auto.builder import ScheduleBuilder, ceil_pow2, powers_of_two
from workbench.auto.templates.row_sweeps import (
    RowSweep,
    is_one_run,
    read_twice,
    result_axes,
    sweeps_of,
    term_reads,
)
from workbench.auto.templates.thread_layouts import ThreadLayout, choose_items, choose_layout, choose_parts
from workbench.ir import ONE, Buffer, Var
from workbench.targets import THREAD_AXES, Target
from workbench.wording import listed

_MOST_CACHED_BYTES = 256  # of rows, in one thread's registers
_MOST_CACHED_BYTES_OF_BLOCK = 160 * 1024  # of a multiprocessor's 256 KB of registers
_MOST_BYTES_IN_L1 = 128  # for each thread of a full multiprocessor
_LEAST_FILLING = 8  # terms of a run, for each place that its last turn leaves idle
_SCRATCH_BYTES = 4096  # of shared memory, for the threads to combine their values

Axes = tuple[Var, ...]


def rereads_cheaply(build: ScheduleBuilder, group: FusionGroup) -> bool:
    """Whether a group's later passes find its rows on the chip, under the default schedule."""
    sweeps = sweeps_of(group)
    reread = read_twice(sweeps)
    layout = choose_layout(build, sweeps, reread)
    tensors = {access.buffer for sweep in sweeps[1:] for access in sweep.accesses}
    of_thread = layout.steps * layout.lanes * sum(tensor.dtype.itemsize for tensor in tensors)
    return bool(_cache_for(reread, layout, build.target)) or of_thread <= _MOST_BYTES_IN_L1


def schedule_reductions(build: ScheduleBuilder, group: FusionGroup) -> None:
    """Give each row to a group of threads, which computes the fused reductions and then the root tensor."""
    root, *members = sweeps = sweeps_of(group)
    reread = read_twice(sweeps) if build.may_stage else []
    layout = choose_layout(build, sweeps, reread)
    scope = _cache_for(reread, layout, build.target)
    cached = reread if scope and build.choose("cache", (False, True), True) else []
    # Unrolling keeps 4 vector loads or 8 scalar ones in flight, if the row is that long.
    in_flight = (4 if layout.lanes > 1 else 8) / layout.reusing / max(sweep.window for sweep in sweeps)
    usual = min(ceil_pow2(layout.steps + 1) // 2, ceil_pow2(in_flight))
    most = 1 if scope == "local" and cached else 16
    while (
        cached
        and most > 1
        and not _cache_for(cached, layout._replace(steps=-(-layout.steps // most) * most), build.target)
    ):
        most //= 2  # a tile covers whole turns
    unroll = build.choose("unroll", powers_of_two(1, min(most, layout.steps)), min(usual, most))
    parts = 1 if members else choose_parts(build, layout, unroll)
    items = choose_items(build, layout, max(volume(sweep.along) for sweep in sweeps))
    row_lanes, column_lanes = (layout.lanes, 1) if layout.along_rows else (1, layout.lanes)
    thread_axis, group_axis = THREAD_AXES[:2] if layout.along_rows else THREAD_AXES[1::-1]
    build.note(_description(sweeps, layout, parts, cached, scope))

    def fuse_row(sweep: RowSweep) -> list[str]:
        """Fuse a sweep's loops into one over a run of its row. Return it, after those that count the runs."""
        if not sweep.along:
            return []
        outer, run = (build.loops(sweep.comp.name, a) for a in _runs(sweep, layout, unroll, bool(cached)))
        loop = build.fuse(run, "term")
        if layout.aligns:
            build.take("align", loop, min(sweep.accesses, key=lambda a: a.dtype.itemsize).buffer.name)
        return [*outer, loop]

    def split_row(loops: list[str]) -> tuple[list[str], list[str]]:
        """Split those loops. Return the split-K loop, and the loops inside a block, outermost first."""
        if not loops:
            return [], []
        *outer, loop = loops
        lane = build.split_as(loop, row_lanes, "lane", "vectorize")
        thread = build.split_as(loop, layout.threads, "thread", thread_axis)
        unrolled = build.split_as(loop, unroll, "turn", "unroll")
        loop = build.fuse([*outer, loop], "step")
        return build.split_as(loop, parts, "part", "blockIdx.y"), [loop, *unrolled, *thread, *lane]

    name, column, item = root.comp.name, list[str](), list[str]()
    rows, along, packed, sharing = (
        build.loops(name, axes) for axes in (root.rows, root.along, root.packed, root.sharing)
    )
    together = build.split_as(rows[-1], layout.reusing, "together", "unroll") if rows else []
    build.reorder(*rows, *along, *packed, *together, *sharing)
    along = fuse_row(root)
    if rows:
        block = build.fuse(rows, "row")
        column = build.split_as(block, column_lanes, "column", "vectorize")
        rows = [block, *build.split_as(block, layout.groups, "team", group_axis)]
        item = build.split_as(block, items, "item", "unroll")
        build.take("bind", block, "blockIdx.x")
    part, own = split_row(along)
    if members and not rows:  # compute_at needs a loop, so make one with a single iteration
        steps = next(int(loop.extent) for loop in build.schedule.loops if loop.name == own[0])  # type: ignore[arg-type]
        rows, own[0] = own[:1], build.split(own[0], max(steps, 1), "step")
    if members:
        rows, item = [*rows[:1], *item, *rows[1:]], []
    steps_inward, lane = (own[:-1], own[-1:]) if row_lanes > 1 else (own, [])
    build.reorder(*part, *rows, *steps_inward, *item, *together, *sharing, *packed, *lane, *column)
    for loop in (*sharing, *packed):
        build.take("unroll", loop)
    for tensor in _loaded_ahead(root, layout) if build.may_stage and not members else ():
        build.take("stage", tensor.name, "local", at=[*steps_inward, *item][-1])

    for sweep in members:
        build.take("compute_at", sweep.comp.name, rows[-1])
        split_row(fuse_row(sweep))
        for loop in build.loops(sweep.comp.name, sweep.rows[-1:]) if column_lanes > 1 else ():
            build.take("vectorize", loop)
    for tensor in cached:
        build.take("stage", tensor.name, scope, at=rows[-1])


def _runs(sweep: RowSweep, layout: ThreadLayout, unroll: int, is_cached: bool) -> tuple[Axes, Axes]:
    """A row's axes: those that count its runs, and those of one run, over which the threads spread.

    A row that is not contiguous is cut into runs that threads cover almost exactly, to save divisions.
    """
    along, turn = sweep.along, layout.lanes * layout.threads * unroll
    first = next((place for place, axis in enumerate(along) if axis.stop is not ONE), 0)
    if layout.along_rows and sweep.accesses and not is_cached and not is_symbolic(along):
        starts = range(first, len(along))
        start = next((n for n in starts if all(is_one_run(a, along[n:]) for a in sweep.accesses)), first)
        length = volume(along[start:])
        if length % layout.lanes == 0 and -length % turn <= length / _LEAST_FILLING:
            first = start
    return along[:first], along[first:]


def _cache_for(tensors: list[Buffer], layout: ThreadLayout, target: Target) -> str:
    """Where a block can keep its rows of these tensors: "local", "shared", or "" for nowhere."""
    of_thread = layout.steps * layout.lanes * sum(tensor.dtype.itemsize for tensor in tensors)
    of_block = of_thread * layout.threads * layout.groups
    if of_block <= _MOST_CACHED_BYTES_OF_BLOCK:
        return "local" if tensors and of_thread <= _MOST_CACHED_BYTES else ""
    fits = of_block <= target.max_shared_bytes - _SCRATCH_BYTES and layout.along_rows and layout.groups == 1
    return "shared" if tensors and fits and not layout.aligns else ""


def _loaded_ahead(sweep: RowSweep, layout: ThreadLayout) -> list[Buffer]:
    """The tensors to load into registers at each step, where several of a thread's terms use each load."""
    comp = sweep.comp
    if (
        set(sweep.sharing) <= set(result_axes(comp))
        and volume(sweep.packed) * layout.reusing * sweep.window == 1
    ):
        return []
    reads = [read for read in term_reads(comp) if not read.variables.isdisjoint(sweep.along)]
    return [
        read.buffer for read in reads if len(comp.reads_of[read.buffer]) == 1 and comp.pattern(read.buffer)
    ]


def _description(
    sweeps: list[RowSweep], layout: ThreadLayout, parts: int, cached: list[Buffer], scope: str
) -> str:
    """What the template does with this group, and why."""
    root, *members = sweeps
    line, length = "row" if layout.along_rows else "column", max(volume(sweep.along) for sweep in sweeps)
    fused = f", with {listed([sweep.comp.name for sweep in reversed(members)])} in its launch" * bool(members)
    why = "its terms" if layout.along_rows else "its results"
    text = f"{root.comp.name} is a reduction along {line}s{fused}, as {why} are contiguous: "
    text += f"{layout.threads} of a block's threads take each {line} of {length:,}"
    text += f", and {parts} blocks share it to fill the GPU" * (parts > 1)
    text += f", {layout.reusing} rows at a time as they have reads in common" * (layout.reusing > 1)
    text += ", starting at the boundary before it so that vectors are aligned" * layout.aligns
    if cached:
        place = "registers" if scope == "local" else "shared memory"
        text += f", and keep {listed([tensor.name for tensor in cached])} in {place} between the passes"
    return text + "."
