"""Random products, stencils and convolutions, most of whose sizes suit tensor cores and bulk copies."""

import numpy as np
import sympy

import workbench as wb
from tests.support.random_samples import Sample, random_data

SIDES = [8, 16, 16, 19, 24, 32, 40, 48, 64, 64, 72, 80, 144]
# The operands' types, how each is converted, and the depth of one instruction.
OPERANDS = [
    *[("float16", "float16", "{}", 16), ("bfloat16", "bfloat16", "{}", 16)] * 4,
    *[("int8", "int8", "{}.astype('int32')", 32), ("uint8", "uint8", "{}.astype('int32')", 32)],
    *[("int8", "uint8", "{}.astype('int32')", 32), ("uint8", "int8", "{}.astype('int32')", 32)],
    *[("float32", "float32", "wb.tf32({})", 8)] * 2,
]
EPILOGUES = [
    "{}",
    "{}",
    "wb.maximum({} + X[j], 0)",
    "{}.astype('float32')",
    "{}.astype(X.dtype)",
    "{} * X[j] + i",
]
# An operand's index, the size of its dimension, and the loop's extent from that size.
SKEWS = [("{} + 8", "{} + 8", "{} - 8"), ("{} + 1", "{} + 16", "{} - 16"), ("2 * {}", "2 * {}", "{} // 2")]
# A read of the tensor {2} that is shifted by {0} and {1}. Padding has the value {3}.
PADDED = "wb.where((i+{0} >= 0) & (i+{0} < y) & (j+{1} >= 0) & (j+{1} < x), {2}[i+{0}, j+{1}], {3})"
EDGES = [PADDED] * 4 + [
    "{2}[wb.clip(i+{0}, 0, y-1), wb.clip(j+{1}, 0, x-1)]",
    "{2}[(i+{0}) % y, (j+{1}) % x]",
]
UNIT = 16  # a symbolic size may be a multiple of this, which keeps rows whole


def _sample(random, lines, shapes, dtypes, sizes, **kind):
    """`shapes` are text over the `sizes`, a few of which become symbolic. The input S gives their values."""
    symbols, values = dict(sizes), {}
    for name, size in sizes.items():
        if random.random() < 0.06:
            unit = UNIT if size % UNIT == 0 else 1
            symbol = sympy.Symbol(name.upper() * 2)
            symbols[name], values[symbol] = unit * symbol, size // unit
    generator = np.random.default_rng(random.randrange(1000))
    specs = [wb.spec(eval(f"[{shape}]", {}, symbols), dtypes[name]) for name, shape in shapes.items()]
    arrays = [random_data(generator, eval(f"[{x}]", {}, sizes), dtypes[name]) for name, x in shapes.items()]
    specs, arrays = [*specs, wb.spec(list(values))], [*arrays, np.zeros(list(values.values()), np.float32)]
    text = "\n    ".join([f"def program({', '.join(shapes)}, S):", *lines])
    for array in (each for each in arrays if "tf32" in text and each.dtype == np.float32):
        array *= 1.0007  # so that rounding and cutting short differ
    return Sample(text, specs, arrays, is_tiled=True, **kind)


