"""Routing the calls that NumPy hands to traced values, and refusing the rest by name."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar

import numpy as np

from workbench.errors import ProgramError
from workbench.frontend.array_syntax import OPERATIONS
from workbench.frontend.tensors import Tensor

Operation = TypeVar("Operation", bound=Callable[..., Any])

_SHAPED_BY_DATA = ("nonzero", "flatnonzero", "argwhere", "unique", "compress", "extract", "trim_zeros")
# Options that change nothing at these values.
_NEUTRAL = {
    "out": None,
    "where": True,
    "subok": True,
    "casting": "same_kind",
    "device": None,
    "writeable": False,
    "reflect_type": "even",
}


def implements(*functions: Any) -> Callable[[Operation], Operation]:
    """Enter an operation in the table. Its parameters have the names and the order of NumPy's."""

    def enter(operation: Operation) -> Operation:
        OPERATIONS.update(dict.fromkeys(functions, operation))
        return operation

    return enter


def name_of(function: Any) -> str:
    """A function as its user would write it."""
    name = function.__name__
    module = "numpy" if vars(np).get(name) is function else getattr(function, "__module__", None)
    return f"{module.replace('numpy', 'np', 1)}.{name}" if module else name


def unsupported(name: str, reason: str = "it cannot take traced values") -> ProgramError:
    fix = "build it from other functions of NumPy, or write one element of the result in wb.compute"
    return ProgramError("trace", name, reason, fix)


def shaped_by_data(name: str) -> ProgramError:
    reason = "the shape of its result depends on the data, and a kernel's shapes are fixed before it runs"
    fix = "keep the shape with np.where(mask, X, 0), and reduce that, as in np.where(mask, X, 0).sum()"
    return ProgramError("trace", name, reason, fix)


@implements("call")
def call(function: Any, /, *args: Any, **options: Any) -> Any:
    """One of NumPy's functions on traced values."""
    if function not in OPERATIONS:
        raise (shaped_by_data if function.__name__ in _SHAPED_BY_DATA else unsupported)(name_of(function))
    parameters = _parameters_of(function)
    if "out" in parameters[: len(args)]:  # the operations lack `out`, so what follows it goes by name
        first = parameters.index("out")
        args, options = args[:first], {**dict(zip(parameters[first:], args[first:])), **options}
    return run(OPERATIONS[function], name_of(function), args, options)


@cache
def _parameters_of(function: Any) -> list[str]:
    """The names of the parameters that a call can give by position."""
    with suppress(ValueError):  # one that is written in C may have no signature
        parameters = inspect.signature(function).parameters.values()
        return [x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
    return []


def run(operation: Callable[..., Any], name: str, args: Any, options: dict[str, Any]) -> Any:
    """Call an operation, and write its result to `out` if that is given."""
    options = {key: value for key, value in options.items() if not _is_neutral(key, value)}
    out = options.pop("out", None)
    (out,) = out if isinstance(out, tuple) and len(out) == 1 else (out,)
    if out is not None and not isinstance(out, Tensor):
        fix = "write Y = Y + X in place of Y += X, or start from wb.zeros in place of np.zeros"
        raise ProgramError(
            "write", f"the result of {name} to a {type(out).__name__}", "it is not traced", fix
        )
    try:
        result = operation(*args, **options)
    except TypeError:
        try:
            inspect.signature(operation).bind(*args, **options)
        except TypeError as error:
            fix = f"give only {', '.join(inspect.signature(operation).parameters)}"
            raise ProgramError("trace", f"this call of {name}", f"on tensors it {_why(error)}", fix) from None
        raise
    return result if out is None else OPERATIONS["out"](out, result, name)


def _is_neutral(option: str, value: Any) -> bool:
    if option not in _NEUTRAL:
        return value is np._NoValue  # type: ignore[attr-defined]
    return type(value) is type(_NEUTRAL[option]) and value == _NEUTRAL[option]


def _why(error: TypeError) -> str:
    text = str(error)
    return text if text.startswith("got") else f"fails with {text!r}"
