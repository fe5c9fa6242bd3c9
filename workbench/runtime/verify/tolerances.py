"""How far a right kernel's floats may be from those of a NumPy function, of which nothing else is known.

A rounding error is relative to the terms that were added, not to their sum. The size of each element's terms
is measured: the function is run again with its inputs changed by a small random share.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from workbench import ir
from workbench.runtime.verify.comparison import TIGHT, typical_size
from workbench.runtime.verify.reference.error_bounds import distance, finfo, is_whole, roundoff

Change = Callable[[np.ndarray], np.ndarray]  # of a float input
Rerun = Callable[[Change], Mapping[str, np.ndarray] | None]  # the function's results, or None if it refuses
_SHORT_FORMULA = 64  # roundings that any result may lose, as in a few calls of the maths library
_NEAR_ZERO = 32  # roundings of a typical result, which one that cancels against a constant may lose
_NUDGE, _DRAWS = 2**-8, 4  # a larger nudge would leave the linear range, and a smaller magnify steps
_MOST_DRIFT = 0.01
_WHOLE = 8  # roundings that whole results may lose, as in `powf(2, n)`
_NARROW_ROUNDOFF = {"tf32": 2**-11, "float16": 2**-11, "bfloat16": 2**-8}
_MOST_NARROW = 0.05  # a wider tolerance would hide too many mistakes


@dataclass(frozen=True)
class NarrowArithmetic:
    """The names of the types narrower than float32 that a kernel rounds to on its way to the results."""

    multiplied: frozenset[str] = frozenset()  # by tensor cores, with sums in float32
    computed: frozenset[str] = frozenset()
    summed: frozenset[str] = frozenset()  # over a loop, by atomics, or by tensor cores

    def roundings(self, stored: set[str]) -> frozenset[str]:
        """For arrays of the `stored` types. An operand stored in its own type is not rounded again."""
        return self.computed | self.summed | (self.multiplied - stored)

    def relative_error(self, stored: set[str], terms: int) -> float:
        """For arrays of which the largest has `terms` elements."""
        errors = [4 * _NARROW_ROUNDOFF[name] for name in self.roundings(stored)]
        # A sum along one side of a square matrix errs by the root of its length.
        errors += [(4 + 3 * terms**0.25) * _NARROW_ROUNDOFF[name] for name in self.summed]
        return min(max(errors, default=0), _MOST_NARROW)


NO_NARROW_ARITHMETIC = NarrowArithmetic()


@dataclass(eq=False)
class Tolerances:
    """The tolerances of one call's results. `rtol` and `atol` replace the relative and the absolute part."""

    results: Mapping[str, np.ndarray]  # the function's, in the kernel's own types
    changed: Mapping[str, np.ndarray]  # the elements that it wrote, as far as they show it
    rerun: Rerun
    rtol: float | None = None
    atol: float | None = None
    narrow: NarrowArithmetic = NO_NARROW_ARITHMETIC

    def quick(self, name: str) -> np.ndarray:
        """A lower bound on `full`, which needs no further run of the function."""
        return np.minimum(self._basic(name), self._whole_number_limit(name, self.results))

    def full(self, name: str) -> np.ndarray:
        if self.atol is not None:
            return self._basic(name)
        values, relative = self.results[name], self._relative(name)
        terms, typical = self._terms(name), _typical_result(values[self.changed[name]])
        absolute = relative * terms
        if self._wide is not None:  # the function's own rounding error
            own = distance(values, self._wide[name])
            absolute += np.where(own <= TIGHT * (_magnitudes(values) + terms + typical), own, 0)
        if not self._scales_with_inputs(name):  # it has constants, which no nudge reaches
            unit = self._unit(name)
            near_zero = _NEAR_ZERO * unit + 4 * self._storing(name)
            absolute += typical * np.where(terms > 0, near_zero, max(near_zero, math.sqrt(unit) / 4))
        absolute *= 1 if self.rtol is None else min(self.rtol / relative, 1)
        limit = self._whole_number_limit(name, self._wide or self.results, terms)
        return np.minimum(self._basic(name) + absolute, limit)

    def _basic(self, name: str) -> np.ndarray:
        relative = self._relative(name) if self.rtol is None else self.rtol
        smallest = float(finfo(self._dtype(name)).smallest_subnormal) if self.atol is None else self.atol
        return relative * _magnitudes(self.results[name]) + smallest

    def _whole_number_limit(
        self, name: str, results: Mapping[str, np.ndarray], terms: np.ndarray | float = 0
    ) -> np.ndarray | float:
        """The most that whole results may be off. They add exactly while the type holds every one."""
        sizes, unit = _magnitudes(results[name]), self._unit(name)
        is_given = self.rtol is not None or self.atol is not None
        if is_given or self.widened_for or not is_whole(sizes[self.changed[name]]):
            return math.inf
        reach = sizes + terms
        limit = np.maximum(_WHOLE * (unit + self._storing(name)) * reach, 0.5)
        return np.where(reach * unit <= 1, limit, math.inf)

    def largest_result(self, name: str) -> float:
        return float(_magnitudes(self.results[name][self.changed[name]]).max(initial=0))

    def largest_error(self, name: str, values: np.ndarray) -> float:
        with np.errstate(all="ignore"):
            return float(_magnitudes(distance(values, self.results[name])).max(initial=0))

    @property
    def widened_for(self) -> frozenset[str]:
        """The narrow types whose rounding the tolerances allow for."""
        return self.narrow.roundings(self._stored) if self.rtol is None else frozenset()

    @property
    def _stored(self) -> set[str]:
        return {array.dtype.name for array in self.results.values()}

    def _dtype(self, name: str) -> ir.DType:
        return ir.as_dtype(self.results[name].dtype)

    def _unit(self, name: str) -> float:
        """The rounding error of the narrowest type that the kernel may compute in."""
        dtypes = map(self._dtype, self.results)
        return max(roundoff(dtype.computed_as) for dtype in dtypes if dtype.is_float)

    def _storing(self, name: str) -> float:
        """The further rounding error of a result that is stored in 16 bits."""
        return roundoff(dtype) if (dtype := self._dtype(name)).itemsize == 2 else 0

    def _relative(self, name: str) -> float:
        """The error of a sum of as many terms as the largest array has, added one after another."""
        unit, terms = self._unit(name), max(array.size for array in self.results.values())
        # In a very long sum, small terms are lost more often than they are rounded up.
        drift = min((unit * terms / max(self.results[name].size, 1)) ** 2 / 4, _MOST_DRIFT)
        narrow = self.narrow.relative_error(self._stored, terms)
        return unit * (_SHORT_FORMULA + math.sqrt(2 * terms)) + drift + max(4 * self._storing(name), narrow)

    @cached_property
    def _wide(self) -> Mapping[str, np.ndarray] | None:
        return self.rerun(_in_double_precision)

    def _scaled(self, factors: Callable[[tuple[int, ...]], np.ndarray]) -> Mapping[str, np.ndarray] | None:
        """The results for inputs times `factors(shape)`, in float64 if the function takes that."""

        def change(array: np.ndarray) -> np.ndarray:
            scaled = _in_double_precision(array) * factors(array.shape)
            return scaled.astype(array.dtype) if self._wide is None else scaled

        return self.rerun(change)

    @cached_property
    def _nudged(self) -> list[Mapping[str, np.ndarray]]:
        random = np.random.default_rng(0)
        runs = [
            self._scaled(lambda shape: 1 + _NUDGE * random.uniform(-1.5, 1.5, shape)) for _ in range(_DRAWS)
        ]
        return [run for run in runs if run is not None]

    @cached_property
    def _doubled(self) -> Mapping[str, np.ndarray] | None:
        return self._scaled(lambda shape: np.full(shape, 2.0))

    def _terms(self, name: str) -> np.ndarray:
        """For each element, about the root of the sum of its terms' squares."""
        base = (self._wide or self.results)[name]
        moves = [_magnitudes(distance(run[name], base)) / _NUDGE for run in self._nudged]
        return np.max(moves, axis=0) if moves else np.full(base.shape, typical_size(base))

    def _scales_with_inputs(self, name: str) -> bool:
        """Whether doubled inputs multiply each result by a power of two, as they do a sum of products."""
        if self._doubled is None:
            return False
        base, doubled = (
            np.asarray(run[name], np.float64) for run in (self._wide or self.results, self._doubled)
        )
        counts = self.changed[name] & np.isfinite(base) & np.isfinite(doubled) & (base != 0)
        powers = np.log2(doubled[counts] / base[counts])
        return bool(powers.size and powers[0] and np.allclose(powers, np.rint(powers[0]), 0, 1e-6))


def _typical_result(values: np.ndarray) -> float:
    """The commonest value is left out, or a mask of -1e9 over most elements would hide errors in the rest."""
    distinct, counts = np.unique(values, return_counts=True)
    others = values[values != distinct[counts.argmax()]] if distinct.size else values
    return typical_size(others) or typical_size(values)


def _in_double_precision(array: np.ndarray) -> np.ndarray:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def _magnitudes(values: np.ndarray) -> np.ndarray:
    sizes = np.abs(np.asarray(values, np.float64))
    return np.where(sizes < np.inf, sizes, 0)
