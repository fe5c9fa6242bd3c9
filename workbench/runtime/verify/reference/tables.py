"""Tensors whose values are known, and reading from them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from workbench.ir import INDEX, Apply, Const, Expr, Role, Var, postorder
from workbench.runtime.verify.reference.domains import Domain, Indices, values_of
from workbench.runtime.verify.reference.error_bounds import Estimate, combined, unbounded_where

Affine = dict[Var | None, int]  # a coefficient for each loop variable, and the constant under None


def affine_form(index: Expr, scalars: Mapping[str, Any]) -> Affine | None:
    """The index as a sum of multiples of loop variables, if it is one."""
    forms: dict[Expr, Affine] = {}
    for node in postorder(index):
        parts = [forms[operand] for operand in node.operands]
        match node:
            case _ if node.dtype is not INDEX:
                return None
            case Const(value):
                forms[node] = {None: value}
            case Var(name, role=role):
                forms[node] = (
                    {None: int(scalars[name])} if role in (Role.SIZE, Role.SCALAR) else {None: 0, node: 1}
                )
            case Apply("add" | "sub" as op):
                (left, right), sign = parts, 1 if op == "add" else -1
                forms[node] = {term: left.get(term, 0) + sign * right.get(term, 0) for term in left | right}
            case Apply("mul") if min(map(len, parts)) == 1:
                factor, other = sorted(parts, key=len)
                forms[node] = {term: factor[None] * coefficient for term, coefficient in other.items()}
            case _:
                return None
    return forms[index]


@dataclass(slots=True)
class Table:
    """A tensor, or the part of it at the cross product of `kept`."""

    values: np.ndarray
    errors: np.ndarray | None
    kept: Sequence[Indices]

    def write(self, place: tuple[slice, ...], part: Table) -> None:
        self.values[place] = part.values
        if part.errors is not None:
            if self.errors is None:
                self.errors = np.zeros(self.values.shape)
            self.errors[place] = part.errors

    def read_affine(self, forms: Sequence[Affine], domain: Domain) -> Estimate:
        """As a strided view where the indices stay inside, which costs no copy."""
        used = [var for var in domain if any(var in form for form in forms)]
        if all(isinstance(each, range) for each in (*self.kept, *(domain[var] for var in used))):
            spans = [_span(form, domain) for form in forms]
            if all(low >= 0 and high < len(kept) for (_, low, high), kept in zip(spans, self.kept)):
                start: Any = (*(slice(first, None) for first, _, _ in spans), ...)

                def view(array: np.ndarray) -> np.ndarray:
                    corner = array[start]
                    strides = [
                        sum(form.get(var, 0) * step for form, step in zip(forms, array.strides))
                        for var in domain
                    ]
                    return as_strided(
                        corner, [len(domain[var]) if var in used else 1 for var in domain], strides
                    )

                return self._through(view)
        indices = [
            sum(times * (1 if var is None else values_of(var, domain)) for var, times in form.items())
            for form in forms
        ]
        return self.read([Estimate(index) for index in indices])

    def read(self, indices: Sequence[Estimate]) -> Estimate:
        """An index that is outside can only be on a branch that is not taken, so any value serves for it."""
        fault = combined(np.maximum, [index.fault for index in indices])
        if not self.values.size:
            return Estimate(np.zeros((), self.values.dtype), None, fault)
        places = tuple(
            np.clip(
                index.value if isinstance(kept, range) else np.searchsorted(kept, index.value),
                0,
                len(kept) - 1,
            )
            for index, kept in zip(indices, self.kept)
        )
        found = self._through(lambda array: array[places])
        doubt = combined(np.maximum, [index.error for index in indices])
        return Estimate(
            found.value, found.error if doubt is None else unbounded_where(doubt > 0, found.radius), fault
        )

    def _through(self, pick: Callable[[np.ndarray], Any]) -> Estimate:
        return Estimate(pick(self.values), None if self.errors is None else pick(self.errors))


def _span(form: Affine, domain: Domain) -> tuple[int, int, int]:
    """An index's value at the first iteration, its least and its greatest."""
    terms = [
        (times * domain[var][0], times * domain[var][-1]) for var, times in form.items() if var is not None
    ]
    return (
        form[None] + sum(ends[0] for ends in terms),
        form[None] + sum(map(min, terms)),
        form[None] + sum(map(max, terms)),
    )
