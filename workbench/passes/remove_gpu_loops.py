"""The pass that replaces bound loops by their bodies, since the launch now does their work."""

from workbench import ir
from workbench.arith import prove
from workbench.passes.guards import guard_around
from workbench.passes.launch_shape import loops_by_axis
from workbench.targets import GPU_AXES, THREAD_AXES


def remove_gpu_loops(function: ir.Function) -> ir.Function:
    """Replace each bound loop by its body, under a guard unless the loop covers the launch.

    Before, with 128 threads:              After:
        for threadIdx.x in range(100):         if threadIdx.x < 100:
            B[threadIdx.x] = 0.0                   B[threadIdx.x] = 0.0
    """
    launched = _launched_axes(function)
    notes = []

    def guard_store(statement: ir.Stmt, context: ir.Context) -> ir.Stmt | ir.Body:
        """Guard a store so that only id 0 makes it, along each launched axis that no enclosing loop binds."""
        for element, _, writes in statement.memory_operands():
            if writes and (buffer := element.buffer).scope is not ir.Scope.LOCAL:
                bound = {axis for axis, loop in context.bound_loops.items() if loop.var.role is ir.Role.GPU}
                bound.update(*(THREAD_AXES for outer in context.path if isinstance(outer, ir.Leader)))
                sharers = GPU_AXES if buffer.scope is ir.Scope.GLOBAL else THREAD_AXES
                if axes := sorted(launched.intersection(sharers) - bound):
                    notes.append(f"Only the first along {' and '.join(axes)} stores {buffer.name}.")
                    return ir.If(ir.all_of(function.id(axis).equals(0) for axis in axes), (statement,))
        return statement

    def remove_loop(statement: ir.Stmt, _: ir.Context) -> ir.Stmt | ir.Body:
        match statement:
            case ir.For(var, axis=str()) if var.role is ir.Role.GPU:
                return _guarded_body(statement, notes)
            case ir.Cooperative(body=body):
                return body
            case ir.Leader(body, is_producer=False):
                firsts = (function.id(axis).equals(0) for axis in THREAD_AXES if axis in launched)
                return ir.guarded(ir.all_of(firsts), body)
        return statement

    body = ir.rewrite(function.body, after=guard_store) if launched else function.body
    return function.with_body(ir.rewrite(body, before=remove_loop), *notes)


def _guarded_body(loop: ir.For, notes: list[str]) -> ir.Body:
    """A bound loop's body, guarded against the ids that lie outside the loop's range."""
    covers = loop.start is ir.ZERO and loop.stop is loop.var.stop
    edges = () if covers else (loop.var >= loop.start, loop.var < loop.stop)
    condition = ir.all_of(edge for edge in edges if not prove(edge))
    if condition is ir.TRUE:
        notes.append(f"A loop of {loop.stop} covers {loop.axis} exactly, so it needs no guard.")
        return loop.body
    notes.append(f"{loop.axis} runs to {loop.var.stop}, so a shorter loop is guarded by `{condition}`.")

    def needs_all_ids(inner: ir.Stmt) -> bool:
        if isinstance(inner, ir.Cooperative):
            return loop.axis in inner.axes
        return isinstance(inner, ir.For) and inner.axis == loop.axis

    return guard_around(condition, loop.body, needs_all_ids, lambda inner: (inner,))


def _launched_axes(function: ir.Function) -> set[str]:
    """The GPU axes longer than 1, except those that no loop binds and whose id the body uses directly."""
    axes = {axis for axis in GPU_AXES if function.extent(axis) is not ir.ONE}
    loopless = axes.difference(loops_by_axis(function.body))
    roots = ir.all_expressions(function.body) if loopless else ()
    return axes - loopless.intersection(var.name for root in roots for var in root.variables)
