"""A mutable wrapper through which a template applies schedule steps. It generates the new loops' names."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

from workbench.ir import Var
from workbench.schedule import BaseSchedule
from workbench.schedule.loop_nest import loop_names
from workbench.schedule.steps import Step
from workbench.targets import Target

AnySchedule = TypeVar("AnySchedule", bound=BaseSchedule)


class AskKnob(Protocol):
    """The `knob` argument of a search space: it returns the choice that the tuner wants to try."""

    def __call__(self, name: str, choices: Sequence[Any], default: Any = None) -> Any: ...


def ceil_pow2(count: float) -> int:
    """The least power of two that is not below `count`."""
    return 1 << (max(math.ceil(count), 1) - 1).bit_length()


def powers_of_two(low: int, high: int) -> list[int]:
    """The powers of two from `low` to `high` inclusive, or `[high]` if there are none."""
    return [1 << bit for bit in range(high.bit_length()) if low <= 1 << bit] or [high]


def make_step(primitive: str, *args: Any, **options: Any) -> Step:
    return Step(primitive, args, tuple(options.items()))


def split_step(loop: str, factor: int, inner: str) -> Step:
    """A split that leaves the loop's name to the outer loop, so that later steps still find it."""
    return make_step("split", loop, factor, into=(loop.rpartition(".")[2], inner))


@dataclass
class ScheduleBuilder(Generic[AnySchedule]):
    """Holds the schedule so far. Loops are passed and returned by their full names, such as "Y.i"."""

    schedule: AnySchedule
    target: Target
    may_stage: bool  # whether tensors may be staged in shared memory or registers
    knob: AskKnob
    prefix: str  # of the knobs' names
    recomputed: Collection[str] = ()  # the operands that are computed as their tiles are filled
    notes: list[str] = field(default_factory=list)

    def note(self, text: str) -> None:
        """Say what was chosen and why, in a sentence for `Schedule.notes`."""
        self.notes.append(text)

    def without_knobs(self) -> "ScheduleBuilder[AnySchedule]":
        """A view of this builder whose templates take their defaults, for minor launches."""
        return _WithDefaults(self)  # type: ignore[return-value]

    def stage_operand(self, tensor: str, at: str, **options: Any) -> None:
        """Give a contraction's operand a tile in shared memory."""
        if tensor in self.recomputed and tensor in self.schedule.state.nests:
            self.take("inline", tensor)
        self.take("stage", tensor, "shared", at=at, **options)

    def choose(self, name: str, choices: Sequence[Any], default: Any) -> Any:
        """Ask for a knob's value, unless there is only one choice. The default is added to the choices."""
        offered = sorted({*choices, default})
        return default if len(offered) == 1 else self.knob(self.prefix + name, offered, default)

    def take(self, primitive: str, *args: Any, **options: Any) -> None:
        self.schedule = make_step(primitive, *args, **options).take(self.schedule)

    def loops(self, tensor: str, axes: Sequence[Var]) -> list[str]:
        """The names that the loops over these axes had before the template's first step."""
        names = {axis: loop.name for axis, loop in self.schedule.state.nests[tensor].roots}
        return [f"{tensor}.{names.get(axis, axis.name)}" for axis in axes]

    def _fresh(self, beside: str, wanted: str) -> tuple[str, str]:
        """An unused label for a new loop of the same tensor as `beside`, and that loop's full name."""
        tensor = beside.rpartition(".")[0]
        [label] = loop_names([wanted], self.schedule.state.nests[tensor].loops)
        return label, f"{tensor}.{label}"

    def split(self, loop: str, factor: int, inner: str) -> str:
        """Split off an inner loop of `factor` iterations, and return its name."""
        label, name = self._fresh(loop, inner)
        self.schedule = split_step(loop, factor, label).take(self.schedule)
        return name

    def split_as(self, loop: str, factor: int, inner: str, role: str) -> list[str]:
        """Split off a loop, and "vectorize" it, "unroll" it or bind it to `role`. A factor of 1 gives []."""
        if factor == 1:
            return []
        name = self.split(loop, factor, inner)
        self.take(*((role, name) if role in ("vectorize", "unroll") else ("bind", name, role)))
        return [name]

    def fuse(self, loops: Sequence[str], into: str) -> str:
        if len(loops) == 1:
            return loops[0]
        label, name = self._fresh(loops[0], into)
        self.take("fuse", *loops, into=label)
        return name

    def raster(self, rows: str, columns: str, band: int, into: str) -> str:
        label, name = self._fresh(rows, into)
        self.take("raster", rows, columns, band, into=label)
        return name

    def persistent(self, loop: str, blocks: int, block: str) -> None:
        """Have so many blocks take turns at a loop, which keeps its name for the waves."""
        self.take("persistent", loop, blocks, into=(loop.rpartition(".")[2], self._fresh(loop, block)[0]))

    def reorder(self, *loops: str) -> None:
        tensor = loops[0].rpartition(".")[0] if loops else ""
        nests = self.schedule.state.nests
        if loops and tuple(f"{tensor}.{loop.name}" for loop in nests[tensor].loops) != loops:
            self.take("reorder", *loops)

    def grid(self, outer: Sequence[str], inner: Sequence[str]) -> str:
        """Put `outer` around `inner`, fuse it, and bind it to blockIdx.x, which has the largest limit."""
        self.reorder(*outer, *inner)
        block = self.fuse(outer, "block")
        self.take("bind", block, "blockIdx.x")
        return block


class _WithDefaults(ScheduleBuilder[Any]):
    def __init__(self, builder: ScheduleBuilder[Any]) -> None:
        self.__dict__ = builder.__dict__

    def choose(self, name: str, choices: Sequence[Any], default: Any) -> Any:
        return default
