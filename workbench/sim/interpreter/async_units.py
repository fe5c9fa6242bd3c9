"""Runs the statements of Hopper's asynchronous units. The sanitizer has their state, as it has for PTX."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator
from copy import copy
from functools import partial

import numpy as np

from workbench import ir
from workbench.ir.matrix_instructions import Fragment
from workbench.shared_layouts import MatrixDescriptor
from workbench.sim.interpreter.base import Variables
from workbench.sim.interpreter.simulator import Simulator
from workbench.sim.lanes import Mask, Tracked, Value, both, by_value
from workbench.sim.launch import Site
from workbench.sim.sanitizer.allocation import Allocation
from workbench.sim.sanitizer.async_proxy import check_nothing_in_flight, fence_proxy
from workbench.sim.sanitizer.bulk_copies import BulkCopies, BulkTransfer
from workbench.sim.sanitizer.divergence import (
    blocks_reaching_barrier,
    check_whole_warpgroups,
    check_whole_warps,
)
from workbench.sim.sanitizer.mbarriers import BarrierObjects, BarrierPlace
from workbench.sim.sanitizer.register_pool import RegisterPool, registers_at_launch
from workbench.sim.sanitizer.warpgroups import SharedOperand, WarpgroupProducts
from workbench.sim.warp_instructions import as_multiplied
from workbench.sim.warpgroup_instructions import products
from workbench.targets import WARP

Waiting = Iterator[None]  # some threads' work, which yields whenever they wait for others
_ALL_LANES = np.uint32(2**WARP - 1)
_NAMED_BARRIER = "barrier", np.int64(1)


class AsyncSimulator(Simulator):
    """Where both branches of a condition wait at `mbarrier`s, each is a *role*, and they take turns."""

    def run(self) -> None:
        memory, function = self.memory, self.launch.function
        self.barriers, self.products = BarrierObjects(memory), WarpgroupProducts(memory)
        self.bulk = BulkCopies(memory, self.barriers)
        counts = (s.count for s in ir.walk(function.body) if isinstance(s, ir.SetRegisters))
        at_launch = registers_at_launch(function.target, self.launch.threads, function.min_blocks, counts)
        self.registers = RegisterPool(memory, at_launch)
        multiplies = [s for s in ir.walk(function.body) if isinstance(s, ir.WarpgroupMultiply)]
        self.accumulators = {one.accumulator.buffer for one in multiplies}
        self.operands = self.accumulators | {one.a.buffer for one in multiplies if len(one.matrices) == 1}
        with np.errstate(all="ignore"):
            changes = None
            for _ in self._body(self.launch.body, True):
                if changes == (changes := self.barriers.changes):
                    fault = self.barriers.stalled()
                    assert fault
                    raise fault
        self.registers.finish()
        check_nothing_in_flight(memory)

    def _body(self, body: list[Site], mask: Mask, counter: Variables | None = None) -> Waiting:
        """Like `run_body`, for statements that may wait."""
        if mask is False:
            return
        outer = self.scope
        self.scope = outer | (counter or {})
        for site in body:
            match site.statement:
                case _ if not _may_wait(site):
                    self.execute(site, mask)
                case ir.WaitBarrier(barrier, parity):
                    yield from self._wait(site, barrier, self.decide(site, parity, mask), mask)
                case ir.For() as loop if site.loop_variable is not None:
                    for active, counter in self.loop_runs(site, loop, mask):
                        yield from self._body(site.bodies[0], active, counter)
                case ir.If(condition):
                    yield from self._branches(site, self.decide(site, condition, mask), mask)
                case _:
                    yield from self._body(site.bodies[0], mask)
        self.scope = outer

    def _wait(self, site: Site, barrier: ir.Element, parity: Value, mask: Mask) -> Waiting:
        for place, threads in self._places(site, barrier, mask):
            while (
                threads := both(threads, ~self.barriers.test(site.number, place, threads, parity))
            ) is not False:
                yield

    def _branches(self, site: Site, holds: Value, mask: Mask) -> Waiting:
        then, otherwise = site.bodies
        first = self._other_role() if otherwise else self
        roles = [first._body(then, both(mask, holds)), self._body(otherwise, both(mask, ~holds))]
        ended = object()
        while roles := [role for role in roles if next(role, ended) is not ended]:
            yield

    def _other_role(self) -> AsyncSimulator:
        """A simulator for other threads of these blocks. What it allocates is its own."""
        role, memory = copy(self), copy(self.memory)
        role.memory = memory
        vars(memory).update({name: ChainMap({}, getattr(memory, name)) for name in ("storage", "poison")})
        return role

    def allocate(self, buffer: ir.Buffer) -> None:
        """All roles have the same shared memory."""
        memory = self.barriers.memory if buffer.scope is ir.Scope.SHARED else self.memory
        memory.allocate(self.buffers[buffer], self.axes)

    def execute(self, site: Site, mask: Mask) -> None:
        if "product registers" not in site.cache:
            own = [] if isinstance(site.statement, ir.WarpgroupMultiply) else site.accesses
            reads = {access.element.buffer for access in own if not access.writes} & self.accumulators
            writes = {access.element.buffer for access in own if access.writes} & self.operands
            site.cache["product registers"] = list(reads), list(writes)
        if any(used := site.cache["product registers"]):
            self.products.access(site.number, used[0], used[1], mask)
        super().execute(site, mask)

    def perform(self, site: Site, mask: Mask) -> None:
        number, memory, statement = site.number, self.memory, site.statement
        if what := _FOR_WARPGROUPS.get(type(statement)):
            check_whole_warpgroups(self.group, self.source, number, mask, what)
        match statement:
            case ir.Barrier(threads) if threads:
                blocks_reaching_barrier(self.group, self.source, number, mask, threads)
                for step in (memory.ordering.arrive, memory.ordering.complete, memory.ordering.depart):
                    step(*_NAMED_BARRIER, mask)
            case ir.InitBarrier(barrier, arrivals):
                for place, threads in self._places(site, barrier, mask):
                    self.barriers.initialize(number, place, np.int64(arrivals), threads)
            case ir.ExpectBytes(barrier, size):
                for place, threads in self._places(site, barrier, mask):
                    self.barriers.arrive(number, place, threads, expected_bytes=size)
            case ir.WarpArrive(barrier):
                check_whole_warps(self.group, self.source, number, mask, "an arrival", may_be_short=True)
                memory.ordering.pass_warp_barrier(mask, _ALL_LANES)
                for place, threads in self._places(
                    site, barrier, both(mask, self.group.thread_numbers % WARP == 0)
                ):
                    self.barriers.arrive(number, place, threads)
            case ir.TensorCopy():
                self._copy(site, statement, mask)
            case ir.WaitBulkStores():
                self.bulk.wait(0, mask)
            case ir.AsyncFence():
                fence_proxy(memory, mask)
            case ir.WarpgroupFence():
                self.products.fence(mask)
            case ir.WarpgroupMultiply():
                self._multiply(site, statement, mask)
            case ir.WarpgroupCommit():
                self.products.commit(mask)
            case ir.WarpgroupWait(pending):
                self.products.wait(pending, mask)
            case ir.SetRegisters(count, grows):
                self.registers.set(number, count, grows, mask)
            case _:
                super().perform(site, mask)

    def _places(self, site: Site, barrier: ir.Element, mask: Mask) -> list[tuple[BarrierPlace, Mask]]:
        buffer, offset = self.buffers[barrier.buffer], self.offset(site, barrier, mask)
        self.memory.check_inside(site.number, buffer, offset, mask, "uses the mbarrier at")
        return [(BarrierPlace(buffer, cell), threads) for cell, threads in by_value(offset, mask)]

    def _copy(self, site: Site, copy: ir.TensorCopy, mask: Mask) -> None:
        array, tile = self.buffers[copy.cell.buffer], self.buffers[copy.tile.buffer]
        corner = [self.decide(site, index, mask) for index in copy.origin[::-1]]
        start = self.offset(site, copy.tile, mask) * tile.dtype.itemsize
        transfer = BulkTransfer(
            self.launch.tensor_map(copy), array, copy.view.start * array.dtype.itemsize, corner, tile, start
        )
        if copy.barrier is None:
            self.bulk.store(site.number, transfer, mask)
            return self.bulk.commit(mask)
        for place, threads in self._places(site, copy.barrier, mask):
            self.bulk.load(site.number, transfer, place, threads)

    def _multiply(self, site: Site, product: ir.WarpgroupMultiply, mask: Mask) -> None:
        mma, in_registers = product.instruction, len(product.matrices) == 1
        self.products.start(
            site.number, [product.accumulator.buffer], [product.a.buffer] * in_registers, mask
        )
        operands: list[Tracked | SharedOperand] = [
            SharedOperand(
                self.offset(site, matrix, mask),
                partial(self._describe, matrix, layout),
                not layout.is_transposed,
            )
            for matrix, layout in zip(product.matrices, product.descriptors, strict=True)
        ]
        if in_registers:
            value, poison = self._read_wide(site, ir.Access(product.a, mma.a.size), mask)
            operands.insert(0, Tracked(as_multiplied(value, mma.a), poison))
        buffer, first = self.buffers[product.accumulator.buffer], self.offset(site, product.accumulator, mask)
        for cell in (first, first + mma.c.size - 1):
            self.memory.check_inside(site.number, buffer, cell, mask, "adds to")
        a, b = operands
        for cell, threads in by_value(first, mask):
            for own, (value, poison) in products(self.products, site.number, mma, a, b, threads, _as_numbers):
                # In place, as copies of the accumulators would take longer than the product.
                cells = slice(cell, cell + mma.c.size), own
                self.memory.storage[buffer].by_thread(self.group.shape)[cells] += value.astype(
                    buffer.dtype, copy=False
                )
                if poison is not None:
                    held = self.memory.poison[buffer].by_thread(self.group.shape)[cells]
                    np.copyto(held, poison, where=poison != 0)

    def _describe(
        self, matrix: ir.Element, layout: ir.MatrixLayout, offset: int, _: Mask
    ) -> tuple[Allocation, MatrixDescriptor]:
        start = offset * matrix.dtype.itemsize
        return self.buffers[matrix.buffer], MatrixDescriptor(
            start, layout.leading, layout.stride, layout.swizzle
        )


_FOR_WARPGROUPS = {
    ir.WarpgroupFence: "wgmma.fence",
    ir.WarpgroupMultiply: "wgmma.mma_async",
    ir.WarpgroupCommit: "wgmma.commit_group",
    ir.WarpgroupWait: "wgmma.wait_group",
    ir.SetRegisters: "setmaxnreg",
}


def _as_numbers(bits: Value, operand: Fragment) -> Value:
    return as_multiplied(bits.view(operand.dtype.numpy), operand)


def _may_wait(site: Site) -> bool:
    if "may wait" not in site.cache:
        site.cache["may wait"] = any(
            isinstance(one.statement, ir.WaitBarrier) for one in (site, *site.inside())
        )
    return bool(site.cache["may wait"])
