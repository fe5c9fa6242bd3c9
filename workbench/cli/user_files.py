"""Loads a program, a space or a reference from the user's own .py file."""

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from workbench.errors import ArgumentError, Error, ProgramError, suggest

_DEFINING = {
    "program": "put @wb.program above a def",
    "space": "define one as def NAME(s, knob)",
    "reference": "define a function that takes the kernel's arguments, and writes what it should",
}


def split_reference(text: str) -> tuple[Path | None, str]:
    """The parts of "FILE.py:NAME", of which either may be missing."""
    if text.endswith(".py"):
        return Path(text), ""
    file, _, name = text.rpartition(":")
    return Path(file) if file else None, name


def find(file: Path, name: str, kind: str, fits: Callable[[Any], bool]) -> Any:
    """The object `name` in a file, for which `fits` must hold. With no name, the only one that fits."""
    if file.suffix != ".py" or not file.is_file():
        reason = "there is no such file" if file.suffix == ".py" else "it is not a .py file"
        raise ArgumentError("read", str(file), reason, f"name the {kind} as FILE.py:NAME")
    namespace = vars(_load(file.resolve()))
    candidates = {key: value for key, value in namespace.items() if fits(value)}
    if name in candidates or (not name and len(candidates) == 1):
        return candidates[name or next(iter(candidates))]
    if name in namespace or not candidates:
        raise ArgumentError(
            "find", f"a {kind} {name}".rstrip(), f"{file} has no such {kind}", _DEFINING[kind]
        )
    reason = f"{file} has none of that name" if name else f"{file} has several, so write {file}:NAME"
    raise ArgumentError("find", f"the {kind} {name}".rstrip(), reason, suggest(name, candidates))


@cache
def _load(file: Path) -> ModuleType:
    """Import the file. Its `if __name__ == "__main__"` part does not run."""
    sys.path.insert(0, str(file.parent))  # it may import its neighbours, as under `python FILE.py`
    name = f"_{file.stem}_" if file.stem in sys.modules else file.stem
    spec = spec_from_file_location(name, file)
    assert spec and spec.loader
    sys.modules[name] = module = module_from_spec(spec)
    spec.loader.exec_module(module)
    cloudpickle.register_pickle_by_value(module)  # a worker gets its functions without importing it
    return module


@contextmanager
def errors_located_in(*files: Path | None) -> Iterator[None]:
    """Turn an exception raised in these files into a ProgramError with its line. Others pass through."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        theirs = {str(file.resolve()) for file in files if file}
        places = [(at.filename, at.lineno, at.line) for at in traceback.extract_tb(error.__traceback__)]
        reason = str(error)
        if isinstance(error, SyntaxError) and error.filename:
            places.append((error.filename, error.lineno, error.text))
            reason = error.msg
        if not (places := [place for place in places if place[0] in theirs]):
            raise
        file, number, line = places[-1]
        reason = f"{type(error).__name__}: {reason}".rstrip(": .")
        where = f"{file}, line {number}: {(line or '').strip()}"
        raise ProgramError("run", Path(file).name, reason, where=where) from error
