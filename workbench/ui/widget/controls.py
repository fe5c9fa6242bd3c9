"""Making, changing and closing controls. All are stock ipywidgets, so the widget runs wherever those do."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import ipywidgets as widgets
from IPython import get_ipython

_by_cell: dict[str, tuple[str, list[widgets.Widget]]] = {}  # each cell's last run id and widgets


def row(*children: widgets.Widget) -> widgets.HBox:
    return widgets.HBox(
        children, layout={"flex_flow": "row wrap", "grid_gap": "2px 12px", "align_items": "center"}
    )


def pane(*classes: str) -> widgets.HTML:
    """An HTML widget with the CSS class "wb" and these classes, for the output of ui/markup.py."""
    html = widgets.HTML()
    for name in ("wb", *classes):
        html.add_class(name)
    return html


def button(text: str, tooltip: str, action: Callable[[], object]) -> widgets.Button:
    control = widgets.Button(description=text, tooltip=tooltip, layout={"width": "auto"})
    control.on_click(lambda _: action())
    return control


def labelled(kind: type[widgets.ValueWidget], label: str, width: str = "max-content", **options: Any) -> Any:
    """A control whose label is never cut short."""
    return kind(description=label, style={"description_width": "initial"}, layout={"width": width}, **options)


def toggle_buttons(label: str, options: Sequence[Any], **settings: Any) -> widgets.ToggleButtons:
    style = {"description_width": "initial", "button_width": "auto"}
    return widgets.ToggleButtons(description=label, options=options, style=style, **settings)


def set_options(
    control: widgets.ValueWidget, entries: Sequence[str | tuple[str, Any]], wanted: Any = None
) -> None:
    """Replace a menu's entries, and select `wanted` if it is there, else the old value, else the first."""
    options = [(entry, entry) if isinstance(entry, str) else entry for entry in entries]
    values = [value for _, value in options]
    chosen = next((value for value in (wanted, control.value, *values) if value in values), None)
    with control.hold_sync():
        if options != list(control.options):
            control.options = options
        control.value = chosen


def set_visible(widget: widgets.Widget, visible: object) -> None:
    widget.layout.display = None if visible else "none"


def set_class(widget: widgets.Widget, name: str, present: bool) -> None:
    (widget.add_class if present else widget.remove_class)(name)


def close_all(closing: Iterable[widgets.Widget]) -> None:
    """Close widgets with their children, layouts and styles, which ipywidgets otherwise keeps alive."""
    for widget in closing:
        parts = [getattr(widget, name) for name in ("layout", "style") if widget.has_trait(name)]
        widget.close()
        close_all([*getattr(widget, "children", ()), *parts])


def replace_in_cell(widget: widgets.Widget) -> list[widgets.Widget]:
    """Register a widget with the running cell. It closes and returns those of the cell's previous run."""
    shell = get_ipython()
    request = shell.get_parent() if hasattr(shell, "get_parent") else {}  # only a Jupyter kernel has cells
    metadata = request.get("metadata", {})
    if not (cell := metadata.get("cellId") or metadata.get("colab", {}).get("cell_id")):
        return []
    run = request["header"]["msg_id"]
    last_run, opened = _by_cell.get(cell, (run, []))
    replaced = [] if last_run == run else opened
    for old in replaced:
        old.close()
    _by_cell[cell] = run, [widget] if replaced else [*opened, widget]
    return replaced
