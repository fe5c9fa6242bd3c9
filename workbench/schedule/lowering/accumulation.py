"""Lowering one tensor: initialize its accumulators, add the terms, combine across threads, and store.

for i:                          the outer loops
    for j: acc[j] = 0           start
    for k:
        for j: acc[j] += ...    update, in the inner loops
    for j: C[i, j] = acc[j]     store
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import zip_longest

from workbench import ir
from workbench.arith import bounds, linear, simplify
from workbench.errors import ScheduleError
from workbench.schedule.indexing import ravel
from workbench.schedule.loop_nest import Guard, IterationDomain
from workbench.schedule.lowering.bounds_inference import OuterLoops
from workbench.schedule.lowering.launches import TensorComputation, global_buffer
from workbench.schedule.lowering.leaves import LeafTable
from workbench.schedule.lowering.loop_bounds import common_conditions, shortened
from workbench.schedule.lowering.mask_tests import data_parts, only_where
from workbench.schedule.lowering.masks import Mask, mask_of
from workbench.schedule.lowering.placements import Placements
from workbench.schedule.lowering.sweeps import LEAST_TERMS, MOST_CELLS, Sweeps, guarded_loops, plan_sweeps
from workbench.schedule.lowering.tensorize import TensorCores
from workbench.schedule.lowering.tiled_updates import Phase, TiledUpdates
from workbench.schedule.lowering.warpgroups import WarpgroupCores
from workbench.schedule.state import LoopLevel
from workbench.targets import BLOCK_AXES, THREAD_AXES, Target

_MOST_ACCUMULATORS = 4096  # for one thread; beyond that they go to global memory

Accumulators = list[tuple[ir.Element, ...]]  # for each fold, a cell for each part of its state
States = Sequence[tuple[ir.Expr, ...]]


class Accumulation:
    """Splits a tensor's loops into those outside and inside its accumulators, and builds each `Phase`."""

    def __init__(
        self,
        computation: TensorComputation,
        domain: IterationDomain,
        outer: OuterLoops,
        is_root: bool,
        placements: Placements,
        leaves: LeafTable,
        target: Target,
    ) -> None:
        if domain.spelt:
            folds = (
                replace(f, values=tuple(map(domain.with_loop_indices, f.values))) for f in computation.folds
            )
            computation = replace(computation, folds=tuple(folds))
        self.computation, self.nest, self.values = computation, computation.nest, domain.values
        self.is_root, self.placements, self.leaves = is_root, placements, leaves
        nest, loops = self.nest, []
        self.reducing: list[ir.For] = []  # the reduction loops within a block
        self.split_k: list[ir.For] = []  # those that are bound to blocks
        for loop, var in zip(nest.loops, domain.variables):
            loops.append(ir.loop(var, kind=loop.kind, axis=loop.axis))
            if var in domain.stops:
                loops[-1] = replace(loops[-1], stop=domain.stops[var])
            placements.levels[var] = LoopLevel(nest.name, loop.key)
            if loop.is_reduction:
                (self.split_k if loop.axis in BLOCK_AXES else self.reducing).append(loops[-1])
        cores = WarpgroupCores if nest.instruction == "wgmma" else TensorCores
        self.cores = (
            cores(computation, loops, self.values, target, placements.on_chip) if nest.tensorized else None
        )
        # Vectorized loops move innermost. Only placements depend on the order of a nest's loops.
        for lanes in [loop for loop in loops[:-1] if loop.kind is ir.LoopKind.VECTORIZED and not self.cores]:
            if not any(map(placements.at, loops[loops.index(lanes) :])):
                loops.append(loops.pop(loops.index(lanes)))

        depth = self._accumulator_depth(loops)
        self.outer_loops, self.inner_loops = loops[:depth], loops[depth:]
        self.enclosing = (*outer, *self.outer_loops)
        inner_variables = {loop.var for loop in self.inner_loops}
        has_placements = any(map(placements.at, self.inner_loops))  # then all guards must stay inside
        self.outer_guards = [
            guard
            for guard in domain.guards
            if not (has_placements or guard.is_reduction or inner_variables & guard.condition.variables)
        ]
        self.inner_guards = [guard for guard in domain.guards if guard not in self.outer_guards]
        self._skip_masked_terms()
        self.tiled = TiledUpdates(
            self.enclosing,
            self.inner_loops,
            self.reducing,
            self.inner_guards,
            self.values,
            placements,
            leaves,
        )

    def _skip_masked_terms(self) -> None:
        """Shorten the serial reduction loops to the iterations in which the mask lets a term through."""
        computation, loops, placed_at = self.computation, self.inner_loops, self.placements.at
        found = (
            ()
            if computation.with_each_term
            else common_conditions(computation.folds, self.nest.reduction_axes)
        )
        # A loop's bounds are in no leaf, so they can read only what is in global memory.
        found = [condition for condition in found if condition.buffers.isdisjoint(self.placements.on_chip)]
        conditions = []
        for condition in found:
            index = simplify(ir.substitute(condition.operands[0], self.values))
            rows = {var for part in data_parts(index) for var in part.variables}
            edges = [
                g.condition
                for g in self.inner_guards
                if not (g.is_reduction or rows.isdisjoint(g.condition.variables))
            ]
            conditions.append(only_where(edges, index) >= 0)
        for depth, loop in enumerate(loops if conditions else ()):
            if loop in self.reducing and not loop.axis and loop.kind is ir.LoopKind.SERIAL:
                # All of a block's threads must make the same trips through a loop that fills tiles.
                is_shared = any(map(placed_at, loops[depth:]))
                around = [o for o in (*self.enclosing, *loops[:depth]) if is_shared and o.axis in THREAD_AXES]
                inside = {o.var for o in (*around, *loops[depth + 1 :])}
                short = shortened(loop, conditions, lambda atom: not inside.isdisjoint(atom.variables))  # noqa: B023
                loops[depth] = self.reducing[self.reducing.index(loop)] = short
        if conditions:  # if all is masked, the first position must still win
            folds = (replace(fold, reducer=_from_first_position(fold.reducer)) for fold in computation.folds)
            self.computation = replace(computation, folds=tuple(folds))

    def _accumulator_depth(self, loops: list[ir.For]) -> int:
        """The accumulators' loop depth: outside all reduction loops, and no deeper than a local stage."""
        depth_of = {self.placements.levels[loop.var]: depth for depth, loop in enumerate(loops)}
        depth = min([len(loops) - len(self.nest.tensorized), *map(loops.index, self.reducing)])
        if local := self.placements.of_results.get((self.nest.name, ir.Scope.LOCAL)):
            depth = min(depth, depth_of[local.level] + 1)
            self.placements.placed.add(local)
        if self.is_root and (shared := self.placements.of_results.get((self.nest.name, ir.Scope.SHARED))):
            if self.split_k:
                reason = f"{self.split_k[0].var.name!r} is bound to blocks, so no block finishes any of it"
                raise shared.error(reason, "leave this step out")
            if depth_of[shared.level] >= depth:
                raise shared.error(
                    "none of it is finished inside that loop, as it is still being accumulated in registers",
                    "stage it outside the reduction loops, and outside its local stage",
                )
        return depth

    def phases(self) -> Iterator[Phase]:
        """What runs inside the outer loops, in order: start, update, combine across threads, and store.

        A thread has an accumulator for each iteration of its unbound inner loops that are not reductions.
        A tensor without reductions that is staged locally collects its values in the same way.
        """
        folds = self.computation.folds
        if not folds and not self.inner_loops:
            yield Phase((), (), self._store([]))
            return
        spatial = [loop for loop in self.inner_loops if loop not in self.reducing]
        guards = [guard for guard in self.inner_guards if not guard.is_reduction]
        if self.cores:
            spatial = spatial[:-2] + self.cores.result_loops
            guards = [replace(guard, condition=self._per_lane(guard.condition)) for guard in guards]
        after = self._loops_after_terms(spatial)
        tile = [loop for loop in spatial if not loop.axis and loop not in after]
        counters = tuple(loop.var for loop in tile)
        across = tuple(loop.axis for loop in self.reducing if loop.axis in THREAD_AXES)
        is_staged = (self.nest.name, ir.Scope.LOCAL) in self.placements.of_results
        cells = math.prod(bounds(loop.stop)[1] for loop in tile)
        needs_registers = bool(across or self.cores) or is_staged or not self.is_root
        if needs_registers and cells == math.inf:
            reason = "each thread would need a number of accumulators that is symbolic"
            fix = "move the reduction loops further in"
            raise ScheduleError("accumulate", repr(self.nest.name), reason, fix)
        in_registers = needs_registers or cells <= _MOST_ACCUMULATORS

        if (
            in_registers
            and not after
            and (shared := self.tiled.online_softmax(self.computation, self.cores, tile))
        ):
            softmax, update = shared
            yield from (Phase((), (), softmax.start()), update, Phase((), (), softmax.combine(across)))
            yield self._storing(spatial, tile, guards, softmax.states)
            return

        states = [
            tuple(self._accumulator(value, tile if in_registers else None) for value in values)
            for values in [fold.values for fold in folds] or [(self.computation.value,)]
        ]
        pairs = (pair for fold, state in zip(folds, states) for pair in zip(state, fold.reducer.identity))
        start = tuple(ir.Store(cell, identity) for cell, identity in pairs)
        if in_registers:
            allocations = (ir.Allocate(cell.buffer) for state in states for cell in state)
            yield Phase((), (), (*allocations, *ir.loops(counters, start)))
        elif start:
            yield Phase(spatial, guards, self._leaf("start_", self.nest.tensor.axes, start))
        first = {loop.var: ir.ZERO for loop in after if in_registers}
        update = self._update(states, in_registers, [o for o in self.inner_loops if o.var not in first])
        yield update._replace(body=ir.substitute(update.body, first))
        for fold, state in zip(folds if across else (), states):
            yield Phase((), (), (ir.AllReduce(fold.reducer, state, across, counters),))
        yield self._storing(spatial, tile, guards, states)

    def _storing(
        self, spatial: list[ir.For], tile: list[ir.For], guards: list[Guard], states: States
    ) -> Phase:
        is_staged = (self.nest.name, ir.Scope.LOCAL) in self.placements.of_results
        if is_staged and tile and spatial[-1] is tile[-1] and self._can_store_widely(tile[-1]):
            spatial[-1] = replace(tile[-1], kind=ir.LoopKind.VECTORIZED)
        if self.computation.folds and self.tiled.reads_only_tiles([self.computation.value]):
            guards = [guard for guard in guards if not guard.inside_region]  # nothing uses those cells
        return Phase(spatial, guards, self._store(states))

    def _loops_after_terms(self, spatial: Sequence[ir.For]) -> list[ir.For]:
        """The inner loops that no term depends on, like a stack's `which`. They choose what is stored."""
        computation = self.computation
        if not computation.folds or self.cores:
            return []
        stored = [s.target for s in ir.walk(computation.with_each_term) if isinstance(s, ir.Store)]
        indices = [
            self.values.get(var, var) for term in (*computation.terms, *stored) for var in term.variables
        ]
        needed = [*indices, *(guard.condition for guard in self.inner_guards)]
        used = {var for root in needed for var in root.variables}
        return [o for o in spatial if not (o.axis or o.var in used or self.placements.at(o))]

    def _accumulator(self, like: ir.Expr, tile: Sequence[ir.For] | None) -> ir.Element:
        """A new accumulator's element: in registers, indexed by the `tile` loops, or global if it is None."""
        name = self.leaves.new_name(f"{self.nest.name}_{'position' if like.dtype is ir.INDEX else 'acc'}")
        loops, tensor = self.split_k if tile is None else tile, self.nest.tensor
        shape, indices = tuple(loop.stop for loop in loops), tuple(loop.var for loop in loops)
        if tile is None:
            return global_buffer(name, like, shape + tensor.buffer.shape)[indices + tensor.axes]
        return ir.Buffer(name, like.dtype, shape, ir.Scope.LOCAL)[indices]

    def _update(self, states: Accumulators, in_registers: bool, loops: list[ir.For]) -> Phase:
        """The phase that combines each term into the accumulators."""
        computation, guards = self.computation, self.inner_guards
        terms = computation.terms or [computation.value]
        if (
            in_registers
            and not computation.with_each_term
            and self.tiled.reads_only_tiles(terms, self.inner_loops)
        ):
            # Tiles hold zeros beyond the edges. Results there are never stored, and zero terms add nothing.
            is_sum = all(fold.reducer.name == "sum" for fold in computation.folds)
            guards = [
                g for g in guards if g.is_reduction and not (is_sum and self.tiled.are_zeros_past(g, terms))
            ]
        if self.cores:
            return self.tiled.on_cores(self.cores, guards, [state[0] for state in states])
        if in_registers and (swept := self._update_in_sweeps(states, loops, guards)):
            return swept
        folds, mask = computation.folds, Mask()
        if len(folds) == 1 and not computation.with_each_term:
            free = [o for n, o in enumerate(loops) if not any(map(self.placements.at, loops[n:]))]
            mask = mask_of(
                folds[0], self.values, loops, [o for o in free if not o.axis and o not in self.reducing]
            )
            folds = (replace(folds[0], values=mask.values or folds[0].values),)
        stores: ir.Body = () if folds else (ir.Store(states[0][0], computation.value),)
        for fold, state in zip(folds, states):
            stores += ir.assign(state, fold.reducer.combine(state, fold.values))
        update = self._leaf(
            "update_", self.nest.axes, ir.substitute(stores, mask.solved) + computation.with_each_term
        )
        guards = [*guards, *(Guard(condition, True) for condition in mask.conditions)]
        return Phase(
            [loop for loop in loops if loop.var not in mask.solved],
            [replace(guard, condition=ir.substitute(guard.condition, mask.solved)) for guard in guards],
            ir.substitute(update, mask.solved),
        )

    def _update_in_sweeps(
        self, states: Accumulators, loops: list[ir.For], guards: list[Guard]
    ) -> Phase | None:
        """The update, if a reducer has sweeps and the innermost loops are unrolled over enough terms."""
        folds = self.computation.folds
        if not any(isinstance(fold.reducer, ir.SweepingReducer) for fold in folds):
            return None
        fixed = [o for o in loops if o.kind is not ir.LoopKind.UNROLLED or self.placements.at(o)]
        cut = loops.index(fixed[-1]) + 1 if fixed else 0
        tile = [loop.var for loop in loops[cut:]]
        terms = [loop.var for loop in loops[cut:] if loop in self.reducing]
        results = [var for var in tile if var not in terms]
        count, cells = (math.prod(bounds(var)[1] + 1 for var in some) for some in (terms, tile))
        if count < LEAST_TERMS or cells > MOST_CELLS:
            return None
        plans = [
            plan_sweeps(fold, state, results, terms, self.leaves.new_name)
            if isinstance(fold.reducer, ir.SweepingReducer)
            else Sweeps((), [ir.assign(state, fold.reducer.combine(state, fold.values))], ())
            for fold, state in zip(folds, states)
        ]
        plans.append(Sweeps((), [self.computation.with_each_term], ()))
        inside = [guard for guard in guards if not guard.condition.variables.isdisjoint(tile)]
        body = tuple(statement for plan in plans for statement in plan.before)
        for sweep in zip_longest(*(plan.each_term for plan in plans), fillvalue=()):
            leaf = self._leaf("update_", self.nest.axes, ir.as_body(sweep))
            body += guarded_loops(tile, [guard.condition for guard in inside], leaf)
        body += tuple(statement for plan in plans for statement in plan.after)
        return Phase(loops[:cut], [guard for guard in guards if guard not in inside], body)

    def _store(self, states: States) -> ir.Body:
        """The leaf that stores a finished element, or with split-K, this block's part of it."""
        computation, tensor, folds = self.computation, self.nest.tensor, self.computation.folds
        if computation.partials:
            part = ravel([loop.var for loop in self.split_k], [loop.stop for loop in self.split_k])
            cell = (part, *tensor.axes) if computation.parts_first else (*tensor.axes, part)
            pairs = (pair for parts, state in zip(computation.partials, states) for pair in zip(parts, state))
            return self._leaf("", tensor.axes, tuple(ir.Store(parts[cell], value) for parts, value in pairs))
        if computation.only_evaluates:
            when, *values = computation.only_evaluates
            lets = [ir.Let(ir.temporary(f"checked{n}", value.dtype), value) for n, value in enumerate(values)]
            return self._leaf("check_", tensor.axes, ir.guarded(when, tuple(lets)))
        if isinstance(update := computation.value, ir.Update):
            target, is_atomic = tensor.buffer[update.cell], self.nest.is_atomic or not update.is_distinct
            plain = ir.Store(target, ir.updated(update.op, target, update.value))
            change = ir.Atomic(update.op, target, update.value) if is_atomic else plain
            return self._leaf("", tensor.axes, ir.guarded(update.when, (change,)))
        results = {var: x for fold, state in zip(folds, states) for var, x in fold.finished(state).items()}
        value = states[0][0] if states and not folds else ir.substitute(computation.value, results)
        store = ir.Store(tensor.buffer[tensor.axes], value)
        return self._leaf("", tensor.axes, (store, *ir.substitute(computation.with_each_result, results)))

    def _leaf(self, prefix: str, axes: Sequence[ir.Var], body: ir.Body) -> ir.Body:
        """Define `body` as a leaf whose parameters are `axes`, and call it with the loops' indices."""
        arguments = {axis: self._per_lane(self.values[axis]) for axis in axes}
        return (self.leaves.call(prefix + self.nest.name, arguments, body),)

    def _per_lane(self, expr: ir.Expr) -> ir.Expr:
        """On tensor cores, the expression at the row and column of the result that a lane holds."""
        return simplify(ir.substitute(expr, self.cores.result_position)) if self.cores else expr

    def _can_store_widely(self, loop: ir.For) -> bool:
        """Whether a loop runs over one vector of neighbouring elements in a row of the tensor."""
        is_vector = bounds(loop.stop)[1] in (2, 4, 8, 16)
        return is_vector and linear(self.values[self.nest.tensor.axes[-1]]).terms.get(loop.var) == 1


def _from_first_position(reducer: ir.Reducer) -> ir.Reducer:
    return replace(reducer, identity=(ir.ZERO, *reducer.identity[1:])) if reducer.locates else reducer
