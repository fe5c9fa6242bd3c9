"""Schedules: the primitives, and the loop skeleton that they lead to."""

from workbench.schedule.lowering.skeleton import skeletons
from workbench.schedule.plan import LoopInfo, Plan
