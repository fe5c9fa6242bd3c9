"""Integer and bit instructions against Python's integers."""

import random

import numpy as np
import pytest

from workbench.sim.ptx.operations import find_operation


def clamp(x, least, most):
    return min(max(x, least), most)


def field(x, start, length, signed=False):
    value = x >> start & 2**length - 1
    return value - 2**length if signed and length and value >> length - 1 else value


def parts(x, count, signed=False):
    return [field(x, start, 32 // count, signed) for start in range(0, 32, 32 // count)]


def joined(values, bits):
    return sum(x % 2**bits << bits * i for i, x in enumerate(values))


def quotient(a, b):
    return abs(a) // abs(b) * (-1 if (a < 0) != (b < 0) else 1) if b else -1


def nth_set_bit(mask, base, n):
    order = range(base, 32) if n > 0 else range(base, -1, -1) if n else [base]
    found = [i for i in order if mask >> i & 1] if base < 32 else []
    return found[max(abs(n) - 1, 0)] if len(found) >= max(abs(n), 1) else -1


def permuted(a, b, c):
    picks = [(field(b << 32 | a, (digit & 7) * 8, 8, True), digit & 8) for digit in parts(c, 8)[:4]]
    return joined([byte >> 7 if sign else byte for byte, sign in picks], 8)


def of_type(kind, n):
    signed = kind == "s"
    table = {
        "add": lambda a, b: a + b,
        "sub": lambda a, b: a - b,
        "mul.hi": lambda a, b: a * b >> n,
        "mad.lo": lambda a, b, c: a * b + c,
        "div": quotient,
        "rem": lambda a, b: a - quotient(a, b) * b,
        "min": lambda a, b: min(a, b),
        "sad": lambda a, b, c: abs(a - b) + c,
        "shr": lambda a, b: a >> min(b, n),
        "setp.le": lambda a, b: a <= b,
        "selp": lambda a, b, c: a if c else b,
        "cvt.s64": lambda a: a,
        "cvt.sat.s8": lambda a: clamp(a, -128, 127),
        "cvt.sat.u32": lambda a: clamp(a, 0, 2**32 - 1),
    }
    if n < 64:
        table["mad.wide"] = lambda a, b, c: a * b + c
    if n > 16:
        table["bfe"] = lambda a, b, c: field(a, b & 255, c & 255, signed)
        table["bfind"] = lambda a: max(a, ~a).bit_length() - 1
        table["bfind.shiftamt"] = lambda a: n - max(a, ~a).bit_length() if max(a, ~a) else -1
        table["addc.cc"] = lambda a, b, c: (a + b + c, (a % 2**n + b % 2**n + c) >> n)
        table["subc.cc"] = lambda a, b, c: (a - b - c, a % 2**n < b % 2**n + c)
        table["madc.hi"] = lambda a, b, c, carry: (a * b >> n) + c + carry
        table["mad.lo.cc"] = lambda a, b, c: (a * b + c, (a * b % 2**n + c % 2**n) >> n)
    if n == 32:
        table["mul24.hi"] = lambda a, b: field(a, 0, 24, signed) * field(b, 0, 24, signed) >> 16
        table["szext.clamp"] = lambda a, b: field(a, 0, min(b, 32), signed)
        table["szext.wrap"] = lambda a, b: field(a, 0, b % 32, signed)
    return {f"{name}.{kind}{n}": function for name, function in table.items()}


def of_width(n):
    return {
        f"shl.b{n}": lambda a, b: a << min(b, n),
        f"popc.b{n}": lambda a: a.bit_count(),
        f"clz.b{n}": lambda a: n - a.bit_length(),
        f"brev.b{n}": lambda a: int(f"{a:0{n}b}"[::-1], 2),
        f"cnot.b{n}": lambda a: a == 0,
        f"bfi.b{n}": lambda a, b, c, d: b ^ field(a ^ b >> (c & 255), 0, d & 255) << (c & 255),
    }


def pairs(a, b, count, signed=False):
    return zip(parts(a, count, signed), parts(b, count, signed))


REFERENCES = {
    "add.sat.s32": lambda a, b: clamp(a + b, -(2**31), 2**31 - 1),
    "mad.hi.sat.s32": lambda a, b, c: clamp((a * b >> 32) + c, -(2**31), 2**31 - 1),
    "max.s16x2.relu": lambda a, b: joined([max(x, y, 0) for x, y in pairs(a, b, 2, True)], 16),
    "add.u16x2": lambda a, b: joined([x + y for x, y in pairs(a, b, 2)], 16),
    "shf.l.wrap.b32": lambda a, b, c: (b << 32 | a) << c % 32 >> 32,
    "shf.r.clamp.b32": lambda a, b, c: (b << 32 | a) >> min(c, 32),
    "bmsk.clamp.b32": lambda a, b: 2 ** min(b, 32) - 1 << min(a, 32),
    "fns.b32": nth_set_bit,
    "prmt.b32": permuted,
    "prmt.b32.f4e": lambda a, b, c: (b << 32 | a) >> c % 4 * 8,
    "prmt.b32.b4e": lambda a, b, c: joined([field(b << 32 | a, (c % 4 - i) % 8 * 8, 8) for i in range(4)], 8),
    "dp4a.s32.u32": lambda a, b, c: c + sum(x * y for x, y in zip(parts(a, 4, True), parts(b, 4))),
    "dp2a.hi.u32.s32": lambda a, b, c: c + sum(x * y for x, y in zip(parts(a, 2), parts(b, 4, True)[2:])),
    "vabsdiff4.u32.u32.u32.add": lambda a, b, c: c + sum(abs(x - y) for x, y in pairs(a, b, 4)),
    "vsub2.u32.u32.u32.sat": lambda a, b, c: joined([max(x - y, 0) for x, y in pairs(a, b, 2)], 16),
    "vset4.s32.s32.lt": lambda a, b, c: joined([x < y for x, y in pairs(a, b, 4, True)], 8),
    "cvt.pack.sat.u16.s32": lambda a, b: clamp(a, 0, 65535) << 16 | clamp(b, 0, 65535),
    "cvt.pack.sat.s4.s32.b32": lambda a, b, c: c << 8 | joined([clamp(b, -8, 7), clamp(a, -8, 7)], 4),
    "setp.hi.and.u32": lambda a, b, c: (a > b and c, a <= b and c),
    "mov.b64": lambda a, b: b << 32 | a,
    "mov.b32": lambda a: tuple(parts(a, 4)),
    "xor.pred": lambda a, b: a != b,
    **of_width(32),
    **of_width(64),
    **{name: f for kind in "us" for n in (16, 32, 64) for name, f in of_type(kind, n).items()},
}


def sample(rng, dtype, count):
    if dtype.kind == "b":
        return np.array([rng.random() < 0.5 for _ in range(count)])
    bits = 8 * dtype.itemsize
    edges = [0, 1, -1, bits, 2 ** (bits - 1), 2 ** (bits - 1) - 1]
    kinds = (lambda: rng.choice(edges), lambda: rng.randint(-8, 70), lambda: rng.getrandbits(bits))
    return np.array([rng.choice(kinds)() % 2**bits for _ in range(count)], f"u{dtype.itemsize}").view(dtype)


@pytest.mark.parametrize("opcode", REFERENCES)
def test_an_instruction_agrees_with_python(opcode):
    reference, rng = REFERENCES[opcode], random.Random(opcode)
    count = reference.__code__.co_argcount
    example = reference(*[0] * count)
    results = len(example) if isinstance(example, tuple) else 1
    reads, writes = opcode.startswith(("addc", "subc", "madc")), ".cc" in opcode
    operation = find_operation(opcode, results - writes, count - reads)
    assert operation.reads_carry == reads
    # Each source varies along an axis of its own, so every combination is tried.
    sources = np.ix_(*[range(round(700 ** (1 / count)))] * count)
    sources = [sample(rng, t, x.size).reshape(x.shape) for t, x in zip(operation.operands, sources)]
    for source in sources:
        source.flags.writeable = False
    with np.errstate(all="ignore"):
        got = operation.compute(*sources)
    columns = np.broadcast_arrays(*sources, *(got if results > 1 else [got]))
    for row in zip(*(column.ravel().tolist() for column in columns)):
        expected = reference(*row[:count])
        for x, y, column in zip(row[count:], expected if results > 1 else [expected], columns[count:]):
            assert (x - y) % 256**column.itemsize == 0, row


def test_lop3_gives_its_table_for_the_three_standard_patterns():
    compute = find_operation("lop3.b32", 1, 4).compute
    for table in range(256):
        assert compute(*np.array([[0xF0], [0xCC], [0xAA], [table]], np.uint32))[0] & 0xFF == table


@pytest.mark.parametrize(
    ("opcode", "dtype"),
    [
        ("mul.wide.s16", "i4"),
        ("mul.hi.u64", "u8"),
        ("shr.s16", "i2"),
        ("cvt.s8.s32", "i1"),
        ("rem.s32", "i4"),
    ],
)
def test_a_result_has_the_width_and_sign_of_its_type(opcode, dtype):
    operation = find_operation(opcode, 1, 1 if opcode.startswith("cvt") else 2)
    assert operation.compute(*(np.ones(1, t) for t in operation.operands)).dtype == dtype


@pytest.mark.parametrize(
    "opcode",
    ["add.new.s32", "add.s128", "mul.s32", "mul.wide.s64", "add.rz.f16", "fma.rn.f32", "ld.u32", "add"],
)
def test_what_is_not_known_is_not_guessed(opcode):
    assert find_operation(opcode, 1, 2) is None
