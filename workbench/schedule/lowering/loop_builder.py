"""Building one launch's loop skeleton, from the inside out.

At each loop, the code inside is known, so the region that it reads of a producer or a staged tensor is too.
"""

from collections import defaultdict
from collections.abc import Sequence

from workbench import ir
from workbench.arith import bounds, simplify, slack
from workbench.errors import ScheduleError
from workbench.schedule.loop_nest import Guard, IterationDomain, Nest
from workbench.schedule.lowering.accumulation import Accumulation
from workbench.schedule.lowering.bounds_inference import (
    OuterLoops,
    Region,
    cooperative_axes,
    infer_region,
    stays_in_thread,
    without,
)
from workbench.schedule.lowering.bulk_staging import BulkTiles, fallback_note, view_of, why_not_bulk
from workbench.schedule.lowering.halos import Halo
from workbench.schedule.lowering.inner_reductions import with_reduction_loops
from workbench.schedule.lowering.launches import LaunchPlan, TensorComputation
from workbench.schedule.lowering.leaves import LeafTable
from workbench.schedule.lowering.local_staging import local_input
from workbench.schedule.lowering.placements import Placements
from workbench.schedule.lowering.scanning import Scanning
from workbench.schedule.lowering.staging import TileBuilder, covers, plan_copy, with_outer_dimensions
from workbench.schedule.scans import scans_in
from workbench.schedule.scatters import is_update
from workbench.schedule.state import LoopLevel, Staging, State
from workbench.targets import BLOCK_AXES, THREAD_AXES, Target


