"""Paths: threads that are at the same place in the code, with their registers.

Each path has its own registers, so an instruction needs no mask. Where a branch splits a path, both sides
keep the same arrays. Where two paths meet, only the live registers that differ are merged.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import reduce

import numpy as np

from workbench.ptx.syntax import SINK
from workbench.sim.lanes import Mask, Tracked, Value, either
from workbench.sim.ptx.steps import PtxStep
from workbench.sim.ptx.values import ADDRESS, lanes, reinterpreted, selected

CLEAN = lanes(0, ADDRESS)  # the poison of a value that has none
Position = tuple[int, ...]  # the number of the block that made each open call, and then the current block's


@dataclass(slots=True)
class RegisterFile:
    """The registers of one call of a function. `poison` has entries only for those that may be undefined."""

    values: dict[str, Value]
    poison: dict[str, Value] = field(default_factory=dict)

    def copy(self) -> "RegisterFile":
        return RegisterFile(self.values.copy(), self.poison.copy())

    def sources(self, step: PtxStep) -> list[Value]:
        """The values of a step's source operands."""
        operands, values = step.constants.copy(), self.values
        for position, name, dtype in step.registers:
            value = values[name]
            operands[position] = (
                value if value.dtype is dtype or dtype is None else reinterpreted(value, dtype)
            )
        for position, adjust in step.adjustments:
            operands[position] = adjust(operands[position])
        return operands

    def tracked_sources(self, step: PtxStep) -> list[Tracked]:
        poison = {position: self.poison.get(name) for position, name, _ in step.registers}
        return [Tracked(value, poison.get(position)) for position, value in enumerate(self.sources(step))]

    def assign(self, names: Iterable[str], results: Sequence[Tracked], mask: Mask = True) -> None:
        """Set registers for the threads in `mask`."""
        for name, (value, poison) in zip(names, results):
            if name == SINK:
                continue
            self.values[name] = value if mask is True else selected(mask, value, self.values[name])
            if mask is not True and (poison is not None or name in self.poison):
                poison = np.where(mask, CLEAN if poison is None else poison, self.poison.get(name, CLEAN))
            if poison is None or not poison.any():
                self.poison.pop(name, None)
            else:
                self.poison[name] = poison

    def merged(self, mask: Mask, other: "RegisterFile", live: Iterable[str]) -> "RegisterFile":
        """These registers for the threads in `mask`, and the other's for the rest."""
        if self is other:
            return self
        values = {name: selected(mask, self.values[name], other.values[name]) for name in live}
        poisoned = values.keys() & (self.poison.keys() | other.poison.keys())
        poison = {n: selected(mask, self.poison.get(n, CLEAN), other.poison.get(n, CLEAN)) for n in poisoned}
        return RegisterFile(values, poison)


@dataclass(slots=True, eq=False)
class ThreadPath:
    """Threads at one position. `callers` has the registers of each open call, which paths may share."""

    position: Position
    mask: Mask
    registers: RegisterFile
    callers: tuple[RegisterFile, ...] = ()

    def part(self, mask: Mask) -> "ThreadPath":
        """A path for some of these threads."""
        return ThreadPath(self.position, mask, self.registers.copy(), self.callers)

    def absorb(self, other: "ThreadPath", live: Sequence[Iterable[str]]) -> None:
        """Take in another path at the same position. `live` has the registers that each call still needs."""
        files = zip((*self.callers, self.registers), (*other.callers, other.registers), live)
        *callers, self.registers = (own.merged(self.mask, theirs, names) for own, theirs, names in files)
        self.callers, self.mask = tuple(callers), either(self.mask, other.mask)


def result_poison(step: PtxStep, operands: Sequence[Tracked]) -> Value | None:
    """The poison of an operation's results. An operand that cannot affect them does not poison them."""
    if all(operand.poison is None for operand in operands):
        return None
    name, values = step.instruction.name, [operand.value for operand in operands]
    poison = [CLEAN if operand.poison is None else operand.poison for operand in operands]
    if step.kept_bits is not None:  # as in packing, the word's other fields may still be unset
        return poison[1 - step.kept_bits]
    if name == "selp":
        return np.maximum(np.where(values[2], poison[0], poison[1]), poison[2])
    if name == "and" or (name == "or" and values[0].dtype == bool):  # as in `i < n && tile[i] > 0`
        decides = [(value == (name == "or")) & (own == 0) for value, own in zip(values, poison)]
        return np.where(decides[0] | decides[1], 0, np.maximum(*poison))
    if name in ("mov", "prmt", "bfi") or (step.instruction.opcode.startswith("cvt") and len(poison) > 1):
        parts = [own for own, constant in zip(poison, step.constants) if constant is None]
        return reduce(np.minimum, parts)  # packing: as in memory, poisoned only if every part is
    return reduce(np.maximum, poison)
