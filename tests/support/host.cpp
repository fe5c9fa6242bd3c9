// Runs kernels on the CPU: one block at a time, with a fiber for each thread.
//
// Standard input holds 64-bit numbers and raw bytes, in the order that main() reads them. Standard output
// gets every allocation back. This file is built without the sanitizers, for speed, so it asks
// AddressSanitizer about each address that it touches for a kernel.
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <stdint.h>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "host.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;
extern void (*const host_kernels[])(void** arguments);

namespace {

constexpr int WARP = 32, MAX_THREADS = 1024, MAX_COPIES = 4096;
constexpr size_t STACK_BYTES = 2 << 20;

enum class State { RUNNABLE, AT_BARRIER, AT_EXCHANGE, FINISHED };

struct PendingCopy { void* to; const void* from; int bytes; long group; };

struct Thread {
    void* resume[5];
    ucontext_t start;
    bool started;
    dim3 id;
    State state;
    unsigned waits_on;  // the barrier's line, or the exchange's mask
    host::Slot offered;
    long committed_groups;
    int copies_in_flight;
    PendingCopy copies[MAX_COPIES];
};

Thread* threads;
Thread* current;
host::Slot exchanged[WARP];
void* scheduler[5];
void (*kernel)(void**);
void** arguments;

[[noreturn]] void fail(const char* reason) {
    fprintf(stderr, "%s, in thread (%u, %u, %u) of block (%u, %u, %u)\n", reason, threadIdx.x, threadIdx.y,
            threadIdx.z, blockIdx.x, blockIdx.y, blockIdx.z);
    _Exit(1);
}

void check_access(const void* address, int bytes, int alignment) {
    if (uintptr_t(address) % alignment) fail("misaligned address");
    if (__asan_region_is_poisoned(const_cast<void*>(address), bytes)) fail("access out of bounds");
}

// The built-in jumps make no system call, and AddressSanitizer does not forget a stack's red zones at them.
__attribute__((noinline)) void jump(void** to) { __builtin_longjmp(to, 1); }

__attribute__((noinline)) void suspend(State state, unsigned waits_on = 0) {
    current->state = state;
    current->waits_on = waits_on;
    if (!__builtin_setjmp(current->resume)) jump(scheduler);
}

void fiber() {
    for (;;) {
        kernel(arguments);
        suspend(State::FINISHED);
    }
}

__attribute__((noinline)) void resume(Thread& thread) {
    current = &thread;
    threadIdx = thread.id;
    if (__builtin_setjmp(scheduler)) return;
    if (current->started) jump(current->resume);
    current->started = true;
    getcontext(&current->start);
    current->start.uc_stack.ss_size = STACK_BYTES;
    current->start.uc_stack.ss_sp =
        mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    makecontext(&current->start, fiber, 0);
    setcontext(&current->start);
}

// Runs a warp up to a barrier or its end. No other warp moves meanwhile, so a missing barrier shows.
void run_warp(Thread* warp, int lanes) {
    for (;;) {
        unsigned waiting = 0;
        for (int lane = 0; lane < lanes; ++lane) {
            if (warp[lane].state == State::RUNNABLE) resume(warp[lane]);
            if (warp[lane].state == State::AT_EXCHANGE) waiting |= 1u << lane;
        }
        if (!waiting) return;
        memset(exchanged, 0xff, sizeof exchanged);  // what a missing lane holds is undefined
        for (int lane = 0; lane < lanes; ++lane) {
            if (warp[lane].state != State::AT_EXCHANGE) continue;
            unsigned alike = 0;  // groups of lanes may each come with a mask of their own
            for (int other = 0; other < lanes; ++other)
                alike |= unsigned(waiting >> other & 1 && warp[other].waits_on == warp[lane].waits_on) << other;
            if (warp[lane].waits_on != alike) fail("a warp-wide instruction's mask is not the lanes that came");
            exchanged[lane] = warp[lane].offered;
            warp[lane].state = State::RUNNABLE;
        }
    }
}

void run_block(bool last_warp_first) {
    const unsigned count = blockDim.x * blockDim.y * blockDim.z, warps = (count + WARP - 1) / WARP;
    if (count > MAX_THREADS) fail("too many threads");
    for (unsigned n = 0; n < count; ++n) {
        threads[n].id = {n % blockDim.x, n / blockDim.x % blockDim.y, n / blockDim.x / blockDim.y};
        threads[n].copies_in_flight = 0;
    }
    do {
        for (unsigned n = 0; n < count; ++n) threads[n].state = State::RUNNABLE;
        for (unsigned n = 0; n < warps; ++n) {
            const unsigned first = WARP * (last_warp_first ? warps - 1 - n : n);
            run_warp(threads + first, min(count - first, unsigned(WARP)));
        }
        for (unsigned n = 0; n < count; ++n)
            if (threads[n].state != threads[0].state || threads[n].waits_on != threads[0].waits_on)
                fail("only part of the block reached a barrier");
    } while (threads[0].state == State::AT_BARRIER);
}

void read_bytes(void* to, size_t bytes) {
    if (fread(to, 1, bytes, stdin) != bytes) fail("the input ended early");
}

long long read_number() {
    long long number;
    read_bytes(&number, sizeof number);
    return number;
}

dim3 read_dimensions() { return {unsigned(read_number()), unsigned(read_number()), unsigned(read_number())}; }

// Rounds to the nearest 16-bit float with this many fraction bits, ties to even.
unsigned short encode(double x, int fraction_bits) {
    const int sign = __builtin_signbit(x) ? 0x8000 : 0, infinite = 0x7fff >> fraction_bits << fraction_bits;
    const int bias = (1 << (14 - fraction_bits)) - 1;
    if (x != x) return 0x7fff;
    if (x == 0) return sign;
    const int exponent = max(__builtin_ilogb(x), 1 - bias);
    if (exponent > bias) return sign | infinite;
    const int steps = rint(__builtin_ldexp(fabs(x), fraction_bits - exponent));
    return sign | (((exponent + bias - 1) << fraction_bits) + steps);
}

// The PTX manual's "Matrix Fragments" for mma.m16n8k8 on tf32, m16n8k16 on 16 bits and m16n8k32 on 8.
template <class Left, class Right = Left, class Total, class Add>
void multiply_fragments(Total* c, const void* a, const void* b, Add add) {
    constexpr int RUN = 4 / sizeof(Left), DEPTH = 8 * RUN;  // the elements of a register, and of a row
    struct { Left a[4][RUN]; Right b[2][RUN]; } fragments;
    check_access(a, sizeof fragments.a, 4);
    check_access(b, sizeof fragments.b, 4);
    check_access(c, 4 * sizeof *c, 4);
    memcpy(fragments.a, a, sizeof fragments.a);
    memcpy(fragments.b, b, sizeof fragments.b);
    const host::Slot* slots = host::exchange(0xffffffff, &fragments, sizeof fragments);

    Left A[16][DEPTH];
    Right B[DEPTH][8];
    for (int lane = 0; lane < WARP; ++lane) {
        const int group = lane >> 2, first = lane % 4 * RUN;
        memcpy(&fragments, slots[lane].bytes, sizeof fragments);
        for (int i = 0; i < RUN; ++i) {
            for (int r = 0; r < 4; ++r) A[group + r % 2 * 8][first + i + r / 2 * DEPTH / 2] = fragments.a[r][i];
            for (int r = 0; r < 2; ++r) B[first + i + r * DEPTH / 2][group] = fragments.b[r][i];
        }
    }
    const int group = host::lane() >> 2, in_group = host::lane() % 4;
    for (int i = 0; i < 4; ++i) {
        const int row = i < 2 ? group : group + 8, column = in_group * 2 + (i & 1);
        for (int k = 0; k < DEPTH; ++k) c[i] = add(c[i], A[row][k], B[k][column]);
    }
}

float add_float16(float c, float16 a, float16 b) { return c + from_float16(a) * from_float16(b); }
float add_bfloat16(float c, bfloat16 a, bfloat16 b) { return c + from_bfloat16(a) * from_bfloat16(b); }
float add_tf32(float c, unsigned a, unsigned b) { return c + __uint_as_float(a & ~0x1fff) * __uint_as_float(b & ~0x1fff); }
int add_bytes(int c, int a, int b) { return unsigned(c) + a * b; }

}  // namespace

