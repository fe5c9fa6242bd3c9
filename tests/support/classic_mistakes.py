"""Mistakes that people make in CUDA, each with its correction.

`«wrong¦right»` marks what differs between the two, and `// here` the lines where the fault may be reported.
A race has two such lines, unless both accesses are on one.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import workbench as wb

_HEAD = """\
#include <cassert>
__global__ void kernel(const float* x, float* y, int* c, int n) {
    int t = threadIdx.x, i = blockIdx.x * blockDim.x + t;
"""


@dataclass(frozen=True)
class Mistake:
    """The body of a kernel on `x` and `y` of `n` floats, and `c` of 16 zeros."""

    kind: str
    body: str
    expected: Callable  # the new start of y or of c, by name, from x
    n: int = 128
    grid: int | tuple = 2
    block: int | tuple = 64
    shared: tuple[int, int] = (0, 0)
    before: str = ""

    def source(self, corrected):
        text = self.before + _HEAD + self.body.strip("\n") + "\n}"
        return re.sub("«(.*?)¦(.*?)»", r"\2" if corrected else r"\1", text, flags=re.DOTALL)

    def build(self, corrected, target):
        code = wb.from_cuda(self.source(corrected))
        return code.build(self.grid, self.block, self.shared[corrected], target=target)

    def arguments(self):
        x = np.random.default_rng(0).permutation(self.n).astype(np.float32) % 16
        return x, np.zeros_like(x), np.zeros(16, np.int32), self.n

    def reference(self, x, y, c, n):
        for name, value in self.expected(x).items():
            {"y": y, "c": c}[name][: np.size(value)] = np.ravel(value)


def copy(x):
    return {"y": x}


def block_sums(x):
    return {"y": x.reshape(-1, 64).sum(1)}


def total(x):
    return {"y": x.sum()}


def reversed_blocks(x):
    return {"y": x.reshape(-1, 64)[:, ::-1]}


def histogram(x):
    return {"c": np.bincount(x.astype(int), minlength=16)}


def square_of(x):
    return {"y": x.reshape(16, 16) @ x.reshape(16, 16)}


BOUNDS = {
    "no guard": Mistake("out of bounds", "«¦if (i < n) »y[i] = x[i];  // here", copy, n=100),
    "guard off by one": Mistake("out of bounds", "if (i «<=¦<» n) y[i] = x[i];  // here", copy, n=100),
    "guard on the thread": Mistake("out of bounds", "if («t¦i» < n) y[i] = x[i];  // here", copy, n=100),
    "load before the guard": Mistake(
        "out of bounds",
        """
    __shared__ float s[64];
    s[t] = «x[i]¦i < n ? x[i] : 0»;  // here
    __syncthreads();
    if (i < n) y[i] = s[t ^ 1];""",
        lambda x: {"y": x.reshape(-1, 2)[:, ::-1]},
        n=100,
    ),
    "left neighbour of the first": Mistake(
        "out of bounds",
        "y[i] = x[i] - («x[i - 1]¦i > 0 ? x[i - 1] : 0»);  // here",
        lambda x: {"y": np.diff(x, prepend=0)},
    ),
    "unsigned index below zero": Mistake(
        "out of bounds",
        """
    «unsigned¦int» left = i - 1;
    y[i] = left >= 0 ? x[left] : 0;  // here""",
        lambda x: {"y": [0, *x[:-1]]},
    ),
    "reversal off by one": Mistake(
        "out of bounds", "y[i] = x[n - i«¦ - 1»];  // here", lambda x: {"y": x[::-1]}
    ),
    "remainder of a negative index": Mistake(
        "out of bounds", "y[i] = x[(i - 1«¦ + n») % n];  // here", lambda x: {"y": np.roll(x, 1)}
    ),
    "wrong row length": Mistake(
        "out of bounds",
        """
    int row = i / 8, column = i % 8;
    y[i] = x[row * «16¦8» + column];  // here""",
        copy,
    ),
    "or in a guard": Mistake(
        "out of bounds",
        """
    int row = threadIdx.y;
    if (row < 10 «||¦&&» t < 16) y[row * 16 + t] = x[row * 16 + t];  // here""",
        copy,
        n=160,
        grid=1,
        block=(16, 16),
    ),
    "unrolled tail": Mistake(
        "out of bounds",
        """
    for (int k = 0; k < 4; ++k)
        if (4 * i«¦ + k» < n) y[4 * i + k] = x[4 * i + k];  // here""",
        copy,
        n=130,
    ),
    "vector tail": Mistake(
        "out of bounds",
        """
    if (4 * i«¦ + 3» < n) ((float4*)y)[i] = ((const float4*)x)[i];  // here
    else for (int k = 4 * i; k < n; ++k) y[k] = x[k];""",
        copy,
        n=130,
    ),
    "bytes added to a pointer": Mistake(
        "out of bounds", "y[i] = *(x + i« * sizeof(float)¦»);  // here", copy
    ),
    "bin from data": Mistake(
        "out of bounds",
        "atomicAdd(&c[«(int)x[i] + 1¦min((int)x[i] + 1, 15)»], 1);  // here",
        lambda x: histogram(np.minimum(x + 1, 15)),
    ),
    "global index in a tile": Mistake(
        "out of bounds",
        """
    __shared__ float s[64];
    s[«i¦t»] = x[i];  // here
    __syncthreads();
    y[i] = s[63 - t];""",
        reversed_blocks,
    ),
    "tile smaller than the block": Mistake(
        "out of bounds",
        """
    __shared__ float s[«32¦64»];
    s[t] = x[i];  // here
    __syncthreads();
    y[i] = s[blockDim.x - 1 - t];""",
        reversed_blocks,
    ),
    "dynamic shared memory in elements": Mistake(
        "out of bounds",
        """
    extern __shared__ float s[];
    s[t] = x[i];  // here
    __syncthreads();
    y[i] = s[63 - t];""",
        reversed_blocks,
        shared=(64, 256),
    ),
    "no dynamic shared memory": Mistake(
        "out of bounds",
        """
    extern __shared__ float s[];
    s[t] = x[i];  // here
    __syncthreads();
    y[i] = s[63 - t];""",
        reversed_blocks,
        shared=(0, 256),
    ),
    "local array too short": Mistake(
        "out of bounds",
        """
    int counts[«8¦16»] = {};
    for (int k = 0; k < n; ++k) counts[(int)x[k]]++;  // here
    if (i < 8) c[i] = counts[i];""",
        lambda x: {"c": histogram(x)["c"][:8]},
    ),
    "constant table too short": Mistake(
        "out of bounds",
        "y[i] = table[t % «5¦4»];  // here",
        lambda x: {"y": np.arange(128) % 4 + 1},
        before="__constant__ float table[4] = {1, 2, 3, 4};\n",
    ),
    "index that overflows": Mistake(
        "out of bounds",
        "y[i] = x[«¦(long long)»i * 40000001 % n];  // here",
        copy,
    ),
    "vector off its boundary": Mistake(
        "misaligned",
        """
    if (i >= 31) return;
    const float* p = x + 4 * i + 1;
    float4 v = «*(const float4*)p¦{p[0], p[1], p[2], p[3]}»;  // here
    y[i] = v.x + v.y + v.z + v.w;""",
        lambda x: {"y": x[1:125].reshape(-1, 4).sum(1)},
    ),
    "vector in a padded tile": Mistake(
        "misaligned",
        """
    __shared__ __align__(16) float s[64][4 + «1¦4»];
    *(float4*)s[t] = ((const float4*)x)[t];  // here
    __syncthreads();
    for (int k = t; k < n; k += 64) y[k] = s[k / 4][k % 4];""",
        copy,
        n=256,
        grid=1,
    ),
    "doubles after an odd number of floats": Mistake(
        "misaligned",
        """
    extern __shared__ float s[];
    double* wide = (double*)(s + «3¦4»);
    wide[t] = x[i];  // here
    __syncthreads();
    y[i] = wide[63 - t];""",
        reversed_blocks,
        shared=(1024, 1024),
    ),
}

