"""Measuring time on the GPU, with CUDA events."""

import math
import statistics
import sys
import time
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import numpy as np

from workbench.runtime.devices import device_target, load_cupy, load_module
from workbench.runtime.launcher.libraries import CupyLibrary, TorchLibrary, wait_for
from workbench.runtime.prepared_call import PreparedCall

Name = TypeVar("Name", bound=Hashable)
_FLUSHED_CACHES = 3  # L2 does not evict strictly by age, so reading its own size would leave some lines
_LONGEST_HOLD_NS = 5_000_000
_FIRST_HOST_NS = 250_000  # a guess at the host's time to queue a run, until one is measured
_HOLD_MARGIN_NS = 20_000
_BATCH = 5  # runs between two waits for the GPU
# For Gaussian noise: sigma / median absolute deviation, and the median's standard error / the mean's.
_SIGMAS_PER_MAD, _MEDIAN_ERROR = 1.4826, 1.25

# It empties L2 by reading: writing would leave dirty lines for the timed kernel to write back.
# It then keeps the GPU busy until the host has queued the timed work, so that no launch overhead is timed.
_PRELUDE = r"""
__device__ inline long long nanoseconds() {
    long long now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

extern "C" __global__ void flush_and_hold(uint4* zeros, long long count, long long hold_ns) {
    const long long start = nanoseconds();
    unsigned seen = 0;
    for (long long i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
        const uint4 line = zeros[i];
        seen |= line.x | line.y | line.z | line.w;
    }
    if (seen) zeros[0].x = seen;  // never, but the compiler must keep the loads
    if (blockIdx.x == 0 && threadIdx.x == 0) {
        while (nanoseconds() - start < hold_ns) {}
    }
}
"""


@dataclass(frozen=True, slots=True, repr=False)
class Timing:
    """Measured times of one callable."""

    samples: tuple[float, ...]  # milliseconds
    cold: bool  # whether L2 was emptied before each run
    device: str
    stopped_early: bool = False  # timing stopped because every run took longer than `bound_ms`

    @property
    def time_ms(self) -> float:
        return statistics.median(self.samples)

    @property
    def runs(self) -> int:
        return len(self.samples)

    @property
    def spread(self) -> float:
        """The relative standard deviation, estimated robustly from the median absolute deviation."""
        middle = self.time_ms
        deviation = statistics.median(abs(sample - middle) for sample in self.samples)
        return _SIGMAS_PER_MAD * deviation / middle if middle else 0.0

    def is_stable(self, precision: float) -> bool:
        """Whether the median's standard error is within this share of it."""
        return _MEDIAN_ERROR * self.spread / math.sqrt(self.runs) <= precision

    def __repr__(self) -> str:
        cache_state, early = "cold" if self.cold else "warm", ", stopped early" * self.stopped_early
        return (
            f"{self.time_ms:.4g} ms ± {self.spread:.1%}, measured on the {self.device} "
            f"(median of {self.runs} runs, {cache_state} L2{early})"
        )


