"""The three innermost loops of a contraction as one warp's `ldmatrix` and `mma.sync` instructions."""

from collections.abc import Sequence
from dataclasses import replace

from workbench import ir
from workbench.arith import linear, simplify
from workbench.errors import ScheduleError
from workbench.schedule.lowering.launches import TensorComputation
from workbench.schedule.lowering.leaves import LeafTable
from workbench.targets import WARP, Target


class TensorCores:
    """Lowers a tensorized nest. Its loops `i`, `j` and `k` cover one instruction, or two side by side.

    The columns of one instruction are a panel. `result_loops` run over the results that each lane holds, and
    `result_position` gives `i` and `j` in terms of those loops.
    """

    def __init__(
        self,
        computation: TensorComputation,
        loops: list[ir.For],
        values: dict[ir.Var, ir.Expr],
        target: Target,
    ) -> None:
        nest, self.name = computation.nest, computation.nest.name
        is_innermost = tuple(loop.key for loop in nest.loops[-3:]) == nest.tensorized
        if not is_innermost or any(loop.axis for loop in loops[-3:]):
            reason = "its loops must be the innermost three, in order, and unbound"
            raise self.error(reason, "reorder them so")
        self.i, self.j, self.k = (loop.var for loop in loops[-3:])
        self.operands = [
            self._operands(fold.reducer.name, simplify(ir.substitute(fold.values[-1], values)))
            for fold in computation.folds
        ]
        mma = ir.matrix_instruction(self.operands[0][0].dtype)
        assert mma
        self.mma, (m, n, k) = mma, mma.shape
        if target.capability < mma.capability:
            lack = f"lacks mma.sync {mma.shape_name}, which needs sm_{mma.capability}"
            reason = f"the {target.name} ({target.arch}) {lack}"
            raise self.error(reason, "leave this step out, or build for a newer GPU")
        sizes = [loop.stop.value if isinstance(loop.stop, ir.Const) else loop.stop for loop in loops[-3:]]
        if sizes not in ([m, n, k], [m, 2 * n, k]):
            reason = f"its loops must be the innermost three, and {m}, {n} or {2 * n}, and {k} long"
            raise self.error(reason, "split and reorder them so")
        if any(loop.axis == "threadIdx.x" for loop in loops):
            fix = "bind the warps to threadIdx.y and threadIdx.z"
            raise self.error("threadIdx.x is the lane within a warp", fix)

        self.panels = 1 if sizes[1] == n else 2
        counts = {"lane": WARP, "panel": self.panels, "half": mma.c.size // 2, "pair": 2}
        self.lane, panel, half, pair = (
            ir.variable(name, 0, count, f"{self.name} fragment") for name, count in counts.items()
        )
        self.result_loops = [
            ir.loop(self.lane, axis="threadIdx.x"),
            ir.loop(panel, kind=ir.LoopKind.UNROLLED),
            ir.loop(half, kind=ir.LoopKind.UNROLLED),
            ir.loop(pair, kind=ir.LoopKind.VECTORIZED),  # two neighbours in a row
        ]
        row, column = map(simplify, mma.c.position(self.lane, 2 * half + pair))
        self.result_position = {self.i: row, self.j: n * panel + column}

    def error(self, reason: str, fix: str) -> ScheduleError:
        return ScheduleError("tensorize", repr(self.name), reason, fix)

    def _operands(self, reducer: str, term: ir.Expr) -> tuple[ir.Element, ir.Element]:
        """The A and B operands of a term `A[i, k] * B[k, j]`. Raises if tensor cores cannot compute it."""
        match term:
            case ir.Apply("mul", (ir.Cast(ir.Element() as a), ir.Cast(ir.Element() as b))):
                a, b = (b, a) if self.j in a.variables or self.i in b.variables else (a, b)
                mma = ir.matrix_instruction(a.dtype)
                types_fit = mma and mma.b.dtype is b.dtype and mma.c.dtype is term.dtype
                if reducer == "sum" and types_fit and self.j not in a.variables and self.i not in b.variables:
                    return a, b
        reason = "tensor cores sum products of two float16, or two bfloat16, elements: a row's and a column's"
        raise self.error(reason, "convert the inputs in tensors of their own, or leave this step out")

    def multiply(
        self, leaves: LeafTable, loops: Sequence[ir.For], accumulators: Sequence[ir.Element]
    ) -> ir.Body:
        """Load each fragment that `loops` need once, then multiply all pairs."""
        panel, mma = self.result_loops[1], self.mma
        loads: list[ir.Stmt] = []
        fragments: dict[ir.Element, ir.Element] = {}
        products: list[ir.Stmt] = []
        for (a, b), accumulator in zip(self.operands, accumulators):
            for operand, outer, size in ((a, self.i, mma.a.size), (b, self.j, mma.b.size * self.panels)):
                if operand not in fragments:
                    own = [loop for loop in loops if loop.var in operand.variables]
                    name = leaves.new_name(f"{operand.buffer.name}_fragment")
                    held = ir.buffer(name, operand.dtype, (*(loop.stop for loop in own), size), "local")
                    fragments[operand] = held[(*(loop.var for loop in own), 0)]
                    load = self._load(fragments[operand], operand, outer, matrices=size // 2)
                    loads += [ir.Allocate(held), *_unrolled(own, leaves.call(f"load_{name}", {}, (load,)))]
            columns = fragments[b].buffer[(*fragments[b].indices[:-1], mma.b.size * panel.var)]
            total = accumulator.buffer[(*accumulator.indices[:-2], 0, 0)]
            products.append(ir.MatrixMultiply(total, fragments[a], columns))
        return (replace(self.result_loops[0], body=(*loads, *_unrolled([*loops, panel], *products))),)

    def _load(self, fragment: ir.Element, operand: ir.Element, outer: ir.Var, matrices: int) -> ir.LoadMatrix:
        """The `ldmatrix` for one operand. Lane 8*m + r points at row r of the m-th 8 x 8 matrix."""
        *slow, fast = map(simplify, operand.indices)
        for along in (self.k, outer):  # a row runs along the operand's last dimension
            form = linear(fast).involving([along])
            if form.terms == {along: 1} and not any(along in index.variables for index in slow):
                break
        else:
            reason = f"{operand.buffer.name!r} is not contiguous along {outer.name!r} or {self.k.name!r}"
            raise self.error(reason, "make one of those loops run along its last dimension")
        matrix, row = self.lane // ir.MATRIX_ROW % matrices, self.lane % ir.MATRIX_ROW
        axes, layout = ((self.i, self.k), self.mma.a) if outer is self.i else ((self.k, self.j), self.mma.b)
        corner = map(simplify, layout.position(0, 2 * matrix))  # lane 0 gets each matrix's first two values
        position = {var: start if var is along else start + row for var, start in zip(axes, corner)}
        indices = tuple(simplify(ir.substitute(index, position)) for index in (*slow, fast))
        return ir.LoadMatrix(fragment, ir.Element(operand.buffer, indices), matrices, along is not self.k)

    @property
    def tensors(self) -> set[ir.Buffer]:
        return {operand.buffer for pair in self.operands for operand in pair}


def _unrolled(loops: Sequence[ir.For], *body: ir.Stmt) -> ir.Body:
    return ir.loops([loop.var for loop in loops], body, ir.LoopKind.UNROLLED)
