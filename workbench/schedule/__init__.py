"""Schedules: the primitives, and their lowering to the loop skeleton that the passes start from.

base_schedule.py   the methods that users call
steps.py           those calls as data, JSON and Python
primitives/        what each primitive checks and changes
state.py           what the steps have decided: each tensor's loop nest and placement
loop_nest.py       one tensor's loops, and how they give its indices
indexing.py        row-major index arithmetic
powers.py          before the first step: turns powers such as -1.5 into roots and products
rounding.py        before the first step: fixes the rounding of products that are used twice
reductions.py      before the first step: leaves each tensor one set of reduction axes
scatters.py        before the first step: parts a scatter into its base and its updates
scans.py           which of a scan's loops run along its axis, and in what order they must
lowering/          from the state to one IR function for each launch
"""

from workbench.schedule.base_schedule import BaseSchedule, LoopInfo
from workbench.schedule.lowering.skeleton import skeletons
