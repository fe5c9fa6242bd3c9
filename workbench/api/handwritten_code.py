"""`wb.from_cuda` and `wb.from_ptx`: kernels that are written by hand, as code to build."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NoReturn, Self

from workbench.cuda.handwritten import CudaSource, read_source, read_text
from workbench.cuda.handwritten.defines import as_macros
from workbench.display import Displayed
from workbench.errors import ArgumentError
from workbench.runtime import HandwrittenKernel, resolve_target
from workbench.runtime.handwritten.entries import EntrySource, parse_cached, ptx_entry_name
from workbench.runtime.handwritten.limits import as_extents, as_shared_bytes
from workbench.runtime.handwritten.symbols import copied_symbols
from workbench.targets import Target
from workbench.wording import counted


@dataclass(frozen=True, eq=False, repr=False)
class HandwrittenCode(Displayed):
    """CUDA C++ or PTX with no launch yet. `wb.from_cuda` and `wb.from_ptx` make one."""

    files: CudaSource | str  # a str is PTX
    name: str | None = None
    target: Target | None = None  # for a `build` that names none; the tuner sets it

    def __repr__(self) -> str:
        language, lines = self.language.upper(), len(self.source.splitlines())
        title = f"{language} {self.name}" if self.name else language
        return f"<{title}: {counted(lines, 'line')}, to .build(grid, block)>"

    def __call__(self, *args: Any, **named: Any) -> None:
        fix = "call .build(grid, block), and then the kernel that it returns"
        raise ArgumentError("call", self.name or "this code", "it has no grid and block yet", fix)

    def __getattr__(self, name: str) -> NoReturn:
        message = f"code with no grid and block has no attribute {name!r}"
        if not name.startswith("_") and hasattr(HandwrittenKernel, name):
            message += f". Its kernel has: write .build(grid, block).{name}"
        raise AttributeError(message)

    @property
    def language(self) -> str:
        """What `source` is written in: "cuda" or "ptx"."""
        return "ptx" if isinstance(self.files, str) else "cuda"

    @property
    def source(self) -> str:
        return EntrySource(self.files).text

    def with_source(self, text: str | os.PathLike[str]) -> Self:
        """The same name, options and headers, with other text."""
        return replace(self, files=EntrySource(self.files).with_text(text).source)

    def build(
        self,
        grid: Any,
        block: Any,
        shared: int = 0,
        defines: Mapping[str, object] | None = None,
        symbols: Mapping[str, Any] | None = None,
        name: str | None = None,
        target: Target | str | None = None,
    ) -> HandwrittenKernel:
        """Compile a kernel, and check its launch against the target's limits.

        grid, block: numbers, or tuples of up to three for x, y and z.
        shared: the bytes of dynamic shared memory.
        defines: macros, which replace the source's own `#define`s of those names.
        symbols: values for `__constant__` and `__device__` variables, by name. They are copied now.
        name: one of several kernels, or a template's instance such as "sum<float, 256>".
        """
        launch = as_extents("grid", grid), as_extents("block", block), as_shared_bytes(shared)
        code = EntrySource(self.files, _checked_name(self.name if name is None else name), as_macros(defines))
        if code.defines and self.language == "ptx":
            raise ArgumentError("build", "PTX with defines", "PTX has no macros", "leave `defines` out")
        resolved = resolve_target(self.target if target is None else target)
        return HandwrittenKernel(code, *launch, copied_symbols(symbols), resolved)


def _checked_name(name: Any) -> str | None:
    if not isinstance(name, str | None):
        raise ArgumentError(
            "find", f"the kernel {name!r}", "that is not a name", 'pass text, such as "scale"'
        )
    return name


def from_cuda(
    source: str | os.PathLike[str], name: str | None = None, options: Iterable[str] = ()
) -> HandwrittenCode:
    """CUDA C++ as code to build, call, check, tune and explore. It is compiled by `build`.

    source: text, or a `pathlib.Path`. A file's own headers are found beside it, and all are read now.
    name: one of several kernels, or a template's instance such as "sum<float, 256>".
    options: for NVRTC, such as "--use_fast_math" or "-Iinclude".
    """
    return HandwrittenCode(read_source(source, options), _checked_name(name))


def from_ptx(source: str | os.PathLike[str], name: str | None = None) -> HandwrittenCode:
    """PTX from any compiler, as text or a `pathlib.Path`. Simulating it needs no NVRTC."""
    text = read_text(source, "PTX")
    module = parse_cached(text)
    if _checked_name(name) is not None or not module.kernels:
        ptx_entry_name(module, name)  # it raises if there is no such kernel
    return HandwrittenCode(text, name)
