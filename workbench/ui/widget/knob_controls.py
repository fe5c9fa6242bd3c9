"""A control for each knob of a space."""

import numbers
from collections.abc import Callable, Mapping
from typing import Any

import ipywidgets as widgets
import traitlets

from workbench.search.space.knobs import FEW_CHOICES, Knob, Space, SpacePoint, configure
from workbench.search.space.labels import Label, text_of
from workbench.ui.widget.controls import close_all, labelled, row

_MOST_BUTTONS, _BUTTONS_TEXT = 4, 60  # more choices, or more characters in all, go into a menu


class _Selection(widgets.ValueWidget):
    """A mixin that selects by position, as ipywidgets' comparison takes 1 for True and fails on arrays."""

    knob: Knob
    labels: list[Label]

    def set_knob(self, knob: Knob) -> None:
        self.knob, self.labels = knob, _ordered_labels(knob)
        with self.hold_sync():
            self.options = _options(knob)

    @traitlets.validate("value")
    def _validate_value(self, proposal: Any) -> Any:
        if self.index is None or proposal.value is self.options[self.index][1]:
            return proposal.value
        if not (matches := self.knob.matches(proposal.value)):
            raise traitlets.TraitError(f"{proposal.value!r} is not among the choices of {self.knob.name!r}")
        self.index: int | None = self.labels.index(matches[0])
        return self.knob.by_label[matches[0]]

    @traitlets.observe("value")
    def _propagate_value(self, change: Any) -> None:
        if change.new is None and None in self.labels:  # traitlets does not validate None
            self.index = self.labels.index(None)


class ToggleButtons(_Selection, widgets.ToggleButtons):
    pass


class SelectionSlider(_Selection, widgets.SelectionSlider):
    pass


class Dropdown(_Selection, widgets.Dropdown):
    pass


def _kind_for(knob: Knob) -> type[widgets.ValueWidget]:
    """The type of control that suits a knob's choices."""
    choices = knob.choices
    if isinstance(choices, range) and len(choices) > FEW_CHOICES:
        return widgets.IntSlider
    if len(choices) == 2 and all(isinstance(choice, bool) for choice in choices):
        return widgets.Checkbox
    if len(choices) > 3 and all(isinstance(choice, numbers.Real) and choice == choice for choice in choices):
        return SelectionSlider
    fits = len(choices) <= _MOST_BUTTONS and sum(len(str(label)) for label in knob.labels) <= _BUTTONS_TEXT
    return ToggleButtons if fits else Dropdown


def _ordered_labels(knob: Knob) -> list[Label]:
    is_slider = _kind_for(knob) is SelectionSlider
    return sorted(knob.labels, key=knob.by_label.__getitem__) if is_slider else list(knob.labels)


def _options(knob: Knob) -> list[tuple[str, Any]]:
    return [(text_of(knob.by_label[label], label), knob.by_label[label]) for label in _ordered_labels(knob)]


def _control_for(knob: Knob) -> widgets.ValueWidget:
    kind = _kind_for(knob)
    if kind is widgets.Checkbox:
        return widgets.Checkbox(description=knob.name, indent=False, layout={"width": "auto"})
    slider_width = f"calc({len(knob.name)}ch + 190px)"
    if isinstance(values := knob.choices, range) and kind is widgets.IntSlider:
        low, high = sorted((values[0], values[-1]))
        return labelled(kind, knob.name, slider_width, min=low, max=high, step=abs(values.step))
    width = {SelectionSlider: slider_width, ToggleButtons: "auto", Dropdown: "max-content"}[kind]
    control = labelled(kind, knob.name, width, options=_options(knob))
    if kind is ToggleButtons:
        control.style.button_width = "auto"
    control.set_knob(knob)
    return control


class KnobControls:
    """One control for each knob of a search space, updated as knobs appear, change or disappear."""

    def __init__(
        self, space: Space, base: Any, config: Mapping[str, Any], on_change: Callable[[], None]
    ) -> None:
        self.space, self.base, self._on_change = space, base, on_change
        self.controls: dict[str, widgets.ValueWidget] = {}
        self.widget = row()
        self.actions: tuple[widgets.Button, ...] = ()
        self._wanted = dict(config)  # kept when a knob disappears, so that it returns with its old value
        self._chosen = set(config)  # the knobs that were set, where the others only took their defaults
        self._knobs: dict[str, Knob] = {}
        self._adjusting = False

    def point(self) -> SpacePoint:
        """Run the space with the controls' values, and update the controls to the knobs that it used."""
        point = configure(self.space, self.base, self._wanted)
        self._adjusting = True
        try:
            self._sync_controls(point)
        finally:
            self._adjusting = False
        return point

    def choose(self, config: Mapping[str, Any]) -> None:
        """Move several controls, with one redraw."""
        self._wanted |= config
        self._chosen.update(config)
        if any(isinstance(label, str) for label in config.values()):  # another algorithm has its own defaults
            self._wanted = {name: self._wanted[name] for name in self._chosen}
        self._on_change()

    def _sync_controls(self, point: SpacePoint) -> None:
        # A space that fails never gets to its later knobs. They stay, so that the controls do not jump about.
        knobs = self._knobs | point.knobs if point.error else point.knobs
        controls = {name: self._control(knob) for name, knob in knobs.items()}
        for name, label in point.labels.items():
            if isinstance(control := controls[name], _Selection):
                control.index = control.labels.index(label)
                control.value = control.options[control.index][1]
            else:
                control.value = label
        gone = [control for name, control in self.controls.items() if controls.get(name) is not control]
        self._knobs = knobs
        self._wanted |= point.labels
        self.controls.clear()
        self.controls.update(controls)
        self.widget.children = tuple(controls.values())
        close_all(gone)

    def _control(self, knob: Knob) -> widgets.ValueWidget:
        """The knob's control: the existing one if it still suits the knob, and else a new one."""
        control = self.controls.get(knob.name)
        has_changed = control is not None and knob.labels != self._knobs[knob.name].labels
        kind = _kind_for(knob)
        if control is None or type(control) is not kind or (has_changed and kind is widgets.IntSlider):
            control = _control_for(knob)
            control.observe(self._moved, "index" if isinstance(control, _Selection) else "value")
        elif isinstance(control, _Selection) and knob is not control.knob:
            control.set_knob(knob)
        return control

    def _moved(self, change: Any) -> None:
        if self._adjusting or change.new is None:
            return
        control, name = change.owner, change.owner.description
        if isinstance(control, _Selection):
            self.choose({name: control.labels[change.new]})
        elif isinstance(control, widgets.IntSlider):  # a typed number may lie between two steps
            self.choose({name: change.new - (change.new - control.min) % control.step})
        else:
            self.choose({name: change.new})
