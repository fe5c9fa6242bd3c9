"""The entry point of the cost model: profiles a kernel's IR from its sizes, with a verdict and advice."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Protocol

from workbench.cost_model import summary
from workbench.cost_model.diagnosis import Diagnosis
from workbench.cost_model.figures import KernelFigures, LaunchFigures
from workbench.cost_model.launch_profile import LaunchProfile, workload_of
from workbench.cost_model.limit import least_work
from workbench.cost_model.registers import estimate_registers
from workbench.cost_model.workload import UsefulWork
from workbench.cuda import Source
from workbench.display import Displayed
from workbench.frontend.graph import Graph
from workbench.ir import Function
from workbench.sim.launch import Functions, prepare
from workbench.sim.listing import Listing
from workbench.sim.profiler.computed_bounds import with_computed_bounds
from workbench.sim.profiler.reuse import sample_of
from workbench.targets import H100, Target

PerLaunch = int | Sequence[int] | None


@dataclass(frozen=True)
class Advice:
    """A suggested change to a schedule or to CUDA, or just a remark if no change is known to help."""

    words: str
    steps: str = ""  # how to change the schedule's text, an instruction to a line
    schedule: Any = None  # with those changes made
    predicted_ms: float | None = None  # after following the advice; None if there is nothing to follow
    # The rest is for hand-written kernels.
    kind: str = ""  # of the change, such as "pad"
    line: int | None = None  # None if the change is to the launch or to the whole kernel
    is_bound: bool = False  # whether `predicted_ms` leaves out what the change itself costs

    def __str__(self) -> str:
        return f"{self.words}\n{self.steps}".rstrip()


class AdviceSource(Protocol):
    """What a profile needs from an adviser of `workbench.advice`, which is a layer up."""

    @property
    def tensors(self) -> frozenset[str]: ...

    def aligned(self) -> Profile | None: ...

    def improve(self, profile: Profile, cancelled: Callable[[], bool]) -> Advice | None: ...


class Profile(KernelFigures, Displayed):
    """A kernel's figures, with its CUDA, the verdict on its bottleneck, and advice."""

    launches: tuple[Any, ...]  # each a LaunchProfile, or for a hand-written kernel a PtxLaunchProfile

    def __init__(
        self,
        target: Target,
        launches: Sequence[LaunchFigures],
        source: Callable[[], Source],
        with_registers: Callable[..., Profile],
        registers_estimated: bool,
        measured_ms: float | None,
        graph: Graph | None,
        adviser: AdviceSource | None,
    ) -> None:
        """`source` and `with_registers` do the work of the members with those names, when it is asked for."""
        super().__init__(target, launches, measured_ms)
        self._source, self._with_registers, self._graph, self._adviser = (
            source,
            with_registers,
            graph,
            adviser,
        )
        self.registers_estimated = registers_estimated
        self.tensors = adviser.tensors if adviser else frozenset()
        self._advice: Advice | None = None
        # A kernel fills these in for a call: the orders of the inputs that it does not read row by row, the
        # inputs that are copied before it can read them, and sentences on both.
        self.layouts: Mapping[str, tuple[int, ...]] = {}
        self.copied: tuple[str, ...] = ()
        self.input_notes: tuple[str, ...] = ()

    @property
    def source(self) -> Source:
        """The CUDA that the line numbers refer to."""
        return self._source()

    @cached_property
    def formulas(self) -> dict[str, Any]:
        """SymPy formulas for "flops", "bytes" and "intensity", in the kernel's symbolic sizes."""
        import sympy

        from workbench.cost_model.formulas import formulas_of

        if self._graph is not None:
            return formulas_of(self._graph)
        flops, moved = sympy.Integer(self.flops), sympy.Integer(self.bytes)
        return {"flops": flops, "bytes": moved, "intensity": flops / max(moved, 1)}

    @cached_property
    def notes(self) -> tuple[str, ...]:
        return (*self.input_notes, *summary.notes(self))

    @cached_property
    def least_work(self) -> UsefulWork:
        samples = [launch.sample for launch in self.launches]
        return least_work(self._graph, samples) if self._graph and samples else self.counted_work

    @cached_property
    def aligned(self) -> Profile | None:
        return self._adviser.aligned() if self._adviser and self.misaligned else None

    @cached_property
    def diagnosis(self) -> Diagnosis:
        return Diagnosis(self)

    @property
    def verdict(self) -> str:
        """A sentence that names the bottleneck and its cause."""
        return self.diagnosis.verdict if self.launches else "Nothing is launched."

    def with_registers(self, registers: int, spill_bytes: int) -> Profile:
        """The same prediction, made with the compiler's figures in place of the estimates."""
        return self._with_registers(registers=registers, spill_bytes=spill_bytes) if self.launches else self

    def advise(self, cancelled: Callable[[], bool] = lambda: False) -> Advice:
        """Look for a change that gains, which takes a moment. It stops early once `cancelled()` is true."""
        if not self.launches:
            return Advice("There is nothing to speed up.")
        if self._advice is not None:
            return self._advice
        change = self._adviser.improve(self, cancelled) if self._adviser else None
        advice = change or Advice(self.diagnosis.distance_from_limit(searched=self._adviser is not None))
        if not cancelled():
            self._advice = advice
        return advice

    @property
    def advice(self) -> str:
        """A change that lowers the predicted time, with its steps, or else how far the limit is."""
        return str(self.advise())

    @property
    def suggestion(self) -> Any:
        """The Schedule that follows the advice, or None if the advice changes no step."""
        return self.advise().schedule

    def __repr__(self) -> str:
        return summary.text(self, self.notes, self.verdict, self.advice)


