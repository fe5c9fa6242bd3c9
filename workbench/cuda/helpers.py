"""The `__device__` helpers that are printed above a kernel, so that it needs no #include."""

import re
from collections.abc import Iterable

from workbench.cuda.concurrent import CONCURRENT_HELPERS
from workbench.cuda.ptx import PTX_HELPERS

# Each one comes after those that it calls.
PORTABLE_HELPERS = {
    "infinity": "__device__ inline float infinity() { return __uint_as_float(0x7f800000); }",
    "not_a_number": "__device__ inline float not_a_number() { return __uint_as_float(0x7fc00000); }",
    "copy_as": """\
// One wide load and one wide store. Both addresses are multiples of the vector's size.
template <class Vector> __device__ inline void copy_as(void* to, const void* from) {
    *static_cast<Vector*>(to) = *static_cast<const Vector*>(from);
}""",
    **{
        f"wrap_{name}": f"""\
// Wraps as in NumPy. C++ leaves signed overflow undefined.
template <class T> __device__ inline T wrap_{name}(T a, T b) {{ return (unsigned long long)a {symbol} b; }}"""
        for name, symbol in (("add", "+"), ("sub", "-"), ("mul", "*"))
    },
    "wrap_neg": "template <class T> __device__ inline T wrap_neg(T a) { return 0ull - a; }",
    "wrap_abs": "template <class T> __device__ inline T wrap_abs(T a) { return a < 0 ? wrap_neg(a) : a; }",
    "shift_left": """\
// As in NumPy, a count that is negative or too large shifts every bit out.
template <class T> __device__ inline T shift_left(T a, T count) {
    return (unsigned long long)count < 8 * sizeof(T) ? (unsigned long long)a << count : 0;
}""",
    "shift_right": """\
// As in NumPy, a count that is negative or too large leaves only the sign.
template <class T> __device__ inline T shift_right(T a, T count) {
    return (unsigned long long)count < 8 * sizeof(T) ? a >> count : a >> (8 * sizeof(T) - 1) >> 1;
}""",
    "floor_div": """\
// NumPy's a // b rounds down, where C++ rounds towards zero. Dividing by 0 gives 0.
template <class T> __device__ inline T floor_div(T a, T b) {
    if (b == 0) return 0;
    if (b < 1 && b == T(-1)) return wrap_neg(a);  // the lowest integer would overflow
    return a / b - (a % b != 0 && (a < 1) != (b < 1));
}""",
    "floor_mod": """\
// NumPy's a % b has the sign of b, where C++ gives the sign of a. Dividing by 0 gives 0.
template <class T> __device__ inline T floor_mod(T a, T b) {
    if (b == 0 || (b < 1 && b == T(-1))) return 0;
    const T rest = a % b;
    return rest != 0 && (rest < 1) != (b < 1) ? rest + b : rest;
}""",
    "float_floor_div": """\
// NumPy's a // b, which agrees with a % b even where a / b rounds up to a whole number.
template <class T> __device__ inline T float_floor_div(T a, T b) {
    if (b == 0) return a / b;
    const T rest = fmod(a, b);
    const T quotient = (a - rest) / b - (rest != 0 && (rest < 0) != (b < 0));
    if (quotient == 0) return copysign(T(0), a / b);
    const T whole = floor(quotient);
    return quotient - whole > T(0.5) ? whole + 1 : whole;
}""",
    "float_floor_mod": """\
// NumPy's a % b has the sign of b, where fmod gives the sign of a.
template <class T> __device__ inline T float_floor_mod(T a, T b) {
    const T rest = fmod(a, b);
    if (rest == 0) return copysign(T(0), b);
    return (rest < 0) != (b < 0) ? rest + b : rest;
}""",
    **{
        f"double_{name}": f"""\
// As in NumPy, NaN wins.
__device__ inline double double_{name}(double a, double b) {{ return a {symbol} b || a != a ? a : b; }}"""
        for name, symbol in (("minimum", "<"), ("maximum", ">"))
    },
    "double_fast_exp2": "__device__ inline double double_fast_exp2(double x) { return exp2(x); }",
    "to_tf32": """\
// Rounds to 10 bits of fraction, with ties away from zero. Tensor cores would cut the other 13 off.
__device__ inline float to_tf32(float x) {
    return __uint_as_float(x != x ? 0x7fc00000 : (__float_as_uint(x) + 0x1000) & 0xffffe000);
}""",
    "double_to_tf32": "__device__ inline double double_to_tf32(double x) { return to_tf32(x); }",
    "truncate_to": """\
// Rounds towards zero and stops at the ends of T's range. NaN gives 0.
template <class T, class Float> __device__ inline T truncate_to(Float x) {
    constexpr T highest = ~0ull >> (64 - 8 * sizeof(T) + (T(-1) < 1)), lowest = T(~highest);
    return x != x ? 0 : x <= Float(lowest) ? lowest : x >= Float(highest) ? highest : T(x);
}""",
    "double_to_bfloat16": """\
// Rounds once: the float in between is cut short, and its last bit says whether anything was lost.
__device__ inline bfloat16 double_to_bfloat16(double x) {
    const float near = x;
    const unsigned cut = __float_as_uint(near) - (fabsf(near) > fabs(x));
    return to_bfloat16(__uint_as_float(cut | (near != x)));
}""",
    "integer_to_bfloat16": """\
// Rounds once: where a double has too few digits, one bit stands for the last eleven.
template <class T> __device__ inline bfloat16 integer_to_bfloat16(T x) {
    return double_to_bfloat16(fabs(double(x)) < 0x1p53 ? x : (x & ~T(0x7ff)) | (x & 0x7ff ? 0x800 : 0));
}""",
    "checked": """\
// An index outside [0, extent) gives 0, and leaves the tensor's number in `fault` for the host to see.
template <class Index, class T>
__device__ inline Index checked(T index, Index extent, int* fault, int tensor) {
    if ((unsigned long long)index < (unsigned long long)extent) return index;
    *fault = tensor;
    return 0;
}""",
    "checked_from_end": """\
// As in NumPy, a negative index counts from the end.
template <class Index, class T>
__device__ inline Index checked_from_end(T index, Index extent, int* fault, int tensor) {
    return checked(index < 0 ? index + extent : index, extent, fault, tensor);
}""",
    "warp_lanes": """\
// The lanes that exist in this warp: a block's last warp may be short.
__device__ inline unsigned warp_lanes() {
    const int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    const int lanes = blockDim.x * blockDim.y * blockDim.z - thread / 32 * 32;
    return lanes >= 32 ? 0xffffffff : (1u << lanes) - 1;
}""",
}

PORTABLE_HELPERS |= CONCURRENT_HELPERS
HELPERS = PTX_HELPERS | PORTABLE_HELPERS


def helper_text(used: Iterable[str], generated: Iterable[str] = ()) -> str:
    """The definitions of the helpers in `used` and of those that they need, and then the `generated` ones."""
    needed = set(used)
    for name in reversed(HELPERS):
        if name in needed:
            needed.update(re.findall(r"\w+", re.sub(r'//.*|".*?"', "", HELPERS[name])))
    parts = [text for name, text in PORTABLE_HELPERS.items() if name in needed]
    if inline_ptx := "\n\n".join(
        [*(text for name, text in PTX_HELPERS.items() if name in needed), *generated]
    ):
        parts.insert(0, f"#ifdef __CUDACC__\n{inline_ptx}\n#endif")
    return "".join(f"{part}\n\n" for part in parts)
