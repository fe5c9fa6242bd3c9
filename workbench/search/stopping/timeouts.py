"""Running one stage of a candidate, such as its lowering, on a thread that can be given up on."""

from __future__ import annotations

import contextvars
import ctypes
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

Answer = TypeVar("Answer")
Check = Callable[[], object]  # it raises once the answer is no longer wanted

POLL_S = 0.05
# However short `trial_timeout` is, some time goes to work that is not the candidate's: imports and garbage
# collection in this process, and a worker's start and test inputs.
SHORTEST_PHASE_S = 1.0
SHORTEST_SETUP_S = 10.0
UNWIND_S = 0.5  # how long a thread that was given up on may take to end by itself
_paused = contextvars.ContextVar[threading.Event]("paused")  # the clock of the stage that this code is in


class PhaseTimeout(KernelError):
    """A stage took too long. Its reason is a trial's status."""

    @classmethod
    def of(cls, stage: str, seconds: float) -> PhaseTimeout:
        reason = f"timed out: {stage} had not ended after {seconds:g} s"
        return cls("evaluate", "a candidate", reason, "pass a longer trial_timeout")


def timeout_in(status: str) -> float | None:
    """The seconds after which a trial timed out, if it did."""
    found = re.fullmatch(r"timed out: .* after (\S+) s", status)
    return float(found[1]) if found else None


def in_background(work: Callable[[], Answer]) -> Future[Answer]:
    """Unlike an executor's thread, this one does not keep Python from exiting."""
    return _start(work)[0]


def wait_for(
    future: Future[Answer], stage: str, seconds: float, check: Check, paused: threading.Event | None = None
) -> Answer:
    last = time.monotonic()
    deadline = last + seconds
    while not wait([future], POLL_S).done:
        check()
        now = time.monotonic()
        if paused and paused.is_set():
            deadline += now - last
        last = now
        if now > deadline:
            raise PhaseTimeout.of(stage, seconds)
    return future.result()


def run_phase(work: Callable[[], Answer], stage: str, seconds: float, check: Check) -> Answer:
    """The result of `work`, or a PhaseTimeout."""
    check()
    paused = threading.Event()

    def on_the_clock() -> Answer:
        _paused.set(paused)
        return work()

    future, thread = _start(on_the_clock)
    try:
        return wait_for(future, stage, max(seconds, SHORTEST_PHASE_S), check, paused)
    finally:
        if not future.done():
            in_background(lambda: _end(thread))


@contextmanager
def phase_timer_paused() -> Iterator[None]:
    """Within a stage, work that is not the candidate's. Only the search's own limits apply to it."""
    paused = _paused.get(threading.Event())
    paused.set()
    try:
        yield
    finally:
        paused.clear()


def _start(work: Callable[[], Answer]) -> tuple[Future[Answer], threading.Thread]:
    future, context = Future[Answer](), contextvars.copy_context()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            answer = context.run(work)
        except BaseException as error:  # whoever waits raises it, be it a KeyboardInterrupt
            future.set_exception(error)
        else:
            future.set_result(answer)

    thread = threading.Thread(target=run, name="tune", daemon=True)
    thread.start()
    return future, thread


def _end(thread: threading.Thread) -> None:
    """Raise SystemExit in a thread until it ends: an endless loop would slow every other thread for good."""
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
