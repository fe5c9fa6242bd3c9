"""The search itself: propose, run and record, until the trials, the time or the space run out."""

from __future__ import annotations

import math
import numbers
import threading
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import numpy as np
import optuna

from workbench.errors import ArgumentError
from workbench.search.frontier import MAX_FRUITLESS, Frontier
from workbench.search.proposals import Proposer
from workbench.search.records import Record, as_trial
from workbench.search.sampler import Effort, GuidedSampler
from workbench.search.spaces import following
from workbench.search.trials import Candidate, Outcome, Trial

POLL_S = 0.05
GRACE_S = 2.0  # how long after the timeout a trial that has started may still end


class Ending(StrEnum):
    BUDGET = "the trials are spent"
    EXHAUSTED = "the space is exhausted"
    BARREN = f"{MAX_FRUITLESS} configurations in a row were illegal or gave known code"
    TIMEOUT = "the time is up"
    STOPPED = "it was stopped"
    INTERRUPTED = "it was interrupted"
    LOADED = "it was loaded from storage"


@dataclass(frozen=True)
class Options:
    trials: int
    timeout: float | None = None
    seed: int | None = None
    sampler: optuna.samplers.BaseSampler | None = None
    on_trial: Callable[[Trial], object] | None = None
    stop: threading.Event | None = None

    def __post_init__(self) -> None:
        require("trials", self.trials, numbers.Integral, "a whole number, 0 or more", optional=False)
        require("timeout", self.timeout, numbers.Real, "a number of seconds, 0 or more")
        require("seed", self.seed, numbers.Integral, "a whole number, 0 or more")
        require(
            "sampler", self.sampler, optuna.samplers.BaseSampler, "one such as optuna.samplers.TPESampler()"
        )
        require("on_trial", self.on_trial, Callable, "a function of one trial")
        require("stop", self.stop, threading.Event, "a threading.Event")


def require(name: str, value: Any, kind: Any, wanted: str, optional: bool = True) -> None:
    if value is None and optional:
        return
    fits = isinstance(value, kind) and not isinstance(value, bool)
    if not fits or (isinstance(value, numbers.Real) and not float(value) >= 0):
        raise ArgumentError("search with", f"{name}={value!r}", "it is not a valid value", f"pass {wanted}")


class Search:
    """`submit(candidate, best time so far)` starts a trial, and up to `depth` of them run at once."""

    def __init__(
        self,
        frontier: Frontier,
        record: Record,
        options: Options,
        submit: Callable[[Candidate, float | None], Future[Outcome]],
        depth: int = 1,
        effort: Effort | None = None,
    ) -> None:
        self.frontier, self.record, self.options = frontier, record, options
        self.submit, self.depth = submit, depth
        self.trials: list[Trial] = []
        self.queue: list[Candidate] = []  # proposed, and not yet running here
        self._running: dict[Future[Outcome], Candidate] = {}
        self._deadline = time.monotonic() + (math.inf if options.timeout is None else options.timeout)
        rng = np.random.default_rng(options.seed)
        sampler = options.sampler or GuidedSampler(frontier, rng, effort or Effort(), self._is_late)
        record.study.sampler = sampler
        self._proposer = Proposer(sampler, frontier, rng, self._must_stop)
        self._watchers: list[Callable[[Trial], object]] = []
        self._absorb()

    @property
    def is_idle(self) -> bool:
        """Whether no trial was left running."""
        return not self._running

    def look_ahead(self) -> None:
        """Propose a candidate now, for `run` to start with."""
        if len(self.trials) + len(self.queue) < self.options.trials and (
            proposed := self._proposer.propose()
        ):
            self.queue.append(proposed)

    def run(self, *watchers: Callable[[Trial], object] | None) -> Ending:
        """Search, and show each new trial to the watchers."""
        self._watchers = [watcher for watcher in (*watchers, self.options.on_trial) if watcher]
        try:
            while (ending := self._step()) is None:
                pass
        except KeyboardInterrupt:
            ending = Ending.INTERRUPTED
        finally:
            self._watchers = []
            self._collect()
            for future, candidate in self._running.items():
                future.cancel()
                self.record.release(candidate.digest)
        return ending

    def _step(self) -> Ending | None:
        self._collect()
        if ending := self._must_stop():
            if ending is Ending.STOPPED or not self._running or time.monotonic() > self._deadline + GRACE_S:
                return ending
            wait(self._running, POLL_S, FIRST_COMPLETED)
            return None
        with self.record.locked():
            self._absorb()
            elsewhere = self.record.claims_of_others() - self.frontier.finished.keys()
            room = self.options.trials - len(self.trials) - len(self._running) - len(elsewhere)
            has_room = room > 0 and len(self._running) < self.depth
            self.queue = [each for each in self.queue if each.digest not in self.frontier.finished]
            ready = next((each for each in self.queue if each.digest not in elsewhere), None)
            if has_room and ready:
                self.record.claim(ready.digest)
        if has_room and ready:
            self.queue.remove(ready)
            best = min((trial.cost for trial in self.trials), default=math.inf)
            self._running[self.submit(ready, best if best < math.inf else None)] = ready
        elif has_room and (proposed := self._proposer.propose()):
            self.queue.append(proposed)
        elif self._running:
            wait(self._running, POLL_S, FIRST_COMPLETED)
        elif elsewhere and len(self.trials) < self.options.trials:
            time.sleep(POLL_S)  # another process will end its trial, or die and leave it to this one
        elif self.frontier.is_spent and not self.queue:
            return Ending.EXHAUSTED if self.frontier.territory.exhausted else Ending.BARREN
        else:
            return self._must_stop() or Ending.BUDGET
        return None

    def _collect(self) -> None:
        for future in [future for future in self._running if future.done()]:
            candidate = self._running.pop(future)
            try:
                self.record.add(candidate, future.result(), self.frontier.predictions.get(candidate.digest))
            finally:
                self.record.release(candidate.digest)
        self._absorb()

    def _absorb(self) -> None:
        taken = []
        for stored in self.record.news():
            candidate = self.frontier.started.get(stored.user_attrs["digest"])
            if candidate and candidate.point.labels == stored.params:
                point = candidate.point
            else:
                point = self.frontier.territory.run(following(stored.params))
            taken.append(as_trial(stored, point.config))
            self.trials.append(taken[-1])
            self.frontier.finish(taken[-1])
            self._proposer.learn(taken[-1], point)
        for trial in taken:
            for watcher in self._watchers:
                watcher(trial)

    def _is_late(self) -> bool:
        return time.monotonic() > self._deadline or self._must_stop() is not None

    def _must_stop(self) -> Ending | None:
        if self.options.stop and self.options.stop.is_set():
            return Ending.STOPPED
        # A short timeout still gets one trial, so that the result says something about the space.
        overdue = time.monotonic() - self._deadline
        return Ending.TIMEOUT if overdue > (0 if self.trials or self._running else GRACE_S) else None
