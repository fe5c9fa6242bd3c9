"""Running trials on the workers of a Dask cluster, each with a GPU of its own."""

import copy
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from workbench.errors import ArgumentError, SetupError
from workbench.extras import how_to_install
from workbench.runtime import find_gpu, load_cupy, resolve_target
from workbench.runtime.devices import device_target
from workbench.search.measure import workers
from workbench.search.measure.executors import nvrtc_for
from workbench.search.measure.workers import Job, TrialFailure
from workbench.search.problems import Problem
from workbench.search.stopping.timeouts import SHORTEST_SETUP_S, T
from workbench.targets import Target

TRIALS_PER_GPU = 2  # one runs while the other compiles
ATTEMPTS = 3  # a trial during which this many workers are lost is recorded as crashed
POLL_S = 0.2
PHASES = 4  # of a trial on a worker: compiling, starting its process, the test inputs, and the run
FETCH_S = 10  # a worker may be lost after its trial has ended, and take the answer with it
PATIENCE_S = 60  # how long a cluster may be without a worker that fits


@dataclass(frozen=True)
class ClusterGpu:
    """A GPU that a Dask worker can see."""

    bus: str  # its host and PCI bus, which show when two workers see the same GPU
    device: int
    target: Target
    nvrtc: str = ""


def visible_gpus() -> list[ClusterGpu]:
    """The GPUs of the Dask worker that runs this."""
    host, gpu = socket.gethostname(), find_gpu()
    return [
        ClusterGpu(f"{host} {load_cupy().cuda.Device(device).pci_bus_id}", device, target, nvrtc_for(target))
        for device, target in enumerate(map(device_target, range(gpu.count if gpu else 0)))
    ]


def assign_gpus(
    seen: dict[str, list[ClusterGpu]], target: Target, taken: dict[str, ClusterGpu]
) -> dict[str, ClusterGpu]:
    """Give workers distinct GPUs of the target's model, keeping the assignments in `taken`."""
    assigned = {worker: gpu for worker, gpu in taken.items() if worker in seen}
    for worker in sorted(seen.keys() - assigned.keys(), key=lambda worker: (len(seen[worker]), worker)):
        used = {gpu.bus for gpu in assigned.values()}
        if free := [gpu for gpu in seen[worker] if gpu.target.name == target.name and gpu.bus not in used]:
            assigned[worker] = free[0]
    return assigned


