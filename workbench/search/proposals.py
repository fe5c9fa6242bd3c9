"""Asking an Optuna sampler for the next candidate."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.trial import TrialState

from workbench.search.frontier import Frontier
from workbench.search.records import quiet_optuna
from workbench.search.spaces import Knob, Label, Point
from workbench.search.trials import Candidate, Trial

PATIENCE = 50  # asks in a row that may hit illegal or known points, before a random new one is taken


class Proposer:
    """Samplers ask for illegal and repeated points too. Those stay in a scratch study, and cost no trial."""

    def __init__(
        self,
        sampler: optuna.samplers.BaseSampler,
        frontier: Frontier,
        rng: np.random.Generator,
        should_stop: Callable[[], object],
    ) -> None:
        self.frontier, self.rng, self.should_stop = frontier, rng, should_stop
        with quiet_optuna():
            self.scratch = optuna.create_study(sampler=sampler)
        self._asked: dict[str, optuna.Trial] = {}
        self._versions: dict[str, dict[tuple[Label, ...], int]] = {}

    def propose(self) -> Candidate | None:
        """Start a new candidate, unless none is left or the search is to stop."""
        frontier = self.frontier
        for _ in range(PATIENCE):
            if frontier.is_spent or self.should_stop():
                return None
            asked = self.scratch.ask()
            digest = frontier.visit(partial(self._suggest, asked))
            if digest in frontier.waiting:
                self._asked[digest] = asked
                return frontier.start(digest)
            known = frontier.finished.get(digest or "")
            self._tell(asked, known.time_ms if known else None)
        while not frontier.waiting and frontier.can_grow and not self.should_stop():
            frontier.visit(frontier.territory.unseen(self.rng))
        return frontier.start(next(iter(frontier.waiting))) if frontier.waiting else None

    def learn(self, trial: Trial, point: Point) -> None:
        if asked := self._asked.pop(trial.digest, None):
            self._tell(asked, trial.time_ms)
            return
        names = {name: self._parameter(knob) for name, knob in point.knobs.items()}
        distributions: dict[str, BaseDistribution] = {
            names[name]: CategoricalDistribution(knob.labels) for name, knob in point.knobs.items()
        }
        params = {names[name]: label for name, label in point.labels.items()}
        self.scratch.add_trial(
            optuna.trial.create_trial(
                state=_state(trial.time_ms), value=trial.time_ms, params=params, distributions=distributions
            )
        )

    def _suggest(self, asked: optuna.Trial, knob: Knob) -> Label:
        return asked.suggest_categorical(self._parameter(knob), knob.labels)

    def _parameter(self, knob: Knob) -> str:
        """Optuna allows one list of choices under a name, and a dependent knob may have several."""
        versions = self._versions.setdefault(knob.name, {})
        version = versions.setdefault(knob.labels, len(versions))
        return f"{knob.name}\n{version}" if version else knob.name

    def _tell(self, asked: optuna.Trial, time_ms: float | None) -> None:
        try:
            self.scratch.tell(asked, time_ms, _state(time_ms))
        except RuntimeError as error:
            # Grid and brute-force samplers call `study.stop()` at their last point, which raises here.
            if "Study.stop" not in str(error):
                raise


def _state(time_ms: float | None) -> TrialState:
    # TPE steers away from pruned trials, and would ignore failed ones.
    return TrialState.PRUNED if time_ms is None else TrialState.COMPLETE
