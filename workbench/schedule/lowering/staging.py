"""Staging: copying a window of a tensor between global memory and a tile in shared memory or registers."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from workbench.arith import facts_of, known_factor, linear, never_negative, prove, simplify
from workbench.ir import (
    TRUE,
    ZERO,
    Allocate,
    Body,
    Buffer,
    Cast,
    CommitCopies,
    Const,
    Context,
    Cooperative,
    Element,
    Expr,
    For,
    If,
    Invoke,
    Layout,
    LoopKind,
    Scope,
    Select,
    Stmt,
    Store,
    Use,
    Var,
    WaitCopies,
    all_of,
    const,
    guarded,
    loop,
    map_statements,
    substitute,
    variable,
    walk,
)
from workbench.schedule.lowering.bounds_inference import (
    Outer,
    Window,
    team_axes,
    thread_ids,
    window_of,
    without,
)
from workbench.schedule.lowering.leaves import Leaves, is_gathered
from workbench.schedule.lowering.register_tiles import View, own_cells
from workbench.schedule.state import Staging
from workbench.targets import BLOCK_AXES, THREAD_AXES, WIDEST_ACCESS

_MOST_UNROLLED_ROUNDS = 32
_MOST_LANES = 64


@dataclass(frozen=True, slots=True)
class _Transfer:
    staging: Staging
    offsets: list[Var]
    width: int


class Tiles:
    def __init__(self, leaves: Leaves) -> None:
        self.leaves = leaves
        self._transfers: dict[str, _Transfer] = {}  # by leaf; they wait for the block's size to be known

    def shared_input(self, staging: Staging, reads: Sequence[Use], body: Body, outer: Outer) -> Body:
        tensor = reads[0].element.buffer
        window, width = _widened(
            window_of(reads, without(outer, THREAD_AXES)), tensor, staging.width, grow=True
        )
        tile = self._tile(tensor, Scope.SHARED, tensor.shape)
        self._read_from(tensor, body, lambda element: Element(tile, element.indices))
        cell = _cell(tile, len(tensor.shape))
        fill = _copy_or_zero(tile[cell], tensor[cell], _within(tensor[cell], window))
        together = Cooperative(
            THREAD_AXES, self._transfer(staging, f"fill_{tile.name}", cell, fill, window, width)
        )
        return Allocate(tile, window.origin, window.extents, staging.layout), together, *body

    def rotating_inputs(
        self, group: Mapping[Staging, Sequence[Use]], body: Body, outer: Outer
    ) -> tuple[Body, Body]:
        """Tiles with several slots: while an iteration uses one, the next ones are in flight.

        Gives what goes before the loop, and its new body.
        """
        steps, first = outer[-1], next(iter(group))
        count = first.buffers
        if steps.axis or any(staging.buffers != count for staging in group):
            reason = "tiles rotate as a serial loop advances, all with one number of buffers"
            raise first.error(reason, "stage them alike at a loop that is not bound")
        early = variable("early", 0, count - 1, first.tensor)
        allocations: list[Allocate] = []
        fills: dict[Expr, list[Stmt]] = {early: [], steps.var + (count - 1): []}
        for staging, reads in group.items():
            tensor = reads[0].element.buffer
            window, width = _widened(
                window_of(reads, without(outer, THREAD_AXES)), tensor, staging.width, grow=True
            )
            tile = self._tile(tensor, Scope.SHARED, tuple(map(const, (count, *window.extents))))
            layout = with_outer_dimensions(staging.layout, 1)
            allocations.append(Allocate(tile, (ZERO,) * len(tile.shape), (count, *window.extents), layout))

            def slot(
                element: Element, step: Expr = steps.var, tile: Buffer = tile, window: Window = window
            ) -> Element:
                origin = [substitute(start, {steps.var: step}) for start in window.origin]
                return tile[(step % count, *(index - start for index, start in zip(element.indices, origin)))]

            self._read_from(tensor, body, slot)
            cell = _cell(tile, len(tensor.shape))
            for step, statements in fills.items():
                moved = Window(
                    tuple(substitute(start, {steps.var: step}) for start in window.origin), window.extents
                )
                fill = _copy_or_zero(slot(tensor[cell], step), tensor[cell], _within(tensor[cell]))
                statements += self._transfer(staging, f"fill_{tile.name}", cell, fill, moved, width)

        # Every step commits a group, even an empty one, so that a wait always counts the same groups.
        start, ahead = (
            (*guarded(simplify(s < steps.stop), tuple(fill)), CommitCopies()) for s, fill in fills.items()
        )
        wait = WaitCopies(count - 2, tuple(each.buffer.name for each in allocations))
        before = (*allocations, Cooperative(THREAD_AXES, (loop(early, *start, kind=LoopKind.UNROLLED),)))
        return before, (
            Cooperative(THREAD_AXES, (wait,)),
            Cooperative(THREAD_AXES, ahead, prefetch=True),
            *body,
        )

    def shared_result(
        self, staging: Staging, writes: Sequence[Use], body: Body, outer: Outer, is_exact: bool
    ) -> Body:
        """`is_exact` says that no guard leaves out cells but those beyond the tensor's edges."""
        [write], fixed = writes, without(outer, THREAD_AXES)
        tensor = write.element.buffer
        window, width = _widened(window_of(writes, fixed), tensor, staging.width, grow=False)
        tile = self._tile(tensor, Scope.SHARED, tensor.shape)
        self.leaves.redirect_stores(tensor, body, lambda element: Element(tile, element.indices))
        cell, name = _cell(tile, len(tensor.shape)), f"drain_{tile.name}"
        copy = (Store(tensor[cell], tile[cell]),)
        allocation = Allocate(tile, window.origin, window.extents, staging.layout)
        if is_exact and _fills(write, window, fixed):
            drain = self._transfer(
                staging, name, cell, guarded(_within(tensor[cell], window), copy), window, width
            )
            return allocation, Cooperative((), body), Cooperative(THREAD_AXES, drain)

        # Some cells of the box are not computed here, so each thread writes back those that it computed.
        drain = (self.leaves.call(name, dict(zip(cell, write.element.indices)), copy),)
        for around in reversed(write.context.path[len(outer) :]):
            assert isinstance(around, For | If | Cooperative)
            drain = (If(around.condition, drain) if isinstance(around, If) else replace(around, body=drain),)
        return allocation, Cooperative((), body), *drain

    def local_input(
        self, staging: Staging, reads: Sequence[Use], body: Body, outer: Outer, shared: Staging | None
    ) -> Body:
        """Each thread loads just the cells that it reads, however far apart they lie."""
        regular = [read for read in reads if not is_gathered(read.element)]
        reads = regular or reads  # registers cannot be indexed by data, so gathers stay where they are
        tensor, axes = reads[0].element.buffer, team_axes(reads)
        fixed = without(outer, axes)
        view = View.fitting(tensor.shape, [read.element.indices for read in reads])
        whole = replace(tensor, shape=view.shape)
        reads = [read._replace(element=Element(whole, view.joined(read.element.indices))) for read in reads]
        window_of(reads, fixed)  # refuses a part whose size is symbolic
        tile = self._tile(tensor, Scope.LOCAL, view.shape)
        ids, cells = thread_ids(reads, fixed, tile.name)
        held = {*ids.values(), *(each.var for each in fixed)}
        cell = _cell(tile, len(tile.shape))
        stored = shared.layout.order if shared and shared.layout.order else range(len(tensor.shape))
        order = sorted(range(len(cell)), key=lambda dimension: stored.index(view.groups[dimension][-1]))
        dimensions = [
            own_cells(indices, held, cell[dimension], (staging.width or 1) if dimension == order[-1] else 1)
            for dimension, indices in enumerate(zip(*cells))
        ]
        counters = [counter for dimension in order for counter in dimensions[dimension][1]]
        values = {var: index for var, (index, _) in zip(cell, dimensions)}

        # A shared tile is filled to its edges, so reading it needs no guard.
        inside = TRUE if shared else _within(tile[cell])
        copy = _copy_or_zero(tile[cell], tensor[view.parted(cell)], inside)
        fill: Stmt = self.leaves.call(f"fill_{tile.name}", values, copy)
        for counter in reversed(counters):
            is_wide = counter is counters[-1] and staging.width != 1 and _extent(counter) <= _MOST_LANES
            fill = loop(counter, fill, kind=LoopKind.VECTORIZED if is_wide else LoopKind.SERIAL)
        for axis, id in ids.items():
            if any(id in index.variables for index in values.values()):
                fill = loop(id, fill, axis=axis)

        def in_tile(element: Element) -> Element:
            return (
                element if regular and is_gathered(element) else Element(tile, view.joined(element.indices))
            )

        self._read_from(tensor, body, in_tile)
        window = window_of([*reads, *self.leaves.uses(tile, (fill,), Context(), writes=True)], fixed)
        together = Cooperative(tuple(sorted(axes)), (fill,)) if axes else fill
        return Allocate(tile, window.origin, window.extents), together, *body

    def _read_from(self, tensor: Buffer, body: Body, in_tile: Callable[[Element], Element]) -> None:
        """A tile holds zeros beyond the tensor's edges, so a `where` that only pads with zeros can go."""

        def unpadded(node: Expr) -> Expr:
            match node:
                case Select(test, (Element() as read) | Cast(Element() as read), other) if (
                    read.buffer is tensor
                ):
                    pads = other is const(0, node.dtype) and not is_gathered(read)
                    if pads and prove(test, facts_of(_within(read))):
                        return node.then
            return node

        self.leaves.rewrite(tensor, body, unpadded)
        self.leaves.redirect(tensor, body, in_tile)

    def _tile(self, tensor: Buffer, scope: Scope, shape: tuple[Expr, ...]) -> Buffer:
        return Buffer(self.leaves.new_name(f"{tensor.name}_{scope}"), tensor.dtype, shape, scope)

    def _transfer(
        self, staging: Staging, name: str, cell: tuple[Var, ...], body: Body, window: Window, width: int
    ) -> Body:
        """A copy of the whole window. For now it has no loops, only a variable for each dimension."""
        offsets = [
            variable(var.name, 0, extent, f"{var.owner} offset") for var, extent in zip(cell, window.extents)
        ]
        leaf = self.leaves.call(name, dict(zip(cell, map(Expr.__add__, window.origin, offsets))), body)
        self._transfers[leaf.call.name] = _Transfer(staging, offsets, width)
        return (leaf,)

    def distribute(self, body: Body) -> Body:
        """Deal each window's copy out to the block's threads, neighbours taking neighbouring addresses."""
        if not self._transfers:
            return body
        bound = [each for each in walk(body) if isinstance(each, For) and each.axis in THREAD_AXES]
        for each in bound:
            if not isinstance(each.stop, Const):
                staging = next(iter(self._transfers.values())).staging
                raise staging.error(
                    f"the block's size depends on {each.stop}", f"split {each.var.name!r} before binding"
                )
        block = {
            axis: max([_extent(each.var) for each in bound if each.axis == axis] + [1])
            for axis in THREAD_AXES
        }

        def deal(leaf: Stmt) -> Stmt | Body:
            if not isinstance(leaf, Invoke) or leaf.call.name not in self._transfers:
                return leaf
            return _dealt(leaf, self._transfers[leaf.call.name], block)

        return map_statements(body, deal)


