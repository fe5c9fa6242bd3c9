"""The checks behind the course's exercises: `check("3.1", answer)`."""

from typing import Any

from workbench.course.exercises import (
    attention,
    cuda_indexing,
    cuda_races,
    cuda_reductions,
    cuda_tiles,
    cuda_tuning,
    fusion,
    indices,
    matmul,
    memory,
    passes,
    scans,
    scatters,
    spaces,
    threads,
)
from workbench.course.marking import Exercise, Verdict
from workbench.errors import ArgumentError, suggest

__all__ = ["EXERCISES", "Verdict", "check"]

_TOPICS = (
    *(threads, memory, fusion, indices, matmul, spaces, passes),
    *(cuda_indexing, cuda_tiles, cuda_reductions, cuda_races, cuda_tuning),
    *(scans, scatters, attention),
)
EXERCISES: dict[str, Exercise[Any]] = dict(
    sorted((item for topic in _TOPICS for item in topic.EXERCISES.items()), key=lambda item: float(item[0]))
)


def check(number: str, answer: object) -> Verdict:
    """Mark an answer by running it. The verdict says what is wrong; a wrong answer raises nothing."""
    if str(number) not in EXERCISES:
        raise ArgumentError("check", f"exercise {number}", "there is none", suggest(number, EXERCISES))
    return EXERCISES[str(number)].mark(str(number), answer)
