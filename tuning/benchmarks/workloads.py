"""Programs from outside the gallery, one for each kind of computation, with arguments of any size."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

import numpy as np

import workbench as wb


@wb.program
def gate(X, B):
    return wb.compute(X.shape, lambda i, j: X[i, j] * wb.tanh(X[i, j] + B[j]), name="Y")


@wb.program
def unit_rows(X):
    k = wb.axis(X.shape[1], "k")
    S = wb.compute(X.shape[:1], lambda i: wb.sum(X[i, k] * X[i, k], k), name="S")
    return wb.compute(X.shape, lambda i, j: X[i, j] * wb.rsqrt(S[i]), name="Y")


@wb.program
def distances(P, Q):
    k = wb.axis(P.shape[1], "k")
    return wb.compute((P.shape[0], Q.shape[0]), lambda i, j: wb.sum(wb.abs(P[i, k] - Q[j, k]), k), name="D")


@wb.program
def chain(X, *, length):
    """Here it is the program that grows, and not the data."""

    def link(T):
        return wb.compute(T.shape, lambda i: wb.abs(T[i]) * 0.5 - X[i])

    T = X
    for _ in range(length):
        T = link(T)
    return T


@wb.program
def whitened_scores(X, W):
    """Whole arrays: statistics along both axes, and a product."""
    Z = (X - X.mean(axis=0)) / np.sqrt(X.var(axis=0) + 1e-3)
    S = np.tanh(Z @ W)
    return S - S.max(axis=1, keepdims=True)


@wb.program
def energy(X):
    return np.cumsum(X * X)


@wb.program
def moving_average(X):
    def compose(first, then):
        return first[0] * then[0], first[1] * then[0] + then[1]

    return wb.scan(compose, (np.full_like(X, 0.9), 0.1 * X), axis=1)[1]


@wb.program
def cluster_sums(X, labels):
    return wb.zeros((100, X.shape[1]), X.dtype).at[labels].add(X)


@wb.program
def segment_peaks(starts, X):
    def segment(i):
        k = wb.axis(starts[i + 1], "k", start=starts[i])
        return wb.max(wb.abs(X[k]), k)

    return wb.compute((starts.shape[0] - 1,), segment, name="P")


@wb.program
def best_matches(S):
    return wb.top_k(np.abs(S), 12)


@wb.program
def window_attention(Q, K, V):
    behind = wb.arange(Q.shape[1])[:, None] - wb.arange(K.shape[1])
    S = np.where((behind >= 0) & (behind < 200), Q @ K.mT * 0.125, -np.inf)
    E = np.exp(S - S.max(axis=-1, keepdims=True))
    return (E / E.sum(axis=-1, keepdims=True)) @ V


@cache
def torch_block():
    from torch import nn

    return wb.from_torch(
        nn.Sequential(nn.LayerNorm(48), nn.Linear(48, 96), nn.GELU(), nn.Linear(96, 48)).requires_grad_(False)
    )


ROW_PEAKS = """
__global__ void row_peaks(const float* X, float* P, int cols) {
    __shared__ float part[THREADS];
    float peak = 0;
    for (int j = threadIdx.x; j < cols; j += THREADS) peak = fmaxf(peak, fabsf(X[blockIdx.x * cols + j]));
    part[threadIdx.x] = peak;
    for (int half = THREADS / 2; half > 0; half /= 2) {
        __syncthreads();
        if (threadIdx.x < half) part[threadIdx.x] = fmaxf(part[threadIdx.x], part[threadIdx.x + half]);
    }
    if (threadIdx.x == 0) P[blockIdx.x] = part[0];
}"""


def row_peaks(X, P, cols):
    P[:] = np.abs(X).max(axis=1)


def floats(*shape, dtype=np.float32):
    return np.random.default_rng(0).standard_normal(shape, np.float32).astype(dtype, copy=False)


def segments(count):
    starts = np.append(0, np.cumsum(np.random.default_rng(0).geometric(1 / 40, count))).astype(np.int32)
    return starts, floats(starts[-1])


def labelled_rows(count):
    return floats(count, 24), np.random.default_rng(0).integers(0, 100, count)


@dataclass(frozen=True)
class Workload:
    """A program, and its arguments for a size. `sizes` are a tiny, a small and a large one."""

    program: wb.Program | None  # None for `torch_block`, which loads PyTorch
    arguments: Callable[[int], tuple]
    sizes: tuple[int, int, int]
    constants: Callable[[int], dict] = field(default=lambda _: {})


WORKLOADS = {
    "gate": Workload(gate, lambda n: (floats(n, 1500), floats(1500)), (1, 3, 1000)),
    "unit_rows": Workload(unit_rows, lambda n: (floats(n, 700),), (2, 5, 2000)),
    "distances": Workload(distances, lambda n: (floats(n, 96), floats(400, 96)), (2, 10, 500)),
    "chain": Workload(chain, lambda _: (floats(5000),), (2, 4, 20), lambda n: {"length": n}),
    "whitened_scores": Workload(whitened_scores, lambda n: (floats(n, 72), floats(72, 40)), (5, 50, 7000)),
    "torch_block": Workload(None, lambda n: (floats(n, 48),), (3, 30, 3000)),
    "energy": Workload(energy, lambda n: (floats(n),), (70, 3000, 1_500_000)),
    "moving_average": Workload(moving_average, lambda n: (floats(12, n),), (7, 300, 90_000)),
    "cluster_sums": Workload(cluster_sums, labelled_rows, (7, 150, 50_000)),
    "segment_peaks": Workload(segment_peaks, segments, (3, 70, 30_000)),
    "best_matches": Workload(best_matches, lambda n: (floats(6, n),), (20, 500, 70_000)),
    "window_attention": Workload(
        window_attention, lambda n: (floats(2, n, 64, dtype=np.float16),) * 3, (16, 50, 600)
    ),
}
