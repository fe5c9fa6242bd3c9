"""Why a kernel takes as long as it does: the cost model's largest term, and what makes it large."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from math import ceil
from typing import TYPE_CHECKING, Any, NamedTuple

from workbench.cost_model import time_model
from workbench.cost_model.limit import ARITHMETIC
from workbench.memory_system import SECTOR
from workbench.targets import WARP, WIDEST_ACCESS
from workbench.wording import BOTTLENECKS, counted, listed, times

if TYPE_CHECKING:
    from workbench.cost_model.profiles import Access, Profile

_EXCESS = 1.3  # so many times what is needed is worth naming


class Cause(NamedTuple):
    kind: str  # the adviser chooses its edits by this
    words: str
    tensor: str = ""  # the one at fault, by the user's name


class Diagnosis:
    """Of the launch that takes longest. `part` is its largest term other than the launch overhead."""

    def __init__(self, profile: Profile) -> None:
        self.profile = profile
        terms = {name: ms for name, ms in profile.terms.items() if name != "launch"}
        self.part = max(terms, key=terms.__getitem__)
        self.launch = max(profile.launches, key=lambda each: each.terms[self.part])
        self.work = self.launch.work
        self.accesses = [access for access in profile.accesses if access.launch == self.launch.index]
        misalignment = self._misalignment()
        self.cause = misalignment if misalignment and self._alignment_decides() else self._cause()
        # What a reader sees in the counters needs a word, even where it costs little time.
        self.flaw = misalignment or self._conflicts() or self._wasted_sectors()

    @property
    def verdict(self) -> str:
        profile, lead = self.profile, "The model puts the bottleneck at"
        rest = f"{BOTTLENECKS[self.part]}: {self.cause.words}."
        if self.flaw and self.flaw != self.cause:
            rest += f" Also, {self.flaw.words}."
        if profile.bottleneck != "launch":
            return f"{lead} {rest}"
        share = profile.terms["launch"] / profile.predicted_ms
        count = len(profile.launches)
        starts = "starting the kernel" if count == 1 else f"starting its {count} launches"
        return f"{lead} {BOTTLENECKS['launch']}: {starts} takes {share:.0%} of the time. Next comes {rest}"

    def _cause(self) -> Cause:
        match self.part:
            case "memory":
                return self._traffic(self.work.dram_reads + self.work.dram_writes)
            case "l2":
                return self._few_blocks() or self._traffic(self.work.l2_reads + self.work.l2_writes)
            case "blocks":
                return self._small_blocks() or self._short_blocks()
            case "tensor":
                return self._few_blocks() or self._repeated_work() or self._last_round() or self._busy_cores()
        found = self._few_blocks() or self._small_blocks() or self._missed_tensor_cores() or self._spills()
        if found:
            return found
        match self.part:
            case "l1":
                return self._wasted_sectors() or self._traffic(SECTOR * self.launch.sectors)
            case "shared":
                return self._conflicts() or self._shared_traffic()
            case "latency":
                return self._latency()
        return self._repeated_work() or self._last_round() or self._instructions()

    def _share(self, **without: Any) -> float:
        """How much of the term would go if the workload had these figures in place of its own."""
        return (
            1 - time_model.terms_ms(replace(self.work, **without))[self.part] / self.launch.terms[self.part]
        )

    def _place(self, access: Access) -> tuple[str, str]:
        """An access in words, and its tensor. The compiler names its own buffers after the tensors."""
        names = [name for name in self.profile.tensors if f"{access.buffer}_".startswith(f"{name}_")]
        tensor = max(names, key=len, default=access.buffer)
        kind = f"shared-memory {access.kind}" if access.scope == "shared" else access.kind
        return (
            f"the {kind} {'of' if tensor == access.buffer else 'for'} {tensor} on line {access.line}",
            tensor,
        )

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
            effect = f"it takes {times(profile.predicted_ms / aligned.predicted_ms)} as long"
        else:
            return None
        names = sorted(profile.misaligned)
        starts = f"{listed(names)} {'starts' if len(names) == 1 else 'start'}"
        return Cause("misaligned", f"{starts} off a {WIDEST_ACCESS}-byte boundary, so {effect}", names[0])

    def _few_blocks(self) -> Cause | None:
        blocks, multiprocessors = self.work.blocks, self.work.target.multiprocessors
        if 2 * blocks > multiprocessors:
            return None
        return Cause(
            "few blocks", f"{counted(blocks, 'block')} cannot fill {multiprocessors} multiprocessors"
        )

    def _small_blocks(self) -> Cause | None:
        if 2 * (threads := self.launch.sample.launch.threads) > WARP:
            return None
        idle = "half" if 2 * threads == WARP else "most"
        return Cause("few threads", f"a block of {counted(threads, 'thread')} leaves {idle} of a warp idle")

    def _short_blocks(self) -> Cause:
        return Cause("short blocks", f"its {counted(self.work.blocks, 'block')} each do very little")

    def _last_round(self) -> Cause | None:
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
        """They are the cause if they make a fair share of the instructions, or of the L1 cache's work."""
        work = self.work
        spills = work.l1_wavefronts - sum(
            each["l1 wavefronts"] for each in self.launch.sample.accesses.values()
        )
        on_path = self.part in ("l1", "shared")
        if spills <= 0.2 * (
            work.l1_wavefronts + work.wavefronts if on_path else sum(work.instructions.values())
        ):
            return None
        if work.spill_bytes:
            return Cause("spills", f"each thread spills {work.spill_bytes:,} bytes of registers")
        return Cause(
            "spills", "a thread's tile is indexed by a loop that is not unrolled, so it leaves the registers"
        )

    def _repeated_work(self) -> Cause | None:
        units = ["tensor"] if self.part == "tensor" else ARITHMETIC
        done, needed = (
            sum(work.instructions[unit] for unit in units) for work in (self.work, self.profile.least_work)
        )
        is_large = self.part == "tensor" or done > 0.4 * sum(self.work.instructions.values())
        if not (needed and done > 2 * needed and is_large):
            return None
        return Cause("repeats", f"it issues {times(done / needed)} the arithmetic that the program needs")

    def _wasted_sectors(self) -> Cause | None:
        def waste(access: Access) -> float:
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
        ways = worst.wavefronts / (worst.wavefronts - worst.conflicts)
        place, tensor = self._place(worst)
        return Cause("conflicts", f"{place} has {f'{ways:.3g}-way ' * (ways > 1)}bank conflicts", tensor)

    def _traffic(self, moved: float) -> Cause:
        """`moved` is the bytes that pass through the part."""
        profile, wasted = self.profile, self._wasted_sectors()
        if moved > _EXCESS * self.launch.bytes:
            busiest = max(self.accesses, key=lambda access: access.sectors, default=None)
            words = f"it moves its data {times(moved / max(self.launch.bytes, 1))} over"
            return wasted or Cause("reuse", words, self._place(busiest)[1] if busiest else "")
        needed = profile.least_work.bytes
        if len(profile.launches) > 1 and profile.bytes > _EXCESS * needed > 0:
            words = f"its {len(profile.launches)} launches move {times(profile.bytes / needed)} the bytes"
            return Cause("launches", f"{words} that the program needs")
        if self.part == "l1":
            return Cause("instructions", "its warps make many small requests")
        # Sectors that one access wastes are still in a cache when another needs them.
        return Cause("once", f"it moves each byte about once{', thanks to the caches' * bool(wasted)}")

    def _shared_traffic(self) -> Cause:
        if 2 * self.work.instructions["shuffle"] > self.work.wavefronts:
            return Cause(
                "shuffles", "its threads combine their values with many shuffles, which take that path"
            )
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
        return Cause(
            "instructions", f"{others:.0%} of its instructions are loads, stores, indices and branches"
        )
