"""The updates that cover a whole tile of terms at once: on tensor cores, and of an online softmax."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from workbench import ir
from workbench.arith import simplify
from workbench.schedule.loop_nest import Guard
from workbench.schedule.lowering.bounds_inference import OuterLoops
from workbench.schedule.lowering.launches import TensorComputation
from workbench.schedule.lowering.leaves import LeafTable
from workbench.schedule.lowering.online_softmax import OnlineSoftmax, shared_exponent
from workbench.schedule.lowering.placements import Placements
from workbench.schedule.lowering.tensorize import TensorCores

_DEEPEST_PRODUCT = 5  # depth limit of the recursive search for zero factors in a product
_PARTLY_LEFT_OUT = (
    "one instruction cannot leave out some terms, or have something placed inside it",
    "split the reduction by multiples of the instruction's depth, and stage at outer loops",
)


class Phase(NamedTuple):
    """Statements, with the loops and guards that are to go around them."""

    loops: Sequence[ir.For]
    guards: Sequence[Guard]
    body: ir.Body


@dataclass
class TiledUpdates:
    """Decides which of the `loops` inside the accumulators one update covers, and which guards it needs."""

    enclosing: OuterLoops
    loops: list[ir.For]
    reducing: list[ir.For]
    guards: list[Guard]
    values: Mapping[ir.Var, ir.Expr]  # of the tensor's axes, in terms of the loops
    placements: Placements
    leaves: LeafTable

    def reads_only_tiles(self, terms: Sequence[ir.Expr], inner: Sequence[ir.For] = ()) -> bool:
        """Whether the terms are safe to compute past the edges: all reads are staged, and none is checked."""
        loops = (*self.enclosing, *inner)
        nodes = (node for term in terms if term.nesting for node in ir.postorder(term))
        is_staged = all(self.placements.stagings_of(read, loops) for term in terms for read in term.buffers)
        return is_staged and not any(isinstance(node, ir.Checked) for node in nodes)

    def are_zeros_past(self, guard: Guard, terms: Sequence[ir.Expr]) -> bool:
        """Whether the terms that a guard leaves out are zeros, when they are read from tiles."""

        def is_zero_there(term: ir.Expr, depth: int = _DEEPEST_PRODUCT) -> bool:
            match term:
                case ir.Cast(inner) | ir.Select(_, inner, ir.Const(0)) | ir.Apply("tf32", (inner,)):
                    return is_zero_there(inner, depth)
                case ir.Apply("mul", factors) if depth:
                    # One zero factor is not enough, as 0 * inf is NaN.
                    return all(is_zero_there(factor, depth - 1) for factor in factors)
                case ir.Element(tensor, indices):
                    inside = (ir.substitute(i, self.values) < n for i, n in zip(indices, tensor.shape))
                    return guard.condition in map(simplify, inside)
            return False

        return all(map(is_zero_there, terms))

    def on_cores(self, cores: TensorCores, guards: list[Guard], totals: list[ir.Element]) -> Phase:
        """The update as matrix instructions. Plain spatial loops just around them share their fragments."""
        loops, placed_at = self.loops[:-3], self.placements.at
        pairs = [(a, b) for a, b in cores.operands.values() if a is not None]
        computed = [a for a, _ in pairs if self._is_computed_here(a.buffer)]
        self._require_tiles(cores, [read for pair in pairs for read in pair if read not in computed])
        inside = ir.all_of(g.condition for g in guards if computed and cores.j not in g.condition.variables)
        # A computed operand is 0 where a guard fails, so only the other operands may need the guard.
        if len(computed) == len(pairs):
            others = [b for _, b in pairs]
            guards = [g for g in guards if g.is_reduction and not self.are_zeros_past(g, others)]
        guarded = {var for guard in guards for var in guard.condition.variables}
        if not guarded.isdisjoint((cores.i, cores.j, cores.k)):
            raise cores.error(*_PARTLY_LEFT_OUT)
        steps = [o for o in self.reducing if not (cores.covers_depth and o.kind is ir.LoopKind.UNROLLED)]
        fixed = [o for o in loops if o in steps or o.axis or placed_at(o) or o.var in guarded]
        cut = loops.index(fixed[-1]) + 1 if fixed else 0
        held: dict[ir.Element | None, ir.Element] = {}
        body: ir.Body = ()
        for operand in dict.fromkeys(computed):
            held[operand], fill = cores.from_registers(self.leaves, loops[cut:], operand, inside)
            body += fill
        body += cores.multiply(self.leaves, loops[cut:], totals, held)
        return Phase(loops[:cut], guards, cores.in_each_lane(body))

    def online_softmax(
        self, computation: TensorComputation, cores: TensorCores | None, tile: list[ir.For]
    ) -> tuple[OnlineSoftmax, Phase] | None:
        """The sums of exponentials and their update, if the last loops have columns that share a peak."""
        exponent = None if computation.with_each_term else shared_exponent(computation.folds)
        if exponent is None:
            if cores and any(a is None for a, _ in cores.operands.values()):
                raise cores.error("its reductions do not all share one maximum", "leave this step out")
            return None
        loops = self.loops[: -3 if cores else None]
        # One update covers the loops from `cut` on. Those that stay around it are `fixed`.
        is_plain = [o.kind is ir.LoopKind.SERIAL and (not cores or o in self.reducing) for o in loops]
        fixed = [n for n, o in enumerate(loops) if is_plain[n] or o.axis or self.placements.at(o)]
        cut = fixed[-1] + 1 if fixed else 0
        inner = loops[cut:]
        values = [exponent, *(fold.values[1] for fold in computation.folds)]
        exponent, *weights = (simplify(ir.substitute(value, self.values)) for value in values)
        terms = [loop for loop in inner if loop in self.reducing]
        columns = {o.var for o in inner if o not in terms} - exponent.variables
        if cores:
            self._require_tiles(cores, [b for _, b in cores.operands.values()])
            if cores.j in exponent.variables:
                raise cores.error(
                    f"its exponents differ along {cores.j.name!r}", "swap the rows and the columns"
                )
        elif all(columns.isdisjoint(weight.variables) for weight in weights):
            return None

        reducer = computation.folds[0].reducer
        assert isinstance(reducer, ir.ExpSumReducer)
        softmax = OnlineSoftmax(
            computation.nest.name, exponent, reducer.rate, weights, tile, inner, terms, cores, self.leaves
        )
        moving = {loop.var for loop in self.loops[cut:]}
        inside = [guard for guard in self.guards if not moving.isdisjoint(guard.condition.variables)]
        wide = [fold.values[1] for fold, is_wide in zip(computation.folds, softmax.has_columns) if is_wide]
        of_weights = inside
        if self.reads_only_tiles(wide, self.loops):
            of_weights = [g for g in inside if g.is_reduction and not self.are_zeros_past(g, wide)]
        if cores and of_weights:
            raise cores.error(*_PARTLY_LEFT_OUT)
        body = softmax.update([g.condition for g in inside], [g.condition for g in of_weights])
        return softmax, Phase(loops[:cut], [g for g in self.guards if g not in inside], body)

    def _is_computed_here(self, tensor: ir.Buffer) -> bool:
        """Whether `compute_at` puts the tensor in one of the loops, and no `stage` copies it after that."""
        loops = (*self.enclosing, *self.loops)
        placed = (item for loop in loops for item in self.placements.at(loop))
        is_here = any(isinstance(x, TensorComputation) and x.nest.name == tensor.name for x in placed)
        return is_here and not self.placements.stagings_of(tensor, loops)

    def _require_tiles(self, cores: TensorCores, operands: Sequence[ir.Element]) -> None:
        """Refuse operands that the tensor cores cannot get from shared memory."""
        for operand in operands:
            stagings = self.placements.stagings_of(operand.buffer, (*self.enclosing, *self.loops[:-3]))
            if not stagings or stagings[-1].scope is not ir.Scope.SHARED or stagings[-1].layout.order:
                reason = f"fragments of {operand.buffer.name!r} are loaded from shared memory"
                raise cores.error(reason, "stage it in 'shared' at an outer loop, in its own layout")
        if any(map(self.placements.at, self.loops[-3:])):
            raise cores.error(*_PARTLY_LEFT_OUT)
