"""Default schedules of programs that differ from a plain kernel only in their spelling, and the time to CUDA.

    python -m tuning.benchmarks.phrasings

The kernels' times are predictions for an H100. The times to CUDA text are measured here.
"""

import itertools
import statistics
import time

import numpy as np
import pandas as pd

import workbench as wb
from tests.auto.reduction_programs import int4_product_in_numpy
from tests.support.convolutions import Layer
from tuning.programs import accelerations, blur, nearest_centre

spec = wb.spec


def components(x, y, z):
    dx, dy, dz = (u - u[:, None] for u in (x, y, z))
    pull = wb.rsqrt(dx * dx + dy * dy + dz * dz + 1e-4) ** 3
    return tuple((d * pull).sum(1) for d in (dx, dy, dz))


def squares(count, side, dtype="float32"):
    return [spec((side, side), dtype)] * count


def packed(rows):
    return spec((rows, 4096), "float16"), spec((14336, 2048), "uint8"), spec((14336, 32), "float16")


TRANSPOSED = Layer(128, 64, 64, (128, 128), (3, 3), stride=2, transposed=True)
PROGRAMS = {
    "float16 sum(A * B * 0.125)": (
        lambda A, B: (A[:, :, None] * B * 0.125).sum(1),
        squares(2, 2048, "float16"),
    ),
    "A @ ((B - T) * S)": (lambda A, B, T, S: A @ ((B - T) * S), [*squares(2, 2048), spec(2048), spec(2048)]),
    "bfloat16 (X * 2) @ W": (lambda X, W: (X * 2) @ W, squares(2, 4096, "bfloat16")),
    "bfloat16 relu(X @ W) @ U": (lambda X, W, U: np.maximum(X @ W, 0) @ U, squares(3, 4096, "bfloat16")),
    "triu(A @ B)": (lambda A, B: np.triu(A @ B), squares(2, 4096)),
    "256 x 524,288 x 256": (lambda A, B: A @ B, [spec((256, 524_288)), spec((524_288, 256))]),
    "transposed convolution": (TRANSPOSED.program(), TRANSPOSED.specs),
    "int4 times 1 row": (int4_product_in_numpy, packed(1)),
    "int4 times 16 rows": (int4_product_in_numpy, packed(16)),
    "nearest centre": (nearest_centre, [spec((1 << 20, 64)), spec((256, 64))]),
    "N-body, one output": (accelerations, [spec((65536, 3))]),
    "N-body, three outputs": (components, [spec(65536)] * 3),
    "blur": (blur, [spec((4320, 7680, 3), "uint8")]),
}


def elementwise(X, W, g, b):
    for _ in range(4):
        X = np.tanh(X * g + b) * 0.5 + X
    return X


def softmaxes(X, W, g, b):
    for _ in range(3):
        E = np.exp(X * g - X.max(-1, keepdims=True))
        X = E / E.sum(-1, keepdims=True) + b
    return X


def layer(X, W, g, b):
    centred = X - X.mean(-1, keepdims=True)
    Z = (centred / np.sqrt((centred**2).mean(-1, keepdims=True) + 1e-5) * g + b) @ W
    return X + 0.5 * Z * (1 + np.tanh(0.8 * (Z + 0.045 * Z**3)))


def to_cuda_ms(function, repeats, rows):
    """From a function that has never been traced to its default kernel's text."""

    def repeated(X, W, g, b):
        for _ in range(repeats):
            X = function(X, W, g, b)
        return X

    specs = spec((rows, 1024)), *squares(1, 1024), spec(1024), spec(1024)
    start = time.process_time()
    _ = wb.program(repeated).kernel(*specs, target="sim").source
    return 1e3 * (time.process_time() - start)


def main():
    kernels = {name: wb.program(f).kernel(*specs, target="sim:h100") for name, (f, specs) in PROGRAMS.items()}
    rows = {name: (kernel.predict().time_ms, len(kernel.functions)) for name, kernel in kernels.items()}
    print(pd.DataFrame.from_dict(rows, "index", columns=["predicted ms", "launches"]).round(4), end="\n\n")
    sizes = itertools.count(1024, 128)  # a new one each time, so that no cache helps
    times = {
        function.__name__: {
            f"{20 * repeats} operations": statistics.median(
                to_cuda_ms(function, repeats, next(sizes)) for _ in range(5)
            )
            for repeats in (1, 4, 16)
        }
        for function in (elementwise, softmaxes, layer)
    }
    print("Milliseconds to CUDA text, about:", pd.DataFrame(times).T.round(), sep="\n")


if __name__ == "__main__":
    main()
