"""One kernel of a user's CUDA or PTX, compiled and decoded for a target."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Self

from workbench.cuda import Compiled
from workbench.cuda.handwritten import CudaKernel, CudaSource, compile_kernel, demangle, read_text
from workbench.cuda.handwritten.defines import Defines
from workbench.cuda.handwritten.selection import KernelHead, choose
from workbench.errors import ArgumentError, SetupError
from workbench.ptx import PtxModule, parse
from workbench.runtime.devices import load_binary, needing_nvrtc
from workbench.sim.ptx import PtxProgram
from workbench.targets import Target

_KEPT = 32  # decoded kernels
parse_cached = lru_cache(maxsize=_KEPT)(parse)


@dataclass(frozen=True)
class EntrySource:
    """All that decides a kernel's code, except the target. It can be hashed and pickled."""

    source: CudaSource | str  # a str is PTX
    name: str | None = None
    defines: Defines = ()
    is_generated: bool = False  # if so, faults and counters go to the lines that call its helpers

    @property
    def text(self) -> str:
        return self.source if isinstance(self.source, str) else self.source.text

    def with_text(self, text: Any) -> Self:
        """The same with another main file. Its options and headers stay."""
        if isinstance(self.source, str):
            return replace(self, source=read_text(text, "PTX"))
        return replace(self, source=self.source.with_text(text))

    def entry_for(self, target: Target) -> "KernelEntry":
        return _entry(self, target.arch)


@dataclass(frozen=True, eq=False)
class KernelEntry:
    """A kernel as the simulator and the GPU take it. `cuda` is None if the user gave PTX."""

    program: PtxProgram
    cuda: CudaKernel | None

    @property
    def name(self) -> str:
        """What the user calls it."""
        return self.program.name

    @property
    def mangled_name(self) -> str:
        return self.program.kernel.name

    @property
    def ptx(self) -> str:
        """What the simulator runs."""
        return self.program.module.text

    @property
    def ptx_for_gpu(self) -> str:
        """For CUDA, the PTX of the machine code, which was not edited for the simulator."""
        return self.cuda.machine_code().ptx if self.cuda else self.ptx

    @property
    def notes(self) -> tuple[str, ...]:
        """The compiler's warnings, and the defines that had no effect."""
        if self.cuda is None:
            return ()
        main = self.cuda.source.file_name
        return (
            *(
                f"Note, line {line}{f' of {file}' * (file != main)}: the compiler warns: {text}."
                for file, line, text, _ in self.cuda.warnings
            ),
            *(f"Note: the source never uses the define {name}." for name in self.cuda.unused_defines),
        )

    def machine_code(self) -> Compiled:
        if self.cuda is None:
            reason = "only a GPU's driver compiles PTX, when the kernel first runs there"
            raise SetupError("compile", self.name, reason, "call, check or profile it: none needs this step")
        return self.cuda.machine_code()

    def load(self, device: int, with_others: bool = False) -> Any:
        """A new module on a GPU. Unless asked, it need not have the source's other kernels."""
        binary = self.cuda.machine_code(with_others).cubin if self.cuda else self.ptx.encode()
        return load_binary(binary, device)


@lru_cache(maxsize=_KEPT)
def _entry(source: EntrySource, arch: str) -> KernelEntry:
    if isinstance(source.source, str):
        module = parse_cached(source.source)
        return KernelEntry(PtxProgram(module, ptx_entry_name(module, source.name)), None)
    with needing_nvrtc():
        cuda = compile_kernel(source.source, arch, source.name, dict(source.defines))
    return KernelEntry(PtxProgram(cuda.module, cuda.entry, cuda, source.is_generated), cuda)


def ptx_entry_name(module: PtxModule, name: str | None) -> str:
    """The entry that a name means: its own name, or else the one that it had in C++."""
    entries = [kernel.name for kernel in module.kernels]
    if not entries:
        fix = "pass a whole PTX module; CUDA C++ goes to wb.from_cuda"
        raise ArgumentError("find", "a kernel", "the PTX has no .entry", fix)
    if name in entries:
        return str(name)
    plain = [demangle(entry) for entry in entries]
    known = [short if plain.count(short) == 1 else entry for short, entry in zip(plain, entries)]
    chosen = choose(name, list(map(KernelHead, known)))
    if chosen not in known:
        raise ArgumentError("find", f"the kernel {name!r}", "PTX has no templates", f"use one of {known}")
    return entries[known.index(chosen)]
