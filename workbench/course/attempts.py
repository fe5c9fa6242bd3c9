"""Verified answers, with the queries that requirements and hints make of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from workbench import cost_model, ir, sim
from workbench.memory_system import SECTOR
from workbench.runtime import ScheduledKernel
from workbench.schedule import LoopInfo
from workbench.schedule.state import State
from workbench.sim.launch import Site
from workbench.sim.ptx import PtxLaunch, PtxProgram
from workbench.sim.ptx.profiler import thread_totals, trace_ptx


class ProfiledAttempt:
    """What can be asked of any answer that has a profile."""

    @cached_property
    def profile(self) -> cost_model.Profile:
        raise NotImplementedError

    @property
    def block_size(self) -> int:
        return max(prod(launch.block) for launch in self.profile.launches)

    @property
    def global_accesses(self) -> list[cost_model.AccessCounts]:
        return [access for access in self.profile.accesses if access.scope == "global" and access.requests]

    @property
    def most_wasteful(self) -> cost_model.AccessCounts:
        return max(self.global_accesses, key=lambda access: access.sectors * SECTOR - access.bytes)


@dataclass(frozen=True)
class CudaAttempt(ProfiledAttempt):
    """A learner's CUDA whose result is right, as the launches that are counted."""

    launches: Sequence[tuple[PtxProgram, PtxLaunch]]
    source: str

    @cached_property
    def profile(self) -> cost_model.Profile:
        """Made without machine code, as no requirement counts registers."""
        return cost_model.profile_ptx(self.launches, source=self.source)

    @cached_property
    def _totals(self) -> list[dict[Any, Any]]:
        return [thread_totals(*launch) for launch in self.launches]

    def in_busiest_thread(self, key: Any) -> int:
        """The key is "barriers", or for bytes a scope and a kind, such as ("shared", "load")."""
        return max(int(np.max(totals.get(key, 0))) for totals in self._totals)

    def in_all_threads(self, key: Any) -> int:
        return sum(int(np.sum(totals.get(key, 0))) for totals in self._totals)

    def events(self, warp: int | None = None) -> Sequence[sim.Event]:
        """The accesses of the first block, or of one of its warps."""
        return trace_ptx(self.launches, warp=warp).events


@dataclass(frozen=True)
class Attempt(ProfiledAttempt):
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
