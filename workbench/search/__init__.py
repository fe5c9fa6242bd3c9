"""Auto-tuning: search a space of schedules for the fastest correct kernel.

tuning.py (`wb.tune`) wires the folders together, and loop.py runs the trials. The other entry points are
loading.py, replaying.py and sweeps.py. sizes.py runs a search for each value of a symbolic size.

tunables/   what is tuned: a program's schedules, or hand-written IR, CUDA or PTX
space/      the search space: knobs, their labels, and their encoding as numbers
strategy/   what to try next: the candidate pool, the surrogate model and the sampler
measure/    trying it: the evaluator lowers a candidate, an executor sends it to a device's worker
            process, and the benchmark runner there checks and times it on the test inputs; the
            in_place_ files are the runners of CUDA and PTX
stopping/   what ends work early: the search's limits, and each phase's timeout
storage/    the journal of trials, resuming from it, and CSV tables

problems.py and trials.py hold the records that pass between them. results.py, plots.py and progress.py show
the trials, sweep_results.py and sized_results.py those of several searches, and rebuilding.py turns a trial
back into its kernel.
"""

from importlib import import_module
from typing import Any

# Optuna, scikit-learn and pandas take seconds to load, and the workers and widgets need none of them.
_MODULES = {
    "tune": "tuning",
    "load_tuned": "loading",
    "replay": "replaying",
    "sweep": "sweeps",
    "Sweep": "sweep_results",
    "SizedResult": "sized_results",
    "SearchResult": "results",
    "Result": "results",
    "Trial": "trials",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
