"""Lines of the user's code, for error messages."""

import dis
import linecache
import os
import sys
from pathlib import Path

import numpy as np

SourceLine = tuple[str, int]  # a file and a line

_TRACING = tuple(f"{Path(file).parent}{os.sep}" for file in (__file__, np.__file__))
_CALLED = ("workbench.frontend.", "numpy.", "scipy.")


def current_line() -> SourceLine:
    """The line of the program that is being traced."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_TRACING):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def current_callee() -> str:
    """The dotted name that the user's code is calling or indexing now, such as "np.asarray", or else "".

    It is read from the bytecode, since a function that is written in C leaves no frame.
    """
    frame = sys._getframe()
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(_CALLED):
        frame = frame.f_back
    steps = [x for x in dis.get_instructions(frame.f_code) if x.offset <= frame.f_lasti and x.positions]
    spans = [(x.positions.lineno, x.positions.col_offset, x.positions[1::2]) for x in steps if x.positions]
    # The parts of the name start where the whole call does, and end earlier.
    parts = [x for x, span in zip(steps, spans) if span[:2] == spans[-1][:2] and span != spans[-1]]
    parts = [x for x in parts if x.opname != "PUSH_NULL"]
    is_name = all(x.opname.startswith("LOAD") and isinstance(x.argval, str) for x in parts)
    return ".".join(x.argval for x in parts) if is_name else ""


def describe(source: SourceLine | None) -> str:
    """A line as an error message quotes it: its file, its number and its text."""
    if source is None:
        return ""
    filename, line = source
    is_cell = Path(filename).stem.isdigit() or filename.startswith("<")  # a notebook's names mean nothing
    where = f"line {line}" if is_cell else f"{Path(filename).name}, line {line}"
    return f"{where}: {linecache.getline(filename, line).strip()}".removesuffix(": ")
