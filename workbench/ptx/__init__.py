"""Reading and analysing PTX, NVIDIA's virtual instruction set. `sim/ptx/` runs it.

parser.py        text to a module of the classes in syntax.py
control_flow.py  a function's basic blocks and loops, in the order in which threads reconverge
data_flow.py     what instructions read and write: liveness, slices, and where pointers come from
"""

from workbench.ptx.parser import parse
from workbench.ptx.syntax import Instruction, PtxFunction, PtxModule, PtxVariable
