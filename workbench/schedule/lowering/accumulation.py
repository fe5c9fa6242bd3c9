"""One tensor's statements: start its accumulators, take in the terms, combine across threads, store."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from workbench.arith import bounds, linear, simplify
from workbench.errors import ScheduleError
from workbench.ir import (
    INDEX,
    INT64,
    ZERO,
    Allocate,
    AllReduce,
    Apply,
    Body,
    Buffer,
    Cast,
    Checked,
    Const,
    DType,
    Element,
    Expr,
    For,
    Invoke,
    LoopKind,
    Scope,
    Select,
    Stmt,
    Store,
    assign,
    const,
    loop,
    postorder,
    substitute,
)
from workbench.schedule.loop_nest import Guard
from workbench.schedule.lowering.bounds_inference import Outer, Window
from workbench.schedule.lowering.inner_reductions import with_reduction_loops
from workbench.schedule.lowering.launches import Work
from workbench.schedule.lowering.tensorize import TensorCores
from workbench.schedule.state import Site
from workbench.targets import BLOCK_AXES, THREAD_AXES

if TYPE_CHECKING:
    from workbench.schedule.lowering.loop_builder import Builder

_MOST_ACCUMULATORS = 4096  # for one thread; beyond that they go to global memory


class NestStatements:
    def __init__(self, builder: Builder, work: Work, window: Window | None, outer: Outer) -> None:
        self.builder, self.work, self.outer, self.is_root = builder, work, outer, window is None
        nest = work.nest
        unfolded = nest.unfold(window.origin, list(map(const, window.extents))) if window else nest.unfold()
        self.values, self.guards = unfolded.values, unfolded.guards
        self.loops = [
            loop(unfolded.variables[each.key], kind=each.kind, axis=each.axis) for each in nest.loops
        ]
        builder.sites.update({unfolded.variables[each.key]: Site(nest.name, each.key) for each in nest.loops})
        reducing = [made for made, each in zip(self.loops, nest.loops) if each.is_reduction]
        self.parts = [each for each in reducing if each.axis in BLOCK_AXES]  # with a result for each block
        self.reducing = [each for each in reducing if each not in self.parts]
        self.cores = TensorCores(work, self.loops, self.values, builder.target) if nest.tensorized else None
        if all(guard.edge_of is not None or guard.is_reduction for guard in self.guards):
            builder.exact.add(nest.name)
        if self.is_root:
            builder.labels += [(axis.name, value) for axis, value in self.values.items()]
        for each in self.loops[:-1]:  # lanes belong innermost, and nothing in a nest depends on its order
            inside = self.loops[self.loops.index(each) :]
            if each.kind is LoopKind.VECTORIZED and not self.cores and not any(map(builder.items_at, inside)):
                self.loops.remove(each)
                self.loops.append(each)

    def body(self) -> Body:
        work, loops, builder = self.work, self.loops, self.builder
        staged = {s.scope: s for s in builder.state.stagings if s.is_result and s.tensor == work.nest.name}
        depth_of = {builder.sites[each.var]: depth for depth, each in enumerate(loops)}
        first = min([len(loops) - 3 * bool(self.cores), *map(loops.index, self.reducing)])
        if Scope.LOCAL in staged and staged[Scope.LOCAL].site in depth_of:
            first = min(first, depth_of[staged[Scope.LOCAL].site] + 1)
            builder.placed.add(staged[Scope.LOCAL])
        if (shared := staged.get(Scope.SHARED)) and self.is_root:
            if self.parts:
                reason = f"{self.parts[0].var.name!r} is bound to blocks, so no block finishes any of it"
                raise shared.error(reason, "leave this step out")
            if depth_of[shared.site] >= first:
                reason = (
                    "none of it is finished inside that loop, as it is still being accumulated in registers"
                )
                raise shared.error(
                    reason, "stage it outside the reduction loops, and outside its local stage"
                )

        inner, inside = loops[first:], (*self.outer, *loops[:first])
        if not work.folds and not inner:
            return builder.nested(loops, (self._leaf("store", self._finish([])),), self.guards, self.outer)
        moving = {each.var for each in inner}
        held = any(map(builder.items_at, inner))  # then even guards on outer loops must stay inside
        late = [
            g for g in self.guards if held or g.is_reduction or not moving.isdisjoint(g.condition.variables)
        ]
        core = self._accumulate(inner, late, inside, Scope.LOCAL in staged)
        return builder.nested(
            loops[:first], core, [guard for guard in self.guards if guard not in late], self.outer
        )

    def _accumulate(self, inner: list[For], guards: list[Guard], outer: Outer, is_staged: bool) -> Body:
        work, builder = self.work, self.builder
        spatial = [each for each in inner if each not in self.reducing]
        spatial_guards = [guard for guard in guards if not guard.is_reduction]
        if self.cores:
            spatial = spatial[:-2] + self.cores.result_loops
            spatial_guards = [replace(g, condition=self._per_lane(g.condition)) for g in spatial_guards]
        tile = [each for each in spatial if not each.axis]
        across = tuple(each.axis for each in self.reducing if each.axis in THREAD_AXES)
        cells = math.prod(bounds(each.stop)[1] for each in tile)
        in_registers = (
            cells <= _MOST_ACCUMULATORS or bool(across or self.cores) or not self.is_root or is_staged
        )
        if in_registers and cells == math.inf:
            reason = "each thread would need a number of accumulators that is symbolic"
            raise ScheduleError(
                "accumulate", repr(work.nest.name), reason, "move the reduction loops further in"
            )

        types = [[part.dtype for part in fold.values] for fold in work.folds] or [[work.value.dtype]]
        states = [
            tuple(self._accumulator(dtype, tile if in_registers else None) for dtype in each)
            for each in types
        ]
        start: Body = tuple(
            Store(cell, value.astype(cell.dtype))
            for fold, state in zip(work.folds, states)
            for cell, value in zip(state, fold.reducer.identity)
        )
        body: list[Stmt] = [Allocate(cell.buffer) for state in states for cell in state if in_registers]
        if in_registers:
            for each in reversed(tile if start else []):
                start = (replace(each, body=start, kind=LoopKind.SERIAL),)
            body += start
        elif start:
            body += builder.nested(spatial, (self._leaf("start", start),), spatial_guards, outer)

        body += self._update(inner, guards, outer, states, in_registers)
        for fold, state in zip(work.folds if across else (), states):
            body.append(AllReduce(fold.reducer, state, across, tuple(each.var for each in tile)))
        if is_staged and tile and spatial[-1] is tile[-1] and self._is_contiguous(tile[-1]):
            spatial[-1] = replace(tile[-1], kind=LoopKind.VECTORIZED)
        return *body, *builder.nested(
            spatial, (self._leaf("store", self._finish(states)),), spatial_guards, outer
        )

    def _accumulator(self, dtype: DType, tile: Sequence[For] | None) -> Element:
        name = self.builder.leaves.new_name(
            f"{self.work.nest.name}_{'position' if dtype is INDEX else 'acc'}"
        )
        if tile is not None:
            return Buffer(name, dtype, tuple(e.stop for e in tile), Scope.LOCAL)[tuple(e.var for e in tile)]
        tensor = self.work.nest.tensor
        shape = (*(each.stop for each in self.parts), *tensor.buffer.shape)
        return Buffer(name, INT64 if dtype is INDEX else dtype, shape)[
            (*(e.var for e in self.parts), *tensor.axes)
        ]

    def _update(
        self,
        inner: list[For],
        guards: list[Guard],
        outer: Outer,
        states: list[tuple[Element, ...]],
        in_registers: bool,
    ) -> Body:
        work, builder = self.work, self.builder
        terms = [value for fold in work.folds for value in fold.values] or [work.value]
        around = (*outer, *inner)
        gathers = any(isinstance(node, Checked) for term in terms if term.nesting for node in postorder(term))
        on_tiles = all(builder.stagings_of(tensor, around) for term in terms for tensor in term.buffers)
        if in_registers and on_tiles and not gathers and not work.with_each_term:
            # Tiles hold zeros beyond the edges. Results there are never stored, and zero terms add nothing.
            guards = [g for g in guards if g.is_reduction and not self._adds_zeros_past(g)]
        if self.cores:
            return self._update_on_cores(self.cores, inner, guards, outer, [state[0] for state in states])

        stores: list[Stmt] = [] if work.folds else [Store(states[0][0], work.value)]
        for fold, state in zip(work.folds, states):
            stores += assign(state, fold.reducer.combine(state, fold.values))
        return builder.nested(inner, (self._leaf("update", (*stores, *work.with_each_term)),), guards, outer)

    def _update_on_cores(
        self,
        cores: TensorCores,
        inner: list[For],
        guards: list[Guard],
        outer: Outer,
        accumulators: list[Element],
    ) -> Body:
        builder, loops = self.builder, inner[:-3]
        for tensor in cores.tensors:
            stagings = builder.stagings_of(tensor, (*outer, *loops))
            if not stagings or stagings[-1].scope is not Scope.SHARED or stagings[-1].layout.order:
                reason = f"fragments of {tensor.name!r} are loaded from shared memory"
                raise cores.error(reason, "stage it in 'shared' at an outer loop, in its own layout")
        if any(map(builder.items_at, inner[-3:])) or any(
            cores.k in guard.condition.variables for guard in guards
        ):
            reason = "one instruction cannot leave out some terms, or have something placed inside it"
            raise cores.error(reason, "split the reduction by multiples of 16, and stage at outer loops")
        guarded_vars = {var for guard in guards for var in guard.condition.variables}
        fixed = [e in self.reducing or e.axis or builder.items_at(e) or e.var in guarded_vars for e in loops]
        cut = max([0, *(depth + 1 for depth, stays in enumerate(fixed) if stays)])
        return builder.nested(
            loops[:cut], cores.multiply(builder.leaves, loops[cut:], accumulators), guards, outer
        )

    def _adds_zeros_past(self, guard: Guard) -> bool:
        def is_zero_there(term: Expr) -> bool:
            match term:
                case Cast(inner):
                    return is_zero_there(inner)
                case Apply("mul", factors) if term.depth < 8:
                    return all(map(is_zero_there, factors))  # not any: 0 * inf is NaN
                case Select(_, then, Const(0)):
                    return is_zero_there(then)
                case Element(tensor, indices) if (axis := guard.edge_of) is not None:
                    return any(i is axis and n is axis.stop for i, n in zip(indices, tensor.shape))
            return False

        return all(fold.reducer.name == "sum" and is_zero_there(fold.values[0]) for fold in self.work.folds)

    def _finish(self, states: list[tuple[Element, ...]]) -> Body:
        work, tensor = self.work, self.work.nest.tensor
        if work.partials:
            part: Expr = ZERO
            for each in self.parts:
                part = part * each.stop + each.var
            cell = (part, *tensor.axes) if work.parts_first else (*tensor.axes, part)
            pairs = (pair for buffers, state in zip(work.partials, states) for pair in zip(buffers, state))
            return tuple(Store(buffer[cell], value.astype(buffer.dtype)) for buffer, value in pairs)
        results = {fold.result: fold.reducer.finish(state) for fold, state in zip(work.folds, states)}
        value = states[0][0] if states and not work.folds else substitute(work.value, results)
        return Store(tensor.buffer[tensor.axes], value), *work.with_each_result

    def _leaf(self, verb: str, body: Body) -> Invoke:
        nest = self.work.nest
        axes = nest.axes if verb == "update" else nest.tensor.axes
        name = nest.name if verb == "store" else f"{verb}_{nest.name}"
        if self.builder.inlines_reductions:
            body = with_reduction_loops(body, self.builder.leaves.new_name)
        return self.builder.leaves.call(
            name, {axis: self._per_lane(self.values[axis]) for axis in axes}, body
        )

    def _per_lane(self, expr: Expr) -> Expr:
        return simplify(substitute(expr, self.cores.result_position)) if self.cores else expr

    def _is_contiguous(self, each: For) -> bool:
        axes = self.work.nest.tensor.axes
        return (
            bounds(each.stop)[1] in (2, 4, 8, 16) and linear(self.values[axes[-1]]).terms.get(each.var) == 1
        )