class DaskExecutor:
    """Runs trials on a Dask cluster. Each is pinned to one worker, so its GPU is known."""

    def __init__(self, client: Any, target: Target | str | None) -> None:
        if not all(hasattr(client, name) for name in ("scatter", "nthreads", "wait_for_workers")):
            fix = f"pass a dask.distributed.Client; for Dask itself, {how_to_install('dask')}"
            raise ArgumentError("tune on", f"a {type(client).__name__}", "it is not a Dask client", fix)
        self.client = client
        self._lock = threading.Lock()
        self._gpus: dict[str, ClusterGpu] = {}  # by the address of the worker that has it
        self._addresses: set[str] = set()
        self._busy: Counter[str] = Counter()  # the trials under way on each worker
        self._problems: dict[tuple[str, str], Any] = {}  # Dask futures, by worker and problem token
        try:
            client.wait_for_workers(1, timeout=PATIENCE_S)
        except TimeoutError:
            raise SetupError("tune on", "the cluster", "it has no worker", "start one") from None
        self.target = self._choose_target(target)
        self._refresh()
        if not self._gpus:
            reason = f"no worker has a {self.target.name}"
            raise SetupError("tune on", "the cluster", reason, "leave `target` out")
        self.nvrtc = ", ".join(sorted({gpu.nvrtc for gpu in self._gpus.values()}))

    @property
    def concurrency(self) -> int:
        return max(len(self._gpus), 1) * (1 if self.target.simulated else TRIALS_PER_GPU)

    def _choose_target(self, target: Target | str | None) -> Target:
        """The target asked for, or else the model of GPU that the cluster has most of."""
        if target not in (None, "cuda"):
            return resolve_target(target)
        gpus = {gpu.bus: gpu for gpus in self.client.run(visible_gpus).values() for gpu in gpus}
        if not gpus and target == "cuda":
            raise SetupError("tune on", "the cluster", "none of its workers has a GPU", 'use target="sim"')
        targets = [gpu.target for gpu in gpus.values()]
        counts = Counter(target.name for target in targets)
        return max(targets, key=lambda t: (counts[t.name], t.name), default=resolve_target("sim"))

    def _refresh(self) -> None:
        """Assign the GPUs again if workers have come or gone."""
        with self._lock:
            alive = set(self.client.nthreads())
            if alive != self._addresses and self.target.simulated:
                self._gpus = {worker: ClusterGpu(worker, 0, self.target) for worker in alive}
            elif alive != self._addresses:
                seen = self.client.run(visible_gpus, on_error="ignore")
                self._gpus = assign_gpus(seen, self.target, self._gpus)
            self._addresses = alive

    def call(self, function: Callable[..., T], job: Job, *args: Any) -> T:
        for _ in range(ATTEMPTS):
            worker, gpu = self._reserve(job)
            try:
                with suppress(_WorkerLost):
                    return self._wait(worker, job, self._submit(worker, gpu.device, function, job, *args))
            finally:
                with self._lock:
                    self._busy[worker] -= 1
        raise TrialFailure(f"crashed: {ATTEMPTS} workers of the cluster were lost while they ran it")

    def _reserve(self, job: Job) -> tuple[str, ClusterGpu]:
        """Pick the least busy worker that has a GPU, waiting for one if there is none."""
        deadline = time.monotonic() + PATIENCE_S
        while time.monotonic() < deadline:
            self._refresh()
            with self._lock:
                if self._gpus:
                    worker = min(self._gpus, key=self._busy.__getitem__)
                    self._busy[worker] += 1
                    return worker, self._gpus[worker]
            job.cancelled.wait(POLL_S)
            job.check()
        reason = f"it has had no worker with a {self.target.name} for {PATIENCE_S} s"
        raise SetupError("tune on", "the cluster", reason, "start one; with `storage`, the search resumes")

    def _submit(self, worker: str, device: int, function: Callable[..., Any], job: Job, *args: Any) -> Any:
        """Start `function` on one worker, and return its Dask future."""
        # Dask searches a task's arguments for other tasks, but leaves those bound in a partial whole.
        submit = partial(self.client.submit, workers=[worker], pure=False)
        key = (worker, job.problem.token)
        if key not in self._problems:  # the inputs cross the network once for each worker
            self._problems[key] = submit(partial(copy.copy, job.problem))
        return submit(partial(_call_remotely, function, device, job.timeout_s, args), self._problems[key])

    def _wait(self, worker: str, job: Job, future: Any) -> Any:
        """Wait for a Dask future. Raises if its worker is lost or unresponsive, or the job is cancelled."""
        from distributed import KilledWorker

        # Polling `result` would abort, again and again, a transfer that takes longer than one poll.
        ended = threading.Event()
        future.add_done_callback(lambda _: ended.set())
        # The worker times each phase out itself, unless it is frozen or has other work.
        seconds = TRIALS_PER_GPU * PHASES * max(job.timeout_s, SHORTEST_SETUP_S)
        deadline = time.monotonic() + seconds
        try:
            while True:
                job.check()
                if ended.wait(POLL_S):
                    with suppress(TimeoutError):
                        return future.result(FETCH_S)
                if worker not in self.client.nthreads():
                    raise _WorkerLost
                if time.monotonic() > deadline:
                    raise TrialFailure(f"timed out: the cluster gave no answer for {seconds:g} s")
        except KilledWorker:
            raise _WorkerLost from None
        finally:
            if not future.done():
                future.cancel()

    def close(self, job: Job) -> None:
        from distributed import fire_and_forget

        for worker, gpu in self._gpus.items():
            if (key := (worker, job.problem.token)) in self._problems:
                fire_and_forget(self._submit(worker, gpu.device, workers.unload, job))
                del self._problems[key]


class _WorkerLost(Exception):
    """A Dask worker left the cluster while it ran a request."""


def _call_remotely(function: Callable[..., T], device: int, seconds: float, args: Any, problem: Problem) -> T:
    return function(Job(problem, device, seconds), *args)
