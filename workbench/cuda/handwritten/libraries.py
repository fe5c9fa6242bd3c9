"""CUDA's own headers, and stand-ins for the standard ones, which NVRTC lacks.

A stand-in is supplied when device code mentions its name, so a kernel pays only for what it uses.
"""

import re
from collections.abc import Iterator, Set
from functools import cache
from pathlib import Path

from workbench.extras import version_of

CURAND = "curand_kernel.h"  # it comes with the whole library, which is too large for the `nvrtc` extras

# Those with device code that NVRTC does not have built in.
_DEVICE_HEADER = re.compile(
    r"cuda_(fp\d+|bf16|tf32|pipeline\w*|awbarrier\w*)\.h(pp)?|mma\.h|cooperative_groups(\.h|/.*)"
    r"|math_constants\.h|cuComplex\.h|(cuda|nv)/[\w/]+|cub/(?!device/|util_(allocator|device|debug)).*"
    r"|thrust/(complex|pair|tuple|swap)\.h|curand_kernel\.h"
)
_HOST_HEADER = re.compile(
    r"[a-z_]+|(assert|ctype|errno|float|inttypes|limits|malloc|math|memory|omp|std\w+|string|time|unistd)\.h"
    r"|(cuda|cuda_runtime\w*|cuda_profiler_api|device_\w+|vector_\w+|driver_types|builtin_types)\.h|sys/.*"
)
_MACROS = {
    "INFINITY": "__builtin_bit_cast(float, 0x7f800000)",
    "HUGE_VALF": "__builtin_bit_cast(float, 0x7f800000)",
    "HUGE_VAL": "__builtin_bit_cast(double, 0x7ff0000000000000)",
    "NAN": "__builtin_bit_cast(float, 0x7fc00000)",
    "FLT_MAX": "0x1.fffffep127f",
    "FLT_MIN": "0x1p-126f",
    "FLT_EPSILON": "0x1p-23f",
    "FLT_MANT_DIG": "24",
    "DBL_MAX": "0x1.fffffffffffffp1023",
    "DBL_MIN": "0x1p-1022",
    "DBL_EPSILON": "0x1p-52",
    "DBL_MANT_DIG": "53",
    "M_E": "2.718281828459045",
    "M_LOG2E": "1.4426950408889634",
    "M_LOG10E": "0.4342944819032518",
    "M_LN2": "0.6931471805599453",
    "M_LN10": "2.302585092994046",
    "M_PI": "3.141592653589793",
    "M_PI_2": "1.5707963267948966",
    "M_PI_4": "0.7853981633974483",
    "M_1_PI": "0.3183098861837907",
    "M_2_PI": "0.6366197723675814",
    "M_2_SQRTPI": "1.1283791670955126",
    "M_SQRT2": "1.4142135623730951",
    "M_SQRT1_2": "0.7071067811865476",
    "CUDART_VERSION": "(__CUDACC_VER_MAJOR__ * 1000 + __CUDACC_VER_MINOR__ * 10)",
    "CUDA_VERSION": "(__CUDACC_VER_MAJOR__ * 1000 + __CUDACC_VER_MINOR__ * 10)",
    "CHAR_BIT": "8",
    "SIZE_MAX": "0xffffffffffffffffULL",
    "LONG_MAX": "((long)(~0UL >> 1))",
    "LONG_MIN": "(-(long)(~0UL >> 1) - 1)",
    "ULONG_MAX": "(~0UL)",
    "UINT32_C(n)": "n##U",
    "UINT64_C(n)": "n##ULL",
    "INT64_C(n)": "n##LL",
    "offsetof(type, member)": "((size_t)__INTADDR__(&((type*)0)->member))",
}
_TYPES = {"uint": "unsigned", "ushort": "unsigned short", "ulong": "unsigned long", "ssize_t": "long long"}
_TYPES |= {"intptr_t": "long long", "uintptr_t": "unsigned long long"}
_TYPES["CUtensorMap"] = "struct __align__(64) CUtensorMap_st { unsigned long long opaque[16]; }"
for _bits, _type, _signed, _unsigned, _suffix in (
    (8, "char", "SCHAR CHAR", "UCHAR", ""),
    (16, "short", "SHRT", "USHRT", ""),
    (32, "int", "INT", "UINT", ""),
    (64, "long long", "LLONG", "ULLONG", "LL"),
):
    for _family in ("", "_least"):  # the same types as libcu++ declares, so that both may be included
        _TYPES[f"int{_family}{_bits}_t"] = f"signed {_type}"
        _TYPES[f"uint{_family}{_bits}_t"] = f"unsigned {_type}"
    for _name in (*_signed.split(), f"INT{_bits}"):
        _MACROS[f"{_name}_MAX"] = f"{2 ** (_bits - 1) - 1}{_suffix}"
        _MACROS[f"{_name}_MIN"] = f"(-{2 ** (_bits - 1) - 1}{_suffix} - 1)"
    for _name in (_unsigned, f"UINT{_bits}"):
        _MACROS[f"{_name}_MAX"] = f"{2**_bits - 1}{'U' * (_bits >= 32)}{_suffix}"

