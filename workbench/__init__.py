"""Write a tensor program, schedule it for a GPU, see why it is fast or slow, and tune it.

Each name loads on first use, so importing this package costs next to nothing.
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "errors": "Error ArgumentError KernelError ProgramError ScheduleError SetupError",
    "arith": "var normalize",
    "frontend": "spec compute",
    "frontend.functions": "axis sum prod max min argmax argmin where maximum minimum clip abs floor ceil "
    "isnan isinf isfinite sign log10 "
    "rint exp exp2 expm1 log log2 log1p sqrt rsqrt sin cos tan arctan2 tanh erf sigmoid",
    "passes": "PIPELINE",
    "sim": "simulate",
    "runtime": "Kernel",
    "api": "program Program Schedule",
    "search": "tune replay sweep load_tuned",
    "ui": "explore show",
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names.split()}
_PACKAGES = ("ir", "arith", "passes", "sim", "kernels", "search")


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return import_module(f"{__name__}.{name}")
    if name not in _HOME_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"{__name__}.{_HOME_OF[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*_HOME_OF, *_PACKAGES]
