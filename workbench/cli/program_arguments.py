"""Parses the arguments of the program to tune, such as `2.0 128x64 stride=2`."""

import inspect
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from numbers import Number
from types import SimpleNamespace
from typing import Any, get_type_hints

import numpy as np

from workbench.api import Program
from workbench.cli.typed_values import kind_like, read_value
from workbench.errors import ArgumentError, suggest
from workbench.frontend import Spec, spec
from workbench.runtime.binding import order_in_memory

SHAPE = re.compile(r"(?P<sizes>\d{1,18}(x\d{1,18})*)(:(?P<dtype>\w+))?")
_SYMBOL = r"[^\W\dx][^\Wx]*"  # an x would end it
_SIZE = rf"(\d{{1,18}}|{_SYMBOL})"
# A program's tensors may also have symbolic sizes, and an order in memory.
_TENSOR = re.compile(rf"(?P<sizes>{_SIZE}(x{_SIZE})*)(:(?P<dtype>\w{{2,}}))?(:(?P<order>[CF]|\d(,\d)*))?")
_VALUES = re.compile(rf"(?P<name>{_SYMBOL})=(?P<values>\d{{1,18}}(,\d{{1,18}})*)")
NAMED = re.compile(r"(?P<name>[^\W\d]\w*)=(?P<value>.*)", re.S)
_FORMS = (
    "write a tensor as 4096, 128x64, 128x64:float16, nx64 with --sizes, or FILE.npy, "
    "and a scalar as 2.0 or NAME=2"
)


def read_arguments(
    program: Program,
    words: Sequence[str],
    dtype: str | None = None,
    examples: Sequence[Any] = (),
    symbols: Collection[str] = (),
) -> tuple[list[Any], dict[str, Any]]:
    """Give the run-time arguments in order, and the constants by name.

    Unnamed words fill the parameters that no NAME=VALUE sets. If there is no unnamed word, `examples` do.
    A shape may use the names in `symbols` for sizes.
    """
    names, defaults = program.parameters.names, program.parameters.defaults
    usual = defaults | dict(zip(names, [_retyped(example, dtype) for example in examples]))
    unnamed, named = split_words(program.name, [*names, *sorted(program.parameters.constants)], words)
    free = [name for name in names if name not in named]
    annotations = _annotations(program)
    given = dict(defaults if unnamed else usual)
    for name, word in [*zip(free, unnamed), *named.items()]:
        annotation = annotations.get(name)
        # A whole number alone is a shape, unless it is named or stands where a number usually does.
        is_scalar = annotation in (bool, int, float) or isinstance(usual.get(name), Number | np.bool_)
        is_number = word.isdigit() and (name in named or is_scalar)
        if name not in names:
            default = program.parameters.constant_defaults.get(name)
            given[name] = read_value(name, word, annotation or kind_like(default))
        elif not is_number and (described := _read_spec(word, dtype, symbols)):
            given[name] = described
        elif not is_number and (word.endswith(".npy") or SHAPE.fullmatch(word)):
            given[name] = read_tensor(word, dtype)
        elif annotation in (bool, int, float) or isinstance(usual.get(name), bool | np.generic):
            given[name] = read_value(name, word, annotation or type(usual[name]))
        else:
            given[name] = read_scalar(word)
    missing, surplus = [name for name in names if name not in given], len(unnamed) - len(free)
    if missing or surplus > 0:
        problem = f"{', '.join(missing)} not given" if missing else f"{surplus} too many given"
        raise ArgumentError("tune", program.name, f"its arguments are {', '.join(names)}; {problem}", _FORMS)
    return [given.pop(name) for name in names], given


def split_words(program: str, known: Sequence[str], words: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Separate the unnamed words from the NAME=VALUE ones, whose names must be parameters."""
    unnamed: list[str] = []
    named: dict[str, str] = {}
    for word in words:
        if not (match := NAMED.fullmatch(word)):
            unnamed.append(word)
        elif (name := match["name"]) not in known:
            raise ArgumentError("read", word, f"{program} has no such parameter", suggest(name, known))
        elif name in named:
            raise ArgumentError("read", word, f"{name} is given twice", "keep one")
        else:
            named[name] = match["value"]
    return unnamed, named


def describe_call(program: Program, args: Sequence[Any], constants: Mapping[str, Any]) -> str:
    """A call in words, such as "saxpy(a=2.0, X=float32[1000], Y=float32[1000])"."""
    return describe_named_call(program.name, {**dict(zip(program.parameters.names, args)), **constants})


def describe_named_call(function: str, named: Mapping[str, Any]) -> str:
    parts = (f"{name}={_describe(value)}" for name, value in named.items())
    return f"{function}({', '.join(parts)})"


def _describe(value: Any) -> str:
    if not isinstance(value, Spec | np.ndarray):
        return repr(value)
    order = order_in_memory(value)
    return f"{value.dtype}{list(value.shape)}" + f" in the order {order}" * bool(order)


def read_sizes(words: Sequence[str]) -> dict[str, list[int]]:
    """The values of each symbolic size, from words such as n=1,64,4096."""
    sizes: dict[str, list[int]] = {}
    for word in words:
        if not (match := _VALUES.fullmatch(word)):
            fix = "write a name without an x and then its values, as in n=1,64,4096"
            raise ArgumentError("read", f"--sizes {word}", "it is not a size with its values", fix)
        sizes.setdefault(match["name"], []).extend(map(int, match["values"].split(",")))
    return sizes


def _read_spec(word: str, dtype: str | None, symbols: Collection[str]) -> Spec | None:
    """The spec that a word such as nx128:float16:F spells, or None."""
    if not (match := _TENSOR.fullmatch(word)):
        return None
    sizes, order = match["sizes"].split("x"), match["order"] or "C"
    if not all(size.isdigit() or size in symbols for size in sizes):
        return None
    shape = [int(size) if size.isdigit() else import_module("sympy").Symbol(size) for size in sizes]
    dimensions = order if order.isalpha() else list(map(int, order.split(",")))
    return spec(shape, match["dtype"] or dtype or "float32", order=dimensions)


def read_tensor(word: str, dtype: str | None) -> Spec | np.ndarray:
    if match := SHAPE.fullmatch(word):
        return spec(map(int, match["sizes"].split("x")), match["dtype"] or dtype or "float32")
    try:
        return np.asarray(np.load(word, mmap_mode="r"))
    except (ValueError, EOFError):
        raise ArgumentError("read", word, "it holds no array of numbers", "write it with np.save") from None


def read_scalar(word: str) -> bool | int | float:
    if isinstance(value := read_value("", word, Any), int | float):
        return value
    raise ArgumentError("read", repr(word), "it is neither a shape nor a number", _FORMS)


def _annotations(program: Program) -> dict[str, Any]:
    """The parameters' types, resolved one by one so that an unresolvable annotation loses only itself."""
    function = inspect.unwrap(program.function)
    hints: dict[str, Any] = {}
    for name, annotation in getattr(function, "__annotations__", {}).items():
        with suppress(NameError, AttributeError, TypeError, SyntaxError):
            alone = SimpleNamespace(__annotations__={name: annotation})
            hints |= get_type_hints(alone, getattr(function, "__globals__", {}))
    return {name: annotation for name, annotation in hints.items() if annotation is not Any}


def _retyped(example: Any, dtype: str | None) -> Any:
    """Give an example the type of `--dtype`, if it is a floating-point tensor."""
    is_float_tensor = isinstance(example, Spec) and example.dtype.is_float
    return spec(example.shape, dtype) if dtype and is_float_tensor else example
