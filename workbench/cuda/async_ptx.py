"""The device helpers for Hopper's bulk copies, `mbarrier`s and `wgmma`."""

import itertools
from textwrap import fill

from workbench.ir import MatrixInstruction
from workbench.shared_layouts import MAX_RANK


def _bulk_copy(rank: int, loads: bool) -> str:
    names = [f"x{n}" for n in range(rank)]
    parameters = ", ".join(f"int {name}" for name in names)
    coordinates = ", ".join(f"%{2 + loads + n}" for n in range(rank))
    values = ", ".join(f'"r"({name})' for name in names)
    if loads:
        return f"""\
// Starts to copy a box to shared memory. The coordinates run from the fastest dimension to the slowest.
__device__ inline void bulk_load_{rank}d(void* tile, const TensorMap& map, void* barrier, {parameters}) {{
    asm volatile("cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {{{coordinates}}}], [%2];"
                 :: "r"(shared_address(tile)), "l"(&map), "r"(shared_address(barrier)),
                    {values} : "memory");
}}"""
    return f"""\
// Starts to copy a box from shared memory. The coordinates run from the fastest dimension to the slowest.
__device__ inline void bulk_store_{rank}d(const void* tile, const TensorMap& map, {parameters}) {{
    asm volatile("cp.async.bulk.tensor.{rank}d.global.shared::cta.bulk_group [%1, {{{coordinates}}}], [%0];"
                 :: "r"(shared_address(tile)), "l"(&map), {values} : "memory");
    asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}}"""


def warpgroup_multiply(instruction: MatrixInstruction, in_registers: bool) -> tuple[str, str]:
    """The name and the text of the helper for one `wgmma`, whose first operand may be `in_registers`."""
    (_, n, k), is_float = instruction.shape, instruction.c.dtype.is_float
    name = f"wgmma_n{n}_{instruction.operand_text.replace(' and ', '_')}" + "_from_registers" * in_registers
    totals = [f'"+{"f" if is_float else "r"}"(c[{i}])' for i in range(instruction.c.size)]
    a = [f'"r"(a_words[{i}])' for i in range(instruction.a.registers)] if in_registers else ['"l"(a)']
    flags = ["b_transposed"] if in_registers else ["a_transposed", "b_transposed"]
    numbers = (f"%{number}" for number in itertools.count())
    c_list, a_list, b, options = (list(itertools.islice(numbers, len(x))) for x in (totals, a, "b", flags))
    # The first 1 adds to c, and the other two leave the signs of a and b alone.
    rest = [f"{{{', '.join(a_list)}}}" if in_registers else a_list[0], *b, "1"]
    rest += ["1", "1", *options] if is_float else []
    inputs = [*a, '"l"(b)', *(f'"n"({flag})' for flag in flags if is_float)]
    margin = " " * 17
    quoted = "\n".join(f'{margin}"{line} "' for line in fill(f"{{{', '.join(c_list)}}},", 88).splitlines())
    outputs = fill(", ".join(totals), 110, initial_indent=f"{margin}: ", subsequent_indent=f"{margin}  ")
    first = "const void* a" if in_registers else "unsigned long long a"
    words = "\n    const unsigned* a_words = static_cast<const unsigned*>(a);" * in_registers
    text = f"""\
// The warpgroup starts to add a (64 x {k}) times b ({k} x {n}) to c on the tensor cores.
template <{", ".join(f"int {flag}" for flag in flags)}>
__device__ inline void {name}({"float" if is_float else "int"}* c, {first}, unsigned long long b) {{{words}
    asm volatile("{instruction.ptx} "
{quoted}
{margin}"{", ".join(rest)};"
{outputs}
{margin}: {", ".join(inputs)} : "memory");
}}"""
    return name, text


