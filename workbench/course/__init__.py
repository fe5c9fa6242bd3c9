"""The checks behind the course's exercises: `check("3.1", answer)`."""

from __future__ import annotations

from workbench.course.exercises import EXERCISES
from workbench.course.marking import Verdict
from workbench.errors import ArgumentError, suggest

__all__ = ["EXERCISES", "Verdict", "check"]


def check(number: str, answer: object) -> Verdict:
    """Mark an answer by running it. The verdict says what is wrong; a wrong answer raises nothing."""
    if str(number) not in EXERCISES:
        raise ArgumentError("check", f"exercise {number}", "there is none", suggest(number, EXERCISES))
    return EXERCISES[str(number)].mark(str(number), answer)
