"""What must hold for a traced value to be right, such as that a weak integer fits the data's type.

A value carries its requirements, and each `where` notes on which branch they arise. When a tensor is defined
they are settled: proved, refused, or left as preconditions that each call checks.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import reduce
from itertools import product
from typing import NamedTuple

from workbench import ir
from workbench.arith import Linear, facts_of, facts_of_running, negated, prove, simplify
from workbench.errors import ProgramError
from workbench.frontend.graph import Precondition
from workbench.frontend.range_checks.interval_arithmetic import Interval, argument, code_of, number
from workbench.frontend.range_checks.range_analysis import Condition, RangeAnalysis, any_value
from workbench.frontend.range_checks.reads import MAX_POINTS, find_point, loops_of, needs_data
from workbench.frontend.source_lines import SourceLine, current_line, describe
from workbench.ir import INDEX, INT64, Call, Cast, Const, DType, Expr, Var, cached, substitute

_MOST_PATHS = 16  # path conditions tracked for one claim; they can double at each `where`
_TRIED_ARGUMENTS = (2, 1024)  # an exponent that is negative for both argument values counts as negative
_MOST_TERMS = 128  # up to here each term of a total has a range of its own, so that 20! is seen to fit
_LONGEST_SHOWN = 40  # nodes


class Complaint(NamedTuple):
    """The words of the error for a claim that fails."""

    step: str
    culprit: str
    reason: str
    fix: str


class Claim(NamedTuple):
    """The claim that a value stays within [low, high]. A `high` of None is unbounded."""

    value: Expr
    low: int
    high: int | None
    # The type that it must fit, "exponent", the reducer that runs over this many terms, or what to say.
    about: DType | str | Complaint


class Requirement(NamedTuple):
    """A claim, and the conditions of the enclosing `where`s under which it must hold."""

    claim: Claim
    path: tuple[Condition, ...] = ()


Requirements = dict[Requirement, SourceLine]  # each with the user's line that gave rise to it


def within(
    value: Expr, low: int, high: int | None, about: DType | str | Complaint, line: SourceLine | None = None
) -> Requirements:
    """The requirement that a value lies in [low, high]. `line` defaults to the line being traced."""
    return {Requirement(Claim(value, low, high, about)): line or current_line()}


def not_negative(exponent: Expr) -> Requirements:
    return within(exponent, 0, None, "exponent")


def not_empty(reducer: str, axes: Iterable[Var]) -> Requirements:
    extents = [axis.stop for axis in axes if axis.stop is not None and axis.stop.variables]
    return {Requirement(Claim(extent, 1, None, reducer)): current_line() for extent in extents}


def total_fits(reducer: str, term: Expr, axes: Sequence[Var]) -> Requirements:
    """The requirement that the "sum" or "prod" of a weak integer over the axes fits int64."""

    def fits(op: str, operands: Sequence[Expr]) -> Requirements:
        total = reduce(lambda a, b: ir.Apply(op, (a, b), INT64), [x.astype(INT64) for x in operands])
        return within(total, int(INT64.lowest), int(INT64.highest), INT64)

    combine, repeat = ("add", "mul") if reducer == "sum" else ("mul", "pow")
    extents = [axis.stop for axis in axes if axis.stop is not None]
    if is_proved(required := fits(repeat, [term, *extents])):
        return {}
    lengths = [int(extent.value) for extent in extents if isinstance(extent, Const)]
    if len(lengths) < len(axes) or not 0 < math.prod(lengths) <= _MOST_TERMS:
        return required
    points = [dict(zip(axes, map(ir.const, point))) for point in product(*map(range, lengths))]
    return fits(combine, [substitute(term, point) for point in points])


def _is_nonempty_claim(claim: Claim) -> bool:
    return isinstance(claim.about, str) and claim.about != "exponent"


def on_branches(condition: Expr, then: Requirements, otherwise: Requirements) -> Requirements:
    """The requirements of a `where`: those of each branch, with that branch's condition added."""
    by_claim: dict[Claim, Requirements] = defaultdict(dict)
    for own, other, holds in ((then, otherwise, True), (otherwise, then, False)):
        for required, line in own.items():
            path = required.path if required in other else (*required.path, (condition, holds))
            by_claim[required.claim][required._replace(path=path)] = line
    merged: Requirements = {}
    for claim, paths in by_claim.items():
        if len(paths) > _MOST_PATHS:
            (first, line), *_ = paths.items()
            common = tuple([test for test in first.path if all(test in required.path for required in paths)])
            paths = {Requirement(claim, common): line}
        merged |= paths
    return merged


def inside_loops(requirements: Requirements, axes: Iterable[Var]) -> Requirements:
    """Limit requirements to when the loops run. An empty maximum is refused even so, as in NumPy."""
    extents = [axis.stop for axis in axes if axis.stop is not None]
    running = tuple([(n > 0, True) for n in extents if not (isinstance(n, Const) and n.value > 0)])
    return {
        Requirement(claim, path if _is_nonempty_claim(claim) else path + running): line
        for (claim, path), line in requirements.items()
    }


def renamed(requirements: Requirements, variables: Mapping[Var, Expr]) -> Requirements:
    return {
        Requirement(
            claim._replace(value=substitute(claim.value, variables)),
            tuple([(substitute(condition, variables), holds) for condition, holds in path]),
        ): line
        for (claim, path), line in requirements.items()
    }


def has_negative_exponent(requirements: Requirements) -> bool:
    """Whether an exponent goes negative even with positive arguments, as -i and -t do."""
    return any(required.claim.about == "exponent" and _always_fails(required) for required in requirements)


