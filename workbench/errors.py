"""The errors that a user can cause."""

import sysconfig
import traceback
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import Any


class Error(Exception):
    """The base of every error that a user can cause.

    It reads "cannot <step> <culprit>: <reason>. Fix: <fix>." The parts are also attributes, because the
    notebook highlights the culprit and the tuner logs the reason.
    """

    def __init__(self, step: str, culprit: str, reason: str, fix: str = "", where: str = "") -> None:
        super().__init__(step, culprit, reason, fix, where)
        self.step, self.culprit, self.reason, self.fix, self.where = step, culprit, reason, fix, where

    def __str__(self) -> str:
        lines = [f"cannot {self.step} {self.culprit}".rstrip() + f": {self.reason}."]
        if self.where:
            lines.append(f"At {self.where}")
        if self.fix:
            lines.append(f"Fix: {self.fix}.")
        return "\n".join(lines)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """The plain text of a caught error that a notebook displays."""
        printer.text(str(self))

    def _render_traceback_(self) -> list[str]:
        """What a notebook shows: the user's own last line and the message, without libraries' frames."""
        frames = traceback.extract_tb(self.__traceback__)
        libraries = [str(Path(__file__).parent), *map(sysconfig.get_path, ("stdlib", "purelib"))]
        theirs = [frame for frame in frames if not any(map(Path(frame.filename).is_relative_to, libraries))]
        is_placed = self.where or any(".run_cell_magic(" in str(frame.line) for frame in theirs[-1:])
        place = [f"At line {frame.lineno}: {frame.line}" for frame in theirs[-1:] if not is_placed]
        return [*place, f"{type(self).__name__}: {self}"]


class ProgramError(Error):
    """The program cannot be traced."""


class ScheduleError(Error):
    """The schedule is illegal, or does not fit the target."""


class ArgumentError(Error):
    """A call got the wrong arguments."""


class KernelError(Error):
    """A kernel failed to compile, or went wrong while it ran."""


class SetupError(Error):
    """Something that the request needs is not installed or attached."""


def suggest(name: object, known: Iterable[str]) -> str:
    """The "Fix:" text for a misspelt name: the closest known name, and the first 20 known ones."""
    names = list(dict.fromkeys(known))
    listed = ", ".join(map(repr, names[:20])) + (", ..." if len(names) > 20 else "")
    nearest = get_close_matches(str(name), names, n=1)
    if not names:
        return "leave this step out, as there is nothing to choose from"
    return f"did you mean {nearest[0]!r}? Use one of {listed}" if nearest else f"use one of {listed}"
