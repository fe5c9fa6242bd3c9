"""The default sampler: it starts from the cost model's ranking, and learns the model's error as it goes."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.trial import FrozenTrial

from workbench.search.space.labels import Labels
from workbench.search.strategy.candidate_pool import Frontier
from workbench.search.strategy.encoding import Array
from workbench.search.strategy.model_search import BATCH, Explorer
from workbench.search.strategy.surrogate import Timed

SURVEYED_PER_TRIAL = 4
MOST_SURVEYED = 400


@dataclass(frozen=True)
class Effort:
    """How many configurations the cost model ranks. Each costs a lowering and a profile, but no trial."""

    first: int  # at most, before the first trial
    each: int  # for each later one

    @classmethod
    def of(cls, trials: int, simulated: bool = False) -> Effort:
        """A measurement may point to other configurations. A trial on the simulator has no such news."""
        least, each = (12, 0) if simulated else (40, BATCH)
        return cls(min(least + SURVEYED_PER_TRIAL * trials, MOST_SURVEYED), each)


class GuidedSampler(optuna.samplers.BaseSampler):
    """Chooses in two steps, both by expected improvement.

    An explorer, which sees all times, measured or predicted, picks configurations for the cost model to rank.
    Of the ranked ones, a regression over the cost model's errors picks the one to measure: the best, until an
    error shows. Without a cost model, the explorer's pick is measured.
    """

    def __init__(
        self,
        frontier: Frontier,
        rng: np.random.Generator,
        effort: Effort,
        is_late: Callable[[], bool],
        deadline: float = math.inf,
    ) -> None:
        self.deadline = deadline
        self.frontier, self.rng, self.effort, self.is_late = frontier, rng, effort, is_late
        self._catalog = frontier.territory.catalog
        self._next: Labels = {}
        self._cutoff = math.inf
        self._explorer = Explorer(
            frontier, rng, self._known, lambda: is_late() or time.monotonic() > self._cutoff
        )
        self._has_surveyed = False

    def before_trial(self, study: optuna.Study, trial: FrozenTrial) -> None:
        self._next = self._choose()

    def infer_relative_search_space(self, study: optuna.Study, trial: FrozenTrial) -> dict[str, Any]:
        return {}

    def sample_relative(self, study: optuna.Study, trial: FrozenTrial, search_space: Any) -> dict[str, Any]:
        return {}

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        if param_name in self._next:
            return self._next[param_name]
        assert isinstance(param_distribution, CategoricalDistribution | IntDistribution)
        if isinstance(param_distribution, IntDistribution):
            return param_distribution.low
        return param_distribution.choices[0]

    def warm_up(self) -> None:
        """Rank the first configurations, which are random, and so need no trial's result."""
        if self.frontier.predict:
            self._in_half_the_time(self._explorer.start)

    def _in_half_the_time(self, rank: Callable[[], None]) -> None:
        """The other half of what is left until the deadline stays for the trials."""
        self._cutoff = (time.monotonic() + self.deadline) / 2
        rank()
        self._cutoff = math.inf

    def _rank_more(self) -> None:
        frontier = self.frontier
        if frontier.predict and not self._has_surveyed:
            self._has_surveyed = True
            self._in_half_the_time(lambda: self._explorer.survey(self.effort.first))
        goal = len(frontier.waiting) + (self.effort.each if frontier.predict else 1)
        # However long the search, the trials go to the better half of what was ranked.
        if frontier.predict and goal <= len(frontier.finished):
            goal += BATCH
        while len(frontier.waiting) < goal and frontier.can_grow:
            if frontier.waiting and self.is_late():
                return
            self._explorer.discover(min(goal - len(frontier.waiting), BATCH))

    def _choose(self) -> Labels:
        self._rank_more()
        frontier = self.frontier
        digests = list(frontier.waiting)
        if not digests:
            return {}
        mean, deviation = self._estimate(digests)
        best = min((trial.cost for trial in frontier.finished.values()), default=math.inf)
        gain = np.zeros(len(digests))
        if best < math.inf and deviation.any():
            from workbench.search.strategy.gaussian_process import expected_improvement

            gain = expected_improvement(math.log(best), mean, deviation)
        return frontier.waiting[digests[np.lexsort([mean, -gain])[0]]].point.labels

    def _known(self) -> Timed:
        """The measured times, and then the estimates for the rest."""
        pending = self.frontier.waiting | self.frontier.started
        estimates = zip(pending.values(), np.exp(self._estimate(list(pending))[0]))
        measured = [(trial.labels, trial.cost) for trial in self.frontier.finished.values()]
        return measured + [(candidate.point.labels, ms) for candidate, ms in estimates]

    def _estimate(self, digests: Sequence[str]) -> tuple[Array, Array]:
        """The mean and deviation of log(time) for configurations that have no result yet."""
        frontier, predictions = self.frontier, self.frontier.predictions
        # One that the cost model could not follow is unlikely to be good.
        known = list(predictions.values()) or [trial.cost for trial in frontier.finished.values() if trial.ok]
        fallback = max(known, default=1.0)
        predicted = np.array([predictions.get(digest, fallback) for digest in digests])
        evidence = [trial for trial in frontier.finished.values() if trial.predicted_ms]
        if not digests or all(trial.time_ms == trial.predicted_ms for trial in evidence):
            return np.log(predicted), np.zeros(len(digests))  # no error so far, as always on the simulator
        from workbench.search.strategy import gaussian_process

        pending = frontier.waiting | frontier.started
        return gaussian_process.correct_predictions(
            self._features([trial.labels for trial in evidence]),
            np.array([trial.cost for trial in evidence]),
            np.array([trial.predicted_ms for trial in evidence]),
            self._features([pending[digest].point.labels for digest in digests]),
            predicted,
            self.rng,
        )

    def _features(self, configs: Sequence[Labels]) -> Array:
        return self._catalog.features(self._catalog.encode(configs))
