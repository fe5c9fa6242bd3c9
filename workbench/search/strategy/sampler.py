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
from workbench.search.strategy.model_search import BATCH, RANDOM_START, ModelSearch
from workbench.search.strategy.surrogate import Timed

SURVEY_ON_SIMULATOR, SURVEY_ON_GPU = 12, 40  # predictions before the first trial
SURVEY_PER_TRIAL = 4  # added for each trial
MAX_SURVEY = 400
# The same for configurations that must be compiled to be predicted, which costs about as much as a trial.
COSTLY_PER_TRIAL, MAX_COSTLY_SURVEY = 2, 120


@dataclass(frozen=True)
class PredictionBudget:
    """How many configurations the cost model ranks. Each costs a lowering and a profile, but no trial."""

    first: int  # at most, before the first trial
    per_trial: int  # for each later one

    @classmethod
    def of(cls, trials: int, simulated: bool = False, costly: bool = False) -> PredictionBudget:
        """The budget for a search. Simulated trials only repeat predictions, so none is added for them."""
        if costly and simulated:
            return cls(min(RANDOM_START + COSTLY_PER_TRIAL * trials, MAX_COSTLY_SURVEY), 0)
        if costly:  # most are saved for later, when measurements have shown where the model is wrong
            return cls(RANDOM_START + 2 * BATCH, COSTLY_PER_TRIAL)
        least, per_trial = (SURVEY_ON_SIMULATOR, 0) if simulated else (SURVEY_ON_GPU, BATCH)
        return cls(min(least + SURVEY_PER_TRIAL * trials, MAX_SURVEY), per_trial)


@dataclass(eq=False, repr=False)
class GuidedSampler(optuna.samplers.BaseSampler):
    """Chooses each trial in two steps, both by expected improvement.

    ModelSearch, which sees all times, measured or predicted, picks configurations for the cost model to rank.
    Of those, a regression on the cost model's errors picks the one to measure. Until a measurement differs
    from its prediction, that is the best ranked. Without a cost model, ModelSearch's pick is measured.
    """

    pool: CandidatePool
    rng: np.random.Generator
    budget: PredictionBudget
    is_late: Callable[[], bool]
    deadline: float = math.inf  # by time.monotonic

    def __post_init__(self) -> None:
        self._next: Labels = {}
        self._cutoff = math.inf  # when the ranking that is under way must end
        self._model_search = ModelSearch(self.pool, self.rng, self._known, self._is_out_of_time)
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

    def _is_out_of_time(self) -> bool:
        return self.is_late() or time.monotonic() > self._cutoff

    def _in_half_the_time(self, rank: Callable[[], None]) -> None:
        """Run `rank` for at most half the time until the deadline, and leave the rest for trials."""
        self._cutoff = (time.monotonic() + self.deadline) / 2
        rank()
        self._cutoff = math.inf

    def _rank_more(self) -> None:
        """Predict more candidates: a whole `ModelSearch.survey` the first time, then a few for each trial."""
        pool = self.pool
        if pool.predict and not self._has_surveyed:
            self._has_surveyed = True
            self._in_half_the_time(lambda: self._model_search.survey(self.budget.first))
        goal = len(pool.waiting) + (self.budget.per_trial if pool.predict else 1)
        # However long the search, the trials go to the better half of what was ranked.
        if pool.predict and goal <= len(pool.finished):
            goal += BATCH
        while pool.can_grow and (len(pool.waiting) < goal or self._only_failures_wait(goal)):
            if pool.waiting and self.is_late():
                return
            self._model_search.discover(min(max(goal - len(pool.waiting), 1), BATCH))

    def _only_failures_wait(self, goal: int) -> bool:
        """Whether to look a little beyond `goal` candidates, for one that builds."""
        waiting = self.pool.waiting.values()
        return len(waiting) < goal + BATCH and all(candidate.failure for candidate in waiting)

    def _choose(self) -> Labels:
        """The waiting candidate with the highest expected improvement; ties go to the lowest estimate."""
        self._rank_more()
        pool = self.pool
        # One that failed to build gets a trial, which reports that, only when no other is waiting.
        digests = [digest for digest, one in pool.waiting.items() if not one.failure] or list(pool.waiting)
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
        """Each configuration with its time: measured if its trial has finished, and else estimated."""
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

        pending, encoding = pool.waiting | pool.started, pool.search_space.encoding
        return gaussian_process.correct_predictions(
            encoding.features_of([trial.labels for trial in evidence]),
            np.array([trial.cost for trial in evidence]),
            np.array([trial.predicted_ms for trial in evidence]),
            encoding.features_of([pending[digest].point.labels for digest in digests]),
            predicted,
            self.rng,
        )
