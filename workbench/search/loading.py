"""`wb.load_tuned`: load the best stored result without searching, whichever version stored it."""

import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from typing import Any

from workbench.errors import ArgumentError, Error
from workbench.frontend import Spec
from workbench.runtime import find_gpu, resolve_target
from workbench.runtime.binding import bind, misaligned_in
from workbench.runtime.launcher.arrays import device_among
from workbench.runtime.launcher.nearest import Point
from workbench.runtime.launcher.signature import ArrayParam
from workbench.search.measure.evaluator import Evaluator, candidate_of
from workbench.search.measure.executors import LocalExecutor, nvrtc_for
from workbench.search.rebuilding import Rebuilder
from workbench.search.results import Result
from workbench.search.sized_results import SizedResult
from workbench.search.sizes import SizedCall
from workbench.search.space.knobs import Space
from workbench.search.stopping.search_limits import Ending, SearchLimits
from workbench.search.storage.identity import StudyKey
from workbench.search.storage.journal import Journal
from workbench.search.storage.studies import StoredStudy
from workbench.search.sweep_results import Sweep
from workbench.search.trials import CHECKS, FAULTS, OK, UNCHECKED, Candidate, Outcome, TimeSource, Trial
from workbench.search.tunables.registry import tunable_for
from workbench.search.tunables.sized_program import sizes_in_identity
from workbench.search.tunables.tunable import Tunable
from workbench.search.tuning import StoragePath
from workbench.targets import Target


def load_tuned(
    program: Any,
    /,
    *args: Any,
    storage: StoragePath,
    space: Space | None = None,
    out: Any = None,
    sizes: Any = None,
    target: Target | str | None = None,
    constants: Mapping[str, Any] | None = None,
    **named: Any,
) -> Any:
    """The best stored result for these arguments and this device, from any space and any version.

    Its best kernel is rebuilt from its steps. If that changes its CUDA, it is checked again, and gives way to
    the next best if it fails. `space` is needed only if it built its kernels itself, with passes of its own.

    For specs with symbolic sizes it gives a SizedResult, of the values in `sizes` or of all stored ones.
    """
    named = {**(constants or {}), **named}
    if call := SizedCall.of("load", program, args, named, space, sizes):
        return _load_at_sizes(call, sizes, Journal(storage, must_exist=True), target, out)
    tunable = tunable_for("load", program, args, named, space)
    journal = Journal(storage, must_exist=True)
    return _load(tunable, journal, StoredStudy.all_in(journal), target, out)


def _load_at_sizes(
    call: SizedCall, sizes: Any, journal: Journal, target: Target | str | None, out: Any
) -> SizedResult:
    stored = StoredStudy.all_in(journal)
    if sizes is None:
        found = [sizes_in_identity(study.key.program, call.program.name) for study in stored]
        points = sorted(
            {tuple(map(one.__getitem__, call.names)) for one in found if one.keys() == {*call.names}}
        )
    else:
        points = call.points(sizes)
    results = {}
    for point in points:
        try:
            results[point] = _load_at(call, point, journal, stored, target, out)
        except NotStoredError:  # a stored value may be for other dtypes, constants or devices
            if sizes is not None or (point == points[-1] and not results):
                raise
    if not results:
        raise NotStoredError.of(call.program.name, journal)
    return call.result(Sweep.of(call.program.name, results, results.__getitem__))


def _load_at(
    call: SizedCall,
    point: Point,
    journal: Journal,
    stored: list[StoredStudy],
    target: Target | str | None,
    out: Any,
) -> Result:
    """The result of a symbolic search at these values, or else of one with numbers for its sizes."""
    refusals = []
    for tunable in call.tunables(point):
        try:
            result = _load(tunable, journal, stored, target, out)
        except NotStoredError as refusal:
            refusals.append(refusal)
            continue
        if tunable.is_fixed:
            call.note_fixed("it was tuned with numbers for its sizes")
        return result
    raise refusals[0]


