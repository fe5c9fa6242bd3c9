"""Staging: copying a region of a tensor between global memory and a tile in shared memory."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from workbench import ir
from workbench.arith import known_factor, linear, never_negative, simplify
from workbench.schedule.indexing import ravel, unravel
from workbench.schedule.lowering.bounds_inference import (
    Cell,
    OuterLoops,
    Region,
    infer_region,
    without,
)
from workbench.schedule.lowering.edges import Edges
from workbench.schedule.lowering.leaves import LeafTable
from workbench.schedule.state import Staging
from workbench.targets import BLOCK_AXES, THREAD_AXES, WIDEST_ACCESS

_MOST_UNROLLED_ITERATIONS = 32  # of one thread's loop in a copy


class _BlockCopy(NamedTuple):
    """A copy of a region that a block's threads make together, `width` elements at a time."""

    staging: Staging
    region: Region
    width: int


class TileBuilder:
    """Carries out `stage` steps: each method wraps the body of the innermost loop in `outer` with a tile.

    A tile is indexed like its tensor, unless it is pipelined. Its Allocate says which region it holds.
    """

    def __init__(self, leaves: LeafTable) -> None:
        self.leaves = leaves
        # By the leaf's name, with its offsets in the region. They get loops once the block's size is known.
        self._copies: dict[str, tuple[_BlockCopy, list[ir.Var]]] = {}

    def new_tile(self, tensor: ir.Buffer, scope: ir.Scope, shape: tuple[ir.Expr, ...]) -> ir.Buffer:
        return ir.Buffer(self.leaves.new_name(f"{tensor.name}_{scope}"), tensor.dtype, shape, scope)

    def shared_input(
        self, staging: Staging, reads: list[ir.Use], body: ir.Body, outer: OuterLoops
    ) -> ir.Body:
        """The block fills a shared tile, and the body reads that."""
        tensor, copy = reads[0].element.buffer, plan_copy(staging, reads, outer)
        tile = self.new_tile(tensor, ir.Scope.SHARED, tensor.shape)
        self.leaves.rewrite(tensor, body, Edges.zeros(tensor).plain)
        self.leaves.redirect_loads(tensor, body, lambda element: ir.Element(tile, element.indices))
        cell = cell_variables(tile, len(tensor.shape))
        fill = _copy_or_zero(tile[cell], tensor[cell], _within(tensor[cell], copy.region))
        together = ir.Cooperative(THREAD_AXES, (self._copy_leaf(copy, f"fill_{tile.name}", cell, fill),))
        return ir.Allocate(tile, *copy.region, staging.layout), together, *body

    def pipelined_inputs(
        self, group: Mapping[Staging, list[ir.Use]], body: ir.Body, outer: OuterLoops
    ) -> tuple[ir.Body, ir.Body]:
        """Software pipelining: while an iteration reads one buffer of a tile, the next ones are being filled.

        Gives the prologue, which starts the first iterations' copies before the loop, and the new body.
        """
        loop, first = outer[-1], next(iter(group))
        count = first.buffers
        if loop.axis or any(staging.buffers != count for staging in group):
            reason = "a software pipeline needs a serial loop, and one number of buffers for all its tiles"
            raise first.error(reason, "stage them alike at a loop that is not bound")
        early = ir.variable("early", 0, count - 1, first.tensor)
        allocations = []
        fills: dict[ir.Expr, ir.Body] = {
            simplify(loop.start + early): (),
            loop.var + (count - 1): (),
        }  # by the iteration they are for
        for staging, reads in group.items():
            tensor, copy = reads[0].element.buffer, plan_copy(staging, reads, outer)
            origin, extents = copy.region
            tile = self.new_tile(tensor, ir.Scope.SHARED, tuple(map(ir.const, (count, *extents))))
            layout = with_outer_dimensions(staging.layout, 1)
            allocations.append(ir.Allocate(tile, (ir.ZERO,) * len(tile.shape), (count, *extents), layout))
            self.leaves.rewrite(tensor, body, Edges.zeros(tensor).plain)
            self.leaves.redirect_loads(tensor, body, partial(in_buffer, tile, loop.var % count, origin))
            cell = cell_variables(tile, len(tensor.shape))
            for iteration in fills:
                later = Region(tuple(ir.substitute(i, {loop.var: iteration}) for i in origin), extents)
                target = in_buffer(tile, iteration % count, later.origin, tensor[cell])
                fill = _copy_or_zero(target, tensor[cell], _within(tensor[cell]))
                leaf = self._copy_leaf(copy._replace(region=later), f"fill_{tile.name}", cell, fill)
                fills[iteration] += (leaf,)

        # Every iteration commits a group, even an empty one, so that a wait always counts the same groups.
        start, ahead = ((*ir.guarded(simplify(i < loop.stop), fills[i]), ir.CommitCopies()) for i in fills)
        prologue = ir.Cooperative(THREAD_AXES, ir.loops([early], start, ir.LoopKind.UNROLLED))
        wait = ir.WaitCopies(count - 2, tuple(allocation.buffer.name for allocation in allocations))
        prefetch = ir.Cooperative(THREAD_AXES, ahead, prefetch=True)
        return (*allocations, prologue), (ir.Cooperative(THREAD_AXES, (wait,)), prefetch, *body)

    def shared_result(
        self, staging: Staging, writes: list[ir.Use], body: ir.Body, outer: OuterLoops, is_exact: bool
    ) -> ir.Body:
        """The body writes a shared tile, and the block then copies that to the tensor.

        `is_exact` says that the guards skip only cells beyond the tensor's edges.
        """
        [write], copy = writes, plan_copy(staging, writes, outer)
        tensor = write.element.buffer
        tile = self.new_tile(tensor, ir.Scope.SHARED, tensor.shape)
        self.leaves.redirect_stores(tensor, body, lambda element: ir.Element(tile, element.indices))
        cell, name = cell_variables(tile, len(tensor.shape)), f"drain_{tile.name}"
        store = (ir.Store(tensor[cell], tile[cell]),)
        drain: ir.Stmt
        if is_exact and covers(write, copy.region, without(outer, THREAD_AXES)):
            leaf = self._copy_leaf(copy, name, cell, ir.guarded(_within(tensor[cell], copy.region), store))
            drain = ir.Cooperative(THREAD_AXES, (leaf,))
        else:  # some cells of the region are not computed here, so each thread copies those that it computed
            drain = self.leaves.call(name, dict(zip(cell, write.element.indices)), store)
            for around in reversed(write.path[len(outer) :]):
                assert isinstance(around, ir.For | ir.If | ir.Cooperative)
                body_field: dict[str, Any] = {around.body_fields[0]: (drain,)}
                drain = replace(around, **body_field)
        return ir.Allocate(tile, *copy.region, staging.layout), ir.Cooperative((), body), drain

    def private_copy(
        self, staging: Staging, writes: list[ir.Use], body: ir.Body, outer: OuterLoops
    ) -> ir.Body:
        """The body's atomics go to a shared tile, and the block then combines that into the tensor.

        Neighbouring lanes take different copies of a cell. With 32, each lane has a bank to itself.
        """
        write, copies = writes[0], staging.buffers
        assert isinstance(write.statement, ir.Atomic)
        op, tensor = write.statement.op, write.element.buffer
        region = infer_region(writes, without(outer, THREAD_AXES), clip=True)
        tile = self.new_tile(tensor, ir.Scope.SHARED, (*tensor.shape, ir.const(copies)))
        whole = Region((*region.origin, ir.ZERO), (*region.extents, copies))
        lanes = write.bound_loops.get("threadIdx.x")
        own = lanes.var % copies if lanes else ir.ZERO
        self.leaves.redirect_stores(tensor, body, lambda element: ir.Element(tile, (*element.indices, own)))

        identity = ir.const(
            {"add": 0, "max": tensor.dtype.lowest, "min": tensor.dtype.highest}[op], tensor.dtype
        )
        cell = cell_variables(tile, len(tile.shape))
        clear = self._copy_leaf(
            _BlockCopy(staging, whole, 1), f"clear_{tile.name}", cell, (ir.Store(tile[cell], identity),)
        )
        cell, number = cell[:-1], ir.variable("copy", 0, copies, tile.name)
        total = ir.buffer(self.leaves.new_name(f"{tensor.name}_total"), tensor.dtype, (), "local")[()]
        other = tile[(*cell, (number + sum(cell[-1:], ir.ZERO)) % copies)]  # each lane starts in another bank
        is_touched = ir.apply("ne", *(x.astype(tensor.dtype.computed_as) for x in (total, identity)))
        flush = (
            *(ir.Allocate(total.buffer), ir.Store(total, identity)),
            ir.loop(number, ir.Store(total, ir.updated(op, total, other))),
            ir.when(is_touched, ir.Atomic(op, tensor[cell], total)),
        )
        drain = self._copy_leaf(_BlockCopy(staging, region, 1), f"drain_{tile.name}", cell, flush)
        first, last = (ir.Cooperative(THREAD_AXES, (leaf,)) for leaf in (clear, drain))
        draining: ir.Stmt = last
        for loop in reversed(write.path[len(outer) :]):  # each block has a tile to add, whatever loop it runs
            if isinstance(loop, ir.For) and loop.axis in BLOCK_AXES:
                draining = replace(loop, body=(draining,))
        return ir.Allocate(tile, *whole), first, ir.Cooperative((), body), draining

    def _copy_leaf(self, copy: _BlockCopy, name: str, cell: tuple[ir.Var, ...], body: ir.Body) -> ir.Invoke:
        """The leaf that copies one cell of a region. `distribute_copies` later gives it its loops."""
        origin, extents = copy.region
        offsets = [ir.variable(var.name, 0, n, f"{var.owner} offset") for var, n in zip(cell, extents)]
        leaf = self.leaves.call(name, dict(zip(cell, map(ir.Expr.__add__, origin, offsets))), body)
        self._copies[leaf.call.name] = copy, offsets
        return leaf

    def distribute_copies(self, body: ir.Body) -> ir.Body:
        """Spread each copy of a region over all the block's threads, now that the launch's body is whole."""
        if not self._copies:
            return body
        block = self.block_shape(body, next(iter(self._copies.values()))[0].staging)

        def with_loops(leaf: ir.Stmt) -> ir.Stmt | ir.Body:
            if isinstance(leaf, ir.Invoke) and leaf.call.name in self._copies:
                return _copy_loops(leaf, *self._copies[leaf.call.name], block)
            return leaf

        return ir.map_statements(body, with_loops)

    @staticmethod
    def block_shape(body: ir.Body, staging: Staging) -> dict[str, int]:
        """The threads along each axis of a launch. The `staging` is refused if they are not fixed."""
        block = dict.fromkeys(THREAD_AXES, 1)
        for loop in ir.walk(body):
            if isinstance(loop, ir.For) and loop.axis in THREAD_AXES:
                if not isinstance(loop.stop, ir.Const):
                    reason = f"the block's size depends on {loop.stop}"
                    raise staging.error(reason, f"split {loop.var.name!r} before binding")
                block[loop.axis] = max(block[loop.axis], _extent(loop.var))
        return block


