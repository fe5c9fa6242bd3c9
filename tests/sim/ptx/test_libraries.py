"""CUB, cooperative groups and libcu++, which are known to be right, and patterns that Triton's PTX has."""

import numpy as np
import pytest

from tests.support.ptx_runs import build, fault_of, launch
from workbench.cuda.handwritten import compile_kernel, read_source
from workbench.errors import KernelError
from workbench.sim.ptx import PtxProgram
from workbench.targets import H100

RNG = np.random.default_rng(0)


def test_cub_reduces_scans_and_sorts_in_a_block_that_ends_in_part_of_a_warp():
    source = """
    #include <cub/block/block_radix_sort.cuh>
    #include <cub/block/block_reduce.cuh>
    #include <cub/block/block_scan.cuh>
    using Reduce = cub::BlockReduce<float, 72, cub::BLOCK_REDUCE_RAKING>;
    using Scan = cub::BlockScan<float, 72, cub::BLOCK_SCAN_WARP_SCANS>;
    using Sort = cub::BlockRadixSort<float, 72, 2>;
    __global__ void k(const float2* in, float* sums, float2* scanned, float2* sorted, bool waits) {
        __shared__ union { Reduce::TempStorage reduce; Scan::TempStorage scan; Sort::TempStorage sort; } s;
        int i = blockIdx.x * 72 + threadIdx.x;
        float own[2] = {in[i].x, in[i].y}, prefix[2], sum = Reduce(s.reduce).Sum(own);
        if (threadIdx.x == 0) sums[blockIdx.x] = sum;
        __syncthreads();
        Scan(s.scan).InclusiveSum(own, prefix);
        if (waits) __syncthreads();
        Sort(s.sort).SortDescending(own);  // here
        scanned[i] = {prefix[0], prefix[1]};
        sorted[i] = {own[0], own[1]};
    }"""
    x = RNG.integers(-99, 99, (3, 144)).astype(np.float32)
    sums, scanned, ordered = np.zeros(3, np.float32), np.zeros_like(x), np.zeros_like(x)
    assert not launch(source, 3, 72, x, sums, scanned, ordered, True)
    np.testing.assert_array_equal(sums, x.sum(1))
    np.testing.assert_array_equal(scanned, x.cumsum(1))
    np.testing.assert_array_equal(ordered, np.sort(x)[:, ::-1])
    assert fault_of(source, 3, 72, x, sums, scanned, ordered, False).kind == "race"


def test_a_tile_of_two_warps_reduces_and_synchronizes():
    source = """
    #include <cooperative_groups.h>
    #include <cooperative_groups/reduce.h>
    namespace cg = cooperative_groups;
    __global__ void k(int* out, bool waits) {
        __shared__ int cells[128];
        auto tile = cg::tiled_partition<64>(cg::this_thread_block());
        int t = threadIdx.x, sum = cg::reduce(tile, t, cg::plus<int>());
        cells[t] = sum + tile.shfl(t, 63);
        if (waits) tile.sync();
        out[t] = cells[t ^ 32];  // here
    }"""
    out = np.zeros(128, np.int32)
    assert not launch(source, 1, 128, out, True)
    assert out.tolist() == [sum(range(64)) + 63] * 64 + [sum(range(64, 128)) + 127] * 64
    assert fault_of(source, 1, 128, out, False).kind == "race"


BLOCK_LOCK = """__global__ void k(int* lock, int* totals, bool unlocks) {
    __shared__ int is_taken;
    do {
        __syncthreads();
        if (threadIdx.x == 0) { is_taken = atomicCAS(lock, 0, 1); __threadfence(); }
        __syncthreads();
    } while (is_taken);  // here
    totals[threadIdx.x] += blockIdx.x;
    __syncthreads();
    if (threadIdx.x == 0 && unlocks) { __threadfence(); atomicExch(lock, 0); }
}"""


def test_a_block_can_wait_for_a_lock_that_one_of_its_threads_tries():
    lock, totals = np.zeros(1, np.int32), np.zeros(128, np.int32)
    launch(BLOCK_LOCK, 24, 128, lock, totals, True)
    assert totals.tolist() == [sum(range(24))] * 128
    assert "a change that no thread makes" in str(fault_of(BLOCK_LOCK, 24, 128, lock, totals, False))


