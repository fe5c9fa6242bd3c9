"""Starting a search from what the widget has: an earlier result, and schedules that were made by hand."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from workbench.search.loop import Search
from workbench.search.results import SearchResult
from workbench.search.space.knobs import SpacePoint, choosing
from workbench.search.space.labels import Labels
from workbench.search.storage.studies import TrialStore
from workbench.search.trials import Candidate


@dataclass(frozen=True)
class WarmStart:
    """The trials and configurations that a search begins with."""

    earlier: SearchResult | None = None  # of the same program, arguments, target and space
    first: Any = None  # for the first trial: labels, or a build, which need not be in the space
    others: Sequence[Labels] = ()  # the cost model ranks these, and the sampler may try them

    def fill(self, store: TrialStore) -> dict[str, SpacePoint | None]:
        """Copy the earlier trials into the store. The result has the digests of those with no knobs."""
        if self.earlier is None:
            return {}
        store.study.add_trials(self.earlier.study.trials)
        if self.earlier.baseline:
            store.set_baseline(self.earlier.baseline, self.earlier.checked)
        return {trial.digest: None for trial in self.earlier.trials if not trial.labels}

    def offer(self, search: Search, lower: Callable[[SpacePoint], Candidate], default_digest: str) -> None:
        """Enqueue `first` for a trial, and add `others` to the candidate pool."""
        if isinstance(self.first, dict):
            search.enqueued.insert(0, self.first)
        elif self.first is not None:
            candidate = lower(SpacePoint({}, {}, self.first))
            if candidate.digest != default_digest:  # the default is enqueued already, with its knobs
                search.enqueue_candidate(candidate)
        for labels in self.others:
            search.limits.check()
            search.pool.visit(choosing(labels))