def _dealt(leaf: Invoke, transfer: _Transfer, block: Mapping[str, int]) -> Body:
    owner, threads = leaf.call.name, math.prod(block.values())
    groups = math.prod(map(_extent, transfer.offsets)) // transfer.width
    ids = {axis: variable(f"t{axis[-1]}", 0, extent, owner) for axis, extent in block.items() if extent > 1}
    turn, lane = variable("turn", 0, -(-groups // threads), owner), variable("lane", 0, transfer.width, owner)
    group: Expr = turn
    for id in reversed(ids.values()):
        group = group * _extent(id) + id
    group = simplify(group)
    rest, offsets = simplify(group * transfer.width + lane), {}
    for offset in reversed(transfer.offsets):
        is_slowest = offset is transfer.offsets[0]
        offsets[offset], rest = (
            rest if is_slowest else simplify(rest % _extent(offset)),
            simplify(rest // _extent(offset)),
        )

    body = substitute((leaf,), offsets)
    body = (loop(lane, *body, kind=LoopKind.VECTORIZED),) if transfer.width > 1 else body
    body = guarded(simplify(group < groups), body)
    if _extent(turn) > 1:
        body = (
            loop(
                turn,
                *body,
                kind=LoopKind.UNROLLED if _extent(turn) <= _MOST_UNROLLED_ROUNDS else LoopKind.SERIAL,
            ),
        )
    for axis, id in ids.items():
        body = (loop(id, *body, axis=axis),)
    return body


def with_outer_dimensions(layout: Layout, count: int) -> Layout:
    order = layout.order and (*range(count), *(dimension + count for dimension in layout.order))
    return Layout(order, layout.pad, layout.swizzle)


def _fills(write: Use, window: Window, fixed: Outer) -> bool:
    """Whether one block's store meets every cell of the window, guards aside. It meets none twice."""
    moving = [each for each in write.context.path if isinstance(each, For) and each not in fixed]
    counts = [each.stop for each in moving if each.var in write.element.variables]
    cells = math.prod(count.value if isinstance(count, Const) else 0 for count in counts)
    return cells == math.prod(window.extents) and all(each.axis not in BLOCK_AXES for each in moving)


def _extent(var: Var) -> int:
    assert isinstance(var.stop, Const)
    return var.stop.value


def _cell(tile: Buffer, rank: int) -> tuple[Var, ...]:
    names = ("row", "column")[-rank:] if 0 < rank <= 2 else [f"d{dimension}" for dimension in range(rank)]
    return tuple(variable(name, None, None, tile.name) for name in names)


def _within(element: Element, window: Window | None = None) -> Expr:
    """The condition that a cell lies in its tensor, without the edges that its window never crosses."""
    edges = []
    for dimension, (index, size) in enumerate(zip(element.indices, element.buffer.shape)):
        start = linear(window.origin[dimension]) if window else None
        if start is None or not never_negative(start):
            edges.append(index >= 0)
        if (
            start is None
            or not window
            or not never_negative(linear(size) - start - window.extents[dimension])
        ):
            edges.append(index < size)
    return all_of(edges)


def _copy_or_zero(target: Element, source: Element, inside: Expr) -> Body:
    """Zeros beyond the tensor's edge let the code that reads the tile go without guards."""
    copy = (Store(target, source),)
    return copy if inside is TRUE else (If(inside, copy, (Store(target, const(0, target.dtype)),)),)


def _widened(window: Window, tensor: Buffer, wanted: int | None, grow: bool) -> tuple[Window, int]:
    """The widest aligned access to the window's rows, and the window grown to whole accesses."""
    if not tensor.shape:
        return window, 1
    start, extent, row = linear(window.origin[-1]), window.extents[-1], tensor.shape[-1]
    width = wanted or WIDEST_ACCESS // tensor.dtype.itemsize
    while width > 1:
        before = start.constant % width
        grown = -(-(before + extent) // width) * width
        rows_align = wanted or len(tensor.shape) == 1 or row.variables or known_factor(row) % width == 0
        aligns = rows_align and known_factor((start - start.constant).expr()) % width == 0
        if aligns and (grown == extent or (grow and (wanted or extent >= 2 * width))):
            origin = (*window.origin[:-1], (start - before).expr())
            return Window(origin, (*window.extents[:-1], grown)), width
        width //= 2
    return window, 1
