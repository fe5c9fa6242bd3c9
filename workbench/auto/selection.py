"""The search space of a program, from its structure alone. Its default point is the default schedule."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from workbench.auto.analysis import is_symbolic, volume
from workbench.auto.editor import AnyPlan, Editor, Knob
from workbench.auto.fusion import Group, cheap_to_repeat, groups_of, with_aliases, with_epilogues
from workbench.auto.templates.contractions import Contraction
from workbench.auto.templates.elementwise import MOST_UNROLLED_TERMS, schedule_flat
from workbench.auto.templates.reductions import runs_along_rows, schedule_reductions
from workbench.auto.templates.register_tiles import schedule_register_tiles
from workbench.auto.templates.stencils import schedule_stencil, windowed_tensors
from workbench.auto.templates.tensor_cores import schedule_tensor_cores
from workbench.auto.templates.transposes import crossing_reads, schedule_transpose
from workbench.errors import ScheduleError
from workbench.frontend import Graph
from workbench.passes import lower
from workbench.schedule import Plan, skeletons
from workbench.schedule.lowering.launches import plan_launches
from workbench.schedule.steps import Step
from workbench.targets import Target


@dataclass(frozen=True, eq=False)
class Space:
    """Call it as `space(s, knob)`, like one that a user wrote."""

    target: Target
    fusion: tuple[Step, ...]  # the steps that no knob affects
    groups: tuple[Group, ...]
    stages: bool

    def __call__(self, plan: AnyPlan, knob: Knob) -> AnyPlan:
        for step in self.fusion:
            plan = step.take(plan)
        for group in self.groups:
            edit = Editor(plan, knob, f"{group.root.name}_" if len(self.groups) > 1 else "")
            self._schedule(edit, group)
            plan = edit.plan
        return plan

    def _schedule(self, edit: Editor[AnyPlan], group: Group) -> None:
        root, target = group.root, self.target
        reused = windowed_tensors(root) if self.stages else []
        is_long_filter = reused and volume(root.reducing) > MOST_UNROLLED_TERMS
        if self.stages and (contraction := Contraction.of(root)):
            on_cores = target.has_tensor_cores and contraction.suits_tensor_cores()
            (schedule_tensor_cores if on_cores else schedule_register_tiles)(edit, contraction, target)
        elif group.members or (root.reducing and not _is_short(group) and not is_long_filter):
            schedule_reductions(edit, group, target, self.stages)
        elif self.stages and (crossing := crossing_reads(root)):
            schedule_transpose(edit, root, crossing)
        elif reused:
            schedule_stencil(edit, root, reused, target)
        elif root.spatial:
            schedule_flat(edit, root, target)


def _is_short(group: Group) -> bool:
    """Whether each thread had better do a whole reduction by itself, as in pooling or a small filter."""
    root = group.root
    if (
        is_symbolic(root.reducing)
        or volume(root.reducing) > MOST_UNROLLED_TERMS
        or volume(root.spatial) < 1024
    ):
        return False
    read = next((each for each in root.streams if each is not root.store and each.indices), None)
    if read is None or not runs_along_rows(group) or not read.indices[-1].variables.isdisjoint(root.spatial):
        return True
    return volume(root.reducing) <= 8 and root.spatial[-1] not in read.variables  # neighbours share a row


def _default(name: str, choices: Sequence[Any], default: Any = None) -> Any:
    return default


def _space(graph: Graph, target: Target, fuses_outputs: bool, fuses_rows: bool, stages: bool) -> Space:
    plan = Plan(graph)
    for name in cheap_to_repeat(plan, fuses_outputs):
        plan = plan.inline(name)
    plan = with_aliases(with_epilogues(plan)) if stages else with_epilogues(plan)
    return Space(target, plan.steps, tuple(groups_of(plan, target, fuses_rows)), stages)


@lru_cache(64)
def derive(graph: Graph, target: Target) -> Space:
    """The most ambitious space whose default is legal. The last resort has no step that can fail."""
    for ambition in ((True, True, True), (False, True, True), (False, False, True)):
        try:
            space = _space(graph, target, *ambition)
            plan = space(Plan(graph), _default)
            if _all_scheduled(plan, space):
                for function in skeletons(plan, target):
                    lower(function)
                return space
        except ScheduleError:
            continue
    return _space(graph, target, False, False, False)


def _all_scheduled(plan: Plan, space: Space) -> bool:
    """A fused output that no launch can store gets one of its own, with the plain serial loops."""
    launches = plan_launches(plan.state, set())
    return {launch.root.nest.name for launch in launches} == {group.root.name for group in space.groups}


def default_schedule(plan: AnyPlan, target: Target) -> AnyPlan:
    return derive(plan.graph, target)(plan, _default)
