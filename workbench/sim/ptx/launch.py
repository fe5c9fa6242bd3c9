"""A launch of a PTX kernel: its program, its shape and its arguments."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np

from workbench.errors import ArgumentError
from workbench.sim.lanes import LaunchShape, Value
from workbench.targets import WARP, Target


@dataclass(frozen=True, eq=False)
class GlobalArray:
    """An array that a pointer argument points to. Arrays whose `data` overlap are one piece of memory."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    data: Value = None  # C-contiguous, and never changed. A profile may do without it.
    misalignment: int = 0  # its address on the GPU, modulo 256
    initialized: Value = None  # a flag for each element, if reading the others is a fault
    padding: bytes = b""  # for structs: 1 for each byte of one that is in no field

    @property
    def size(self) -> int:
        return prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class ParameterValue:
    """The bytes of an argument. At each offset in `pointers`, the address of that array replaces eight."""

    name: str
    data: bytes = bytes(8)
    pointers: Mapping[int, GlobalArray] = field(default_factory=dict)


class PtxLaunch(LaunchShape):
    """What a run needs besides the program. The caller has checked the shape against the target's limits."""

    def __init__(
        self,
        grid: tuple[int, ...],
        block: tuple[int, ...],
        arguments: Sequence[ParameterValue],
        target: Target,
        shared: int = 0,
        symbols: Mapping[str, bytes] | None = None,
        resident: int | None = None,
    ) -> None:
        """`shared` is the bytes of dynamic shared memory. `symbols` has the first bytes of variables, by name
        in the PTX. `resident` is how many blocks fit on one multiprocessor, as far as the caller knows.
        """
        super().__init__(grid, block)
        if len(grid) != 3 or len(block) != 3:
            raise ArgumentError("launch", f"grid {grid} and block {block}", "each needs three extents")
        self.arguments, self.target, self.shared, self.symbols = arguments, target, shared, symbols or {}
        by_threads = target.threads_per_multiprocessor // max(self.warps * WARP, 1)
        fitting = resident or min(by_threads, target.blocks_per_multiprocessor)
        self.most_running = max(fitting, 1) * target.multiprocessors  # blocks, on the whole GPU

    @property
    def arrays(self) -> list[GlobalArray]:
        return list(dict.fromkeys(array for value in self.arguments for array in value.pointers.values()))
