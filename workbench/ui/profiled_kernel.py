"""A kernel with its profile for one set of arguments. Every view and picture draws one."""

from collections.abc import Collection, Sequence
from typing import Any

from workbench import cost_model, cuda
from workbench.errors import Error
from workbench.runtime import HandwrittenKernel, Kernel, PtxKernel
from workbench.targets import WIDEST_ACCESS
from workbench.wording import time_source


def misalignment(names: Collection[str]) -> str:
    """A sentence that names a kernel variant's misaligned arrays. It is empty if there are none."""
    if not names:
        return ""
    verb, pronoun = ("starts", "it") if len(names) == 1 else ("start", "them")
    return (
        f"{', '.join(sorted(names))} {verb} off a {WIDEST_ACCESS}-byte boundary, so this is the variant for "
        f"misaligned arrays, which never moves {pronoun} in wide accesses."
    )


def language_of(kernel: Kernel) -> str:
    """What a kernel's `source` is written in: "cuda" or "ptx"."""
    return "ptx" if isinstance(kernel, HandwrittenKernel) and kernel.entry.cuda is None else "cuda"


class ProfiledKernel:
    """A kernel variant and its profile. The widget fills in `compiled`, `measured` and `advice` later.

    Predicted times come from `profile`, which the tuner ranks by too. Registers, occupancy and the bottleneck
    come from `refined`: the same profile with NVRTC's register count, once that is known.
    """

    def __init__(self, kernel: Kernel, args: Sequence[Any] = ()) -> None:
        self.kernel, self.args = kernel.variant_for(*args), tuple(args)
        self.profile: cost_model.Profile = self.kernel.predict(*args)
        self.refined = self.profile
        self.compiled: cuda.Compiled | Error | None = None
        self.measured: float | Error | None = None  # in ms
        self.advice: cost_model.Advice | Error | None = None

    @property
    def is_measured(self) -> bool:
        return isinstance(self.measured, float)

    @property
    def time_source(self) -> str:
        return time_source(self.kernel.target.name, self.is_measured)

    @property
    def time_ms(self) -> float:
        return self.measured if isinstance(self.measured, float) else self.profile.predicted_ms

    @property
    def misalignment(self) -> str:
        return misalignment(self.kernel.misaligned)

    def register_source(self, registers: int) -> str:
        """Where a register count comes from. NVRTC gives only that of the launch which needs the most."""
        is_nvrtcs = not self.refined.registers_estimated and registers == self.refined.registers
        return "by NVRTC" if is_nvrtcs else "estimated"

    def compile(self) -> cuda.Compiled:
        if isinstance(self.kernel, PtxKernel):
            return self.kernel.compile()
        return cuda.compile_source(self.profile.source.text, self.kernel.target.arch, line_info=True)
