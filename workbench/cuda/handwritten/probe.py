"""C++ that makes the compiler describe types, and the reading of its answers.

Each question instantiates a `__device__` variable, whose initial bytes in the PTX are the answer. The
questions add no instruction, and the variables are taken out of the PTX again.
"""

import re
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

NAMESPACE = "workbench_probe"
_FIELDS, _MAX_RANK = 8, 8
# The names start with an underscore and a capital, so that no macro of a user's changes them.
HEADER = """
namespace workbench_probe {
template <class _T> struct _Plain { typedef _T _Type; enum { _Const = 0 }; };
template <class _T> struct _Plain<const _T> { typedef _T _Type; enum { _Const = 1 }; };
template <class _T> struct _Plain<volatile _T> : _Plain<_T> {};
template <class _T> struct _Plain<const volatile _T> : _Plain<const _T> {};
template <class _T> struct _Target { typedef _T _Type; enum { _Pointer = 0 }; };
template <class _T> struct _Target<_T*> { typedef _T _Type; enum { _Pointer = 1 }; };
template <class _T> struct _Target<_T* __restrict__> : _Target<_T*> {};
template <class _T> struct _Target<_T&> : _Target<_T*> {};
template <class _T> struct _Array {
    typedef _T _Type;
    __device__ static constexpr int __shape(long long*) { return 0; }
};
template <class _T, size_t _N> struct _Array<_T[_N]> : _Array<_T> {
    __device__ static constexpr int __shape(long long* __to) {
        return *__to = _N, 1 + _Array<_T>::__shape(__to + 1);
    }
};
template <class _T> struct _Array<_T[]> : _Array<_T> {
    __device__ static constexpr int __shape(long long* __to) { return 1 + _Array<_T>::__shape(__to + 1); }
};
template <class _T, class = void> struct _Size { enum : long long { _Bytes = 0 }; };
template <class _T>
struct _Size<_T, decltype(void(sizeof(_T)))> { enum : long long { _Bytes = sizeof(_T) }; };
template <class _T, bool = __is_enum(_T)> struct _Stored { typedef _T _Type; };
template <class _T> struct _Stored<_T, true> { typedef __underlying_type(_T) _Type; };
struct _Answer { long long __numbers[16]; char __text[2][256]; };
template <class _T> __device__ constexpr void __spell(char* __to) {
    const char* __from = __PRETTY_FUNCTION__;
    while (*__from && *__from++ != '=') {}
    for (int __i = 0; __i < 255 && __from[__i]; ++__i) __to[__i] = __from[__i];
}
template <class _T> __device__ constexpr _Answer __describe(int __tag, int __place) {
    typedef _Target<typename _Plain<_T>::_Type> _Outer;
    typedef _Array<typename _Outer::_Type> _Shape;
    typedef _Plain<typename _Shape::_Type> _Inner;
    typedef typename _Stored<typename _Inner::_Type>::_Type _Element;
    _Answer __a{{__tag, __place, _Outer::_Pointer, _Inner::_Const, _Size<_Element>::_Bytes}, {}};
    __a.__numbers[5] = _Shape::__shape(__a.__numbers + 8);
    __spell<_T>(__a.__text[0]);
    __spell<_Element>(__a.__text[1]);
    return __a;
}
template <int _Tag, int _Place, class _T> __device__ _Answer __answer = __describe<_T>(_Tag, _Place);
template <int _Tag, int _Place> __device__ constexpr bool __ask() { return true; }
template <int _Tag, int _Place, class _T, class... _Rest> __device__ constexpr bool __ask() {
    return (void)&__answer<_Tag, _Place, _T>, __ask<_Tag, _Place + 1, _Rest...>();
}
template <class... _T> __device__ constexpr bool __ask_parameters(void (*)(_T...)) {
    return __ask<0, 0, _T...>();
}
template <class _F> __device__ _F* __as_pointer(_F*);
}
"""
_ANSWER = re.compile(rf"^[^\n]*\.b8 \S*{NAMESPACE}\d+__answer\S* = \{{([^}}]*)\}};\n", re.MULTILINE)
_SCALARS = {"bool": "?", "float": "f4", "double": "f8", "__half": "f2"}
_ML_DTYPES = {"__nv_bfloat16": "bfloat16", "__nv_fp8_e4m3": "float8_e4m3fn", "__nv_fp8_e5m2": "float8_e5m2"}
_PAIRS = {"__half2": "__half", "__nv_bfloat162": "__nv_bfloat16"}


