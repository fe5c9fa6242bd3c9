"""Floating-point results before they are rounded, found with error-free transformations in float64.

An error-free transformation gives the rounded result of an operation and, exactly, what the rounding lost.
The two fused multiply-adds at the end are shortcuts for the commonest case, rounding to nearest.
"""

import numpy as np

from workbench.sim.ptx.operations.formats import FORMATS, Unrounded
from workbench.sim.ptx.operations.opcodes import Array


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """Knuth's transformation of a sum."""
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


def _split(a: Array) -> tuple[Array, Array]:
    """Veltkamp's split into two halves of 26 bits, whose products are exact."""
    spread = a * (2.0**27 + 1)
    high = spread - (spread - a)
    return high, a - high


def _two_product(a: Array, b: Array) -> tuple[Array, Array]:
    """Dekker's transformation of a product that is far from overflow and underflow."""
    product = a * b
    (a_high, a_low), (b_high, b_low) = _split(a), _split(b)
    return product, a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low


def _normalised(a: Array) -> tuple[Array, Array]:
    """A fraction between 0.5 and 1 in magnitude, and an exponent. Fractions cannot overflow or underflow."""
    return np.frexp(a.astype(np.float64, copy=False))


def product(a: Array, b: Array) -> Unrounded:
    if a.itemsize < 8:
        return Unrounded(np.multiply(a, b, dtype=np.float64))
    (a, a_exponent), (b, b_exponent) = _normalised(a), _normalised(b)
    return Unrounded(*_two_product(a, b), a_exponent + b_exponent)


def quotient(a: Array, b: Array) -> Unrounded:
    (a, a_exponent), (b, b_exponent) = _normalised(a), _normalised(b)
    nearest = a / b
    high, low = _two_product(nearest, b)
    return Unrounded(nearest, (a - high - low) * b, a_exponent - b_exponent)


def square_root(a: Array) -> Unrounded:
    a, exponent = _normalised(a)
    a = np.ldexp(a, exponent & 1)
    nearest = np.sqrt(a)
    high, low = _two_product(nearest, nearest)
    return Unrounded(nearest, a - high - low, exponent >> 1)


def multiply_add(a: Array, b: Array, c: Array) -> Unrounded:
    """a * b + c. For float64 this is Boldo and Melquiond's method, on operands scaled to about 1."""
    if a.itemsize < 8:
        return Unrounded(*two_sum(product(a, b).nearest, c.astype(np.float64)))
    (a, a_exponent), (b, b_exponent), (c, c_exponent) = map(_normalised, (a, b, c))
    exponent = np.where(a * b == 0, c_exponent, a_exponent + b_exponent)
    scale = np.where(c == 0, exponent, np.maximum(exponent, c_exponent))
    # A term 200 bits below the other counts only by its sign, so it need not get any smaller.
    a = np.ldexp(a, np.maximum(exponent - scale, -200))
    c = np.ldexp(c, np.maximum(c_exponent - scale, -200))
    high, low = _two_product(a, b)
    head, lost = two_sum(high, c)
    tail, lost = two_sum(low, lost)
    # Rounding the tail to an odd last bit keeps it from posing as a tie.
    is_even_and_inexact = (tail.view(np.uint64) & 1 == 0) & (lost != 0)
    tail = np.where(is_even_and_inexact, np.nextafter(tail, lost * np.inf), tail)
    nearest, error = two_sum(head, tail)
    return Unrounded(np.where(np.isfinite(head) & (tail != 0), nearest, head), error, scale)


def _repaired(result: Array, doubtful: Array, *operands: Array) -> Array:
    """A fused multiply-add's result, with its doubtful lanes done again the long way."""
    if doubtful.any():
        lanes = np.unravel_index(np.flatnonzero(doubtful), result.shape)
        number = multiply_add(*(np.broadcast_to(x, result.shape)[lanes] for x in operands))
        result[lanes] = FORMATS[f"f{8 * result.itemsize}"].round(number, "rn")
    return result


def fma_float32(a: Array, b: Array, c: Array) -> Array:
    """Rounds to float64 and then to float32. That errs only if the first lands midway between two float32."""
    wide = a.astype(np.float64) * b.astype(np.float64)
    wide = np.add(wide, c, out=wide if wide.shape == c.shape else None)
    result = wide.astype(np.float32)
    bits = wide.view(np.uint64).astype(np.uint32)
    bits <<= 3
    doubtful = bits == 1 << 31
    # Subnormal numbers have their midpoints elsewhere.
    np.left_shift(result.view(np.uint32), 1, out=bits)
    bits -= 1
    doubtful |= bits < 1 << 24
    return _repaired(result, doubtful, a, b, c)


def fma_float64(a: Array, b: Array, c: Array) -> Array:
    """`multiply_add` without its scaling and its rounding to odd, which few lanes need."""
    high, low = _two_product(a, b)
    head, lost = two_sum(high, c)
    minus_tail = 0.0 - low - lost  # subtracting this keeps the sign of a zero
    result = head - minus_tail
    may_pose_as_tie = (minus_tail.view(np.uint64) << 16 == 0) & (low != 0) & (lost != 0)
    underflows = (np.abs(high) < 2.0**-900) & (a != 0) & (b != 0)
    return _repaired(result, may_pose_as_tie | underflows | ~np.isfinite(result), a, b, c)