def random_product(random):
    """C is a product of A and B in any layouts. P, if there is one, is an operand that is computed."""
    sizes = {name: random.choice(SIDES) for name in "ijk"} | {"b": 2}
    first, second, converted, depth = random.choice(OPERANDS)
    batch = random.choice(["", "", "b, "])
    along_depth = depth == 32 and random.random() < 0.7  # as wgmma needs of bytes
    a, b = (
        ("i, k", "j, k")
        if along_depth
        else (random.choice(["i, k", "k, i"]), random.choice(["k, j", "j, k"]))
    )
    shapes = {"A": batch + a, "B": random.choice(["", batch]) + b, "X": "j"}
    dtypes = {"A": first, "B": second, "X": first}
    extents = {i: f"{name}.shape[{n}]" for name in "AB" for n, i in enumerate(shapes[name].split(", "))}
    reads = {name: f"{name}[{shapes[name]}]" for name in "AB"}
    lines = [f"k = wb.axis({extents['k']}, 'k')"]
    if random.random() < 0.25:
        name = random.choice("AB")
        dtypes[name], wanted = random.choice([dtypes[name], "int8", "float32"]), dtypes[name]
        value = random.choice(["wb.maximum({}, 1)", "abs({})", "({} * {} + 1)"]).replace("{}", reads[name])
        lines += [
            f"P = wb.compute({name}.shape, lambda {shapes[name]}: {value}.astype({wanted!r}), name='P')"
        ]
        reads[name] = f"P[{shapes[name]}]"
    elif random.random() < 0.15:
        axis, (index, size, extent) = random.choice("ik"), random.choice(SKEWS)
        reads["A"], shapes["A"] = (
            reads["A"].replace(axis, index.format(axis)),
            shapes["A"].replace(axis, size.format(axis)),
        )
        extents["i"] = extent.format(extents["i"]) if axis == "i" else extents["i"]
    left, right = (converted.format(read) for read in reads.values())
    value = f"wb.sum({left} * {right}, k)"
    if random.random() < 0.12:
        shapes["G"], dtypes["G"] = shapes["B"], second
        value = f"({value} - 2 * wb.sum({left} * {converted.format('G[' + shapes['G'] + ']')}, k))"
    axes = batch + random.choice(["i, j"] * 5 + ["j, i"])
    shape = ", ".join(extents[i] for i in axes.split(", "))
    lines += [
        f"return wb.compute(({shape}), lambda {axes}: {random.choice(EPILOGUES).format(value)}, name='C')"
    ]
    return _sample(random, lines, shapes, dtypes, sizes, depth=depth)


def random_window(random):
    """A convolution, or one or two sweeps of a stencil with any kind of edge."""
    sizes = {"y": random.choice([5, 8, 16, 20]), "x": random.choice([8, 12, 16, 32, 40, 72])}
    if random.random() < 0.35:
        sizes = {"y": min(sizes["y"], 8), "x": min(sizes["x"], 16), "c": random.choice([3, 8, 16, 24])}
        sizes["f"], side = random.choice([16, 40, 64, 72]), random.choice([1, 3, 3])
        dtypes = dict.fromkeys("XW", random.choice(["float16", "float16", "bfloat16", "float32"]))
        shapes = {"X": f"{random.choice([1, 2])}, c, y, x", "W": f"f, c, {side}, {side}"}
        pixel = PADDED.format(f"r - {side // 2}", f"s - {side // 2}", "X", 0).replace("X[", "X[n, c, ")
        lines = [
            "y, x = X.shape[2:]",
            f"c, r, s = wb.axis(X.shape[1], 'c'), wb.axis({side}, 'r'), wb.axis({side}, 's')",
            "out = X.shape[0], W.shape[0], y, x",
            f"return wb.compute(out, lambda n, f, i, j: wb.sum({pixel} * W[f, c, r, s], c, r, s), name='Y')",
        ]
        return _sample(random, lines, shapes, dtypes, sizes)
    lines, source = ["y, x = X.shape"], "X"
    for name in "TU"[: random.choice([1, 1, 2])]:
        read, fill = random.choice(EDGES), random.choice([0, 0, 0, 1])
        if random.random() < 0.4:
            lines += [f"r, s = wb.axis(3, 'r'), wb.axis({random.choice([3, 5])}, 's')"]
            value = f"wb.{random.choice(['sum', 'max'])}({read.format('r - 1', 's - 1', source, fill)}, r, s)"
        else:
            shifts = [(random.randint(-2, 2), random.choice([-8, -4, -1, 0, 1, 4])) for _ in range(3)]
            value = " + ".join(read.format(*shift, source, fill) for shift in shifts)
        lines, source = [*lines, f"{name} = wb.compute((y, x), lambda i, j: {value}, name={name!r})"], name
    dtype = random.choice(["float32"] * 3 + ["float16", "float64", "int32"])
    return _sample(random, [*lines, f"return {source}"], {"X": "y, x"}, {"X": dtype}, sizes)
