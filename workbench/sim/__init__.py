"""The simulator: a kernel's results, faults and counters, with no GPU.

running.py      runs a kernel's launches, which launch.py prepares, a group of blocks at a time
interpreter/    walks the IR, with each value an array over many threads (lanes.py, storage.py)
ptx/            runs and profiles PTX in the same way, for kernels that users write
sanitizer/      checks the accesses and barriers that an interpreter reports
profiler/       counts and traces accesses, computing only what addresses depend on
"""

from workbench.sim.block_samples import BlockSample, can_sample
from workbench.sim.lanes import Thread
from workbench.sim.profiler.tracing import Event, Trace, trace
from workbench.sim.reruns import sharing_checks
from workbench.sim.running import check, run, simulate
from workbench.sim.sanitizer.faults import Fault
from workbench.sim.sanitizer.report import Report
