"""Resuming a search from a journal: which stored trials are still valid, and which study gets the new ones.

A stored study is never rewritten. The search continues a study only if all its trials are still valid as they
are. Otherwise it begins a new study in the same file, with a copy of each valid trial.
"""

import math
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from itertools import count

from optuna.distributions import CategoricalDistribution

from workbench.errors import Error
from workbench.search.measure.evaluator import Evaluator
from workbench.search.space.knobs import Knob, SpacePoint, choosing
from workbench.search.space.labels import Label, Labels
from workbench.search.space.search_space import Choose
from workbench.search.stopping.timeouts import timeout_in
from workbench.search.storage import studies
from workbench.search.storage.identity import StudyKey
from workbench.search.storage.journal import Journal
from workbench.search.storage.studies import Distributions, StoredStudy, TrialStore
from workbench.search.trials import CHECKS, FINALISTS, OK, SAMPLED, UNCHECKED, Candidate, Trial

# Statuses that blame the machine and not the kernel. The signals are SIGHUP, SIGINT, SIGKILL and SIGTERM.
_MACHINE_FAULT = re.compile(
    r"crashed: .*(by signal (1|2|9|15) |workers of the cluster were lost|Memory)|timed out: the cluster"
)
_SAMPLING_TIME = re.compile(rf"{SAMPLED} .* within ([\d.]+) s")
_WORTH_SAMPLING = 1.5  # a sample of blocks is checked again if there is now this many times as long for it


@dataclass(frozen=True)
class ReusedTrial:
    """A stored trial whose kernel is unchanged, and so counts in the resumed search."""

    trial: Trial
    point: SpacePoint
    is_offered: bool  # whether today's space has it; if not, it was rebuilt from its stored steps
    distributions: Distributions
    is_older: bool  # whether only studies of earlier versions have it


