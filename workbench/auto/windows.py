"""Windows: the neighbouring cells that one result reads, and the registers that a tile of results needs."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from workbench import ir
from workbench.arith import Linear, known_factor, linear
from workbench.auto.analysis import Computation, extent, is_symbolic, volume
from workbench.ir import Buffer, Expr, Var
from workbench.schedule.lowering.edges import Edges
from workbench.schedule.lowering.halos import halo_width
from workbench.schedule.lowering.register_tiles import row_dimensions
from workbench.targets import WIDEST_ACCESS

MOST_CHANNELS = 4  # a last axis this short, such as a pixel's colours, goes whole to one thread
_WIDEST_GAP = 8  # cells between two windows that share a tile

Tile = Mapping[Var, int]  # how many values of each axis; 1 for those that are left out


def without_clamps(comp: Computation) -> Computation:
    """The computation as it reads tiles in registers, which go on past their tensors' edges."""
    body = comp.body
    for tensor in dict.fromkeys(read.buffer for read in comp.reads if any(i.nesting for i in read.indices)):
        if (edges := Edges.of(tensor, [body])).extensions:
            body = edges.applied_to(body)
    return comp if body is comp.body else replace(comp, body=body)


def without_centres(comp: Computation) -> Computation:
    """The computation without the reads that its reduction's window holds: `X[i] - sum(X[i + k])`."""
    covered: dict[Expr, Expr] = {}
    for reads in comp.reads_of.values() if comp.reducing else ():
        window = next((read for read in reads if not read.variables.isdisjoint(comp.reducing)), None)
        if window is None:
            continue
        for read in reads:
            gaps = (linear(a) - linear(b) for a, b in zip(read.indices, window.indices))
            is_near = all(
                set(gap.terms) <= set(comp.reducing) and abs(gap.constant) <= _WIDEST_GAP for gap in gaps
            )
            if is_near and read.variables.isdisjoint(comp.reducing):
                covered[read] = window
    return replace(comp, body=ir.transform(comp.body, lambda n: covered.get(n, n))) if covered else comp


def has_halo(reader: Computation, tensor: Buffer) -> bool:
    """Whether a thread that computes its windows of a tensor can copy the cells past the edges from them."""
    edges = Edges.of(tensor, [reader.body])
    reads = [edges.plain(read) for read in reader.reads_of[tensor]]
    ends = dict.fromkeys(reader.reducing, ir.ZERO), {axis: extent(axis) - 1 for axis in reader.reducing}
    held = [ir.substitute(read, taps).operands for read in reads for taps in ends]
    return halo_width(edges, [read.operands for read in reads], held) is not None


def channel_axes(comp: Computation) -> tuple[Var, ...]:
    """The last spatial axes, as many as are short together. The axis before them runs along a row."""
    tails = (comp.spatial[start:] for start in range(1, len(comp.spatial)))
    short = (axes for axes in tails if not is_symbolic(axes) and max(whole(axes).values()) <= MOST_CHANNELS)
    return next((axes for axes in short if volume(axes) <= 2 * MOST_CHANNELS), ())


def whole(axes: Sequence[Var]) -> dict[Var, int]:
    return {axis: volume([axis]) for axis in axes}


