"""The Optuna study that holds a search's finished trials, in memory or in a journal."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import optuna
from optuna.distributions import CategoricalDistribution
from optuna.trial import FrozenTrial, TrialState

from workbench.search.journal import Journal
from workbench.search.trials import Candidate, Outcome, Trial


def digest_of(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


@contextmanager
def quiet_optuna() -> Iterator[None]:
    before = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(max(before, optuna.logging.WARNING))
    try:
        yield
    finally:
        optuna.logging.set_verbosity(before)


def as_trial(stored: FrozenTrial, config: dict[str, Any] | None = None) -> Trial:
    return Trial(
        stored.number,
        stored.params if config is None else config,
        time_ms=stored.value,
        labels=stored.params,
        **{
            name: stored.user_attrs[name] for name in ("status", "predicted_ms", "remarks", "digest", "steps")
        },
    )


class Record:
    """A trial enters the study whole, when it ends, so a killed search leaves none marked as running."""

    def __init__(self, name: str, journal: Journal | None = None, **attributes: Any) -> None:
        self.journal = journal
        self._prefix = f"{digest_of(name)}-"
        self._seen = 0
        with self.locked(), quiet_optuna():
            self.study = optuna.create_study(
                study_name=name,
                storage=journal.storage() if journal else None,
                sampler=optuna.samplers.RandomSampler(),
                load_if_exists=True,
            )
            for attribute, value in attributes.items():
                if attribute not in self.study.user_attrs:
                    self.study.set_user_attr(attribute, value)

    def locked(self) -> AbstractContextManager[Any]:
        """While this is held, no other process adds or claims a trial."""
        return self.journal.lock if self.journal else nullcontext()

    def news(self) -> list[FrozenTrial]:
        """The trials added since the last call, by any process."""
        fresh = self.study.get_trials(deepcopy=False)[self._seen :]
        self._seen += len(fresh)
        return [trial for trial in fresh if "digest" in trial.user_attrs]

    def add(self, candidate: Candidate, outcome: Outcome, predicted_ms: float | None) -> None:
        knobs = candidate.point.knobs
        self.study.add_trial(
            optuna.trial.create_trial(
                state=TrialState.FAIL if outcome.time_ms is None else TrialState.COMPLETE,
                value=outcome.time_ms,
                params=candidate.point.labels,
                distributions={name: CategoricalDistribution(knob.labels) for name, knob in knobs.items()},
                user_attrs={
                    "status": outcome.status,
                    "predicted_ms": predicted_ms,
                    "remarks": outcome.remarks,
                    "digest": candidate.digest,
                    "steps": candidate.steps,
                },
            )
        )

    def claim(self, digest: str) -> None:
        if self.journal:
            self.journal.claim(self._prefix + digest)

    def release(self, digest: str) -> None:
        if self.journal:
            self.journal.release(self._prefix + digest)

    def claims_of_others(self) -> set[str]:
        return self.journal.claims_of_others(self._prefix) if self.journal else set()
