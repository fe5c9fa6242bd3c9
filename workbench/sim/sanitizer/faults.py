"""The faults that the simulator finds, and the lines of source that they point to."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from workbench.display import Displayed
from workbench.errors import KernelError
from workbench.sim.lanes import Thread
from workbench.wording import shortened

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


class Fault(KernelError, Displayed):
    """A kernel bug that the simulator found. `kind` says which sort, and `line` is a line of its source."""

    kind: str = ""
    buffer: str | None = None
    scope: str | None = None  # the buffer's: "global", "shared", "local" and so on
    element: tuple[int, ...] | None = None
    threads: tuple[Thread, ...] = ()
    line: int | None = None
    other_line: int | None = None  # of the earlier access in a race
    source: str = ""  # the text that `line` counts in: the kernel's, or that of one of the user's headers
    other_source: str = ""


@dataclass(frozen=True)
class SourceMap:
    """Where a kernel's sites are in its source. A site is the number of a statement or an instruction."""

    kernel: str
    sites: int  # how many there are
    locate: Callable[[int], tuple[int, str]]  # a site's line number, and the code on that line
    fixes: Mapping[str, str] = field(default_factory=lambda: FIXES)  # by kind, or by kind and case
    language: str = "CUDA"
    text_of: Callable[[int], str] = lambda site: ""  # the whole file that a site is in

    def line(self, site: int) -> int:
        return self.locate(site)[0]

    def fault(self, kind: str, reason: str, site: int | None, case: str = "", /, **details: Any) -> Fault:
        """A fault at a site. `case` picks a more specific fix, and `details` are further attributes of it."""
        line, code = (None, "") if site is None else self.locate(site)
        where = "" if line is None else f"line {line} of the {self.language}: {shortened(code)}"
        fix = self.fixes.get(f"{kind} {case}") or self.fixes[kind]
        fault = Fault("run", repr(self.kernel), reason, fix, where)
        vars(fault).update(details, kind=kind, line=line, source="" if site is None else self.text_of(site))
        return fault
