"""The three innermost loops of a contraction as one warp's `ldmatrix` and `mma.sync` instructions."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from workbench import ir
from workbench.arith import linear, simplify
from workbench.errors import ScheduleError
from workbench.schedule.lowering.edges import Edges
from workbench.schedule.lowering.launches import TensorComputation
from workbench.schedule.lowering.leaves import LeafTable
from workbench.targets import WARP, Target

_NOT_A_PRODUCT = (
    "tensor cores sum products of a row's and a column's element: two of one 16-bit float type, "
    "two 8-bit integers as int32, or two that wb.tf32 has rounded"
)


class TensorCores:
    """Lowers a tensorized nest. Its loops `i`, `j` and `k` cover one instruction, or two side by side.

    The columns of one instruction are a panel. `result_loops` run over the results that each lane holds, and
    `result_position` gives `i` and `j` in terms of those loops. `term_loops` and `term_position` do the same
    for a lane's part of the first operand. That has the layout of two panels of results, so one product can
    feed the next without leaving its lanes' registers.
    """

    threads = WARP  # that issue one instruction
    covers_depth = False  # whether one update takes in the unrolled reduction loops around the instruction

    def __init__(
        self,
        computation: TensorComputation,
        loops: list[ir.For],
        values: dict[ir.Var, ir.Expr],
        target: Target,
        on_chip: Collection[ir.Buffer],
    ) -> None:
        nest, self.name = computation.nest, computation.nest.name
        is_innermost = tuple(loop.key for loop in nest.loops[-3:]) == nest.tensorized
        if not is_innermost or any(loop.axis for loop in loops[-3:]):
            reason = "its loops must be the innermost three, in order, and unbound"
            raise self.error(reason, "reorder them so")
        self.i, self.j, self.k = (loop.var for loop in loops[-3:])
        # By the fold's number. A softmax's own total has no columns, and needs no product.
        self.operands: dict[int, tuple[ir.Element | None, ir.Element]] = {}
        for number, fold in enumerate(computation.folds):
            term = fold.values[-1]
            for tensor in term.buffers.difference(on_chip):  # a tile holds zeros beyond the edges
                term = Edges.zeros(tensor).applied_to(term)
            term = simplify(ir.substitute(term, values))
            if not isinstance(fold.reducer, ir.ExpSumReducer):
                self.operands[number] = self._operands(fold.reducer.name, term)
            elif self.j in term.variables:
                self.operands[number] = None, self._values(fold.reducer, term)
        if not self.operands:
            raise self.error(_NOT_A_PRODUCT, "leave this step out")
        kinds = {
            ir.matrix_instruction((b if a is None else a).dtype, b=b.dtype) for a, b in self.operands.values()
        }
        if (mma := kinds.pop()) is None or kinds:
            raise self.error("its reductions multiply different types", "leave this step out")
        self.mma, n = mma, mma.shape[1]
        sizes = [loop.stop.value if isinstance(loop.stop, ir.Const) else 0 for loop in loops[-3:]]
        self._require_instruction(sizes, target)
        if any(loop.axis == "threadIdx.x" for loop in loops):
            team = "warp" if self.threads == WARP else "warpgroup"
            fix = f"bind the {team}s to threadIdx.y and threadIdx.z"
            raise self.error(f"threadIdx.x is the lane within a {team}", fix)

        self.panels = sizes[1] // n
        counts = {"lane": self.threads, "panel": self.panels, "half": mma.c.size // 2, "pair": 2}
        self.lane, panel, half, pair = (
            ir.variable(name, 0, count, f"{self.name} fragment") for name, count in counts.items()
        )
        self.result_loops = [
            ir.loop(self.lane, axis="threadIdx.x"),
            ir.loop(panel, kind=ir.LoopKind.UNROLLED),
            ir.loop(half, kind=ir.LoopKind.UNROLLED),
            ir.loop(pair, kind=ir.LoopKind.VECTORIZED),  # two neighbours in a row
        ]
        row, column = self._position(mma.c, 2 * half + pair)
        self.result_position = {self.i: row, self.j: n * panel + column}
        side = ir.variable("side", 0, mma.a.size // mma.c.size, f"{self.name} fragment")
        self.term_loops = [ir.loop(side, kind=ir.LoopKind.UNROLLED), *self.result_loops[2:]]
        self.term_place = mma.c.size * side + 2 * half + pair  # in the lane's fragment
        self.term_position = dict(zip((self.i, self.k), self._position(mma.a, self.term_place)))

    def error(self, reason: str, fix: str) -> ScheduleError:
        return ScheduleError("tensorize", repr(self.name), reason, fix)

    def _require_instruction(self, sizes: Sequence[int], target: Target) -> None:
        """Refuse a target that lacks the instruction, and loops that are not of its size."""
        mma, (m, n, k) = self.mma, self.mma.shape
        if target.capability < (oldest := ir.oldest_capability(mma)):
            lack = f"lacks mma.sync for {mma.operand_text}, which needs sm_{oldest}"
            reason = f"the {target.name} ({target.arch}) {lack}"
            raise self.error(reason, "leave this step out, or build for a newer GPU")
        if sizes not in ([m, n, k], [m, 2 * n, k]):
            reason = f"its loops must be the innermost three, and {m}, {n} or {2 * n}, and {k} long"
            raise self.error(reason, "split and reorder them so")

    def _position(self, fragment: ir.Fragment, element: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
        """The row and the column of an element of this lane's fragment."""
        row, column = fragment.position(self.lane, element)
        return simplify(row), simplify(column)

    def _operands(self, reducer: str, term: ir.Expr) -> tuple[ir.Element, ir.Element]:
        """The A and B operands of a term `A[i, k] * B[k, j]`. Raises if tensor cores cannot compute it."""
        if reducer == "sum" and ir.product_instruction(term, None, None):
            a, b = map(ir.converted_read, term.operands)
            if a is not None and b is not None:
                a, b = (b, a) if self.j in a.variables or self.i in b.variables else (a, b)
                if self.j not in a.variables and self.i not in b.variables:
                    return a, b
        raise self.error(
            _NOT_A_PRODUCT, "precompute the operands, take `simplify` for integers, or leave this step out"
        )

    def _values(self, reducer: ir.ExpSumReducer, weight: ir.Expr) -> ir.Element:
        """The B operand of a term `exp(x[i, k] - peak) * B[k, j]`."""
        match weight:
            case ir.Cast(ir.Element() as b, ir.FLOAT32) if self.i not in b.variables:
                if b.dtype is reducer.rounds_to and ir.matrix_instruction(b.dtype):
                    return b
        reason = f"{_NOT_A_PRODUCT}, so the exponentials and what they weigh must both have such a NumPy type"
        raise self.error(reason, "convert both with astype, or leave this step out")

    def fragment(
        self, leaves: LeafTable, name: str, dtype: ir.DType, loops: Sequence[ir.For], size: int
    ) -> ir.Element:
        """The start of a new fragment in registers for each iteration of the loops."""
        held = ir.buffer(
            leaves.new_name(f"{name}_fragment"), dtype, (*(o.stop for o in loops), size), "local"
        )
        return held[(*(loop.var for loop in loops), 0)]

    def term_cell(self, fragment: ir.Element) -> ir.Element:
        """The cell of a first operand's fragment at the current iteration of `term_loops`."""
        return fragment.buffer[(*fragment.indices[:-1], self.term_place)]

    def multiply(
        self,
        leaves: LeafTable,
        loops: Sequence[ir.For],
        accumulators: Sequence[ir.Element],
        held: Mapping[ir.Element | None, ir.Element],
        around: Sequence[ir.For] = (),
    ) -> ir.Body:
        """Load each fragment that `loops` need once, unless it is `held`, and then multiply all pairs.

        It does so in each iteration of the loops `around`.
        """
        panel, mma = self.result_loops[1], self.mma
        loads: list[ir.Stmt] = []
        fragments = dict(held)
        products: list[ir.Stmt] = []
        for number, (a, b) in self.operands.items():
            for operand, outer, size in ((a, self.i, mma.a.size), (b, self.j, mma.b.size * self.panels)):
                if operand is not None and operand not in fragments:
                    own = [loop for loop in loops if loop.var in operand.variables]
                    fragment = fragments[operand] = self.fragment(
                        leaves, operand.buffer.name, operand.dtype, own, size
                    )
                    load = self._load(leaves, fragment, operand, outer, size)
                    loads += [ir.Allocate(fragment.buffer), *unrolled(own, *load)]
            columns = fragments[b].buffer[(*fragments[b].indices[:-1], mma.b.size * panel.var)]
            total = accumulators[number].buffer[(*accumulators[number].indices[:-2], 0, 0)]
            products.append(ir.MatrixMultiply(total, fragments[a], columns))
        return unrolled(around, *loads, *unrolled([*loops, panel], *products))

    def from_registers(
        self, leaves: LeafTable, loops: Sequence[ir.For], operand: ir.Element, inside: ir.Expr
    ) -> tuple[ir.Element, ir.Body]:
        """A first operand's fragment, and the statements by which each lane reads its own cells of it."""
        if operand.dtype.itemsize != 2:
            reason = f"{operand.buffer.name!r} is no 16-bit float, and only those pass on in registers"
            raise self.error(reason, "stage it in 'shared', or compute it in a launch of its own")
        own = [loop for loop in loops if loop.var in operand.variables | inside.variables]
        fragment = self.fragment(leaves, operand.buffer.name, operand.dtype, own, self.mma.a.size)
        value = operand if inside is ir.TRUE else ir.Select(inside, operand, ir.const(0, operand.dtype))
        store = ir.Store(self.term_cell(fragment), simplify(ir.substitute(value, self.term_position)))
        call = leaves.call(f"fill_{fragment.buffer.name}", {}, (store,))
        return fragment, (ir.Allocate(fragment.buffer), *unrolled([*own, *self.term_loops], call))

    def in_each_lane(self, body: ir.Body) -> ir.Body:
        return (replace(self.result_loops[0], body=body),)

    def _along(self, operand: ir.Element, outer: ir.Var) -> ir.Var:
        """The loop that runs along an operand's rows, which are its last dimension: `k`, or `outer`."""
        *slow, fast = map(simplify, operand.indices)
        for along in (self.k, outer):
            form = linear(fast).involving([along])
            if form.terms == {along: 1} and not any(along in index.variables for index in slow):
                return along
        reason = f"{operand.buffer.name!r} is not contiguous along {outer.name!r} or {self.k.name!r}"
        raise self.error(reason, "make one of those loops run along its last dimension")

    def _load(
        self, leaves: LeafTable, fragment: ir.Element, operand: ir.Element, outer: ir.Var, size: int
    ) -> ir.Body:
        """Fill a lane's fragment of `size` elements from a shared tile, and round it if it is TF32."""
        along, run = self._along(operand, outer), 4 // operand.dtype.itemsize
        axes, layout = ((self.i, self.k), self.mma.a) if outer is self.i else ((self.k, self.j), self.mma.b)

        def at(lane: ir.Expr, element: ir.Expr, rows_down: ir.Expr = ir.ZERO) -> ir.Element:
            """The operand's cell that an element of a lane's fragment holds, or one further down the tile."""
            row, column = layout.position(lane, element % layout.size)
            corner = row, column + self.mma.shape[1] * (element // layout.size)
            position = {var: start if var is along else start + rows_down for var, start in zip(axes, corner)}
            return operand.buffer[
                tuple(simplify(ir.substitute(index, position)) for index in operand.indices)
            ]

        name, element = f"load_{fragment.buffer.name}", ir.variable("element", 0, size, fragment.buffer.name)
        cell = fragment.buffer[(*fragment.indices[:-1], element)]
        body: ir.Body
        if along is self.k or run == 2:
            # In `ldmatrix`, lane 8*m + r points at row r of matrix m, whose first cell lane 0 gets.
            matrix, row = self.lane // ir.MATRIX_ROW % (size // run), self.lane % ir.MATRIX_ROW
            load = ir.LoadMatrix(fragment, at(ir.ZERO, run * matrix, row), size // run, along is not self.k)
            body = (leaves.call(name, {}, (load,)),)
        else:  # it transposes only 16-bit values
            body = unrolled(
                [ir.loop(element)], leaves.call(name, {}, (ir.Store(cell, at(self.lane, element)),))
            )
        rounding = unrolled([ir.loop(element)], ir.Store(cell, ir.apply("tf32", cell))) if run == 1 else ()
        return body + rounding


def unrolled(loops: Sequence[ir.For], *body: ir.Stmt) -> ir.Body:
    return ir.loops([loop.var for loop in loops], body, ir.LoopKind.UNROLLED)
