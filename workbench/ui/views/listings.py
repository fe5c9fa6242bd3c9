"""Listings: a schedule's loops, a kernel's source with counters beside its lines, and the diff of a pass."""

import inspect
from pathlib import PurePath

from workbench.passes import PIPELINE
from workbench.runtime import Kernel, ScheduledKernel
from workbench.runtime.pass_history import PassStep
from workbench.schedule import BaseSchedule
from workbench.ui import markup
from workbench.ui.markup import Page, paragraph
from workbench.ui.profiled_kernel import ProfiledKernel, language_of
from workbench.ui.views.line_notes import LineNotes, notes_by_file

_HEADER_CONTEXT = 3  # lines of a header, on each side of one that has notes


def _plain(text: str, notes: LineNotes, only_noted: bool = False) -> list[str]:
    return [
        line + "".join(f"  // {note.text}" for note in notes.get(number, ()))
        for number, line in enumerate(text.removesuffix("\n").split("\n"), 1)
        if number in notes or not only_noted
    ]


def source_listing(profiled: ProfiledKernel) -> Page:
    """The source with its counters, followed by the lines of the user's headers that have any."""
    profile, variant, language = profiled.profile, profiled.misalignment, language_of(profiled.kernel)
    (_, text, notes), *headers = notes_by_file(profile)
    plain = [f"// {variant}"] * bool(variant) + _plain(text, notes)
    html = (variant and paragraph(variant)) + markup.listing(text, language, notes)
    for file, text, notes in headers:
        plain += [f"// In {PurePath(file).name}:", *_plain(text, notes, only_noted=True)]
        html += paragraph("", lead=f"In {file}:") + markup.listing(text, language, notes, _HEADER_CONTEXT)
    how = "estimated from a sample" if profile.is_sampled else "counted"
    key = f"Notes give what one warp's request costs on average, {how} by the simulator."
    doubts = [note for launch in profile.launches for note in launch.notes]
    return Page(html + paragraph(" ".join([key, *doubts]), quiet=True), "\n".join(plain))


def schedule_notes(subject: BaseSchedule | Kernel) -> Page:
    """Which templates a derived schedule took, and why. It is empty for any other schedule or kernel."""
    schedule = subject.schedule if isinstance(subject, ScheduledKernel) else subject
    notes = schedule.notes if isinstance(schedule, BaseSchedule) else ()
    return Page(markup.folded_bullets("Why this schedule", notes), "".join(f"// {note}\n" for note in notes))


def loop_listing(schedule: BaseSchedule) -> str:
    return schedule_notes(schedule).html + markup.code(repr(schedule), "python")


def _purpose(step: PassStep) -> str:
    """The first paragraph of the docstring of one of our passes."""
    if step.previous is None:
        return "The loops as the schedule left them. Their leaves are calls."
    described = {function.__name__: inspect.getdoc(function) or "" for function in PIPELINE}
    return " ".join(described.get(step.name, "").split("\n\n")[0].split())


def pass_listing(step: PassStep) -> Page:
    """A pass's purpose, its notes, and the diff of the program before and after it."""
    heading = paragraph(_purpose(step), lead=f"{step.name}:") + markup.bullets(step.notes)
    notes = "\n".join([f"== {step.name} ==", *(f"- {note}" for note in step.notes)])
    if step.previous is None:
        return Page(heading + markup.code(step.text, "python"), f"{notes}\n{step.text}")
    changes = markup.diff(step.previous.text, step.text, "python")
    if not changes.html:
        return Page(heading + paragraph("It changed no line here.", quiet=True), f"{notes}\n(no change)")
    return Page(heading + changes.html, f"{notes}\n{changes.text}")
