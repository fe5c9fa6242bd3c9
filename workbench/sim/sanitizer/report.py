"""The report of a run that found no fault."""

from dataclasses import dataclass

from workbench.display import Displayed
from workbench.wording import counted

CHECKS = (
    "races",
    "out-of-bounds and misaligned accesses",
    "uninitialized reads",
    "outputs never written",
    "divergent barriers and shuffles",
    "index overflow",
)


@dataclass(frozen=True, repr=False)
class Report(Displayed):
    """The size of a simulated run that found no fault, and the checks that it passed."""

    target: str
    launches: int
    blocks: int
    threads: int
    checks: tuple[str, ...] = CHECKS
    comparison: str = ""
    notes: tuple[str, ...] = ()  # on what is unusual, though no fault

    def __repr__(self) -> str:
        size = f"{counted(self.threads, 'thread')} in {counted(self.blocks, 'block')}"
        lines = [
            f"No faults in {size} ({counted(self.launches, 'launch', 'launches')}, simulated {self.target}).",
            f"Checked for: {', '.join(self.checks)}.",
            self.comparison,
            *self.notes,
        ]
        return "\n".join(filter(None, lines))
