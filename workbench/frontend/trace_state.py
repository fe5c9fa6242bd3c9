"""What a running trace has recorded."""

import re
from collections.abc import Hashable
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from workbench.errors import ProgramError
from workbench.frontend.graph import Computed, Precondition
from workbench.frontend.promotion.typed_expr import Typed
from workbench.frontend.source_lines import SourceLine
from workbench.frontend.variable_names import VariableNames
from workbench.ir import Buffer, Element, Var

MAX_TENSORS = 2_000
_DEFAULT_LOOPS = "ijlmnopq"  # k is left for reductions
_PROVISIONAL = re.compile(r"(<\w+) #\d+>")
_serials = count()


class Origin(NamedTuple):
    """How a whole-array operation made a tensor. The end of the trace folds and names it by this."""

    hint: str  # the last part of its name if no variable holds it, as in `X_max`
    is_view: bool  # it does no arithmetic on data, so its readers may as well read what it reads
    loops: tuple[str, ...] | None  # names for its loops, in place of the default ones


@dataclass
class TraceState:
    """What the running trace has recorded so far."""

    names: set[str]  # those that are taken
    known: set[Buffer | Var]  # the parameters, sizes and tensors that belong to this trace
    variables: VariableNames
    tensors: list[Computed] = field(default_factory=list)
    origins: dict[Buffer, Origin] = field(default_factory=dict)  # of the tensors not made by wb.compute
    by_definition: dict[Hashable, Buffer] = field(default_factory=dict)  # the same, to find repeated ones
    depth: int = 0  # whole-array definitions that have begun and not ended
    read_lines: dict[Element, SourceLine] = field(default_factory=dict)
    preconditions: dict[Buffer | None, list[Precondition]] = field(default_factory=dict)  # None for sizes
    bounds: dict[Var, tuple[Typed, Typed]] = field(default_factory=dict)  # of each wb.axis that is not plain
    loops: int = 0  # calls of wb.iterate so far

    def require_known(self, used: Buffer | Var) -> None:
        if used not in self.known:
            reason = "it belongs to another trace, or to no argument of this program"
            raise ProgramError("use", repr(used.name), reason, "pass it as an argument")

    def record(self, tensor: Computed, preconditions: list[Precondition]) -> None:
        self.tensors.append(tensor)
        self.known.add(tensor.buffer)
        self.preconditions[tensor.buffer] = preconditions


CURRENT_TRACE: ContextVar[TraceState] = ContextVar("current_trace")


def current_trace(caller: str) -> TraceState:
    if (state := CURRENT_TRACE.get(None)) is None:
        fix = "call it inside a @wb.program"
        raise ProgramError("call", f"{caller} here", "no program is being traced", fix)
    return state


def provisional_name(hint: str) -> str:
    """A name for a tensor until the trace ends. No other has it, even one kept from another trace."""
    return f"<{hint} #{next(_serials):012}>"


def readable(text: str) -> str:
    """A message without the serial numbers of provisional names."""
    return _PROVISIONAL.sub(r"\1>", text)


def limit_tensors(total: int) -> None:
    if total > MAX_TENSORS:
        reason = f"a program may have {MAX_TENSORS} tensors"
        raise ProgramError("define", "one more tensor", reason, "split it into several programs")


def default_loops(rank: int) -> list[str]:
    return [*_DEFAULT_LOOPS, *(f"i{n}" for n in range(len(_DEFAULT_LOOPS), rank))][:rank]
