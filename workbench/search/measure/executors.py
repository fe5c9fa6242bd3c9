"""The interface that sends a trial to a device, and its local form. cluster.py has the one for Dask."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

from workbench import cuda
from workbench.errors import SetupError
from workbench.runtime import load_cupy, resolve_target
from workbench.search.measure import workers
from workbench.search.measure.workers import Job
from workbench.search.stopping.timeouts import T
from workbench.targets import Target

TRIALS_PER_GPU = 4  # one runs while the others compile


def nvrtc_for(target: Target) -> str:
    """The version of this machine's NVRTC, if it has one and the target's times depend on it."""
    try:
        return "" if target.simulated else ".".join(map(str, cuda.nvrtc_version()))
    except SetupError:
        return ""


class Executor(Protocol):
    """Runs the requests of a search on the machines that have its devices."""

    target: Target
    nvrtc: str  # the version that compiles the trials

    @property
    def concurrency(self) -> int:
        """How many trials should be under way at once."""

    def call(self, function: Callable[..., T], job: Job, *args: Any) -> T:
        """Choose a device, and return `function(job, *args)` as run on its machine, such as `run_trial`."""

    def close(self, job: Job) -> None:
        """Free what the workers hold for the job's problem."""


class LocalExecutor:
    """Runs trials on this machine: on the simulator, on GPU number `device`, or on the current GPU."""

    def __init__(self, target: Target | str | None, device: int | None = None) -> None:
        self.target = resolve_target(target, device)
        self.nvrtc = nvrtc_for(self.target)
        # One trial at a time keeps a seeded search on the simulator the same on every run.
        self.concurrency = 1 if self.target.simulated else TRIALS_PER_GPU
        self._device = 0 if self.target.simulated else load_cupy().cuda.Device(device).id

    def call(self, function: Callable[..., T], job: Job, *args: Any) -> T:
        return function(replace(job, device=self._device), *args)

    def close(self, job: Job) -> None:
        self.call(workers.unload, job)
