"""Which line of the user's text an instruction is on, and what the user's variables are called."""

import re
from pathlib import PurePath

from workbench.cuda.handwritten import CudaKernel, demangle
from workbench.ptx import Instruction, PtxFunction, PtxModule
from workbench.sim.sanitizer.faults import SourceMap

_BARRIER = "put __syncthreads() between the two"
_ATOMIC = "if threads must update one cell, use an atomic such as atomicAdd"
FIXES = {
    "race": f"{_BARRIER}, or give each element to one thread; {_ATOMIC}",
    "race in a warp": f"{_BARRIER}, or __syncwarp() if only one warp is involved, since a warp's threads "
    f"need not run in lock step; {_ATOMIC}",
    "race between blocks": f"give each element to one thread; {_ATOMIC}. To pass data between blocks, launch "
    "twice, or set an atomic flag with __threadfence() before the write and after the read",
    "out of bounds": "guard the access so that threads past the end skip it, and check the index",
    "out of bounds dynamic": "pass the bytes that it needs as `shared=` to build, or check the index",
    "out of bounds address": "check the pointer, and the index that is added to it",
    "misaligned": "use a narrower access, or make its address a multiple of its width",
    "misaligned tile": "start the tile on a 32-byte boundary, and pad its rows to a multiple of 16 bytes",
    "divergent warp tile": "compute the tile's address and stride from the warp's number, not the thread's",
    "uninitialized": "give it a value before it is read",
    "never written": "make the grid and the loops cover the whole output",
    "divergent barrier": "move the barrier out of the condition or loop, so that the whole block reaches it",
    "divergent warp": "make every thread that the mask names take part, and read only from those threads",
    "copy in flight": "wait for the copy's group, and pass a barrier before other threads use it",
    "never finishes": "check the loop's condition, and that the loop changes what it tests",
    "never finishes it seems": "check the loop's condition. If the loop does end, simulate a smaller input",
    "never finishes waiting": "make sure that a thread writes what it waits for, and is not waiting too",
    "never finishes for blocks": "a block may wait only for blocks that are running: launch fewer blocks, "
    "or split the kernel in two",
    "never finishes at a barrier": "make the barrier's count equal the number of threads that arrive",
    "assertion": "correct the arguments, or the code that the assertion guards",
    "assertion trap": "see which check fails there. CUDA's headers have such checks too",
    "never finishes in calls": "make sure that the recursion ends",
    "read-only": "write to a __device__ variable or to an argument instead",
}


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

    def source_map(self, kernel: str) -> SourceMap:
        language = "CUDA" if self.cuda else "PTX"
        return SourceMap(kernel, len(self.places), self.locate, FIXES, language, self.text_of)

    def text_of(self, site: int) -> str:
        return "\n".join(self.lines[self.places[site][0]])

    def file_of(self, line: int, code: str) -> str:
        """The file of a line that `locate` gave."""
        sites = (site for site, (_, number) in enumerate(self.places) if number == line)
        return next(self.places[site][0] for site in sites if self.locate(site)[1] == code)

    def may_return(self, instructions: list[Instruction], before: Instruction | None) -> bool:
        """Whether the kernel's text has a `return` above an instruction, or with None anywhere.

        PTX cannot tell a thread that returns early, which CUDA allows, from one that skips a barrier.
        """
        if self.cuda is None or not (places := [one.origin[-1] for one in instructions if one.origin]):
            return True
        file, first = min(places)
        if file not in self.lines:
            return True
        last = before.origin[-1][1] if before and before.origin else max(places)[1]
        macros = re.findall(r"#\s*define(?:.*\\\n)*.*", "\n".join(map("\n".join, self.lines.values())))
        code = re.sub(r"//.*", "", "\n".join([*macros, *self.lines[file][first - 1 : last]]))
        return bool(re.search(r"\breturn\s*;|\bexit\s*;", code))

    def local_arrays(self, function: PtxFunction) -> str:
        """What to call a function's local memory, in which the compiler lays all its arrays end to end."""
        accesses = (one for one in function.instructions if "local" in one.modifiers)
        places = {place for one in accesses for place in one.origin if place[0] in self.lines}
        code = " ".join(" ".join(self.lines[file][line - 1 : line]) for file, line in places)
        text = "\n".join(line for lines in self.lines.values() for line in lines if "__" not in line)
        declared = re.findall(r"(?m)^\s*(?:\w+ +)+(\w+)\[[^]]*\](\[|\s*[;=,{])", text)
        used = {(name, after == "[") for name, after in declared if re.search(rf"\b{name}\b", code)}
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
