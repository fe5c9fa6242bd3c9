"""Where trials run. This machine is one executor, and a Dask cluster (cluster.py) is the other."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

from workbench import cuda
from workbench.errors import SetupError
from workbench.runtime import load_cupy, resolve_target
from workbench.search.measure import workers
from workbench.search.measure.workers import Job
from workbench.search.stopping.timeouts import Answer
from workbench.targets import Target

AHEAD = 4  # trials in hand for a local GPU: one runs while the others compile


def nvrtc_for(target: Target) -> str:
    """The version of this machine's NVRTC, if it has one and the target's times depend on it."""
    try:
        return "" if target.simulated else ".".join(map(str, cuda.nvrtc_version()))
    except SetupError:
        return ""


class Executor(Protocol):
    target: Target
    nvrtc: str  # the version that compiles the trials

    @property
    def concurrency(self) -> int:
        """How many trials should be under way at once."""

    def call(self, function: Callable[..., Answer], job: Job, *args: Any) -> Answer:
        """Run a function of `stations` beside a device, and wait for it."""

    def close(self, job: Job) -> None: ...


class LocalExecutor:
    """It measures on the GPU of the number `device`, which holds the arrays, or else on the current one."""

    def __init__(self, target: Target | str | None, device: int | None = None) -> None:
        self.target = resolve_target(target, device)
        self.nvrtc = nvrtc_for(self.target)
        # One trial at a time keeps a seeded search on the simulator the same on every run.
        self.concurrency = 1 if self.target.simulated else AHEAD
        self._device = 0 if self.target.simulated else load_cupy().cuda.Device(device).id

    def call(self, function: Callable[..., Answer], job: Job, *args: Any) -> Answer:
        return function(replace(job, device=self._device), *args)

    def close(self, job: Job) -> None:
        self.call(workers.unload, job)