def _copy_loops(
    leaf: ir.Invoke, copy: _BlockCopy, offsets: list[ir.Var], block: Mapping[str, int]
) -> ir.Body:
    """The loops of a coalesced copy: in each iteration, neighbouring threads move neighbouring vectors."""
    owner, extents = leaf.call.name, copy.region.extents
    vectors = math.prod(extents) // copy.width
    iterations = -(-vectors // math.prod(block.values()))
    ids = {axis: ir.variable(f"t{axis[-1]}", 0, size, owner) for axis, size in block.items() if size > 1}
    iteration, lane = ir.variable("turn", 0, iterations, owner), ir.variable("lane", 0, copy.width, owner)
    counters = [iteration, *reversed(ids.values())]
    vector = simplify(ravel(counters, list(map(_extent, counters))))
    cell = unravel(simplify(vector * copy.width + lane), list(map(ir.const, extents)))

    body = ir.substitute((leaf,), dict(zip(offsets, cell)))
    body = ir.loops([lane] if copy.width > 1 else [], body, ir.LoopKind.VECTORIZED)
    kind = ir.LoopKind.UNROLLED if iterations <= _MOST_UNROLLED_ITERATIONS else ir.LoopKind.SERIAL
    body = ir.loops([iteration] if iterations > 1 else [], ir.guarded(simplify(vector < vectors), body), kind)
    for axis, id in ids.items():
        body = (ir.loop(id, *body, axis=axis),)
    return body


def plan_copy(staging: Staging, uses: Sequence[ir.Use], outer: OuterLoops) -> _BlockCopy:
    """The region that a block uses, and the widest aligned access to its rows.

    An input's region may be rounded up to whole vectors. A result's may not: it would overwrite other cells.
    """
    tensor, region = uses[0].element.buffer, infer_region(uses, without(outer, THREAD_AXES))
    if not tensor.shape:
        return _BlockCopy(staging, region, 1)
    start, extent, row = linear(region.origin[-1]), region.extents[-1], tensor.shape[-1]
    width = staging.width or WIDEST_ACCESS // tensor.dtype.itemsize
    any_row_will_do = staging.width or len(tensor.shape) == 1 or row.variables
    while width > 1:
        before = start.constant % width
        grown = -(-(before + extent) // width) * width
        rows_align = any_row_will_do or known_factor(row) % width == 0
        aligns = rows_align and known_factor((start - start.constant).expr()) % width == 0
        may_grow = not staging.is_result and (staging.width or extent >= 2 * width)
        if aligns and (grown == extent or may_grow):
            origin = (*region.origin[:-1], (start - before).expr())
            return _BlockCopy(staging, Region(origin, (*region.extents[:-1], grown)), width)
        width //= 2
    return _BlockCopy(staging, region, 1)


def with_outer_dimensions(layout: ir.Layout, count: int) -> ir.Layout:
    """The layout of a tile that gets `count` more dimensions in front of its own."""
    order = layout.order and (*range(count), *(dimension + count for dimension in layout.order))
    return replace(layout, order=order)


def in_buffer(tile: ir.Buffer, number: ir.Expr, origin: Cell, element: ir.Element) -> ir.Element:
    """The place of a tensor's element in one buffer of a pipelined tile, which holds a region at `origin`."""
    return tile[(number, *(index - start for index, start in zip(element.indices, origin)))]


def covers(write: ir.Use, region: Region, fixed: OuterLoops) -> bool:
    """Whether one block writes every cell of the region, ignoring guards. No cell is written twice."""
    moving = [loop for loop in write.context.loops if loop not in fixed]
    counts = [loop.stop for loop in moving if loop.var in write.element.variables]
    cells = math.prod(count.value if isinstance(count, ir.Const) else 0 for count in counts)
    return cells == math.prod(region.extents) and all(loop.axis not in BLOCK_AXES for loop in moving)


def _extent(var: ir.Var) -> int:
    assert isinstance(var.stop, ir.Const)
    return var.stop.value


def cell_variables(tile: ir.Buffer, rank: int) -> tuple[ir.Var, ...]:
    """The parameters of a leaf that copies one cell."""
    names = ("row", "column")[-rank:] if 0 < rank <= 2 else [f"d{dimension}" for dimension in range(rank)]
    return tuple(ir.variable(name, None, None, tile.name) for name in names)


def _within(element: ir.Element, region: Region | None = None) -> ir.Expr:
    """The condition that a cell lies in its tensor, without the edges that its region never crosses."""
    edges = []
    for dimension, (index, size) in enumerate(zip(element.indices, element.buffer.shape)):
        if not (region and never_negative(start := linear(region.origin[dimension]))):
            edges.append(index >= 0)
        if not (region and never_negative(linear(size) - start - region.extents[dimension])):
            edges.append(index < size)
    return ir.all_of(edges)


def _copy_or_zero(target: ir.Element, source: ir.Element, inside: ir.Expr) -> ir.Body:
    """A copy that gives zero beyond the tensor's edges, so that the tile's readers can go without guards."""
    copy, zero = ir.Store(target, source), ir.Store(target, ir.const(0, target.dtype))
    return (copy if inside is ir.TRUE else ir.when(inside, copy, otherwise=zero),)
