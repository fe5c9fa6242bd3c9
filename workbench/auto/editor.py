"""Taking schedule steps on one tensor without minding what its loops are called."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Generic, Protocol, TypeVar

from workbench.ir import Var
from workbench.schedule import Plan
from workbench.schedule.loop_nest import loop_names


class Knob(Protocol):
    def __call__(self, name: str, choices: Sequence[Any], default: Any = None) -> Any: ...


AnyPlan = TypeVar("AnyPlan", bound=Plan)


class Editor(Generic[AnyPlan]):
    """Holds the schedule so far. Loops are passed around by their full names, such as "Y.i"."""

    def __init__(self, plan: AnyPlan, knob: Knob, prefix: str) -> None:
        self.plan, self._knob, self._prefix = plan, knob, prefix

    def choose(self, name: str, choices: Sequence[Any], default: Any) -> Any:
        """A knob, unless there is nothing to choose. The default is always among the choices."""
        offered = sorted({*choices, default})
        return default if len(offered) == 1 else self._knob(self._prefix + name, offered, default)

    def take(self, primitive: str, *args: Any, **options: Any) -> None:
        step: Callable[..., AnyPlan] = getattr(self.plan, primitive)
        self.plan = step(*args, **options)

    def loops(self, tensor: str, axes: Sequence[Var]) -> list[str]:
        """The loops that the axes began as."""
        names = {axis: loop.name for axis, loop in self.plan.state.nests[tensor].roots}
        return [f"{tensor}.{names[axis]}" for axis in axes]

    def _fresh(self, tensor: str, wanted: str) -> str:
        nest = self.plan.state.nests[tensor]
        return loop_names([wanted], nest.loops)[0]

    def peel(self, loop: str, factor: int, inner: str) -> str:
        """Split off an inner loop and give its name. The outer one keeps the old name."""
        tensor, _, name = loop.rpartition(".")
        inner = self._fresh(tensor, inner)
        self.take("split", loop, factor, into=(name, inner))
        return f"{tensor}.{inner}"

    def maybe_peel(self, loop: str, factor: int, inner: str, role: str) -> list[str]:
        """Peel a loop unless it would run once, and "vectorize" it, "unroll" it, or bind it to an axis."""
        if factor == 1:
            return []
        peeled = self.peel(loop, factor, inner)
        self.take(*((role, peeled) if role in ("vectorize", "unroll") else ("bind", peeled, role)))
        return [peeled]

    def fuse(self, loops: Sequence[str], name: str) -> str:
        if len(loops) == 1:
            return loops[0]
        tensor = loops[0].rpartition(".")[0]
        name = self._fresh(tensor, name)
        self.take("fuse", *loops, into=name)
        return f"{tensor}.{name}"

    def reorder(self, *loops: str) -> None:
        tensor = loops[0].rpartition(".")[0] if loops else ""
        if loops and tuple(f"{tensor}.{loop.name}" for loop in self.plan.state.nests[tensor].loops) != loops:
            self.take("reorder", *loops)

    def grid(self, outer: Sequence[str], inner: Sequence[str]) -> str:
        """Put `outer` around `inner` and bind it, fused, to blockIdx.x: the one axis with no small limit."""
        self.reorder(*outer, *inner)
        block = self.fuse(outer, "block")
        self.take("bind", block, "blockIdx.x")
        return block
