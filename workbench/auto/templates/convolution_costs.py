"""Chooses a direct convolution's tile, by estimating the clocks of some thousands at once.

The estimate follows the cost model's terms, but counts from a tile's shape alone, so nothing is lowered.
"""

import math
from typing import Any

import numpy as np

from workbench.auto.analysis import Computation, volume
from workbench.auto.builder import ScheduleBuilder
from workbench.auto.templates.convolution_tiles import ConvolutionTile, all_tiles
from workbench.auto.templates.convolutions import Convolution
from workbench.ir import postorder
from workbench.memory_system import LINE
from workbench.schedule.reductions import reductions_in
from workbench.targets import WARP, Target

# These only rank tiles. They are set so that the ranking follows the cost model's, and were never measured.
LAUNCH_SECONDS = 2e-6
_SCHEDULERS, _SHARE_OF_SLOTS = 4, 0.85  # of a multiprocessor, and what kernels can fill of their slots
_FILL_INSTRUCTIONS = 9  # to find, test and copy one pixel of a tile
_STORE_INSTRUCTIONS = 5
_ROUNDED_UP = 3  # the pixels that a tile's row gains by being loaded in whole vectors, about
_BARRIER_CLOCKS = 270  # that a multiprocessor with one block loses at each barrier
_FIRST_TILE_CLOCKS = 1500  # from asking for a tile until it arrives
_INSTRUCTION_CLOCKS = 1.7  # between those of one warp
_LINE_WRITE_CLOCKS = 5  # of one multiprocessor's share of L2
_PART_SLOTS = 100  # for a warp's value to be stored, and then read and merged by another launch
_MOST_SERIAL_TILES, _LEAST_QUEUED = 16, 16  # tiles of one block, and blocks of one multiprocessor
_OFFERED = 1.3  # the tuner gets the tiles that are estimated within this factor of the best
_KNOBS = {
    "filters": "thread_filters",
    "run": "thread_rows",
    "column_threads": "column_threads",
    "filter_threads": "filter_threads",
    "channels": "tile_channels",
}


def least_clocks(convolution: Convolution, root: Computation, target: Target) -> float:
    """The estimate for the best tile, which is infinite if none fits."""
    return float(np.min(_TileEstimate(all_tiles(convolution, root), target).clocks(), initial=math.inf))


def choose_tile(build: ScheduleBuilder, convolution: Convolution, root: Computation) -> ConvolutionTile:
    """Ask a knob for each main choice. Its default is that of the best tile which the earlier knobs leave."""
    tiles = all_tiles(convolution, root)
    clocks = _TileEstimate(tiles, build.target).clocks()
    left = np.flatnonzero(clocks <= _OFFERED * clocks.min())
    left = left[np.argsort(clocks[left], kind="stable")]
    for name, knob in _KNOBS.items():
        values = getattr(tiles, name)[left]
        left = left[values == build.choose(knob, np.unique(values).tolist(), int(values[0]))]
    return tiles.select(left[0])


def block_tiles(tile: ConvolutionTile) -> Any:
    """How many tiles cover the convolution."""
    convolution = tile.convolution
    tiled = (convolution.filters, *convolution.pixel_axes)
    blocks = volume(axis for axis in convolution.computation.spatial if axis not in tiled)
    for pixel in convolution.pixels:
        each = tile.results_along(pixel) * tile.threads_along(pixel)
        blocks = blocks * np.ceil(tile.units(pixel) * tile.unit(pixel) / each)
    return blocks * np.ceil(volume([convolution.filters]) / (tile.filters * tile.filter_threads))


