"""The interpreter that computes a kernel's results, and reports each access to the sanitizer."""

from collections.abc import Callable, Iterator
from math import prod
from typing import Any

import numpy as np

from workbench import ir
from workbench.ir import Buffer, Checked, Element, Expr, Shuffle
from workbench.sim import warp_instructions
from workbench.sim.interpreter.base import Interpreter, Values
from workbench.sim.interpreter.expressions import CompiledExpression, in_range
from workbench.sim.interpreter.look_back import Prefixes
from workbench.sim.interpreter.loop_batching import as_fold, batching_of
from workbench.sim.lanes import (
    LAUNCH_AXES,
    Mask,
    Tracked,
    Value,
    both,
    in_batches,
    merged_poison,
    of_active,
    settled,
)
from workbench.sim.launch import Launch, Site, not_lowered
from workbench.sim.sanitizer.async_copies import CopyQueue
from workbench.sim.sanitizer.divergence import blocks_reaching_barrier, check_whole_warps
from workbench.sim.sanitizer.memory import ABSENT_LANE, CheckedMemory
from workbench.targets import WARP
from workbench.wording import shortened

_LONG_ROW = 512  # from this many elements on, a Python loop over rows beats ufunc.accumulate


class Simulator(Interpreter):
    """Runs one group of blocks, and raises at the first fault."""

    def __init__(
        self,
        launch: Launch,
        blocks: Value,
        scalars: dict[str, Value],
        memory: CheckedMemory,
        room: int,
        advance: Callable[[int], None],
    ) -> None:
        """`room` is the most iterations that a thread may run at once. `advance` reports progress."""
        super().__init__(launch, blocks, scalars)
        self.memory, self.room, self.advance = memory, room, advance
        self.buffers, self.source, self.copies = launch.allocations, memory.source, CopyQueue(memory)
        memory.begin(self.group)

    def compile(self, site: Site, root: Expr) -> CompiledExpression:
        return CompiledExpression(root, site.ranges if self.launch.function.index_bits == 32 else None)

    def batches(self, loop: Site, trips: int) -> Iterator[Value]:
        copies = prod(len(steps) for _, steps in self.batched)
        batching = batching_of(loop) if trips > 1 and self.room >= 2 * copies else None
        width = self.room // (copies * batching.cost) if batching else 1
        work = self.group.size * copies * sum(not site.bodies for site in loop.bodies[0])
        for steps in in_batches(trips, width):
            yield steps
            self.advance(work * steps.size)

    def allocate(self, buffer: Buffer) -> None:
        self.memory.allocate(self.buffers[buffer], self.axes)

    def fetch(self, site: Site, buffer: Buffer, offset: Value) -> Tracked:
        return self.memory.fetch(site.number, self.buffers[buffer], offset)

    def decide(self, site: Site, root: Expr, mask: Mask) -> Value:
        value, poison = self.evaluate(site, root, mask)
        if poison is not None:
            use = "a condition" if root.dtype is ir.BOOL else "an index"
            self.memory.check_poison(site.number, poison, mask, use)
        return value

    def shuffle(self, site: Site, tracked: Tracked, distance: Value) -> Tracked:
        value = warp_instructions.shuffle(self.group, tracked.value, distance)
        if self.memory.written is None or (tracked.poison is None and self.launch.threads % WARP == 0):
            return Tracked(value)
        poison = np.int64(0) if tracked.poison is None else tracked.poison
        absent = self.memory.origin(site.number, ABSENT_LANE)
        return Tracked(value, warp_instructions.shuffle(self.group, poison, distance, absent))

    def watch(self, site: Site, node: Expr, known: Values, poison: Values, mask: Mask) -> None:
        if poison and isinstance(node, Element | Checked):
            self.memory.check_poison(site.number, poison.get(node.operands[0]), mask, "an index")
        if isinstance(node, Element):
            self.memory.check_read(site.number, self.buffers[node.buffer], known[node.indices[0]], mask)
        elif isinstance(node, Shuffle):
            check_whole_warps(self.group, self.source, site.number, mask, "a shuffle", may_be_short=True)
        elif isinstance(node, Checked):
            self._check_index(site, node, known[node.value], known[node.extent], mask)
        if node.dtype is ir.INDEX and self.launch.function.index_bits == 32:
            self._check_fits(site, node, known[node], mask)

    def _check_index(self, site: Site, node: Checked, value: Value, extent: Value, mask: Mask) -> None:
        if (outside := both(mask, ~in_range(node, value, extent))) is not False:
            thread, index, size = self.group.first(outside, value, extent)
            what, size = ("an axis's bound", size - 1) if node.is_bound else ("index", size)
            reason = f"{what} {index} is out of range for a dimension of {node.tensor!r} with {size} elements"
            details = {"buffer": node.tensor, "element": (index,), "threads": (thread,)}
            raise self.source.fault("index", f"{reason}, in {thread}", site.number, **details)

    def _check_fits(self, site: Site, node: Expr, value: Value, mask: Mask) -> None:
        """Check that a 32-bit index does not overflow. The fault names the buffer that it would index."""
        if (wide := both(mask, (value < ir.INT32.lowest) | (value > ir.INT32.highest))) is False:
            return
        thread, number = self.group.first(wide, value)
        part = site.expanded(node)
        indexed = (
            access.element.buffer.name
            for later in self.launch.sites[site.number :]
            for access in later.accesses
            if part in ir.postorder(later.expanded(access.element.offset))
        )
        buffer = next(indexed, None)
        what = f"`{shortened(str(node), 60)}`" + (f", in an index of {buffer}," if buffer else "")
        reason = f"32-bit overflow: {what} reaches {number:,} in {thread}"
        details = {"buffer": buffer, "element": (number,), "threads": (thread,)}
        raise self.source.fault("overflow", reason, site.number, **details)

    def store(self, site: Site, store: ir.Store, mask: Mask) -> None:
        folded = [
            -LAUNCH_AXES - 1 - depth
            for depth, (loop, _) in enumerate(self.batched)
            if site in loop.cache["batching"].folds
        ]
        large = mask is True and self.group.size >= _LONG_ROW and store.target.buffer.scope is ir.Scope.LOCAL
        if (folded or large) and (fold := as_fold(store)):
            self._fold(site, store.target, *fold, folded, mask)
        else:
            tracked = self.evaluate(site, store.value, mask)
            self._write(site, store.target, self.offset(site, store.target, mask), tracked, mask)

    def _write(self, site: Site, target: Element, offset: Value, tracked: Tracked, mask: Mask) -> None:
        self.memory.write(site.number, self.buffers[target.buffer], offset, tracked, mask)

    def _fold(self, site: Site, target: Element, op: str, term: Expr, axes: list[int], mask: Mask) -> None:
        """Run `target = op(target, term)` for all the batched iterations along `axes`, in their order."""
        combine: Any = ir.OPERATORS[op].numpy
        (terms, poison), buffer = self.evaluate(site, term, mask), self.buffers[target.buffer]
        offset = _collapsed(self.offset(site, target, mask), axes, np.max)
        if mask is not True:
            identity = {"add": -0.0, "mul": 1, "min": target.dtype.highest, "max": target.dtype.lowest}[op]
            terms = np.where(mask, terms, target.dtype.numpy.type(identity))
            poison = None if poison is None else np.where(mask, poison, 0)
            mask = settled(_collapsed(mask, axes, np.any))
        rows = self._rows(terms, axes)
        long = len(rows) == 1 or rows[0].size >= _LONG_ROW
        if long and poison is None and (cells := self.memory.registers(buffer, offset, rows[0])) is not None:
            for row in rows:
                combine(cells, row, out=cells)
            return
        self.memory.check_read(site.number, buffer, offset, mask)
        total, earlier = self.memory.fetch(site.number, buffer, offset)
        total = combine(total, rows[0])
        if long:
            for row in rows[1:]:
                combine(total, row, out=total)
        else:
            rest = np.broadcast_to(rows[1:], (len(rows) - 1, *total.shape))
            total = combine.accumulate(np.concatenate([total[None], rest]), dtype=total.dtype)[-1]
        poison = merged_poison(earlier, None if poison is None else _collapsed(poison, axes, np.max))
        self.memory.write(site.number, buffer, offset, Tracked(total, poison), mask)

    def _rows(self, terms: Value, axes: list[int]) -> Value:
        """The terms along one new first axis, in the order that the loops of `axes` would meet them."""
        if not axes:
            return terms[None]
        whole = [1] * (self.axes - terms.ndim) + list(terms.shape)
        row = whole.copy()
        for axis in axes:
            whole[axis], row[axis] = len(self.batched[-axis - LAUNCH_AXES - 1][1]), 1
        return np.moveaxis(np.broadcast_to(terms, whole), axes, range(len(axes))).reshape(-1, *row)

    def perform(self, site: Site, mask: Mask) -> None:
        operands = site.statement.memory_operands()
        match site.statement:
            case ir.Barrier():
                self.memory.pass_barrier(blocks_reaching_barrier(self.group, self.source, site.number, mask))
            case ir.Copy(target, asynchronous=asynchronous):
                tracked = self._read_wide(site, operands[0], mask)
                offset = self._wide_offset(site, operands[1], mask)
                write = self.copies.start if asynchronous else self.memory.write
                write(site.number, self.buffers[target.buffer], offset, tracked, mask)
            case ir.Atomic(op, target, value):
                tracked, offset = self.evaluate(site, value, mask), self.offset(site, target, mask)
                combine = None if op == "set" else ir.OPERATORS[op].numpy
                self.memory.update(
                    site.number, self.buffers[target.buffer], offset, tracked, mask, combine, self.spread
                )
            case ir.LookBack() as look:
                self._look_back(site, look, mask)
            case ir.CommitCopies():
                self.copies.commit(mask)
            case ir.WaitCopies(pending):
                self.copies.wait(pending, mask)
            case ir.LoadMatrix(target, _, count, transposed):
                check_whole_warps(self.group, self.source, site.number, mask, "ldmatrix")
                rows = self._read_wide(site, operands[0], both(mask, self.row_lanes(count)))
                loaded = warp_instructions.load_matrices(self.group, rows, count, transposed)
                self._write(site, target, self._wide_offset(site, operands[1], mask), loaded, mask)
            case ir.MatrixMultiply(accumulator, instruction=mma):
                check_whole_warps(self.group, self.source, site.number, mask, "mma")
                a, b, total = (self._read_wide(site, operand, mask) for operand in operands[:3])
                offset = self._wide_offset(site, operands[3], mask)
                a, b = (x._replace(value=x.value.astype(mma.c.dtype.numpy)) for x in (a, b))
                total = warp_instructions.multiply_add(self.group, mma, a, b, total)
                self._write(site, accumulator, offset, total, mask)
            case unknown:
                raise not_lowered(unknown)

    @property
    def spread(self) -> tuple[int, ...]:
        """The shape of a value that differs in every thread and batched iteration."""
        return *(len(steps) for _, steps in reversed(self.batched)), *self.group.shape

    def _look_back(self, site: Site, look: ir.LookBack, mask: Mask) -> None:
        status, tile = self.offset(site, look.status, mask), self.decide(site, look.tile, mask)
        totals = [self.decide(site, cell, mask) for cell in look.total]
        leads = both(mask, self.decide(site, look.thread, mask) % look.width == 0)
        buffer, active = self.buffers[look.status.buffer], np.broadcast_to(leads, self.group.shape)
        self.memory.check_bounds(site.number, buffer, status, leads, "updates")
        used = both(leads, self.memory.fetch(site.number, buffer, status).value != 0)
        self.memory.forbid(
            "uninitialized", site.number, buffer, status, used, "publishes in", "was not cleared"
        )
        if (prefixes := self.memory.published.get(buffer)) is None:
            prefixes = self.memory.published[buffer] = Prefixes(look.reducer, buffer.cells)
        status, tile, *totals = of_active(active, *map(np.asarray, (status, tile, *totals)))
        found, is_stuck = prefixes.exclusive(status, tile, totals)
        if is_stuck.any():
            reason = f"deadlock: tile {tile[is_stuck][0]} waits for a tile that no block before it has"
            raise self.source.fault("deadlock", reason, site.number)
        for cell, values in zip(look.prefix, found):
            whole = np.zeros(self.group.shape, values.dtype)
            whole[active] = values
            self._write(site, cell, self.offset(site, cell, leads), Tracked(whole), leads)

    def _wide_offset(self, site: Site, access: ir.Access, mask: Mask) -> Value:
        """The offset of each element of a wide access. A fragment in registers need not be aligned."""
        offset, buffer = self.offset(site, access.element, mask), self.buffers[access.element.buffer]
        is_row = isinstance(site.statement, ir.LoadMatrix) and not access.writes
        if is_row or isinstance(site.statement, ir.Copy):
            self.memory.check_aligned(site.number, buffer, offset, access.lanes, mask)
        return self.widened(offset, access.lanes)

    def _read_wide(self, site: Site, access: ir.Access, mask: Mask) -> Tracked:
        offset, buffer = self._wide_offset(site, access, mask), self.buffers[access.element.buffer]
        self.memory.check_read(site.number, buffer, offset, mask)
        return self.memory.fetch(site.number, buffer, offset)


def _collapsed(value: Value, axes: list[int], how: Callable[..., Value]) -> Value:
    """The value reduced by `how` along those of the axes that it has."""
    present = tuple(axis for axis in axes if -axis <= value.ndim)
    return how(value, axis=present, keepdims=True) if present else value
