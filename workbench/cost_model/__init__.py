"""The cost model: from the simulator's counters to a predicted time, its bottleneck, and a lower bound."""

from workbench.cost_model.figures import AccessCounts, BranchCounts, Roofline
from workbench.cost_model.launch_profile import LaunchProfile
from workbench.cost_model.profiles import Advice, Profile, predict, profile
from workbench.cost_model.ptx_profile import PtxLaunchProfile, profile_ptx
from workbench.cost_model.time_model import BOTTLENECKS
