"""The reference's storage: the values of inputs and of computed tensors, and reading from them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from workbench import ir
from workbench.runtime.verify.reference.domains import Domain, Indices, values_of
from workbench.runtime.verify.reference.error_bounds import Estimate, merge_present, unbounded_where
from workbench.sim.ranges import Terms, terms_of


def affine_terms(index: ir.Expr, scalars: Mapping[str, Any]) -> Terms | None:
    """The index as a constant plus multiples of loop variables, or None if it is not of that form."""
    if index.buffers or any(var.dtype is not ir.INDEX for var in index.variables):
        return None
    known = {var: int(scalars[var.name]) for var in index.variables if var.role is not ir.Role.LOOP}
    terms = terms_of(ir.substitute(index, known))
    return terms if all(atom is ir.ONE or isinstance(atom, ir.Var) for atom in terms) else None


@dataclass(slots=True)
class TensorValues:
    """A tensor's values and error bounds, at the cross product of the indices in `kept`."""

    values: np.ndarray
    errors: np.ndarray | None
    kept: Sequence[Indices]

    def write(self, place: tuple[slice, ...], part: TensorValues) -> None:
        self.values[place] = part.values
        if part.errors is not None:
            if self.errors is None:
                self.errors = np.zeros(self.values.shape)
            self.errors[place] = part.errors

    def read_affine(self, indices: Sequence[Terms], domain: Domain) -> Estimate:
        """Read at affine indices: as a strided view, which costs no copy, if they stay inside the tensor."""
        used = {var: values for var, values in domain.items() if any(var in index for index in indices)}
        if all(isinstance(at, range) for at in (*self.kept, *used.values())) and all(used.values()):
            spans = [_span(index, used) for index in indices]
            placed = list(zip(spans, self.kept))
            if all(len(kept) and kept[0] <= low and high <= kept[-1] for (_, low, high), kept in placed):
                firsts = (first - kept[0] for (first, _, _), kept in placed)
                start: Any = (*(slice(first, None) for first in firsts), ...)
                shape = [len(used[var]) if var in used else 1 for var in domain]

                def view(array: np.ndarray) -> np.ndarray:
                    steps = list(zip(indices, array.strides))
                    strides = [sum(index.get(var, 0) * step for index, step in steps) for var in domain]
                    return as_strided(array[start], shape, strides)

                return self._picked(view)
        grid: dict[ir.Expr, Any] = {ir.ONE: 1, **{var: values_of(var, domain) for var in used}}
        return self.read([Estimate(sum(k * grid[atom] for atom, k in index.items())) for index in indices])

    def read(self, indices: Sequence[Estimate]) -> Estimate:
        """Gather at any indices. One out of range is on a branch that is not taken, so it is clamped."""
        fault = merge_present(np.maximum, [index.fault for index in indices])
        if not self.values.size:
            return Estimate(np.zeros((), self.values.dtype), None, fault)
        places = []
        for index, kept in zip(indices, self.kept):
            if isinstance(kept, range):
                place = index.value - kept.start if kept.start else index.value
            else:
                place = np.searchsorted(kept, index.value)
            places.append(np.clip(place, 0, len(kept) - 1))
        read = self._picked(lambda array: array[tuple(places)])
        doubt = merge_present(np.maximum, [index.error for index in indices])
        error = read.error if doubt is None else unbounded_where(doubt > 0, read.radius)
        return Estimate(read.value, error, fault)

    def _picked(self, pick: Callable[[np.ndarray], Any]) -> Estimate:
        return Estimate(pick(self.values), None if self.errors is None else pick(self.errors))


def _span(index: Terms, domain: Domain) -> tuple[int, int, int]:
    """An index's value at the first iteration, its least and its greatest."""
    ends = [(index[var] * at[0], index[var] * at[-1]) for var, at in domain.items() if var in index]
    ends.append((index.get(ir.ONE, 0),) * 2)
    return sum(first for first, _ in ends), sum(map(min, ends)), sum(map(max, ends))
