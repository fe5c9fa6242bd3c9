"""Every access in a body, with the statements around it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from workbench.ir.expressions import Element
from workbench.ir.statements import Body, Cooperative, For, Stmt
from workbench.ir.traversal import bodies, read, written


@dataclass(frozen=True, slots=True, eq=False)
class Use:
    element: Element
    writes: bool
    statement: Stmt
    path: tuple[Stmt, ...]  # the enclosing statements, outermost first

    @property
    def bound_loops(self) -> dict[str, For]:
        """For each GPU axis, the loop that decides what a thread does here."""
        loops: dict[str, For] = {}
        for outer in self.path:
            if isinstance(outer, Cooperative):
                loops = {axis: loop for axis, loop in loops.items() if axis not in outer.axes}
            elif isinstance(outer, For) and outer.axis:
                loops[outer.axis] = outer
        return loops

    @property
    def teams(self) -> list[Cooperative]:
        return [outer for outer in self.path if isinstance(outer, Cooperative)]


def uses(body: Body, path: tuple[Stmt, ...] = ()) -> Iterator[Use]:
    """In the order that they run."""
    for statement in body:
        for element in read(statement):
            yield Use(element, False, statement, path)
        for element in written(statement):
            yield Use(element, True, statement, path)
        for inner in bodies(statement):
            yield from uses(inner, (*path, statement))
