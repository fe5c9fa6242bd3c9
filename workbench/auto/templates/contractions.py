"""Recognising and tiling contractions: reductions whose operands serve whole rows or columns of results."""

from __future__ import annotations

import math
from dataclasses import dataclass

from workbench.auto.analysis import Shape, is_symbolic, power_above, powers, volume
from workbench.auto.editor import Editor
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

    @property
    def accumulators(self) -> int:
        return sum(isinstance(node, Reduce) for node in postorder(self.shape.body))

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
        slack = 8 if self.window else 0  # a halo is loaded in whole vectors
        return sum(math.prod(box[:-1]) * (box[-1] + slack * (box[-1] > 8)) * size for box, size in boxes)


def _is_plain(axis: Var, operands: tuple[Element, ...]) -> bool:
    """Whether the axis is an index by itself in all of them."""
    return all(axis in each.indices for each in operands)


@dataclass(frozen=True, slots=True)
class Tiling:
    rows: int
    columns: int
    depth: int
    buffers: int
    parts: int


def choose_tiling(
    edit: Editor, job: Contraction, target: Target, depths: list[int], deepest: int, result_bytes: int = 0
) -> Tiling:
    """The largest tiles that give every multiprocessor work. Results may need shared memory too."""
    limits = [min(max(power_above(volume([axis])), 16), 256) for axis in (job.row, job.column)]

    def blocks(rows: int, columns: int) -> int:
        others = volume(axis for axis in job.shape.spatial if axis not in (job.row, job.column))
        return others * math.ceil(volume([job.row]) / rows) * math.ceil(volume([job.column]) / columns)

    usual = [min(limit, 128) for limit in limits]
    while blocks(*usual) < 0.9 * target.multiprocessors and max(usual) > 64:
        usual[usual.index(max(usual))] //= 2
    rows = edit.choose("tile_rows", powers(max(usual[0] // 2, 16), limits[0]), usual[0])
    columns = edit.choose(
        "tile_columns", powers(max(usual[1] // 2, 16), min(limits[1], 32768 // rows)), usual[1]
    )

    def fitting(depth: int, room: float) -> int:
        return int((room - result_bytes * rows * (columns + 8)) // job.tile_bytes(rows, columns, depth))

    # Where it can, the default leaves room for a second block, whose work then covers this one's waits.
    length, room = volume([job.depth]), target.max_shared_bytes
    depths = [each for each in depths if each < 2 * length and fitting(each, room) >= 1] or depths[:1]
    depths = depths[1:] if length >= 1024 and not job.window and len(depths) > 2 else depths
    slots = 1 + target.has_async_copy + bool(result_bytes)
    modest = [each for each in depths if each <= deepest and fitting(each, room / 2.05) >= slots]
    depth = edit.choose("tile_depth", depths, (modest or depths[:1])[-1])
    steps = math.ceil(length / depth)
    most = max(min(fitting(depth, room), steps, 4), 1) if target.has_async_copy else 1
    ahead = min(max(fitting(depth, room / 2.05), 2), 2 if job.window else 4, most)
    buffers = edit.choose("buffers", range(1 if steps < 8 or job.window else 2, most + 1), ahead)

    idle = target.multiprocessors // blocks(rows, columns)
    most_parts = 1 if is_symbolic([job.depth]) else max(min(2 * idle, steps // 4), 1)
    parts = edit.choose(
        "parts", powers(1, most_parts), powers(1, max(min(idle, steps // 16, most_parts), 1))[-1]
    )
    return Tiling(rows, columns, depth, buffers, parts)


def outer_loops(
    edit: Editor, job: Contraction, tiling: Tiling
) -> tuple[list[str], list[str], list[str], list[str]]:
    """The loops over tiles of results, and over the reduction's parts, steps and window."""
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