@cache
def _prelude_on(device: int) -> Callable[[bool, int, Any], None]:
    """A function that launches `flush_and_hold` on this GPU."""
    cupy, target = load_cupy(), device_target(device)
    entry = load_module(_PRELUDE, device).get_function("flush_and_hold")
    zeros = cupy.zeros(_FLUSHED_CACHES * target.l2_bytes, np.uint8)
    cupy.cuda.get_current_stream().synchronize()

    def prelude(cold: bool, hold_ns: int, stream: Any) -> None:
        blocks, count = (8 * target.multiprocessors, zeros.nbytes // 16) if cold else (1, 0)
        entry((blocks, 1, 1), (256, 1, 1), (zeros, np.int64(count), np.int64(hold_ns)), 0, stream)

    return prelude


def _streams_of(function: Callable[[], Any]) -> tuple[int, list[Any]]:
    """The GPU that a callable launches on, and the streams that it may use there, the likeliest first."""
    if isinstance(function, PreparedCall):
        return function.library.device, [function.library.stream()]
    device = load_cupy().cuda.runtime.getDevice()
    streams = [CupyLibrary(device).stream()]
    if "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized():
        streams.append(TorchLibrary(device).stream())
    distinct = {stream.ptr: stream for stream in streams}
    return device, sorted(distinct.values(), key=lambda stream: stream.ptr == 0)  # 0 is the default stream


class _Stopwatch:
    """Queues timed runs of one callable, and collects their times."""

    def __init__(self, function: Callable[[], Any], cold: bool, reset: Callable[[], Any]) -> None:
        self._cupy, self._function, self._cold, self._reset = load_cupy(), function, cold, reset
        self._queued: list[tuple[Any, Any]] = []
        self._samples: list[float] = []
        self._host_ns: list[int] = []
        reset()
        function()  # the first run compiles and loads
        self._device, (self._stream, *others) = _streams_of(function)
        self._others = [stream.ptr for stream in others]
        with self._cupy.cuda.Device(self._device):
            self._prelude = _prelude_on(self._device)

    def queue_run(self) -> None:
        """Queue one run between two events, which enclose what the callable puts on any of its streams."""
        with self._cupy.cuda.Device(self._device):
            self._reset()
            start, stop = self._cupy.cuda.Event(), self._cupy.cuda.Event()
            hold_ns = (
                2 * int(statistics.median(self._host_ns[-_BATCH:] or [_FIRST_HOST_NS])) + _HOLD_MARGIN_NS
            )
            self._prelude(self._cold, min(hold_ns, _LONGEST_HOLD_NS), self._stream)
            began = time.perf_counter_ns()
            start.record(self._stream)
            for other in self._others:
                self._cupy.cuda.runtime.streamWaitEvent(other, start.ptr)
            self._function()
            wait_for(self._stream.ptr, self._others)
            stop.record(self._stream)
            self._host_ns.append(time.perf_counter_ns() - began)
        self._queued.append((start, stop))

    def read(self, bound_ms: float | None) -> Timing:
        for start, stop in self._queued:
            stop.synchronize()
            self._samples.append(self._cupy.cuda.get_elapsed_time(start, stop))
        self._queued.clear()
        hopeless = bound_ms is not None and min(self._samples) > bound_ms
        return Timing(tuple(self._samples), self._cold, device_target(self._device).name, hopeless)


def time_interleaved(
    functions: Mapping[Name, Callable[[], Any]],
    cold: bool = True,
    bound_ms: float | None = None,
    min_runs: int = 5,
    max_runs: int = 100,
    budget_ms: float = 100,
    precision: float = 0.01,
    reset: Callable[[], Any] = lambda: None,
) -> dict[Name, Timing]:
    """Time callables in alternation, so that a drifting clock favours none.

    A prepared call is timed on its own GPU and stream. Any other callable must launch on the current GPU, and
    on CuPy's or PyTorch's current stream.

    Runs go on until every median is known to within `precision`, or `max_runs` or each one's `budget_ms` is
    reached. One whose first two runs both take over `bound_ms` stops there. Before each run it calls `reset`,
    which is not timed, and can put back what a kernel changes in place.
    """
    running = {name: _Stopwatch(function, cold, reset) for name, function in functions.items()}
    deadline = time.perf_counter() + budget_ms * len(running) / 1000
    timings: dict[Name, Timing] = {}
    runs, batch = 0, min_runs if bound_ms is None else 2
    while running:
        batch = max(min(batch, max_runs - runs), 1)
        for _ in range(batch):
            for stopwatch in running.values():
                stopwatch.queue_run()
        runs += batch
        timings |= {name: stopwatch.read(bound_ms) for name, stopwatch in running.items()}
        running = {name: stopwatch for name, stopwatch in running.items() if not timings[name].stopped_early}
        enough = all(timings[name].is_stable(precision) for name in running) or time.perf_counter() > deadline
        if runs >= max_runs or (runs >= min_runs and enough):
            break
        batch = min_runs - runs if runs < min_runs else _BATCH
    return timings


def time_call(function: Callable[[], Any], **options: Any) -> Timing:
    """Time one callable. The options are those of `time_interleaved`."""
    return time_interleaved({0: function}, **options)[0]
