"""Converts a word of the command line to the type of a parameter's annotation or default."""

import ast
import re
from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import numpy as np

from workbench.errors import ArgumentError

_TRUTH = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
_WORDS = {"true": True, "false": False, "none": None}
_FORMS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    tuple: "values with commas between them, such as 3,3",
    list: "values with commas between them, such as 3,3",
}


def read_value(name: str, word: str, kind: Any) -> Any:
    """Convert the word given for parameter `name` to the type `kind`, or raise an ArgumentError."""
    try:
        return _read(word, kind)
    except (ValueError, OverflowError):
        reason = f"{name} takes {_form(kind)}"
        raise ArgumentError("read", f"{name}={word}", reason, "write such a value") from None


def kind_like(default: Any) -> Any:
    """The type to parse a value as, inferred from its default. It also allows None, and floats for an int."""
    if isinstance(default, tuple | list):
        kinds = {kind_like(element) for element in default}
        item = kinds.pop() if len(kinds) == 1 else Any
        return (list[item] if isinstance(default, list) else tuple[item, ...]) | None  # type: ignore[valid-type]
    if type(default) is int:
        return int | float | None
    return type(default) | None if isinstance(default, bool | float | str | Enum | np.generic) else Any


def _read(word: str, kind: Any) -> Any:
    """Convert a word to a type, which may be a union, Literal, Enum, tuple or list. Raises ValueError."""
    origin, options = get_origin(kind) or kind, get_args(kind)
    if origin in (Union, UnionType):
        if NoneType in options and (word == "None" or (word.lower() == "none" and str not in options)):
            return None
        # Any word is a string, and 1 is a truth value only where it cannot be a number.
        for option in sorted(options, key=lambda option: (option is str, option is bool, option is float)):
            with suppress(ValueError):
                if option is not NoneType:
                    return _read(word, option)
        raise ValueError(word)
    if origin is Literal:
        return _one_of(word, {str(option): option for option in options})
    if origin in (tuple, list):
        return origin(_items(word, options))
    if not isinstance(kind, type) or kind is Any:
        return _untyped(word)
    if issubclass(kind, Enum):
        return _one_of(word, {**{str(member.value): member for member in kind}, **kind.__members__})
    if issubclass(kind, bool | np.bool_):
        return _one_of(word, _TRUTH)
    if kind is str:
        return quoted if isinstance(quoted := _literal(word), str) else word
    if kind is int:
        return int(word, 0 if re.match(r"[-+]?0[xob]", word) else 10)
    return kind(word) if issubclass(kind, float | np.number) else _untyped(word)


def _one_of(word: str, values: dict[str, Any]) -> Any:
    """Look a word up by its exact spelling, or else without regard to case."""
    for spelling in (word, *(key for key in values if key.lower() == word.lower())):
        if spelling in values:
            return values[spelling]
    raise ValueError(word)


def _items(word: str, kinds: tuple[Any, ...]) -> list[Any]:
    """The items of a sequence written as 3,3 or (3, 3) or [3, 3] or 3x3."""
    if isinstance(literal := _literal(word), tuple | list):
        words = list(map(repr, literal))
    elif re.fullmatch(r"\d+(x\d+)+", word):
        words = word.split("x")
    else:
        bare = re.sub(r"^[(\[](.*)[)\]]$", r"\1", word)
        words = [item.strip() for item in bare.removesuffix(",").split(",")]
    if len(kinds) < 2 or kinds[1] is Ellipsis:
        kinds = (kinds[0] if kinds else Any,) * len(words)
    return [_read(item, kind) for item, kind in zip(words, kinds, strict=True)]


def _untyped(word: str) -> Any:
    """Parse a word of unknown type as a bool, None, number or other literal, or else keep it as a string."""
    if word.lower() in _WORDS:
        return _WORDS[word.lower()]
    readers: tuple[Callable[[str], Any], ...] = (int, float)
    for read in readers:
        with suppress(ValueError):
            return read(word)
    value = _literal(word)
    if value is word and "," in word and not re.search(r"[(\[{]", word[1:]):
        items = _items(word, ())  # such as true,false or -inf,0
        return word if any(isinstance(item, str) for item in items) else tuple(items)
    return value


def _literal(word: str) -> Any:
    """The Python literal that a word spells, or else the word itself."""
    with suppress(ValueError, TypeError, SyntaxError):
        return word if "#" in word and word[0] not in "'\"([{" else ast.literal_eval(word)
    return word


def _form(kind: Any) -> str:
    """How to write a value of this type, for an error message."""
    origin, options = get_origin(kind) or kind, get_args(kind)
    if origin in (Union, UnionType):
        needless = (NoneType, int) if float in options else (NoneType,)
        return " or ".join(_form(option) for option in options if option not in needless)
    if origin is Literal or issubclass(origin, Enum):
        return f"one of {', '.join(map(str, options or origin.__members__))}"
    return _FORMS.get(origin, f"a {origin.__name__}")
