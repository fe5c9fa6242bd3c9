"""Running kernels: arrays, launches, the reference, timing and export."""

from workbench.runtime.devices import Gpu, find_gpu, load_cupy, resolve_target
from workbench.runtime.kernel import Kernel
from workbench.runtime.timing import Timing, time_call, time_interleaved
from workbench.runtime.verify.comparison import Comparison, Expected, expect
from workbench.runtime.verify.reference import reference
