"""The schedule editor, in which the user picks a loop and applies a scheduling primitive to it."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import ipywidgets as widgets

from workbench import ir
from workbench.api import Schedule
from workbench.errors import ArgumentError, Error
from workbench.schedule import LoopInfo
from workbench.schedule.loop_nest import Nest
from workbench.schedule.primitives.balance import Segments
from workbench.schedule.primitives.online import one_pass_sums
from workbench.schedule.scatters import is_update
from workbench.schedule.state import State
from workbench.search.space.knobs import SpacePoint
from workbench.search.tunables.tunable import Tunable
from workbench.targets import BLOCK_AXES, THREAD_AXES, Target
from workbench.ui import markup
from workbench.ui.views import summaries
from workbench.ui.widget.background import result_or_error
from workbench.ui.widget.controls import button, labelled, pane, row, set_options, set_visible, toggle_buttons

# Each step, with what it does and the fields that it needs.
_STEPS = {
    "split": ("Make two loops of this one", ("factor", "outer", "inner")),
    "fuse": ("Make one loop of this one and the next inside it", ()),
    "reorder": ("Move this loop to the place of another", ("place",)),
    "bind": ("Spread this loop over blocks or threads", ("axis",)),
    "vectorize": ("Move this loop's elements in wide loads and stores", ()),
    "unroll": ("Write out every iteration", ()),
    "tensorize": ("Run this loop and the two inside it on tensor cores", ()),
    "stage": ("Keep what one iteration touches of a tensor close by", ("tensor", "scope", "pad")),
    "compute_at": ("Compute a producer inside this loop", ("producer",)),
    "inline": ("Compute a producer where it is read", ("producer",)),
    "online": ("Take a sum and the maximum or mean that it needs in one pass", ("subject",)),
    "factor": ("Reduce runs of a long row in a new tensor first", ("subject", "size")),
    "balance": ("Share the long rows of a ragged reduction among blocks", ("subject", "size")),
    "tournament": ("Find the largest elements in rounds", ("subject", "fan")),
    "scatter": ("Choose how updates are made: shared copies go at this loop", ("subject", "way", "copies")),
}
# The steps that suit only some tensors, each with the test for those. A step with none gets no button.
_SUITS: dict[str, Callable[[State, Nest], object]] = {
    "online": lambda state, nest: one_pass_sums(state, nest.name),
    "factor": lambda _, nest: nest.reduction_axes and not ir.nodes_of_kind(nest.tensor.body, ir.RaggedReduce),
    "balance": lambda _, nest: Segments.of(nest.tensor.body),
    "tournament": lambda _, nest: isinstance(nest.tensor.body, ir.Ranked),
    "scatter": lambda _, nest: is_update(nest.tensor),
}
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
        self, start: Schedule, plain: Schedule, default: Callable[[], Schedule], on_change: Callable[[], None]
    ) -> None:
        """`plain` is what Clear goes back to. It has a `layout` step for each permuted argument."""
        self.schedule, self._plain, self._on_change = start, plain, on_change
        self._undone: list[Schedule] = []
        self._earlier: list[Schedule] = []
        self.refusal: Error | None = None  # why the last step was rejected, if it was
        self.fields: dict[str, Any] = {
            "loop": labelled(widgets.Dropdown, "loop"),
            "step": toggle_buttons("", list(_STEPS)),
            "factor": labelled(widgets.IntText, "inner extent", "160px", value=32),
            "outer": labelled(widgets.Text, "outer loop", "170px", placeholder="any name"),
            "inner": labelled(widgets.Text, "inner loop", "170px", placeholder="any name"),
            "place": labelled(widgets.Dropdown, "to the place of"),
            "axis": labelled(widgets.Dropdown, "to", options=[*THREAD_AXES, *BLOCK_AXES]),
            "tensor": labelled(widgets.Dropdown, "tensor"),
            "scope": labelled(widgets.Dropdown, "in", options=["shared", "local"]),
            "pad": labelled(widgets.IntText, "pad rows by", "150px"),
            "producer": labelled(widgets.Dropdown, "producer"),
            "subject": labelled(widgets.Dropdown, "tensor"),
            "size": labelled(widgets.IntText, "terms in a run", "190px", value=1024),
            "fan": labelled(widgets.IntText, "split groups by", "170px", value=4),
            "way": labelled(widgets.Dropdown, "by", options=["shared", "atomic", "store"]),
            "copies": labelled(widgets.IntText, "copies", "130px", value=1),
        }
        self._subjects: dict[str, list[str]] = {}  # the tensors that each step of _SUITS suits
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
        for control in (loop, step, self.fields["way"]):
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

    def _siblings(self) -> list[str]:
        """The loops of the chosen loop's tensor, outermost first."""
        loops = self._loops()
        chosen = loops.get(self.fields["loop"].value)
        return [name for name, loop in loops.items() if chosen and loop.tensor == chosen.tensor]

    def _with_step(self) -> Schedule:
        """The schedule after the step that the fields describe."""
        values = {name: control.value for name, control in self.fields.items()}
        s: Any = self.schedule
        loop, siblings = values["loop"], self._siblings()
        match values["step"]:
            case "split":
                names = values["outer"].strip(), values["inner"].strip()
                if not any(names):
                    return s.split(loop, values["factor"])
                label = self._loops()[loop].label
                return s.split(loop, values["factor"], into=(names[0] or label, names[1] or label))
            case "fuse":
                if loop in siblings[-1:] or not siblings:
                    fix = "pick the outer loop of the two"
                    raise Error("fuse", repr(loop), "no loop stands inside it", fix)
                return s.fuse(loop, siblings[siblings.index(loop) + 1])
            case "tensorize":
                if len(loops := siblings[siblings.index(loop) :]) != 3:
                    fix = "pick the loop over a fragment's rows, with its columns and its terms inside it"
                    raise Error("tensorize", repr(loop), "it is not the third loop from the inside", fix)
                return s.tensorize(*loops)
            case "reorder":
                if values["place"] is None:
                    raise Error("reorder", repr(loop), "its tensor has no other loop", "split it first")
                order = [name for name in siblings if name != loop]
                order.insert(siblings.index(values["place"]), loop)
                return s.reorder(*order)
            case "bind":
                return s.bind(loop, values["axis"])
            case "stage":
                padding = {"pad": values["pad"]} if values["pad"] else {}
                return s.stage(values["tensor"], values["scope"], at=loop, **padding)
            case "compute_at":
                return s.compute_at(values["producer"], loop)
            case "inline":
                return s.inline(values["producer"])
            case "online":
                return s.online(values["subject"])
            case "factor":
                return s.factor(values["subject"], size=values["size"])
            case "balance":
                return s.balance(values["subject"], values["size"])
            case "tournament":
                return s.tournament(values["subject"], values["fan"])
            case "scatter":
                private = {"at": loop, "copies": values["copies"]} if values["way"] == "shared" else {}
                return s.scatter(values["subject"], values["way"], **private)
            case step:
                return getattr(s, step)(loop)

    def _draw(self, wanted: str | None = None) -> None:
        options = [(f"{name} ({_describe(loop)})", name) for name, loop in self._loops().items()]
        set_options(self.fields["loop"], options, wanted)
        self._refused.value = summaries.problem(self.refusal, "Nothing was changed.") if self.refusal else ""
        set_visible(self._refused, self.refusal)
        if not self.refusal:
            self.fields["outer"].value = self.fields["inner"].value = ""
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
        set_options(self.fields["producer"], producers := list(state.nests)[:-1])
        self._subjects = {
            step: [name for name, nest in state.nests.items() if suits(state, nest)]
            for step, suits in _SUITS.items()
        }
        has_halves = any(x.dtype.is_float and x.dtype.itemsize == 2 for x in state.graph.inputs)
        sums = [name for name, nest in state.nests.items() if has_halves and nest.reduction_axes]
        choices = {"compute_at": producers, "inline": producers, "tensorize": sums, **self._subjects}
        steps = [step for step in _STEPS if choices.get(step, True)]
        set_options(self.fields["step"], steps)
        self.fields["step"].tooltips = [_STEPS[step][0] for step in steps]

    def _draw_fields(self) -> None:
        others = [name for name in self._siblings() if name != self.fields["loop"].value]
        set_options(self.fields["place"], others)
        set_options(self.fields["subject"], self._subjects.get(step := self.fields["step"].value, []))
        needed = {"loop", "step", *_STEPS[step][1]}
        if self.fields["way"].value != "shared":
            needed.discard("copies")
        for name, control in self.fields.items():
            set_visible(control, name in needed)


def _describe(loop: LoopInfo) -> str:
    role = loop.axis or ("" if loop.kind == "serial" else str(loop.kind))
    return ", ".join(filter(None, [str(loop.extent), "reduction" * loop.is_reduction, role]))
