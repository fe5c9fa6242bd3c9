"""Searching the cost model: choosing the configurations that are lowered and get a predicted time."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from itertools import islice

import numpy as np

from workbench.search.space.knobs import choosing
from workbench.search.space.labels import Labels
from workbench.search.strategy.candidate_pool import CandidatePool
from workbench.search.strategy.surrogate import Surrogate, Timed

RANDOM_START = 16  # configurations before the first guess: random ones reach every branch of a space
BATCH = 4  # predictions for each fit of the regression
PATIENCE = 4.5  # predictions without a gain that end a survey, for each doubling of the space's size
STUCK = 0.6  # of those, after which the survey looks for another region
GAIN = 1.003  # the least speedup that counts as one
REJECTED_COST = 0.05  # of a prediction


class ModelSearch:
    """Adds promising configurations to those that wait. `known` gives all times, measured or estimated."""

    def __init__(
        self,
        pool: CandidatePool,
        rng: np.random.Generator,
        known: Callable[[], Timed],
        is_late: Callable[[], bool],
    ) -> None:
        self.pool, self.rng, self.known, self.is_late = pool, rng, known, is_late
        self._surrogate = Surrogate(pool, rng, is_late)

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
        """Draw configurations at random, until enough wait."""
        pool = self.pool
        while len(pool.waiting) < RANDOM_START and pool.can_grow and not self.is_late():
            pool.visit(pool.search_space.choose_unseen(self.rng))

    def survey(self, most: int) -> None:
        """Go on until the predicted times stop falling, or for about `most` predictions."""
        self.start()
        pool = self.pool
        limit = self._effort - len(pool.waiting) + most

        def may_go_on() -> bool:
            return pool.can_grow and self._effort < limit and not self.is_late()

        stages = self._stages()
        surrogates = list(stages.values()) or [self._surrogate]
        best, since = math.inf, self._effort
        while may_go_on() and (stale := self._effort - since) < (patience := _patience(surrogates)):
            if stale > STUCK * patience:
                for surrogate in surrogates:
                    surrogate.look_afar()
            if stages:
                found = self._discover_in(stages)
            else:
                self.discover(BATCH)
                found = min(pool.predictions.values(), default=math.inf)
            if found * GAIN < best:
                best, since = found, self._effort
        if stages:
            pool.visit(choosing(_joined(labels for labels, _ in self._fastest(stages))))

    @property
    def _effort(self) -> float:
        """In predictions. A space may hold so many illegal points that even those take time."""
        pool = self.pool
        legal = len(pool.waiting) + len(pool.started) + len(pool.finished)
        return legal + REJECTED_COST * len(pool.rejected)

    def _stages(self) -> dict[str, Surrogate]:
        """A guesser for each tensor that has launches of its own, if each knob is named after one of them."""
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

    def _discover_in(self, stages: Mapping[str, Surrogate]) -> float:
        """The stages' times add up, so one prediction tries a guess for each. It gives the best sum yet."""
        pool, before = self.pool, self._effort
        fastest = [labels for labels, _ in self._fastest(stages)]
        guessed = [list(islice(each.guesses(self._times_of(stage)), BATCH)) for stage, each in stages.items()]
        for turn in range(max(map(len, guessed))):
            changes = [(own, each[turn]) for own, each in enumerate(guessed) if turn < len(each)]
            if self.is_late():
                break
            if pool.visit(choosing(_joined(fastest, changes))) is None:
                for change in changes:  # one illegal guess should not cost the others their turn
                    pool.visit(choosing(_joined(fastest, [change])))
        if self._effort == before:
            self.discover(1)
        return sum(time for _, time in self._fastest(stages))

    def _times_of(self, stage: str) -> Timed:
        return [(labels, times[stage]) for labels, times in self.pool.stage_times if stage in times]

    def _fastest(self, stages: Mapping[str, Surrogate]) -> Timed:
        """The best knobs of each stage, with its time."""
        best = [min(self._times_of(stage), key=lambda each: each[1]) for stage in stages]
        return [
            (surrogate.own_part(labels), time) for surrogate, (labels, time) in zip(stages.values(), best)
        ]


def _patience(surrogates: Iterable[Surrogate]) -> float:
    return PATIENCE * max(each.bits for each in surrogates)


def _owner(stages: Collection[str], knob: str) -> str:
    return max((stage for stage in stages if knob.startswith(f"{stage}_")), key=len, default="")


def _joined(parts: Iterable[Labels], changes: Iterable[tuple[int, Labels]] = ()) -> Labels:
    """One configuration from the knobs of each stage, with those at some positions replaced."""
    chosen = dict(enumerate(parts)) | dict(changes)
    return {name: label for part in chosen.values() for name, label in part.items()}
