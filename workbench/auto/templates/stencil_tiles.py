"""Recognises stencils, and finds the tiles of results that suit one thread's registers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product

from workbench.arith import simplify
from workbench.auto.analysis import Computation, is_symbolic, vector_lanes, volume
from workbench.auto.builder import ceil_pow2, powers_of_two
from workbench.auto.templates.elementwise import MOST_UNROLLED_TERMS, is_long
from workbench.auto.windows import MOST_CHANNELS, StencilChain, Tile, Window, channel_axes, whole
from workbench.ir import Buffer, Var
from workbench.targets import WARP

_USUAL_REGISTERS = 128  # for one thread's windows; with these, several blocks fit on a multiprocessor
_MOST_REGISTERS = 224  # with these, nothing is spilled
_MOST_IN_A_PLANE = 81  # terms of a window with several rows that is held whole, so that results share rows
_CHUNK = 16  # terms of a long filter that a thread takes at a time
_LEAST_RESULTS = 1 << 16  # of a long filter; with fewer, threads must share each sum to fill the GPU
_LONGEST_STRIDE = 16  # of a long filter; past this, threads that share a window read it better
_BYTES_IN_FLIGHT = 32  # that a thread should load at once


@dataclass(frozen=True, eq=False)
class Stencil:
    """A chain of windows, and the roles of its result's axes."""

    chain: StencilChain
    column: Var  # the axis along which neighbouring threads lie
    channels: tuple[Var, ...]  # short axes after it

    @staticmethod
    def of(comp: Computation, producers: Sequence[Computation] = ()) -> Stencil | None:
        """The computation as a stencil, or None if it reads no window that suits a thread's registers."""
        if not comp.spatial or is_symbolic(comp.reducing):
            return None
        channels = channel_axes(comp)
        stencil = Stencil(StencilChain.of(comp, producers), comp.spatial[-len(channels) - 1], channels)
        if not stencil.reused or (is_long(comp) and not stencil.is_long_filter):
            return None
        if stencil.root is not comp and any(volume([axis]) % n for axis, n in stencil.terms.items()):
            return None  # the last chunk's terms past the end need zeros, where a clamp needs the edge
        fits = stencil.registers(stencil.tile(stencil.least_lanes)) <= _MOST_REGISTERS
        return stencil if fits and (producers or stencil.wastes_few_loads) else None

    @property
    def root(self) -> Computation:
        return self.chain.root

    @cached_property
    def reused(self) -> list[Window]:
        """The root's large operands of which a pixel reads several cells, not in the result's order."""
        comp, reused = self.root, []
        pixel = {**whole(comp.reducing), **whole(self.channels)}
        for window in Window.all_of(comp):
            reads, stride = comp.reads_of[window.tensor], window.stride({self.column: 1})
            is_large = 4 * comp.footprint(reads[0]) * volume(self.channels) >= volume(comp.spatial)
            if stride and is_large and window.dilations[-1] < WARP:
                is_in_order = len(reads) == 1 and simplify(reads[0].offset) is simplify(comp.store.offset)
                is_interleaved = (self.channels or stride > 1) and 1 < math.prod(
                    window.box(pixel)
                ) <= MOST_CHANNELS
                if (is_interleaved and not is_in_order) or any(map(window.slides_along, comp.spatial)):
                    reused.append(window)
        return reused

    @cached_property
    def inputs(self) -> list[Window]:
        """The windows that threads load: those `reused`, and those of the producers that move along a row."""
        chain, steps = self.chain, self.chain.steps({self.column: 1})
        windows = [*self.reused, *(w for w in chain.windows if w.reader is not self.root)]
        loaded = (w for w in windows if w.tensor not in chain.producer_of and w.stride(steps[w.reader]))
        return [window for window in loaded if chain.has_one_tile(window.tensor)]

    @cached_property
    def weights(self) -> list[Window]:
        """The root's small operands that are worth a tile: to be loaded widely, or converted only once."""
        staged = {*(window.tensor for window in self.inputs), *self.chain.producer_of}
        return [
            window
            for window in Window.all_of(self.root)
            if window.tensor not in staged and self.chain.has_one_tile(window.tensor)
            if 1 < math.prod(window.box(self.terms)) <= MOST_UNROLLED_TERMS
            if window.stride({self.column: 1}) or window.tensor.dtype.itemsize < 4 or is_long(self.root)
            if len(self.root.reads_of[window.tensor]) == 1
            and window.reader.reads_of[window.tensor][0] not in self.root.main_reads
        ]

    @property
    def is_long_filter(self) -> bool:
        """Whether there are many results, and each large input is read by windows that lie close together."""
        strides = {window.tensor: window.stride({self.column: 1}) for window in self.reused}
        are_close = all(
            strides.get(read.buffer, math.inf) <= _LONGEST_STRIDE for read in self.root.main_reads
        )
        return are_close and not self.chain.producers and volume(self.root.spatial) >= _LEAST_RESULTS

    @property
    def wastes_few_loads(self) -> bool:
        """Whether the usual tile holds few cells that no result reads, unlike that of a sparse window."""
        tile = self.usual_tile
        reads = sum(len(self.root.reads_of[window.tensor]) for window in self.inputs)
        return sum(window.cells(tile, self.periods) for window in self.inputs) <= 1.5 * reads * math.prod(
            tile.values()
        )

    @cached_property
    def terms(self) -> dict[Var, int]:
        """For each reduction axis, how many terms are unrolled: a thread holds their window at once."""
        reducing = self.root.reducing
        tile = {**whole(reducing), **whole(self.channels), self.column: self.least_lanes}
        is_short = volume(reducing) <= (_MOST_IN_A_PLANE if len(reducing) > 1 else MOST_UNROLLED_TERMS)
        fits = is_short and self.registers(tile) <= _MOST_REGISTERS
        if fits or not reducing or self.chain.producers:
            return whole(reducing)
        length = volume(reducing[-1:])
        return {reducing[-1]: length if length < 2 * _CHUNK else _CHUNK}

    @cached_property
    def widest_store(self) -> int:
        """The most results that one aligned access can store, and load of inputs that have their layout."""
        windowed = {*(window.tensor for window in self.reused), *self.chain.producer_of}
        others = [read for read in self.root.main_reads if read.buffer not in windowed]
        return vector_lanes([self.root.store, *others], [self.column, *self.channels])

    @cached_property
    def least_lanes(self) -> int:
        """The fewest steps along the row with which a pixel's channels fill whole words or vectors."""
        pixel, width = volume(self.channels), min(self.widest_store, 4)
        return width // math.gcd(width, pixel) if pixel > 1 else 1

    @cached_property
    def lane_choices(self) -> list[int]:
        """The steps along the row for which a thread's store, and its step in each input, is one access."""
        most, steps = (
            self.widest_store // ceil_pow2(volume(self.channels)),
            self.chain.steps({self.column: 1}),
        )
        for window in self.inputs:
            stride = window.stride(steps[window.reader])
            has_holes = window.row_rank == 1 and stride > 1 and window.dilations[-1] > 1
            most = 1 if has_holes else min(most, window.alignment // (stride & -stride))
        least, *more = powers_of_two(self.least_lanes, max(most, self.least_lanes))
        return [least, *(lanes for lanes in more if self.registers(self.tile(lanes)) <= _USUAL_REGISTERS)]

    @cached_property
    def slow_axes(self) -> list[Var]:
        """More axes for a thread's tile, last first: up to two along which windows overlap, or else one."""
        earlier = self.root.spatial[: self.root.spatial.index(self.column)][::-1]
        return [axis for axis in earlier if self.chain.overlaps_along(axis)][:2] or list(earlier[:1])

    @cached_property
    def periods(self) -> dict[Var, int]:
        """How far apart a thread's rows lie. Those of a dilated window share cells only at a distance."""
        if self.chain.producers:
            return {}
        periods = {axis: self.reused[0].period(axis) for axis in self.slow_axes}
        return {a: n for a, n in periods.items() if self.chain.overlaps_along(a) and 2 * n <= volume([a])}

    def tile(self, lanes: int, *heights: int) -> dict[Var, int]:
        rows = dict(zip(self.slow_axes, heights))
        return {**self.terms, **whole(self.channels), self.column: lanes, **rows}

    def row_of(self, window: Window) -> Var | None:
        """The axis of a producer at which an input is loaded row by row, as those rows share no cells."""
        reader = window.reader
        if reader is self.root or sum(other.tensor is window.tensor for other in self.inputs) > 1:
            return None
        steps = self.chain.steps(dict.fromkeys(self.slow_axes[:1], 1))[reader]
        row = next((axis for axis in reader.spatial if steps.get(axis)), None)
        return None if row is None or window.overlaps_along(row) else row

    def cells(self, tile: Tile, at_once: bool = False) -> int:
        """The words that a tile of results loads or computes: in all, or those that it holds `at_once`."""
        tiles, words = self.chain.tiles(tile), dict[Buffer, int]()
        computed = [window for window in self.chain.windows if window.tensor in self.chain.producer_of]
        for window in (*computed, *self.inputs):
            row = self.row_of(window) if at_once and window not in computed else None
            own = {axis: size for axis, size in tiles[window.reader].items() if axis is not row}
            size = window.cells(own, self.periods) * max(window.tensor.dtype.itemsize // 4, 1)
            words[window.tensor] = max(words.get(window.tensor, 0), size)
        return sum(words.values())

    def registers(self, tile: Tile) -> int:
        return self.cells(tile, at_once=True)

    def height_choices(self, lanes: int, *heights: int) -> list[int]:
        """The sizes along the next slow axis that the tuner may try."""
        counts = powers_of_two(1, min(16, self._length(self.slow_axes[len(heights)])))[1:]
        return [1, *(n for n in counts if self.registers(self.tile(lanes, *heights, n)) <= _MOST_REGISTERS)]

    def _length(self, axis: Var) -> int:
        return -(-volume([axis]) // self.periods.get(axis, 1))

    @cached_property
    def shares_rows(self) -> bool:
        return any(map(self.chain.overlaps_along, self.slow_axes))

    @cached_property
    def usual_lanes(self) -> int:
        """The widest vector. If rows share cells, one that leaves registers for four of them."""
        least, *more = self.lane_choices
        if self.shares_rows:
            more = [n for n in more if n <= 4 or self.registers(self.tile(n, 4)) <= _USUAL_REGISTERS]
        return max([least, *more])

    def usual_heights(self, lanes: int, most_in_all: int = 64) -> tuple[int, ...]:
        """The tile's size along each slow axis, with which the threads load the fewest cells in all."""
        tallest = 4 if lanes > 1 or len(self.slow_axes) > 1 else 8
        if not self.shares_rows:  # then more rows only keep more loads in flight
            tallest = min(tallest, most_in_all, ceil_pow2(_BYTES_IN_FLIGHT / self._new_bytes(lanes)))
            heights = self.height_choices(lanes) if self.slow_axes else []
            return tuple([height for height in heights if height <= tallest][-1:])

        own_weights = [window for window in self.weights if window.stride({self.column: 1})]

        def cost(heights: tuple[int, ...]) -> float:
            tile = self.tile(lanes, *heights)
            registers = self.registers(tile) + sum(w.cells(tile, {}) for w in own_weights)
            if math.prod(heights) > 1 and (registers > _MOST_REGISTERS or math.prod(heights) > most_in_all):
                return math.inf
            threads = math.prod(-(-self._length(axis) // n) for axis, n in zip(self.slow_axes, heights))
            return threads * self.cells(tile) * math.sqrt(max(registers / _USUAL_REGISTERS, 1))

        return min(product(range(tallest, 0, -1), repeat=len(self.slow_axes)), key=cost)

    def _new_bytes(self, lanes: int) -> int:
        """The bytes that a thread moves for one row, without those that its neighbours load too."""
        steps = self.chain.steps({self.column: lanes})
        loads = sum(
            w.stride(steps[w.reader]) * w.tensor.dtype.itemsize * math.prod(w.box(self.terms)[: -w.row_rank])
            for w in self.inputs
        )
        return max(loads, lanes * volume(self.channels) * self.root.buffer.dtype.itemsize)

    @cached_property
    def usual_tile(self) -> dict[Var, int]:
        return self.tile(self.usual_lanes, *self.usual_heights(self.usual_lanes))
