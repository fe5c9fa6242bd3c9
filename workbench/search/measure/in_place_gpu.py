"""Checking and timing a kernel in CUDA or PTX on a GPU."""

import math
from collections.abc import Mapping
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np

from workbench import sim
from workbench.errors import KernelError
from workbench.runtime import HandwrittenKernel
from workbench.runtime.handwritten.ptx_kernel import sampled_blocks
from workbench.runtime.launcher.launches import store_symbols
from workbench.runtime.launcher.signature import PointerParam
from workbench.runtime.launcher.structs import put_together
from workbench.runtime.verify.guard_zones import GuardedArray, as_bytes, same_bytes
from workbench.runtime.verify.in_place import bits_differ
from workbench.search.measure.in_place_runner import InPlaceRunner
from workbench.search.measure.runner import SLOW_FACTOR, Launchers, WrongResult
from workbench.search.problems import Problem
from workbench.search.trials import Outcome
from workbench.sim import ptx
from workbench.sim.block_samples import picked_blocks
from workbench.sim.ptx.profiler import pointer_uses


def _fresh_for_bytes(kernel: HandwrittenKernel) -> HandwrittenKernel:
    """A copy of a kernel that has fresh `__device__` variables, and takes an array of bytes for any pointer.

    CuPy has no arrays of structs. Passing bytes is safe, as the arguments' types have been checked already.
    """
    fresh = copy(kernel)
    fresh.signature = kernel.signature._replace(params=tuple(map(_for_bytes, kernel.signature.params)))
    return fresh


def _for_bytes(param: Any) -> Any:
    if isinstance(param, PointerParam):
        return param._replace(size=0)
    fields = param.fields and tuple([field._replace(param=_for_bytes(field.param)) for field in param.fields])
    return param._replace(fields=fields)


