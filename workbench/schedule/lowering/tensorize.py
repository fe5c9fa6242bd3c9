"""The three innermost loops of a contraction as one warp's `ldmatrix` and `mma.sync` instructions.

The fragment layouts are those of the PTX manual for the shape m16n8k16.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from workbench.arith import linear, simplify
from workbench.errors import ScheduleError
from workbench.ir import (
    Allocate,
    Apply,
    Body,
    Buffer,
    Cast,
    Const,
    Element,
    Expr,
    For,
    LoadMatrix,
    LoopKind,
    MatrixMultiply,
    Scope,
    Stmt,
    Var,
    buffer,
    const,
    loop,
    substitute,
    variable,
)
from workbench.schedule.lowering.launches import Work
from workbench.schedule.lowering.leaves import Leaves
from workbench.targets import WARP, Target


class TensorCores:
    def __init__(self, work: Work, loops: Sequence[For], values: Mapping[Var, Expr], target: Target) -> None:
        nest = work.nest
        self.name = nest.name
        if not target.has_tensor_cores:
            reason = f"the {target.name} ({target.arch}) lacks mma.sync m16n8k16, which needs sm_80"
            raise self.error(reason, "leave this step out, or build for a newer GPU")
        sizes = [each.stop.value if isinstance(each.stop, Const) else each.stop for each in loops[-3:]]
        in_place = tuple(each.key for each in nest.loops[-3:]) == nest.tensorized
        if not in_place or sizes not in ([16, 8, 16], [16, 16, 16]) or any(each.axis for each in loops[-3:]):
            reason = "its loops must be the innermost three, in order, unbound, and 16, 8 or 16, and 16 long"
            raise self.error(reason, "split and reorder them so")
        if any(each.axis == "threadIdx.x" for each in loops):
            raise self.error(
                "threadIdx.x is the lane within a warp", "bind the warps to threadIdx.y and threadIdx.z"
            )
        self.i, self.j, self.k = (each.var for each in loops[-3:])
        self.panels = 1 if sizes[1] == 8 else 2  # of 8 columns
        self.operands = [
            self._operands(fold.reducer.name, substitute(fold.values[-1], values)) for fold in work.folds
        ]

        # A lane holds two neighbouring results in each of two rows of each panel.
        self.lane = variable("lane", 0, WARP, self.name + " fragment")
        panel, half, pair = (
            variable(n, 0, c, self.lane.owner) for n, c in (("panel", self.panels), ("half", 2), ("pair", 2))
        )
        self.result_loops = [
            loop(self.lane, axis="threadIdx.x"),
            loop(panel, kind=LoopKind.UNROLLED),
            loop(half, kind=LoopKind.UNROLLED),
            loop(pair, kind=LoopKind.VECTORIZED),
        ]
        self.result_position = {
            self.i: self.lane // 4 + 8 * half,
            self.j: 8 * panel + 2 * (self.lane % 4) + pair,
        }

    def error(self, reason: str, fix: str) -> ScheduleError:
        return ScheduleError("tensorize", repr(self.name), reason, fix)

    def _operands(self, reducer: str, term: Expr) -> tuple[Element, Element]:
        match term:
            case Apply("mul", (Cast(Element() as a), Cast(Element() as b))) if reducer == "sum":
                a, b = (b, a) if self.j in a.variables or self.i in b.variables else (a, b)
                is_half = a.dtype is b.dtype and a.dtype.computed_as is term.dtype
                if is_half and self.j not in a.variables and self.i not in b.variables:
                    return a, b
        reason = "tensor cores sum products of two float16, or two bfloat16, elements: a row's and a column's"
        raise self.error(reason, "convert the inputs in tensors of their own, or leave this step out")

    def multiply(self, leaves: Leaves, loops: Sequence[For], accumulators: Sequence[Element]) -> Body:
        """Load each fragment that `loops` need once, then multiply all pairs."""
        panel = self.result_loops[1]
        loads: list[Stmt] = []
        fragments: dict[Element, Element] = {}
        products: list[Stmt] = []
        for (a, b), accumulator in zip(self.operands, accumulators):
            for operand, outer, matrices in ((a, self.i, 4), (b, self.j, 2 * self.panels)):
                if operand not in fragments:
                    own = [each for each in loops if each.var in operand.variables]
                    name = leaves.new_name(f"{operand.buffer.name}_fragment")
                    shape = (*(each.stop for each in own), const(2 * matrices))
                    fragments[operand] = buffer(name, operand.dtype, shape, Scope.LOCAL)[
                        (*(each.var for each in own), 0)
                    ]
                    load = leaves.call(
                        f"load_{name}", {}, (self._load(fragments[operand], operand, outer, matrices),)
                    )
                    loads += [Allocate(fragments[operand].buffer), *_unrolled(own, load)]
            columns = fragments[b].buffer[(*fragments[b].indices[:-1], 4 * panel.var)]
            products.append(
                MatrixMultiply(accumulator.buffer[(*accumulator.indices[:-2], 0, 0)], fragments[a], columns)
            )
        return (replace(self.result_loops[0], body=(*loads, *_unrolled([*loops, panel], *products))),)

    def _load(self, fragment: Element, operand: Element, outer: Var, matrices: int) -> LoadMatrix:
        """Lane 8*m + r points at row r of the m-th 8 x 8 matrix. Rows run along the last dimension."""
        *slow, fast = map(simplify, operand.indices)
        for along in (self.k, outer):
            form = linear(fast).involving([along])
            if form.terms == {along: 1} and not any(along in index.variables for index in slow):
                break
        else:
            reason = f"{operand.buffer.name!r} is not contiguous along {outer.name!r} or {self.k.name!r}"
            raise self.error(reason, "make one of those loops run along its last dimension")
        matrix, row = self.lane // 8 % matrices, self.lane % 8
        # The first of these advances from one matrix to the next.
        first, second = (self.i, self.k) if outer is self.i else (self.k, self.j)
        corner = {first: 8 * (matrix % 2), second: 8 * (matrix // 2)}
        position = {var: start if var is along else start + row for var, start in corner.items()}
        source = Element(
            operand.buffer, tuple(simplify(substitute(index, position)) for index in (*slow, fast))
        )
        return LoadMatrix(fragment, source, matrices, transposed=along is not self.k)

    @property
    def tensors(self) -> set[Buffer]:
        return {operand.buffer for pair in self.operands for operand in pair}


def _unrolled(loops: Sequence[For], *body: Stmt) -> Body:
    for each in reversed(loops):
        body = (replace(each, body=body, kind=LoopKind.UNROLLED),)
    return body
