"""The test inputs that `check` and `tune` share. Each kind shows faults that the others could hide."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from workbench import ir
from workbench.frontend import Spec
from workbench.runtime.launcher.signature import Signature
from workbench.runtime.steering import Offsets
from workbench.runtime.verify.reference.domains import axis_range

Random = np.random.Generator
Shape = tuple[int, ...]
Draw = Callable[[Random, Shape, ir.DType], np.ndarray]

OWN_INPUTS, RANDOM_INPUTS, SPECIAL_VALUES = "your inputs", "random inputs", "special values"
# Large inputs repeat after this many elements. It is a prime, so no tile or row falls in step with it.
PERIOD = 1_000_003
MAX_EXACT_TERMS = 2**24  # float32 holds every whole number up to this
_NEED_POSITIVE = {"log", "log2", "log1p", "sqrt", "rsqrt", "pow", "arccosh"}
_HAVE_TIES = {"lt", "le", "gt", "ge", "eq", "ne", "min", "max", "floor", "ceil", "rint", "floordiv", "mod"}


class InputGenerator:
    """The kinds of input that suit a program, by name, and seeded arrays of each kind.

    With `ordinary`, there are no NaNs, infinities, negative indices or integers beyond a million.
    """

    def __init__(
        self,
        signature: Signature,
        sizes: Mapping[str, int],
        nodes: Sequence[ir.Expr],
        index_limits: Mapping[str, int],
        ordinary: bool,
    ) -> None:
        self.params, self.limits = signature.params, index_limits
        applied = [
            node for node in nodes if isinstance(node, ir.Apply) and node.args[0].dtype is not ir.INDEX
        ]
        reductions = [node for node in nodes if isinstance(node, ir.Reduce | ir.Scan)]
        reducers = {node.reducer.name.removeprefix("arg") for node in reductions}
        combined = [x for node in reductions if node.reducer.name == "combine" for x in node.reducer.combined]
        ops = {x.op for root in combined for x in ir.postorder(root) if isinstance(x, ir.Apply)}
        ops |= {node.op for node in nodes if isinstance(node, ir.Update)}
        reducers |= {{"add": "sum", "mul": "prod"}.get(op, op) for op in ops & {"add", "mul", "max", "min"}}
        loops = [
            (node.axis,) if isinstance(node, ir.Scan) else node.axes
            for node in reductions
            if not isinstance(node, ir.RaggedReduce)
        ]
        extents = [[len(axis_range(axis, sizes)) for axis in axes] for axes in loops]
        lengths, terms = set(chain(*extents)), max(map(math.prod, extents), default=1)
        signed = not any(node.op in _NEED_POSITIVE for node in applied)
        truncates = any(
            isinstance(n, ir.Cast) and n.value.dtype.is_float and not n.dtype.is_float for n in nodes
        )
        tied = [node for node in applied if node.op in _HAVE_TIES]
        has_integers = any("int" in x.dtype and x.name not in self.limits for x in signature.inputs)

        # The most revealing kinds come first. Kernels are timed on the first, so it must give finite results.
        kinds: dict[str, Draw] = {RANDOM_INPUTS: _normal} if signed else {"positive inputs": _positive}
        if "sum" in reducers:
            kinds["whole numbers"] = partial(_whole_numbers, terms)
        kinds[RANDOM_INPUTS] = _normal
        if truncates or has_integers or "min" in reducers:
            kinds["positive inputs"] = _positive
        if "prod" in reducers:
            kinds["factors near 1"] = partial(_near_one, terms)
        if reducers & {"sum", "max"}:
            kinds["peaks at the edges"] = partial(_peaks, 1, lengths, signed)
        if "min" in reducers:
            kinds["troughs at the edges"] = partial(_peaks, -1, lengths, signed)
        if "max" in reducers:
            kinds["negative inputs"] = _negative
        if reducers and any(node.op == "sub" and node.dtype.is_float for node in applied):
            kinds["offset inputs"] = _offset
        # Right formulas may differ in where a product of large integers wraps.
        wraps_soon = "prod" in reducers or any(map(_grows, applied))
        integer_digits = math.inf if not ordinary else 2 if wraps_soon else 6
        kinds["large inputs"] = partial(_large, signed, integer_digits)
        kinds["small inputs"] = partial(_small, signed)
        if (
            tied
            or truncates
            or any(node.reducer.locates for node in reductions)
            or any(isinstance(node, ir.Ranked) for node in nodes)
        ):
            limits = [arg.value for node in tied for arg in node.args if isinstance(arg, ir.Const)]
            kinds["ties"] = partial(_ties, [limit for limit in limits if math.isfinite(limit)])
        if not ordinary:
            kinds[SPECIAL_VALUES] = partial(_special, terms)
        self.kinds = kinds

    def arguments(self, kind: str, given: Sequence[Any]) -> list[Any]:
        """The arguments, with an array of this kind in place of each spec."""
        random = np.random.default_rng(list(self.kinds).index(kind))
        return [
            self._array(kind, random, param.name, arg) if isinstance(arg, Spec) else arg
            for param, arg in zip(self.params, given)
        ]

    def _array(self, kind: str, random: Random, name: str, spec: Spec) -> np.ndarray:
        """One test array. An array of indices gets values that are in range, whatever the kind."""
        if not spec.dtype.is_integer or name not in self.limits:
            return self.kinds[kind](random, spec.shape, spec.dtype)
        high = int(max(min(self.limits[name], spec.dtype.highest + 1), 1))
        if isinstance(self.limits[name], Offsets) and spec.shape:
            return np.sort(random.integers(0, high, spec.shape, spec.dtype.numpy))
        low = -high if kind == SPECIAL_VALUES and spec.dtype.kind == "i" else 0
        return random.integers(low, high, spec.shape, spec.dtype.numpy)


def _grows(node: ir.Apply) -> bool:
    """Whether the operation makes integers with many more digits than its operands."""
    has_small_factor = any(isinstance(arg, ir.Const) and abs(arg.value) < 100 for arg in node.args)
    return node.dtype.is_integer and (
        not has_small_factor if node.op == "mul" else node.op in ("pow", "lshift")
    )


def _repeated(draw: Callable[[int], np.ndarray], shape: Shape, dtype: ir.DType) -> np.ndarray:
    """An array of the values that `draw(count)` gives, repeated after PERIOD elements to save time."""
    values = draw(min(math.prod(shape), PERIOD))
    if dtype.kind in "bu":
        values = values > 0 if dtype.kind == "b" else np.abs(values)
    return np.resize(ir.convert(values, dtype), shape)


def _normal(random: Random, shape: Shape, dtype: ir.DType) -> np.ndarray:
    if dtype.is_float:
        return _repeated(random.standard_normal, shape, dtype)
    return _repeated(lambda count: random.integers(-100, 101, count), shape, dtype)


def _positive(random: Random, shape: Shape, dtype: ir.DType) -> np.ndarray:
    """Positive values. Floats lie below 1, where log(1 - x) is defined too, and booleans are mostly true."""
    low, high = (1 / 64, 63 / 64) if dtype.is_float else (-1, 9) if dtype.kind == "b" else (1, 10)
    return _repeated(lambda count: random.uniform(low, high, count), shape, dtype)


def _negative(random: Random, shape: Shape, dtype: ir.DType) -> np.ndarray:
    """Negative values, which expose a maximum that starts from 0."""
    if dtype.kind == "b":
        return np.zeros(shape, bool)
    return _repeated(lambda count: -_magnitudes(0, 2, False, random, count), shape, dtype)


def _offset(random: Random, shape: Shape, dtype: ir.DType) -> np.ndarray:
    """Values close together and far from 0, which expose cancellation when a mean is subtracted."""
    if not dtype.is_float:
        return _positive(random, shape, dtype)
    return _repeated(lambda count: random.normal(30 if dtype.itemsize == 2 else 1000, 1, count), shape, dtype)


def _magnitudes(low: float, high: float, signed: bool, random: Random, count: int) -> np.ndarray:
    """Values spread log-uniformly from 10 ** low to 10 ** high."""
    return 10 ** random.uniform(low, high, count) * (random.choice([-1, 1], count) if signed else 1)


def _large(signed: bool, integer_digits: float, random: Random, shape: Shape, dtype: ir.DType) -> np.ndarray:
    """Large values, which expose a lost clamp, a narrower type, or an `exp` that overflows."""
    if dtype.is_float:
        digits = 4.0 if dtype is ir.FLOAT16 else 6.0
    else:
        digits = 2 if dtype.kind == "b" else min(integer_digits, math.log10(dtype.highest))
    return _repeated(partial(_magnitudes, 0, digits, signed or not dtype.is_float, random), shape, dtype)


def _small(signed: bool, random: Random, shape: Shape, dtype: ir.DType) -> np.ndarray:
    """Small values, which expose a lost epsilon, or a constant that is slightly off."""
    if not dtype.is_float:
        return _repeated(lambda count: random.integers(-3, 4, count), shape, dtype)
    return _repeated(partial(_magnitudes, -5, -3, signed, random), shape, dtype)


def _ties(limits: Sequence[float], random: Random, shape: Shape, dtype: ir.DType) -> np.ndarray:
    """Few distinct values, with halves and the program's own thresholds, which tell `<` from `<=`."""
    values = [*np.arange(-3, 3.5, 0.5), *limits[:16]] * 5
    return _repeated(lambda n: np.resize(random.permutation(values), n)[random.permutation(n)], shape, dtype)


