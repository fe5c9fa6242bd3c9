"""Building one launch's loop skeleton, from the inside out.

At each loop, the code inside is known, so the window that it reads of a producer or a staged tensor is too.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from workbench.arith import bounds, simplify, slack
from workbench.ir import (
    ZERO,
    Allocate,
    Body,
    Buffer,
    Const,
    Context,
    Cooperative,
    Element,
    Expr,
    For,
    Layout,
    LoopKind,
    Scope,
    Use,
    Var,
    all_of,
    apply,
    guarded,
)
from workbench.schedule.loop_nest import Guard
from workbench.schedule.lowering.accumulation import NestStatements
from workbench.schedule.lowering.bounds_inference import Outer, stays_in_thread, team_axes, window_of, without
from workbench.schedule.lowering.launches import Launch, Work
from workbench.schedule.lowering.leaves import Leaves
from workbench.schedule.lowering.staging import Tiles, with_outer_dimensions
from workbench.schedule.state import Site, Staging, State
from workbench.targets import BLOCK_AXES, THREAD_AXES, Target


class Builder:
    def __init__(self, state: State, launch: Launch, target: Target, names: set[str]) -> None:
        state = replace(state, stagings=()) if launch.folds_parts else state
        self.state, self.launch, self.target = state, launch, target
        self.leaves = Leaves(names)
        self.tiles = Tiles(self.leaves)
        self.sites: dict[Var, Site] = {}
        self.placed: set[Work | Staging] = set()
        self.exact: set[str] = set()  # tensors whose guards leave out only what lies beyond their edges
        self.labels: list[tuple[str, Expr]] = []
        self.inlines_reductions = any(nest.reduction_axes for nest in state.inlined.values())

        # In the order that they run: inputs, then producers before their readers; shared before local.
        rank = {name: place for place, name in enumerate(state.nests)}
        entries: list[tuple[tuple[int, int], Site, Work | Staging]] = [
            *(((rank[name], 0), state.attached[name], work) for name, work in launch.attached.items()),
            *(((rank.get(s.tensor, -1), 1 + (s.scope is Scope.LOCAL)), s.site, s) for s in state.stagings),
        ]
        self.items: dict[Site, list[Work | Staging]] = defaultdict(list)
        self.held: dict[tuple[str, Scope], Staging] = {}  # results that get there without a copy
        for _, site, item in sorted(entries, key=lambda entry: entry[0]):
            match item:
                case Staging(tensor, scope) if item.is_result and (
                    scope is Scope.LOCAL or tensor in launch.attached
                ):
                    self.held[tensor, scope] = item
                case _:
                    self.items[site].append(item)

    def body(self) -> Body:
        return self.tiles.distribute(NestStatements(self, self.launch.root, None, ()).body())

    def items_at(self, each: For) -> list[Work | Staging]:
        return self.items.get(self.sites[each.var], []) if each.var in self.sites else []

    def stagings_of(self, tensor: Buffer, outer: Sequence[For]) -> list[Staging]:
        """Those that serve reads inside the loops, outermost first."""
        items = (item for each in outer for item in self.items_at(each))
        return [
            item
            for item in items
            if isinstance(item, Staging) and item.tensor == tensor.name and not item.is_result
        ]

    def nested(self, loops: Sequence[For], core: Body, guards: Sequence[Guard], outer: Outer) -> Body:
        """The loops around `core`, with what is placed at them.

        A guard goes as far out as it can, but inside all loops that have something placed:
        threads that it leaves without work must still help to fill tiles.
        """
        floor = max([-1, *(depth for depth, each in enumerate(loops) if self.items_at(each))])
        at_depth: dict[int, list[Guard]] = defaultdict(list)
        for guard in guards:
            at_depth[
                max([floor, *(d for d, each in enumerate(loops) if each.var in guard.condition.variables)])
            ].append(guard)

        body = core
        for depth, each in reversed(list(enumerate(loops))):
            conditions = []
            for guard in at_depth[depth]:
                if guard.shortens and depth > floor and (stop := _as_stop(guard.condition, each)) is not None:
                    each = replace(each, stop=stop)
                else:
                    conditions.append(guard.condition)
            before, body = self._place(each, guarded(all_of(conditions), body), (*outer, *loops[: depth + 1]))
            body = *before, replace(each, body=body)
        return guarded(all_of(guard.condition for guard in at_depth[-1]), body)

    def _place(self, each: For, body: Body, outer: Outer) -> tuple[Body, Body]:
        """What goes before the loop, and its body with the producers and tiles that belong at its start."""
        rotating: dict[Staging, list[Use]] = {}
        for item in reversed(self.items_at(each)):
            tensor = (
                item.nest.tensor.buffer if isinstance(item, Work) else self.state.buffer("stage", item.tensor)
            )
            found = self.leaves.uses(
                tensor, body, Context(outer), writes=isinstance(item, Staging) and item.is_result
            )
            if not found:
                continue
            self.placed.add(item)
            if isinstance(item, Work):
                body = self._produce(item, found, body, outer)
            elif item.is_result:
                body = self.tiles.shared_result(item, found, body, outer, item.tensor in self.exact)
            elif item.scope is Scope.LOCAL:
                shared = [each for each in self.stagings_of(tensor, outer) if each.scope is Scope.SHARED]
                body = self.tiles.local_input(item, found, body, outer, shared[-1] if shared else None)
            elif item.buffers == 1:
                body = self.tiles.shared_input(item, found, body, outer)
            elif self.state.attached.get(item.tensor) == item.site:
                raise item.error(
                    "it is computed in that loop, so later tiles do not exist yet", "use buffers=1"
                )
            elif self.target.has_async_copy:
                rotating = {item: found, **rotating}
            else:
                reason = f"asynchronous copies need sm_80, and the {self.target.name} is {self.target.arch}"
                raise item.error(reason, "use buffers=1")
        return self.tiles.rotating_inputs(rotating, body, outer) if rotating else ((), body)

    def _produce(self, work: Work, reads: list[Use], body: Body, outer: Outer) -> Body:
        tensor = work.nest.tensor.buffer
        for each in work.nest.loops:
            if each.axis in BLOCK_AXES:
                reason = f"{each.name!r} is bound to {each.axis}, and blocks cannot read each other's values"
                fix = f"leave out the step that binds '{tensor.name}.{each.name}', or bind it to threads"
                raise self.state.misplaced(tensor.name, reason, fix)
        # Threads that share the work compute what all of them need, not each what it needs itself.
        bound_outside = {each.axis for each in outer}
        axes = tuple(
            a for a in THREAD_AXES if a in self._thread_axes(work) | team_axes(reads) and a in bound_outside
        )
        fixed = without(outer, axes)
        window = window_of(reads, fixed, clip=True)
        producer = NestStatements(self, work, window, fixed).body()

        staging = self.held.get((tensor.name, Scope.SHARED))
        in_registers = not staging and stays_in_thread(
            self.leaves.uses(tensor, producer, Context(fixed), writes=True), reads, window, fixed
        )
        scope = Scope.LOCAL if in_registers else Scope.SHARED
        # Threads that do not share the work each get a slice of the shared buffer.
        slices = [] if in_registers else [each for each in fixed if each.axis in THREAD_AXES]
        if any(not isinstance(each.stop, Const) for each in slices):
            reason = "it needs shared memory for a number of threads that is symbolic"
            raise self.state.misplaced(tensor.name, reason, "split the outer loop before binding it")
        name = self.leaves.new_name(f"{tensor.name}_{scope}")
        tile = Buffer(name, tensor.dtype, (*(each.stop for each in slices), *tensor.shape), scope)

        def in_tile(element: Element) -> Element:
            return Element(tile, (*(each.var for each in slices), *element.indices))

        self.leaves.redirect_stores(tensor, producer, in_tile)
        self.leaves.redirect(tensor, body, in_tile)
        extents = (*(bounds(each.stop)[1] for each in slices), *window.extents)
        layout = with_outer_dimensions(staging.layout, len(slices)) if staging else Layout()
        allocation = Allocate(tile, (*(ZERO for _ in slices), *window.origin), extents, layout)
        self.placed.update([staging] if staging else [])
        return allocation, *(producer if in_registers and not axes else (Cooperative(axes, producer),)), *body

    def _thread_axes(self, work: Work) -> set[str | None]:
        """Those that a producer, or one computed inside it, binds."""
        axes = {each.axis for each in work.nest.loops} | ({"threadIdx.x"} if work.nest.tensorized else set())
        inside = (
            item for each in work.nest.loops for item in self.items.get(Site(work.nest.name, each.key), ())
        )
        return axes.union(*(self._thread_axes(item) for item in inside if isinstance(item, Work)))


def _as_stop(condition: Expr, each: For) -> Expr | None:
    """The loop's stop with a guard such as `2*i + j < n` folded in."""
    form = slack(condition)
    if form is None or each.axis or each.kind is not LoopKind.SERIAL:
        return None
    own = form.involving([each.var])
    if list(own.terms) != [each.var] or own.terms[each.var] > 0:
        return None
    return simplify(apply("min", each.stop, (form - own).expr() // -own.terms[each.var] + 1))
