"""The user-facing classes: programs, their schedules, and hand-written IR, CUDA and PTX."""

from workbench.api.handwritten_code import HandwrittenCode, from_cuda, from_ptx
from workbench.api.ir_code import IRCode, from_ir
from workbench.api.program import Program, program
from workbench.api.schedule import Schedule
