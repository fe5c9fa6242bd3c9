"""Kernels whose CUDA or PTX a user wrote or edited. They are simulated as PTX.

entries.py        one `__global__` function of a source, compiled for a target
parameters.py     its parameters, as the launcher takes them; symbols.py has its variables
limits.py         the checks of a grid, a block and shared memory
precision.py      the arithmetic in 16-bit types that its PTX has, for the tolerance of a check
ptx_kernel.py     what the two kinds of kernel share: a call as launches for the PTX simulator
kernel.py         `HandwrittenKernel`, which `wb.from_cuda(...).build` makes
edited_kernel.py  `EditedKernel`, which `with_source` makes of a generated kernel
"""

from workbench.runtime.handwritten.edited_kernel import EditedKernel
from workbench.runtime.handwritten.entries import EntrySource
from workbench.runtime.handwritten.kernel import HandwrittenKernel
from workbench.runtime.handwritten.ptx_kernel import PtxKernel
