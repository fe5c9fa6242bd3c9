"""The parts of a PTX module, as the parser gives them: variables, functions, instructions and operands."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from workbench.errors import KernelError

SINK = "_"  # the register that discards a result
Origin = tuple[tuple[str, int], ...]  # (file, line) of an instruction, then of each call that inlined it
_SPECIAL_SIZES = {"pred": 1, "texref": 8, "samplerref": 8, "surfref": 8}


def size_of(type_name: str) -> int:
    """The bytes of a type that variables, loads and stores may have, such as "u8", "f32" or "bf16x2"."""
    if type_name in _SPECIAL_SIZES:
        return _SPECIAL_SIZES[type_name]
    bits, _, count = type_name.lstrip("bfsu").partition("x")
    return int(bits) * int(count or 1) // 8


def unreadable(line: int, reason: str, origin: Origin = ()) -> KernelError:
    """The error for text that is not valid PTX. `origin` is where a compiler says that it came from."""
    fix, where = "pass a whole module, as a compiler wrote it", f"line {line}"
    if origin:
        file, number = origin[0]
        fix = "correct any inline assembly there, each statement of which ends in `;`"
        where = (
            f"line {number} of {PurePath(file).name}, or just before it, which became line {line} of the PTX"
        )
    return KernelError("read", "the PTX", reason, fix, where)


@dataclass(frozen=True, slots=True)
class Register:
    """A register, or a special one such as `%tid.x`. A predicate may be negated, as in `!%p1`."""

    name: str
    negated: bool = False
    size: int = field(default=0, compare=False)  # in bytes, if it is declared


@dataclass(frozen=True, slots=True)
class Immediate:
    """A number in the text: a Python int, or a NumPy float with exactly the bits that were written."""

    value: Any


@dataclass(frozen=True, slots=True)
class Identifier:
    """The name of a variable, a function or a label. As a value, it is that address plus `offset`."""

    name: str
    offset: int = 0


@dataclass(frozen=True, slots=True)
class MemoryOperand:
    """`[base + offset]`. Texture and tensor instructions have further operands in the brackets."""

    base: Register | Identifier | Immediate
    offset: int = 0
    rest: tuple[Operand, ...] = ()


@dataclass(frozen=True, slots=True)
class OperandList:
    """Several operands in one place: a vector `{a, b}`, a pair of results `a|p`, or a call's `(a, b)`."""

    items: tuple[Operand, ...]


Operand = Register | Immediate | Identifier | MemoryOperand | OperandList


def flattened(*operands: Operand) -> Iterator[Operand]:
    """The operands in order, with each list replaced by its items."""
    for operand in operands:
        if isinstance(operand, OperandList):
            yield from flattened(*operand.items)
        else:
            yield operand


@dataclass(eq=False, slots=True)
class Instruction:
    """One instruction, such as `@%p1 ld.global.f32 %f1, [%rd4+8];`."""

    opcode: str  # with its modifiers: "ld.global.f32"
    name: str  # "ld"
    modifiers: tuple[str, ...]  # ("global", "f32")
    operands: tuple[Operand, ...]
    guard: Register | None  # the predicate under which it runs
    line: int  # in the PTX text, from 1
    origin: Origin  # empty if the compiler gave no line information


@dataclass(frozen=True, eq=False)
class PtxVariable:
    """A variable or a parameter. `space` is "global", "const", "shared", "local" or "param"."""

    name: str
    space: str
    type: str
    count: int | None  # of elements; None for `extern __shared__`, whose size the launch gives
    align: int
    # An address that is spread over an array of bytes has an (address, number of the byte) for each of them.
    initial: tuple[Immediate | Identifier | tuple[Identifier, int], ...] = ()
    is_pointer: bool = False  # whether a parameter is marked `.ptr`. Pointers need not be.

    @property
    def size(self) -> int:
        return size_of(self.type) * (self.count or 0)


@dataclass(eq=False)
class PtxFunction:
    """A kernel (`.entry`) or a device function. Names that inner `{ }` scopes declare are made unique."""

    name: str
    is_kernel: bool
    params: tuple[PtxVariable, ...]
    results: tuple[PtxVariable, ...]
    directives: dict[str, tuple[int, ...]]  # such as "maxntid" and "reqntid"
    has_body: bool = False
    instructions: list[Instruction] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)  # the index of the instruction after each
    branch_tables: dict[str, list[str]] = field(default_factory=dict)  # the labels that `brx.idx` picks from
    variables: dict[str, PtxVariable] = field(default_factory=dict)


@dataclass(eq=False)
class PtxModule:
    """A whole PTX file."""

    text: str
    target: str = ""  # such as "sm_80"
    functions: dict[str, PtxFunction] = field(default_factory=dict)
    variables: dict[str, PtxVariable] = field(default_factory=dict)

    @property
    def kernels(self) -> list[PtxFunction]:
        return [function for function in self.functions.values() if function.is_kernel and function.has_body]
