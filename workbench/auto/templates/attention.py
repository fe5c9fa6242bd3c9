"""The axes and operands of attention: an online softmax of one product, which weighs the terms of another."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from workbench import ir
from workbench.auto.analysis import Computation, volume
from workbench.auto.sides import LEAST_REUSE
from workbench.ir import Element, Expr, Reduce, Var
from workbench.schedule.lowering.online_softmax import shared_exponent
from workbench.schedule.reductions import folds_of, reductions_in
from workbench.targets import Target

LEAST_KEYS, LEAST_WIDTH = 17, 8  # with less, a product is short enough to be computed where it is read
MOST_WIDTH = 256  # of a query or a value. The accumulators of wider values do not fit in registers.


@dataclass(frozen=True, eq=False)
class Attention:
    """`result[row, column] = sum(softmax(f(sum(query * key, depth))) * value, key)`, for each batch index."""

    computation: Computation
    product: Reduce  # of the queries and the keys
    queries: Expr  # the three operands
    keys: Expr
    values: Expr
    rounds_to: ir.DType | None  # what the exponentials may be rounded to
    rows: tuple[Var, ...]  # the result's axes along which keys and values stay the same
    column: Var
    key: Var

    @staticmethod
    def of(comp: Computation, product: Reduce) -> Attention | None:
        """Sort the axes of an online softmax whose exponent holds this product. None if they do not sort."""
        folds = folds_of(comp.body)[0]
        exponent = shared_exponent(folds)
        if exponent is None or len(comp.reducing) != 1 or len(product.axes) != 1:
            return None
        [key], [depth] = comp.reducing, product.axes
        columns = [axis for axis in comp.spatial if axis not in exponent.variables and volume([axis]) > 1]
        weighted = [fold for fold in folds if not fold.values[1].variables.isdisjoint(columns)]
        match product.term:
            case (ir.Apply("mul", (queries, keys)),) if len(columns) == len(weighted) == 1:
                queries, keys = (keys, queries) if key in queries.variables else (queries, keys)
            case _:
                return None
        reducer, values = weighted[0].reducer, weighted[0].values[1]
        assert isinstance(reducer, ir.ExpSumReducer)
        is_product = product.reducer.name == "sum" and not reductions_in(product.value) + reductions_in(
            values
        )
        has_axes = keys.variables >= {key, depth} and depth in queries.variables and key in values.variables
        if not is_product or not has_axes or key in queries.variables:
            return None
        others = keys.variables | values.variables | {*columns}
        rows = tuple(axis for axis in comp.spatial if axis not in others and axis in queries.variables)
        return Attention(comp, product, queries, keys, values, reducer.rounds_to, rows, columns[0], key)

    @staticmethod
    def around(comp: Computation, scores: Computation) -> Attention | None:
        """The same, for an online softmax that reads the product from a tensor."""
        reads = comp.reads_of.get(scores.buffer, [])
        if len(reads) != 1 or len(products := reductions_in(scores.body)) != 1 or scores.cell is not None:
            return None
        product = ir.substitute(products[0], dict(zip(scores.spatial, reads[0].indices)))
        return Attention.of(comp, product) if isinstance(product, Reduce) else None

    @property
    def depth(self) -> Var:
        return self.product.axes[0]

    @property
    def row(self) -> tuple[Var, ...]:
        """The axis of a tile's rows. There is none if each query has keys of its own."""
        return (main_rows(self.rows),) if volume(self.rows) > 1 else ()

    @property
    def batch(self) -> tuple[Var, ...]:
        return tuple(axis for axis in self.computation.spatial if axis not in (*self.row, self.column))

    @property
    def weighs_each_pair(self) -> bool:
        """Whether the values have a factor, as in dropout, that keeps many queries from sharing them."""
        rows = [
            axis for axis in self.computation.spatial if axis in self.queries.variables - self.keys.variables
        ]
        return volume(rows) >= LEAST_REUSE and main_rows(rows) in self.values.variables

    @property
    def operands(self) -> list[Element | None]:
        """The reads of the queries, the keys and the values. None is for one that is not a plain read."""
        reads = [read for value in (self.queries, self.keys, self.values) for read in ir.loads(value)]
        tiled = {*self.row, self.depth, self.key, self.column}

        def as_read(value: Expr) -> Element | None:
            while isinstance(value, ir.Cast | ir.Roundable):
                value = value.value
            if not isinstance(value, Element) or sum(read.buffer is value.buffer for read in reads) > 1:
                return None
            return value if all(i in tiled or tiled.isdisjoint(i.variables) for i in value.indices) else None

        return [as_read(value) for value in (self.queries, self.keys, self.values)]

    def suits_tensor_cores(self, target: Target) -> bool:
        """Whether a tile has several rows, and the four operands are or may be one 16-bit float type."""
        types = {self.rounds_to, *map(ir.narrowest_type, (self.queries, self.keys, self.values))}
        dtype = types.pop()
        has_instruction = dtype is not None and ir.matrix_instruction(dtype, target.capability) is not None
        return has_instruction and not types and bool(self.row)


def inlined_scores(comp: Computation) -> Reduce | None:
    """The one product in the exponent of an online softmax, if that weighs values that have columns."""
    folds = folds_of(comp.body)[0] if comp.reducing and not comp.is_irregular else ()
    if (exponent := shared_exponent(folds)) is None:
        return None
    has_columns = any(not fold.values[1].variables <= exponent.variables for fold in folds)
    products = reductions_in(exponent)
    return products[0] if has_columns and len(products) == 1 else None


def main_rows(rows: Sequence[Var]) -> Var:
    return max(reversed(rows), key=lambda axis: volume([axis]))
