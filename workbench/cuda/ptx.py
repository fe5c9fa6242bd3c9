"""The device helpers that need inline PTX. They are under `#ifdef __CUDACC__`: a CPU build needs its own."""

import itertools
from collections.abc import Sequence

from workbench.cuda.async_ptx import ASYNC_HELPERS
from workbench.ir import MATRIX_INSTRUCTIONS, MatrixInstruction, smaller_instruction


def _extreme(name: str, instruction: str, symbol: str) -> str:
    return f"""\
// As in NumPy, NaN wins. f{instruction}f would drop it.
__device__ inline float {name}(float a, float b) {{
#if __CUDA_ARCH__ >= 800
    asm("{instruction}.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
#else
    return a {symbol} b || a != a ? a : b;
#endif
}}"""


def _round_to_float16(name: str, source: str, suffix: str, register: str) -> str:
    return f"""\
__device__ inline float16 {name}({source} x) {{
    float16 rounded;
    asm("cvt.rn.f16.{suffix} %0, %1;" : "=h"(rounded.bits) : "{register}"(x));
    return rounded;
}}"""


def load_matrix_name(count: int, transposed: bool) -> str:
    return f"ldmatrix_x{count}" + "_trans" * transposed


def _load_matrix(count: int, transposed: bool) -> str:
    registers = ", ".join(f"%{n}" for n in range(count))
    outputs = ", ".join(f'"=r"(pairs[{n}])' for n in range(count))
    shape = f"m8n8.x{count}" + ".trans" * transposed
    return f"""\
// Lanes 0 to {8 * count - 1} each point at a row. Every lane gets 4 bytes of each matrix.
__device__ inline void {load_matrix_name(count, transposed)}(void* fragment, const void* row) {{
    unsigned* pairs = static_cast<unsigned*>(fragment);
    asm volatile("ldmatrix.sync.aligned.{shape}.shared.b16 {{{registers}}}, [%{count}];"
                 : {outputs}
                 : "r"(shared_address(row)) : "memory");
}}"""


def matrix_multiply_name(instruction: MatrixInstruction) -> str:
    return "mma_" + instruction.operand_text.lower().replace(" and ", "_")


def _matrix_multiply(whole: MatrixInstruction) -> str:
    (m, n, k), name, smaller = whole.shape, matrix_multiply_name(whole), smaller_instruction(whole)
    body = _issue(whole, range(whole.c.size), range(whole.a.registers), range(whole.b.registers))
    if smaller:  # it is half as deep, and may be half as high. A register of a is 8 rows by 16 bytes.
        high, results = smaller.a.registers, smaller.c.size
        pieces = (
            _issue(
                smaller,
                range(2 * top, 2 * top + results),
                range(2 * deep + top, 2 * deep + top + high),
                [deep],
            )
            for deep in range(2)
            for top in range(0, 2, high)
        )
        lines = [f"#if __CUDA_ARCH__ >= {10 * whole.capability}", body, "#else", *pieces, "#endif"]
        body = "\n".join(lines)
    total = "float" if whole.c.dtype.is_float else "int"
    return f"""\
// The warp adds a ({m} x {k}) times b ({k} x {n}) to c on the tensor cores. \
Each lane holds a fragment of each.
__device__ inline void {name}({total}* c, const void* a, const void* b) {{
    const unsigned* a_words = static_cast<const unsigned*>(a);
    const unsigned* b_words = static_cast<const unsigned*>(b);
{body}
}}"""


def _issue(instruction: MatrixInstruction, *registers: Sequence[int]) -> str:
    """The instruction on some registers of c, a and b. Those of a and b are packed into 32-bit words."""
    kinds = f'"+{"f" if instruction.c.dtype.is_float else "r"}"(c', '"r"(a_words', '"r"(b_words'
    c, a, b = ([f"{kind}[{i}])" for i in used] for kind, used in zip(kinds, registers))
    numbers = itertools.count()
    c_list, a_list, b_list = ("{" + ", ".join(f"%{next(numbers)}" for _ in part) + "}" for part in (c, a, b))
    return f"""\
    asm volatile("{instruction.ptx} "
                 "{c_list}, {a_list}, {b_list}, {c_list};"
                 : {", ".join(c)}
                 : {", ".join(a)},
                   {", ".join(b)});"""


# Each one comes after those that it calls.
PTX_HELPERS = {
    "float16": "struct float16 { unsigned short bits; };",
    "bfloat16": "struct bfloat16 { unsigned short bits; };",
    "from_float16": """\
__device__ inline float from_float16(float16 x) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
    return wide;
}""",
    "to_float16": _round_to_float16("to_float16", "float", "f32", "f"),
    "double_to_float16": _round_to_float16("double_to_float16", "double", "f64", "d"),
    "from_bfloat16": """\
__device__ inline float from_bfloat16(bfloat16 x) { return __uint_as_float((unsigned)x.bits << 16); }""",
    "to_bfloat16": """\
__device__ inline bfloat16 to_bfloat16(float x) {
    bfloat16 rounded;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(rounded.bits) : "f"(x));
#else
    const unsigned bits = __float_as_uint(x);
    rounded.bits = x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // ties go to even
#endif
    return rounded;
}""",
    "minimum": _extreme("minimum", "min", "<"),
    "maximum": _extreme("maximum", "max", ">"),
    "fast_exp2": """\
// Unlike exp2f, it gives 0 for a result below 2^-126, and so takes one instruction.
__device__ inline float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}""",
    "shared_address": """\
__device__ inline unsigned shared_address(const void* cell) { return __cvta_generic_to_shared(cell); }""",
    "copy_async": """\
// Starts a copy from global to shared memory. Only 16-byte copies may go past the L1 cache (.cg).
template <int bytes> __device__ inline void copy_async(void* to, const void* from) {
    if (bytes == 16)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
                     :: "r"(shared_address(to)), "l"(from) : "memory");
    else
        asm volatile("cp.async.ca.shared.global [%0], [%1], %2;"
                     :: "r"(shared_address(to)), "l"(from), "n"(bytes) : "memory");
}""",
    "commit_copies": """\
__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }""",
    "wait_copies": """\
// Waits until at most the latest `pending` groups of this thread's copies are still in flight.
template <int pending> __device__ inline void wait_copies() {
    asm volatile("cp.async.wait_group %0;" :: "n"(pending) : "memory");
}""",
    **{
        load_matrix_name(count, transposed): _load_matrix(count, transposed)
        for count in (1, 2, 4)
        for transposed in (False, True)
    },
    **{matrix_multiply_name(mma): _matrix_multiply(mma) for mma in MATRIX_INSTRUCTIONS},
    **ASYNC_HELPERS,
}
