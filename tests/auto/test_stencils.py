"""Default schedules of programs that read windows: right at awkward sizes, and predicted near a copy."""

import random
from importlib.util import find_spec

import numpy as np
import pytest
import sympy

import workbench as wb
from tests.auto.programs import f16, f32
from tests.auto.stencil_programs import blur, filtered, mapped, random_chain, windowed
from tests.support.quality import times_a_copy
from workbench.auto import derive
from workbench.search.space.knobs import run_space
from workbench.targets import H100


def u8(*shape):
    return wb.spec(shape, "uint8")


@pytest.mark.parametrize("spelling", ["axis", "float", "integer"])
@pytest.mark.parametrize("edge", ["clamp", 0, "valid"])
def test_a_separable_blur_is_one_launch_near_a_copy(edge, spelling):
    kernel = blur(edge, spelling).kernel(u8(4320, 7680, 3), f32(5), target="sim:h100")
    assert len(kernel.functions) == 1
    assert kernel.predict().time_ms < 0.12


def test_a_blur_keeps_its_clamped_windows_in_registers():
    kernel = blur("clamp", "axis").kernel(u8(4320, 7680, 3), f32(5), target="sim:h100")
    assert "computes its part of" in " ".join(kernel.schedule.notes)
    if find_spec("cuda"):
        assert kernel.compile().local_bytes == 0


@pytest.mark.parametrize("order", [(1, 0), (0, 1)])
@pytest.mark.parametrize("shape", [(1, 1, 3), (3, 2, 3), (9, 20, 3), (7, 13, 4)])
def test_a_clamped_blur_equals_numpy_on_images_smaller_than_its_window(order, shape):
    image = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    padded = np.pad(image.astype(int), [(2, 2), (2, 2), (0, 0)], mode="edge")
    windows = np.lib.stride_tricks.sliding_window_view(padded, (5, 5), axis=(0, 1))
    expected = (windows * np.outer([1, 4, 6, 4, 1], [1, 4, 6, 4, 1])).sum((-2, -1)) + 128 >> 8
    arguments = image, np.zeros(5, np.float32)
    kernel = blur("clamp", "integer", order).kernel(*arguments, target="sim")
    np.testing.assert_array_equal(kernel(*arguments), expected)


@pytest.mark.parametrize("edge", ["clamp", "wrap", 1.5])
def test_one_kernel_filters_every_size(edge):
    program = wb.program(lambda X, W: filtered(filtered(X, 1, edge, W), 0, edge, W))
    kernel = program.kernel(f32(*sympy.symbols("h w")), f32(5), target="sim")
    for shape in ((1, 1), (6, 8), (11, 517)):
        assert kernel.check(f32(*shape), f32(5)).comparison


# The input, the arguments of `windowed`, and the most time that it may take, in copies of its bytes.
POOLS = {
    "dilated max 1-D": (f32(64, 192, 65536), ("max", (8,), 1, 4, 3), 1.25),
    "padded max 2-D": (f32(32, 64, 512, 512), ("max", (4, 4), 1, 1), 1.1),
    "strided, dilated max 3-D": (f32(16, 32, 128, 128, 128), ("max", (3, 3, 3), 2, 1, 3), 1.5),
    "padded mean 1-D": (f32(64, 128, 65536), ("mean", (8,), 1, 4), 1.15),
    "wide mean 2-D": (f32(16, 64, 2048, 2048), ("mean", (11, 11), 11), 1.1),
    "wide, aligned mean": (f16(64, 64, 256, 256), ("mean", (16, 16), 16), 1.1),
    "strided mean 3-D": (f32(16, 32, 128, 128, 256), ("mean", (3, 3, 3), 2, 1), 1.1),
    "small planes": (f32(512, 512, 14, 14), ("max", (3, 3), 1, 1), 1.25),
    "channels last": (f16(128, 56, 56, 128), ("max", (3, 3), 2, 1, 1, 1), 1.1),
}


