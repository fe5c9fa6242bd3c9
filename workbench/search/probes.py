"""The inputs that candidates are checked on. Each kind shows faults that the others could hide."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from workbench import ir
from workbench.errors import Error
from workbench.runtime import Expected, expect
from workbench.runtime.examples import example_arguments
from workbench.runtime.signature import shape_of, spec_of
from workbench.search.catalog import Array
from workbench.search.problems import (
    Problem,
    elements_of,
    length_of,
    may_hold_indices,
    nodes_of,
    reads_indices,
    work_of,
)

Draw = Callable[[np.random.Generator, tuple[int, ...], ir.DType], Array]

# Large inputs repeat after this many elements. It is a prime, so no tile or row falls in step with it.
PERIOD = 1_000_003
MAX_REFERENCE_WORK = 2**23  # beyond it, the reference is worked out for a sample of the elements
MAX_WHOLE_OUTPUT = 2**18
MAX_EXACT_TERMS = 2**24
SAMPLE_SIZES = (256, 2**14)
_NEED_POSITIVE = {"log", "log2", "log1p", "sqrt", "rsqrt", "pow"}


@dataclass(frozen=True)
class Probe:
    name: str
    args: list[Any]
    expected: Expected


def probes_for(problem: Problem) -> Iterator[Probe]:
    """Times are taken on the first."""
    graph, sample = problem.graph, sample_size(problem)
    for seed, (name, draw) in enumerate(recipes(problem).items()):
        args = _arguments(problem, draw, seed)
        try:
            expected = expect(graph, args, sample, seed)
        except Error:
            if draw is None or not problem.has_data:
                raise
            # Indices may obey rules of their own, such as offsets into rows, that random ones break.
            args = [
                given if isinstance(given, np.ndarray) and given.dtype.kind in "iu" else drawn
                for given, drawn in zip(problem.args, args)
            ]
            expected = expect(graph, args, sample, seed)
        yield Probe(name, args, expected)


def recipes(problem: Problem) -> dict[str, Draw | None]:
    """How each probe's inputs are drawn, by name. None stands for the caller's own."""
    nodes = list(nodes_of(problem.graph))
    reductions = [node for node in nodes if isinstance(node, ir.Reduce)]
    reducers = {each.reducer for each in reductions}
    positive = any(isinstance(node, ir.Apply) and node.op in _NEED_POSITIVE for node in nodes)
    found: dict[str, Draw | None] = {"your inputs": None} if problem.has_data else {}
    found["random inputs"] = _positive if positive else _signed
    if reducers & {"sum", "prod"}:
        terms = max(math.prod(map(length_of, each.axes)) for each in reductions)
        found["whole numbers"] = _signs if "prod" in reducers else partial(_whole_numbers, terms)
    for name, op, sign in (("peaks at the edges", "max", 1), ("troughs at the edges", "min", -1)):
        axes = [axis for each in reductions if each.reducer.endswith(op) for axis in each.axes]
        if axes:
            found[name] = partial(_peaks, sign, set(map(length_of, axes)))
    return found


def sample_size(problem: Problem) -> int | None:
    """How many elements of each output the reference gives, or None for all."""
    work, elements = work_of(problem.graph), elements_of(problem.graph.outputs)
    if problem.target.simulated or (work <= MAX_REFERENCE_WORK and elements <= MAX_WHOLE_OUTPUT):
        return None
    size = int(np.clip(MAX_REFERENCE_WORK * elements // work, *SAMPLE_SIZES))
    return size if size < elements else None


def _arguments(problem: Problem, draw: Draw | None, seed: int) -> list[Any]:
    graph, random = problem.graph, np.random.default_rng(seed)
    args = []
    for param, given in zip(graph.params, problem.args):
        if isinstance(param, ir.Var):
            # A factor of 0 would hide all that it multiplies. An integer may be an index, though.
            is_free = param.dtype.is_float or (param.dtype.is_integer and not reads_indices(graph))
            args.append(2 if draw and is_free and not 0 < abs(given) < math.inf else given)
        elif draw is None and isinstance(given, np.ndarray):
            args.append(given)
        elif may_hold_indices(graph, param):
            args.append(spec_of(param))
        else:
            args.append((draw or _signed)(random, shape_of(param, {}), param.dtype))
    return example_arguments(graph, args, seed)


def _repeated(draw: Callable[[int], Array], shape: tuple[int, ...], dtype: ir.DType) -> Array:
    values = draw(min(math.prod(shape), PERIOD))
    if dtype.kind in "bu":
        values = values > 0 if dtype.kind == "b" else np.abs(values)
    return np.resize(values.astype(dtype.numpy), shape)


def _signed(random: np.random.Generator, shape: tuple[int, ...], dtype: ir.DType) -> Array:
    reach = 1 if dtype.is_float else 100
    return _repeated(lambda count: random.uniform(-reach, reach, count), shape, dtype)


def _positive(random: np.random.Generator, shape: tuple[int, ...], dtype: ir.DType) -> Array:
    low, high = (0.25, 1.0) if dtype.is_float else (-100, 100) if dtype.kind == "b" else (1, 100)
    return _repeated(lambda count: random.uniform(low, high, count), shape, dtype)


def _signs(random: np.random.Generator, shape: tuple[int, ...], dtype: ir.DType) -> Array:
    return _repeated(lambda count: random.choice([-1, 1], count), shape, dtype)


def _whole_numbers(terms: int, random: np.random.Generator, shape: tuple[int, ...], dtype: ir.DType) -> Array:
    """Their sums are exact in any order, and none is 0, so one dropped or doubled term shows.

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
    sign: int, lengths: set[int], random: np.random.Generator, shape: tuple[int, ...], dtype: ir.DType
) -> Array:
    """A maximum hides every dropped element but the largest, so each line has that at an end or tile edge.

    The lines run along the dimensions that are as long as a reduction, or else along the last.
    """
    values = _positive(random, shape, dtype)
    if dtype.kind == "b" or not values.size or not shape:
        return values
    for axis in [axis for axis, extent in enumerate(shape) if extent in lengths] or [len(shape) - 1]:
        extent, others = shape[axis], shape[:axis] + shape[axis + 1 :]
        edges = [extent - 1, 0]
        for tile in (4, 32, 128, 256, 1024):
            last = (extent - 1) // tile * tile
            edges += [last, last - 1, tile - 1, tile] if last else []
        back = np.arange(min(math.prod(others), PERIOD))  # counts lines from the last
        place = np.unravel_index(math.prod(others) - 1 - back, others) if others else ()
        peak = (2 if dtype.is_float else 101) + (back == 0)  # the very last element tops them all
        peak = peak if sign > 0 else -peak * (dtype.kind != "u")
        values[(*place[:axis], np.array(edges)[back % len(edges)], *place[axis:])] = peak.astype(dtype.numpy)
    return values
