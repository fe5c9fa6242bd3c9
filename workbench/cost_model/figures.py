"""A profile's figures: counts and predicted times, with no reference to the IR or the simulator.

The diagnosis and the summary read nothing else, so any interpreter that fills in `LaunchFigures` gets both.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING

from workbench.cost_model import time_model
from workbench.cost_model.workload import ARITHMETIC, UsefulWork, Workload
from workbench.memory_system import SECTOR
from workbench.targets import Target

if TYPE_CHECKING:
    import pandas as pd

COUNTS = ("requests", "bytes", "sectors", "wavefronts", "conflicts")


@dataclass(frozen=True)
class AccessCounts:
    """One load or store of the source, over the whole launch. A request is one warp making it once."""

    launch: int
    line: int
    code: str
    buffer: str
    scope: str  # "global" or "shared"; in a hand-written kernel, also "local" or "constant"
    kind: str  # "load", "store" or "atomic"
    bytes_per_thread: int
    requests: int
    bytes: int  # distinct within each request. This, sectors and efficiency are for global and local memory.
    sectors: int
    efficiency: float
    wavefronts: int  # this and conflicts are for shared memory only
    conflicts: int
    joined: int  # how many iterations of an unrolled loop the compiler is likely to join in one access
    joined_conflicts: int  # the conflicts that are left if it does
    serialized: int = 0  # extra turns, for lanes at one atomic's address or at different constant addresses

    @classmethod
    def of(
        cls,
        launch: int,
        line: int,
        code: str,
        buffer: str,
        scope: str,
        kind: str,
        width: int,
        counts: Mapping[str, float],
        joined: int,
    ) -> AccessCounts:
        """The row for an access, from the counts of `count_access`."""
        return cls(
            launch,
            line,
            code,
            buffer,
            scope,
            kind,
            width,
            efficiency=counts["bytes"] / (counts["sectors"] * SECTOR) if counts["sectors"] else float("nan"),
            joined=joined,
            joined_conflicts=round(counts.get("merged conflicts", counts["conflicts"])),
            **{name: round(counts[name]) for name in (*COUNTS, "serialized")},
        )

    @property
    def ways(self) -> float:
        """The n of an n-way bank conflict: the wavefronts divided by the conflict-free number."""
        return self.wavefronts / (self.wavefronts - self.conflicts) if self.wavefronts else 1.0

    @property
    def turns(self) -> float:
        """The mean number of turns in a request, for an atomic or for a read of constant memory."""
        return 1 + self.serialized / max(self.requests, 1)


@dataclass(frozen=True)
class AtomicCounts:
    """All the atomics on global memory, or all those on shared memory."""

    requests: int
    serialized: int

    @property
    def contention(self) -> float:
        """The most threads of a request that have one address, on average. They take turns."""
        return 1 + self.serialized / max(self.requests, 1)


@dataclass(frozen=True)
class BranchCounts:
    """The conditions on one line: how often a warp meets them, and how often its threads then part."""

    launch: int
    line: int
    code: str
    branches: int
    divergent: int


@dataclass(frozen=True)
class Roofline:
    """A point on the roofline, in FLOPs, bytes and seconds. `attained` may rest on a predicted time."""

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


class _Totals:
    """Totals of the counters in COUNTS, over a set of accesses."""

    def __init__(self, counts: Iterable[Mapping[str, float]]) -> None:
        self.counts = list(counts)
        totals = (sum(round(counts[name]) for counts in self.counts) for name in COUNTS)
        self.requests, used, self.sectors, self.wavefronts, self.bank_conflicts = totals
        self.global_efficiency = used / (self.sectors * SECTOR) if self.sectors else 1.0


class LaunchFigures(_Totals, ABC):
    """The counts and the prediction for one launch. A subclass supplies what is declared here."""

    name: str
    grid: tuple[int, ...]
    block: tuple[int, ...]
    bytes: float  # the least that must cross the memory bus: each element that is read or written, once
    branches: tuple[float, float]  # how often a warp meets a branch, and how often it diverges there
    exact: bool = True  # whether everything was counted, and not just a sample
    invented: Collection[str] = ()  # the arrays for which random values stood in
    misaligned: Collection[str] = ()  # the arrays that are not 16-byte aligned
    notes: Sequence[str] = ()  # on counts that are uncertain

    def __init__(self, index: int, work: Workload, counts: Iterable[Mapping[str, float]]) -> None:
        super().__init__(counts)
        self.index, self.work, self.terms = index, work, time_model.terms_ms(work)
        # A GPU times all of a kernel's launches together, so one launch's time is always a prediction.
        self.time_ms = self.predicted_ms = time_model.time_ms(work)
        self.measured = False
        self.registers, self.spill_bytes = work.registers, work.spill_bytes
        self.shared_bytes, self.waves = work.shared_bytes, work.waves
        self.occupancy, self.occupancy_limit = work.occupancy.fraction, work.occupancy.limit
        self.bottleneck = max(self.terms, key=self.terms.__getitem__)

    @property
    @abstractmethod
    def accesses(self) -> Sequence[AccessCounts]: ...

    @property
    def branch_counts(self) -> Sequence[BranchCounts]:
        return ()

    @property
    def unordered(self) -> Mapping[str, str]:
        """The buffers whose floats are combined in no fixed order, each with "atomics" or "look-back"."""
        return {}

    @property
    @abstractmethod
    def flops_by_type(self) -> Mapping[str, float]:
        """The floating-point operations under each type's name, or "tensor"; 0 under any other key."""

    @property
    def flops(self) -> int:
        return round(sum(self.flops_by_type.values()))

    def __repr__(self) -> str:
        time = f"{self.predicted_ms:.3g} ms predicted"
        return f"launch {self.index}: grid {self.grid}, block {self.block}, {time}"