@pytest.mark.parametrize("name", POOLS)
def test_pooling_is_predicted_near_a_copy(name):
    spec, options, most = POOLS[name]
    program = wb.program(lambda X: windowed(X, *options))
    assert times_a_copy(program.kernel(spec, target="sim:h100")) < most
    small = (2, 9, 10, 24) if "last" in name else (2, 2, *(min(size, 35) for size in spec.shape[2:]))
    assert program.kernel(wb.spec(small, spec.dtype), target="sim").check().comparison


@pytest.mark.parametrize(
    ("image", "size", "options"),
    [
        (f32(16, 64, 512, 512), (3, 3), ()),
        (f32(32, 128, 128, 256), (3, 7), ()),
        (f32(32, 256, 64, 64), (3, 3), (1, 4, 4)),
        (f32(128, 56, 56, 128), (3, 3), (1, 1, 1, 1)),
    ],
)
def test_a_depthwise_filter_is_predicted_near_a_copy(image, size, options):
    weights = f32(image.shape[-1 if len(options) == 4 else 1], *size)
    kernel = wb.program(lambda X, W: windowed(X, W, size, *options)).kernel(image, weights, target="sim:h100")
    assert times_a_copy(kernel) < 1.1


def test_work_before_overlapping_windows_is_not_done_for_each_window():
    program = wb.program(lambda X: windowed(mapped(lambda x: x * wb.erf(x), X), "max", (3, 3), 1, 1))
    kernel = program.kernel(f32(64, 64, 128, 128), target="sim:h100")
    assert len(kernel.functions) == 1
    assert times_a_copy(kernel) < 1.1


@pytest.mark.parametrize("seed", range(24))
def test_random_points_for_random_chains_are_right(seed):
    rng = random.Random(seed)
    program, specs = random_chain(rng)
    plain = program.schedule(*specs)
    point = run_space(derive(plain.graph, H100), plain, lambda knob: rng.choice(knob.labels))
    assert point.returned.build("sim").check().comparison, point.config


@pytest.mark.parametrize("mode", ["edge", "constant", "reflect"])
@pytest.mark.parametrize("slides", [False, True])
def test_a_blur_in_numpy_is_as_fast(mode, slides):
    @wb.program
    def blurred(X, W):
        Y = X.astype(np.float32)
        for axis in (1, 0):
            Y = np.pad(Y, [(2 * (axis == d),) * 2 for d in range(3)], mode)
            windows = np.lib.stride_tricks.sliding_window_view(Y, 5, axis)
            Y = (
                windows @ W
                if slides
                else sum(w * windows[..., k] for k, w in enumerate((1, 4, 6, 4, 1))) / 16
            )
        return Y.astype(np.uint8)

    assert blurred.kernel(u8(4320, 7680, 3), f32(5), target="sim:h100").predict().time_ms < 0.12


@pytest.mark.parametrize("edge", ["clamp", "reflect", "symmetric"])
def test_idle_threads_past_the_edge_do_not_cost_a_chain_its_registers(edge):
    program = wb.program(lambda X, W: filtered(filtered(X, 0, edge, W), 1, edge, W))
    assert times_a_copy(program.kernel(f32(8191, 4288), f32(3), target="sim:h100")) < 1.1


def test_a_read_of_the_centre_shares_the_window_of_a_sum():
    program = wb.program(lambda X, W: mapped(np.subtract, X, filtered(X, 0, "clamp", W)))
    assert "X_local" in program.kernel(f32(4096, 4096), f32(5), target="sim:h100").source
    assert program.kernel(f32(7, 36), f32(5), target="sim").check().comparison


def test_a_window_that_cannot_be_held_costs_only_its_own_launch():
    @wb.program
    def mixed_edges(X):
        k = wb.axis(2, "k")
        Y = wb.compute(X.shape, lambda i, j: wb.sum(X[abs(i + k - 2), j % X.shape[1]], k), name="Y")
        return Y, X.T @ X

    kernel = mixed_edges.kernel(wb.spec((9, sympy.Symbol("n"))), target="sim")
    assert "Y keeps no windows in registers" in kernel.schedule.notes[0] and "X_shared" in kernel.source
