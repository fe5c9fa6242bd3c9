"""The schedule editor, in which the user picks a loop and applies a scheduling primitive to it."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import ipywidgets as widgets

from workbench.api import Schedule
from workbench.errors import ArgumentError, Error
from workbench.schedule import LoopInfo
from workbench.search.space.knobs import SpacePoint
from workbench.search.tunables.tunable import Tunable
from workbench.targets import BLOCK_AXES, THREAD_AXES, Target
from workbench.ui import markup
from workbench.ui.views import summaries
from workbench.ui.widget.background import result_or_error
from workbench.ui.widget.controls import button, labelled, pane, row, set_options, set_visible, toggle_buttons
from workbench.ui.widget.editor_steps import STEPS, needed_fields, offered_steps, subjects_of, with_step

_MOST_UNDOS = 500


def first_schedule(tunable: Tunable, target: Target, start: Any, has_editor: bool) -> Any:
    """The schedule to start from: the steps of `start` applied to this program, or else the plain loops."""
    if start is not None and not (has_editor and isinstance(start, Schedule)):
        reason = "`start` is a Schedule for the editor, which opens only if there is no space"
        raise ArgumentError("explore", tunable.name, reason, "pass a schedule as `start`, or a `space`")
    if start is None:
        return tunable.base(target)
    restored = tunable.restore(start.to_json())
    is_same_program = start.graph.fingerprint == restored.graph.fingerprint
    return restored.with_notes(start.notes) if is_same_program else restored


class ScheduleEditor:
    """Builds a schedule step by step, with undo. `fields` holds the controls that describe the next step."""

    def __init__(
        self,
        start: Schedule,
        plain: Schedule,
        target: Target,
        default: Callable[[], Schedule],
        on_change: Callable[[], None],
    ) -> None:
        """`plain` is what Clear goes back to. It has a `layout` step for each permuted argument."""
        self.schedule, self._plain, self._on_change = start, plain, on_change
        self._target = target
        self._undone: list[Schedule] = []
        self._earlier: list[Schedule] = []
        self.refusal: Error | None = None  # why the last step was rejected, if it was
        self.fields: dict[str, Any] = {
            "loop": labelled(widgets.Dropdown, "loop"),
            "step": toggle_buttons("", list(STEPS)),
            "factor": labelled(widgets.IntText, "inner extent", "160px", value=32),
            "outer": labelled(widgets.Text, "outer loop", "170px", placeholder="any name"),
            "inner": labelled(widgets.Text, "inner loop", "170px", placeholder="any name"),
            "place": labelled(widgets.Dropdown, "to the place of"),
            "axis": labelled(widgets.Dropdown, "to", options=[*THREAD_AXES, *BLOCK_AXES]),
            "tensor": labelled(widgets.Dropdown, "tensor"),
            "scope": labelled(widgets.Dropdown, "in", options=["shared", "local"]),
            "pad": labelled(widgets.IntText, "pad rows by", "150px"),
            "buffers": labelled(widgets.IntText, "buffers", "130px", value=1),
            "swizzle": labelled(widgets.Checkbox, "swizzle", indent=False),
            "bulk": labelled(widgets.Checkbox, "bulk copy", indent=False),
            "instruction": labelled(widgets.Dropdown, "with", options=["mma", "wgmma"]),
            "band": labelled(widgets.IntText, "rows in a band", "170px", value=8),
            "blocks": labelled(widgets.IntText, "blocks", "140px", value=target.multiprocessors),
            "name": labelled(widgets.Text, "new tensor", "170px", placeholder="any name"),
            "over": labelled(widgets.SelectMultiple, "over", rows=4),
            "part": labelled(widgets.IntText, "part", "110px"),
            "rounded": labelled(widgets.Checkbox, "in its 16-bit type", indent=False),
            "producer": labelled(widgets.Dropdown, "producer"),
            "subject": labelled(widgets.Dropdown, "tensor"),
            "size": labelled(widgets.IntText, "terms in a run", "190px", value=1024),
            "fan": labelled(widgets.IntText, "split groups by", "170px", value=4),
            "way": labelled(widgets.Dropdown, "by", options=["shared", "atomic", "store"]),
            "copies": labelled(widgets.IntText, "copies", "130px", value=1),
        }
        load_default = partial(self._try_load, default)
        self.buttons = {
            "apply": button("Apply", "Take this step", self.apply),
            "undo": button("Undo", "Take back the last change", self.undo),
            "redo": button("Redo", "Make that change again", self.redo),
            "clear": button("Clear", "Go back to the plain loops", lambda: self.load(plain)),
            "default": button("Default schedule", "Load the schedule that a plain call runs", load_default),
        }
        self.buttons["apply"].button_style = "primary"
        self._steps, self._refused = pane("wb-copy", "wb-steps"), pane()
        loop, step, *details = self.fields.values()
        apply, *self.actions = self.buttons.values()
        self.widget = widgets.VBox([row(loop, step), row(*details, apply), self._refused, self._steps])
        for control in (loop, step, self.fields["way"], self.fields["scope"]):
            control.observe(lambda _: self._draw_fields(), "value")
        self._draw(wanted=self._first_of_last_tensor(self._loops()))

    def point(self) -> SpacePoint:
        return SpacePoint({}, {}, self.schedule)

    def apply(self) -> None:
        """Take the step that the fields describe. If it is refused, the schedule stays as it was."""
        self._try_load(self._with_step)

    def load(self, schedule: Schedule) -> None:
        """Replace the schedule, in a way that Undo takes back."""
        self._earlier = [*self._earlier[-_MOST_UNDOS:], self.schedule]
        self._undone = []
        self._set_schedule(schedule)

    def undo(self) -> None:
        if self.refusal:
            self._set_refusal(None)
        elif self._earlier:
            self._undone.append(self.schedule)
            self._set_schedule(self._earlier.pop())

    def redo(self) -> None:
        if self._undone:
            self._earlier.append(self.schedule)
            self._set_schedule(self._undone.pop())

    def _try_load(self, make: Callable[[], Schedule]) -> None:
        if isinstance(schedule := result_or_error("take", "this step", make), Error):
            self._set_refusal(schedule)
        else:
            self.load(schedule)

    def _set_refusal(self, refusal: Error | None) -> None:
        self.refusal = refusal
        self._draw()

    def _set_schedule(self, schedule: Schedule) -> None:
        old = set(self._loops())
        self.schedule, self.refusal = schedule, None
        self._draw(wanted=self._first_of_last_tensor([name for name in self._loops() if name not in old]))
        self._on_change()

    def _loops(self) -> dict[str, LoopInfo]:
        """The schedule's loops, by the shortest name that a step accepts."""
        several = len(self.schedule.graph.tensors) > 1 or len(self.schedule.state.nests) > 1
        return {loop.name if several else loop.label: loop for loop in self.schedule.loops}

    def _first_of_last_tensor(self, names: Collection[str]) -> str | None:
        """Of these loops, the one to offer for the next step."""
        tensors = {name: loop.tensor for name, loop in self._loops().items() if name in names}
        return next((name for name in tensors if tensors[name] == [*tensors.values()][-1]), None)

    def _siblings(self) -> dict[str, LoopInfo]:
        """The loops of the chosen loop's tensor, outermost first."""
        loops = self._loops()
        chosen = loops.get(self.fields["loop"].value)
        return {name: loop for name, loop in loops.items() if chosen and loop.tensor == chosen.tensor}

    def _values(self) -> dict[str, Any]:
        """The values of the fields that the chosen step needs."""
        values = {name: control.value for name, control in self.fields.items()}
        return {name: values[name] for name in ("loop", "step", *needed_fields(values, self._target))}

    def _with_step(self) -> Schedule:
        return with_step(self.schedule, self._values(), self._siblings())

    def _draw(self, wanted: str | None = None) -> None:
        options = [(f"{name} ({_describe(loop)})", name) for name, loop in self._loops().items()]
        set_options(self.fields["loop"], options, wanted)
        self._refused.value = summaries.problem(self.refusal, "Nothing was changed.") if self.refusal else ""
        set_visible(self._refused, self.refusal)
        if not self.refusal:
            self.fields["outer"].value = self.fields["inner"].value = self.fields["name"].value = ""
        self._draw_tensors()
        self._draw_fields()
        self.buttons["undo"].disabled = not (self._earlier or self.refusal)
        self.buttons["redo"].disabled = not self._undone
        self.buttons["clear"].disabled = self.schedule.steps == self._plain.steps
        hint = markup.paragraph("No steps yet. Pick a loop and a step, then press Apply.", quiet=True)
        steps = markup.highlighted([f".{step}" for step in self.schedule.steps], "python")
        self._steps.value = f"<pre>s<span>{'</span><span>'.join(steps)}</span></pre>" if steps else hint

    def _draw_tensors(self) -> None:
        """Offer the tensors that the schedule has now. `precompute` and `inline` change them."""
        state = self.schedule.state
        reads = [buffer.name for buffer in (*state.graph.inputs, *state.aliases.values())]
        inlined = [name for name, nest in state.inlined.items() if state.can_fill_a_tile(nest)]
        set_options(self.fields["tensor"], list(dict.fromkeys([*reads, *state.nests, *inlined])))
        set_options(self.fields["producer"], list(state.nests)[:-1])
        set_options(self.fields["step"], steps := offered_steps(state))
        self.fields["step"].tooltips = [STEPS[step].purpose for step in steps]

    def _draw_fields(self) -> None:
        siblings = tuple(self._siblings())
        set_options(self.fields["place"], [name for name in siblings if name != self.fields["loop"].value])
        set_options(self.fields["subject"], subjects_of(self.fields["step"].value, self.schedule.state))
        if self.fields["over"].options != siblings:  # setting them clears the selection
            self.fields["over"].options = siblings
        needed = self._values()
        for name, control in self.fields.items():
            set_visible(control, name in needed)


def _describe(loop: LoopInfo) -> str:
    role = loop.axis or ("" if loop.kind == "serial" else str(loop.kind))
    return ", ".join(filter(None, [str(loop.extent), "reduction" * loop.is_reduction, role]))
