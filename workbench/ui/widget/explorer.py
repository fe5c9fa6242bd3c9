"""`wb.explore`: controls above, the kernel's figures in the middle, and its views below."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import ipywidgets as widgets

from workbench import cost_model, sim
from workbench.api import HandwrittenCode
from workbench.errors import ArgumentError, Error, suggest
from workbench.runtime import Kernel, resolve_target
from workbench.runtime.launcher.arrays import device_among
from workbench.search.space.knobs import Space, SpacePoint
from workbench.search.trials import OK, Trial
from workbench.search.tunables.code import Excluded, reason_with_line
from workbench.search.tunables.registry import tunable_for
from workbench.targets import Target
from workbench.ui.pictures.canvas import Picture
from workbench.ui.views import summaries
from workbench.ui.views.line_notes import LineNotes, error_notes, notes_by_file
from workbench.ui.views.python_cell import as_function
from workbench.ui.widget.background import gc_paused, result_or_error
from workbench.ui.widget.controls import button, close_all, pane, replace_in_cell, row, set_class, set_visible
from workbench.ui.widget.deferred_results import DeferredResults
from workbench.ui.widget.history import HistoryRow, configuration_key
from workbench.ui.widget.knob_controls import KnobControls
from workbench.ui.widget.schedule_editor import ScheduleEditor, first_schedule
from workbench.ui.widget.source_editor import SourceEditor
from workbench.ui.widget.state import ExplorerState, RowKernel
from workbench.ui.widget.style import style_while_waiting, stylesheet
from workbench.ui.widget.tuner import Tuner
from workbench.ui.widget.verdicts import CheckVerdict, verdict_html
from workbench.ui.widget.viewer import Viewer, check_view

if TYPE_CHECKING:
    import pandas as pd

    from workbench.search.results import Result


def explore(
    program: Any,
    /,
    *args: Any,
    space: Space | str | None = None,
    target: Target | str | None = None,
    view: str | None = None,
    config: Mapping[str, Any] | None = None,
    start: Any = None,
    trials: int = 24,
    constants: Mapping[str, Any] | None = None,
    **named: Any,
) -> Explorer:
    """Open a notebook widget for changing a schedule or a source, and seeing the counters and the time.

    `args` are arrays or specs, and scalars; the arrays are never written. Other keywords go to the program,
    as do `constants`: use that for names which clash with this function's parameters.

    `program` may be code from `wb.from_cuda`, `from_ptx` or `from_ir`, with a NumPy function as the keyword
    `against` to check it by.

    space: `space(s, knob)` gives a control for each knob, and "auto" derives one. None gives an editor.
    config, start: the knobs' first values, and the editor's first schedule.
    view: the tab that opens first.
    trials: how many more configurations each press of Tune tries.
    """
    tunable = tunable_for("explore", program, args, {**(constants or {}), **named}, space)
    if not isinstance(trials, int) or trials < 1:
        raise ArgumentError("explore", tunable.name, f"`trials` is {trials!r}", "give a whole number above 0")
    resolved = resolve_target(target, device_among(tunable.args))
    state = ExplorerState(tunable, resolved, has_editor=space is None and tunable.has_schedules)
    explorer = Explorer(state, start, config or {}, view, trials)
    for old in replace_in_cell(explorer):
        explorer.inherit_edit(old)
    return explorer


class Explorer(widgets.VBox):
    """The widget that `explore` returns. Its attributes are up to date once a control's change returns."""

    def __init__(
        self, state: ExplorerState, start: Any, config: Mapping[str, Any], view: str | None, trials: int
    ) -> None:
        tunable, target, has_editor = state.tunable, state.target, state.has_editor
        self._state, self._tunable, self._lock = state, tunable, state.lock
        view = check_view(view or ("loops" if has_editor else state.language), state)
        start = first_schedule(tunable, target, start, has_editor)
        self._failure: Error | None = None  # why the controls' configuration does not build
        self._chooser: KnobControls | ScheduleEditor = (
            ScheduleEditor(
                start, tunable.base(target), target, partial(tunable.default, target), self._update
            )
            if has_editor
            else KnobControls(tunable.space(target), start, config, self._update)
        )
        self.source_editor = SourceEditor(state, self._update, self._draw, self.pick)
        self._changes_drawn = self._changes_searched = 0  # values of the source editor's `changes`
        self.tuner = Tuner(state, trials, self._on_search_start, self._on_trial, self._on_search_end)
        self.viewer = Viewer(state, view, self._draw, self.pick)
        self._deferred = DeferredResults(state, self.tuner, self.viewer, self._draw)
        self._pin = button("Pin", f"Keep this {tunable.noun}, to compare others with it", self._pin_pressed)
        self._problem, self._headline, self._waiting = pane(), pane("wb-live"), pane("wb-waiting")
        self._verdict, editing = pane("wb-live", "wb-verdict"), self.source_editor
        actions = row(
            *self._chooser.actions, self.tuner.button, self._pin, editing.button, *self.tuner.widgets
        )
        figures = widgets.VBox([self._waiting, self._headline])
        # All that changes its height comes below the source, which so stays still while the user types.
        above = [stylesheet(), self._chooser.widget, actions, editing.widget]
        super().__init__([*above, self._problem, self._verdict, figures, self.viewer.widget])
        self.add_class("wb-explorer")
        try:
            point = self._point()  # an invalid space function raises here, in the user's cell
            _check_config(point, config)
            self._set_point(point)
        except BaseException:
            self.close()
            raise

    @property
    def controls(self) -> dict[str, widgets.ValueWidget]:
        """A widget for each knob, by name. Setting its `value` moves the knob."""
        return self._chooser.controls if isinstance(self._chooser, KnobControls) else {}

    @property
    def editor(self) -> ScheduleEditor | None:
        return self._chooser if isinstance(self._chooser, ScheduleEditor) else None

    @property
    def config(self) -> dict[str, Any]:
        """The knobs' values, even if they are illegal together."""
        return {name: control.value for name, control in list(self.controls.items())}

    @property
    def kernel(self) -> Kernel | None:
        """The last kernel that built, in the variant that the arguments run. See `stale`."""
        return self._state.current.kernel if self._state.current else None

    @property
    def source(self) -> str:
        """The text in the source editor, even if it does not compile. Setting it edits the kernel."""
        return self.source_editor.text.value

    @source.setter
    def source(self, text: str) -> None:
        with self._lock:
            self.source_editor.set_source(text)

    @property
    def edited(self) -> bool:
        return self.source_editor.edit is not None

    @property
    def code(self) -> HandwrittenCode | None:
        """Hand-written CUDA or PTX with the present edit, to build or tune. None if the CUDA is generated."""
        code, edit = self._state.code, self._state.code_edit
        return code.with_source(edit) if code and edit is not None else code

    @property
    def report(self) -> sim.Report | None:
        """The report of a hand-written or edited kernel, once it has passed its check. See `wait`."""
        outcome = self._checked.outcome if self._checked else None
        return outcome if isinstance(outcome, sim.Report) else None

    @property
    def schedule(self) -> Any:
        """The kernel's Schedule, or None for hand-written code."""
        current = self._state.current
        return current.unedited.schedule if current and self._tunable.has_schedules else None

    @property
    def profile(self) -> cost_model.Profile | None:
        """The simulator's counters and prediction for the kernel."""
        return self._state.current.profile if self._state.current else None

    @property
    def error(self) -> Error | None:
        """Why the last step was refused, or the configuration does not build, or its check did not pass."""
        outcome = self._checked.outcome if self._checked else None
        unpassed = outcome if isinstance(outcome, Error) else None
        return (self.editor and self.editor.refusal) or self._failure or unpassed

    @property
    def stale(self) -> bool:
        """Whether the controls' configuration fails to build, so that any results shown are older ones."""
        return self._failure is not None

    @property
    def pinned(self) -> Kernel | None:
        return self._state.pinned.kernel if self._state.pinned else None

    @property
    def python(self) -> str:
        """The schedule as a function to paste."""
        return as_function(self.schedule) if self.schedule else ""

    @property
    def result(self) -> Result | None:
        """What the searches of the present code have found, all presses of Tune together."""
        return self.tuner.results.get(self._state.code_edit)

    @property
    def frame(self) -> pd.DataFrame:
        """A row for each configuration that was tried."""
        with self._lock:
            return self._state.history.frame()

    @property
    def view(self) -> str:
        return self.viewer.tabs.value

    @view.setter
    def view(self, name: str) -> None:
        self.viewer.tabs.value = check_view(name, self._state)

    def plot(self) -> Picture:
        """The time of each configuration that was tried."""
        with self._lock:
            return self._state.history.plot()

    def pick(self, row: int) -> None:
        """Go back to the configuration and the text that have this number in History and in `frame`."""
        with self._lock:
            self.source_editor.apply_typed()
            picked = self._state.history[row]
            choice = self._state.choice_of(picked)
            self.source_editor.keep(picked.text, picked.key)
            if isinstance(self._chooser, KnobControls) and isinstance(choice, dict):
                self._chooser.choose(choice)
            elif self.editor and not isinstance(choice, dict) and choice.steps != self.editor.schedule.steps:
                self.editor.load(choice)
            else:
                self._update()

    def revert(self) -> None:
        """Go back to the unedited source. History keeps the edit."""
        self.source_editor.revert()

    def inherit_edit(self, old: Explorer) -> None:
        """Offer to restore the last edit of a widget that this one replaces."""
        text = old.source_editor.last_text
        if text is not None and text != self.source and old._tunable.name == self._tunable.name:
            self.source_editor.offer(text)
            self._draw()

    def pin(self) -> None:
        """Keep the current kernel, to compare later ones with it."""
        self._set_pinned(self._state.current)

    def unpin(self) -> None:
        self._set_pinned(None)

    def tune(self, wait: bool = False) -> None:
        """Continue the search from the rows in History, then set the controls to the fastest."""
        self.tuner.start()
        if wait:
            self.wait()

    def stop(self) -> None:
        """End the search, and keep the best so far."""
        self.tuner.stop()

    def wait(self) -> None:
        """Block until the search and the background check, compilation, timing and advice have finished."""
        self.source_editor.apply_typed()
        self.tuner.wait()
        self._deferred.wait()

    def close(self) -> None:
        """Stop all work, and take the widget off the page. Its attributes keep their values."""
        if self.comm is not None:
            with self._lock:  # another thread may be drawing
                self.tuner.close()
                self.source_editor.close()
                self._deferred.cancel()
                super().close()
                close_all([*self.children, self.layout])

    def __repr__(self) -> str:
        what = f"controls for {', '.join(self.controls)}" if self.controls else "no controls"
        what = "a schedule editor" if self.editor else what
        return f"<Run this cell to explore {self._tunable.name}: {what}>"

    @property
    def _checked(self) -> CheckVerdict | None:
        return self._state.current.verdict if self._state.current and not self.stale else None

    def _point(self) -> SpacePoint:
        """Run the space, which gets hand-written code with its edit."""
        if self._state.code and isinstance(self._chooser, KnobControls):
            if self._state.code_edit != self.source_editor.edit and not self.tuner.running:
                self.tuner.status.value = ""  # it spoke of other text
            self._state.code_edit = self.source_editor.edit
            code: Any = self.code
            self._chooser.base = replace(code, target=self._state.target)
        return self._chooser.point()

    def _update(self) -> None:
        """Rebuild and redraw after a control or the source has changed."""
        with self._lock, gc_paused():
            self.source_editor.leave_configuration()
            point = result_or_error("run", "the space", self._point)
            if isinstance(point, Error):
                self._failure, self._state.history.current = point, None
                if not self._state.code:
                    self.source_editor.turn_to(None, None)
                self._draw()
            else:
                self._set_point(point)

    def _set_point(self, point: SpacePoint) -> None:
        """Add a configuration to History and build it, then draw its kernel or its error."""
        with self._lock:
            history, steps = self._state.history, point.returned.steps if self.editor else None
            attempt, editing = partial(result_or_error, "build", self._tunable.name), self.source_editor
            kernel: Any = point.error or attempt(partial(self._kernel_of, point.returned))
            if not self._state.code:
                generated = kernel if isinstance(kernel, Error) else attempt(lambda: kernel.source)
                key = configuration_key(point.labels, steps)
                editing.turn_to(key, generated if isinstance(generated, str) else None)
            row = history.current = history.add(point.config, point.labels, steps, editing.edit)
            if row.edit:
                editing.offer(row.edit.text, row)
            built: Any = kernel if isinstance(kernel, Error) else attempt(partial(self._build, kernel, row))
            self._failure = built if isinstance(built, Error) else None
            if isinstance(built, Error):
                row.status = f"illegal: {reason_with_line(built)}"
            else:
                self._state.current, row.predicted_ms = built, built.profile.predicted_ms
                row.status = row.status if row.had_trial else row.failed_check or OK
                self._deferred.request(at_once=editing.changes != self._changes_drawn)
            self._changes_drawn = editing.changes
            self._draw()

    def _kernel_of(self, build: Any) -> Kernel:
        return self._tunable.kernel_of(build, self._state.target).variant_for(*self._tunable.call_args)

    def _build(self, kernel: Kernel, row: HistoryRow) -> RowKernel:
        if row.edit and (code := self._state.code) is None:
            kernel = kernel.with_source(row.edit.text)
        elif row.edit and code and kernel.source == code.source != code.with_source(row.edit.text).source:
            reason, fix = "the space builds the unedited code", "let it call `build` on its first argument"
            raise ArgumentError("use", "the edit", reason, fix)
        return RowKernel(kernel, self._tunable.call_args, row)

    def _draw(self) -> None:
        with self._lock:
            if self.comm is None:  # drawing a late trial would make rows of History that nothing closes
                return
            current = self._state.current
            self.source_editor.draw(self._line_notes)
            context = 0 if self.source_editor.is_open else 1  # the editor marks an error's lines itself
            is_checked = current and current.needs_check and not self.stale
            self._problem.value = self._warning(context)
            self._verdict.value = verdict_html(self._checked, context) if is_checked else ""
            for part in (self._problem, self._verdict):
                set_visible(part, part.value)
            self._headline.value = summaries.headline(current, self._state.pinned) if current else ""
            self.viewer.draw()
            set_class(self._headline, "wb-stale", self.stale)
            set_class(self.viewer.pane, "wb-stale", self.stale and self.view != "history")
            self._waiting.value = style_while_waiting([*self.controls.values(), *self.viewer.controls])

    def _line_notes(self) -> LineNotes:
        """The marks of an error and the counters, for those that are of the source editor's text."""
        error, current = self.error, self._state.current
        files = [error_notes(error)] if error else []
        if current and not self.stale:
            files.append(notes_by_file(current.profile, with_requests=False)[0])
        notes: LineNotes = {}
        for file in files:
            if file and file.text.splitlines() == self.source_editor.source.splitlines():
                for line, here in file.notes.items():
                    notes.setdefault(line, []).extend(here)
        return notes

    def _warning(self, context: int) -> str:
        current, noun = self._state.current, self._tunable.noun
        if self._failure:
            remark = f"The results below are stale: they are those of the last {noun} that built."
            remark *= current is not None
            if isinstance(self._failure, Excluded):
                remark = f"This combination is not allowed. {remark}"
            return summaries.problem(self._failure, remark, context)
        if current and current.row.status not in (OK, current.row.failed_check):
            reason = f"its trial ended with “{current.row.status.rstrip('.')}”"
            return summaries.problem(Error("trust", f"this {noun}", reason))
        return ""

    def _set_pinned(self, profiled: RowKernel | None) -> None:
        with self._lock:
            self._state.pinned = profiled
            self._pin.description = "Unpin" if profiled else "Pin"
            self._draw()

    def _pin_pressed(self) -> None:
        self.unpin() if self._state.pinned else self.pin()

    def _on_search_start(self) -> None:
        self.source_editor.apply_typed()
        self._changes_searched = self.source_editor.changes

    def _on_trial(self, trial: Trial) -> None:
        with self._lock:
            in_sight = [shown.row for shown in (self._state.current, self._state.pinned) if shown]
            if self.view == "history" or self._state.row_of(trial) in in_sight:
                self._draw()

    def _on_search_end(self, best: HistoryRow | None) -> None:
        if self.comm is None:
            return
        self.source_editor.apply_typed()
        # The controls stay where they are if the user has gone on to edit the source.
        is_wanted = self.source_editor.changes == self._changes_searched
        is_wanted &= self._state.code_edit == self._state.searched_edit
        if best and is_wanted and best is not self._state.history.current:
            self.pick(best.number)
        else:
            self._deferred.request()  # nothing was measured while the search ran
            self._draw()


def _check_config(point: SpacePoint, config: Mapping[str, Any]) -> None:
    """Refuse a `config` that names a knob or a value which the space does not have."""
    for name, value in config.items():
        knob = point.knobs.get(name)
        if knob is None and not point.error:
            fix = suggest(name, point.knobs)
            raise ArgumentError("set", f"knob {name!r}", "the space has no such knob", fix)
        if knob is not None and not knob.matches(value):
            fix = f"use one of {', '.join(map(repr, knob.labels[:20]))}"
            raise ArgumentError("set", f"knob {name!r}", f"{value!r} is not among its choices", fix)
