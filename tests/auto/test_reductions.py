"""Default schedules of reductions: right at awkward sizes, and predicted to make few passes over memory."""

import math
import random
from dataclasses import replace

import numpy as np
import pytest
import sympy

import workbench as wb
from tests.auto import reduction_programs as programs
from tests.auto.programs import f16, f32
from workbench import kernels
from workbench.auto import derive
from workbench.search.space.knobs import run_space
from workbench.targets import H100


def kernel_of(function, specs, target="sim:h100"):
    kernel = wb.program(function).kernel(*specs, target=target)
    assert not any("could not" in note for note in kernel.schedule.notes)
    return kernel


def copies(kernel):
    """The predicted time, over that of a copy that moves the program's inputs and outputs."""
    tensors = (*kernel.graph.inputs, *kernel.graph.outputs)
    moved = sum(math.prod(tensor.static_shape) * tensor.dtype.itemsize for tensor in tensors)
    copy = wb.program(lambda X: X + 1).kernel(f32(moved // 8), target=kernel.target)
    return kernel.predict().time_ms / copy.predict().time_ms


def steps_of(kernel):
    return {step.name for step in kernel.schedule.steps}


def int4(rows, outputs, depth, dtype="uint8"):
    packed = 2 * np.dtype(dtype).itemsize
    return f16(rows, depth), wb.spec((outputs, depth // packed), dtype), f16(outputs, depth // 128)


# A program, its arguments, and the most copies that it may take. Reading a row twice is 1.5.
PASSES = {
    "long softmax": (programs.softmax, [f32(4096, 393_216)], 1.52),
    "softmax in shared memory": (programs.softmax, [f32(8192, 50_257)], 1.1),
    "few long rows": (programs.softmax, [f32(4, 1 << 24)], 1.55),
    "long logsumexp": (programs.logsumexp, [f32(2048, 128_256)], 1.1),
    "long cross-entropy": (kernels.cross_entropy, [f32(2048, 128_256), wb.spec((2048,), "int64")], 1.1),
    "batch norm": (lambda X: programs.normalized(X, axis=(0, 2, 3)), [f32(64, 64, 256, 256)], 1.55),
    "group norm": (programs.group_norm, [f32(256, 32, 32, 32)], 1.1),
    "instance norm": (programs.instance_norm, [f32(128, 128, 126, 126)], 1.1),
    "moments": (programs.moments, [f32(1 << 18, 512)], 1.12),
    "minimum and maximum": (programs.rescaled, [f32(8192, 8192)], 1.55),
    "triplet loss": (programs.triplet_loss, [f32(32_768, 8192)] * 3, 1.1),
    "mean of a pool": (lambda X: programs.pooled(X).mean((2, 3)), [f32(128, 64, 256, 256)], 1.1),
    "mean of a layer norm": (lambda X: programs.normalized(X).mean(1), [f32(256, 197, 768)], 1.4),
    "pool of a group norm": (
        lambda X: programs.pooled(programs.group_norm(X, groups=32)),
        [f32(256, 128, 32, 32)],
        1.3,
    ),
    "two products with one matrix": (lambda A, x: A.T @ (A @ x), [f32(65_536, 2048), f32(2048)], 1.25),
    "cosine": (lambda A, B: (A @ B) / np.sqrt((A @ A) * (B @ B)), [f32(1 << 26)] * 2, 1.1),
    "short interleaved runs": (lambda X: X.sum((0, 2)), [f32(4096, 2048, 5)], 1.2),
    "channels-last group norm": (
        lambda X: programs.normalized(X, axis=(1, 3)),
        [f16(32, 4096, 32, 10)],
        1.65,
    ),
    "scales by groups": (programs.quantized, [f16(16_384, 8192)], 1.1),
    "condition and branch": (programs.safe_inverse_norm, [f32(16_384, 4096)], 1.1),
    "short odd rows": (lambda X: X.sum(1), [f32(1 << 20, 33)], 1.1),
    "softmax of a transpose": (lambda X: programs.softmax(X.T), [f32(4096, 16_384)], 1.7),
}


@pytest.mark.parametrize("name", PASSES)
def test_a_reduction_makes_no_more_passes_than_it_must(name):
    function, specs, most = PASSES[name]
    assert copies(kernel_of(function, specs)) <= most


N = 65_536
N_BODY = [
    (programs.n_body, lambda n: (f32(n, 3), f32(n)), 5.7),  # a square root and a division, not `rsqrt`
    (programs.n_body_by_elements, lambda n: (f32(n, 3), f32(n)), 3.7),
    (programs.n_body_by_coordinates, lambda n: (f32(n),) * 4, 3.2),
]


@pytest.mark.parametrize(("function", "specs", "most_ms"), N_BODY)
def test_n_body_computes_each_pair_once_and_stores_none(function, specs, most_ms):
    profile = kernel_of(function, specs(N)).predict()
    assert profile.time_ms < most_ms
    assert profile.bytes < N * N / 20
    kernel_of(function, specs(301)).check()


def test_one_n_body_kernel_serves_every_size():
    kernel = kernel_of(programs.n_body_by_elements, (f32(sympy.Symbol("n"), 3), f32(sympy.Symbol("n"))))
    for n in (1, 515):
        kernel.check(np.random.default_rng(n).random((n, 3), np.float32), np.ones(n, np.float32))


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (programs.int4_product, "uint8"),
        (programs.int4_product, "int32"),
        (programs.int4_product_in_numpy, "uint8"),
    ],
)
@pytest.mark.parametrize(("rows", "most_ms"), [(1, 0.024), (4, 0.036)])
def test_packed_weights_are_unpacked_on_the_chip(function, dtype, rows, most_ms):
    profile = kernel_of(function, int4(rows, 14_336, 4096, dtype)).predict()
    assert profile.time_ms < most_ms
    assert profile.bytes < 1.05 * 14_336 * 4096 / 2
    kernel_of(function, int4(rows, 1101, 128, dtype)).check()


# Small arguments that still take the step named.
SMALL = {
    "softmax": (programs.softmax, [f32(2, 40_001)], "online"),
    "half softmax of columns": (lambda X: programs.softmax(X, axis=0), [f16(2500, 18)], "stack"),
    "batch norm": (lambda X: programs.normalized(X, axis=(0, 2)), [f32(34, 2, 1001)], "online"),
    "moments": (programs.moments, [wb.spec((2100, 5), "float64")], "online"),
    "logsumexp": (programs.logsumexp, [f32(1, 40_000)], "online"),
    "integer range": (programs.rescaled, [wb.spec((201, 203), "int16")], "stack"),
    "instance norm": (programs.instance_norm, [f32(5, 3, 9, 11)], "compute_at"),
    "group norm": (programs.group_norm, [f16(3, 12, 5, 8)], "stage"),
    "mean of a pool": (lambda X: programs.pooled(X).mean((2, 3)), [f32(2, 3, 22, 26)], "stage"),
    "short interleaved runs": (lambda X: programs.normalized(X, axis=(0, 2)), [f32(150, 7, 3)], "online"),
    "scales by groups": (lambda X: programs.quantized(X, group=12), [f32(5, 36)], "compute_at"),
    "nearest": (programs.nearest, [f32(300, 2), f32(77, 2)], "stage"),
}


@pytest.mark.parametrize("name", SMALL)
def test_the_default_and_another_point_of_the_space_are_right(name):
    function, specs, step = SMALL[name]
    kernel, rng = kernel_of(function, specs), random.Random(0)
    assert step in steps_of(kernel)
    kernel.check()
    point = run_space(derive(kernel.graph, H100), wb.Schedule(kernel.graph), lambda k: rng.choice(k.labels))
    point.returned.build("sim").check(
        np.random.default_rng(0).normal(size=specs[0].shape).astype(specs[0].dtype.numpy), *specs[1:]
    )


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda X: programs.normalized(X).mean(1), (3, 101, 131)),
        (lambda X: programs.softmax(X, axis=1).max((0, 2)), (9, 5, 2001)),
        (lambda X: programs.pooled(programs.group_norm(X)), (2, 12, 30, 34)),
    ],
)
def test_a_reduction_of_normalised_rows_takes_them_a_tile_at_a_time(function, shape):
    kernel = kernel_of(function, [f32(*shape)], replace(H100, multiprocessors=1))
    assert "reduces first" in kernel.schedule.notes[-1]
    kernel.check(np.random.default_rng(0).normal(size=shape).astype(np.float32))


def test_a_row_that_fits_in_registers_keeps_its_two_passes():
    assert not steps_of(kernel_of(programs.normalized, [f32(4096, 4096)])) & {"online", "stack"}
