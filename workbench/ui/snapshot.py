"""One kernel on one set of arguments: what every view draws."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from workbench import cuda
from workbench.errors import Error
from workbench.runtime import Kernel

if TYPE_CHECKING:
    from workbench import sim


class Snapshot:
    """The simulator's counts are there at once. The compiler's and the GPU's answers are filled in later."""

    def __init__(self, kernel: Kernel, args: Sequence[Any] = ()) -> None:
        self.kernel, self.args = kernel, tuple(args)
        self.profile: sim.Profile = kernel.predict(*args)
        self.compiled: cuda.Compiled | Error | None = None
        self.measured: float | Error | None = None  # in ms

    @property
    def source(self) -> cuda.Source:
        """The variant that these arguments run, which is the one that the counts are of."""
        return self.profile.source

    @property
    def is_measured(self) -> bool:
        return isinstance(self.measured, float)

    @property
    def time_ms(self) -> float:
        return self.measured if isinstance(self.measured, float) else self.profile.predicted_ms

    def registers(self, launch: sim.LaunchProfile) -> tuple[int, str]:
        """A thread's registers, and who says so. NVRTC's count is the worst of all the launches."""
        if isinstance(self.compiled, cuda.Compiled) and len(self.profile.launches) == 1:
            return self.compiled.registers, "by NVRTC"
        return launch.work.registers, "estimated"

    def compile(self) -> cuda.Compiled:
        return cuda.compile_source(self.source.text, self.kernel.target.arch, line_info=True)
