"""Simplifying index expressions to a normal form. `normalize` offers four levels of rewrite rules."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import repeat

from workbench import ir
from workbench.arith.division import Divider, rejoined
from workbench.arith.linear_forms import Linear, factors, is_sum, linear
from workbench.arith.proofs import negated, never_negative, prove
from workbench.arith.ranges import bounds
from workbench.errors import ArgumentError
from workbench.ir import BOOL, FALSE, INDEX, TRUE, Apply, Const, Expr, Operand, Var, cached, const

_FULL = Divider()
_MOST_ROUNDS = 8


def var(name: str, start: Operand | None = 0, stop: Operand | None = None) -> Var:
    """An index variable in [start, stop), for index algebra. None leaves a side unbounded."""
    result = ir.variable(name, start, stop)
    if result.start is not None and result.stop is not None and prove(result.stop <= result.start):
        reason = f"its range [{start}, {stop}) is empty"
        raise ArgumentError("make", f"the variable {name!r}", reason, "give a stop above the start")
    return result


def normalize(expr: Operand, level: int = 4, broadcast: Iterable[tuple[Operand, Operand]] = ()) -> Expr:
    """The same value in its simplest form that `level` reaches, with no more // and % than before.

    1. Local rules: `(8*x + 4*y) // 4` is `2*x + y`.
    2. Quotients and remainders merge across a sum: `(x // n)*n + x % n` is `x`.
    3. Variables' ranges count: `x % n` is `x` for x in [0, n).
    4. Sizes that `broadcast` pairs are equal or 1: `x % max(A, B) % B` is `x % B`.
    """
    if level not in (1, 2, 3, 4):
        raise ArgumentError("normalize", f"at level {level!r}", "there is no such level", "use 1, 2, 3 or 4")
    divider = Divider(level >= 2, frozenset(map(_pair_of_sizes, broadcast if level == 4 else ())))
    current = expr if isinstance(expr, Expr) else const(expr)
    for _ in range(_MOST_ROUNDS):
        copies = _without_ranges(current) if level < 3 else {}
        result = _normal(ir.substitute(current, copies), divider)
        result = ir.substitute(result, {copy: original for original, copy in copies.items()})
        if result is current or result.divisions > current.divisions:
            break
        current = result
        if not current.nesting:  # a polynomial has one form
            break
    return current


def _pair_of_sizes(pair: object) -> frozenset[Expr]:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise ArgumentError("broadcast", f"`{pair}`", "it is not a pair of sizes", "write broadcast=[(A, B)]")
    return frozenset(simplify(ir.as_index(size)) for size in pair)


def _without_ranges(expr: Expr) -> dict[Var, Var]:
    """Copies of the variables with their ranges removed, except that a divisor stays positive."""
    divisions = [node for node in ir.postorder(expr) if getattr(node, "op", "") in ("floordiv", "mod")]
    divisors = {v for node in divisions for v in node.operands[1].variables if bounds(v)[0] >= 0}
    copies = {}
    for v in expr.variables:
        if v.dtype is INDEX:
            start = const(min(bounds(v)[0], 1)) if v in divisors else None
            copies[v] = replace(v, start=start, stop=None, owner=f"{v.owner} {v.start} {v.stop}")
    return copies


def simplify(expr: Expr) -> Expr:
    """Simplify the indices anywhere in an expression. It is one round of `normalize` at level 3."""
    return expr if type(expr) is Const else _normal(expr, _FULL)


def simple_form(expr: Expr) -> Linear:
    """The simplified index expression, as a linear form."""
    return _form(expr, _FULL)


def ceil_div(x: Expr, d: Operand) -> Expr:
    """`x / d`, rounded up."""
    if isinstance(x, ir.Const) and isinstance(d, int) and d > 0:  # the usual case needs no algebra
        return ir.const(-(-x.value // d))
    return simplify((x + d - 1) // d)


@cached
def _normal(expr: Expr, divider: Divider) -> Expr:
    if expr.dtype is INDEX:
        return _form(expr, divider).expr()
    return ir.transform(
        expr,
        lambda node: _normal(node, divider) if node.dtype is INDEX else _fold(node),
        enter=lambda node: node.dtype is not INDEX,
    )


@cached
def _form(expr: Expr, divider: Divider) -> Linear:
    if isinstance(expr, Const):
        return linear(expr)
    if not is_sum(expr):
        return _atom_form(expr, divider)
    given = rejoined(linear(expr)) if divider.merges and expr.divisions > 1 else linear(expr)
    if all(map(_stays, given.terms, repeat(divider))):
        return divider.merge(given) if expr.divisions else given
    total = Linear(None, given.constant)
    for atom, coefficient in given.terms.items():
        first, *others = factors(atom)
        term = _form(first, divider)
        for other in others:
            term = term * _form(other, divider)
        total = total.plus(term, coefficient)
    return divider.merge(total)


@cached
def _stays(atom: Expr, divider: Divider) -> bool:
    """Whether an atom is as simple as it can be, as nearly all are."""
    return not is_sum(atom) and _form(atom, divider) == linear(atom)


def _atom_form(atom: Expr, divider: Divider) -> Linear:
    """Simplify an index expression that is not a sum, such as a variable, a division, a min or a max."""
    match atom:
        case Var(start=start, stop=stop) if start is not None and stop is not None:
            if isinstance(start, Const) and isinstance(stop, Const):
                return linear(start if stop.value == start.value + 1 else atom)
            only = _form(start, divider)
            return only if _form(stop, divider) - 1 == only else linear(atom)
        case Apply("floordiv" | "mod" as op, (x, d)):
            divide = divider.remainder if op == "mod" else divider.quotient
            return divide(_form(x, divider), _form(d, divider))
        case Apply("min" | "max" as op, args):
            a, b = (_form(arg, divider) for arg in args)
            for low, high in ((a, b), (b, a)):
                if never_negative(high - low):
                    return low if op == "min" else high
            ordered = sorted((a.expr(), b.expr()), key=lambda arg: (isinstance(arg, Const), str(arg)))
            return Linear({atom.with_operands(tuple(ordered)): 1})
        case Apply("abs", (x,)) if never_negative(inner := _form(x, divider)):
            return inner
    return linear(_fold(atom.with_operands(tuple([_normal(operand, divider) for operand in atom.operands]))))


def _fold(node: Expr) -> Expr:
    """Constant folding of a node whose operands are already normal."""
    if not node.operands or (node.dtype.is_float and isinstance(node, (Apply, ir.Element))):
        return node  # most nodes, and no rule below is for them
    match node:
        case ir.Select(condition, then, otherwise) if isinstance(condition, Const) or then is otherwise:
            return otherwise if condition is FALSE else then
        case ir.Select(condition, Const(first), Const(second)) if node.dtype is BOOL and first != second:
            return condition if first else negated(condition)
        case Apply("eq" | "ne" as op, (ir.Select(condition, Const(a), Const(b)), Const(other)), ir.BOOL):
            # A mask of numbers, such as tril(ones) == 0, is its condition.
            sides = (const((value == other) == (op == "eq"), BOOL) for value in (a, b))
            return _fold(ir.Select(condition, *sides))
        case ir.Cast(ir.Select(condition, Const(a), Const(b)), ir.BOOL):
            return _fold(ir.Select(condition, const(a != 0, BOOL), const(b != 0, BOOL)))
        case ir.Cast(Const(value, dtype)):
            return const(ir.convert(dtype.numpy.type(value), node.dtype).item(), node.dtype)
        case ir.Cast(ir.Cast(byte, between), ir.FLOAT32) if between.is_float and byte.dtype.itemsize == 1:
            return byte.astype(ir.FLOAT32)  # every float holds a byte exactly
        case Apply("and" | "or" as op, (a, b), dtype) if dtype is BOOL:
            neutral, decisive = (TRUE, FALSE) if op == "and" else (FALSE, TRUE)
            return decisive if decisive in (a, b) else a if b in (neutral, a) else b if a is neutral else node
        case Apply("not", (inner,), dtype) if dtype is BOOL:
            return negated(inner)
        case Apply(_, args, dtype) if dtype is BOOL and args[0].dtype is INDEX:
            return TRUE if prove(node) else FALSE if prove(negated(node)) else node
        case Apply(_, args, dtype) if dtype is INDEX and all(isinstance(arg, Const) for arg in args):
            return const(ir.evaluate(node, {}))
        case Apply("xor", (a, Const(0)) | (Const(0), a), dtype) if dtype is INDEX:
            return a
    return node
