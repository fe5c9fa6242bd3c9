"""A control for each knob of a space."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping
from typing import Any

import ipywidgets as widgets

from workbench.search.spaces import Knob, Point, Space, configure
from workbench.ui.lifetime import close_all
from workbench.ui.parts import buttons_for, labelled, row

_MOST_BUTTONS, _BUTTONS_TEXT = 4, 60  # more choices, or more characters in all, go into a menu


def _kind_for(knob: Knob) -> type[widgets.ValueWidget]:
    choices = list(knob.by_label.values())
    if len(choices) == 2 and all(isinstance(choice, bool) for choice in choices):
        return widgets.Checkbox
    if len(choices) > 3 and all(isinstance(choice, numbers.Real) for choice in choices):
        return widgets.SelectionSlider
    fits = len(choices) <= _MOST_BUTTONS and sum(len(str(label)) for label in knob.labels) <= _BUTTONS_TEXT
    return widgets.ToggleButtons if fits else widgets.Dropdown


def _options(knob: Knob) -> list[tuple[str, Any]]:
    options = [(str(label), choice) for label, choice in knob.by_label.items()]
    return (
        sorted(options, key=lambda pair: pair[1]) if _kind_for(knob) is widgets.SelectionSlider else options
    )


def _control_for(knob: Knob) -> widgets.ValueWidget:
    kind = _kind_for(knob)
    if kind is widgets.Checkbox:
        return widgets.Checkbox(description=knob.name, indent=False, layout={"width": "auto"})
    if kind is widgets.ToggleButtons:
        return buttons_for(knob.name, _options(knob))
    return labelled(kind, knob.name, options=_options(knob))


class Knobs:
    """Runs the space with the controls' values. Controls come, go and change as the space asks."""

    def __init__(
        self, space: Space, plain: Any, config: Mapping[str, Any], on_change: Callable[[], None]
    ) -> None:
        self.space, self._plain, self._on_change = space, plain, on_change
        self.controls: dict[str, widgets.ValueWidget] = {}
        self.widget = row()
        self.actions: tuple[widgets.Button, ...] = ()
        self._wanted = dict(config)  # it outlasts the controls, so a knob that comes back has its old value
        self._knobs: dict[str, Knob] = {}
        self._adjusting = False

    def point(self) -> Point:
        """Run the space, and make the controls agree with what it asked."""
        point = configure(self.space, self._plain, self._wanted)
        self._adjusting = True
        try:
            self._follow(point)
        finally:
            self._adjusting = False
        return point

    def choose(self, config: Mapping[str, Any]) -> None:
        """Move several controls, with one redraw."""
        self._wanted |= config
        self._on_change()

    def _follow(self, point: Point) -> None:
        # A space that fails never gets to its later knobs. They stay, so that the controls do not jump about.
        knobs = self._knobs | point.knobs if point.error else point.knobs
        controls = {name: self._control(knob) for name, knob in knobs.items()}
        for name, value in point.config.items():
            _select(controls[name], value)
        gone = [control for name, control in self.controls.items() if controls.get(name) is not control]
        self._knobs = knobs
        self._wanted |= point.config
        self.controls.clear()
        self.controls.update(controls)
        self.widget.children = tuple(controls.values())
        close_all(gone)

    def _control(self, knob: Knob) -> widgets.ValueWidget:
        control = self.controls.get(knob.name)
        if control is None or type(control) is not _kind_for(knob):
            control = _control_for(knob)
            control.observe(lambda change: self._moved(knob.name, change.new), "value")
        elif knob.labels != self._knobs[knob.name].labels and not isinstance(control, widgets.Checkbox):
            with control.hold_sync():
                control.options = _options(knob)
        return control

    def _moved(self, name: str, value: Any) -> None:
        if not self._adjusting:
            self.choose({name: value})


def _select(control: widgets.ValueWidget, value: Any) -> None:
    """By position where that is needed: to ipywidgets, a value of None means that nothing is chosen."""
    control.value = value
    if value is None:
        control.index = [choice for _, choice in control.options].index(None)
