"""Which elements to compute when only a sample of a large result is wanted."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from workbench import ir
from workbench.frontend.graph import Computed, Graph
from workbench.integer_sets import distinct
from workbench.runtime.verify.reference.domains import Domain, Indices, axis_range, index_array, shape
from workbench.runtime.verify.reference.interpreter import ReferenceInterpreter
from workbench.sim.launch import shape_of

Needed = dict[ir.Buffer, list[Indices]]  # for each tensor, the indices to compute along each dimension
_MAX_ENUMERATED = 2**22  # iterations; an index over more is taken to reach its whole dimension


def sample_of(extents: Sequence[int], count: int, random: np.random.Generator) -> list[Indices]:
    """Indices for each dimension, whose cross product has about `count` elements."""
    chosen: list[Indices] = [range(extent) for extent in extents]
    if math.prod(extents) > count:
        room = float(count)
        for done, dimension in enumerate(np.argsort(extents)):  # short ones first, which leave room
            share = max(round(room ** (1 / (len(extents) - done))), 4)
            if share < extents[dimension]:
                chosen[dimension] = _edge_and_random_indices(extents[dimension], share, random)
            room /= len(chosen[dimension])
    return chosen


def _edge_and_random_indices(extent: int, count: int, random: np.random.Generator) -> np.ndarray:
    """Both ends, both sides of the first and last edge of tiles of each size, and then random ones."""
    edges = [0, extent - 1]
    for tile in (128, 32, 4, 64, 256, 16, 1024, 8, 2, 512, 4096, 2048):
        last = (extent - 1) // tile * tile
        edges += [last - 1, last, tile - 1, tile] if last else []
    edges = list(dict.fromkeys(edges))[: max(count * 2 // 3, 2)]
    return np.union1d(edges, random.choice(extent, count - len(edges), replace=False))


def needed_indices(
    graph: Graph, wanted: Mapping[ir.Buffer, Sequence[Indices]], interpreter: ReferenceInterpreter
) -> Needed:
    """For each tensor, indices whose cross product holds all that is read on the way to `wanted`."""
    extents = {tensor.buffer: shape_of(tensor.buffer, interpreter.scalars) for tensor in graph.tensors}
    needed = {buffer: list(wanted.get(buffer, [np.arange(0)] * len(buffer.shape))) for buffer in extents}
    for tensor in reversed(graph.tensors):
        if ir.nodes_of_kind(tensor.body, ir.Scatter):  # it cannot be computed in parts
            needed[tensor.buffer] = list(map(range, extents[tensor.buffer]))
        own = dict(zip(tensor.axes, needed[tensor.buffer]))
        if (axis := scan_axis(tensor)) is not None:  # it reads whole lines, though it keeps only a sample
            own[axis] = axis_range(axis, interpreter.scalars)
        for element in ir.loads(tensor.body):
            for dimension, kept in enumerate(needed.get(element.buffer, ())):
                extent = extents[element.buffer][dimension]
                read = _values_taken(element.indices[dimension], own, extent, interpreter)
                if max(len(read), len(kept)) > extent // 2:
                    needed[element.buffer][dimension] = range(extent)
                else:
                    both = distinct(np.append(index_array(kept), index_array(read)))
                    needed[element.buffer][dimension] = _as_range(both)
    return needed


def _as_range(indices: np.ndarray) -> Indices:
    """Increasing indices as a range if they have no gaps, so that reads of them need no gather."""
    has_gaps = not len(indices) or indices[-1] - indices[0] >= len(indices)
    return indices if has_gaps else range(int(indices[0]), int(indices[-1]) + 1)


def scan_axis(tensor: Computed) -> ir.Var | None:
    """The axis along which a tensor's scans run, if it has any."""
    scans = ir.nodes_of_kind(tensor.body, ir.Scan)
    return next((scan.axis for scan in scans if isinstance(scan, ir.Scan)), None)


def _values_taken(index: ir.Expr, own: Domain, extent: int, interpreter: ReferenceInterpreter) -> Indices:
    """The values within `extent` that an index can take, when the reader's axes are limited to `own`."""
    if any(var.dtype is not ir.INDEX and var.role is ir.Role.LOOP for var in index.variables):
        return range(extent)
    loops = [var for var in index.variables if var.role is ir.Role.LOOP]
    domain = {var: own[var] if var in own else axis_range(var, interpreter.scalars) for var in loops}
    if index.buffers or math.prod(shape(domain)) > _MAX_ENUMERATED:
        return range(extent)
    values = distinct(interpreter.evaluate(index, domain).value)
    return values[(values >= 0) & (values < extent)]
