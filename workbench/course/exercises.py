"""Every exercise: what its answer must compute, what it may cost, and the hints."""

from __future__ import annotations

from operator import attrgetter
from typing import Any

from workbench.course.answers import computes
from workbench.course.marking import Budget, Exercise
from workbench.frontend import spec

V = spec(4096, "float32")
EXERCISES: dict[str, Exercise[Any]] = {
    "1.1": Exercise(computes(lambda x, y: (x - y) ** 2, V, V), [], "Square the difference."),
    "1.2": Exercise(
        computes(lambda a, x, y: a * x + y, 2.0, V, V),
        [Budget("Requests", attrgetter("requests"), 96, "Vectorise.")],
    ),
}
