"""Code with what is known about it: the CUDA, and the work of each pass."""

from __future__ import annotations

import inspect
from collections import defaultdict

from workbench import cost_model
from workbench.passes import PIPELINE
from workbench.runtime.history import PassStep
from workbench.targets import WARP
from workbench.ui import markup
from workbench.ui.markup import Note, Page, paragraph
from workbench.ui.hover_texts import meaning
from workbench.ui.profiled_kernel import Snapshot
from workbench.ui.formatting import counted, shortened

_GOOD_EFFICIENCY = 0.75
_TELLING_SHARE = 0.05  # of a kernel's sectors or wavefronts; a smaller waste is not worth a warning


def _is_tail(access: cost_model.Access, profile: cost_model.Profile) -> bool:
    """Whether it runs a few times in a lone thread, or hardly ever, beside accesses that do the bulk."""
    busiest = max(profile.accesses, key=lambda each: each.bytes)
    is_lone = access.bytes == access.requests * access.bytes_per_thread and access.requests < WARP
    return access.bytes < busiest.bytes and (is_lone or access.requests * 1000 < busiest.requests)


def note_on(access: cost_model.Access, profile: cost_model.Profile) -> Note:
    """What one request costs. It warns only of a waste that counts in the whole kernel."""
    name, requests = f"{access.kind} {shortened(access.buffer, 20)}", max(access.requests, 1)
    if access.scope == "global":
        sectors = f"{access.sectors / requests:.3g} sector{'s' * (access.sectors != requests)}"
        text, hover = f"{name}: {sectors}, {access.efficiency:.0%} used", meaning("bytes used")
        wasted = access.sectors * (1 - access.efficiency) * (access.efficiency < _GOOD_EFFICIENCY)
        share = wasted / max(profile.sectors, 1)
    else:
        text, hover = f"{name}: no bank conflict", meaning("bank conflicts")
        if access.conflicts:
            text = f"{name}: {access.wavefronts / (access.wavefronts - access.conflicts):.3g}-way conflict"
            if not access.joined_conflicts:
                text, hover = f"{text} unless joined", meaning("bank conflicts", "joined")
        share = access.joined_conflicts / max(profile.wavefronts, 1)
    if access.scope == "global" and _is_tail(access, profile):
        return Note(f"{name}: only {counted(access.requests, 'request')}", "dim", meaning("rare", "requests"))
    return Note(text, "costly" if share >= _TELLING_SHARE else "", hover)


def cuda_listing(snapshot: Snapshot) -> Page:
    notes: dict[int, list[Note]] = defaultdict(list)
    for access in snapshot.profile.accesses:
        notes[access.line].append(note_on(access, snapshot.profile))
    text, variant = snapshot.source.text, snapshot.misalignment
    how = "estimated from a sample" if snapshot.is_sampled else "counted"
    key = paragraph(
        f"Notes give what one warp's request costs on average, {how} by the simulator.", quiet=True
    )
    plain = [f"// {variant}"] * bool(variant) + [
        line + "".join(f"  // {note.text}" for note in notes.get(number, ()))
        for number, line in enumerate(text.splitlines(), 1)
    ]
    html = (variant and paragraph(variant)) + markup.listing(text, "cuda", notes) + key
    return Page(html, "\n".join(plain))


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