_BUILT_IN = re.compile(  # what NVRTC has outside namespace std only
    r"(a?(sin|cos|tan)h?|atan2|exp(2|m1)?|log(2|10|1p|b)?|pow|sqrt|cbrt|hypot|erfc?|[lt]gamma|ceil|floor"
    r"|trunc|l{0,2}(round|rint)|nearbyint|fmod|remainder|remquo|copysign|nextafter|fdim|fmax|fmin|fma|fabs"
    r"|frexp|ldexp|modf|scalbn|ilogb)f?|l{0,2}abs|isnan|isinf"
    r"|isfinite|signbit|size_t|ptrdiff_t|printf|memcpy|memset|malloc|free"
)
_LIMITS = """
template <class T> struct numeric_limits {
    static constexpr bool is_specialized = true, is_integer = true, is_signed = T(-1) < T(1);
    static constexpr bool has_infinity = false, has_quiet_NaN = false;
    static constexpr int digits = 8 * sizeof(T) - is_signed + (T(1) >> 1);  // the shift refuses other types
    __device__ static constexpr T max() { return T(~0ULL >> (64 - digits)); }
    __device__ static constexpr T min() { return is_signed ? T(~max()) : T(0); }
    __device__ static constexpr T lowest() { return min(); }
    __device__ static constexpr T epsilon() { return 0; }
    __device__ static constexpr T infinity() { return 0; }
    __device__ static constexpr T quiet_NaN() { return 0; }
};
template <class T> struct numeric_limits<const T> : numeric_limits<T> {};
""" + "".join(
    f"""template <> struct numeric_limits<{real}> {{
    static constexpr bool is_specialized = true, is_integer = false, is_signed = true;
    static constexpr bool has_infinity = true, has_quiet_NaN = true;
    static constexpr int digits = {_MACROS[f"{prefix}_MANT_DIG"]};
    __device__ static constexpr {real} max() {{ return {_MACROS[f"{prefix}_MAX"]}; }}
    __device__ static constexpr {real} min() {{ return {_MACROS[f"{prefix}_MIN"]}; }}
    __device__ static constexpr {real} lowest() {{ return -max(); }}
    __device__ static constexpr {real} epsilon() {{ return {_MACROS[f"{prefix}_EPSILON"]}; }}
    __device__ static constexpr {real} denorm_min() {{ return min() * epsilon(); }}
    __device__ static constexpr {real} infinity() {{ return {_MACROS["INFINITY"]}; }}
    __device__ static constexpr {real} quiet_NaN() {{ return {_MACROS["NAN"]}; }}
}};
"""
    for real, prefix in (("float", "FLT"), ("double", "DBL"))
)
_CHOICE = "template <class T> __device__ constexpr const T& "
_OWN = {
    "numeric_limits": _LIMITS,
    "min": _CHOICE + "min(const T& a, const T& b) { return b < a ? b : a; }",
    "max": _CHOICE + "max(const T& a, const T& b) { return a < b ? b : a; }",
    "clamp": _CHOICE + "clamp(const T& x, const T& a, const T& b) { return x < a ? a : b < x ? b : x; }",
    "swap": "template <class T> __device__ void swap(T& a, T& b) { T held = a; a = b; b = held; }",
}
_IMPLIED = {
    "cuda_fp16.h": r"(__)?half2?|__\w+2half\w*",
    "cuda_bf16.h": r"(__)?nv_bfloat162?|__\w+2bfloat16\w*",
    "cuda_fp8.h": r"__nv_fp8\w+",
    "cuComplex.h": r"(make_)?cu(Float|Double)?Complex",
}
_FROM_LIBCUDACXX = {
    "type_traits": r"is_(same|integral|floating_point|arithmetic|signed|unsigned|pointer|const|enum|void"
    r"|array|convertible|base_of|class|trivial\w*)(_v)?|(enable_if|conditional|decay|common_type|underlying_type"
    r"|make_(un)?signed|(remove|add)_(cv|cvref|const|volatile|pointer|extent))(_t)?|remove_reference_t"
    r"|void_t|(true|false)_type|(integral|bool)_constant",
    "utility": r"pair|make_pair|declval|(make_)?(index|integer)_sequence",
    "array": "array",
    "tuple": "tuple|make_tuple|tie|get",
    "complex": "complex|conj|real|imag|polar|norm|arg",
    "functional": "plus|minus|multiplies|less|greater",
    "bit": "bit_cast|popcount|count[lr]_zero",
}


