"""Running a kernel's launches, a group of blocks at a time."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from math import prod
from time import monotonic
from typing import Any

import numpy as np

from workbench import ir
from workbench.errors import ArgumentError, KernelError, suggest
from workbench.ir import Buffer, Function, Scope
from workbench.sim.interpreter.async_units import AsyncSimulator
from workbench.sim.interpreter.simulator import Simulator
from workbench.sim.lanes import Value
from workbench.sim.launch import Functions, Launch, prepare
from workbench.sim.listing import Listing
from workbench.sim.reruns import RerunMemory, accesses_key, follows_data, passed_runs
from workbench.sim.sanitizer.allocation import element_at, uninitialized
from workbench.sim.sanitizer.memory import CheckedMemory
from workbench.sim.sanitizer.report import Report
from workbench.wording import counted

MAX_STEPS = 5 * 10**11  # statements run, over all threads
MAX_THREADS = 2**33
GROUP_THREADS = 2**16  # enough to hide the cost of calling NumPy
GROUP_LANES = 2**19  # threads times the iterations run at once: few enough to stay in the CPU's caches
GROUP_BYTES = 2**26  # for shared memory, registers and named values
PATIENCE = 2.0  # seconds before progress is shown
_TOO_LONG = "check it at a smaller size, and profile it at this one"
captured = ContextVar[list[str] | None]("captured", default=None)


@contextmanager
def captured_output() -> Iterator[list[str]]:
    """Collect what each launch prints, and show no progress bar. Other threads print as they did."""
    printed: list[str] = []
    token = captured.set(printed)
    try:
        yield printed
    finally:
        captured.reset(token)


class ProgressBar:
    """A bar that appears only once a run has proved slow."""

    def __init__(self, name: str, total: int) -> None:
        self.name, self.total, self.done = name, total, 0
        self.due = monotonic() + PATIENCE
        self.bar: Any = None

    def advance(self, steps: int) -> None:
        self.done += steps
        if self.done > max(
            MAX_STEPS, 2 * self.total
        ):  # the length of a loop that follows data shows only as it runs
            reason = f"it has run {self.done:.1e} statements, and the limit is {MAX_STEPS:.0e}"
            raise KernelError("simulate", repr(self.name), reason, _TOO_LONG)
        if self.bar is None and monotonic() >= self.due and captured.get() is None:
            from tqdm import tqdm

            label, layout = f"simulating {self.name}", "{l_bar}{bar}| {remaining} to go"
            self.bar = tqdm(desc=label, total=self.total, initial=self.done, leave=False, bar_format=layout)
        if self.bar is not None:
            self.bar.update(max(min(self.done, self.total) - self.bar.n, 0))

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()


def run(functions: Functions, values: Mapping[str, Any]) -> None:
    """Run the launches in order, writing into the arrays in `values`, which go by parameter name.

    It stops on every fault but uninitialized reads and outputs never written, which `check` adds.
    """
    _run(prepare(functions, values), values, None)


def check(functions: Functions, values: Mapping[str, Any], outputs: Collection[str] = ()) -> Report:
    """Like `run`, with every check on. The `outputs` start uninitialized, and must be wholly written."""
    launches = prepare(functions, values)
    _run(launches, values, outputs)
    active = [launch for launch in launches if not launch.is_empty]
    blocks = sum(launch.blocks for launch in active)
    threads = sum(launch.blocks * launch.threads for launch in active)
    return Report(launches[0].function.target.name if launches else "GPU", len(active), blocks, threads)


def check_blocks(
    launches: Sequence[Launch], blocks: Sequence[Value], values: Mapping[str, Any], outputs: Collection[str]
) -> dict[str, Value]:
    """Like `check`, for some blocks of each launch. It gives, by output, which elements they wrote."""
    arrays, written = _run(launches, values, outputs, blocks)
    return {name: flags.reshape(arrays[name].shape) for name, flags in written.items() if name in outputs}


def simulate(function: Functions, /, **values: Any) -> dict[str, Value]:
    """Run on copies of the arrays given, and return every global buffer by name.

    Buffers that are left out start uninitialized. Every check is on, but they need not be wholly written.
    """
    functions = [function] if isinstance(function, Function) else function
    params = {param.name: param for launch in functions for param in launch.params}
    for name in values:
        if (param := params.get(name)) is None:
            raise ArgumentError("pass", repr(name), "no parameter has that name", suggest(name, params))
        if isinstance(param, Buffer):
            given = values[name]
            dtype = None if isinstance(given, np.ndarray) else param.dtype.numpy
            values[name] = np.array(given, dtype, order="C")
    return _run(prepare(functions, values), values, ())[0]


def _run(
    launches: Sequence[Launch],
    values: Mapping[str, Any],
    outputs: Collection[str] | None,
    sample: Sequence[Value] | None = None,
) -> tuple[dict[str, Value], dict[str, Value]]:
    """Run the launches. It gives the global buffers, and which cells of outputs and workspaces were written.

    With `outputs` of None, it does not look for uninitialized reads. `sample` picks each launch's blocks.
    """
    if not launches:
        return {}, {}
    name = launches[0].function.name
    blocks = [range(launch.blocks) for launch in launches] if sample is None else sample
    threads = [len(numbers) * launch.threads for launch, numbers in zip(launches, blocks)]
    steps = sum(count * launch.steps for launch, count in zip(launches, threads))
    if steps > MAX_STEPS or max(threads) > MAX_THREADS:
        limits = f"{MAX_STEPS:.0e} and {MAX_THREADS:,} threads"
        reason = f"it runs {steps:.1e} statements, and the limits are {limits}"
        raise KernelError("simulate", repr(name), reason, _TOO_LONG)
    arrays = _arrays(launches, values)
    written = None
    if outputs is not None:
        empty = [name for name in arrays if name in outputs or name not in values]
        written = {name: np.zeros(arrays[name].size, bool) for name in empty}
    listing = Listing([launch.function for launch in launches])
    passed, key = passed_runs(), None if outputs is None else accesses_key(launches, values, outputs)
    is_rerun = key in passed and not any(map(follows_data, launches))
    reads_unwritten = False
    progress = ProgressBar(name, steps)
    try:
        for launch, numbers in zip(launches, blocks):
            if not launch.is_empty:
                source = listing.source_map(launch)
                if is_rerun:
                    tracked, marked = written if passed[key] else None, written if sample else None
                    memory: CheckedMemory = RerunMemory(launch, source, tracked, marked or {})
                else:
                    memory = CheckedMemory(
                        launch, source, written, launch.is_asynchronous, has_tiles=launch.is_asynchronous
                    )
                _run_launch(launch, numbers, memory, {**values, **arrays}, progress)
                reads_unwritten |= bool(memory.origins)
    finally:
        progress.close()
    if written is not None and sample is None and not is_rerun:
        for output in outputs or ():
            shape = np.shape(arrays.get(output, values.get(output, ())))
            # An output that no launch takes is not written at all.
            flags = written[output].reshape(shape) if output in written else np.zeros(shape, bool)
            require_written(launches, output, flags)
        passed[key] = reads_unwritten
    return arrays, written or {}


def _arrays(launches: Sequence[Launch], values: Mapping[str, Any]) -> dict[str, Value]:
    """An array for each global buffer: the caller's, or else a new uninitialized one."""
    arrays: dict[str, Value] = {}
    for launch in launches:
        for buffer in launch.function.params:
            if not isinstance(buffer, Buffer) or buffer.name in arrays:
                continue
            name, shape, dtype = buffer.name, launch.shape(buffer), buffer.dtype.numpy
            array = values[name] if name in values else uninitialized(prod(shape), dtype).reshape(shape)
            if array.size != prod(shape) or array.dtype != dtype or not array.flags.c_contiguous:
                got = f"{'' if array.flags.c_contiguous else 'a strided '}{array.dtype}{list(array.shape)}"
                reason = f"expected {buffer.dtype}{list(shape)} and got {got}"
                raise ArgumentError("pass", repr(name), reason, "pass a contiguous array of that kind")
            arrays[name] = array
    return arrays