def _special(terms: int, random: Random, shape: Shape, dtype: ir.DType) -> np.ndarray:
    """Random values with some NaNs, infinities and zeros, few enough to leave most reductions finite."""
    values = _normal(random, shape, dtype)
    special = [np.nan, -np.inf, np.inf, 0.0, -0.0] if dtype.is_float else [dtype.lowest, dtype.highest, 0]
    count = min(max(values.size // max(8 * terms, 1), min(values.size, 1)), PERIOD)
    values.put(random.integers(0, values.size or 1, count), np.resize(np.array(special, dtype.numpy), count))
    return values


def _signs(random: Random, shape: Shape, dtype: ir.DType) -> np.ndarray:
    return _repeated(lambda count: random.choice([-1, 1], count), shape, dtype)


def _near_one(terms: int, random: Random, shape: Shape, dtype: ir.DType) -> np.ndarray:
    """Random signs times factors near 1, so a product stays finite. Integers are small and odd."""
    if not dtype.is_float:
        return _repeated(lambda count: random.choice([-3, -1, 3, 5], count), shape, dtype)  # odd: never 0
    spread = min(2 / math.sqrt(max(terms, 1)), 0.5)

    def draw(count: int) -> np.ndarray:
        return np.exp(spread * _magnitudes(-0.3, 0, True, random, count)) * random.choice([-1, 1], count)

    return _repeated(draw, shape, dtype)


def _whole_numbers(terms: int, random: Random, shape: Shape, dtype: ir.DType) -> np.ndarray:
    """Small whole numbers, whose sums are exact. Zeros appear only beyond MAX_EXACT_TERMS terms.

    Mixed signs keep the totals small enough for a 16-bit result to tell apart.
    """
    if terms > MAX_EXACT_TERMS:
        # float32 cannot count so many, so most are 0: all but both ends and a scattering between.
        values, step = _signs(random, shape, dtype).reshape(-1), 2 * (terms // MAX_EXACT_TERMS) + 1
        middle = values[PERIOD:-PERIOD]
        kept = middle[::step].copy()
        middle[:] = 0
        middle[::step] = kept
        return values.reshape(shape)
    if dtype.itemsize <= 2 or math.prod(shape) > PERIOD:
        return _signs(random, shape, dtype)
    return _repeated(lambda count: random.choice([-3, -2, -1, 1, 2, 3], count), shape, dtype)


def _peaks(
    sign: int, lengths: set[int], signed: bool, random: Random, shape: Shape, dtype: ir.DType
) -> np.ndarray:
    """Each line has one large element, at an end or a tile's edge, which decides its maximum or its sum.

    The lines run along the dimensions that are as long as a reduction, or else along the last.
    """
    if not dtype.is_float:
        values = _positive(random, shape, dtype) if dtype.kind != "b" else np.full(shape, sign < 0)
    else:
        values = _repeated(partial(_magnitudes, -1.5, -0.5, signed, random), shape, dtype)
    if not values.size or not shape:
        return values
    for axis in [axis for axis, extent in enumerate(shape) if extent in lengths] or [len(shape) - 1]:
        extent, others = shape[axis], shape[:axis] + shape[axis + 1 :]
        edges = [extent - 1, 0]
        for tile in (4, 32, 128, 256, 1024):
            last = (extent - 1) // tile * tile
            edges += [last, last - 1, tile - 1, tile] if last else []
        back = np.arange(min(math.prod(others), PERIOD))  # counts lines from the last
        place = np.unravel_index(math.prod(others) - 1 - back, others) if others else ()
        peak = (4 if dtype.is_float else 101) + (back == 0)  # the very last element tops them all
        peak = peak if sign > 0 else -peak * (dtype.kind not in "bu")
        values[(*place[:axis], np.array(edges)[back % len(edges)], *place[axis:])] = peak.astype(dtype.numpy)
    return values
