"""Why a kernel takes as long as it does: the cost model's largest term, and what makes it large."""

from collections import defaultdict
from dataclasses import replace
from math import ceil, prod
from typing import Any, NamedTuple

from workbench.cost_model.figures import AccessCounts, KernelFigures
from workbench.cost_model.time_model import BOTTLENECKS, terms_ms
from workbench.cost_model.workload import ARITHMETIC
from workbench.memory_system import SECTOR
from workbench.targets import WARP, WIDEST_ACCESS
from workbench.wording import counted, duration, listed, multiple

BELOW_LIMIT, NEAR_LIMIT = 0.95, 1.15  # ratios of a time to `limit_ms`, the program's lower bound
LEAST_GAIN = 1.05  # the least speed-up worth advising; a smaller one is within the model's error
_EXCESS = 1.3  # a quantity is blamed once it is this many times what is needed


class Cause(NamedTuple):
    kind: str  # the adviser chooses its edits by this
    words: str
    tensor: str = ""  # the one at fault, by the user's name


class Diagnosis:
    """The cause of a kernel's largest term, `part`, in the launch where that term is largest.

    The launch overhead is left out. A method that looks for one cause returns None if it does not apply.
    """

    def __init__(self, profile: KernelFigures) -> None:
        self.profile = profile
        terms = {name: ms for name, ms in profile.terms.items() if name != "launch"}
        self.part = max(terms, key=terms.__getitem__)
        self.launch = max(profile.launches, key=lambda launch: launch.terms.get(self.part, 0))
        self.work = self.launch.work
        self.accesses = [access for access in self.launch.accesses if access.scope in ("global", "shared")]
        misalignment = self._misalignment()
        self.cause = misalignment if misalignment and self._alignment_decides() else self._cause()
        # A flaw that shows in the counters is mentioned even if it costs little time.
        self.flaw = misalignment or self._conflicts() or self._wasted_sectors()

    @property
    def verdict(self) -> str:
        profile, lead = self.profile, "The model puts the bottleneck at"
        rest = f"{BOTTLENECKS[self.part]}: {self.cause.words}."
        is_repeated = self.flaw and self.cause.kind == "atomics" and self.flaw.tensor == self.cause.tensor
        if self.flaw and self.flaw != self.cause and not is_repeated:
            rest += f" Also, {self.flaw.words}."
        if profile.bottleneck != "launch":
            return f"{lead} {rest}"
        share = profile.terms["launch"] / profile.predicted_ms
        count = len(profile.launches)
        starts = "starting the kernel" if count == 1 else f"starting its {count} launches"
        return f"{lead} {BOTTLENECKS['launch']}: {starts} takes {share:.0%} of the time. Next comes {rest}"

    def distance_from_limit(self, searched: bool) -> str:
        """The advice when no change is known to help. `searched` says whether edits were tried."""
        profile = self.profile
        # A measured time that is far from the limit counts, whatever the model says.
        slowest = max(profile.time_ms, profile.predicted_ms)
        ratio, limit = slowest / profile.limit_ms, f"the program's limit of {duration(profile.limit_ms)}"
        if profile.is_handwritten:
            limit = f"the {duration(profile.limit_ms)} that its bytes and its arithmetic alone would take"
        time = f"the {'measured' if slowest > profile.predicted_ms else 'predicted'} time"
        if ratio < BELOW_LIMIT:
            return f"The model has missed some of this kernel's work: {time} is below {limit}."
        if ratio > NEAR_LIMIT:
            distance = f"{time} is {multiple(ratio)} {limit}"
            if profile.is_handwritten and searched:
                return f"No change was found that is predicted to gain much, though {distance}."
            if profile.is_handwritten:
                return f"{distance[0].upper()}{distance[1:]}."
            if not searched:
                return f"There is no schedule to edit; {distance}."
            outcome = f"None of the edits tried gains {LEAST_GAIN - 1:.0%}"
            return f"{outcome}, though {distance}. wb.tune searches more widely."
        distance = f"{time} is within {max(ceil(100 * abs(ratio - 1)), 1)}% of {limit}"
        if self.flaw:
            return f"That costs little here: {distance}."
        return f"Little is left to gain: {distance}."

    def _cause(self) -> Cause:
        if uneven := self._uneven_loops():
            return uneven
        match self.part:
            case "memory":
                return self._traffic(self.work.dram_bytes)
            case "l2":
                return self._few_blocks() or self._traffic(self.work.l2_reads + self.work.l2_writes)
            case "blocks":
                return self._small_blocks() or self._short_blocks()
            case "atomics" | "constant":
                return self._turns()
            case "tensor":
                cause = self._few_blocks() or self._repeated_work() or self._partial_wave()
                return cause or self._busy_cores()
        cause = self._few_blocks() or self._small_blocks() or self._missed_tensor_cores() or self._spills()
        if cause:
            return cause
        match self.part:
            case "l1":
                return self._wasted_sectors() or self._traffic(SECTOR * self.launch.sectors)
            case "shared":
                return self._conflicts() or self._shared_traffic()
            case "latency":
                return self._latency()
        return self._repeated_work() or self._partial_wave() or self._instructions()

    def _share(self, **without: Any) -> float:
        """The fraction by which the largest term would shrink if these Workload fields were replaced."""
        return 1 - terms_ms(replace(self.work, **without))[self.part] / self.launch.terms[self.part]

    def _place(self, access: AccessCounts) -> tuple[str, str]:
        """Describe an access, and find its tensor."""
        tensor = self.profile.tensor_of(access.buffer)
        kind = f"shared-memory {access.kind}" if access.scope == "shared" else access.kind
        link = "for" if tensor != access.buffer else "on" if access.kind == "atomic" else "of"
        return f"the {kind} {link} {tensor} on line {access.line}", tensor

    def _alignment_decides(self) -> bool:
        """Whether aligned arrays would win back half of the time that is lost."""
        time, aligned = self.profile.predicted_ms, self.profile.aligned
        if aligned is None:
            return False
        return time - aligned.predicted_ms > max((time - self.profile.limit_ms) / 2, 0.03 * time)

    def _misalignment(self) -> Cause | None:
        profile, aligned = self.profile, self.profile.aligned
        if aligned is None:
            return None
        used, usual = profile.global_efficiency, aligned.global_efficiency
        if used < usual - 0.1:
            effect = f"{used:.0%} of the moved bytes are used, not {usual:.0%}"
        elif aligned.predicted_ms < 0.97 * profile.predicted_ms:
            effect = f"it takes {multiple(profile.predicted_ms / aligned.predicted_ms)} as long"
        else:
            return None
        names = sorted(profile.misaligned)
        starts = f"{listed(names)} {'starts' if len(names) == 1 else 'start'}"
        return Cause("misaligned", f"{starts} off a {WIDEST_ACCESS}-byte boundary, so {effect}", names[0])

    def _uneven_loops(self) -> Cause | None:
        """Blame loops whose lengths come from data, if even ones would halve the largest term."""
        work = self.work
        if (
            work.busiest_share is None
            or self._share(busiest_share=None, longest_warp=1, longest_block=1) < 0.5
        ):
            return None
        if work.longest_block >= work.longest_warp:
            effect = f"the longest block runs {multiple(work.longest_block)} as long as the mean one"
        else:
            effect = f"a block's longest warp runs {multiple(work.longest_warp)} as long as its mean one"
        return Cause("uneven", f"its loops differ in length, so {effect}")

    def _few_blocks(self) -> Cause | None:
        blocks, multiprocessors = self.work.blocks, self.work.target.multiprocessors
        if 2 * blocks > multiprocessors:
            return None
        words = f"{counted(blocks, 'block')} cannot fill {multiprocessors} multiprocessors"
        return Cause("few blocks", words)

    def _small_blocks(self) -> Cause | None:
        if 2 * (threads := prod(self.launch.block)) > WARP:
            return None
        idle = "half" if 2 * threads == WARP else "most"
        return Cause("few threads", f"a block of {counted(threads, 'thread')} leaves {idle} of a warp idle")

    def _short_blocks(self) -> Cause:
        return Cause("short blocks", f"its {counted(self.work.blocks, 'block')} each do very little")

    def _partial_wave(self) -> Cause | None:
        blocks, multiprocessors = self.work.blocks, self.work.target.multiprocessors
        if ceil(blocks / multiprocessors) * multiprocessors < _EXCESS * blocks:
            return None
        words = f"{counted(blocks, 'block')} do not spread evenly over {multiprocessors} multiprocessors"
        return Cause("few blocks", words)

    def _missed_tensor_cores(self) -> Cause | None:
        profile = self.profile
        if not profile.least_work.instructions["tensor"] or self.work.instructions["tensor"]:
            return None
        peak_ms = 1e3 * self.launch.flops / profile.target.peak_flops
        if peak_ms < profile.limit_ms:  # then the ordinary units would do
            return None
        return Cause("no tensor cores", "its 16-bit products do not run on the tensor cores")

    def _busy_cores(self) -> Cause:
        share = self.launch.terms["tensor"] / self.launch.predicted_ms
        return Cause("arithmetic", f"they are busy for {share:.0%} of the time")

    def _spills(self) -> Cause | None:
        """Blame local memory if it makes over a fifth of the instructions, or of the L1 cache's work."""
        work = self.work
        spills = work.l1_wavefronts - sum(counts["l1 wavefronts"] for counts in self.launch.counts)
        on_path = self.part in ("l1", "shared")
        total = work.l1_wavefronts + work.wavefronts if on_path else sum(work.instructions.values())
        if spills <= 0.2 * total:
            return None
        if work.spill_bytes:
            return Cause("spills", f"each thread spills {work.spill_bytes:,} bytes of registers")
        words = "a thread's tile is indexed by a loop that is not unrolled, so it leaves the registers"
        if self.profile.is_handwritten:
            local = [access for access in self.launch.accesses if access.scope == "local"]
            line = max(local, key=lambda access: access.sectors).line
            words = f"an array on line {line} is indexed at run time, so it is in local memory, not registers"
        return Cause("spills", words)

    def _turns(self) -> Cause:
        """Blame the atomic, or the read of constant memory, that takes most turns."""
        if self.part == "atomics":
            atomics = (
                access for access in self.accesses if (access.kind, access.scope) == ("atomic", "global")
            )
            place, tensor = self._place(max(atomics, key=lambda access: access.requests + access.serialized))
            turns = counted(round(self.work.atomic_clocks), "update")
            return Cause("atomics", f"{place} makes about {turns} of one sector, one after another", tensor)
        reads = (access for access in self.launch.accesses if access.scope == "constant")
        worst = max(reads, key=lambda access: access.serialized)
        (place, tensor), turns = self._place(worst), f"{worst.turns:.3g}"
        return Cause("constant", f"{place} reads {turns} addresses in a warp, one after another", tensor)

    def _repeated_work(self) -> Cause | None:
        units = ["tensor"] if self.part == "tensor" else ARITHMETIC
        done = sum(self.work.instructions[unit] for unit in units)
        needed = sum(self.profile.least_work.instructions[unit] for unit in units)
        is_large = self.part == "tensor" or done > 0.4 * sum(self.work.instructions.values())
        if self.profile.least_work.is_partial or not (needed and done > 2 * needed and is_large):
            return None
        return Cause("repeats", f"it issues {multiple(done / needed)} the arithmetic that the program needs")

    def _wasted_sectors(self) -> Cause | None:
        def waste(access: AccessCounts) -> float:
            return access.sectors - access.bytes / SECTOR

        # A warp that reads one value wastes most of a sector, and can do no better.
        spread = [access for access in self.accesses if access.sectors >= 3 * access.requests]
        if sum(map(waste, spread)) <= 0.25 * self.launch.sectors:
            return None
        worst = max(spread, key=waste)
        place, tensor = self._place(worst)
        return Cause("sectors", f"{place} uses {worst.efficiency:.0%} of the sectors that it moves", tensor)

    def _conflicts(self) -> Cause | None:
        if sum(access.joined_conflicts for access in self.accesses) <= 0.2 * self.work.wavefronts:
            return None
        worst = max(self.accesses, key=lambda access: access.joined_conflicts)
        (place, tensor), ways = self._place(worst), worst.ways
        return Cause("conflicts", f"{place} has {f'{ways:.3g}-way ' * (ways > 1)}bank conflicts", tensor)

    def _traffic(self, moved: float) -> Cause:
        """Explain why `moved` bytes pass through the bottleneck."""
        profile, wasted = self.profile, self._wasted_sectors()
        if moved > _EXCESS * self.launch.bytes:
            busiest = max(self.accesses, key=lambda access: access.sectors, default=None)
            words = f"it moves its data {multiple(moved / max(self.launch.bytes, 1))} over"
            return wasted or Cause("reuse", words, self._place(busiest)[1] if busiest else "")
        needed = profile.least_work.bytes
        if len(profile.launches) > 1 and profile.bytes > _EXCESS * needed > 0:
            words = f"its {len(profile.launches)} launches move {multiple(profile.bytes / needed)} the bytes"
            return Cause("launches", f"{words} that the program needs")
        if self.part == "l1":
            return Cause("instructions", "its warps make many small requests")
        # Sectors that one access wastes are still in a cache when another needs them.
        return Cause("once", f"it moves each byte about once{', thanks to the caches' * bool(wasted)}")

    def _shared_traffic(self) -> Cause:
        worst = max(
            self.accesses, key=lambda access: access.serialized * (access.scope == "shared"), default=None
        )
        if worst and worst.scope == "shared" and 3 * worst.serialized > self.work.wavefronts:
            (place, tensor), lanes = self._place(worst), worst.turns
            return Cause(
                "atomics", f"in {place}, {lanes:.3g} lanes of a warp take turns at one address", tensor
            )
        if 2 * self.work.instructions["shuffle"] > self.work.wavefronts:
            words = "its threads combine their values with many shuffles, which take that path"
            return Cause("shuffles", words)
        loads = sum(access.wavefronts for access in self.accesses if access.kind == "load")
        if loads > 0.6 * self.launch.wavefronts:
            return Cause("shared", "each value read from shared memory is used too few times")
        return Cause("shared", "much of its traffic there only fills the tiles")

    def _latency(self) -> Cause:
        work = self.work
        waits, busy = self._share(round_trips=0), self._share(instructions=defaultdict(float))
        if not work.prefetches and max(waits, busy) < 1 - waits - busy:
            return self._short_blocks()
        if work.waves < 0.5:
            words = f"the grid fills {work.waves:.0%} of one wave, too few warps to hide their waits"
            return Cause("few blocks", words)
        if work.occupancy.fraction < 0.5:
            words = f"at {work.occupancy.fraction:.0%} occupancy too few warps hide each other's waits"
            return Cause("occupancy", words)
        if busy > waits:
            return Cause("instructions", "each warp runs a long chain of instructions")
        return Cause("in flight", "each warp has too few bytes in flight while it waits for memory")

    def _instructions(self) -> Cause:
        count = self.work.instructions
        if (idle := self._share(instructions=defaultdict(float, count, barrier=0))) > 0.4:
            return Cause("barriers", f"its warps wait at barriers for {idle:.0%} of that time")
        arithmetic = defaultdict(float, {unit: count[unit] for unit in ARITHMETIC})
        overhead = self._share(instructions=arithmetic)
        if overhead < 0.3:
            return Cause("arithmetic", f"the arithmetic itself takes {1 - overhead:.0%} of that time")
        others = 1 - sum(arithmetic.values()) / sum(count.values())
        words = f"{others:.0%} of its instructions are loads, stores, indices and branches"
        return Cause("instructions", words)
