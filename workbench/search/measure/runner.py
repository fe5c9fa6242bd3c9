"""Checking and timing candidates. This runs in the worker, where a bad kernel can do no harm."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from workbench import sim
from workbench.errors import KernelError, SetupError
from workbench.runtime import (
    Comparison,
    Kernel,
    expect,
    load_cupy,
    resolve_target,
    time_call,
    time_interleaved,
)
from workbench.runtime.extents import bytes_of, elements_of
from workbench.runtime.signature import bind, shape_of
from workbench.runtime.verify.coverage import require_enough_judged
from workbench.runtime.verify.guard_zones import GuardedArray, as_bytes
from workbench.runtime.verify.inputs import OWN_INPUTS
from workbench.runtime.verify.simulated_run import SimulatedRun, is_caused_by_inputs
from workbench.search.measure.inputs import TestInput, kinds_for, make_test_input, sample_size, samples_blocks
from workbench.search.problems import Problem
from workbench.search.trials import UNCHECKED, Outcome
from workbench.wording import listed

HOPELESS = 1.5  # times the best so far: two runs that slow end a candidate's timing
TRIAL_BUDGET_MS = 50
FINAL_RUNS = 20
HOST_BYTES = 2**30  # for the test_inputs that the simulator keeps

Refusals = Mapping[str, frozenset[str]]  # the kinds of input that the program refused, by the problem's token


def kinds_run(problem: Problem, refusals: Refusals) -> list[str]:
    return [kind for kind in kinds_for(problem) if kind not in refusals.get(problem.token, ())]


def describe_checks(problem: Problem, refusals: Refusals) -> str:
    """Empty if the program refuses every kind of input."""
    if not (kinds := kinds_run(problem, refusals)):
        return ""
    sampled = [kind for kind in kinds if samples_blocks(problem, kind)]
    if (sample := sample_size(problem)) is not None:
        total = elements_of(problem.graph.outputs)
        return (
            f"on {listed(kinds)}: against the reference in about {sample:,} of {total:,} elements, ends and "
            "tile edges among them, and in all against the first kernel that passed"
        )
    whole = [kind for kind in kinds if kind not in sampled]
    parts = [
        f"in {where}, on {listed(on)}"
        for where, on in (("every element", whole), ("sampled blocks", sampled))
        if on
    ]
    return f"against the reference {'; and '.join(parts)}"


@dataclass
class _Passed:
    """What the first kernel that passed every check gave on one test_input."""

    outputs: list[Any]
    comparison: Comparison


class BenchmarkRunner:
    """Checks and times kernels on one problem's test inputs."""

    def __init__(self, problem: Problem, device: int = 0) -> None:
        self.problem, self.graph = problem, problem.graph
        self.xp: Any = np
        room = HOST_BYTES
        if not problem.target.simulated:
            self.xp = load_cupy()
            self.xp.cuda.Device(device).use()
            if (name := resolve_target("cuda").name) != problem.target.name:
                reason = f"the search is for the {problem.target.name}, and their times cannot be compared"
                raise SetupError("measure on", f"the {name}", reason, "tune for each model of GPU apart")
            room = self.xp.cuda.runtime.memGetInfo()[0] // 3
        kept = max(room // max(bytes_of([*self.graph.inputs, *self.graph.outputs]), 1), 1)
        self.test_inputs: list[TestInput] = []
        self.refused: set[str] = set()
        self._unkept = kinds_for(problem)
        self.in_sampled_blocks = {kind for kind in self._unkept if samples_blocks(problem, kind)}
        while self._unkept and len(self.test_inputs) < kept:
            self.test_inputs += filter(None, [self._load(self._unkept.pop(0))])
        self._is_sampled = sample_size(problem) is not None
        self._best_ms = math.inf  # the search's own figure is older: trials are sent ahead of their turn
        self.trusted: dict[str, _Passed] = {}  # by test_input

    def _load(self, kind: str) -> TestInput | None:
        if (test_input := make_test_input(self.problem, kind)) is None:
            self.refused.add(kind)
            return None
        # As bytes, since not every CuPy takes a bfloat16 array from the host.
        args = [
            self.xp.asarray(as_bytes(arg)).view(arg.dtype).reshape(arg.shape)
            if param in self.graph.inputs
            else arg
            for param, arg in zip(self.graph.params, test_input.args)
        ]
        return replace(test_input, args=args)

    def check_and_time(self, kernel: Kernel, best_ms: float | None) -> Outcome:
        """Check a kernel on every test_input, and time it if this is a GPU."""
        outcome = self._judge(kernel, best_ms)
        return replace(outcome, refused=frozenset(self.refused))

    @sim.sharing_checks()
    def _judge(self, kernel: Kernel, best_ms: float | None) -> Outcome:
        # The simulator takes the test_inputs, which are on the host, to be aligned.
        trial = _Checks(self, kernel.assuming(self.problem.misaligned) if self.xp is np else kernel)
        if fault := next(filter(None, map(trial.run, self.test_inputs)), ""):
            return Outcome(fault)
        outcome, self._best_ms = Outcome(), min(self._best_ms, best_ms or math.inf)
        if not self.problem.target.simulated and self.test_inputs:
            outcome = self._time(kernel)
        # Making a test input takes far longer than running on it, so a hopeless kernel is spared those.
        if (outcome.time_ms or 0) <= HOPELESS * self._best_ms:
            for test_input in filter(None, map(self._load, self._unkept)):
                if fault := trial.run(test_input, keep=False):
                    return Outcome(fault)
        try:
            require_enough_judged(self.graph, trial.comparisons)
        except KernelError as error:
            return Outcome(f"{UNCHECKED}: {error.reason}; {error.fix}")
        self.trusted = self.trusted or trial.passed
        self._best_ms = min(self._best_ms, outcome.time_ms or math.inf)
        return outcome

    def _time(self, kernel: Kernel) -> Outcome:
        bound = self._best_ms * HOPELESS if self._best_ms < math.inf else None
        timing = time_call(self._launchers({"": kernel})[""], bound_ms=bound, budget_ms=TRIAL_BUDGET_MS)
        remarks = f"{timing.runs} runs, spread {timing.spread:.1%}" + ", stopped early" * timing.stopped_early
        return Outcome(time_ms=timing.time_ms, remarks=remarks)

    def retime(self, kernels: Mapping[str, Kernel]) -> dict[str, float]:
        """Time the finalists in turns, so that a drifting clock favours none."""
        timings = time_interleaved(self._launchers(kernels), min_runs=FINAL_RUNS, precision=0.002)
        return {name: timing.time_ms for name, timing in timings.items()}

    def _launchers(self, kernels: Mapping[str, Kernel]) -> dict[str, Callable[[], None]]:
        args, _, outputs = self.place(self.test_inputs[0])
        out = tuple([output.array for output in outputs])
        return {name: kernel.prepare(*args, out=out) for name, kernel in kernels.items()}

    def place(self, test_input: TestInput) -> tuple[list[Any], dict[str, GuardedArray], list[GuardedArray]]:
        """A test_input's arguments with fresh copies of its arrays, those by name, and poisoned outputs."""
        args, inputs = list(test_input.args), {}
        for place, param in enumerate(self.graph.params):
            if param in self.graph.inputs:
                is_misaligned = param.name in self.problem.misaligned
                copy = inputs[param.name] = GuardedArray(
                    self.xp, args[place].shape, param.dtype.numpy, is_misaligned
                )
                copy.bytes[...] = as_bytes(args[place])
                args[place] = copy.array
        outputs = [GuardedArray(self.xp, shape_of(each, {}), each.dtype.numpy) for each in self.graph.outputs]
        return args, inputs, outputs

    def compare(self, test_input: TestInput, outputs: list[GuardedArray]) -> Comparison:
        trusted = self.trusted.get(test_input.name)
        if trusted and all(output.holds(other) for output, other in zip(outputs, trusted.outputs)):
            return trusted.comparison
        arrays = [output.array for output in outputs]
        comparison = test_input.expected.compare(arrays)
        if not comparison.mismatch and self._is_sampled and (suspects := self._suspects(test_input, outputs)):
            return replace(
                comparison, mismatch=expect(self.graph, test_input.args, at=suspects).compare(arrays).mismatch
            )
        return comparison

    def _suspects(self, test_input: TestInput, outputs: list[GuardedArray]) -> dict[str, list[Any]]:
        """Indices for the reference to decide on: elements unwritten, or far from the trusted ones."""
        suspects, trusted = {}, self.trusted.get(test_input.name)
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


class _Checks:
    """One kernel's runs on a runner's test_inputs."""

    def __init__(self, runner: BenchmarkRunner, kernel: Kernel) -> None:
        self.runner, self.kernel = runner, kernel
        self.comparisons: dict[str, Comparison] = {}
        self.passed: dict[str, _Passed] = {}
        self._samples: dict[Any, sim.BlockSample] = {}

    def run(self, test_input: TestInput, keep: bool = True) -> str:
        """The kernel's status if it is wrong on this test_input, and else nothing."""
        try:
            is_same = self.kernel.graph.fingerprint == self.runner.graph.fingerprint
            if is_same and test_input.name in self.runner.in_sampled_blocks:
                fault = self._in_sampled_blocks(test_input)
            else:
                fault = self._between_guards(test_input, keep)
        except sim.Fault as error:
            # A sample of the reference can miss the rare made-up index that is out of range.
            if test_input.name != OWN_INPUTS and is_caused_by_inputs(
                error, self.runner.graph, test_input.args
            ):
                self.runner.refused.add(test_input.name)
                return ""
            raise
        return f"wrong result: {fault} (on {test_input.name})" if fault else ""

    def _in_sampled_blocks(self, test_input: TestInput) -> str:
        run = SimulatedRun(self.kernel.variants, bind(self.runner.graph, test_input.args), self._samples)
        comparison = self.comparisons[test_input.name] = run.compare()
        return comparison.mismatch

    def _between_guards(self, test_input: TestInput, keep: bool) -> str:
        runner, graph = self.runner, self.runner.graph
        args, inputs, outputs = runner.place(test_input)
        guarded = inputs | {buffer.name: output for buffer, output in zip(graph.outputs, outputs)}

        def allocate(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
            workspace = guarded[f"workspace {len(guarded)}"] = GuardedArray(runner.xp, shape, dtype)
            return workspace.array

        out = tuple([output.array for output in outputs])
        if runner.problem.target.simulated:
            self.kernel.simulate(*args, out=out)
        else:
            self.kernel.prepare(*args, out=out, allocate=allocate)()
        faults = [f"it wrote outside {name}" for name, array in guarded.items() if array.is_breached]
        faults += [
            f"it changed its input {param.name}"
            for param, original in zip(graph.params, test_input.args)
            if param.name in inputs and not inputs[param.name].holds(as_bytes(original))
        ]
        if faults:
            return faults[0]
        comparison = self.comparisons[test_input.name] = runner.compare(test_input, outputs)
        if keep and not runner.trusted:
            self.passed[test_input.name] = _Passed([output.bytes for output in outputs], comparison)
        return comparison.mismatch
