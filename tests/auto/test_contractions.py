"""A contraction gets a matmul's speed however it is spelt, and is right."""

import numpy as np
import pytest
import sympy
from numpy.lib.stride_tricks import sliding_window_view

import workbench as wb
from tests.auto.programs import f16, f32
from tests.auto.reduction_programs import int4_product_in_numpy


def bf16(*shape):
    return wb.spec(shape, "bfloat16")


def dequantized(A, B, T, S):
    k = wb.axis(A.shape[1], "k")
    return wb.compute((len(A), B.shape[1]), lambda i, j: wb.sum(A[i, k] * ((B[k, j] - T[j]) * S[j]), k))


def upper_triangle(A, B):
    k = wb.axis(A.shape[1], "k")
    return wb.compute((len(A), B.shape[1]), lambda i, j: wb.where(j >= i, wb.sum(A[i, k] * B[k, j], k), 0))


def named_products(A, B):
    P = A[:, :, None] * B
    return P.sum(axis=1)


def squares(count, spec):
    return lambda n: [spec(n, n)] * count


# Each spelling, its arguments for a side of n, and the matmuls of that size that it amounts to.
SPELLINGS = {
    "scaled terms": (lambda A, B: (A[:, None] * B * 0.125).sum(-1), squares(2, f16), 1),
    "named products": (named_products, squares(2, f16), 1),
    "mean": (lambda A, B: (A[:, :, None] * B).mean(1), squares(2, f16), 1),
    "dequantized": (dequantized, lambda n: [f32(n, n), f32(n, n), f32(n), f32(n)], 1),
    "scaled operand": (lambda X, W: (X * 2) @ W, squares(2, bf16), 1),
    "two layers": (lambda X, W, U: np.maximum(X @ W, 0) @ U, squares(3, bf16), 2),
    "masked results": (upper_triangle, squares(2, f32), 1),
    "masked by data": (lambda A, B, U: np.where(U > 0, A @ B, 0), squares(3, f16), 1),
    "scaled by data": (lambda A, B, U: (A[:, :, None] * B * U[:, None]).sum(1), squares(3, f32), 1),
    "one array thrice": (lambda A: A @ A + A, squares(1, f32), 1),
    "gathered columns": (lambda A, B: A @ B[:, (A[0] > 0) * wb.arange(len(A))], squares(2, f16), 1),
    "masked operand": (lambda A, B: np.tril(A) @ B, squares(2, f16), 1),
    "transposes": (lambda A, B: (A.T @ B.T).T, squares(2, f16), 1),
    "slices": (lambda A, B: A[1:, 1:] @ B[1:, 3:], squares(2, f32), 1),
    "joined": (lambda A, B: np.hstack([A, B]) @ np.vstack([B, A]), squares(2, f16), 2),
    "flattened": (lambda A, B: (A @ B).ravel(), squares(2, f16), 1),
    "heads": (lambda A, B: (A @ B).reshape(2, -1, 4, len(A) // 4).swapaxes(1, 2), squares(2, f16), 1),
    "two depths": (lambda A, B: np.tensordot(A, B), lambda n: [f16(n, 4, n // 4), f16(4, n // 4, n)], 1),
    "diagonal": (lambda A, d, B: np.einsum("ik,k,kj", A, d, B), lambda n: [f16(n, n), f16(n), f16(n, n)], 1),
    "centred": (lambda A: (A - A.mean(0)).T @ (A - A.mean(0)), squares(1, f32), 1),
    "int8 weights": (lambda X, W: X @ W, lambda n: [f16(n, n), wb.spec((n, n), "int8")], 1),
}


def predicted(program, *specs):
    kernel = program.kernel(*specs, target="sim")
    assert not any("could not" in note or "no tiles" in note for note in kernel.schedule.notes)
    return kernel.predict().time_ms


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_is_right_at_an_awkward_size(name):
    function, arguments, _ = SPELLINGS[name]
    wb.program(function).kernel(*arguments(44), target="sim").check()


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_is_predicted_near_the_plain_matmul(name):
    function, arguments, count = SPELLINGS[name]
    specs = arguments(2048)
    plain = wb.spec((2048, 2048), specs[0].dtype)
    assert predicted(wb.program(function), *specs) < 1.25 * count * predicted(wb.kernels.matmul, plain, plain)


def test_a_long_depth_is_shared_between_blocks():
    deep = predicted(wb.kernels.matmul, f32(256, 524_288), f32(524_288, 256))
    assert deep < 0.55 * predicted(wb.kernels.matmul, f32(4096, 4096), f32(4096, 4096))


@pytest.mark.parametrize(
    "nearest",
    [
        lambda X, C: ((X[:, None] - C) ** 2).sum(-1).argmin(1),
        lambda X, C: np.linalg.norm(X[:, None] - C, axis=-1).argmin(1),
    ],
)
def test_distances_to_centres_are_never_stored(nearest):
    program = wb.program(nearest)
    assert len(program.kernel(f32(1 << 20, 64), f32(256, 64), target="sim").functions) == 1
    x, c = (np.random.default_rng(n).integers(0, 4, (n, 11)).astype(np.float32) for n in (301, 37))
    kernel = program.kernel(x, c, target="sim")
    assert len(kernel.functions) == 1
    np.testing.assert_array_equal(kernel(x, c), nearest(x, c))  # with many ties


def test_an_operand_that_is_far_larger_than_its_inputs_is_never_stored():
    program = wb.program(lambda x, y, V: np.exp(-((x[:, None] - y) ** 2)) @ V)
    assert len(program.kernel(f32(65536), f32(65536), f32(65536, 512), target="sim").functions) == 1
    program.kernel(f32(50), f32(70), f32(70, 20), target="sim").check()


def test_a_16_bit_convolution_runs_on_tensor_cores():
    @wb.program
    def convolve(X, W):
        padded = np.pad(X, ((0, 0), (1, 1), (1, 1), (0, 0)))
        return np.einsum("nyxcrs,rscf->nyxf", sliding_window_view(padded, (3, 3), (1, 2)), W)

    kernel = convolve.kernel(f16(2, 9, 7, 11), f16(3, 3, 11, 24), target="sim")
    assert "mma.sync" in kernel.source
    kernel.check()


def test_packed_weights_are_unpacked_into_the_tensor_cores_tiles():
    program = wb.program(int4_product_in_numpy)
    kernel = program.kernel(f16(16, 4096), wb.spec((14336, 2048), "uint8"), f16(14336, 32), target="sim")
    assert "mma.sync" in kernel.source and all("parts" in array.name for array in kernel.variants.workspaces)
    assert [a.bytes_per_thread for a in kernel.predict().accesses if a.buffer == "W"] == [4, 4]
    program.kernel(f16(13, 256), wb.spec((70, 128), "uint8"), f16(70, 2), target="sim").check()


def test_an_operands_own_scale_stays_with_it():
    """Moved out of the sum, these scales would let the terms overflow."""
    program = wb.program(lambda A, B: (A * 1e-25) @ (B * 1e-25))
    a = np.full((16, 16), 1e25, np.float32)
    np.testing.assert_allclose(program.kernel(a, a, target="sim")(a, a), 16, rtol=1e-5)


def test_the_scale_of_a_float16_operand_leaves_the_sum_unrounded():
    x, w = np.full((16, 16), 300, np.float16), np.full((16, 16), 2**-10, np.float16)
    kernel = wb.program(lambda X, W: (X * 300) @ W).kernel(x, w, target="sim")
    assert "mma.sync" in kernel.source and (kernel(x, w) == np.float16(300 * 300 / 64)).all()


def test_int32_products_are_added_in_32_bits_and_wrap_as_in_numpy():
    a = np.random.default_rng(0).integers(-(2**31), 2**31, (40, 40)).astype(np.int32)
    kernel = wb.program(lambda A, B: A @ B).kernel(a, a, target="sim")
    assert "int result_acc[" in kernel.source
    np.testing.assert_array_equal(kernel(a, a), a @ a)


def test_a_third_factor_stays_in_its_place_and_the_notes_say_so():
    a, b, d = (
        np.full(shape, x, np.float32) for shape, x in (((32, 32), 1e25), ((32, 32), 1e-25), (32, 1e20))
    )
    kernel = wb.program(lambda A, B, D: (A[:, :, None] * B * D[:, None]).sum(1)).kernel(a, b, d, target="sim")
    np.testing.assert_allclose(kernel(a, b, d), 3.2e21, rtol=1e-5)
    assert "faster with parentheses" in str(kernel.schedule.notes)


def test_an_empty_sum_is_zero_whatever_its_factor():
    program, k = wb.program(lambda A, B, s: (A[:, :, None] * B * s).sum(1)), sympy.Symbol("k")
    kernel = program.kernel(f32(16, k), f32(k, 16), 1.0, target="sim")
    assert "moved out of the sum" in str(kernel.schedule.notes)
    assert not kernel(np.ones((16, 0), np.float32), np.ones((0, 16), np.float32), np.inf).any()


def test_only_a_value_whose_numpy_type_is_16_bits_is_rounded():
    x, w = np.full((16, 16), 300, np.float16), np.full((16, 16), 2**-10, np.float16)
    wide = wb.program(lambda X, W: (X.astype(np.float32) * 1000) @ W).kernel(x, w, target="sim")
    assert "mma.sync" not in wide.source and (wide(x, w) == 300_000 * 16 / 1024).all()
    narrow = wb.program(lambda X, W: (X * 1.001) @ W * np.float32(1))
    assert "mma.sync" in narrow.kernel(x, w, target="sim").source
    np.testing.assert_allclose(narrow.reference(x, w), 300 * 1.001 * 16 / 1024, rtol=1e-7)


def test_a_residual_stream_is_stored_and_not_recomputed_from_every_layer():
    @wb.program
    def layers(X, W):
        for _ in range(5):
            X = X + np.tanh((X - X.mean(-1, keepdims=True)) @ W)
        return X

    kernel = layers.kernel(f32(1024, 1024), f32(1024, 1024), target="sim")
    assert max(len(function.params) for function in kernel.functions) <= 5


def test_the_default_says_what_it_chose_and_what_kept_it_from_tensor_cores():
    kernel = wb.program(lambda A, B: abs(A[:, None] - B).sum(-1)).kernel(
        f16(64, 64), f16(64, 64), target="sim"
    )
    [note] = kernel.passes["schedule"].notes
    assert "is a matmul with rows i (64)" in note and "tensor cores only sum plain products" in note
    assert kernel.schedule.notes == (note,) and not kernel.schedule.min_blocks(1).notes