int host::lane() { return (current - threads) % WARP; }

const host::Slot* host::exchange(unsigned mask, const void* own, int bytes) {
    memcpy(current->offered.bytes, own, bytes);
    suspend(State::AT_EXCHANGE, mask);
    return exchanged;
}

void __syncthreads(int line) { suspend(State::AT_BARRIER, line); }

// The target holds NaNs from the start of a copy to its wait, so touching it in between spoils the result.
void host::start_copy(void* to, const void* from, int bytes) {
    check_access(to, bytes, bytes);
    check_access(from, bytes, bytes);
    if (current->copies_in_flight == MAX_COPIES) fail("too many copies in flight");
    memset(to, 0xff, bytes);
    current->copies[current->copies_in_flight++] = {to, from, bytes, current->committed_groups};
}

void commit_copies() { ++current->committed_groups; }

void host::wait_for_copies(int pending) {
    int kept = 0;
    for (int n = 0; n < current->copies_in_flight; ++n) {
        const PendingCopy copy = current->copies[n];
        if (copy.group < current->committed_groups - pending) memcpy(copy.to, copy.from, copy.bytes);
        else current->copies[kept++] = copy;
    }
    current->copies_in_flight = kept;
}

// The PTX manual's ldmatrix: lanes 8m to 8m + 7 point at the rows of matrix m, and each four lanes receive
// one row, or with .trans one column.
void host::load_matrices(void* fragment, const void* row, int count, bool transposed) {
    unsigned short own_row[8] = {};
    check_access(fragment, 4 * count, 4);
    if (lane() < 8 * count) {
        check_access(row, sizeof own_row, 16);
        memcpy(own_row, row, sizeof own_row);
    }
    const Slot* rows = exchange(0xffffffff, own_row, sizeof own_row);
    for (int i = 0; i < 2 * count; ++i) {
        const int matrix = i / 2, across = lane() / 4, along = lane() % 4 * 2 + i % 2;
        const Slot& source = rows[8 * matrix + (transposed ? along : across)];
        memcpy(static_cast<char*>(fragment) + 2 * i, source.bytes + 2 * (transposed ? across : along), 2);
    }
}

