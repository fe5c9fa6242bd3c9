"""Reading the lessons, and running their exercises as a learner would."""

import ast
import re
from importlib.util import find_spec
from pathlib import Path

import pytest

nbformat = pytest.importorskip("nbformat")

FOLDER = Path(__file__).parents[2] / "notebooks"
LESSONS = sorted(FOLDER.glob("*.ipynb"))
CUDA_LESSONS = [lesson for lesson in LESSONS if "%%cuda" in lesson.read_text("utf-8")]

needs_nvrtc = pytest.mark.skipif(not find_spec("cuda"), reason="needs NVRTC")


def case_of(value, lesson):
    """A test's parameter, which is skipped if its lesson cannot run here."""
    return pytest.param(
        value, marks=[needs_nvrtc] if lesson in CUDA_LESSONS else [], id=getattr(value, "stem", None)
    )


def cells(lesson, tag=None):
    """The code cells, or those with a tag: "exercise", or "setup" for those that exercises need."""
    code = [cell for cell in nbformat.read(lesson, as_version=4).cells if cell.cell_type == "code"]
    return [cell for cell in code if tag is None or tag in cell.metadata.get("tags", ())]


def prose(lesson):
    return "\n".join(c.source for c in nbformat.read(lesson, as_version=4).cells if c.cell_type == "markdown")


def as_python(source):
    """A `%%cuda` cell becomes the call that IPython makes of it."""
    if not source.startswith("%%cuda"):
        return source
    line, cell = source.removeprefix("%%cuda").split("\n", 1)
    call = f"define_from_cell({line!r}, r'''{cell}\n''', globals())"
    return f"from workbench.ui.cuda_magic import define_from_cell\n{call}\n"


def by_number(sources):
    """Each exercise as one piece of Python: the cell that calls `check`, after any cell of CUDA."""
    exercises, text = {}, ""
    for source in sources:
        text += as_python(source)
        if call := re.search(r'check\(\s*"([\d.]+)"', source):
            exercises[call[1]], text = text, ""
    return exercises


def starting_points(lesson):
    return by_number(cell.source for cell in cells(lesson, "exercise"))


def solutions(lesson):
    page = (FOLDER / "solutions" / f"{lesson.stem}.md").read_text("utf-8")
    return by_number(re.findall(r"```(?:python|cuda)\n(.*?)```", page, re.DOTALL))


def set_up(lesson):
    """The names that a lesson's setup cells define."""
    namespace = {}
    for cell in cells(lesson, "setup"):
        exec(cell.source, namespace)
    return namespace


def value_of(source, lesson):
    """What a cell shows, after the lesson's setup cells."""
    return run_cell(source, set_up(lesson))


def run_cell(source, namespace):
    """Returns the cell's value, if it ends in an expression."""
    statements = ast.parse(as_python(source)).body
    last = statements.pop().value if isinstance(statements[-1], ast.Expr) else None
    exec(compile(ast.Module(statements, []), "cell", "exec"), namespace)
    return last and eval(compile(ast.Expression(last), "cell", "eval"), namespace)
