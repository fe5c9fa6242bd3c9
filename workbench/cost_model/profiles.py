"""Counters and a predicted time for a kernel, from its sizes alone."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from functools import cached_property
from typing import TYPE_CHECKING, Any

from workbench.cost_model import summary, time_model
from workbench.cost_model.advice import Advice, Adviser, never, without_change
from workbench.cost_model.diagnosis import Diagnosis
from workbench.cost_model.footprints import swept_streams
from workbench.cost_model.limit import Work, least_work
from workbench.cost_model.registers import estimate_registers
from workbench.cost_model.workload import flops_of, workload_of
from workbench.display import Displayed
from workbench.frontend.graph import Graph
from workbench.ir import Buffer, If, Scope
from workbench.memory_system import SECTOR
from workbench.sim.launch import Functions, Launch, prepare
from workbench.sim.listing import Listing
from workbench.sim.profiler.sampling import SamplingProfiler
from workbench.sim.profiler.unrolling import merged_loads
from workbench.targets import H100

if TYPE_CHECKING:
    import pandas as pd

    from workbench.cuda import Source

PerLaunch = int | Sequence[int] | None


@dataclass(frozen=True)
class Access:
    """One load or store of the source, over the whole launch. A request is one warp making it once."""

    launch: int
    line: int
    code: str
    buffer: str
    scope: str
    kind: str
    bytes_per_thread: int
    requests: int
    bytes: int  # distinct within each request; for global memory, like the next two
    sectors: int
    efficiency: float
    wavefronts: int  # for shared memory, like the next
    conflicts: int
    joined: int  # how many turns of an unrolled loop the compiler is likely to make one wide access
    joined_conflicts: int  # the conflicts that are left if it does


@dataclass(frozen=True)
class Roofline:
    """In FLOPs, bytes and seconds. `attained` rests on the profile's time, which may be a prediction."""

    intensity: float
    attained: float
    peak_flops: float
    bandwidth: float

    @property
    def ridge(self) -> float:
        return self.peak_flops / self.bandwidth

    @property
    def bound(self) -> str:
        return "memory" if self.intensity < self.ridge else "compute"


class _Counters:
    """The totals of the accesses of one launch, or of several."""

    def _count(self, samples: Sequence[SamplingProfiler]) -> None:
        def total(counter: str) -> int:
            return sum(round(counts[counter]) for sample in samples for counts in sample.accesses.values())

        self.requests, self.sectors, self.wavefronts, self.bank_conflicts = map(
            total, ("requests", "sectors", "wavefronts", "conflicts")
        )
        self.global_efficiency = total("bytes") / (self.sectors * SECTOR) if self.sectors else 1.0


class LaunchProfile(_Counters):
    """The counts and the prediction for one launch."""

    def __init__(
        self,
        index: int,
        launch: Launch,
        values: Mapping[str, Any],
        registers: int | None,
        spill_bytes: int | None,
    ) -> None:
        self.index, self.name, self.grid, self.block = index, launch.function.name, launch.grid, launch.block
        self.sample = SamplingProfiler(launch, values)
        self.work = workload_of(self.sample, index > 0, registers, spill_bytes)
        self.terms = time_model.terms_ms(self.work)
        self.predicted_ms = time_model.time_ms(self.work)
        # A GPU times all of a kernel's launches together, so one launch's time is always a prediction.
        self.time_ms, self.measured = self.predicted_ms, False
        self.registers, self.spill_bytes = self.work.registers, self.work.spill_bytes
        self.shared_bytes, self.waves = self.work.shared_bytes, self.work.waves
        self.occupancy, self.occupancy_limit = self.work.occupancy.fraction, self.work.occupancy.limit
        self.bottleneck = max(self.terms, key=self.terms.__getitem__)
        self._count([self.sample])

    @property
    def flops(self) -> int:
        return round(sum(self.flops_by_type.values()))

    @cached_property
    def flops_by_type(self) -> Mapping[str, float]:
        return flops_of(self.sample)

    @cached_property
    def bytes(self) -> float:
        """The least that must cross the memory bus: each element that is read or written, once."""
        asked: dict[tuple[Buffer, bool], float] = defaultdict(float)
        for (_, touch), counts in self.sample.accesses.items():
            asked[touch.element.buffer, touch.writes] += counts["bytes"]
        # A sample can miss the few iterations in which a guarded access happens.
        for stream in () if self.sample.exact else swept_streams(self.sample.launch):
            key = stream.buffer, stream.writes
            asked[key] = max(asked[key], stream.footprint(stream.launch.blocks, stream.buffer.dtype.itemsize))
        size = self.sample.launch.size
        return sum(min(moved, size(buffer) * buffer.dtype.itemsize) for (buffer, _), moved in asked.items())

    def __repr__(self) -> str:
        return (
            f"launch {self.index}: grid {self.grid}, block {self.block}, {self.predicted_ms:.3g} ms predicted"
        )


