"""One kernel on one set of arguments: what every view draws."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from workbench import cuda
from workbench.errors import Error
from workbench.runtime import Kernel
from workbench.ui.formatting import misalignment

if TYPE_CHECKING:
    from workbench import cost_model


class Snapshot:
    """The simulator's counts are there at once. The slow answers are filled in later.

    Predicted times are always those of `profile`, which the tuner ranks by too. What is said of registers,
    occupancy and the bottleneck is that of `informed`, which has NVRTC's count once that is known.
    """

    def __init__(self, kernel: Kernel, args: Sequence[Any] = ()) -> None:
        self.kernel, self.args = kernel.variant_for(*args), tuple(args)
        self.profile: cost_model.Profile = self.kernel.predict(*args)
        self.informed = self.profile
        self.compiled: cuda.Compiled | Error | None = None
        self.measured: float | Error | None = None  # in ms
        self.advice: cost_model.Advice | Error | None = None

    @property
    def source(self) -> cuda.Source:
        return self.profile.source

    @property
    def is_measured(self) -> bool:
        return isinstance(self.measured, float)

    @property
    def is_sampled(self) -> bool:
        """Whether the counts are scaled up from a sample, and so are estimates."""
        return not all(launch.sample.exact for launch in self.profile.launches)

    @property
    def time_ms(self) -> float:
        return self.measured if isinstance(self.measured, float) else self.profile.predicted_ms

    @property
    def misalignment(self) -> str:
        return misalignment(self.kernel.misaligned)

    def counted_by(self, registers: int) -> str:
        """Who gave this count. NVRTC's is that of the worst launch, and the others keep their estimates."""
        is_nvrtcs = not self.informed.registers_estimated and registers == self.informed.registers
        return "by NVRTC" if is_nvrtcs else "estimated"

    def compile(self) -> cuda.Compiled:
        return cuda.compile_source(self.source.text, self.kernel.target.arch, line_info=True)
