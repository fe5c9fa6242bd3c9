"""The reference's loops whose length follows data: `wb.iterate`, and ragged reductions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from workbench import ir
from workbench.runtime.verify.reference import error_bounds
from workbench.runtime.verify.reference.domains import Domain, index_array, shape
from workbench.runtime.verify.reference.error_bounds import (
    Estimate,
    assembled,
    merge_present,
    unbounded_where,
)


class ExpressionEvaluator(Protocol):
    """What the files beside the reference interpreter use of it."""

    scalars: Mapping[str, Any]
    bounded: bool
    longest_sum: int | None
    roundings: int

    def evaluate(self, root: ir.Expr, domain: Domain) -> Estimate: ...

    def with_states(
        self, roots: Sequence[ir.Expr], states: Mapping[ir.Var, Estimate], domain: Domain
    ) -> list[Estimate]: ...


@dataclass(eq=False)
class Bound:
    """The value of a state's variable over the domain of its loop."""

    domain: Domain
    estimate: Estimate

    def over(self, other: Domain) -> Estimate:
        """The value over a part of that domain, with further axes after its own."""
        if other is self.domain:
            return self.estimate
        own = [np.searchsorted(index_array(at), index_array(other[var])) for var, at in self.domain.items()]
        wanted = [len(at) if var in self.domain else 1 for var, at in other.items()]
        return self.estimate.spread(shape(self.domain)).map(lambda part: part[np.ix_(*own)].reshape(wanted))


def iterate(interpreter: ExpressionEvaluator, node: ir.Iterate, domain: Domain) -> list[Estimate]:
    """The last state. It is unbounded where rounding may have changed the number of iterations."""
    limit, *state = (interpreter.evaluate(root, domain) for root in (node.limit, *node.start))
    fault = merge_present(np.maximum, [x.fault for x in (limit, *state)])
    running, is_doubtful = np.True_, np.asarray(limit.radius) > 0
    for count in range(int(np.max(limit.value, initial=0))):
        running = running & (count < limit.value)
        [ends] = interpreter.with_states([node.until], dict(zip(node.state, state)), domain)
        fault = merge_present(np.maximum, [fault, None if ends.fault is None else ends.fault * running])
        is_doubtful = is_doubtful | (running & (np.asarray(ends.radius) > 0))
        if not np.any(running := running & ~ends.value):
            break
        stepped = interpreter.with_states(node.step, dict(zip(node.state, state)), domain)
        state = [error_bounds.select(Estimate(running), new, old) for new, old in zip(stepped, state)]
    fault = merge_present(np.maximum, [fault, *(x.fault for x in state)])
    return [
        Estimate(x.value, unbounded_where(is_doubtful, x.radius) if is_doubtful.any() else x.error, fault)
        for x in state
    ]


def by_length(
    interpreter: ExpressionEvaluator,
    node: ir.RaggedReduce,
    free: Domain,
    axes: Domain,
    total: Callable[[Domain, Domain], Estimate],
) -> Estimate:
    """A ragged reduction. Rows of about one length are reduced together, so the work follows the terms."""
    found = {
        axis: interpreter.evaluate(length, free).spread(shape(free)) for axis, length in node.lengths.items()
    }
    fault = merge_present(np.maximum, [x.fault for x in found.values()])
    lengths = {axis: np.maximum(x.value, 0) for axis, x in found.items()}
    work = merge_present(np.multiply, [length + 1.0 for length in lengths.values()])
    rows = [var for var in free if any(var in length.variables for length in node.lengths.values())]
    groups: list[tuple[Any, Domain]] = [(..., free)]
    if rows and work.size:
        place = list(free).index(row := max(rows, key=lambda var: len(free[var])))
        sizes = np.ceil(np.log2(np.moveaxis(work, place, 0).reshape(len(free[row]), -1).max(1)))
        chosen = (np.flatnonzero(sizes == size) for size in np.unique(sizes))
        groups = [((*[slice(None)] * place, at), free | {row: index_array(free[row])[at]}) for at in chosen]
    pieces = []
    for at, some in groups:
        longest: Domain = {
            axis: range(int(np.max(length[at], initial=1))) for axis, length in lengths.items()
        }
        pieces.append(
            (at, total(some, axes | {axis: span[: len(axes[axis])] for axis, span in longest.items()}))
        )
    result = assembled(shape(free), pieces)
    doubt = merge_present(np.maximum, [x.error for x in found.values()])
    error = result.error if doubt is None else unbounded_where(doubt > 0, result.radius)
    return Estimate(result.value, error, merge_present(np.maximum, [result.fault, fault]))
