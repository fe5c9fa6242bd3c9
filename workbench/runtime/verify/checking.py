"""`kernel.check`: simulating a kernel on the user's arrays or on test inputs, and reporting the outcome."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from workbench import sim
from workbench.errors import Error, KernelError
from workbench.frontend import Spec
from workbench.runtime.extents import work_of
from workbench.runtime.signature import Call, bind
from workbench.runtime.variants import Variants
from workbench.runtime.verify.comparison import Comparison
from workbench.runtime.verify.coverage import (
    ENOUGH,
    require_bounded,
    require_enough_judged,
    require_same_nans,
)
from workbench.runtime.verify.inputs import OWN_INPUTS, InputGenerator
from workbench.runtime.verify.simulated_run import READ_PASSES, Against, SimulatedRun, is_caused_by_inputs
from workbench.wording import listed

MAX_REPEATED_WORK = 2**19  # loop iterations; above it, only the first kind of test input runs in every block


def check(variants: Variants, call: Call, against: Against | None) -> sim.Report:
    """Check a call. Test inputs replace specs, and arrays on which too few elements can be judged."""
    results = _CheckResults(variants, call, against)
    given = list(call.given)
    if not any(isinstance(arg, Spec) for arg in given):
        own = results.add_own_inputs(call)
        require_bounded(call.graph, own)
        if own.judged_share < ENOUGH or not all(own.shares("nonzero").values()):
            for position, param in enumerate(call.graph.params):
                if param in call.graph.inputs and param.dtype.is_float:
                    given[position] = Spec(tuple(call.values[param.name].shape), param.dtype)
    if any(isinstance(arg, Spec) for arg in given):
        results.add_test_inputs(given)
    if against is not None:
        require_same_nans(call.graph, results.comparisons)
    require_enough_judged(call.graph, results.comparisons)
    _ = variants.aligned.source  # it raises for a kernel that can be simulated, but has no CUDA form
    return results.report()


class _CheckResults:
    """Runs the simulations of one `check`, keeps their comparisons, and raises at the first mismatch."""

    def __init__(self, variants: Variants, call: Call, against: Against | None) -> None:
        self.variants, self.graph, self.sizes, self.against = variants, call.graph, call.sizes, against
        self.comparisons: dict[str, Comparison] = {}
        self.first_report: sim.Report | None = None
        self.is_sampled = False

    def add(self, kind: str, run: SimulatedRun, comparison: Comparison) -> None:
        if comparison.mismatch:
            fix = "compare the program with your function" if self.against else READ_PASSES
            inputs = "" if kind == OWN_INPUTS else f" (on {kind})"
            raise KernelError("verify", self.graph.name, comparison.mismatch + inputs, fix)
        self.comparisons[kind], self.first_report = comparison, self.first_report or run.report
        self.is_sampled |= run.report is None

    def add_own_inputs(self, call: Call) -> Comparison:
        run = SimulatedRun(self.variants, call)
        self.add(OWN_INPUTS, run, comparison := run.compare(self.against))
        return comparison

    def add_test_inputs(self, given: Sequence[Any]) -> None:
        """Run each kind of test input, but skip those that the program or the user's function refuses."""
        generator = InputGenerator(self.graph, self.sizes, ordinary=self.against is not None)
        is_large, samples = work_of(self.graph, self.sizes) > MAX_REPEATED_WORK, dict[Any, sim.BlockSample]()
        refusals: list[Exception] = []
        for kind in generator.kinds:
            call = bind(self.graph, generator.arguments(kind, given))
            try:
                run = SimulatedRun(self.variants, call, samples if is_large and self.first_report else None)
            except sim.Fault as fault:
                if not is_caused_by_inputs(fault, self.graph, call.given):
                    raise
                refusals.append(fault)
                continue
            try:
                comparison = run.compare(self.against, lenient=True)
            except Exception as error:
                if isinstance(error, Error | MemoryError):
                    raise
                refusals.append(error)
            else:
                self.add(kind, run, comparison)
        if not self.comparisons:
            raise refusals[0]

    def report(self) -> sim.Report:
        """The first simulation's report, with a sentence that sums up all the comparisons."""
        assert self.first_report
        own = self.comparisons.get(OWN_INPUTS)
        kinds = [kind for kind in self.comparisons if kind != OWN_INPUTS]
        if own is not None:
            text = own.message + ("" if own.judged_share >= 0.5 else " on your inputs")
        else:
            best = max(kinds, key=lambda kind: _strength(self.comparisons[kind]))
            text, kinds = f"{self.comparisons[best].message}, on {best}", [k for k in kinds if k != best]
        if kinds:
            text += f"; {'sampled blocks pass' if self.is_sampled else 'it passes'} on {listed(kinds)}"
        return replace(self.first_report, comparison=text)


def _strength(comparison: Comparison) -> tuple[bool, bool]:
    """A key that ranks comparisons by how much they show. The report quotes the strongest."""
    return comparison.judged_share >= ENOUGH, comparison.count("finite") > comparison.count("nan")
