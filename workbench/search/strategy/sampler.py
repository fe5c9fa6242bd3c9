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

from workbench.search.space.encoding import Array
from workbench.search.space.labels import Labels
from workbench.search.strategy.candidate_pool import CandidatePool
from workbench.search.strategy.model_search import BATCH, ModelSearch
from workbench.search.strategy.surrogate import Timed

SURVEYED_PER_TRIAL = 4
MOST_SURVEYED = 400


@dataclass(frozen=True)
class PredictionBudget:
    """How many configurations the cost model ranks. Each costs a lowering and a profile, but no trial."""

    first: int  # at most, before the first trial
    per_trial: int  # for each later one

    @classmethod
    def of(cls, trials: int, simulated: bool = False) -> PredictionBudget:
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
        pool: CandidatePool,
        rng: np.random.Generator,
        budget: PredictionBudget,
        is_late: Callable[[], bool],
        deadline: float = math.inf,
    ) -> None:
        self.deadline = deadline
        self.pool, self.rng, self.budget, self.is_late = pool, rng, budget, is_late
        self._encoding = pool.search_space.encoding
        self._next: Labels = {}
        self._cutoff = math.inf
        self._model_search = ModelSearch(
            pool, rng, self._known, lambda: is_late() or time.monotonic() > self._cutoff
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
        if self.pool.predict:
            self._in_half_the_time(self._model_search.start)

    def _in_half_the_time(self, rank: Callable[[], None]) -> None:
        """The other half of what is left until the deadline stays for the trials."""
        self._cutoff = (time.monotonic() + self.deadline) / 2
        rank()
        self._cutoff = math.inf

    def _rank_more(self) -> None:
        pool = self.pool
        if pool.predict and not self._has_surveyed:
            self._has_surveyed = True
            self._in_half_the_time(lambda: self._model_search.survey(self.budget.first))
        goal = len(pool.waiting) + (self.budget.per_trial if pool.predict else 1)
        # However long the search, the trials go to the better half of what was ranked.
        if pool.predict and goal <= len(pool.finished):
            goal += BATCH
        while len(pool.waiting) < goal and pool.can_grow:
            if pool.waiting and self.is_late():
                return
            self._model_search.discover(min(goal - len(pool.waiting), BATCH))

    def _choose(self) -> Labels:
        self._rank_more()
        pool = self.pool
        digests = list(pool.waiting)
        if not digests:
            return {}
        mean, deviation = self._estimate(digests)
        best = min((trial.cost for trial in pool.finished.values()), default=math.inf)
        gain = np.zeros(len(digests))
        if best < math.inf and deviation.any():
            from workbench.search.strategy.gaussian_process import expected_improvement

            gain = expected_improvement(math.log(best), mean, deviation)
        return pool.waiting[digests[np.lexsort([mean, -gain])[0]]].point.labels

    def _known(self) -> Timed:
        """The measured times, and then the estimates for the rest."""
        pending = self.pool.waiting | self.pool.started
        estimates = zip(pending.values(), np.exp(self._estimate(list(pending))[0]))
        measured = [(trial.labels, trial.cost) for trial in self.pool.finished.values()]
        return measured + [(candidate.point.labels, ms) for candidate, ms in estimates]

    def _estimate(self, digests: Sequence[str]) -> tuple[Array, Array]:
        """The mean and deviation of log(time) for configurations that have no result yet."""
        pool, predictions = self.pool, self.pool.predictions
        # One that the cost model could not follow is unlikely to be good.
        known = list(predictions.values()) or [trial.cost for trial in pool.finished.values() if trial.ok]
        fallback = max(known, default=1.0)
        predicted = np.array([predictions.get(digest, fallback) for digest in digests])
        evidence = [trial for trial in pool.finished.values() if trial.predicted_ms]
        if not digests or all(trial.time_ms == trial.predicted_ms for trial in evidence):
            return np.log(predicted), np.zeros(len(digests))  # no error so far, as always on the simulator
        from workbench.search.strategy import gaussian_process

        pending = pool.waiting | pool.started
        return gaussian_process.correct_predictions(
            self._features([trial.labels for trial in evidence]),
            np.array([trial.cost for trial in evidence]),
            np.array([trial.predicted_ms for trial in evidence]),
            self._features([pending[digest].point.labels for digest in digests]),
            predicted,
            self.rng,
        )

    def _features(self, configs: Sequence[Labels]) -> Array:
        return self._encoding.features(self._encoding.encode(configs))
