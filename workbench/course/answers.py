"""Running an answer, to see whether its result is right."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from workbench import sim
from workbench.api import Program
from workbench.errors import ArgumentError
from workbench.runtime import Kernel
from workbench.schedule import Plan


def kernel_of(answer: object, args: tuple[Any, ...]) -> Kernel:
    """A program stands for its default schedule."""
    match answer:
        case Kernel():
            return answer.on("sim")
        case Plan():
            return Kernel(answer, "sim")
        case Program():
            return answer.kernel(*args, target="sim")
    raise ArgumentError("check", "the answer", "it is not a program, a schedule or a kernel")


def computes(formula: Callable[..., Any], *args: Any) -> Callable[[object], sim.Profile]:
    """The answer must agree with a NumPy function. Specs in `args` are filled with seeded random values."""

    def NumPy(*values: Any) -> Any:  # a failed comparison names this function
        return formula(*values)

    def verify(answer: object) -> sim.Profile:
        kernel = kernel_of(answer, args)
        kernel.check(*args, against=NumPy)
        return kernel.predict(*args)

    return verify
