"""Derives a program's search space from its structure. The space's default point is the default schedule."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, NamedTuple

from workbench import ir
from workbench.auto.analysis import FusionGroup
from workbench.auto.attention_fusion import between_products, note_stored_scores, take_online
from workbench.auto.builder import AnySchedule, AskKnob, ScheduleBuilder
from workbench.auto.contraction_plans import (
    ContractionPlans,
    narrow_shared_operands,
    plan_contractions,
    split_axes,
    uncover_contractions,
)
from workbench.auto.fused_outputs import without_a_host
from workbench.auto.fusion import cheap_to_repeat, with_aliases, with_epilogues, with_scan_epilogues
from workbench.auto.row_fusion import groups_of
from workbench.auto.row_passes import inline_short_reductions, share_passes
from workbench.auto.stencil_fusion import plan_stencils, read_by_windows
from workbench.auto.templates import apply_template
from workbench.auto.templates.stencil_tiles import Stencil
from workbench.auto.typical_sizes import expected_sizes
from workbench.errors import ArgumentError, ScheduleError, suggest
from workbench.frontend import Graph
from workbench.passes import lower
from workbench.schedule import BaseSchedule, skeletons
from workbench.schedule.lowering.launches import plan_launches
from workbench.schedule.lowering.loop_builder import LoopBuilder
from workbench.schedule.state import State
from workbench.schedule.steps import Step
from workbench.targets import Target

_NEGLIGIBLE = 10_000  # a launch with this many times less work than another is not worth the tuner's trials


@dataclass(frozen=True, eq=False)
class DerivedSpace:
    """A search space that fuses, then applies a template to each launch. Call it as `space(s, knob)`."""

    target: Target
    fusion: tuple[Step, ...]  # the steps that no knob affects
    groups: tuple[FusionGroup, ...]
    unstaged: frozenset[str]  # the roots whose launches keep nothing in shared memory or registers
    recomputed: frozenset[str]  # the operands that have no launch, as they are computed into tiles
    notes: tuple[str, ...]  # on the steps of `fusion`

    def __call__(self, schedule: AnySchedule, knob: AskKnob) -> AnySchedule:
        schedule, notes = _taken(schedule, self.fusion), list(self.notes)
        least = max((group.work for group in self.groups), default=0) / _NEGLIGIBLE
        for group in self.groups:
            prefix = f"{group.root.name}_" if len(self.groups) > 1 else ""
            ask = knob if group.work >= least else _default
            may_stage = group.root.name not in self.unstaged
            build = ScheduleBuilder(schedule, self.target, may_stage, ask, prefix, self.recomputed, notes)
            apply_template(build, group)
            schedule = build.schedule
        return schedule.with_notes(notes)


class _Ambition(NamedTuple):
    """What a space may do. `without` says what it has given up, against the one before it in `_AMBITIONS`."""

    inlines_outputs: bool
    fuses_reductions: bool
    may_stage: bool
    without: str
    fuses_attention: bool = False


_AMBITIONS = (
    _Ambition(True, True, True, ""),
    _Ambition(False, True, True, "Each output has a launch of its own"),
    _Ambition(False, False, True, "Reductions are not fused with their readers"),
    _Ambition(False, False, False, "Nothing is staged in shared memory or registers"),
)


def _default(name: str, choices: Sequence[Any], default: Any = None) -> Any:
    return default


def _taken(schedule: AnySchedule, steps: Sequence[Step]) -> AnySchedule:
    return reduce(lambda schedule, step: step.take(schedule), steps, schedule)


def _space(
    start: BaseSchedule, target: Target, ambition: _Ambition, stored: set[str], plain: set[str]
) -> DerivedSpace:
    """Inline, split axes, prepare the contractions, and group what is left into launches.

    The outputs in `stored` are not inlined, and the tensors in `plain` get a launch with no tiles.
    """
    build = ScheduleBuilder(start, target, ambition.may_stage, _default, "")
    softmaxes = between_products(start) if ambition.fuses_attention else {}
    for name in dict.fromkeys(name for names in softmaxes.values() for name in names):
        build.take("inline", name)
    cheap = [name for name in cheap_to_repeat(build.schedule, ambition.inlines_outputs) if name not in stored]
    kept = read_by_windows(build.schedule, cheap) if ambition.fuses_reductions else set()
    for name in cheap:
        if name not in kept:
            build.take("inline", name)
    build.schedule = with_scan_epilogues(build.schedule) if ambition.fuses_reductions else build.schedule
    comps = split_axes(build, only=lambda comp: not comp.reducing)
    build.schedule = with_epilogues(build.schedule, comps)
    narrow_shared_operands(build)
    take_online(build, softmaxes, stored)
    if ambition.fuses_attention or ambition is _AMBITIONS[0]:  # after that, a note has said why
        note_stored_scores(build, start)
    uncover_contractions(build)
    if ambition.fuses_reductions:
        inline_short_reductions(build)
        share_passes(build, ambition.inlines_outputs)
    comps, plans = split_axes(build), ContractionPlans()
    stencils: dict[str, list[str]] = {}
    if ambition.may_stage:
        plans = plan_contractions(build, comps, ambition.fuses_reductions)
        stencils = plan_stencils(build, kept, plans.names | plain) if ambition.fuses_reductions else {}
        build.schedule = with_aliases(build.schedule)
    apart = plans.names.union(stencils, *stencils.values())
    groups = {g.root.name: g for g in groups_of(build.schedule, target, ambition.fuses_reductions, apart)}
    for reader, producer in plans.producers.items():
        groups[reader].producer = groups.pop(producer).root
        groups[reader].keeps_producer = producer in plans.kept
    for name, axes in plans.boxed.items():
        groups[name].boxed = axes
    for reader, names in stencils.items():
        groups[reader].windowed = tuple(groups.pop(name).root for name in names)
    launches = tuple(group for name, group in groups.items() if name not in plans.recomputed)
    unstaged = frozenset(plain if ambition.may_stage else groups)
    steps = build.schedule.steps[len(start.steps) :]
    return DerivedSpace(target, steps, launches, unstaged, frozenset(plans.recomputed), tuple(build.notes))


def derive(graph: Graph, target: Target, given: tuple[Step, ...] = ()) -> DerivedSpace:
    """The most fused space whose default schedule lowers. It follows the `given` `layout` steps."""
    return _derive(graph, target, given, tuple(expected_sizes().items()))[0]


@partial(ir.cached, kept=64)
def _derive(
    graph: Graph, target: Target, given: tuple[Step, ...], _sizes: object
) -> tuple[DerivedSpace, BaseSchedule]:
    """The space and its default schedule. Whatever had to be given up is in their notes."""
    start, notes = _taken(BaseSchedule(graph), given), list[str]()

    plain: set[str] = set()

    def attempt(ambition: _Ambition, stored: set[str]) -> tuple[DerivedSpace, BaseSchedule]:
        space = _space(start, target, ambition, stored, plain)
        space = replace(space, notes=(*notes, *space.notes))
        schedule = space(start, _default)
        roots = {group.root.name for group in space.groups}
        if ambition.inlines_outputs and (left := without_a_host(schedule.state, roots) - stored):
            return attempt(ambition, stored | left)
        return space, schedule

    ambitions, causes = list(_AMBITIONS), set[str]()
    if between_products(start):
        stores_scores = ambitions[0]._replace(without="The scores before each softmax are stored")
        ambitions[:1] = [ambitions[0]._replace(fuses_attention=True), stores_scores]
    while len(ambitions) > 1:
        space = None
        try:
            space, schedule = attempt(ambitions[0], set())
            _require_lowers(schedule, space)
            return space, schedule
        except ScheduleError as error:
            cause = f"the default could not {error.step} {error.culprit}: {error.reason}"
            # A stencil's tiles are its own affair, so the other launches keep theirs.
            if space and (stencil := _failing_stencil(schedule.state, space)):
                plain.add(stencil)
                notes.append(f"{stencil} keeps no windows in registers, as {cause}.")
            else:
                ambitions.pop(0)
                why = "for the same reason" if cause in causes else f"as {cause}"
                notes.append(f"{ambitions[0].without}, {why}.")
            causes.add(cause)
    return attempt(ambitions[0], set())


def _require_lowers(schedule: BaseSchedule, space: DerivedSpace) -> None:
    """Raise unless the schedule lowers, with the launches of the space. An inlined output may add one."""
    launches = {launch.root.nest.name for launch in plan_launches(schedule.state, set())}
    if extra := launches.intersection(output.name for output in schedule.graph.outputs) - {
        group.root.name for group in space.groups
    }:
        raise ScheduleError("fuse", repr(min(extra)), "no other launch meets each of its elements")
    for function in skeletons(schedule.state, space.target):
        lower(function)


def _failing_stencil(state: State, space: DerivedSpace) -> str | None:
    """The root of a launch that holds windows, and whose loops cannot be built."""
    groups = (group for group in space.groups if group.root.name not in space.unstaged and not group.members)
    stencils = {g.root.name for g in groups if not g.producer and Stencil.of(g.root, g.windowed)}
    with suppress(ScheduleError):
        for launch in plan_launches(state, names := state.names):
            try:
                if launch.root.nest.name in stencils:
                    LoopBuilder(state, launch, space.target, names).body()
            except ScheduleError:
                return launch.root.nest.name
    return None


def default_schedule(schedule: AnySchedule, target: Target) -> AnySchedule:
    return schedule.copy_of(
        _derive(schedule.graph, target, schedule.steps, tuple(expected_sizes().items()))[1]
    )


def schedule_with(schedule: AnySchedule, target: Target, values: Mapping[str, Any]) -> AnySchedule:
    """The derived space's schedule with these knobs set. A bare name sets a knob of each launch."""
    space, asked = derive(schedule.graph, target, schedule.steps), set[str]()
    prefixes = ["", *(f"{group.root.name}_" for group in space.groups)]

    def knob(name: str, choices: Sequence[Any], default: Any = None) -> Any:
        names = [name.removeprefix(prefix) for prefix in prefixes]
        asked.update(names)
        value = next((values[key] for key in names if key in values), default)
        if value not in choices:
            fix = f"choose one of {', '.join(map(repr, choices))}"
            raise ArgumentError("set", f"the knob {name!r} to {value!r}", "that is not on offer", fix)
        return choices[choices.index(value)]

    chosen = space(schedule, knob)
    for name in values.keys() - asked:
        reason = f"the derived space has no such knob for these arguments on the {target.name}"
        raise ArgumentError("set", f"the knob {name!r}", reason, suggest(name, sorted(asked)))
    return chosen
