"""The steps of a recording's kernels, from which they can be rebuilt whatever the templates have become.

A recording's schedules share most of their steps. So NAME.steps.jsonl holds each step once, on a line of its
own as `Schedule.to_json` gives it, and a schedule is the numbers of its lines, such as "2 3 7". Line 1 has
the rest of a saved schedule: its format and version.
"""

import json


class StepTable:
    def __init__(self, recording):
        self.path = recording.with_suffix(".steps.jsonl")
        self._lines = self.path.read_text().splitlines() if self.path.exists() else []
        self._numbers = {line: number for number, line in enumerate(self._lines, 1)}

    @classmethod
    def emptied(cls, recording):
        """The table of a new recording, which replaces any of the same name."""
        cls(recording).path.write_text("")
        return cls(recording)

    def add(self, saved):
        """Store what `Schedule.to_json` gave, and return the numbers that stand for it."""
        header = json.loads(saved)
        steps = header.pop("steps")
        self._number(header)
        return " ".join(str(self._number(step)) for step in steps)

    def saved(self, numbers):
        """The saved schedule that these numbers stand for, for `Schedule.apply`."""
        steps = [json.loads(self._lines[int(number) - 1]) for number in numbers.split()]
        return json.dumps({**json.loads(self._lines[0]), "steps": steps})

    def _number(self, value):
        line = json.dumps(value, separators=(",", ":"))
        if line not in self._numbers:
            with self.path.open("a") as file:
                file.write(line + "\n")
            self._lines.append(line)
            self._numbers[line] = len(self._lines)
        return self._numbers[line]