class NotStoredError(ArgumentError):
    """The journal has no result for a call."""

    @classmethod
    def of(cls, title: str, journal: Journal, reason: str = "") -> "NotStoredError":
        reason = reason or "it has no result for this program with these shapes, dtypes and constants"
        return cls(
            "load", f"a tuned {title} from {journal.path.name}", reason, "run wb.tune with this storage first"
        )


def _load(
    tunable: Tunable, journal: Journal, stored: list[StoredStudy], target: Target | str | None, out: Any
) -> Result:
    if out is not None:
        tunable.use_out(out)
    call = bind(tunable.signature, tunable.args, needs_data=False)
    device = device_among(call.given)
    resolved = resolve_target(target, device)
    today = StudyKey.of(tunable.identity, resolved, nvrtc_for(resolved))
    traced = today.with_stored_program(study.key for study in stored)
    of_program = [study for study in stored if study.key.may_be_program_of(traced)]
    # What was tuned on aligned or row-major arrays, or out of place, serves other calls too, unless they
    # have results of their own.
    choices = product(
        (misaligned_in(call), ()), (tunable.signature.orders.items(), ()), (tunable.in_place, ())
    )
    keys = (StudyKey.of(tunable.identity, resolved, today.nvrtc, "", *choice) for choice in choices)
    by_device = ([study for study in of_program if study.key.device == key.device] for key in keys)
    studies = next(filter(None, by_device), [])

    @cache
    def evaluator() -> Evaluator:
        # The client of a cluster has no GPU, and checks on the simulator.
        gpu = not resolved.simulated and find_gpu()
        has_gpu = gpu and resolve_target("cuda", device).name == resolved.name
        executor = LocalExecutor(resolved if has_gpu else replace(resolved, simulated=True), device)
        return opened.enter_context(closing(Evaluator(tunable, executor, SearchLimits())))

    with ExitStack() as opened:
        result = _Loading(Rebuilder(tunable, resolved, tunable.own_space), today, evaluator).best_of(studies)
    if result and StoredStudy(result.study).key.program == traced.program != today.program:
        changed = "The program has changed since, by an upgrade or an edit, so tune it again"
        return replace(result, checked=f"{result.checked}. {changed}")
    if result:
        return result
    reason = ""
    if any(study.key.device.startswith(today.device) for study in of_program) and not studies:
        reason = "its results are for inputs of another layout or alignment, or for another `out`"
    elif of_program and not studies:
        reason = f"its results are for another device: none are {TimeSource.of(resolved)}"
    raise NotStoredError.of(tunable.title, journal, reason)


