"""`CudaTask`: the verifier for a learner's own CUDA, which runs it on several sizes against NumPy."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np

from workbench.api import HandwrittenCode, Program
from workbench.course.attempts import CudaAttempt
from workbench.course.cuda_hints import COMMON_HINTS, ROUND_UP, WRONG_RESULT, FailedRun, mend_the_c
from workbench.course.marking import Hint, WrongAnswer, hint_for
from workbench.course.verifiers import own_mistakes, wrong_kind
from workbench.cuda.handwritten import CompileError
from workbench.errors import ArgumentError, Error, KernelError
from workbench.runtime import HandwrittenKernel, Kernel
from workbench.runtime.binding import bind
from workbench.sim import Fault
from workbench.wording import counted

Sizes = tuple[int, ...]
Arrays = Sequence[np.ndarray]

_MOST_THREADS = 2**19  # in a launch. No task has a tenth as many elements.
_MOST_FOR_A_THREAD = 256  # elements. No budget allows as many, and a long loop is slow to simulate.


def exact_numbers(*shape: int, dtype: Any = np.float32, high: int = 10_000) -> np.ndarray:
    """Seeded inputs, whose sums are exact in any order, so that results need no tolerance.

    Floats are quarters, so that an answer which keeps one in an `int` goes wrong.
    """
    numbers = np.random.default_rng(shape).integers(1, high, shape).astype(dtype)
    return numbers / 4 if numbers.dtype.kind == "f" else numbers


def blank(*shape: int, dtype: Any = np.float32) -> np.ndarray:
    """An output, filled with a number that is no task's result."""
    return np.full(shape, -123456, dtype)


@dataclass(frozen=True)
class CudaTask:
    """What a kernel must compute. Its parameters are arrays, and then the sizes."""

    parameters: str  # in C, for hints
    arrays: Callable[..., Arrays]  # of the sizes, under the names that the lesson gives them
    formula: Callable[..., None]  # takes the arrays, and writes what the kernel should
    sizes: Sequence[Sizes]  # the first fills whole blocks, and the last is counted
    hints: Mapping[str, Hint[FailedRun]] = field(default_factory=dict)  # by kind of fault, or WRONG_RESULT

    @property
    def size_names(self) -> list[str]:
        return list(inspect.signature(self.arrays).parameters)

    def __call__(self, answer: Any) -> CudaAttempt:
        """Verify a function of the sizes that gives a built kernel, or a list of them to run in order."""
        head = f"launch({', '.join(self.size_names)})"
        if not callable(answer) or isinstance(answer, HandwrittenCode | Kernel | Program):
            hint = f"Hand in the function {head}, without calling it. It builds your kernel for any size."
            raise wrong_kind(answer, "a function", hint)
        for sizes in self.sizes:
            with own_mistakes(f"your {head}"):
                try:
                    built = answer(*sizes)
                except Error as error:
                    raise self.explain_refusal(error, sizes) from None
            attempt = self.verify(_kernels_in(built, head), sizes)
        return attempt

    def explain_refusal(self, error: Error, sizes: Sizes, knobs: str = "") -> Error:
        """The error for a learner, from that of `build`."""
        if isinstance(error, CompileError):
            return WrongAnswer(f"it does not compile: {error.reason}", mend_the_c(error), error.where)
        if error.step == "launch":
            hint = ROUND_UP if "grid" in error.culprit else error.fix
            reason = f"{self._case(sizes, knobs)}, it cannot launch {error.culprit}: {error.reason}"
            return WrongAnswer(reason, hint)
        return error

    def verify(self, kernels: Sequence[HandwrittenKernel], sizes: Sizes, knobs: str = "") -> CudaAttempt:
        """Run the kernels in order, with every check on. `knobs` names a configuration, for messages."""
        kernels, case = [kernel.on("sim") for kernel in kernels], self._case(sizes, knobs)
        arrays, expected = self.arrays(*sizes), self.arrays(*sizes)
        _require_sensible_grid(kernels, arrays[0].size, case)
        self.formula(*expected)
        args, launches = (*arrays, *sizes), list[Any]()

        def NumPy(*copies: Any) -> None:  # a failed comparison names this function
            for copy, result in zip(copies, expected):
                copy[...] = result

        for position, kernel in enumerate(kernels, 1):
            try:
                launches += kernel.ptx_launches(bind(kernel.signature, args))
            except ArgumentError as error:
                hint = f"Keep the parameters' types and order: ({self.parameters})."
                raise WrongAnswer(f"it cannot take the exercise's arguments: {error.reason}", hint) from None
            try:
                if position < len(kernels):
                    kernel.simulate(*args)
                else:
                    kernel.check(*args, against=NumPy, rtol=0, atol=0)
            except (KernelError, ArgumentError) as error:
                cause = _left_by_earlier_launch(error, kernel, self.arrays(*sizes), arrays, expected) or error
                raise self._explain_failure(cause, kernel, sizes, case) from None
        return CudaAttempt(launches, kernels[0].source)

    def _explain_failure(self, error: Error, kernel: HandwrittenKernel, sizes: Sizes, case: str) -> Error:
        if isinstance(error, Fault):
            kind, reason = error.kind, error.reason
        elif error.step in ("verify", "compare with"):
            kind, reason = WRONG_RESULT, f"the result is wrong: {error.reason}"
        else:
            return error
        failure = FailedRun(error, kernel, sizes, is_first=sizes == self.sizes[0])
        tables = {WRONG_RESULT: _lost_fractions}, self.hints, COMMON_HINTS
        candidates = (hint_for(hints[kind], failure) for hints in tables if kind in hints)
        return WrongAnswer(f"{case}: {reason}", next(filter(None, candidates), error.fix), error.where)

    def _case(self, sizes: Sizes, knobs: str) -> str:
        values = [f"{name} = {size:,}" for name, size in zip(self.size_names, sizes)]
        return f"with {', '.join(filter(None, [knobs, *values]))}"