@pytest.mark.parametrize("kind", ["float", "double"])
def test_all_lanes_may_store_their_warps_sum_of_products(kind):
    source = f"""__global__ void k({kind}* a, {kind}* b, {kind}* out, int threads) {{
        int t = threadIdx.x;
        {kind} sum = a[t] * b[t];
        for (int distance = 16; distance; distance /= 2) sum += __shfl_xor_sync(~0u, sum, distance);
        out[t / threads] = sum;  // here
    }}"""
    dtype = np.dtype(kind[0])
    (a, b), out = RNG.standard_normal((2, 32, 32), dtype), np.zeros(32, dtype)
    (note,) = launch(source, 1, 1024, a, b, out, 32)
    assert "the same value" in note
    np.testing.assert_allclose(out, (a * b).sum(1), atol=50 * np.finfo(dtype).eps)
    assert fault_of(source, 1, 1024, a, b, out, 64).kind == "race"


@pytest.mark.parametrize(
    "value, races",
    [
        ("__shfl_xor_sync(~0u, a[t ^ 1], 2)", False),
        ("__shfl_xor_sync(~0u, a[t ^ 32], 2)", True),
        ("__shfl_xor_sync(~0u, a[t], 2) + a[t ^ 1]", True),
    ],
)
def test_a_read_that_feeds_a_shuffle_is_over_for_its_warp(value, races):
    source = f"__global__ void k(int* a) {{ int t = threadIdx.x; a[t] = {value}; }}  // here"
    a = np.arange(64, dtype=np.int32)
    if races:
        assert fault_of(source, 1, 64, a).kind == "race"
    else:
        launch(source, 1, 64, a)
        assert a.tolist() == [t ^ 3 for t in range(64)]


def test_threads_may_load_what_only_others_update_if_they_drop_the_value():
    source = """__global__ void k(int* a, int* copy) {
        int t = threadIdx.x, *cell = a + FIRST + t % 16;
        int value = *cell;
        KEEP;
        asm("{ .reg .pred p; setp.lt.s32 p, %2, 16; @p st.b32 [%0], %1; }"  // here
            :: "l"(cell), "r"(2 * value), "r"(t));
    }"""
    a, copy = np.arange(32, dtype=np.int32), np.zeros(64, np.int32)
    launch("#define FIRST 16 * blockIdx.x\n#define KEEP\n" + source, 2, 64, a, copy)
    assert a.tolist() == list(range(0, 64, 2))
    assert fault_of("#define FIRST 0\n#define KEEP copy[t] = value\n" + source, 1, 64, a, copy).kind == "race"
    assert fault_of("#define FIRST 0\n#define KEEP\n" + source, 2, 64, a, copy).kind == "race"


def test_atomics_whose_results_nothing_uses_keep_no_record_of_their_releases():
    source = """__global__ void k(int* counts) {
        asm("red.release.gpu.s32.add [%0], 1;" :: "l"(counts + threadIdx.x));
    }"""
    launch(source, 3, 32, counts := np.zeros(32, np.int32))
    assert counts.tolist() == [3] * 32
    cuda = compile_kernel(read_source(source), "sm_80")
    assert not PtxProgram(cuda.module, cuda.entry, cuda).has_epochs


def test_a_local_address_in_32_bits_and_modifiers_in_another_order():
    source = """__global__ void k(int* out) {
        asm("{ .local .b32 cells[2]; .reg .b32 at; .reg .b64 wide; .reg .pred odd;"
            "mov.b32 at, cells; st.b32.local [at + 4], %1;"
            "cvt.u64.u32 wide, at; cvta.local.u64 wide, wide; ld.b32 at, [wide + 4];"
            "setp.ne.b32 odd, at, 0; vote.ballot.sync.b32 %0, odd, -1; }"
            : "=r"(out[threadIdx.x]) : "r"(threadIdx.x < 3 ? 7 : 0));
    }"""
    launch(source, 1, 32, out := np.zeros(32, np.int32))
    assert out.tolist() == [0b111] * 32


@pytest.mark.parametrize("threads", [8, 64])
def test_atomics_of_16_bytes(threads):
    source = """struct alignas(16) Pair { long long low, high; };
    __global__ void k(Pair* cells, Pair* found) {
        long long t = threadIdx.x;
        found[t] = atomicExch(cells, Pair{t, -t});
        Pair old = {5, 0}, guess;
        do {  // the low halves always agree, so only a comparison of all 16 bytes gives the sum
            guess = old;
            old = atomicCAS(cells + 1, guess, Pair{5, guess.high + t});
        } while (old.high != guess.high);
    }"""
    cells, found = np.array([[-1, 1], [5, 0]]), np.zeros((threads, 2), np.int64)
    launch(source, 1, threads, cells, found, target=H100)
    assert [*found.tolist(), cells[0].tolist()] == [[t, -t] for t in range(-1, threads)]
    assert cells[1].tolist() == [5, sum(range(threads))]


