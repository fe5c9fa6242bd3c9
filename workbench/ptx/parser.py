"""PTX text to a `PtxModule`. It knows the grammar only, so it takes any opcode."""

import re
from collections.abc import Iterator
from functools import cache, lru_cache
from math import prod

import numpy as np

from workbench.ptx.syntax import (
    SINK,
    Identifier,
    Immediate,
    Instruction,
    MemoryOperand,
    Operand,
    OperandList,
    Origin,
    PtxFunction,
    PtxModule,
    PtxVariable,
    Register,
    size_of,
    unreadable,
)

_NAME = r"[A-Za-z_$%][\w$]*"
_STRING = r'"(?:[^"\\\n]|\\.)*"'
_COMMENT = re.compile(rf"({_STRING})|//[^\n]*|/\*.*?\*/", re.DOTALL)
_STATEMENT = re.compile(
    rf"""\s*(?:
        (?P<brace>[{{}}])
      | (?P<label>{_NAME})\s*:(?!:)
      | (?P<instruction>[@a-z][^;]*);
      | (?P<line>\.(?:loc|file|version|target|address_size)\b[^\n]*)
      | (?P<section>\.section\b[^{{]*\{{[^}}]*\}})
      | (?P<header>(?:\.(?:visible|extern|weak)\s+)*\.(?:entry|func)\b(?:{_STRING};|[^;{{])*);?
      | (?P<declaration>\.[^;]*);
      | (?P<empty>;|\Z)
      | (?P<unknown>[^\n]+)
    )""",
    re.VERBOSE,
)
_INSTRUCTION = re.compile(r"(?:@\s*(!?\s*[\w$%]+)\s+)?([a-z][\w.:]*)\s*(.*)", re.DOTALL)
_HEADER = re.compile(rf".*?\.(entry|func)\s*(?:\(([^)]*)\))?\s*({_NAME})\s*(?:\(([^)]*)\))?(.*)", re.DOTALL)
_DECLARATION = re.compile(r"((?:\s*\.align\s+\w+|\s*\.attribute\s*\([^)]*\)|\s*\.[\w:]+)+)\s*(.*)", re.DOTALL)
_TYPE = re.compile(r"\.(b?f\d+(?:x2)?|[bsu]\d+|pred|texref|samplerref|surfref)\b")
_SPACE = re.compile(r"\.(reg|global|const|shared|local|param)\b")
_OPERAND_TOKEN = re.compile(r"[\[\]{}(),]|[^\[\]{}(),]+")
_SUM = re.compile(r"(-?[^-+]+)((?:[-+]+[^-+]+)*)")
_BYTE_OF_ADDRESS = re.compile(r"(0[xX]\w+)\((.*)\)")
_CLOSING = {"[": "]", "{": "}", "(": ")"}


@lru_cache(maxsize=16)
def parse(text: str) -> PtxModule:
    """Read a module, or raise a KernelError that gives the line which cannot be read."""
    parser = _ModuleParser(text)
    try:
        return parser.read()
    except (ValueError, LookupError) as error:
        code = parser.module.text.split("\n")[parser.line - 1].strip()
        raise unreadable(parser.line, f"`{code[:80]}` is not valid here", parser.origin) from error


def _match(pattern: re.Pattern[str], text: str) -> re.Match[str]:
    if match := pattern.fullmatch(text):
        return match
    raise ValueError(text)


def _number(text: str) -> Immediate:
    """An integer, a decimal float, or the bits of a float as in `0f3F800000`."""
    sign, digits = (-1, text[1:]) if text[0] == "-" else (1, text)
    if kind := {"0f": "4", "0d": "8"}.get(digits[:2].lower()):
        value = np.array(int(digits[2:], 16), "u" + kind).view("f" + kind)[()]
        return Immediate(-value if sign < 0 else value)
    if re.fullmatch(r"\d+\.?\d*[eE][-+]?\d+|\d*\.\d*", digits):
        return Immediate(np.float64(text))
    digits = digits.rstrip("uU")
    return Immediate(sign * int(digits, 8 if digits.isdigit() and digits[0] == "0" else 0))


def _sum(text: str) -> tuple[str, int]:
    """Split `base+offset`. The offset may be absent, or a sum of products, as inline assembly has."""
    base, offset = _match(_SUM, text).groups()
    terms = re.findall(r"([-+]+)([^-+]+)", offset)
    return base, sum(
        (-1) ** signs.count("-") * prod(_number(factor).value for factor in term.split("*"))
        for signs, term in terms
    )


@cache
def _opcode_parts(opcode: str) -> tuple[str, tuple[str, ...]]:
    name, *modifiers = opcode.split(".")
    return name, tuple(modifiers)


