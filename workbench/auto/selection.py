"""Derives a program's search space from its structure. The space's default point is the default schedule."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from workbench.auto.analysis import FusionGroup
from workbench.auto.builder import AnySchedule, AskKnob, ScheduleBuilder
from workbench.auto.fusion import cheap_to_repeat, with_aliases, with_epilogues
from workbench.auto.row_fusion import groups_of
from workbench.auto.templates import apply_template
from workbench.errors import ScheduleError
from workbench.frontend import Graph
from workbench.passes import lower
from workbench.schedule import BaseSchedule, skeletons
from workbench.schedule.lowering.launches import plan_launches
from workbench.schedule.steps import Step
from workbench.targets import Target


@dataclass(frozen=True, eq=False)
class DerivedSpace:
    """A search space that fuses, then applies a template to each launch. Call it as `space(s, knob)`."""

    target: Target
    fusion: tuple[Step, ...]  # the steps that no knob affects
    groups: tuple[FusionGroup, ...]
    may_stage: bool

    def __call__(self, schedule: AnySchedule, knob: AskKnob) -> AnySchedule:
        for step in self.fusion:
            schedule = step.take(schedule)
        for group in self.groups:
            prefix = f"{group.root.name}_" if len(self.groups) > 1 else ""
            build = ScheduleBuilder(schedule, self.target, self.may_stage, knob, prefix)
            apply_template(build, group)
            schedule = build.schedule
        return schedule


def _default(name: str, choices: Sequence[Any], default: Any = None) -> Any:
    return default


def _space(graph: Graph, target: Target, outputs: bool, rows: bool, may_stage: bool) -> DerivedSpace:
    """Build a space. `outputs` lets outputs be inlined, and `rows` lets reductions join their readers."""
    schedule = BaseSchedule(graph)
    for name in cheap_to_repeat(schedule, outputs):
        schedule = schedule.inline(name)
    schedule = with_aliases(with_epilogues(schedule)) if may_stage else with_epilogues(schedule)
    return DerivedSpace(target, schedule.steps, tuple(groups_of(schedule, target, rows)), may_stage)


@lru_cache(64)
def derive(graph: Graph, target: Target) -> DerivedSpace:
    """The most fused space whose default schedule lowers, or else one with no staging or row fusion."""
    for options in ((True, True, True), (False, True, True), (False, False, True)):
        try:
            space = _space(graph, target, *options)
            schedule = space(BaseSchedule(graph), _default)
            if _all_scheduled(schedule, space):
                for function in skeletons(schedule.state, target):
                    lower(function)
                return space
        except ScheduleError:
            continue
    return _space(graph, target, False, False, False)


def _all_scheduled(schedule: BaseSchedule, space: DerivedSpace) -> bool:
    """Whether the launches match the fusion groups. An inlined output may add an unscheduled launch."""
    launches = plan_launches(schedule.state, set())
    return {launch.root.nest.name for launch in launches} == {group.root.name for group in space.groups}


def default_schedule(schedule: AnySchedule, target: Target) -> AnySchedule:
    return derive(schedule.graph, target)(schedule, _default)
