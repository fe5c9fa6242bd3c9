"""The update of sums of exponentials whose columns share a row's maximum: FlashAttention's inner loop.

for each tile of keys:
    scores = x(...)                                 one for each row and key
    top = max(peak, max(scores))
    total *= exp(peak - top);  peak = top           what is summed so far moves to the new scale
    total += exp(scores - peak) @ w                 on tensor cores, or by multiply-adds

The plain update would keep a peak, and take an exponential, for every column of the result.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import e, inf, log2

from workbench import ir
from workbench.arith import simplify
from workbench.schedule.lowering.leaves import LeafTable
from workbench.schedule.lowering.masks import without_index_masks
from workbench.schedule.lowering.tensorize import TensorCores
from workbench.schedule.reductions import Fold

_LEAST_SCALE = 2**-20  # with less, a difference of unscaled scores that overflows might have had weight
_QUAD = (1, 2)  # the shuffles among the four lanes that share a row of a fragment


def shared_exponent(folds: Sequence[Fold]) -> ir.Expr | None:
    """The `x` of folds that are all sums of `w * exp(x - max(x))` with that one `x`, and one rate."""
    kinds = {
        (f.values[0], f.reducer.rate) if isinstance(f.reducer, ir.ExpSumReducer) else None for f in folds
    }
    kind = kinds.pop() if len(kinds) == 1 else None
    return None if kind is None else kind[0]


class OnlineSoftmax:
    """Builds the statements of one tensor. All its expressions are in terms of the loops.

    `tile` has the loops that index a thread's accumulators. `inner` has those that one update covers,
    except for three tensorized ones, and `terms` are the reduction's among them.
    """

    def __init__(
        self,
        name: str,
        exponent: ir.Expr,
        rate: float,
        weights: Sequence[ir.Expr],
        tile: Sequence[ir.For],
        inner: Sequence[ir.For],
        terms: Sequence[ir.For],
        cores: TensorCores | None,
        leaves: LeafTable,
    ) -> None:
        self.name, self.weights, self.cores, self.leaves = name, weights, cores, leaves
        self.exponent, self.scale = _unscaled(exponent) if exponent.dtype is ir.FLOAT32 else (exponent, 1.0)
        self.inner, self.terms, self.rate = inner, list(terms), rate
        self.rows = [o for o in inner if o not in terms and o.var in exponent.variables]
        self.columns = [o for o in inner if o not in terms and o not in self.rows]
        if cores:
            _, panel, half, pair = cores.result_loops
            self.rows, self.columns = [*self.rows, half], [*self.columns, panel, pair]
            self.terms += [loop for loop in cores.term_loops if loop is not half]
        self.tile, self.row_tile = tile, [loop for loop in tile if loop not in self.columns]
        across = {loop.var for loop in self.columns} | ({cores.j} if cores else set())
        self._column_variables = across
        self.has_columns = [not across.isdisjoint(weight.variables) for weight in weights]
        self.peak = self._local("peak", self.row_tile)
        self.totals = [
            self._local("acc", tile) if is_wide else self._local("total", self.row_tile)
            for is_wide in self.has_columns
        ]

    @property
    def states(self) -> list[tuple[ir.Expr, ...]]:
        """Each fold's `(peak, total)`. The loops keep the peak without the scores' constant factor."""
        peak = self.peak if self.scale == 1 else ir.apply("rounded_mul", self.peak, self.scale)
        return [(peak, total) for total in self.totals]

    def start(self) -> ir.Body:
        dtype = self.exponent.dtype
        body = _nested(self.row_tile, ir.Store(self.peak, ir.const(dtype.lowest, dtype)))
        for total, is_wide in zip(self.totals, self.has_columns):
            body += _nested(self.tile if is_wide else self.row_tile, ir.Store(total, ir.const(0, dtype)))
        return *(ir.Allocate(cell.buffer) for cell in (self.peak, *self.totals)), *body

    def update(self, guards: Sequence[ir.Expr], weight_guards: Sequence[ir.Expr]) -> ir.Body:
        """Merge the terms of the `inner` loops. Where a guard fails, a term has an `x` of -inf."""
        rows, terms = self.rows, self.terms
        scores, top = self._local("scores", [*rows, *terms]), self._local("top", rows)
        find_top: ir.Body = (ir.Store(top, self.peak), *_nested(terms, ir.Store(top, _maximum(top, scores))))
        for distance in _QUAD if self.cores else ():
            find_top += (ir.Store(top, _maximum(top, ir.Shuffle(top, ir.const(distance)))),)
        body = (
            *(ir.Allocate(scores.buffer), ir.Allocate(top.buffer), *self._scores(scores, guards)),
            *_nested(rows, *find_top, *self._rescaled(top)),
            *_nested([*rows, *terms], ir.Store(scores, self._exp(scores - top))),
        )
        for total, weight, is_wide in zip(self.totals, self.weights, self.has_columns):
            if not is_wide:
                weight = _guarded(weight, self._of_rows(guards), 0) if weight.buffers else weight
                weight = self._per_term(weight)
                add = ir.Store(
                    total, total + (scores if weight is ir.const(1, weight.dtype) else scores * weight)
                )
                body += _nested([*rows, *terms], self._leaf("add", add))
        if self.cores:
            return self.cores.in_each_lane(body + self._products_on_cores(self.cores, scores))
        for total, weight, is_wide in zip(self.totals, self.weights, self.has_columns):
            body += self._products(total, scores, weight, weight_guards) if is_wide else ()
        return body

    def combine(self, axes: tuple[str, ...]) -> ir.Body:
        """Add up the totals of the lanes of each quad, and then of the threads along these axes."""
        body: ir.Body = ()
        if self.cores:
            narrow = [total for total, is_wide in zip(self.totals, self.has_columns) if not is_wide]
            sums = [ir.Store(x, x + ir.Shuffle(x, ir.const(distance))) for x in narrow for distance in _QUAD]
            body += self.cores.in_each_lane(_nested(self.row_tile, *sums)) if sums else ()
        if axes:
            top, dtype = self._local("top", self.row_tile), self.exponent.dtype
            rows, cells = (tuple(loop.var for loop in loops) for loops in (self.row_tile, self.tile))
            body += (ir.Allocate(top.buffer), *_nested(self.row_tile, ir.Store(top, self.peak)))
            body += (ir.AllReduce(ir.builtin_reducer("max", dtype, ir.ZERO), (top,), axes, rows),)
            body += _nested(self.row_tile, *self._rescaled(top))
            add = ir.builtin_reducer("sum", dtype, ir.ZERO)
            for total, is_wide in zip(self.totals, self.has_columns):
                body += (ir.AllReduce(add, (total,), axes, cells if is_wide else rows),)
        return body

    def _scores(self, scores: ir.Element, guards: Sequence[ir.Expr]) -> ir.Body:
        """Evaluate `x` for each row and term. A tile that no edge or mask crosses does so without tests."""
        loops = [*self.rows, *self.terms]
        value = self._per_term(_guarded(self.exponent, self._of_rows(guards), self.exponent.dtype.lowest))
        is_whole, plain = without_index_masks(value, {loop.var for loop in loops})
        # On tensor cores the scores are in registers, so only a bias or a mask gains from wide loads.
        in_vectors = not self.cores or sum(loops[-1].var in read.variables for read in ir.loads(plain)) > 1
        whole = _nested(loops, self._leaf("score", ir.Store(scores, plain)), in_vectors=in_vectors)
        if plain is value:
            return whole
        return (ir.If(is_whole, whole, _nested(loops, self._leaf("score", ir.Store(scores, value)))),)

    def _rescaled(self, top: ir.Element) -> ir.Body:
        """Move a row's totals to the scale of a new peak, and leave in `top` what to take off each score."""
        scale, zero = self._local("scale", []), ir.const(0, top.dtype)
        # While all of a row is masked, its exponentials must be 0, and -inf less -inf is NaN.
        shift = ir.Select(top.equals(ir.const(top.dtype.lowest, top.dtype)), zero, top)
        body: ir.Body = (ir.Allocate(scale.buffer), ir.Store(scale, self._exp(self.peak - shift)))
        body += (ir.Store(self.peak, top), ir.Store(top, shift))
        for total, is_wide in zip(self.totals, self.has_columns):
            body += _nested(self.columns if is_wide else [], ir.Store(total, total * scale))
        return body

    def _products_on_cores(self, cores: TensorCores, powers: ir.Element) -> ir.Body:
        """Round the exponentials into fragments, and multiply those by the fragments of `w`."""
        groups = [loop for loop in self.inner if loop in self.terms]
        rows, columns = ([loop for loop in self.inner if loop in side] for side in (self.rows, self.columns))
        name, operand = f"{self.name}_powers", cores.mma.a
        fragment = cores.fragment(self.leaves, name, operand.dtype, [*groups, *rows], operand.size)
        rounding = ir.Store(cores.term_cell(fragment), powers.astype(operand.dtype))
        products = cores.multiply(self.leaves, rows, self.totals, {None: fragment}, [*groups, *columns])
        fill = _nested([*groups, *rows, *cores.term_loops], rounding)
        return ir.Allocate(fragment.buffer), *fill, *products

    def _products(
        self, total: ir.Element, powers: ir.Element, weight: ir.Expr, guards: Sequence[ir.Expr]
    ) -> ir.Body:
        """For each term: load its `w` once, and multiply it by each row's exponential."""
        used = weight.variables.union(*(g.variables for g in guards if g.variables & self._column_variables))
        rows = self.rows if any(loop.var in used for loop in self.rows) else []
        left_out = {loop.var for loop in self.rows if loop not in rows}
        weight = _guarded(weight, [guard for guard in guards if left_out.isdisjoint(guard.variables)], 0)
        held = self._local("weights", [*rows, *self.columns])
        load = _nested([*rows, *self.columns], self._leaf("load", ir.Store(held, weight)), in_vectors=True)
        add = _nested([*self.rows, *self.columns], ir.Store(total, total + powers * held))
        return _nested(self.terms, ir.Allocate(held.buffer), *load, *add)

    def _of_rows(self, guards: Sequence[ir.Expr]) -> list[ir.Expr]:
        """The guards that are the same for all columns."""
        return [guard for guard in guards if self._column_variables.isdisjoint(guard.variables)]

    def _per_term(self, value: ir.Expr) -> ir.Expr:
        """On tensor cores, the value at the row and key that this lane holds."""
        return simplify(ir.substitute(value, self.cores.term_position)) if self.cores else value

    def _exp(self, value: ir.Expr) -> ir.Expr:
        """The exponential of a difference of scores. The fast one loses digits only where it is tiny."""
        if value.dtype is ir.FLOAT32:
            return ir.apply("fast_exp2", value * (self.scale * self.rate * log2(e)))
        return ir.apply("exp", value if self.rate == 1 else value * self.rate)

    def _local(self, what: str, loops: Sequence[ir.For]) -> ir.Element:
        name, shape = self.leaves.new_name(f"{self.name}_{what}"), tuple(loop.stop for loop in loops)
        return ir.Buffer(name, self.exponent.dtype, shape, ir.Scope.LOCAL)[tuple(loop.var for loop in loops)]

    def _leaf(self, verb: str, statement: ir.Stmt) -> ir.Stmt:
        return self.leaves.call(f"{verb}_{self.name}", {}, (statement,))


