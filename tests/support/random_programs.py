"""Random tensor programs, made as Python text so that a failing one can be pasted into a notebook."""

import numpy as np
import sympy

import workbench as wb
from tests.support.random_samples import Sample, random_data
from tests.support.random_tiled import random_product
from workbench.ir.dtypes import DATA_TYPES

LENGTHS = [1, 2, 3, 4, 4, 5, 6, 7, 8, 8, 9, 12, 16, 16, 17, 24, 32, 33, 40]
WHOLE_LENGTHS = [2, 4, 8, 8, 12, 16, 16, 24, 32, 32, 40, 48, 64, 80]  # most make rows that bulk copies take
MOST_POINTS = 600
POSITIONS = ["int32", "int32", "int32", "int64", "int64", "int16", "uint32", "uint64"]
REDUCERS = ["sum"] * 5 + ["max", "max", "min", "prod", "argmax", "argmin"]


def random_program(random):
    draw = random.random()
    return (
        random_product(random)
        if draw < 0.06
        else _statistics(random)
        if draw < 0.14
        else Writer(random).write().sample()
    )


def _statistics(random):
    """A softmax or a normalisation, whose second reduction needs the first."""
    shape, dtype = (
        [random.choice(LENGTHS) for _ in range(2)],
        random.choice(["float32", "float16", "float64"]),
    )
    along = random.randrange(2)
    x, row = ("X[i, k]", "i") if along else ("X[k, i]", "j")
    x = random.choice(["{}", "{}", "({} * 0.3)", "({} + i)"]).format(x)
    first, second = random.choice(
        [
            (f"wb.max({x}, k)", f"wb.sum(wb.exp({x} - M[i]), k)"),
            (f"wb.sum({x}, k) / X.shape[{along}]", f"wb.sum(({x} - M[i]) ** 2, k)"),
        ]
    )
    text = f"""def program(X):
    k = wb.axis(X.shape[{along}], "k")
    M = wb.compute(X.shape[{1 - along}], lambda i: {first}, name="M")
    S = wb.compute(M.shape, lambda i: {second}, name="S")
    Y = wb.compute(X.shape, lambda i, j: (X[i, j] - M[{row}]) * S[{row}], name="Y")
    return {random.choice(["Y", "Y", "S", "M, S", "Y, S"])}"""
    array = random_data(np.random.default_rng(random.randrange(1000)), shape, dtype, random.random() < 0.3)
    sizes = [sympy.Symbol(name) if random.random() < 0.1 else size for name, size in zip("ab", shape)]
    return Sample(text, [wb.spec(sizes, dtype)], [array])


