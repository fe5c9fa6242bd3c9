"""Verifiers, which run an answer and check its result. Each gives an `Attempt` or raises `WrongAnswer`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from workbench import ir
from workbench.api import Program, Schedule
from workbench.auto import default_schedule
from workbench.course.attempts import Attempt
from workbench.course.marking import Hint, WrongAnswer, hint_for
from workbench.errors import ArgumentError, Error, KernelError
from workbench.frontend import Spec, spec
from workbench.runtime import ScheduledKernel
from workbench.runtime.binding import bind
from workbench.schedule import BaseSchedule
from workbench.sim import Fault

Formula = Callable[..., Any]
Verify = Callable[[object], Attempt]

KEEP_THE_PROGRAM = "Put the program back as it was: this exercise is about its schedule."


def floats(*shape: int) -> Spec:
    return spec(shape, "float32")


def wrong_kind(answer: object, kind: str, hint: str) -> WrongAnswer:
    return WrongAnswer(f"the answer should be {kind}, and its type is {type(answer).__name__}", hint)


@contextmanager
def own_mistakes(function: str) -> Iterator[None]:
    """Around a call of a learner's function, so that a slip in its Python gets a verdict too."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise WrongAnswer(f"{function} raised {error!r}", "Correct that in your function.") from error


def simulated_kernel(answer: ScheduledKernel | BaseSchedule) -> ScheduledKernel:
    return answer.on("sim") if isinstance(answer, ScheduledKernel) else ScheduledKernel(answer, "sim")


def learners_kernel(answer: object) -> ScheduledKernel:
    """Build an answer that must be a schedule of the learner's own, and not the default one."""
    if not isinstance(answer, ScheduledKernel | BaseSchedule):
        raise wrong_kind(answer, "a schedule", "Hand in `s`, the schedule that your steps give.")
    kernel = simulated_kernel(answer)
    steps = kernel.schedule.steps
    if steps and steps == default_schedule(Schedule(kernel.graph), kernel.target).steps:
        hint = "Start from the plain loops, program.schedule(...), and take the steps yourself."
        raise WrongAnswer("this is the default schedule, and the exercise asks for your own", hint)
    return kernel


def require_arguments(kernel: ScheduledKernel, args: Sequence[Any], hint: str = "") -> None:
    """Refuse a kernel that does not take these arguments."""
    try:
        bind(kernel.signature, args, needs_data=False)
    except ArgumentError:
        arrays = (arg for arg in args if not isinstance(arg, float))
        specs = ", ".join(f"wb.spec({array.shape}, '{array.dtype}')" for array in arrays)
        takes = ", ".join(
            f"{param.name}: {param.dtype}{list(param.shape) if isinstance(param, ir.Buffer) else ''}"
            for param in kernel.graph.params
        )
        reason = f"the answer is for ({takes}), and the exercise has other arguments"
        hint = hint or f"Keep the program's parameters, and make it for {specs}."
        raise WrongAnswer(reason, hint) from None


def require_result(
    kernel: ScheduledKernel,
    formula: Formula,
    args: Sequence[Any],
    hint: Hint[ScheduledKernel] = KEEP_THE_PROGRAM,
) -> None:
    """Raise WrongAnswer if the result differs from `formula`'s. A fault, such as a race, is re-raised."""

    def NumPy(*values: Any) -> Any:  # a failed comparison names this function
        return formula(*values)

    require_arguments(kernel, args)
    try:
        kernel.check(*args, against=NumPy)
    except Fault:
        raise
    except (KernelError, ArgumentError) as error:
        raise WrongAnswer(f"the result is wrong: {error.reason}", hint_for(hint, kernel)) from None


def schedules(formula: Formula, *args: Any) -> Verify:
    """A verifier for a schedule whose program must agree with a NumPy function."""

    def verify(answer: object) -> Attempt:
        kernel = learners_kernel(answer)
        require_result(kernel, formula, args)
        return Attempt(kernel, args)

    return verify


def computes(formula: Formula, *args: Spec, mistakes: Mapping[str, Formula], hint: str) -> Verify:
    """A verifier for a program or its schedule. `mistakes` maps hints to the wrong formulas they are for."""

    def diagnose(kernel: ScheduledKernel) -> str:
        random = np.random.default_rng(0)
        arrays = [random.standard_normal(arg.shape, np.float32) for arg in args]  # type: ignore[arg-type]
        got = kernel(*arrays)
        for text, mistake in mistakes.items():
            if np.shape(got) == (wrong := mistake(*arrays)).shape and np.allclose(got, wrong, 1e-2, 1e-6):
                return text
        return hint

    def verify(answer: object) -> Attempt:
        if not isinstance(answer, Program | BaseSchedule | ScheduledKernel):
            fix = "Hand in the function under @wb.program, without calling it."
            raise wrong_kind(answer, "a program", fix)
        kernel = (
            answer.kernel(*args, target="sim") if isinstance(answer, Program) else simulated_kernel(answer)
        )
        require_result(kernel, formula, args, diagnose)
        return Attempt(kernel, args)

    return verify
