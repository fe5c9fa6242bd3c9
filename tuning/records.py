"""The records in data/: a folder for each card, and in it a file for each part of `python -m tuning.gpu`.

A file has a line of JSON for each case. A line says when and with what it was measured, so a case can be run
again by itself. Its `kernels` have their steps as numbers in the StepTable beside the file.
"""

import json
from dataclasses import asdict, replace
from pathlib import Path

from tuning.step_table import StepTable
from workbench.targets import Target

DATA = Path(__file__).parents[1] / "data"


class Record:
    """One part's rows. A case has its latest result, and after that its latest failure if that is newer."""

    def __init__(self, path):
        self.path = path
        self.rows = list(map(json.loads, path.read_text().splitlines())) if path.exists() else []

    @classmethod
    def of(cls, folder, part):
        return cls(folder / f"{part}.jsonl")

    @property
    def results(self):
        return [row for row in self.rows if "error" not in row]

    @property
    def latest(self):
        return {row["case"]: row for row in self.rows}

    def add(self, row):
        """Save a row in place of those that it supersedes. The file is never left half written."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        if "kernels" in row:
            steps = StepTable(self.path)
            row = row | {"kernels": [each | {"steps": steps.add(each["steps"])} for each in row["kernels"]]}

        def stays(old):
            return old["case"] != row["case"] or ("error" in row and "error" not in old)

        self.rows = [*filter(stays, self.rows), row]
        draft = self.path.with_suffix(".draft")
        draft.write_text("".join(json.dumps(each, separators=(",", ":")) + "\n" for each in self.rows))
        draft.replace(self.path)


def describe_card(folder, target):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "card.json").write_text(json.dumps(asdict(target)) + "\n")


def card_in(folder):
    """The limits and rates of the card that a folder's records are from, as a simulated target."""
    stored = json.loads((folder / "card.json").read_text())
    fields = {key: tuple(value) if isinstance(value, list) else value for key, value in stored.items()}
    return replace(Target(**fields), simulated=True)


def card_folders(data=DATA):
    return sorted(path.parent for path in data.glob("*/card.json"))