def _run_launch(
    launch: Launch, blocks: Value, memory: CheckedMemory, values: Mapping[str, Any], progress: ProgressBar
) -> None:
    """Run these blocks in groups that are as large as GROUP_THREADS and GROUP_BYTES allow."""
    for buffer in launch.function.params:
        if isinstance(buffer, Buffer):
            memory.attach(launch.allocations[buffer], values[buffer.name], buffer in launch.written)
    named = sum(isinstance(site.statement, ir.Let) for site in launch.sites)
    thread_bytes = launch.allocated_bytes(Scope.LOCAL) + 8 * (named + 1)
    block_bytes = thread_bytes * launch.threads + 8 * launch.allocated_bytes(Scope.SHARED)
    count, scalars = min(GROUP_THREADS // launch.threads, GROUP_BYTES // block_bytes), launch.scalars(values)
    for group in in_groups(blocks, count):
        threads = len(group) * launch.threads
        room = min(GROUP_LANES, 4 * GROUP_BYTES // thread_bytes) // threads
        goal = progress.done + threads * launch.steps
        simulator = AsyncSimulator if launch.is_asynchronous else Simulator
        simulator(launch, group, scalars, memory, room, progress.advance).run()
        progress.advance(max(goal - progress.done, 0))
    memory.finish()


def in_groups(blocks: Value, count: int) -> Iterator[Value]:
    """Split block numbers, a range or an array, into arrays of at most `count` (and at least one)."""
    for first in range(0, len(blocks), count := max(count, 1)):
        part = blocks[first : first + count]
        yield np.arange(part.start, part.stop) if isinstance(part, range) else part


def require_written(launches: Sequence[Launch], name: str, written: Value) -> None:
    """Raise a fault unless every flag in `written`, one for each cell of an output, is set."""
    if written.all():
        return
    listing = Listing([launch.function for launch in launches])
    element = element_at(written.shape, int(written.argmin()))
    stores = (
        (launch, site.number)
        for launch in launches
        for site in launch.sites
        if any(access.writes and access.element.buffer.name == name for access in site.accesses)
    )
    launch, site = next(stores, (launches[0], None))
    missing = counted(int(written.size - np.count_nonzero(written)), "element")
    reason = f"{name}{list(element)} is never written: no thread writes {missing} of its {written.size:,}"
    raise listing.source_map(launch).fault("never written", reason, site, buffer=name, element=element)
