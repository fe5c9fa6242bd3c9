"""The PTX that NVRTC makes of a kernel's CUDA, with counters beside its loads and stores."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from workbench import cost_model, cuda
from workbench.sim.ptx import PtxProgram
from workbench.ui import markup
from workbench.ui.hover_texts import hover_text
from workbench.ui.markup import Note, Page, paragraph
from workbench.ui.views.line_notes import access_note
from workbench.wording import counted

_PTX_HEAD = re.compile(r"\.(entry|func)\b")
_PTX_ACCESS = re.compile(r"\b(ld|st)\.(global|shared|local)\S*?(?:\.v(\d))?\.[a-z]+(\d+)\s")
_PTX_INSTRUCTION = re.compile(r"^\s+(?:@!?%\w+\s+)?([a-z]\w*)[\w.:]*[\s;]", re.MULTILINE)
_PTX_LOCATION = re.compile(r"\s*\.loc\s+\d+ (\d+ \d+)(?:.*inlined_at \d+ (\d+ \d+))?")


class _PtxLine(NamedTuple):
    text: str
    origin: str  # for a load or a store: its line of CUDA, and what it moves
    rows: Sequence[cost_model.AccessCounts]  # that count it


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


def _generated_lines(ptx: str, profile: cost_model.Profile) -> Iterator[_PtxLine]:
    """The simulator ran the IR, so its accesses are matched with instructions by their line of CUDA."""
    for line, origin in _with_origins(ptx):
        words, moves = _traffic(line) or ("", set())
        rows = (
            [a for a in profile.accesses if a.line == origin and (a.scope, a.kind) in moves] if words else []
        )
        yield _PtxLine(line, words and f"CUDA line {origin}: {words}", rows)


def _handwritten_lines(profile: cost_model.Profile) -> Iterator[_PtxLine]:
    """The functions that each launch can reach. The simulator ran these very instructions."""
    for launch in profile.launches:
        program, made = launch.sample.program, defaultdict(list)
        rows = {(a.line, a.code, a.buffer, a.scope, a.kind, a.bytes_per_thread): a for a in launch.accesses}
        for access in launch.sample.accesses:
            place = program.source.locate(access.step.site)
            made[access.step.instruction.line].append(rows[(*place, *access[1:])])
        lines = program.module.text.expandtabs(4).split("\n")
        for function in (decoded.function for decoded in program.functions.values()):
            first, last = function.instructions[0].line, function.instructions[-1].line
            head = next((n for n in range(first, 0, -1) if _PTX_HEAD.search(lines[n - 1])), first)
            for number, line in enumerate(lines[head - 1 : last], head):
                if line.strip() and not _PTX_LOCATION.match(line):
                    yield _PtxLine(line, _origin(program, made[number]), made[number])
            yield from (_PtxLine("}", "", []), _PtxLine("", "", []))


def _origin(program: PtxProgram, rows: Sequence[cost_model.AccessCounts]) -> str:
    if not rows:
        return ""
    row, file = rows[0], program.lines.file_of(rows[0].line, rows[0].code)
    what = f"{row.scope} {row.kind}, {counted(row.bytes_per_thread, 'byte')}"
    return f"{'CUDA' if file == program.lines.main else file} line {row.line}: {what}"


@lru_cache(maxsize=2)
def ptx_listing(compiled: cuda.Compiled, profile: cost_model.Profile) -> Page:
    """The PTX under a summary, with each load and store traced to its CUDA line and that line's counters."""
    lines = list(
        _handwritten_lines(profile) if profile.is_handwritten else _generated_lines(compiled.ptx, profile)
    )
    notes, shown = {}, set[int]()
    for number, (_, origin, rows) in enumerate(lines, 1):
        if origin:
            what = Note(origin, "costly", hover_text("spills")) if ": local" in origin else Note(origin)
            notes[number] = [what, *(access_note(row, profile) for row in rows if id(row) not in shown)]
            shown.update(map(id, rows))
    text = "\n".join(line.text for line in lines)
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
