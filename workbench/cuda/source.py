"""A program's launches as one CUDA file."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial

from workbench import ir
from workbench.cuda.async_calls import BoxedTensor
from workbench.cuda.helpers import helper_text
from workbench.cuda.kernel import KernelPrinter
from workbench.cuda.names import Identifiers


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Source:
    """CUDA text, and what a launcher needs to know about each of its kernels.

    A kernel takes its function's parameters in order, with sizes as wide as its indices. One that checks
    indices then takes a pointer to an int32 that starts at 0. A bad index sets it to 1 plus the position
    of the indexed tensor in `checked_tensors`. Its tensor maps come last.
    """

    text: str
    entries: tuple[str, ...]
    dynamic_shared_bytes: tuple[int, ...]  # to ask for at the launch; 0 where shared memory is static
    takes_fault_flag: tuple[bool, ...]
    tensor_maps: tuple[tuple[BoxedTensor, ...], ...]
    checked_tensors: tuple[str, ...]
    _lines: Mapping[ir.Stmt, int]

    def line_of(self, statement: ir.Stmt) -> int:
        """The line, counted from 1, where a statement of the rendered functions stands."""
        return self._lines[statement]

    def __repr__(self) -> str:
        return self.text


def render(functions: ir.Function | Iterable[ir.Function]) -> Source:
    """Print final IR as CUDA C++ that needs no header."""
    return _render((functions,) if isinstance(functions, ir.Function) else tuple(functions))


@partial(ir.cached, kept=2)  # a kernel's text is also that of its profile
def _render(functions: tuple[ir.Function, ...]) -> Source:
    names = Identifiers()
    # The suffix keeps a kernel called `norm` or `main` apart from the C library's functions.
    entries = tuple(names.declare(f"{function.name[:48]}_kernel") for function in functions)
    checked_tensors: list[str] = []
    kernels = [KernelPrinter(function, entry, checked_tensors) for function, entry in zip(functions, entries)]

    used = (name for kernel in kernels for name in kernel.operations.helpers)
    generated = dict.fromkeys(text for kernel in kernels for text in kernel.asynchronous.generated)
    lines = helper_text(used, generated).splitlines()
    numbers: dict[ir.Stmt, int] = {}
    for kernel in kernels:
        for statement, position in kernel.positions.items():
            numbers.setdefault(statement, len(lines) + position + 1)
        lines += [*kernel.lines, ""]
    return Source(
        text="\n".join(lines),
        entries=entries,
        dynamic_shared_bytes=tuple(kernel.dynamic_shared_bytes for kernel in kernels),
        takes_fault_flag=tuple(kernel.uses_fault_flag for kernel in kernels),
        tensor_maps=tuple(tuple(kernel.asynchronous.tensor_maps) for kernel in kernels),
        checked_tensors=tuple(checked_tensors),
        _lines=numbers,
    )
