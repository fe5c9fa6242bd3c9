"""Annotated listings: CUDA and PTX with counters beside their memory accesses, and the diff of a pass."""

import inspect
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import lru_cache

from workbench import cost_model, cuda
from workbench.passes import PIPELINE
from workbench.runtime.pass_history import PassStep
from workbench.targets import WARP
from workbench.ui import markup
from workbench.ui.hover_texts import hover_text
from workbench.ui.markup import Note, Page, paragraph
from workbench.ui.profiled_kernel import ProfiledKernel
from workbench.wording import counted, shortened

_GOOD_EFFICIENCY = 0.75
_TELLING_SHARE = 0.05  # of a kernel's sectors or wavefronts; a smaller waste is not worth a warning
_RARE = 1000  # an access is rare if the busiest one makes this many times as many requests
_PTX_ACCESS = re.compile(r"\b(ld|st)\.(global|shared|local)\S*?(?:\.v(\d))?\.[a-z]+(\d+)\s")
_PTX_INSTRUCTION = re.compile(r"^\s+(?:@!?%\w+\s+)?([a-z]\w*)[\w.:]*[\s;]", re.MULTILINE)
_PTX_LOCATION = re.compile(r"\s*\.loc\s+\d+ (\d+ \d+)(?:.*inlined_at \d+ (\d+ \d+))?")


def _is_tail(access: cost_model.AccessCounts, profile: cost_model.Profile) -> bool:
    """Whether an access is negligible beside the busiest: a few single-thread requests, or very rare ones."""
    busiest = max(profile.accesses, key=lambda other: other.bytes)
    is_lone = access.bytes == access.requests * access.bytes_per_thread and access.requests < WARP
    return access.bytes < busiest.bytes and (is_lone or access.requests * _RARE < busiest.requests)


def _access_note(access: cost_model.AccessCounts, profile: cost_model.Profile) -> Note:
    """A note with an access's cost per request, marked costly if its waste matters to the whole kernel."""
    name, requests = f"{access.kind} {shortened(access.buffer, 20)}", max(access.requests, 1)
    if access.scope == "global":
        sectors = f"{access.sectors / requests:.3g} sector{'s' * (access.sectors != requests)}"
        text, hover = f"{name}: {sectors}, {access.efficiency:.0%} used", hover_text("bytes used")
        wasted = access.sectors * (1 - access.efficiency) * (access.efficiency < _GOOD_EFFICIENCY)
        share = wasted / max(profile.sectors, 1)
    else:
        text, hover = f"{name}: no bank conflict", hover_text("bank conflicts")
        if access.conflicts:
            text = f"{name}: {access.ways:.3g}-way conflict"
            if not access.joined_conflicts:
                text, hover = f"{text} unless joined", hover_text("bank conflicts", "joined")
        share = access.joined_conflicts / max(profile.wavefronts, 1)
    if access.scope == "global" and _is_tail(access, profile):
        text = f"{name}: only {counted(access.requests, 'request')}"
        return Note(text, "dim", hover_text("rare", "requests"))
    return Note(text, "costly" if share >= _TELLING_SHARE else "", hover)


def cuda_listing(profiled: ProfiledKernel) -> Page:
    """The CUDA source, with a note beside each line that touches memory."""
    notes: dict[int, list[Note]] = defaultdict(list)
    for access in profiled.profile.accesses:
        notes[access.line].append(_access_note(access, profiled.profile))
    text, variant = profiled.profile.source.text, profiled.misalignment
    how = "estimated from a sample" if profiled.profile.is_sampled else "counted"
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


def _with_origins(ptx: str) -> Iterator[tuple[str, int]]:
    """Each line of PTX with the number of its CUDA line. An inlined helper gets the line of its call."""
    code = ptx[ptx.find(".version") :].partition("\t.file")[0]
    origin, callers = 0, dict[str, int]()  # by "line column"
    for line in re.sub(r"\n{3,}", "\n\n", code).expandtabs(4).split("\n"):
        if location := _PTX_LOCATION.match(line):
            place, call = location.groups()
            origin = callers[place] = callers.get(call) or int((call or place).split()[0])
        else:
            yield line, origin


def _traffic(line: str) -> tuple[str, set[tuple[str, str]]] | None:
    """Describe a memory instruction, and give the (scope, kind) of its accesses. None for any other line."""
    if access := _PTX_ACCESS.search(line):
        action, scope, lanes, bits = access.groups()
        kind = "load" if action == "ld" else "store"
        return f"{scope} {kind}, {counted(int(lanes or 1) * int(bits) // 8, 'byte')}", {(scope, kind)}
    if re.search(r"\bcp\.async\.c[ag]", line):
        return "asynchronous copy", {("global", "load"), ("shared", "store")}
    return ("matrix load", {("shared", "load")}) if re.search(r"\bldmatrix\.", line) else None


@lru_cache(maxsize=2)
def ptx_listing(compiled: cuda.Compiled, profile: cost_model.Profile) -> Page:
    """The PTX under a summary, with each load and store traced to its CUDA line and that line's counters."""
    lines, notes, pending = list(_with_origins(compiled.ptx)), {}, list(profile.accesses)
    for number, (line, origin) in enumerate(lines, 1):
        if traffic := _traffic(line):
            words, moves = traffic
            here = [
                access for access in pending if access.line == origin and (access.scope, access.kind) in moves
            ]
            pending = [access for access in pending if access not in here]
            what = Note(f"CUDA line {origin}: {words}")
            if words.startswith("local"):
                what = Note(what.text, "costly", hover_text("spills"))
            notes[number] = [what, *(_access_note(access, profile) for access in here)]
    text = "\n".join(line for line, _ in lines)
    counts = Counter(_PTX_INSTRUCTION.findall(text))
    summary = (
        f"{compiled.registers} registers a thread and {compiled.spill_bytes} bytes spilled. "
        f"{counted(counts.total(), 'instruction')} in the text: "
        + ", ".join(f"{count} {name}" for name, count in counts.most_common(8))
        + (", …" if len(counts) > 8 else ".")
    )
    heading = paragraph(summary, lead=f"NVRTC for {compiled.arch}:", hover=hover_text("registers", "spills"))
    key = paragraph(
        "The simulator's counters for a line of CUDA, as written, stand beside its first load or store here.",
        quiet=True,
    )
    return Page(heading + markup.listing(text, "ptx", notes) + key, text)
