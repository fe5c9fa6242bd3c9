"""Code with what is known about it: the CUDA, and the work of each pass."""

from __future__ import annotations

import inspect
from collections import defaultdict

from workbench import sim
from workbench.passes import PIPELINE
from workbench.runtime.history import PassStep
from workbench.ui import markup
from workbench.ui.markup import Note, Page, paragraph
from workbench.ui.snapshot import Snapshot
from workbench.ui.wording import shortened

_GOOD_EFFICIENCY = 0.75


def note_on(access: sim.Access) -> Note:
    name, requests = f"{access.kind} {shortened(access.buffer, 20)}", max(access.requests, 1)
    if access.scope == "global":
        sectors = f"{access.sectors / requests:.3g} sector{'s' * (access.sectors != requests)}"
        return Note(f"{name}: {sectors}, {access.efficiency:.0%} used", access.efficiency < _GOOD_EFFICIENCY)
    if not access.conflicts:
        return Note(f"{name}: no bank conflict")
    ways = f"{access.wavefronts / (access.wavefronts - access.conflicts):.3g}-way conflict"
    return Note(
        f"{name}: {ways}{' unless joined' * (not access.joined_conflicts)}", access.joined_conflicts > 0
    )


def cuda_listing(snapshot: Snapshot) -> Page:
    notes: dict[int, list[Note]] = defaultdict(list)
    for access in snapshot.profile.accesses:
        notes[access.line].append(note_on(access))
    text = snapshot.source.text
    key = paragraph(
        "Beside each line: what one warp's request costs on average, by the simulator.", quiet=True
    )
    plain = [
        line + "".join(f"  // {note.text}" for note in notes.get(number, ()))
        for number, line in enumerate(text.splitlines(), 1)
    ]
    return Page(markup.listing(text, "cuda", notes) + key, "\n".join(plain))


def _purpose(step: PassStep) -> str:
    """The first paragraph of the docstring of one of our passes."""
    if step.previous is None:
        return "The loops as the schedule left them. Their leaves are calls."
    described = {each.__name__: inspect.getdoc(each) or "" for each in PIPELINE}
    return " ".join(described.get(step.name, "").split("\n\n")[0].split())


def pass_listing(step: PassStep) -> Page:
    """What one pass is for, what it decided, and how that changed the program."""
    heading = paragraph(_purpose(step), lead=f"{step.name}:") + markup.bullets(step.notes)
    notes = "\n".join([f"== {step.name} ==", *(f"- {note}" for note in step.notes)])
    if step.previous is None:
        return Page(heading + markup.code(step.text, "python"), f"{notes}\n{step.text}")
    changes = markup.diff(step.previous.text, step.text, "python")
    if not changes.html:
        return Page(heading + paragraph("It changed no line here.", quiet=True), f"{notes}\n(no change)")
    return Page(heading + changes.html, f"{notes}\n{changes.text}")
