"""Lesson 12: the answer is a pass. It is run on the exercise's program, and on others that test its rule."""

from collections.abc import Sequence
from dataclasses import dataclass
from inspect import isfunction
from typing import Any

import numpy as np

from workbench import ir
from workbench.api import program
from workbench.course import counts
from workbench.course.attempts import Attempt
from workbench.course.marking import Count, Exercise, WrongAnswer
from workbench.course.verifiers import Formula, require_result, wrong_kind
from workbench.errors import Error, KernelError
from workbench.frontend import compute
from workbench.frontend.functions import cos, exp, sin, sqrt
from workbench.passes import PIPELINE, Pass
from workbench.runtime import ScheduledKernel

# Mild values, since both rules change what overflows. X and Y have the same sign, so X * Y has a root.
_X = np.linspace(-2, 2, 4096, dtype=np.float32)
_Y = _X * np.linspace(0.25, 1.5, 4096, dtype=np.float32)
_COSTLY = ("exp", "exp2", "expm1", "pow", "sqrt", "rsqrt")


@dataclass(frozen=True)
class Case:
    """A formula to test a pass on, with the hints for a wrong value and for a missed rewrite."""

    formula: Formula
    if_wrong: str
    if_missed: str = ""  # only where the rule applies

    def __str__(self) -> str:
        return str(self.formula(ir.Var("x", ir.FLOAT32), ir.Var("y", ir.FLOAT32)))


def _pipeline_of(answer: object) -> Sequence[Pass]:
    """The passes of an answer, which is a kernel built with the learner's pass, or that pass itself."""
    hint = "Hand in a kernel that is built with passes=with_pass(...), as the exercise does at its start."
    if isfunction(answer):
        return (PIPELINE[0], answer, *PIPELINE[1:])
    if not isinstance(answer, ScheduledKernel):
        raise wrong_kind(answer, "a kernel with your pass", hint)
    if set(answer.variants.passes) <= set(PIPELINE):
        raise WrongAnswer("the kernel has no pass of yours", hint)
    return answer.variants.passes


def _run(case: Case, passes: Sequence[Pass]) -> Attempt:
    """Build a case's formula with these passes, and check its result."""

    def formula(X: Any, Y: Any) -> Any:
        return compute(X.shape, lambda i: case.formula(X[i], Y[i]), name="Z")

    schedule = program(formula).auto_schedule(_X, _Y, target="sim")
    try:
        kernel = schedule.build("sim", passes)
    except Error:
        raise
    except Exception as error:
        raise WrongAnswer(f"on {case}, your pass raised {error!r}", case.if_wrong) from error
    try:
        kernel.check(_X, _Y)
    except KernelError as error:
        reason = f"your pass changes the value of {case}: {error.reason}"
        raise WrongAnswer(reason, case.if_wrong) from None
    return Attempt(kernel, [_X, _Y])


def _costly_calls(attempt: Attempt) -> int:
    """Count exponentials, powers and roots together, since replacing one with another saves nothing."""
    return sum(counts.calls(name).of(attempt) for name in _COSTLY)


def _rewrites(operator: str, calls: int, cases: Sequence[Case], own: Formula, *args: Any) -> Exercise[Any]:
    """An exercise whose pass must keep each case right, and leave `calls` costly calls for each element.

    `own` and `args` are the NumPy formula and the arguments of the lesson's program.
    """

    def verify(answer: object) -> list[Case]:
        passes = _pipeline_of(answer)
        attempts = {case: _run(case, passes) for case in cases}
        if isinstance(answer, ScheduledKernel):
            hint = "Put the program back as it was, and change only the pass."
            require_result(answer.on("sim"), own, args, hint)
        return [case for case in cases if case.if_missed and _costly_calls(attempts[case]) > calls * len(_X)]

    missed = Count[list[Case]](f"Test formulas that keep a needless {operator}", len)
    return Exercise(verify, [missed.at_most(0, lambda left: f"{left[0]} keeps it. {left[0].if_missed}")])


_TWO_EXPS = 'Match only where both factors are "exp" nodes, and return every other node as it is.'
_SAME_FACTORS = "The rule holds only where the two factors are the same. Keep `if a is b`."
_SIGN = "What is the square root of (-2) * (-2)? Python's abs works on expressions."

_EXP_CASES = [
    Case(
        lambda x, y: exp(x) * exp(y),
        'For a match, return ir.apply("exp", a + b), where a and b are the two arguments.',
        'Match ir.Apply("mul", (ir.Apply("exp", (a,)), ir.Apply("exp", (b,)))), and return the new call.',
    ),
    Case(
        lambda x, y: exp(x / 2) * exp(y - 1) + x,
        "Build the result from the arguments that the pattern names, whatever they are.",
        "Let the arguments be any expressions, not only elements.",
    ),
    Case(lambda x, y: exp(x) + exp(y), 'The rule is for products: match only "mul".'),
    Case(lambda x, y: exp(x) * sin(y), _TWO_EXPS),
    Case(lambda x, y: cos(x) * exp(y), _TWO_EXPS),
    Case(lambda x, y: sin(x) * sin(y), _TWO_EXPS),
    Case(lambda x, y: exp(x) * y, _TWO_EXPS),
]
_ROOT_CASES = [
    Case(lambda x, y: sqrt(x * x), _SIGN, "Keep the rule, and have it return a value with no root."),
    Case(
        lambda x, y: sqrt((x - y) * (x - y)) + y,
        _SIGN,
        "Let the factor be any expression, not only an element.",
    ),
    Case(lambda x, y: sqrt(x * y), _SAME_FACTORS),
    Case(lambda x, y: sqrt(abs(x) + abs(x)), 'Match only a "mul" under the root.'),
    Case(lambda x, y: exp(x * x) + y * y, 'Match the product only under a "sqrt".'),
]

EXERCISES = {
    "12.1": _rewrites("exp", 1, _EXP_CASES, lambda x, y: np.exp(x) * np.exp(y), _X, _Y),
    "12.2": _rewrites("sqrt", 0, _ROOT_CASES, np.abs, _X),
}
