"""The notebook: `wb.explore`, the pictures of `wb.show`, and the HTML of cells' values."""

from importlib import import_module
from typing import Any


def __getattr__(name: str) -> Any:
    """Only the workbench itself needs ipywidgets, so each part loads on first use."""
    if name == "show":
        return import_module(f"{__name__}.show")
    if name in ("explore", "Explorer"):
        return getattr(import_module(f"{__name__}.explorer"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
