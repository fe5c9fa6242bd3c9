"""The Optuna study that holds a search's finished trials, in memory or in a journal."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, fields
from functools import cached_property
from typing import Any

import optuna
from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial, TrialState

from workbench.search.space.distributions import stored_distribution
from workbench.search.space.knobs import SpacePoint
from workbench.search.space.labels import unlabelled
from workbench.search.storage.identity import StudyKey
from workbench.search.storage.journal import Journal
from workbench.search.trials import Trial

Distributions = dict[str, BaseDistribution]
_IN_OPTUNA = ("number", "config", "labels", "time_ms")  # a trial's other fields become user attributes
_ATTRIBUTES = [field.name for field in fields(Trial) if field.name not in _IN_OPTUNA]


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


def distributions_of(point: SpacePoint) -> Distributions:
    return {name: stored_distribution(knob, point.labels[name]) for name, knob in point.knobs.items()}


def as_trial(stored: FrozenTrial) -> Trial | None:
    """Convert Optuna's trial, with labels as the knobs' values. None if another tool added it."""
    if "digest" not in stored.user_attrs:
        return None
    attributes = {name: value for name, value in stored.user_attrs.items() if name in _ATTRIBUTES}
    config = {name: unlabelled(label) for name, label in stored.params.items()}
    return Trial(stored.number, config, time_ms=stored.value, labels=stored.params, **attributes)


class _Study:
    """Reads what the tuner keeps in a study's attributes: the baseline, its checks and the final times."""

    study: optuna.Study

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.study.user_attrs.get(name, default)

    @property
    def baseline(self) -> Trial | None:
        stored = self.attribute("baseline")
        return stored and Trial(**stored)

    @property
    def checked(self) -> str:
        return self.attribute("checked", "")

    def finals(self, trials: int) -> dict[str, float]:
        """The finalists' second times by digest, if they were taken after exactly this many trials."""
        final = self.attribute("final", {})
        return final["times"] if final.get("trials") == trials else {}


class StoredStudy(_Study):
    """A read-only snapshot of a study in a journal."""

    def __init__(self, study: optuna.Study) -> None:
        self.study, self._attributes, self._trials = study, study.user_attrs, study.get_trials(deepcopy=False)
        self.name, self.key = study.study_name, StudyKey.read(self.attribute("key"))

    @classmethod
    def all_in(cls, journal: Journal) -> list[StoredStudy]:
        """Every study in the journal, the oldest first."""
        storage, sampler = journal.storage(), optuna.samplers.RandomSampler()
        return [cls(optuna.Study(study.study_name, storage, sampler)) for study in storage.get_all_studies()]

    def attribute(self, name: str, default: Any = None) -> Any:
        return self._attributes.get(name, default)

    @cached_property
    def rows(self) -> list[tuple[Trial, Distributions]]:
        return [(trial, frozen.distributions) for frozen in self._trials if (trial := as_trial(frozen))]

    @cached_property
    def date(self) -> str:
        """The day of its last trial."""
        days = [frozen.datetime_complete.date() for frozen in self._trials if frozen.datetime_complete]
        return max(days).isoformat() if days else "date unknown"

    @cached_property
    def is_derived(self) -> bool:
        """Whether the space was generated from the program. In 0.1.0, row 0 is then the default."""
        if self.key.space:
            return self.key.space == "derived"
        return bool(self.rows and self.baseline and self.rows[0][0].digest == self.baseline.digest)


class TrialStore(_Study):
    """The study that a running search writes to, and shares with other processes through the journal.

    A trial is added only when it ends, so a killed search leaves none marked as running. Until then, the
    process claims the trial's digest, so that no other process runs the same kernel.
    """

    def __init__(self, name: str, journal: Journal | None = None, **attributes: Any) -> None:
        self.journal = journal
        self._prefix = f"{digest_of(name)}-"
        self._claimed_since: dict[str, float] = {}
        with self.locked(), quiet_optuna():
            storage, sampler = journal.storage() if journal else None, optuna.samplers.RandomSampler()
            # `load_if_exists` would write a record each time.
            is_stored = storage is not None and name in optuna.get_all_study_names(storage)
            open_study: Any = optuna.load_study if is_stored else optuna.create_study
            self.study = open_study(study_name=name, storage=storage, sampler=sampler)
            for attribute, value in attributes.items():
                if attribute not in self.study.user_attrs:
                    self.study.set_user_attr(attribute, value)

    def locked(self) -> AbstractContextManager[Any]:
        """While this is held, no other process adds or claims a trial."""
        return self.journal.locked() if self.journal else nullcontext()

    def trials_since(self, position: int) -> list[Trial | None]:
        """The trials from this position on, whichever process added them."""
        return list(map(as_trial, self.study.get_trials(deepcopy=False)[position:]))

    def add(self, trial: Trial, distributions: Distributions) -> None:
        frozen = optuna.trial.create_trial(
            state=TrialState.FAIL if trial.time_ms is None else TrialState.COMPLETE,
            value=trial.time_ms,
            params=trial.labels,
            distributions=distributions,
            user_attrs={name: getattr(trial, name) for name in _ATTRIBUTES},
        )
        self.study.add_trial(frozen)

    def set_baseline(self, trial: Trial, checked: str) -> None:
        self.study.set_user_attr("checked", checked)
        self.study.set_user_attr("baseline", asdict(trial))

    def set_finals(self, trials: int, times: dict[str, float]) -> None:
        self.study.set_user_attr("final", {"trials": trials, "times": times})

    def claim(self, digest: str) -> None:
        if self.journal:
            self.journal.claim(self._prefix + digest)

    def release(self, digest: str) -> None:
        if self.journal:
            self.journal.release(self._prefix + digest)

    def release_all(self) -> None:
        if self.journal:
            self.journal.release_all()

    def claims_of_others(self, patience_s: float) -> set[str]:
        """The digests that other processes are running. A claim older than `patience_s` counts as stuck."""
        claims, now = self.journal.claims_of_others(self._prefix) if self.journal else set(), time.monotonic()
        self._claimed_since = {digest: self._claimed_since.get(digest, now) for digest in claims}
        return {digest for digest, since in self._claimed_since.items() if now - since <= patience_s}
