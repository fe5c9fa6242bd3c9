"""The package's structure: imports go one way, class names are unique, and heavy libraries load late."""

import ast
import subprocess
import sys
from collections import Counter
from functools import cache
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "workbench"
# A part may import those of earlier rows, and none of its own row.
LAYERS = [
    "errors extras integer_sets wording",
    "targets display shared_layouts",
    "ir memory_system ptx",
    "arith",
    "frontend",
    "schedule passes",
    "auto",
    "cuda",
    "sim",
    "cost_model",
    "advice",
    "runtime",
    "api",
    "kernels search pytorch",
    "ui",
    "course cli",
    "__main__",
]
LEVEL = {part: level for level, row in enumerate(LAYERS) for part in row.split()}
TEXTS = {path.relative_to(PACKAGE): path.read_text("utf-8") for path in PACKAGE.rglob("*.py")}
HEAVY = "optuna sympy pandas matplotlib ipywidgets IPython scipy sklearn cuda cupy torch islpy distributed"

parsed = cache(ast.parse)


def imports(node, package):
    """The dotted names that a module imports, also inside functions, for type checkers, or by name."""
    match node:
        case ast.Call(ast.Name("import_module"), [ast.Constant(name)]):
            yield name
        case ast.Import(names):
            yield from (alias.name for alias in names)
        case ast.ImportFrom(module, names, level):
            start = [*(package[: len(package) - level + 1] if level else ()), *([module] if module else [])]
            yield from (".".join([*start, alias.name]) for alias in names)
    for child in ast.iter_child_nodes(node):
        yield from imports(child, package)


@cache
def imports_of(text, path):
    return list(imports(parsed(text), ("workbench", *path.parts[:-1])))


def upward_imports(text, path):
    """`path` is the module's, inside the package."""
    part = Path(path.parts[0]).stem
    for name in imports_of(text, path):
        top, imported = [*name.split("."), ""][:2]
        # The top-level names are the public interface: only what stands above `api` may use them.
        level = LEVEL.get(imported, LEVEL["api"])
        if top == "workbench" and imported != part and level >= LEVEL[part]:
            yield f"{path} imports {name}"


def import_graph(texts):
    """For each module, by its path in the package, the modules that it imports."""
    paths = {
        ".".join(("workbench", *path.with_suffix("").parts)).removesuffix(".__init__"): path for path in texts
    }
    graph = {}
    for path, text in texts.items():
        names = imports_of(text, path)
        graph[path] = {paths.get(name) or paths.get(name.rpartition(".")[0]) for name in names} - {None, path}
    return graph


def loaded_by(code):
    script = f"import sys\n{code}\nprint(*sys.modules)"
    run = subprocess.run([sys.executable, "-c", script], cwd=PACKAGE.parent, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return set(run.stdout.split())


def test_imports_go_down():
    modules = TEXTS.keys() - {Path("__init__.py")}
    assert {Path(path.parts[0]).stem for path in modules} <= set(LEVEL), "give a new part its row"
    found = [line for path in modules for line in upward_imports(TEXTS[path], path)]
    assert not found, "\n".join(found)


@pytest.mark.parametrize(
    "text",
    [
        "from workbench import sim",
        "import workbench.runtime.kernel",
        "import workbench as wb",
        "from workbench import tune",
        "from ..api import Program",
        "def late():\n    from workbench.ui import explore",
        "if TYPE_CHECKING:\n    from workbench.runtime import Kernel",
        "import_module('workbench.ui')",
    ],
)
def test_each_way_to_import_upwards_is_seen(text):
    assert len(list(upward_imports(text, Path("passes/new.py")))) == 1


def test_no_files_import_each_other():
    TopologicalSorter(import_graph(TEXTS)).prepare()  # raises, and names the files of a circle
    circle = {Path("a.py"): "from workbench.b import B", Path("b.py"): "def late():\n    from . import a"}
    with pytest.raises(CycleError):
        TopologicalSorter(import_graph(circle)).prepare()


def test_the_sanitizer_and_the_counters_need_no_ir():
    graph = import_graph(TEXTS)
    reached = {Path("sim/profiler/counters.py"), *(path for path in graph if path.parent.name == "sanitizer")}
    while more := set().union(*map(graph.get, reached)) - reached:
        reached |= more
    assert len(reached) > 8 and not [path for path in reached if path.parts[0] == "ir"]


def test_no_two_classes_share_a_name():
    nodes = (node for text in TEXTS.values() for node in parsed(text).body)
    names = Counter(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef))
    assert not [name for name, count in names.items() if count > 1]


def test_importing_the_package_or_the_command_loads_no_library():
    assert not loaded_by("import workbench.cli") & {"numpy", *HEAVY.split()}


def test_a_simulated_call_loads_no_heavy_library():
    code = """
import numpy as np
import workbench as wb
double = wb.program(lambda X: wb.compute(X.shape, lambda i: 2 * X[i]))
x = np.ones(100, np.float32)
assert double.kernel(x, target="sim")(x).sum() == 200
"""
    assert not loaded_by(code) & {"ml_dtypes", *HEAVY.split()}
