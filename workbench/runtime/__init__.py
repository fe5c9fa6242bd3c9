"""Running kernels: arguments, launches, checks, timing and export."""

from workbench.runtime.devices import Gpu, find_gpu, load_cupy, resolve_target
from workbench.runtime.handwritten import EditedKernel, HandwrittenKernel, PtxKernel
from workbench.runtime.ir_kernel import IRKernel
from workbench.runtime.kernel import Kernel
from workbench.runtime.scheduled_kernel import ScheduledKernel
from workbench.runtime.timing import Timing, time_call, time_interleaved
from workbench.runtime.verify.comparison import Comparison, Expected, expect
from workbench.runtime.verify.reference import reference
