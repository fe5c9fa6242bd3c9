"""`wb.show`: the workbench's views one at a time, each as a cell's value.

They are static, so they also show on GitHub. Each takes a kernel or a schedule. Arguments are needed
only for hand-written kernels, symbolic sizes, misaligned arrays, or where data decides an address. Times are
always predictions. `wb.show(kernel, *args)` itself gives the source with its counters, and the profile.
"""

import sys
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

from workbench.api.sized_kernel import SizedKernel
from workbench.errors import ArgumentError
from workbench.runtime import Kernel, PtxKernel, ScheduledKernel
from workbench.schedule import BaseSchedule
from workbench.ui import markup
from workbench.ui.markup import Page
from workbench.ui.pictures import charts, memory
from workbench.ui.pictures import occupancy as _occupancy
from workbench.ui.pictures import threads as _threads
from workbench.ui.pictures.canvas import Picture
from workbench.ui.profiled_kernel import ProfiledKernel, language_of
from workbench.ui.views import listings, summaries
from workbench.ui.views.objects import html_of
from workbench.ui.views.ptx_listing import ptx_listing

__all__ = ["banks", "compare", "cuda", "diff", "occupancy", "ptx", "roofline", "sectors", "threads", "times"]

Shown = Kernel | SizedKernel | BaseSchedule
Several = Shown | Mapping[Any, Shown]


class _CallableModule(ModuleType):
    def __call__(self, kernel: Shown, /, *args: Any) -> Page:
        """The source with its counters, and under it the profile."""
        profiled = _profiled(kernel, args)
        source, profile = listings.source_listing(profiled), profiled.profile
        notes = listings.schedule_notes(profiled.kernel)
        return Page(notes.html + source.html + html_of(profile), f"{notes.text}{source.text}\n\n{profile!r}")


sys.modules[__name__].__class__ = _CallableModule


def threads(kernel: Shown, /, *args: Any, tensor: str | None = None, by: str | None = None) -> Picture:
    """Which thread writes which element, coloured `by` "block", "warp" or "thread"."""
    return _threads.threads(_profiled(kernel, args), tensor, by)


def sectors(
    kernel: Shown, /, *args: Any, tensor: str | None = None, block: int = 0, warp: int = 0
) -> Picture:
    """One warp's requests to global memory, laid over the 32-byte sectors that they move."""
    return memory.sectors(_profiled(kernel, args), tensor, block, warp)


def banks(kernel: Shown, /, *args: Any, tensor: str | None = None, block: int = 0, warp: int = 0) -> Picture:
    """One warp's requests to shared memory, laid over its banks."""
    return memory.banks(_profiled(kernel, args), tensor, block, warp)


def occupancy(kernel: Shown, /, *args: Any) -> Picture:
    """How many blocks a multiprocessor holds at once, and which resource limits that."""
    return _occupancy.occupancy(_profiled(kernel, args))


def roofline(kernels: Several, /, *args: Any) -> Picture:
    """A roofline chart of one kernel, or of a dict of them by label."""
    return charts.roofline(_profiled_by_label(kernels, args))


def times(kernels: Several, /, *args: Any) -> Picture:
    """A bar chart of the predicted times of a dict of kernels."""
    return charts.times(_profiled_by_label(kernels, args))


def compare(kernels: Several, /, *args: Any) -> Page:
    """A table of counters, with a column for each kernel in a dict."""
    return summaries.comparison(_profiled_by_label(kernels, args))


def cuda(kernel: Shown, /, *args: Any) -> Page:
    """The source, with counters beside its lines."""
    return listings.source_listing(_profiled(kernel, args))


def ptx(kernel: Shown, /, *args: Any) -> Page:
    """The PTX, with the width, the line of CUDA and the counters of its loads and stores. It needs NVRTC."""
    profiled = _profiled(kernel, args)
    if language_of(profiled.kernel) == "ptx":
        return listings.source_listing(profiled)
    return ptx_listing(profiled.compile(), profiled.profile)


def diff(kernel: Shown, other: Any, /, *args: Any) -> Page:
    """A diff of the IR across the pass that `other` names, or of the CUDA if `other` is a kernel."""

    def variant(shown: Shown) -> Kernel:
        return _as_kernel(shown, args).variant_for(*args) if args else _as_kernel(shown)

    if not isinstance(other, Shown):
        if isinstance(kernel, PtxKernel):
            reason = "its text was written by hand, so no pass ran on it"
            raise ArgumentError(
                "show", f"a pass of {kernel.name}", reason, "pass another kernel to compare with"
            )
        return listings.pass_listing(variant(kernel).passes[other])
    language = language_of(_as_kernel(kernel, args))
    changes = markup.diff(variant(kernel).source, variant(other).source, language)
    same = f"Their {language.upper()} is the same."
    return changes if changes.html else Page(markup.paragraph(same), same)


def _as_kernel(kernel: Shown, args: Sequence[Any] = ()) -> Kernel:
    if isinstance(kernel, SizedKernel):
        return kernel.kernel_for(*args)
    if not isinstance(kernel, Shown):
        fix = "pass a kernel or a schedule, such as program.kernel(*args) or code.build(grid, block)"
        raise ArgumentError("show", f"a {type(kernel).__name__}", "it is not a kernel", fix)
    return kernel if isinstance(kernel, Kernel) else ScheduledKernel(kernel, "sim")


def _profiled(kernel: Shown, args: Sequence[Any]) -> ProfiledKernel:
    return ProfiledKernel(_as_kernel(kernel, args), args)


def _profiled_by_label(kernels: Several, args: Sequence[Any]) -> dict[str, ProfiledKernel]:
    named = kernels if isinstance(kernels, Mapping) else {_as_kernel(kernels, args).name: kernels}
    if not named:
        raise ArgumentError("show", "an empty dict", "it has no kernel", 'pass {"a label": kernel, ...}')
    return {str(name): _profiled(kernel, args) for name, kernel in named.items()}
