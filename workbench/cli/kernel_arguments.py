"""Parses the arguments of a kernel in CUDA or PTX, such as `300x500 500x300:zeros rows=300 500`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from workbench.cli.program_arguments import NAMED, SHAPE, read_scalar, read_tensor, split_words
from workbench.cli.typed_values import read_value
from workbench.errors import ArgumentError
from workbench.runtime.binding import within_memory
from workbench.runtime.launcher.signature import PointerParam, Signature

_FORMS = "write an array as 4096, 128x64:int32, 128x64:zeros or FILE.npy, and a scalar as 2.0 or NAME=2"


def named_integers(words: Sequence[str]) -> dict[str, int]:
    """The whole numbers that are given as NAME=VALUE, which formulas may use."""
    matches = filter(None, map(NAMED.fullmatch, words))
    values = {match["name"]: read_value(match["name"], match["value"], Any) for match in matches}
    return {name: value for name, value in values.items() if isinstance(value, int)}


def read_kernel_arguments(signature: Signature, words: Sequence[str], dtype: str | None) -> dict[str, Any]:
    """An argument for each parameter, in order. The parameter's type tells a shape from a number."""
    names = [param.name for param in signature.params]
    unnamed, named = split_words(signature.name, names, words)
    free = [name for name in names if name not in named]
    given = named | dict(zip(free, unnamed))
    missing = [name for name in free[len(unnamed) :] if name not in dict(signature.defaults)]
    if missing or len(unnamed) > len(free):
        problem = (
            f"{', '.join(missing)} not given" if missing else f"{len(unnamed) - len(free)} too many given"
        )
        reason = f"its arguments are ({signature.params_text}); {problem}"
        raise ArgumentError("tune", signature.name, reason, _FORMS)
    return {
        p.name: _argument(p, given[p.name], p.name in named, dtype)
        for p in signature.params
        if p.name in given
    }


def _argument(param: Any, word: str, is_named: bool, dtype: str | None) -> Any:
    if not isinstance(param, PointerParam):
        return np.array(read_tensor(word, None))[()] if word.endswith(".npy") else read_scalar(word)
    if word == "null":
        return None
    shape = word.removesuffix(":zeros")
    is_array = word.endswith(".npy") or SHAPE.fullmatch(shape)
    if param.or_scalar and (not is_array or (is_named and word.isdigit())):  # PTX does not say which it is
        return read_scalar(word)
    if not is_array:
        raise ArgumentError(
            "read", repr(word), f"{param.name} is a {param.text}, which takes an array", _FORMS
        )
    array: Any = read_tensor(shape, next(iter(param.dtypes), dtype))
    with within_memory(param.name):
        return array if shape == word else np.zeros(array.shape, array.dtype.numpy)
