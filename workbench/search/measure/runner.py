"""The benchmark runner, which checks and times kernels. It lives in the worker process."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from workbench import runtime, sim
from workbench.errors import KernelError, SetupError
from workbench.runtime import Comparison, Kernel
from workbench.runtime.binding import bind
from workbench.runtime.launcher.layouts import as_stored, from_stored, stored_shape
from workbench.runtime.verify.coverage import require_enough_judged
from workbench.runtime.verify.guard_zones import GuardedArray, as_bytes
from workbench.runtime.verify.inputs import OWN_INPUTS
from workbench.search.measure.inputs import TestInput, kinds_for, make_test_input, sample_size, samples_blocks
from workbench.search.problems import Problem
from workbench.search.stopping.timeouts import BackgroundCall
from workbench.search.trials import UNCHECKED, Outcome, TimeAllowed

SLOW_FACTOR = 1.5  # a kernel that takes this many times the best time cannot win
TRIAL_BUDGET_MS = 50  # for the timed runs of one trial
RETIMING_RUNS, RETIMING_PRECISION = 20, 0.002  # a finalist's minimum runs, and its median's relative error
HOST_BYTES = 2**30  # for the test inputs that the simulator keeps
_UNLIMITED = TimeAllowed()

Launchers = tuple[Mapping[str, Callable[[], None]], Callable[[], None]]


@dataclass
class _Run:
    """What a kernel gave on one test input."""

    comparison: Comparison
    outputs: list[Any]  # as bytes, where the whole kernel ran and there is room to keep them


class WrongResult(Exception):
    """A kernel failed a check. The message says how."""


class TrialRunner(ABC):
    """Checks and times kernels on one device. A subclass has the inputs and the checks."""

    def __init__(self, problem: Problem, device: int = 0) -> None:
        self.problem, self.oracle, self.signature = problem, problem.oracle, problem.signature
        self.xp: Any = np
        if not problem.target.simulated:
            self.xp = runtime.load_cupy()
            self.xp.cuda.Device(device).use()
            if (name := runtime.resolve_target("cuda").name) != problem.target.name:
                reason = f"the search is for the {problem.target.name}, and their times cannot be compared"
                raise SetupError("measure on", f"the {name}", reason, "tune for each model of GPU apart")
        self.refused: set[str] = set()  # the kinds of input that the program does not accept
        self._best_ms = math.inf  # fresher than the search's figure, since trials are sent in advance
        self._allowed = _UNLIMITED

    def check_and_time(
        self,
        kernel: Kernel,
        best_ms: float | None,
        allowed: TimeAllowed = _UNLIMITED,
        trusted: Kernel | None = None,
    ) -> Outcome:
        """Check a kernel, and time it on a GPU.

        `best_ms` is the best recorded time, and `trusted` the first kernel that passed, in any process.
        """
        self._allowed = allowed
        if trusted:
            self._trust(trusted)
        try:
            outcome = self._run_trial(kernel, best_ms or math.inf, allowed)
        except WrongResult as wrong:
            outcome = Outcome(f"wrong result: {wrong}")
        return replace(outcome, refused=frozenset(self.refused))

    def retime(self, kernels: Mapping[str, Kernel]) -> dict[str, float]:
        """Time the finalists with their runs interleaved, so that a drifting clock favours none."""
        launchers, reset = self._launchers(kernels)
        timings = runtime.time_interleaved(
            launchers, min_runs=RETIMING_RUNS, precision=RETIMING_PRECISION, reset=reset
        )
        return {name: timing.time_ms for name, timing in timings.items()}

    def _trust(self, kernel: Kernel) -> None:  # noqa: B027
        """Keep this kernel's results to compare others with, if the runner needs any."""

    def _run_to_its_end(self, launch: Callable[[], None]) -> None:
        """Launch on the GPU and wait. Only the end of this process stops a kernel that hangs."""
        launch()
        gpu, seconds = self.xp.cuda.Device(), self._allowed.launch_s

        def synchronize() -> None:
            with gpu:  # each thread has its own current GPU
                self.xp.cuda.runtime.deviceSynchronize()

        ended = BackgroundCall(synchronize)
        if not wait([ended], seconds if seconds < math.inf else None).done:
            reason = f"never finishes: it was still running on the GPU after {seconds:g} s, and was ended"
            raise KernelError("run", self.signature.name, reason, "pass a longer trial_timeout if it is slow")
        ended.result()

    def _time(self, kernel: Kernel) -> Outcome:
        bound = self._best_ms * SLOW_FACTOR if self._best_ms < math.inf else None
        launchers, reset = self._launchers({"": kernel})
        timing = runtime.time_call(launchers[""], bound_ms=bound, budget_ms=TRIAL_BUDGET_MS, reset=reset)
        remarks = f"{timing.runs} runs, spread {timing.spread:.1%}" + ", stopped early" * timing.stopped_early
        return Outcome(time_ms=timing.time_ms, remarks=remarks)

    @abstractmethod
    def _run_trial(self, kernel: Any, best_ms: float, allowed: TimeAllowed) -> Outcome:
        """The trial's outcome. It may raise WrongResult or a wb.Error instead."""

    def _launchers(self, kernels: Mapping[str, Any]) -> Launchers:
        """A function that launches each kernel, and one that undoes a launch before the next is timed."""
        raise NotImplementedError  # a runner that only simulates has none


