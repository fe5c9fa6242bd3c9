"""Element types."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np

from workbench.errors import ArgumentError, suggest


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """An element type. There is one object for each, so compare them with `is`."""

    name: str
    kind: str  # NumPy's letters: b(ool), i(nt), u(nsigned), f(loat)
    itemsize: int

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (self.name,)

    @cached_property
    def is_float(self) -> bool:
        return self.kind == "f"

    @cached_property
    def is_integer(self) -> bool:
        return self.kind in "iu"

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if self is BFLOAT16:
            import ml_dtypes

            return np.dtype(ml_dtypes.bfloat16)
        return np.dtype("int64" if self is INDEX else self.name)

    @cached_property
    def numpy_name(self) -> str:
        return self.numpy.name  # which NumPy works out anew each time

    @cached_property
    def computed_as(self) -> DType:
        """The type that its arithmetic uses: float32 for 16-bit floats, and otherwise itself."""
        return FLOAT32 if self.is_float and self.itemsize == 2 else self

    @cached_property
    def lowest(self) -> float:
        if self.is_float:
            return -np.inf
        return -(2 ** (8 * self.itemsize - 1)) if self.kind == "i" else 0

    @cached_property
    def highest(self) -> float:
        if self.is_float:
            return np.inf
        return 1 if self is BOOL else 2 ** (8 * self.itemsize - (self.kind == "i")) - 1


BOOL = DType("bool", "b", 1)
INT8, INT16, INT32, INT64 = (DType(f"int{8 * size}", "i", size) for size in (1, 2, 4, 8))
UINT8, UINT16, UINT32, UINT64 = (DType(f"uint{8 * size}", "u", size) for size in (1, 2, 4, 8))
FLOAT16, FLOAT32, FLOAT64 = (DType(f"float{8 * size}", "f", size) for size in (2, 4, 8))
BFLOAT16 = DType("bfloat16", "f", 2)

# Loop counters, sizes and addresses. Index arithmetic never wraps, so algebra may rearrange it, and
# `narrow_indices` picks its width for a whole kernel. Integer data wraps as in NumPy, and keeps its width.
INDEX = DType("index", "i", 8)

DATA_TYPES = {
    dtype.name: dtype
    for dtype in (
        *(BOOL, INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64),
        *(FLOAT16, BFLOAT16, FLOAT32, FLOAT64),
    )
}


def _named(name: str) -> DType:
    return INDEX if name == "index" else DATA_TYPES[name]


def as_dtype(given: Any) -> DType:
    """The type that a name, a Python type, or a NumPy or PyTorch dtype stands for."""
    if isinstance(given, DType):
        return given
    name = str(given).removeprefix("torch.")
    if name not in DATA_TYPES and given is not None:
        try:
            name = np.dtype(given).name
        except (TypeError, ValueError):
            name = str(given)
    if name not in DATA_TYPES:
        raise ArgumentError("use", f"dtype {name}", "kernels do not support it", suggest(name, DATA_TYPES))
    return DATA_TYPES[name]


@cache
def common_type(dtypes: frozenset[DType]) -> DType:
    """The type that mixed operands are promoted to. Floats and 64-bit integers outrank the index type."""
    data = [dtype.computed_as for dtype in dtypes if dtype is not INDEX]
    if floats := [dtype for dtype in data if dtype.is_float]:
        return max(floats, key=lambda dtype: dtype.itemsize)
    widest = as_dtype(np.result_type(*(dtype.numpy for dtype in data))) if data else INDEX
    return INDEX if INDEX in dtypes and widest.itemsize < INDEX.itemsize else widest