class Profile(_Counters, Displayed):
    """With several launches, times and counts are totals, and registers and occupancy the worst."""

    def __init__(
        self,
        listing: Listing,
        launches: Sequence[LaunchProfile],
        registers_estimated: bool,
        measured_ms: float | None,
        graph: Graph | None,
        adviser: Adviser | None = None,
    ) -> None:
        self._adviser = adviser
        self._advice: Advice | None = None
        self._listing, self._graph, self.launches = listing, graph, tuple(launches)
        self.target = listing.functions[0].target if listing.functions else H100
        self.predicted_ms = sum((launch.predicted_ms for launch in launches), 0.0)
        self.measured = measured_ms is not None
        self.time_ms = self.predicted_ms if measured_ms is None else measured_ms
        self.registers = max((launch.registers for launch in launches), default=0)
        self.registers_estimated = registers_estimated
        self.spill_bytes = max((launch.spill_bytes for launch in launches), default=0)
        self.shared_bytes = max((launch.shared_bytes for launch in launches), default=0)
        self.waves = sum(launch.waves for launch in launches)
        fits = [(launch.occupancy, launch.occupancy_limit) for launch in launches]
        self.occupancy, self.occupancy_limit = min(fits, default=(0.0, "threads"))
        names = launches[0].terms if launches else ["launch"]
        self.terms = {name: sum(launch.terms[name] for launch in launches) for name in names}
        self.bottleneck = max(self.terms, key=self.terms.__getitem__)
        self._count([launch.sample for launch in launches])
        self.bytes = round(sum(launch.bytes for launch in launches))

    @property
    def source(self) -> Source:
        """The CUDA that the line numbers refer to."""
        return self._listing.source

    @property
    def flops(self) -> int:
        return round(sum(sum(launch.flops_by_type.values()) for launch in self.launches))

    @property
    def intensity(self) -> float:
        return self.flops / self.bytes if self.bytes else 0.0

    @property
    def divergence(self) -> float:
        """The share of branches at which a warp's threads go different ways."""
        samples = [launch.sample for launch in self.launches]
        branches = sum(
            runs for s in samples for site, runs in s.warps.items() if isinstance(site.statement, If)
        )
        return sum(sum(sample.split_warps.values()) for sample in samples) / branches if branches else 0.0

    @property
    def roofline(self) -> Roofline:
        """Its roof is that of the type that most of the FLOPs have."""
        rates = self.target.rates
        speeds = {
            "float32": 1.0,
            "float64": rates.float64 / rates.float32,
            "tensor": rates.tensor / (2 * rates.float32),
        }
        main = max(speeds, key=lambda kind: sum(launch.flops_by_type[kind] for launch in self.launches))
        attained = self.flops / self.time_ms * 1e3 if self.time_ms else 0.0
        return Roofline(
            self.intensity, attained, self.target.peak_flops * speeds[main], self.target.bandwidth
        )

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
    def accesses(self) -> tuple[Access, ...]:
        rows = []
        for launch in self.launches:
            for (site, touch), counts in launch.sample.accesses.items():
                buffer, line = touch.element.buffer, self._listing.line(site.statement)
                in_global = buffer.scope is Scope.GLOBAL
                rows.append(
                    Access(
                        launch.index,
                        line,
                        self._listing.code(line),
                        buffer.name,
                        str(buffer.scope),
                        "store" if touch.writes else "load",
                        touch.lanes * buffer.dtype.itemsize,
                        efficiency=counts["bytes"] / (counts["sectors"] * SECTOR)
                        if in_global
                        else float("nan"),
                        joined=merged_loads(site, touch),
                        joined_conflicts=round(counts.get("merged conflicts", counts["conflicts"])),
                        **{name: round(counts[name]) for name in _COUNTS},
                    )
                )
        return tuple(rows)

    @cached_property
    def frame(self) -> pd.DataFrame:
        """A row for each access."""
        import pandas as pd

        return pd.DataFrame(map(asdict, self.accesses), columns=[field.name for field in fields(Access)])

    @cached_property
    def lines(self) -> pd.DataFrame:
        """A row for each line of CUDA that touches memory."""
        lines = self.frame.groupby(["line", "code"], as_index=False)[list(_COUNTS)].sum()
        return lines.assign(
            efficiency=lines["bytes"] / (lines["sectors"] * SECTOR).where(lines["sectors"] > 0)
        )

    @cached_property
    def notes(self) -> tuple[str, ...]:
        return summary.notes(self)

    @cached_property
    def least_work(self) -> Work:
        """The bytes and the arithmetic that no schedule avoids."""
        return least_work(self._graph, self.launches)

    @cached_property
    def limit_ms(self) -> float:
        """The predicted time of that work alone, in one perfect launch."""
        return self.least_work.time_ms(self.target) if self.launches else 0.0

    @property
    def tensors(self) -> frozenset[str]:
        """The names by which a schedule knows the program's tensors."""
        return self._adviser.tensors if self._adviser else frozenset()

    @property
    def misaligned(self) -> frozenset[str]:
        """The arrays that start off a 16-byte boundary."""
        return frozenset[str]().union(*(each.sample.launch.function.misaligned for each in self.launches))

    @cached_property
    def aligned(self) -> Profile | None:
        """The same schedule's profile on aligned arrays, if some here are not."""
        return self._adviser.aligned() if self._adviser and self.misaligned else None

    @cached_property
    def diagnosis(self) -> Diagnosis:
        return Diagnosis(self)

    @property
    def verdict(self) -> str:
        """The bottleneck and its cause."""
        return self.diagnosis.verdict if self.launches else "Nothing is launched."

    def with_registers(self, registers: int, spill_bytes: int) -> Profile:
        """The same prediction, made with the compiler's figures in place of the estimates."""
        if not self.launches:
            return self
        functions, values = self._listing.functions, self.launches[0].sample.values
        return profile(
            functions,
            values,
            registers=registers,
            spill_bytes=spill_bytes,
            graph=self._graph,
            adviser=self._adviser,
        )

    def advise(self, cancelled: Callable[[], bool] = never) -> Advice:
        """Try edits of the schedule, which takes a moment. It stops early once `cancelled()` is true."""
        if self._advice is not None:
            return self._advice
        found = self._adviser.improve(self, cancelled) if self._adviser and self.launches else None
        advice = found or without_change(self, searched=self._adviser is not None)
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
        return summary.text(self)