@dataclass(frozen=True, eq=False)
class Window:
    """The reads that a computation makes of one tensor, which differ only by constants."""

    reader: Computation
    tensor: Buffer
    forms: list[Linear]

    @staticmethod
    def all_of(reader: Computation) -> list[Window]:
        patterns = {tensor: reader.pattern(tensor) for tensor in reader.reads_of}
        return [Window(reader, tensor, forms) for tensor, forms in patterns.items() if forms]

    def box(self, tile: Tile) -> list[int]:
        """The shape of what a tile of the reader's axes reads."""
        return self.reader.tile_of(self.tensor, dict(tile))

    @cached_property
    def dilations(self) -> list[int]:
        """For each dimension, how far apart the cells of one result lie, or 0 if it reads only one."""
        reads, reducing = self.reader.reads_of[self.tensor], self.reader.reducing
        dilations = []
        for form, indices in zip(self.forms, zip(*(read.indices for read in reads))):
            first, *others = (linear(index).constant for index in indices)
            taps = (k for axis, k in form.terms.items() if axis in reducing and axis.stop is not ir.ONE)
            dilations.append(math.gcd(*taps, *(other - first for other in others)))
        return dilations

    def period(self, axis: Var) -> int:
        """How many steps along an axis bring a dilated window onto its own cells."""
        pairs = zip(self.dilations, self.moves({axis: 1}))
        return max((gap // math.gcd(gap, step) for gap, step in pairs if gap and step), default=1)

    def cells(self, tile: Tile, periods: Tile) -> int:
        """How many cells a thread holds for a tile whose results lie `periods` apart."""
        steps = {axis: periods.get(axis, 1) for axis, size in tile.items() if size > 1}
        box = self.box({axis: (tile[axis] - 1) * step + 1 for axis, step in steps.items()})
        gaps = map(math.gcd, self.dilations, *(self.moves({axis: step}) for axis, step in steps.items()))
        return math.prod((size - 1) // max(gap, 1) + 1 for size, gap in zip(box, gaps))

    def moves(self, steps: Tile) -> list[int]:
        """How far the window moves along each dimension when the reader's axes take these steps."""
        moved: Mapping[Expr, int] = dict(steps.items())
        return [sum(abs(k) * moved.get(axis, 0) for axis, k in form.terms.items()) for form in self.forms]

    @cached_property
    def shape(self) -> list[int]:
        """The box that one result reads."""
        return self.box(whole(self.reader.reducing))

    def slides_along(self, axis: Var) -> bool:
        """Whether the window has several cells in the direction in which this axis moves it."""
        return any(step and size > 1 for step, size in zip(self.moves({axis: 1}), self.shape))

    def overlaps_along(self, axis: Var) -> bool:
        """Whether results that are neighbours along this axis read some of the same cells."""
        steps = self.moves({axis: 1})
        return any(steps) and all(step < size for step, size in zip(steps, self.shape))

    @property
    def row_rank(self) -> int:
        """How many of the last dimensions make up a row that is long enough for wide loads."""
        return row_dimensions(self.tensor.shape, WIDEST_ACCESS)

    def stride(self, steps: Tile) -> int:
        """By how many elements these steps move the window along a row."""
        stride, rank = 0, self.row_rank
        for place, (step, size) in enumerate(zip(self.moves(steps)[-rank:], self.tensor.shape[-rank:])):
            stride = (stride * ir.evaluate_size(size, {}) if place else 0) + step
        return stride

    @cached_property
    def alignment(self) -> int:
        """The most elements in a load that keeps rows aligned. Symbolic rows are checked at run time."""
        row = self.tensor.shape[-self.row_rank :]
        unproved = len(row) == len(self.tensor.shape) or any(size.variables for size in row)
        factor = 0 if unproved else math.prod(map(known_factor, row))
        return math.gcd(WIDEST_ACCESS // self.tensor.dtype.itemsize, factor)


@dataclass(frozen=True, eq=False)
class StencilChain:
    """A launch's result, and the `producers` whose windows each thread computes for itself."""

    root: Computation
    producers: tuple[Computation, ...] = ()  # each before its readers

    @staticmethod
    def of(root: Computation, producers: Sequence[Computation] = ()) -> StencilChain:
        last, *earlier = (without_centres(without_clamps(comp)) for comp in (root, *producers))
        return StencilChain(last, tuple(earlier))

    @cached_property
    def windows(self) -> list[Window]:
        """Those of the root first, and of each producer after those of all its readers."""
        return [window for comp in (self.root, *reversed(self.producers)) for window in Window.all_of(comp)]

    @cached_property
    def producer_of(self) -> dict[Buffer, Computation]:
        return {comp.buffer: comp for comp in self.producers}

    def readers(self, tensor: Buffer) -> list[Computation]:
        return [comp for comp in (self.root, *self.producers) if tensor in comp.reads_of]

    def tiles(self, tile: Tile) -> dict[Computation, dict[Var, int]]:
        """The tile of each computation that a tile of the root needs."""
        tiles = {self.root: dict(tile), **{comp: whole(comp.reducing) for comp in self.producers}}
        for window in self.windows:
            if producer := self.producer_of.get(window.tensor):
                _grow(tiles[producer], producer.spatial, window.box(tiles[window.reader]))
        return tiles

    def steps(self, steps: Tile) -> dict[Computation, dict[Var, int]]:
        """The steps that each computation's axes take when the root's take these."""
        taken = {self.root: dict(steps), **{comp: {} for comp in self.producers}}
        for window in self.windows:
            if producer := self.producer_of.get(window.tensor):
                _grow(taken[producer], producer.spatial, window.moves(taken[window.reader]))
        return taken

    @cached_property
    def _corners(self) -> dict[Buffer, list[list[Linear]]]:
        """For each tensor, a cell of each of its windows, in terms of the root's axes."""
        corners: dict[Buffer, list[list[Linear]]] = defaultdict(list)
        for window in self.windows:
            reader = window.reader
            values: dict[Var, Expr] = dict.fromkeys(reader.reducing, ir.ZERO)
            for cell in corners[reader.buffer][:1]:
                values |= {axis: form.expr() for axis, form in zip(reader.spatial, cell)}
            first = reader.reads_of[window.tensor][0]
            corners[window.tensor].append([linear(ir.substitute(i, values)) for i in first.indices])
        return corners

    def has_one_tile(self, tensor: Buffer) -> bool:
        """Whether all of a tensor's windows lie close together, so that one box holds them."""
        corners = self._corners[tensor]
        gaps = (form - first for corner in corners for form, first in zip(corner, corners[0]))
        is_close = all(not gap.terms and abs(gap.constant) <= _WIDEST_GAP for gap in gaps)
        return is_close and len(corners) == len(self.readers(tensor))

    def overlaps_along(self, axis: Var) -> bool:
        """Whether neighbours along an axis of the root share cells, at any link of the chain."""
        steps = self.steps({axis: 1})
        moving = ((w, own) for w in self.windows for own, step in steps[w.reader].items() if step)
        return any(window.overlaps_along(own) for window, own in moving)


def _grow(tile: dict[Var, int], axes: Sequence[Var], sizes: Sequence[int]) -> None:
    for axis, size in zip(axes, sizes):
        tile[axis] = max(tile.get(axis, 0), size)
