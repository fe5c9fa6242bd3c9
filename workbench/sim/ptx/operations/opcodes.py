"""An opcode's parts, and the table from which an instruction's meaning is built."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from workbench.sim.ptx.operations.operation import Operation
from workbench.sim.ptx.values import BOOL, Dtype

Array = np.ndarray[Any, np.dtype[Any]]
Compute = Callable[..., Any]

S32 = np.dtype(np.int32)

# Patterns of type names
INTEGER = "[us](16|32|64)"
BITS = "b(16|32|64)"
FLOAT = "(f32|f64|b?f16(x2)?)"

_TYPE = re.compile(r"pred|([usb]|[bt]?f|e\dm)\d+(x2)?")


def integer(bits: int, signed: bool = False) -> Dtype:
    return np.dtype(f"{'i' if signed else 'u'}{bits // 8}")


def dtype_of(type_name: str) -> Dtype:
    """The dtype of an operand of a PTX type. Packed values and floats of 16 bits or fewer come as bits."""
    if type_name == "pred":
        return BOOL
    if type_name in ("f32", "f64"):
        return np.dtype(f"float{type_name[1:]}")
    if type_name.endswith("x2"):
        return integer(16 if type_name.startswith("e") else 32)
    return integer(int(type_name.lstrip("usbtf")), signed=type_name.startswith("s"))


class Opcode:
    """An opcode being read. Modifiers may come in any order, and one that stays unread makes it unknown."""

    def __init__(self, text: str, results: int, sources: int) -> None:
        self.name, *words = text.split(".")
        self.types = [word for word in words if _TYPE.fullmatch(word)]
        self.unread = [word for word in words if word not in self.types]
        self.results = results
        self.sources = sources

    @property
    def dtype(self) -> Dtype:
        return dtype_of(self.types[0])

    def take(self, *choices: str) -> str:
        """Reads one of these modifiers and returns it, or "" if the opcode has none of them."""
        for choice in choices:
            if choice in self.unread:
                self.unread.remove(choice)
                return choice
        return ""


Builder = Callable[[Opcode], Operation | None]


class OpcodeFamily(NamedTuple):
    types: re.Pattern[str]
    results: tuple[int, ...]
    build: Builder


DEFINITIONS: dict[str, list[OpcodeFamily]] = {}


def defines(names: str, types: str, results: tuple[int, ...] = (1,)) -> Callable[[Builder], Builder]:
    """Enters a builder for these instructions, where their types, joined by dots, match the pattern."""

    def enter(build: Builder) -> Builder:
        for name in names.split():
            DEFINITIONS.setdefault(name, []).append(OpcodeFamily(re.compile(types), results, build))
        return build

    return enter