class InPlaceGpuRunner(InPlaceRunner):
    """Compares every element, and has the simulator look for races in kernels that could win."""

    def __init__(self, problem: Problem, device: int = 0) -> None:
        super().__init__(problem, device)
        self.device = device
        self._originals = {name: self.xp.asarray(as_bytes(x)) for name, x in self.before.items()}
        self._passed: dict[str, Any] = {}  # the bytes of the first results that matched
        self._left_over: dict[str, bool] = {}

    def _judge(self, kernel: HandwrittenKernel, best_ms: float) -> Outcome:
        results = self._run_between_guards(kernel, {})
        self._require_match_on_gpu(results)
        self._require_written_on_gpu(kernel, results)
        self._best_ms = min(self._best_ms, best_ms)
        outcome = self._time(kernel)
        assert outcome.time_ms is not None
        # The search's best time decides: this runner's may be from a trial that was never recorded.
        if self.problem.sanitizes and outcome.time_ms > SLOW_FACTOR * best_ms:
            outcome = replace(outcome, is_partly_checked=True)
        elif self.problem.sanitizes and (obstacle := self._sanitize(kernel)):
            outcome = replace(outcome, remarks=f"{outcome.remarks}, races not looked for: {obstacle}")
        self._best_ms = min(self._best_ms, outcome.time_ms or math.inf)
        return outcome

    def _sanitize(self, kernel: HandwrittenKernel) -> str:
        """Simulate some blocks, and raise at a fault that the GPU has let pass, such as a race.

        Returns "" if there is none, or the reason why the simulator could not run the kernel.
        """
        program, launch = self._launch_of(kernel)
        blocks = sampled_blocks(program, launch)
        if blocks is None:  # a block may wait for the ones before it
            blocks = np.arange(len(picked_blocks(launch, len(program.kernel.instructions))))
        try:
            self._in_time("the simulator", lambda: ptx.run(program, launch, blocks=blocks))
        except KernelError as error:
            if isinstance(error, sim.Fault) and error.kind != "never finishes":  # it ended on the GPU
                raise
            return error.reason
        return ""

    def _device_copies(self) -> tuple[list[Any], dict[str, Any], dict[str, GuardedArray]]:
        """Fresh arguments on the GPU, their bytes by name, and the guarded memory that holds them."""
        views, guarded = {}, {}
        for group in self.problem.layout:
            size = max(offset + self.before[name].nbytes for name, offset in group.items())
            # The guard zones of floats hold NaNs, so that a stray read shows in the results.
            has_floats = size % 2 == 0 and all(self.before[name].dtype.kind not in "biu" for name in group)
            unit = np.dtype(np.float16 if has_floats else np.uint8)
            memory = guarded[" and ".join(group)] = GuardedArray(self.xp, (size // unit.itemsize,), unit)
            for name, offset in group.items():
                views[name] = memory.bytes[offset : offset + self.before[name].nbytes]
                views[name][...] = self._originals[name]
        args = [views.get(name, arg) for name, arg in zip(self.names, self.args)]
        return put_together(self.signature, args), views, guarded

    def _run_between_guards(self, kernel: HandwrittenKernel, fills: Mapping[str, Any]) -> dict[str, Any]:
        """The bytes of the results of one launch. `fills` replaces the first contents of some arrays."""
        args, views, guarded = self._device_copies()
        for name, contents in fills.items():
            views[name][...] = contents
        self._run_to_its_end(_fresh_for_bytes(kernel).prepare(*args))
        for names, memory in guarded.items():
            if memory.is_breached:
                raise WrongResult(f"it wrote outside {names}")
        for name in self.inputs:
            if not same_bytes(views[name], self._originals[name]):
                raise WrongResult(f"it changed its input {name}")
        return {name: views[name] for name in self.results}

    def _on_host(self, name: str, contents: Any) -> np.ndarray:
        return contents.get().view(self.before[name].dtype).reshape(self.before[name].shape)

    def _require_match_on_gpu(self, results: Mapping[str, Any]) -> None:
        if not (self._passed and all(same_bytes(results[name], self._passed[name]) for name in results)):
            on_host = {name: self._on_host(name, contents) for name, contents in results.items()}
            self._require_match(on_host)
            self._passed = self._passed or dict(results)

    def _require_written_on_gpu(self, kernel: HandwrittenKernel, results: Mapping[str, Any]) -> None:
        """Run again from other contents, since an output may hold the right values before the kernel runs.

        An array that the kernel never reads starts as its result with every bit flipped, so the elements that
        change are those that are written. One that it reads can be cleared only where the reference's results
        do not depend on its contents.
        """
        uses = kernel.pointer_uses(self._call_of(kernel))
        positions = {name: at for at, name in enumerate(self.names)}
        alone = [name for group in self.problem.layout if len(group) == 1 for name in group.keys() & results]
        written = [name for name in alone if positions[name] in uses.written]
        flipped = {name: ~results[name] for name in written if positions[name] not in uses.read}
        cleared = {
            name: self._cleared(name) for name in written if name not in flipped and self._is_stale(name)
        }
        stored = {name: np.zeros(self.before[name].shape, bool) for name in alone if name not in written}
        if flipped or cleared:
            again = self._run_between_guards(kernel, flipped | cleared)
            for name, fill in flipped.items():
                if same_bytes(again[name], results[name]):
                    stored[name] = np.ones(self.before[name].shape, bool)
                else:
                    stored[name] = bits_differ(self._on_host(name, again[name]), self._on_host(name, fill))
            if cleared:
                self._require_match_on_gpu({**results, **{name: again[name] for name in cleared}})
        if flipped or not uses.written:
            self._require_written(kernel, stored)
        self._require_evidence(stored)

    def _is_stale(self, name: str) -> bool:
        """Whether an array holds results of an earlier call, which the reference writes again."""
        if name not in self._left_over:
            changed = self.expected.changed[name]
            self._left_over[name] = not changed.all() and self.expected.is_left_over(name, changed)
        return self._left_over[name]

    def _cleared(self, name: str) -> Any:
        contents = self.before[name].copy()
        contents[~self.expected.changed[name]] = 0
        return self.xp.asarray(as_bytes(contents))

    def _launchers(self, kernels: Mapping[str, HandwrittenKernel]) -> Launchers:
        args, views, _ = self._device_copies()
        kernels = {name: _fresh_for_bytes(kernel) for name, kernel in kernels.items()}
        launchers = {name: kernel.prepare(*args) for name, kernel in kernels.items()}
        variables = [
            (kernel.variants.module_on(self.device), {name: kernel.symbol(name).tobytes()})
            for kernel in kernels.values()
            for name in pointer_uses(kernel.entry.program, {}).written_variables
        ]

        def reset() -> None:
            """Each timed run starts from the caller's data: a second sort of one array would be quicker."""
            for name in self.results:
                views[name][...] = self._originals[name]
            for module, values in variables:
                store_symbols(module, values)

        return launchers, reset
