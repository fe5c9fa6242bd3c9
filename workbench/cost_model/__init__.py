"""The cost model: from the simulator's counters to a predicted time, its cause, and the program's limit."""

from workbench.cost_model.advice import Advice
from workbench.cost_model.profiles import Access, LaunchProfile, Profile, Roofline, predict, profile
