"""Barriers, warp instructions, atomics and fences: their results, and what they order."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.ptx_runs import fault_of, launch
from workbench.targets import A100

RNG = np.random.default_rng(0)
ints = lambda size: np.zeros(size, np.int32)  # noqa: E731


def test_shuffles_votes_and_matches():
    source = """__global__ void k(int* out) {
        int t = threadIdx.x, *row = out + 9 * t;
        row[0] = __shfl_up_sync(~0u, t, 3, 8);
        row[1] = __shfl_down_sync(~0u, t, 3, 16);
        row[2] = __shfl_xor_sync(~0u, t, 5);
        row[3] = __shfl_sync(~0u, t, t / 2, 4);
        unsigned odd = __ballot_sync(~0u, t % 2);
        if (t % 2) row[4] = __shfl_sync(odd, t, 1) + __all_sync(odd, t % 2);
        row[5] = __any_sync(~0u, t == 40);
        row[6] = __popc(__match_any_sync(~0u, t % 32 / 5));
        row[7] = __reduce_add_sync(t % 32 < 16 ? 0xffff : 0xffff0000, t);
        row[8] = __syncthreads_count(t % 3 == 0);
    }"""
    out = ints((64, 9))
    launch(source, 1, 64, out)
    for t in range(64):
        shuffles = [t - 3 * (t % 8 >= 3), t + 3 * (t % 16 < 13), t ^ 5, t // 4 * 4 + t // 2 % 4]
        rest = [t % 2 * (t // 32 * 32 + 2), t >= 32, 5 if t % 32 < 30 else 2, t // 16 * 256 + 120, 22]
        assert out[t].tolist() == shuffles + rest


def test_the_two_sides_of_a_branch_can_shuffle_with_each_other():
    source = """__global__ void k(int* out) {
        int t = threadIdx.x;
        if (t < 16) out[t] = __shfl_xor_sync(~0u, t * 2, 16);
        else out[t] = -__shfl_xor_sync(~0u, t + 100, 16);
    }"""
    launch(source, 1, 32, out := ints(32))
    assert out.tolist() == [t + 116 for t in range(16)] + [-2 * t for t in range(16)]


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        ("if (t < 16) v += __shfl_down_sync(~0u, v, 8);", "divergent warp"),
        ("if (t < 16) v += __shfl_down_sync(0xffff, v, 8);", "divergent warp"),
        ("v += __shfl_down_sync(0xffff, v, 8);", "divergent warp"),
        ("if (t < 40) __syncthreads();", "divergent barrier"),
        ("for (int i = t; i < v + 100; i += 64) __syncthreads();", "divergent barrier"),
        (
            "if (t < 32) { out[t] = 1; __syncthreads(); }\nelse { __syncthreads(); v = out[0]; }",
            "divergent barrier",
        ),
        ('asm volatile("bar.sync 1, 96;");', "never finishes"),
    ],
)
def test_threads_that_do_not_meet(body, kind):
    body = body.replace("\n", " // here\n")
    source = (
        f"__global__ void k(int* out) {{ int t = threadIdx.x, v = out[t];\n{body} // here\nout[t] = v; }}"
    )
    assert fault_of(source, 1, 64, ints(64)).kind == kind


def test_threads_may_return_before_a_barrier():
    source = """__global__ void k(int* data, int n) {
        __shared__ int tile[64];
        int t = threadIdx.x, i = blockIdx.x * 64 + t;
        if (i >= n) return;
        tile[t] = data[i];
        __syncthreads();
        data[i] = tile[t ^ 1] + __shfl_sync(~0u, t, 0);
    }"""
    launch(source, 2, 64, data := np.arange(70, dtype=np.int32), 70)
    assert data.tolist() == [(i ^ 1) + i % 64 // 32 * 32 for i in range(70)]


WARP_SUM = """__global__ void k(int* out) {
    __shared__ volatile int s[64];
    int t = threadIdx.x;
    s[t] = t;
    __syncthreads();
    if (t < 32) for (int d = 32; d; d /= 2) { int v = s[t] + s[t + d]; SYNC; s[t] = v; SYNC; }  // here
    if (t == 0) out[blockIdx.x] = s[0];
}"""


def test_lock_step_is_no_ordering_and_a_warp_barrier_is():
    assert "__syncwarp" in fault_of(WARP_SUM.replace("SYNC", ""), 3, 64, ints(3)).fix
    launch(WARP_SUM.replace("SYNC", "__syncwarp()"), 3, 64, out := ints(3))
    assert out.tolist() == [2016] * 3


@pytest.mark.parametrize(("partner", "races"), [(1, False), (16, True), (32, True)])
def test_a_warp_barrier_orders_only_its_members(partner, races):
    source = """__global__ void k(int* out, int partner) {
        __shared__ int s[64];
        int t = threadIdx.x;
        s[t] = t;
        __syncwarp(t % 32 < 16 ? 0xffff : 0xffff0000);
        out[t] = s[t ^ partner];  // here
    }"""
    if races:
        assert fault_of(source, 1, 64, ints(64), partner).other_line == 4
    else:
        assert launch(source, 1, 64, ints(64), partner) == ()


def test_atomics_take_turns():
    source = """__global__ void k(const int* keys, int* counts, int* tickets, float* sum, unsigned* wrapped) {
        __shared__ int local[8];
        int t = threadIdx.x, i = blockIdx.x * blockDim.x + t;
        if (t < 8) local[t] = 0;
        __syncthreads();
        atomicAdd(&local[keys[i]], 1);
        __syncthreads();
        if (t < 8) atomicAdd(&counts[t], local[t]);
        tickets[atomicAdd(&counts[8], 1)] = i;
        atomicMax(&counts[9], -i + 700);
        atomicAdd(sum, 0.5f);
        atomicInc(&wrapped[0], 6);
        if (t < 3) atomicDec(&wrapped[1], 6);
    }"""
    keys, counts, tickets = RNG.integers(0, 8, 500, np.int32), ints(10), ints(500)
    launch(
        source,
        5,
        100,
        keys,
        counts,
        tickets,
        total := np.zeros(1, np.float32),
        wrapped := np.zeros(2, np.uint32),
    )
    assert counts.tolist() == [*np.bincount(keys), 500, 700] and sorted(tickets) == list(range(500))
    assert (total[0], *wrapped) == (250, 500 % 7, -15 % 7)


def test_a_compare_and_swap_loop_may_start_from_a_plain_read():
    source = """__global__ void k(unsigned long long* cell) {
        unsigned long long old = *cell, assumed;
        do {
            assumed = old;
            old = atomicCAS(cell, assumed, __double_as_longlong(__longlong_as_double(assumed) + threadIdx.x));
        } while (assumed != old);
    }"""
    launch(source, 2, 50, cell := np.zeros(1, np.uint64))
    assert cell.view(float)[0] == 2 * sum(range(50))


def test_storing_the_same_value_gets_a_note():
    source = """__global__ void k(int* flag, int step) {
        if (threadIdx.x % 3) *flag = 1 + step * blockIdx.x;  // here
    }"""
    (note,) = launch(source, 4, 64, flag := ints(1), 0)
    assert flag[0] == 1 and "same value to global flag[0]" in note
    first, second = fault_of(source, 4, 64, flag, 1).threads
    assert first.block != second.block


def test_blocks_that_store_the_same_values_in_different_rounds_get_a_note():
    source = """__global__ void k(int* out, int n) {
        for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += blockDim.x) out[i] = i;
    }"""
    (note,) = launch(source, 8, 32, out := ints(256), 256)
    assert out.tolist() == list(range(256)) and "same value" in note


LAST_BLOCK = """__device__ unsigned count;
__global__ void k(int* partial, int* out) {
    __shared__ bool last;
    if (threadIdx.x == 0) {
        partial[blockIdx.x] = blockIdx.x;
        FENCE;
        last = atomicInc(&count, gridDim.x) == gridDim.x - 1;
    }
    __syncthreads();
    if (last) {
        for (int i = threadIdx.x; i < gridDim.x; i += blockDim.x) atomicAdd(out, partial[i]);  // here
        if (threadIdx.x == 0) count = 0;
    }
}"""


def test_the_last_block_may_read_what_the_others_fenced():
    launch(LAST_BLOCK.replace("FENCE", "__threadfence()"), 300, 256, ints(300), out := ints(1))
    assert out[0] == sum(range(300))
    for fence in ("", "__threadfence_block()"):
        assert fault_of(LAST_BLOCK.replace("FENCE", fence), 300, 256, ints(300), out).other_line == 5


LOCK = """__global__ void k(int* lock, int* total) {
    while (atomicCAS(lock, 0, 1) != 0) {}
    ACQUIRE;
    *total += threadIdx.x;  // here
    RELEASE;
    atomicExch(lock, 0);
}"""


def test_a_lock_needs_both_its_fences():
    fenced = LOCK.replace("ACQUIRE", "__threadfence()").replace("RELEASE", "__threadfence()")
    launch(fenced, 2, 40, ints(1), total := ints(1))
    assert total[0] == 2 * sum(range(40))
    for kept, dropped in (("ACQUIRE", "RELEASE"), ("RELEASE", "ACQUIRE")):
        source = LOCK.replace(kept, "__threadfence()").replace(dropped, "")
        assert fault_of(source, 2, 40, ints(1), ints(1)).kind == "race"


def test_a_warp_can_wait_for_a_later_one():
    source = """__global__ void k(int* out, int value) {
        __shared__ volatile int ready;
        __shared__ int data;
        if (threadIdx.x == 0) ready = 0;
        __syncthreads();
        if (threadIdx.x < 32) {
            while (ready != 1) {}  // here
            __threadfence_block();
            out[threadIdx.x] = data;
        }
        if (threadIdx.x == 63) { data = 7; __threadfence_block(); ready = value; }
    }"""
    launch(source, 1, 64, out := ints(32), 1)
    assert (out == 7).all()
    assert "a change that no thread makes" in fault_of(source, 1, 64, out, 2).reason


def test_a_loop_may_start_with_a_wait_that_shares_its_header():
    source = """__global__ void k(int* out, int turns) {
        __shared__ volatile int turn;
        if (threadIdx.x == 0) turn = 0;
        __syncthreads();
        if (threadIdx.x % 32 == 0) asm volatile(
                     "{ .reg .pred p, q; .reg .s32 mine, now; shr.u32 mine, %1, 5; AGAIN:"
                     "ld.volatile.shared.s32 now, [%0]; setp.ne.s32 p, now, mine; @p bra AGAIN;"
                     "add.s32 now, now, 1; st.volatile.shared.s32 [%0], now;"
                     "add.s32 mine, mine, 2; setp.lt.s32 q, mine, %2; @q bra AGAIN; }"
                     :: "r"((unsigned)__cvta_generic_to_shared((int*)&turn)), "r"(threadIdx.x), "r"(turns));
        __syncthreads();
        if (threadIdx.x == 0) *out = turn;
    }"""
    launch(source, 1, 64, out := ints(1), 100)
    assert out[0] == 100


def test_blocks_can_wait_for_each_other_if_all_fit_on_the_gpu():
    source = """__global__ void k(int* arrived, int* data, int* out) {
        int i = blockIdx.x * blockDim.x + threadIdx.x;
        data[i] = i;
        __threadfence();
        __syncthreads();
        if (threadIdx.x == 0) { atomicAdd(arrived, 1); while (atomicAdd(arrived, 0) < gridDim.x) {} }  // here
        __syncthreads();
        out[i] = data[gridDim.x * blockDim.x - 1 - i];
    }"""
    launch(source, 9, 1024, ints(1), ints(9216), out := ints(9216))
    np.testing.assert_array_equal(out, np.arange(9216)[::-1])
    fault = fault_of(source, 9, 1024, ints(1), ints(9216), out, target=replace(A100, multiprocessors=4))
    assert "holds 8 blocks at once" in fault.reason


PIPELINE = """__global__ void k(int* out) {
    __shared__ int slot[32];
    int t = threadIdx.x, total = 0;
    for (int n = 0; n < 5; n++) {
        if (t >= 32) {
            slot[63 - t] = n * t;  // here
            asm volatile("bar.arrive 1, 64;");
            asm volatile("bar.sync 2, 64;");
        } else {
            asm volatile("bar.sync 1, 64;");
            EARLY; total += slot[t]; LATE;  // here
        }
    }
    if (t < 32) out[blockIdx.x * 32 + t] = total;
}"""


def test_named_barriers_order_a_producer_and_a_consumer():
    done = 'asm volatile("bar.arrive 2, 64;" ::: "memory")'
    source = PIPELINE.replace('64;");', '64;" ::: "memory");')
    launch(source.replace("EARLY", "").replace("LATE", done), 2, 64, out := ints(64))
    assert out.tolist() == [10 * (63 - t) for t in range(32)] * 2
    assert fault_of(source.replace("EARLY", done).replace("LATE", ""), 2, 64, out).kind == "race"


COPY = """__global__ void k(const int* in, int* out, int n) {
    __shared__ __align__(16) int tile[128];
    __shared__ unsigned long long barrier;
    int t = threadIdx.x, bytes = max(0, min(16, 4 * n - 16 * t));
    unsigned to = __cvta_generic_to_shared(tile + 4 * t), at = __cvta_generic_to_shared(&barrier), done = 0;
    if (t == 0) asm volatile("mbarrier.init.shared.b64 [%0], 32;" :: "r"(at) : "memory");
    __syncthreads();
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :: "r"(to), "l"(in + 4 * t), "r"(bytes) : "memory");
    WAIT;
    out[t] = tile[127 - 4 * t] + tile[124 - 4 * t];  // here
}"""
WAIT_ALL = 'asm volatile("cp.async.wait_all;" ::: "memory")'
WAIT_ON_BARRIER = r"""asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" :: "r"(at) : "memory");
    while (!done) asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], 0;"
                               "selp.u32 %0, 1, 0, p; }" : "=r"(done) : "r"(at) : "memory")"""


@pytest.mark.parametrize("wait", [WAIT_ALL + "; __syncthreads()", WAIT_ON_BARRIER])
def test_an_asynchronous_copy_fills_the_rest_with_zeros(wait):
    data, out = np.arange(1, 102, dtype=np.int32), ints(32)
    launch(COPY.replace("WAIT", wait), 1, 32, data, out, 101)
    padded = np.pad(data, (0, 27))
    np.testing.assert_array_equal(out, (padded[::4] + padded[3::4])[::-1])


@pytest.mark.parametrize(("wait", "kind"), [("__syncthreads()", "copy in flight"), (WAIT_ALL, "race")])
def test_an_asynchronous_copy_needs_its_wait_and_a_barrier(wait, kind):
    assert fault_of(COPY.replace("WAIT", wait), 1, 32, ints(128), ints(32), 128).kind == kind


@pytest.mark.parametrize("reader, races", [(0, False), (1, True)])
def test_a_load_that_the_compiler_moves_out_of_its_condition_is_no_race(reader, races):
    source = f"""__global__ void k(int* a) {{
        __shared__ int cells[32];
        int t = threadIdx.x, value = a[t];
        cells[t] = 2 * value;
        a[t] = t == a[32] + {reader} ? cells[0] : value;  // here
    }}"""
    a = np.arange(33, dtype=np.int32)[::-1].copy()
    if races:
        assert fault_of(source, 1, 32, a).kind == "race"
    else:
        launch(source, 1, 32, a)
        assert a[:3].tolist() == [64, 31, 30]


def test_the_compiler_may_load_four_elements_for_three():
    source = """__global__ void k(int* a) {
        __shared__ __align__(16) int cells[3];
        cells[threadIdx.x] = a[threadIdx.x];
        __syncthreads();
        a[threadIdx.x] = cells[0] + cells[1] + cells[2];
    }"""
    launch(source, 1, 3, a := np.arange(3, dtype=np.int32))
    assert a.tolist() == [3, 3, 3]
