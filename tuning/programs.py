"""Every program that is timed on a GPU, by the name that the records in data/ know it by."""

from dataclasses import replace

import numpy as np

import workbench as wb
from workbench.kernels import GALLERY, GalleryEntry, masked_attention

spec = wb.spec
_DERIVED = GALLERY["causal_attention"].schedule


@wb.program
def matmul_bias_gelu(A, B, bias):
    H = A @ B + bias
    Y = 0.5 * H * (1 + np.tanh(0.7978845608 * (H + 0.044715 * H * H * H)))
    return Y


@wb.program
def attention(Q, K, V):
    Y = masked_attention(Q, K, V, True)
    return Y


def _like(name, dtype, program=None):
    """A gallery entry with another dtype, perhaps another program, and no schedule by hand."""
    entry = GALLERY[name]

    def arguments(*sizes):
        return tuple(spec(array.shape, dtype) for array in entry.make_arguments(*sizes))

    return replace(entry, program=program or entry.program, schedule=_DERIVED, make_arguments=arguments)


VARIANTS = {
    "matmul_float16": _like("matmul", "float16"),
    "matmul_bfloat16": _like("matmul", "bfloat16"),
    "matmul_bias_gelu": _like("matmul_bias_relu", "bfloat16", matmul_bias_gelu),
    "attention": _like("causal_attention", "bfloat16", attention),
    "conv2d_float16": _like("conv2d", "float16"),
}


def accelerations(P):
    D = P[None] - P[:, None]
    return (D * (((D * D).sum(-1) + 1e-4) ** -1.5)[..., None]).sum(1)


def blur(image):
    taps, X = (1, 4, 6, 4, 1), np.pad(image, ((2, 2), (2, 2), (0, 0)), "edge").astype(np.float32)
    rows = sum(tap * X[:, n : n + image.shape[1]] for n, tap in enumerate(taps))
    return (sum(tap * rows[n : n + len(image)] for n, tap in enumerate(taps)) / 256).astype(np.uint8)


def nearest_centre(X, C):
    return ((X[:, None] - C) ** 2).sum(-1).argmin(1)


def max_pool(X):
    images, height, width = X.shape
    return X.reshape(images, height // 2, 2, width // 2, 2).max((2, 4))


def batch_norm(X):
    centred = X - X.mean((0, 2), keepdims=True)
    return centred / np.sqrt((centred * centred).mean((0, 2), keepdims=True) + 1e-5)


def adam_step(W, G, M, V):
    mean, square = 0.9 * M + 0.1 * G, 0.999 * V + 0.001 * G * G
    return W - 1e-3 * mean / (np.sqrt(square) + 1e-8), mean, square


def matvec(A, x):
    return A @ x


def batched_matmul(A, B):
    return A @ B.mT


def heat_3d(U):
    inside = slice(1, -1)
    sides = U[2:, inside, inside] + U[:-2, inside, inside] + U[inside, 2:, inside] + U[inside, :-2, inside]
    return 0.4 * U[inside, inside, inside] + 0.1 * (sides + U[inside, inside, 2:] + U[inside, inside, :-2])


def logistic_map(R):
    X = R
    for _ in range(32):
        X = (3 + R) * X * (1 - X)
    return X


def _outside(function, arguments, small, large):
    return GalleryEntry(wb.program(function), _DERIVED, arguments, {"small": small, "large": large})


# For the calibration. They have what its other cases lack, such as bytes, float64 and heavy arithmetic.
OUTSIDE = {
    entry.program.name: entry
    for entry in (
        _outside(accelerations, lambda n: (spec((n, 3)),), (70,), (16384,)),
        _outside(blur, lambda y, x: (spec((y, x, 3), "uint8"),), (9, 20), (2160, 3840)),
        _outside(nearest_centre, lambda n, k, d: (spec((n, d)), spec((k, d))), (40, 6, 8), (2**17, 256, 64)),
        _outside(max_pool, lambda *shape: (spec(shape, "float16"),), (2, 8, 20), (4096, 112, 112)),
        _outside(batch_norm, lambda *shape: (spec(shape),), (3, 4, 50), (64, 128, 3136)),
        _outside(adam_step, lambda n: (spec(n),) * 4, (1003,), (2**24 + 5,)),
        _outside(
            matvec, lambda m, k: (spec((m, k), "bfloat16"), spec(k, "bfloat16")), (9, 64), (14336, 4096)
        ),
        _outside(batched_matmul, lambda *shape: (spec(shape, "float16"),) * 2, (2, 32, 16), (96, 512, 64)),
        _outside(heat_3d, lambda n: (spec((n, n, n), "float64"),), (10,), (258,)),
        _outside(logistic_map, lambda n: (spec(n, "float64"),), (500,), (2**23,)),
    )
}

PROGRAMS = {**GALLERY, **VARIANTS, **OUTSIDE}
