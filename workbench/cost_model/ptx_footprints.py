"""The streams of a PTX launch, from the addresses and the strides that the profiler measured."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cache
from math import log2
from statistics import median_high

import numpy as np

from workbench.cost_model.footprints import Dimension, Stream, covered
from workbench.memory_system import LINE, SECTOR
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


def _in_runs(starts: Value, length: float, unit: int) -> tuple[list[Dimension], float]:
    """Join runs of this length that touch. It gives the new runs' dimensions and mean length."""
    starts = np.unique(starts)
    breaks = np.diff(starts) > max(unit, length)
    firsts, lasts = starts[np.append(True, breaks)], starts[np.append(breaks, True)]
    return dimensions_of(firsts), float((lasts - firsts).mean()) + length


def _reuse_window(firsts: list[int]) -> int:
    """How many accesses in a row a cache must hold, if they start at these addresses.

    The copies of an unrolled loop come back to a line after as many accesses as one iteration had.
    """
    latest: dict[int, int] = {}
    distances = []
    for number, line in enumerate(first // LINE for first in firsts):
        if line in latest:
            distances.append(number - latest[line])
        latest[line] = number
    return median_high(distances) if 2 * len(distances) > len(firsts) else len(firsts)


class MeasuredStream(Stream):
    """Accesses to one array that move alike from iteration to iteration, and from block to block."""

    def __init__(self, sample: PtxSample, accesses: list[PtxAccess], origins: Value | None) -> None:
        """`origins` has the offset of the accesses in each of the first blocks, if that is known."""
        sweeps = [sample.sweeps[access] for access in accesses]
        buffer, self.accesses, self.origins = sweeps[0].region.buffer, accesses, origins
        self.buffer, self.writes, self.size = buffer, sweeps[0].writes, buffer.nbytes
        self.width = max(sweep.width for sweep in sweeps)
        self.loops: tuple[Dimension, ...] = sweeps[0].loop_strides()
        self.trips = [trips for _, trips in self.loops]
        self.points = [sweep.points for sweep in sweeps]  # each access's, of one block in one iteration
        self.window = _reuse_window([int(points.min()) for points in self.points])
        self._one_iteration = cache(self._across_blocks)

    def _across_blocks(self, blocks: int, unit: int, accesses: int) -> tuple[list[Dimension], float, float]:
        """The dimensions and the run of the first blocks, and a factor for those that were not measured."""
        within, run = _in_runs(np.concatenate(self.points[:accesses]), self.width, unit)
        if self.origins is None or blocks == 1:
            return within, run, blocks
        (across, run), known = _in_runs(self.origins[:blocks], run, unit), len(self.origins)
        if blocks <= known:
            return within + across, run, 1
        half, whole = (len(np.unique(self.origins[:count])) for count in (max(known // 2, 1), known))
        return within + across, run, (blocks / known) ** min(log2(whole / half), 1)

    def footprint(self, blocks: int, unit: int, held: int | None = None) -> float:
        accesses = self.window if held == len(self.loops) else len(self.points)
        dimensions, run, factor = self._one_iteration(blocks, unit, accesses)
        dimensions = sorted(dimensions + list(self.loops[held:]))
        return min(covered(dimensions, run, unit, are_measured=True) * factor, -(-self.size // unit) * unit)


def _joined(sample: PtxSample, loops: Iterable[list[PtxAccess]]) -> list[list[PtxAccess]]:
    """Join the accesses of loops that start in different sectors, as the copies of an unrolled nest do.

    Loops that start in the same sectors stay apart, since they are passes over the same data.
    """
    groups: list[tuple[list[PtxAccess], set[int]]] = []
    for accesses in loops:
        sectors = {n for access in accesses for n in (sample.sweeps[access].points // SECTOR).tolist()}
        if not (group := next((group for group in groups if sectors.isdisjoint(group[1])), None)):
            groups.append(group := ([], set()))
        group[0].extend(accesses)
        group[1].update(sectors)
    return [accesses for accesses, _ in groups]


def streams_of(sample: PtxSample) -> dict[Stream, Mapping[str, float]]:
    """The streams of global memory, each with the totals of its accesses' counts."""
    alike: dict[object, dict[object, list[PtxAccess]]] = defaultdict(lambda: defaultdict(list))
    origins = {}
    for access, sweep in sample.sweeps.items():
        origins[access] = found = sample.origins_of(access)
        # Strides that depend on data are only roughly alike.
        strides = tuple(round(4 * log2(stride + 1)) for stride, _ in sweep.loop_strides())
        moves = None if found is None else tuple(found[1 << np.arange(len(found).bit_length() - 1)] != 0)
        alike[access.buffer, sweep.writes, sweep.lane[-1], strides, moves][sweep.loops].append(access)
    groups = [group for by_loop in alike.values() for group in _joined(sample, by_loop.values())]
    names = ("bytes", "sectors", "lines", "requests", "serialized")
    return {
        MeasuredStream(sample, group, origins[group[0]]): {
            name: sum(sample.accesses[access][name] for access in group) for name in names
        }
        for group in groups
    }
