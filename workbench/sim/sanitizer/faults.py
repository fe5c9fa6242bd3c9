"""What the checker reports."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from workbench.display import Displayed
from workbench.errors import KernelError
from workbench.ir import Function, Stmt
from workbench.wording import counted, shortened

if TYPE_CHECKING:
    from workbench.cuda import Source

FIXES = {
    "race": "put a barrier between the two (insert_barriers and unguard_barriers place them), "
    "or give each element to one thread",
    "out of bounds": "guard the access, so that threads past the end skip it",
    "misaligned": "use a narrower access, or pad the rows to a multiple of its width",
    "uninitialized": "write the element before it is read",
    "never written": "make the loops and the launch cover the whole output",
    "divergent barrier": "move the barrier out of the condition, as unguard_barriers does",
    "divergent warp": "move it out of the condition, so that all 32 threads of a warp take part",
    "overflow": "build with index_bits=64, or leave index_bits out",
    "index": "keep the indices within the tensor",
    "copy in flight": "wait for the copy's group, and pass a barrier before other threads use it",
}


class Thread(NamedTuple):
    """One thread of a launch, as (x, y, z) triples."""

    block: tuple[int, ...]
    thread: tuple[int, ...]

    def __str__(self) -> str:
        return f"thread {self.thread} of block {self.block}"


class Fault(KernelError):
    """Something that would go wrong on a GPU. `kind` is a key of FIXES, and `line` is a line of the CUDA."""

    kind: str = ""
    buffer: str | None = None
    element: tuple[int, ...] | None = None
    threads: tuple[Thread, ...] = ()
    line: int | None = None


class Listing:
    """The CUDA text of a kernel's launches, rendered only once a line is asked for."""

    def __init__(self, functions: Sequence[Function]) -> None:
        self.functions = tuple(functions)

    @cached_property
    def source(self) -> Source:
        from workbench.cuda import render

        return render(self.functions)

    @cached_property
    def _lines(self) -> list[str]:
        return self.source.text.split("\n")

    def line(self, statement: Stmt) -> int:
        return self.source.line_of(statement)

    def code(self, line: int) -> str:
        return self._lines[line - 1].strip()

    def fault(self, kind: str, reason: str, name: str, statement: Stmt | None, **details: Any) -> Fault:
        line = None if statement is None else self.line(statement)
        where = "" if line is None else f"line {line} of the CUDA: {shortened(self.code(line))}"
        fault = Fault("run", repr(name), reason, FIXES[kind], where)
        vars(fault).update(details, kind=kind, line=line)
        return fault


@dataclass(frozen=True, repr=False)
class Report(Displayed):
    """What a run that found no fault has checked."""

    target: str
    launches: int
    blocks: int
    threads: int
    checks: tuple[str, ...]
    comparison: str = ""

    def __repr__(self) -> str:
        size = f"{counted(self.threads, 'thread')} in {counted(self.blocks, 'block')}"
        lines = [
            f"No faults in {size} ({counted(self.launches, 'launch', 'launches')}, simulated {self.target}).",
            f"Checked for: {', '.join(self.checks)}.",
            self.comparison,
        ]
        return "\n".join(filter(None, lines))