_TREE = """
    __shared__ float s[64];
    s[t] = x[i];{load}
    {first}
    for (int d = 32; d > 0; d /= 2) {{
        {step}
    }}
    if (t == 0) y[blockIdx.x] = s[0];"""
_TILES = """
    __shared__ float a[8][8], b[8][8];
    int u = threadIdx.y, row = blockIdx.y * 8 + u;
    float sum = 0;
    for (int k = 0; k < n / 16; k += 8) {{
        a[u][t] = x[row * 16 + k + t], b[u][t] = x[(k + u) * 16 + i];  // here
        {filled}
        for (int j = 0; j < 8; ++j) sum += a[u][j] * b[j][t];  // here
        {used}
    }}
    y[row * 16 + i] = sum;"""
_SYNC, _NO_SYNC = "__syncthreads();", "«¦__syncthreads();»"
_ADD = "if (t < d) s[t] += s[t + d];"

RACES = {
    "no barrier after filling a tile": Mistake(
        "race",
        """
    __shared__ float s[64];
    s[t] = x[i];  // here
    «¦__syncthreads();»
    y[i] = s[63 - t];  // here""",
        reversed_blocks,
    ),
    "no barrier before a tree": Mistake(
        "race", _TREE.format(load="  // here", first=_NO_SYNC, step=f"{_ADD}  // here\n{_SYNC}"), block_sums
    ),
    "no barrier in a tree": Mistake(
        "race", _TREE.format(load="", first=_SYNC, step=f"{_ADD}  // here\n{_NO_SYNC}"), block_sums
    ),
    "last warp in lock step": Mistake(
        "race",
        """
    __shared__ volatile float s[64];
    s[t] = x[i];
    __syncthreads();
    if (t < 32) for (int d = 32; d > 0; d /= 2) {
        float v = s[t] + s[t + d];  // here
        «¦__syncwarp();»
        s[t] = v;  // here
        «¦__syncwarp();»
    }
    if (t == 0) y[blockIdx.x] = s[0];""",
        block_sums,
    ),
    "warp barrier between warps": Mistake(
        "race",
        """
    __shared__ float s[64];
    s[t] = x[i];  // here
    «__syncwarp¦__syncthreads»();
    y[i] = s[63 - t];  // here""",
        reversed_blocks,
    ),
    "fence for a barrier": Mistake(
        "race",
        """
    __shared__ float s[64];
    s[t] = x[i];  // here
    «__threadfence_block¦__syncthreads»();
    y[i] = s[63 - t];  // here""",
        reversed_blocks,
    ),
    "tile used before it is full": Mistake(
        "race", _TILES.format(filled=_NO_SYNC, used=_SYNC), square_of, 256, (2, 2), (8, 8)
    ),
    "tile refilled while in use": Mistake(
        "race", _TILES.format(filled=_SYNC, used=_NO_SYNC), square_of, 256, (2, 2), (8, 8)
    ),
    "scan in place": Mistake(
        "race",
        """
    __shared__ float s[64];
    s[t] = x[i];
    for (int d = 1; d < 64; d *= 2) {
        __syncthreads();
        float left = t >= d ? s[t - d] : 0;  // here
        «¦__syncthreads();»
        s[t] += left;  // here
    }
    y[i] = s[t];""",
        lambda x: {"y": x.reshape(2, 64).cumsum(1)},
    ),
    "result overwritten by the next round": Mistake(
        "race",
        """
    __shared__ float first;
    for (int k = t; k < n; k += 64) {
        if (t == 0) first = x[k];  // here
        __syncthreads();
        y[k] = x[k] - first;  // here
        «¦__syncthreads();»
    }""",
        lambda x: {"y": x - x[::64].repeat(64)},
        grid=1,
    ),
    "sum without an atomic": Mistake("race", "«y[0] += x[i]¦atomicAdd(y, x[i])»;  // here", total),
    "blocks add without an atomic": Mistake(
        "race",
        """
    float sum = 0;
    for (int k = 0; k < 64; ++k) sum += x[blockIdx.x * 64 + k];
    if (t == 0) «y[0] += sum¦atomicAdd(y, sum)»;  // here""",
        total,
    ),
    "histogram without an atomic": Mistake(
        "race", "«c[(int)x[i]]++¦atomicAdd(&c[(int)x[i]], 1)»;  // here", histogram
    ),
    "counter without an atomic": Mistake(
        "race", "if (x[i] > 8) «c[0]++¦atomicAdd(c, 1)»;  // here", lambda x: {"c": (x > 8).sum()}
    ),
    "maximum by test and set": Mistake(
        "race",
        "«if (x[i] > c[0]) c[0] = x[i]¦atomicMax(c, (int)x[i])»;  // here",
        lambda x: {"c": x.max()},
    ),
    "sum cleared in the same launch": Mistake(
        "race",
        """
    «if (i == 0) y[0] = 0;¦»  // here
    __syncthreads();
    atomicAdd(y, x[i]);  // here""",
        total,
    ),
    "bins cleared with no barrier": Mistake(
        "race",
        """
    __shared__ int bins[16];
    if (t < 16) bins[t] = 0;  // here
    «¦__syncthreads();»
    atomicAdd(&bins[(int)x[i]], 1);  // here
    __syncthreads();
    if (t < 16) atomicAdd(&c[t], bins[t]);""",
        histogram,
    ),
    "bins read with no barrier": Mistake(
        "race",
        """
    __shared__ int bins[16];
    if (t < 16) bins[t] = 0;
    __syncthreads();
    atomicAdd(&bins[(int)x[i]], 1);  // here
    «¦__syncthreads();»
    if (t < 16) atomicAdd(&c[t], bins[t]);  // here""",
        histogram,
    ),
    "block atomic between blocks": Mistake("race", "«atomicAdd_block¦atomicAdd»(y, x[i]);  // here", total),
    "barrier between blocks": Mistake(
        "race",
        """
    y[i] = x[i];  // here
    __syncthreads();
    if (i == 0) c[0] = «y¦x»[n - 1];  // here""",
        lambda x: {"y": x, "c": x[-1]},
    ),
    "stencil in place": Mistake(
        "race",
        "if (i > 0) y[i] = x[i] + «y¦x»[i - 1];  // here",
        lambda x: {"y": [0, *(x[1:] + x[:-1])]},
    ),
    "block index forgotten": Mistake("race", "y[«t¦i»] = x[i];  // here", copy),
    "grid size for block size": Mistake(
        "race", "y[blockIdx.x * «gridDim¦blockDim».x + t] = x[i];  // here", copy
    ),
    "grid-stride loop by the block": Mistake(
        "race", "for (; i < n; i += blockDim.x«¦ * gridDim.x») y[i] += x[i];  // here", copy, n=500
    ),
    "shared variable for a private one": Mistake(
        "race",
        """
    «__shared__ ¦»float mine;
    mine = x[i];  // here
    __syncthreads();
    y[i] = mine;""",
        copy,
    ),
    "two dynamic arrays at one address": Mistake(
        "race",
        """
    extern __shared__ float a[];
    «extern __shared__ float b[]¦float* b = a + 64»;
    a[t] = x[i];  // here
    b[63 - t] = 1;  // here
    __syncthreads();
    y[i] = a[63 - t] * b[t];""",
        reversed_blocks,
        shared=(512, 512),
    ),
    "last block with no fence": Mistake(
        "race",
        """
    if (t > 0) return;
    y[1 + blockIdx.x] = x[i];  // here
    «¦__threadfence();»
    if (atomicAdd(c, 1) == 1) {
        __threadfence();
        y[0] = y[1] + y[2];  // here
    }""",
        lambda x: {"y": [x[0] + x[64], x[0], x[64]], "c": 2},
    ),
    "lock with no fence": Mistake(
        "race",
        """
    if (t > 0) return;
    while (atomicCAS(c, 0, 1) != 0) {}
    __threadfence();
    y[0] += x[i];  // here
    «¦__threadfence();»
    atomicExch(c, 0);""",
        lambda x: {"y": x[0] + x[64]},
    ),
}

