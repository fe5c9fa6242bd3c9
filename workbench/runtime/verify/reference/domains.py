"""Sets of loop iterations, and cutting them into tiles that fit the processor's cache."""

import math
from collections.abc import Collection, Iterator, Mapping
from itertools import product
from typing import Any

import numpy as np

from workbench.ir import Var, evaluate_size

Indices = range | np.ndarray  # increasing
Domain = dict[Var, Indices]  # all combinations of the variables' values; an array has an axis per variable
TILE = 2**16  # elements; 512 KiB of float64


def axis_range(axis: Var, scalars: Mapping[str, Any]) -> range:
    """The values of a loop variable, at these symbolic sizes and scalars."""
    assert axis.start is not None and axis.stop is not None
    start, stop = (evaluate_size(end, scalars) for end in (axis.start, axis.stop))
    return range(start, max(start, stop))


def shape(domain: Domain) -> tuple[int, ...]:
    return tuple([len(indices) for indices in domain.values()])


def index_array(indices: Indices) -> np.ndarray:
    return np.arange(indices.start, indices.stop) if isinstance(indices, range) else indices


def identity(domain: Domain) -> list[Any]:
    """Something that is equal for equal domains. Arrays of indices cannot be compared with `==`."""
    return [(var, at if isinstance(at, range) else at.tobytes()) for var, at in domain.items()]


def values_of(var: Var, domain: Domain) -> np.ndarray:
    """The variable's values, shaped to broadcast over the domain."""
    return index_array(domain[var]).reshape([-1 if other is var else 1 for other in domain])


def tiles(
    domain: Domain, groups: Collection[Collection[Var]] | None = None, limit: int = TILE
) -> Iterator[tuple[tuple[slice, ...], Domain]]:
    """Yield each tile's slices and iterations. No group of variables spans more than `limit` in a tile."""
    steps = {var: max(len(indices), 1) for var, indices in domain.items()}
    for group in groups or [domain]:
        members = [var for var in domain if var in group]
        while math.prod(steps[var] for var in members) > limit:
            longest = max(members, key=steps.__getitem__)
            steps[longest] = (steps[longest] + 1) // 2
    cuts = ([slice(at, at + step) for at in range(0, len(domain[var]), step)] for var, step in steps.items())
    for place in product(*cuts):
        yield place, {var: indices[cut] for (var, indices), cut in zip(domain.items(), place)}
