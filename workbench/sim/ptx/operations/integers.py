"""Integer arithmetic, carry chains, dot products and the SIMD video instructions."""

from typing import Any

import numpy as np

from workbench.sim.ptx.operations.comparisons import ORDERINGS
from workbench.sim.ptx.operations.opcodes import INTEGER, Array, Compute, Opcode, defines, dtype_of, integer
from workbench.sim.ptx.operations.operation import Operation
from workbench.sim.ptx.operations.packing import on_parts, pack, unpack, unsigned
from workbench.sim.ptx.values import BOOL, U32, Dtype


def saturate(values: Array, dtype: Dtype) -> Array:
    """The nearest values of another integer type."""
    old, new = np.iinfo(values.dtype), np.iinfo(dtype)
    return np.clip(values, max(old.min, new.min), min(old.max, new.max)).astype(dtype)


def _wide_product(a: Array, b: Array) -> Array:
    wide = integer(16 * a.itemsize, signed=a.dtype.kind == "i")
    return np.multiply(a, b, dtype=wide)


def _high_product(a: Array, b: Array) -> Array:
    if a.itemsize < 8:
        return (_wide_product(a, b) >> 8 * a.itemsize).astype(a.dtype)
    # Long multiplication with 32-bit digits
    (a1, a0), (b1, b0) = ((unsigned(x) >> 32, unsigned(x) & 0xFFFFFFFF) for x in (a, b))
    first = a1 * b0 + (a0 * b0 >> 32)
    second = a0 * b1 + (first & 0xFFFFFFFF)
    high = (a1 * b1 + (first >> 32) + (second >> 32)).view(a.dtype)
    return high - (a < 0) * b - (b < 0) * a if a.dtype.kind == "i" else high


def _product24(a: Array, b: Array, shift: int) -> Array:
    return (_wide_product(a << 8 >> 8, b << 8 >> 8) >> shift).astype(a.dtype)


