"""A NumPy function in the making. Each step is run in NumPy as it is added, so its shape and type are known.

A function with symbolic sizes is run at two sets of sizes, so a dimension is a tuple with a length for each.
"""

import math
import re
import warnings
from contextlib import contextmanager
from dataclasses import dataclass

import ml_dtypes
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import workbench as wb

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
LENGTHS = [1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 9, 12, 16, 17, 33]
# Variables name tensors, so some have names that loops, other tensors or CUDA use too.
AWKWARD_NAMES = ["i", "j", "k", "out", "T0", "double", "threadIdx", "X0_sum", "result", "n0"]
NUMPY_REFUSALS = (ValueError, IndexError, TypeError, ArithmeticError)
GLOBALS = {
    "np": np,
    "wb": wb,
    "windows": sliding_window_view,
    "bfloat16": ml_dtypes.bfloat16,
    "__name__": "case",
}


class Unsuitable(Exception):
    """The step that was drawn does not suit the values at hand."""


def require(condition):
    if not condition:
        raise Unsuitable


@contextmanager
def quietly():
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        yield


def kind_of(dtype):
    return "f" if dtype == ml_dtypes.bfloat16 else np.dtype(dtype).kind


def spelt(dtype):
    return "bfloat16" if dtype == "bfloat16" else f"np.{dtype}"


@dataclass
class Input:
    """How to make an argument, at each set of sizes."""

    name: str
    dims: tuple
    dtype: str
    values: str  # "whole", "eighths", "normal" or "wide"
    seed: int
    order: tuple  # its axes in memory, outermost first
    index_into: tuple | None = None  # the dimension that its values are positions in
    has_specials: bool = False

    def array(self, run):
        random, kind = np.random.default_rng(self.seed), kind_of(self.dtype)
        shape = [self.dims[axis][run] for axis in self.order]
        if self.index_into:
            length = self.index_into[run]
            values = random.integers(-length if kind == "i" else 0, max(length, 1), shape)
        elif kind != "f":
            reach = 2**62 if self.values == "wide" else 5
            values = random.integers(-reach if kind == "i" else 0, 2 if kind == "b" else reach, shape)
        else:
            step = {"whole": 0.5, "eighths": 1 / 8}.get(self.values)
            values = random.normal(size=shape)
            values = np.array(np.rint(values / step) * (1 if step == 0.5 else step) + 0.0 if step else values)
            if self.has_specials and values.size:
                values.flat[random.integers(0, values.size, 3)] = [np.nan, np.inf, -np.inf]
        return np.asarray(values).astype(self.dtype).transpose(np.argsort(self.order))


@dataclass
class Held:
    """A variable, with its value at each set of sizes."""

    name: str
    values: list

    def __post_init__(self):
        self.dims = tuple(zip(*map(np.shape, self.values)))
        self.ndim, self.dtype = len(self.dims), self.values[0].dtype
        self.kind, self.size = kind_of(self.dtype), max(map(np.size, self.values))

    def __str__(self):
        return self.name

    def length(self, axis):
        return min(self.dims[axis])

    def is_fixed(self, axis):
        return len(set(self.dims[axis])) == 1

    def extent(self, axis):
        """The source of an axis's length."""
        return str(self.length(axis)) if self.is_fixed(axis) else f"{self}.shape[{axis}]"


@dataclass
class Step:
    name: str  # the variable that it defines, or changes
    code: str
    kind: str  # "view", "elementwise", "write" or "other"

    def __str__(self):
        return self.code if self.kind == "write" else f"{self.name} = {self.code}"

    def uses(self, name):
        return len(variable(name).findall(self.code))


def variable(name):
    return re.compile(rf"(?<![\w.'>,-]){name}\b(?!['=])|(?<=-){name}\b(?!')")


