"""`Attempt`: a verified answer, with the queries that requirements and hints make of it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

from workbench import cost_model, ir
from workbench.runtime import ScheduledKernel
from workbench.schedule import LoopInfo
from workbench.schedule.state import State
from workbench.sim.launch import Site


@dataclass(frozen=True)
class Attempt:
    """A learner's kernel whose result is right, with the arguments that it is profiled on."""

    kernel: ScheduledKernel
    args: Sequence[Any]

    @cached_property
    def profile(self) -> cost_model.Profile:
        return self.kernel.predict(*self.args)

    @property
    def state(self) -> State:
        return self.kernel.schedule.state

    @property
    def sites(self) -> Iterator[Site]:
        return (site for launch in self.profile.launches for site in launch.sample.launch.sites)

    @property
    def block_size(self) -> int:
        return max(prod(launch.block) for launch in self.profile.launches)

    @property
    def global_accesses(self) -> list[cost_model.AccessCounts]:
        return [access for access in self.profile.accesses if access.scope == "global" and access.requests]

    def took(self, step: str) -> bool:
        """Whether the schedule has a step of this name."""
        return any(taken.name == step for taken in self.kernel.schedule.steps)

    def loops(self, tensor: str | None = None) -> list[LoopInfo]:
        """A tensor's loops, outermost first. By default they are the output's."""
        name = tensor or self.kernel.graph.outputs[0].name
        return [loop for loop in self.kernel.schedule.loops if loop.tensor == name]

    def bound_to(self, axis: str, tensor: str | None = None) -> LoopInfo | None:
        return next((loop for loop in self.loops(tensor) if loop.axis == axis), None)

    def serial_loops(self, tensor: str | None = None) -> list[LoopInfo]:
        """The loops that each thread runs by itself: neither bound nor vectorized."""
        unbound = (loop for loop in self.loops(tensor) if not loop.axis and loop.extent != 1)
        return [loop for loop in unbound if loop.kind is not ir.LoopKind.VECTORIZED]

    @property
    def vector(self) -> LoopInfo | None:
        return next((loop for loop in self.loops() if loop.kind is ir.LoopKind.VECTORIZED), None)

    def staged(self, scope: str) -> dict[str, ir.Layout]:
        """The layout of each tensor that is staged in "shared" or "local" memory."""
        return {stage.tensor: stage.layout for stage in self.state.stagings if stage.scope == scope}
