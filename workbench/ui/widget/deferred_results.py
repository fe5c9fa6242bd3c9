"""What follows a move once the controls rest: NVRTC's figures, the GPU's time, and the advice."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial

from workbench.errors import Error
from workbench.search.trials import OK
from workbench.ui.widget.background import Latest, on_this_device, outcome
from workbench.ui.ptx import ptx_listing
from workbench.ui.widget.state import Built, Scene
from workbench.ui.widget.tuner import Tuner
from workbench.ui.widget.viewer import Viewer
from workbench.ui.formatting import duration

SLOWEST_MEASURED_MS = 200  # a launch cannot be interrupted, and an unscheduled kernel may take hours


class SlowAnswers(Latest):
    """Answers go to the snapshot that asked, so a late one can never replace a newer one."""

    def __init__(self, scene: Scene, tuner: Tuner, viewer: Viewer, draw: Callable[[], None]) -> None:
        super().__init__()
        self._scene, self._tuner, self._viewer, self._draw = scene, tuner, viewer, draw
        self._time = on_this_device(scene.attempts.target, _time)

    def ask(self) -> None:
        """Fill in what the current kernel lacks, and the pinned one if the controls left it too soon."""
        if current := self._scene.current:
            self.submit(partial(self._answer, current))

    def _answer(self, current: Built, overtaken: threading.Event) -> None:
        for built in filter(None, (current, self._scene.pinned)):
            for step in (self._compile, self._measure):
                if not overtaken.is_set():
                    step(built)
        if current.advice is None and not overtaken.is_set():
            advise = partial(current.profile.advise, overtaken.is_set)
            advice = outcome("advise on", current.kernel.graph.name, advise)
            if not overtaken.is_set():
                current.advice = advice
                self._draw_if_shown(current)

    def _compile(self, built: Built) -> None:
        if built.compiled is not None:
            return
        compiled, informed = outcome("compile", built.kernel.graph.name, built.compile), built.profile
        if not isinstance(compiled, Error):
            informed = built.profile.with_registers(compiled.registers, compiled.spill_bytes)
            if self._viewer.tabs.value == "ptx" and built is self._scene.current:
                ptx_listing(compiled, built.profile)  # cached, so the drawing below holds the lock briefly
        with self._scene.lock:
            built.compiled, built.informed = compiled, informed
            self._draw_if_shown(built)

    def _measure(self, built: Built) -> None:
        # A search has the GPU to itself, and a kernel that failed its trial may harm the process.
        is_barred = built.kernel.target.simulated or self._tuner.has_gpu or built.row.status != OK
        if is_barred or built.measured is not None:
            return
        time = outcome("measure", built.kernel.graph.name, partial(self._time, built))
        with self._scene.lock:
            built.measured = time
            if not isinstance(time, Error):
                self._scene.measure(built.row, time)
            self._draw()  # History has its row, even if the controls have moved on

    def _draw_if_shown(self, built: Built) -> None:
        with self._scene.lock:
            if built in (self._scene.current, self._scene.pinned):
                self._draw()


def _time(built: Built) -> float:
    if (predicted := built.profile.predicted_ms) > SLOWEST_MEASURED_MS:
        reason = f"it would hold the GPU for about {duration(predicted)} a run"
        raise Error("measure", built.kernel.graph.name, reason)
    return float(built.kernel.time(*built.args).time_ms)
