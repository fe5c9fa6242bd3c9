"""The PTX, with each load and store traced back to its line of CUDA and that line's counters."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache

from workbench import cost_model, cuda
from workbench.ui import markup
from workbench.ui.views.listings import note_on
from workbench.ui.markup import Note, Page, paragraph
from workbench.ui.hover_texts import meaning
from workbench.ui.formatting import counted

_ACCESS = re.compile(r"\b(ld|st)\.(global|shared|local)\S*?(?:\.v(\d))?\.[a-z]+(\d+)\s")
_INSTRUCTION = re.compile(r"^\s+(?:@!?%\w+\s+)?([a-z]\w*)[\w.:]*[\s;]", re.MULTILINE)
_LOCATION = re.compile(r"\s*\.loc\s+\d+ (\d+ \d+)(?:.*inlined_at \d+ (\d+ \d+))?")


def _with_origins(ptx: str) -> Iterator[tuple[str, int]]:
    """Each line of the code, with the line of CUDA that it came from. An inlined helper's is its call's."""
    code = ptx[ptx.find(".version") :].partition("\t.file")[0]
    origin, callers = 0, dict[str, int]()  # by "line column"
    for line in re.sub(r"\n{3,}", "\n\n", code).expandtabs(4).split("\n"):
        if found := _LOCATION.match(line):
            place, call = found.groups()
            origin = callers[place] = callers.get(call) or int((call or place).split()[0])
        else:
            yield line, origin


def _traffic(line: str) -> tuple[str, set[tuple[str, str]]] | None:
    """What an instruction moves, in words and as pairs of scope and kind."""
    if found := _ACCESS.search(line):
        action, scope, lanes, bits = found.groups()
        kind = "load" if action == "ld" else "store"
        return f"{scope} {kind}, {counted(int(lanes or 1) * int(bits) // 8, 'byte')}", {(scope, kind)}
    if re.search(r"\bcp\.async\.c[ag]", line):
        return "asynchronous copy", {("global", "load"), ("shared", "store")}
    return ("matrix load", {("shared", "load")}) if re.search(r"\bldmatrix\.", line) else None


@lru_cache(maxsize=2)
def ptx_listing(compiled: cuda.Compiled, profile: cost_model.Profile) -> Page:
    lines, notes, pending = list(_with_origins(compiled.ptx)), {}, list(profile.accesses)
    for number, (line, origin) in enumerate(lines, 1):
        if traffic := _traffic(line):
            words, moves = traffic
            here = [each for each in pending if each.line == origin and (each.scope, each.kind) in moves]
            pending = [each for each in pending if each not in here]
            what = Note(f"CUDA line {origin}: {words}")
            if words.startswith("local"):
                what = Note(what.text, "costly", meaning("spills"))
            notes[number] = [what, *(note_on(each, profile) for each in here)]
    text = "\n".join(line for line, _ in lines)
    counts = Counter(_INSTRUCTION.findall(text))
    summary = (
        f"{compiled.registers} registers a thread and {compiled.spill_bytes} bytes spilled. "
        f"{counted(counts.total(), 'instruction')} in the text: "
        + ", ".join(f"{count} {name}" for name, count in counts.most_common(8))
        + (", …" if len(counts) > 8 else ".")
    )
    heading = paragraph(summary, lead=f"NVRTC for {compiled.arch}:", meaning=meaning("registers", "spills"))
    key = paragraph(
        "The simulator's counters for a line of CUDA, as written, stand beside its first load or store here.",
        quiet=True,
    )
    return Page(heading + markup.listing(text, "ptx", notes) + key, text)
