"""Chooses the advice: the edit with the lowest predicted time, if that is lower than the kernel's."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cached_property
from itertools import islice
from math import inf
from typing import NamedTuple, Protocol

from workbench.advice.edits import edits_for
from workbench.advice.gains import gain_words, is_gain
from workbench.auto import default_schedule, schedule_with
from workbench.cost_model import Advice, Profile
from workbench.cost_model.diagnosis import BELOW_LIMIT
from workbench.errors import Error
from workbench.ir import fewer_collections, postorder
from workbench.schedule import BaseSchedule
from workbench.schedule.steps import Step, as_calls
from workbench.sim.profiler.uneven_loops import may_miss_long_loops
from workbench.targets import WIDEST_ACCESS
from workbench.wording import listed

_MOST_EDITS, _FEWEST_EDITS = 20, 3
_MOST_NODES = 6000  # the budget for expression nodes times edits, as a long program is slow to build
_MOST_COMPILED = 3  # edits whose gain is confirmed with NVRTC's count of registers
_UNEVEN = 4  # a block that runs this many times the mean has rows that no edit's sample may miss
_LATER_EDIT_PENALTY = 1.002  # near ties go to the earlier edit, which addresses the diagnosed cause
# The steps that change the algorithm, and so explain why the default schedule is faster.
_MERITS = {
    "tensorize": "uses the tensor cores",
    "online": "takes one pass over each row with `online`",
    "scatter": "makes its atomics in shared memory with `scatter`",
    "balance": "shares long rows among blocks with `balance`",
    "tournament": "ranks in rounds with `tournament`",
    "factor": "reduces runs of each row first with `factor`",
}


class Predict(Protocol):
    def __call__(self, schedule: BaseSchedule, *, aligned: bool = False, compiled: bool = False) -> Profile:
        """The profile of another schedule, with the kernel's own target, passes and arguments."""


class _PredictedEdit(NamedTuple):
    words: str
    steps: str
    schedule: BaseSchedule
    predicted_ms: float