class KernelFigures(_Totals):
    """The figures of a kernel's launches: total times and counts, and the worst registers and occupancy."""

    registers_estimated = False
    is_handwritten = False  # if so, it has no schedule and no traced program
    tensors: frozenset[str] = frozenset()  # the user's names, after which the compiler's buffers are named

    def __init__(self, target: Target, launches: Sequence[LaunchFigures], measured_ms: float | None) -> None:
        super().__init__(counts for launch in launches for counts in launch.counts)
        self.target, self.launches = target, tuple(launches)
        self.predicted_ms = sum((launch.predicted_ms for launch in launches), 0.0)
        self.measured = measured_ms is not None
        self.time_ms = self.predicted_ms if measured_ms is None else measured_ms
        self.registers = max((launch.registers for launch in launches), default=0)
        self.spill_bytes = max((launch.spill_bytes for launch in launches), default=0)
        self.shared_bytes = max((launch.shared_bytes for launch in launches), default=0)
        self.waves = sum(launch.waves for launch in launches)
        fits = [(launch.occupancy, launch.occupancy_limit) for launch in launches]
        self.occupancy, self.occupancy_limit = min(fits, default=(0.0, "threads"))
        names = [name for launch in launches for name in launch.terms] or ["launch"]
        self.terms = {name: sum(launch.terms.get(name, 0) for launch in launches) for name in names}
        self.bottleneck = max(self.terms, key=self.terms.__getitem__)
        self.bytes = round(sum(launch.bytes for launch in launches))
        self.misaligned = frozenset(name for launch in launches for name in launch.misaligned)
        self.is_sampled = not all(launch.exact for launch in launches)  # if so, its counts are estimates

    @property
    def flops(self) -> int:
        return round(sum(sum(launch.flops_by_type.values()) for launch in self.launches))

    @property
    def intensity(self) -> float:
        return self.flops / self.bytes if self.bytes else 0.0

    @property
    def divergence(self) -> float:
        """The share of branches at which a warp's threads go different ways."""
        branches, divergent = (sum(launch.branches[n] for launch in self.launches) for n in (0, 1))
        return divergent / branches if branches else 0.0

    @property
    def roofline(self) -> Roofline:
        """The kernel's place on the roofline of the type that most of its FLOPs have."""
        rates = self.target.rates
        speeds = {"float32": rates.float32, "float64": rates.float64, "tensor": rates.tensor / 2}
        main = max(speeds, key=lambda kind: sum(launch.flops_by_type[kind] for launch in self.launches))
        peak = self.target.peak_flops * (speeds[main] / rates.float32)
        attained = self.flops / self.time_ms * 1e3 if self.time_ms else 0.0
        return Roofline(self.intensity, attained, peak, self.target.bandwidth)

    @cached_property
    def accesses(self) -> tuple[AccessCounts, ...]:
        return tuple(access for launch in self.launches for access in launch.accesses)

    @cached_property
    def branch_counts(self) -> tuple[BranchCounts, ...]:
        return tuple(branch for launch in self.launches for branch in launch.branch_counts)

    @cached_property
    def atomics(self) -> dict[str, AtomicCounts]:
        """The counts for each of "global" and "shared" memory that has atomics."""
        made = [access for access in self.accesses if access.kind == "atomic" and access.requests]
        scopes = {
            scope: [access for access in made if access.scope == scope] for scope in ("global", "shared")
        }
        return {
            scope: AtomicCounts(sum(row.requests for row in rows), sum(row.serialized for row in rows))
            for scope, rows in scopes.items()
            if rows
        }

    @cached_property
    def unordered(self) -> dict[str, str]:
        """The tensors whose rounding can differ from run to run, each with "atomics" or "look-back"."""
        return {
            self.tensor_of(name): why for launch in self.launches for name, why in launch.unordered.items()
        }

    def tensor_of(self, buffer: str) -> str:
        """The tensor that a buffer belongs to. The compiler names its own buffers after the tensors."""
        return max(
            (name for name in self.tensors if f"{buffer}_".startswith(f"{name}_")), key=len, default=buffer
        )

    @cached_property
    def frame(self) -> pd.DataFrame:
        """A row for each access."""
        import pandas as pd

        columns = [field.name for field in fields(AccessCounts)]
        return pd.DataFrame(map(asdict, self.accesses), columns=columns)

    @cached_property
    def lines(self) -> pd.DataFrame:
        """A row for each line of CUDA that touches memory."""
        lines = self.frame.groupby(["line", "code"], as_index=False)[list(COUNTS)].sum()
        moved = (lines["sectors"] * SECTOR).where(lines["sectors"] > 0)
        return lines.assign(efficiency=lines["bytes"] / moved)

    @property
    def counted_work(self) -> UsefulWork:
        """The bytes and the arithmetic that these launches were counted to do."""
        work = UsefulWork()
        for launch in self.launches:
            work.writes += (written := min(launch.work.dram_writes, launch.bytes))
            work.reads += launch.bytes - written
            work.tensor_flops += launch.work.tensor_flops
            for unit in ARITHMETIC:
                work.instructions[unit] += launch.work.instructions[unit]
        return work

    @cached_property
    def least_work(self) -> UsefulWork:
        """The work that no schedule avoids. With no program to analyse, it is the work that was counted."""
        return self.counted_work

    @cached_property
    def limit_ms(self) -> float:
        """The predicted time of `least_work` alone, in one perfect launch on the kernel's own units."""
        share = max((launch.work.wgmma_share for launch in self.launches), default=0.0)
        work = replace(self.least_work, wgmma_share=share)
        return time_model.limit_ms(work, self.target) if self.launches else 0.0

    @cached_property
    def aligned(self) -> KernelFigures | None:
        """The same kernel's figures on aligned arrays, if some here are not and it can be rebuilt."""
        return None
