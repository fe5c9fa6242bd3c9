"""Searching the cost model: choosing the configurations that are lowered and get a predicted time.

A stage is a tensor with launches of its own. The stages' times add up, so their knobs are searched apart.
"""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import islice, zip_longest
from operator import itemgetter

import numpy as np

from workbench.search.space.knobs import choosing
from workbench.search.space.labels import Labels
from workbench.search.strategy.candidate_pool import CandidatePool
from workbench.search.strategy.surrogate import Surrogate, Timed

RANDOM_START = 16  # configurations before the first guess: random ones reach every branch of a space
BATCH = 4  # predictions for each fit of the regression
PATIENCE = 4.5  # predictions without a gain that end a survey, for each doubling of the space's size
STUCK = 0.6  # the fraction of that patience after which the survey explores globally
GAIN = 1.003  # the least speedup that counts as a gain
REJECTED_COST = 0.05  # the cost of a rejected configuration, in predictions


@dataclass
class ModelSearch:
    """Adds promising configurations to the pool's waiting candidates. It runs no trial."""

    pool: CandidatePool
    rng: np.random.Generator
    known: Callable[[], Timed]  # all times so far, measured or estimated
    is_late: Callable[[], bool]

    def __post_init__(self) -> None:
        self._surrogate = Surrogate(self.pool, self.rng, self.is_late)

    def discover(self, most: int) -> None:
        """Add at least one legal, new configuration, and up to `most` if there are good guesses."""
        pool, known = self.pool, self.known()
        before = len(pool.waiting)
        if len(known) >= (RANDOM_START if pool.predict else 1):
            for guess in self._surrogate.guesses(known):
                pool.visit(choosing(guess))
                if len(pool.waiting) >= before + most or self.is_late() or not pool.can_grow:
                    return
        while len(pool.waiting) == before and pool.can_grow:
            pool.visit(pool.search_space.choose_unseen(self.rng))
            if self.is_late():
                return

    def start(self) -> None:
        """Draw random configurations until RANDOM_START candidates are waiting."""
        pool = self.pool
        while len(pool.waiting) < RANDOM_START and pool.can_grow and not self.is_late():
            pool.visit(pool.search_space.choose_unseen(self.rng))

    def survey(self, most: int) -> None:
        """The search before the first trial: until predictions stop improving, or about `most` are made."""
        self.start()
        pool = self.pool
        limit = self._cost - len(pool.waiting) + most
        stages = self._stage_surrogates()
        surrogates = list(stages.values()) or [self._surrogate]
        best, last_gain = math.inf, self._cost
        while pool.can_grow and self._cost < limit and not self.is_late():
            stale, patience = self._cost - last_gain, PATIENCE * max(model.bits for model in surrogates)
            if stale >= patience:
                break
            if stale > STUCK * patience:
                for surrogate in surrogates:
                    surrogate.use_global_prior()
            if stages:
                fastest_ms = self._discover_by_stage(stages)
            else:
                self.discover(BATCH)
                fastest_ms = min(pool.predictions.values(), default=math.inf)
            if fastest_ms * GAIN < best:
                best, last_gain = fastest_ms, self._cost
        if stages:
            pool.visit(choosing(_joined(self._fastest_knobs(stages))))

    @property
    def _cost(self) -> float:
        """The work so far, in predictions. Rejected points count too, as a space may have very many."""
        pool = self.pool
        legal = len(pool.waiting) + len(pool.started) + len(pool.finished)
        return legal + REJECTED_COST * len(pool.rejected)

    def _stage_surrogates(self) -> dict[str, Surrogate]:
        """A surrogate model per stage, if there are several stages and each knob's name starts with one."""
        stages = {frozenset(times) for _, times in self.pool.stage_times}
        if len(stages) != 1:
            return {}
        owner = partial(_owner, stages.pop())
        owners = dict.fromkeys(map(owner, self.pool.search_space.encoding.codes))
        if len(owners) < 2 or "" in owners:
            return {}

        def surrogate(stage: str) -> Surrogate:
            return Surrogate(self.pool, self.rng, self.is_late, lambda knob: owner(knob) == stage)

        return {stage: surrogate(stage) for stage in owners}

    def _discover_by_stage(self, stages: Mapping[str, Surrogate]) -> float:
        """Predict a batch that varies all stages at once, and return the sum of the stages' best times."""
        pool, before = self.pool, self._cost
        fastest = self._fastest_knobs(stages)
        guesses = [islice(model.guesses(self._times_of(stage)), BATCH) for stage, model in stages.items()]
        for row in zip_longest(*map(list, guesses)):
            changes = {stage: guess for stage, guess in zip(stages, row) if guess is not None}
            if self.is_late():
                break
            if pool.visit(choosing(_joined(fastest | changes))) is None:
                for stage, guess in changes.items():  # one illegal guess should not waste the others
                    pool.visit(choosing(_joined(fastest | {stage: guess})))
        if self._cost == before:
            self.discover(1)
        return sum(min(time for _, time in self._times_of(stage)) for stage in stages)

    def _times_of(self, stage: str) -> Timed:
        return [(labels, times[stage]) for labels, times in self.pool.stage_times if stage in times]

    def _fastest_knobs(self, stages: Mapping[str, Surrogate]) -> dict[str, Labels]:
        best = {stage: min(self._times_of(stage), key=itemgetter(1))[0] for stage in stages}
        return {stage: stages[stage].own_part(labels) for stage, labels in best.items()}


def _owner(stages: Collection[str], knob: str) -> str:
    """The stage that a knob is named after, as "H" for "H_tile", or "" if there is none."""
    return max((stage for stage in stages if knob.startswith(f"{stage}_")), key=len, default="")


def _joined(by_stage: Mapping[str, Labels]) -> Labels:
    return {name: label for labels in by_stage.values() for name, label in labels.items()}