@dataclass(frozen=True)
class Adviser:
    """Builds and predicts edits of one kernel's schedule, when a profile's advice is first read."""

    schedule: BaseSchedule
    predict: Predict
    compiled: bool  # whether the profile has NVRTC's count of registers

    @cached_property
    def tensors(self) -> frozenset[str]:
        return frozenset(self.schedule.state.names)

    def aligned(self) -> Profile:
        return self.predict(self.schedule, aligned=True, compiled=self.compiled)

    def improve(self, profile: Profile, cancelled: Callable[[], bool]) -> Advice | None:
        """The best change that gains enough, or None if there is none or the time is near its lower bound."""
        if not is_gain(profile.limit_ms, profile.predicted_ms):
            return None
        with fewer_collections():
            choices = [self._alignment(profile), self._best_edit(profile, cancelled)]
        if choices[0] and profile.diagnosis.cause.kind == "misaligned":
            return choices[0]
        return min(filter(None, choices), key=lambda advice: advice.predicted_ms or 0, default=None)

    def _alignment(self, profile: Profile) -> Advice | None:
        time = profile.aligned.predicted_ms if profile.aligned else inf
        if not is_gain(time, profile.predicted_ms):
            return None
        names = listed(sorted(profile.misaligned))
        words = f"Align {names} to {WIDEST_ACCESS} bytes, as a new array or a copy is"
        return Advice(_with_gain(words, time, profile), predicted_ms=time)

    def _best_edit(self, profile: Profile, cancelled: Callable[[], bool]) -> Advice | None:
        """The best of the edits and the default schedule. It stops at an edit near the lower bound."""
        edits = []
        for edit in self._predicted_edits(profile, cancelled):
            edits.append(edit)
            if not is_gain(profile.limit_ms, edit.predicted_ms):
                break
        order = sorted(range(len(edits)), key=lambda n: edits[n].predicted_ms * _LATER_EDIT_PENALTY**n)
        edits = [edits[n] for n in order]
        best_ms = min([profile.predicted_ms, *(edit.predicted_ms for edit in edits)])
        if is_gain(profile.limit_ms, best_ms) and not cancelled() and (default := self._default(profile)):
            # The default goes first only if no edit beats the geometric mean of its time and the kernel's.
            is_far_better = best_ms**2 > profile.predicted_ms * default.predicted_ms
            edits.insert(0 if is_far_better else 1, default)
        gains = (edit for edit in edits if is_gain(edit.predicted_ms, profile.predicted_ms))
        for edit in islice(gains, _MOST_COMPILED):
            compiles = self.compiled and not cancelled()
            time = self._time(edit.schedule, profile, compiled=True) if compiles else edit.predicted_ms
            if is_gain(time, profile.predicted_ms):
                return Advice(_with_gain(edit.words, time, profile), edit.steps, edit.schedule, time)
        return None

    def _predicted_edits(self, profile: Profile, cancelled: Callable[[], bool]) -> Iterator[_PredictedEdit]:
        """Build and predict the distinct legal edits. The longer the program, the fewer are tried."""
        old, graph = self.schedule.steps, self.schedule.graph
        nodes = sum(len(postorder(tensor.body)) for tensor in graph.tensors)
        left, seen = max(min(_MOST_NODES // nodes, _MOST_EDITS), _FEWEST_EDITS), {old}
        for words, steps in edits_for(self.schedule, profile):
            if not left or cancelled():
                return
            if steps in seen:
                continue
            seen.add(steps)
            with suppress(Error):  # the schedule refuses the edit
                edited = type(self.schedule)(graph)
                for step in steps:
                    edited = step.take(edited)
                left -= 1
                yield _PredictedEdit(words, _instructions(old, steps), edited, self._time(edited, profile))

    def _default(self, profile: Profile) -> _PredictedEdit | None:
        plain = type(self.schedule)(self.schedule.graph)
        for name, order in self.schedule.state.layouts.items():  # without them, a call would copy its inputs
            plain = plain.layout(name, order)
        default, words = (
            default_schedule(plain, profile.target),
            "Take the default schedule, from auto_schedule",
        )
        if any(launch.work.wgmma_share for launch in profile.launches):  # who chose wgmma wants to keep it
            with suppress(Error):
                default = schedule_with(plain, profile.target, {"instruction": "wgmma"})
                words = 'Take the derived schedule, from schedule_with({"instruction": "wgmma"}, ...)'
        if default.steps == self.schedule.steps:
            return None
        new = {step.name for step in default.steps} - {step.name for step in self.schedule.steps}
        if merits := [merit for name, merit in _MERITS.items() if name in new]:
            words += f", which {listed(merits)}"
        steps = f"{'Replace all steps with' if self.schedule.steps else 'Add'} {as_calls(default.steps)}"
        return _PredictedEdit(words, steps, default, self._time(default, profile))

    def _time(self, schedule: BaseSchedule, profile: Profile, compiled: bool = False) -> float:
        """The predicted time, or infinity if the build fails or the prediction is implausibly low."""
        try:
            edited = self.predict(schedule, compiled=compiled)
        except Error:
            return inf
        needed = profile.least_work
        # `needed.bytes` counts whole sectors, of which a strided read requests only a part.
        moved = sum(max(launch.bytes, launch.work.dram_bytes) for launch in edited.launches)
        has_most = edited.counted_work.arithmetic >= 0.75 * needed.arithmetic and moved >= 0.8 * needed.bytes
        if any(launch.work.longest_block > _UNEVEN for launch in profile.launches):
            has_most = has_most and not any(may_miss_long_loops(x.sample.launch) for x in edited.launches)
        is_whole = has_most or not edited.is_sampled
        is_possible = edited.predicted_ms > BELOW_LIMIT * profile.limit_ms
        return edited.predicted_ms if is_whole and is_possible else inf


def _with_gain(words: str, time_ms: float, profile: Profile) -> str:
    return f"{words}: the {gain_words(time_ms, profile.predicted_ms)}."


def _instructions(old: Sequence[Step], new: Sequence[Step]) -> str:
    """The difference between two lists of steps, as instructions that a user can follow."""
    lines = []
    matcher = SequenceMatcher(None, list(map(str, old)), list(map(str, new)), autojunk=False)
    for kind, start, stop, first, last in matcher.get_opcodes():
        gone, added = as_calls(old[start:stop]), as_calls(new[first:last])
        if kind == "replace":
            lines.append(f"Replace {gone} with {added}")
        elif kind == "delete":
            lines.append(f"Remove {gone}")
        elif kind == "insert" and start == len(old):
            lines.append(f"Add {added}")
        elif kind == "insert":
            lines.append(f"Before {as_calls(old[start : start + 1])} add {added}")
    return "\n".join(lines)
