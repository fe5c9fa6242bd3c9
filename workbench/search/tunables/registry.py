"""The kinds of object that `tune` and `explore` take."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from workbench.errors import ArgumentError
from workbench.search.tunables import code, program
from workbench.search.tunables.tunable import Tunable

TUNABLES: dict[type, Callable[..., Tunable]] = {
    program.Program: program.TunableProgram,
    code.IRCode: code.TunableCode,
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
    fix = (
        "pass a function that is decorated with @wb.program, or code from wb.from_ir, and then its arguments"
    )
    raise ArgumentError(step, f"a {type(subject).__name__}", "it is not a program", fix)
