"""The gallery's record of one kernel: its program, its hand-written schedule and its sample sizes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from workbench.api import Program, Schedule
from workbench.errors import ArgumentError, suggest


@dataclass(frozen=True)
class GalleryEntry:
    program: Program
    schedule: Callable[[Schedule], Schedule]  # written by hand; `program.auto_schedule` gives the derived one
    make_arguments: Callable[..., tuple[Any, ...]]  # specs and scalars, from sizes
    sizes: Mapping[str, tuple[int, ...]]

    def arguments(self, size: str = "small") -> tuple[Any, ...]:
        """Specs for a named size. "small" is quick to simulate, and "large" fills a GPU."""
        if size not in self.sizes:
            fix = suggest(size, self.sizes)
            raise ArgumentError("find", f"the size {size!r}", "this kernel has no such size", fix)
        return self.make_arguments(*self.sizes[size])
