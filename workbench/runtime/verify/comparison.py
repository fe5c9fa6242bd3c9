"""Judging a kernel's results, with a tolerance for each element that follows from the computation."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from workbench.frontend.graph import Graph
from workbench.ir import DType, convert
from workbench.runtime import arrays
from workbench.runtime.arrays import Array
from workbench.runtime.verify.floats import FORMATS
from workbench.runtime.verify.reference import evaluate_outputs, output_tiles
from workbench.runtime.verify.reference.domains import TILE, as_array
from workbench.runtime.verify.reference.error_bounds import distance, roundoff, working_dtype
from workbench.runtime.verify.reference.tables import Table

# As shares of an element's size, or of its neighbours' if they are larger. An element is judged if its
# tolerance is within the first, or if the result lies within the second however wide the tolerance is.
TIGHT, CLOSE = 0.05, 0.001


@dataclass(frozen=True, slots=True)
class Comparison:
    """`counts` has, for each output, how many elements were "compared", and how many of those were:

    - "judged": seen to be right. Of these, "finite" and "nonzero" say more than a NaN or a zero does.
      The others are "infinite" or "nan".
    - "unbounded": not judged, as rounding or overflow could give any value there. Of these, the "lost" are
      NaN or infinite where a number is expected.
    - "undefined": expected to be NaN or infinite.
    """

    mismatch: str  # the first element that is wrong, or ""
    counts: Mapping[str, Counter[str]]
    total: int
    largest_error: float
    worst: float  # the largest error as a share of its tolerance
    source: str
    dispute: str = ""  # the first element that is not judged, and is NaN or infinite on one side

    def count(self, kind: str) -> int:
        return sum(each[kind] for each in self.counts.values())

    def shares(self, kind: str) -> dict[str, float]:
        return {name: each[kind] / each["compared"] for name, each in self.counts.items() if each["compared"]}

    @property
    def checked(self) -> int:
        return self.count("judged")

    @property
    def ok(self) -> bool:
        """Whether no element is wrong, and at most half of any output could have held any value."""
        return not self.mismatch and max(self.shares("unbounded").values(), default=0) <= 0.5

    @property
    def judged_share(self) -> float:
        """The share of the compared elements that were judged, in the output where that is least."""
        return min(self.shares("judged").values(), default=1)

    @property
    def message(self) -> str:
        if self.mismatch:
            return self.mismatch
        if self.judged_share < 0.5:
            return self.least_judged
        extent = (
            f"all {self.total:,}" if self.checked == self.total else f"{self.checked:,} of {self.total:,}"
        )
        return f"matches {self.source} in {extent} elements: largest error {self.largest_error:.2g}"

    @property
    def least_judged(self) -> str:
        shares = self.shares("judged")
        counts = self.counts[name := min(shares, key=shares.__getitem__)]
        return f"only {counts['judged']:,} of {counts['compared']:,} elements of {name} could be judged"

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return self.message


@dataclass(frozen=True, slots=True, eq=False)
class ExpectedOutput:
    """What one output should hold, in all its elements or in those that the table keeps."""

    name: str
    dtype: DType
    shape: tuple[int, ...]
    table: Table

    def kept_part(self, array: Array) -> np.ndarray:
        """The elements that the table has. Only they are fetched from a GPU."""
        kept = self.table.kept
        if all(isinstance(each, range) for each in kept):
            return arrays.to_numpy(array[(*(slice(each[0], each[-1] + 1) for each in kept), ...)])
        array = arrays.to_numpy(array) if arrays.device_of(array) is None else arrays.to_cupy(array)
        indices = tuple([arrays.like(array, each) for each in np.ix_(*map(as_array, kept))])
        with arrays.on_device_of(array):
            return arrays.to_numpy(array[indices])

    def label(self, place: Sequence[Any]) -> str:
        indices = ", ".join(str(kept[at]) for kept, at in zip(self.table.kept, place))
        return f"{self.name}[{indices}]" if indices else self.name

    def replaced_by(self, result: np.ndarray, lenient: bool = False) -> ExpectedOutput:
        """Someone else's result in place of the reference. It was rounded too, so the tolerance is wider.

        `lenient` is for inputs that its author did not choose. A formula that is right on paper may then
        overflow, leave its domain or cancel, so only its finite values count, to a fixed number of places.
        """
        values, errors = self.kept_part(result), self.table.errors
        if self.dtype.is_float:
            values = values.astype(working_dtype(self.dtype))
            size = np.abs(np.nan_to_num(values, posinf=0, neginf=0))
            own = 4 * roundoff(self.dtype) * (size + FORMATS[self.dtype].smallest_normal)
            errors = own if errors is None else own + 4 * errors
            if lenient:
                places = 4 * max(roundoff(self.dtype.computed_as), 1e-10) * _typical(self.table.values)
                is_finite = np.isfinite(values) & np.isfinite(self.table.values)
                errors = np.where(is_finite, errors + places, np.inf)
        return replace(self, table=Table(values, errors, self.table.kept))

    def in_slices(self) -> Iterator[ExpectedOutput]:
        """Parts that are small enough to compare in the processor's cache."""
        values, errors, kept = self.table.values, self.table.errors, self.table.kept
        if values.size <= TILE:
            yield self
            return
        axis = int(np.argmax(values.shape))
        step = max(values.shape[axis] * TILE // values.size, 1)
        for start in range(0, values.shape[axis], step):
            cut = tuple(
                [slice(start, start + step) if n == axis else slice(None) for n in range(values.ndim)]
            )
            indices = [each[part] for each, part in zip(kept, cut)]
            yield replace(self, table=Table(values[cut], None if errors is None else errors[cut], indices))


@dataclass(frozen=True, slots=True, eq=False)
class Expected:
    """What a program should give for some arguments. Work it out once, and compare any number of results."""

    outputs: tuple[ExpectedOutput, ...]

    def compare(self, results: Sequence[Array]) -> Comparison:
        by_name = {}
        for output, result in zip(self.outputs, results, strict=True):
            if tuple(result.shape) != output.shape:
                mismatch = f"{output.name} has shape {tuple(result.shape)} against {output.shape}"
                return Comparison(mismatch, {}, 0, math.inf, math.inf, "the reference")
            by_name[output.name] = (
                arrays.to_numpy(result) if output.table.values.shape == output.shape else result
            )
        return compare((part for output in self.outputs for part in output.in_slices()), by_name)


def compare(
    parts: Iterable[ExpectedOutput],
    results: Mapping[str, Array],
    source: str = "the reference",
    written: Mapping[str, np.ndarray] | None = None,
) -> Comparison:
    """Compare the results, by output, with each part. With `written`, only the elements that it marks."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    largest = worst = 0.0
    mismatch = culprit = dispute = ""
    for part in parts:
        if not part.table.values.size:
            continue
        actual, wanted = part.kept_part(results[part.name]), part.table.values
        tolerance = np.broadcast_to(0.0 if part.table.errors is None else part.table.errors, wanted.shape)
        compared = (
            np.broadcast_to(True, wanted.shape) if written is None else part.kept_part(written[part.name])
        )
        with np.errstate(all="ignore"):
            gap = distance(actual, wanted)
            if not part.dtype.is_float and wanted.dtype.kind in "iu":  # float64 blurs large integers
                gap = np.maximum(gap, actual != wanted)
            bounded = compared & np.isfinite(tolerance)
            share = np.where(bounded & (gap > 0), gap / tolerance, 0.0)
            judged = compared & _is_judged(actual, wanted, gap, tolerance, part.dtype)
            is_defined = np.isfinite(wanted)
            finite, unbounded = judged & is_defined, compared & ~bounded & ~judged
        found = {"compared": compared, "judged": judged, "finite": finite, "nonzero": finite & (wanted != 0)}
        found |= {"unbounded": unbounded, "wrong": share > 1}
        if not is_defined.all():
            found |= {"infinite": judged & np.isinf(wanted), "nan": judged & np.isnan(wanted)}
            found["undefined"] = compared & ~is_defined
        if unbounded.any():
            found["lost"] = unbounded & is_defined & ~np.isfinite(actual)
            if not dispute and (disputed := found["lost"] | (unbounded & ~is_defined)).any():
                dispute = _difference(part, actual, _first(disputed), source)
        counts[part.name].update({kind: int(np.count_nonzero(flags)) for kind, flags in found.items()})
        worst, largest = max(worst, share.max()), max(largest, np.where(bounded, gap, 0).max())
        if worst > 1 and not mismatch:
            place, culprit = _first(share > 1), part.name
            mismatch = (
                f"{_difference(part, actual, place, source)}, with a tolerance of {tolerance[place]:.2g}"
            )
    if mismatch:
        mismatch += f"; {counts[culprit]['wrong']:,} of {counts[culprit]['compared']:,} elements differ"
    total = sum(math.prod(result.shape) for result in results.values())
    return Comparison(mismatch, dict(counts), total, float(largest), float(worst), source, dispute)


def _first(flags: np.ndarray) -> tuple[Any, ...]:
    return np.unravel_index(np.argmax(flags), flags.shape)


def _difference(part: ExpectedOutput, actual: np.ndarray, place: tuple[Any, ...], source: str) -> str:
    ours, theirs = (_number(values[place], part.dtype) for values in (actual, part.table.values))
    return f"{part.label(place)} is {ours} against {theirs} from {source}"


def _is_judged(actual: Any, wanted: Any, gap: Any, tolerance: Any, dtype: DType) -> Any:
    """The tolerance is a worst case. Where it would let nearly anything pass, the result must be close."""
    size = np.abs(wanted * 1.0)
    if (tight := (tolerance <= TIGHT * size) | (tolerance == 0)).all() and np.isfinite(tolerance).all():
        return tight
    size = np.maximum(np.nan_to_num(size, posinf=0), _typical(wanted))
    if dtype.is_float:
        gap = np.minimum(gap, distance(actual, convert(wanted, dtype)))  # both may have overflowed
    close = max(CLOSE, 4 * roundoff(dtype)) if dtype.is_float else 0
    return (tolerance <= TIGHT * size) | (gap <= close * size)


def _typical(values: np.ndarray) -> float:
    """The median magnitude of the finite values that are not 0."""
    some = np.abs(values.ravel()[:: values.size // 1024 | 1] * 1.0)
    some = some[np.isfinite(some) & (some > 0)]
    return float(np.median(some)) if some.size else 0.0


def _number(value: Any, dtype: DType) -> str:
    return f"{float(value):.{17 if dtype.itemsize == 8 else 9}g}" if dtype.is_float else str(value)


def expect(
    graph: Graph,
    args: Sequence[Any],
    sample: int | None = None,
    seed: int = 0,
    longest_sum: int | None = None,
    at: Mapping[str, Sequence[Any]] | None = None,
) -> Expected:
    """The reference, and for each element how far the result of any legal schedule can be from it.

    With `sample`, only about that many elements of each output are worked out. `at` picks them instead: by
    output, indices for each dimension. `longest_sum` narrows the tolerance to schedules that never make more
    additions than that in a row.
    """
    found = zip(graph.outputs, evaluate_outputs(graph, args, True, sample, seed, longest_sum, at))
    return Expected(tuple([ExpectedOutput(output.name, output.dtype, *parts) for output, parts in found]))


def expect_in_tiles(
    graph: Graph,
    args: Sequence[Any],
    longest_sum: int | None = None,
    at: Mapping[str, Sequence[Any]] | None = None,
) -> Iterator[ExpectedOutput]:
    """The same as `expect`, a tile at a time, so that no output is held in float64."""
    for output, shape, table in output_tiles(graph, args, longest_sum, at):
        yield ExpectedOutput(output.name, output.dtype, shape, table)
