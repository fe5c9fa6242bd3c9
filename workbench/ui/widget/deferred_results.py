"""What is too slow for a redraw: the check, NVRTC's figures, the measured time, and the advice."""

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from workbench import ir
from workbench.errors import Error
from workbench.runtime import IRKernel, Kernel
from workbench.search.trials import OK
from workbench.search.tunables.code import reason_with_line
from workbench.ui.views.ptx_listing import ptx_listing
from workbench.ui.widget.background import on_this_device, result_or_error
from workbench.ui.widget.state import ExplorerState, RowKernel
from workbench.ui.widget.tuner import Tuner
from workbench.ui.widget.verdicts import verdict_of
from workbench.ui.widget.viewer import Viewer
from workbench.wording import duration

SETTLE_S = 0.15  # the debounce delay, so that dragging a slider starts no work
SLOWEST_MEASURED_MS = 200  # a launch cannot be interrupted, and an unscheduled kernel may take hours
# One thread serves every widget, so that no two of them time kernels at once.
_thread = ThreadPoolExecutor(1, thread_name_prefix="workbench")


class DeferredResults:
    """Checks, compiles, measures and advises on a background thread. A newer request cancels the one before.

    Each result is stored on the kernel that it is for, so a late one never replaces a newer one.
    """

    def __init__(self, state: ExplorerState, tuner: Tuner, viewer: Viewer, draw: Callable[[], None]) -> None:
        self._state, self._tuner, self._viewer, self._draw = state, tuner, viewer, draw
        self._time = on_this_device(state.target, _time)
        self._check_kernel = on_this_device(state.target, lambda kernel: state.tunable.check(kernel))
        self._cancelled = threading.Event()
        self._running: Future[None] | None = None

    def request(self, at_once: bool = False) -> None:
        """Start computing the results that the current kernel and the pinned one still lack."""
        if current := self._state.current:
            self.cancel()
            self._cancelled = threading.Event()
            self._running = _thread.submit(self._run, current, self._cancelled, 0 if at_once else SETTLE_S)

    def cancel(self) -> None:
        self._cancelled.set()
        if self._running:
            self._running.cancel()

    def wait(self) -> None:
        with suppress(CancelledError):
            if self._running:
                self._running.result()

    def _run(self, current: RowKernel, cancelled: threading.Event, delay_s: float) -> None:
        cancelled.wait(delay_s)
        for built in filter(None, (current, self._state.pinned)):
            for step in (partial(self._check, cancelled=cancelled), self._compile, self._measure):
                if not cancelled.is_set():
                    step(built)
        if current.advice is None and not cancelled.is_set():
            advise = partial(current.profile.advise, cancelled.is_set)
            advice = result_or_error("advise on", current.kernel.name, advise)
            if not cancelled.is_set():
                current.advice = advice
                self._draw_if_shown(current)

    def _check(self, built: RowKernel, cancelled: threading.Event) -> None:
        if not built.needs_check or built.verdict:
            return
        if verdict := verdict_of(built, partial(self._check_kernel, built.kernel), cancelled):
            with self._state.lock:
                built.verdict, row = verdict, built.row
                if verdict.failure:
                    row.status = row.failed_check = f"failed its check: {reason_with_line(verdict.failure)}"
                self._draw()

    def _compile(self, built: RowKernel) -> None:
        if built.compiled is not None:
            return
        compiled, refined = result_or_error("compile", built.kernel.name, built.compile), built.profile
        if not isinstance(compiled, Error):
            refined = built.profile.with_registers(compiled.registers, compiled.spill_bytes)
            if self._viewer.tabs.value == "ptx" and built is self._state.current:
                ptx_listing(compiled, built.profile)  # cached, so the drawing below holds the lock briefly
        with self._state.lock:
            built.compiled, built.refined = compiled, refined
            self._draw_if_shown(built)

    def _measure(self, built: RowKernel) -> None:
        # A running search needs the GPU alone, and a kernel that failed its trial may crash this process.
        is_barred = built.kernel.target.simulated or self._tuner.has_gpu or built.row.status != OK
        if is_barred or built.measured is not None:
            return
        time = result_or_error("measure", built.kernel.name, partial(self._time, built))
        with self._state.lock:
            built.measured = time
            if not isinstance(time, Error):
                self._state.set_measured(built.row, time)
            self._draw()  # History has its row, even if the controls have moved on

    def _draw_if_shown(self, built: RowKernel) -> None:
        with self._state.lock:
            if built in (self._state.current, self._state.pinned):
                self._draw()


def _unproven_in(kernel: Kernel) -> list[str]:
    functions = kernel.functions if isinstance(kernel, IRKernel) else ()
    used = {family for function in functions for family in ir.instruction_families(function.body)}
    return sorted(used.difference(ir.PROVEN_INSTRUCTIONS))


def _time(built: RowKernel) -> float:
    if built.needs_check and not (built.row.had_trial or (built.verdict and built.verdict.passed)):
        raise Error("measure", built.kernel.name, "it is not checked, and a fault could end this process")
    if not (built.needs_check or built.row.had_trial) and (unproven := _unproven_in(built.kernel)):
        reason = f"it has unproven instructions ({', '.join(unproven)}), and a hang here could not be ended"
        raise Error("measure", built.kernel.name, f"{reason}. Tune measures in another process")
    if (predicted := built.profile.predicted_ms) > SLOWEST_MEASURED_MS:
        reason = f"it would hold the GPU for about {duration(predicted)} a run"
        raise Error("measure", built.kernel.name, reason)
    return float(built.kernel.time(*built.args).time_ms)
