"""The gallery: ready programs, many with a hand-written schedule to read beside the derived one.

Schedules know a tensor by the variable that holds it. That is why a result is assigned before it is returned.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import starmap
from typing import Any

from workbench.api import Program, Schedule
from workbench.auto import default_schedule
from workbench.errors import ArgumentError, suggest
from workbench.frontend import Spec, spec
from workbench.kernels import samples

# Every program and schedule of these files is public here.
# ruff: noqa: F403, F405
from workbench.kernels.attention import *
from workbench.kernels.contractions import *
from workbench.kernels.elementwise import *
from workbench.kernels.ragged import *
from workbench.kernels.reductions import *
from workbench.kernels.scans import *
from workbench.kernels.scatters import *
from workbench.runtime import resolve_target


def _derived(s: Schedule) -> Schedule:
    return default_schedule(s, resolve_target(None))


@dataclass(frozen=True)
class GalleryEntry:
    """One kernel of the gallery: its program, its schedule and its sample sizes."""

    program: Program
    schedule: Callable[[Schedule], Schedule]  # written by hand if `is_hand_scheduled`, else the derived one
    make_arguments: Callable[..., tuple[Any, ...]]  # from sizes
    sizes: Mapping[str, tuple[int, ...]]
    updates: tuple[int, ...] = ()  # the positions of the arguments that it is meant to be given as `out`

    @property
    def is_hand_scheduled(self) -> bool:
        return self.schedule is not _derived

    def out(self, args: Sequence[Any]) -> tuple[Any, ...] | None:
        """The `out` of its usual call on these arguments."""
        return tuple([args[position] for position in self.updates]) or None

    def arguments(self, size: str = "small") -> tuple[Any, ...]:
        """Specs for a named size, or arrays where data decides the time.

        "small" is quick to simulate, and "large" fills a GPU.
        """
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
_FEW_ROWS = {"small": (2, 20_001), "medium": (4, 1 << 18), "large": (3, 1_000_000), "awkward": (5, 1_000_003)}
_SCANS = {**_MATRICES, "small": (37, 300)}
_LONG_SCAN = {**_VECTORS, "small": (30_003,), "large": (1 << 28,)}
_LOGITS = {
    "small": (2, 3000),
    "medium": (64, 128_000),
    "large": (1, 128_000),
    "awkward": (7, 50_257),
}
_PICTURES = {"small": (5, 12), "medium": (512, 512), "large": (2048, 2048), "awkward": (1081, 1921)}
# The numbers of these are the parameters of a function in samples.py.
_BYTES = {
    "small": (30_003, 256),
    "medium": (1 << 20, 256),
    "large": (1 << 26, 256),
    "all equal": (1 << 26, 1),
    "awkward": (67_108_867, 256),
}
_TOKENS = {
    "small": (100, 70, 40, 70),
    "medium": (2048, 4096, 256, 4096),
    "large": (65536, 50257, 1024, 50257),
    "few distinct": (65536, 50257, 1024, 16),
    "awkward": (16381, 32003, 1001, 32003),
}
_APPENDS = {
    "small": (3, 2, 20, 16),
    "medium": (2, 8, 1024, 64),
    "large": (8, 8, 4096, 128),
    "awkward": (7, 5, 4099, 72),
}
_SPARSE = {
    "small": (100, 5, 300),
    "medium": (1 << 15, 32, 0),
    "large": (1 << 20, 32, 0),
    "banded": (1 << 20, 32, 0, True),
    "huge rows": (1 << 20, 16, 1 << 20, True),
    "awkward": (1_000_003, 7, 0),
}
_LENGTHS = {
    "small": (30, 300, 0, 300),
    "medium": (1024, 1024, 0, 1024),
    "large": (16384, 4096, 0, 4096),
    "empty rows": (16384, 4096, 0, 0),
    "full rows": (16384, 4096, 4096, 4096),
    "awkward": (16381, 4097, 0, 4097),
}
_SEQUENCES = {
    "small": (1, 2, 70, 32),
    "medium": (2, 8, 1024, 64),
    "large": (4, 32, 4096, 128),
    "awkward": (3, 12, 1999, 80),
}
_DECODES = {
    "small": (2, 4, 2, 70, 32, 1),
    "medium": (4, 16, 4, 1024, 64, 1),
    "large": (32, 32, 8, 8192, 128, 1),
    "one sequence": (1, 32, 8, 131_072, 128, 100_000),
    "awkward": (13, 28, 4, 5003, 80, 1),
}

_ENTRIES = (
    (saxpy, saxpy_schedule, lambda n: (2.0, _array(n), _array(n)), _VECTORS),
    (bias_gelu, bias_gelu_schedule, lambda m, n: (_array(m, n), _array(n)), _MATRICES),
    (swiglu, flat_schedule, lambda m, n: (_array(m, n), _array(m, n)), _MATRICES),
    (transpose, transpose_schedule, _one_array, _MATRICES),
    (row_sum, row_sum_schedule, _one_array, _ROWS),
    (column_sum, column_sum_schedule, _one_array, _ROWS),
    (full_sum, full_sum_schedule, _one_array, _VECTORS),
    (softmax, softmax_schedule, _one_array, {**_ROWS, "few awkward rows": _FEW_ROWS["awkward"]}),
    (layer_norm, layer_norm_schedule, lambda m, n: (_array(m, n), _array(n), _array(n)), _ROWS),
    (rms_norm, rms_norm_schedule, lambda m, n: (_array(m, n), _array(m, n), _array(n)), _MATRICES),
    (cross_entropy, cross_entropy_schedule, lambda m, n: (_array(m, n), spec(m, "int64")), _MATRICES),
    (embedding, flat_schedule, lambda m, n: (_array(4 * m, n), spec(m, "int64")), _MATRICES),
    (stencil, stencil_schedule, _one_array, _MATRICES),
    (conv2d, conv2d_schedule, lambda n, c, y, x, f: (_array(n, c, y, x), _array(f, c, 3, 3)), _IMAGES),
    (matmul, matmul_schedule, lambda m, k, n: (_array(m, k), _array(k, n)), _PRODUCTS),
    (matmul_bias_relu, matmul_bias_relu_schedule, lambda m, k, n: _halves((m, k), (k, n), (n,)), _PRODUCTS),
    (plain_layer_norm, _derived, lambda m, n: (_array(m, n), _array(n), _array(n)), _FEW_ROWS),
    (row_cumsum, _derived, _one_array, _SCANS),
    (column_cumsum, _derived, _one_array, {**_SCANS, "few columns": (1 << 20, 64)}),
    (full_cumsum, _derived, _one_array, _LONG_SCAN),
    (linear_recurrence, _derived, lambda m, n: (_array(m, n), _array(m, n)), _SCANS),
    (histogram, _derived, samples.histogram_bytes, _BYTES),
    (embedding_backward, _derived, samples.embedding_gradient, _TOKENS),
    (kv_append, _derived, samples.token_to_append, _APPENDS, (0, 1)),
    (spmv, _derived, samples.csr_matrix, _SPARSE),
    (masked_sum, _derived, samples.masked_rows, _LENGTHS),
    (top_logits, _derived, _one_array, _LOGITS),
    (mandelbrot, _derived, samples.complex_plane, _PICTURES),
    (causal_attention, _derived, lambda *shape: samples.bfloats(shape, shape, shape), _SEQUENCES),
    (decode_attention, _derived, samples.token_to_decode, _DECODES),
)
GALLERY = {entry.program.name: entry for entry in starmap(GalleryEntry, _ENTRIES)}
HAND_SCHEDULED = {name: entry for name, entry in GALLERY.items() if entry.is_hand_scheduled}