def profile(
    functions: Functions,
    values: Mapping[str, Any] | None = None,
    *,
    registers: PerLaunch = None,
    spill_bytes: PerLaunch = None,
    measured_ms: float | None = None,
    graph: Graph | None = None,
    adviser: AdviceSource | None = None,
    listed: Sequence[Function] = (),
) -> Profile:
    """Count a kernel's launches and predict their time.

    `values` needs only symbolic sizes. Arrays in it are read only where addresses or branches depend on them.
    `registers` and `spill_bytes` are the compiler's, and are estimated if left out.
    `graph` is the traced program, which gives the formulas and the limit. `adviser` edits its schedule.
    `listed` are all the functions in the kernel's CUDA, which lines are counted in, if not all of them run.
    """
    values = values or {}
    launches = prepare(functions, values)
    running = tuple([launch.function for launch in launches])
    listing, values = Listing(listed or running), with_computed_bounds(launches, values)

    def of_launch(given: PerLaunch, index: int, figure: int) -> int | None:
        if isinstance(given, Sequence):
            return given[index]
        if given is None or len(launches) == 1:
            return given
        # One number for several launches is the worst one's, so the others keep their estimates.
        estimates = [estimate_registers(launch) for launch in launches]
        return given if estimates[index] == max(estimates) else min(given, estimates[index][figure])

    profiles = []
    for index, launch in enumerate(launches):
        if not launch.is_empty:
            used, spilled = of_launch(registers, index, 0), of_launch(spill_bytes, index, 1)
            usage = estimate_registers(launch) if used is None else (used, spilled or 0)
            sample, conditions = sample_of(launch, values), (index > 0, *usage)
            if conditions not in sample.cache:
                sample.cache[conditions] = workload_of(sample, *conditions)
            profiles.append(LaunchProfile(index, sample, sample.cache[conditions], listing))

    # These are no closures, so that a profile can be pickled.
    source = partial(getattr, listing, "source")
    again = partial(profile, running, values, graph=graph, adviser=adviser, listed=listed)
    target = listing.functions[0].target if listing.functions else H100
    return Profile(target, profiles, source, again, registers is None, measured_ms, graph, adviser)


def predict(functions: Functions, values: Mapping[str, Any] | None = None) -> float:
    """The predicted time in milliseconds."""
    return profile(functions, values).predicted_ms
