"""A program's arguments, from the words of a command line."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from workbench.api import Program
from workbench.errors import ArgumentError, suggest
from workbench.frontend import Spec, spec

_SHAPE = re.compile(r"(?P<sizes>\d{1,18}(x\d{1,18})*)(:(?P<dtype>\w+))?")
_NAMED = re.compile(r"(?P<name>[^\W\d]\w*)=(?P<value>.*)")
_FORMS = "write a tensor as 4096, 128x64, 128x64:float16 or FILE.npy, and a scalar as 2.0 or NAME=2"


def read_arguments(
    program: Program, words: Sequence[str], dtype: str | None = None, examples: Sequence[Any] = ()
) -> tuple[list[Any], dict[str, Any]]:
    """The run-time arguments in order, and the constants. Unnamed words take the places that names leave.

    `examples` stand in for whatever is not named, if there is no unnamed word.
    """
    names, known = (
        program.parameters.names,
        [*program.parameters.names, *sorted(program.parameters.constants)],
    )
    unnamed, given = [], {}
    for word in words:
        if not (match := _NAMED.fullmatch(word)):
            unnamed.append(_tensor(word, dtype) if _is_tensor(word) else _scalar(word))
            continue
        name, value = match["name"], match["value"]
        if name not in known:
            raise ArgumentError("read", word, f"{program.name} has no such parameter", suggest(name, known))
        if name in given:
            raise ArgumentError("read", word, f"{name} is given twice", "keep one")
        if name not in names:
            given[name] = _literal(value)
        else:
            given[name] = (
                _tensor(value, dtype) if _is_tensor(value) and not value.isdigit() else _scalar(value)
            )
    free = [name for name in names if name not in given]
    given |= zip(free, unnamed)
    if not unnamed:
        given = dict(zip(names, [_retyped(each, dtype) for each in examples])) | given
    given = program.parameters.defaults | given
    missing = [name for name in names if name not in given]
    if missing or len(unnamed) > len(free):
        problem = (
            f"{', '.join(missing)} not given" if missing else f"{len(unnamed) - len(free)} too many given"
        )
        reason = f"its arguments are {', '.join(names)}; {problem}"
        raise ArgumentError("tune", program.name, reason, _FORMS)
    return [given.pop(name) for name in names], given


def describe_call(program: Program, args: Sequence[Any], constants: Mapping[str, Any]) -> str:
    """Such as "saxpy(a=2.0, X=float32[1000], Y=float32[1000])"."""
    named = {**dict(zip(program.parameters.names, args)), **constants}
    parts = [
        f"{name}={value.dtype}{list(value.shape)}"
        if isinstance(value, Spec | np.ndarray)
        else f"{name}={value!r}"
        for name, value in named.items()
    ]
    return f"{program.name}({', '.join(parts)})"


def _is_tensor(word: str) -> bool:
    return word.endswith(".npy") or bool(_SHAPE.fullmatch(word))


def _tensor(word: str, dtype: str | None) -> Spec | np.ndarray:
    if match := _SHAPE.fullmatch(word):
        return spec(map(int, match["sizes"].split("x")), match["dtype"] or dtype or "float32")
    try:
        return np.asarray(np.load(word, mmap_mode="r"))
    except (ValueError, EOFError):
        raise ArgumentError("read", word, "it holds no array of numbers", "write it with np.save") from None


def _scalar(word: str) -> bool | int | float:
    if word in ("True", "False"):
        return word == "True"
    for kind in (int, float):
        with suppress(ValueError):
            return kind(word)
    raise ArgumentError("read", repr(word), "it is neither a shape nor a number", _FORMS)


def _literal(word: str) -> Any:
    """A number, tuple or the like if Python reads the word as one, and else the word itself."""
    try:
        return ast.literal_eval(word)
    except (ValueError, TypeError, SyntaxError):
        return word


def _retyped(example: Any, dtype: str | None) -> Any:
    is_float_tensor = isinstance(example, Spec) and example.dtype.is_float
    return spec(example.shape, dtype) if dtype and is_float_tensor else example
