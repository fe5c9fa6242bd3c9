"""Counts and traces a PTX kernel's accesses, by the rules in sim/profiler/counters.py.

sliced_program.py  the kernel without the instructions that no address or branch depends on
tile_accesses.py   the accesses of bulk copies and of wgmma
wide_accesses.py   the accesses of shared memory that ptxas joins
counted_loops.py   finds the loops whose counters allow skipping iterations, and skips them
unchecked.py       memory without the sanitizer, with random values for arrays that have no data
slice_runner.py    runs the slice for some blocks, and ends loops that wait or run too long
sampling.py        chooses the blocks and iterations, and scales their counts to the whole launch
strides.py         where each access of global memory goes as threads, loops and blocks advance
stretches.py       the parts of a grid whose blocks take different routes, which are sampled apart
tracing.py         the accesses of one block, in order
array_uses.py      which arrays a kernel may read or write, and which elements a whole launch stores to
thread_totals.py   the bytes that each thread accesses, and the barriers that it passes
"""

from workbench.sim.ptx.profiler.array_uses import pointer_uses, report_stores, stored_elements
from workbench.sim.ptx.profiler.sampling import PtxSample
from workbench.sim.ptx.profiler.slice_runner import PtxAccess
from workbench.sim.ptx.profiler.thread_totals import thread_totals
from workbench.sim.ptx.profiler.tracing import first_addresses, trace_ptx
