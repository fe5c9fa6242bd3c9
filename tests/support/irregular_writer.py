"""Random programs with scans, scatters, ragged axes, wb.reduce, wb.iterate and wb.top_k among the rest."""

from itertools import count

import numpy as np

from tests.support.random_attention import random_attention
from tests.support.random_programs import POSITIONS, REDUCERS, Writer, random_program
from tests.support.random_tiled import random_product, random_window

TILED_SHARE = 0.25
MOST_ELEMENTS = 2**20  # of one tensor
LONG_LENGTHS = [129, 300, 1024, 1025, 2500, 4096, 9001, 20_000]
# Associative functions of `p` and `q`, with the number of parts in a state. Most are not commutative.
SCANS = [
    (1, "p + q + scale"),
    (1, "wb.where(q != 0, q, p)"),
    (1, "wb.where(p > 2, p, q)"),
    (2, "(p[0] | q[0], wb.where(q[0], q[1], p[1] + q[1]))"),
    (2, "(p[0] ^ q[0], wb.where(q[0], q[1] - p[1], q[1] + p[1]))"),
]
# Associative and commutative ones, with their terms and `init`.
COMBINES = [
    ("{0} * 1", "{start}", "p + q"),
    ("{0} * 1", "scale", "p + q + scale"),
    ("{0} * 1", "{start}", "wb.maximum(p, q)"),
    ("({0} * 1, {1} > 0)", "({start}, False)", "(p[0] + q[0], p[1] ^ q[1])"),
    ("({0} * 1, {1} * 1, 1)", "(0, 0, {start})", "(p[0] + q[0], wb.maximum(p[1], q[1]), p[2] + q[2])"),
    (
        "(({0} > 0) * 1, {k})",
        "(0, -1)",
        "(wb.maximum(p[0], q[0]), wb.where((p[0] > q[0]) | (p[0] == q[0]) & (p[1] < q[1]), p[1], q[1]))",
    ),
]


def any_program(random, tiled_share=TILED_SHARE):
    """Most are irregular, and a few of those have one long axis. A share is made for Hopper's steps."""
    is_tiled, draw = random.random() < tiled_share, random.random()
    if is_tiled and draw < 0.45:
        return random.choice([random_product] * 5 + [random_window] * 2)(random)
    if is_tiled and draw < 0.65:
        return random_attention(random, True) if draw < 0.5 else Writer(random, True).write().sample()
    if draw < 0.3:
        return random_attention(random) if draw < 0.04 else random_program(random)
    while True:
        writer = IrregularWriter(random, random.random() < 0.1, has_whole_rows=is_tiled).write()
        if all(writer.points(dict(enumerate(shape))) <= MOST_ELEMENTS for shape in writer.shapes.values()):
            return writer.sample()


