"""The reference's scans, and its reductions with a user's `combine`. Both combine neighbours, level by level.

A kernel may group the terms in any other way. No bound holds for every `combine`, so each rounding here
counts as many times as the kernel may round in a row. That covers any grouping of sums and products.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from workbench import ir
from workbench.runtime.verify.reference.domains import TILE, Domain, identity, index_array, shape, tiles
from workbench.runtime.verify.reference.error_bounds import Estimate, assembled, merge_present
from workbench.runtime.verify.reference.loops import ExpressionEvaluator

SCAN_PIECE = 4 * TILE  # terms that a scan combines at once
State = list[Estimate]  # each part's arrays have the terms along their last axis


class _Combiner:
    def __init__(self, interpreter: ExpressionEvaluator, reducer: ir.Reducer, length: int) -> None:
        self.interpreter, self.reducer = interpreter, reducer
        # A kernel's additions are counted, so they limit the steps of a result that adds in each step.
        # In float64, the reference's own roundings matter too.
        updates = [new for old, new in zip(reducer.old, reducer.combined) if old is reducer.result]
        is_counted = _float_operators(updates) & {"add", "sub"} and reducer.result.dtype is not ir.FLOAT64
        self.roundings = min(length, interpreter.longest_sum or length) if is_counted else length
        # (a - b) * inf is infinite where a * inf - b * inf is NaN, so there the grouping decides.
        ops = _float_operators(reducer.combined)
        self.distributes = bool(ops & {"add", "sub"} and ops & {"mul", "div"})

    def combine(self, earlier: State, later: State) -> State:
        interpreter, reducer = self.interpreter, self.reducer
        outer, interpreter.roundings = interpreter.roundings, self.roundings
        parts = interpreter.with_states(
            reducer.combined, dict(zip(reducer.old + reducer.new, earlier + later)), {}
        )
        interpreter.roundings = outer
        return [part.spread(np.shape(later[0].value)) for part in parts]

    def finish(self, state: State) -> Estimate:
        [result] = self.interpreter.with_states([self.reducer.result], dict(zip(self.reducer.old, state)), {})
        error = result.error
        if self.distributes and not (is_finite := np.isfinite(result.value)).all():
            error = np.where(is_finite, result.radius, np.inf)
        return Estimate(result.value, error, merge_present(np.maximum, [part.fault for part in state]))

    def total(self, state: State) -> State:
        """The terms combined into one."""
        while (count := _length(state)) > 1:
            pairs = self.combine(_cut(state, slice(0, count - 1, 2)), _cut(state, slice(1, count, 2)))
            state = _joined([pairs, _cut(state, slice(count - 1, None))]) if count % 2 else pairs
        return state

    def prefixes(self, state: State) -> State:
        """The inclusive scan of the terms."""
        if (count := _length(state)) < 2:
            return state
        odd = self.prefixes(
            self.combine(_cut(state, slice(0, count - 1, 2)), _cut(state, slice(1, count, 2)))
        )
        even = self.combine(_cut(odd, slice(0, (count - 1) // 2)), _cut(state, slice(2, None, 2)))
        places = [(..., slice(*at)) for at in ((0, 1), (1, None, 2), (2, None, 2))]
        whole = np.shape(state[0].value)
        return [
            assembled(whole, list(zip(places, parts))) for parts in zip(_cut(state, slice(0, 1)), odd, even)
        ]


def _float_operators(roots: Sequence[ir.Expr]) -> set[str]:
    nodes = (node for root in roots for node in ir.postorder(root))
    return {node.op for node in nodes if isinstance(node, ir.Apply) and node.dtype.is_float}


def _length(state: State) -> int:
    return int(np.shape(state[0].value)[-1])


def _cut(state: State, terms: slice | np.ndarray) -> State:
    return [part.map(lambda array: array[..., terms]) for part in state]


def _joined(states: Sequence[State]) -> State:
    ends = np.cumsum([0, *map(_length, states)])
    places = [(..., slice(start, stop)) for start, stop in pairwise(ends)]
    whole = (*np.shape(states[0][0].value)[:-1], ends[-1])
    return [assembled(whole, list(zip(places, parts))) for parts in zip(*states)]


def reduce(interpreter: ExpressionEvaluator, node: ir.Reduce, free: Domain, axes: Domain) -> Estimate:
    combiner, rows = _Combiner(interpreter, node.reducer, math.prod(shape(axes))), shape(free)
    totals = [[interpreter.evaluate(start, {}).spread((*rows, 1)) for start in node.reducer.identity]]
    for _, part in tiles(axes, limit=max(16 * TILE // max(math.prod(rows), 1), 1)):
        tile = free | part
        terms = [interpreter.evaluate(term, tile).spread(shape(tile)) for term in node.term]
        flat = (*rows, math.prod(shape(part)))
        totals.append(combiner.total([x.map(lambda array: array.reshape(flat)) for x in terms]))  # noqa: B023
    return (
        combiner.finish(combiner.total(_joined(totals))).spread((*rows, 1)).map(lambda array: array[..., 0])
    )


class Scanner:
    """A scan of a traced program, which runs up its axis, a piece at a time.

    It remembers where it stopped. So tiles that follow each other along a line cost one pass over it, and
    no line is ever held whole.
    """

    def __init__(self, interpreter: ExpressionEvaluator, node: ir.Scan, length: int) -> None:
        self.interpreter, self.node, self.length = interpreter, node, length
        self.combiner = _Combiner(interpreter, node.reducer, length)
        self._rows: list[Any] = []  # the lines that it is in
        self._stop = 0  # of the latest piece
        self._piece: State = []  # that piece's states

    def over(self, domain: Domain) -> Estimate:
        """The results at any increasing positions along the axis."""
        axis = self.node.axis
        place, wanted = list(domain).index(axis), index_array(domain[axis])
        rows = identity({var: indices for var, indices in domain.items() if var is not axis})
        if rows != self._rows or (self._piece and wanted[0] < self._stop - _length(self._piece)):
            self._rows, self._stop, self._piece = rows, 0, []
        pieces, done = [], 0
        while done < len(wanted):
            while self._stop <= wanted[done]:
                self._advance(domain, place)
            end = int(np.searchsorted(wanted, self._stop))
            at: Any = wanted[done:end] - (self._stop - _length(self._piece))
            at = slice(at[0], at[-1] + 1) if isinstance(domain[axis], range) else at
            result = self.combiner.finish(_cut(self._piece, at))
            along = (*[slice(None)] * place, slice(done, end))
            pieces.append((along, result.map(lambda array: np.moveaxis(array, -1, place))))
            done = end
        return assembled(shape(domain), pieces)

    def _advance(self, domain: Domain, place: int) -> None:
        line = range(self._stop, min(self._stop + SCAN_PIECE, self.length))
        tile = domain | {self.node.axis: line}
        terms = [self.interpreter.evaluate(term, tile).spread(shape(tile)) for term in self.node.term]
        state = self.combiner.prefixes([x.map(lambda array: np.moveaxis(array, place, -1)) for x in terms])
        if self._piece:
            state = self.combiner.combine(_cut(self._piece, slice(-1, None)), state)
        self._piece, self._stop = state, line.stop
