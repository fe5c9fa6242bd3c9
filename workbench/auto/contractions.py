"""Schedules for contractions: reductions in which a whole row or column of results reads each operand."""

from __future__ import annotations

import math
from dataclasses import dataclass

from workbench.auto.editor import Editor
from workbench.auto.structure import Shape, is_symbolic, most_lanes, power_above, powers, volume
from workbench.ir import Apply, Cast, Element, Reduce, Var, loads, postorder
from workbench.targets import Target

_LEAST_REUSE = 8  # below this, tiles save too little to pay for themselves
_MOST_INNER_TERMS = 49  # of a convolution's window, which is staged whole


@dataclass(frozen=True, eq=False)
class Contraction:
    shape: Shape
    operands: tuple[Element, ...]
    row: Var
    column: Var
    depth: Var  # the reduction axis that tiles advance along
    window: tuple[Var, ...]  # short reduction axes, which a tile holds whole

    @staticmethod
    def of(shape: Shape) -> Contraction | None:
        reductions = (
            [node for node in postorder(shape.body) if isinstance(node, Reduce)] if shape.reducing else []
        )
        operands = tuple(dict.fromkeys(load for each in reductions for load in loads(each.value)))
        if not 2 <= len(operands) <= 3 or len({each.buffer for each in operands}) < len(operands):
            return None

        def lacking(axis: Var) -> frozenset[Element]:
            return frozenset(each for each in operands if axis not in each.variables)

        reused = [axis for axis in shape.spatial if lacking(axis) and volume([axis]) >= _LEAST_REUSE]
        rows = [axis for axis in reused if not lacking(axis) & lacking(reused[-1])]
        if not rows or not all(shape.pattern(each.buffer) for each in operands):
            return None
        depth = max(shape.reducing, key=lambda axis: (_is_plain(axis, operands), volume([axis])))
        window = tuple(axis for axis in shape.reducing if axis is not depth)
        short = volume(window) <= _MOST_INNER_TERMS and not is_symbolic(window)
        row = max(reversed(rows), key=lambda axis: volume([axis]))
        return Contraction(shape, operands, row, reused[-1], depth, window if short else ())

    def suits_tensor_cores(self) -> bool:
        def is_product(node: Reduce) -> bool:
            match node.value:
                case Apply("mul", (Cast(Element() as a), Cast(Element() as b))) if node.reducer == "sum":
                    return a.dtype is b.dtype and a.dtype.is_float and a.dtype.computed_as is not a.dtype
            return False

        tiled = (self.row, self.column, self.depth)
        return all(
            is_product(node) for node in postorder(self.shape.body) if isinstance(node, Reduce)
        ) and all(
            each.indices[-1] in tiled
            and each.dtype.computed_as is not each.dtype
            and _is_plain(self.depth, (each,))
            for each in self.operands
        )

    def tile_bytes(self, rows: int, columns: int, depth: int) -> int:
        tile = {
            self.row: rows,
            self.column: columns,
            self.depth: depth,
            **{a: volume([a]) for a in self.window},
        }
        boxes = [(self.shape.tile_of(each.buffer, tile), each.dtype.itemsize) for each in self.operands]
        return sum(math.prod(box) * itemsize for box, itemsize in boxes)


def _is_plain(axis: Var, operands: tuple[Element, ...]) -> bool:
    """Whether the axis is an index by itself in all of them."""
    return all(axis in each.indices for each in operands)


@dataclass(frozen=True, slots=True)
class _Tiling:
    rows: int
    columns: int
    depth: int
    buffers: int
    parts: int