class LoopBuilder:
    """Builds one launch's loops. Their bodies call named statements, whose definitions are in `leaves`."""

    def __init__(self, state: State, launch: LaunchPlan, target: Target, names: set[str]) -> None:
        self.state, self.root, self.target = state, launch.root, target
        self.is_second_step = launch.finishes_split_k
        self.placements = Placements(state, launch)
        self.leaves = LeafTable(names, _has_inner_loops(state, launch))
        self.tiles = TileBuilder(self.leaves)
        self.bulk = BulkTiles(
            state, self.tiles, any(x.nest.has_producer_warp for x in (launch.root, *launch.attached.values()))
        )
        self.notes: list[str] = []  # on the steps that could not be carried out as they were asked for
        self.overshot: set[ir.Buffer] = set()  # the tensors of reductions whose loops pass their ends
        self.domain = launch.root.nest.domain()
        if (state.stagings or launch.attached) and not scans_in(launch.root.value):
            self.domain = _without_idle_waves(self.domain, launch.root.nest, state.stagings)
        self.labels = tuple((axis.name, value) for axis, value in self.domain.values.items())

    def body(self) -> ir.Body:
        body = self.bulk.around(self.tiles.distribute_copies(self._lower(self.root, self.domain, ())))
        if self.bulk.has_producer_warp and not (self.bulk.has_loads or self.notes or self.is_second_step):
            reason = "its launch makes no bulk loads for a producer warp to start"
            fix = "stage an input with bulk=True, or leave this step out"
            raise ScheduleError("specialize the warps of", repr(self.root.nest.name), reason, fix)
        return body

    def _lower(self, computation: TensorComputation, domain: IterationDomain, outer: OuterLoops) -> ir.Body:
        """One tensor's loop nest, with all that is placed in it."""
        is_root = computation is self.root
        if any(guard.is_reduction for guard in domain.guards):
            self.overshot |= computation.reads
        nest: Accumulation | Scanning = (
            Scanning(computation, domain, outer, self.placements, self.leaves)
            if scans_in(computation.value)
            else Accumulation(computation, domain, outer, is_root, self.placements, self.leaves, self.target)
        )
        core: ir.Body = ()
        for loops, guards, body in nest.phases():
            core += self._wrap_in_loops(loops, guards, body, nest.enclosing)
        return self._wrap_in_loops(nest.outer_loops, nest.outer_guards, core, outer)

    def _wrap_in_loops(
        self, loops: Sequence[ir.For], guards: Sequence[Guard], body: ir.Body, outer: OuterLoops
    ) -> ir.Body:
        """Put a body inside loops and guards, and add the producers and tiles that stand at those loops.

        A guard goes as far out as it can, but inside every loop that has a producer or a tile:
        threads that it leaves without work must still help to fill tiles.
        """
        floor = max([-1, *(depth for depth, loop in enumerate(loops) if self.placements.at(loop))])
        guards_at: dict[int, list[Guard]] = defaultdict(list)
        for guard in guards:
            depths = (depth for depth, loop in enumerate(loops) if loop.var in guard.condition.variables)
            guards_at[max([floor, *depths])].append(guard)

        for depth, loop in reversed(list(enumerate(loops))):
            conditions = []
            # The condition under which a ragged loop's bounds count may have a loop of its own.
            *ahead, loop = with_reduction_loops((loop,), self.leaves.new_name)  # type: ignore[assignment]
            for guard in guards_at[depth]:
                if guard.shortens and depth > floor and (stop := _as_stop(guard.condition, loop)) is not None:
                    loop = ir.replace(loop, stop=stop)
                else:
                    conditions.append(guard.condition)
            around = (*outer, *loops[: depth + 1])
            prologue, body = self._add_placements(ir.guarded(ir.all_of(conditions), body), around)
            body = *ahead, *prologue, ir.replace(loop, body=body)
        return ir.guarded(ir.all_of(guard.condition for guard in guards_at[-1]), body)

    def _add_placements(self, body: ir.Body, outer: OuterLoops) -> tuple[ir.Body, ir.Body]:
        """Start the body of the innermost loop in `outer` with the producers and tiles that stand there.

        Gives the prologue that a software pipeline needs before that loop, and the new body. The last to
        run is added first, since what it reads counts towards the regions of those before it.
        """
        pipelined: dict[Staging, list[ir.Use]] = {}
        rings: dict[int, dict[Staging, tuple[ir.Buffer, Region]]] = defaultdict(dict)  # by their buffers
        for item in reversed(self.placements.at(outer[-1])):
            tensor = self.state.buffer("stage", item.tensor if isinstance(item, Staging) else item.nest.name)
            writes = isinstance(item, Staging) and item.is_result
            if not (uses := self.leaves.uses(tensor, body, ir.Context(outer), writes)):
                continue
            self.placements.placed.add(item)
            if isinstance(item, TensorComputation):
                body = self._add_producer(item, uses, body, outer)
            elif item.is_result and is_update(self.root.nest.tensor):
                body = self.tiles.private_copy(item, uses, body, outer)
            elif item.is_bulk and (region := self._bulk_region(item, uses, outer)):
                if item.is_result:
                    body = self.bulk.result(item, tensor, region, body, outer)
                else:
                    rings[item.buffers] = {item: (tensor, region), **rings[item.buffers]}
            elif item.is_result:
                body = self.tiles.shared_result(item, uses, body, outer, self._stops_only_at_edges)
            elif item.scope is ir.Scope.LOCAL:
                shared = [s for s in self.placements.stagings_of(tensor, outer) if s.scope is ir.Scope.SHARED]
                body = local_input(
                    self.leaves,
                    item,
                    uses,
                    body,
                    outer,
                    shared[-1] if shared else None,
                    tensor in self.overshot,
                )
            elif item.buffers == 1:
                body = self.tiles.shared_input(item, uses, body, outer)
            elif self.state.attached.get(item.tensor) == item.level:
                reason = "it is computed in that loop, so later tiles do not exist yet"
                raise item.error(reason, "use buffers=1")
            elif self.target.has_async_copy:
                pipelined = {item: uses, **pipelined}
            else:
                reason = f"asynchronous copies need sm_80, and the {self.target.name} is {self.target.arch}"
                raise item.error(reason, "use buffers=1")
        prologue: ir.Body = ()
        if pipelined:
            prologue, body = self.tiles.pipelined_inputs(pipelined, body, outer)
        for ring in rings.values():
            early, body = self.bulk.inputs(ring, body, outer)
            prologue = early + prologue
        return prologue, body

    @property
    def _stops_only_at_edges(self) -> bool:
        """Whether the guards skip only results beyond the tensor's edges."""
        return all(guard.edge_of is not None or guard.is_reduction for guard in self.domain.guards)

    def _bulk_region(self, staging: Staging, uses: list[ir.Use], outer: OuterLoops) -> Region | None:
        """The region to copy in bulk. None, with a note on why, if the block's threads must copy it."""
        if not self.target.has_bulk_copy:
            reason = f"bulk copies need sm_90, and the {self.target.name} is {self.target.arch}"
            raise staging.error(reason, "leave out `bulk`")
        tensor, region = uses[0].element.buffer, plan_copy(staging, uses, outer).region
        tiles = [other for other in self.placements.stagings_of(tensor, outer[:-1]) if other is not staging]
        why: str | None
        inlined = self.state.recomputed.get(tensor.name)
        if tiles or tensor.name in self.state.attached or (inlined and not view_of(self.state, inlined)):
            why = "its values are computed or kept on the chip, and bulk copies start from global memory"
        elif staging.is_result and not (
            self._stops_only_at_edges and covers(uses[0], region, without(outer, THREAD_AXES))
        ):
            why = "a block does not compute all of its tile"
        else:
            why = why_not_bulk(staging, tensor, region, bool(inlined))
        if why:
            self.notes.append(fallback_note(tensor, why))
        return None if why else region

    def _add_producer(
        self, producer: TensorComputation, reads: list[ir.Use], body: ir.Body, outer: OuterLoops
    ) -> ir.Body:
        """Carry out a `compute_at`: compute the region that a body reads into a tile, before that body.

        The tile is in registers if each thread reads only what it computed, and else in shared memory.
        """
        tensor, level = producer.nest.tensor.buffer, self.state.attached[producer.nest.name]
        for loop in producer.nest.loops:
            if loop.axis in BLOCK_AXES:
                reason = f"{loop.name!r} is bound to {loop.axis}, and blocks cannot read each other's values"
                fix = f"leave out the step that binds '{tensor.name}.{loop.name}', or bind it to threads"
                raise self.state.misplaced(tensor.name, reason, fix)
        # Threads that share the work compute what all of them need, not each what it needs itself.
        sharing = self.placements.bound_axes(producer) | cooperative_axes(reads)
        axes = tuple(axis for axis in THREAD_AXES if axis in sharing and any(o.axis == axis for o in outer))
        fixed = without(outer, axes)
        if staging := self.placements.of_results.get((tensor.name, ir.Scope.SHARED)):
            self.placements.placed.add(staging)
            if staging.is_bulk:
                raise staging.error("it is computed in that tile, and never copied", "leave out `bulk`")
        is_private = not (sharing - {None} or staging or tensor in self.overshot or scans_in(producer.value))
        halo = Halo.of(self.leaves, reads, body, outer) if is_private else None
        # Fragments pass from one product to the next only if they are whole.
        clip = not (producer.nest.tensorized and self.state.nests[level.tensor].tensorized)
        reads, region = (halo.reads, halo.region) if halo else (reads, infer_region(reads, fixed, clip))
        for scan in scans_in(producer.value):
            place = producer.nest.axes.index(scan.axis)
            if (
                region.origin[place] is not ir.ZERO
                or ir.const(region.extents[place]) is not tensor.shape[place]
            ):
                reason = "that loop reads a part of a line, and a scan must run along all of it"
                raise self.state.misplaced(tensor.name, reason, "place it at a loop over whole lines")
        fill = self._lower(producer, producer.nest.domain(region.origin, region.extents), fixed)
        writes = self.leaves.uses(tensor, fill, ir.Context(fixed), writes=True)
        in_registers = not staging and stays_in_thread(writes, reads, region, fixed)
        scope = ir.Scope.LOCAL if in_registers else ir.Scope.SHARED
        # Threads that do not share the work each get a slice of the shared buffer.
        slices = [] if in_registers else [loop for loop in fixed if loop.axis in THREAD_AXES]
        if any(not isinstance(loop.stop, ir.Const) for loop in slices):
            reason = "it needs shared memory for a number of threads that is symbolic"
            raise self.state.misplaced(tensor.name, reason, "split the outer loop before binding it")
        tile = self.tiles.new_tile(tensor, scope, (*(loop.stop for loop in slices), *tensor.shape))

        def in_tile(element: ir.Element) -> ir.Element:
            return ir.Element(tile, (*(loop.var for loop in slices), *element.indices))

        if halo:
            self.leaves.rewrite(tensor, body, halo.edges.plain)
            fill += halo.fill(in_tile)
        self.leaves.redirect_stores(tensor, fill, in_tile)
        self.leaves.redirect_loads(tensor, body, in_tile)
        extents = (*(bounds(loop.stop)[1] for loop in slices), *region.extents)
        layout = with_outer_dimensions(staging.layout, len(slices)) if staging else ir.Layout()
        allocation = ir.Allocate(tile, (*(ir.ZERO for _ in slices), *region.origin), extents, layout)
        return allocation, *(fill if in_registers and not axes else (ir.Cooperative(axes, fill),)), *body


