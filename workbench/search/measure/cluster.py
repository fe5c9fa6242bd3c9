"""Running trials on the workers of a Dask cluster, each with a GPU of its own."""

from __future__ import annotations

import socket
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from workbench.errors import ArgumentError, SetupError
from workbench.extras import how_to_install
from workbench.runtime import find_gpu, load_cupy, resolve_target
from workbench.runtime.devices import device_target
from workbench.search.measure import workers
from workbench.search.measure.executors import Answer, nvrtc_for
from workbench.search.measure.workers import Job, TrialFailure
from workbench.search.problems import Problem
from workbench.search.stopping.timeouts import SHORTEST_SETUP_S
from workbench.targets import Target

AHEAD = 2  # trials in hand for each GPU: one runs while the other compiles
ATTEMPTS = 3  # a trial that loses this many workers is taken to be the cause
POLL_S = 0.2
STAGES = 4  # of a trial on a worker: compiling, starting its process, the test inputs, and the run
FETCH_S = 10  # a worker may be lost after its trial has ended, and take the answer with it
PATIENCE_S = 60  # how long a cluster may be without a worker that fits


@dataclass(frozen=True)
class ClusterGpu:
    """A GPU that a Dask worker can see."""

    place: str  # its host and bus, by which two workers know that they see the same one
    device: int
    target: Target
    nvrtc: str = ""


def visible_gpus() -> list[ClusterGpu]:
    found = find_gpu()
    return [
        ClusterGpu(
            f"{socket.gethostname()} {load_cupy().cuda.Device(device).pci_bus_id}",
            device,
            device_target(device),
            nvrtc_for(device_target(device)),
        )
        for device in range(found.count if found else 0)
    ]


def assign_gpus(
    seen: dict[str, list[ClusterGpu]], target: Target, taken: dict[str, ClusterGpu]
) -> dict[str, ClusterGpu]:
    """A GPU of its own, of the target's model, for as many workers as can have one."""
    assigned = {worker: gpu for worker, gpu in taken.items() if worker in seen}
    for worker in sorted(seen.keys() - assigned.keys(), key=lambda worker: (len(seen[worker]), worker)):
        used = {gpu.place for gpu in assigned.values()}
        if free := [gpu for gpu in seen[worker] if gpu.target.name == target.name and gpu.place not in used]:
            assigned[worker] = free[0]
    return assigned


