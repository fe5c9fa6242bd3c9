"""The surrogate model, which estimates from the known times which untried configurations are fast."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, repeat
from typing import TYPE_CHECKING

import numpy as np

from workbench.search.space.labels import Labels
from workbench.search.space.search_space import LabelsKey, key_of
from workbench.search.strategy.candidate_pool import CandidatePool

if TYPE_CHECKING:
    from workbench.search.strategy.gaussian_process import Prior

INITIAL_DESIGN = 5  # space-filling configurations that are chosen before the first fit
LEADERS = 16  # the fastest configurations, whose neighbours are scored
SHORTLIST = 400  # of the most promising guesses
VOTERS = 200  # the latest configurations, useful or not, that give a guess its chance of being legal
TRIES = 32  # runs of the space for each fit of the regression
CUT_SHORT = 0.2  # the cost, in whole runs, of a run that ends at a choice that is not on offer
# A global trend finds the right region soon, and after that only leads away from it.
FIRST_PRIORS: tuple[Prior, ...] = ("global", "local") * 4

Timed = Sequence[tuple[Labels, float]]  # configurations, each with its time


@dataclass
class Surrogate:
    """Ranks untried values of the knobs that it `owns` by expected improvement.

    A knob's choices may depend on earlier knobs, so a guess may not exist. Running the space shows that far
    sooner than lowering would. If the space gives another configuration instead, the next fit scores that.
    """

    pool: CandidatePool
    rng: np.random.Generator
    is_late: Callable[[], bool]
    owns: Callable[[str], bool] = lambda name: True

    def __post_init__(self) -> None:
        self._encoding = self.pool.search_space.encoding
        self._priors: Iterator[Prior]
        self._priors = chain(FIRST_PRIORS, repeat("local")) if self.pool.predict else repeat("wary")
        self._tried: set[LabelsKey] = set()
        self._substitutes: dict[LabelsKey, Labels] = {}  # what the space gave in place of a guess; untried

    @property
    def bits(self) -> float:
        """The base-2 logarithm of how many combinations the known choices make."""
        return sum(math.log2(len(known)) for name, known in self._encoding.codes.items() if self.owns(name))

    def use_global_prior(self) -> None:
        """Let the next guesses follow the global trend again."""
        if self.pool.predict:
            self._priors = chain(["global"], self._priors)

    def own_part(self, labels: Labels) -> Labels:
        return {name: label for name, label in labels.items() if self.owns(name)}

    def guesses(self, known: Timed) -> Iterator[Labels]:
        """Yield untried configurations that exist in the space, the most promising first."""
        runs = 0.0
        for guess in self._ranked(known):
            key = key_of(guess)
            if self._substitutes.pop(key, None) is None:
                if runs >= TRIES or self.is_late():
                    continue
                whole = self.pool.search_space.complete(guess)
                runs += CUT_SHORT if whole is None else 1
                if (actual := whole and self.own_part(whole)) != guess:
                    self._tried.add(key)
                    if actual and self._is_new(actual):
                        self._substitutes[key_of(actual)] = actual
                    continue
            self._tried.add(key)
            yield guess

    def _is_new(self, labels: Labels) -> bool:
        return key_of(labels) not in self._tried and not self.pool.has_met(labels)

    def _ranked(self, known: Timed) -> Iterator[Labels]:
        """Fit the model, and list new guesses by acquisition value times the chance of being legal."""
        from workbench.search.strategy import gaussian_process

        distinct = {key_of(part := self.own_part(labels)): (part, time) for labels, time in known}
        self._tried.update(distinct)
        configs, times = [part for part, _ in distinct.values()], np.array([t for _, t in distinct.values()])
        leaders = [configs[position] for position in np.argsort(times, kind="stable")[:LEADERS]]
        guessed = self.pool.search_space.guesses(leaders, self.rng)
        codes = np.vstack([guessed, self._encoding.encode(list(self._substitutes.values()))])
        seen = self._encoding.features_of(configs, self.owns)
        unseen = self._encoding.features(codes, self.owns)
        roundness = self._encoding.roundness(codes)
        if len(configs) < INITIAL_DESIGN:
            gain = gaussian_process.initial_design_scores(seen, unseen, roundness, self.rng)
        else:
            gain = gaussian_process.acquisition(seen, times, unseen, roundness, self.rng, next(self._priors))

        rejections = list(self.pool.rejected.values())[-VOTERS:]
        if useless := [self.own_part(rejection.point.labels) for rejection in rejections]:
            usual = len(known) / (len(known) + len(self.pool.rejected))
            against = self._encoding.features_of(useless, self.owns)
            gain *= gaussian_process.feasibility(seen[-VOTERS:], against, unseen, usual)
        order = np.argsort(-gain)
        order = order[(np.arange(len(order)) < SHORTLIST) | (order >= len(guessed))]
        return filter(self._is_new, map(self._encoding.decode, codes[order]))
