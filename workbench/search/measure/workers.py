"""Starting, calling and replacing the worker process that measures candidates on one device.

It is a plain subprocess. loky's workers cannot start inside a Dask worker, which is daemonic, and they
outlive a killed parent, receive the terminal's Ctrl-C, and report their exit code only as prose.
"""

import atexit
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from workbench.errors import Error, KernelError, SetupError
from workbench.runtime import HandwrittenKernel, Kernel
from workbench.search.measure.worker_process import receive, send
from workbench.search.problems import Problem
from workbench.search.stopping import timeouts
from workbench.search.stopping.timeouts import SHORTEST_SETUP_S, BackgroundCall, PhaseTimeout, T
from workbench.search.trials import Outcome, TimeAllowed

EXIT_S = 5  # a process that is stuck in the driver may outlast even SIGKILL
MAX_STATUS_LENGTH = 400
# By default glibc gives each large array back to the system, and the next one's pages fault in anew.
_KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**27)}


class TrialFailure(Exception):
    """A request to a worker gave no result. The message becomes the trial's status."""


class WorkerDied(TrialFailure):
    """The worker's process ended during a request."""


@dataclass(frozen=True)
class Job:
    """What the requests of one search share: the problem, the GPU's number, and the timeout of a phase."""

    problem: Problem
    device: int
    timeout_s: float
    cancelled: threading.Event = field(default_factory=threading.Event)

    def check(self) -> None:
        if self.cancelled.is_set():
            raise CancelledError

    def run_phase(self, name: str, work: Callable[[], T]) -> T:
        """Run one phase of a trial in this process, and raise TrialFailure if it times out."""
        try:
            return timeouts.run_phase(work, name, self.timeout_s, self.check)
        except PhaseTimeout as timeout:
            raise TrialFailure(timeout.reason) from None


class Worker:
    """The worker process that measures candidates on one device.

    It starts on first use, is kept for later searches, and is replaced after a crash, a hang or a CUDA error.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()  # one kernel at a time, or the times would mean nothing
        self._process: subprocess.Popen[bytes] | None = None
        self._loaded: set[str] = set()  # the tokens of the problems that the process has
        self._reply: BackgroundCall[bytes] | None = None  # to the latest request

    def ask(self, job: Job, method: str, *args: Any) -> Any:
        """Call a method of the process's BenchmarkRunner for the job's problem, or raise TrialFailure."""
        with self._locked(job):
            if self._process and self._process.poll() is not None:
                self.stop()
            if job.problem.token not in self._loaded:
                self._load(job)
            try:
                return self._exchange(job, "it", method, *args)
            except Error as error:
                if not job.problem.target.simulated:
                    self.stop()  # a kernel may still run, or the driver's error have poisoned the context
                raise TrialFailure(f"failed: {error.reason}") from None

    def unload(self, job: Job) -> None:
        """Free the memory of a problem's test inputs, even if the job is cancelled."""
        job = Job(job.problem, job.device, SHORTEST_SETUP_S)
        with self._locked(job), suppress(TrialFailure):
            if job.problem.token in self._loaded:
                self._loaded.remove(job.problem.token)
                self._exchange(job, "unloading", "unload")

    def stop(self) -> None:
        """Kill the process. The next request starts a new one."""
        process, reply, self._process, self._loaded = self._process, self._reply, None, set()
        if process:
            process.kill()
            with suppress(subprocess.TimeoutExpired):
                process.wait(EXIT_S)
            self._log.close()
            if reply:  # closing a pipe would wait for the thread that is using it
                reply.add_done_callback(lambda _: _close_pipes(process))

    @contextmanager
    def _locked(self, job: Job) -> Iterator[None]:
        """Take the lock, unless the job is cancelled first. Its holder's own timeouts bound the wait."""
        while not self._lock.acquire(timeout=timeouts.POLL_S):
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
        self._exchange(job, "starting the worker", "ping")

    def _load(self, job: Job, retry: bool = True) -> None:
        """Have the process make the test inputs. A failure is no candidate's fault, so raises SetupError."""
        job = replace(job, timeout_s=max(job.timeout_s, SHORTEST_SETUP_S))
        try:
            if not self._process:
                self._start(job)
            self._exchange(job, "working out the reference", "load", job.problem, job.device)
        except TrialFailure as failure:
            if retry and isinstance(failure, WorkerDied):
                return self._load(job, retry=False)
            fix = "free memory or use smaller inputs, and see that the program, or `against`, runs on them"
            if timeouts.timeout_in(str(failure)):
                fix = "pass a longer trial_timeout, or use smaller inputs"
            culprit = f"the inputs of {job.problem.signature.name}"
            raise SetupError("prepare", culprit, str(failure), fix) from None
        self._loaded.add(job.problem.token)

    def _exchange(self, job: Job, phase: str, method: str, *args: Any) -> Any:
        """Send a request and return its result. Anything but a result or a wb.Error kills the process."""
        try:
            message = pickle.dumps((job.problem.token, method, args), pickle.HIGHEST_PROTOCOL)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise TrialFailure(f"crashed: it cannot be sent to the worker, {error}") from None
        process = self._process
        assert process
        try:
            # Sending is under the timeout too: it blocks if the process does not read.
            self._reply = BackgroundCall(lambda: _send_and_receive(process, message))
            if not (reply := self._reply.wait(job.check, phase, job.timeout_s)):
                raise WorkerDied(self._crash_status(process.returncode))
            succeeded, answer = pickle.loads(reply)
            if not succeeded and not isinstance(answer, Error):
                # After an illegal address, every later call in that CUDA context fails too.
                is_stray = re.search("illegal_?address", answer, re.IGNORECASE)
                raise TrialFailure(f"{'illegal memory access' if is_stray else 'crashed'}: {answer}")
        except BaseException as error:
            self.stop()
            if isinstance(error, PhaseTimeout):
                raise TrialFailure(error.reason) from None
            raise
        if not succeeded:
            raise answer
        return answer

    def _crash_status(self, code: int) -> str:
        if code < 0:
            return f"crashed: the worker was killed by signal {-code} ({signal.strsignal(-code)})"
        self._log.seek(0)
        last_line = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
        return ": ".join([f"crashed: the worker exited with code {code}", *last_line])


