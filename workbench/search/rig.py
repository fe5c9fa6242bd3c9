"""Checking and timing candidates. This runs in the worker, where a bad kernel can do no harm."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from workbench.errors import SetupError
from workbench.runtime import Kernel, expect, load_cupy, resolve_target, time_call, time_interleaved
from workbench.runtime.signature import shape_of
from workbench.search.guards import Guarded, as_bytes
from workbench.search.probes import Probe, probes_for, recipes, sample_size
from workbench.search.problems import Problem, elements_of
from workbench.search.trials import Outcome

HOPELESS = 1.5  # times the best so far: two runs that slow end a candidate's timing
TRIAL_BUDGET_MS = 50
FINAL_RUNS = 20


def describe_checks(problem: Problem) -> str:
    *others, last = recipes(problem)
    inputs = f"{', '.join(others)} and {last}" if others else last
    if (sample := sample_size(problem)) is None:
        return f"against the reference in every element, on {inputs}"
    total = elements_of(problem.graph.outputs)
    return (
        f"on {inputs}: against the reference in about {sample:,} of {total:,} elements, ends and tile edges "
        "among them, and in all against the first kernel that passed"
    )


class Rig:
    """One problem's probes, ready on the device."""

    def __init__(self, problem: Problem, device: int = 0) -> None:
        self.problem, self.graph = problem, problem.graph
        self.xp: Any = np
        if not problem.target.simulated:
            self.xp = load_cupy()
            self.xp.cuda.Device(device).use()
            if (name := resolve_target("cuda").name) != problem.target.name:
                reason = f"the search is for the {problem.target.name}, and their times cannot be compared"
                raise SetupError("measure on", f"the {name}", reason, "tune for each model of GPU apart")
        self.probes = list(probes_for(problem))
        self._is_sampled = sample_size(problem) is not None
        self._originals = {
            probe.name: {
                param.name: self.xp.asarray(as_bytes(arg))
                for param, arg in zip(self.graph.params, probe.args)
                if param in self.graph.inputs
            }
            for probe in self.probes
        }
        self._best_ms = math.inf  # the search's own figure is older: trials are sent ahead of their turn
        self._trusted: dict[str, list[Any]] = {}  # by probe: the outputs of the first kernel that passed all

    def judge(self, kernel: Kernel, best_ms: float | None) -> Outcome:
        """Check a kernel on every probe, and time it if this is a GPU."""
        passed = {}
        for probe in self.probes:
            fault, outputs = self._check(kernel, probe)
            if fault:
                return Outcome(f"wrong result: {fault} (on {probe.name})")
            if not self._trusted:
                passed[probe.name] = [output.bytes for output in outputs]
        self._trusted = self._trusted or passed
        if self.problem.target.simulated:
            return Outcome()
        self._best_ms = min(self._best_ms, best_ms or math.inf)
        bound = self._best_ms * HOPELESS if self._best_ms < math.inf else None
        timing = time_call(self._launchers({"": kernel})[""], bound_ms=bound, budget_ms=TRIAL_BUDGET_MS)
        self._best_ms = min(self._best_ms, timing.time_ms)
        remarks = f"{timing.runs} runs, spread {timing.spread:.1%}" + ", stopped early" * timing.stopped_early
        return Outcome(time_ms=timing.time_ms, remarks=remarks)

    def final(self, kernels: Mapping[str, Kernel]) -> dict[str, float]:
        """Time the finalists in turns, so that a drifting clock favours none."""
        timings = time_interleaved(self._launchers(kernels), min_runs=FINAL_RUNS, precision=0.002)
        return {name: timing.time_ms for name, timing in timings.items()}

    def _launchers(self, kernels: Mapping[str, Kernel]) -> dict[str, Callable[[], None]]:
        args, _, outputs = self._place(self.probes[0])
        out = tuple([output.array for output in outputs])
        return {name: kernel.prepare(*args, out=out) for name, kernel in kernels.items()}

    def _place(self, probe: Probe) -> tuple[list[Any], dict[str, Guarded], list[Guarded]]:
        """A probe's arguments with fresh copies of its arrays, those by name, and poisoned outputs."""
        inputs = {
            each.name: Guarded(self.xp, shape_of(each, {}), each.dtype.numpy) for each in self.graph.inputs
        }
        for name, copy in inputs.items():
            copy.bytes[...] = self._originals[probe.name][name]
        args = [
            inputs[param.name].array if param.name in inputs else arg
            for param, arg in zip(self.graph.params, probe.args)
        ]
        return (
            args,
            inputs,
            [Guarded(self.xp, shape_of(each, {}), each.dtype.numpy) for each in self.graph.outputs],
        )

    def _check(self, kernel: Kernel, probe: Probe) -> tuple[str, list[Guarded]]:
        """What is wrong with a kernel's work on one probe, if anything, and its outputs."""
        args, inputs, outputs = self._place(probe)
        guarded = inputs | {buffer.name: output for buffer, output in zip(self.graph.outputs, outputs)}

        def allocate(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
            workspace = guarded[f"workspace {len(guarded)}"] = Guarded(self.xp, shape, dtype)
            return workspace.array

        out = tuple([output.array for output in outputs])
        if self.problem.target.simulated:
            kernel.simulate(*args, out=out)
        else:
            kernel.prepare(*args, out=out, allocate=allocate)()
        faults = [f"it wrote outside {name}" for name, array in guarded.items() if array.is_breached]
        originals = self._originals[probe.name]
        faults += [
            f"it changed its input {name}" for name in inputs if not inputs[name].holds(originals[name])
        ]
        return faults[0] if faults else self._compare(probe, outputs), outputs

    def _compare(self, probe: Probe, outputs: list[Guarded]) -> str:
        trusted = self._trusted.get(probe.name)
        if trusted and all(output.holds(other) for output, other in zip(outputs, trusted)):
            return ""
        arrays = [output.array for output in outputs]
        comparison = probe.expected.compare(arrays)
        if comparison.ok and self._is_sampled and (suspects := self._suspects(probe, outputs)):
            comparison = expect(self.graph, probe.args, at=suspects).compare(arrays)
        return "" if comparison.ok else comparison.message

    def _suspects(self, probe: Probe, outputs: list[Guarded]) -> dict[str, list[Any]]:
        """Indices for the reference to decide on: elements unwritten, or far from the trusted ones."""
        suspects = {}
        for number, (output, expected) in enumerate(zip(outputs, probe.expected.outputs)):
            positions = [first] if (first := output.first_poisoned()) is not None else []
            if self._trusted and output.array.size:
                position, gap = output.furthest_from(self.xp, self._trusted[probe.name][number])
                errors = expected.table.errors
                if not gap < (0 if errors is None else np.median(errors)):
                    positions.append(position)
            if positions and expected.shape:
                suspects[expected.name] = list(map(np.unique, np.unravel_index(positions, expected.shape)))
        return suspects
