"""Keeps a read of an uninitialized local variable visible in the PTX.

The compiler may give such a variable any value, so `int sum; sum += x` can become `sum = x`, and pass a test
by luck. A mark after the declaration takes the value from an empty `asm`: a register that nothing writes,
which the simulator notices. Machine code is compiled without the marks.
"""

import re
from collections.abc import Iterator, Sequence

from workbench.cuda.handwritten.tokens import NESTING, CppToken

# Numbers, float vectors and small arrays of them are marked. Larger arrays stay in memory, where the
# simulator tracks each cell.
_FUNCTION = "template <int _Tag> __device__ __forceinline__ void __unset({}& __v) {{ {} }}\n"
_IN_REGISTERS = {"float": "f", "double": "d", "int": "r", "unsigned": "r", "long long": "l"}
_CONVERTED = {
    **dict.fromkeys(["bool", "char", "signed char", "unsigned char", "short", "unsigned short"], "int"),
    **dict.fromkeys(["long", "unsigned long", "unsigned long long"], "long long"),
}
HEADER = "".join(
    [
        "namespace workbench_unset {\n",
        "template <int _Tag, class _T> __device__ __forceinline__ void __unset(_T&) {}\n",
        *(
            _FUNCTION.format(name, f'asm("// unset %0 %1" : "={kind}"(__v) : "n"(_Tag));')
            for name, kind in _IN_REGISTERS.items()
        ),
        *(
            _FUNCTION.format(name, f"{wide} __w; __unset<_Tag>(__w); __v = __w;")
            for name, wide in _CONVERTED.items()
        ),
        *(
            _FUNCTION.format(f"float{n}", "float __w; __unset<_Tag>(__w); __v = {" + "__w, " * n + "};")
            for n in (2, 3, 4)
        ),
        """template <int _Tag, class _T, size_t _N>
        __device__ __forceinline__ void __unset(_T (&__v)[_N]) {
            if (sizeof(__v) <= 1024) {
                _Pragma("unroll") for (size_t __i = 0; __i < _N; ++__i) __unset<_Tag>(__v[__i]);
            }
        }}\n""",
    ]
)
# A statement with one of these words declares no local variable that lacks a value.
OTHER_STATEMENTS = {
    *("return", "else", "do", "goto", "case", "delete", "throw", "typedef", "using", "struct", "class"),
    *("union", "enum", "static", "extern", "const", "volatile", "__shared__", "__device__", "__constant__"),
}
_DECLARATOR = r"(\w+)(?: \[)*"
_MARK = re.compile(r"// unset (%\w+) (\d+)")
_DESTINATION = re.compile(r"\w\s+(\{[^{}]*\}|%[\w%|]+)\s*,")  # what follows an opcode
_LOCAL_STORE = re.compile(r"^\s*?st\.local\S*\s+\[[^]]*\], \{?([^;}]*)\}?;", re.MULTILINE)


def mark(tag: int, name: str) -> str:
    return f" workbench_unset::__unset<{tag}>({name});"


def declared_unset(tokens: Sequence[CppToken], excluded: set[str]) -> Iterator[tuple[CppToken, list[str]]]:
    """Each semicolon in a function that ends a declaration, with the names that it leaves with no value.

    A statement counts only if its type and its names have no word of `excluded`.
    """
    for statement in _statements(tokens):
        first, *others = " ".join(token.text for token in statement[:-1]).split(" , ")
        head = first.partition(" = ")[0]
        if not (match := re.fullmatch(rf"(?:[^\W\d]\w* )+{_DECLARATOR}", head)):
            continue
        matches = [match] * (head == first)
        if all(token.text != "<" for token in statement):  # a comma might be a template's
            matches += filter(None, (re.fullmatch(_DECLARATOR, other) for other in others))
        names = [match[1] for match in matches]
        if names and excluded.isdisjoint([*head.split(), *names]):
            yield statement[-1], names


def _statements(tokens: Sequence[CppToken]) -> Iterator[list[CppToken]]:
    """The statements in a function's blocks. Of brackets within one, only the opening bracket is kept."""
    statement: list[CppToken] = []
    depth = 0  # of the brackets that are not blocks
    for token in tokens:
        if depth:
            depth += NESTING.get(token.text, 0)
        elif token.text == ";":
            yield [*statement, token]
            statement = []
        elif token.text == "}" or (token.text == "{" and _opens_block(statement)):
            statement = []
        else:
            statement.append(token)
            depth = int(NESTING.get(token.text) == 1)


def _opens_block(before: Sequence[CppToken]) -> bool:
    words = [token.text for token in before]
    is_type = words[:1] != ["template"] and not {"struct", "class", "union", "enum"}.isdisjoint(words)
    return not words or (not is_type and words[-1] in ("(", "else", "do", ":", "const", "noexcept"))


def read_marks(ptx: str, names: Sequence[str]) -> tuple[str, dict[tuple[str, str], str]]:
    """The PTX without the marks' stores to local arrays, and a name for each (function, register) marked."""
    parts = re.split(r"(?m)^(?=[.\w ]*\.(?:entry|func)\b)", ptx)
    marked: dict[tuple[str, str], str] = {}
    for at, text in enumerate(parts):
        if registers := {register: names[int(tag)] for register, tag in _MARK.findall(text)}:
            function = re.findall(r"([\w$]+)\(", text)[0]
            marked |= {(function, register): name for register, name in registers.items()}
            parts[at] = _without_stores_of(set(registers), text)
    return "".join(parts), marked


def _without_stores_of(registers: set[str], text: str) -> str:
    # The compiler may keep a scalar's later values in the register of its mark. Those stores are real.
    unwritten = registers - set(re.findall(r"%\w+", " ".join(_DESTINATION.findall(text))))
    return _LOCAL_STORE.sub(lambda store: "" if unwritten >= set(store[1].split(", ")) else store[0], text)
