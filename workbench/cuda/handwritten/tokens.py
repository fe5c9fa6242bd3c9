"""C++ text as tokens and preprocessor directives. Macros are not expanded."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

_COMMENT = r"//(?:\\\n|[^\n])*|/\*.*?(?:\*/|\Z)"
_STRING = r""""(?:\\.|[^"\\\n])*+"?|'(?:\\.|[^'\\\n])*+'?"""
_TOKEN = re.compile(
    rf"""(?P<comment>{_COMMENT})
    |(?P<directive>\#(?:{_COMMENT}|{_STRING}|\\\n|[^\n])*+)
    |(?:u8|[uUL])?R"(?P<fence>[^\s()\\]{{0,16}})\(.*?(?:\)(?P=fence)"|\Z)
    |{_STRING}|\d(?:'?[\w.])*|[\w$]+|::|->|[=!]=|\S""",
    re.VERBOSE | re.DOTALL,
)
_COMMENT_OR_STRING = re.compile(rf"{_COMMENT}|({_STRING})", re.DOTALL)
NESTING = {"(": 1, "[": 1, "{": 1, ")": -1, "]": -1, "}": -1}
Edit = tuple[int, int, str]  # the start and end of a span of text, and what replaces it


class CppToken(NamedTuple):
    text: str
    start: int
    end: int


class Directive(NamedTuple):
    keyword: str  # such as "include"
    rest: str  # on one line, without comments
    start: int
    end: int


@lru_cache(maxsize=256)
def tokenize(text: str) -> tuple[tuple[CppToken, ...], tuple[Directive, ...]]:
    """The code and the directives.

    The code has every branch of an `#if`, except `#if 0` and those that repeat an unmatched bracket of an
    earlier branch, such as the second of two heads of one function.
    """
    tokens: list[CppToken] = []
    directives = []
    depth = 0
    conditions: list[tuple[int, bool]] = []  # the depth at each open #if, and whether this branch is skipped
    for match in _TOKEN.finditer(text):
        if match["directive"]:
            line = _COMMENT_OR_STRING.sub(lambda found: found[1] or " ", match[0]).replace("\\\n", "")
            keyword = re.split(r"\W", line := line[1:].strip(), maxsplit=1)[0]
            directives.append(directive := Directive(keyword, line[len(keyword) :].strip(), *match.span()))
            if keyword in ("if", "ifdef", "ifndef"):
                conditions.append((depth, directive.rest == "0"))
            elif keyword in ("elif", "else") and conditions:
                conditions[-1] = (conditions[-1][0], depth != conditions[-1][0])
            elif keyword == "endif" and conditions:
                conditions.pop()
        elif not match["comment"] and not any(is_skipped for _, is_skipped in conditions):
            tokens.append(CppToken(match[0], *match.span()))
            depth += NESTING.get(match[0], 0)
    return tuple(tokens), tuple(directives)


def identifiers(text: str) -> list[str]:
    return re.findall(r"\b[^\W\d]\w*", text)


def line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def line_of_unclosed_brace(text: str) -> int | None:
    """The line of a `{` that lacks its `}`, or None. Indentation tells which of several nested ones it is."""
    lines = text.expandtabs().split("\n")
    indents = [len(line) - len(line.lstrip()) for line in lines]
    opened, suspects = list[tuple[int, int]](), []  # each open `{` as its line and indentation
    start = 0  # the first line of the current statement
    for token in tokenize(text)[0]:
        line = line_at(text, token.start)
        start = start or line
        if token.text == "{":
            opened.append((line, min(indents[start - 1], indents[line - 1])))
        elif token.text == "}" and opened:
            first, indent = opened.pop()
            if indents[line - 1] < indent:  # this `}` was meant for an outer block
                suspects.append(first)
        if token.text in ("{", "}", ";"):
            start = 0
    if not opened:
        return None
    outer = opened[-1][0]
    return next((line for line in suspects if line >= outer), outer)


def blank(text: str, start: int, end: int) -> Iterable[Edit]:
    """The edits that remove the code in a span. Directives stay, since they act beyond it."""
    for match in _TOKEN.finditer(text, start, end):
        if match["directive"]:
            yield start, match.start(), ""
            start = match.end()
    yield start, end, ""


def apply_edits(text: str, edits: Iterable[Edit]) -> str:
    """The text after edits that do not overlap. What follows an edit stays on its line."""
    pieces, position = [], 0
    for start, end, replacement in sorted(edits):
        pieces += [text[position:start], replacement, "\n" * text.count("\n", start, end)]
        position = end
    return "".join([*pieces, text[position:]])
