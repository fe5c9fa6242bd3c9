"""The simulator for PTX. As in the IR's interpreter, each value is an array over many threads.

A *site* is the number of a line of the user's text, and a *group* is the blocks that are simulated together.
A *strong* access is an atomic or volatile one. *Poison* marks a value as undefined, and says where it arose.

program.py        a kernel, decoded once; source_lines.py finds the user's line for each instruction
steps.py          a decoded instruction; values.py has the values of its registers
uses.py           how a function uses each instruction, where that changes its meaning
harmless_reads.py the reads that a store may overwrite with no barrier between
launch.py         a program with its grid and its arguments; running.py runs that, a group of blocks at a time
scheduler.py      picks which threads run next. Threads at one place in the code are a path (paths.py).
waiting.py        releases the threads that wait at barriers and warp instructions
fixes.py          what a message says to do about each fault
loops.py          notices loops that wait for another thread, or never end
group_state.py    what instructions act on: loads and stores, through address_space.py, to the sanitizer
tensor_maps.py    the simulator's own bytes for a tensor map
product_registers.py  finds the instructions that touch the registers of a wgmma
operations/       instructions that compute registers from registers
instructions/     all the others: memory, atomics, warps, barriers and calls
profiler/         counts and traces accesses, computing only what addresses and branches depend on
"""

from workbench.sim.ptx.launch import GlobalArray, ParameterValue, PtxLaunch
from workbench.sim.ptx.program import PtxProgram
from workbench.sim.ptx.running import PtxRun, run
from workbench.sim.ptx.tensor_maps import tensor_map_value
