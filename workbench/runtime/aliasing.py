"""When a result may be written straight over one of the inputs."""

from __future__ import annotations

from collections.abc import Sequence

from workbench.frontend.graph import Graph
from workbench.ir import Buffer, Function, loads, read, walk


def in_place_pairs(graph: Graph, functions: Sequence[Function]) -> frozenset[tuple[str, str]]:
    """The (output, input) names that may be one array: each element is read only to compute its successor."""
    reread = {element.buffer for each in functions for step in walk(each.body) for element in read(step)}
    return frozenset(
        (output.name, source.name)
        for output in graph.outputs
        if output not in reread  # a sum that accumulates in the output would spoil the input early
        for source in _read_only_for(graph, output)
        if source in graph.inputs and source.dtype.itemsize == output.dtype.itemsize
    )


def _read_only_for(graph: Graph, output: Buffer) -> set[Buffer]:
    """The buffers whose element at an index is used for nothing but the output's element at that index."""
    private: set[Buffer] = set()
    exposed = set(graph.outputs)
    for tensor in reversed(graph.tensors):
        serves_output = tensor.buffer is output or tensor.buffer in private - exposed
        for element in loads(tensor.body):
            if element.buffer is output:
                return set()  # its consumer may compute it again, after it is stored
            same_cell = element.indices == tensor.axes and element.buffer.shape == output.shape
            (private if serves_output and same_cell else exposed).add(element.buffer)
    return private - exposed
