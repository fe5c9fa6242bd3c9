"""Schedules: the primitives, and the loop skeleton that they lead to."""

from workbench.schedule.plan import LoopInfo, Plan
from workbench.schedule.skeleton import skeletons
