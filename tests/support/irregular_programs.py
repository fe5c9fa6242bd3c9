"""Scans, scatters, ragged loops, iterations and rankings, with arguments and NumPy equivalents."""

from itertools import pairwise

import numpy as np

import workbench as wb

rng = np.random.default_rng(0)


def floats(*shape, dtype=np.float32):
    return rng.standard_normal(shape).astype(dtype)


def spmv(starts, columns, values, x):
    def row(i):
        k = wb.axis(starts[i + 1], "k", start=starts[i])
        return wb.sum(values[k] * x[columns[k]], k)

    return wb.compute((starts.shape[0] - 1,), row, name="Y")


def spmm(starts, columns, values, X):
    def element(i, j):
        k = wb.axis(starts[i + 1], "k", start=starts[i])
        return wb.sum(values[k] * X[columns[k], j], k)

    return wb.compute((starts.shape[0] - 1, X.shape[1]), element, name="Y")


def csr(lengths, *shape, dtype=np.int32):
    starts = np.append(0, np.cumsum(lengths)).astype(dtype)
    return starts, rng.integers(0, shape[0], starts[-1]).astype(dtype), floats(starts[-1]), floats(*shape)


def csr_product(starts, columns, values, X):
    return np.array([values[a:b] @ X[columns[a:b]].astype(np.float64) for a, b in pairwise(starts)])


def segment_argmax(starts, X):
    def row(i):
        k = wb.axis(starts[i + 1], "k", start=starts[i])
        return wb.argmax(X[k], k)

    return wb.compute((starts.shape[0] - 1,), row)


def prefix_sums(X, L):
    return np.where(wb.arange(X.shape[1]) < L[:, None], X, 0).sum(1)


def band(X):
    def element(i):
        k = wb.axis(wb.minimum(i + 3, len(X)), start=wb.maximum(i - 2, 0))
        return wb.sum(X[k], k)

    return wb.compute(X.shape, element)


def variance(X):
    def merge(a, b):
        count, gap = a[0] + b[0], b[1] - a[1]
        return count, a[1] + gap * b[0] / count, a[2] + b[2] + gap * gap * a[0] * b[0] / count

    def row(i):
        k = wb.axis(X.shape[1])
        count, _, squares = wb.reduce((1.0, X[i, k], 0.0), k, init=(0.0, 0.0, 0.0), combine=merge)
        return squares / count

    return wb.compute(X.shape[:1], row)


def sum_from_ten(X):
    k = wb.axis(X.shape[1])
    return wb.compute(X.shape[:1], lambda i: wb.reduce(X[i, k], k, init=10, combine=lambda a, b: a + b))


def decay(A, B):
    return wb.scan(lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1]), (A, B), axis=-1)[1]


def histogram(X):
    return wb.zeros((256,), "int32").at[X].add(1)


