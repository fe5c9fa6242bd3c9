"""Write a tensor program, schedule it for a GPU, see why it is fast or slow, and tune it.

Each name loads on first use, so importing this package costs next to nothing.
"""

import sys
from importlib import import_module
from typing import Any

from workbench import display

__version__ = "0.1.0"

_HOMES = {  # the public names, by the module that defines them
    "errors": "Error ArgumentError KernelError ProgramError ScheduleError SetupError",
    "arith": "var normalize",
    "frontend": "spec compute",
    "frontend.arrays": "arange zeros full scan top_k",
    "frontend.axes": "axis",
    "frontend.reductions": "sum prod max min argmax argmin reduce",
    "frontend.iteration": "iterate",
    "frontend.functions": "where maximum minimum clip abs floor ceil "
    "isnan isinf isfinite sign log10 "
    "rint exp exp2 expm1 log log2 log1p sqrt rsqrt sin cos tan arctan2 tanh erf sigmoid tf32",
    "passes": "PIPELINE",
    "sim": "simulate",
    "runtime": "Kernel",
    "api": "program Program Schedule from_ir from_cuda from_ptx",
    "pytorch": "from_torch",
    "search": "tune replay sweep load_tuned",
    "ui.widget.explorer": "explore",
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names.split()}
_MODULES = {name: name for name in ("ir", "arith", "passes", "sim", "kernels", "search")}
_MODULES["show"] = "ui.show"


def _load(module: str) -> Any:
    return import_module(f"{__name__}.{module}")


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return _load(_MODULES[name])
    if name not in _HOME_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(_load(_HOME_OF[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*_HOME_OF, *_MODULES]


# Importing any module of the package runs this file first, so the renderer is always in place.
display.renderer = lambda value: _load("ui.views.objects").html_of(value)


def _cuda(line: str, cell: str) -> None:
    """`%%cuda NAME [kernel] [options]` defines NAME from a cell of CUDA, as `wb.from_cuda` would."""
    _load("ui.cuda_magic").define_from_cell(line, cell, sys.modules["IPython"].get_ipython().user_ns)


if "IPython" in sys.modules and (_shell := sys.modules["IPython"].get_ipython()):
    # IPython would otherwise evaluate the braces of an option such as -DSIZES={4,8} as Python.
    _shell.register_magic_function(sys.modules["IPython.core.magic"].no_var_expand(_cuda), "cell", "cuda")
