"""Hints that several exercises on CUDA share: for faults and compile errors, and for counts over budget."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod

from workbench.course.attempts import CudaAttempt
from workbench.course.hints import stride_between_threads
from workbench.course.marking import Hint
from workbench.cuda.handwritten import CompileError
from workbench.errors import Error
from workbench.runtime import HandwrittenKernel
from workbench.sim import Fault

WRONG_RESULT = "wrong result"  # beside the kinds of fault
ROUND_UP = "The grid needs a whole number of blocks, rounded up: math.ceil(size / what one block takes)."

_C_RULES = {  # by words in the compiler's message
    'expected a ";"': "Each statement ends with a semicolon. Look at that line, and at the one before it.",
    'expected a "}"': "Each { needs its }. Indentation means nothing in C.",
    'expected a "("': "The condition of an `if`, and the head of a `for`, go in round brackets.",
    "preprocessing directive": "A comment in C starts with //, not with #.",
    "is undefined": (
        "Check the spelling. A new variable needs its type, as in `int i = 0;`, and lasts only until the "
        "closing } around it."
    ),
    "modifiable lvalue": "That cannot be assigned to. A const array is only for reading, and == compares.",
    "pointer-to-object": "An array that is a parameter takes one index. Write A[row * cols + col].",
    "must have integral": "An index must be a whole number, so declare it as an int.",
}


def mend_the_c(error: CompileError) -> str:
    """The hint for a compile error, for someone who knows Python and not C."""
    rules = (rule for words, rule in _C_RULES.items() if words in error.reason)
    return error.fix or next(rules, "Mend that line, or the one before it, and run the CUDA cell again.")


@dataclass(frozen=True)
class FailedRun:
    """A run that met a fault or gave a wrong result. A hint for it may be "", to leave it to the next."""

    error: Error
    kernel: HandwrittenKernel
    sizes: tuple[int, ...]
    is_first: bool  # if not, the kernel was right on a size that fills whole blocks

    @property
    def fault(self) -> Fault:
        assert isinstance(self.error, Fault)
        return self.error

    @property
    def is_in_shared_memory(self) -> bool:
        return self.fault.scope == "shared"

    @property
    def threads(self) -> int:
        return prod(self.kernel.grid) * prod(self.kernel.block)


def _race(run: FailedRun) -> str:
    fault = run.fault
    if not run.is_in_shared_memory or fault.line is None or fault.other_line is None:
        return ""
    if fault.other_line < fault.line:
        return (
            f"A thread can reach line {fault.line} before another has done line {fault.other_line}. "
            "Put __syncthreads() between the two, where the whole block reaches it."
        )
    if fault.other_line > fault.line:
        return (
            f"A fast thread goes round the loop to line {fault.line}, while a slow one is still on line "
            f"{fault.other_line}. Where would a barrier stop that?"
        )
    return (
        f"Two threads meet on line {fault.line}. If one is a round ahead of the other, end each round with a "
        "barrier. If not, check that each writes a cell of its own."
    )


def _uninitialized(run: FailedRun) -> str:
    if run.fault.scope == "local":
        return "Each thread has its own copy of that array. Declare it __shared__, or fill all that is read."
    if not run.is_in_shared_memory:
        return "A variable starts with no value in C. Give it one where you declare it."
    return (
        "Shared memory starts with no values. Every cell that is read must have been filled by some thread."
    )


COMMON_HINTS: Mapping[str, Hint[FailedRun]] = {
    "race": _race,
    "uninitialized": _uninitialized,
    "out of bounds": lambda run: (
        "Check the index, and that the array is declared large enough for the block."
        if run.is_in_shared_memory and "dynamic" not in run.fault.reason
        else ""
    ),
    WRONG_RESULT: lambda run: (
        "Work out that element by hand, and compare it with what its thread does."
        if run.is_first
        else "It was right on a size that fills whole blocks. Does the code assume a size, or an even one?"
    ),
}


def coalesce(attempt: CudaAttempt, cure: str) -> str:
    """The hint for too many sectors. It names the most wasteful access, and ends with `cure`."""
    worst = attempt.most_wasteful
    if worst.efficiency > 0.9:
        return "The accesses are coalesced, but there are too many. Read and write each element only once."
    on_the_line = (event for event in attempt.events(warp=0) if event.line == worst.line)
    if (gap := stride_between_threads(on_the_line, worst.buffer)) > worst.bytes_per_thread:
        return f"On line {worst.line}, neighbouring threads touch {worst.buffer} {gap:,} bytes apart. {cure}"
    return (
        f"On line {worst.line}, a warp uses only {worst.efficiency:.0%} of the bytes of {worst.buffer} that "
        "it moves. Give a block a multiple of 32 threads along x, and let them take neighbouring elements."
    )


def conflicts(attempt: CudaAttempt, cure: str) -> str:
    """The hint for bank conflicts. It names the access with the most, and ends with `cure`."""
    worst = max(attempt.profile.accesses, key=lambda access: access.conflicts)
    return f"On line {worst.line}, a warp wants several words of {worst.buffer} from one bank. {cure}"
