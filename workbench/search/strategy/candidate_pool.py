"""The candidate pool: every configuration that a search has met, and its state."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from workbench.errors import Error
from workbench.search.space.knobs import SpacePoint
from workbench.search.space.labels import Labels, describe
from workbench.search.space.search_space import Choose, LabelsKey, SearchSpace, key_of
from workbench.search.trials import Candidate, Trial

# A space that yields nothing new in this many runs is taken to have nothing left.
MAX_FRUITLESS = 1000


@dataclass(frozen=True)
class Rejection:
    """A configuration that gets no trial: it is illegal, or generates the same code as an earlier one."""

    point: SpacePoint
    reason: str
    error: Error | None = None
    twin: str = ""  # the digest of that earlier one


@dataclass(eq=False)
class CandidatePool:
    """Holds the `rejected` configurations, and candidates that are `waiting`, `started` or `finished`."""

    search_space: SearchSpace
    prepare: Callable[[SpacePoint], Candidate]  # lowers a configuration, or raises wb.Error
    predict: Callable[[Candidate], float | None] | None = None  # the cost model, in milliseconds
    by_stage: Callable[[Candidate], Mapping[str, float]] | None = None  # predicted time by tensor

    def __post_init__(self) -> None:
        self.rejected: dict[LabelsKey, Rejection] = {}
        self.waiting: dict[str, Candidate] = {}  # these three, and the predictions, go by digest
        self.started: dict[str, Candidate] = {}
        self.finished: dict[str, Trial] = {}
        self.predictions: dict[str, float] = {}
        self.stage_times: list[tuple[Labels, Mapping[str, float]]] = []
        self.fruitless = 0  # visits since the last new candidate
        self._digests: dict[LabelsKey, str] = {}
        self._labels: dict[str, Labels] = {}

    @property
    def can_grow(self) -> bool:
        return not self.search_space.exhausted and self.fruitless < MAX_FRUITLESS

    @property
    def is_spent(self) -> bool:
        return not self.waiting and not self.can_grow

    @property
    def timed_out(self) -> list[str]:
        """The waiting candidates that have timed out before they could run."""
        return [digest for digest, one in self.waiting.items() if one.failure.startswith("timed out")]

    @property
    def rejections(self) -> list[Rejection]:
        """The rejected configurations, and those that failed to build and got no trial to say so."""
        failed = [Rejection(one.point, one.failure) for one in self.waiting.values() if one.failure]
        return [*self.rejected.values(), *failed]

    def has_met(self, labels: Labels) -> bool:
        return key_of(labels) in self._digests or key_of(labels) in self.rejected

    def visit(self, choose: Choose) -> str | None:
        """Lower and predict the chosen configuration, if it is new. Gives its digest, or None if illegal."""
        point = self.search_space.run(choose)
        key = key_of(point.labels)
        self.fruitless += 1
        if key in self.rejected:
            return self.rejected[key].twin or None
        if key in self._digests:
            return self._digests[key]
        try:
            candidate = self.prepare(point)
            if point.error and not candidate.failure:  # a timeout or a compile error gets a status instead
                raise point.error
        except Error as error:
            # Without its traceback, the error does not keep a whole lowering alive.
            self.rejected[key] = Rejection(point, f"illegal: {error.reason}", error.with_traceback(None))
            return None
        digest = candidate.digest
        if digest in self._labels:
            reason = f"same code as {describe(self._labels[digest])}"
            self.rejected[key] = Rejection(point, reason, twin=digest)
            return digest
        self.fruitless = 0
        self._digests[key], self._labels[digest], self.waiting[digest] = digest, point.labels, candidate
        if self.predict and (predicted := self.predict(candidate)):
            self.predictions[digest] = predicted
            if self.by_stage:
                self.stage_times.append((point.labels, self.by_stage(candidate)))
        return digest

    def start(self, digest: str) -> Candidate:
        self.started[digest] = self.waiting.pop(digest)
        return self.started[digest]

    def exclude(self, trial: Trial) -> None:
        """Record a trial that has no configuration in this space, so that its kernel is not tried again."""
        self._labels[trial.digest] = trial.labels

    def finish(self, trial: Trial) -> None:
        """Record a finished trial, whether it is from this search, an earlier one or another process."""
        self.waiting.pop(trial.digest, None)
        self.started.pop(trial.digest, None)
        self.finished[trial.digest] = trial
        self._digests[key_of(trial.labels)], self._labels[trial.digest] = trial.digest, trial.labels
        if trial.predicted_ms:
            self.predictions[trial.digest] = trial.predicted_ms