@dataclass
class _Loading:
    """Chooses among stored studies, and verifies the winner again if its CUDA or the checks have changed."""

    rebuilder: Rebuilder
    today: StudyKey
    evaluator: Callable[[], Evaluator]  # it opens on first use, since most calls run nothing

    def __post_init__(self) -> None:
        self._outcomes: dict[str, Outcome] = {}  # of the kernels that were run again, by digest
        self._winners: dict[Result, Candidate] = {}

    def best_of(self, studies: list[StoredStudy]) -> Result | None:
        """The best result: by stored times within a version, and by today's times between versions."""
        versions: dict[StudyKey, list[Result]] = {}
        newest_first, faults = studies[::-1], self._known_faults(studies)
        for study in sorted(newest_first, key=lambda study: not study.key.is_as_new_as(self.today)):
            if _has_winner(result := self._as_stored(study, faults)):
                versions.setdefault(replace(study.key, space=""), []).append(result)
        bests, contenders, known = [], [], set[str]()
        for results in versions.values():
            # A search that resumed in a later version has taken over these trials, and may have more.
            if min(results, key=lambda result: result.time_ms).winner.steps not in known:
                bests.append(self._confirmed(results))
                contenders += [bests[-1]] * _has_winner(bests[-1])
            known.update(row.steps for result in results for row in result.trials if not row.needs_space)
        if len(contenders) > 1:
            return min(contenders, key=self._time_today)
        return next(iter(contenders + bests), None)

    def _known_faults(self, studies: list[StoredStudy]) -> dict[str, str]:
        """The status, by digest, of each kernel whose latest trial was wrong or failed."""
        own = [study for study in studies if study.key.fingerprint == self.today.fingerprint]
        latest = {trial.digest: trial.status for study in own for trial, _ in study.rows}
        return {digest: status for digest, status in latest.items() if status.startswith(FAULTS)}

    def _as_stored(self, study: StoredStudy, faults: dict[str, str]) -> Result:
        trials = tuple([trial for trial, _ in study.rows])
        return Result(
            self.rebuilder.tunable.title,
            trials,
            study.study,
            TimeSource.of(self.rebuilder.target, "" if study.key.is_as_new_as(self.today) else study.date),
            Ending.LOADED,
            baseline=study.baseline,
            finals=study.finals(len(trials)),
            checked=study.checked,
            passed_over={t.digest: faults[t.digest] for t in trials if t.ok and t.digest in faults},
            caveats=self.rebuilder.tunable.caveats(trials),
            noun=self.rebuilder.tunable.noun,
            build=self.rebuilder.exact,
        )

    def _confirmed(self, results: list[Result]) -> Result:
        """The result with the fastest kernel that passes today's checks. If none does, it has no winner."""
        while True:
            result = min(results, key=lambda r: (r.time_ms if _has_winner(r) else math.inf, -len(r.trials)))
            if not _has_winner(result):
                return result
            trial = result.winner
            try:
                candidate = self.rebuilder.nearest(trial)
            except Error as error:
                fault = f"it cannot be rebuilt: {error.reason}"
            else:
                if candidate is None:
                    return result  # its `best` will ask for the space
                if not (doubt := self._doubt(trial, candidate)):
                    return self._with_winner(result, candidate)
                if (fault := self._run(candidate).status) == OK:
                    noted = self._noting_new_check(result, doubt, candidate.digest == trial.digest)
                    return self._with_winner(noted, candidate)
            passed_over = {**result.passed_over, trial.digest: fault}
            results[results.index(result)] = replace(result, passed_over=passed_over)

    def _doubt(self, trial: Trial, candidate: Candidate) -> str:
        """Why a stored trial does not vouch for this kernel, or "" if it does."""
        if candidate.digest != trial.digest:
            return "its CUDA has changed since"
        if trial.checks < CHECKS or UNCHECKED in trial.remarks:
            return "its stored check was weaker than today's"
        tunable = self.rebuilder.tunable
        arrays = [x for p, x in zip(tunable.signature.params, tunable.args) if isinstance(p, ArrayParam)]
        has_own_data = tunable.signature.follows_c and not all(isinstance(x, Spec) for x in arrays)
        if has_own_data and trial.data != self.evaluator().data_of(candidate):
            return "it was tuned on other data"
        return ""

    def _noting_new_check(self, result: Result, why: str, is_same_cuda: bool) -> Result:
        """Add to a result that its winner was checked again, and date its times if the CUDA changed."""
        checks, source = self.evaluator().describe_checks(), result.time_source
        if not (is_same_cuda or source.dated):
            source = replace(source, dated=StoredStudy(result.study).date)
        checked = f"{result.checked}. The best was checked again, as {why}: {checks}"
        return replace(result, checked=checked, time_source=source)

    def _with_winner(self, result: Result, candidate: Candidate) -> Result:
        result = replace(result, build=lambda _: candidate.kernel)
        self._winners[result] = candidate
        return result

    def _run(self, candidate: Candidate) -> Outcome:
        if candidate.digest not in self._outcomes:
            evaluator = self.evaluator()
            point = replace(candidate.point, returned=candidate.kernel)
            here = candidate_of(point, evaluator.tunable, evaluator.problem.target)
            self._outcomes[candidate.digest] = evaluator.limits.wait(evaluator.submit(here, None))
        return self._outcomes[candidate.digest]

    def _time_today(self, result: Result) -> float:
        """The winner's time as predicted or measured now, by which versions can be compared."""
        if (candidate := self._winners.get(result)) is None:
            return math.inf if result.time_source.dated else result.time_ms
        if self.evaluator().problem.target.simulated:
            return self.evaluator().predict(candidate) or math.inf
        return self._run(candidate).time_ms or math.inf


def _has_winner(result: Result) -> bool:
    with suppress(Error):
        return bool(result.winner)
    return False
