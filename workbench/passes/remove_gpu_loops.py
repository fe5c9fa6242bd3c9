"""remove_gpu_loops: the launch takes the place of bound loops."""

from __future__ import annotations

from workbench.arith import prove
from workbench.ir import (
    ONE,
    TRUE,
    ZERO,
    Body,
    Cooperative,
    For,
    Function,
    Role,
    Scope,
    Stmt,
    all_of,
    bodies,
    expressions,
    guarded,
    map_parts,
    walk,
    written,
)
from workbench.passes.bind_axes import bound_loops
from workbench.passes.guards import guard_around
from workbench.targets import GPU_AXES, THREAD_AXES


def remove_gpu_loops(function: Function) -> Function:
    """Replace each bound loop by its body, under a guard unless the loop covers the launch.

    Before, with 128 threads:              After:
        for threadIdx.x in range(100):         if threadIdx.x < 100:
            B[threadIdx.x] = 0.0                   B[threadIdx.x] = 0.0
    """
    launched = _axes_of_loops(function)
    notes = []

    def visit(body: Body, unbound: set[str]) -> Body:
        rebuilt: list[Stmt] = []
        for statement in body:
            match statement:
                case For(var, axis=str(axis)) if var.role is Role.GPU:
                    rebuilt += visit(guard_loop(statement, axis), unbound - {axis})
                case Cooperative(axes, inner):
                    rebuilt += visit(inner, unbound | launched.intersection(axes))
                case _ if bodies(statement):
                    rebuilt.append(map_parts(statement, None, lambda inner: visit(inner, unbound)))
                case _:
                    rebuilt += guard_store(statement, unbound)
        return tuple(rebuilt)

    def guard_loop(loop: For, axis: str) -> Body:
        covers = loop.start is ZERO and loop.stop is loop.var.stop
        edges = () if covers else (loop.var >= loop.start, loop.var < loop.stop)
        condition = all_of(edge for edge in edges if not prove(edge))
        if condition is TRUE:
            notes.append(f"A loop of {loop.stop} covers {axis} exactly, so it needs no guard.")
            return loop.body
        notes.append(f"{axis} runs to {loop.var.stop}, so a shorter loop is guarded by `{condition}`.")

        def needs_all(inner: Stmt) -> bool:
            return (
                axis in inner.axes
                if isinstance(inner, Cooperative)
                else isinstance(inner, For) and inner.axis == axis
            )

        return guard_around(condition, loop.body, needs_all, lambda inner: (inner,))

    def guard_store(statement: Stmt, unbound: set[str]) -> Body:
        for target in written(statement):
            if target.buffer.scope is not Scope.LOCAL:
                axes = sorted(
                    unbound if target.buffer.scope is Scope.GLOBAL else unbound.intersection(THREAD_AXES)
                )
                if axes:
                    notes.append(f"Only the first along {' and '.join(axes)} stores {target.buffer.name}.")
                return guarded(all_of(function.id(axis).equals(0) for axis in axes), (statement,))
        return (statement,)

    return function.with_body(visit(function.body, launched), *notes)


def _axes_of_loops(function: Function) -> set[str]:
    """The launch's axes, even one whose loops were dead code; but not one whose id is used by hand."""
    axes = {axis for axis in GPU_AXES if function.extent(axis) is not ONE}
    loopless = axes.difference(bound_loops(function.body))
    roots = (root for each in walk(function.body if loopless else ()) for root in expressions(each))
    return axes - loopless.intersection(var.name for root in roots for var in root.variables)
