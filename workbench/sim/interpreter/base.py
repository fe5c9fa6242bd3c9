"""Runs statements for a group of blocks in lock step: each value is an array, and each condition a mask."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np

from workbench import ir
from workbench.errors import KernelError
from workbench.ir import Buffer, Element, Expr, Role, Var
from workbench.sim import warp_instructions
from workbench.sim.interpreter.expressions import CompiledExpression, flattened
from workbench.sim.lanes import LAUNCH_AXES, BlockGroup, Mask, Tracked, Value, along, both, merged_poison
from workbench.sim.launch import Launch, Site
from workbench.targets import WARP

Values = dict[Expr, Value]  # of the nodes of an expression
Variables = dict[Var | str, Tracked]  # GPU ids and parameters go by name


class Interpreter(ABC):
    """The base interpreter, for control flow and expressions. Subclasses model memory and pick iterations."""

    def __init__(self, launch: Launch, blocks: Value, scalars: dict[str, Value]) -> None:
        self.launch, self.group = launch, BlockGroup(launch, blocks)
        self.scope: Variables = {name: Tracked(value) for name, value in (scalars | self.group.ids).items()}
        self.batched: list[tuple[Site, Value]] = []  # enclosing batched loops, with their iterations

    @property
    def axes(self) -> int:
        """How many axes a value may have now."""
        return LAUNCH_AXES + len(self.batched)

    def run(self) -> None:
        with np.errstate(all="ignore"):
            self.run_body(self.launch.body, True)

    def run_body(self, body: list[Site], mask: Mask, counter: Variables | None = None) -> None:
        """Run statements in the threads of `mask`. The body of a loop gets that loop's `counter`."""
        if mask is False:
            return
        outer = self.scope
        self.scope = outer | (counter or {})
        for site in body:
            self.execute(site, mask)
        self.scope = outer

    def execute(self, site: Site, mask: Mask) -> None:
        match site.statement:
            case ir.Store() as store:
                self.store(site, store, mask)
            case ir.Let(var, value):
                self.scope[var] = self.evaluate(site, value, mask)
            case ir.For(var) as loop if var.role is not Role.GPU:
                for active, counter in self.loop_runs(site, loop, mask):
                    self.run_body(site.bodies[0], active, counter)
            case ir.If(condition):
                self.branch(site, self.decide(site, condition, mask), mask)
            case ir.For() | ir.Cooperative():
                self.run_body(site.bodies[0], mask)
            case ir.Allocate(buffer):
                self.allocate(buffer)
            case _:
                self.perform(site, mask)

    def branch(self, site: Site, holds: Value, mask: Mask) -> None:
        then, otherwise = site.bodies
        self.run_body(then, both(mask, holds))
        if otherwise:
            self.run_body(otherwise, both(mask, ~holds))

    def loop_runs(self, site: Site, loop: ir.For, mask: Mask) -> Iterator[tuple[Mask, Variables]]:
        """The threads and the counter for each run of a loop's body, which the caller makes."""
        start = self.decide(site, loop.start, mask)
        trips = self.decide(site, loop.stop, mask) - start
        for steps in self.batches_for(site, trips, mask):
            if is_axis := bool(steps.ndim):
                self.batched.append((site, steps))
                steps = along(steps, self.axes - 1)
            active = both(mask, steps < trips) if trips.ndim else mask
            if loop.until is not None and active is not False:
                mask = active = both(active, ~self.decide(site, loop.until, active))
            yield active, {loop.var: Tracked(start + steps)}
            if is_axis:
                self.batched.pop()
            if mask is False:
                break

    def batches_for(self, loop: Site, trips: Value, mask: Mask) -> Iterator[Value]:
        """The `batches` of a loop that makes so many `trips` in each thread."""
        most = int(np.where(mask, trips, 0).max() if trips.ndim else trips)
        return self.batches(loop, most) if most > 0 else iter(())

    def evaluate(self, site: Site, root: Expr, mask: Mask) -> Tracked:
        key = type(self), root
        compiled = site.cache.get(key)
        if compiled is None:
            compiled = site.cache[key] = self.compile(site, flattened(root))
        return self.run_compiled(site, compiled, mask)

    def run_compiled(self, site: Site, compiled: CompiledExpression, mask: Mask) -> Tracked:
        """Compute an expression for all threads, and then report the accesses of those that need them."""
        known: Values = compiled.constants.copy()
        poison: Values = {}
        for var in compiled.variables:
            known[var], tainted = self.scope.get(var) or self._parameter(var)
            if tainted is not None:
                poison[var] = tainted
        for node, compute, finished in compiled.operations:
            operands = [known[operand] for operand in node.operands]
            if compute is not None:
                known[node] = compute(*operands)
                tainted = _passed_on(node, operands, poison) if poison else None
            elif isinstance(node, Element):
                known[node], tainted = self.fetch(site, node.buffer, operands[0])
            else:
                shuffled = Tracked(operands[0], poison.get(node.operands[0]))
                known[node], tainted = self.shuffle(site, shuffled, operands[1])
            if tainted is not None:
                poison[node] = tainted
            for operand in finished:
                del known[operand]
                poison.pop(operand, None)
        if compiled.watched:
            for node, needed in compiled.needs(known, mask).items():
                if needed is not False:
                    self.watch(site, node, known, poison, needed)
        return Tracked(known.get(compiled.root), poison.get(compiled.root))

    def _parameter(self, var: Var) -> Tracked:
        if var.name not in self.scope:
            reason = "no loop, definition or argument gives it a value here"
            raise KernelError("simulate", f"the use of {var.name!r}", reason, "declare it first, or pass it")
        return self.scope[var.name]

    def offset(self, site: Site, element: Element, mask: Mask) -> Value:
        return self.decide(site, element.offset, mask)

    def widened(self, offset: Value, lanes: int) -> Value:
        """The offsets of a wide access, along a new first axis."""
        return offset + along(np.arange(lanes), self.axes)

    def row_lanes(self, count: int) -> Value:
        """The lanes whose addresses an `ldmatrix` of `count` matrices uses."""
        return self.group.thread_numbers % WARP < ir.MATRIX_ROW * count

    def decide(self, site: Site, root: Expr, mask: Mask) -> Value:
        """Evaluate an address, a condition or a loop bound. A subclass may check that it is initialized."""
        return self.evaluate(site, root, mask).value

    def shuffle(self, site: Site, tracked: Tracked, distance: Value) -> Tracked:
        return Tracked(warp_instructions.shuffle(self.group, tracked.value, distance))

    @abstractmethod
    def compile(self, site: Site, root: Expr) -> CompiledExpression: ...

    @abstractmethod
    def batches(self, loop: Site, trips: int) -> Iterator[Value]:
        """The iterations to run, counted from 0: each a scalar, or an array of some that run at once."""

    @abstractmethod
    def fetch(self, site: Site, buffer: Buffer, offset: Value) -> Tracked:
        """Read for every thread, active or not, with no check and no effect."""

    @abstractmethod
    def watch(self, site: Site, node: Expr, known: Values, poison: Values, mask: Mask) -> None:
        """Check or record a load, shuffle, Checked or index that may overflow, for the threads in `mask`."""

    @abstractmethod
    def allocate(self, buffer: Buffer) -> None: ...

    @abstractmethod
    def store(self, site: Site, store: ir.Store, mask: Mask) -> None: ...

    @abstractmethod
    def perform(self, site: Site, mask: Mask) -> None:
        """Run a barrier, a copy or a matrix instruction."""


def _passed_on(node: Expr, operands: list[Value], poison: Values) -> Value | None:
    """The poison of a result. An operand that does not decide it, as in `False & x`, passes none on."""
    if poison.keys().isdisjoint(node.operands):
        return None
    if isinstance(node, ir.Select):
        taken = np.where(operands[0], poison.get(node.then, 0), poison.get(node.otherwise, 0))
        return merged_poison(taken, poison.get(node.condition))
    if isinstance(node, ir.Apply) and node.op in ("and", "or") and node.dtype is ir.BOOL:
        first, second = (poison.get(operand, 0) for operand in node.operands)
        decides = [value == (node.op == "or") for value in operands]
        return np.where(decides[0] & (first == 0) | decides[1] & (second == 0), 0, np.maximum(first, second))
    return merged_poison(*map(poison.get, node.operands))
