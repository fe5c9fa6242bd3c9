"""Marking an answer. Requirements are counts, never times, so a verdict is the same on every machine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html import escape
from typing import Generic, TypeVar

from workbench.display import styled
from workbench.errors import Error

Counted = TypeVar("Counted")  # what a verifier makes of an answer: usually an Attempt
Hint = Callable[[Counted], str] | str  # a fixed text, or a function that writes one for an attempt


class WrongAnswer(Error):
    """An answer of the wrong kind, or with a wrong result. The error's fix is the hint."""

    def __init__(self, reason: str, hint: str, where: str = "") -> None:
        super().__init__("accept", "the answer", reason, hint, where)


@dataclass(frozen=True)
class Finding:
    """One line of a verdict: whether a requirement is met, and a hint if it is not."""

    passed: bool
    text: str
    hint: str = ""

    def __str__(self) -> str:
        return f"{'✓' if self.passed else '✗'} {self.text}"


Requirement = Callable[[Counted], Finding]


def hint_for(hint: Hint[Counted], attempt: Counted) -> str:
    return hint if isinstance(hint, str) else hint(attempt)


def _finding(passed: bool, text: str, hint: Hint[Counted], attempt: Counted) -> Finding:
    return Finding(passed, text, "" if passed else hint_for(hint, attempt))


@dataclass(frozen=True)
class Count(Generic[Counted]):
    """A labelled metric of an attempt, such as its sectors. Its methods make requirements on its value."""

    label: str
    of: Callable[[Counted], int]

    def at_most(self, limit: int, hint: Hint[Counted]) -> Requirement[Counted]:
        return self._requirement(lambda count: count <= limit, f"budget {limit:,}", hint)

    def at_least(self, limit: int, hint: Hint[Counted]) -> Requirement[Counted]:
        return self._requirement(lambda count: count >= limit, f"at least {limit:,}", hint)

    def exactly(self, wanted: int, hint: Hint[Counted]) -> Requirement[Counted]:
        return self._requirement(lambda count: count == wanted, f"wanted {wanted:,}", hint)

    def _requirement(
        self, holds: Callable[[int], bool], goal: str, hint: Hint[Counted]
    ) -> Requirement[Counted]:
        def judge(attempt: Counted) -> Finding:
            count = self.of(attempt)
            return _finding(holds(count), f"{self.label}: {count:,} ({goal})", hint, attempt)

        return judge


def condition(label: str, holds: Callable[[Counted], bool], hint: Hint[Counted]) -> Requirement[Counted]:
    """A requirement that is met or not, with nothing to count."""

    def judge(attempt: Counted) -> Finding:
        passed = holds(attempt)
        return _finding(passed, f"{label}: {'yes' if passed else 'no'}", hint, attempt)

    return judge


@dataclass(frozen=True, repr=False)
class Verdict:
    """What `check` returns: true if solved. Its findings cover the result, then each requirement."""

    number: str
    findings: tuple[Finding, ...]

    def __bool__(self) -> bool:
        return all(finding.passed for finding in self.findings)

    @property
    def hint(self) -> str:
        """The hint for the first failed requirement, so that the learner takes one step at a time."""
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
    """A verifier, which runs an answer and raises a wb.Error if it is wrong, and the requirements to meet."""

    verify: Callable[[object], Counted]
    requirements: Sequence[Requirement[Counted]]

    def mark(self, number: str, answer: object) -> Verdict:
        try:
            attempt = self.verify(answer)
            findings = [requirement(attempt) for requirement in self.requirements]
        except Error as error:
            return Verdict(number, (_failure(error),))
        return Verdict(number, (Finding(True, "The result is right."), *findings))


def _failure(error: Error) -> Finding:
    """What went wrong, with the error's own fix as the hint."""
    opening = "" if isinstance(error, WrongAnswer) else f"cannot {error.step} {error.culprit}: "
    where = f"\nAt {error.where}" if error.where else ""
    hint = _sentence(error.fix or "undo your last change")
    return Finding(False, _sentence(opening + error.reason) + where, hint)


def _sentence(text: str) -> str:
    return text[0].upper() + text[1:] + ("" if text.endswith((".", "?")) else ".")
