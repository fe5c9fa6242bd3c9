// What CUDA gives a kernel, for g++. It includes nothing, so that a kernel builds quickly.
#pragma once

#define __global__
#define __device__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

struct dim3 { unsigned x, y, z; };
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

struct __align__(8) float2 { float x, y; };
struct __align__(16) float4 { float x, y, z, w; };
struct __align__(16) double2 { double x, y; };
struct __align__(8) uint2 { unsigned x, y; };
struct __align__(16) uint4 { unsigned x, y, z, w; };

// Maths. As in CUDA, a name without an f is overloaded and min and max need operands of one type.
#define HOST_UNARY(name) extern "C" float name##f(float) noexcept; extern "C" double name(double) noexcept; \
    inline float name(float x) { return name##f(x); }
#define HOST_BINARY(name) extern "C" float name##f(float, float) noexcept; \
    extern "C" double name(double, double) noexcept; inline float name(float a, float b) { return name##f(a, b); }
HOST_UNARY(fabs) HOST_UNARY(exp) HOST_UNARY(exp2) HOST_UNARY(expm1) HOST_UNARY(log) HOST_UNARY(log2)
HOST_UNARY(log1p) HOST_UNARY(sqrt) HOST_UNARY(sin) HOST_UNARY(cos) HOST_UNARY(tan) HOST_UNARY(tanh)
HOST_UNARY(erf) HOST_UNARY(floor) HOST_UNARY(ceil) HOST_UNARY(rint) HOST_UNARY(erfc) HOST_UNARY(lgamma)
HOST_UNARY(sinh) HOST_UNARY(cosh) HOST_UNARY(asin) HOST_UNARY(acos) HOST_UNARY(atan)
HOST_UNARY(asinh) HOST_UNARY(acosh) HOST_UNARY(atanh) HOST_UNARY(cbrt) HOST_BINARY(hypot)
HOST_BINARY(pow) HOST_BINARY(atan2) HOST_BINARY(fmod) HOST_BINARY(copysign)
extern "C" float fmaf(float, float, float) noexcept;
extern "C" double fma(double, double, double) noexcept;
inline float __fmul_rn(float a, float b) { volatile float product = a * b; return product; }
inline double __dmul_rn(double a, double b) { volatile double product = a * b; return product; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline double erfinv(double y) {  // C has none, so Newton's method climbs to it from 0
    double size = fabs(y), x = 0;
    for (int step = 0; step < 60; step++)
        x += (size < 0.5 ? size - erf(x) : erfc(x) - (1 - size)) * exp(x * x) * 0.886226925452758;
    return copysign(size < 1 ? x : size == 1 ? __builtin_inf() : __builtin_nan(""), y);
}
inline float erfinvf(float y) { return erfinv(double(y)); }
#define HOST_EXTREMES(T) inline T min(T a, T b) { return a < b ? a : b; } inline T max(T a, T b) { return a > b ? a : b; }
HOST_EXTREMES(int) HOST_EXTREMES(unsigned) HOST_EXTREMES(long long) HOST_EXTREMES(unsigned long long)
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }

namespace host {
struct Slot { alignas(16) unsigned char bytes[32]; };
// Waits for the lanes in `mask`, and gives the 32 slots that the warp's lanes handed in.
const Slot* exchange(unsigned mask, const void* own, int bytes);
int lane();
void start_copy(void* to, const void* from, int bytes);
void wait_for_copies(int pending);
void load_matrices(void* fragment, const void* row, int count, bool transposed);

template <class T> T shuffle_xor(unsigned mask, T value, int distance) {
    __builtin_memcpy(&value, exchange(mask, &value, sizeof value)[(lane() ^ distance) & 31].bytes, sizeof value);
    return value;
}
}  // namespace host

void __syncthreads(int line = __builtin_LINE());
#define HOST_SHUFFLE(T) inline T __shfl_xor_sync(unsigned mask, T value, int distance) { \
    return host::shuffle_xor(mask, value, distance); }
HOST_SHUFFLE(int) HOST_SHUFFLE(unsigned) HOST_SHUFFLE(long long) HOST_SHUFFLE(unsigned long long)
HOST_SHUFFLE(float) HOST_SHUFFLE(double)

// Threads run one at a time, so an atomic is plain code.
template <class T> T atomicAdd(T* cell, T value) { const T old = *cell; *cell = old + value; return old; }
inline int atomicAdd(int* cell, int value) { return atomicAdd(reinterpret_cast<unsigned*>(cell), unsigned(value)); }
template <class T> T atomicMax(T* cell, T value) { const T old = *cell; *cell = max(old, value); return old; }
template <class T> T atomicMin(T* cell, T value) { const T old = *cell; *cell = min(old, value); return old; }
template <class T> T atomicCAS(T* cell, T expected, T value) {
    const T old = *cell;
    if (old == expected) *cell = value;
    return old;
}

// Stand-ins for the helpers that a kernel keeps inside #ifdef __CUDACC__.
struct float16 { unsigned short bits; };
struct bfloat16 { unsigned short bits; };
float from_float16(float16 x);
float16 double_to_float16(double x);
inline float16 to_float16(float x) { return double_to_float16(x); }
float from_bfloat16(bfloat16 x);
bfloat16 to_bfloat16(float x);
float minimum(float a, float b);
float maximum(float a, float b);
inline float fast_exp2(float x) { return __builtin_exp2f(x); }

template <int bytes> void copy_async(void* to, const void* from) {
    static_assert(bytes == 4 || bytes == 8 || bytes == 16);
    host::start_copy(to, from, bytes);
}
void commit_copies();
template <int pending> void wait_copies() { host::wait_for_copies(pending); }

#define HOST_LDMATRIX(count) \
    inline void ldmatrix_x##count(void* to, const void* row) { host::load_matrices(to, row, count, false); } \
    inline void ldmatrix_x##count##_trans(void* to, const void* row) { host::load_matrices(to, row, count, true); }
HOST_LDMATRIX(1) HOST_LDMATRIX(2) HOST_LDMATRIX(4)
void mma_float16(float* c, const void* a, const void* b);
void mma_bfloat16(float* c, const void* a, const void* b);
void mma_tf32(float* c, const void* a, const void* b);
void mma_int8(int* c, const void* a, const void* b);
void mma_uint8(int* c, const void* a, const void* b);
void mma_int8_uint8(int* c, const void* a, const void* b);
void mma_uint8_int8(int* c, const void* a, const void* b);
