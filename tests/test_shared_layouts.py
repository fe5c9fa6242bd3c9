"""Swizzles, `wgmma` operands and tensor maps, against the tables of the PTX manual."""

import numpy as np
import pytest

from workbench.errors import ArgumentError
from workbench.shared_layouts import SWIZZLES, MatrixDescriptor, TensorMap, pattern_bytes, swizzled


@pytest.mark.parametrize(("swizzle", "bits"), [(0, 0), (32, 1), (64, 2), (128, 3)])
def test_a_swizzle_xors_the_bits_from_7_into_those_from_4(swizzle, bits):
    addresses = np.arange(4096)
    expected = addresses ^ (addresses >> 7 & 2**bits - 1) << 4
    np.testing.assert_array_equal(swizzled(addresses, swizzle), expected)
    period = pattern_bytes(swizzle)
    np.testing.assert_array_equal(swizzled(addresses + period, swizzle), expected + period)


def cute(index, shape, strides):
    """The offset of an index in one mode of a CuTe layout."""
    return sum(part * stride for part, stride in zip(np.unravel_index(index, shape, order="F"), strides))


@pytest.mark.parametrize("swizzle", SWIZZLES)
@pytest.mark.parametrize("is_k_major", [True, False])
def test_operands_have_the_canonical_layouts(swizzle, is_k_major):
    t, lbo, sbo, w = 8, 4096, 512, max(swizzle // 16, 1)  # in float16 elements, and in chunks
    if is_k_major:
        modes = ((8, 16), (w * t, sbo)), ((t, 2), (1, t if swizzle else lbo))
    else:
        modes = ((t, w, 16 // w), (1, t, lbo if swizzle else sbo)), ((8, 2), (w * t, sbo if swizzle else lbo))
    plain = cute(np.arange(128), *modes[0])[:, None] + cute(np.arange(16), *modes[1])
    descriptor = MatrixDescriptor(2048, 2 * lbo, 2 * sbo, swizzle)
    np.testing.assert_array_equal(descriptor.operand(128, 2, is_k_major), swizzled(2048 + 2 * plain, swizzle))


def test_a_descriptor_packs_into_64_bits():
    descriptor = MatrixDescriptor(0x1C00, 8192, 1024, 128)
    assert descriptor.bits == 0x4000_0040_0200_01C0
    assert MatrixDescriptor.from_bits(descriptor.bits) == descriptor


def test_a_box_over_the_edge_has_the_elements_of_a_padded_array():
    array = np.arange(1, 1 + 3 * 5 * 24, dtype=np.int16).reshape(3, 5, 24)
    tensor = TensorMap.of_array("int16", array.shape, (2, 4, 16), swizzle=32)
    offsets, inside = tensor.global_offset((np.array([0, 16]), -1, 2), np.arange(0, 256, 2)[:, None])
    boxes = np.where(inside, array.take(offsets // 2, mode="clip"), 0).T.reshape(2, 2, 4, 16)
    padded = np.pad(array, ((0, 1), (1, 0), (0, 8)))
    np.testing.assert_array_equal(boxes, [padded[2:4, :4, :16], padded[2:4, :4, 16:]])
    assert tensor.box_bytes == 256


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (("complex64", (8, 8), (8, 8)), "cannot hold"),
        (("float32", (4,) * 6, (4,) * 6), "6 dimensions"),
        (("float32", (8, 8), (8,)), "box of 1"),
        (("float32", (0, 8), (8, 8)), "sizes"),
        (("float16", (8, 12), (8, 8)), "multiple of 16"),
        (("float32", (512, 8), (512, 8)), "between 1 and 256"),
        (("float32", (8, 8), (8, 2)), "has 8 bytes"),
        (("float32", (8, 8), (8, 8), 16), "no swizzle of 16"),
        (("float32", (8, 64), (8, 64), 128), "has 256 bytes"),
    ],
)
def test_a_tensor_map_keeps_to_the_drivers_limits(arguments, reason):
    with pytest.raises(ArgumentError, match=reason):
        TensorMap.of_array(*arguments)
