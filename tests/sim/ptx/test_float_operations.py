"""Floating-point instructions against exact fractions."""

import math
import operator
import random
from fractions import Fraction

import numpy as np
import pytest

from workbench.sim.ptx.operations import find_operation

# Bits of exponent and of fraction
LAYOUTS = {"f64": (11, 52), "f32": (8, 23), "f16": (5, 10), "bf16": (8, 7)}
MODES = ("rn", "rz", "rm", "rp")
NAN, INF = math.nan, math.inf


def run(opcode, rows):
    """The bits of the result for each row of operands' bits."""
    operation = find_operation(opcode, 1, len(rows[0]))
    columns = [np.array(c, f"u{t.itemsize}").view(t) for c, t in zip(zip(*rows), operation.operands)]
    with np.errstate(all="ignore"):
        result = operation.compute(*columns)
    return result.view(f"u{result.itemsize}").tolist()


def value_of(bits, name):
    wide, fine = LAYOUTS[name]
    exponent, fraction = bits >> fine & 2**wide - 1, bits % 2**fine
    if exponent == 2**wide - 1:
        size = NAN if fraction else INF
    else:
        size = math.ldexp(fraction + 2**fine * (exponent > 0), max(exponent, 1) - 2 ** (wide - 1) + 1 - fine)
    return -size if bits >> wide + fine else size


def rounded(exact, name, mode):
    """The format's value for a fraction. A float is a zero, an infinity or a NaN, which stays."""
    if isinstance(exact, float) or exact == 0:
        return float(exact)
    wide, fine = LAYOUTS[name]
    size, top = abs(exact), 2 ** (wide - 1)
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    exponent -= size < Fraction(2) ** exponent
    place = max(exponent, 2 - top) - fine
    outward = mode == ("rm" if exact < 0 else "rp")
    units = (round if mode == "rn" else math.ceil if outward else math.floor)(size / Fraction(2) ** place)
    if units.bit_length() + place > top:
        size = INF if outward or mode == "rn" else math.ldexp(2 - 2.0**-fine, top - 1)
    else:
        size = math.ldexp(units, place)
    return -size if exact < 0 else size


