"""Reductions, tile by tile, with error bounds that hold for every order of the terms."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench import ir
from workbench.runtime.verify.reference import error_bounds as bounds
from workbench.runtime.verify.reference.domains import TILE, Domain, shape, tiles, values_of
from workbench.runtime.verify.reference.error_bounds import Estimate, finfo, unbounded_where, working_dtype
from workbench.runtime.verify.reference.softmaxes import is_wild

Place = tuple[slice, ...]
_MAX_FACTORS, _MAX_EINSUM_AXES = 8, 26  # einsum plans slowly for more, and has only so many labels


class Total:
    """A running reduction by one ufunc, with an accumulator for each value of the free variables."""

    def __init__(self, reduction: Reduction, merge: np.ufunc, start: Any, dtype: Any = np.float64) -> None:
        self.merge, self.cells = merge, np.full(shape(reduction.free), start, dtype)

    def add(self, place: Place, tile: Domain, terms: Any) -> None:
        """Reduce a tile's terms into the accumulators. `place` is the tile's slices of the whole domain."""
        axes = tuple(range(self.cells.ndim, len(tile)))
        partial = self.merge.reduce(np.broadcast_to(terms, shape(tile)), axes, self.cells.dtype)
        self.add_partial(place, partial)

    def add_partial(self, place: Place, partial: Any) -> None:
        part: Any = (*place[: self.cells.ndim], ...)
        cells = self.cells[part]
        self.merge(cells, partial, out=cells)


@dataclass
class Reduction:
    """Computes one Reduce node, with its error bound, at given values of its free variables."""

    node: ir.Reduce
    free: Domain
    axes: Domain
    evaluate: Callable[[ir.Expr, Domain], Estimate]
    bounded: bool  # whether error bounds are wanted
    longest_sum: int | None  # the most additions that the kernel makes in a row, if that is known
    weights: Sequence[ir.Expr] = ()  # the other factors of a sum of exponentials

    def __post_init__(self) -> None:
        self.domain, self.length = self.free | self.axes, math.prod(shape(self.axes))
        self.dtype = self.node.value.dtype
        self.rounds = self.bounded and self.dtype.is_float
        self._faults: Total | None = None

    def result(self) -> Estimate:
        methods = {"sum": self._sum, "prod": self._product, "max": self._extreme, "min": self._extreme}
        value, error = methods[self.node.reducer.name.removeprefix("arg")]()
        fault = None if self._faults is None else self._faults.cells
        return Estimate(value, error if np.any(error) else None, fault)

    def _evaluate(self, expr: ir.Expr, place: Place, tile: Domain) -> Estimate:
        """Evaluate over one tile, and record any index that is out of range."""
        term = self.evaluate(expr, tile)
        if term.fault is not None:
            self._faults = self._faults or Total(self, np.maximum, 0, np.int64)
            self._faults.add(place, tile, term.fault)
        return term

    def _terms(self) -> Iterator[tuple[Place, Domain, Estimate]]:
        for place, tile in tiles(self.domain):
            yield place, tile, self._evaluate(self.node.value, place, tile)

    def _sum(self) -> tuple[Any, Any]:
        """The sum and its error: the terms' own, plus a rounding of the largest partial sum per addition."""
        total = Total(self, np.add, 0, working_dtype(self.node.dtype))
        magnitude, inherited, infinite = (Total(self, np.add, 0) for _ in range(3))
        if factors := self._factors():
            whole = self._contract(factors, total, magnitude, inherited)
        else:
            whole = True
            for place, tile, term in self._terms():
                total.add(place, tile, term.value)
                if term.error is not None:
                    inherited.add(place, tile, term.error)
                if self.rounds:
                    magnitude.add(place, tile, np.abs(term.value))
                    whole = whole and term.error is None and bounds.is_whole(term.value)
                    if self._has_scale:  # moved out of the sum, an infinite one gives infinity and not NaN
                        infinite.add(place, tile, np.isinf(term.value))
        if not self.rounds:
            return total.cells, inherited.cells
        inherited.cells[(infinite.cells > 0) & np.isnan(total.cells)] = np.inf
        for weight in self.weights:
            self._leave_open(weight, inherited)
        # No partial sum passes the sum of the positive terms, nor that of the negative ones.
        peak = (magnitude.cells + np.abs(total.cells)) / 2 + inherited.cells
        if whole and bounds.holds_whole_numbers(self.dtype, peak):
            return total.cells, None
        unit = bounds.roundoff(self.dtype)
        if any(node.dtype.itemsize == 2 for node in ir.postorder(self.node.value)):
            unit *= 2  # tensor cores truncate where other arithmetic rounds
        chain = self.length
        if self.longest_sum is not None and self.dtype is not ir.FLOAT64:
            chain = min(chain, self.longest_sum)
        error = inherited.cells + peak * math.expm1(min((chain + 2 * len(factors)) * unit, 100))
        error += np.sign(peak) * self.length * float(finfo(self.dtype).smallest_normal)
        return total.cells, bounds.with_overflow(
            total.cells, inherited.cells, error, peak + error, self.dtype
        )

    def _leave_open(self, weight: ir.Expr, inherited: Total) -> None:
        """Give no bound to the sums in which an online softmax may treat this factor otherwise."""
        own = self.domain.keys() & weight.variables
        for place, tile in tiles(self.domain, [self.free, own]):
            wild = is_wild(self.evaluate(weight, tile).value, self.length, self.dtype)
            if wild.any():
                wild = np.reshape(wild, wild.shape or (1,) * len(tile))
                reduced = tuple(range(len(self.free), len(tile)))
                inherited.add_partial(place, unbounded_where(wild.any(reduced)))

    @property
    def _has_scale(self) -> bool:
        """Whether each term is multiplied or divided by a value that is the same for all of them."""
        term = self.node.value
        is_product = isinstance(term, ir.Apply) and term.op in ("mul", "div")
        return is_product and any(part.variables.isdisjoint(self.node.axes) for part in term.operands)

    def _factors(self) -> list[ir.Expr]:
        """The term's factors if the sum is a contraction that einsum can do, as in a matmul. Else empty."""
        factors, pending = list[ir.Expr](), [self.node.value]
        while pending and len(factors) + len(pending) <= _MAX_FACTORS:
            part = pending.pop()
            if isinstance(part, ir.Apply) and part.op == "mul" and part.variables >= self.domain.keys():
                pending += part.args
            else:
                factors.append(part)
        suits_blas = self.dtype.is_float and len(self.domain) <= _MAX_EINSUM_AXES and not pending
        # Only a product of two is free of overflow in a partial product that the bound cannot see.
        suits_blas = suits_blas and len(factors) > 1 and (len(factors) == 2 or not self.rounds)
        # einsum would sum a factor by itself first, and inf * (2 - 1) is not inf * 2 - inf * 1.
        suits_blas = suits_blas and all(sum(k in f.variables for f in factors) > 1 for k in self.node.axes)
        return factors if suits_blas and not any(f.variables >= self.domain.keys() for f in factors) else []

    def _contract(self, factors: list[ir.Expr], total: Total, magnitude: Total, inherited: Total) -> bool:
        """Sum the products with BLAS. It returns whether all the factors were exact whole numbers."""
        labels = [[n for n, var in enumerate(self.domain) if var in factor.variables] for factor in factors]

        def contracted(tile: Domain, parts: list[Any]) -> Any:
            operands: list[Any] = []
            for part, own in zip(parts, labels):
                spread = [length if n in own else 1 for n, length in enumerate(shape(tile))]
                operands += [np.broadcast_to(part, spread).reshape([spread[n] for n in own]), own]
            return np.einsum(*operands, list(range(len(self.free))), optimize=True)

        whole = True
        for place, tile in tiles(self.domain, [self.free, *(f.variables for f in factors)], 4 * TILE):
            parts = [self._evaluate(factor, place, tile) for factor in factors]
            total.add_partial(place, contracted(tile, [x.value for x in parts]))
            if self.rounds:
                (a, b), sizes = parts, [np.abs(x.value) for x in parts]
                magnitude.add_partial(place, contracted(tile, sizes))
                if a.error is not None:
                    inherited.add_partial(place, contracted(tile, [a.error, sizes[1]]))
                if b.error is not None:
                    inherited.add_partial(place, contracted(tile, [sizes[0] + a.radius, b.error]))
                whole = whole and all(x.error is None and bounds.is_whole(x.value) for x in parts)
        return whole

    def _product(self) -> tuple[Any, Any]:
        """The product and its error, which is unbounded if some order of the factors overflows."""
        total = Total(self, np.multiply, 1, working_dtype(self.node.dtype))
        upper, peak, trough = (Total(self, np.multiply, 1) for _ in range(3))
        inherited, whole = Total(self, np.add, 0), True
        for place, tile, term in self._terms():
            total.add(place, tile, term.value)
            if term.error is not None:
                inherited.add(place, tile, term.error)
            if self.rounds:
                size = np.abs(term.value) + term.radius
                upper.add(place, tile, size)
                peak.add(place, tile, np.maximum(size, 1))  # the largest partial product, in any order
                trough.add(place, tile, np.where(size > 0, np.minimum(size, 1), 1))
                whole = whole and term.error is None and bounds.is_whole(term.value)
        if not self.rounds:
            return total.cells, unbounded_where(inherited.cells > 0)
        if whole and bounds.holds_whole_numbers(self.dtype, peak.cells):
            return total.cells, None
        tiny, largest = float(finfo(self.dtype).smallest_normal), float(finfo(self.dtype).max)
        growth = math.exp(min((self.length + 2) * bounds.roundoff(self.dtype), 100))
        error = upper.cells * growth - np.abs(total.cells)
        error += np.where(trough.cells < 2 * tiny, self.length * tiny * peak.cells, 0)
        return total.cells, unbounded_where(~(peak.cells <= largest / 2), error)

    def _extreme(self) -> tuple[Any, Any]:
        """The maximum or minimum, or its position, and how far the terms' errors can move it."""
        reducer = self.node.reducer
        merge = np.maximum if reducer.name.endswith("max") else np.minimum
        start = self.dtype.lowest if reducer.name.endswith("max") else self.dtype.highest
        best = Total(self, merge, start, working_dtype(self.dtype))
        low, high = Total(self, merge, start), Total(self, merge, start)
        widest = Total(self, np.maximum, 0)
        for place, tile, term in self._terms():
            best.add(place, tile, term.value)
            if term.error is not None:
                widest.add(place, tile, term.error)
                low.add(place, tile, term.value - term.error)
                high.add(place, tile, term.value + term.error)
            elif self.bounded:
                for bound in (low, high):
                    bound.add(place, tile, term.value)
        spread = np.fmax(np.fmax(high.cells - best.cells, best.cells - low.cells), 0)
        error = np.where(widest.cells > 0, unbounded_where(np.isinf(widest.cells), spread), 0.0)
        return self._locate(best.cells, error, widest.cells > 0) if reducer.locates else (best.cells, error)

    def _locate(self, best: np.ndarray, error: np.ndarray, doubtful: np.ndarray) -> tuple[Any, Any]:
        """The best value's first position, and how far off it may be where terms have errors (`doubtful`)."""
        first, earliest = (Total(self, np.minimum, self.length, np.int64) for _ in range(2))
        latest = Total(self, np.maximum, 0, np.int64)
        for place, tile, term in self._terms():
            at: Any = (*place[: best.ndim], ...) + (np.newaxis,) * len(self.node.axes)
            position: Any = 0
            for axis, indices in self.axes.items():
                position = position * len(indices) + values_of(axis, tile) - indices[0]
            wins = (term.value == best[at]) | (term.value != term.value)  # as in NumPy, the first NaN wins
            first.add(place, tile, np.where(wins, position, self.length))
            if doubtful.any():
                close = wins | (np.abs(term.value * 1.0 - best[at]) <= error[at] + term.radius)
                earliest.add(place, tile, np.where(close, position, self.length))
                latest.add(place, tile, np.where(close, position, 0))
        reach = np.maximum(first.cells - earliest.cells, latest.cells - first.cells)
        return first.cells.astype(self.node.dtype.numpy), unbounded_where(np.isinf(error), reach * doubtful)