@dataclass
class Resumption:
    """Compares the stored trials of a program and a device, from any space, with what the code gives today.

    A trial is reused only if its CUDA is the same, so another program with the same text is not mixed in.
    """

    journal: Journal
    key: StudyKey
    evaluator: Evaluator
    run_space: Callable[[Choose], SpacePoint]
    reused: dict[str, ReusedTrial] = field(default_factory=dict)  # by digest
    baseline: Trial | None = None
    to_repeat: list[Labels] = field(default_factory=list)  # configurations to run again, the fastest first

    def __post_init__(self) -> None:
        key, stored = self.key, StoredStudy.all_in(self.journal)
        self._by_name = {study.name: study for study in stored}
        program = key.with_stored_program(study.key for study in stored).program
        related = [
            study
            for study in reversed(stored)
            if study.key.device == key.device
            and (study.key.program in (key.program, program) or study.key.fingerprint == key.fingerprint)
        ]
        self._follows_c = self.evaluator.problem.signature.follows_c
        self._studies = sorted(related, key=lambda study: not study.key.is_as_new_as(key))

    def run(self, default: Candidate | Trial) -> None:
        """Fill in `reused`, `baseline` and `to_repeat`. `default` is the default schedule, or its failure."""
        self.baseline = default if isinstance(default, Trial) else self._stored_baseline(default)
        seen, stale = set(), []
        for study in self._studies:
            # Other data can change predictions too, and then it changes that of the default schedule.
            is_current = study.key.is_as_new_as(self.key) and study.baseline == self.baseline
            for trial, distributions in study.rows:
                identity = (trial.digest, trial.status, repr(trial.labels), trial.data, study.is_derived)
                if identity not in seen and trial.digest not in self.reused:
                    seen.add(identity)
                    if not self._reuse(study, is_current, trial, distributions):
                        stale.append(trial)
        self._recheck_fastest()
        self.to_repeat = [trial.labels for trial in sorted(stale, key=lambda trial: trial.cost)]

    @property
    def trusted_trials(self) -> list[Trial]:
        """The trials to report if `run` is cut short, without any that would win on outdated checks."""
        trials = [reused.trial for reused in self.reused.values() if self._has_same_data(reused.trial)]
        best = min((trial.cost for trial in trials if trial.checks >= CHECKS), default=math.inf)
        trials = [trial for trial in trials if trial.checks >= CHECKS or trial.cost > best]
        return [replace(trial, number=number) for number, trial in enumerate(trials)]

    def open_store(self) -> TrialStore:
        """Open the study that the search continues in, and copy the reused trials into it."""
        store = TrialStore(self._study_name(), self.journal, key=asdict(self.key))
        with store.locked():
            present = {trial.digest for trial in store.trials_since(0) if trial}
            for digest, reused in self.reused.items():
                if digest not in present:
                    store.add(reused.trial, reused.distributions)
            if self.baseline and not store.baseline:
                earlier = next((study.checked for study in self._studies if study.baseline), "")
                store.set_baseline(self.baseline, self.evaluator.describe_checks(earlier))
        return store

    def _study_name(self) -> str:
        """The first study name that is unused, or whose trials are all still valid."""
        names = (f"{self.evaluator.tunable.name}-{studies.digest_of(self.key, number)}" for number in count())
        return next(name for name in names if name not in self._by_name or self._holds(self._by_name[name]))

    def _holds(self, study: StoredStudy) -> bool:
        has_same_baseline = study.baseline in (None, self.baseline)
        return has_same_baseline and all(self._is_unchanged(trial) for trial, _ in study.rows)

    def _has_same_data(self, trial: Trial) -> bool:
        return trial.data.endswith(self.evaluator.data_checksum)

    def _has_weaker_checks(self, trial: Trial) -> bool:
        """Whether a run today would check more: the checks are newer, or there is time for more blocks."""
        sampling = _SAMPLING_TIME.match(trial.remarks)
        if sampling and self.evaluator.time_allowed().spare_s > _WORTH_SAMPLING * float(sampling[1]):
            return True
        return trial.checks < CHECKS

    def _is_unchanged(self, trial: Trial) -> bool:
        reused = self.reused.get(trial.digest)
        return reused is not None and replace(reused.trial, number=trial.number, config=trial.config) == trial

    def _stored_baseline(self, default: Candidate) -> Trial | None:
        for study in self._studies:
            if study.baseline and study.baseline.digest == default.digest:
                trial = self._updated(study, False, study.baseline, default)
                # A default that a person wrote may be right only for some data.
                is_checked = self._has_same_data(study.baseline) or not self._follows_c
                if trial and is_checked and not trial.dated and not self._has_weaker_checks(trial):
                    return trial
        return None

    def _reuse(
        self, study: StoredStudy, is_current: bool, trial: Trial, distributions: Distributions
    ) -> bool:
        """Add a trial to `reused` if it is still valid. Returns False if its knobs need a new trial."""
        is_derived = study.is_derived and self.key.space == "derived"
        point = self.run_space(_choosing_stored(trial.labels, distributions))
        is_offered = point.labels == trial.labels
        candidate = None
        if is_offered or (not point.error and self.evaluator.tunable.steps_of(point.returned) == trial.steps):
            candidate = self._same_kernel(trial, point)
        if candidate:
            trial = replace(trial, config=point.config, labels=point.labels, steps=candidate.steps)
            distributions = studies.distributions_of(point)
        elif is_derived:
            candidate = self._same_kernel(trial)
        if candidate and (updated := self._updated(study, is_current, trial, candidate)):
            is_older, is_offered = not study.key.is_as_new_as(self.key), candidate.point is point
            reused = ReusedTrial(updated, candidate.point, is_offered, distributions, is_older)
            self.reused[trial.digest] = reused
            return True
        return not (candidate or is_offered or is_derived)

    def _same_kernel(self, trial: Trial, point: SpacePoint | None = None) -> Candidate | None:
        """Lower the point, or else the trial's stored steps. None unless that gives the trial's CUDA."""
        try:
            point = point or SpacePoint({}, trial.labels, self.evaluator.tunable.restore(trial.steps))
            candidate = self.evaluator.lower(point)
        except Error:
            return None
        return candidate if candidate.digest == trial.digest else None

    def _updated(
        self, study: StoredStudy, is_current: bool, trial: Trial, candidate: Candidate
    ) -> Trial | None:
        """A trial of an unchanged kernel, with today's prediction. None if it must be run again."""
        is_older = not study.key.is_as_new_as(self.key)
        # A kernel in C has no test inputs, so its trial says nothing about other data.
        is_stale = not trial.data.startswith(self.evaluator.checksum_of_reads(candidate))
        if is_stale or self._deserves_another_run(trial, candidate, is_older):
            return None
        if is_current:
            return trial
        trial = replace(trial, predicted_ms=self.evaluator.predict(candidate))
        if not trial.ok:
            return trial
        if self.evaluator.problem.target.simulated:
            return replace(trial, time_ms=trial.predicted_ms) if trial.predicted_ms else None
        return replace(trial, dated=trial.dated or study.date) if is_older else trial

    def _deserves_another_run(self, trial: Trial, candidate: Candidate, is_older: bool) -> bool:
        """Whether a longer timeout, other data, newer checks or better luck could change the outcome."""
        if (limit := timeout_in(trial.status)) is not None:
            return float(f"{self.evaluator.limits.trial_timeout:g}") > limit  # rounded as in the status
        if trial.ok:
            return UNCHECKED in trial.remarks and trial.checks < CHECKS
        if trial.status.startswith(UNCHECKED):
            return trial.data != self.evaluator.data_of(candidate) or trial.checks < CHECKS
        if self._follows_c and trial.status.startswith("wrong result"):
            return not self._has_same_data(trial)  # it may count on an output that starts as zeros
        return bool(_MACHINE_FAULT.match(trial.status)) or (
            is_older and trial.status.startswith("compile error")
        )

    def _recheck_fastest(self) -> None:
        """Rerun the trials that could win, if their times, checks or test data are out of date."""
        wanted = 1 if self.evaluator.problem.target.simulated else FINALISTS
        valid = [reused for reused in self.reused.values() if reused.trial.ok]
        has_enough = sum(not reused.trial.dated for reused in valid) >= wanted
        for reused in sorted(valid, key=lambda reused: reused.trial.cost):
            trial = reused.trial
            is_outdated = (
                (reused.is_older or not has_enough) if trial.dated else self._has_weaker_checks(trial)
            )
            if is_outdated or (not trial.dated and not self._has_same_data(trial)):
                candidate = self.evaluator.lower(reused.point)
                outcome = self.evaluator.limits.wait(self.evaluator.submit(candidate, None))
                if is_outdated or outcome.status != OK:
                    again = Trial.of(candidate, outcome, self.evaluator.predict(candidate))
                    trial = replace(again, digest=trial.digest, config=trial.config)
                    self.reused[trial.digest] = replace(reused, trial=trial)
            wanted -= trial.ok
            if not wanted:
                return


def _choosing_stored(labels: Labels, distributions: Distributions) -> Choose:
    """A chooser of the stored labels. A label that matches no choice today is mapped by its position."""

    def choose(knob: Knob) -> Label:
        stored = distributions.get(knob.name)
        if isinstance(stored, CategoricalDistribution) and not knob.matches(labels[knob.name]):
            position = stored.choices.index(labels[knob.name])
            if len(stored.choices) == len(knob.labels):
                return knob.labels[position]
        return choosing(labels)(knob)

    return choose
