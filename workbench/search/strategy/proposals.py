"""Asking an Optuna sampler for the next candidate."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import optuna
from optuna.trial import TrialState, create_trial

from workbench.errors import ArgumentError
from workbench.search.space.distributions import NotOffered, SamplerParameters
from workbench.search.space.knobs import Knob, MalformedSpace, SpacePoint
from workbench.search.space.labels import Label
from workbench.search.space.search_space import Choose
from workbench.search.storage.studies import quiet_optuna
from workbench.search.strategy.candidate_pool import CandidatePool
from workbench.search.trials import Candidate, Trial

PATIENCE = 50  # asks in a row that may hit illegal or known points, before the sampler is shown only new ones


@dataclass
class Proposer:
    """Runs a sampler on a scratch study, so that its illegal and repeated draws cost no trial."""

    sampler: optuna.samplers.BaseSampler
    pool: CandidatePool
    rng: np.random.Generator
    should_stop: Callable[[], object]

    def __post_init__(self) -> None:
        self.scratch = self._new_study()
        self.is_done = False  # whether the sampler has said that it has no more
        self._asked: dict[str, optuna.Trial] = {}  # the scratch trials that await a time, by digest
        self._parameters = SamplerParameters()
        self._sees_all = True  # whether the scratch study has held every knob
        self._miss: NotOffered | None = None

    def propose(self) -> Candidate | None:
        """The next candidate, marked as started. None if none is left or the search must stop."""
        pool, misses = self.pool, 0
        while not (pool.is_spent or self.is_done or self.should_stop()):
            if not pool.can_grow and misses > PATIENCE:
                return pool.start(next(iter(pool.waiting)))
            # A sampler that is stuck on what it knows is asked, every other time, as if it knew nothing.
            digest = self._ask_afresh() if misses >= PATIENCE and misses % 2 == 0 else self._ask()
            if digest in pool.waiting:
                return pool.start(digest)
            misses += 1
        has_met_any = pool.finished or pool.started or pool.rejected
        if self._miss and not has_met_any and not self.should_stop():
            raise ArgumentError("search with", "the sampler", str(self._miss), "give it values that are")
        return None

    def learn(self, trial: Trial, point: SpacePoint) -> None:
        """Tell the sampler a trial's time, whether or not it proposed that trial."""
        if asked := self._asked.pop(trial.digest, None):
            self._tell(asked, trial.time_ms)
            return
        params, distributions = {}, {}
        for name, knob in point.knobs.items():
            if (distribution := self._parameters.distribution(knob)) is not None:
                params[name] = self._parameters.value(knob, point.labels[name])
                distributions[name] = distribution
        state, value = _state(trial.time_ms), trial.time_ms
        self.scratch.add_trial(
            create_trial(state=state, value=value, params=params, distributions=distributions)
        )

    def _ask(self) -> str | None:
        """Run the space with the sampler's draws, and give the digest, or None if they are illegal."""
        asked, fresh = self.scratch.ask(), cache(lambda: self._new_study().ask())

        def choose(knob: Knob) -> Label:
            if (distribution := self._parameters.distribution(knob)) is None:
                self._sees_all = False
                return self._pick(fresh(), knob, knob.labels)
            # The public `suggest_categorical` would make a distribution of its own.
            return self._draw(knob, lambda: asked._suggest(knob.name, distribution))

        digest = self._visit(choose)
        if digest in self.pool.waiting:
            self._asked[digest] = asked
        else:
            known = self.pool.finished.get(digest or "")
            self._tell(asked, known.time_ms if known else None)
        return digest

    def _ask_afresh(self) -> str | None:
        """Ask the sampler with an empty history, offering only choices that lead to unseen configurations."""
        pick = partial(self._pick, self._new_study().ask())
        return self._visit(self.pool.search_space.choose_unseen(self.rng, pick))

    def _pick(self, asked: optuna.Trial, knob: Knob, labels: Sequence[Label]) -> Label:
        """Have the sampler draw one of `labels`. A sampler that fixes the knob may return another label."""
        distribution = SamplerParameters().distribution(Knob(knob.name, labels))
        assert distribution is not None
        study = asked.study
        return self._draw(
            knob, lambda: self.sampler.sample_independent(study, study.trials[0], knob.name, distribution)
        )

    def _draw(self, knob: Knob, sample: Callable[[], Any]) -> Label:
        """Turn the value that `sample` draws into a label, and the sampler's ValueError into a wb.Error."""
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".* is out of range")  # it says that the value will be used
                return self._parameters.label(knob, sample())
        except NotOffered as miss:  # the distribution knows a choice by its label, and the knob in more ways
            return self._parameters.label(knob, miss.value)
        except ValueError as error:
            if len(knob.labels) == 1:  # a grid need not name a knob that has no choice
                return knob.labels[0]
            fix = "give it every knob, under the name that the space uses"
            raise MalformedSpace("sample", f"knob {knob.name!r}", str(error).rstrip("."), fix) from error

    def _visit(self, choose: Choose) -> str | None:
        try:
            return self.pool.visit(choose)
        except NotOffered as miss:
            self._miss = miss.with_traceback(None)
            self.pool.fruitless += 1
            return None

    def _new_study(self) -> optuna.Study:
        with quiet_optuna():
            return optuna.create_study(sampler=self.sampler)

    def _tell(self, asked: optuna.Trial, time_ms: float | None) -> None:
        try:
            self.scratch.tell(asked, time_ms, _state(time_ms))
        except RuntimeError as error:
            # Grid and brute-force samplers call `study.stop()` at their last point, which raises here.
            if "Study.stop" not in str(error):
                raise
            self.is_done = self._sees_all


def _state(time_ms: float | None) -> TrialState:
    # TPE steers away from pruned trials, and would ignore failed ones.
    return TrialState.PRUNED if time_ms is None else TrialState.COMPLETE