class _NameScope:
    """The names that one pair of braces declares. An inner scope's get a suffix, which makes them unique."""

    def __init__(self, suffix: str) -> None:
        self.suffix = suffix
        self.registers: dict[str, int] = {}  # with their sizes in bytes
        self.ranges: dict[str, tuple[int, int]] = {}  # (count, size): `%r<9>` declares %r0 to %r8
        self.others: set[str] = set()  # variables and labels
        self.operands: dict[str, Operand] = {}  # those already read here, by their text

    def register_size(self, name: str) -> int | None:
        """The bytes of a register, or None if it is not declared here."""
        stem = name.rstrip("0123456789")
        count, size = self.ranges.get(stem, (0, 0))
        return size if int(name[len(stem) :] or count) < count else self.registers.get(name)


class _ModuleParser:
    """Reads one module. A function's operands are read at its end, once all its labels are known."""

    function: PtxFunction  # the one whose header came last

    def __init__(self, text: str) -> None:
        self.module, self.line = (
            PtxModule(re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff")).rstrip("\0")),
            1,
        )
        self.scopes: list[_NameScope] = []
        self.scope_count = 0
        self.unread: list[tuple[Instruction, str | None, str, tuple[_NameScope, ...]]] = []
        self.label = ""
        self.origin: Origin = ()
        self.origins: dict[tuple[str, ...], Origin] = {}  # by (file number, line, column)
        self.files: dict[str, str] = {}

    def read(self) -> PtxModule:
        code = _COMMENT.sub(lambda match: match[1] or "\n" * match[0].count("\n") or " ", self.module.text)
        self.files = dict(re.findall(r'^\s*\.file\s+(\d+)\s+"(.*?)"', code, re.MULTILINE))
        position = 0
        for match in _STATEMENT.finditer(code):
            kind = match.lastgroup or ""
            self.line += code.count("\n", position, position := match.start(kind))
            match kind, match[kind]:
                case "instruction", text:
                    self._instruction(text)
                case "line", text:
                    self._line_directive(text)
                case "label", text:
                    self.scopes[-1].others.add(text)
                    self.label = text + self.scopes[-1].suffix
                    self.function.labels[self.label] = len(self.function.instructions)
                case "declaration", text:
                    self._declaration(text)
                case "header", text:
                    self._header(text)
                case "brace", text:
                    self._brace(text)
                case "unknown", text:
                    raise ValueError(text)
        if self.scopes:
            raise unreadable(self.line, f"it ends within the function {self.function.name}")
        return self.module

    def _line_directive(self, text: str) -> None:
        directive, *words = text.replace(",", " ").split()
        if directive == ".target":
            self.module.target = words[0]
        elif directive == ".address_size" and words != ["64"]:
            raise unreadable(self.line, "it has 32-bit addresses, and only 64-bit ones are supported")
        elif directive == ".loc" and words[1] != "0":  # line 0 stands for no line in particular
            self.origin = ((self.files.get(words[0], ""), int(words[1])),)
            if "inlined_at" in words:
                call = tuple(words[words.index("inlined_at") + 1 :][:3])
                self.origin += self.origins.get(call) or ((self.files.get(call[0], ""), int(call[1])),)
            self.origins[tuple(words[:3])] = self.origin

    def _header(self, text: str) -> None:
        kind, results, name, params, rest = _match(_HEADER, text).groups()
        directives = {
            directive: tuple(map(int, re.findall(r"\d+", numbers)))
            for directive, numbers in re.findall(r"\.(\w+)([\s\d,]*)", rest)
        }
        self.function = PtxFunction(name, kind == "entry", _params(params), _params(results), directives)
        self.module.functions.setdefault(name, self.function)
        self.origin = ()

    def _brace(self, brace: str) -> None:
        if brace == "{":
            if not hasattr(self, "function"):
                raise ValueError(brace)
            self.scope_count += 1
            self.scopes.append(_NameScope(f"#{self.scope_count}" if self.scopes else ""))
            return
        self.scopes.pop()
        if not self.scopes:
            self.function.has_body, self.module.functions[self.function.name] = True, self.function
            self._read_operands()

    def _declaration(self, text: str) -> None:
        if text.startswith(".branchtargets"):
            self.function.branch_tables[self.label] = text.replace(",", " ").split()[1:]
        elif text.startswith((".pragma", ".callprototype", ".calltargets", ".alias")):
            pass
        elif text.startswith(".reg"):
            attributes, names = _match(_DECLARATION, text).groups()
            size = size_of(_TYPE.findall(attributes)[0])
            for name, count in re.findall(rf"({_NAME})\s*(?:<(\d+)>)?", names):
                if count:
                    self.scopes[-1].ranges[name] = int(count), size
                else:
                    self.scopes[-1].registers[name] = size
        else:
            suffix = self.scopes[-1].suffix if self.scopes else ""
            for variable in _variables(text, suffix):
                (self.function if self.scopes else self.module).variables[variable.name] = variable
                if self.scopes:
                    self.scopes[-1].others.add(variable.name.removesuffix(suffix))

    def _instruction(self, text: str) -> None:
        guard, opcode, operands = _match(_INSTRUCTION, text).groups()
        if not self.scopes or (opcode.startswith("call") and not operands.strip()):
            raise ValueError(text)
        instruction = Instruction(opcode, *_opcode_parts(opcode), (), None, self.line, self.origin)
        self.function.instructions.append(instruction)
        self.unread.append((instruction, guard, operands, tuple(self.scopes)))

    def _read_operands(self) -> None:
        last_line = self.line
        for instruction, guard, text, scopes in self.unread:
            self.line, self.origin = instruction.line, instruction.origin
            instruction.operands = _operands(iter(_OPERAND_TOKEN.findall("".join(text.split()))), "", scopes)
            if guard and isinstance(predicate := _operand("".join(guard.split()), scopes), Register):
                instruction.guard = predicate
            elif guard:
                raise ValueError(guard)
        self.line, self.origin, self.unread = last_line, (), []


def _operands(tokens: Iterator[str], closing: str, scopes: tuple[_NameScope, ...]) -> tuple[Operand, ...]:
    """Read operands up to the `closing` bracket, or to the end if that is empty."""
    operands: list[Operand] = []
    for token in tokens:
        if token == closing:
            return tuple(operands)
        if token == "[":
            text, offset = _sum(next(tokens, ""))
            base = _operand(text, scopes)
            if not isinstance(base, Register | Identifier | Immediate):
                raise ValueError(text)
            operands.append(MemoryOperand(base, offset, _operands(tokens, "]", scopes)))
        elif token in _CLOSING:
            operands.append(OperandList(_operands(tokens, _CLOSING[token], scopes)))
        elif token[0] == "|":  # as in `{a, b}|p`
            operands[-1] = OperandList((operands[-1], _operand(token[1:], scopes)))
        elif token != ",":
            operands.append(_operand(token, scopes))
    if closing:
        raise ValueError(closing)
    return tuple(operands)


def _operand(text: str, scopes: tuple[_NameScope, ...]) -> Operand:
    known = scopes[-1].operands
    if text not in known:
        known[text] = _new_operand(text, scopes)
    return known[text]


def _new_operand(text: str, scopes: tuple[_NameScope, ...]) -> Operand:
    if "|" in text:
        return OperandList(tuple([_operand(part, scopes) for part in text.split("|")]))
    if text[0] in "-.0123456789":
        return _number(text)
    if text == "WARP_SZ":
        return Immediate(32)
    name, offset = _sum(text.lstrip("!")) if "+" in text or "-" in text else (text.lstrip("!"), 0)
    for scope in reversed(scopes):
        if name in scope.others:
            return Identifier(name + scope.suffix, offset)
        if (size := scope.register_size(name)) and not offset:
            return Register(name + scope.suffix, text[0] == "!", size)
    if not re.fullmatch(_NAME + r"(\.\w+)?", name) or (offset and name[0] == "%"):
        raise ValueError(text)
    return Register(name, text[0] == "!") if name[0] == "%" or name == SINK else Identifier(name, offset)


def _params(text: str | None) -> tuple[PtxVariable, ...]:
    return tuple([param for part in (text or "").split(",") if part.strip() for param in _variables(part)])


def _variables(text: str, suffix: str = "") -> Iterator[PtxVariable]:
    """The variables of one declaration, such as `.const .align 4 .b8 weights[12] = {0, 0, 128, 63}`."""
    attributes, rest = _match(_DECLARATION, text.strip()).groups()
    declarators, _, initializer = rest.partition("=")
    space, type_name = _SPACE.findall(attributes)[0], _TYPE.findall(attributes)[0]
    own_attributes, is_pointer, _ = attributes.partition(".ptr")  # what follows `.ptr` is about the pointee
    lanes = prod(map(int, re.findall(r"\.v(\d)\b", attributes)))
    align = max(map(int, re.findall(r"\.align\s+(\d+)", own_attributes)), default=size_of(type_name) * lanes)
    initial = tuple(map(_initial_value, re.findall(r"[^\s,{}]+", re.sub(r"\s*\+\s*", "+", initializer))))
    for name, dimensions in re.findall(rf"({_NAME})((?:\s*\[\s*\d*\s*\])*)", declarators):
        extents = re.findall(r"\[\s*(\d*)", dimensions)
        count = lanes * prod(map(int, extents)) if all(extents) else len(initial) or None
        yield PtxVariable(name + suffix, space, type_name, count, align, initial, bool(is_pointer))


def _initial_value(text: str) -> Immediate | Identifier | tuple[Identifier, int]:
    def address(text: str) -> Identifier:
        return Identifier(*_sum(re.sub(r"generic\((.*?)\)", r"\1", text)))

    if match := _BYTE_OF_ADDRESS.fullmatch(text):  # `0xFF00(name)` is byte 1 of the address
        return address(match[2]), int(match[1], 16).bit_length() // 8 - 1
    return _number(text) if text[0] in "-.0123456789" else address(text)
