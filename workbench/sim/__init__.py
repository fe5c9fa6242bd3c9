"""The simulator: results, checks and counters, with no GPU."""

from workbench.sim.block_samples import BlockSample
from workbench.sim.profiler.tracing import Event, Trace, trace
from workbench.sim.running import check, run, simulate
from workbench.sim.sanitizer.faults import Fault, Report, Thread
from workbench.sim.sanitizer.reruns import sharing_checks
