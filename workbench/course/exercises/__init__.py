"""Every exercise: what its answer must compute, what its task requires, and the hints."""

from __future__ import annotations

from typing import Any

from workbench.course.exercises import fusion, indices, matmul, passes, spaces, threads
from workbench.course.exercises import global_memory
from workbench.course.exercises import shared_memory
from workbench.course.marking import Exercise

_TOPICS = (threads, memory, shared, fusion, indices, matmul, spaces, passes)

EXERCISES: dict[str, Exercise[Any]] = dict(
    sorted((each for topic in _TOPICS for each in topic.EXERCISES.items()), key=lambda each: float(each[0]))
)
