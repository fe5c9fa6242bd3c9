"""Arrays between guard zones, and comparisons that stay on the device. `xp` is NumPy or CuPy."""

import math
from typing import Any

import numpy as np

GUARD_BYTES = 4096  # a multiple of 16, so that the array between stays aligned
_FLOAT_POISON = 0xFF  # as a float of any width: a NaN, and not the one that arithmetic gives
_INTEGER_POISON = 0xA5


class GuardedArray:
    """An array with a guard zone on each side, all filled with a poison pattern at first.

    A read outside the array gets a NaN, and a write outside it changes a guard zone.
    """

    def __init__(
        self, xp: Any, shape: tuple[int, ...], dtype: np.dtype[Any], misaligned: bool = False
    ) -> None:
        size, start = math.prod(shape) * dtype.itemsize, GUARD_BYTES + misaligned * dtype.itemsize
        self._poison = _INTEGER_POISON if dtype.kind in "biu" else _FLOAT_POISON
        self._raw = xp.empty(start + size + GUARD_BYTES, np.uint8)
        self._raw.fill(self._poison)
        self.bytes = self._raw[start : start + size]
        self._zones = self._raw[:start], self._raw[start + size :]
        self.array = self.bytes.view(dtype).reshape(shape)

    @property
    def is_breached(self) -> bool:
        """Whether a guard zone was written to."""
        return any(_any(zone != self._poison) for zone in self._zones)

    def holds(self, other_bytes: Any) -> bool:
        """Whether the array's bytes equal these."""
        return same_bytes(self.bytes, other_bytes)

    def first_poisoned(self) -> int | None:
        """The flat position of the first element that still holds the poison pattern, or None."""
        width = self.array.dtype.itemsize
        bits = np.dtype(f"u{width}")
        poisoned = self.bytes.view(bits) == np.frombuffer(bytes([self._poison]) * width, bits)[0]
        return int(poisoned.argmax()) if _any(poisoned) else None

    def furthest_from(self, xp: Any, other_bytes: Any) -> tuple[int, float]:
        """The flat position of the element that differs most from another array's, and by how much."""
        dtype = self.array.dtype
        differs = self.bytes.view(f"u{dtype.itemsize}") != other_bytes.view(f"u{dtype.itemsize}")
        with np.errstate(all="ignore"):
            gaps = abs(_as_floats(self.bytes, dtype) - _as_floats(other_bytes, dtype))
        gaps = xp.where(differs, gaps, np.float32(-1))
        position = int(gaps.argmax())  # a NaN counts as the largest
        return position, float(gaps[position])


def as_bytes(array: Any) -> Any:
    return array.reshape(-1).view(np.uint8)


def same_bytes(first: Any, second: Any) -> bool:
    return not _any(first != second)


def _any(flags: Any) -> bool:
    """`flags.any()`, by way of `max`: CuPy has that precompiled, while its `any` compiles for seconds."""
    return bool(flags.size and flags.view(np.uint8).max())


def _as_floats(raw: Any, dtype: np.dtype[Any]) -> Any:
    if dtype.name == "bfloat16":  # the upper half of a float32; not every CuPy can convert it
        return (raw.view(np.uint16).astype(np.uint32) << np.uint32(16)).view(np.float32)
    return raw.view(dtype).astype(np.float32, copy=False)
