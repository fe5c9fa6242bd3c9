"""The outside names that a function's code refers to, found in its bytecode."""

import dis
from collections.abc import Hashable, Iterator, Sequence
from functools import lru_cache
from types import CodeType
from typing import Literal, NamedTuple

_SCOPES: dict[str, Literal["global", "closure"]] = {
    **dict.fromkeys(("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"), "global"),
    **dict.fromkeys(("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"), "closure"),
}


class Accessor(NamedTuple):
    """An access that follows a name: `.key` or `[key]`."""

    kind: Literal["attribute", "item"]
    key: Hashable


class FreeName(NamedTuple):
    """A name, and the accesses that follow it at once: `config.limits["high"]` has two."""

    scope: Literal["global", "closure", "import"]
    name: str  # a relative import's begins with dots
    accesses: tuple[Accessor, ...] = ()


@lru_cache(maxsize=4096)
def free_names(code: CodeType) -> tuple[FreeName, ...]:
    """The outside names that the code and the functions defined in it use, on every branch."""
    instructions = [op for op in dis.get_instructions(code) if op.opname != "EXTENDED_ARG"]
    names = []
    for place, instruction in enumerate(instructions):
        if scope := _SCOPES.get(instruction.opname):
            names.append(FreeName(scope, instruction.argval, tuple(_accesses(instructions, place + 1))))
        elif instruction.opname == "IMPORT_NAME":
            level = instructions[place - 2].argval
            names.append(FreeName("import", "." * level + instruction.argval))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names += free_names(constant)
    return tuple(dict.fromkeys(names))


def _accesses(instructions: Sequence[dis.Instruction], place: int) -> Iterator[Accessor]:
    """The attribute and constant item accesses that start at this instruction."""
    while True:
        instruction = instructions[place]
        if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            yield Accessor("attribute", instruction.argval)
            place += 1
        elif instruction.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and _subscripts(instructions[place + 1]):
            yield Accessor("item", instruction.argval)
            place += 2
        else:
            return


def _subscripts(instruction: dis.Instruction) -> bool:
    if instruction.opname == "BINARY_OP":  # since Python 3.14
        return instruction.argrepr == "[]"
    return instruction.opname == "BINARY_SUBSCR"