_COPY = """
    __shared__ float s[64];
    __pipeline_memcpy_async(&s[t], &x[i], 4);
    __pipeline_commit();
    {wait}
    y[i] = s[63 - t];  // here"""
_PIPELINE = "#include <cuda_pipeline.h>\n"

SYNCHRONIZATION = {
    "barrier under the guard": Mistake(
        "divergent barrier",
        """
    __shared__ float s[64];
    if (i < n) {
        s[t] = x[i];
    «¦}»
        __syncthreads();  // here
    «¦if (i < n) {»
        y[i] = s[t ^ 1];
    }""",
        lambda x: {"y": x.reshape(-1, 2)[:, ::-1]},
        n=100,
    ),
    "barrier under the tree's test": Mistake(
        "divergent barrier",
        _TREE.format(
            load="", first=_SYNC, step="if (t < d) { s[t] += s[t + d]; «¦}» __syncthreads(); «}¦»  // here"
        ),
        block_sums,
    ),
    "barrier in a loop of unequal length": Mistake(
        "divergent barrier",
        """
    __shared__ float s[64];
    for (int k = t; k« ¦ - t »< n; k += 64) {
        if (k < n) s[t] = x[k];
        __syncthreads();  // here
        if (k < n) y[k] = s[t ^ 1];
        __syncthreads();
    }""",
        lambda x: {"y": x.reshape(-1, 2)[:, ::-1]},
        n=100,
        grid=1,
    ),
    "a barrier on each side of a branch": Mistake(
        "divergent barrier",
        """
    __shared__ float s[64];
    if (t % 2) {
        s[t] = x[i];
        «__syncthreads(); y[i] = s[63 - t];¦»  // here
    } else {
        s[t] = fabsf(x[i]);
        «__syncthreads(); atomicAdd(y + i, s[63 - t]);¦»  // here
    }
    «¦__syncthreads(); y[i] = s[63 - t];»""",
        reversed_blocks,
    ),
    "full mask under a condition": Mistake(
        "divergent warp",
        """
    float v = x[i];
    if (t % 32 < 16) v = __shfl_xor_sync(«0xffffffff¦0xffff», v, 1);  // here
    __syncthreads();
    y[i] = v;""",
        lambda x: {"y": np.where(np.arange(128) % 32 < 16, x[np.arange(128) ^ 1], x)},
    ),
    "mask without the caller": Mistake(
        "divergent warp",
        "y[i] = __shfl_xor_sync(«0xffff¦0xffffffff», x[i], 1);  // here",
        lambda x: {"y": x[np.arange(128) ^ 1]},
    ),
    "shuffle from a thread that returned": Mistake(
        "divergent warp",
        """
    «if (i >= n) return;¦»
    float v = i < n ? x[i] : 0;
    for (int d = 16; d > 0; d /= 2) v += __shfl_down_sync(0xffffffff, v, d);  // here
    if (t % 32 == 0) atomicAdd(y, v);""",
        total,
        n=100,
    ),
    "copy with no wait": Mistake(
        "copy in flight",
        _COPY.format(wait="«¦__pipeline_wait_prior(0);» __syncthreads();"),
        reversed_blocks,
        before=_PIPELINE,
    ),
    "copy that is one wait behind": Mistake(
        "copy in flight",
        _COPY.format(wait="__pipeline_wait_prior(«1¦0»); __syncthreads();"),
        reversed_blocks,
        before=_PIPELINE,
    ),
    "unsigned countdown": Mistake(
        "never finishes",
        """
    float sum = 0;
    for («unsigned¦int» k = 3; k >= 0; --k) sum += x[k & 3];  // here
    y[i] = sum;""",
        lambda x: {"y": np.full(128, x[:4].sum())},
    ),
    "stride that reaches zero": Mistake(
        "never finishes",
        """
    int steps = 0;
    for (int d = n; d «>=¦>» 0; d /= 2) steps++;  // here
    y[i] = steps;""",
        lambda x: {"y": np.full(128, 8)},
    ),
    "stride that starts at zero": Mistake(
        "never finishes",
        """
    for (int d = t«¦ + 1»; d < n; d *= 2)  // here
        y[i] = x[i];""",
        copy,
    ),
    "lock that is never released": Mistake(
        "never finishes",
        """
    if (t > 0) return;
    while (atomicCAS(c, 0, 1) != 0) {}  // here
    __threadfence();
    y[0] += x[i];
    __threadfence();
    «¦atomicExch(c, 0);»""",
        lambda x: {"y": x[0] + x[64]},
    ),
    "grid barrier that counts threads": Mistake(
        "never finishes",
        """
    if (t == 0) {
        atomicAdd(c, 1);
        while (atomicAdd(c, 0) < gridDim.x« * blockDim.x¦») {}  // here
    }""",
        lambda x: {"c": 2},
    ),
}

