"""How much distinct memory a block, a wave or a launch touches, from the strides of its accesses.

Samples cannot say how often data is used again, and that decides what the caches catch.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import filterfalse, pairwise
from math import prod
from typing import Any

from workbench import ir
from workbench.ir import ONE, Expr, Scope, Var
from workbench.sim.launch import Launch, Site
from workbench.sim.profiler.unrolling import is_unrolled
from workbench.sim.ranges import Range, Ranges, range_of
from workbench.targets import BLOCK_AXES

Dimension = tuple[float, float]  # a stride, and a number of places that far apart
SiteAccess = tuple[Site, ir.Access]  # one load or store, at one place in a launch


class Stream(ABC):
    """Accesses to one array of `size` bytes that sweep it together. The cache model asks only this."""

    buffer: Hashable
    size: int
    writes: bool
    accesses: Sequence[Any]
    trips: Sequence[float]  # of the loops around them that are not unrolled, the outermost first

    @abstractmethod
    def footprint(self, blocks: int, unit: int, held: int | None = None) -> float:
        """The bytes, in lines of `unit`, that the first `blocks` touch.

        With `held`, it is those of one iteration of so many of the outermost loops.
        """


def covered(dimensions: Iterable[Dimension], run: float, unit: int, are_measured: bool = False) -> float:
    """The bytes, in lines of `unit`, of a contiguous run that is repeated along some dimensions.

    If they `are_measured`, rows that overlap count once, as the halos of tiles should. Dimensions that come
    from ranges overlap also where a guard keeps them apart.
    """
    # From the smallest stride up, a dimension lengthens the contiguous run, or else repeats it.
    runs, pitch, rows = 1.0, 0.0, 1.0  # the last dimension that repeats it has `rows` places, `pitch` apart
    for stride, count in dimensions:
        if stride <= max(run, unit):
            run += stride * (count - 1)
        elif are_measured and stride < pitch * rows and stride % pitch == 0:
            rows += stride / pitch * (count - 1)
        else:
            runs, pitch, rows = runs * rows, stride, count
    return runs * rows * -(-run // unit) * unit


class AffineStream(Stream):
    """Accesses to one buffer whose offsets differ only by constants, such as a stencil's."""

    buffer: ir.Buffer

    def __init__(self, launch: Launch, accesses: list[SiteAccess]) -> None:
        self.launch, self.accesses = launch, accesses
        self.site, access = accesses[0]
        self.buffer, self.writes = access.element.buffer, access.writes
        self.terms = {atom: n for atom, n in self.site.terms(access.element).items() if atom is not ONE}
        self.lanes, self.size = access.lanes, launch.size(self.buffer) * self.buffer.dtype.itemsize
        self.shifts = {site.terms(access.element).get(ONE, 0) for site, access in accesses}
        self.loops = list(filterfalse(is_unrolled, self.site.loops))
        self.trips = [loop.trips for loop in self.loops]

    def footprint(self, blocks: int, unit: int, held: int | None = None) -> float:
        ranges: dict[Var | str, Range] = dict(self.site.ranges)
        for axis, extent in zip(BLOCK_AXES, self.launch.grid):
            ranges[axis] = 0, min(blocks, extent) - 1
            blocks = -(-blocks // extent)
        for loop in self.loops[: held or 0]:
            if loop.loop_variable is not None:
                ranges[loop.loop_variable] = (ranges[loop.loop_variable][0],) * 2
        dimensions = [_dimension(atom, abs(n), ranges) for atom, n in self.terms.items()]
        shifts = self.shifts
        if isinstance(copy := self.site.statement, ir.TensorCopy):  # each access is a whole box
            tensor = self.launch.tensor_map(copy)
            dimensions += [
                (stride // tensor.itemsize, n) for stride, n in zip(tensor.strides, tensor.box[1:])
            ]
            gaps = [later - earlier for earlier, later in pairwise(sorted(shifts))]
            dimensions, shifts = [*dimensions, (min(gaps, default=0), len(shifts))], {0}  # side by side
        dimensions.sort()
        itemsize = self.buffer.dtype.itemsize
        # The constant shifts widen the dimensions, as a stencil's halo does.
        spread: float = max(shifts) - min(shifts)
        widened = []
        for stride, count in reversed(dimensions):
            extra = (spread + stride // 4) // stride if count > 1 else 0
            widened.append((stride, count + min(extra, (len(shifts) - 1) * count)))
            spread = max(spread - extra * stride, 0)
        run = self.lanes + min(spread, (len(shifts) - 1) * max(unit // itemsize, self.lanes))
        in_bytes = [(stride * itemsize, count) for stride, count in reversed(widened)]
        return min(covered(in_bytes, run * itemsize, unit), -(-self.size // unit) * unit)


def _dimension(atom: Expr, stride: int, ranges: Ranges) -> Dimension:
    """The stride and the number of distinct values of one term, `stride * atom`, of an affine offset."""
    low, high = range_of(atom, ranges)
    spans = (range_of(var, ranges) for var in atom.variables)
    count = prod(last - first + 1 for first, last in spans)
    if staged := [buffer for buffer in atom.buffers if buffer.scope is not Scope.GLOBAL]:
        # An index read from shared or local memory differs between blocks, though no variable shows it.
        cells = max(prod(buffer.static_shape or ()) for buffer in staged)
        count = max(count, cells * prod(ranges[axis][1] + 1 for axis in BLOCK_AXES))
    count = min(high - low + 1, count)
    return stride * max((high - low + 1) // count, 1), count


def streams_of(launch: Launch, accesses: Iterable[SiteAccess]) -> list[AffineStream]:
    grouped: dict[object, list[SiteAccess]] = defaultdict(list)
    for site, access in accesses:
        terms = frozenset((atom, n) for atom, n in site.terms(access.element).items() if atom is not ONE)
        grouped[access.element.buffer, access.writes, access.lanes, terms].append((site, access))
    return [AffineStream(launch, group) for group in grouped.values()]


def swept_streams(launch: Launch) -> Iterator[AffineStream]:
    """The streams of global memory that likely cover their footprint: stores, and loads that loops repeat."""
    accesses = ((site, access) for site in launch.sites for access in site.accesses)
    for stream in streams_of(launch, ((s, a) for s, a in accesses if a.element.buffer.scope is Scope.GLOBAL)):
        if any(loop.has_bounds_from_data for loop in stream.site.loops):
            continue  # such a loop may make none of its trips
        itemsize = stream.buffer.dtype.itemsize
        runs = launch.blocks * launch.threads * prod(loop.trips for loop in stream.site.loops)
        if stream.writes or runs * stream.lanes * itemsize > 2 * stream.footprint(launch.blocks, itemsize):
            yield stream