def _quotient(a: Array, b: Array) -> Array:
    """Rounds toward zero, as C does. PTX leaves division by zero open: here it sets every bit."""
    if a.dtype.kind == "u":
        quotient = a // b
    else:
        sign = (a ^ b) >> 8 * a.itemsize - 1
        quotient = ((unsigned(np.abs(a)) // unsigned(np.abs(b))).view(a.dtype) ^ sign) - sign
    return quotient if b.all() else np.where(b == 0, ~a.dtype.type(0), quotient)


_PRODUCTS: dict[str, Compute] = {"lo": np.multiply, "hi": _high_product, "wide": _wide_product}
_PRODUCTS24: dict[str, Compute] = {
    "lo": lambda a, b: _product24(a, b, 0),
    "hi": lambda a, b: _product24(a, b, 16),
}
# The number of sources, and the function
_PLAIN: dict[str, tuple[int, Compute]] = {
    "div": (2, _quotient),
    "rem": (2, lambda a, b: a - _quotient(a, b) * b),
    "abs": (1, np.abs),
    "neg": (1, np.negative),
    "sad": (3, lambda a, b, c: np.maximum(a, b) - np.minimum(a, b) + c),
}


@defines(" ".join(_PLAIN), INTEGER)
def _plain(opcode: Opcode) -> Operation:
    sources, compute = _PLAIN[opcode.name]
    return Operation(compute, (opcode.dtype,) * sources)


def _sum(opcode: Opcode, dtype: Dtype) -> Operation:
    """The addition or subtraction in add, sub and mad, and in addc, subc and madc, which read the carry."""
    combine: Compute = np.subtract if opcode.name.startswith("sub") else np.add
    reads, writes = opcode.name.endswith("c"), bool(opcode.take("cc"))

    def with_carry(a: Array, b: Array, carry: Any = False) -> Any:
        a, b = unsigned(a), unsigned(b)
        partial = combine(a, b)
        total = combine(partial, carry)
        if not writes:
            return total.view(dtype)
        if combine is np.add:
            return total.view(dtype), (partial < a) | (total < partial)
        return total.view(dtype), (partial > a) | (total > partial)

    if reads or writes:
        return Operation(with_carry, (dtype, dtype) + (BOOL,) * reads, reads)
    if opcode.types == ["s32"] and opcode.take("sat"):
        return Operation(lambda a, b: saturate(combine(a, b, dtype=np.int64), dtype), (dtype, dtype))
    return Operation(combine, (dtype, dtype))


@defines("add sub addc subc", INTEGER)
def _add(opcode: Opcode) -> Operation:
    return _sum(opcode, opcode.dtype)


@defines("mul mad madc", INTEGER)
@defines("mul24 mad24", "[us]32")
def _multiply(opcode: Opcode) -> Operation | None:
    dtype = opcode.dtype
    products = _PRODUCTS24 if opcode.name.endswith("24") else _PRODUCTS
    part = opcode.take(*products)
    if not part or (part == "wide" and dtype.itemsize == 8):
        return None
    product = products[part]
    if opcode.name.startswith("mul"):
        return Operation(product, (dtype, dtype))
    addition = _sum(opcode, integer(16 * dtype.itemsize, dtype.kind == "i") if part == "wide" else dtype)
    add = addition.compute
    return addition._replace(
        compute=lambda a, b, *rest: add(product(a, b), *rest), operands=(dtype, dtype, *addition.operands[1:])
    )


@defines("min max", f"{INTEGER}|[us]16x2")
@defines("add", "[us]16x2")
def _packable(opcode: Opcode) -> Operation:
    functions: dict[str, Compute] = {"min": np.minimum, "max": np.maximum, "add": np.add}
    plain = functions[opcode.name]
    relu = opcode.name != "add" and opcode.types[0] in ("s32", "s16x2") and opcode.take("relu")
    compute = (lambda a, b: np.maximum(plain(a, b), 0)) if relu else plain
    if opcode.types[0].endswith("x2"):
        compute = on_parts(compute, dtype_of(opcode.types[0].removesuffix("x2")))
    return Operation(compute, (opcode.dtype,) * 2)


def _widened_parts(whole: Array, count: int) -> list[Array]:
    """The 2 or 4 parts of a register, as int32. They are signed if the register is."""
    return [part.astype(np.int32) for part in unpack(whole, integer(32 // count, whole.dtype.kind == "i"))]


@defines("dp4a dp2a", r"[us]32\.[us]32")
def _dot_product(opcode: Opcode) -> Operation | None:
    count = int(opcode.name[2])
    half = opcode.take("lo", "hi") if count == 2 else "lo"
    first = 2 if half == "hi" else 0
    total = integer(32, signed="s32" in opcode.types)

    def compute(a: Array, b: Array, c: Array) -> Array:
        pairs = zip(_widened_parts(a, count), _widened_parts(b, 4)[first:])
        return sum(((x * y).view(total) for x, y in pairs), c)

    return Operation(compute, (*map(dtype_of, opcode.types), total)) if half else None


_VIDEO: dict[str, Compute] = {
    "vadd": np.add,
    "vsub": np.subtract,
    "vavrg": lambda a, b: (a + b + (a + b >= 0)) >> 1,
    "vabsdiff": lambda a, b: np.abs(a - b),
    "vmin": np.minimum,
    "vmax": np.maximum,
}


@defines(" ".join(f"{name}2 {name}4" for name in _VIDEO), r"[us]32\.[us]32\.[us]32")
@defines("vset2 vset4", r"[us]32\.[us]32")
def _video(opcode: Opcode) -> Operation | None:
    """Works on each half or byte, then packs the results or, with .add, adds them all to the third source."""
    name, count = opcode.name[:-1], int(opcode.name[-1])
    function = ORDERINGS.get(opcode.take(*ORDERINGS)) if name == "vset" else _VIDEO[name]
    if function is None:
        return None
    mode = opcode.take("add", "sat")
    part = integer(32 // count, signed=opcode.types[0] == "s32")

    def compute(a: Array, b: Array, c: Array) -> Array:
        pairs = zip(_widened_parts(a, count), _widened_parts(b, count))
        results = [function(x, y).astype(np.int32, copy=False) for x, y in pairs]
        if mode == "add":
            return sum(map(unsigned, results), c)
        return pack([saturate(x, part) if mode == "sat" else x.astype(part) for x in results])

    return Operation(compute, (*map(dtype_of, opcode.types[-2:]), U32))
