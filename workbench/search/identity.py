"""What stored results are keyed by, so that none is ever stale."""

from __future__ import annotations

import hashlib
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

import workbench
from workbench import cuda
from workbench.frontend.graph import Graph
from workbench.runtime import Kernel
from workbench.search.journal import Journal
from workbench.search.records import Record, digest_of
from workbench.search.spaces import Point, Space, configure, run_space
from workbench.targets import Target

_GENERATOR = ("ir", "arith", "frontend", "schedule", "passes", "auto", "cuda")
RANDOM_RUNS = 32


@cache
def generator_version(simulated: bool) -> str:
    """A hash of all the code that stands between a schedule and its time."""
    root, digest = Path(workbench.__file__).parent, hashlib.sha256()
    for package in _GENERATOR + ("sim",) * simulated:
        for path in sorted((root / package).rglob("*")):
            if path.suffix in (".py", ".json"):  # the cost model's constants are data
                digest.update(path.read_bytes())
    return digest_of(digest.hexdigest(), None if simulated else cuda.nvrtc_version())


def problem_key(graph: Graph, target: Target) -> dict[str, Any]:
    """The graph's text holds the program, its constants, shapes and dtypes."""
    return {
        "program": repr(graph),
        "device": repr(target),
        "generator": generator_version(target.simulated),
    }


def space_key(space: Space, schedule: Any) -> str:
    """A hash of what a space does in a fixed series of runs, so its comments and its name do not count."""
    random = np.random.default_rng(0)
    points = [configure(space, schedule)]
    for _ in range(RANDOM_RUNS):
        points.append(run_space(space, schedule, lambda knob: knob.labels[random.integers(len(knob.labels))]))
    return digest_of(
        [([(knob.name, knob.labels) for knob in each.knobs.values()], _recipe(each)) for each in points]
    )


def open_record(journal: Journal, space: Space, schedule: Any, target: Target) -> Record:
    """The study for this search, which is new unless the journal has one in which every trial still holds."""
    key = {**problem_key(schedule.graph, target), "space": space_key(space, schedule)}
    # Those runs can miss an edit in a corner of the space. If a stored trial shows one, a new study begins.
    records = (
        Record(f"{schedule.graph.name}-{digest_of(key, edition)}", journal, key=key) for edition in count()
    )
    return next(record for record in records if _still_holds(record, space, schedule))


def _still_holds(record: Record, space: Space, schedule: Any) -> bool:
    for trial in record.study.get_trials(deepcopy=False):
        if "digest" in trial.user_attrs:
            point = configure(space, schedule, trial.params)
            if point.labels != trial.params or _recipe(point)[0] != trial.user_attrs["steps"]:
                return False
    return True


def _recipe(point: Point) -> tuple[Any, ...]:
    built = point.schedule
    if isinstance(built, Kernel):
        return built.schedule.to_json(), built.source
    return (None,) if built is None else (built.to_json(), repr(built.graph))
