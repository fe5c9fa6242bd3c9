"""Run lessons and save their outputs in place: `python -m tests.course.refresh [NOTEBOOK ...]`."""

import os
import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient

ROOT = Path(__file__).parents[2]
WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"


def refresh(path):
    notebook = nbformat.read(path, as_version=4)
    options = {"record_timing": False, "store_widget_state": False, "coalesce_streams": True}
    NotebookClient(notebook, resources={"metadata": {"path": path.parent}}, **options).execute()
    notebook.metadata.language_info = {"name": "python", "pygments_lexer": "ipython3"}
    for cell in notebook.cells:
        for output in cell.get("outputs", ()):
            # A saved widget shows as an error until its cell runs. Its text says to run the cell.
            output.get("data", {}).pop(WIDGET_VIEW, None)
    nbformat.write(notebook, path)


if __name__ == "__main__":
    os.environ.update(CUDA_VISIBLE_DEVICES="", PYTHONPATH=str(ROOT))
    for path in map(Path, sys.argv[1:] or sorted(ROOT.glob("notebooks/*.ipynb"))):
        refresh(path)
        print(f"{path.name}: {path.stat().st_size // 1000} kB", flush=True)
