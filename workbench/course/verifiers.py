"""Verifiers, which run an answer and check its result. Each gives an `Attempt` or raises `WrongAnswer`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from workbench import ir
from workbench.api import Program, Schedule
from workbench.auto import default_schedule
from workbench.course.attempts import Attempt
from workbench.course.marking import Hint, WrongAnswer, hint_for
from workbench.errors import ArgumentError, KernelError
from workbench.frontend import Computed, Spec, spec
from workbench.frontend.graph import Graph
from workbench.runtime import ScheduledKernel
from workbench.runtime.binding import bind
from workbench.schedule import BaseSchedule
from workbench.sim import Fault

Formula = Callable[..., Any]
Verify = Callable[[object], Attempt]

_KEEP_THE_PROGRAM = "Put the program back as it was: this exercise is about its schedule."
_SMALL = 5003  # a prime, so that every size of block leaves a tail


def floats(*shape: int) -> Spec:
    return spec(shape, "float32")


def wrong_kind(answer: object, kind: str, hint: str) -> WrongAnswer:
    return WrongAnswer(f"the answer should be {kind}, and its type is {type(answer).__name__}", hint)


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
    hint: Hint[ScheduledKernel] = _KEEP_THE_PROGRAM,
) -> None:
    """Refuse a kernel whose result differs from `formula`'s. A fault, such as a race, keeps its own fix."""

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


def serves_every_size(formula: Formula, checked: Sequence[Spec], counted: Spec) -> Verify:
    """A verifier for one kernel that must take all of `checked`. `counted` is too large to run."""

    def verify(answer: object) -> Attempt:
        kernel = learners_kernel(answer)
        make_symbolic = "Make the length a symbol: wb.spec(n, 'float32'), with the lesson's n."
        for array in checked:
            require_arguments(kernel, [array], "" if kernel.graph.sizes else make_symbolic)
            require_result(kernel, formula, [array])
        return Attempt(kernel, [counted])

    return verify


def scales_down(formula: Formula, length: int, dtype: str) -> Verify:
    """A verifier for a schedule of an array too long to simulate. It runs the steps on a short one."""

    def verify(answer: object) -> Attempt:
        kernel, array = learners_kernel(answer), spec(length, dtype)
        require_arguments(kernel, [array])
        if kernel.index_bits:
            reason = f"index_bits={kernel.index_bits} overrules the compiler, which then proves nothing"
            raise WrongAnswer(reason, "Leave index_bits out, and change the schedule.")
        if kernel.graph.outputs[0].static_shape != (length,):
            raise WrongAnswer("the result is not as long as the input", _KEEP_THE_PROGRAM)
        small = Schedule(_resized(kernel.graph, length, _SMALL)).apply(kernel.schedule.to_json())
        kept_passes = small.build("sim", kernel.variants.passes)
        require_result(kept_passes, formula, [spec(_SMALL, dtype)])
        return Attempt(kernel, [array])

    return verify


def _resized(graph: Graph, old: int, new: int) -> Graph:
    """The program with every constant `old` replaced by `new`."""

    @cache
    def change(part: Any) -> Any:
        return ir.const(new) if part is ir.const(old) else type(part)(*map(visit, part.fields()))

    def visit(part: Any) -> Any:
        if isinstance(part, tuple):
            return tuple(map(visit, part))
        return change(part) if isinstance(part, ir.Expr | ir.Buffer) else part

    tensors = tuple([Computed(*visit((tensor.buffer, tensor.axes, tensor.body))) for tensor in graph.tensors])
    return replace(graph, params=visit(graph.params), tensors=tensors, outputs=visit(graph.outputs))