def collatz_steps(N):
    def step(s):
        return wb.where(s[0] % 2 == 0, s[0] // 2, 3 * s[0] + 1), s[1] + 1

    return wb.compute(
        N.shape, lambda i: wb.iterate(step, (N[i], 0), limit=1000, until=lambda s: s[0] == 1)[1]
    )


def collatz(n):
    return 0 if n == 1 else 1 + collatz(n // 2 if n % 2 == 0 else 3 * n + 1)


def mandelbrot(R, C):
    def escape(i, j):
        def step(s):
            return s[0] * s[0] - s[1] * s[1] + C[j], 2 * s[0] * s[1] + R[i], s[2] + 1

        return wb.iterate(step, (0.0, 0.0, 0), 1000, until=lambda s: s[0] * s[0] + s[1] * s[1] > 4)[2]

    return wb.compute((len(R), len(C)), escape)


def centres(X):
    """A loop with a reduction in each step."""

    def row(i):
        return wb.iterate(lambda c: c + 0.5 * (X[i] - c).mean(), 0.0, 30)

    return wb.compute(X.shape[:1], row)


def updated(ufunc, X, index, values):
    X = X.copy()
    ufunc.at(X, index, values) if ufunc else X.__setitem__(index, values)
    return X


def indices(count, bound, dtype=np.int32):
    return rng.integers(-bound, bound, count).astype(dtype)


def scatter_case(op, ufunc, dtype, shape=(50,), count=300):
    X, V = ((floats(*dims) * 9).astype(dtype) for dims in (shape, (count, *shape[1:])))
    return (
        lambda X, J, V: getattr(X.at[J], op)(V),
        (X, indices(count, shape[0]), V),
        lambda *a: updated(ufunc, *a),
    )


def append(cache, new, at):
    return cache.at[wb.arange(len(cache)), :, at].set(new)


def softmax(X):
    E = np.exp(X - X.max(-1, keepdims=True))
    return E / E.sum(-1, keepdims=True)


def normalized(X):
    return (X - X.mean(-1, keepdims=True)) / X.std(-1, keepdims=True)


STARTS = np.array([0, 3, 3, 40, 41, 300], np.int64)
# By name: the function, its arguments, and the same in NumPy if the function does not run there.
CASES = {
    "cumsum of rows": (lambda X: np.cumsum(X, 1), [floats(37, 1000)], None),
    "cumsum of short rows": (lambda X: X.cumsum(-1), [floats(700, 3)], None),
    "cumsum of columns": (lambda X: np.cumsum(X, 0), [floats(3001, 44)], None),
    "cumsum of a vector": (lambda X: np.cumsum(X), [floats(70_001)], None),
    "cumsum of bytes": (lambda X: np.cumsum(X), [indices(50_000, 100, np.int8)], None),
    "reversed cumsum": (lambda X: np.cumsum(X[:, ::-1], 1)[:, ::-1] * 2, [floats(3, 40_000)], None),
    "cumprod": (lambda X: np.cumprod(1 + X / 50, 1), [floats(4, 5, 60)], None),
    "running maximum": (lambda X: np.maximum.accumulate(X), [floats(999, 2, dtype=np.float16)], None),
    "running log-sum-exp": (lambda X: np.logaddexp.accumulate(X, 1), [floats(5, 300)], None),
    "recurrence": (decay, [np.abs(floats(2, 30_000)) % 1, floats(2, 30_000)], None),
    "cumsum of a softmax": (lambda X: softmax(X).cumsum(1), [floats(9, 500)], None),
    "histogram": (histogram, [indices(99_999, 128, np.uint8)], lambda X: np.bincount(X, minlength=256)),
    "bincount": (lambda X, W: np.bincount(X, W, 7), [np.abs(indices(999, 6)), floats(999)], None),
    "scatter add": scatter_case("add", np.add, np.float32),
    "scatter add of rows": scatter_case("add", np.add, np.float32, (40, 64)),
    "scatter add of int64": scatter_case("add", np.add, np.int64, count=30_000),
    "scatter add of int8": scatter_case("add", np.add, np.int8),
    "scatter max": scatter_case("max", np.maximum, np.float32, count=30_000),
    "scatter min of float16": scatter_case("min", np.minimum, np.float16),
    "scatter set": scatter_case("set", None, np.float32, (20, 12)),
    "scatter set of a flag": (
        lambda J: wb.zeros(99, bool).at[J].set(True),
        [indices(70, 99)],
        lambda J: updated(None, np.zeros(99, bool), J, True),
    ),
    "append": (
        append,
        [floats(3, 4, 20, 16), floats(3, 4, 16), indices(3, 20)],
        lambda C, V, J: updated(None, C, (np.arange(3), slice(None), J), V),
    ),
    "append at a number": (
        lambda C, V, at: C.at[:, at].set(V),
        [floats(3, 20, 16), floats(3, 16), -2],
        lambda C, V, at: updated(None, C, (slice(None), at), V),
    ),
    "CSR": (spmv, csr([3, 0, 17, 1, 0, 90] * 9, 70), csr_product),
    "CSR with huge rows": (spmv, csr([3, 9000, 0, 5, 70_000, *[7] * 9000], 70, dtype=np.int64), csr_product),
    "CSR times a matrix": (spmm, csr([3, 0, 17, 9000, 0, 90] + [2] * 300, 70, 24), csr_product),
    "argmax of segments": (
        segment_argmax,
        [STARTS, floats(300)],
        lambda S, X: [a + (X[a:b].argmax() if a < b else 0) for a, b in pairwise(S)],
    ),
    "prefix sums": (prefix_sums, [floats(6, 5000), np.array([0, 1, 5000, 7777, -3, 700], np.int32)], None),
    "band": (band, [floats(100)], lambda X: np.convolve(X, np.ones(5), "same")),
    "variance": (variance, [floats(7, 900)], lambda X: X.var(1)),
    "sum from ten": (sum_from_ten, [floats(7, 900)], lambda X: X.sum(1) + 10),
    "Collatz": (collatz_steps, [np.arange(1, 200)], lambda N: list(map(collatz, N))),
    "loop of means": (centres, [floats(9, 40)], lambda X: X.mean(1)),
    "top 5": (lambda X: wb.top_k(X, 5), [floats(3, 40).round()], None),
    "top 50": (lambda X: wb.top_k(X, 50), [floats(30_001).round(1)], None),
    "top 3 of bytes": (lambda X: wb.top_k(X, 3)[1], [indices((2, 2, 999), 128, np.int8)], None),
    "softmax of long rows": (softmax, [floats(2, 70_000)], None),
    "norm of long rows": (normalized, [floats(3, 50_001)], None),
}
