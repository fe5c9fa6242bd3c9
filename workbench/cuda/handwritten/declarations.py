"""Splits C++ into declarations, and tells their kinds and names. It takes any text, valid or not."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from workbench.cuda.handwritten.tokens import NESTING, CppToken, identifiers, tokenize

_CLASS_KEYS = {"struct", "class", "union", "enum"}
_TAKE_BRACKETS = {  # words whose parentheses are not a parameter list
    *("alignas", "decltype", "noexcept", "sizeof", "requires", "_Pragma", "__align__", "__attribute__"),
    *("__declspec", "__launch_bounds__", "__maxnreg__", "__cluster_dims__", "__builtin_align__"),
}
_MAX_NESTING = 64  # of namespaces and classes; what lies deeper is left to the compiler


@dataclass(eq=False)
class Declaration:
    """A declaration in a namespace or a class."""

    tokens: Sequence[CppToken]
    scope: tuple[str, ...]  # the named namespaces around it
    kind: str = "variable"  # or "function", "type", "using namespace", "assertion" or "macro"
    outline: list[CppToken] = field(default_factory=list)  # its tokens outside all brackets, <> included
    names: list[str] = field(default_factory=list)  # those that it declares
    is_template: bool = False
    full_name: Sequence[CppToken] = ()  # a function's, with its qualifiers and template arguments
    parameters: Sequence[CppToken] = ()  # a function's, between the parentheses
    members: list["Declaration"] = field(default_factory=list)

    @property
    def words(self) -> list[str]:
        return [token.text for token in self.outline]


class DeclarationReader:
    """Reads one file. `macros` has the body of each known macro, with its parameter list."""

    def __init__(self, text: str, macros: Mapping[str, str]) -> None:
        self.tokens, self.macros = tokenize(text)[0], macros
        self.words = [token.text for token in self.tokens] + ["", ""]
        self.namespaces: set[str] = set()
        self.closers: dict[int, int] = {}
        opened = []
        for index, word in enumerate(self.words):
            if NESTING.get(word) == 1:
                opened.append(index)
            elif word in NESTING and opened:
                self.closers[opened.pop()] = index
        self.declarations = list(self._read_all(0, len(self.tokens), (), 0))

    def _read_all(self, at: int, end: int, scope: tuple[str, ...], depth: int) -> Iterator[Declaration]:
        words = self.words
        while at < end and depth < _MAX_NESTING:
            if words[at] in ("public", "private", "protected") and words[at + 1] == ":":
                at += 2
            elif words[at] in (";", "}"):
                at += 1
            elif brace := self._block_at(at):
                names = [w for w in words[at:brace] if w.isidentifier()]
                names = [name for name in names if name not in ("inline", "namespace", "extern")]
                self.namespaces.update(names)
                close = self.closers.get(brace, end)
                yield from self._read_all(brace + 1, close, (*scope, *names), depth + 1)
                at = close + 1
            else:
                declaration = self._read_one(at, end, scope, depth)
                yield declaration
                at += len(declaration.tokens)

    def _block_at(self, at: int) -> int | None:
        """The opening brace of the namespace or `extern "C"` block that starts here, if one does."""
        if self.words[at] == "extern" and self.words[at + 1].startswith('"'):
            at += 2
        elif self.words[at + (self.words[at] == "inline")] == "namespace":
            while self.words[at].isidentifier() or self.words[at] == "::":
                at += 1
        else:
            return None
        return at if self.words[at] == "{" else None

    def _read_one(self, start: int, end: int, scope: tuple[str, ...], depth: int) -> Declaration:
        words, found = self.words, Declaration((), scope)
        at = name_start = start
        last, in_value, is_class, is_alias = "", False, False, False
        while at < end:
            word, after = words[at], self.closers.get(at, end - 1) + 1 if words[at] in "([{" else at + 1
            is_open = found.kind != "function" and not in_value  # whether a declared name may come
            ends_name = word in ("=", ";", ",", "[", "{", ":") and last.isidentifier()
            if ends_name and is_open and last not in _CLASS_KEYS:
                found.names.append(last)
            if word == ";":
                at = after
                break
            if word == "<" and is_open and last.isidentifier():
                at = self._after_angles(at, end)
                found.is_template |= last == "template" and words[at - 2] != "<"
                continue
            if word == "operator" and is_open:
                after += 2 * (words[after] == "(")
                while after < end and words[after] not in ("(", ";"):
                    after += 1
            if word == "(" and is_open:
                has_body = words[after] == "{" and at > start + 1 and not is_class
                if self._is_macro_call(last) and not has_body:
                    if self.macros[last].endswith((";", "}")) and at == start + 1:
                        at = after
                        break
                elif words[at + 1] in ("*", "&"):
                    found.names += [name for name in words[at:after] if name.isidentifier()][:1]
                    in_value = True
                elif last in _TAKE_BRACKETS:
                    pass
                elif is_alias or last == "static_assert" or words[at + 1][:1] in tuple('0123456789"-'):
                    found.names.append(last)
                else:
                    found.kind, found.names = "function", [last]
                    found.full_name = self.tokens[name_start:at]
                    found.parameters = self.tokens[at + 1 : after - 1]
            elif word == "{" and found.kind == "function" and words[after] not in (",", "{"):
                at = after
                break
            elif word == "{" and is_open and "enum" in found.words:
                found.names += [name for name in words[at:after] if name.isidentifier()]
            elif word == "{" and is_open and is_class:
                found.members += self._read_all(at + 1, after - 1, scope, depth + 1)
            elif word not in NESTING:
                found.outline.append(self.tokens[at])
                in_value = word == "=" or (in_value and word != ",")
                is_class |= word in _CLASS_KEYS
                is_alias |= word in ("typedef", "using", "namespace")
                if word != "::" and last != "::":
                    name_start = at
            last, at = word, after
        found.tokens = self.tokens[start:at]
        if words[start : start + 2] == ["using", "namespace"]:
            found.kind = "using namespace"
        elif "static_assert" in found.words:
            found.kind = "assertion"
        elif found.kind != "function" and (is_class or is_alias):
            found.kind = "type"
        elif found.kind != "function" and len(found.outline) == 1 and words[start] in self.macros:
            found.kind = "macro"
        return found

    def _is_macro_call(self, name: str) -> bool:
        """A macro that uses its own name wraps a function, which was declared before the macro existed."""
        body = self.macros.get(name, "")
        return body.startswith("(") and name not in identifiers(body)

    def _after_angles(self, at: int, end: int) -> int:
        depth = 0
        while at < end and self.words[at] not in (";", "{"):
            if self.words[at] == "<" and self.words[at - 1].isidentifier():
                depth += 1
            depth -= self.words[at] == ">"
            at = self.closers.get(at, at) + 1
            if not depth:
                break
        return at


def split_at_commas(tokens: Sequence[CppToken]) -> list[list[CppToken]]:
    """The items of a list of parameters or declarators, each with only its tokens outside brackets."""
    items: list[list[CppToken]] = [[]]
    depth = angles = 0
    for at, token in enumerate(tokens):
        depth += NESTING.get(token.text, 0)
        is_name = depth == 1 and [t.text for t in tokens[max(at - 2, 0) : at]] == ["(", "*"]  # (*rows)[8]
        if (depth and not is_name) or token.text in NESTING:
            continue
        if token.text in ("<", ">"):
            angles = max(angles + (1 if token.text == "<" else -1), 0)
        elif token.text == "," and not angles:
            items.append([])
        elif not angles:
            items[-1].append(token)
    return [item for item in items if item]


def declared_name(item: Sequence[CppToken]) -> str:
    """The last word of a parameter or a declarator, before any value. Empty if that is no identifier."""
    words = [token.text for token in item if token.text not in _TAKE_BRACKETS] + ["="]
    name = words[words.index("=") - 1]
    return name if name.isidentifier() else ""