def _left_by_earlier_launch(
    error: Error, last: HandwrittenKernel, start: Arrays, found: Arrays, expected: Arrays
) -> Error | None:
    """The last launch's check calls an element never written, even if an earlier one wrote it wrongly."""
    if not isinstance(error, Fault) or error.kind != "never written" or error.element is None:
        return None
    position, at = [param.name for param in last.signature.params].index(error.buffer), error.element
    if (value := found[position][at]) == start[position][at]:
        return None
    place = f"{error.buffer}[{', '.join(map(str, at))}]"
    return KernelError("verify", last.name, f"{place} is {value} against {expected[position][at]} from NumPy")


def _lost_fractions(run: FailedRun) -> str:
    if not re.search(r"cvt\.rzi\.[su]\d+\.f32", run.kernel.entry.ptx):
        return ""
    return "Somewhere a float becomes an integer, and loses its fraction. Does an int hold an element?"


def _require_sensible_grid(kernels: Sequence[HandwrittenKernel], elements: int, case: str) -> None:
    threads = max(prod(kernel.grid) * prod(kernel.block) for kernel in kernels)
    launch = f"{case}, it launches {counted(threads, 'thread')} for {counted(elements, 'element')}"
    if threads > _MOST_THREADS:
        hint = "`grid` counts blocks, not threads. Divide by what one block takes, and round up."
        raise WrongAnswer(f"{launch}, which is far too many", hint)
    if elements > _MOST_FOR_A_THREAD * threads:
        hint = "A GPU is fast only with many threads at work. Launch more, and give each its own share."
        raise WrongAnswer(f"{launch}, which is far too few", hint)


def _kernels_in(built: Any, head: str) -> Sequence[HandwrittenKernel]:
    kernels = built if isinstance(built, list | tuple) else [built]
    if not kernels or not all(isinstance(kernel, HandwrittenKernel) for kernel in kernels):
        reason = (
            f"{head} should return a kernel of your CUDA, and its result's type is {type(built).__name__}"
        )
        raise WrongAnswer(reason, "End the function with `return`, and your code's .build(grid, block).")
    return kernels