VALUES = {
    "bins never cleared": Mistake(
        "uninitialized",
        """
    __shared__ int bins[16];
    «¦if (t < 16) bins[t] = 0;»
    __syncthreads();
    atomicAdd(&bins[(int)x[i]], 1);  // here
    __syncthreads();
    if (t < 16) atomicAdd(&c[t], bins[t]);""",
        histogram,
    ),
    "tail of a tile not cleared": Mistake(
        "uninitialized",
        """
    __shared__ float s[64];
    if (i < n) s[t] = x[i];« ¦ else s[t] = 0;»
    for (int d = 32; d > 0; d /= 2) {
        __syncthreads();
        if (t < d) s[t] += s[t + d];  // here
    }
    if (t == 0) atomicAdd(y, s[0]);""",
        total,
        n=100,
    ),
    "halo not loaded": Mistake(
        "uninitialized",
        """
    __shared__ float s[65];
    s[t + 1] = x[i];
    «¦if (t == 0) s[0] = i > 0 ? x[i - 1] : 0;»
    __syncthreads();
    y[i] = s[t + 1] - s[t];  // here""",
        lambda x: {"y": np.diff(x, prepend=0)},
    ),
    "more partial sums than warps": Mistake(
        "uninitialized",
        """
    __shared__ float partial[32];
    float v = x[i];
    for (int d = 16; d > 0; d /= 2) v += __shfl_down_sync(0xffffffff, v, d);
    if (t % 32 == 0) partial[t / 32] = v;
    __syncthreads();
    v = t < «32¦2» ? partial[t] : 0;  // here
    for (int d = 16; d > 0; d /= 2) v += __shfl_down_sync(0xffffffff, v, d);
    if (t == 0) y[blockIdx.x] = v;""",
        block_sums,
    ),
    "local array never cleared": Mistake(
        "uninitialized",
        """
    int counts[16]«¦ = {}»;
    for (int k = 0; k < n; ++k) counts[(int)x[k]]++;  // here
    if (i < 16) c[i] = counts[i];""",
        histogram,
    ),
    "sum never cleared": Mistake(
        "uninitialized",
        """
    float sum«¦ = 0»;
    for (int k = 0; k < n; ++k) sum += x[k];  // here
    if (i == 0) y[0] = sum;""",
        total,
    ),
    "variable set on one side": Mistake(
        "uninitialized",
        """
    float v«¦ = 0»;
    if (x[i] > 8) v = x[i];
    y[i] = v;  // here""",
        lambda x: {"y": np.where(x > 8, x, 0)},
    ),
    "count never cleared": Mistake(
        "uninitialized",
        """
    int count«¦ = 0»;
    for (int k = 0; k < n; ++k)
        count += x[k] > 8;  // here
    if (i == 0) c[0] = count;""",
        lambda x: {"c": (x > 8).sum()},
    ),
    "flag never cleared": Mistake(
        "uninitialized",
        """
    bool found«¦ = false»;
    if (x[i] > 8) found = true;
    if (found) y[i] = 1;  // here""",
        lambda x: {"y": x > 8},
    ),
    "array of sums never cleared": Mistake(
        "uninitialized",
        """
    float sums[2]«¦ = {}»;
    for (int k = 0; k < 128; k += 2) sums[0] += x[k], sums[1] += x[k + 1];  // here
    if (i == 0) y[0] = sums[0] + sums[1];""",
        total,
    ),
    "assertion on the launch": Mistake(
        "assertion", "assert(blockDim.x == «128¦64»);  // here\ny[i] = x[i];", copy
    ),
}

MISTAKES = BOUNDS | RACES | SYNCHRONIZATION | VALUES