def sample(rng, name):
    """Bits that favour the ends of the range, and fractions with few ones or few zeros, which make ties."""
    wide, fine = LAYOUTS[name]
    bias = 2 ** (wide - 1) - 1
    near = [bias, bias + rng.randint(-2, 2), bias - fine - rng.randint(0, 2), bias // 2 - rng.randrange(fine)]
    exponent = rng.choice([0, 1, 2 * bias, 2 * bias + 1, rng.getrandbits(wide), *near, *near])
    sparse = 1 << rng.randrange(fine) | rng.getrandbits(1)
    fraction = rng.choice([0, 1, sparse, 2**fine - sparse, rng.getrandbits(fine)])
    return rng.getrandbits(1) << wide + fine | max(exponent, 0) << fine | fraction


def ordinary(x):
    return math.isfinite(x) and x != 0


def unit(x):
    return math.copysign(1, x) if ordinary(x) else x


def fused(a, b, c, mode):
    if not all(map(math.isfinite, (a, b, c))):
        return unit(a) * unit(b) + unit(c)
    signs = (math.copysign(1, unit(a) * unit(b)), math.copysign(1, c))
    zero = math.copysign(0, min(signs) if mode == "rm" else max(signs))
    return Fraction(a) * Fraction(b) + Fraction(c) or zero


def scaled(function, a, b):
    if ordinary(a) and ordinary(b):
        return function(Fraction(a), Fraction(b))
    with np.errstate(all="ignore"):
        return float(function(np.float64(unit(a)), unit(b)))


def root(a, mode):
    if a < 0 or not ordinary(a):
        return NAN if a < 0 else a
    square = int(Fraction(a) * 4**700)
    floor = math.isqrt(square)
    return Fraction(2 * floor + (floor**2 != square), 2**701)


REFERENCES = {
    "fma": (3, fused),
    "add": (2, lambda a, b, mode: fused(a, 1.0, b, mode)),
    "sub": (2, lambda a, b, mode: fused(a, 1.0, -b, mode)),
    "mul": (2, lambda a, b, mode: scaled(operator.mul, a, b)),
    "div": (2, lambda a, b, mode: scaled(operator.truediv, a, b)),
    "rcp": (1, lambda a, mode: scaled(operator.truediv, 1.0, a)),
    "sqrt": (1, root),
}
ROUNDED = [f"{op}.{mode}.{name}" for op in REFERENCES for mode in MODES for name in ("f32", "f64")]
ROUNDED += [f"{op}.rn.{name}" for op in ("fma", "add", "sub", "mul") for name in ("f16", "bf16")]


def check(opcode, rows, source):
    op, mode, name = opcode.split(".")[:3]
    for row, bits in zip(rows, run(opcode, rows)):
        values = [value_of(x, source) for x in row]
        exact = fused(*values, 1.0, -0.0, "rn") if op == "cvt" else REFERENCES[op][1](*values, mode)
        assert value_of(bits, name).hex() == rounded(exact, name, mode).hex(), [x.hex() for x in values]


@pytest.mark.parametrize("opcode", ROUNDED)
def test_arithmetic_rounds_the_exact_result_once(opcode):
    op, _, name = opcode.split(".")
    rng, sources = random.Random(opcode), REFERENCES[op][0]
    rows = [[sample(rng, name) for _ in range(sources)] for _ in range(80 * sources**2)]
    if op == "fma":  # addends that cancel most of the product
        minus = 1 << sum(LAYOUTS[name])
        products = run(f"mul.rn.{name}", [row[:2] for row in rows[:100]])
        rows += [[a, b, p ^ minus ^ rng.getrandbits(1)] for (a, b, _), p in zip(rows, products)]
    check(opcode, rows, name)


@pytest.mark.parametrize("name", LAYOUTS)
def test_fma_is_not_misled_by_a_product_just_short_of_a_tie(name):
    wide, fine = LAYOUTS[name]
    bias = 2 ** (wide - 1) - 1
    # (1 + u)(1 - u) times half of the addend's last place, for a normal addend and a subnormal one
    cases = [(bias, bias - fine - 2, bias << fine), (bias - fine - 3, 2, 1 << fine - 1)]
    rows = [
        [sign << wide + fine | a << fine | 1, b << fine | 2**fine - 2, c + odd]
        for a, b, c in cases
        for sign in (0, 1)
        for odd in (0, 1)
    ]
    check(f"fma.rn.{name}", rows, name)


@pytest.mark.parametrize("source", LAYOUTS)
@pytest.mark.parametrize("mode", MODES)
def test_conversions_round_once(source, mode):
    rng = random.Random(source + mode)
    rows = [[sample(rng, source)] for _ in range(150)]
    for name in LAYOUTS:
        check(f"cvt.{mode}.{name}.{source}", rows, source)

    to_whole = dict(zip(MODES, (round, math.trunc, math.floor, math.ceil)))[mode]
    for bits in (8, 16, 32, 64):
        for kind, least in (("u", 0), ("s", -(2 ** (bits - 1)))):
            most = least + 2**bits - 1
            for (x,), got in zip(rows, run(f"cvt.{mode}i.{kind}{bits}.{source}", rows)):
                if math.isnan(x := value_of(x, source)):
                    assert got == (2 ** (bits - 1) if bits == 64 or source == "f64" else 0)
                else:
                    assert got == to_whole(min(max(x, least), most)) % 2**bits
            powers = [rng.choice((1, -1)) << rng.randrange(bits) for _ in range(30)]
            ties = [p + (p >> LAYOUTS[source][1] + 1) + rng.randint(-1, 1) for p in powers]
            numbers = [least, most, *((n - least) % 2**bits + least for n in ties)]
            results = run(f"cvt.{mode}.{source}.{kind}{bits}", [[n % 2**bits] for n in numbers])
            for n, got in zip(numbers, results):
                assert value_of(got, source) == rounded(Fraction(n), source, mode)


def f32(x):
    return int(np.float32(x).view(np.uint32))


@pytest.mark.parametrize(
    ("opcode", "sources", "expected"),
    [
        ("max.f32", (-0.0, 0.0), 0.0),
        ("min.f32", (0.0, -0.0), -0.0),
        ("max.f32", (0x7F800001, -2.0), -2.0),
        ("min.f16x2", (0x7E003C00, 0x4000BC00), 0x4000BC00),
        ("max.NaN.bf16", (0xFFC1, 0x3F80), 0x7FFF),
        ("max.xorsign.abs.f32", (-1.0, 2.0), -2.0),
        ("add.sat.f32", (INF, -INF), 0.0),
        ("add.sat.f32", (0.75, 0.5), 1.0),
        ("mul.ftz.f32", (-1e-30, 1e-10), -0.0),
        ("mul.ftz.f32", (1e-40, 1e30), 0.0),
        ("fma.rn.relu.f16x2", (0xBC004000, 0x3C004000, 0x00003C00), 0x00004500),
        ("neg.bf16x2", (0x3F808000,), 0xBF800000),
        ("copysign.f32", (-1.0, 3.0), -3.0),
        ("div.approx.f32", (2.0**127, -(2.0**127)), -0.0),
        ("div.full.f32", (2.0**127, 2.0**127), 1.0),
        ("ex2.approx.f32", (-130.0,), 2.0**-130),
        ("ex2.approx.ftz.f32", (-130.0,), 0.0),
        ("ex2.approx.f16x2", (0x4000FC00,), 0x44000000),
        ("rsqrt.approx.f32", (-0.0,), -INF),
        ("rcp.approx.ftz.f64", (0x40080000FFFFFFFF,), 0x3FD5555500000000),
        ("rsqrt.approx.ftz.f64", (0xBFF << 52,), 0x7FFFFFFF00000000),
        ("cvt.rni.f32.f32", (2.5,), 2.0),
        ("cvt.rpi.ftz.s32.f32", (1e-40,), 0),
        ("cvt.sat.f32.f32", (NAN,), 0.0),
        ("cvt.rna.tf32.f32", (0x3F801000,), 0x3F802000),
        ("cvt.rn.tf32.f32", (0x3F801000,), 0x3F800000),
        ("cvt.rn.f16x2.f32", (1.0, NAN), 0x3C007FFF),
        ("cvt.rn.relu.satfinite.f16x2.f32", (INF, -1.0), 0x7BFF0000),
        ("cvt.rn.satfinite.e4m3x2.f32", (-1000.0, NAN), 0xFE7F),
        ("cvt.rn.satfinite.e5m2x2.f16x2", (0x7C003C80,), 0x7B3C),
        ("cvt.rn.f16x2.e4m3x2", (0x7E01,), 0x5F001800),
        ("setp.ne.f32", (NAN, 1.0), 0),
        ("setp.geu.f32", (NAN, 1.0), 1),
        ("setp.eq.ftz.f32", (1e-40, 0.0), 1),
        ("set.lt.f32.s32", (0xFFFFFFFF, 0), 1.0),
        ("set.gt.u32.f16x2", (0x3C000000, 0x00003C00), 0xFFFF0000),
        ("set.le.bf16x2.bf16x2", (0x3F800000, 0x00003F80), 0x00003F80),
        ("slct.u32.f32", (1, 2, -0.0), 1),
        ("testp.subnormal.f32", (1e-40,), 1),
    ],
)
def test_special_cases(opcode, sources, expected):
    *row, bits = (f32(x) if isinstance(x, float) else x for x in (*sources, expected))
    assert run(opcode, [row]) == [bits]