def _has_inner_loops(state: State, launch: LaunchPlan) -> bool:
    """Whether a term or a result may hold a loop of its own, as that of an inlined reduction."""
    roots = (root for x in (launch.root, *launch.attached.values()) for root in (x.value, *x.terms))
    bodies = [*roots, *(nest.tensor.body for nest in state.inlined.values())]
    return any(ir.nodes_of_kind(body, (ir.Reduce, ir.Iterate, ir.Ranked)) for body in bodies)


def _without_idle_waves(domain: IterationDomain, nest: Nest, stagings: Sequence[Staging]) -> IterationDomain:
    """End a block's loop over tiles at its last one. Under a guard, it would still fill tiles after that."""
    depth = next((n for n, loop in enumerate(nest.loops) if loop.axis not in BLOCK_AXES), 0)
    outside = {LoopLevel(nest.name, loop.key) for loop in nest.loops[:depth]}
    if not depth or any(staging.is_result and staging.level in outside for staging in stagings):
        return domain
    loop, wave, inner = nest.loops[depth], domain.variables[depth], domain.variables[depth + 1 :]
    holds_results = not loop.is_reduction and loop.key not in nest.tensorized  # and so their stores
    for guard in domain.guards if inner and holds_results else ():
        if guard.edge_of is not None or guard.is_reduction or not guard.condition.variables.isdisjoint(inner):
            continue
        waves = ir.loop(wave, kind=loop.kind, axis=loop.axis)
        # With fewer tiles than blocks there is one wave, which the guard no longer mentions.
        is_only_wave = waves.stop is ir.ONE and (room := slack(guard.condition)) is not None
        condition = wave <= room.expr() if is_only_wave and room is not None else guard.condition
        if (stop := _as_stop(condition, waves)) is not None:
            return domain._replace(guards=[g for g in domain.guards if g is not guard], stops={wave: stop})
    return domain


def _as_stop(condition: ir.Expr, loop: ir.For) -> ir.Expr | None:
    """The loop's stop with a guard such as `2*i + j < n` folded in, or None if the guard must stay."""
    form = slack(condition)
    if form is None or loop.axis or loop.kind is not ir.LoopKind.SERIAL:
        return None
    own = form.involving([loop.var])
    if list(own.terms) != [loop.var] or own.terms[loop.var] > 0:
        return None
    return simplify(ir.apply("min", loop.stop, (form - own).expr() // -own.terms[loop.var] + 1))
