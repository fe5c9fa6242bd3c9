"""The simulator's speed: beside Numba's CUDA simulator, beside NumPy's `@`, and when profiling.

    python -m tuning.benchmarks.simulator [--peer numba_simulator.py --peer-python python]

The peer is a script whose last line of output is a JSON object of threads a second for "add", "transpose" and
"matmul". Our kernels, generated and written in CUDA, give each thread the same work as that script's. Times
are medians of CPU time.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
import tracemalloc

import numpy as np
from threadpoolctl import threadpool_limits

import workbench as wb

CUDA = """
__global__ void add(const float* a, const float* b, float* out) {
    int i = blockIdx.x * 256 + threadIdx.x;
    out[i] = a[i] + b[i];
}

__global__ void transpose(const float* a, float* out, int n) {
    __shared__ float tile[32][32];
    int tx = threadIdx.x, ty = threadIdx.y, x = blockIdx.x * 32, y = blockIdx.y * 32;
    for (int row = ty; row < 32; row += 8) tile[row][tx] = a[(y + row) * n + x + tx];
    __syncthreads();
    for (int row = ty; row < 32; row += 8) out[(x + row) * n + y + tx] = tile[tx][row];
}

__global__ void matmul(const float* a, const float* b, float* out, int n, int depth) {
    __shared__ float a_tile[16][16], b_tile[16][16];
    int tx = threadIdx.x, ty = threadIdx.y, i = blockIdx.y * 16 + ty, j = blockIdx.x * 16 + tx;
    float total = 0;
    for (int start = 0; start < depth; start += 16) {
        a_tile[ty][tx] = a[i * depth + start + tx];
        b_tile[ty][tx] = b[(start + ty) * n + j];
        __syncthreads();
        for (int k = 0; k < 16; ++k) total += a_tile[ty][k] * b_tile[k][tx];
        __syncthreads();
    }
    out[i * n + j] = total;
}

