"""What a search can go on from without a file: an earlier result, and schedules that were made by hand."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from workbench.api.schedule import Schedule
from workbench.search.loop import Search
from workbench.search.results import Findings
from workbench.search.space.knobs import Point, following
from workbench.search.space.labels import Labels
from workbench.search.storage.studies import Record
from workbench.search.trials import Candidate


@dataclass(frozen=True)
class HeadStart:
    earlier: Findings | None = None  # of the same program, arguments, target and space
    first: Labels | Schedule | None = None  # gets the first trial; a schedule need not be in the space
    others: Sequence[Labels] = ()  # the cost model ranks these, and the sampler may try them

    def fill(self, record: Record) -> dict[str, Point | None]:
        """Copy in the earlier trials. It returns the digests of those that only their steps describe."""
        if self.earlier is None:
            return {}
        record.study.add_trials(self.earlier.study.trials)
        if self.earlier.baseline:
            record.set_baseline(self.earlier.baseline, self.earlier.checked)
        return {trial.digest: None for trial in self.earlier.trials if not trial.labels}

    def offer(self, search: Search, lower: Callable[[Point], Candidate], default_digest: str) -> None:
        if isinstance(self.first, Schedule):
            # The default schedule is on the enqueued already, with its knobs.
            if (candidate := lower(Point({}, {}, self.first))).digest != default_digest:
                search.enqueue_candidate(candidate)
        elif self.first is not None:
            search.enqueued.insert(0, self.first)
        for labels in self.others:
            search.limits.check()
            search.frontier.visit(following(labels))
