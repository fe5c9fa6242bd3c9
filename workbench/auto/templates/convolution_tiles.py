"""The shapes of a direct convolution's tiles: what a thread computes, and how a block's threads lie."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from workbench.auto.analysis import Computation, volume
from workbench.auto.templates.convolutions import Convolution, Driver, PixelAxis, drivers_in, own_drivers
from workbench.ir import INDEX, Var
from workbench.schedule.reductions import reductions_in
from workbench.targets import WARP

_USUAL_ACCUMULATORS, _MOST_ACCUMULATORS = 64, 128  # a thread's, in registers of 4 bytes
_SPARE_REGISTERS = 16  # beside the usual accumulators
_MOST_THREADS, _MOST_BANDS = 256, 64  # of a block, and along threadIdx.z
_MANY_RESULTS = 1 << 22  # from here on, even the largest tiles fill the GPU
CHOICES = (
    "filters",
    "run",
    "filter_threads",
    "column_threads",
    "row_threads",
    "plane_threads",
    "channels",
    "stages_results",
)


@dataclass(frozen=True, eq=False)
class ConvolutionTile:
    """One tile, or many at once if its `CHOICES` are arrays.

    The convolution's last three pixel axes are its planes, rows and columns.
    """

    convolution: Convolution
    root: Computation  # of the launch: the convolution, or the reduction that reads it
    drivers: dict[Var, Driver]
    filters: Any = 1  # of one thread
    run: Any = 1  # the units that one thread takes along `run_axis`
    filter_threads: Any = 1
    column_threads: Any = 1
    row_threads: Any = 1
    plane_threads: Any = 1
    channels: Any = 1  # in one tile
    stages_results: Any = 0  # 1 if results pass through shared memory, so that their stores coalesce

    def select(self, which: Any) -> ConvolutionTile:
        """The one of many tiles that is at this position."""
        chosen = {name: getattr(self, name)[which] for name in CHOICES}
        return ConvolutionTile(
            self.convolution, self.root, self.drivers, **{name: int(x) for name, x in chosen.items()}
        )

    @property
    def is_fused(self) -> bool:
        return self.root is not self.convolution.computation

    @property
    def columns(self) -> PixelAxis:
        return self.convolution.pixels[-1]

    @cached_property
    def run_axis(self) -> PixelAxis:
        """The rows if they have taps, so that a warp's accesses stay contiguous while a thread reuses pixels.

        If a reader reduces the planes or the rows, it is that axis, which leaves less to combine.
        """
        windowed = [pixel for pixel in self.convolution.pixels[-3:-1] if pixel.taps is not None]
        reduced = [p for p in windowed if p.axis in self.drivers and self.drivers[p.axis].is_reduction]
        return (reduced or windowed or [self.columns])[-1]

    @property
    def words(self) -> int:
        """The registers that one value takes."""
        return (
            max(self.convolution.computation.body.dtype.itemsize, self.convolution.image.dtype.itemsize, 4)
            // 4
        )

    @property
    def threads(self) -> Any:
        return self.filter_threads * self.column_threads * self.row_threads * self.plane_threads

    def threads_along(self, pixel: PixelAxis) -> Any:
        counts = (self.column_threads, self.row_threads, self.plane_threads)
        return dict(zip(reversed(self.convolution.pixels), counts)).get(pixel, 1)

    def unit(self, pixel: PixelAxis) -> int:
        """The fewest results along an axis that a thread takes: all phases, and whole pooling windows."""
        return math.lcm(pixel.phases, self.drivers[pixel.axis].step if pixel.axis in self.drivers else 1)

    def units(self, pixel: PixelAxis) -> int:
        """How many such units the axis has."""
        driver = self.drivers.get(pixel.axis, Driver(pixel.axis))
        return math.ceil(volume([driver.axis]) * driver.step / self.unit(pixel))

    def results_along(self, pixel: PixelAxis) -> Any:
        return self.unit(pixel) * (self.run if pixel is self.run_axis else 1)

    def steps(self, pixel: PixelAxis) -> Any:
        """The iterations of a pixel axis that one thread takes."""
        return self.results_along(pixel) // pixel.phases

    @property
    def results(self) -> Any:
        """Those of one thread."""
        return self.filters * math.prod(map(self.results_along, self.convolution.pixels))

    @property
    def products_per_tap(self) -> Any:
        return self.results // self.convolution.phases

    @property
    def shares(self) -> dict[Var, tuple[Any, Any]]:
        """For the filters and each pixel axis: the results of one thread along it, and the threads."""
        pixels = {p.axis: (self.results_along(p), self.threads_along(p)) for p in self.convolution.pixels}
        return {self.convolution.filters: (self.filters, self.filter_threads)} | pixels

    @property
    def reader_values(self) -> Any:
        """The results of the reader that one thread works on."""
        values, shares = self.results, self.shares
        for axis, driver in self.drivers.items():
            values = values // (shares[axis][0] if driver.is_reduction else driver.step)
        return values

    @property
    def reader_words(self) -> int:
        """The registers that the reader's accumulators take for one result."""
        parts = (part for node in reductions_in(self.root.body) for part in node.reducer.identity)
        return sum(max(part.dtype.itemsize // 4, 1) if part.dtype is not INDEX else 1 for part in parts)

    @property
    def is_light(self) -> Any:
        """Whether 128 registers are enough. A reader that reduces across tiles holds its own meanwhile."""
        holds = any(driver.is_reduction for driver in self.drivers.values())
        held = self.reader_values * self.reader_words * holds
        return self.results * self.words + np.maximum(held - _SPARE_REGISTERS, 0) <= _USUAL_ACCUMULATORS

    def cells(self, sliding: Collection[PixelAxis]) -> Any:
        """The pixels that a thread reads of one channel, while the taps of the `sliding` axes vary."""
        count = 1
        for pixel in self.convolution.pixels:
            steps = self.steps(pixel)
            count = count * (
                np.minimum(steps * pixel.tap_count, pixel.span(steps)) if pixel in sliding else steps
            )
        return count


def all_tiles(convolution: Convolution, root: Computation) -> ConvolutionTile:
    """The tiles worth a look. Images have awkward sizes such as 126 or 34, so no one shape suits them all."""
    drivers = own_drivers(convolution) if root is convolution.computation else drivers_in(root, convolution)
    assert drivers is not None
    base, channels = ConvolutionTile(convolution, root, drivers), volume([convolution.channels])
    width, filters, rank = base.units(base.columns), volume([convolution.filters]), len(convolution.pixels)
    even = {math.ceil(width / math.ceil(width / most)) for most in (16, WARP, 48, 64)}  # these waste least
    # Planes and rows share a thread axis, which takes loops that are both reductions or both not.
    kinds = {drivers[p.axis].is_reduction if p.axis in drivers else None for p in convolution.pixels[-3:-1]}
    threads = _grid(
        filter_threads=sorted({1, 2, 4, 8, 16} | {n for n in (3, 6) if filters % n == 0}),
        column_threads=sorted({8, 16, WARP, 64} | ({128} if base.run_axis is base.columns else even)),
        row_threads=[1, 2, 3, 4, 5, 8, 16] if rank > 1 and None not in kinds else [1],
        plane_threads=[1, 2, 4, 8] if rank > 2 and kinds in ({True}, {False}) else [1],
    )
    count, bands = math.prod(threads.values()), threads["row_threads"] * threads["plane_threads"]
    fits = (count >= WARP) & (count <= _MOST_THREADS) & (bands <= _MOST_BANDS)

    depths = {n for n in (1, 2, 3, 4, 8, 16) if channels % n == 0 or (n < channels and n in (4, 8))}
    is_scattered = width < WARP // 2 or base.unit(base.columns) > 2 or not convolution.is_contiguous
    shares = _thread_shares(base)
    choices = _grid(
        share=list(range(len(shares))),
        layout=np.flatnonzero(fits).tolist(),
        channels=sorted(depths | ({channels} if channels < 8 else set())),
        stages_results=[0, 1] if is_scattered and not base.is_fused else [0],
    )
    share, layout = choices.pop("share"), choices.pop("layout")
    own = dict(zip(("filters", "run"), np.array(shares, int).reshape(-1, 2)[share].T))
    return replace(base, **own, **{name: counts[layout] for name, counts in threads.items()}, **choices)


def _thread_shares(base: ConvolutionTile) -> list[tuple[int, int]]:
    """The filters and runs that one thread might take."""
    convolution = base.convolution
    total, group = volume([convolution.filters]), base.drivers[convolution.filters].step
    counts = [n for n in (1, 2, 3, 4, 8, 12, 16) if n % group == 0 and (n < 2 * total or n == group)]
    runs = (1, 2, 4, 8) if base.run_axis is base.columns else (1, 2, 3, 4, 5, 6, 7, 8, 12, 16)
    most = _MOST_ACCUMULATORS // (base.results * base.words)
    least = most // 8 if volume(convolution.computation.spatial) >= _MANY_RESULTS and total >= 8 else 1
    return [(filters, run) for filters in counts for run in runs if least <= filters * run <= most]


def _grid(**options: list[int]) -> dict[str, Any]:
    """Every combination of the options, as an array for each."""
    grids = np.meshgrid(*(np.array(values, int) for values in options.values()), indexing="ij")
    return {name: grid.ravel() for name, grid in zip(options, grids)}
