"""The GPUs that kernels are built for: their limits, features and speeds."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

WARP = 32
WARPGROUP = 4 * WARP  # the threads that issue one `wgmma` together
REGISTER_STEP = 8
WIDEST_ACCESS = 16  # bytes that one thread can move in one instruction
THREAD_AXES = ("threadIdx.x", "threadIdx.y", "threadIdx.z")
BLOCK_AXES = ("blockIdx.x", "blockIdx.y", "blockIdx.z")
GPU_AXES = BLOCK_AXES + THREAD_AXES


class Rates(NamedTuple):
    """The operations that one multiprocessor completes in a clock."""

    float32: int  # multiply-adds
    float64: int
    tensor: int  # FLOPs on dense 16-bit floats, summed in float32


# By compute capability, from the CUDA programming guide's table of throughputs and the architecture papers.
_RATES = {
    70: Rates(64, 32, 1024),
    75: Rates(64, 2, 1024),
    80: Rates(64, 32, 2048),
    86: Rates(128, 2, 1024),
    90: Rates(128, 64, 4096),
    120: Rates(128, 2, 1024),
}
# GeForce cards and a few server ones accumulate in float32 more slowly. These divide their `tensor` rate.
_TENSOR_DIVISORS = {r"GeForce|RTX [2-5]0[5-9]0|\b(A10G|L20|L40)\b": 2, r"\bH20\b": 4}


@dataclass(frozen=True, slots=True)
class Target:
    """One model of GPU, real or simulated."""

    name: str
    capability: int  # 90 for sm_90
    multiprocessors: int
    max_shared_bytes: int  # for one block, after opting in
    simulated: bool = True
    max_threads: int = 1024
    max_block: tuple[int, int, int] = (1024, 1024, 64)
    max_grid: tuple[int, int, int] = (2**31 - 1, 65535, 65535)
    max_local_bytes: int = 512 * 1024
    clock_hz: float = 1.98e9  # boost
    bandwidth: float = 3.35e12  # of its memory, in bytes a second
    l2_bytes: int = 50 * 2**20
    shared_per_multiprocessor: int = 228 * 1024
    threads_per_multiprocessor: int = 2048
    blocks_per_multiprocessor: int = 32
    registers_per_multiprocessor: int = 65536

    @classmethod
    def from_attributes(
        cls, name: str, attributes: Mapping[str, int], capability: int | None = None
    ) -> Target:
        """A real card, from its CUDA attributes as CuPy's `Device.attributes` names them."""
        if capability is None:
            capability = 10 * attributes["ComputeCapabilityMajor"] + attributes["ComputeCapabilityMinor"]

        def triple(prefix: str) -> tuple[int, int, int]:
            return attributes[prefix + "X"], attributes[prefix + "Y"], attributes[prefix + "Z"]

        # Clocks are in kHz, and memory moves data on both edges of its clock.
        return cls(
            name,
            capability,
            attributes["MultiProcessorCount"],
            attributes["MaxSharedMemoryPerBlockOptin"],
            simulated=False,
            max_threads=attributes["MaxThreadsPerBlock"],
            max_block=triple("MaxBlockDim"),
            max_grid=triple("MaxGridDim"),
            clock_hz=attributes["ClockRate"] * 1e3,
            bandwidth=2 * attributes["MemoryClockRate"] * 1e3 * attributes["GlobalMemoryBusWidth"] / 8,
            l2_bytes=attributes["L2CacheSize"],
            shared_per_multiprocessor=attributes["MaxSharedMemoryPerMultiprocessor"],
            threads_per_multiprocessor=attributes["MaxThreadsPerMultiProcessor"],
            blocks_per_multiprocessor=attributes["MaxBlocksPerMultiprocessor"],
            registers_per_multiprocessor=attributes["MaxRegistersPerMultiprocessor"],
        )

    @property
    def rates(self) -> Rates:
        """A multiprocessor's throughputs, from the newest known generation that is not newer than this."""
        rates = _RATES[max((known for known in _RATES if known <= self.capability), default=min(_RATES))]
        divisor = next((n for cards, n in _TENSOR_DIVISORS.items() if re.search(cards, self.name)), 1)
        return rates._replace(tensor=rates.tensor // divisor)

    @property
    def peak_flops(self) -> float:
        """Float32 operations a second, counting a multiply-add as two."""
        return 2 * self.rates.float32 * self.multiprocessors * self.clock_hz

    @property
    def arch(self) -> str:
        return f"sm_{self.capability}"

    def registers_for(self, threads: int) -> int:
        """The most registers that each of so many threads on a multiprocessor can have.

        Each of its four schedulers has a quarter of them, and gives them to its warps 8 a thread at a time.
        """
        room = self.registers_per_multiprocessor // (WARPGROUP * -(-threads // WARPGROUP))
        return room // REGISTER_STEP * REGISTER_STEP

    @property
    def has_async_copy(self) -> bool:
        return self.capability >= 80

    @property
    def has_bulk_copy(self) -> bool:
        return self.capability >= 90

    @property
    def has_wgmma(self) -> bool:
        """Only Hopper has it. Later generations drive their tensor cores in other ways."""
        return self.capability == 90


# From NVIDIA's data sheets and tuning guides. The H100 and the A100 are the SXM cards with 80 GB.
H100 = Target("H100", 90, 132, 227 * 1024)
A100 = Target(
    "A100",
    80,
    108,
    163 * 1024,
    clock_hz=1.41e9,
    bandwidth=2.039e12,
    l2_bytes=40 * 2**20,
    shared_per_multiprocessor=164 * 1024,
)
A100_PCIE_40GB = replace(A100, name="A100-PCIE-40GB", bandwidth=1.555e12)
RTX4090 = Target(
    "RTX 4090",
    89,
    128,
    99 * 1024,
    clock_hz=2.52e9,
    bandwidth=1.008e12,
    l2_bytes=72 * 2**20,
    shared_per_multiprocessor=100 * 1024,
    threads_per_multiprocessor=1536,
    blocks_per_multiprocessor=24,
)
T4 = Target(
    "T4",
    75,
    40,
    64 * 1024,
    clock_hz=1.59e9,
    bandwidth=3.2e11,
    l2_bytes=4 * 2**20,
    shared_per_multiprocessor=64 * 1024,
    threads_per_multiprocessor=1024,
    blocks_per_multiprocessor=16,
)

SIMULATED = {
    "sim": H100,
    "sim:h100": H100,
    "sim:a100": A100,
    "sim:a100-pcie-40gb": A100_PCIE_40GB,
    "sim:t4": T4,
    "sim:rtx4090": RTX4090,
}
