"""How many blocks a multiprocessor holds at once, by the rules of NVIDIA's occupancy calculator."""

from dataclasses import dataclass

from workbench.targets import WARP, Target

SCHEDULERS = 4  # each has a quarter of the registers, and issues one instruction a clock
MAX_REGISTERS = 255
_REGISTER_UNIT = 256  # a warp gets registers in multiples of this


@dataclass(frozen=True)
class Occupancy:
    blocks: int  # on one multiprocessor
    fraction: float  # of the warps that it could hold
    limit: str  # "threads", "blocks", "registers" or "shared memory"


def _rounded_up(amount: int, unit: int) -> int:
    return -(-amount // unit) * unit


def occupancy(target: Target, threads: int, registers: int, shared_bytes: int) -> Occupancy:
    """The occupancy of blocks of `threads` threads, with `registers` a thread and `shared_bytes` a block."""
    warps, most_warps = -(-threads // WARP), target.threads_per_multiprocessor // WARP
    warp_registers = _rounded_up(max(registers, 1) * WARP, _REGISTER_UNIT)
    register_warps = target.registers_per_multiprocessor // SCHEDULERS // warp_registers * SCHEDULERS
    # From Ampere on, the driver keeps 1 KB of shared memory for each block.
    reserved, unit = (1024, 128) if target.capability >= 80 else (0, 256)
    limits = {
        "threads": most_warps // warps,
        "blocks": target.blocks_per_multiprocessor,
        "registers": register_warps // warps,
        "shared memory": target.shared_per_multiprocessor
        // max(_rounded_up(shared_bytes + reserved, unit), 1),
    }
    limit = min(limits, key=limits.__getitem__)
    return Occupancy(limits[limit], limits[limit] * warps / most_warps, limit)


def resident_blocks(target: Target, blocks: int, fit: Occupancy) -> int:
    """How many of a launch's `blocks` share the busiest multiprocessor at once."""
    return min(max(fit.blocks, 1), -(-blocks // target.multiprocessors))


def register_limit(target: Target, threads: int) -> int:
    """The most registers that a thread can have if `threads` threads are to fit on a multiprocessor."""
    return min(target.registers_for(threads), MAX_REGISTERS)
