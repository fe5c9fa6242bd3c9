"""A station is a GPU, or the simulator, with the worker process that runs candidates on it."""

from __future__ import annotations

import atexit
import copy
import math
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from workbench.errors import Error, KernelError, SetupError
from workbench.runtime import Kernel
from workbench.search.problems import Problem
from workbench.search.trials import Outcome
from workbench.search.worker import listen, send

POLL_S = 0.05
LONGEST_REASON = 400
_CUDA_FAULTS = {"illegal_address": "illegal memory access", "illegaladdress": "illegal memory access"}


class Failure(Exception):
    """A request that the worker did not answer with a result. Its text is a trial's status."""


class Died(Failure):
    pass


@dataclass(frozen=True)
class Job:
    """Where and under what limits a request runs."""

    problem: Problem
    device: int
    timeout_s: float
    cancelled: threading.Event | None = None


class Station:
    """Its worker starts on first use, is kept for later searches, and is replaced when a kernel spoils it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # one kernel at a time, or the times would mean nothing
        self._process: subprocess.Popen[bytes] | None = None
        self._loaded: set[str] = set()  # the tokens of the problems that the worker has

    def ask(self, job: Job, method: str, *args: Any) -> Any:
        """Call a method of the worker's Rig for the job's problem."""
        with self._lock:
            if job.cancelled and job.cancelled.is_set():
                raise CancelledError
            if self._process is None or self._process.poll() is not None:
                self._start()
            if job.problem.token not in self._loaded:
                self._load(job)
            try:
                return self._exchange((job.problem.token, method, args), job.timeout_s, job.cancelled)
            except Error as error:
                if not job.problem.target.simulated:
                    self.stop()  # the error may come from the driver, and have spoilt the context
                raise Failure(f"failed: {error.reason}") from None

    def unload(self, token: str) -> None:
        """Give back the memory of a problem's probes."""
        with self._lock, suppress(Failure):
            if token in self._loaded:
                self._loaded.remove(token)
                self._exchange((token, "unload", ()), 10, None)

    def stop(self) -> None:
        process, self._process, self._loaded = self._process, None, set()
        if process and process.stdin:
            process.kill()
            process.wait()
            with suppress(OSError):
                process.stdin.close()
            self._log.close()

    def _start(self) -> None:
        self.stop()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        path = os.pathsep.join(os.path.abspath(folder) for folder in sys.path)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "workbench.search.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={**os.environ, "PYTHONPATH": path},
            start_new_session=True,  # Ctrl-C is for the search to handle
        )
        assert self._process.stdout
        self._replies = listen(self._process.stdout, lambda: None)

    def _load(self, job: Job) -> None:
        """A failure here is no candidate's fault, and would meet them all, so it ends the search."""
        request = (job.problem.token, "load", (job.problem, job.device))
        try:
            try:
                self._exchange(request, math.inf, job.cancelled)
            except Died:
                self._start()
                self._exchange(request, math.inf, job.cancelled)
        except Failure as failure:
            fix = "free memory or use smaller inputs, and see that a plain call of the program works"
            raise SetupError(
                "prepare", f"the inputs of {job.problem.graph.name}", str(failure), fix
            ) from None
        self._loaded.add(job.problem.token)

    def _exchange(self, request: Any, timeout_s: float, cancelled: threading.Event | None) -> Any:
        assert self._process and self._process.stdin
        message = pickle.dumps(request, pickle.HIGHEST_PROTOCOL)
        try:
            with suppress(OSError):  # a dead worker is reported below
                send(self._process.stdin, message)
            succeeded, answer = pickle.loads(self._await(self._process, timeout_s, cancelled))
            if not succeeded and not isinstance(answer, Error):
                # After an illegal address, every later call in that CUDA context fails too.
                cause = next((name for key, name in _CUDA_FAULTS.items() if key in answer.lower()), "crashed")
                raise Failure(f"{cause}: {answer}")
        except BaseException:
            self.stop()
            raise
        if not succeeded:
            raise answer
        return answer

    def _await(
        self, process: subprocess.Popen[bytes], timeout_s: float, cancelled: threading.Event | None
    ) -> bytes:
        deadline = time.monotonic() + timeout_s
        while True:
            with suppress(queue.Empty):
                return self._replies.get(timeout=POLL_S)
            if cancelled and cancelled.is_set():
                raise CancelledError
            if (code := process.poll()) is not None:
                raise Died(self._obituary(code))
            if time.monotonic() > deadline:
                raise Failure(f"timed out: it had not ended after {timeout_s:g} s")

    def _obituary(self, code: int) -> str:
        if code < 0:
            return f"crashed: the worker was killed by signal {-code} ({signal.strsignal(-code)})"
        self._log.seek(0)
        last_words = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
        return ": ".join([f"crashed: the worker exited with code {code}", *last_words])


_stations: dict[tuple[int, int | None], Station] = {}


def station_for(job: Job) -> Station:
    # A forked process must not talk to its parent's worker.
    return _stations.setdefault(
        (os.getpid(), None if job.problem.target.simulated else job.device), Station()
    )


@atexit.register
def stop_workers() -> None:
    for (owner, _), station in list(_stations.items()):
        if owner == os.getpid():
            station.stop()


def for_travel(kernel: Kernel) -> Kernel:
    """A copy that only launches. Its history is slow to pickle, and a notebook's own passes cannot be."""
    light = copy.copy(kernel)
    light.variants = copy.copy(kernel.variants)
    light.variants.steps = light.variants.passes = ()
    vars(light).pop("passes", None)
    return light


def run_trial(job: Job, kernel: Kernel, best_ms: float | None) -> Outcome:
    """Compile, while another trial has the GPU, and then check and time. A fault becomes the status."""
    remarks = []
    if not job.problem.target.simulated:
        try:
            compiled = kernel.compile()  # the worker finds it in the cache
        except KernelError as error:
            return Outcome(_one_line(f"compile error: {error.reason}"))
        remarks.append(f"{compiled.registers} registers")
        remarks += [f"{compiled.spill_bytes} bytes spilled"] * bool(compiled.spill_bytes)
    try:
        outcome = station_for(job).ask(job, "judge", kernel, best_ms)
    except Failure as failure:
        outcome = Outcome(str(failure))
    remarks += [outcome.remarks] * bool(outcome.remarks)
    return replace(outcome, status=_one_line(outcome.status), remarks=", ".join(remarks))


def run_final(job: Job, kernels: Mapping[str, Kernel]) -> dict[str, float]:
    """The finalists' times, or none if the final failed, in which case their first times stand."""
    try:
        return station_for(job).ask(job, "final", kernels)
    except Failure:
        return {}


def unload(job: Job) -> None:
    station_for(job).unload(job.problem.token)


def _one_line(text: str) -> str:
    return " ".join(text.split())[:LONGEST_REASON]
