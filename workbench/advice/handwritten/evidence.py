"""What the finders read: a launch's counts, its text, and the addresses and the masks of one block."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import PurePath

import numpy as np

from workbench.cost_model.ptx_instructions import instruction_runs
from workbench.cost_model.ptx_profile import PtxLaunchProfile
from workbench.memory_system import IDLE, LINE
from workbench.ptx import Instruction
from workbench.sim.lanes import BlockGroup, Mask, Value, both
from workbench.sim.ptx import PtxLaunch
from workbench.sim.ptx.address_space import MemoryPlan, MemoryRegion
from workbench.sim.ptx.paths import Position, ThreadPath
from workbench.sim.ptx.profiler import PtxAccess
from workbench.sim.ptx.profiler.counted_loops import FEWEST_SAMPLES
from workbench.sim.ptx.profiler.slice_runner import EnoughSeen, MadeAccess, SliceRunner, run_slice
from workbench.sim.ptx.profiler.sliced_program import SlicedProgram
from workbench.sim.ptx.program import DecodedFunction
from workbench.sim.ptx.steps import PtxStep
from workbench.targets import WARP

_PLACES = (0, 0.618, 0.236, 0.854)  # in the grid, of the blocks to try
_MOST_VISITS = 8  # of one access, whose addresses are kept
# Their results depend on which threads make up a warp.
_WARP_WIDE = frozenset(
    {"shfl", "vote", "match", "redux", "activemask", "mma", "wmma", "ldmatrix", "stmatrix"}
)


class _BlockRecorder(SliceRunner):
    """Runs one block, and keeps its first addresses and how its branches fill its warps."""

    patience = 2**13

    def __init__(self, sliced: SlicedProgram, launch: PtxLaunch, group: BlockGroup, plan: MemoryPlan) -> None:
        super().__init__(sliced, launch, group, plan)
        self.visits: dict[PtxAccess, list[Value]] = defaultdict(list)
        self.regions: dict[PtxAccess, MemoryRegion] = {}
        self.branches: dict[bytes, PtxStep] = {}  # for a mask, the branch that last made it
        self.runs: Counter[int] = Counter()  # of each basic block, by a warp
        # For a branch and a basic block under it: the runs to be saved if its threads filled whole warps.
        self.spare_runs: dict[PtxStep, Counter[int]] = defaultdict(Counter)

    def samples_of(self, latch: Position) -> int:
        return FEWEST_SAMPLES

    def _key(self, mask: Mask) -> bytes:
        return np.broadcast_to(mask, self.group.shape).tobytes()

    def on_block(self, path: ThreadPath) -> None:
        if self.work > 2 * self.patience:
            raise EnoughSeen
        active, number = self.group.to_warps(path.mask, False).sum(-2), path.position[-1]
        self.runs[number] += (warps := int(np.count_nonzero(active)))
        if (spare := warps + int(-active.sum() // WARP)) and (key := self._key(path.mask)) in self.branches:
            self.spare_runs[self.branches[key]][number] += spare

    def on_last_step(self, step: PtxStep, active: Mask, taking: Mask) -> None:
        if taking is not False and taking is not active and (rest := both(active, ~taking)) is not False:
            self.branches[self._key(taking)] = self.branches[self._key(rest)] = step

    def on_access(self, made: MadeAccess) -> None:
        if len(visits := self.visits[made.access]) < _MOST_VISITS:
            addresses = np.where(made.mask, np.abs(made.base + made.offset), IDLE)
            visits.append(np.broadcast_to(addresses, self.group.shape))
            self.regions[made.access] = made.region


class Evidence:
    """One launch of a hand-written kernel. All but its counts are worked out when a finder first asks."""

    def __init__(self, figures: PtxLaunchProfile) -> None:
        self.figures, self.sample, self.work = figures, figures.sample, figures.work
        self.launch, self.program = self.sample.launch, self.sample.program
        self.time_ms = figures.predicted_ms
        self.counts, self.steps = self.sample.accesses, self.program.steps

    @cached_property
    def block(self) -> _BlockRecorder:
        """A run of one block. The first is tried first, but may be idle, as in a triangular matrix."""
        busiest = max(self.counts, key=lambda one: self.counts[one]["requests"], default=None)
        for place in _PLACES:
            group = BlockGroup(self.launch, np.array([int(place * self.launch.blocks)]))
            run = run_slice(_BlockRecorder, self.sample.sliced, self.launch, group)
            if busiest is None or any(np.sum(visit != IDLE) > 1 for visit in run.visits.get(busiest, ())):
                break
        return run

    @cached_property
    def addresses(self) -> dict[PtxAccess, Value]:
        """Each access's byte offsets into its array, or IDLE, over the axes (visit, z, y, x, block)."""
        return {one: np.stack(visits) for one, visits in self.block.visits.items() if one in self.counts}

    def accesses(self, scope: str, *kinds: str) -> list[PtxAccess]:
        """Those of a scope, and of these kinds if any are given."""
        chosen = (one for one in self.counts if one.scope == scope and (not kinds or one.kind in kinds))
        return [one for one in chosen if self.counts[one]["requests"]]

    def total(self, name: str, accesses: Iterable[PtxAccess]) -> float:
        return sum(self.counts[access][name] for access in accesses)

    def worst(self, name: str, accesses: Sequence[PtxAccess]) -> PtxAccess:
        """The access with the highest count, on the line that has the highest in all."""
        lines = grouped(accesses, lambda one: (one.step.site, one.buffer, one.kind))
        line = max(lines, key=lambda ones: self.total(name, ones))
        return max(line, key=lambda one: self.counts[one][name])

    def stride(self, access: PtxAccess, axis: str = "x") -> int | None:
        """The bytes from a thread's address to its neighbour's along an axis, if nearly all agree."""
        return common_stride(self.addresses[access], axis) if access in self.addresses else None

    def walks_along_row(self, access: PtxAccess) -> bool:
        """Whether a thread goes on to nearby elements of global memory, in a loop that may be unrolled."""
        if any(0 < step <= LINE for step, _ in self.sample.sweeps[access].loop_strides()[-1:]):
            return True
        copies = self._copies[access.step.site, access.buffer, access.kind]
        return len(copies) >= 4 and np.median(np.diff(sorted(copies))) == access.width

    @cached_property
    def _copies(self) -> dict[tuple[int, str, str], set[int]]:
        """Where the accesses of a line first take the furthest thread. Unrolling makes many of one."""
        copies = defaultdict(set)
        for one, addresses in self.addresses.items():
            copies[one.step.site, one.buffer, one.kind].add(int(addresses[0].max()))
        return copies

    @cached_property
    def runs(self) -> dict[Instruction, float]:
        """How often a warp runs each instruction."""
        return {one: warps for _, one, warps, _ in instruction_runs(self.sample)}

    def function_of(self, one: Instruction) -> DecodedFunction:
        return next(decoded for decoded in self.program.functions.values() if one in decoded.steps)

    def cost(self, instructions: Iterable[Instruction]) -> dict[str, float]:
        """The machine instructions that these become in all warps, by unit."""
        total: dict[str, float] = defaultdict(float)
        for one in instructions:
            for unit, count in self.figures.costs[one].items():
                total[unit] += count * self.runs.get(one, 0)
        return total

    @cached_property
    def uses_warps(self) -> bool:
        """Whether it matters to the result which threads make up a warp."""
        return any(one.name in _WARP_WIDE or "warp" in one.modifiers for one in self.steps)

    @cached_property
    def cooperates(self) -> bool:
        """Whether a block's threads work together."""
        return self.uses_warps or bool(self.work.shared_bytes or self.work.instructions["barrier"])

    @cached_property
    def is_reduction(self) -> bool:
        """Whether a block's threads combine many values into a few."""
        results = self.total("bytes", self.accesses("global", "store", "atomic"))
        return self.cooperates and 0 < WARP * results <= self.total("bytes", self.accesses("global", "load"))

    def is_own(self, one: Instruction) -> bool:
        """Whether the user wrote an instruction, and not a library's header. All of a PTX text counts."""
        lines = self.program.lines
        return lines.cuda is None or (bool(one.origin) and one.origin[0][0] in lines.lines)

    def line(self, step: PtxStep) -> int:
        return self.program.source.line(step.site)

    def code(self, step: PtxStep) -> str:
        """The text of a step's line, without its comment."""
        return self.program.source.locate(step.site)[1].partition("//")[0]

    def is_written(self, step: PtxStep, pattern: str) -> bool:
        """Whether a step's line of CUDA has this pattern. A line of PTX is the instruction itself."""
        return self.program.lines.cuda is None or bool(re.search(pattern, self.code(step)))

    def where(self, step: PtxStep) -> str:
        lines = self.program.lines
        file, line = lines.places[step.site]
        return f"line {line}" + f" of {PurePath(file).name}" * (file != lines.main)

    def place(self, access: PtxAccess) -> str:
        """As in "the load of A on line 5"."""
        link = {"load": "of", "store": "to", "atomic": "on"}[access.kind]
        return f"the {access.kind} {link} {access.buffer} on {self.where(access.step)}"


def common_stride(addresses: Value, axis: str = "x") -> int | None:
    """The difference between the addresses of neighbouring active threads, if most pairs have the same."""
    along = np.moveaxis(addresses, {"x": -2, "y": -3}[axis], 0)
    steps = (along[1:] - along[:-1])[(along[1:] != IDLE) & (along[:-1] != IDLE)]
    if not steps.size:
        return None
    middle = np.sort(steps)[steps.size // 2]
    return int(middle) if np.mean(steps == middle) >= 0.8 else None


def grouped(accesses: Iterable[PtxAccess], key: Callable[[PtxAccess], object]) -> Iterator[list[PtxAccess]]:
    groups = defaultdict(list)
    for access in accesses:
        groups[key(access)].append(access)
    yield from groups.values()
