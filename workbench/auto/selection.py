"""Derives a program's search space from its structure. The space's default point is the default schedule."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from workbench.auto.analysis import FusionGroup
from workbench.auto.builder import AnyPlan, AskKnob, ScheduleBuilder
from workbench.auto.fusion import cheap_to_repeat, groups_of, with_aliases, with_epilogues
from workbench.auto.templates import apply_template
from workbench.errors import ScheduleError
from workbench.frontend import Graph
from workbench.passes import lower
from workbench.schedule import Plan, skeletons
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

    def __call__(self, plan: AnyPlan, knob: AskKnob) -> AnyPlan:
        for step in self.fusion:
            plan = step.take(plan)
        for group in self.groups:
            prefix = f"{group.root.name}_" if len(self.groups) > 1 else ""
            build = ScheduleBuilder(plan, self.target, self.may_stage, knob, prefix)
            apply_template(build, group)
            plan = build.plan
        return plan


def _default(name: str, choices: Sequence[Any], default: Any = None) -> Any:
    return default


def _space(graph: Graph, target: Target, outputs: bool, rows: bool, may_stage: bool) -> DerivedSpace:
    """`outputs` lets outputs be inlined too, and `rows` lets reductions share their reader's launch."""
    plan = Plan(graph)
    for name in cheap_to_repeat(plan, outputs):
        plan = plan.inline(name)
    plan = with_aliases(with_epilogues(plan)) if may_stage else with_epilogues(plan)
    return DerivedSpace(target, plan.steps, tuple(groups_of(plan, target, rows)), may_stage)


@lru_cache(64)
def derive(graph: Graph, target: Target) -> DerivedSpace:
    """The space with the most fusion whose default schedule lowers. The fallback's steps cannot fail."""
    for options in ((True, True, True), (False, True, True), (False, False, True)):
        try:
            space = _space(graph, target, *options)
            plan = space(Plan(graph), _default)
            if _all_scheduled(plan, space):
                for function in skeletons(plan, target):
                    lower(function)
                return space
        except ScheduleError:
            continue
    return _space(graph, target, False, False, False)


def _all_scheduled(plan: Plan, space: DerivedSpace) -> bool:
    """Whether each launch is a group's. A fused output that no launch can store gets a serial one."""
    launches = plan_launches(plan.state, set())
    return {launch.root.nest.name for launch in launches} == {group.root.name for group in space.groups}


def default_schedule(plan: AnyPlan, target: Target) -> AnyPlan:
    return derive(plan.graph, target)(plan, _default)
