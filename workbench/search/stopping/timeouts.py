"""Timeouts for the phases of a candidate: running the space, lowering, predicting, compiling and so on.

A phase runs on a daemon thread, so that the search can abandon it. A ThreadPoolExecutor would not do: it
cannot end a call that has started, and Python waits for its threads at exit.
"""

import contextvars
import ctypes
import math
import re
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from typing import TypeVar

from workbench.errors import KernelError

T = TypeVar("T")
CancelCheck = Callable[[], object]  # polled during a wait; it raises if the result is no longer wanted

POLL_S = 0.05
# Lower bounds on timeouts. Some time goes to work that is not the candidate's: imports and garbage
# collection in this process, and a worker's start and test inputs.
SHORTEST_PHASE_S = 1.0
SHORTEST_SETUP_S = 10.0
UNWIND_S = 0.5  # how long an abandoned thread may take to end by itself
_paused = contextvars.ContextVar[threading.Event]("paused")  # set while the current phase's timer is paused


class PhaseTimeout(KernelError):
    """A phase took too long. Its `reason` becomes the trial's status."""


def timeout_in(status: str) -> float | None:
    """The timeout in seconds that a trial's status reports, or None if the trial did not time out."""
    match = re.fullmatch(r"timed out: .* after (\S+) s", status)
    return float(match[1]) if match else None


class BackgroundCall(Future[T]):
    """The future result of `work`, which starts at once on a daemon thread."""

    def __init__(self, work: Callable[[], T]) -> None:
        super().__init__()
        self.paused = threading.Event()
        self.set_running_or_notify_cancel()
        context = contextvars.copy_context()
        context.run(_paused.set, self.paused)
        self._thread = threading.Thread(target=context.run, args=(self._run, work), name="tune", daemon=True)
        self._thread.start()

    def _run(self, work: Callable[[], T]) -> None:
        try:
            result = work()
        except BaseException as error:  # whoever waits raises it, even a KeyboardInterrupt
            self.set_exception(error)
        else:
            self.set_result(result)

    def wait(self, check: CancelCheck, phase: str = "", seconds: float = math.inf) -> T:
        """Return the result, or raise PhaseTimeout after `seconds`. The work then goes on running."""
        elapsed, last = 0.0, time.monotonic()
        while not wait([self], POLL_S).done:
            check()
            now = time.monotonic()
            elapsed, last = elapsed + (0 if self.paused.is_set() else now - last), now
            if elapsed > seconds:
                reason = f"timed out: {phase} had not ended after {seconds:g} s"
                raise PhaseTimeout("evaluate", "a candidate", reason, "pass a longer trial_timeout")
        return self.result()

    def kill(self) -> None:
        """Raise SystemExit in the thread until it ends: an endless loop would slow all other threads."""
        thread = self._thread
        assert thread.ident
        while thread.is_alive():
            thread.join(UNWIND_S)
            with suppress(KeyError):
                frames = traceback.walk_stack(sys._current_frames()[thread.ident])
                # A module that is half imported would stay broken.
                is_importing = any("importlib._bootstrap" in frame.f_code.co_filename for frame, _ in frames)
                if thread.is_alive() and not is_importing:
                    ident, error = ctypes.c_ulong(thread.ident), ctypes.py_object(SystemExit)
                    ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, error)


def run_phase(work: Callable[[], T], phase: str, seconds: float, check: CancelCheck) -> T:
    """Return the result of `work`, or raise PhaseTimeout. Work that is abandoned is killed."""
    check()
    call = BackgroundCall(work)
    try:
        return call.wait(check, phase, max(seconds, SHORTEST_PHASE_S))
    finally:
        if not call.done():
            BackgroundCall(call.kill)


@contextmanager
def phase_timer_paused() -> Iterator[None]:
    """Stop the current phase's timer for work that is not the candidate's. The search's limits still hold."""
    paused = _paused.get(threading.Event())
    paused.set()
    try:
        yield
    finally:
        paused.clear()
