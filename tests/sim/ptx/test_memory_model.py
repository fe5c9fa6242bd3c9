import numpy as np
import pytest

import workbench as wb
from tests.support.ptx_runs import build, fault_of, launch


def ints(size):
    return np.zeros(size, np.int32)


@pytest.mark.parametrize("reader", [0, 127])
def test_no_thread_may_read_a_counter_that_others_update(reader):
    source = f"""__global__ void k(int* kept, int* total) {{
        __shared__ int count;
        if (threadIdx.x == 0) count = 0;
        __syncthreads();
        kept[atomicAdd(&count, 1)] = threadIdx.x;
        if (threadIdx.x == {reader}) *total = count;  // here
    }}"""
    assert fault_of(source, 1, 128, ints(128), ints(1)).kind == "race"


def test_the_last_block_of_the_grid_need_not_be_the_last_to_run():
    source = """__global__ void k(int* kept, int* count, int* total) {
        kept[atomicAdd(count, 1)] = 1;
        __syncthreads();
        if (blockIdx.x == gridDim.x - 1 && threadIdx.x == 0) *total = *count;  // here
    }"""
    assert fault_of(source, 4, 64, ints(256), ints(1), ints(1)).kind == "race"


@pytest.mark.parametrize("narrow", [0, 1])
def test_an_atomic_for_a_block_races_with_other_blocks_in_either_order(narrow):
    source = f"""__global__ void k(int* x) {{
        if (blockIdx.x == 0) atomicAdd{"_block" * narrow}(x, 1);
        __syncthreads();
        if (blockIdx.x == 1) atomicAdd{"_block" * (1 - narrow)}(x, 2);  // here
    }}"""
    assert fault_of(source, 2, 1, ints(1)).kind == "race"


def test_a_fence_for_the_block_acquires_only_from_that_block():
    source = """__global__ void k(int* data, int* flag, int* out) {
        if (blockIdx.x + threadIdx.x == 0) { *data = 7; __threadfence(); atomicExch(flag, 1); return; }
        while (atomicAdd(flag, 0) == 0) {}
        __threadfence_block();
        *out = *data;  // here
    }"""
    assert fault_of(source, 2, 1, ints(1), ints(1), ints(1)).kind == "race"
    launch(source, 1, 2, ints(1), ints(1), out := ints(1))
    assert out == 7


LOCK = """__noinline__ __device__ bool try_lock(int* lock) { return atomicCAS(lock, 0, 1) == 0; }
__noinline__ __device__ int peek(volatile int* cell) { return *cell; }
__global__ void k(int* lock, int* count) {
    while (peek(lock) || !try_lock(lock)) {}
    __threadfence();
    *count += 1;
    __threadfence();
    atomicExch(lock, 0);
}"""


@pytest.mark.parametrize("options", [[], ["-G"]])
def test_a_loop_may_poll_through_a_call(options):
    build(LOCK)  # skips without NVRTC
    wb.from_cuda(LOCK, options=options).build(2, 4, target="sim").simulate(ints(1), count := ints(1))
    assert count == 8


GUARDED = """__global__ void k(int* x, int n) {
    int t = threadIdx.x;
    if (t >= n) return FINISH;
    if (t < LIMIT) {
        x[t] = t;
        __syncthreads();  // here
        x[t + 64] = x[0];
    }
}"""


@pytest.mark.parametrize("n", [40, 64])
def test_an_early_return_does_not_excuse_threads_that_skip_a_barrier(n):
    source = GUARDED.replace("FINISH", "").replace("LIMIT", "16")
    assert fault_of(source, 1, 64, ints(128), n).kind == "divergent barrier"


@pytest.mark.parametrize("finish", ["", "clear(x + t)"])
def test_threads_may_return_before_a_barrier_in_a_condition(finish):
    source = GUARDED.replace("FINISH", finish).replace("LIMIT", "50")
    launch("__device__ void clear(int* cell) { *cell = 0; }\n" + source, 1, 64, x := ints(128), 40)
    assert x[39] == 39 and x[40] == 0