void mma_float16(float* c, const void* a, const void* b) { multiply_fragments<float16>(c, a, b, add_float16); }
void mma_bfloat16(float* c, const void* a, const void* b) { multiply_fragments<bfloat16>(c, a, b, add_bfloat16); }
void mma_tf32(float* c, const void* a, const void* b) { multiply_fragments<unsigned>(c, a, b, add_tf32); }
void mma_int8(int* c, const void* a, const void* b) { multiply_fragments<int8_t>(c, a, b, add_bytes); }
void mma_uint8(int* c, const void* a, const void* b) { multiply_fragments<uint8_t>(c, a, b, add_bytes); }
void mma_int8_uint8(int* c, const void* a, const void* b) { multiply_fragments<int8_t, uint8_t>(c, a, b, add_bytes); }
void mma_uint8_int8(int* c, const void* a, const void* b) { multiply_fragments<uint8_t, int8_t>(c, a, b, add_bytes); }

float from_float16(float16 x) {
    const unsigned sign = (x.bits & 0x8000u) << 16, rest = (x.bits & 0x7fffu) << 13;
    if ((x.bits & 0x7c00) == 0x7c00) return __uint_as_float(sign | 0x7f800000 | rest);
    return __uint_as_float(sign | rest) * 0x1p112f;  // the exponents' biases are 127 and 15
}
float16 double_to_float16(double x) { return {encode(x, 10)}; }
float from_bfloat16(bfloat16 x) { return __uint_as_float(unsigned(x.bits) << 16); }
bfloat16 to_bfloat16(float x) { return {encode(x, 7)}; }
float minimum(float a, float b) { return a != a || b != b ? a + b : __builtin_fminf(a, b); }
float maximum(float a, float b) { return a != a || b != b ? a + b : __builtin_fmaxf(a, b); }

int main() {
    threads = static_cast<Thread*>(mmap(nullptr, MAX_THREADS * sizeof(Thread), PROT_READ | PROT_WRITE,
                                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
    const long long allocations = read_number();
    void** starts = static_cast<void**>(calloc(allocations, sizeof *starts));
    size_t* sizes = static_cast<size_t*>(calloc(allocations, sizeof *sizes));
    for (long long n = 0; n < allocations; ++n) {
        sizes[n] = read_number();
        const size_t past_boundary = read_number();
        if (posix_memalign(&starts[n], 16, past_boundary + sizes[n])) fail("out of memory");
        starts[n] = static_cast<char*>(starts[n]) + past_boundary;
        read_bytes(starts[n], sizes[n]);
    }
    for (long long launches = read_number(); launches > 0; --launches) {
        kernel = host_kernels[read_number()];
        gridDim = read_dimensions();
        blockDim = read_dimensions();
        const long long count = read_number();
        arguments = static_cast<void**>(calloc(count, sizeof *arguments));
        for (long long n = 0; n < count; ++n) arguments[n] = starts[read_number()];
        if (blockDim.x * blockDim.y * blockDim.z == 0) continue;
        bool last_warp_first = false;
        for (blockIdx.z = 0; blockIdx.z < gridDim.z; ++blockIdx.z)
            for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y)
                for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) run_block(last_warp_first ^= true);
    }
    for (long long n = 0; n < allocations; ++n) fwrite(starts[n], 1, sizes[n], stdout);
}
