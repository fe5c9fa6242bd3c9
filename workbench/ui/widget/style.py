"""Greying the results while a moved control waits for Python, as it does when another cell is running.

Python cannot act then, so the browser must. Each drawing comes with a style that applies only if a control
shows another choice than the one that was drawn.
"""

from __future__ import annotations

from collections.abc import Iterable

import ipywidgets as widgets


def style_while_waiting(controls: Iterable[widgets.Widget]) -> str:
    """Once any of these has moved, it sets two variables in their workbench. The stylesheet does the rest."""
    moved = []
    for control in controls:
        if selector := _once_moved(control):
            control.add_class(name := f"wb-{control.model_id}")
            moved.append(f".{name} {selector}")
    rule = f".wb-explorer:has({','.join(moved)}){{--waiting:1;--notice:visible}}"
    return f"<style>{rule}</style>" if moved else ""


def _once_moved(control: widgets.Widget) -> str:
    """What matches in ipywidgets' own HTML for the control only if it is not as Python has it."""
    if isinstance(control, widgets.Checkbox):
        return "input:not(:checked)" if control.value else "input:checked"
    place = control.value if isinstance(control, widgets.IntSlider) else getattr(control, "index", None)
    if place is None or control.comm is None:
        return ""
    if isinstance(control, widgets.ToggleButtons):
        return f'.mod-active:not([value="{place}"])'
    if isinstance(control, widgets.Dropdown):
        return f"option:checked:not(:nth-child({place + 1}))"
    return f'[aria-valuenow]:not([aria-valuenow="{place}.0"])'
