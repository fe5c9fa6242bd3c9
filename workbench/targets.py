"""The GPUs that kernels are built for: their limits, features and speeds."""

from __future__ import annotations

from dataclasses import dataclass

WARP = 32
WIDEST_ACCESS = 16  # bytes that one thread can move in one instruction
THREAD_AXES = ("threadIdx.x", "threadIdx.y", "threadIdx.z")
BLOCK_AXES = ("blockIdx.x", "blockIdx.y", "blockIdx.z")
GPU_AXES = BLOCK_AXES + THREAD_AXES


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

    @property
    def arch(self) -> str:
        return f"sm_{self.capability}"

    @property
    def has_async_copy(self) -> bool:
        return self.capability >= 80

    @property
    def has_tensor_cores(self) -> bool:
        """Whether it has `mma.sync` in the shape m16n8k16. Turing's tensor cores lack that shape."""
        return self.capability >= 80


H100 = Target("H100", 90, 132, 227 * 1024)
A100 = Target("A100", 80, 108, 163 * 1024)
RTX4090 = Target("RTX 4090", 89, 128, 99 * 1024)
T4 = Target("T4", 75, 40, 64 * 1024)

SIMULATED = {"sim": H100, "sim:h100": H100, "sim:a100": A100, "sim:t4": T4, "sim:rtx4090": RTX4090}
