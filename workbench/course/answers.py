"""Running an answer, to see whether its result is right."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from workbench import ir, sim
from workbench.api import Program
from workbench.errors import ArgumentError, KernelError
from workbench.runtime import Kernel
from workbench.schedule import Plan
from workbench.search.spaces import configure

Formula = Callable[..., Any]
Verify = Callable[[object], sim.Profile]


def _not_a(kind: str, answer: object) -> ArgumentError:
    return ArgumentError(
        "check", "the answer", f"it should be {kind}, and its type is {type(answer).__name__}"
    )


def _kernel_of(answer: object, args: Sequence[Any]) -> Kernel:
    """A program stands for its default schedule."""
    match answer:
        case Kernel():
            return answer.on("sim")
        case Plan():
            return Kernel(answer, "sim")
        case Program():
            return answer.kernel(*args, target="sim")
    raise _not_a("a program, a schedule or a kernel", answer)


def _compare(kernel: Kernel, formula: Formula, args: Sequence[Any]) -> None:
    def NumPy(*values: Any) -> Any:  # a failed comparison names this function
        return formula(*values)

    kernel.check(*args, against=NumPy)


def computes(formula: Formula, *args: Any) -> Verify:
    """The answer must agree with a NumPy function. Specs in `args` are filled with seeded random values."""

    def verify(answer: object) -> sim.Profile:
        kernel = _kernel_of(answer, args)
        _compare(kernel, formula, args)
        return kernel.predict(*args)

    return verify


def serves_every_size(formula: Formula, checked: Sequence[Any], counted: Any) -> Verify:
    """One kernel must take each of the arrays in `checked`. It is counted on one that is too large to run."""

    def verify(answer: object) -> sim.Profile:
        kernel = _kernel_of(answer, [counted])
        for array in checked:
            _compare(kernel, formula, [array])
        return kernel.predict(counted)

    return verify


def scales_down(formula: Formula, program: Program, checked: Any, counted: Any) -> Verify:
    """The answer schedules an array that is too large to run, so its steps are checked on a small one."""

    def verify(answer: object) -> sim.Profile:
        if not isinstance(answer, Plan):
            raise _not_a("a schedule", answer)
        _compare(program.schedule(checked).apply(answer.to_json()).build("sim"), formula, [checked])
        return Kernel(answer, "sim").predict(counted)

    return verify


def holds_a_schedule(program: Program, array: Any) -> Verify:
    """The answer is a space. Of the schedules that a search verifies, the most frugal is counted."""

    def verify(answer: Any) -> sim.Profile:
        from workbench.search import tune

        result = tune(program, array, space=answer, target="sim", seed=0, progress=False)
        points = (configure(answer, program.schedule(array), t.config) for t in result.trials if t.ok)
        profiles = (_kernel_of(point.schedule, [array]).predict(array) for point in points)
        return min(profiles, key=lambda profile: (profile.sectors, profile.bank_conflicts))

    return verify


def runs_by_hand(formula: Formula, shape: tuple[int, ...]) -> Verify:
    """The answer is an IR function that reads X and writes Y."""

    def verify(answer: object) -> sim.Profile:
        if not isinstance(answer, ir.Function):
            raise _not_a("an ir.Function", answer)
        x = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
        if not np.array_equal(sim.simulate(answer, X=x).get("Y", ()), formula(x)):
            raise KernelError("verify", answer.name, "Y is not what NumPy gives")
        return sim.profile(answer)

    return verify


def equals(formula: Formula, **stops: int) -> Callable[[object], ir.Expr]:
    """The answer is an index expression. It is tried on every value of each variable, from 0 to its stop."""

    def verify(answer: object) -> ir.Expr:
        if not isinstance(answer, ir.Expr):
            raise _not_a("an expression of wb.var's variables", answer)
        values = dict(zip(stops, np.indices(tuple(stops.values()))))
        got, wanted = np.broadcast_arrays(ir.evaluate(answer, values), formula(**values))
        if (got != wanted).any():
            first = tuple(np.argwhere(got != wanted)[0])
            place = ", ".join(f"{name} = {value}" for name, value in zip(stops, first))
            raise KernelError("verify", f"`{answer}`", f"at {place} it is {got[first]}, not {wanted[first]}")
        return answer

    return verify
