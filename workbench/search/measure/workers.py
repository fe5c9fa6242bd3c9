"""A worker is a GPU, or the simulator, with the worker process that runs candidates on it."""

from __future__ import annotations

import atexit
import copy
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from workbench.errors import Error, KernelError, SetupError
from workbench.runtime import Kernel
from workbench.search.measure.worker_process import receive, send
from workbench.search.problems import Problem
from workbench.search.stopping.timeouts import (
    POLL_S,
    SHORTEST_SETUP_S,
    Answer,
    PhaseTimeout,
    in_background,
    run_phase,
    timeout_in,
    wait_for,
)
from workbench.search.trials import Outcome

EXIT_S = 5  # a process that is stuck in the driver may outlast even SIGKILL
LONGEST_REASON = 400
# By default glibc gives each large array back to the system, and the next one's pages fault in anew.
_KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**27)}
_CUDA_FAULTS = {"illegal_address": "illegal memory access", "illegaladdress": "illegal memory access"}


class TrialFailure(Exception):
    """A request that the worker did not answer with a result. Its text is a trial's status."""


class WorkerDied(TrialFailure):
    pass


@dataclass(frozen=True)
class Job:
    """Where and under what limits a request runs."""

    problem: Problem
    device: int
    timeout_s: float
    cancelled: threading.Event | None = None

    def check(self) -> None:
        if self.cancelled and self.cancelled.is_set():
            raise CancelledError

    def run_phase(self, name: str, work: Callable[[], Answer]) -> Answer:
        """Run a stage of a trial in this process. If it takes too long, that is the trial's TrialFailure."""
        try:
            return run_phase(work, name, self.timeout_s, self.check)
        except PhaseTimeout as overrun:
            raise TrialFailure(overrun.reason) from None


class Worker:
    """Its worker starts on first use, is kept for later searches, and is replaced when a kernel spoils it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # one kernel at a time, or the times would mean nothing
        self._process: subprocess.Popen[bytes] | None = None
        self._loaded: set[str] = set()  # the tokens of the problems that the worker has
        self._reply: Future[bytes] | None = None  # to the latest request

    def ask(self, job: Job, method: str, *args: Any) -> Any:
        """Call a method of the worker's BenchmarkRunner for the job's problem."""
        with self._turn(job):
            if self._process and self._process.poll() is not None:
                self.stop()
            if job.problem.token not in self._loaded:
                self._load(job)
            try:
                return self._exchange(job, "it", method, *args)
            except Error as error:
                if not job.problem.target.simulated:
                    self.stop()  # the error may come from the driver, and have spoilt the context
                raise TrialFailure(f"failed: {error.reason}") from None

    def unload(self, job: Job) -> None:
        """Give back the memory of a problem's test_inputs."""
        job = replace(job, timeout_s=SHORTEST_SETUP_S, cancelled=None)
        with self._turn(job), suppress(TrialFailure):
            if job.problem.token in self._loaded:
                self._loaded.remove(job.problem.token)
                self._exchange(job, "unloading", "unload")

    def stop(self) -> None:
        process, reply, self._process, self._loaded = self._process, self._reply, None, set()
        if process:
            process.kill()
            with suppress(subprocess.TimeoutExpired):
                process.wait(EXIT_S)
            self._log.close()
            if reply:  # closing a pipe would wait for the thread that is using it
                reply.add_done_callback(lambda _: _close_pipes(process))

    @contextmanager
    def _turn(self, job: Job) -> Iterator[None]:
        """Whoever has the worker gives it up within the limits of their own job."""
        while not self._lock.acquire(timeout=POLL_S):
            job.check()
        try:
            job.check()
            yield
        finally:
            self._lock.release()

    def _start(self, job: Job) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        path = os.pathsep.join(os.path.abspath(folder) for folder in sys.path)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "workbench.search.measure.worker_process", str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={**_KEEP_MEMORY, **os.environ, "PYTHONPATH": path},
            start_new_session=True,  # Ctrl-C is for the search to handle
        )
        self._exchange(job, "starting the worker", "greet")

    def _load(self, job: Job) -> None:
        """A failure here is no candidate's fault, and would meet them all, so it ends the search."""
        job = replace(job, timeout_s=max(job.timeout_s, SHORTEST_SETUP_S))

        def load() -> None:
            if not self._process:
                self._start(job)
            self._exchange(job, "working out the reference", "load", job.problem, job.device)

        try:
            try:
                load()
            except WorkerDied:
                load()
        except TrialFailure as failure:
            fix = "free memory or use smaller inputs, and see that a plain call of the program works"
            if timeout_in(str(failure)):
                fix = "pass a longer trial_timeout, or use smaller inputs"
            raise SetupError(
                "prepare", f"the inputs of {job.problem.graph.name}", str(failure), fix
            ) from None
        self._loaded.add(job.problem.token)

    def _exchange(self, job: Job, stage: str, method: str, *args: Any) -> Any:
        message = pickle.dumps((job.problem.token, method, args), pickle.HIGHEST_PROTOCOL)
        try:
            succeeded, answer = pickle.loads(self._converse(job, stage, message))
            if not succeeded and not isinstance(answer, Error):
                # After an illegal address, every later call in that CUDA context fails too.
                cause = next((name for key, name in _CUDA_FAULTS.items() if key in answer.lower()), "crashed")
                raise TrialFailure(f"{cause}: {answer}")
        except BaseException:
            self.stop()
            raise
        if not succeeded:
            raise answer
        return answer

    def _converse(self, job: Job, stage: str, message: bytes) -> bytes:
        """The worker's reply. Sending is under the limit too: it blocks if the worker does not read."""
        process = self._process
        assert process

        def talk() -> bytes:
            assert process.stdin and process.stdout
            with suppress(OSError):
                send(process.stdin, message)
                if reply := receive(process.stdout):
                    return reply
            process.wait()
            return b""

        self._reply = in_background(talk)
        try:
            if reply := wait_for(self._reply, stage, job.timeout_s, job.check):
                return reply
        except PhaseTimeout as overrun:
            raise TrialFailure(overrun.reason) from None
        raise WorkerDied(self._obituary(process.returncode))

    def _obituary(self, code: int) -> str:
        if code < 0:
            return f"crashed: the worker was killed by signal {-code} ({signal.strsignal(-code)})"
        self._log.seek(0)
        last_words = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
        return ": ".join([f"crashed: the worker exited with code {code}", *last_words])


