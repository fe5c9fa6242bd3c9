"""When a result may be written straight over one of the inputs."""

from __future__ import annotations

from workbench.frontend.graph import Graph
from workbench.ir import Buffer, loads
from workbench.runtime.descriptions import cached_per_graph


@cached_per_graph
def overwritable_pairs(graph: Graph) -> frozenset[tuple[str, str]]:
    """The (output, input) names where each input element is read only to compute the one that replaces it."""
    return frozenset(
        (output.name, source.name)
        for output in graph.outputs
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
