"""The notes that stand beside lines of source: their counters, and the marks of an error."""

from typing import Any, NamedTuple

from workbench import cost_model, sim
from workbench.cost_model.figures import BranchCounts
from workbench.cuda.handwritten import CompileError
from workbench.errors import Error
from workbench.targets import WARP
from workbench.ui.hover_texts import hover_text
from workbench.ui.markup import Note
from workbench.wording import counted, shortened

_GOOD_EFFICIENCY = 0.75
_TELLING_SHARE = 0.05  # of a kernel's sectors or wavefronts; a smaller waste is not worth a warning
_RARE = 1000  # an access is rare if the busiest one makes this many times as many requests
_TELLING_DIVERGENCE = 0.25  # of all of a kernel's branches. The guards at a grid's edges stay below it.

LineNotes = dict[int, list[Note]]  # by the line's number


class NotedFile(NamedTuple):
    name: str  # empty for the kernel's own source
    text: str
    notes: LineNotes


def _is_tail(access: cost_model.AccessCounts, profile: cost_model.Profile) -> bool:
    """Whether an access is negligible beside the busiest: a few single-thread requests, or very rare ones."""
    busiest = max(profile.accesses, key=lambda other: other.bytes)
    is_lone = access.bytes == access.requests * access.bytes_per_thread and access.requests < WARP
    return access.bytes < busiest.bytes and (is_lone or access.requests * _RARE < busiest.requests)


def access_note(access: cost_model.AccessCounts, profile: cost_model.Profile) -> Note:
    """A note with an access's cost per request, marked costly if its waste matters to the whole kernel."""
    scope = f"{access.scope} " * (access.scope in ("local", "constant"))
    name = f"{access.kind} {scope}{shortened(access.buffer, 20)}"
    if access.scope == "global" and _is_tail(access, profile):
        text = f"{name}: only {counted(access.requests, 'request')}"
        return Note(text, "dim", hover_text("rare", "requests"))
    text, terms, share = _cost(access, profile)
    if access.kind == "atomic" and access.serialized:
        text += f", {access.turns:.3g} threads on one address"
        terms, share = [*terms, "atomics"], max(share, access.serialized / max(profile.requests, 1))
    return Note(f"{name}: {text}", "costly" if share >= _TELLING_SHARE else "", hover_text(*terms))


def _cost(access: cost_model.AccessCounts, profile: cost_model.Profile) -> tuple[str, list[str], float]:
    """A request's cost in words, the terms that explain it, and its waste as a share of the kernel's."""
    requests = max(access.requests, 1)
    if access.scope == "constant":
        text = f"{access.turns:.3g} addresses" if access.serialized else "one address"
        return text, ["constant memory"], access.serialized / max(profile.requests, 1)
    if access.scope == "shared":
        text, terms = f"{access.ways:.3g}-way conflict", ["bank conflicts"]
        if not access.conflicts:
            text = "no bank conflict"
        elif not access.joined_conflicts:
            text, terms = f"{text} unless joined", [*terms, "joined"]
        return text, terms, access.joined_conflicts / max(profile.wavefronts, 1)
    text = f"{access.sectors / requests:.3g} sector{'s' * (access.sectors != requests)}"
    if access.scope == "local":
        return text, ["local memory"], access.sectors / max(profile.sectors, 1)
    wasted = access.sectors * (1 - access.efficiency) * (access.efficiency < _GOOD_EFFICIENCY)
    return f"{text}, {access.efficiency:.0%} used", ["bytes used"], wasted / max(profile.sectors, 1)


def _branch_note(branch: BranchCounts, profile: cost_model.Profile) -> Note:
    share, branches = branch.divergent / branch.branches, sum(one.branches for one in profile.branch_counts)
    text = f"divergent: {f'{share:.0%}' if share >= 0.01 else 'under 1%'} of branches"
    is_telling = branch.divergent >= _TELLING_DIVERGENCE * branches
    return Note(text, "costly" if is_telling else "dim", hover_text("divergence"))


def notes_by_file(profile: cost_model.Profile, with_requests: bool = True) -> list[NotedFile]:
    """The kernel's source, and then each of the user's headers that has counters.

    The user's own text also gets the number of each access's requests, and its divergent branches.
    """
    files = {"": NotedFile("", profile.source.text, {})}
    for launch in profile.launches:
        noted: list[tuple[Any, Note]] = [(access, access_note(access, profile)) for access in launch.accesses]
        if profile.is_handwritten:
            noted = [(access, _with_requests(note, access, with_requests)) for access, note in noted]
            noted += [(one, _branch_note(one, profile)) for one in launch.branch_counts if one.divergent]
        for row, note in noted:
            name = ""
            if profile.is_handwritten:
                lines = launch.sample.program.lines
                if (file := lines.file_of(row.line, row.code)) != lines.main:
                    files.setdefault(name := file, NotedFile(file, "\n".join(lines.lines[file]), {}))
            files[name].notes.setdefault(row.line, []).append(note)
    return list(files.values())


def _with_requests(note: Note, access: cost_model.AccessCounts, in_text: bool) -> Note:
    requests = counted(access.requests, "request")
    if note.tone == "dim":  # it has them already
        return note
    if in_text:
        return note._replace(text=f"{note.text} ({requests})")
    return note._replace(hover=f"{requests} in all. {note.hover}")


def error_notes(error: Error) -> NotedFile | None:
    """The file that a fault or a compile error blames, with its lines marked. None if it blames no line."""
    if not isinstance(error, sim.Fault | CompileError) or error.line is None or not error.source:
        return None
    if isinstance(error, CompileError):
        marks = {message.line: message.text for message in error.messages if message.file == error.file}
    else:
        is_near = error.other_line and error.other_source == error.source
        marks = {error.other_line or 0: "the other access of the race"} if is_near else {}
        marks[error.line] = error.kind
    notes = {line: [Note(shortened(text, 60), "wrong", error.reason)] for line, text in marks.items()}
    return NotedFile("", error.source, notes)
