"""Labels: the JSON scalars that stand for a knob's choices (any objects) in Optuna and in files.

A label is the same in every process. Python calls 1, 1.0 and True equal, but a space may tell them apart, so
choices are compared by type and text as well as by `==`.
"""

import ast
import dataclasses
import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

Label = bool | int | float | str | None
Labels = dict[str, Label]  # a configuration as data: what Optuna and the storage hold

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_TYPED = re.compile(r"(\S+) \((bool|u?int|float)\d*\)")
_WORDS = {"None": None, "True": True, "TRUE": True, "False": False, "FALSE": False}
_WORDS_FOR_FLOATS = ("nan", "inf", "-inf")
_DEPTH = 4  # how deep `identifying_text` looks into nested objects


def label_of(value: Any) -> Label:
    """A choice's natural label: itself if it is a JSON scalar, and else its name or its text."""
    if isinstance(value, np.generic):
        value = value.item()
    if _is_label(value):
        return value
    name = getattr(value, "__name__", None)
    if type(value).__str__ is object.__str__ and type(value).__repr__ is object.__repr__:
        name = name or type(value).__name__
    return name if isinstance(name, str) else _stable_text(value, str)


def labelled(choices: Sequence[Any]) -> dict[Label, Any]:
    """Give each distinct choice a unique label, in order. A clash adds a suffix: "1 (int)" or "tile #3"."""
    natural = [label_of(choice) for choice in choices]
    owners: dict[Label, int] = {}
    for position in sorted(range(len(choices)), key=lambda position: not _is_label(choices[position])):
        owners.setdefault(natural[position], position)
    by_label: dict[Label, Any] = {}
    rivals: dict[tuple[Label, str], list[Any]] = {}  # the choices that lost their label, by identifying_text
    for position, (label, choice) in enumerate(zip(natural, choices)):
        if owners[label] != position:
            alike = rivals.setdefault((label, identifying_text(choice)), [])
            if any(_is_same(other, choice) for other in (choices[owners[label]], *alike[:1])):
                continue
            alike.append(choice)
            if isinstance(label, int | float):
                label = f"{label} ({type(choice).__name__})"
            while label in owners or label in by_label:
                label = f"{label} #{position}"
        by_label[label] = choice
    return by_label


def unlabelled(label: Label) -> Any:
    """The number in a label such as "1 (int)". Any other label is returned as it is."""
    typed = isinstance(label, str) and _TYPED.fullmatch(label)
    return value_of(typed[1]) if typed else label


def identifying_text(value: Any, depth: int = _DEPTH) -> str:
    """Text that differs between values that differ, as far as their types, reprs and attributes show."""
    if isinstance(value, np.ndarray):
        return f"array({value.tolist()}, {value.dtype})"
    text = _stable_text(value, repr)
    if depth and not isinstance(value, type) and _ADDRESS.search(repr(value)):
        parts = value if isinstance(value, tuple | list) else getattr(value, "__dict__", {}).values()
        text += str([identifying_text(part, depth - 1) for part in parts])
    return text


def text_of(value: Any, label: Label = None) -> str:
    """A choice for people to read. Its label, if given, tells it from others that print alike."""
    if type(value) is str:
        return value if is_bare(value) else repr(value)
    is_literal = type(value) in (tuple, list, dict, set) and _is_same(value_of(str(value)), value)
    if is_literal or type(value) in (bool, int, float) or label is None:
        label = label_of(value)
    return str(label)


def value_of(text: str) -> Any:
    """The number, truth value, None, tuple or the like that the text spells, and else the text."""
    if text in _WORDS:
        return _WORDS[text]
    if text in _WORDS_FOR_FLOATS:
        return float(text)
    if re.match(r"[-+.\d(\[{]", text) and not re.search(r"#|\d_|^[^(\[{]*,", text):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return ast.literal_eval(text)
    return text


def is_bare(text: str) -> bool:
    """Whether a string can be written without quotes, and not be read back as another value."""
    return text == text.strip() != "" and value_of(text) is text


def describe(config: Mapping[str, Any], labels: Labels | None = None) -> str:
    """A configuration as text, such as "tile=32, unroll=True"."""
    parts = (f"{name}={text_of(value, (labels or {}).get(name))}" for name, value in config.items())
    return ", ".join(parts) or "no knobs"


def _is_label(value: Any) -> bool:
    return value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value))


def _is_same(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if type(first) is not type(second) or identifying_text(first) != identifying_text(second):
        return False
    try:
        return isinstance(first, float | np.generic | np.ndarray) or bool(first == second)
    except (ValueError, RuntimeError):  # they hold arrays, whose comparison has no truth value
        return False


def _stable_text(value: Any, spell: Callable[[Any], str]) -> str:
    """`spell(value)`, less what differs between processes: addresses, and the order within sets."""
    text = spell(value)
    if "{" in text:
        if isinstance(value, set | frozenset) and not all(isinstance(item, int) for item in value):
            return "{" + ", ".join(sorted(_stable_text(item, repr) for item in value)) + "}"
        for part in _parts(value):
            text = text.replace(repr(part), _stable_text(part, repr))
    return text if isinstance(value, str) else _ADDRESS.sub("", text)


def _parts(value: Any) -> Sequence[Any]:
    """The values within another that its repr may show."""
    if isinstance(value, Mapping):
        return [*value, *value.values()]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [getattr(value, field.name) for field in dataclasses.fields(value) if field.repr]
    return value if isinstance(value, tuple | list) else ()
