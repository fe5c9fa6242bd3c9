"""The gallery: ready programs, each with a hand-written schedule to read beside the derived one.

Schedules know a tensor by the variable that holds it. That is why a result is assigned before it is returned.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import starmap
from typing import Any

from workbench.api import Program, Schedule
from workbench.errors import ArgumentError, suggest
from workbench.frontend import Spec, spec

# Every program and schedule of these files is public here.
# ruff: noqa: F403, F405
from workbench.kernels.contractions import *
from workbench.kernels.elementwise import *
from workbench.kernels.reductions import *


@dataclass(frozen=True)
class GalleryEntry:
    """One kernel of the gallery: its program, its hand-written schedule and its sample sizes."""

    program: Program
    schedule: Callable[[Schedule], Schedule]  # written by hand; `program.auto_schedule` gives the derived one
    make_arguments: Callable[..., tuple[Any, ...]]  # specs and scalars, from sizes
    sizes: Mapping[str, tuple[int, ...]]

    def arguments(self, size: str = "small") -> tuple[Any, ...]:
        """Specs for a named size. "small" is quick to simulate, and "large" fills a GPU."""
        if size not in self.sizes:
            fix = suggest(size, self.sizes)
            raise ArgumentError("find", f"the size {size!r}", "this kernel has no such size", fix)
        return self.make_arguments(*self.sizes[size])


def _array(*shape: int) -> Spec:
    return spec(shape, "float32")


def _one_array(*shape: int) -> tuple[Spec]:
    return (_array(*shape),)


def _halves(*shapes: tuple[int, ...]) -> tuple[Spec, ...]:
    return tuple(spec(shape, "float16") for shape in shapes)


# The "awkward" sizes are multiples of no tile, so they need guards, and most have unaligned rows.
_VECTORS = {"small": (100_003,), "medium": (1 << 20,), "large": (1 << 26,), "awkward": (67_108_867,)}
_MATRICES = {"small": (70, 1000), "medium": (1024, 1024), "large": (16384, 4096), "awkward": (16381, 4097)}
_ROWS = {
    **_MATRICES,
    "few long rows": (3, 1_000_000),
    "short rows": (1 << 21, 32),
    "long rows": (2048, 32768),
}
_PRODUCTS = {
    "small": (100, 72, 136),
    "medium": (1024,) * 3,
    "large": (4096,) * 3,
    "awkward": (4000, 4104, 4040),
}
_IMAGES = {"small": (2, 6, 20, 36, 24), "medium": (8, 64, 56, 56, 64), "large": (32, 128, 64, 64, 128)}

_ENTRIES = (
    (saxpy, saxpy_schedule, lambda n: (2.0, _array(n), _array(n)), _VECTORS),
    (bias_gelu, bias_gelu_schedule, lambda m, n: (_array(m, n), _array(n)), _MATRICES),
    (swiglu, flat_schedule, lambda m, n: (_array(m, n), _array(m, n)), _MATRICES),
    (transpose, transpose_schedule, _one_array, _MATRICES),
    (row_sum, row_sum_schedule, _one_array, _ROWS),
    (column_sum, column_sum_schedule, _one_array, _ROWS),
    (full_sum, full_sum_schedule, _one_array, _VECTORS),
    (softmax, softmax_schedule, _one_array, _ROWS),
    (layer_norm, layer_norm_schedule, lambda m, n: (_array(m, n), _array(n), _array(n)), _ROWS),
    (rms_norm, rms_norm_schedule, lambda m, n: (_array(m, n), _array(m, n), _array(n)), _MATRICES),
    (cross_entropy, cross_entropy_schedule, lambda m, n: (_array(m, n), spec(m, "int64")), _MATRICES),
    (embedding, flat_schedule, lambda m, n: (_array(4 * m, n), spec(m, "int64")), _MATRICES),
    (stencil, stencil_schedule, _one_array, _MATRICES),
    (conv2d, conv2d_schedule, lambda n, c, y, x, f: (_array(n, c, y, x), _array(f, c, 3, 3)), _IMAGES),
    (matmul, matmul_schedule, lambda m, k, n: (_array(m, k), _array(k, n)), _PRODUCTS),
    (matmul_bias_relu, matmul_bias_relu_schedule, lambda m, k, n: _halves((m, k), (k, n), (n,)), _PRODUCTS),
)
GALLERY = {entry.program.name: entry for entry in starmap(GalleryEntry, _ENTRIES)}