@dataclass(frozen=True)
class CType:
    """A type, as far as arguments go. For a pointer or an array, all but `text` describe its elements."""

    text: str  # with typedefs resolved, such as "const float *"
    is_pointer: bool
    is_const: bool
    dtype: np.dtype | None  # of the element or its lanes; None for void, a struct or a pointer
    lanes: int  # 4 for float4, and 1 for what is no vector
    size: int  # of one element, in bytes; 0 for void
    shape: tuple[int, ...]  # of an array, or of the array pointed to. An open extent is 0.
    members: "tuple[CMember, ...] | None" = None  # of a struct, if its layout is known

    @property
    def points_to_pointers(self) -> bool:
        return self.text.rpartition(">")[2].count("*") > 1


class CMember(NamedTuple):
    name: str
    offset: int  # in bytes
    type: CType  # with a shape, a pointer stands for an array of pointers


class CParameter(NamedTuple):
    name: str
    type: CType


class CVariable(NamedTuple):
    name: str  # as the user wrote it, with its namespaces
    space: str  # "global", "const" or "shared"
    type: CType | None  # None if a macro or a library declares it


def ask_parameters(kernel: str) -> str:
    pointer = f"decltype({NAMESPACE}::__as_pointer({kernel}))"
    return f'static_assert({NAMESPACE}::__ask_parameters({pointer}()), "");'


def ask_variable(tag: int, name: str) -> str:
    """The question to put after a variable's declaration. Tags count from 1."""
    # A __managed__ variable may stand in decltype only within parentheses, which make it a reference.
    c_type = f"typename {NAMESPACE}::_Target<decltype(({name}))>::_Type"
    return f' static_assert({NAMESPACE}::__ask<{tag}, 0, {c_type}>(), "");'


def read_answers(ptx: str) -> tuple[str, dict[int, list[CType]]]:
    """The PTX without the answers, and the types for each tag. Tag 0 has the parameters, in order."""
    answers: dict[int, list[CType]] = {}
    start = 8 * (_FIELDS + _MAX_RANK)
    contents = [bytes(map(int, found.split(","))).ljust(start + 512, b"\0") for found in _ANSWER.findall(ptx)]
    for content in sorted(contents, key=lambda content: int.from_bytes(content[8:16], "little")):
        numbers = np.frombuffer(content[:start], "<i8").tolist()
        tag, _, is_pointer, is_const, size, rank = numbers[:6]
        text, element = (
            content[at : at + 256].decode(errors="replace").strip("\0 ").removesuffix("]")
            for at in (start, start + 256)
        )
        text, element = text.replace("__nv_bool", "bool"), element.replace("__nv_bool", "bool")
        dtype, lanes = dtype_of(element, size)
        shape = tuple(numbers[_FIELDS : _FIELDS + rank])
        found = CType(text, bool(is_pointer), bool(is_const), dtype, lanes, size, shape)
        answers.setdefault(tag, []).append(found)
    return _ANSWER.sub("", ptx), answers


def dtype_of(name: str, size: int) -> tuple[np.dtype | None, int]:
    """The dtype and the lanes of the C type with this name and size."""
    lanes = 1
    if name in _PAIRS:
        name, lanes = _PAIRS[name], 2
    elif vector := re.fullmatch(r"(u?)(char|short|int|long|longlong|float|double)([1-4])(_\d+a)?", name):
        name, lanes = "unsigned " * bool(vector[1]) + vector[2], int(vector[3])
    elif re.fullmatch(r"(cuda::std::(\w+::)?|thrust::(\w+::)?)complex<(float|double)>", name):
        return np.dtype(f"c{size}"), 1
    if name in _SCALARS:
        return np.dtype(_SCALARS[name]), lanes
    if name in _ML_DTYPES:
        import ml_dtypes  # slow to load

        return np.dtype(getattr(ml_dtypes, _ML_DTYPES[name])), lanes
    if re.fullmatch(r"((un)?signed|char|short|int|long| )+", name) and size // lanes in (1, 2, 4, 8):
        return np.dtype(f"{'u' if 'unsigned' in name else 'i'}{size // lanes}"), lanes
    return None, 1
