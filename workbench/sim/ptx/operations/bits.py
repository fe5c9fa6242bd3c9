"""Moves, logic, shifts, bit fields and byte permutations."""

import numpy as np

from workbench.sim.ptx.operations.opcodes import BITS, INTEGER, S32, Array, Compute, Opcode, defines, integer
from workbench.sim.ptx.operations.operation import Operation
from workbench.sim.ptx.operations.packing import pack, unpack, unsigned
from workbench.sim.ptx.values import BOOL, U32, UNSIGNED, Dtype, stacked
from workbench.sim.storage import regrouped

LOGIC: dict[str, Compute] = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


@defines("mov", f"pred|{BITS}|{INTEGER}|f32|f64", results=(1, 2, 4))
def _move(opcode: Opcode) -> Operation | None:
    dtype, count = opcode.dtype, opcode.results * opcode.sources
    if count == 1:
        return Operation(lambda a: a, (dtype,))
    if not opcode.types[0].startswith("b") or count not in (2, 4) or count > dtype.itemsize:
        return None
    part = integer(8 * dtype.itemsize // count)
    if opcode.results == 1:
        return Operation(lambda *parts: pack(parts), (part,) * count)
    return Operation(lambda whole: unpack(whole, part), (dtype,))


@defines("mov", "b128", results=(1, 2, 4))
def _move_wide(opcode: Opcode) -> Operation | None:
    """NumPy has no integers this wide, so they are packed and unpacked as bytes."""
    if (count := opcode.results * opcode.sources) not in (1, 2, 4) or min(opcode.results, opcode.sources) > 1:
        return None
    whole = UNSIGNED[16]
    part = UNSIGNED[whole.itemsize // count]
    if opcode.results == 1:
        return Operation(lambda *parts: regrouped(stacked(parts), whole.itemsize)[0], (part,) * count)
    return Operation(lambda value: tuple(regrouped(value[None], part.itemsize)), (whole,))


@defines("and or xor", f"pred|{BITS}")
def _logic(opcode: Opcode) -> Operation:
    return Operation(LOGIC[opcode.name], (opcode.dtype,) * 2)


@defines("not", f"pred|{BITS}")
@defines("cnot", BITS)
def _not(opcode: Opcode) -> Operation:
    return Operation(
        np.invert if opcode.name == "not" else lambda a: (a == 0).astype(a.dtype), (opcode.dtype,)
    )


def _look_up(a: Array, b: Array, c: Array, table: Array) -> Array:
    """Any function of three bits. Bit 4a + 2b + c of the table, which is a constant, holds its value."""
    result = np.zeros_like(table)
    for row in range(8):
        if table.flat[0] >> row & 1:
            result = result | (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    return result


@defines("lop3", "b32", results=(1, 2))
def _lop3(opcode: Opcode) -> Operation | None:
    if opcode.results == 1:
        return Operation(_look_up, (U32,) * 4)
    combiner = opcode.take("and", "or")

    def compute(a: Array, b: Array, c: Array, table: Array, predicate: Array) -> tuple[Array, Array]:
        result = _look_up(a, b, c, table)
        return result, LOGIC[combiner](result != 0, predicate)

    return Operation(compute, (U32, U32, U32, U32, BOOL)) if combiner else None


def _clamped(amount: Array, dtype: Dtype) -> Array:
    """A shift amount for values of this type. A shift by the whole width moves every bit out."""
    return np.minimum(amount, 8 * dtype.itemsize).astype(dtype, copy=False)


@defines("shl", BITS)
@defines("shr", f"{BITS}|{INTEGER}")
def _shift(opcode: Opcode) -> Operation:
    dtype = opcode.dtype
    shift: Compute = np.left_shift if opcode.name == "shl" else np.right_shift
    # NumPy clamps amounts as PTX does, so only those of another type need care.
    return Operation(shift if dtype == U32 else lambda a, b: shift(a, _clamped(b, dtype)), (dtype, U32))


def _mask(start: Array, length: Array, dtype: Dtype) -> Array:
    return ~(~dtype.type(0) << _clamped(length, dtype)) << _clamped(start, dtype)


def _extend(a: Array, length: Array) -> Array:
    """The lowest bits, extended by their sign if the type has one."""
    spare = 8 * a.itemsize - _clamped(length, a.dtype)
    return a << spare >> spare


_AMOUNTS: dict[str, Compute] = {"clamp": lambda n: np.minimum(n, 32), "wrap": lambda n: n & 31}


@defines("shf bmsk", "b32")
@defines("szext", "[us]32")
def _clamping_or_wrapping(opcode: Opcode) -> Operation | None:
    amount = _AMOUNTS.get(opcode.take(*_AMOUNTS))
    if amount is None:
        return None
    if opcode.name == "bmsk":
        return Operation(lambda start, length: _mask(amount(start), amount(length), U32), (U32, U32))
    if opcode.name == "szext":
        return Operation(lambda a, length: _extend(a, amount(length)), (opcode.dtype, U32))
    if opcode.take("l"):
        return Operation(lambda low, high, n: high << amount(n) | low >> 32 - amount(n), (U32,) * 3)
    if opcode.take("r"):
        return Operation(lambda low, high, n: low >> amount(n) | high << 32 - amount(n), (U32,) * 3)
    return None


@defines("bfe", "[us](32|64)")
def _extract_field(opcode: Opcode) -> Operation:
    def compute(a: Array, start: Array, length: Array) -> Array:
        return _extend(a >> _clamped(start & 0xFF, a.dtype), length & 0xFF)

    return Operation(compute, (opcode.dtype, U32, U32))


@defines("bfi", "b(32|64)")
def _insert_field(opcode: Opcode) -> Operation:
    def compute(field: Array, into: Array, start: Array, length: Array) -> Array:
        mask = _mask(start & 0xFF, length & 0xFF, into.dtype)
        return into & ~mask | field << _clamped(start & 0xFF, into.dtype) & mask

    return Operation(compute, (opcode.dtype, opcode.dtype, U32, U32))


def _count_ones(a: Array) -> Array:
    return np.bitwise_count(a).astype(U32)


def _bit_length(a: Array) -> Array:
    for step in range((8 * a.itemsize).bit_length() - 1):
        a = a | a >> (1 << step)  # sets every bit below the highest
    return _count_ones(a)


def _reverse(a: Array) -> Array:
    ones = np.iinfo(a.dtype).max
    a = a.byteswap()
    for width in (4, 2, 1):
        mask = ones // (2**width + 1)  # 0x0f0f..., 0x3333..., 0x5555...
        a = (a & mask) << width | a >> width & mask
    return a


_WHOLE_WORD: dict[str, Compute] = {
    "popc": _count_ones,
    "clz": lambda a: 8 * a.itemsize - _bit_length(a),
    "brev": _reverse,
}


@defines(" ".join(_WHOLE_WORD), "b(32|64)")
def _whole_word(opcode: Opcode) -> Operation:
    return Operation(_WHOLE_WORD[opcode.name], (opcode.dtype,))


@defines("bfind", "[us](32|64)")
def _find_highest(opcode: Opcode) -> Operation:
    """The position of the highest bit that differs from the sign, or all ones if none does."""
    as_shift = opcode.take("shiftamt")

    def compute(a: Array) -> Array:
        length = _bit_length(unsigned(np.where(a < 0, ~a, a)))
        return np.where(length > 0, 8 * a.itemsize - length, length - 1) if as_shift else length - 1

    return Operation(compute, (opcode.dtype,))


@defines("fns", "b32")
def _find_nth(opcode: Opcode) -> Operation:
    """The position of the nth set bit from `base`, downward if n is negative, or else all ones."""

    def compute(mask: Array, base: Array, n: Array) -> Array:
        found = np.where((n == 0) & (mask >> base & 1 == 1), base, ~U32.type(0))
        step, left = unsigned(np.sign(n)), unsigned(np.abs(n)) * (base < 32)
        for distance in range(32):
            position = base + step * distance
            is_set = (mask >> position & 1 == 1) & (left > 0)
            left = left - is_set
            found = np.where(is_set & (left == 0), position, found)
        return found

    return Operation(compute, (U32, U32, S32))


def _permute(a: Array, b: Array, selectors: Array) -> Array:
    """Each hexadecimal digit picks one of the eight bytes. With 8 added it picks eight copies of its sign."""
    both, picked = pack((a, b)), []
    for index in range(4):
        digit = selectors >> 4 * index
        byte = (both >> (digit & 7) * 8).astype(np.int8)
        picked.append(byte >> np.where(digit & 8, np.int8(7), np.int8(0)))
    return pack(picked)


# The selectors that each mode of prmt has for the two lowest bits of its third source
_PERMUTATIONS = {
    "f4e": (0x3210, 0x4321, 0x5432, 0x6543),
    "b4e": (0x5670, 0x6701, 0x7012, 0x0123),
    "rc8": (0x0000, 0x1111, 0x2222, 0x3333),
    "ecl": (0x3210, 0x3211, 0x3222, 0x3333),
    "ecr": (0x0000, 0x1110, 0x2210, 0x3210),
    "rc16": (0x1010, 0x3232, 0x1010, 0x3232),
}


@defines("prmt", "b32")
def _prmt(opcode: Opcode) -> Operation:
    if mode := opcode.take(*_PERMUTATIONS):
        selectors = np.array(_PERMUTATIONS[mode], U32)
        return Operation(lambda a, b, c: _permute(a, b, selectors[c & 3]), (U32,) * 3)
    return Operation(_permute, (U32,) * 3)