@cached
def _always_fails(requirement: Requirement) -> bool:
    for tried in _TRIED_ARGUMENTS:
        ranges = RangeAnalysis(lambda var, k=tried: (number(min(k, var.dtype.highest)),) * 2)  # type: ignore[misc]
        if all(margin.constant >= 0 for margin in _margins(requirement, ranges)):
            return False
    return _counterexample(requirement) is not None


def is_proved(requirements: Requirements) -> bool:
    return all(_is_proved(required, RangeAnalysis(any_value)) for required in requirements)


def _is_proved(requirement: Requirement, widest: RangeAnalysis) -> bool:
    """Whether the requirement holds in every call: by intervals, or else by index algebra."""
    if all(margin.constant >= 0 for margin in _margins(requirement, widest)):
        return True
    if requirement.claim.value.dtype is not INDEX or requirement.claim.about is INT64:
        return False
    inside, path = _as_conditions(requirement)
    loops = () if _is_nonempty_claim(requirement.claim) else inside.variables
    return prove(simplify(inside), facts_of(simplify(path)) + facts_of_running(loops))


def _as_conditions(requirement: Requirement) -> tuple[Expr, Expr]:
    """The claim and its path, each as one boolean expression."""
    (value, low, high, _), path = requirement
    inside = value >= low if high is None or high == INT64.highest else (value >= low) & (value <= high)
    return inside, ir.all_of(condition if holds else negated(condition) for condition, holds in path)


def _margins(requirement: Requirement, ranges: RangeAnalysis) -> Iterator[Linear]:
    """For each end of the claim, a number that is not negative if that end holds."""
    (value, low, high, _), inner = requirement.claim, ranges.where(requirement.path)
    least, most = inner.of(value)
    reached = inner.reached()
    for margin in [least - low] + ([] if high is None else [-most + high]):
        yield margin if reached == number(0) else ranges.arithmetic.most(margin, -reached - 1)


def _counterexample(requirement: Requirement) -> str | None:
    """An iteration that violates the requirement, as text: "" if none is known, None if none exists."""
    if requirement.claim.value.dtype is not INDEX:
        return ""
    inside, path = _as_conditions(requirement)
    parts = [part for part in ir.conjuncts(path) if _is_fixed(part)]
    if not _is_fixed(inside):
        return ""
    violated = ir.all_of([*parts, negated(inside)])
    extents = {var: ir.evaluate_size(stop, {}) for var, stop in loops_of(violated).items()}
    if (point := find_point(violated, extents)) is None:
        return None if math.prod(extents.values()) <= MAX_POINTS else ""
    return ", ".join(f"{var} = {value}" for var, value in point.items())


def _is_fixed(expr: Expr) -> bool:
    """Whether the value depends only on the indices of loops of constant length."""
    if needs_data(expr) or not all(isinstance(var.stop, Const) for var in expr.variables):
        return False
    return not any(isinstance(node, Call) or getattr(node, "op", "") == "pow" for node in ir.postorder(expr))


def settle(requirements: Requirements) -> list[Precondition]:
    """Prove what can be proved, and return the rest as Python code for each call to run.

    It raises for a requirement that no call can meet.
    """
    statements: list[str] = []
    failures: list[tuple[str, str, str]] = []
    arguments: dict[str, None] = {}

    def in_call(var: Var) -> Interval:
        arguments[var.name] = None
        return argument(var.name), argument(var.name)

    widest, ranges = RangeAnalysis(any_value), RangeAnalysis(in_call)
    for requirement, line in requirements.items():
        if _is_proved(requirement, widest) or (point := _counterexample(requirement)) is None:
            continue
        sides = zip(_margins(requirement, ranges), _margins(requirement, widest))
        margins = [margin for margin, at_worst in sides if at_worst.constant < 0]
        step, culprit, reason, fix = _wording(requirement.claim)
        if any(not margin.terms and margin.constant < 0 for margin in margins):
            reason = f"at {point} {reason}" if point else reason
            raise ProgramError(step, culprit, reason, fix, describe(line))
        if tests := [f"{code_of(margin)} < 0" for margin in margins if margin.terms]:
            statements.append(f"if {' or '.join(tests)}: return {len(failures)}")
            failures.append((f"it would {step} {culprit}, and {reason}", fix, describe(line)))
    code = ranges.arithmetic.body(statements)
    names = tuple([name for name in arguments if code_of(argument(name)) in code])
    return [Precondition(code, names, tuple(failures))] if failures else []


def _wording(claim: Claim) -> tuple[str, str, str, str]:
    """An error's step, culprit, reason and fix."""
    if isinstance(claim.about, Complaint):
        return claim.about
    is_short = claim.value.size <= _LONGEST_SHOWN
    shown = f"`{ir.transform(claim.value, _as_written)}`" if is_short else "a Python integer"
    if claim.about == "exponent":
        fix = "make the base a float, as in 2.0 ** n"
        return "raise", f"an integer to the power {shown}", "that exponent can be negative", fix
    if isinstance(claim.about, str):
        reason = f"its axis of length {shown} is empty"
        return "take", f"the {claim.about} of nothing", reason, "pass a non-empty array"
    reason = f"it can leave [{claim.low}, {claim.high}]"
    if claim.about is INT64:
        fix = "use floats, or write astype('int64') to have it wrap"
        return "compute", f"{shown} in 64 bits", reason, fix
    fix = f"convert the data to a wider type with astype, or write astype('{claim.about}') to have it wrap"
    return "use", f"{shown} as {claim.about}", reason, fix


def _as_written(node: Expr) -> Expr:
    """The node as the user wrote it, without a conversion that tracing added."""
    is_added = isinstance(node, Call) or (isinstance(node, Cast) and node.dtype is INT64)
    return node.operands[0] if is_added else node