def _send_and_receive(process: subprocess.Popen[bytes], message: bytes) -> bytes:
    """The process's reply, or an empty one once it has exited."""
    assert process.stdin and process.stdout
    with suppress(OSError):
        send(process.stdin, message)
        if reply := receive(process.stdout):
            return reply
    process.wait()
    return b""


def _close_pipes(process: subprocess.Popen[bytes]) -> None:
    for pipe in filter(None, (process.stdin, process.stdout)):
        with suppress(OSError):
            pipe.close()


_workers: dict[tuple[int, int | None], Worker] = {}  # by the process that owns it, and by device


def worker_for(job: Job) -> Worker:
    """This process's worker for the job's device. A forked process must not use its parent's."""
    return _workers.setdefault((os.getpid(), None if job.problem.target.simulated else job.device), Worker())


@atexit.register
def stop_workers() -> None:
    for (owner, _), worker in list(_workers.items()):
        if owner == os.getpid():
            worker.stop()


def run_trial(
    job: Job, kernel: Kernel, best_ms: float | None, allowed: TimeAllowed, trusted: Kernel | None = None
) -> Outcome:
    """Compile a kernel here, while another trial has the GPU, and then have the worker check and time it."""
    remarks = []
    try:
        is_ptx = isinstance(kernel, HandwrittenKernel) and not kernel.entry.cuda  # the driver compiles it
        if not (job.problem.target.simulated or is_ptx):
            try:
                compiled = job.run_phase("NVRTC", kernel.compile)  # the worker finds it in the cache
            except KernelError as error:
                raise TrialFailure(f"compile error: {error.reason}") from None
            remarks.append(f"{compiled.registers} registers")
            remarks += [f"{compiled.spill_bytes} bytes spilled"] * bool(compiled.spill_bytes)
        outcome = worker_for(job).ask(job, "check_and_time", kernel, best_ms, allowed, trusted)
    except TrialFailure as failure:
        outcome = Outcome(str(failure))
    status = " ".join(outcome.status.split())[:MAX_STATUS_LENGTH]
    return replace(outcome, status=status, remarks=", ".join(filter(None, [*remarks, outcome.remarks])))


def retime_finalists(job: Job, kernels: Mapping[str, Kernel]) -> dict[str, float]:
    return worker_for(job).ask(job, "retime", kernels)


def unload(job: Job) -> None:
    worker_for(job).unload(job)
