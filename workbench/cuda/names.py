"""Users' names as C++ identifiers: kept where they can be, changed where they must be."""

import re
import unicodedata
from collections import defaultdict
from functools import lru_cache

from workbench.cuda.helpers import HELPERS
from workbench.ir import OPERATORS

LONGEST_NAME = 64

_KEYWORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t char32_t
    class co_await co_return co_yield compl concept const const_cast consteval constexpr constinit continue
    decltype default delete do double dynamic_cast else enum explicit export extern false float for friend
    goto if inline int long mutable namespace new noexcept not not_eq nullptr operator or or_eq private
    protected public register reinterpret_cast requires restrict return short signed sizeof static
    static_assert static_cast struct switch template this thread_local throw true try typedef typeid typename
    typeof union unsigned using virtual void volatile wchar_t while xor xor_eq
"""
_BUILT_IN = "threadIdx blockIdx blockDim gridDim warpSize min max float2 float4 double2 uint2 uint4"
# NVRTC has few macros, but an exported file also meets those of the C library, which nvcc includes.
_MACROS = """
    NULL NAN INFINITY EOF BUFSIZ HUGE MAXFLOAT NFDBITS NZERO SNAN SNANF SNANL SNANF32 SNANF64 SNANF128
    SNANF32X SNANF64X WNOHANG WUNTRACED WSTOPPED WEXITED WCONTINUED WNOWAIT CUDARTAPI L_tmpnam L_ctermid
    L_cuserid P_tmpdir assert errno linux unix i386 stdin stdout stderr math_errhandling offsetof unroll
    NOMINMAX STD THROWBADALLOC
"""
_MACRO_FAMILIES = re.compile(
    r"[A-Z][A-Z0-9]+(_[A-Z0-9]+)+a?|M_[A-Z0-9_]+(l|f\d*x?)?|cuda[A-Z]\w*|wgmma_n\d+_[a-z0-9_]+"
)
_PLAIN = re.compile(r"[A-Za-z][A-Za-z0-9]*(_[A-Za-z0-9]+)*")
_MATHS = [operator.cuda + suffix for operator in OPERATORS.values() for suffix in ("", "f")]
_RESERVED = frozenset([*f"{_KEYWORDS} {_BUILT_IN} {_MACROS}".split(), *_MATHS, *HELPERS])


def _in_ascii(character: str) -> str:
    if character.isascii():
        return character
    greek = re.fullmatch(r"GREEK (SMALL|CAPITAL) LETTER (\w+)", unicodedata.name(character, ""))
    if greek:
        return greek[2].lower() if greek[1] == "SMALL" else greek[2].title()
    return "" if unicodedata.combining(character) else "_"


@lru_cache(maxsize=4096)
def identifier(name: str) -> str:
    """ASCII letters, digits and single underscores, starting with a letter. C++ reserves `_X` and `a__b`."""
    if _PLAIN.fullmatch(name[:LONGEST_NAME]):
        return name[:LONGEST_NAME]
    plain = "".join(map(_in_ascii, unicodedata.normalize("NFKD", name[:LONGEST_NAME])))
    joined = "_".join(re.findall(r"[A-Za-z0-9]+", plain))
    return joined if joined[:1].isalpha() else f"v{joined}"


class Identifiers:
    """Hands out C++ identifiers that shadow no keyword, macro, helper or other identifier in scope."""

    def __init__(self) -> None:
        self.taken: dict[str, str] = {}  # each with its stem, in the order of declaration
        self._uses: dict[str, int] = defaultdict(int)  # of each stem

    def declare(self, name: str) -> str:
        stem = identifier(name)
        if stem in _RESERVED or _MACRO_FAMILIES.fullmatch(stem):
            stem += "_"
        chosen, number = stem, max(self._uses[stem], 1)
        while chosen in self.taken:
            number += 1
            chosen = f"{stem}{number}_" if stem.endswith("_") else f"{stem}_{number}"
            if _MACRO_FAMILIES.fullmatch(chosen):
                chosen += "_"
        self.taken[chosen] = stem
        self._uses[stem] += 1
        return chosen

    def keep_first(self, count: int) -> None:
        """Free all but the first `count` identifiers, as when a scope closes."""
        while len(self.taken) > count:
            self._uses[self.taken.popitem()[1]] -= 1
