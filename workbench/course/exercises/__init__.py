"""Every exercise by its number, as a verifier and a list of requirements.

Each file has the exercises on one topic. Its functions that return text are hints: each is called when the
requirement that names it fails, and words the next step for that attempt.
"""

from __future__ import annotations

from typing import Any

from workbench.course.exercises import (
    fusion,
    global_memory,
    indices,
    matmul,
    passes,
    shared_memory,
    spaces,
    threads,
)
from workbench.course.marking import Exercise

_TOPICS = (threads, global_memory, shared_memory, fusion, indices, matmul, spaces, passes)

EXERCISES: dict[str, Exercise[Any]] = dict(
    sorted((item for topic in _TOPICS for item in topic.EXERCISES.items()), key=lambda item: float(item[0]))
)
