"""Linear forms: a constant plus a sum of coefficient × atom.

An atom is an index expression that is not a sum: a variable, a quotient, a remainder, a load, or a product
of those, such as `i*n`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from functools import cmp_to_key, reduce
from typing import Any

from workbench.ir import INDEX, Apply, Const, Expr, Role, Var, cached, index_constant, postorder

_SHALLOW = 24  # a sum of less depth is safe to recurse on
_MOST_PRODUCTS = 64  # beyond this, a product of sums is left unexpanded


class Linear:
    """A constant plus a sum of coefficient × atom. It must not be changed once it is made."""

    __slots__ = ("_expr", "constant", "terms")

    def __init__(self, terms: dict[Expr, int] | None = None, constant: int = 0) -> None:
        self.terms = terms or {}
        self.constant = constant
        self._expr: Expr | None = None

    def plus(self, other: Linear, times: int = 1) -> Linear:
        """self + times * other."""
        if not other.terms:
            return Linear(self.terms, self.constant + other.constant * times) if other.constant else self
        terms = self.terms.copy()
        for atom, coefficient in other.terms.items():
            if total := terms.get(atom, 0) + coefficient * times:
                terms[atom] = total
            else:
                terms.pop(atom, None)
        return Linear(terms, self.constant + other.constant * times)

    def __add__(self, other: Linear | int) -> Linear:
        return self.plus(other) if isinstance(other, Linear) else Linear(self.terms, self.constant + other)

    def __sub__(self, other: Linear | int) -> Linear:
        return self.plus(other, -1) if isinstance(other, Linear) else self + -other

    def __neg__(self) -> Linear:
        return self._scaled(-1)

    def __mul__(self, other: Linear | int) -> Linear:
        if not isinstance(other, Linear):
            return self._scaled(other)
        if not other.terms or not self.terms:
            return other._scaled(self.constant) if other.terms else self._scaled(other.constant)
        if len(self.terms) * len(other.terms) > _MOST_PRODUCTS:
            return Linear({Apply("mul", (self.expr(), other.expr()), INDEX): 1})
        total = (self * other.constant).plus(Linear(other.terms), self.constant)
        for atom, coefficient in self.terms.items():
            row = {product([*factors(atom), *factors(second)]): k for second, k in other.terms.items()}
            total = total.plus(Linear(row), coefficient)
        return total

    def _scaled(self, factor: int) -> Linear:
        if factor == 1:
            return self
        terms = {atom: coefficient * factor for atom, coefficient in self.terms.items()} if factor else {}
        return Linear(terms, self.constant * factor)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Linear) and self.constant == other.constant and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(frozenset(self.terms.items())) + self.constant

    def __repr__(self) -> str:
        return str(self.expr())

    def only(self, keep: Callable[[Expr], object]) -> Linear:
        """The terms whose atoms `keep` accepts, without the constant."""
        return Linear({atom: coefficient for atom, coefficient in self.terms.items() if keep(atom)})

    def involving(self, variables: Iterable[Var]) -> Linear:
        return self.only(lambda atom: not atom.variables.isdisjoint(variables))

    def split(self, divisor: Linear | int) -> tuple[Linear, Linear]:
        """(q, r) with self = q*divisor + r, where q takes the terms that are multiples of the divisor."""
        if isinstance(divisor, int) or not divisor.terms:
            by = divisor if isinstance(divisor, int) else divisor.constant
            whole, rest = {}, {}
            for atom, k in self.terms.items():
                if k % by:
                    rest[atom] = k
                else:
                    whole[atom] = k // by
            return Linear(whole, self.constant // by), Linear(rest, self.constant % by)
        lead = min(divisor.terms, key=lambda atom: (-len(factors(atom)), order(atom)))
        needed, quotient = Counter(factors(lead)), Linear()
        for atom, coefficient in self.terms.items():
            present = Counter(factors(atom))
            if needed <= present and coefficient % divisor.terms[lead] == 0:
                quotient += monomial([*(present - needed).elements()], coefficient // divisor.terms[lead])
        remainder = self - quotient * divisor
        return (quotient, remainder) if len(remainder.terms) < len(self.terms) else (Linear(), self)

    def over(self, divisor: Linear | int) -> Linear | None:
        """The quotient if `split` leaves no remainder, and otherwise None."""
        quotient, remainder = self.split(divisor)
        return None if remainder.terms or remainder.constant else quotient

    def expr(self) -> Expr:
        """The canonical expression: large strides first, and subtracted terms last."""
        if self._expr is not None:
            return self._expr
        ordered = sorted(self.terms.items(), key=_place_of) if len(self.terms) > 1 else [*self.terms.items()]
        constant = self.constant
        total: Expr | None = None
        if not ordered or (ordered[0][1] < 0 < constant):
            constant, total = 0, index_constant(constant)
        for atom, coefficient in ordered:
            total = _with_term(total, atom, coefficient)
        assert total is not None
        if constant:
            total = Apply("add" if constant > 0 else "sub", (total, index_constant(abs(constant))), INDEX)
        self._expr = total
        return total


@cached
def _place_of(term: tuple[Expr, int]) -> tuple[Any, ...]:
    """A sort key for the terms of a sum."""
    atom, coefficient = term
    return coefficient < 0, -len(factors(atom)) if atom.operands else -1, -abs(coefficient), order(atom)


@cached
def _with_term(total: Expr | None, atom: Expr, coefficient: int) -> Expr:
    """A sum, if there is one so far, with one more term at its end."""
    scale = coefficient if total is None else abs(coefficient)
    term = atom if abs(scale) == 1 else Apply("mul", (index_constant(scale), atom), INDEX)
    if total is None:
        return Apply("neg", (term,), INDEX) if scale == -1 else term
    return Apply("add" if coefficient > 0 else "sub", (total, term), INDEX)


NOTHING, UNIT = Linear(), Linear(None, 1)

_text = cached(str)
_by_text = cmp_to_key(lambda a, b: (_text(a) > _text(b)) - (_text(a) < _text(b)))  # prints only on a tie


@cached
def order(atom: Expr) -> tuple[bool, int, Any]:
    """A sort key for atoms that is the same in every process, so that the CUDA is too."""
    if isinstance(atom, Var):
        return atom.role is Role.SIZE, 0, (atom.name, atom.owner)
    return False, atom.size, _by_text(atom)


def factors(atom: Expr) -> list[Expr]:
    """The factors of a product, or else just the atom."""
    rest: list[Expr] = []
    while type(atom) is Apply and atom.op == "mul":
        atom, last = atom.args
        rest.append(last)
    return [atom, *reversed(rest)] if rest else [atom]


def product(atoms: list[Expr]) -> Expr:
    return reduce(lambda a, b: Apply("mul", (a, b), INDEX), sorted(atoms, key=order))


def monomial(atoms: list[Expr], coefficient: int) -> Linear:
    return Linear({product(atoms): coefficient}) if atoms else Linear(None, coefficient)


def is_sum(node: Expr) -> bool:
    """Whether the node is one that linear forms take apart: +, - or * of indices."""
    return type(node) is Apply and node.dtype is INDEX and node.op in ("add", "sub", "mul", "neg")


@cached
def linear(root: Expr) -> Linear:
    """The linear form of an index expression. It does not look inside atoms."""
    if not is_sum(root):
        return Linear(None, root.value) if isinstance(root, Const) else Linear({root: 1})
    if root.depth < _SHALLOW:  # through the cache, as many indices share their parts
        return combine_forms(root, linear)
    known: dict[Expr, Linear] = {}
    for node in postorder(root, is_sum):
        known[node] = combine_forms(node, known.__getitem__) if is_sum(node) else linear(node)
    return known[root]


def combine_forms(node: Any, form_of: Callable[[Expr], Linear]) -> Linear:
    """The form of a +, - or * node, given a way to get those of its operands."""
    a, b, op = form_of(node.args[0]), form_of(node.args[-1]), node.op
    return a * b if op == "mul" else -a if op == "neg" else a.plus(b, 1 if op == "add" else -1)


def common_terms(forms: list[Linear]) -> Linear:
    """The terms that all the forms have, with equal coefficients."""
    first, *others = forms
    return first.only(lambda atom: all(form.terms.get(atom) == first.terms[atom] for form in others))
