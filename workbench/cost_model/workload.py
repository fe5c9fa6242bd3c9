"""The time model's input: what one launch asks of the GPU, as plain numbers with no IR in them."""

from collections import defaultdict
from dataclasses import dataclass, field

from workbench.cost_model.occupancy import Occupancy
from workbench.targets import Target

ARITHMETIC = ("float32", "float64", "special", "tensor")  # the units that do a program's own work


@dataclass(frozen=True)
class Workload:
    """Totals over a launch. Instructions and waits are counted once for each warp."""

    target: Target
    blocks: int
    warps: int  # in a block
    occupancy: Occupancy
    instructions: dict[str, float]  # by unit: ARITHMETIC, "integer", "memory", "shuffle", "barrier", "other"
    tensor_flops: float  # on 16-bit floats, or as many of those as would take as long
    dram_reads: float  # bytes
    dram_writes: float
    l2_reads: float
    l2_writes: float
    l2_read_lines: float  # one request moves the sectors of one line
    l2_write_lines: float
    round_trips: float  # to global memory
    prefetches: bool  # whether loads run ahead of the work that needs them, as in software pipelining
    tiles_each: float = 1  # the tiles that a block of a persistent grid takes, with no pause in its copies
    wgmma_share: float = 0  # of `tensor_flops`
    l1_lines: float = 0  # L1 cache lines looked up, for global and spilled data
    l1_wavefronts: float = 0
    wavefronts: float = 0  # of shared memory
    atomic_clocks: float = 0  # the global atomics that one sector takes, one after another
    constant_replays: float = 0  # extra turns of warps whose lanes read different constant addresses
    registers: int = 0
    spill_bytes: int = 0
    shared_bytes: int = 0
    follows: bool = False  # whether it is queued behind another launch of the same kernel
    idle_blocks: float = 0  # those of `blocks` that end at once; the totals leave them out
    busiest_share: float | None = None  # of the totals, on one multiprocessor; None if all blocks are alike
    longest_warp: float = 1  # the work of a block's longest warp over that of its mean one
    longest_block: float = 1  # likewise among the blocks

    @property
    def busy_blocks(self) -> int:
        return round(self.blocks - self.idle_blocks)

    @property
    def waves(self) -> float:
        return self.busy_blocks / (max(self.occupancy.blocks, 1) * self.target.multiprocessors)

    @property
    def dram_bytes(self) -> float:
        return self.dram_reads + self.dram_writes


@dataclass
class UsefulWork:
    """The bytes that cross the memory bus, each once, and the arithmetic, without any overhead."""

    reads: float = 0.0  # bytes
    writes: float = 0.0
    instructions: dict[str, float] = field(default_factory=lambda: defaultdict(float))  # by unit
    tensor_flops: float = 0.0
    wgmma_share: float = 0.0
    is_partial: bool = False  # whether arithmetic is left out, such as that of a scan or a ragged row

    @property
    def bytes(self) -> float:
        return self.reads + self.writes

    @property
    def arithmetic(self) -> float:
        return sum(self.instructions[unit] for unit in ARITHMETIC)
