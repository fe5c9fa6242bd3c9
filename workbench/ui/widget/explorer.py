"""`wb.explore`: controls above, the kernel's figures in the middle, and its views below."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import ipywidgets as widgets

from workbench.api import Program, Schedule
from workbench.auto import default_schedule, derive
from workbench.errors import ArgumentError, Error, suggest
from workbench.runtime import Kernel, resolve_target
from workbench.runtime.arrays import device_among
from workbench.search.problems import as_program
from workbench.search.space.knobs import Point, Space
from workbench.search.trials import OK
from workbench.targets import Target
from workbench.ui.views import summaries
from workbench.ui.widget.history import Attempt
from workbench.ui.widget.background import collector_paused, outcome
from workbench.ui.widget.schedule_editor import Editor
from workbench.ui.widget.knob_controls import Knobs
from workbench.ui.widget.lifetime import close_all, replace_in_cell
from workbench.ui.widget.controls import button, pane, row, stylesheet
from workbench.ui.views.python_cell import as_cell, as_function
from workbench.ui.widget.state import Built, Scene
from workbench.ui.widget.deferred_results import SlowAnswers
from workbench.ui.widget.tuner import Request, Tuner
from workbench.ui.widget.viewer import Viewer, check_view
from workbench.ui.widget.style import style_while_waiting

if TYPE_CHECKING:
    import pandas as pd

    from workbench import cost_model
    from workbench.search.results import Result
    from workbench.search.trials import Trial
    from workbench.ui.pictures.canvas import Picture


def explore(
    program: Program,
    /,
    *args: Any,
    space: Space | str | None = None,
    target: Target | str | None = None,
    view: str | None = None,
    config: Mapping[str, Any] | None = None,
    start: Schedule | None = None,
    trials: int = 24,
    constants: Mapping[str, Any] | None = None,
    **named: Any,
) -> Explorer:
    """The notebook workbench: change a schedule, and see what becomes of it.

    `args` are arrays or specs, and scalars; the arrays are never written. Other keywords go to the program,
    as do `constants`, which is for names that this function has too.

    space: `space(s, knob)` gives a control for each knob, and "auto" derives one. None gives an editor.
    config, start: the knobs' first values, and the editor's first schedule.
    view: the tab that opens first.
    trials: how many more schedules each press of Tune tries.
    """
    named = {**(constants or {}), **named}
    graph, ordered = as_program(program, "explore").bind(*args, **named)
    if start is not None and (space is not None or not isinstance(start, Schedule)):
        reason = "`start` is a Schedule for the editor, which opens only if there is no space"
        raise ArgumentError("explore", program.name, reason, "pass a schedule as `start`, or a `space`")
    if not isinstance(trials, int) or trials < 1:
        raise ArgumentError("explore", program.name, f"`trials` is {trials!r}", "give a whole number above 0")
    resolved = resolve_target(target, device_among(ordered))
    plain = Schedule(graph).apply(start.to_json()) if start else Schedule(graph)
    chosen: Any = derive(graph, resolved) if isinstance(space, str) and space == "auto" else space
    request = Request(program, args, named, space if callable(space) else None, resolved, trials)
    first_view = check_view(view or ("loops" if space is None else "cuda"))
    explorer = Explorer(plain, ordered, chosen, config or {}, first_view, request)
    replace_in_cell(explorer)
    return explorer


class Explorer(widgets.VBox):
    """What `explore` returns. Its attributes are up to date as soon as a change of a control returns."""

    def __init__(
        self,
        start: Schedule,
        args: Sequence[Any],
        space: Space | None,
        config: Mapping[str, Any],
        view: str,
        request: Request,
    ) -> None:
        target, plain = request.target, Schedule(start.graph)
        self._name, self._args, self._target = start.graph.name, args, target
        cell = partial(as_cell, program=request.program, args=args, constants=request.named)
        self._scene = Scene(target, plain if space is None else None, cell)
        self._lock = self._scene.lock
        self._failure: Error | None = None  # why the controls' schedule does not build
        self._chooser: Knobs | Editor = (
            Editor(start, partial(default_schedule, plain, target), self._update)
            if space is None
            else Knobs(space, start, config, self._update)
        )
        self.tuner = Tuner(request, self._scene, self._saw_trial, self._tuned)
        self.viewer = Viewer(self._scene, view, self._draw, self.pick)
        self._answers = SlowAnswers(self._scene, self.tuner, self.viewer, self._draw)
        self._pin = button("Pin", "Keep this schedule, to compare others with it", self._pin_pressed)
        self._problem, self._headline, self._waiting = pane(), pane("wb-live"), pane("wb-waiting")
        actions = row(*self._chooser.actions, self.tuner.button, self._pin, *self.tuner.widgets)
        figures = widgets.VBox([self._waiting, self._headline])
        super().__init__(
            [stylesheet(), self._chooser.widget, actions, self._problem, figures, self.viewer.widget]
        )
        self.add_class("wb-explorer")
        try:
            point = self._chooser.point()  # a space that is no space at all raises here, in the user's cell
            _check_config(point, config)
            self._adopt(point)
        except BaseException:
            self.close()
            raise

    @property
    def controls(self) -> dict[str, widgets.ValueWidget]:
        """A widget for each knob, by name. Setting its `value` moves the knob."""
        return self._chooser.controls if isinstance(self._chooser, Knobs) else {}

    @property
    def editor(self) -> Editor | None:
        return self._chooser if isinstance(self._chooser, Editor) else None

    @property
    def config(self) -> dict[str, Any]:
        """The knobs' values, even if they are illegal together."""
        return {name: control.value for name, control in list(self.controls.items())}

    @property
    def kernel(self) -> Kernel | None:
        """The last kernel that built, in the variant that the arguments run. See `stale`."""
        return self._scene.current.kernel if self._scene.current else None

    @property
    def schedule(self) -> Schedule | None:
        return self.kernel.schedule if self.kernel else None

    @property
    def profile(self) -> cost_model.Profile | None:
        """The simulator's counters and prediction for the kernel."""
        return self._scene.current.profile if self._scene.current else None

    @property
    def error(self) -> Error | None:
        """Why the editor refused the last step, or else why the controls' schedule does not build."""
        return (self.editor and self.editor.refusal) or self._failure

    @property
    def stale(self) -> bool:
        """Whether the results are those of an earlier schedule than that of the controls."""
        return self._failure is not None

    @property
    def pinned(self) -> Kernel | None:
        return self._scene.pinned.kernel if self._scene.pinned else None

    @property
    def python(self) -> str:
        """The schedule as a function to paste."""
        return as_function(self.kernel.schedule) if self.kernel else ""

    @property
    def result(self) -> Result | None:
        """What the searches have found, all presses of Tune together."""
        return self.tuner.result

    @property
    def frame(self) -> pd.DataFrame:
        """A row for each schedule that was tried."""
        with self._lock:
            return self._scene.attempts.frame()

    @property
    def view(self) -> str:
        return self.viewer.tabs.value

    @view.setter
    def view(self, name: str) -> None:
        self.viewer.tabs.value = check_view(name)

    def plot(self) -> Picture:
        """The time of each schedule that was tried."""
        with self._lock:
            return self._scene.attempts.plot()

    def pick(self, row: int) -> None:
        """Go back to the schedule that has this number in History and in `frame`."""
        with self._lock:
            choice = self._scene.choice_of(self._scene.attempts[row])
            if isinstance(self._chooser, Knobs) and isinstance(choice, dict):
                self._chooser.choose(choice)
            elif self.editor and isinstance(choice, Schedule) and choice.steps != self.editor.schedule.steps:
                self.editor.load(choice)

    def pin(self) -> None:
        """Keep the current kernel, to compare later ones with it."""
        self._set_pinned(self._scene.current)

    def unpin(self) -> None:
        self._set_pinned(None)

    def tune(self, wait: bool = False) -> None:
        """Search on from all that was tried, and end by setting the controls to the fastest."""
        self.tuner.start()
        if wait:
            self.wait()

    def stop(self) -> None:
        """End the search, and keep the best so far."""
        self.tuner.stop()

    def wait(self) -> None:
        """Return once the search, the compiler and the GPU have all answered."""
        self.tuner.wait()
        self._answers.wait()

    def close(self) -> None:
        """Stop all work, and take the widget off the page. Its attributes keep their values."""
        if self.comm is not None:
            with self._lock:  # another thread may be drawing
                self.tuner.close()
                self._answers.cancel()
                super().close()
                close_all([*self.children, self.layout])

    def __repr__(self) -> str:
        what = f"controls for {', '.join(self.controls)}" if self.controls else "a schedule editor"
        return f"<Run this cell to explore {self._name}: {what}>"

    def _update(self) -> None:
        with self._lock, collector_paused():
            point = outcome("run", "the space", self._chooser.point)
            if isinstance(point, Error):
                self._failure, self._scene.attempts.current = point, None
                self._draw()
            else:
                self._adopt(point)

    def _adopt(self, point: Point) -> None:
        with self._lock:
            attempts, steps = self._scene.attempts, point.schedule.steps if self.editor else None
            attempt = attempts.current = attempts.note(point.config, point.labels, steps)
            build = partial(self._build, point.schedule, attempt)
            built: Built | Error = point.error or outcome("build", self._name, build)
            self._failure = built if isinstance(built, Error) else None
            if isinstance(built, Error):
                attempt.status = f"illegal: {built.reason}"
            else:
                self._scene.current, attempt.predicted_ms = built, built.profile.predicted_ms
                attempt.status = attempt.status if attempt.had_trial else OK
                self._answers.ask()
            self._draw()

    def _build(self, built: Schedule | Kernel, attempt: Attempt) -> Built:
        kernel = built.on(self._target) if isinstance(built, Kernel) else Kernel(built, self._target)
        return Built(kernel, self._args, attempt)

    def _draw(self) -> None:
        with self._lock:
            if self.comm is None:  # drawing a late trial would make rows of History that nothing closes
                return
            current = self._scene.current
            self._problem.value = self._warning()
            self._problem.layout.display = None if self._problem.value else "none"
            self._headline.value = summaries.headline(current, self._scene.pinned) if current else ""
            self.viewer.draw()
            for each, is_stale in ((self._headline, True), (self.viewer.pane, self.view != "history")):
                (each.add_class if self.stale and is_stale else each.remove_class)("wb-stale")
            self._waiting.value = style_while_waiting([*self.controls.values(), *self.viewer.controls])

    def _warning(self) -> str:
        current = self._scene.current
        if self._failure:
            remark = "The results below are stale: they are those of the last schedule that built."
            return summaries.problem(self._failure, remark if current else "")
        if current and current.row.status != OK:
            reason = f"its trial ended with “{current.row.status.rstrip('.')}”"
            return summaries.problem(Error("vouch for", "this schedule", reason))
        return ""

    def _set_pinned(self, snapshot: Built | None) -> None:
        with self._lock:
            self._scene.pinned = snapshot
            self._pin.description = "Unpin" if snapshot else "Pin"
            self._draw()

    def _pin_pressed(self) -> None:
        self.unpin() if self._scene.pinned else self.pin()

    def _saw_trial(self, trial: Trial) -> None:
        with self._lock:
            in_sight = [each.row for each in (self._scene.current, self._scene.pinned) if each]
            if self.view == "history" or self._scene.row_of(trial) in in_sight:
                self._draw()

    def _tuned(self, best: Attempt | None) -> None:
        if self.comm is None:
            return
        if best and best is not self._scene.attempts.current:
            self.pick(best.number)
        else:
            self._answers.ask()  # nothing was measured while the search ran
            self._draw()


def _check_config(point: Point, config: Mapping[str, Any]) -> None:
    for name, value in config.items():
        knob = point.knobs.get(name)
        if knob is None and not point.error:
            raise ArgumentError(
                "set", f"knob {name!r}", "the space has no such knob", suggest(name, point.knobs)
            )
        if knob is not None and not knob.matches(value):
            fix = f"use one of {', '.join(map(repr, knob.labels[:20]))}"
            raise ArgumentError("set", f"knob {name!r}", f"{value!r} is not among its choices", fix)
