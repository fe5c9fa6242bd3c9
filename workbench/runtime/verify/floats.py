"""The range and precision of each floating-point type."""

from __future__ import annotations

from dataclasses import dataclass

from workbench.ir import BFLOAT16, FLOAT16, FLOAT32, FLOAT64


@dataclass(frozen=True, slots=True)
class Format:
    digits: int  # binary ones, the leading 1 included
    max_exponent: int

    @property
    def roundoff(self) -> float:
        """The largest relative error of rounding to nearest."""
        return 2.0**-self.digits

    @property
    def smallest_normal(self) -> float:
        return 2.0 ** (1 - self.max_exponent)

    @property
    def largest(self) -> float:
        return 2.0**self.max_exponent * (2 - 2 * self.roundoff)


FORMATS = {
    FLOAT16: Format(11, 15),
    BFLOAT16: Format(8, 127),
    FLOAT32: Format(24, 127),
    FLOAT64: Format(53, 1023),
}
