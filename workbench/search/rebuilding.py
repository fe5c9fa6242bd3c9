"""Building a trial's kernel again, from the steps and the knobs that the trial records."""

from contextlib import suppress
from dataclasses import dataclass

from workbench.errors import ArgumentError, Error
from workbench.runtime import Kernel
from workbench.search.measure.evaluator import candidate_of
from workbench.search.space.knobs import Space, SpacePoint, configure
from workbench.search.trials import Candidate, Trial
from workbench.search.tunables.tunable import Tunable
from workbench.targets import Target


@dataclass(frozen=True)
class Rebuilder:
    """Rebuilds the trials of one search."""

    tunable: Tunable
    target: Target
    space: Space | None

    def nearest(self, trial: Trial) -> Candidate | None:
        """Rebuild a trial's exact kernel from its steps or knobs, or else the kernel that they give today.

        Returns None if the trial needs its space and none was given. Raises wb.Error for illegal steps.
        """
        tunable, target = self.tunable, self.target
        if trial.number < 0 and trial.needs_space:  # a default that has no steps
            return candidate_of(SpacePoint({}, {}, tunable.default(target)), tunable, target)
        error = by_steps = None
        try:
            point = SpacePoint({}, trial.labels, tunable.restore(trial.steps))
            if (by_steps := candidate_of(point, tunable, target)).digest == trial.digest:
                return by_steps
        except Error as refusal:
            error = refusal
        if self.space and trial.number >= 0:  # the default schedule is not the space's
            with suppress(Error):
                if not (point := configure(self.space, tunable.base(target), trial.labels)).error:
                    by_knobs = candidate_of(point, tunable, target)
                    # Steps cannot stand for a kernel that the space builds itself.
                    is_nearer = by_knobs.needs_space and point.labels == trial.labels
                    if by_knobs.digest == trial.digest or is_nearer:
                        return by_knobs
        if trial.needs_space and not self.space:
            return None
        if error:
            raise error
        return by_steps

    def exact(self, trial: Trial) -> Kernel:
        """Rebuild a trial's kernel, and raise ArgumentError unless its CUDA is what the trial verified."""
        with suppress(Error):
            if (candidate := self.nearest(trial)) and candidate.digest == trial.digest:
                return candidate.kernel
        reason = "its steps no longer give the code that was verified"
        fix = "pass the `space` that it came from"
        raise ArgumentError("rebuild", f"the best {self.tunable.name}", reason, fix)
