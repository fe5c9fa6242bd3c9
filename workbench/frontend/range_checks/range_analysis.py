"""Range analysis of Python's integers in a traced program, narrowed by the conditions around them."""

from __future__ import annotations

from collections.abc import Callable
from copy import copy

from workbench import ir
from workbench.arith import OPPOSITE, Linear, combine_forms, simplify
from workbench.frontend.range_checks.interval_arithmetic import Interval, IntervalArithmetic, number
from workbench.ir import BOOL, INDEX, INT64, Apply, Cast, Const, Expr, Var, postorder

Condition = tuple[Expr, bool]  # a boolean expression, and the value that it has

_LARGEST_BRANCH = 100  # nodes; a larger `where` branch is not narrowed, as that analyses it again
_DEEPEST_LOGIC = 8  # levels of &, | and ~ that are taken apart
_LARGEST_SIZE = 2**62
_LARGE = 32  # nodes; in a smaller formula, only a tower of powers gives numbers that are slow to compute


def _is_arithmetic(node: Expr) -> bool:
    """Whether the node is a step of arithmetic on Python's integers, which does not wrap."""
    if isinstance(node, Cast):
        return node.dtype in (INDEX, INT64) and node.value.dtype in (INDEX, INT64)
    return isinstance(node, Apply) and node.dtype in (INDEX, INT64)


@ir.cached
def _form(root: Expr) -> Linear:
    """The value as a linear form, so that terms cancel before ranges are taken, as in `n - 1 - i + i`."""
    known: dict[Expr, Linear] = {}
    for node in postorder(root, _is_linear):
        if not _is_linear(node):
            known[node] = number(int(node.value)) if isinstance(node, Const) else Linear({node: 1})
        elif isinstance(node, Cast):
            known[node] = known[node.value]
        else:
            known[node] = combine_forms(node, known.__getitem__)
    return known[root]


def _is_linear(node: Expr) -> bool:
    match node:
        case Apply("mul", args):
            return _is_arithmetic(node) and any(isinstance(arg, Const) for arg in args)
        case Apply(op):
            return _is_arithmetic(node) and op in ("add", "sub", "neg")
    return _is_arithmetic(node)


def _is_tower(node: Apply) -> bool:
    """Whether it is a power whose base holds two or more powers. Each can make an endpoint 256x longer."""
    if node.op != "pow" or node.args[0].size > _LARGE:  # a large base is shortened already
        return False
    return sum(isinstance(part, Apply) and part.op == "pow" for part in postorder(node.args[0])) >= 2


def _margins(test: Condition) -> list[Linear] | None:
    """For a comparison of weak integers, forms that are all not negative exactly when it passes."""
    match test:
        case (Apply(op, (a, b)), holds) if op in OPPOSITE and a.dtype in (INDEX, INT64):
            op, difference = op if holds else OPPOSITE[op], _form(a) - _form(b)
            if op in ("eq", "ne"):
                return [difference, -difference] if op == "eq" else None
            return [(difference if op[0] == "g" else -difference) - (op[1] == "t")]
        case (Var() as flag, holds):
            return [_form(flag) - 1 if holds else -_form(flag)]
    return None


def _parts(test: Condition) -> tuple[list[Condition], bool] | None:
    """The tests that a compound one consists of, and whether all of them must pass or just one."""
    match test:
        case (Apply("not", (inner,)), holds):
            return [(inner, not holds)], True
        case (Apply("and" | "or" as op, args), holds):
            return [(arg, holds) for arg in args], (op == "and") == holds
        case (Apply("eq" | "ne" as op, (a, b)), holds) if (op == "ne") == holds and a.dtype in (INDEX, INT64):
            return [(a < b, True), (a > b, True)], False
    return None


def _facts(test: Condition, depth: int = _DEEPEST_LOGIC) -> list[Linear]:
    """Forms that are not negative wherever the test passes."""
    if (parts := _parts(test)) is None:
        return _margins(test) or []
    return [fact for part in parts[0] for fact in _facts(part, depth - 1)] if parts[1] and depth else []