def reduced_tiles(tile: ConvolutionTile) -> Any:
    """How many tiles each result of the reader is reduced over."""
    count = 1
    for axis, driver in tile.drivers.items():
        if driver.is_reduction:
            count = count * -(-volume([driver.axis]) * driver.step // math.prod(tile.shares[axis]))
    return count


def serial_tiles(reduced: Any, total: Any, target: Target) -> Any:
    """How many of those one block takes in turn, out of a `total`. The rest is left to split-K."""
    most = np.clip(total // (_LEAST_QUEUED * target.multiprocessors), 1, _MOST_SERIAL_TILES)
    return np.max(
        [np.where((reduced % n == 0) & (n <= most), n, 1) for n in range(1, _MOST_SERIAL_TILES + 1)], 0
    )


class _TileEstimate:
    """The counts behind the estimate. Each is an array with an entry for each tile."""

    def __init__(self, tile: ConvolutionTile, target: Target) -> None:
        convolution, comp = tile.convolution, tile.convolution.computation
        self.tile, self.target, self.taps = tile, target, volume(convolution.taps)
        self.warps, self.staged = np.ceil(tile.threads / WARP), tile.stages_results * tile.results

        channels = volume([convolution.channels])
        rounds = max(volume(comp.reducing) / (self.taps * channels), 1 / channels)  # of other reduction axes
        self.steps = np.maximum(np.ceil(channels / tile.channels) * rounds, 1)
        self.depth = self.steps * tile.channels  # the channels that a block works through
        self.buffers = np.minimum(self.steps, 1 + target.has_async_copy)

        self.blocks, self.reduced_tiles = block_tiles(tile), reduced_tiles(tile)
        self.serial = serial_tiles(self.reduced_tiles, self.blocks, target)

        # For one channel: a thread's loads from shared memory, and the block's tiles.
        self.pixel_loads = tile.cells(convolution.pixels)
        self.weight_loads = self.taps * tile.words * tile.filters / np.gcd(tile.filters, 4)
        *outer, row = (
            pixel.span(tile.steps(pixel) * tile.threads_along(pixel)) for pixel in convolution.pixels
        )
        pixels = math.prod(outer) * (row + 2 * _ROUNDED_UP * (tile.columns.reach > 1))
        weights = self.taps * tile.filters * tile.filter_threads
        self.fill = (_FILL_INSTRUCTIONS * pixels + weights) / tile.threads
        tiles = (
            self.buffers
            * tile.channels
            * (pixels * convolution.image.dtype.itemsize + 4 * tile.words * weights)
        )
        self.shared_bytes = 1.05 * tiles + self.staged * tile.threads * comp.buffer.dtype.itemsize

    def clocks(self) -> Any:
        """Those of the whole launch, or infinity for a tile that does not fit."""
        tile, target = self.tile, self.target
        queued = np.ceil(self.blocks / self.serial / target.multiprocessors) * self.serial
        registers = np.where(tile.is_light, 128, 255) * self.warps * WARP
        room = target.shared_per_multiprocessor // (self.shared_bytes + 1024)
        resident = np.clip(np.minimum(target.registers_per_multiprocessor // registers, room), 0.5, queued)

        instructions = self._instructions() / _SHARE_OF_SLOTS  # of one warp
        issue = instructions * self.warps / np.minimum(_SCHEDULERS, self.warps * resident)
        issue += self.steps * (3 - self.buffers) * _BARRIER_CLOCKS / resident
        busy = (issue**6 + self._wavefronts() ** 6 + self._store_clocks() ** 6) ** (1 / 6)
        alone = (
            _FIRST_TILE_CLOCKS * np.where(self.buffers > 1, 1, self.steps)
            + _INSTRUCTION_CLOCKS * instructions
        )
        clocks = queued * (busy**3 + (alone / resident) ** 3) ** (1 / 3)
        clocks += (self.reduced_tiles > self.serial) * LAUNCH_SECONDS * target.clock_hz  # split-K's second
        return np.where(self.shared_bytes <= target.max_shared_bytes, clocks, np.inf)

    def _instructions(self) -> Any:
        """The scheduler's slots that one warp takes."""
        tile, rates = self.tile, self.target.rates
        slots = _SCHEDULERS * WARP / (rates.float32 if tile.words == 1 else rates.float64)  # of a product
        each_channel = (
            slots * tile.products_per_tap * self.taps + self.pixel_loads + self.weight_loads + self.fill
        )
        storing = _STORE_INSTRUCTIONS * tile.results + _FILL_INSTRUCTIONS * self.staged
        return self.depth * each_channel + storing + (self._combining() if tile.is_fused else 0)

    def _wavefronts(self) -> Any:
        """Those of a block in shared memory."""
        tile, columns = self.tile, self.tile.column_threads
        lane_step = tile.columns.stride * tile.unit(tile.columns) // tile.columns.phases
        conflicts = np.ceil(math.gcd(lane_step, WARP) * np.minimum(columns, WARP) / WARP)
        one_row = columns * tile.filter_threads  # threads; a warp that has more reads several rows
        straddling = (one_row < tile.threads) * (1 - np.gcd(one_row, WARP) / WARP)
        conflicts = conflicts * (1 + straddling * np.minimum(WARP / one_row, 3))
        # A wide load serves twice the lanes at once if neighbours want the same address.
        weights = np.maximum(self.weight_loads, self.taps * tile.words * tile.filters / (2 - columns % 2))
        each_channel = self.pixel_loads * conflicts + weights + 2 * self.fill / _FILL_INSTRUCTIONS
        return self.warps * (self.depth * each_channel + 3 * self.staged)

    def _store_clocks(self) -> Any:
        """What L2 spends on a block's stores, by the cache lines that each request touches."""
        tile, lanes = self.tile, np.minimum(self.tile.column_threads, WARP)
        if tile.is_fused:
            return 0
        unit_bytes = tile.unit(tile.columns) * tile.convolution.computation.buffer.dtype.itemsize
        direct = WARP / lanes * (1 + lanes * unit_bytes / LINE)
        is_whole_row = tile.column_threads >= tile.units(tile.columns)
        staged = 1 + np.where(is_whole_row, 1, LINE / (tile.column_threads * unit_bytes))
        return self.warps * tile.results * np.where(self.staged, staged, direct) * _LINE_WRITE_CLOCKS

    def _combining(self) -> Any:
        """The slots that a warp spends on the reader's merges, within a thread and across threads."""
        tile, reducers = self.tile, [node.reducer for node in reductions_in(self.tile.root.body)]
        merge = sum(len(postorder(part)) for reducer in reducers for part in reducer.combined) / 1.5
        sharing = math.prod(
            tile.shares[axis][1] for axis, driver in tile.drivers.items() if driver.is_reduction
        )
        by_shuffles = np.where((sharing & (sharing - 1)) == 0, np.gcd(sharing, WARP), 1)
        rounds = np.log2(by_shuffles) + (sharing / by_shuffles - 1) + 2 * (sharing > 1)
        across = rounds * (merge + 2 * tile.reader_words) / self.serial
        # Split-K stores each block's values, and a second launch reads and merges them.
        parts = np.where(self.reduced_tiles > self.serial, _PART_SLOTS * tile.reader_words / sharing, 0)
        return tile.reader_values * (merge + across + parts / self.serial)
