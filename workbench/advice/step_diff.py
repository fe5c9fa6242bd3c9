"""The difference between two lists of steps, as instructions that a user can follow."""

from __future__ import annotations

from collections.abc import Sequence
from difflib import SequenceMatcher

from workbench.schedule.steps import Step, as_calls


def describe_changes(old: Sequence[Step], new: Sequence[Step]) -> str:
    lines = []
    matcher = SequenceMatcher(None, list(map(str, old)), list(map(str, new)), autojunk=False)
    for kind, start, stop, first, last in matcher.get_opcodes():
        gone, added = as_calls(old[start:stop]), as_calls(new[first:last])
        if kind == "replace":
            lines.append(f"Replace {gone} with {added}")
        elif kind == "delete":
            lines.append(f"Remove {gone}")
        elif kind == "insert" and start == len(old):
            lines.append(f"Add {added}")
        elif kind == "insert":
            lines.append(f"Before {as_calls(old[start : start + 1])} add {added}")
    return "\n".join(lines)
