"""Running kernels: arrays, launches, the reference, timing and export."""

from workbench.runtime.comparison import Comparison, Expected, expect
from workbench.runtime.devices import Gpu, find_gpu, load_cupy, resolve_target
from workbench.runtime.kernel import Kernel
from workbench.runtime.reference import reference
from workbench.runtime.timing import Timing, time_call, time_interleaved
