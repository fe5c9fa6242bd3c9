"""The CUDA text that faults, traces and profiles refer to by line."""

from collections.abc import Sequence
from functools import cached_property

from workbench.cuda import Source, render
from workbench.ir import Function, Stmt
from workbench.sim.launch import Launch
from workbench.sim.sanitizer.faults import SourceMap


class Listing:
    """The CUDA text of a kernel's launches, rendered only once a line is asked for."""

    def __init__(self, functions: Sequence[Function]) -> None:
        self.functions = tuple(functions)

    @cached_property
    def source(self) -> Source:
        return render(self.functions)

    @cached_property
    def _lines(self) -> list[str]:
        return self.source.text.split("\n")

    def line(self, statement: Stmt) -> int:
        return self.source.line_of(statement)

    def code(self, line: int) -> str:
        return self._lines[line - 1].strip()

    def source_map(self, launch: Launch) -> SourceMap:
        def locate(site: int) -> tuple[int, str]:
            line = self.line(launch.sites[site].statement)
            return line, self.code(line)

        return SourceMap(
            launch.function.name, len(launch.sites), locate, text_of=lambda site: self.source.text
        )
