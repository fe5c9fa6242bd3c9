"""Text to HTML. Every function here escapes the text that it is given."""

import builtins
import html
import keyword
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cache, lru_cache
from itertools import zip_longest
from typing import Any, Literal, NamedTuple

from pygments.lexers import get_lexer_by_name
from pygments.token import Token

from workbench.display import styled

MOST_LINES = 1200  # of one listing; browsers are slow to lay out more
_MOST_BULLETS = 6
_CONTEXT = 3  # unchanged lines on each side of a change
_NARROW = 48  # characters that fit on a line in a narrow window
_SIGNS = {"costly": "⚠ ", "wrong": "✗ "}
_TAGS = {
    Token.Keyword: "b",
    Token.Name.Builtin: "b",
    Token.Operator.Word: "b",
    Token.Number: "samp",
    Token.Comment: "i",
}
# Python has a pattern of its own, whose groups are named after those tags. Pygments' lexer for it would take
# most of a redraw of a long loop nest.
_BOLD = "|".join([*keyword.kwlist, *filter(str.islower, dir(builtins))])
_PYTHON = re.compile(
    r"""(?P<i>#.*)|"[^"]*"|'[^']*'|(?<![\w.])(?:"""
    rf"(?P<samp>0x[\da-fA-F]+|\d[\d_]*(?:\.\d*)?(?:e[-+]?\d+)?)|(?P<b>{_BOLD})\b)"
)


@dataclass(frozen=True, repr=False)
class Page:
    """HTML to show as a cell's value, and the same in plain text."""

    html: str
    text: str

    def _repr_html_(self) -> str:
        return styled(self.html)

    def __repr__(self) -> str:
        return self.text


class Note(NamedTuple):
    """A remark beside a line of code."""

    text: str
    tone: Literal["", "costly", "dim", "wrong"] = ""
    hover: str = ""


def escape(text: object) -> str:
    return html.escape(str(text), quote=False)


def title_attribute(text: str) -> str:
    """The HTML `title` attribute, which shows as a tooltip. It is empty for an empty text."""
    return text and f' title="{html.escape(text)}"'


def paragraph(text: object, lead: str = "", quiet: bool = False, hover: str = "") -> str:
    """A paragraph that opens with `lead` in bold. `quiet` dims it, and `hover` shows under the mouse."""
    attributes = ' class="wb-dim"' * quiet + title_attribute(hover)
    return f"<p{attributes}>{f'<b>{escape(lead)}</b> ' if lead else ''}{escape(text)}</p>"


def bullets(items: Iterable[str]) -> str:
    listed = "".join(f"<li>{escape(item)}</li>" for item in items)
    return listed and f"<ul>{listed}</ul>"


def folded_bullets(title: str, items: Sequence[str]) -> str:
    """A list under a title that opens and closes it. A long one starts closed."""
    is_open = " open" * (len(items) <= _MOST_BULLETS)
    return f"<details{is_open}><summary>{escape(title)}</summary>{bullets(items)}</details>" * bool(items)


def table(
    header: Sequence[object],
    rows: Iterable[Sequence[object]],
    text_columns: Collection[int] = (0,),
    hovers: Sequence[str] = (),
) -> str:
    """A table whose `text_columns` align left, and the others right. `hovers` has a text for each row."""

    def cells(tag: str, values: Sequence[object]) -> str:
        aligned = (' class="wb-text"' * (n in text_columns) for n in range(len(values)))
        return "".join(f"<{tag}{align}>{escape(value)}</{tag}>" for align, value in zip(aligned, values))

    lines = [f"<tr>{cells('th', header)}</tr>"] if header else []
    for row, hover in zip_longest(rows, hovers, fillvalue=""):
        lines.append(f"<tr{title_attribute(hover)}>{cells('td', row)}</tr>")
    return f"<table>{''.join(lines)}</table>"


@cache
def _lexer(language: str) -> Any:
    return get_lexer_by_name(language, stripnl=False)


@cache
def _tag_of(token: Any) -> str:
    return next((tag for kind, tag in _TAGS.items() if token in kind), "")


def _tagged(text: str, language: str) -> str:
    """Highlight code. Pygments' own formatter tags every token, which triples a notebook's size."""
    tokens = _lexer(language).get_tokens_unprocessed(text + "\n")
    pieces = ((_tag_of(token), escape(part)) for _, token, part in tokens)
    # Each line closes its own tags, so that a comment of several lines can be split.
    return "".join(
        f"<{tag}>{part}</{tag}>".replace("\n", f"</{tag}>\n<{tag}>") if tag else part for tag, part in pieces
    ).replace("<i></i>", "")


@lru_cache(maxsize=4096)
def _tagged_line(line: str, language: str) -> str:
    if language == "python":
        return _PYTHON.sub(
            lambda m: f"<{m.lastgroup}>{m[0]}</{m.lastgroup}>" if m.lastgroup else m[0], escape(line)
        )
    return _tagged(line, language).replace("\n", "")


