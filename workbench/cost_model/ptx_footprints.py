"""The streams of a PTX launch, from the addresses and the strides that the profiler measured."""

from collections import defaultdict
from collections.abc import Mapping
from functools import cache
from math import log2, prod

import numpy as np

from workbench.cost_model.footprints import Dimension, Stream, covered
from workbench.sim.lanes import Value
from workbench.sim.ptx.profiler import PtxAccess, PtxSample


def dimensions_of(points: Value) -> list[Dimension]:
    """Describe a set of addresses as nested runs of evenly spaced ones, the innermost first."""
    points, found = np.unique(points), []
    while len(points) > 1:
        # In a regular pattern, at least half of the gaps are the innermost stride.
        gaps = np.diff(points)
        is_inner = gaps <= 1.25 * np.sort(gaps)[(len(gaps) - 1) // 2]
        starts = points[np.append(True, ~is_inner)]
        found.append((float(gaps[is_inner].mean()), len(points) / len(starts)))
        points = starts
    return found


class MeasuredStream(Stream):
    """Accesses to one array that move alike from iteration to iteration, and from block to block."""

    def __init__(self, sample: PtxSample, accesses: list[PtxAccess], origins: Value | None) -> None:
        """`origins` has the offset of the accesses in each of the first blocks, if that is known."""
        sweeps = [sample.sweeps[access] for access in accesses]
        buffer, self.accesses, self.origins = sweeps[0].region.buffer, accesses, origins
        self.buffer, self.writes, self.size = buffer, sweeps[0].writes, buffer.cells * buffer.dtype.itemsize
        self.width = max(sweep.width for sweep in sweeps)
        self.loops = [(stride, trips) for stride, trips in sweeps[0].loop_strides() if stride]
        points = [sweep.threads + offset for sweep in sweeps for offset in sweep.offsets or [0]]
        self.points = np.unique(np.concatenate(points))
        self._in_block, self._across_blocks = cache(self._of_threads), cache(self._of_blocks)

    def _of_threads(self, unit: int) -> tuple[list[Dimension], float]:
        """The dimensions of one block's contiguous runs in one iteration, and their mean length."""
        breaks = np.diff(self.points) > max(unit, self.width)
        starts, ends = self.points[np.append(True, breaks)], self.points[np.append(breaks, True)]
        return dimensions_of(starts), float((ends - starts).mean()) + self.width

    def _of_blocks(self, blocks: int) -> tuple[list[Dimension], float]:
        """The dimensions of the first blocks, and the factor by which those that were not measured add."""
        if self.origins is None:
            return [], blocks
        found, known = dimensions_of(self.origins[:blocks]), len(self.origins)
        if blocks <= known:
            return found, 1
        half = len(np.unique(self.origins[: max(known // 2, 1)]))
        return found, (blocks / known) ** min(log2(prod(count for _, count in found) / half), 1)

    def footprint(self, blocks: int, unit: int, in_one_iteration: bool = False) -> float:
        (within, run), (across, factor) = self._in_block(unit), self._across_blocks(blocks)
        dimensions = [*within, *across, *([] if in_one_iteration else self.loops)]
        return min(covered(sorted(dimensions), run, unit) * factor, -(-self.size // unit) * unit)


def streams_of(sample: PtxSample) -> dict[Stream, Mapping[str, float]]:
    """The streams of global memory, each with the totals of its accesses' counts."""
    grouped: dict[object, list[PtxAccess]] = defaultdict(list)
    origins = {}
    for access, sweep in sample.sweeps.items():
        origins[access] = found = sample.first_threads.origins_of(access.step, access.buffer)
        # Strides that depend on data are only roughly alike.
        strides = tuple(round(4 * log2(stride + 1)) for stride, _ in sweep.loop_strides())
        moves = None if found is None else tuple(np.sign(found[1 << np.arange(len(found).bit_length() - 1)]))
        grouped[access.buffer, sweep.writes, sweep.loops, sweep.lane[-1], strides, moves].append(access)
    names = ("bytes", "sectors", "lines", "requests", "serialized")
    return {
        MeasuredStream(sample, group, origins[group[0]]): {
            name: sum(sample.accesses[access][name] for access in group) for name in names
        }
        for group in grouped.values()
    }
