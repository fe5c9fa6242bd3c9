"""Whether a block or a thread reads global memory that another one wrote in the same launch."""

from collections.abc import Sequence

from workbench import ir


def foreign_reads(function: ir.Function, uses: Sequence[ir.Use], axes: Sequence[str]) -> list[ir.Element]:
    """Of one global buffer's `uses`, the reads of cells that another id along `axes` may have written."""
    if len({use.writes for use in uses}) < 2:  # it is only read, or only written
        return []
    launched = {axis for axis in axes if function.extent(axis) is not ir.ONE}

    def bound_at(use: ir.Use) -> frozenset[str]:
        return frozenset(launched.intersection(use.bound_loops))

    writes = {(use.element, bound_at(use)) for use in uses if use.writes}

    def is_own(use: ir.Use) -> bool:
        # Along an axis that no loop binds, only id 0 makes a store to global memory, and the reads in it.
        only_first = any(target.buffer.scope is ir.Scope.GLOBAL for target in ir.written(use.statement))
        return (use.element, bound_at(use)) in writes and (bound_at(use) == launched or only_first)

    return [use.element for use in uses if launched and not use.writes and not is_own(use)]