class Writer:
    """Extents are Python text over the sizes a, b and c, which the program reads from its input S."""

    is_long = False

    def __init__(self, random, has_whole_rows=False):
        self.random, self.has_whole_rows = random, has_whole_rows
        self.most_points = MOST_POINTS * (4 if has_whole_rows else 1)
        self.sizes = dict.fromkeys("abc", self.most_points)
        while np.prod(list(self.sizes.values())) > self.most_points:
            self.sizes = {name: random.choice(WHOLE_LENGTHS if has_whole_rows else LENGTHS) for name in "abc"}
        self.symbolic = [name for name in "abc" if random.random() < 0.07]
        self.empty = random.choice("abc") if random.random() < 0.03 else ""
        if self.empty:
            self.sizes[self.empty] = 0
        self.dtype = random.choice(["float32"] * 6 + list(DATA_TYPES))
        self.shapes = {"S": ["a", "b", "c"]}
        self.dtypes = {"S": self.dtype}
        self.makers = {}  # for each input that holds indices, a function of a generator and its shape
        self.limits = set()  # those of them that count a loop's iterations
        self.computed, self.unread, self.lines = [], [], []

    def chance(self, share):
        return self.random.random() < share

    def write(self):
        for name in "TUVW"[: self.random.choice([1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 4])]:
            self.tensor(name)
        return self

    def sample(self):
        random = self.random
        outputs = [name for name in self.computed if name in self.unread or self.chance(0.15)]
        head = [f"def program({', '.join(self.dtypes)}, scale):", "a, b, c = S.shape"]
        text = "\n    ".join([*head, *self.lines, f"return {', '.join(outputs)}"])

        generator, has_specials = np.random.default_rng(random.randrange(1000)), self.chance(0.15)
        symbols = self.sizes | {name: sympy.Symbol(name) for name in self.symbolic}
        specs, arrays = [], []
        for name, dtype in self.dtypes.items():
            specs.append(wb.spec([eval(each, {}, symbols) for each in self.shapes[name]], dtype))
            shape = [eval(each, {}, self.sizes) for each in self.shapes[name]]
            if name in self.makers:
                arrays.append(np.array(self.makers[name](generator, shape), dtype))
            else:
                arrays.append(random_data(generator, shape, dtype, has_specials))
        indices = tuple(n for n, name in enumerate(self.dtypes) if name in self.makers.keys() - self.limits)
        return Sample(
            text,
            [*specs, 2],
            [*arrays, 2],
            is_long=self.is_long,
            is_tiled=self.has_whole_rows,
            indices=indices,
        )

    def tensor(self, name, extents=None):
        random = self.random
        if extents is None:
            extents = random.sample("abc", random.choice([0, 1, 1, 1, 2, 2, 2, 2, 2, 3]))
            if self.computed and self.chance(0.3):
                extents = self.shapes[self.computed[-1]]
        loops, self.has_reduced = dict(zip("ijlmn", extents)), False
        value = self.value(loops, random.choice([0, 1, 1, 2, 2]), reductions=2)
        if self.unread and self.chance(0.85):
            value = f"{value} + {self.read(self.unread[-1], loops)}"
        self.compute(name, loops, value)

    def compute(self, name, loops, value):
        shape = "".join(f"{extent}, " for extent in loops.values())
        code = f"wb.compute(({shape}), lambda {', '.join(loops)}: {value}, name={name!r})"
        self.define(name, code, list(loops.values()))

    def define(self, name, code, extents):
        self.lines.append(f"{name} = {code}")
        self.shapes[name] = extents
        self.computed.append(name)
        self.unread.append(name)

    def value(self, loops, depth, reductions):
        random = self.random
        if reductions and self.chance((0.1 if self.has_reduced else 0.35) if reductions == 2 else 0.06):
            return self.reduction(loops, depth, reductions)
        if depth == 0:
            return self.leaf(loops)
        x, y = (lambda: self.value(loops, depth - 1, reductions),) * 2
        match random.choice(["+", "+", "*", "*", "maximum", "where", "where", "astype", "other"]):
            case "maximum":
                return f"wb.maximum({x()}, {y()})"
            case "where":
                tests = [f"{i} {test}" for i in loops for test in ("< 3", "% 2 == 0", ">= 4")]
                test = random.choice(tests) if tests and self.chance(0.6) else f"{self.leaf(loops)} > 0"
                return f"wb.where({test}, {x()}, {y()})"
            case "astype":
                return f"({x()}).astype({random.choice(list(DATA_TYPES))!r})"
            case "other":
                # An index must fit the type that it is added to, and a ragged one's name ends with _.
                small = " % 100" * (self.is_long or any(i.endswith("_") for i in loops))
                extra = random.choice(
                    ["wb.tanh({})", "({} * scale)", *(f"({{}} + {i}{small})" for i in loops)]
                )
                return extra.format(x())
            case operator:
                return f"({x()} {operator} {y()})"

    def reduction(self, loops, depth, reductions):
        random, reducer = self.random, self.random.choice(REDUCERS)
        extents = [each for each in "abc" if each not in loops.values()] * 3 + ["2", "3"]
        extents += [
            each for each in loops.values() if self.points(loops) * self.length(each) < self.most_points
        ]
        axes, self.has_reduced = {}, True
        for name in random.sample(
            [each for each in "krpq" if each not in loops], random.choice([1, 1, 1, 2])
        ):
            extent = random.choice(extents)
            is_valid = (self.length(extent) or reducer in ("sum", "prod")) and extent not in axes.values()
            axes[name] = extent if is_valid and self.points(loops | axes) < self.most_points else "2"
        made = {f"{name}{len(self.lines)}": extent for name, extent in axes.items()}
        self.lines += [f"{var} = wb.axis({extent}, {var[0]!r})" for var, extent in made.items()]
        if self.chance(0.3):
            term = f"{self.leaf(loops | made)} * {self.leaf(loops | made)}"
        else:
            term = self.value(loops | made, max(depth - 1, 0), reductions - 1)
        return f"wb.{reducer}({term}, {', '.join(made)})"

    def length(self, extent):
        return eval(extent, {}, self.sizes)

    def points(self, loops):
        return np.prod([self.length(extent) for extent in loops.values()])

    def leaf(self, loops):
        random = self.random
        if self.computed and self.chance(0.55):
            return self.read(random.choice(self.unread + self.computed), loops)
        if self.chance(0.25):
            return self.read(random.choice([name for name in self.dtypes if name not in self.makers]), loops)
        chosen = [each for each in loops if self.chance(0.8)]
        if self.chance(0.3):
            random.shuffle(chosen)
        indices, shape = [], []
        for var in chosen:
            extent, other = loops[var], random.choice(list(loops))
            plain = [(var, extent)] * 12
            shifted = [(f"{var} + {by}", f"{extent} + {by + more}") for by, more in ((1, 1), (4, 0), (0, 3))]
            spread = [(f"2*{var}", f"2*({extent})"), (f"{var} + {other}", f"{extent} + {loops[other]}")]
            index, size = random.choice(plain + shifted + spread)
            indices.append(index)
            shape.append(size)
        name = self.input(shape, self.dtype if self.chance(0.85) else random.choice(list(DATA_TYPES)))
        return f"{name}[{', '.join(indices) or '()'}]"

    def input(self, shape, dtype):
        name = f"X{len(self.dtypes)}"
        self.shapes[name], self.dtypes[name] = shape, dtype
        return name

    def made_input(self, shape, dtype, make, *extents):
        name = self.input(shape, dtype)
        self.makers[name] = lambda generator, shape: make(generator, shape, *map(self.length, extents))
        return name

    def numbers(self, shape, low, high, dtype=None):
        """A new input of whole numbers from `low` up to `high`."""
        dtype = dtype or self.random.choice([x for x in POSITIONS if self.length(low) >= 0 or x[0] == "i"])
        return self.made_input(shape, dtype, lambda rng, shape, *ends: rng.integers(*ends, shape), low, high)

    def read(self, name, loops):
        """An element of an existing tensor, by an index of any kind that stays inside it."""
        random, indices, tests = self.random, [], []
        for extent in self.shapes[name]:
            alike = [var for var in loops if loops[var] == extent]
            var, by = random.choice(alike or [*loops, "0"]), random.choice([-2, -1, 1, 1, 4])
            ways = (
                ["mod", "clip", "pad", "gather"]
                + ["same"] * 16 * bool(alike)
                + ["flip", "half"] * bool(alike)
            )
            way = random.choice(ways) if self.length(extent) else "same" if alike else "none"
            if way == "none" or (way == "pad" and var == "0"):
                return self.leaf(loops)
            if way == "pad":
                tests.append(f"({var} + {by} >= 0) & ({var} + {by} < {extent})")
            if way == "gather":
                dtype = random.choice(["int8", "int32", "int64"])
                source = self.numbers([loops.get(var, "1")], f"-({extent})", extent, dtype)
                var = f"{source}[{var}]"
            indices.append(
                {
                    "mod": f"({var} + {by}) % ({extent})",
                    "clip": f"wb.clip({var} + {by}, 0, {extent} - 1)" if var != "0" else var,
                    "pad": f"{var} + {by}",
                    "flip": f"{extent} - 1 - {var}",
                    "half": f"{var} // 2",
                }.get(way, var)
            )
        if name in self.unread:
            self.unread.remove(name)
        element = f"{name}[{', '.join(indices) or '()'}]"
        return f"wb.where({' & '.join(tests)}, {element}, 0)" if tests else element