@cache
def include_folders() -> tuple[str, ...]:
    """The folders of CUDA's headers, from NVIDIA's wheels, conda or a toolkit. Empty if there are none."""
    try:
        from cuda.pathfinder import find_nvidia_header_directory
    except ImportError:
        return ()
    folders = list(filter(None, map(find_nvidia_header_directory, ("cudart", "cccl", "curand"))))
    if folders and not Path(folders[0], "crt").is_dir():  # CUDA 12's wheels have crt/ with nvcc
        folders += filter(None, [find_nvidia_header_directory("nvcc")])
    return tuple(dict.fromkeys(folders))


def has_cuda_headers() -> bool:
    """Whether all three parts are there: the runtime's, the compiler's and CCCL."""
    samples = ("cuda_fp16.h", "crt/mma.h", "cub/version.cuh")
    return all(any(Path(folder, name).is_file() for folder in include_folders()) for name in samples)


@cache
def header_versions() -> str:
    """Text that changes when CUDA's headers are upgraded in place."""
    names = ("cuda-runtime", "cuda-cccl", "cuda-crt", "curand")
    parts = [f"nvidia-{name}{end}" for name in names for end in ("", "-cu12")]
    return repr([*map(version_of, parts), *(Path(folder).stat().st_mtime for folder in include_folders())])


def is_device_header(name: str) -> bool:
    return bool(_DEVICE_HEADER.fullmatch(name))


def is_standard_header(name: str) -> bool:
    """Whether it is a header of C, C++ or CUDA's runtime, whose device part is built in or has a stand-in."""
    return bool(_HOST_HEADER.fullmatch(name))


def headers_for(name: str, mentioned: Set[str]) -> list[str]:
    """What to include for one of CUDA's headers. NVRTC refuses <cub/cub.cuh>, but takes its parts."""
    if name == CURAND:  # many files include it for their host code alone
        return [name] * any(re.match("curand|skipahead", word) for word in mentioned)
    if name != "cub/cub.cuh":
        return [name]
    parts = ["cub/util_type.cuh", "cub/util_ptx.cuh", "cub/thread/thread_operators.cuh"]
    for word in sorted(mentioned):
        words = [piece.lower() for piece in re.findall("[A-Z][a-z]+", word)]
        if words[:1] in (["load"], ["store"]):  # such as LoadDirectStriped
            words = ["block", words[0]]
        folder = "iterator" if words[-1:] == ["iterator"] else "".join(words[:1])
        part = f"cub/{folder}/{'_'.join(words)}.cuh"
        if is_device_header(part) and any(Path(root, part).is_file() for root in include_folders()):
            parts.append(part)
    return parts


def replaced_parts(name: str) -> dict[str, str]:
    """The files that one of CUDA's headers includes and NVRTC refuses, with the texts that replace them."""
    return {"thrust/detail/complex/stream.h": ""} if name == "thrust/complex.h" else {}


def implied_headers(mentioned: Set[str]) -> Iterator[str]:
    """The includes for types that the header of a host library, such as cuBLAS or PyTorch, brings along."""
    for header, pattern in _IMPLIED.items():
        if any(re.fullmatch(pattern, word) for word in mentioned):
            yield f"#include <{header}>"


def stand_ins(mentioned: Set[str], declared: Set[str], in_std: Set[str]) -> Iterator[str]:
    """C++ for the standard names that are mentioned and that the user has not declared.

    `in_std` are the names that may be looked up in namespace std.
    """
    for header, pattern in _FROM_LIBCUDACXX.items():
        if names := sorted(name for name in in_std if re.fullmatch(pattern, name)):
            yield f"#include <cuda/std/{header}>"
            yield from (f"namespace std {{ using ::cuda::std::{name}; }}" for name in names)
    wanted = mentioned - declared
    for head, value in _MACROS.items():
        if (name := head.partition("(")[0]) in wanted:
            yield f"#ifndef {name}\n#define {head} {value}\n#endif"
    for name, value in _TYPES.items():
        yield from [f"typedef {value} {name};"] * (name in wanted)
        yield from [f"namespace std {{ typedef {value} {name}; }}"] * (name in in_std)
    yield "namespace std {"
    yield from (f"using ::{name};" for name in sorted(in_std) if _BUILT_IN.fullmatch(name))
    yield from (text for name, text in _OWN.items() if name in in_std)
    yield "}"