class BenchmarkRunner(TrialRunner):
    """Runs kernels that return their outputs, on one problem's test inputs.

    It keeps as many test inputs on the device as fit, and generates the others again for each kernel.
    """

    def __init__(self, problem: Problem, device: int = 0) -> None:
        super().__init__(problem, device)
        # The rest of a GPU's memory is for copies and workspaces.
        room = HOST_BYTES if problem.target.simulated else self.xp.cuda.runtime.memGetInfo()[0] // 3
        kept = max(room // max(problem.nbytes, 1), 1)
        self.test_inputs: list[TestInput] = []
        self._unkept = kinds_for(problem)
        self._in_sampled_blocks = {kind for kind in self._unkept if samples_blocks(problem, kind)}
        while self._unkept and len(self.test_inputs) < kept:
            self.test_inputs += filter(None, [self._load(self._unkept.pop(0))])
        self._is_sampled = sample_size(problem) is not None
        self._trusted: dict[str, _Run] = {}  # the runs of the first kernel that passed, by test input

    def _load(self, kind: str) -> TestInput | None:
        """Generate a test input and copy its arrays to the device, unless the program refuses it."""
        if (test_input := make_test_input(self.problem, kind)) is None:
            self.refused.add(kind)
            return None
        args = [
            self._on_device(param.name, arg) if param in self.signature.inputs else arg
            for param, arg in zip(self.signature.params, test_input.args)
        ]
        return replace(test_input, args=args)

    def _on_device(self, name: str, array: Any) -> Any:
        """An input in the problem's layout. It crosses as bytes: not every CuPy takes the host's bfloat16."""
        return self._laid_out(name, self.xp.asarray(self._stored_bytes(name, array)).view(array.dtype))

    def _stored_bytes(self, name: str, array: Any) -> Any:
        return as_bytes(as_stored(array, self.problem.orders.get(name, ())))

    def _laid_out(self, name: str, memory: Any) -> Any:
        """A view of contiguous memory with the shape and the layout of one of the problem's arrays."""
        order = self.problem.orders.get(name, ())
        return from_stored(memory.reshape(stored_shape(self.problem.arrays[name].shape, order)), order)

    def _trust(self, kernel: Kernel) -> None:
        """A new worker, as after a hang, would otherwise judge its first kernel by the sample alone."""
        if self._is_sampled and not self._trusted:
            with suppress(WrongResult):  # which would not be the fault of the kernel on trial
                self._trusted = dict(self._check(kernel, self.test_inputs, {}, keep=True))

    @sim.sharing_checks()
    def _run_trial(self, kernel: Kernel, best_ms: float, allowed: TimeAllowed) -> Outcome:
        samples: dict[Any, sim.BlockSample] = {}
        runs = dict(self._check(kernel, self.test_inputs, samples, keep=not self._trusted))
        outcome, self._best_ms = Outcome(), min(self._best_ms, best_ms)
        if not self.problem.target.simulated and self.test_inputs:
            outcome = self._time(kernel)
        # Generating an input takes far longer than running on it, so a kernel that cannot win skips that.
        # Use the search's best time here: this runner's best may be from a trial that was never recorded.
        if self._unkept and (outcome.time_ms or 0) > SLOW_FACTOR * best_ms:
            outcome = replace(outcome, is_partly_checked=True)
        else:
            runs.update(self._check(kernel, filter(None, map(self._load, self._unkept)), samples))
        try:
            require_enough_judged(self.oracle, {name: run.comparison for name, run in runs.items()})
        except KernelError as error:
            return Outcome(f"{UNCHECKED}: {error.reason}; {error.fix}")
        self._trusted = self._trusted or {name: run for name, run in runs.items() if run.outputs}
        self._best_ms = min(self._best_ms, outcome.time_ms or math.inf)
        return outcome

    def _launchers(self, kernels: Mapping[str, Kernel]) -> Launchers:
        args, out, _ = self._guarded_copies(self.test_inputs[0])
        out = self.problem.out_for(args, out)
        return {name: kernel.prepare(*args, out=out) for name, kernel in kernels.items()}, lambda: None

    def _guarded_copies(
        self, test_input: TestInput
    ) -> tuple[list[Any], tuple[Any, ...], dict[str, GuardedArray]]:
        """Copy the inputs, and poison the outputs, between guard zones. Gives `args`, `out`, all by name."""
        guarded = {
            name: GuardedArray(self.xp, spec.shape, spec.dtype.numpy, name in self.problem.misaligned)
            for name, spec in self.problem.arrays.items()
        }
        args = list(test_input.args)
        for index, param in enumerate(self.signature.params):
            if param.name in guarded:
                guarded[param.name].bytes[...] = self._stored_bytes(param.name, args[index])
                args[index] = self._laid_out(param.name, guarded[param.name].array)
        return args, tuple([guarded[output.name].array for output in self.signature.outputs]), guarded

    def _check(
        self, kernel: Kernel, test_inputs: Iterable[TestInput], samples: dict[Any, Any], keep: bool = False
    ) -> Iterator[tuple[str, _Run]]:
        """Run a kernel on each test input, or raise WrongResult. `keep` holds on to the outputs."""
        for test_input in test_inputs:
            name, args = test_input.name, test_input.args
            try:
                if name in self._in_sampled_blocks and kernel.fingerprint == self.oracle.fingerprint:
                    simulation = kernel.checked_run(bind(self.signature, args), samples)
                    run = _Run(self.oracle.compare(simulation), [])
                else:
                    run = self._run_between_guards(kernel, test_input, keep)
            except sim.Fault as error:
                # A sample of the reference can miss the rare generated index that is out of range.
                if name == OWN_INPUTS or not self.oracle.blames_inputs(error, args):
                    raise
                self.refused.add(name)
                continue
            if run.comparison.mismatch:
                raise WrongResult(f"{run.comparison.mismatch} (on {name})")
            yield name, run

    def _run_between_guards(self, kernel: Kernel, test_input: TestInput, keep: bool) -> _Run:
        """Run the whole kernel, check the guard zones and inputs for stray writes, and compare results."""
        args, out, guarded = self._guarded_copies(test_input)
        results = {result.name: guarded[result.name] for result in self.signature.results}

        def allocate(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
            workspace = guarded[f"workspace {len(guarded)}"] = GuardedArray(self.xp, shape, dtype)
            return workspace.array

        if self.problem.target.simulated:
            kernel.simulate(*args, out=out)
        else:
            self._run_to_its_end(kernel.prepare(*args, out=out, allocate=allocate))
        for name, array in guarded.items():
            if array.is_breached:
                raise WrongResult(f"it wrote outside {name} (on {test_input.name})")
        for param, original in zip(self.signature.params, test_input.args):
            is_input = param.name in guarded.keys() - results
            if is_input and not guarded[param.name].holds(self._stored_bytes(param.name, original)):
                raise WrongResult(f"it changed its input {param.name} (on {test_input.name})")
        outputs = list(results.values())
        return _Run(self._compare(test_input, outputs), [output.bytes for output in outputs if keep])

    def _compare(self, test_input: TestInput, outputs: list[GuardedArray]) -> Comparison:
        """Compare with the reference. If that is only a sample, also check the `_suspects`."""
        trusted = self._trusted.get(test_input.name)
        if trusted and all(output.holds(other) for output, other in zip(outputs, trusted.outputs)):
            return trusted.comparison
        arrays = [output.array for output in outputs]
        comparison = test_input.expected.compare(arrays)
        if not comparison.mismatch and self._is_sampled and (suspects := self._suspects(test_input, outputs)):
            expected = self.oracle.expect(test_input.args, at=suspects)
            return replace(comparison, mismatch=expected.compare(arrays).mismatch)
        return comparison

    def _suspects(self, test_input: TestInput, outputs: list[GuardedArray]) -> dict[str, list[Any]]:
        """Per output, the first unwritten element and the one furthest from the first passing kernel's."""
        suspects, trusted = {}, self._trusted.get(test_input.name)
        for number, (output, expected) in enumerate(zip(outputs, test_input.expected.outputs)):
            positions = [first] if (first := output.first_poisoned()) is not None else []
            if trusted and output.array.size:
                position, gap = output.furthest_from(self.xp, trusted.outputs[number])
                errors = expected.tensor.errors
                if not gap < (0 if errors is None else np.median(errors)):
                    positions.append(position)
            if positions and expected.shape:
                suspects[expected.name] = list(map(np.unique, np.unravel_index(positions, expected.shape)))
        return suspects
