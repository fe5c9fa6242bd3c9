"""What ends a search early: its timeout, its stop event, and Ctrl-C."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import StrEnum

from workbench.search.stopping.timeouts import SHORTEST_SETUP_S, BackgroundCall, T, run_phase
from workbench.search.strategy.candidate_pool import MAX_FRUITLESS

TRIAL_TIMEOUT_S = 60
GRACE_S = 2.0  # how long after the timeout a trial that has started may still end
FIRST_GRACE_S = 8.0  # the same until there is a kernel to return, for which a worker must start


class Ending(StrEnum):
    """Why a search ended. The text is the result's `stop_reason`."""

    BUDGET = "the trials are spent"
    EXHAUSTED = "the space is exhausted"
    NO_NEW_CONFIGS = f"{MAX_FRUITLESS} configurations in a row were illegal or gave known code"
    SAMPLER_DONE = "the sampler has no more to try"
    TIMEOUT = "the time is up"
    STOPPED = "it was stopped"
    INTERRUPTED = "it was interrupted"
    LOADED = "it was loaded from storage"


class SearchStopped(BaseException):
    """Raised by a wait when the search must end. Like KeyboardInterrupt, it passes `except Exception`."""

    def __init__(self, ending: Ending) -> None:
        self.ending = ending


class SearchLimits:
    """The deadline, stop event and Ctrl-C flag of one search. All of its waits poll `check`."""

    def __init__(
        self,
        timeout: float | None = None,
        stop: threading.Event | None = None,
        trial_timeout: float = TRIAL_TIMEOUT_S,
    ) -> None:
        self.stop, self.trial_timeout = stop, float(trial_timeout)
        self.setup_timeout = max(self.trial_timeout, SHORTEST_SETUP_S)
        self.deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        self.needs_a_result = False  # true until there is a kernel to return; it lengthens the grace
        self.interrupted = False
        self._stopped_at = math.inf
        self._is_interruptible = False

    def ending(self, grace_s: float = 0) -> Ending | None:
        """Why the search must end, or None if it may go on. `grace_s` extends the deadline."""
        now = time.monotonic()
        if self.interrupted:
            return Ending.INTERRUPTED
        if self.stop and self.stop.is_set():
            self._stopped_at = min(self._stopped_at, now)
            if not self.needs_a_result or now > self._stopped_at + grace_s:
                return Ending.STOPPED
        return Ending.TIMEOUT if now > self.deadline + grace_s else None

    def check(self) -> None:
        if ending := self.ending(FIRST_GRACE_S if self.needs_a_result else GRACE_S):
            raise SearchStopped(ending)

    def run_phase(self, name: str, work: Callable[[], T]) -> T:
        """Run one phase of a candidate, and raise PhaseTimeout if it outlasts `trial_timeout`."""
        return run_phase(work, name, self.trial_timeout, self.check)

    def run_setup(self, work: Callable[[], T]) -> T:
        """Run setup work with no timeout of its own. It is abandoned only if the search ends."""
        return run_phase(work, "", math.inf, self.check)

    def wait(self, call: BackgroundCall[T]) -> T:
        """Wait for a call that enforces its own timeouts, unless the search ends first."""
        return call.wait(self.check)

    def guard(self, work: Callable[[], Ending], clean_up: Callable[[], object]) -> Ending:
        """Run `work` and return why it ended. `clean_up` always follows, and is repeated if interrupted.

        Meanwhile Ctrl-C only sets `interrupted`. An exception at any bytecode could leave a lock held or a
        record half read, and Python would drop it in a finalizer. A second Ctrl-C does raise.
        """
        is_main = threading.current_thread() is threading.main_thread()
        defers = is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler

        def finish() -> None:
            try:
                clean_up()
            finally:
                if defers:
                    signal.signal(signal.SIGINT, signal.default_int_handler)

        ending = Ending.INTERRUPTED
        try:
            try:
                if defers:
                    signal.signal(signal.SIGINT, self._note_interrupt)
                ending = work()
            except SearchStopped as cut:
                ending = cut.ending
            finally:
                finish()
        except KeyboardInterrupt:
            self.interrupted = True
            finish()
        except Exception as error:
            if self.interrupted:  # a caller that handles the error and goes on would swallow the Ctrl-C
                raise KeyboardInterrupt from error
            raise
        return Ending.INTERRUPTED if self.interrupted else ending

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Within this block the first Ctrl-C raises at once, for user callbacks that do not poll `check`."""
        self._is_interruptible = True
        try:
            yield
        finally:
            self._is_interruptible = False

    def _note_interrupt(self, *signal_and_frame: object) -> None:
        is_second, self.interrupted = self.interrupted, True
        if is_second or self._is_interruptible:
            raise KeyboardInterrupt
