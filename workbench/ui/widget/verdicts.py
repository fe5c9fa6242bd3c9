"""The check that follows each change of a kernel that was written or edited by hand."""

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from functools import partial
from math import prod
from typing import NamedTuple

from workbench import sim
from workbench.errors import Error, KernelError
from workbench.search.stopping.timeouts import PhaseTimeout, run_phase
from workbench.sim.running import captured_output
from workbench.ui.markup import escape, paragraph
from workbench.ui.profiled_kernel import ProfiledKernel
from workbench.ui.views import summaries
from workbench.ui.widget.background import result_or_error

# Nobody asked for this check by name, so it takes neither long nor much memory.
LONGEST_CHECK_S = 20
MOST_ELEMENTS = 2**26
_MOST_PRINTED = 20_000  # characters
_SMALLER = "explore it at a smaller size, or call .kernel.check(...) in a cell"


class CheckVerdict(NamedTuple):
    outcome: sim.Report | Error
    printed: str = ""  # by the kernel

    @property
    def passed(self) -> bool:
        return isinstance(self.outcome, sim.Report)

    @property
    def failure(self) -> Error | None:
        """The kernel's fault or wrong result. Any other error means that it could not be checked."""
        error = self.outcome
        return error if isinstance(error, KernelError) and error.step != "simulate" else None


def verdict_of(
    profiled: ProfiledKernel, check: Callable[[], sim.Report], cancelled: threading.Event
) -> CheckVerdict | None:
    """Run `check` within the limits. It is abandoned, and gives None, once `cancelled` is set."""
    name = profiled.kernel.name
    arrays = {a.name: a.shape for one in profiled.profile.launches for a in one.sample.launch.arrays}
    if (elements := sum(map(prod, arrays.values()))) > MOST_ELEMENTS:
        return CheckVerdict(Error("check", name, f"its arrays have {elements:,} elements", _SMALLER))

    def stop_if_cancelled() -> None:
        if cancelled.is_set():
            raise CancelledError

    work = partial(result_or_error, "check", name, check)
    with captured_output() as printed:
        try:
            outcome = run_phase(work, "the check", LONGEST_CHECK_S, stop_if_cancelled)
        except CancelledError:
            return None
        except PhaseTimeout:
            outcome = Error("check", name, f"it takes over {LONGEST_CHECK_S} s to simulate", _SMALLER)
    return CheckVerdict(outcome, "".join(printed))


def verdict_html(verdict: CheckVerdict | None, context: int) -> str:
    """A fault shows `context` lines of source around its own."""
    if verdict is None:
        return paragraph("Checking…", quiet=True)
    outcome, printed = verdict
    if isinstance(outcome, sim.Report):
        html = summaries.report(outcome)
    else:
        html = summaries.problem(outcome, "" if verdict.failure else "The kernel is not checked.", context)
    if printed:
        text = escape(printed[:_MOST_PRINTED]) + "…" * (len(printed) > _MOST_PRINTED)
        html += f'<pre class="wb-printed" title="What the kernel printed">{text}</pre>'
    return html
