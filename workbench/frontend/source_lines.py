"""Lines of the user's code, for error messages."""

import linecache
import os
import sys
from pathlib import Path

import numpy as np

SourceLine = tuple[str, int]  # a file and a line

_TRACING = tuple(f"{Path(file).parent}{os.sep}" for file in (__file__, np.__file__))


def current_line() -> SourceLine:
    """The line of the program that is being traced."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_TRACING):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def describe(source: SourceLine | None) -> str:
    """A line as an error message quotes it: its file, its number and its text."""
    if source is None:
        return ""
    filename, line = source
    is_cell = Path(filename).stem.isdigit() or filename.startswith("<")  # a notebook's names mean nothing
    where = f"line {line}" if is_cell else f"{Path(filename).name}, line {line}"
    return f"{where}: {linecache.getline(filename, line).strip()}".removesuffix(": ")
