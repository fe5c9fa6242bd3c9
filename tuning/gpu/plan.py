"""Which cases to run, and in what order: first those that have never passed on this card, then the oldest."""

import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.util import find_spec

from tuning.records import Record

NEVER = ""  # as a date, it is before all others


@dataclass(frozen=True)
class Part:
    """Cases of one kind. A case is a picklable function that returns its row, or raises."""

    name: str
    summary: str
    cases: Callable[[bool], Mapping[str, Callable[[], dict]]]  # by name; small ones for a rehearsal
    seconds: float  # after this long, no more of its cases start
    case_seconds: float = 90  # a case that takes longer has hung
    needs: tuple[str, ...] = ()  # modules
    commands: tuple[str, ...] = ()
    is_one_table: bool = False  # its figures are read together, so they are measured together

    @property
    def missing(self):
        return [
            *(m for m in self.needs if not find_spec(m)),
            *(c for c in self.commands if not shutil.which(c)),
        ]


@dataclass(frozen=True)
class Turn:
    """Cases of a part that run one after another."""

    part: Part
    cases: Mapping[str, Callable[[], dict]]
    since: str  # the oldest date among their rows

    def __str__(self):
        age = f"last run on {self.since[:10]}." if self.since else "never passed."
        return f"{self.part.name:13} {len(self.cases):3} due, {age:23} {self.part.summary}"


def plan(parts, folder, sources, small=False, matching=""):
    """The turns that are due. A case is done if it has a row, even a failed one, from these `sources`."""
    turns = []
    for part in parts:
        cases, rows = part.cases(small), Record.of(folder, part.name).latest
        dates = {
            name: row["date"] if row and "error" not in row else NEVER
            for name in cases
            if matching in name
            and not ((row := rows.get(name)) and sources and row.get("sources") == sources)
        }
        due = sorted(dates, key=dates.get)
        groups = [[name for name in due if not dates[name]], [name for name in due if dates[name]]]
        for names in filter(None, [due] if part.is_one_table else groups):
            turns.append(Turn(part, {name: cases[name] for name in names}, dates[names[0]]))
    # Among those of one day, the order of the parts decides.
    return sorted(turns, key=lambda turn: turn.since[:10])