def _offsets(generator, shape, length):
    """The ends of rows that lie one after another. Some rows are empty, and at times one has most terms."""
    ends = generator.integers(0, length + 1, shape)
    if generator.random() < 0.3:
        ends = np.where(ends < length / 2, ends // 8, length - ends // 8)
    return np.sort(ends)


class IrregularWriter(Writer):
    def __init__(self, random, is_long, has_whole_rows=False):
        super().__init__(random, has_whole_rows)
        self.symbolic = [name for name in "abc" if self.chance(0.1)]
        self.serials, self.is_long = count(), is_long
        if is_long:
            self.most_points = 100_000
            lengths = [random.choice(LONG_LENGTHS), random.choice([1, 2, 3, 4]), random.choice([1, 2, 5, 8])]
            self.sizes = dict(zip("abc", random.sample(lengths, 3)))

    def extents(self):
        return self.random.sample("abc", self.random.choice([1, 1, 2, 2, 2, 3]))

    def tensor(self, name):
        kinds = [self.scan, self.scatter] * 3 + [self.top_k, self.segments] + [super().tensor] * 8
        self.random.choice(kinds)(name)

    def operand(self, extents=None):
        """A whole tensor: one that nothing reads yet, a new input, or a new formula."""
        fitting = [x for x in self.computed if self.shapes[x] and extents in (None, self.shapes[x])]
        if fitting and self.chance(0.7):
            name = fitting[-1]
        elif self.chance(0.6):
            return self.input(self.extents() if extents is None else extents, self.dtype)
        else:
            name = f"P{next(self.serials)}"
            super().tensor(name, self.extents() if extents is None else extents)
        self.unread = [each for each in self.unread if each != name]
        return name

    def scan(self, name):
        random, source = self.random, self.operand()
        shape = self.shapes[source]
        axis, is_reversed = random.randrange(-len(shape), len(shape)), self.chance(0.2)
        flipped = (lambda x: f"np.flip({x}, {axis})") if is_reversed else str
        x = flipped(source)
        parts, combine = random.choice(SCANS[: 5 if self.chance(0.6) else 3])
        state = f"({flipped(self.operand(shape))} > 1, {x} * 1)" if parts == 2 else f"{x} * 1"
        own = f"wb.scan(lambda p, q: {combine}, {state}, {axis})" + "[1]" * (parts == 2)
        ufunc = random.choice(["maximum", "minimum", "fmax", "logical_xor", "logical_and"])
        forms = [f"np.cumsum({x}, {axis})", f"np.{ufunc}.accumulate({x}, {axis})"]
        product = f"np.cumprod(np.minimum({x}, 1) * ({x} > -2), {axis})"
        value = own if parts == 2 else random.choice([*forms * 3, own, own, own, product])
        self.define(name, flipped(value), shape)

    def scatter(self, name):
        random, base = self.random, self.operand()
        shape = self.shapes[base]
        axis, key = random.randrange(len(shape)), [":"] * len(shape)
        extent, updates = shape[axis], random.sample("abc", random.choice([0, 1, 1, 1, 1, 2]))
        way = random.choice(["data"] * 8 + ["two", "two", "own", "run", "number"])
        last = axis + (way in ("two", "own") and axis + 1 < len(shape))
        if self.points(dict(enumerate(shape + updates))) > 8 * self.most_points:
            updates = ["2"]
        if way == "run" or not all(map(self.length, shape[axis : last + 1])):
            key[axis], last = f"wb.arange(({extent}) // 2)", axis
            updates = [f"({extent}) // 2"]
            if self.length(extent):
                key[axis] += " + " + self.numbers([], f"-({extent})", f"({extent}) // 2 + 1", "int32")
        elif way == "number":
            key[axis], updates = "scale - 3", []
        elif way == "own" and last > axis:
            key[axis], updates = f"wb.arange({extent})", [extent]
            key[last] = self.positions(updates, shape[last])
        else:
            key[axis : last + 1] = [self.positions(updates, n) for n in shape[axis : last + 1]]
        selected = shape[:axis] + updates + shape[last + 1 :]
        values = random.choice(["1", "scale"]) if self.chance(0.2) else None
        values = values or self.operand(selected[self.chance(0.2) :])
        start = f"np.zeros_like({base})" if self.chance(0.25) and base in self.dtypes else base
        op = random.choice(["add", "add", "max", "min", "set", "set"])
        given = f"np.maximum({values}, 0)" if values in self.shapes else f"wb.full((), {values}, 'int32')"
        self.define(name, f"{start}.at[{', '.join(key)}].{op}({given}.astype({base}.dtype))", shape)

    def top_k(self, name):
        source = self.operand()
        *rows, extent = self.shapes[source]
        k = min(self.random.choice([0, 1, 1, 2, 3, 5, 8, 20]), self.length(extent))
        self.define(name, f"wb.top_k({source}, {k})[{self.random.choice([0, 1, 1])}]", [*rows, str(k)])

    def segments(self, name):
        """A reduction of each row of a CSR matrix."""
        random, (rows, terms, columns) = self.random, self.random.sample("abc", 3)
        loops = {"i": rows, "j": columns} if self.chance(0.3) else {"i": rows}
        starts = self.made_input([f"{rows} + 1"], random.choice(POSITIONS), _offsets, terms)
        ends = f"{starts}[i + 1]", f"{starts}[i]"
        if self.chance(0.15):  # rows that overlap, or end before they start
            ends = [f"{self.numbers([rows], '0', f'{terms} + 1')}[i]" for _ in range(2)]
        term = f"{self.input([terms], self.dtype)}[k]"
        if self.chance(0.7):
            term += f" * {self.leaf(loops | {'k': terms})}"
        total = f"(lambda k: wb.{random.choice(REDUCERS)}({term}, k))(wb.axis({ends[0]}, 'k', {ends[1]}))"
        self.compute(name, loops, random.choice(["{}", "{}", "{} + i % 100"]).format(total))

    def positions(self, shape, extent):
        """At times they are all the same."""
        low, high = self.random.choice([("0", extent), (f"-({extent})", extent), ("0", "1")])
        return self.numbers(
            shape, low, high, "uint8" if high == "1" and self.chance(0.5) and low == "0" else None
        )

    def value(self, loops, depth, reductions):
        if reductions and self.chance(0.07):
            return self.iteration(loops, reductions)
        return super().value(loops, depth, reductions)

    def iteration(self, loops, reductions):
        """A state of a total and a counter. The counter decides when it ends, so rounding cannot."""
        random, s = self.random, f"s{next(self.serials)}"
        limit = random.choice(["0", "1", "5", "12", "scale", *(f"{var} % 7" for var in loops)])
        if self.chance(0.2):
            limit = self.per_element(loops, "-2", "9")
            self.limits.add(limit.partition("[")[0])
        term = self.value(loops, random.randrange(2), reductions - 1)
        if self.chance(0.3):
            term = f"{self.input(['5'], self.dtype)}[{s}[1] % 5]"
        step = random.choice(
            ["{s}[0] + {x}", "wb.maximum({s}[0], {x}) + 1", "wb.where({s}[1] > 3, {x}, {s}[0])"]
        )
        until = random.choice(["None", f"lambda {s}: {s}[1] > 6", f"lambda {s}: {s}[1] % 4 == 3"])
        start = random.choice(["0", self.leaf(loops) + " * 1"])
        start = f"({start}, {self.per_element(loops, '0', '9', 'int32')})"
        step = f"lambda {s}: ({step.format(s=s, x=term)}, {s}[1] + 1)"
        return f"wb.iterate({step}, {start}, {limit}, {until})[{random.choice([0, 0, 0, 1])}]"

    def per_element(self, loops, low, high, dtype=None):
        """A number from data, for some of the loops."""
        chosen = [var for var in loops if self.chance(0.7)]
        return (
            f"{self.numbers([loops[var] for var in chosen], low, high, dtype)}[{', '.join(chosen) or '()'}]"
        )

    def reduction(self, loops, depth, reductions):
        random, k = self.random, f"k{next(self.serials)}_"
        extents = [x for x in "abc" if self.points(loops) * self.length(x) < 4 * self.most_points]
        if not extents or self.chance(0.3):
            return super().reduction(loops, depth, reductions)
        extent, self.has_reduced = random.choice(extents), True
        stop, start = self.bounds(loops, extent) if self.chance(0.6) else (extent, "0")
        inside = loops | {k: extent}
        terms = [self.value(inside, max(depth - 1, 0), reductions - 1)]
        if self.chance(0.3):
            form, init, combine = random.choice(COMBINES)
            terms += [self.leaf(inside)] if "{1}" in form else []
            total = f"wb.reduce({form.format(*terms, k=k)}, {k}, init={init}, combine=lambda p, q: {combine})"
            total = total.replace("{start}", random.choice("03")) + f"[{random.choice([0, -1])}]" * (
                "," in init
            )
        else:
            is_empty = stop == extent and start == "0" and not self.length(extent)
            reducer = "sum" if is_empty else random.choice(REDUCERS)
            term = self.masked(reducer, terms[0], k, loops, extent) if self.chance(0.5) else terms[0]
            total = f"wb.{reducer}({term}, {k})"
        return f"(lambda {k}: {total})(wb.axis({stop}, 'k', {start}))"

    def bounds(self, loops, extent):
        """An axis's stop and start, between which it stays below the extent."""
        random = self.random
        stops, starts = [extent, f"wb.minimum(scale, {extent})"], ["0", "0", "0", "1", "scale"]
        for var in loops:
            stops += [f"wb.minimum({var} + {random.choice([0, 1, 3])}, {extent})"] * 2
            stops += [f"{var} + 1"] * 4 * (loops[var] == extent)
            starts += [var, f"wb.maximum({var} - 2, 0)"]
        stop = self.per_element(loops, "-1", f"{extent} + 1") if self.chance(0.5) else random.choice(stops)
        start = self.per_element(loops, "0", f"{extent} + 2") if self.chance(0.25) else random.choice(starts)
        return stop, start

    def masked(self, reducer, term, k, loops, extent):
        """The term where a test of its index passes, and otherwise mostly the reducer's identity."""
        random, tests = self.random, []
        for _ in range(random.choice([1, 1, 2])):
            sides = [f"{var} + {random.choice([-2, 0, 5])}" for var in loops] + ["scale"]
            side = (
                self.per_element(loops, "-3", f"{extent} + 4") if self.chance(0.6) else random.choice(sides)
            )
            index = random.choice([k, k, k, f"2*{k}", f"{extent} - {k}"])
            tests.append(f"({index} {random.choice(['<', '<', '<=', '>', '>='])} {side})")
        identities = {"sum": "0", "prod": "1", "max": "-np.inf", "argmax": "-np.inf"}
        otherwise = identities.get(reducer, "np.inf") if self.chance(0.9) else "2"
        sides = (term, otherwise) if self.chance(0.8) else (otherwise, term)
        return f"wb.where({random.choice([' & ', ' & ', ' | ']).join(tests)}, {', '.join(sides)})"
