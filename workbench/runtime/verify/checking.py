"""`kernel.check`: simulating a kernel on the user's arrays or on test inputs, and reporting the outcome."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from workbench import ir, sim
from workbench.errors import Error, KernelError
from workbench.frontend import Spec
from workbench.runtime.binding import bind
from workbench.runtime.launcher.arguments import Arguments
from workbench.runtime.verify import coverage
from workbench.runtime.verify.comparison import Comparison
from workbench.runtime.verify.inputs import OWN_INPUTS
from workbench.runtime.verify.oracles import READ_PASSES, Oracle, SimulatedRun
from workbench.wording import listed

MAX_REPEATED_WORK = 2**19  # loop iterations; above it, only the first kind of test input runs in every block
Simulate = Callable[[Arguments, dict[Any, Any] | None], SimulatedRun]  # as Kernel.checked_run


def check(simulate: Simulate, call: Arguments, oracle: Oracle) -> sim.Report:
    """Check a call. Test inputs fill its specs, and are also tried if the given arrays prove too little."""
    given = list(call.given)
    if not oracle.has_reference:
        generator = oracle.test_inputs()
        generated = generator.arguments(next(iter(generator.kinds)), given)
        report = simulate(bind(call.signature, generated), None).report
        assert report
        return replace(
            report, comparison="Its results were not compared: pass a NumPy function as `against`."
        )
    results = _CheckResults(simulate, oracle)
    if not any(isinstance(arg, Spec) for arg in given):
        run = simulate(call, None)
        results.add(OWN_INPUTS, run, own := oracle.compare(run))
        coverage.require_bounded(oracle, own)
        if own.judged_share < coverage.ENOUGH or not all(own.shares("nonzero").values()):
            for position, param in enumerate(call.signature.params):
                if param in call.signature.inputs and (dtype := ir.as_dtype(param.dtype)).is_float:
                    given[position] = Spec(tuple(call.values[param.name].shape), dtype)
    if any(isinstance(arg, Spec) for arg in given):
        results.add_test_inputs(given)
    if oracle.against is not None:
        coverage.require_same_nans(oracle, results.comparisons)
    coverage.require_enough_judged(oracle, results.comparisons)
    return results.report()


class _CheckResults:
    """Runs the simulations of one `check`, keeps their comparisons, and raises at the first mismatch."""

    def __init__(self, simulate: Simulate, oracle: Oracle) -> None:
        self.simulate, self.oracle = simulate, oracle
        self.comparisons: dict[str, Comparison] = {}
        self.first_report: sim.Report | None = None
        self.is_sampled = False

    def add(self, kind: str, run: SimulatedRun, comparison: Comparison) -> None:
        if comparison.mismatch:
            fix = "compare the program with your function" if self.oracle.against else READ_PASSES
            inputs = "" if kind == OWN_INPUTS else f" (on {kind})"
            raise KernelError("verify", self.oracle.signature.name, comparison.mismatch + inputs, fix)
        self.comparisons[kind], self.first_report = comparison, self.first_report or run.report
        self.is_sampled |= run.report is None

    def add_test_inputs(self, given: Sequence[Any]) -> None:
        """Run each kind of test input, but skip those that the program or the user's function refuses."""
        generator = self.oracle.test_inputs()
        is_large, samples = self.oracle.work > MAX_REPEATED_WORK, dict[Any, sim.BlockSample]()
        refusals: list[Exception] = []
        for kind in generator.kinds:
            call = bind(self.oracle.signature, generator.arguments(kind, given))
            try:
                run = self.simulate(call, samples if is_large and self.first_report else None)
            except sim.Fault as fault:
                if not self.oracle.blames_inputs(fault, call.given):
                    raise
                refusals.append(fault)
                continue
            try:
                comparison = self.oracle.compare(run, lenient=True)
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
    return comparison.judged_share >= coverage.ENOUGH, comparison.count("finite") > comparison.count("nan")
