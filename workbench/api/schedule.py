"""The public Schedule class, which adds `build` and notebook display to BaseSchedule."""

from collections.abc import Sequence

from workbench.display import Displayed
from workbench.passes import PIPELINE, Pass
from workbench.runtime import ScheduledKernel
from workbench.schedule import BaseSchedule
from workbench.targets import Target


class Schedule(BaseSchedule, Displayed):
    """How a program's loops map onto a GPU. It is immutable, and prints as its loop nest."""

    def build(
        self,
        target: str | Target | None = None,
        passes: Sequence[Pass] = PIPELINE,
        index_bits: int | None = None,
    ) -> ScheduledKernel:
        """Lower it to a kernel. Nothing is compiled until it is needed."""
        return ScheduledKernel(self, target, passes, index_bits)
