"""Turns the simulator's counts for a launch of PTX into a `Workload` and the other figures of a profile."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial

from workbench.cost_model import ptx_instructions
from workbench.cost_model.balance import busiest_share, longest_warp
from workbench.cost_model.caches import cache_traffic, l1_misses
from workbench.cost_model.figures import AccessCounts, BranchCounts, LaunchFigures
from workbench.cost_model.footprints import Stream
from workbench.cost_model.occupancy import occupancy, register_limit, resident_blocks
from workbench.cost_model.profiles import AdviceSource, Profile
from workbench.cost_model.ptx_footprints import streams_of
from workbench.cost_model.ptx_instructions import is_block_transfer
from workbench.cost_model.workload import Workload
from workbench.cuda import Compiled, Source
from workbench.memory_system import SECTOR
from workbench.ptx import Instruction
from workbench.sim.lanes import Value
from workbench.sim.ptx import PtxLaunch, PtxProgram
from workbench.sim.ptx.profiler import PtxAccess, PtxSample, first_addresses
from workbench.sim.ptx.profiler.sliced_program import may_pair
from workbench.targets import H100, Target

_SPARE_REGISTERS = 8  # beside those that hold the PTX's live values
_Row = tuple[int, str, str, str, int]  # a site, and an access's buffer, scope, kind and width


class PtxLaunchProfile(LaunchFigures):
    """The figures of a launch of PTX. Accesses of one kind, to one array, on one line share a row."""

    def __init__(self, index: int, sample: PtxSample, registers: int | None, spill_bytes: int) -> None:
        """`registers` and `spill_bytes` are the compiler's. Without them, registers are estimated."""
        self.sample, self._source, launch = sample, sample.program.source, sample.launch
        if registers is None:
            registers = min(
                sample.program.most_live + _SPARE_REGISTERS, register_limit(launch.target, launch.threads)
            )
        self._rows: dict[_Row, Counter[str]] = defaultdict(Counter)
        for access, counts in sample.accesses.items():
            self._rows[_row_of(access)].update(_with_merged(counts))
        streams = streams_of(sample)
        work = self._workload(streams, registers, spill_bytes, follows=index > 0)
        super().__init__(index, work, (n for row, n in self._rows.items() if row[2] in ("global", "shared")))
        self.name, self.grid, self.block = sample.program.name, launch.grid, launch.block
        self.exact, self.invented, self.notes = sample.exact, sample.invented, sample.notes
        self.bytes = _distinct_bytes(streams, launch.blocks)
        self.branches = (
            sum(b.branches for b in self.branch_counts),
            sum(b.divergent for b in self.branch_counts),
        )

    @cached_property
    def accesses(self) -> list[AccessCounts]:
        rows = [self._access_counts(row) for row in self._rows]
        return sorted(rows, key=lambda row: row.line)

    def _access_counts(self, row: _Row) -> AccessCounts:
        counts = self._rows[row]
        joined = round(counts["requests"] / counts["merged requests"])
        line, code = self._source.locate(row[0])
        return AccessCounts.of(self.index, line, code, *row[1:], counts, joined)

    @cached_property
    def unordered(self) -> dict[str, str]:
        atomics = [access for access in self.sample.accesses if access.kind == "atomic"]
        return {access.buffer: "atomics" for access in atomics if _adds_floats(access.step.instruction)}

    @cached_property
    def branch_counts(self) -> list[BranchCounts]:
        runs: dict[int, list[float]] = defaultdict(lambda: [0.0, 0.0])
        for number, warps in self.sample.warps.items():
            if (last := self.sample.program.blocks[number].last) and last.instruction.guard:
                runs[last.site][0] += warps
                runs[last.site][1] += self.sample.split_warps.get(last, 0)
        rows = [
            BranchCounts(self.index, *self._source.locate(site), *map(round, n)) for site, n in runs.items()
        ]
        return sorted(rows, key=lambda row: row.line)

    @cached_property
    def flops_by_type(self) -> dict[str, float]:
        """The floating-point operations in the PTX. A library function counts as all that it is made of."""
        flops: dict[str, float] = defaultdict(float)
        for _, one, _, threads in ptx_instructions.instruction_runs(self.sample):
            kind, count = ptx_instructions.flops_of(one)
            flops[kind] += count * threads
        return flops

    @cached_property
    def costs(self) -> dict[Instruction, ptx_instructions.Cost]:
        """The machine instructions that each one becomes, in the functions that ran."""
        capability, functions = self.sample.launch.target.capability, self.sample.program.functions.values()
        return {
            one: cost
            for decoded in functions
            if decoded.entry in self.sample.warps
            for one, cost in ptx_instructions.costs_of(decoded, capability).items()
        }

    @cached_property
    def line_instructions(self) -> dict[int, dict[str, float]]:
        """For each line of the source, the estimated machine instructions of all warps, by unit."""
        sample = self.sample
        by_site: dict[int, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        for decoded, one, warps, _ in ptx_instructions.instruction_runs(sample):
            for unit, count in self.costs[one].items():
                by_site[decoded.steps[one].site][unit] += count * warps
        for access, counts in sample.accesses.items():
            one = access.step.instruction
            is_second_half = one.name == "cp" and access.scope == "shared"
            if not (ptx_instructions.is_operand(one) or is_second_half or is_block_transfer(one)):
                # One ldmatrix reads four of the 8 x 8 matrices that a tile in shared memory is made of.
                joined = 4 if one.name == "wmma" and access.scope == "shared" and "f16" in one.opcode else 1
                by_site[access.step.site]["memory"] += _with_merged(counts)["merged requests"] / joined
        lines: dict[int, Counter[str]] = defaultdict(Counter)
        for site, units in by_site.items():
            lines[self._source.line(site)].update(units)
        return {line: dict(units) for line, units in sorted(lines.items())}

    def first_requests(self, block: int = 0, warp: int = 0) -> Iterator[tuple[AccessCounts, Value, bool]]:
        """Each row of `accesses` that a warp reaches, its first addresses, and whether lanes may pair."""
        launch, first = self.sample.launch, {}
        place = min(block, launch.blocks - 1), min(warp, launch.warps - 1)
        for access, addresses in first_addresses(self.sample.program, launch, *place).items():
            if (row := _row_of(access)) in self._rows and row not in first:
                first[row] = self._access_counts(row), addresses, may_pair(access.step.instruction)
        yield from sorted(first.values(), key=lambda request: request[0].line)

    def _workload(
        self, streams: Mapping[Stream, Mapping[str, float]], registers: int, spill_bytes: int, follows: bool
    ) -> Workload:
        sample, launch, target = self.sample, self.sample.launch, self.sample.launch.target
        shared_bytes = sample.shared_bytes
        fit = occupancy(target, launch.threads, registers, shared_bytes)
        instructions: dict[str, float] = defaultdict(float)
        for units in self.line_instructions.values():
            for unit, count in units.items():
                instructions[unit] += count
        for number, warps in sample.idle_warps.items():  # the time to start an idle block covers these
            for step in filter(None, [*(block := sample.program.blocks[number]).steps, block.last]):
                for unit, count in self.costs[step.instruction].items():
                    instructions[unit] -= count * warps
        busy = launch.blocks - sample.idle_blocks
        instructions["other"] += 3 * busy * launch.warps  # to set up the stack, and to end

        def total(name: str, *scopes: str) -> float:
            return sum(counts[name] for row, counts in self._rows.items() if row[2] in scopes)

        work: dict[str, float] = defaultdict(float)  # of the tensor cores, by instruction
        for _, one, warps, _ in ptx_instructions.instruction_runs(sample):
            if product := ptx_instructions.product_of(one):
                work[product.name] += warps * product.work
        # Spilled values go to the L1 cache and back about once in each run of the busiest long block.
        blocks = sample.program.blocks
        busiest = max(sample.warps, key=lambda number: sample.warps[number] * len(blocks[number].steps))
        instructions["memory"] += (spills := spill_bytes / 4 * sample.warps[busiest])
        resident = resident_blocks(target, busy, fit)
        missed = l1_misses(target, busy, streams, resident, shared_bytes)
        miss_rates = {
            a: moved / SECTOR / streams[s]["sectors"] for s, moved in missed.items() for a in s.accesses
        }
        bulk_lines = sum(
            n["lines"] for a, n in sample.accesses.items() if is_block_transfer(a.step.instruction)
        )
        return Workload(
            target,
            launch.blocks,
            launch.warps,
            fit,
            instructions,
            tensor_flops=sum(work.values()),
            wgmma_share=work["wgmma"] / max(sum(work.values()), 1),
            **cache_traffic(target, busy, streams, resident, shared_bytes),
            round_trips=ptx_instructions.round_trips(sample, registers, miss_rates),
            prefetches=any(access.step.instruction.name == "cp" for access in sample.accesses),
            l1_lines=total("lines", "global", "local") - bulk_lines + spills,
            l1_wavefronts=total("l1 wavefronts", "global", "local") + spills,
            wavefronts=total("merged wavefronts", "shared")
            + total("serialized", "shared")
            + instructions["shuffle"],
            atomic_clocks=_atomic_clocks(sample, streams),
            constant_replays=total("serialized", "constant"),
            registers=registers,
            spill_bytes=spill_bytes,
            shared_bytes=shared_bytes,
            follows=follows,
            idle_blocks=sample.idle_blocks,
            busiest_share=busiest_share(sample.busy_work, sample.busy_weights, target.multiprocessors),
            longest_warp=longest_warp(sample.busy_work, sample.busy_weights),
        )


def _row_of(access: PtxAccess) -> _Row:
    return access.step.site, access.buffer, access.scope, access.kind, access.width


def _with_merged(counts: Mapping[str, float]) -> dict[str, float]:
    """The counts, with those that are left once ptxas has joined accesses, even if it joins none."""
    return {f"merged {name}": counts[name] for name in ("requests", "wavefronts", "conflicts")} | dict(counts)


def _distinct_bytes(streams: Mapping[Stream, Mapping[str, float]], blocks: int) -> float:
    """Estimate the distinct bytes of global memory that are read, plus those that are written."""
    touched: dict[tuple[object, bool], float] = defaultdict(float)
    for stream, counts in streams.items():
        key = stream.buffer, stream.writes
        touched[key] = min(touched[key] + min(stream.footprint(blocks, 1), counts["bytes"]), stream.size)
    return sum(touched.values())


def _adds_floats(one: Instruction) -> bool:
    return "add" in one.modifiers and any(word.startswith(("f", "bf")) for word in one.opcode.split("."))


def _atomic_clocks(sample: PtxSample, streams: Mapping[Stream, Mapping[str, float]]) -> float:
    """The atomics that follow one another in a sector, if they spread evenly over the sectors they touch."""
    most = 0.0
    for stream in streams:
        turns = 0.0
        for access in (access for access in stream.accesses if access.kind == "atomic"):
            counts, one = sample.accesses[access], access.step.instruction
            # ptxas lets one lane add for the warp, if the values are integers and all go to one address.
            is_summed = counts["bytes"] <= counts["requests"] * access.width and "f" not in one.modifiers[-1]
            is_summed &= not {"cas", "exch"} & set(one.modifiers)
            turns += counts["sectors"] + counts["serialized"] * (not is_summed)
        most = max(most, turns * SECTOR / max(stream.footprint(sample.launch.blocks, SECTOR), SECTOR))
    return most


def profile_ptx(
    launches: Sequence[tuple[PtxProgram, PtxLaunch]],
    compiled: Sequence[Compiled] | None = None,
    *,
    source: str,
    measured_ms: float | None = None,
    adviser: AdviceSource | None = None,
) -> Profile:
    """Count launches of PTX and predict their time. `source` is the text that their lines are in.

    `compiled` has the machine code of each launch. Without it, registers are estimated.
    """
    samples = {n: PtxSample(*pair) for n, pair in enumerate(launches) if not pair[1].is_empty}
    entries = tuple(program.kernel.name for program, _ in launches)
    shared = tuple(launch.shared for _, launch in launches)
    text = Source(source, entries, shared, (False,) * len(entries), ((),) * len(entries), (), {})
    known = partial(
        _profile_of, launches[0][1].target if launches else H100, samples, text, measured_ms, adviser
    )
    return known([(one.registers, one.spill_bytes) for one in compiled] if compiled else None)


def _profile_of(
    target: Target,
    samples: Mapping[int, PtxSample],
    source: Source,
    measured_ms: float | None,
    adviser: AdviceSource | None,
    usage: Sequence[tuple[int, int]] | None,
) -> Profile:
    def with_registers(registers: int, spill_bytes: int) -> Profile:
        if usage:  # each launch has the compiler's figures already
            return profile
        known = [(registers, spill_bytes)] * (max(samples) + 1)
        return _profile_of(target, samples, source, measured_ms, adviser, known)

    launches = [PtxLaunchProfile(n, one, *(usage[n] if usage else (None, 0))) for n, one in samples.items()]
    profile = Profile(target, launches, lambda: source, with_registers, not usage, measured_ms, None, adviser)
    profile.is_handwritten = True
    return profile
