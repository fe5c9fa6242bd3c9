"""The search loop: propose, run and record trials until the budget, the time or the space runs out."""

import math
import threading
import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import nullcontext
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

import numpy as np
from optuna.samplers import BaseSampler

from workbench.errors import ArgumentError
from workbench.search.space.knobs import SpacePoint, choosing
from workbench.search.space.labels import Labels
from workbench.search.stopping.search_limits import (
    GRACE_S,
    TRIAL_TIMEOUT_S,
    Ending,
    SearchLimits,
    SearchStopped,
)
from workbench.search.stopping.timeouts import POLL_S
from workbench.search.storage.studies import TrialStore, distributions_of
from workbench.search.strategy.candidate_pool import CandidatePool
from workbench.search.strategy.proposals import Proposer
from workbench.search.strategy.sampler import GuidedSampler, PredictionBudget
from workbench.search.trials import Candidate, Outcome, Trial

# The type of each option, and what an error asks for. Numbers may not be negative.
_OPTION_TYPES: dict[str, tuple[Any, str]] = {
    "trials": (Integral, "a whole number, 0 or more"),
    "timeout": (Real | None, "a number of seconds, 0 or more"),
    "seed": (Integral | None, "a whole number, 0 or more"),
    "sampler": (BaseSampler | None, "one such as optuna.samplers.TPESampler()"),
    "on_trial": (Callable | None, "a function of one trial"),
    "stop": (threading.Event | None, "a threading.Event"),
    "trial_timeout": (Real, "a number of seconds"),
}


@dataclass(frozen=True)
class Options:
    """The arguments of `wb.tune` and `wb.replay` that steer the search, validated."""

    trials: int
    timeout: float | None = None
    seed: int | None = None
    sampler: BaseSampler | None = None
    on_trial: Callable[[Trial], object] | None = None
    stop: threading.Event | None = None
    trial_timeout: float = TRIAL_TIMEOUT_S

    def __post_init__(self) -> None:
        for name, (kind, wanted) in _OPTION_TYPES.items():
            value = getattr(self, name)
            is_negative = isinstance(value, Real) and not float(value) >= 0
            if not isinstance(value, kind) or isinstance(value, bool) or is_negative:
                culprit = f"{name}={value!r}"
                raise ArgumentError("search with", culprit, "it is not a valid value", f"pass {wanted}")

    def start_limits(self) -> SearchLimits:
        return SearchLimits(self.timeout, self.stop, self.trial_timeout)


