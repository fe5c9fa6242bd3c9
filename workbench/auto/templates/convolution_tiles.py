"""Chooses a direct convolution's tiles, by estimating the clocks that each of a few thousand would take.

Images have awkward sizes such as 126 or 34, so no one tile suits them all.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.auto.analysis import volume
from workbench.auto.builder import ScheduleBuilder
from workbench.auto.templates.convolutions import Convolution, Driver, PixelAxis
from workbench.ir import Var
from workbench.memory_system import LINE
from workbench.targets import WARP, Target

_USUAL_RESULTS, _MOST_RESULTS = 64, 128  # a thread's accumulators, of 4 bytes
_FEWEST_THREADS, _MOST_THREADS = 32, 256
_FILL_INSTRUCTIONS = 9  # to find, test and copy one pixel of a tile
_ROUNDED_UP = 3  # pixels that a tile's row gains, about, by being loaded in whole vectors
_STORE_INSTRUCTIONS = 5
_BARRIER_CLOCKS = 270  # that a multiprocessor with one block loses at each barrier
_BLOCK_CLOCKS = 1500  # from a block's start until its first tile arrives
_LINE_WRITE_CLOCKS = 5  # of one multiprocessor's share of L2
_SHARE_OF_SLOTS = 0.85  # of the schedulers, that kernels can fill
_OFFERED = 1.3  # the tuner gets the tiles that are estimated within this factor of the best


@dataclass(frozen=True, slots=True)
class ConvolutionTile:
    """What a thread and a block compute. The last three pixel axes are planes, rows and columns."""

    filters: int  # of one thread
    run: int  # steps of one thread down the rows, or along the only windowed axis
    filter_threads: int
    column_threads: int
    row_threads: int
    plane_threads: int
    channels: int  # in one tile
    stages_results: int  # 1 if results pass through shared memory, so that the stores coalesce


def _crossed(tiles: dict[str, Any], name: str, values: list[int]) -> dict[str, Any]:
    """Each of the tiles with each value of one more choice."""
    count = len(tiles["run"])
    return {key: np.tile(old, len(values)) for key, old in tiles.items()} | {name: np.repeat(values, count)}


class TileSearch:
    """The tiles that fit the target, as arrays with an entry for each, and their estimated `clocks`."""

    def __init__(self, convolution: Convolution, drivers: dict[Var, Driver], target: Target) -> None:
        self.convolution, self.drivers, self.target = convolution, drivers, target
        self.pixels = convolution.pixels[-3:]
        # A thread's run goes down the rows, so that a warp's loads and stores stay contiguous.
        # If a reader reduces the planes or the rows, the run goes that way, to leave less to combine.
        windowed = [pixel for pixel in self.pixels[:-1] if pixel.taps is not None]
        reduced = [p for p in windowed if p.axis in drivers and drivers[p.axis].is_reduction]
        self.run_axis = (reduced or windowed or self.pixels)[-1]
        self.words = (
            max(convolution.computation.body.dtype.itemsize, convolution.image.dtype.itemsize, 4) // 4
        )
        self.is_fused = any(driver.axis is not axis for axis, driver in drivers.items())
        self.tiles = self._candidates()
        clocks = self._estimate(self.tiles)
        order = np.argsort(clocks, kind="stable")[: np.count_nonzero(np.isfinite(clocks))]
        self.clocks, self.tiles = clocks[order], {name: values[order] for name, values in self.tiles.items()}

    @property
    def least_clocks(self) -> float:
        return self.clocks[0] if len(self.clocks) else math.inf

    def choose(self, build: ScheduleBuilder) -> ConvolutionTile:
        """Ask a knob for each main choice. Its default is the best tile that the earlier knobs leave."""
        left = np.flatnonzero(self.clocks <= _OFFERED * self.least_clocks)
        knobs = {"filters": "thread_filters", "run": "thread_rows", "column_threads": "column_threads"}
        for name, knob in (knobs | {"filter_threads": "filter_threads", "channels": "tile_channels"}).items():
            values = self.tiles[name][left]
            left = left[values == build.choose(knob, np.unique(values).tolist(), int(values[0]))]
        return ConvolutionTile(**{name: int(values[left[0]]) for name, values in self.tiles.items()})

    def unit(self, pixel: PixelAxis) -> int:
        """The fewest results along a pixel axis that a thread takes: all phases, and whole pool windows."""
        return math.lcm(pixel.phases, self.drivers[pixel.axis].step if pixel.axis in self.drivers else 1)

    def steps(self, pixel: PixelAxis, run: Any) -> Any:
        """The steps of a pixel axis that one thread takes."""
        return (run if pixel is self.run_axis else 1) * self.unit(pixel) // pixel.phases

    def cells(self, sliding: Collection[PixelAxis], run: Any) -> Any:
        """The pixels that a thread reads of one channel, while the taps of the `sliding` axes vary."""
        count = 1
        for pixel in self.convolution.pixels:
            steps = self.steps(pixel, run)
            span = np.minimum(steps * pixel.tap_count, (steps - 1) * pixel.stride + pixel.reach)
            count = count * (span if pixel in sliding else steps)
        return count

    def _units(self, pixel: PixelAxis) -> int:
        """How many such units the axis has."""
        driver = self.drivers.get(pixel.axis, Driver(pixel.axis))
        return math.ceil(volume([driver.axis]) * driver.step / self.unit(pixel))

    def _candidates(self) -> dict[str, Any]:
        filters, channels = (volume([axis]) for axis in (self.convolution.filters, self.convolution.channels))
        width, pool = self._units(self.pixels[-1]), self.drivers[self.convolution.filters].step
        held = self.words * math.prod(map(self.unit, self.convolution.pixels))
        along_columns = self.run_axis is self.pixels[-1]
        sizes = [n for n in (1, 2, 3, 4, 8, 12, 16) if n % pool == 0 and (n < 2 * filters or n == pool)]
        runs = (1, 2, 4, 8) if along_columns else (1, 2, 3, 4, 5, 6, 7, 8, 12, 16)
        pairs = [(f, run) for f in sizes for run in runs if f * run * held <= _MOST_RESULTS]
        most = max((f * run for f, run in pairs), default=0)
        pairs = [
            (f, run)
            for f, run in pairs
            if 8 * f * run >= most or volume(self.convolution.computation.spatial) < 1 << 22
        ]
        even = {math.ceil(width / math.ceil(width / most_threads)) for most_threads in (16, WARP, 48, 64)}
        columns = sorted(
            {8, 16, WARP, 64} | (set() if along_columns else even) | ({128} if along_columns else set())
        )
        options = [
            range(len(pairs)),
            sorted({1, 2, 4, 8, 16} | {n for n in (3, 6) if filters % n == 0}),
            columns,
            (1, 2, 3, 4, 5, 8, 16) if len(self.pixels) > 1 else (1,),
            (1, 2, 4, 8) if len(self.pixels) > 2 and self._fuses_planes() else (1,),
        ]
        pair, *threads = (grid.ravel() for grid in np.meshgrid(*map(list, options), indexing="ij"))
        kept = (math.prod(threads) >= _FEWEST_THREADS) & (math.prod(threads) <= _MOST_THREADS)
        per_thread = np.array(pairs, int).reshape(-1, 2)[pair[kept].astype(int)].T
        names = ("filters", "run", "filter_threads", "column_threads", "row_threads", "plane_threads")
        tiles = dict(zip(names, [*per_thread, *(counts[kept] for counts in threads)]))
        depths = [n for n in (1, 2, 3, 4, 8, 16) if channels % n == 0 or (n < channels and n in (4, 8))]
        depths = [channels] * (channels < 8 and channels not in depths) + depths
        tiles = _crossed(tiles, "channels", depths)
        is_scattered = (
            width < WARP // 2 or self.unit(self.pixels[-1]) > 2 or not self.convolution.is_contiguous
        )
        return _crossed(tiles, "stages_results", [0, 1] if is_scattered and not self.is_fused else [0])

    def _fuses_planes(self) -> bool:
        """Whether planes and rows can share a thread axis, which takes loops of one kind."""
        drivers = [self.drivers.get(pixel.axis) for pixel in self.pixels[:2]]
        return None not in drivers and len({driver.is_reduction for driver in drivers if driver}) == 1

    def _estimate(self, tiles: dict[str, Any]) -> Any:
        """The clocks of the whole launch, which are infinite for a tile that does not fit."""
        convolution, target, comp = self.convolution, self.target, self.convolution.computation
        filters, depth = tiles["filters"], tiles["channels"]
        across = dict(
            zip(self.pixels[::-1], (tiles[f"{name}_threads"] for name in ("column", "row", "plane")))
        )
        threads = tiles["filter_threads"] * math.prod(across.values())
        batch = [axis for axis in comp.spatial if axis not in (convolution.filters, *convolution.pixel_axes)]
        blocks = volume(batch) * np.ceil(volume([convolution.filters]) / (filters * tiles["filter_threads"]))
        results = products = filters  # of one thread, for one channel
        loads, tile_pixels = self.cells(convolution.pixels, tiles["run"]), 1
        for pixel in convolution.pixels:
            steps, count = self.steps(pixel, tiles["run"]), across.get(pixel, 1)
            blocks = blocks * np.ceil(self._units(pixel) * self.steps(pixel, 1) / (steps * count))
            results, products = results * steps * pixel.phases, products * steps * pixel.tap_count
            halo = pixel.reach + _ROUNDED_UP * (pixel is self.pixels[-1] and pixel.reach > 1)
            tile_pixels = tile_pixels * ((steps * count - 1) * pixel.stride + halo)
        taps, last = volume(convolution.taps), self.pixels[-1]
        weight_loads = taps * self.words * np.ceil(filters / np.gcd(filters, 4))
        tile_weights = taps * filters * tiles["filter_threads"]
        steps = (
            np.ceil(volume([convolution.channels]) / depth)
            * volume(comp.reducing)
            / (taps * volume([convolution.channels]))
        )
        steps = np.maximum(steps, 1)
        buffers = np.minimum(steps, 1 + target.has_async_copy)
        shared = (
            buffers
            * depth
            * (1.1 * tile_pixels * convolution.image.dtype.itemsize + 4 * self.words * tile_weights)
        )
        staged = tiles["stages_results"] * results  # of each thread
        shared = shared + staged * threads * comp.buffer.dtype.itemsize
        registers = np.where(results * self.words <= _USUAL_RESULTS, 128, 255)
        warps = np.ceil(threads / WARP)
        resident = np.minimum(
            target.registers_per_multiprocessor // (registers * warps * WARP),
            target.shared_per_multiprocessor // (shared + 1024),
        )
        queued = np.ceil(blocks / target.multiprocessors)
        resident = np.clip(resident, 0.5, queued)

        row = (self.steps(last, tiles["run"]) * across[last] - 1) * last.stride + last.reach
        fill = (_FILL_INSTRUCTIONS * tile_pixels * (1 + _ROUNDED_UP / row) + tile_weights) / threads
        issue = (
            steps
            * depth
            * (products * target.rates.float32**-1 * 128 * self.words + loads + weight_loads + fill)
        )
        issue = (
            (issue + _STORE_INSTRUCTIONS * results + _FILL_INSTRUCTIONS * staged)
            * warps
            / np.minimum(4, warps * resident)
            / _SHARE_OF_SLOTS
        )
        issue += steps * (3 - buffers) * _BARRIER_CLOCKS / resident
        lane_step = last.stride * self.unit(last) // last.phases
        one_row = across[last] * tiles["filter_threads"]  # threads; a warp of more reads several rows
        straddles = (one_row < threads) * np.clip(1 - np.gcd(one_row, WARP) / WARP, 0, 1)
        conflicts = np.ceil(math.gcd(lane_step, WARP) * np.minimum(across[last], WARP) / WARP)
        conflicts = conflicts * (1 + straddles * np.minimum(WARP / one_row, 3))
        # A wide load serves twice the lanes at once if neighbours want the same address.
        weight_wavefronts = np.maximum(weight_loads, taps * self.words * filters / (2 - across[last] % 2))
        wavefronts = (
            steps * depth * warps * (loads * conflicts + weight_wavefronts + fill / _FILL_INSTRUCTIONS * 2)
        )
        run_bytes = np.minimum(across[last], WARP) * self.unit(last) * comp.buffer.dtype.itemsize
        lines = WARP / np.minimum(across[last], WARP) * (1 + run_bytes / LINE)
        row_bytes = across[last] * self.unit(last) * comp.buffer.dtype.itemsize
        is_whole_row = across[last] >= self._units(last)
        lines = np.where(staged, 1 + LINE / np.where(is_whole_row, LINE, row_bytes), lines)
        wavefronts += 3 * warps * staged
        stores = warps * results * lines * _LINE_WRITE_CLOCKS
        if self.is_fused:
            stores = warps * self._combining_clocks(tiles, results, across)
            issue += stores
        busy = (issue**6 + wavefronts**6 + stores**6) ** (1 / 6)
        alone = (
            _BLOCK_CLOCKS * np.where(buffers > 1, 1, steps)
            + 1.7 * issue * np.minimum(4, warps * resident) / warps
        )
        clocks = queued * (busy**3 + (alone / resident) ** 3) ** (1 / 3)
        return np.where(shared <= target.max_shared_bytes, clocks, np.inf)

    def _combining_clocks(self, tiles: dict[str, Any], results: Any, across: dict[PixelAxis, Any]) -> Any:
        """What a warp spends on combining a fused reduction's values across threads."""
        kept, sharing = results, 1
        counts = {pixel.axis: count for pixel, count in across.items()} | {
            self.convolution.filters: tiles["filter_threads"]
        }
        for axis, driver in self.drivers.items():
            kept = kept / driver.step
            if driver.is_reduction:
                own = (
                    tiles["filters"]
                    if axis is self.convolution.filters
                    else tiles["run"]
                    if axis is self.run_axis.axis
                    else 1
                )
                kept, sharing = kept / own, sharing * counts.get(axis, 1)
        whole_warps = np.where((sharing & (sharing - 1)) == 0, 1, 3)
        return kept * (2 + 2 * np.log2(sharing) * whole_warps)
