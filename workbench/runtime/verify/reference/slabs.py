"""Cutting the reference's work into slabs of the output's rows, each computed from start to end.

Attention's scores are far larger than its result. Stored whole in float64, they would fill the memory.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import product

import numpy as np

from workbench import ir
from workbench.frontend.graph import Computed, Graph
from workbench.runtime.verify.reference.interpreter import ReferenceInterpreter
from workbench.runtime.verify.reference.sampling import Needed, needed_indices, scan_axis

SLAB = 2**20  # elements of the largest tensor
_FEWEST_SLABS = 4
_MOST_WORK = 1.5  # of all slabs together, over that of the whole: each repeats what they share

Slab = tuple[Sequence[int], Needed]  # where its rows start among those of the output, and what it needs


def slabs(graph: Graph, needed: Needed, interpreter: ReferenceInterpreter) -> Iterable[Slab]:
    """The slabs, if they save memory and repeat little work. Otherwise one, which starts at ()."""
    whole, last = [((), needed)], graph.tensors[-1:]
    if graph.outputs != tuple([tensor.buffer for tensor in last if ir.is_pointwise(tensor.body)]) or not last:
        return whole

    def work(tensor: Computed, part: Needed) -> int:
        """The elements that are computed. A scan passes along its whole line for any of them."""
        dimensions = zip(tensor.axes, part[tensor.buffer], needed[tensor.buffer])
        return math.prod(len(every if axis is scan_axis(tensor) else own) for axis, own, every in dimensions)

    [output] = last
    sizes = [work(tensor, needed) for tensor in graph.tensors]
    if not sizes[-1] or max(sizes) < _FEWEST_SLABS * max(SLAB, sizes[-1]):
        return whole
    wanted = needed[output.buffer]
    rows = list(map(len, wanted[:-1] or wanted))
    cuts = _cuts(rows, max(math.prod(rows) * SLAB // max(sizes), 1))

    def slab(place: Sequence[slice]) -> Slab:
        part = [*(indices[cut] for indices, cut in zip(wanted, place)), *wanted[len(place) :]]
        with np.errstate(all="ignore"):
            return [cut.start for cut in place], needed_indices(graph, {output.buffer: part}, interpreter)

    some = [slab(cuts[number])[1] for number in (0, len(cuts) // 2, -1)]
    most = max(sum(work(tensor, part) for tensor in graph.tensors) for part in some)
    return map(slab, cuts) if most * len(cuts) <= _MOST_WORK * sum(sizes) else whole


def _cuts(shape: Sequence[int], most: int) -> list[tuple[slice, ...]]:
    """Boxes of at most so many elements. The first dimensions are cut first, as batches share the least."""
    along: list[list[slice]] = []
    for length in reversed(shape):
        step = math.ceil(length / math.ceil(length / most))  # even parts
        along.insert(0, [slice(start, start + step) for start in range(0, length, step)])
        most = max(most // length, 1)
    return list(product(*along))
