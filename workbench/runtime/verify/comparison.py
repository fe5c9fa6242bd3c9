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
from workbench.runtime.launcher import arrays
from workbench.runtime.launcher.arrays import Array
from workbench.runtime.verify.reference import ReferenceRun
from workbench.runtime.verify.reference.domains import TILE, index_array
from workbench.runtime.verify.reference.error_bounds import distance, finfo, roundoff, working_dtype
from workbench.runtime.verify.reference.storage import TensorValues
from workbench.wording import counted

# An element counts as judged if its tolerance is at most TIGHT times its size, or if the result is within
# CLOSE times its size. The size is its own magnitude, or the typical one if that is larger.
TIGHT, CLOSE = 0.05, 0.001


@dataclass(frozen=True, slots=True)
class Comparison:
    """The outcome of comparing a kernel's results with the expected ones. It is true if they match.

    `counts` has, for each output, how many elements were "compared", and how many of those were:

    - "judged": compared tightly enough for a match to count (see TIGHT). By its expected value, each
      is also "finite" (and perhaps "nonzero"), "infinite" or "nan".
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
        return sum(counts[kind] for counts in self.counts.values())

    def shares(self, kind: str) -> dict[str, float]:
        """For each output, the share of its compared elements that are of this kind."""
        return {name: n[kind] / n["compared"] for name, n in self.counts.items() if n["compared"]}

    @property
    def checked(self) -> int:
        """The number of judged elements, over all outputs."""
        return self.count("judged")

    @property
    def ok(self) -> bool:
        """Whether no element is wrong, and at most half of each output's elements are "unbounded"."""
        return not self.mismatch and max(self.shares("unbounded").values(), default=0) <= 0.5

    @property
    def judged_share(self) -> float:
        """The share of the compared elements that were judged, in the output where that is least."""
        return min(self.shares("judged").values(), default=1)

    @property
    def message(self) -> str:
        if self.mismatch:
            return self.mismatch
        return self.least_judged if self.judged_share < 0.5 else self.matching(self.checked)

    def matching(self, count: int) -> str:
        """The sentence for a match in so many elements."""
        share = f"{count:,} of " if count < self.total else "all " * (count != 1)
        extent = share + counted(self.total, "element")
        return f"matches {self.source} in {extent}: largest error {self.largest_error:.2g}"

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
    """What one output should hold, in all its elements or in those at `tensor.kept`."""

    name: str
    dtype: DType
    shape: tuple[int, ...]
    tensor: TensorValues

    @classmethod
    def around(
        cls, name: str, dtype: DType, narrow: np.ndarray, wide: np.ndarray, involved: Iterable[DType]
    ) -> ExpectedOutput:
        """A user's result as the expected values, where no error bound is known. Integers must be equal.

        `narrow` was computed in the kernel's types and `wide` in float64, and anything between them passes.
        Beyond that, a float may lose about half the digits of the narrowest type that the kernel computes in.
        """
        values, errors = narrow, None
        if dtype.is_float:
            values = wide.real.astype(np.float64)
            coarsest = max(roundoff(other.computed_as) for other in involved if other.is_float)
            with np.errstate(all="ignore"):
                # Each value counts once, or a mask of -1e9 over most elements would hide errors in the rest.
                typical = typical_size(np.unique(values.astype(dtype.computed_as.numpy)))
                size = np.abs(np.nan_to_num(values, posinf=0, neginf=0)) + typical
                spread = np.nan_to_num(distance(narrow.real, values), posinf=0)
            errors = (math.sqrt(coarsest) / 4 + 4 * roundoff(dtype)) * size + np.minimum(spread, TIGHT * size)
            errors += float(finfo(dtype).smallest_subnormal)
        return cls(name, dtype, values.shape, TensorValues(values, errors, list(map(range, values.shape))))

    def kept_part(self, array: Array) -> np.ndarray:
        """The array's elements at the kept indices. Only those are copied from a GPU."""
        kept = self.tensor.kept
        if all(isinstance(indices, range) for indices in kept):
            return arrays.to_numpy(array[(*(slice(span[0], span[-1] + 1) for span in kept), ...)])
        array = arrays.to_numpy(array) if arrays.device_of(array) is None else arrays.to_cupy(array)
        indices = tuple([arrays.like(array, index) for index in np.ix_(*map(index_array, kept))])
        with arrays.on_device_of(array):
            return arrays.to_numpy(array[indices])

    def label(self, place: Sequence[Any]) -> str:
        """An element as text, such as `Y[3, 4]`, from its position among the kept ones."""
        indices = ", ".join(str(kept[at]) for kept, at in zip(self.tensor.kept, place))
        return f"{self.name}[{indices}]" if indices else self.name

    def replaced_by(self, result: np.ndarray, lenient: bool = False) -> ExpectedOutput:
        """A copy that expects a user's result. That result has rounding errors too, so the tolerance grows.

        `lenient` is for test inputs, on which a formula that is right on paper may overflow, leave its domain
        or cancel. Only its finite values then count, to a fixed number of places.
        """
        values, errors = self.kept_part(result), self.tensor.errors
        if self.dtype.is_float:
            values = values.astype(working_dtype(self.dtype))
            size = np.abs(np.nan_to_num(values, posinf=0, neginf=0))
            own = 4 * roundoff(self.dtype) * (size + float(finfo(self.dtype).smallest_normal))
            errors = own if errors is None else own + 4 * errors
            if lenient:
                places = 4 * max(roundoff(self.dtype.computed_as), 1e-10) * typical_size(self.tensor.values)
                is_finite = np.isfinite(values) & np.isfinite(self.tensor.values)
                errors = np.where(is_finite, errors + places, np.inf)
        return replace(self, tensor=TensorValues(values, errors, self.tensor.kept))

    def in_slices(self) -> Iterator[ExpectedOutput]:
        """Parts that are small enough to compare in the processor's cache."""
        values, errors, kept = self.tensor.values, self.tensor.errors, self.tensor.kept
        if values.size <= TILE:
            yield self
            return
        axis = int(np.argmax(values.shape))
        step = max(values.shape[axis] * TILE // values.size, 1)
        for start in range(0, values.shape[axis], step):
            part = slice(start, start + step)
            cut, indices = (*[slice(None)] * axis, part), [*kept[:axis], kept[axis][part], *kept[axis + 1 :]]
            yield replace(
                self, tensor=TensorValues(values[cut], None if errors is None else errors[cut], indices)
            )


@dataclass(frozen=True, slots=True, eq=False)
class Expected:
    """A program's expected outputs for some arguments. It can be compared with any number of results."""

    outputs: tuple[ExpectedOutput, ...]
    source: str = "the reference"

    def compare(self, results: Sequence[Array]) -> Comparison:
        by_name = {}
        for output, result in zip(self.outputs, results, strict=True):
            if tuple(result.shape) != output.shape:
                mismatch = f"{output.name} has shape {tuple(result.shape)} against {output.shape}"
                return Comparison(mismatch, {}, 0, math.inf, math.inf, self.source)
            is_complete = output.tensor.values.shape == output.shape
            by_name[output.name] = arrays.to_numpy(result) if is_complete else result
        return compare((part for output in self.outputs for part in output.in_slices()), by_name, self.source)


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
        if not part.tensor.values.size:
            continue
        actual, wanted = part.kept_part(results[part.name]), part.tensor.values
        tolerance = np.broadcast_to(0.0 if part.tensor.errors is None else part.tensor.errors, wanted.shape)
        compared = np.ones(wanted.shape, bool) if written is None else part.kept_part(written[part.name])
        with np.errstate(all="ignore"):
            gap = distance(actual, wanted)
            if not part.dtype.is_float and wanted.dtype.kind in "iu":  # float64 blurs large integers
                gap = np.maximum(gap, actual != wanted)
            bounded = compared & np.isfinite(tolerance)
            share = np.where(bounded & (gap > 0), gap / tolerance, 0.0)
            judged = compared & _is_judged(actual, wanted, gap, tolerance, part.dtype)
            is_defined = np.isfinite(wanted)
            finite, unbounded = judged & is_defined, compared & ~bounded & ~judged
        masks = {"compared": compared, "judged": judged, "finite": finite, "nonzero": finite & (wanted != 0)}
        masks |= {"unbounded": unbounded, "wrong": share > 1}
        if not is_defined.all():
            masks |= {"infinite": judged & np.isinf(wanted), "nan": judged & np.isnan(wanted)}
            masks["undefined"] = compared & ~is_defined
        if unbounded.any():
            masks["lost"] = unbounded & is_defined & ~np.isfinite(actual)
            if not dispute and (disputed := masks["lost"] | (unbounded & ~is_defined)).any():
                dispute = _difference(part, actual, _first(disputed), source)
        counts[part.name].update({kind: int(np.count_nonzero(mask)) for kind, mask in masks.items()})
        worst, largest = max(worst, share.max()), max(largest, np.where(bounded, gap, 0).max())
        if worst > 1 and not mismatch:
            place, culprit = _first(share > 1), part.name
            mismatch = _difference(part, actual, place, source)
            mismatch += f", with a tolerance of {tolerance[place]:.2g}"
    if mismatch:
        mismatch += f"; {counts[culprit]['wrong']:,} of {counts[culprit]['compared']:,} elements differ"
    total = sum(math.prod(result.shape) for result in results.values())
    return Comparison(mismatch, dict(counts), total, float(largest), float(worst), source, dispute)


def _first(flags: np.ndarray) -> tuple[Any, ...]:
    return np.unravel_index(np.argmax(flags), flags.shape)


def _difference(part: ExpectedOutput, actual: np.ndarray, place: tuple[Any, ...], source: str) -> str:
    ours, theirs = (_number(values[place], part.dtype) for values in (actual, part.tensor.values))
    return f"{part.label(place)} is {ours} against {theirs} from {source}"


def _is_judged(actual: Any, wanted: Any, gap: Any, tolerance: Any, dtype: DType) -> Any:
    """A mask of the elements for which a match counts: the tolerance is tight, or the result is close."""
    size = np.abs(wanted * 1.0)
    if (tight := (tolerance <= TIGHT * size) | (tolerance == 0)).all() and np.isfinite(tolerance).all():
        return tight
    size = np.maximum(np.nan_to_num(size, posinf=0), typical_size(wanted))
    if dtype.is_float:
        gap = np.minimum(gap, distance(actual, convert(wanted, dtype)))  # both may have overflowed
    close = max(CLOSE, 4 * roundoff(dtype)) if dtype.is_float else 0
    return (tolerance <= TIGHT * size) | (gap <= close * size)


def typical_size(values: np.ndarray) -> float:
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
    run = ReferenceRun(graph, args, True, longest_sum)
    run.restrict(at, sample, seed)
    parts = run.outputs().items()
    return Expected(tuple([ExpectedOutput(b.name, b.dtype, run.shapes[b], values) for b, values in parts]))


def expect_in_tiles(
    graph: Graph,
    args: Sequence[Any],
    longest_sum: int | None = None,
    at: Mapping[str, Sequence[Any]] | None = None,
) -> Iterator[ExpectedOutput]:
    """The same as `expect`, a tile at a time, so that no output is held in float64."""
    run = ReferenceRun(graph, args, True, longest_sum)
    run.restrict(at)
    for buffer, values in run.tiles():
        if buffer in graph.outputs:
            yield ExpectedOutput(buffer.name, buffer.dtype, run.shapes[buffer], values)