@pytest.mark.parametrize(
    "text, lacking",
    [
        ("mov.u32 %0, %%total_smem_size;", "%total_smem_size"),
        ("vadd4.u32.u32.u32 %0, %1.b0123, %1, %1;", ".b0123"),
    ],
)
def test_a_register_that_is_not_simulated_is_no_unset_variable(text, lacking):
    source = f'__global__ void k(int* out) {{ asm("{text}" : "=r"(out[0]) : "r"(threadIdx.x)); }}'
    with pytest.raises(KernelError, match=f"lacks the register .*{lacking}"):
        launch(source, 1, 1, np.zeros(1, np.int32))


BULK_COPY = """
#include <cooperative_groups.h>
#include <cuda/barrier>
__global__ void k(const int* in, int* out, int how) {
    __shared__ alignas(16) int tile[2][320];
    __shared__ cuda::barrier<cuda::thread_scope_block> full[2];
    int t = threadIdx.x;
    if (t < 2) init(&full[t], 64);
    __syncthreads();
    for (int step = 0; step < 4; step++) {
        int *to = tile[step % 2], at = (blockIdx.x * 4 + step) * 320;
        auto& barrier = full[step % 2];
        if (how == 0 && t < 40)
            cuda::memcpy_async(to + 8 * t, in + at + 8 * t, cuda::aligned_size_t<16>(32), barrier);
        if (how == 1 || how == 2) {
            auto block = cooperative_groups::this_thread_block();
            cuda::memcpy_async(block, to, in + at, cuda::aligned_size_t<16>(1280), barrier);
        }
        auto token = how >= 3 && t == 63 ? cuda::device::barrier_arrive_tx(barrier, 1, how == 3 ? 1280 : 1296)
                                         : barrier.arrive();
        if (how >= 3 && t == 63)
            cuda::device::memcpy_async_tx(to, in + at, cuda::aligned_size_t<16>(1280), barrier);
        if (how == 2) __syncthreads(); else barrier.wait(cuda::std::move(token));
        for (int i = t; i < 320; i += 64) out[at + i] = to[319 - i];  // here
    }
}"""


@pytest.mark.parametrize("how", [0, 1, 3], ids=["each thread", "the block", "bytes expected first"])
def test_bulk_copies_land_when_their_barrier_is_waited_for(how):
    x = RNG.integers(0, 999, (12, 320), np.int32)
    out = np.zeros_like(x)
    kernel = build(BULK_COPY, 3, 64, H100)
    assert "cp.async.bulk" in kernel.entry.ptx
    kernel.simulate(x, out, how)
    np.testing.assert_array_equal(out, x[:, ::-1])
    loads = [
        one for one in kernel.profile(x, out, how).accesses if (one.scope, one.kind) == ("global", "load")
    ]
    assert sum(one.sectors for one in loads) == x.nbytes // 32


def test_a_bulk_copy_needs_its_barrier_and_the_right_count_of_bytes():
    x = np.zeros((4, 320), np.int32)
    assert fault_of(BULK_COPY, 1, 64, x, x.copy(), 2, target=H100).kind == "copy in flight"
    with pytest.raises(KernelError, match="never finishes"):
        launch(BULK_COPY, 1, 64, x, x.copy(), 4, target=H100)


def test_a_race_beside_cooperative_groups_is_reported_as_that_race():
    source = """#include <cooperative_groups.h>
    #include <cooperative_groups/reduce.h>
    namespace cg = cooperative_groups;
    __global__ void k(float* x) {
        __shared__ float sums[32];
        cg::thread_block block = cg::this_thread_block();
        cg::thread_block_tile<32> warp = cg::tiled_partition<32>(block);

        if (warp.meta_group_rank() == 0) sums[warp.thread_rank()] = 0;
        sums[warp.meta_group_rank()] = cg::reduce(warp, x[threadIdx.x], cg::plus<float>());  // here
        __syncthreads();
        x[threadIdx.x] = sums[warp.thread_rank()];
    }"""
    assert fault_of(source, 1, 64, np.ones(64, np.float32)).kind == "race"
