"""Marking an answer. Budgets are counts, never times, so a verdict is the same on every machine."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html import escape
from typing import Generic, TypeVar

from workbench.display import styled
from workbench.errors import Error

Counted = TypeVar("Counted")


@dataclass(frozen=True)
class Budget(Generic[Counted]):
    label: str
    count: Callable[[Counted], int]
    limit: int
    hint: str


@dataclass(frozen=True)
class Finding:
    passed: bool
    text: str
    hint: str

    def __str__(self) -> str:
        return f"{'✓' if self.passed else '✗'} {self.text}"


@dataclass(frozen=True, repr=False)
class Verdict:
    """True if the exercise is solved. The first finding is about the result, and the rest about budgets."""

    number: str
    findings: tuple[Finding, ...]

    def __bool__(self) -> bool:
        return all(finding.passed for finding in self.findings)

    @property
    def hint(self) -> str:
        """For the first thing that failed: one step at a time."""
        return next((finding.hint for finding in self.findings if not finding.passed), "")

    @property
    def heading(self) -> str:
        return f"Exercise {self.number}: {'solved' if self else 'not solved yet'}."

    def __repr__(self) -> str:
        return "\n".join([self.heading, *map(str, self.findings), *([] if self else [f"Hint: {self.hint}"])])

    def _repr_html_(self) -> str:
        findings = "<br>".join(escape(str(finding)).replace("\n", "<br>") for finding in self.findings)
        hint = "" if self else f"<p><b>Hint:</b> {escape(self.hint)}</p>"
        edge = f"border-left:4px solid {'#0072B2' if self else '#E69F00'};padding-left:10px"
        return styled(f'<div style="{edge}"><p><b>{self.heading}</b></p><p>{findings}</p>{hint}</div>')


@dataclass(frozen=True)
class Exercise(Generic[Counted]):
    """`verify` raises a wb.Error if an answer's result is wrong, and else returns what the budgets count."""

    verify: Callable[[object], Counted]
    budgets: Sequence[Budget[Counted]]
    hint: str = "Keep the program and its arguments as they were, and change only the schedule."

    def mark(self, number: str, answer: object) -> Verdict:
        try:
            counted = self.verify(answer)
        except Error as error:
            # The error's own fix is for someone who wrote the check. The hint knows the exercise.
            return Verdict(number, (Finding(False, _without_fix(error), self.hint),))
        findings = [Finding(True, "The result is right.", "")]
        for budget in self.budgets:
            count = budget.count(counted)
            text = f"{budget.label}: {count:,} (budget {budget.limit:,})"
            findings.append(Finding(count <= budget.limit, text, budget.hint))
        return Verdict(number, tuple(findings))


def _without_fix(error: Error) -> str:
    return str(Error(error.step, error.culprit, error.reason, where=error.where))
