"""The loops of a scan: which of them run along its axis, and in what order they must."""

from functools import reduce
from typing import NamedTuple

from workbench import ir
from workbench.arith import linear, simplify
from workbench.errors import ScheduleError
from workbench.schedule.loop_nest import IterationDomain, Nest
from workbench.targets import BLOCK_AXES, THREAD_AXES


def scans_in(body: ir.Expr) -> tuple[ir.Scan, ...]:
    return ir.nodes_of_kind(body, ir.Scan)  # type: ignore[return-value]


class ScanLoops(NamedTuple):
    """A scan's loops by their part in it. Those along its axis are a position's digits, largest first."""

    tiles: list[ir.For]  # the one that is bound to blocks, if any
    steps: list[ir.For]  # serial, with a carry from each iteration to the next
    turns: list[ir.For]  # unrolled steps, whose loads and exchanges are made together
    threads: list[ir.For]
    items: list[ir.For]  # the neighbouring elements of one thread
    outer: list[ir.For]  # the other axes' loops that stand around all of those, or are bound
    lines: list[ir.For]  # the other axes' loops inside, for whose iterations a thread keeps a carry each

    @property
    def line_count(self) -> ir.Expr:
        """The number of scans that the loops make."""
        return simplify(reduce(ir.Expr.__mul__, [ir.ONE, *(loop.stop for loop in self.outer + self.lines)]))


def scan_loops(nest: Nest, domain: IterationDomain) -> ScanLoops:
    """Sort the loops, and refuse those that would take the terms out of order."""
    axis = scans_in(nest.tensor.body)[0].axis
    loops = [ir.loop(var, kind=loop.kind, axis=loop.axis) for loop, var in zip(nest.loops, domain.variables)]
    position = domain.values[axis]
    strides = linear(position).terms
    others = [domain.values[other] for other in nest.axes if other is not axis]

    def refusal(reason: str, fix: str) -> ScheduleError:
        return ScheduleError("scan", f"{nest.name!r} along {axis.name!r}", reason, fix)

    digits = [loop for loop in loops if loop.var in position.variables]
    is_shared = any(loop.var in index.variables for loop in digits for index in others)
    if is_shared or set(strides) != {loop.var for loop in digits} or min(strides.values(), default=1) < 0:
        fix = f"split {axis.name!r} as you like, but do not fuse or remap it with another axis"
        raise refusal("its loops do not run over each line in order, from its start", fix)
    ordered = sorted(digits, key=lambda loop: -strides[loop.var])
    names = ", ".join(repr(loop.var.name) for loop in ordered)
    if [loop for loop in digits if not loop.axis] != [loop for loop in ordered if not loop.axis]:
        raise refusal("its loops would take the terms out of order", f"reorder them as {names}")
    tiles, threads = ([loop for loop in ordered if loop.axis in axes] for axes in (BLOCK_AXES, THREAD_AXES))
    if tiles and tiles != ordered[:1]:
        raise refusal(
            "a block's part of a line must be one run", f"of {names}, bind only the first to blocks"
        )
    rest = ordered[len(tiles) :]
    first = rest.index(threads[0]) if threads else len(rest)
    if rest[first : first + len(threads)] != sorted(threads, key=lambda loop: loop.axis or "", reverse=True):
        fix = f"bind neighbours among {names}, with threadIdx.x on the last of them"
        raise refusal("threads combine their parts in the order of their numbers", fix)
    # The steps end at the last serial loop outside the threads. A block with one tile holds it all at once.
    serial = 0 if tiles else max([0, *(n + 1 for n in range(first) if rest[n].kind is ir.LoopKind.SERIAL)])
    unrolled, items = rest[serial:first], rest[first + len(threads) :]
    start = min(map(loops.index, digits), default=len(loops))
    outer = [loop for n, loop in enumerate(loops) if loop not in digits and (n < start or loop.axis)]
    lines = [loop for loop in loops if loop not in digits and loop not in outer]
    turns, items = (unrolled, items) if threads else ([], unrolled)
    return ScanLoops(tiles, rest[:serial], turns, threads, items, outer, lines)
