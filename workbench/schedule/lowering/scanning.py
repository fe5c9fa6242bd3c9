"""Lowering a scan: each thread scans its own items, the threads scan their totals, and a carry goes on.

carry = 0
for step:
    item[n] = X[...], then item[n] += item[n - 1]      each thread's own run
    before, total = all_scan(item[-1])                 across the block
    Y[...] = carry + before + item[n]
    carry += total

Where blocks share a line, `ir.LookBack` gives each its carry in place of the loop over steps.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from workbench import ir
from workbench.arith import bounds, linear, simplify
from workbench.errors import ScheduleError
from workbench.schedule.indexing import ravel
from workbench.schedule.loop_nest import IterationDomain
from workbench.schedule.lowering.bounds_inference import OuterLoops
from workbench.schedule.lowering.launches import TensorComputation
from workbench.schedule.lowering.leaves import LeafTable
from workbench.schedule.lowering.placements import Placements
from workbench.schedule.lowering.tiled_updates import Phase
from workbench.schedule.scans import scan_loops, scans_in
from workbench.schedule.state import LoopLevel
from workbench.targets import THREAD_AXES, WARP

_MOST_ITEMS = 1024  # that one thread holds at once
Cells = tuple[ir.Element, ...]  # one for each part of the state


class Scanning:
    """Builds the phases of a scan, as `Accumulation` does those of a reduction."""

    outer_guards = ()  # every thread takes part in the exchanges, so only loads and stores are guarded

    def __init__(
        self,
        computation: TensorComputation,
        domain: IterationDomain,
        outer: OuterLoops,
        placements: Placements,
        leaves: LeafTable,
    ) -> None:
        self.computation, self.nest, self.leaves = computation, computation.nest, leaves
        self.scans = scans_in(computation.value)
        self.reducer, self.name = self.scans[0].reducer, computation.nest.name
        self.loops = loops = scan_loops(self.nest, domain)
        self.values, self.guard = dict(domain.values), ir.all_of(guard.condition for guard in domain.guards)
        if self.scans[0].is_reversed:
            axis = self.scans[0].axis
            self.values[axis] = simplify(ir.substitute(self.scans[0].position, self.values))
        for loop, var in zip(self.nest.loops, domain.variables):
            placements.levels[var] = LoopLevel(self.name, loop.key)
        around = {loop.var: loop for loop in (*loops.outer, *loops.tiles, *loops.threads)}
        self.outer_loops = [around[var] for var in domain.variables if var in around]
        self.enclosing = (*outer, *self.outer_loops)
        held = {loop.var: loop for loop in (*loops.turns, *loops.lines, *loops.items)}
        self.held = sorted((held[var] for var in domain.variables if var in held), key=_is_vector)
        self._check(placements, bool(outer))

    def _check(self, placements: Placements, is_producer: bool) -> None:
        def refusal(reason: str, fix: str) -> ScheduleError:
            return ScheduleError("scan", repr(self.name), reason, fix)

        if _count(self.held) > _MOST_ITEMS:
            names = ", ".join(repr(loop.var.name) for loop in self.held)
            reason = f"a thread would hold an element for each iteration of {names}: over {_MOST_ITEMS}"
            raise refusal(reason, "split those loops, and keep only the inner parts inside the scan's")
        if any(map(placements.at, self.held)) or any(name == self.name for name, _ in placements.of_results):
            reason = "it keeps its own results and innermost elements in registers"
            raise refusal(reason, "stage only what it reads, and do so at a loop further out")
        has_producers = any(
            isinstance(x, TensorComputation) for o in self.outer_loops for x in placements.at(o)
        )
        if self.loops.tiles and (has_producers or is_producer or _count(self._block()) == math.inf):
            reason = "blocks that share a line need a launch of their own, and a fixed number of threads"
            raise refusal(reason, "inline its producers, or bind no part of its axis to blocks")

    def _block(self) -> list[ir.For]:
        """The loops that are bound to threads, with threadIdx.x last."""
        return [loop for axis in THREAD_AXES[::-1] for loop in self.outer_loops if loop.axis == axis]

    def _state(self, name: str, *counts: float, scope: ir.Scope = ir.Scope.LOCAL) -> tuple[ir.Buffer, ...]:
        """An array for each part of the state."""
        parts = self.reducer.old
        names = [f"{self.name}_{name}" + f"_{part.name}" * (len(parts) > 1) for part in parts]
        shape = tuple([int(count) for count in counts])
        return tuple(
            [ir.buffer(self.leaves.new_name(x), part.dtype, shape, scope) for x, part in zip(names, parts)]
        )

    def _merge(self, into: Cells, earlier: Sequence[ir.Expr], later: Sequence[ir.Expr]) -> ir.Body:
        return ir.assign(into, self.reducer.combine(tuple(earlier), tuple(later)), into[0].buffer.name)

    def _reset(self, cells: Cells) -> ir.Body:
        return tuple(map(ir.Store, cells, self.reducer.identity))

    def phases(self) -> Iterator[Phase]:
        loops = self.loops
        turn, line, item = (
            ir.variable(name, 0, int(_count(some)), self.name + " tile")
            for name, some in (("turn", loops.turns), ("line", loops.lines), ("item", loops.items))
        )
        carries = self._state("carry", _count(loops.lines))
        carry = _at(carries, line)
        yield Phase((), (), (*map(ir.Allocate, carries), *_unrolled([line], self._reset(carry))))
        if not (loops.tiles or loops.threads or loops.items):  # one thread adds each term to its carry
            own = _at(carries, _position(loops.lines))
            body = self._merge(own, own, self.scans[0].term) + self._results(own)
            yield Phase(loops.steps, (), self._for_each_element("", body))
            return

        items = self._state("item", *map(_count, (loops.turns, loops.lines, loops.items)))
        totals, befores = (
            self._state(name, _count(loops.turns), _count(loops.lines)) for name in ("total", "before")
        )
        total, before = _at(totals, turn, line), _at(befores, turn, line)
        place = tuple(map(_position, (loops.turns, loops.lines, loops.items)))
        own, later = _at(items, *place), replace(item, start=ir.ONE)
        body = tuple(map(ir.Allocate, items + totals + befores))
        if self.guard is not ir.TRUE:  # items past the end are not loaded, and must change nothing
            body += _unrolled([turn, line, item], self._reset(_at(items, turn, line, item)))
        body += self._for_each_element("load_", tuple(map(ir.Store, own, self.scans[0].term)))

        # Each thread scans its own run. Its last item is then the run's total.
        current, previous = _at(items, turn, line, later), _at(items, turn, line, later - 1)
        running = _unrolled([later], self._merge(current, previous, current) if loops.items else ())
        last = _at(items, turn, line, ir.const(bounds(item)[1]))
        body += _unrolled([turn, line], running + tuple(map(ir.Store, total, last)))

        # `total` becomes that of all the threads, and `before` that of the earlier ones.
        if loops.threads:
            axes = tuple([loop.axis for loop in loops.threads if loop.axis])
            body += (ir.AllScan(self.reducer, total, axes, (turn, line), before),)
        else:
            body += _unrolled([turn, line], self._reset(before))
        if loops.tiles:  # the carry holds the tile's total, until the look-back replaces it
            body += _unrolled([turn, line], self._merge(carry, carry, total)) + self._look_back(carry, line)
        body += _unrolled([turn, line], self._merge(before, carry, before) + self._merge(carry, carry, total))
        result = self.reducer.combine(_at(befores, *place[:2]), own)
        yield Phase(loops.steps, (), body + self._for_each_element("", self._results(result)))

    def _results(self, state: Sequence[ir.Expr]) -> ir.Body:
        """The stores of one element, given the scan's state there."""
        computation, tensor = self.computation, self.nest.tensor
        results: dict[ir.Expr, ir.Expr] = {scan: scan.reducer.finish(tuple(state)) for scan in self.scans}
        value = ir.transform(computation.value, lambda n: results.get(n, n), lambda n: n not in results)
        return ir.Store(tensor.buffer[tensor.axes], value), *computation.with_each_result

    def _for_each_element(self, prefix: str, body: ir.Body) -> ir.Body:
        """A leaf, in the loops over a thread's elements. Their order is free, so vectors run upwards."""
        along = linear(self.values[self.scans[0].axis]).terms
        flips = {o.var: o.stop - 1 - o.var for o in self.held if _is_vector(o) and along.get(o.var, 0) < 0}
        arguments = {axis: simplify(ir.substitute(self.values[axis], flips)) for axis in self.nest.axes}
        leaf = self.leaves.call(prefix + self.name, arguments, ir.substitute(body, flips))
        body = ir.guarded(simplify(ir.substitute(self.guard, flips)), (leaf,))
        for loop in reversed(self.held):
            body = (replace(loop, body=body),)
        return body

    def _look_back(self, carry: Cells, line: ir.Var) -> ir.Body:
        """Replace the block's total of each line by that of earlier tiles. A few threads take a line."""
        loops, block, [tile] = self.loops, self._block(), self.loops.tiles
        beside = [loop for loop in block if loop not in loops.threads]  # threads with lines of their own
        outside = [loop for loop in loops.outer if loop not in beside]
        threads, lines = int(_count(block)), int(_count(beside) * _count(loops.lines))
        width = 1 << (max(min(WARP, threads // lines), 1).bit_length() - 1)  # rounded down to a power of 2
        totals, prefixes = (
            self._state(name, lines, scope=ir.Scope.SHARED) for name in ("of_tile", "earlier")
        )
        own, thread = simplify(_position(beside) * _count(loops.lines) + line), _position(block)
        turn = ir.variable("turn", 0, -(-lines * width // threads), f"{self.name} look-back")
        taken = simplify((turn * threads + thread) // width)
        slot = (_position(outside) * lines + taken) * tile.stop + tile.var
        assert self.computation.status  # whose element 0 counts the tickets
        status = self.computation.status[1 + slot * ir.LookBack.words(self.reducer)]
        look = ir.LookBack(
            self.reducer, _at(totals, taken), _at(prefixes, taken), status, tile.var, thread, width
        )
        leads = simplify(_position(loops.threads).equals(0))
        return (
            *map(ir.Allocate, totals + prefixes),
            *ir.guarded(leads, _unrolled([line], tuple(map(ir.Store, _at(totals, own), carry)))),
            *ir.loops(
                [turn], ir.guarded(simplify(taken < lines), (self.leaves.call("look_back", {}, (look,)),))
            ),
            *_unrolled([line], tuple(map(ir.Store, carry, _at(prefixes, own)))),
        )


def _is_vector(loop: ir.For) -> bool:
    return loop.kind is ir.LoopKind.VECTORIZED


def _count(loops: Sequence[ir.For]) -> float:
    return math.prod(
        max(loop.stop.value, 1) if isinstance(loop.stop, ir.Const) else math.inf for loop in loops
    )


def _position(loops: Sequence[ir.For]) -> ir.Expr:
    return simplify(ravel([loop.var for loop in loops], [loop.stop for loop in loops]))


def _at(arrays: Sequence[ir.Buffer], *indices: ir.Expr) -> Cells:
    return tuple([array[indices] for array in arrays])


def _unrolled(variables: Sequence[ir.Var], body: ir.Body) -> ir.Body:
    return ir.loops(variables, body, ir.LoopKind.UNROLLED)
