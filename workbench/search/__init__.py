"""Auto-tuning: search a space of schedules for the fastest kernel that is right.

entry points    tuning, loading, recordings (replay), sweeps
what to try     spaces, labels, territories, frontier, proposals, distributions, sampler, explorer,
                guesses, regression, catalog; loop drives them
running it      evaluator lowers a candidate; an executor sends it to a GPU's worker, whose
                worker process checks and times it (runner, test_inputs, guards)
ending it       limits, stages
keeping it      records, journal, identity, resuming, head_start
showing it      results, tables, cells, plots, progress
"""

from importlib import import_module
from typing import Any

# Optuna, scikit-learn and pandas take seconds to load, and the workers and widgets need none of them.
_HOMES = {
    "tune": "tuning",
    "load_tuned": "loading",
    "replay": "replaying",
    "sweep": "sweeps",
    "Sweep": "sweeps",
    "SearchResult": "results",
    "Result": "results",
    "Trial": "trials",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