__global__ void mark(int* flag) {
    __shared__ int tile[256];
    tile[threadIdx.x] = blockIdx.x + threadIdx.x;
    __syncthreads();
    if (tile[255 - threadIdx.x] == 0) *flag = 1;
}
"""


@wb.program
def add(A, B):
    return wb.compute(A.shape, lambda i: A[i] + B[i], name="C")


@wb.program
def transpose(A):
    return wb.compute(A.shape[::-1], lambda i, j: A[j, i], name="T")


@wb.program
def matmul(A, B):
    k = wb.axis(A.shape[1], "k")
    return wb.compute((A.shape[0], B.shape[1]), lambda i, j: wb.sum(A[i, k] * B[k, j], k), name="C")


def one_each(s):
    return s.split("i", 256, into=("b", "t")).bind("b", "blockIdx.x").bind("t", "threadIdx.x")


def on_grid(s):
    s = s.bind("bi", "blockIdx.y").bind("bj", "blockIdx.x")
    return s.bind("ti", "threadIdx.y").bind("tj", "threadIdx.x")


def shared_tile(s):
    s = s.split("i", 32, into=("bi", "i")).split("i", 8, into=("i", "ti")).split("j", 32, into=("bj", "tj"))
    return on_grid(s.reorder("bi", "bj", "i", "ti", "tj")).stage("A", "shared", at="bj", width=1)


def tiled(s, each, depth, width=None):
    """16 x 16 threads, with `each` x `each` results in every one."""
    for loop in "ij":
        s = s.split(loop, 16 * each, into=(f"b{loop}", loop)).split(loop, each, into=(f"t{loop}", loop))
    s = s.split("k", depth, into=("step", "k")).reorder("bi", "bj", "ti", "tj", "step", "k", "i", "j")
    s = on_grid(s).stage("C", "local", at="tj").unroll("i").unroll("j")
    return s.stage("A", "shared", at="step", width=width).stage("B", "shared", at="step", width=width)


def seconds(function, runs=5):
    times = []
    for _ in range(runs):
        start = time.process_time()
        function()
        times.append(time.process_time() - start)
    return statistics.median(times)


def random(*shape):
    return np.random.default_rng(shape).random(shape, np.float32)


def rates(kernel, args, peer_rate, **reference):
    """Both `simulate` and `check` have every check on. `check` also computes the reference, and compares."""
    threads = kernel.check(*args, **reference).threads
    figures = {"threads": threads}
    calls = {"check": lambda: kernel.check(*args, **reference), "simulate": lambda: kernel.simulate(*args)}
    for name, call in calls.items():
        figures[f"{name}_threads_per_s"] = rate = round(threads / seconds(call))
        if peer_rate:
            figures[f"{name}_times_peer"] = round(rate / peer_rate)
    return figures


def generated_kernels(peer):
    cases = {
        "add": (add, one_each, (random(2**20), random(2**20))),
        "transpose": (transpose, shared_tile, (random(1024, 1024),)),
        "matmul": (matmul, lambda s: tiled(s, 1, 16, 1), (random(512, 64), random(64, 512))),
    }
    for name, (program, schedule, args) in cases.items():
        yield name, rates(schedule(program.schedule(*args)).build("sim"), args, peer.get(name))


def handwritten_cases(side):
    """Each kernel's grid, block, arguments and reference, for `side` x `side` results or half that wide."""
    square, half, out = random(side, side), side // 2, np.empty((side, side), np.float32)
    return {
        "add": (side * side // 256, 256, (square, square + 1, out), np.add),
        "transpose": (
            (side // 32,) * 2,
            (32, 8),
            (square, out, side),
            lambda a, out, n: np.copyto(out, a.T),
        ),
        "matmul": (
            (half // 16,) * 2,
            (16, 16),
            (random(half, 64), random(64, half), np.empty((half, half), np.float32), half, 64),
            lambda a, b, out, n, depth: np.matmul(a, b, out),
        ),
    }


def handwritten_kernels(peer):
    for name, (grid, block, args, against) in handwritten_cases(1024).items():
        kernel = wb.from_cuda(CUDA, name).build(grid, block, target="sim")
        yield f"{name}_in_cuda", rates(kernel, args, peer.get(name), against=against)


def edit_to_verdict():
    """Milliseconds from text that no cache has seen to a check against NumPy, and a profile."""
    figures = {}
    for name, (grid, block, args, against) in handwritten_cases(256).items():

        def judge(name=name, shape=(grid, block), args=args, against=against):
            kernel = wb.from_cuda(f"{CUDA}// {time.time_ns()}", name).build(*shape, target="sim")
            return kernel.check(*args, against=against), kernel.profile(*args).verdict

        figures[name] = round(1e3 * seconds(judge))
    return figures


def peak_megabytes():
    """What a check allocates at most, for grids of these sizes and one small argument."""
    figures = {}
    for blocks in (2**9, 2**13, 2**17):
        kernel = wb.from_cuda(CUDA, "mark").build(blocks, 256, target="sim")
        tracemalloc.start()
        kernel.check(np.zeros(1, np.int32))
        figures[blocks] = round(tracemalloc.get_traced_memory()[1] / 1e6, 1)
        tracemalloc.stop()
    return figures


def plain_matmul():
    a = random(1024, 1024)
    kernel = tiled(matmul.schedule(a, a), 4, 8).build("sim")
    np.testing.assert_allclose(kernel(a, a), a @ a, rtol=1e-4)
    ours, numpy = seconds(lambda: kernel(a, a), 3), seconds(lambda: a @ a)
    return {"seconds": round(ours, 3), "numpy_seconds": round(numpy, 4), "times_numpy": round(ours / numpy)}


def profile_matmul():
    a = wb.spec((4096, 4096), "float32")
    kernels = iter([tiled(matmul.schedule(a, a), 8, 8).build("sim") for _ in range(10)])  # none is cached
    ways = {"ms": lambda profile: profile.verdict, "with_advice_ms": str}
    return {
        name: round(1e3 * seconds(lambda read=read: read(next(kernels).predict(a, a))), 1)
        for name, read in ways.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--peer", help="the script that times Numba's simulator")
    parser.add_argument("--peer-python", default=sys.executable, help="an interpreter that has Numba")
    options = parser.parse_args()
    peer = {}
    if options.peer:
        output = subprocess.run(
            [options.peer_python, options.peer], check=True, stdout=subprocess.PIPE
        ).stdout
        peer = json.loads(output.splitlines()[-1])
    with threadpool_limits(1):
        results = {
            "peer_threads_per_s": peer,
            **dict(generated_kernels(peer)),
            **dict(handwritten_kernels(peer)),
        }
        results |= {"edit_to_verdict_ms": edit_to_verdict(), "peak_megabytes": peak_megabytes()}
        results |= {"plain_matmul_1024": plain_matmul(), "profile_matmul_4096": profile_matmul()}
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
