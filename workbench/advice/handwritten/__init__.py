"""Advice on CUDA that a user wrote or edited, in CUDA's terms.

There is no schedule to edit and rebuild. So each finder looks for one flaw in the counters and the addresses,
and asks the cost model for the time with the counts that its change would leave.

adviser.py        runs the finders, and words the change that gains most
evidence.py       what a finder reads: a launch's counts, its text, and the addresses of one block
what_if.py        a remedy, and the workload of a launch with other counts
coalescing.py     global accesses that waste sectors
banks.py          bank conflicts
contention.py     atomics and constant reads that take turns
instructions.py   divergence, double precision and integer division
resources.py      local arrays, spills and occupancy
launch_shapes.py  the sizes of the block and the grid
rewrites.py       tiles, more work for each thread, wide accesses and tensor cores
"""

from workbench.advice.handwritten.adviser import CudaAdviser
