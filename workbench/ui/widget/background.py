"""Work on other threads, which follows a change without holding it up."""

from __future__ import annotations

import gc
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

from workbench.errors import Error
from workbench.runtime import load_cupy
from workbench.targets import Target

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
SETTLE_S = 0.15  # a slider that is being dragged starts no work
# One thread serves every workbench, so that no two of them time kernels at once.
_worker = ThreadPoolExecutor(1, thread_name_prefix="workbench")


class Latest:
    """Runs jobs in the background, and drops those that a newer one overtakes before they start."""

    def __init__(self) -> None:
        self._overtaken = threading.Event()
        self._running: Future[None] | None = None

    def submit(self, job: Callable[[threading.Event], None]) -> None:
        """The job gets an event, which is set once its answer is no longer wanted."""
        self.cancel()
        overtaken = self._overtaken = threading.Event()
        self._running = _worker.submit(lambda: None if overtaken.wait(SETTLE_S) else job(overtaken))

    def cancel(self) -> None:
        self._overtaken.set()
        if self._running:
            self._running.cancel()

    def wait(self) -> None:
        if (running := self._running) and not running.cancelled():
            wait([running])
            if not running.cancelled():
                running.result()


@contextmanager
def collector_paused() -> Iterator[None]:
    """A move makes enough short-lived objects to set off a full collection, which outlasts the move."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def on_this_device(target: Target, work: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """CUDA's current device belongs to a thread, so work for another thread takes this one's with it."""
    if target.simulated:
        return work
    cuda = load_cupy().cuda
    number = cuda.runtime.getDevice()

    def there(*args: Arguments.args, **named: Arguments.kwargs) -> Result:
        with cuda.Device(number):
            return work(*args, **named)

    return there


def outcome(step: str, culprit: str, work: Callable[[], Result]) -> Result | Error:
    """The result, or an error to show in place: one raised in a widget's callback or a thread goes unseen."""
    try:
        return work()
    except Error as error:
        return error
    except Exception as error:
        wrapped = Error(step, culprit, f"it raised {type(error).__name__}: {error}")
        wrapped.__cause__ = error
        return wrapped