class RangeAnalysis:
    """Finds the interval of a Python integer's unwrapped value. `given` returns a scalar's or a size's."""

    def __init__(self, given: Callable[[Var], Interval]) -> None:
        self.arithmetic, self._given, self._anywhere = IntervalArithmetic(), given, self
        self._tests: tuple[Condition, ...] = ()
        self._facts: list[Linear] = []  # forms that the tests show not to be negative
        self._atoms: dict[Expr, Interval] = {}
        self._inner: dict[tuple[Condition, ...], RangeAnalysis] = {}
        self._simplified: dict[Expr, Expr] = {}

    def where(self, tests: tuple[Condition, ...]) -> RangeAnalysis:
        """The analysis for the iterations where these tests pass too."""
        if tests and tests not in self._inner:
            self._inner[tests] = inner = copy(self)
            inner._tests += tuple([(self._normalized(condition), holds) for condition, holds in tests])
            inner._facts = [fact for test in inner._tests for fact in _facts(test)]
            inner._atoms, inner._inner = {}, {}
        return self._inner[tests] if tests else self

    def of(self, value: Expr) -> Interval:
        return self._of(self._normalized(value))

    def _normalized(self, root: Expr) -> Expr:
        """The expression with its indices in normal form. Parts that formulas share are done once."""
        known = self._simplified

        def enter(node: Expr) -> bool:
            return node not in known and node.dtype is not INDEX and not isinstance(node, ir.Call)

        for node in postorder(root, enter):
            if enter(node):
                known[node] = node.with_operands(tuple([known[operand] for operand in node.operands]))
            elif node not in known:
                known[node] = simplify(node) if node.dtype is INDEX else node
        return known[root]

    def _of(self, value: Expr) -> Interval:
        # Operands come first, so that a long chain needs no deep recursion.
        for node in postorder(value, lambda node: _is_arithmetic(node) and node not in self._atoms):
            if not _is_linear(node) and not isinstance(node, Const) and node not in self._atoms:
                self._atoms[node] = self._narrowed(Linear({node: 1}), self._unnarrowed(node))
        return self._narrowed(_form(value))

    def reached(self) -> Linear:
        """A number that is negative if no iteration passes all the tests."""
        return self.arithmetic.least(number(0), *map(self._anywhere._possible, self._tests))

    def _possible(self, test: Condition, depth: int = _DEEPEST_LOGIC) -> Linear:
        """A number that is negative if the test can never pass."""
        if isinstance(test[0], Const):
            return number(0 if test[0].value == test[1] else -1)
        if (parts := _parts(test)) is not None and depth:
            join = self.arithmetic.least if parts[1] else self.arithmetic.most
            return join(*[self._possible(part, depth - 1) for part in parts[0]])
        highs = [self._of_form(margin)[1] for margin in _margins(test) or ()]
        return self.arithmetic.least(*highs) if highs else number(0)

    def _of_form(self, form: Linear) -> Interval:
        low = high = number(form.constant)
        for atom, k in form.terms.items():
            ends = self._atoms.get(atom) or self._of(atom)
            low, high = low.plus(ends[k < 0], k), high.plus(ends[k > 0], k)
        return low, high

    def _narrowed(self, form: Linear, plain: Interval | None = None) -> Interval:
        """A form's interval, tightened by each known fact that shares an atom with it."""
        low, high = plain or self._of_form(form)
        for fact in self._facts if low != high else ():
            atom = next((atom for atom in form.terms if atom in fact.terms), None)
            if atom is None:
                continue
            # The fact is not negative, so adding it gives an upper bound, and subtracting it a lower one.
            own, other = form.terms[atom], fact.terms[atom]
            side, scale = int(own * other < 0), number(abs(other))
            without_atom = (form * abs(other)).plus(fact, abs(own) if side else -abs(own))
            bound = self._anywhere._of_form(without_atom)[side]
            if scale.constant > 1:
                bound = self.arithmetic.apply("floordiv", (bound, bound), (scale, scale))[0]
            if side:
                high = self.arithmetic.least(high, bound)
            else:
                low = self.arithmetic.most(low, bound)
        return low, high

    def _unnarrowed(self, node: Expr) -> Interval:
        """An atom's interval from its operands alone."""
        match node:
            case Var(role=ir.Role.LOOP, start=Expr() as start, stop=Expr() as stop):
                longest = self.of(stop)[1]  # unbounded if floats went into it, yet no loop passes the limit
                longest = longest if longest.terms else number(min(longest.constant, _LARGEST_SIZE))
                return self.of(start)[0], longest - 1
            case Var():
                return self._given(node)
            case Apply(op, args) if _is_arithmetic(node):
                a, b = (self._narrowed(_form(args[at])) for at in (0, -1))
                result = self.arithmetic.apply(op, self.arithmetic.shortened(a) if _is_tower(node) else a, b)
                grows = node.size > _LARGE and op in ("mul", "pow", "lshift")
                return self.arithmetic.shortened(result) if grows else result
            case ir.Select(condition, then, otherwise):
                return self._of_select(condition, then, otherwise)
            case Cast(Var(dtype=source) as flag) if source is BOOL:
                return self._given(flag)
        source = node.value.dtype if isinstance(node, Cast) and node.value.dtype is BOOL else node.dtype
        return number(int(source.lowest)), number(int(source.highest))

    def _of_select(self, condition: Expr, then: Expr, otherwise: Expr) -> Interval:
        """The union of the intervals of those branches of a `where` that can be taken."""
        sides = []
        for test, branch in (((condition, True), then), ((condition, False), otherwise)):
            inner = self.where((test,)) if branch.size <= _LARGEST_BRANCH and _facts(test) else self
            sides.append((inner._of(branch), self._anywhere._possible(test)))
        (a, a_reached), (b, b_reached) = sides
        choose = self.arithmetic.choose
        low, high = (
            choose(a_reached, choose(b_reached, join(a[end], b[end]), a[end]), b[end])
            for end, join in enumerate((self.arithmetic.least, self.arithmetic.most))
        )
        return low, high


def any_value(var: Var) -> Interval:
    """The interval of all values that a scalar argument or a symbolic size can take."""
    low, high = (0, _LARGEST_SIZE) if var.role is ir.Role.SIZE else (var.dtype.lowest, var.dtype.highest)
    return number(int(low)), number(int(high))