class Search:
    """One run of the search loop. Other processes may add trials to the same store meanwhile.

    `submit(candidate, best time so far)` starts a trial, and up to `concurrency` of them run at once.
    """

    def __init__(
        self,
        pool: CandidatePool,
        store: TrialStore,
        options: Options,
        submit: Callable[[Candidate, float | None], Future[Outcome]],
        concurrency: int = 1,
        budget: PredictionBudget | None = None,
        limits: SearchLimits | None = None,
        known: Mapping[str, SpacePoint | None] | None = None,
    ) -> None:
        self.pool, self.store, self.options = pool, store, options
        self.submit, self.concurrency = submit, concurrency
        self.limits = limits or options.start_limits()
        self._known = dict(known or {})  # the configurations of the trials already in the store, by digest
        self._rows: dict[str, Trial] = {}  # by digest
        self._read = 0  # how many of the store's trials have been read
        self.trials: Collection[Trial] = self._rows.values()
        self.enqueued: list[Labels] = []  # to be tried before the sampler is asked
        self.queue: list[Candidate] = []  # proposed, and not yet running here
        self._running: dict[Future[Outcome], Candidate] = {}
        rng = np.random.default_rng(options.seed)
        budget = budget or PredictionBudget.of(options.trials)
        sampler = options.sampler or GuidedSampler(pool, rng, budget, self._is_late, self.limits.deadline)
        store.study.sampler = sampler
        self._proposer = Proposer(sampler, pool, rng, self._must_stop)
        self._show: Callable[[Trial], object] | None = None
        self._reports_trials = False
        self._read_store()

    @property
    def is_idle(self) -> bool:
        """Whether no trial was left running."""
        return not self._running

    def enqueue_candidate(self, candidate: Candidate) -> None:
        """Queue a trial for a schedule that did not come from the space, and so has no knobs."""
        if all(candidate.digest != queued.digest for queued in self.queue):
            self._known[candidate.digest] = None
            self.queue.append(candidate)

    def look_ahead(self) -> None:
        """Begin ranking or proposing before `run`, to use the time while the baseline is measured."""
        sampler, room = self._proposer.sampler, self.options.trials - len(self.trials) - len(self.queue)
        if isinstance(sampler, GuidedSampler) and room > len(self.enqueued):
            sampler.warm_up()
        elif room > 0:
            self._propose()

    def run(self, show: Callable[[Trial], object] | None = None) -> Ending:
        """Search, and pass each new trial to `show` and to the options' `on_trial`."""
        self._show, self._reports_trials = show, True
        return self.limits.guard(self._search, self._clean_up)

    def _search(self) -> Ending:
        while (ending := self._step()) is None:
            pass
        return ending

    def _clean_up(self) -> None:
        """Record the trials that have ended, and release the claims on the others."""
        self._reports_trials = False
        try:
            self.store.release_all()  # an interrupt may have left the lock held
            self._record([future for future in self._running if future.done() and not future.exception()])
        except SearchStopped:
            pass  # another process has the lock
        finally:
            self.store.release_all()

    def _step(self) -> Ending | None:
        """Record what has ended, and then start, propose or wait for one trial. None means go on."""
        self._record([future for future in self._running if future.done()])
        if ending := self._must_stop():
            if not self._running or self.limits.ending(GRACE_S):
                return ending
            wait(self._running, POLL_S, FIRST_COMPLETED)
            return None
        self.queue[:0] = [self.pool.start(digest) for digest in self.pool.timed_out]
        self.queue = [queued for queued in self.queue if queued.digest not in self._rows]
        with self.store.locked():
            if self.store.trials_since(self._read):
                return None  # reading them runs the user's code, for which the lock must be free
            elsewhere = self.store.claims_of_others(self.limits.setup_timeout) - self._rows.keys()
            room = self.options.trials - len(self.trials) - len(self._running) - len(elsewhere)
            has_room = room > 0 and len(self._running) < self.concurrency
            ready = next((queued for queued in self.queue if queued.digest not in elsewhere), None)
            if has_room and ready:
                self.store.claim(ready.digest)
        if has_room and ready:
            self.queue.remove(ready)
            best = min((trial.cost for trial in self.trials if not trial.dated), default=math.inf)
            self._running[self.submit(ready, best if best < math.inf else None)] = ready
        elif has_room and self._propose():
            pass
        elif self._running:
            wait(self._running, POLL_S, FIRST_COMPLETED)
        elif elsewhere and len(self.trials) < self.options.trials:
            time.sleep(POLL_S)  # another process will end its trial, or die and leave it to this one
        elif self.pool.is_spent and not self.queue:
            return Ending.EXHAUSTED if self.pool.search_space.exhausted else Ending.NO_NEW_CONFIGS
        elif has_room and self._proposer.is_done:
            return Ending.SAMPLER_DONE
        else:
            return self._must_stop() or Ending.BUDGET
        return None

    def _propose(self) -> bool:
        """Add a candidate to the queue, unless none is left."""
        while self.enqueued:
            if (digest := self.pool.visit(choosing(self.enqueued.pop(0)))) in self.pool.waiting:
                self.queue.append(self.pool.start(digest))
                return True
        with self.limits.interruptible() if self.options.sampler else nullcontext():
            proposed = self._proposer.propose()
        self.queue += [proposed] if proposed else []
        return proposed is not None

    def _record(self, ended: list[Future[Outcome]]) -> None:
        """Store these ended trials. It is safe to repeat at any point, as happens after an interrupt."""
        self._read_store()
        for future in ended:
            candidate = self._running[future]
            if candidate.digest not in self._rows:
                trial = Trial.of(candidate, future.result(), self.pool.predictions.get(candidate.digest))
                self.store.add(trial, distributions_of(candidate.point))
            self.store.release(candidate.digest)
            del self._running[future]
            self._read_store()

    def _read_store(self) -> None:
        """Add a row for each new trial in the store, from any process, and report it to the callbacks."""
        for trial in self.store.trials_since(self._read):
            is_new = trial is not None and trial.digest not in self._rows and self._add_row(trial)
            self._read += 1
            if trial and is_new and self._reports_trials:
                if self._show:
                    self._show(self._rows[trial.digest])
                if self.options.on_trial:
                    with self.limits.interruptible():
                        self.options.on_trial(self._rows[trial.digest])

    def _add_row(self, trial: Trial) -> bool:
        """Add a trial's row and tell the sampler. False if this space does not produce the trial's kernel."""
        pool, candidate = self.pool, self.pool.started.get(trial.digest)
        if candidate and candidate.point.labels == trial.labels:
            point: SpacePoint | None = candidate.point
        elif trial.digest in self._known:
            point = self._known[trial.digest]
        else:
            try:
                if pool.visit(choosing(trial.labels)) != trial.digest:
                    return False
                point = pool.search_space.run(choosing(trial.labels))
            except SearchStopped:
                return False
            trial = replace(trial, labels=point.labels)
        row = self._rows[trial.digest] = replace(trial, config=point.config) if point else trial
        if point:
            pool.finish(row)
            self._proposer.learn(row, point)
        else:
            pool.exclude(row)
        return True

    def _is_late(self) -> bool:
        """Whether the sampler should stop ranking: the search must end, or a candidate has timed out."""
        return bool(self.limits.ending() or self.pool.timed_out)

    def _must_stop(self) -> Ending | None:
        # A short timeout still gets one trial, so that the result says something about the space.
        return self.limits.ending(0 if self.trials or self._running else GRACE_S)
