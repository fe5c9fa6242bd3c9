"""Which line of the user's text an instruction is on, and what the user's variables are called."""

import re
from functools import cached_property
from pathlib import PurePath

from workbench.cuda.handwritten import CudaKernel, demangle
from workbench.ptx import Instruction, PtxFunction, PtxModule
from workbench.sim.ptx.fixes import FIXES, FIXES_WITH_POLLING
from workbench.sim.sanitizer.faults import SourceMap


class SourceLines:
    """Numbers the lines that instructions are on. Those numbers are the sites that the sanitizer reports."""

    def __init__(self, module: PtxModule, cuda: CudaKernel | None, at_calls: bool = False) -> None:
        """Without `cuda`, the user's text is the PTX itself. With `at_calls`, inlined code is on the line of
        its outermost call, which suits generated text: all its wide accesses go through one helper.
        """
        self.cuda, self.at_calls = cuda, at_calls
        texts = {file.name: file.text for file in cuda.source.files} if cuda else {"": module.text}
        self.main, self.lines = next(iter(texts)), {file: text.split("\n") for file, text in texts.items()}
        self.places: list[tuple[str, int]] = []  # each site's file and line
        self.sites: dict[tuple[str, int], int] = {}
        self.remarks: dict[int, str] = {}

    def site(self, instruction: Instruction, otherwise: int | None = None) -> int:
        """The site of the innermost line that the user wrote. `otherwise` serves if there is none."""
        if self.cuda is None:
            site = self._site_at(("", instruction.line))
            places = [f"{PurePath(file).name}:{line}" for file, line in instruction.origin]
            self.remarks[site] = " // " + ", inlined at ".join(places) if places else ""
            return site
        own = [place for place in instruction.origin[:: -1 if self.at_calls else 1] if place[0] in self.lines]
        if place := next((place for place in own if place[0] == self.main), own[0] if own else None):
            return self._site_at(place)
        return self._site_at((self.main, 1)) if otherwise is None else otherwise

    def _site_at(self, place: tuple[str, int]) -> int:
        if place not in self.sites:
            self.sites[place] = len(self.places)
            self.places.append(place)
        return self.sites[place]

    def locate(self, site: int) -> tuple[int, str]:
        """A site's line number, and the code on that line."""
        file, line = self.places[site]
        code = " ".join(" ".join(self.lines[file][line - 1 : line]).split()) + self.remarks.get(site, "")
        return line, code if file == self.main else f"(in {PurePath(file).name}) {code}"

    def source_map(self, kernel: str, polls: bool) -> SourceMap:
        language = "CUDA" if self.cuda else "PTX"
        fixes = FIXES_WITH_POLLING if polls else FIXES
        return SourceMap(kernel, len(self.places), self.locate, fixes, language, self.text_of)

    def text_of(self, site: int) -> str:
        return "\n".join(self.lines[self.places[site][0]])

    def file_of(self, line: int, code: str) -> str:
        """The file of a line that `locate` gave."""
        sites = (site for site, (_, number) in enumerate(self.places) if number == line)
        return next(self.places[site][0] for site in sites if self.locate(site)[1] == code)

    def may_return(self, instructions: list[Instruction], before: Instruction | None) -> bool:
        """Whether the kernel's text has a `return` above `before`, or anywhere if that is None.

        Optimized PTX cannot tell an early return, which CUDA allows, from a skipped barrier.
        """
        if self.cuda is None or not (places := [one.origin[-1] for one in instructions if one.origin]):
            return True
        file, first = min(places)
        if file not in self.lines:
            return True
        last = before.origin[-1][1] if before and before.origin else max(places)[1]
        return self.has_return("\n".join(self.lines[file][first - 1 : last]))

    def helper_may_return(self, function: PtxFunction, barrier: Instruction) -> bool:
        """Whether a device function that leads to a barrier has a `return` above it; it may be inlined."""
        for depth, (file, last) in enumerate(barrier.origin[: -1 if function.is_kernel else None]):
            callers = barrier.origin[depth + 1 :]
            frames = (one.origin[-len(callers) - 1 :] for one in function.instructions)
            first = min(frame[0][1] for frame in frames if frame and frame[1:] == callers)
            if file in self.lines and self.has_return("\n".join(self.lines[file][first - 1 : last])):
                return True
        return False

    @cached_property
    def all_text(self) -> str:
        """The user's source and headers, one after another."""
        return "\n".join(map("\n".join, self.lines.values()))

    @cached_property
    def _macros(self) -> dict[str, str]:
        return dict(re.findall(r"#\s*define\s+(\w+)((?:.*\\\n)*.*)", self.all_text))

    def has_return(self, code: str) -> bool:
        """Whether some of the user's code has a `return` or an `exit`, itself or through a macro."""
        macros, words = self._macros, set[str]()
        while code:
            new = set(re.findall(r"\w+", re.sub(r"//.*", "", code))) - words
            code, words = "\n".join(macros[word] for word in new & macros.keys()), words | new
        return not words.isdisjoint(("return", "exit"))

    @cached_property
    def declared_arrays(self) -> set[tuple[str, bool]]:
        """The arrays that the user's text seems to declare as local: each name, and whether it has rows."""
        text = re.sub(r"//.*", "", self.all_text) if self.cuda else ""
        declared = re.findall(r"(?m)(?:^|(?<=[;{]))\s*((?:\w+ +)+)(\w+)\[[^]]*\](\[|\s*[;=,{])", text)
        is_other = re.compile(r"\b(__(shared|constant|device)__|return|else|do)\b").search
        return {(name, after == "[") for words, name, after in declared if not is_other(words)}

    def uses_local_array(self, kernel: PtxFunction) -> bool:
        """Whether the kernel's text, or a line that it calls, indexes one. Other functions do not count."""
        code = " ".join(self.locate(site)[1] for site in range(len(self.places)))
        file, last = max((one.origin[-1] for one in kernel.instructions if one.origin), default=("", 0))
        code += " ".join(self.lines.get(file, [])[:last]).rpartition("__global__")[2]
        return not {name for name, _ in self.declared_arrays}.isdisjoint(re.findall(r"(\w+)\s*\[", code))

    def local_arrays(self, function: PtxFunction) -> str:
        """What to call a function's local memory, in which the compiler lays all its arrays end to end."""
        accesses = (one for one in function.instructions if one.name in ("ld", "st") and _may_be_local(one))
        places = {place for one in accesses for place in one.origin if place[0] in self.lines}
        code = " ".join(" ".join(self.lines[file][line - 1 : line]) for file, line in places)
        used = {array for array in self.declared_arrays if re.search(rf"\b{array[0]}\b", code)}
        names = sorted(name for name, _ in used)
        if len(used) == 1 and not used.pop()[1]:
            return names[0]
        return f"memory ({', '.join(names)})" if names else "memory"

    def unset_variable(self, function: str, register: str) -> str:
        """How a message names the variable in a register that nothing has written."""
        name = self.cuda.unset.get((function, register)) if self.cuda else register
        return f"`{name}`" if name else "a variable"

    def variable(self, name: str) -> tuple[str, int | None, tuple[int, ...] | None]:
        """What the user calls a variable of the PTX, with its element's bytes and its shape if known."""
        if not self.cuda or not (variable := self.cuda.variables.get(name)):
            return demangle(name), None, None
        return (
            (variable.name, variable.type.size, variable.type.shape)
            if variable.type
            else (variable.name, None, None)
        )


def _may_be_local(access: Instruction) -> bool:
    return "local" in access.modifiers or {"global", "shared", "const", "param"}.isdisjoint(access.modifiers)