_COUNTS = ("requests", "bytes", "sectors", "wavefronts", "conflicts")


def profile(
    functions: Functions,
    values: Mapping[str, Any] | None = None,
    *,
    registers: PerLaunch = None,
    spill_bytes: PerLaunch = None,
    measured_ms: float | None = None,
    graph: Graph | None = None,
    adviser: Adviser | None = None,
) -> Profile:
    """`values` needs only symbolic sizes. Arrays in it are read only where they steer addresses or branches.

    `registers` and `spill_bytes` are the compiler's, and are estimated if left out.
    `graph` is the traced program, which gives the formulas and the limit. `adviser` edits its schedule.
    """
    values = values or {}
    launches = prepare(functions, values)

    def of_launch(given: PerLaunch, index: int, figure: int) -> int | None:
        if isinstance(given, Sequence):
            return given[index]
        if given is None or len(launches) == 1:
            return given
        # One number for several launches is the worst one's, so the others keep their estimates.
        estimates = [estimate_registers(launch) for launch in launches]
        return given if estimates[index] == max(estimates) else min(given, estimates[index][figure])

    profiles = [
        LaunchProfile(index, launch, values, of_launch(registers, index, 0), of_launch(spill_bytes, index, 1))
        for index, launch in enumerate(launches)
        if not launch.is_empty
    ]
    listing = Listing([launch.function for launch in launches])
    return Profile(listing, profiles, registers is None, measured_ms, graph, adviser)


def predict(
    functions: Functions, values: Mapping[str, Any] | None = None, registers: PerLaunch = None
) -> float:
    """The predicted time in milliseconds."""
    return profile(functions, values, registers=registers).predicted_ms
