import random
from dataclasses import replace

import numpy as np
import pytest

import workbench as wb
from tests.auto.programs import f32
from tests.support.convolutions import Layer, random_layer
from workbench.auto import default_schedule, derive
from workbench.search.space.knobs import run_space
from workbench.targets import H100

LARGE = {
    "plain": Layer(32, 64, 128, (128, 128), (3, 3)),
    "few channels": Layer(128, 3, 16, (16, 64, 64), (3, 3, 3)),
    "strided": Layer(32, 64, 128, (56, 56), (3, 3), stride=2, pad=1),
    "tiny images": Layer(64, 512, 512, (7, 7), (3, 3), pad=1),
    "dilated": Layer(32, 32, 64, (131072,), (5,), dilation=3),
    "grouped": Layer(32, 128, 128, (64, 64), (3, 3), pad=1, groups=4),
    "transposed": Layer(128, 64, 64, (128, 128), (3, 3), stride=2, transposed=True),
    "transposed in 3-D": Layer(16, 32, 64, (16, 32, 32), (3, 3, 3), 2, 1, transposed=True, extra=1),
    "channels last": Layer(32, 64, 64, (56, 56), (3, 3), pad=1, channels_last=True),
    "pooled": Layer(128, 8, 64, (256, 256), (3, 3), then="pool 4"),
    "least channel": Layer(128, 16, 64, (256, 256), (3, 3), then="channels"),
    "averaged": Layer(128, 8, 64, (256, 256), (3, 3), then="pixels"),
    "pooled and averaged": Layer(
        64, 4, 16, (16, 32, 32), (3, 3, 3), 2, 1, transposed=True, then="pool, pixels"
    ),
}
SLOW_MEMORY = replace(H100, bandwidth=H100.bandwidth / 10**5)  # small layers get the plans of large ones


@pytest.mark.parametrize("name", LARGE)
def test_a_convolution_is_predicted_near_a_matmul_of_its_useful_products(name):
    layer, side = LARGE[name], f32(4096, 4096)
    matmul_ms = (
        wb.kernels.matmul.kernel(side, side, target="sim").predict().time_ms * layer.products / 4096**3
    )
    assert layer.program().kernel(*layer.specs, target="sim").predict().time_ms < 1.4 * matmul_ms


@pytest.mark.parametrize("seed", range(30))
def test_any_layer_gets_right_kernels_with_no_fallback(seed):
    rng = random.Random(seed)
    layer = random_layer(rng)
    plain = layer.program().schedule(*layer.specs)
    point = run_space(derive(plain.graph, H100), plain, lambda knob: rng.choice(knob.labels))
    assert not any("could not" in note for note in point.returned.notes), layer
    assert point.returned.build("sim").check().comparison, layer


@pytest.mark.parametrize(
    ("then", "target", "note"),
    [
        ("batch norm", H100, "and stores them for its other readers"),
        ("group norm", SLOW_MEMORY, "is computed again"),
        ("logsumexp", H100, "does not wait for"),
        ("pool, pixels", SLOW_MEMORY, "is computed where it is read"),
        ("batch norm, pool, pool", SLOW_MEMORY, "is computed again"),
        ("softmax, pool, pool", SLOW_MEMORY, "is computed again"),
    ],
)
def test_readers_in_a_convolutions_launch_are_right_far_from_zero(then, target, note):
    layer = Layer(2, 2, 8, (9, 14), (3, 3), 2, 1, transposed=True, then=then)
    schedule = default_schedule(layer.program().schedule(*layer.specs), target)
    assert any(note in each for each in schedule.notes) and "could not" not in str(schedule.notes)
    rng = np.random.default_rng(0)
    X, W, bias = (rng.standard_normal(spec.shape, np.float32) for spec in layer.specs)
    assert schedule.build("sim").check(X, W, bias + 1000).comparison


def test_a_very_shallow_convolution_is_not_stored_for_its_norm():
    layer = Layer(128, 2, 16, (128, 128), (3, 3), 2, 1, transposed=True, then="batch norm")
    profile = layer.program().kernel(*layer.specs, target="sim").predict()
    result_bytes = 4 * layer.batch * layer.filters * np.prod(layer.output)
    assert sum(launch.work.dram_writes for launch in profile.launches) < 1.5 * result_bytes  # stored, 2
