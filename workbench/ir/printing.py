"""The IR as Python-like text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping

from workbench.ir import statements as s
from workbench.ir.caching import cached
from workbench.ir.dtypes import INDEX
from workbench.ir.expressions import (
    ONE,
    ZERO,
    Apply,
    Buffer,
    Call,
    Cast,
    Checked,
    Const,
    Element,
    Expr,
    Reduce,
    Role,
    Select,
    Shuffle,
    Var,
)
from workbench.ir.function import Function
from workbench.ir.operators import OPERATORS
from workbench.ir.traversal import postorder

_LEVELS = ("< <= > >= == !=", "|", "^", "&", "<< >>", "+ -", "* / // %", "unary", "**", "atom")
_PRECEDENCE = {symbol: level for level, symbols in enumerate(_LEVELS) for symbol in symbols.split()}
_ATOM, _UNARY = _PRECEDENCE["atom"], _PRECEDENCE["unary"]
# Spelling out shared parts can take exponential space, so past _LONG nodes the larger ones get names.
_LONG, _WORTH_A_NAME = 5_000, 30
_SHORT = 60  # nodes: few enough to recurse on, and the passes' notes repeat such texts

Names = Mapping[Var, str]
Piece = tuple[str, int]  # text, and how tightly it binds


def expression_text(root: Expr, names: Names | None = None) -> str:
    if root.size <= _SHORT and not names:
        return _short_piece(root)[0]
    nodes = postorder(root)
    uses = Counter(operand for node in nodes for operand in node.operands)
    pieces: dict[Expr, Piece] = {}
    shared: list[str] = []
    for node in nodes:
        pieces[node] = _piece(node, [pieces[operand] for operand in node.operands], names or {})
        for operand in node.operands:  # or a long chain would keep the text of every prefix
            uses[operand] -= 1
            if not uses[operand]:
                del pieces[operand]
        if root.size > _LONG and uses[node] > 1 and node.size > _WORTH_A_NAME:
            shared.append(f"_{len(shared)} := {pieces[node][0]}")
            pieces[node] = f"_{len(shared) - 1}", _ATOM
    return f"({', '.join([*shared, pieces[root][0]])})[-1]" if shared else pieces[root][0]


@cached
def _short_piece(node: Expr) -> Piece:
    return _piece(node, [_short_piece(operand) for operand in node.operands], {})


def _wrapped(piece: Piece, level: int) -> str:
    return piece[0] if piece[1] >= level else f"({piece[0]})"


def _piece(node: Expr, operands: list[Piece], names: Names) -> Piece:
    texts = [text for text, _ in operands]
    listed = ", ".join(texts)
    match node:
        case Const():
            text = repr(node)
            return text, _UNARY if text.startswith("-") else _ATOM
        case Var(name):
            return names.get(node, name), _ATOM
        case Apply(op) if symbol := OPERATORS[op].symbol:
            if len(operands) == 1:
                return symbol + _wrapped(operands[0], _UNARY + 1), _UNARY
            level = _PRECEDENCE[symbol]
            chains = symbol != "**" and OPERATORS[op].rule != "test"
            left, right = _wrapped(operands[0], level + (not chains)), _wrapped(operands[1], level + 1)
            if op == "mul" and node.dtype is INDEX:
                return f"{_wrapped(operands[0], level + ('/' in left or '%' in left))}*{right}", level
            return f"{left} {symbol} {right}", level
        case Apply(op):
            return f"{op}({listed})", _ATOM
        case Cast(_, dtype):
            return f"{dtype}({listed})", _ATOM
        case Select():
            return f"where({listed})", _ATOM
        case Element(buffer):
            return f"{buffer.name}[{listed}]" if listed else buffer.name, _ATOM
        case Checked():
            return f"checked({listed})", _ATOM
        case Shuffle():
            return f"shuffle_xor({listed})", _ATOM
        case Reduce(reducer, _, axes):
            return f"{reducer}({', '.join([listed, *(axis.name for axis in axes)])})", _ATOM
        case Call(name, _, _, keywords):
            prefixes = [""] * (len(texts) - len(keywords)) + [f"{keyword}=" for keyword in keywords]
            return f"{name}({', '.join(map(str.__add__, prefixes, texts))})", _ATOM
    raise TypeError(f"unknown expression {type(node).__name__}")


def buffer_text(buffer: Buffer) -> str:
    return f"{buffer.dtype}[{', '.join(map(str, buffer.shape))}]"


def _lines(body: s.Body, names: Names) -> Iterator[str]:
    def text(expr: Expr) -> str:
        return expression_text(expr, names)

    def block(header: str, inner: s.Body, inner_names: Names = names) -> list[str]:
        return [header, *(f"    {line}" for line in list(_lines(inner, inner_names)) or ["pass"])]

    for statement in body:
        match statement:
            case s.For(var, start, stop, inner, kind, axis):
                shadows = any(other is not var and other.name == var.name for other in names)
                name = f"{var.owner}.{var.name}" if shadows and var.owner else var.name
                span = text(stop) if start is ZERO else f"{text(start)}, {text(stop)}"
                remark = axis if axis and var.role is not Role.GPU else kind.replace("serial", "")
                header = f"for {name} in range({span}):" + (f"  # {remark}" if remark else "")
                yield from block(header, inner, {**names, var: name})
            case s.If(condition, then, otherwise):
                yield from block(f"if {text(condition)}:", then)
                yield from block("else:", otherwise) if otherwise else ()
            case s.Cooperative(axes, inner, prefetch):
                header = f"with {'prefetch' if prefetch else 'together'}({', '.join(axes)}):"
                yield from block(header, inner) if axes else _lines(inner, names)
            case s.Store(target, Apply("add", (first, rest))) if first is target:
                yield f"{text(target)} += {text(rest)}"
            case s.Store(target, value):
                yield f"{text(target)} = {text(value)}"
            case s.Let(var, value):
                yield f"{var.name} = {text(value)}"
            case s.Allocate(buffer, origin, extents) if origin and extents:
                starts = ", ".join(map(text, origin))
                yield f"{buffer.name} = {buffer.scope}({buffer.dtype}{list(extents)})  # from [{starts}]"
            case s.Allocate(buffer):
                yield f"{buffer.name} = {buffer.scope}({buffer_text(buffer)})"
            case s.Invoke(call):
                yield text(call)
            case s.Barrier():
                yield "barrier()"
            case s.AllReduce(reducer, state, _, axes, over):
                each = "".join(f" for {var.name} in range({var.stop})" for var in over)
                yield f"all_reduce({', '.join([reducer, *map(text, state), *axes])}){each}"
            case s.Copy(target, source, lanes, asynchronous):
                name = "copy_async" if asynchronous else "copy"
                yield f"{name}({text(target)}, {text(source)}, lanes={lanes})"
            case s.CommitCopies():
                yield "commit_copies()"
            case s.WaitCopies(pending):
                yield f"wait_copies(pending={pending})"
            case s.LoadMatrix(target, source, count, transposed):
                yield f"load_matrix({text(target)}, {text(source)}, count={count}, transposed={transposed})"
            case s.MatrixMultiply(accumulator, a, b):
                yield f"matrix_multiply({text(accumulator)}, {text(a)}, {text(b)})"


def body_text(body: s.Body) -> str:
    return "\n".join(_lines(body, {}))


def function_text(function: Function) -> str:
    """The body, under a line that gives the launch once the passes have decided it."""
    facts = []
    if any(extent is not ONE for extent in function.grid + function.block):
        facts += [f"grid {function.grid}", f"block {function.block}"]
    if function.index_bits:
        facts.append(f"{function.index_bits}-bit indices")
    return (f"# {', '.join(facts)}\n" if facts else "") + body_text(function.body)
