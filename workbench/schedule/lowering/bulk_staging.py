"""Staging by bulk copies, which one thread starts and Hopper's copy engine carries out.

The buffers of a loop's input tiles form a ring. Each slot of it has two `mbarrier`s:

    the copying thread                          every warp that computes
    wait(empty[slot])                           wait(full[slot])
    expect_bytes(full[slot], size)              read the tiles
    bulk_load(tile[slot], ..., full[slot])      arrive(empty[slot])

A thread counts its `turn`s round the ring from the kernel's start, so the ring runs on from one pass through
the loop to the next.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

from workbench import ir
from workbench.arith import bounds, known_factor, linear, never_negative, simple_form, simplify
from workbench.frontend import Computed
from workbench.schedule.lowering.bounds_inference import OuterLoops, Region
from workbench.schedule.lowering.edges import Edges
from workbench.schedule.lowering.staging import TileBuilder, in_buffer
from workbench.schedule.state import Staging, State
from workbench.shared_layouts import BOX_ALIGNMENT, MAX_BOX, MAX_RANK, MAX_SIZE, PATTERN_ROWS
from workbench.targets import THREAD_AXES, WARP, WIDEST_ACCESS

_MOST_BOXES = 32  # of one tile


def boxes_of(staging: Staging, tensor: ir.Buffer, region: Region) -> tuple[int, ...]:
    """The shape of the boxes that a tile is copied in: a swizzled strip at most, cut down to 256 rows."""
    *box, columns = region.extents
    itemsize = tensor.dtype.itemsize
    box.append(ir.strip_bytes(columns * itemsize) // itemsize if staging.layout.swizzle else columns)
    slowest = next((dimension for dimension, side in enumerate(box) if side > 1), 0)
    sides = (side for side in range(min(box[slowest], MAX_BOX), 0, -1) if box[slowest] % side == 0)
    box[slowest] = next(sides, 0)
    return tuple(box)


def view_of(state: State, tensor: Computed) -> ir.TensorView | None:
    """A tensor as a slice or a reshape of one in global memory, if a tensor map can describe it."""
    source = state.from_memory(state.expanded([tensor.body])[0])
    if not isinstance(source, ir.Element) or source.buffer.name in state.attached or not tensor.axes:
        return None
    form, shape = simple_form(source.offset), tensor.buffer.shape
    # A dimension of one element is never stepped along, so any stride that a tensor map allows will do.
    strides = [form.terms.get(axis, WIDEST_ACCESS * (axis.stop is ir.ONE)) for axis in tensor.axes]
    is_aligned = all(n * source.dtype.itemsize % WIDEST_ACCESS == 0 for n in (form.constant, *strides[:-1]))
    is_linear = set(form.terms) <= set(tensor.axes) and strides[-1] == 1 and min(strides) > 0
    return ir.TensorView(shape, tuple(strides), form.constant) if is_linear and is_aligned else None


def why_no_tensor_map(tensor: ir.Buffer, is_stored: bool = False, is_view: bool = False) -> str | None:
    """What keeps bulk copies from loading, or storing, any part of a tensor, if anything does."""
    if not 1 <= len(tensor.shape) <= MAX_RANK:
        return f"they take tensors of 1 to {MAX_RANK} dimensions"
    if not all(0 < size.value < MAX_SIZE for size in tensor.shape if isinstance(size, ir.Const)):
        return "it is empty, or has a dimension of 2^31 elements or more"
    row = simplify(tensor.shape[-1] * tensor.dtype.itemsize)
    if (len(tensor.shape) > 1 or is_stored) and not is_view and known_factor(row) % WIDEST_ACCESS:
        return f"its rows are {row} bytes long, and bulk copies need a multiple of {WIDEST_ACCESS}"
    return None


def fallback_note(tensor: ir.Buffer, why: str) -> str:
    return f"{tensor.name} is copied by the block's threads and not in bulk, as {why}."


def why_not_bulk(staging: Staging, tensor: ir.Buffer, region: Region, is_view: bool) -> str | None:
    """What keeps bulk copies from moving this region of a tensor in global memory, if anything does."""
    if why := why_no_tensor_map(tensor, staging.is_result, is_view):
        return why
    itemsize = tensor.dtype.itemsize
    unit, box = WIDEST_ACCESS // itemsize, boxes_of(staging, tensor, region)
    if known_factor(region.origin[-1]) % unit or region.extents[-1] % unit:
        return f"the rows of its tile do not start and end on {WIDEST_ACCESS}-byte boundaries"
    if staging.is_result and not all(never_negative(linear(start)) for start in region.origin):
        return "its tile may start before the tensor does"
    if staging.layout.swizzle and (not box[-1] or math.prod(box[:-1]) % PATTERN_ROWS):
        return f"they swizzle tiles of {PATTERN_ROWS} rows by 32 bytes, or multiples of that"
    count = math.prod(region.extents) // max(math.prod(box), 1)
    is_aligned = math.prod(box) * itemsize % BOX_ALIGNMENT == 0 or count * staging.buffers == 1
    if max(box) > MAX_BOX or count > _MOST_BOXES or not is_aligned:
        limits = f"with sides up to {MAX_BOX}, and multiples of {BOX_ALIGNMENT} bytes"
        return (
            f"its tile of {list(region.extents)} does not divide into {_MOST_BOXES} boxes or fewer, {limits}"
        )
    return None


class BulkTiles:
    """Carries out the `stage` steps that have `bulk`. `around` then adds what the launch needs for them."""

    def __init__(self, state: State, tiles: TileBuilder, has_producer_warp: bool) -> None:
        self.state = state
        self.tiles, self.leaves, self.has_producer_warp = tiles, tiles.leaves, has_producer_warp
        self._declarations: list[ir.Stmt] = []
        self._rings: list[tuple[Staging, ir.Buffer, ir.Buffer]] = []  # each with its barriers: full and empty
        self._has_stores = False

    @property
    def has_loads(self) -> bool:
        return bool(self._rings)

    def inputs(
        self, group: Mapping[Staging, tuple[ir.Buffer, Region]], body: ir.Body, outer: OuterLoops
    ) -> tuple[ir.Body, ir.Body]:
        """One ring for tiles with the same number of buffers. Gives the loop's prologue, and its new body."""
        loop, first = outer[-1], next(iter(group))
        count, name = first.buffers, first.level.key.name
        if loop.axis and count > 1:
            reason = "a software pipeline needs a serial loop"
            raise first.error(reason, "stage it at a loop that is not bound, or with one buffer")
        full, empty = (
            ir.buffer(self.leaves.new_name(f"{name}_{what}"), ir.UINT64, (count,), "shared")
            for what in ("full", "empty")
        )
        counter = ir.buffer(self.leaves.new_name(f"{name}_turn"), ir.UINT32, (), "local")[()]
        self._rings.append((first, full, empty))
        self._declarations += [ir.Allocate(x, (ir.ZERO,), (count,)) for x in (full, empty)]
        self._declarations += [ir.Allocate(counter.buffer), ir.Store(counter, ir.const(0, ir.UINT32))]

        def slot_and_parity(ahead: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
            turn = counter if ahead is ir.ZERO else counter + ahead.astype(ir.UINT32)
            size, one = ir.const(count, ir.UINT32), ir.const(1, ir.UINT32)
            if count == 1:
                return ir.ZERO, turn & one
            return ir.Cast(turn % size, ir.INDEX), turn // size & one

        def named(wanted: str, slot: ir.Expr) -> tuple[ir.Expr, ir.Body]:
            """A variable for a slot's number, with its definition."""
            var = ir.Var(wanted, ir.INDEX, ir.ZERO, ir.const(count), ir.Role.TEMPORARY, counter.buffer.name)
            return (var, (ir.Let(var, slot),)) if count > 1 else (slot, ())

        place, parity = slot_and_parity(ir.ZERO)
        current, naming = named("slot", place)
        tiles = {}
        for staging, (tensor, region) in group.items():
            shape = (count, *region.extents)
            tile = tiles[staging] = self.tiles.new_tile(tensor, ir.Scope.SHARED, tuple(map(ir.const, shape)))
            self._declarations.append(ir.Allocate(tile, (ir.ZERO,) * len(shape), shape, staging.layout))
            self.leaves.rewrite(tensor, body, Edges.zeros(tensor).plain)
            self.leaves.redirect_loads(tensor, body, partial(in_buffer, tile, current, region.origin))

        def fill(iteration: ir.Expr, ahead: ir.Expr) -> ir.Stmt:
            """Start the copies for an iteration, which is so many turns ahead."""
            place, parity = slot_and_parity(ahead)
            place, naming = named("next_slot", place)
            copies = []
            for staging, (tensor, region) in group.items():
                origin = tuple(simplify(ir.substitute(i, {loop.var: iteration})) for i in region.origin)
                target = partial(in_buffer, tiles[staging], place, origin)
                for copy in self._copies(staging, tensor, region._replace(origin=origin)):
                    copies.append(replace(copy, tile=target(copy.cell), barrier=full[place]))
            is_free = ir.WaitBarrier(empty[place], parity ^ ir.const(1, ir.UINT32))
            expect = ir.ExpectBytes(full[place], sum(copy.size for copy in copies))
            leaf = self.leaves.call(f"fill_{'_'.join(t.name for t in tiles.values())}", {}, tuple(copies))
            return ir.Leader((*naming, is_free, expect, leaf), self.has_producer_warp)

        prologue: ir.Body = ()
        start: ir.Body = (fill(loop.var, ir.ZERO),) if self.has_producer_warp or count == 1 else ()
        if not start:  # the copying thread also computes, so it can run ahead only by being told to
            early = ir.variable("early", 0, count - 1, first.tensor)
            begun, ahead = simplify(loop.start + early), loop.var + (count - 1)
            fills = ir.guarded(simplify(begun < loop.stop), (fill(begun, early),))
            prologue = (_together(*ir.loops([early], fills, ir.LoopKind.UNROLLED)),)
            start = ir.guarded(simplify(ahead < loop.stop), (fill(ahead, ir.const(count - 1)),))
        following = (counter + ir.const(1, ir.UINT32)) % ir.const(2 * count, ir.UINT32)
        return prologue, (
            _together(*start, ir.WaitBarrier(full[place], parity)),
            *naming,
            *body,
            _together(ir.WarpArrive(empty[place]), ir.Store(counter, following)),
        )

    def result(
        self, staging: Staging, tensor: ir.Buffer, region: Region, body: ir.Body, outer: OuterLoops
    ) -> ir.Body:
        """The body writes a shared tile, and one thread has that copied out while the block goes on."""
        tile = self.tiles.new_tile(tensor, ir.Scope.SHARED, tensor.shape)
        if any(not loop.axis for loop in outer):
            body = self._after_last_store(tensor, body)
        self.leaves.redirect_stores(tensor, body, lambda element: ir.Element(tile, element.indices))
        copies = tuple(
            replace(copy, tile=tile[copy.origin]) for copy in self._copies(staging, tensor, region)
        )
        drain = ir.Leader((self.leaves.call(f"drain_{tile.name}", {}, copies),))
        self._has_stores = True
        return (
            ir.Allocate(tile, *region, staging.layout),
            ir.Cooperative((), body),
            _together(ir.Barrier(), drain),
        )

    def _after_last_store(self, tensor: ir.Buffer, body: ir.Body) -> ir.Body:
        """Wait for the earlier tile to be copied out, as late as can be: before the first new result."""
        place, writer = next((n, s) for n, s in enumerate(body) if tensor in self.leaves.touched(s))
        waiting: ir.Body = (_together(ir.WaitBulkStores(), ir.Barrier()), writer)
        if isinstance(writer, ir.For) and writer.axis in THREAD_AXES:
            waiting = (replace(writer, body=self._after_last_store(tensor, writer.body)),)
        return *body[:place], *waiting, *body[place + 1 :]

    def around(self, body: ir.Body) -> ir.Body:
        """The launch's body, after the rings are set up, and before the wait for its last bulk stores."""
        setup: list[ir.Stmt] = []
        for staging, full, empty in self._rings:
            threads = math.prod(self.tiles.block_shape(body, staging).values())
            if threads % WARP:
                reason = f"whole warps hand a tile back, and the block has {threads} threads"
                raise staging.error(reason, f"use a multiple of {WARP} threads, or leave out `bulk`")
            slot = ir.variable("slot", 0, bounds(full.shape[0])[1], full.name)
            barriers = ir.InitBarrier(full[slot], 1), ir.InitBarrier(empty[slot], threads // WARP)
            setup += ir.loops([slot], barriers, ir.LoopKind.UNROLLED)
        if setup:
            body = *self._declarations, ir.Leader(tuple(setup)), ir.Barrier(), *body
        return (*body, ir.WaitBulkStores()) if self._has_stores else body

    def _copies(self, staging: Staging, tensor: ir.Buffer, region: Region) -> Iterator[ir.TensorCopy]:
        """A copy for each box of a region. The caller says where in the tile each goes."""
        box, inlined = boxes_of(staging, tensor, region), self.state.recomputed.get(tensor.name)
        view = (inlined and view_of(self.state, inlined)) or ir.TensorView(tensor.shape)
        swizzle = box[-1] * tensor.dtype.itemsize if staging.layout.swizzle else 0
        for corner in itertools.product(*(range(0, n, side) for n, side in zip(region.extents, box))):
            origin = tuple(simplify(start + offset) for start, offset in zip(region.origin, corner))
            yield ir.TensorCopy(tensor[origin], tensor[origin], view, origin, box, swizzle)


def _together(*body: ir.Stmt) -> ir.Stmt:
    return ir.Cooperative(THREAD_AXES, body)
