"""The IR function, which describes one kernel launch and is what each pass takes and returns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from workbench.ir.expressions import ONE, Buffer, Expr, Var, gpu_variable
from workbench.ir.records import with_fields
from workbench.ir.statements import Body, as_body, body_text
from workbench.targets import GPU_AXES, H100, Target


@dataclass(frozen=True, slots=True, eq=False)
class Definition:
    """A named body that calls are replaced with: statements for an Invoke, or an expression for a Call."""

    name: str
    params: tuple[Var, ...]
    body: Body | Expr

    def __post_init__(self) -> None:
        if not isinstance(self.body, Expr):
            object.__setattr__(self, "body", as_body(self.body))


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Function:
    """A kernel body with its parameters, its launch dimensions, and the passes' notes."""

    name: str
    params: tuple[Buffer | Var, ...]  # global buffers, run-time scalars and symbolic sizes
    body: Body
    target: Target = H100
    definitions: tuple[Definition, ...] = ()
    grid: tuple[Expr, ...] = (ONE, ONE, ONE)
    block: tuple[Expr, ...] = (ONE, ONE, ONE)
    index_bits: int | None = None  # None until decided, which runs as 64
    misaligned: frozenset[str] = frozenset()  # global buffers that may not start on a 16-byte boundary
    aliased: frozenset[str] = frozenset()  # global buffers that may share memory with another
    labels: tuple[tuple[str, Expr], ...] = ()  # the user's names for indices, to name temporaries after
    notes: tuple[str, ...] = ()  # what the passes decided, and why
    min_blocks: int = 0  # if not 0, the compiler leaves registers for this many blocks on a multiprocessor
    # ("copy", "check" or "update", output, input), if it is that part of a scatter that can run in place
    role: tuple[str, str, str] | None = None

    def with_body(self, body: Body, *notes: str, **fields: Any) -> Function:
        """A copy with another body, more notes on what a pass decided, and any other `fields` changed."""
        fields["body"] = as_body(body)
        if notes:
            fields["notes"] = self.notes + tuple(dict.fromkeys(notes))
        return with_fields(self, fields)

    def extent(self, axis: str) -> Expr:
        """The launch dimension along a GPU axis."""
        return (self.grid + self.block)[GPU_AXES.index(axis)]

    def id(self, axis: str) -> Var:
        """The variable for the block or thread id along a GPU axis."""
        return gpu_variable(axis, self.extent(axis))

    def __repr__(self) -> str:
        """The body, under a line that gives the launch once the passes have decided it."""
        facts = []
        if any(extent is not ONE for extent in self.grid + self.block):
            facts += [f"grid {self.grid}", f"block {self.block}"]
        if self.index_bits:
            facts.append(f"{self.index_bits}-bit indices")
        return (f"# {', '.join(facts)}\n" if facts else "") + body_text(self.body)