class DaskExecutor:
    """Each trial is pinned to one worker, so that it is known which GPU timed it."""

    def __init__(self, client: Any, target: Target | str | None) -> None:
        if not all(hasattr(client, name) for name in ("scatter", "nthreads", "wait_for_workers")):
            fix = f"pass a dask.distributed.Client; for Dask itself, {how_to_install('dask')}"
            raise ArgumentError("tune on", f"a {type(client).__name__}", "it is not a Dask client", fix)
        self.client = client
        self._lock = threading.Lock()
        self._gpus: dict[str, ClusterGpu] = {}  # by the address of the worker that has it
        self._known: set[str] = set()
        self._busy: Counter[str] = Counter()
        self._problems: dict[tuple[str, str], Any] = {}
        try:
            client.wait_for_workers(1, timeout=PATIENCE_S)
        except TimeoutError:
            raise SetupError("tune on", "the cluster", "it has no worker", "start one") from None
        self.target = self._choose_target(target)
        self._refresh()
        if not self._gpus:
            raise SetupError(
                "tune on", "the cluster", f"no worker has a {self.target.name}", "leave `target` out"
            )
        self.nvrtc = ", ".join(sorted({gpu.nvrtc for gpu in self._gpus.values()}))

    @property
    def concurrency(self) -> int:
        return max(len(self._gpus), 1) * (1 if self.target.simulated else AHEAD)

    def _choose_target(self, target: Target | str | None) -> Target:
        """The model that the cluster has most of, unless one is asked for."""
        if target not in (None, "cuda"):
            return resolve_target(target)
        gpus = {gpu.place: gpu for gpus in self.client.run(visible_gpus).values() for gpu in gpus}
        if not gpus and target == "cuda":
            raise SetupError("tune on", "the cluster", "none of its workers has a GPU", 'use target="sim"')
        counts = Counter(sorted(gpu.target.name for gpu in gpus.values()))
        return max(
            (gpu.target for gpu in gpus.values()),
            key=lambda t: (counts[t.name], t.name),
            default=resolve_target("sim"),
        )

    def _refresh(self) -> None:
        """Take note of workers that have come or gone."""
        with self._lock:
            alive = set(self.client.nthreads())
            if alive != self._known and self.target.simulated:
                self._gpus = {worker: ClusterGpu(worker, 0, self.target) for worker in alive}
            elif alive != self._known:
                seen = self.client.run(visible_gpus, on_error="ignore")
                self._gpus = assign_gpus(seen, self.target, self._gpus)
            self._known = alive

    def call(self, function: Callable[..., Answer], job: Job, *args: Any) -> Answer:
        for _ in range(ATTEMPTS):
            worker, gpu = self._reserve(job)
            try:
                with suppress(_Lost):
                    return self._call_on(worker, function, replace(job, device=gpu.device), args)
            finally:
                with self._lock:
                    self._busy[worker] -= 1
        raise TrialFailure(f"crashed: {ATTEMPTS} workers of the cluster were lost while they ran it")

    def _reserve(self, job: Job) -> tuple[str, ClusterGpu]:
        deadline = time.monotonic() + PATIENCE_S
        while time.monotonic() < deadline:
            self._refresh()
            with self._lock:
                if self._gpus:
                    worker = min(self._gpus, key=self._busy.__getitem__)
                    self._busy[worker] += 1
                    return worker, self._gpus[worker]
            if job.cancelled and job.cancelled.wait(POLL_S):
                raise CancelledError
        reason = f"it has had no worker with a {self.target.name} for {PATIENCE_S} s"
        raise SetupError("tune on", "the cluster", reason, "start one; with `storage`, the search resumes")

    def _call_on(
        self, worker: str, function: Callable[..., Answer], job: Job, args: tuple[Any, ...]
    ) -> Answer:
        from distributed import KilledWorker

        pinned = {"workers": [worker], "pure": False}
        key = (worker, job.problem.token)
        if key not in self._problems:  # the inputs cross the network once for each worker
            self._problems[key] = self.client.submit(_same, _Opaque(job.problem), **pinned)
        parcel = _Opaque((function, job.device, job.timeout_s, args))
        future = self.client.submit(_call_remotely, self._problems[key], parcel, **pinned)
        # Polling `result` would abort, again and again, a transfer that takes longer than one poll.
        ended = threading.Event()
        future.add_done_callback(lambda _: ended.set())
        # The worker limits each stage itself, unless it is frozen or has other work.
        seconds = AHEAD * STAGES * max(job.timeout_s, SHORTEST_SETUP_S)
        deadline = time.monotonic() + seconds
        try:
            while not (job.cancelled and job.cancelled.is_set()):
                if ended.wait(POLL_S):
                    with suppress(TimeoutError):
                        return future.result(FETCH_S)
                if worker not in self.client.nthreads():
                    raise _Lost
                if time.monotonic() > deadline:
                    raise TrialFailure(f"timed out: the cluster gave no answer for {seconds:g} s")
            raise CancelledError
        except KilledWorker:
            raise _Lost from None
        finally:
            if not future.done():
                future.cancel()

    def close(self, job: Job) -> None:
        from distributed import fire_and_forget

        for worker, gpu in self._gpus.items():
            if problem := self._problems.pop((worker, job.problem.token), None):
                parcel = _Opaque((workers.unload, gpu.device, job.timeout_s, ()))
                fire_and_forget(
                    self.client.submit(_call_remotely, problem, parcel, workers=[worker], pure=False)
                )


class _Lost(Exception):
    pass


class _Opaque:
    """Dask searches tuples, dictionaries and dataclasses for tasks, and leaves other objects whole."""

    def __init__(self, content: Any) -> None:
        self.content = content


def _same(parcel: _Opaque) -> _Opaque:
    return parcel


def _call_remotely(problem: _Opaque, request: _Opaque) -> Any:
    function, device, timeout_s, args = request.content
    loaded: Problem = problem.content
    return function(Job(loaded, device, timeout_s), *args)
