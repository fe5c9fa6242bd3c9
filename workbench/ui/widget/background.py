"""Helpers for work that runs in a control's callback or on another thread."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

from workbench.errors import Error
from workbench.runtime import load_cupy
from workbench.targets import Target

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@contextmanager
def gc_paused() -> Iterator[None]:
    """Pause garbage collection, since a full collection set off by a redraw would dominate its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.collect(0)  # only the young: left to itself, the collector might now scan everything
            gc.enable()


def on_this_device(target: Target, work: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Wrap `work` so that it uses this thread's CUDA device, whichever thread calls it."""
    if target.simulated:
        return work
    cuda = load_cupy().cuda
    number = cuda.runtime.getDevice()

    def on_device(*args: Arguments.args, **named: Arguments.kwargs) -> Result:
        with cuda.Device(number):
            return work(*args, **named)

    return on_device


def result_or_error(step: str, culprit: str, work: Callable[[], Result]) -> Result | Error:
    """Call `work`, and return any exception as an Error, since a callback or a thread would hide it."""
    try:
        return work()
    except Error as error:
        return error
    except Exception as error:
        wrapped = Error(step, culprit, f"it raised {type(error).__name__}: {error}")
        wrapped.__cause__ = error
        return wrapped
