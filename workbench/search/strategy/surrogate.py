"""Guessing, from the times known so far, which other configurations of a space are fast."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, repeat
from typing import TYPE_CHECKING

import numpy as np

from workbench.search.space.encoding import Array
from workbench.search.space.labels import Labels
from workbench.search.space.search_space import LabelsKey, key_of
from workbench.search.strategy.candidate_pool import CandidatePool

if TYPE_CHECKING:
    from workbench.search.strategy.gaussian_process import Outlook

SPREAD_START = 5  # configurations far from each other, before the regression takes over
LEADERS = 16  # the fastest configurations, whose neighbours are scored
SHORTLIST = 400  # of the most promising guesses
VOTERS = 200  # the latest configurations, useful or not, that give a guess its chance of being legal
TRIES = 32  # runs of the space for each fit of the regression
CUT_SHORT = 0.2  # of a run, for one that ends at a choice that is not on offer
# A global trend finds the right region soon, and after that only leads away from it.
FIRST_OUTLOOKS: tuple[Outlook, ...] = ("global", "local") * 4

Timed = Sequence[tuple[Labels, float]]


class Surrogate:
    """Ranks untried values of the knobs that it `owns` by expected improvement.

    A knob's choices may depend on earlier knobs, so a guess may not exist. Running the space shows that far
    sooner than lowering would, and may turn up one with other knobs, which the next fit then scores.
    """

    def __init__(
        self,
        pool: CandidatePool,
        rng: np.random.Generator,
        is_late: Callable[[], bool],
        owns: Callable[[str], bool] = lambda name: True,
    ) -> None:
        self.pool, self.rng, self.is_late, self.owns = pool, rng, is_late, owns
        self._encoding = pool.search_space.encoding
        self._outlooks: Iterator[Outlook] = (
            chain(FIRST_OUTLOOKS, repeat("local")) if pool.predict else repeat("wary")
        )
        self._tried: set[LabelsKey] = set()
        self._existing: dict[LabelsKey, Labels] = {}  # found in place of a guess, and not tried yet

    @property
    def bits(self) -> float:
        """The base-2 logarithm of how many combinations the known choices make."""
        return sum(math.log2(len(known)) for name, known in self._encoding.codes.items() if self.owns(name))

    def look_afar(self) -> None:
        """Let the next guesses follow the global trend again."""
        if self.pool.predict:
            self._outlooks = chain(["global"], self._outlooks)

    def own_part(self, labels: Labels) -> Labels:
        return {name: label for name, label in labels.items() if self.owns(name)}

    def guesses(self, known: Timed) -> Iterator[Labels]:
        """Untried configurations that the space has, the most promising first."""
        runs = 0.0
        for guess in self._ranked(known):
            key = key_of(guess)
            if self._existing.pop(key, None) is None:
                if runs >= TRIES or self.is_late():
                    continue
                whole = self.pool.search_space.completed(guess)
                runs += CUT_SHORT if whole is None else 1
                if (found := whole and self.own_part(whole)) != guess:
                    self._tried.add(key)
                    if found and self._is_new(found):
                        self._existing[key_of(found)] = found
                    continue
            self._tried.add(key)
            yield guess

    def _is_new(self, labels: Labels) -> bool:
        return key_of(labels) not in self._tried and not self.pool.has_met(labels)

    def _ranked(self, known: Timed) -> Iterator[Labels]:
        from workbench.search.strategy import gaussian_process

        distinct = {key_of(part := self.own_part(labels)): (part, time) for labels, time in known}
        self._tried.update(distinct)
        configs, times = [each for each, _ in distinct.values()], np.array([t for _, t in distinct.values()])
        leaders = [configs[position] for position in np.argsort(times, kind="stable")[:LEADERS]]
        guessed = self.pool.search_space.guesses(leaders, self.rng)
        codes = np.vstack([guessed, self._encoding.encode(list(self._existing.values()))])
        seen, unseen = self._features(configs), self._encoding.features(codes, self.owns)
        roundness = self._encoding.roundness(codes)
        if len(configs) < SPREAD_START:
            gain = gaussian_process.novelty(seen, unseen, roundness, self.rng)
        else:
            gain = gaussian_process.acquisition(
                seen, times, unseen, roundness, self.rng, next(self._outlooks)
            )

        rejected = [each.point.labels for each in list(self.pool.rejected.values())[-VOTERS:]]
        if useless := list(map(self.own_part, rejected)):
            usual = len(known) / (len(known) + len(self.pool.rejected))
            gain *= gaussian_process.chance_of_use(seen[-VOTERS:], self._features(useless), unseen, usual)
        order = np.argsort(-gain)
        order = order[(np.arange(len(order)) < SHORTLIST) | (order >= len(guessed))]
        return filter(self._is_new, map(self._encoding.decode, codes[order]))

    def _features(self, configs: Sequence[Labels]) -> Array:
        return self._encoding.features(self._encoding.encode(configs), self.owns)
