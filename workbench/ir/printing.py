"""Printing expressions as Python-like text. Each node's `spell` gives its text, and this joins them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from workbench.ir.dag import Node, postorder
from workbench.ir.interning import cached

_LEVELS = ("< <= > >= == !=", "|", "^", "&", "<< >>", "+ -", "* / // %", "unary", "**", "atom")
PRECEDENCE = {symbol: level for level, symbols in enumerate(_LEVELS) for symbol in symbols.split()}
# Spelling out shared parts can take exponential space, so past _LONG nodes the larger ones get names.
_LONG, _WORTH_A_NAME = 5_000, 30
_SHORT = 60  # nodes: few enough to recurse on, and the passes' notes repeat such texts


class Piece(NamedTuple):
    """The text of an expression, and the precedence of its outermost operator."""

    text: str
    precedence: int = PRECEDENCE["atom"]

    def within(self, precedence: int) -> str:
        """The text as an operand of an operator of this precedence, in parentheses if it needs them."""
        return self.text if self.precedence >= precedence else f"({self.text})"


class Printable(Node, Protocol):
    """What printing needs of an expression."""

    size: int

    def spell(self, operands: Sequence[Piece]) -> Piece: ...


def call_text(name: object, operands: Sequence[Piece], *more: str) -> Piece:
    return Piece(f"{name}({', '.join([*(operand.text for operand in operands), *more])})")


def operator_text(symbol: str, operands: Sequence[Piece], is_index: bool) -> Piece:
    """A prefix or infix operator. Products of indices are written tightly, as in `4*i + j`."""
    if len(operands) == 1:
        return Piece(symbol + operands[0].within(PRECEDENCE["unary"] + 1), PRECEDENCE["unary"])
    level = PRECEDENCE[symbol]
    chains = level not in (PRECEDENCE["**"], PRECEDENCE["<"])
    left, right = operands[0].within(level + (not chains)), operands[1].within(level + 1)
    if symbol == "*" and is_index:
        return Piece(f"{operands[0].within(level + ('/' in left or '%' in left))}*{right}", level)
    return Piece(f"{left} {symbol} {right}", level)


def expression_text(root: Printable, names: Mapping[Any, str] | None = None) -> str:
    """The text of an expression. `names` gives other names to some of its variables."""
    if root.size <= _SHORT and not names:
        return _short_piece(root).text
    nodes = postorder(root)
    uses = Counter(operand for node in nodes for operand in node.operands)
    pieces: dict[Printable, Piece] = {}
    shared: list[str] = []
    for node in nodes:
        operands = [pieces[operand] for operand in node.operands]
        pieces[node] = Piece(names[node]) if names and node in names else node.spell(operands)
        for operand in node.operands:  # or a long chain would keep the text of every prefix
            uses[operand] -= 1
            if not uses[operand]:
                del pieces[operand]
        if root.size > _LONG and uses[node] > 1 and node.size > _WORTH_A_NAME:
            shared.append(f"_{len(shared)} := {pieces[node].text}")
            pieces[node] = Piece(f"_{len(shared) - 1}")
    return f"({', '.join([*shared, pieces[root].text])})[-1]" if shared else pieces[root].text


@cached
def _short_piece(node: Printable) -> Piece:
    return node.spell([_short_piece(operand) for operand in node.operands])
