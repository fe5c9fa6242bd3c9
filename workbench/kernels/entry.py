"""What the gallery holds for each kernel."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from workbench.api import Program, Schedule
from workbench.errors import ArgumentError, suggest


@dataclass(frozen=True)
class Entry:
    program: Program
    schedule: Callable[[Schedule], Schedule]  # written by hand; `program.auto_schedule` gives the derived one
    make_arguments: Callable[..., tuple[Any, ...]]  # specs and scalars, from sizes
    sizes: Mapping[str, tuple[int, ...]]

    def arguments(self, size: str = "small") -> tuple[Any, ...]:
        """Specs for a named size. "small" is quick to simulate, and "large" fills a GPU."""
        if size not in self.sizes:
            raise ArgumentError(
                "find", f"the size {size!r}", "this kernel has none such", suggest(size, self.sizes)
            )
        return self.make_arguments(*self.sizes[size])
