"""The program after each pass: what `kernel.passes` holds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from difflib import unified_diff
from functools import cached_property
from textwrap import indent
from typing import Any

from workbench.display import Displayed
from workbench.errors import ArgumentError, suggest
from workbench.ir import Function
from workbench.passes import PassResult
from workbench.runtime.launcher.launches import in_running_order


@dataclass(frozen=True, eq=False, repr=False)
class PassStep(Displayed):
    """The IR of all of a kernel's launches after one pass, with that pass's notes."""

    name: str
    functions: tuple[Function, ...]
    notes: tuple[str, ...]  # what the pass decided, and why
    previous: PassStep | None

    @property
    def function(self) -> Function:
        """The last launch, which for most kernels is the only one."""
        return in_running_order(self.functions, ())[-1]

    @cached_property
    def text(self) -> str:
        if len(self.functions) == 1:
            return str(self.function)
        running = in_running_order(self.functions, ())
        parts = [f"# launch {n}: {function.name}\n{function}" for n, function in enumerate(running, 1)]
        parts += [f"# only in place: {f.name}\n{f}" for f in self.functions if f not in running]
        return "\n\n".join(parts)

    @property
    def changed(self) -> bool:
        return self.previous is None or self.previous.text != self.text

    @property
    def diff(self) -> str:
        """What the pass did to the text, as a unified diff."""
        before = self.previous.text if self.previous else ""
        lines = unified_diff(before.splitlines(), self.text.splitlines(), lineterm="")
        return "\n".join(list(lines)[2:])

    def describe(self, program: str) -> str:
        return "\n".join(
            [f"== {self.name} ==", *(f"- {note}" for note in self.notes), indent(program, "    ")]
        )

    def __repr__(self) -> str:
        return self.describe(self.text)


class UnknownPassError(ArgumentError, KeyError):
    """The error for a pass that did not run. It is a KeyError too, as a failed look-up should be."""


class PassHistory(Sequence[PassStep], Displayed):
    """The steps in order, starting with the schedule itself. Index it by position or by a pass's name."""

    def __init__(self, launches: Sequence[Sequence[PassResult]], of_schedule: Sequence[str] = ()) -> None:
        self._steps: list[PassStep] = []
        for steps in zip(*launches):
            notes = tuple(dict.fromkeys(note for step in steps for note in step.notes))
            notes = notes if self._steps else (*of_schedule, *notes)
            functions = tuple([step.function for step in steps])
            self._steps.append(
                PassStep(steps[0].name, functions, notes, self._steps[-1] if self._steps else None)
            )

    @property
    def names(self) -> list[str]:
        return [step.name for step in self._steps]

    def __len__(self) -> int:
        return len(self._steps)

    def __contains__(self, step: object) -> bool:
        return step in self.names or step in self._steps

    def __getitem__(self, key: Any) -> Any:
        name = getattr(key, "__name__", key)
        if not isinstance(name, str):
            return self._steps[key]
        if name not in self.names:
            raise UnknownPassError("show", f"the pass {name!r}", "it did not run", suggest(name, self.names))
        return self._steps[self.names.index(name)]

    def __repr__(self) -> str:
        return "\n\n".join(step.describe(step.text if step.changed else "(no change)") for step in self)
