"""The floating-point formats, and rounding to them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from workbench.sim.ptx.operations.opcodes import Array, Compute, integer
from workbench.sim.ptx.values import Dtype

# To nearest with ties to even, toward zero, toward minus infinity and toward plus infinity
ROUNDINGS = ("rn", "rz", "rm", "rp")


class Unrounded(NamedTuple):
    """The real number (nearest + error) * 2**scale, which is all that rounding needs to know.

    `nearest` is the float64 nearest to the sum. Only the sign of `error` matters.
    """

    nearest: Array
    error: Any = 0.0
    scale: Any = 0


@dataclass(frozen=True)
class FloatFormat:
    """A format. Registers hold one of 32 bits or more as NumPy floats, and a narrower one as its bits."""

    dtype_name: str
    precision: int  # in bits, with the leading one
    min_exponent: int  # of a normal number
    largest: float

    @cached_property
    def dtype(self) -> Dtype:
        if self.dtype_name in ("float16", "float32", "float64"):
            return np.dtype(self.dtype_name)
        import ml_dtypes  # slow to load

        return np.dtype(getattr(ml_dtypes, self.dtype_name))

    @cached_property
    def _values(self) -> Array:
        """The value of each bit pattern of a narrow format. Looking it up is faster than NumPy's cast."""
        bits = 8 * self.dtype.itemsize
        return np.arange(2**bits, dtype=integer(bits)).view(self.dtype).astype(np.float32)

    def decode(self, register: Array) -> Array:
        """A register's values as float32 or float64."""
        return register if register.itemsize >= 4 else self._values.take(register)

    def encode(self, values: Array) -> Array:
        """Values that the format can hold, as a register has them."""
        register = values.astype(self.dtype, copy=False)
        if register.itemsize >= 4:
            return register
        bits = register.view(integer(8 * register.itemsize))
        is_nan = np.isnan(values)
        return np.where(is_nan, np.iinfo(bits.dtype).max >> 1, bits) if is_nan.any() else bits  # PTX's NaN

    def flush(self, values: Array) -> Array:
        """Turns subnormal numbers into zeros of the same sign, as .ftz does."""
        return values * (np.abs(values) >= 2.0**self.min_exponent)

    def reader(self, flushes: bool) -> Compute:
        return (lambda register: self.flush(self.decode(register))) if flushes else self.decode

    def round(self, number: Unrounded, mode: str) -> Array:
        """Rounds to a register's value, by one of ROUNDINGS or by "rna" (ties away from zero)."""
        nearest, error, scale = number
        if mode == "rn" and self._cast_rounds(nearest) and not (np.any(error) or np.any(scale)):
            return self.encode(nearest)
        nearest = nearest.astype(np.float64, copy=False)
        fraction, exponent = np.frexp(np.abs(nearest))
        excess = np.sign(nearest) * error  # positive where the true magnitude is greater
        exponent = exponent + scale
        binade = exponent - ((fraction == 0.5) & (excess < 0))  # lower just below a power of two
        last_place = np.maximum(binade, self.min_exponent + 1) - self.precision
        # The magnitude in units of the last place. All that are below a quarter round alike.
        units = np.ldexp(fraction, np.maximum(exponent - last_place, -2))
        whole = np.floor(units)
        rest = units - whole
        if mode in ("rn", "rna"):
            ties_up = (excess > 0) | (excess == 0) & (mode == "rna")
            whole = np.where((rest == 0.5) & (ties_up | (excess < 0)), whole + ties_up, np.rint(units))
            overflow: Any = np.inf
        else:
            outward = (mode != "rz") & (np.signbit(nearest) == (mode == "rm"))
            above, below = (rest > 0) | (excess > 0), (rest == 0) & (excess < 0)
            whole = np.where(outward, whole + above, whole - below)
            overflow = np.where(outward | np.isinf(nearest), np.inf, self.largest)
        magnitude = np.ldexp(whole, last_place)
        return self.encode(np.copysign(np.where(magnitude > self.largest, overflow, magnitude), nearest))

    def _cast_rounds(self, values: Array) -> bool:
        """Whether a cast rounds to this format in one step. Those of ml_dtypes pass through float32."""
        if self.dtype_name in ("float16", "float32", "float64"):
            return self.precision == np.finfo(self.dtype).nmant + 1
        return values.dtype == np.float32


FORMATS = {
    "f64": FloatFormat("float64", 53, -1022, (2 - 2**-52) * 2.0**1023),
    "f32": FloatFormat("float32", 24, -126, (2 - 2**-23) * 2.0**127),
    "tf32": FloatFormat("float32", 11, -126, (2 - 2**-10) * 2.0**127),
    "bf16": FloatFormat("bfloat16", 8, -126, (2 - 2**-7) * 2.0**127),
    "f16": FloatFormat("float16", 11, -14, 65504.0),
    "e5m2": FloatFormat("float8_e5m2", 3, -14, 57344.0),
    "e4m3": FloatFormat("float8_e4m3fn", 4, -6, 448.0),
}


def format_of(type_name: str) -> FloatFormat:
    return FORMATS[type_name.removesuffix("x2")]