def _unscaled(x: ir.Expr) -> tuple[ir.Expr, float]:
    """A masked exponent without its constant factor, and that factor. It can join the exponential's own."""
    match x:
        case ir.Apply("mul" | "rounded_mul", (y, ir.Const(k)) | (ir.Const(k), y)) if _LEAST_SCALE <= k <= 1:
            return y, k
        case ir.Apply("div", (y, ir.Const(k))) if 1 <= k <= 1 / _LEAST_SCALE:
            return y, 1 / k
        case ir.Select(test, kept, ir.Const(value) as mask) if value == -inf:
            y, k = _unscaled(kept)
            return ir.Select(test, y, mask), k
        case ir.Select(test, ir.Const(value) as mask, kept) if value == -inf:
            y, k = _unscaled(kept)
            return ir.Select(test, mask, y), k
    return x, 1.0


def _maximum(first: ir.Expr, second: ir.Expr) -> ir.Expr:
    return ir.apply("max", first, second)


def _guarded(value: ir.Expr, guards: Sequence[ir.Expr], otherwise: float) -> ir.Expr:
    return ir.Select(ir.all_of(guards), value, ir.const(otherwise, value.dtype)) if guards else value


def _nested(loops: Sequence[ir.For], *body: ir.Stmt, in_vectors: bool = False) -> ir.Body:
    """The body in unrolled loops. With `in_vectors`, a vectorized innermost loop stays so."""
    for loop in reversed(loops):
        is_vector = in_vectors and loop is loops[-1] and loop.kind is ir.LoopKind.VECTORIZED
        body = (replace(loop, body=body, kind=loop.kind if is_vector else ir.LoopKind.UNROLLED),)
    return body
