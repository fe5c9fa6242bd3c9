"""Searching the cost model: choosing the configurations that are lowered and get a predicted time."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from itertools import islice

import numpy as np

from workbench.search.space.knobs import following
from workbench.search.space.labels import Labels
from workbench.search.strategy.candidate_pool import Frontier
from workbench.search.strategy.surrogate import Guesser, Timed

RANDOM_START = 16  # configurations before the first guess: random ones reach every branch of a space
BATCH = 4  # predictions for each fit of the regression
PATIENCE = 4.5  # predictions without a gain that end a survey, for each doubling of the space's size
STUCK = 0.6  # of those, after which the survey looks for another region
GAIN = 1.003  # the least speedup that counts as one
REJECTED_COST = 0.05  # of a prediction


class Explorer:
    """Adds promising configurations to those that wait. `known` gives all times, measured or estimated."""

    def __init__(
        self,
        frontier: Frontier,
        rng: np.random.Generator,
        known: Callable[[], Timed],
        is_late: Callable[[], bool],
    ) -> None:
        self.frontier, self.rng, self.known, self.is_late = frontier, rng, known, is_late
        self._guesser = Guesser(frontier, rng, is_late)

    def discover(self, most: int) -> None:
        """Add at least one legal, new configuration, and up to `most` if there are good guesses."""
        frontier, known = self.frontier, self.known()
        before = len(frontier.waiting)
        if len(known) >= (RANDOM_START if frontier.predict else 1):
            for guess in self._guesser.guesses(known):
                frontier.visit(following(guess))
                if len(frontier.waiting) >= before + most or self.is_late() or not frontier.can_grow:
                    return
        while len(frontier.waiting) == before and frontier.can_grow:
            frontier.visit(frontier.territory.unseen(self.rng))
            if self.is_late():
                return

    def start(self) -> None:
        """Draw configurations at random, until enough wait."""
        frontier = self.frontier
        while len(frontier.waiting) < RANDOM_START and frontier.can_grow and not self.is_late():
            frontier.visit(frontier.territory.unseen(self.rng))

    def survey(self, most: int) -> None:
        """Go on until the predicted times stop falling, or for about `most` predictions."""
        self.start()
        frontier = self.frontier
        limit = self._effort - len(frontier.waiting) + most

        def may_go_on() -> bool:
            return frontier.can_grow and self._effort < limit and not self.is_late()

        stages = self._stages()
        guessers = list(stages.values()) or [self._guesser]
        best, since = math.inf, self._effort
        while may_go_on() and (stale := self._effort - since) < (patience := _patience(guessers)):
            if stale > STUCK * patience:
                for guesser in guessers:
                    guesser.look_afar()
            if stages:
                found = self._discover_in(stages)
            else:
                self.discover(BATCH)
                found = min(frontier.predictions.values(), default=math.inf)
            if found * GAIN < best:
                best, since = found, self._effort
        if stages:
            frontier.visit(following(_joined(labels for labels, _ in self._fastest(stages))))

    @property
    def _effort(self) -> float:
        """In predictions. A space may hold so many illegal points that even those take time."""
        frontier = self.frontier
        legal = len(frontier.waiting) + len(frontier.started) + len(frontier.finished)
        return legal + REJECTED_COST * len(frontier.rejected)

    def _stages(self) -> dict[str, Guesser]:
        """A guesser for each tensor that has launches of its own, if each knob is named after one of them."""
        stages = {frozenset(times) for _, times in self.frontier.stage_times}
        if len(stages) != 1:
            return {}
        owner = partial(_owner, stages.pop())
        owners = dict.fromkeys(map(owner, self.frontier.territory.catalog.codes))
        if len(owners) < 2 or "" in owners:
            return {}

        def guesser(stage: str) -> Guesser:
            return Guesser(self.frontier, self.rng, self.is_late, lambda knob: owner(knob) == stage)

        return {stage: guesser(stage) for stage in owners}

    def _discover_in(self, stages: Mapping[str, Guesser]) -> float:
        """The stages' times add up, so one prediction tries a guess for each. It gives the best sum yet."""
        frontier, before = self.frontier, self._effort
        fastest = [labels for labels, _ in self._fastest(stages)]
        guessed = [list(islice(each.guesses(self._times_of(stage)), BATCH)) for stage, each in stages.items()]
        for turn in range(max(map(len, guessed))):
            changes = [(own, each[turn]) for own, each in enumerate(guessed) if turn < len(each)]
            if self.is_late():
                break
            if frontier.visit(following(_joined(fastest, changes))) is None:
                for change in changes:  # one illegal guess should not cost the others their turn
                    frontier.visit(following(_joined(fastest, [change])))
        if self._effort == before:
            self.discover(1)
        return sum(time for _, time in self._fastest(stages))

    def _times_of(self, stage: str) -> Timed:
        return [(labels, times[stage]) for labels, times in self.frontier.stage_times if stage in times]

    def _fastest(self, stages: Mapping[str, Guesser]) -> Timed:
        """The best knobs of each stage, with its time."""
        best = [min(self._times_of(stage), key=lambda each: each[1]) for stage in stages]
        return [(guesser.own_part(labels), time) for guesser, (labels, time) in zip(stages.values(), best)]


def _patience(guessers: Iterable[Guesser]) -> float:
    return PATIENCE * max(each.bits for each in guessers)


def _owner(stages: Collection[str], knob: str) -> str:
    return max((stage for stage in stages if knob.startswith(f"{stage}_")), key=len, default="")


def _joined(parts: Iterable[Labels], changes: Iterable[tuple[int, Labels]] = ()) -> Labels:
    """One configuration from the knobs of each stage, with those at some positions replaced."""
    chosen = dict(enumerate(parts)) | dict(changes)
    return {name: label for part in chosen.values() for name, label in part.items()}