def _choose_tiling(
    edit: Editor,
    job: Contraction,
    target: Target,
    sides: list[int],
    depths: list[int],
    depth: int,
    reserved: int,
) -> _Tiling:
    """The largest tiles that still give every multiprocessor work. `reserved` is shared bytes for each result."""
    shape = job.shape
    limits = [min(max(power_above(volume([axis])), sides[0]), sides[-1]) for axis in (job.row, job.column)]

    def blocks(rows: int, columns: int) -> int:
        others = volume(axis for axis in shape.spatial if axis not in (job.row, job.column))
        return others * math.ceil(volume([job.row]) / rows) * math.ceil(volume([job.column]) / columns)

    usual = [min(limit, 128) for limit in limits]
    while blocks(*usual) < 0.9 * target.multiprocessors and max(usual) > 64:
        usual[usual.index(max(usual))] //= 2
    rows = edit.choose("tile_rows", [side for side in sides if side <= limits[0]], usual[0])
    columns = edit.choose("tile_columns", [side for side in sides if side <= limits[1]], usual[1])

    room = target.max_shared_bytes - reserved * rows * (columns + 8)
    length = volume([job.depth])
    depths = [
        each for each in depths if each < 2 * length and 1.3 * job.tile_bytes(rows, columns, each) <= room
    ] or depths[:1]
    modest = [each for each in depths if each <= depth and job.tile_bytes(rows, columns, each) <= 48 * 1024]
    depth = edit.choose("tile_depth", depths, (modest or depths[:1])[-1])
    steps = math.ceil(length / depth)
    most = (
        min(int(room / (1.3 * job.tile_bytes(rows, columns, depth))), steps, 4)
        if target.has_async_copy
        else 1
    )
    buffers = edit.choose("buffers", range(1, most + 1), max(min(most, 3 if reserved else 2), 1))
    idle = target.multiprocessors // blocks(rows, columns)
    most_parts = 1 if is_symbolic([job.depth]) else max(min(2 * idle, steps // 4), 1)
    parts = edit.choose(
        "parts", powers(1, most_parts), powers(1, max(min(idle, steps // 16, most_parts), 1))[-1]
    )
    return _Tiling(rows, columns, depth, buffers, parts)


def _outer_loops(
    edit: Editor, job: Contraction, tiling: _Tiling
) -> tuple[list[str], list[str], list[str], list[str]]:
    """The loops over tiles of results, over blocks' parts of the reduction, over its steps, and over its window."""
    name = job.shape.name
    [step] = edit.loops(name, [job.depth])
    part = []
    if tiling.parts > 1:
        part, step = (
            [step],
            edit.peel(step, math.ceil(volume([job.depth]) / tiling.depth / tiling.parts), "step"),
        )
        edit.take("bind", part[0], "blockIdx.y")
    long = [axis for axis in job.shape.reducing if axis is not job.depth and axis not in job.window]
    return (
        edit.loops(name, job.shape.spatial),
        part,
        [*edit.loops(name, long), step],
        edit.loops(name, job.window),
    )


def schedule_contraction(edit: Editor, job: Contraction, target: Target) -> None:
    if target.has_tensor_cores and job.suits_tensor_cores():
        _on_tensor_cores(edit, job, target)
    else:
        _on_register_tiles(edit, job, target)


def _on_register_tiles(edit: Editor, job: Contraction, target: Target) -> None:
    """Each thread keeps a tile of results in registers, so a value that it loads serves a row or column of them."""
    lanes = min(most_lanes(job.operands), 4)
    tiling = _choose_tiling(edit, job, target, [16, 32, 64, 128, 256], [4, 8, 16, 32], 16, 0)
    states = sum(isinstance(node, Reduce) for node in postorder(job.shape.body))
    most = 8 if states == 1 and job.shape.buffer.dtype.itemsize <= 4 else 4

    # A warp covers 4 x 8 threads' tiles: the squarer it is, the fewer distinct values it loads.
    heights, widths = (
        powers(2, min(tiling.rows // 4, 2 * most)),
        powers(2, min(tiling.columns // 8, 2 * most)),
    )
    high = edit.choose("thread_rows", heights, min(max(tiling.rows // 16, 4), most, heights[-1]))
    widths = [
        each for each in widths if each * high <= 128 and tiling.rows * tiling.columns <= 1024 * each * high
    ] or widths[-1:]
    wide = edit.choose(
        "thread_columns",
        widths,
        min(widths, key=lambda each: abs(each - min(max(tiling.columns // 16, 4), 8))),
    )

    def vector(axis: Var, count: int) -> int:
        """Neighbouring results for one thread, if the operands can be loaded as vectors along that axis."""
        followers = [each for each in job.operands if axis in each.variables]
        return min(lanes, count) if all(each.indices[-1] is axis for each in followers) else 1

    name = job.shape.name
    row, column, depth = edit.loops(name, [job.row, job.column, job.depth])
    vectors = vector(job.row, high), vector(job.column, wide)
    sides = []
    for loop, letter, run, count, threads, tile in (
        (row, "i", vectors[0], high, 4, tiling.rows),
        (column, "j", vectors[1], wide, 8, tiling.columns),
    ):
        near = edit.maybe_peel(loop, run, f"{letter}_near", "unroll")
        thread = edit.maybe_peel(
            loop, threads, f"{letter}_thread", "threadIdx.y" if letter == "i" else "threadIdx.x"
        )
        far = edit.maybe_peel(loop, count // run, f"{letter}_far", "unroll")
        sides.append((edit.peel(loop, tile // (count * threads), f"{letter}_warp"), thread, far + near))
    along_depth = [each for each in job.operands if each.indices[-1] is job.depth]
    term = edit.maybe_peel(depth, lanes if along_depth else 1, "term", "unroll")
    group = edit.peel(depth, tiling.depth // (lanes if along_depth else 1), "group")
    tiles, part, steps, window = _outer_loops(edit, job, tiling)
    for loop in [*window[-2:], *([] if window else [group])]:
        edit.take("unroll", loop)

    (row_warp, row_thread, rows), (column_warp, column_thread, columns) = sides
    threads = [*row_thread, *column_thread]
    edit.grid(tiles, [*part, row_warp, column_warp, *threads, *steps, group, *window, *term, *rows, *columns])
    edit.take("bind", edit.fuse([row_warp, column_warp], "warp"), "threadIdx.z")
    edit.take("stage", name, "local", at=threads[-1])
    for each in job.operands:
        swizzle = each in along_depth  # threads then read down a column of the tile
        edit.take("stage", each.buffer.name, "shared", at=steps[-1], swizzle=swizzle, buffers=tiling.buffers)
        innermost = [group, *window, *([] if each in along_depth else term)][-1]
        edit.take("stage", each.buffer.name, "local", at=innermost)
    threads_in_block = tiling.rows * tiling.columns // (high * wide)
    if high * wide <= 64 and threads_in_block == 256 and edit.choose("two_blocks", (False, True), False):
        edit.take("min_blocks", 2, name)


def _on_tensor_cores(edit: Editor, job: Contraction, target: Target) -> None:
    """Each warp keeps a tile of results as fragments, and tiles are swizzled so that ldmatrix meets no conflicts."""
    shape = job.shape
    narrow = shape.buffer.dtype.itemsize < 4 or job.column is not shape.spatial[-1]
    tiling = _choose_tiling(
        edit, job, target, [16, 32, 64, 128, 256], [16, 32, 64], 64, shape.buffer.dtype.itemsize
    )
    states = sum(isinstance(node, Reduce) for node in postorder(shape.body))
    high = edit.choose("warp_rows", powers(32, min(tiling.rows, 64)), min(max(tiling.rows // 2, 16), 64))
    most = min(tiling.columns, 64 // power_above(states))
    wide = edit.choose("warp_columns", powers(32, most), min(max(tiling.columns // 2, 16), most))

    row, column, depth = edit.loops(shape.name, [job.row, job.column, job.depth])
    fragment = [edit.peel(loop, 16, letter) for loop, letter in ((row, "m"), (column, "n"), (depth, "k16"))]
    fragments = [*edit.maybe_peel(row, high // 16, "i_fragment", "unroll")]
    fragments += edit.maybe_peel(column, wide // 16, "j_fragment", "unroll")
    warps = edit.maybe_peel(row, tiling.rows // high, "i_warp", "threadIdx.z")
    warps += edit.maybe_peel(column, tiling.columns // wide, "j_warp", "threadIdx.y")
    group = edit.maybe_peel(depth, tiling.depth // 16, "group", "unroll")
    tiles, part, steps, window = _outer_loops(edit, job, tiling)
    block = edit.grid(tiles, [*part, *warps, *steps, *window, *group, *fragments, *fragment])
    edit.take("tensorize", *fragment)
    for each in job.operands:
        edit.take("stage", each.buffer.name, "shared", at=steps[-1], swizzle=True, buffers=tiling.buffers)
    if narrow and not part:  # a lane's pair of results is too short for a full sector
        edit.take("stage", shape.name, "shared", at=block, pad=8)