def highlighted(lines: Sequence[str], language: str) -> list[str]:
    """Syntax-highlight each line of code. Lines are cached, as most recur in the next redraw."""
    if language != "python" and any(line.count("/*") != line.count("*/") for line in lines):
        return _tagged("\n".join(lines), language).split("\n")[: len(lines)]
    parts = ((line, line.lstrip(" ")) for line in lines)
    return [" " * (len(line) - len(bare)) + _tagged_line(bare, language) for line, bare in parts]


def python_source(text: str) -> str:
    """Highlight a user's code as a whole, since its strings may span lines."""
    return f"<pre>{_tagged(text.rstrip(), 'python').rstrip()}</pre>"


def _truncation(lines: Sequence[object]) -> str:
    left = len(lines) - MOST_LINES
    return paragraph(f"{left:,} more lines are not shown.", quiet=True) if left > 0 else ""


def code(text: str, language: str) -> str:
    """A highlighted block of code."""
    lines = text.rstrip("\n").split("\n")
    return "<pre>" + "\n".join(highlighted(lines[:MOST_LINES], language)) + "</pre>" + _truncation(lines)


def note_html(note: Note) -> str:
    attributes = (note.tone and f' class="wb-{note.tone}"') + title_attribute(note.hover)
    return f"<span{attributes}>  {_SIGNS.get(note.tone, '')}{escape(note.text)} </span>"


def _line(margin: str, content: str, notes: Sequence[Note] = (), kind: str = "") -> str:
    """One line of a listing or a diff: its number or sign, its highlighted code, and its notes."""
    remarks = "\n".join(map(note_html, notes))
    beside = remarks and f"<em>{remarks}</em>"
    classes = f"wb-line {kind}".strip()
    depth = len(content) - len(content.lstrip(" "))
    # A wrapped line goes on to the right of where it began.
    hang = f' style="--hang:{depth + 2}ch"' if depth and len(content) > _NARROW else ""
    return f'<span class="{classes}"><small>{margin} </small><tt{hang}>{content}</tt>{beside}\n</span>'


def listing(text: str, language: str, notes: Mapping[int, Sequence[Note]], context: int | None = None) -> str:
    """Numbered lines, with notes beside some. With `context`, only so many lines show around the notes."""
    lines = text.rstrip("\n").split("\n")
    if context is None and max(notes, default=0) > MOST_LINES:
        context = 4 * _CONTEXT
    numbers: Sequence[int] = range(1, len(lines) + 1)
    if context is not None:
        near = {noted + step for noted in notes for step in range(-context, context + 1)}
        numbers = [number for number in numbers if number in near]
    shown, rows = numbers[:MOST_LINES], []
    width = len(str(max(shown, default=0)))
    contents = highlighted([lines[number - 1] for number in shown], language)
    for before, number, content in zip([0, *shown], shown, contents):
        if 0 < before < number - 1:
            rows.append(_line(f"{'⋮':>{width}}", ""))
        here = notes.get(number, ())
        kind = "wb-wrong" * any(note.tone == "wrong" for note in here)
        rows.append(_line(f"{number:>{width}}", content, here, kind))
    return f"<pre>{''.join(rows)}</pre>{_truncation(numbers)}"


def _changes(before: Sequence[str], after: Sequence[str]) -> Iterator[tuple[str, str]]:
    """The sign and text of each line of a diff. It ignores indentation, which a removed loop shifts."""
    old, new = ([line.strip() for line in side] for side in (before, after))
    matcher = SequenceMatcher(None, old, new, autojunk=False)
    reached = 0
    for group in matcher.get_grouped_opcodes(_CONTEXT):
        if group[0][3] > reached:
            yield "⋮", ""
        for action, start, stop, new_start, reached in group:
            if action != "equal":
                yield from (("-", line) for line in before[start:stop])
            yield from ((" " if action == "equal" else "+", line) for line in after[new_start:reached])
    if 0 < reached < len(after):
        yield "⋮", ""


def diff(before: str, after: str, language: str) -> Page:
    """The removed (-) and added (+) lines, with some context. It is empty if nothing changed."""
    changes = list(_changes(before.splitlines(), after.splitlines()))
    shown = changes[:MOST_LINES]
    contents = highlighted([line for _, line in shown], language)
    kinds = {"-": "wb-old", "+": "wb-new"}
    rows = "".join(_line(sign, text, kind=kinds.get(sign, "")) for (sign, _), text in zip(shown, contents))
    lines = [f"{sign} {line}".rstrip() for sign, line in changes]
    return Page(rows and f"<pre>{rows}</pre>{_truncation(lines)}", "\n".join(lines))