# Each one comes after those that it calls.
ASYNC_HELPERS = {
    "TensorMap": """\
// A tensor's address and shape, and those of a box in it. The host fills it with cuTensorMapEncodeTiled.
struct __align__(64) TensorMap { unsigned long long opaque[16]; };""",
    "init_barrier": """\
__device__ inline void init_barrier(void* barrier, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;"
                 :: "r"(shared_address(barrier)), "r"(arrivals) : "memory");
}""",
    "expect_bytes": """\
// Arrives, and keeps the barrier's phase open until bulk copies have brought so many bytes.
__device__ inline void expect_bytes(void* barrier, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 :: "r"(shared_address(barrier)), "r"(bytes) : "memory");
}""",
    "warp_arrive": """\
// One lane arrives for its whole warp.
__device__ inline void warp_arrive(void* barrier) {
    unsigned lane;
    asm("mov.u32 %0, %%laneid;" : "=r"(lane));
    __syncwarp();
    if (lane == 0)
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(shared_address(barrier)) : "memory");
}""",
    "wait_barrier": """\
// Waits until the phase of this parity has ended. A new barrier counts as having ended an odd one.
__device__ inline void wait_barrier(void* barrier, unsigned parity) {
    unsigned has_ended;
    do {
        asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; "
                     "selp.u32 %0, 1, 0, p; }"
                     : "=r"(has_ended) : "r"(shared_address(barrier)), "r"(parity) : "memory");
    } while (!has_ended);
}""",
    "sync_consumers": """\
// Like __syncthreads(), for the threads that compute. The producer warp does not take part.
template <int threads> __device__ inline void sync_consumers() {
    asm volatile("bar.sync 1, %0;" :: "n"(threads) : "memory");
}""",
    **{
        f"bulk_{'load' if loads else 'store'}_{rank}d": _bulk_copy(rank, loads)
        for loads in (True, False)
        for rank in range(1, MAX_RANK + 1)
    },
    "wait_bulk_stores": """\
// Waits until this thread's bulk stores have read their tiles.
__device__ inline void wait_bulk_stores() {
    asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}""",
    "async_fence": """\
// Orders this thread's uses of shared memory before those of bulk copies and wgmma.
__device__ inline void async_fence() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }""",
    "matrix_descriptor": """\
// Says where in a shared tile a matrix starts, and how it is laid out. The template's numbers are bytes.
template <unsigned leading, unsigned stride, int swizzle, class T>
__device__ inline unsigned long long matrix_descriptor(const T* tile, unsigned start) {
    constexpr unsigned long long mode = swizzle == 128 ? 1 : swizzle == 64 ? 2 : 3;
    const unsigned base = leading / 16 << 16 | (shared_address(tile) & 0x3ffff) / 16;
    return (mode << 30 | stride / 16) << 32 | (base + start / (16 / unsigned(sizeof(T))));
}""",
    "pin_registers": """\
// Keeps the compiler from moving a use of these registers past this point. It makes no instruction.
template <int count> __device__ inline void pin_registers(float (&cells)[count]) {
    #pragma unroll
    for (int i = 0; i < count; ++i) asm volatile("" : "+f"(cells[i]) :: "memory");
}

template <class T, int count> __device__ inline void pin_registers(T (&cells)[count]) {
    #pragma unroll
    for (int i = 0; i < sizeof(cells) / 4; ++i)
        asm volatile("" : "+r"(reinterpret_cast<unsigned*>(cells)[i]) :: "memory");
}""",
    "warpgroup_fence": """\
// Hands these arrays over to the wgmma instructions that follow.
template <class... Arrays> __device__ inline void warpgroup_fence(Arrays&... arrays) {
    (pin_registers(arrays), ...);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}""",
    "warpgroup_commit": """\
__device__ inline void warpgroup_commit() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}""",
    "warpgroup_wait": """\
// Waits until at most the latest `pending` groups of wgmma are still in flight, and takes these arrays back.
template <int pending, class... Arrays> __device__ inline void warpgroup_wait(Arrays&... arrays) {
    asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(pending) : "memory");
    (pin_registers(arrays), ...);
}""",
    "take_registers": """\
template <int count> __device__ inline void take_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(count));
}""",
    "give_back_registers": """\
template <int count> __device__ inline void give_back_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(count));
}""",
}
