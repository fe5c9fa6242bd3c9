"""Closes old widgets. ipywidgets keeps each one, in the kernel and in the browser, until it is closed."""

from __future__ import annotations

from collections.abc import Iterable

import ipywidgets as widgets
from IPython import get_ipython

_by_cell: dict[str, tuple[str, list[widgets.Widget]]] = {}  # each cell's last run, and what that run made


def close_all(closing: Iterable[widgets.Widget]) -> None:
    """Close widgets with their children, layouts and styles."""
    for widget in closing:
        parts = [getattr(widget, name) for name in ("layout", "style") if widget.has_trait(name)]
        widget.close()
        close_all([*getattr(widget, "children", ()), *parts])


def replace_in_cell(widget: widgets.Widget) -> None:
    """Register a widget with the running cell, and close the widgets of that cell's previous run."""
    shell = get_ipython()
    request = shell.get_parent() if hasattr(shell, "get_parent") else {}  # only a Jupyter kernel has cells
    metadata = request.get("metadata", {})
    if not (cell := metadata.get("cellId") or metadata.get("colab", {}).get("cell_id")):
        return
    run = request["header"]["msg_id"]
    last_run, opened = _by_cell.get(cell, (run, []))
    if last_run != run:
        for old in opened:
            old.close()
        opened = []
    _by_cell[cell] = run, [*opened, widget]
