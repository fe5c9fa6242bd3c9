"""The kinds of object that `tune` and `explore` take."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from workbench.errors import ArgumentError
from workbench.runtime import Kernel
from workbench.search.tunables import code, program
from workbench.search.tunables.tunable import Tunable

TUNABLES: dict[type, Callable[..., Tunable]] = {
    program.Program: program.TunableProgram,
    code.IRCode: code.TunableCode,
    code.HandwrittenCode: code.TunableCode,
}


def tunable_for(
    step: str, subject: Any, args: Sequence[Any], named: Mapping[str, Any], space: Any
) -> Tunable:
    """Wrap a user's object, arguments and space in a Tunable. `step` is the verb for error messages."""
    for kind, implementation in TUNABLES.items():
        if isinstance(subject, kind):
            return implementation(
                subject, args, named, None if isinstance(space, str) and space == "auto" else space
            )
    if isinstance(subject, Kernel):
        reason = "it is built already, so nothing is left to choose"
        fix = "pass the program, or the code from wb.from_cuda, that it was built from, with a `space`"
        raise ArgumentError(step, f"the kernel {subject.name}", reason, fix)
    fix = "pass a function that is decorated with @wb.program, or code from wb.from_cuda, from_ptx or from_ir"
    raise ArgumentError(step, f"a {type(subject).__name__}", "it is not a program", fix)
