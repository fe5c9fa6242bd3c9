"""A kernel's profile on one call, with the means to profile other schedules in the same way."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from workbench import cost_model, cuda
from workbench.advice import Adviser
from workbench.errors import ScheduleError, SetupError
from workbench.passes import insert_barriers
from workbench.runtime.signature import Call
from workbench.runtime.simulation import steering_values
from workbench.runtime.variants import misaligned_in
from workbench.schedule import Plan

if TYPE_CHECKING:
    from workbench.runtime.kernel import Kernel


def profile(
    kernel: Kernel, call: Call, compiled: bool, measured_ms: float | None = None
) -> cost_model.Profile:
    """If `compiled`, it has the compiler's count of registers, provided that NVRTC is installed."""
    values = steering_values(kernel.variants, call)
    profiler = _Profiler(kernel, call.sizes, values, misaligned_in(call) | kernel.misaligned)
    adviser = Adviser(kernel.schedule, profiler.of_schedule, compiled)
    return profiler.of_kernel(kernel, profiler.misaligned, compiled, measured_ms=measured_ms, adviser=adviser)


@dataclass(frozen=True)
class _Profiler:
    kernel: Kernel
    sizes: Mapping[str, int]
    values: Mapping[str, Any]
    misaligned: frozenset[str]

    def of_kernel(
        self, kernel: Kernel, misaligned: frozenset[str], compiled: bool, **known: Any
    ) -> cost_model.Profile:
        variant = kernel.variants.select_by_name(self.sizes, misaligned)
        if compiled:
            with suppress(SetupError):
                result = cuda.compile_source(variant.source.text, kernel.target.arch)
                known |= {"registers": result.registers, "spill_bytes": result.spill_bytes}
        return cost_model.profile(variant.functions, self.values, graph=kernel.graph, **known)

    def of_schedule(
        self, schedule: Plan, *, aligned: bool = False, compiled: bool = False
    ) -> cost_model.Profile:
        own, passes = self.kernel, self.kernel.variants.passes
        kernel = type(own)(schedule, own.target, passes, own.index_bits)
        found = self.of_kernel(kernel, frozenset() if aligned else self.misaligned, compiled)
        if found.shared_bytes and insert_barriers not in passes and schedule is not own.schedule:
            reason = "without insert_barriers, its threads may race in shared memory"
            raise ScheduleError("advise", "this schedule", reason)
        return found