@pytest.mark.parametrize("inlining", ["", "__noinline__", "__forceinline__"])
def test_a_kernel_may_leave_its_early_return_to_a_device_function(inlining):
    body = GUARDED.replace("__global__ void k", f"{inlining} __device__ void body").replace("FINISH", "")
    source = body + "\n__global__ void k(int* x, int n) { body(x, n); }"
    launch(source.replace("LIMIT", "50"), 1, 64, x := ints(128), 40)
    assert x[39] == 39 and x[40] == 0
    assert fault_of(source.replace("LIMIT", "16"), 1, 64, x, 40).kind == "divergent barrier"


def test_the_last_return_of_a_device_function_excuses_no_later_barrier():
    source = """__device__ int first(int* x) {
        __syncthreads();
        return x[0];
    }
    __global__ void k(int* x, int n) {
        if (threadIdx.x >= n) return;
        int value = first(x);
        if (threadIdx.x < 16) {
            __syncthreads();  // here
            x[threadIdx.x] = value;
        }
    }"""
    assert fault_of(source, 1, 64, ints(64), 40).kind == "divergent barrier"


def test_a_copy_that_reports_to_a_barrier_lands_only_when_that_is_waited_for():
    source = """__global__ void k(const int* x, int* y, int waits) {
        __shared__ int tile[32];
        __shared__ unsigned long long barrier;
        int t = threadIdx.x, done = 0;
        unsigned at = __cvta_generic_to_shared(&barrier), cell = __cvta_generic_to_shared(tile + t);
        if (t == 0) asm volatile("mbarrier.init.shared.b64 [%0], 32;" :: "r"(at) : "memory");
        __syncthreads();
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" :: "r"(cell), "l"(x + t) : "memory");
        asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" :: "r"(at) : "memory");
        while (waits && !done)
            asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], 0;"
                         "selp.b32 %0, 1, 0, p; }" : "=r"(done) : "r"(at) : "memory");
        y[t] = tile[waits ? 31 - t : t];  // here
    }"""
    x, y = np.arange(32, dtype=np.int32), ints(32)
    assert fault_of(source, 1, 32, x, y, 0).kind == "copy in flight"
    launch(source, 1, 32, x, y, 1)
    assert (y == x[::-1]).all()


def test_a_race_under_a_lock_asks_for_fences():
    source = LOCK.replace("__threadfence();", "").replace("*count += 1;", "*count += 1;  // here")
    assert "Fix: put __threadfence()" in str(fault_of(source, 1, 4, ints(1), ints(1)))


def test_a_misaligned_access_names_its_first_byte():
    source = "__global__ void k(const char* x, int* y) { *y = *(const int*)(x + 5); }  // here"
    assert fault_of(source, 1, 1, np.zeros(16, np.int8), ints(1)).element == (5,)


def test_a_right_swap_loop_and_ticket_do_not_hide_a_later_race():
    source = """__device__ unsigned tickets;
    __global__ void k(float* most, int* y) {
        __shared__ int tile[32];
        int *bits = (int*)most, seen = *bits, guess, t = threadIdx.x;
        do seen = atomicCAS(bits, guess = seen, __float_as_int(fmaxf(t, __int_as_float(seen))));
        while (seen != guess);
        if (atomicInc(&tickets, 99) == 31) tickets = 0;
        tile[t] = t;
        y[t] = tile[31 - t];  // here
    }"""
    assert fault_of(source, 1, 32, np.zeros(1, np.float32), ints(32)).buffer == "tile"


def test_volatile_stores_of_different_values_get_a_note():
    source = "__global__ void k(volatile int* most) { if (threadIdx.x > *most) *most = threadIdx.x; }"
    assert "any one of them may stay" in launch(source, 1, 8, ints(1))[0]


def test_a_function_of_the_user_may_be_named_after_a_compare_and_swap():
    source = """__noinline__ __device__ void atomicCAS_once(int* flag) { atomicCAS(flag, 0, 1); }
    __global__ void k(int* flag) { atomicCAS_once(flag); }"""
    launch(source, 1, 2, flag := ints(1))
    assert flag == 1