class Draft:
    """While `is_careless`, choices may be wrong, and a step that NumPy refuses ends the function."""

    def __init__(self, random, runs, is_large):
        self.random, self.runs, self.most_elements = random, runs, 40_000 if is_large else 2_000
        self.inputs, self.scalars, self.steps, self.held = [], {}, [], []
        self.scopes = [dict(GLOBALS) for _ in range(runs)]
        self.half = self.pick("float16", "float16", "bfloat16")
        self.usual_type = self.pick(*["float32"] * 4, self.half, self.half, "float64", None, None, None)
        self.usual_values = self.pick("whole", "whole", "eighths", "normal", "normal")
        self.is_careless = self.is_refused = False

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, share):
        return self.random.random() < share

    def errs(self):
        return self.is_careless and self.chance(0.5)

    def fixed(self, length):
        return (length,) * self.runs

    def dim(self, lengths=LENGTHS, may_vary=True):
        first = 0 if lengths is LENGTHS and self.chance(0.02) else self.pick(*lengths)
        if self.runs == 1 or not may_vary or self.chance(0.5):
            return self.fixed(first)
        return first, self.pick(*[n for n in lengths if n != first])

    def any_type(self):
        return self.pick("bool", "bool", *INTEGERS, "int32", self.half, "float32", "float32", "float64")

    def axis(self, x, extra=0):
        rank = x.ndim + extra
        if self.errs():
            return self.pick(rank, -rank - 1)
        require(rank)
        return self.random.randrange(-rank, rank)

    def axes(self, x, count=None):
        count = self.random.randint(0, x.ndim) if count is None else count
        require(count <= x.ndim)
        chosen = [axis - self.pick(0, x.ndim) for axis in self.random.sample(range(x.ndim), count)]
        return (*chosen, *chosen[:1]) if self.errs() else tuple(chosen)

    def new_input(self, dims=None, dtype=None, index_into=None):
        if dims is None:
            dims = [self.dim() for _ in range(self.pick(0, 1, 1, 2, 2, 2, 2, 3, 3, 4))]
        if self.errs() and dims:
            dims = [*dims[:-1], tuple(n + 2 for n in dims[-1])]
        require(max(map(math.prod, zip(*dims)), default=1) <= self.most_elements)
        dtype = dtype or (self.usual_type if self.usual_type and self.chance(0.9) else self.any_type())
        order = list(range(len(dims)))
        if self.chance(0.2):
            order.reverse() if self.chance(0.5) else self.random.shuffle(order)
        values = "wide" if dtype in INTEGERS and self.chance(0.25) else self.usual_values
        name, seed = f"X{len(self.inputs)}", self.random.randrange(10**6)
        given = Input(name, tuple(dims), dtype, values, seed, tuple(order), index_into, self.chance(0.04))
        self.inputs.append(given)
        for run, scope in enumerate(self.scopes):
            scope[name] = given.array(run)
        return Held(name, [scope[name] for scope in self.scopes])

    def value(self, least_rank=0):
        """The latest variable, or at times an earlier one."""
        suitable = [x for x in self.held if x.ndim >= least_rank]
        require(suitable)
        return suitable[-1] if self.chance(0.7) else self.pick(*suitable)

    def shaped(self, dims, dtype=None):
        """A variable or a new argument with these dimensions."""
        alike = [x for x in self.held if x.dims == tuple(dims) and dtype in (None, x.dtype)]
        return self.pick(*alike) if alike and self.chance(0.6) else self.new_input(dims, dtype)

    def number(self, kind="f"):
        """A number that 16-bit floats hold exactly: Python's or NumPy's, as a literal or as an argument."""
        value = self.pick(0, 1, 2, 2, 3, 7, *([-1, -3] if kind != "u" else []), True)
        if self.chance(0.6 if kind == "f" else 0.15):
            value = self.pick(0.5, 0.125, -2.5, 1.0, 2.0, 0.0, 1.5)
        if self.errs():
            value = self.pick(300, -1, 70_000, 0.5)
        code = f"({value})" if value < 0 else str(value)
        if self.chance(0.15):
            dtype = self.pick("float32", "float64", "float16") if isinstance(value, float) else "int32"
            code = f"np.{self.pick(dtype, 'int8', 'int64') if abs(value) < 9 else 'float32'}({value})"
        if self.chance(0.15):
            name = f"s{len(self.scalars)}"
            self.scalars[name] = code
            for scope in self.scopes:
                scope[name] = eval(code, scope)
            return name
        return code

    def partner(self, x, may_be_number=True):
        """Something that broadcasts with x."""
        if may_be_number and self.chance(0.3):
            return self.number(x.kind)
        one = self.fixed(1)
        fitting = [
            y
            for y in self.held
            if all(m == n or one in (m, n) for m, n in zip(x.dims[::-1], y.dims[::-1])) or self.errs()
        ]
        if fitting and self.chance(0.5):
            return self.pick(*fitting)
        dims = [self.dim() if n == one and self.chance(0.3) else n for n in x.dims]
        return self.new_input(self.narrowed(dims))

    def narrowed(self, dims):
        """Dimensions that broadcast to these."""
        dims = [self.fixed(1) if self.chance(0.25) else n for n in dims]
        return dims[self.random.randint(0, len(dims)) if self.chance(0.3) else 0 :]

    def add(self, code, kind="other"):
        """Add `name = code`, if NumPy takes it."""
        unused = [name for name in AWKWARD_NAMES if name not in self.scopes[0]]
        name = self.pick(*unused) if unused and self.chance(0.05) else f"t{len(self.steps)}"
        step = Step(name, code, kind)
        values = self._run(step, lambda scope: eval(code, scope))
        require(all(isinstance(value, np.ndarray | np.generic) for value in values))
        require(len({(value.ndim, value.dtype) for value in values}) == 1)
        result = Held(name, values)
        most = self.most_elements * (10 if kind == "view" else 1)
        require(result.size <= most and result.ndim <= 6 and result.kind in "buif")
        if result.kind == "f" and result.dtype != "bfloat16" and self._reads_bfloat16(step):
            # NumPy has no bfloat16 of its own, and some of its functions fall back on float32 for it.
            return self.add(f"({code}).astype(bfloat16)")
        self.steps.append(step)
        self.held.append(result)
        for scope, value in zip(self.scopes, values):
            scope[name] = value
        return result

    def write(self, target, code):
        """Add a statement that changes a variable in place."""
        for value, scope in zip(target.values, self.scopes):
            require(isinstance(value, np.ndarray) and (value.flags.writeable or self.is_careless))
            require(not any(_base(value) is _base(scope[given.name]) for given in self.inputs))
        step = Step(target.name, code, "write")
        self._run(step, lambda scope: exec(code, scope))
        self.steps.append(step)
        self.held.append(target)
        return target

    def _reads_bfloat16(self, step):
        names = [name for name, x in self.scopes[0].items() if getattr(x, "dtype", None) == "bfloat16"]
        return ".astype(" not in step.code and any(map(step.uses, names))

    def _run(self, step, run):
        results = []
        for scope in self.scopes:
            try:
                with quietly():
                    results.append(run(scope))
            except NUMPY_REFUSALS as error:
                # A negative exponent in data is a documented difference, and an empty average an accident.
                if self.is_careless and not re.search("negative integer powers|division by zero", str(error)):
                    self.is_refused = not self._reads_bfloat16(step)
                    self.steps += [step] * self.is_refused
                raise Unsuitable from None
        return results


def _base(array):
    while getattr(array, "base", None) is not None:
        array = array.base
    return array
