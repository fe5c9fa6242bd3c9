"""A decoded instruction: where its operands come from, what it does, and where its results go."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

from workbench.ptx import Instruction
from workbench.sim.lanes import Tracked, Value
from workbench.sim.ptx.values import Dtype
from workbench.sim.sanitizer.races import HarmlessReads


class Waits(Enum):
    """Whom an instruction waits for."""

    MEMBERS = "the lanes that its last operand names, at any instruction with the same opcode"
    WARP = "the whole warp, at this very instruction"
    WARPGROUP = "the four warps of the warpgroup, at this very instruction"
    BARRIER = "the threads of a barrier"


class Semantics(NamedTuple):
    """What an instruction does. It has `compute` if it is an operation, and otherwise `perform`.

    `perform(state, step, mask, *operands)` gets a GroupState and a Tracked for each source. It returns a
    Tracked for each result. A source in brackets gives its base alone, with no offset added.
    """

    operands: Sequence[Dtype | None]  # None takes a register as it is
    perform: Callable[..., Sequence[Tracked]] | None = None
    compute: Callable[..., Any] | None = None
    orders: bool = False  # whether it orders memory accesses other than as a block-wide barrier does


class InstructionUse(NamedTuple):
    """How a function uses an instruction, where that changes its meaning to the race detector."""

    has_users: bool = True  # whether anything reads its results
    steers: bool = False  # whether a branch depends on them
    polls: bool = False  # whether a loop, perhaps a caller's, may repeat it until they change
    is_tested: bool = False  # whether a comparison may take them, here, in another thread or in a caller
    feeds_cas: bool = False  # whether a compare-and-swap takes them as the value that it expects
    starts_butterfly: bool = False  # whether it is an `fma` that adds its own product from another lane
    kept_bits: int | None = None  # for an `or` that sets a bit-field: which source has the word's other bits
    has_observers: bool = True  # whether the kernel may use the value of any atomic or volatile read


@dataclass(eq=False, slots=True)
class PtxStep:
    """An instruction, ready to run."""

    instruction: Instruction
    site: int
    semantics: Semantics
    constants: list[Value]  # an entry for each source, which is None where a register gives the value
    registers: list[tuple[int, str, Dtype | None]]  # (position among the sources, name, dtype)
    adjustments: list[tuple[int, Callable[[Value], Value]]]  # negations, and offsets added to names
    results: list[str]
    dying: list[str]  # the registers that nothing reads after it
    waits: Waits | None = None
    kept_bits: int | None = None  # as in `InstructionUse`
    divides: bool = False  # whether it is an integer division or remainder
    decides_loop: bool = False  # whether it is a comparison on which a loop's end depends
    allows_exits: Callable[[], bool] = lambda: False  # for one that waits: whether threads may end without it
    harmless_reads: Callable[[], HarmlessReads] | None = None  # for a store
    watch: Callable[..., None] | None = None  # `watch(state, mask)` checks its use of a wgmma's registers
