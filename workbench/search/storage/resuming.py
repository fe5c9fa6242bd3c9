"""Resuming a search: which stored trials still hold, and which study it goes on in.

A stored study is never rewritten. The search goes on in one whose every trial holds as it stands. If there
is none, it begins a new study in the same file, with a copy of each trial that holds.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import count

from optuna.distributions import CategoricalDistribution

from workbench.api.schedule import Schedule
from workbench.errors import Error
from workbench.runtime import Kernel
from workbench.search.measure.evaluator import Evaluator
from workbench.search.space.knobs import Knob, SpacePoint, choosing
from workbench.search.space.labels import Label, Labels
from workbench.search.space.search_space import Choose
from workbench.search.stopping.timeouts import timeout_in
from workbench.search.storage.identity import StudyKey
from workbench.search.storage.journal import Journal
from workbench.search.storage.studies import (
    Distributions,
    StoredStudy,
    TrialStore,
    digest_of,
    distributions_of,
)
from workbench.search.trials import CHECKS, FINALISTS, OK, UNCHECKED, Candidate, Trial

# What says more about the machine than about the kernel: SIGHUP, SIGINT, SIGKILL or SIGTERM, for instance.
_BAD_LUCK = re.compile(
    r"crashed: .*(by signal (1|2|9|15) |workers of the cluster were lost|Memory)|timed out: the cluster"
)


@dataclass(frozen=True)
class ReusedTrial:
    trial: Trial
    point: SpacePoint
    is_offered: bool  # a derived space may have lost it in an upgrade, and then its steps stand for it
    distributions: Distributions
    is_news: bool  # whether no study of this version has it yet


class Resumption:
    """Compares the stored trials of a program and a device, from any space, with what the code gives today.

    A trial counts only if its CUDA is the same, so a study of another program that prints alike does no harm.
    """

    def __init__(
        self,
        journal: Journal,
        key: StudyKey,
        evaluator: Evaluator,
        plain: Schedule,
        run_space: Callable[[Choose], SpacePoint],
    ) -> None:
        self.journal, self.key, self.evaluator, self.plain, self.run_space = (
            journal,
            key,
            evaluator,
            plain,
            run_space,
        )
        self.reused: dict[str, ReusedTrial] = {}  # by digest
        self.baseline: Trial | None = None
        self.to_repeat: list[Labels] = []  # what is worth a new trial, the fastest first
        stored = StoredStudy.all_in(journal)
        self._by_name = {study.name: study for study in stored}
        program = key.with_stored_program(study.key for study in stored).program
        related = [
            study
            for study in reversed(stored)
            if study.key.device == key.device
            and (study.key.program in (key.program, program) or study.key.fingerprint == key.fingerprint)
        ]
        self._studies = sorted(related, key=lambda study: not study.key.is_as_new_as(key))

    def run(self, default: Candidate | Trial) -> None:
        """`default` is the default schedule, or its trial if it is illegal."""
        self.baseline = default if isinstance(default, Trial) else self._carry_baseline(default)
        seen, stale = set(), []
        for study in self._studies:
            # Other data can change predictions too, and then it changes that of the default schedule.
            is_current = study.key.is_as_new_as(self.key) and study.baseline == self.baseline
            for trial, distributions in study.rows:
                mark = (trial.digest, trial.status, repr(trial.labels), study.is_derived)
                if mark not in seen and trial.digest not in self.reused:
                    seen.add(mark)
                    if not self._review(study, is_current, trial, distributions):
                        stale.append(trial)
        self._confirm_leaders()
        self.to_repeat = [trial.labels for trial in sorted(stale, key=lambda trial: trial.cost)]

    @property
    def trusted_trials(self) -> list[Trial]:
        """The rows that can be shown if the review is cut short, and the leaders were never confirmed."""
        trials = [
            reused.trial
            for reused in self.reused.values()
            if self.evaluator.data_checksum in ("", reused.trial.data)
        ]
        best = min((trial.cost for trial in trials if trial.checks >= CHECKS), default=math.inf)
        trials = [trial for trial in trials if trial.checks >= CHECKS or trial.cost > best]
        return [replace(trial, number=number) for number, trial in enumerate(trials)]

    def open_store(self) -> TrialStore:
        store = TrialStore(next(self._names_that_hold()), self.journal, key=self.key.written())
        with store.locked():
            present = {trial.digest for trial in store.trials_since(0) if trial}
            for digest, reused in self.reused.items():
                if digest not in present:
                    store.add(reused.trial, reused.distributions)
            if self.baseline and not store.baseline:
                earlier = next((study.checked for study in self._studies if study.baseline), "")
                store.set_baseline(self.baseline, self.evaluator.describe_checks(earlier))
        return store

    def _names_that_hold(self) -> Iterator[str]:
        """Processes that resume at the same time come to the same name."""
        for edition in count():
            name = f"{self.plain.graph.name}-{digest_of(self.key, edition)}"
            study = self._by_name.get(name)
            if study is None or (
                study.baseline in (None, self.baseline)
                and all(self._is_kept(trial) for trial, _ in study.rows)
            ):
                yield name

    def _is_kept(self, trial: Trial) -> bool:
        reused = self.reused.get(trial.digest)
        return reused is not None and replace(reused.trial, number=trial.number, config=trial.config) == trial

    def _carry_baseline(self, default: Candidate) -> Trial | None:
        for study in self._studies:
            if study.baseline and study.baseline.digest == default.digest:
                trial = self._carry(study, False, study.baseline, default)
                if trial and not trial.dated and trial.checks >= CHECKS:
                    return trial
        return None

    def _review(
        self, study: StoredStudy, is_current: bool, trial: Trial, distributions: Distributions
    ) -> bool:
        """Keep a trial if it holds. False if it does not, and today's space has something in its place."""
        is_derived = study.is_derived and self.key.space == "derived"
        point = self.run_space(_following_stored(trial.labels, distributions))
        is_offered = point.labels == trial.labels
        candidate = None
        if is_offered or _steps_of(point) == trial.steps:
            candidate = self._same_kernel(trial, lambda: point)
        if candidate:
            trial = replace(trial, config=point.config, labels=point.labels, steps=candidate.steps)
            distributions = distributions_of(point)
        elif is_derived:
            candidate = self._same_kernel(
                trial, lambda: SpacePoint({}, trial.labels, self.plain.apply(trial.steps))
            )
        if candidate and (carried := self._carry(study, is_current, trial, candidate)):
            is_news = not study.key.is_as_new_as(self.key)
            self.reused[trial.digest] = ReusedTrial(
                carried, candidate.point, candidate.point is point, distributions, is_news
            )
            return True
        return not (candidate or is_offered or is_derived)

    def _same_kernel(self, trial: Trial, point: Callable[[], SpacePoint]) -> Candidate | None:
        try:
            candidate = self.evaluator.lower(point())
        except Error:
            return None
        return candidate if candidate.digest == trial.digest else None

    def _carry(
        self, study: StoredStudy, is_current: bool, trial: Trial, candidate: Candidate
    ) -> Trial | None:
        """A trial of an unchanged kernel as it stands today, or None if it deserves another run."""
        is_older = not study.key.is_as_new_as(self.key)
        if self._deserves_another_run(trial, is_older):
            return None
        if is_current:
            return trial
        trial = replace(trial, predicted_ms=self.evaluator.predict(candidate))
        if not trial.ok:
            return trial
        if self.evaluator.problem.target.simulated:
            return replace(trial, time_ms=trial.predicted_ms) if trial.predicted_ms else None
        return replace(trial, dated=trial.dated or study.date) if is_older else trial

    def _deserves_another_run(self, trial: Trial, is_older: bool) -> bool:
        if (limit := timeout_in(trial.status)) is not None:
            return float(f"{self.evaluator.limits.trial_timeout:g}") > limit  # rounded as in the status
        if trial.ok:
            return UNCHECKED in trial.remarks and trial.checks < CHECKS
        if trial.status.startswith(UNCHECKED):
            return trial.data != self.evaluator.data_checksum or trial.checks < CHECKS
        return bool(_BAD_LUCK.match(trial.status)) or (is_older and trial.status.startswith("compile error"))

    def _confirm_leaders(self) -> None:
        """Run again those that could win, if their times or their checks are not today's."""
        wanted = 1 if self.evaluator.problem.target.simulated else FINALISTS
        ranked = sorted(
            (reused for reused in self.reused.values() if reused.trial.ok), key=lambda k: k.trial.cost
        )
        has_enough = sum(not reused.trial.dated for reused in ranked) >= wanted
        for reused in ranked:
            trial = reused.trial
            is_outdated = (reused.is_news or not has_enough) if trial.dated else trial.checks < CHECKS
            if is_outdated or (not trial.dated and self.evaluator.data_checksum not in ("", trial.data)):
                candidate = self.evaluator.lower(reused.point)
                outcome = self.evaluator.limits.wait(self.evaluator.submit(candidate, None))
                if is_outdated or outcome.status != OK:
                    again = Trial.of(candidate, outcome, self.evaluator.predict(candidate))
                    trial = replace(again, digest=trial.digest, config=trial.config)
                    self.reused[trial.digest] = replace(reused, trial=trial)
            wanted -= trial.ok
            if not wanted:
                return


def _following_stored(labels: Labels, distributions: Distributions) -> Choose:
    """A label that names no choice today, such as one with an object's address, goes by its position."""

    def choose(knob: Knob) -> Label:
        stored = distributions.get(knob.name)
        if isinstance(stored, CategoricalDistribution) and not knob.matches(labels[knob.name]):
            position = stored.choices.index(labels[knob.name])
            if len(stored.choices) == len(knob.labels):
                return knob.labels[position]
        return choosing(labels)(knob)

    return choose


def _steps_of(point: SpacePoint) -> str | None:
    built = point.schedule
    return built and (built.schedule if isinstance(built, Kernel) else built).to_json()