def _close_pipes(process: subprocess.Popen[bytes]) -> None:
    for pipe in filter(None, (process.stdin, process.stdout)):
        with suppress(OSError):
            pipe.close()


_workers: dict[tuple[int, int | None], Worker] = {}


def worker_for(job: Job) -> Worker:
    # A forked process must not talk to its parent's worker.
    return _workers.setdefault((os.getpid(), None if job.problem.target.simulated else job.device), Worker())


@atexit.register
def stop_workers() -> None:
    for (owner, _), worker in list(_workers.items()):
        if owner == os.getpid():
            worker.stop()


def stripped_for_pickling(kernel: Kernel) -> Kernel:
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
            compiled = job.run_phase("NVRTC", kernel.compile)  # the worker finds it in the cache
        except TrialFailure as failure:
            return Outcome(str(failure))
        except KernelError as error:
            return Outcome(_one_line(f"compile error: {error.reason}"))
        remarks.append(f"{compiled.registers} registers")
        remarks += [f"{compiled.spill_bytes} bytes spilled"] * bool(compiled.spill_bytes)
    try:
        outcome = worker_for(job).ask(job, "check_and_time", kernel, best_ms)
    except TrialFailure as failure:
        outcome = Outcome(str(failure))
    remarks += [outcome.remarks] * bool(outcome.remarks)
    return replace(outcome, status=_one_line(outcome.status), remarks=", ".join(remarks))


def retime_finalists(job: Job, kernels: Mapping[str, Kernel]) -> dict[str, float]:
    """The finalists' times, or none if the final failed, in which case their first times stand."""
    try:
        return worker_for(job).ask(job, "retime", kernels)
    except TrialFailure:
        return {}


def unload(job: Job) -> None:
    worker_for(job).unload(job)


def _one_line(text: str) -> str:
    return " ".join(text.split())[:LONGEST_REASON]
