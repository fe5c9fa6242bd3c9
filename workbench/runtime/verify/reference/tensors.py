"""Running the reference over a whole graph: its tensors in order, each a tile at a time."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from workbench import ir
from workbench.frontend.graph import Computed, Graph
from workbench.integer_sets import distinct
from workbench.ir import Buffer
from workbench.runtime.binding import bind, within_memory
from workbench.runtime.descriptions import signature_of
from workbench.runtime.launcher.arguments import index_error
from workbench.runtime.launcher.arrays import to_numpy
from workbench.runtime.verify.reference.combining import SCAN_PIECE
from workbench.runtime.verify.reference.domains import TILE, Domain, Indices, shape, tiles
from workbench.runtime.verify.reference.error_bounds import working_dtype
from workbench.runtime.verify.reference.interpreter import ReferenceInterpreter
from workbench.runtime.verify.reference.sampling import Needed, needed_indices, sample_of, scan_axis
from workbench.runtime.verify.reference.scatters import scatter
from workbench.runtime.verify.reference.slabs import slabs
from workbench.runtime.verify.reference.softmaxes import Softmaxes
from workbench.runtime.verify.reference.storage import TensorValues
from workbench.sim.launch import shape_of


def reference(graph: Graph, args: Sequence[Any]) -> tuple[np.ndarray, ...]:
    """Each output in NumPy. Floats are computed and returned in float64; integers wrap in their own type."""
    return tuple([part.values for part in ReferenceRun(graph, args).outputs().values()])


class ReferenceRun:
    """One run of the reference on given arguments. `needed` has the indices to compute, by tensor.

    With `bounded`, it computes error bounds too.
    """

    def __init__(
        self, graph: Graph, args: Sequence[Any], bounded: bool = False, longest_sum: int | None = None
    ) -> None:
        call = bind(signature_of(graph), args)
        inputs = call.inputs
        scalars = {name: value for name, value in call.values.items() if name not in inputs}
        self.graph, softmaxes = graph, Softmaxes(graph) if bounded else None
        self.interpreter = ReferenceInterpreter(scalars | call.sizes, bounded, longest_sum, softmaxes)
        for buffer in graph.inputs:
            values = to_numpy(inputs[buffer.name])
            self.interpreter.tensors[buffer] = TensorValues(values, None, list(map(range, values.shape)))
        self.shapes = {tensor.buffer: shape_of(tensor.buffer, call.sizes) for tensor in graph.tensors}
        self.needed: Needed = {b: list(map(range, s)) for b, s in self.shapes.items()}

    def restrict(
        self, at: Mapping[str, Sequence[Any]] | None, sample: int | None = None, seed: int = 0
    ) -> None:
        """Compute only what the elements `at` depend on, or else a sample of that many elements."""
        outputs, random = self.graph.outputs, np.random.default_rng(seed)
        wanted: dict[Buffer, list[Any]]
        if at is not None:
            wanted = {out: list(map(distinct, at[out.name])) for out in outputs if out.name in at}
        elif sample is not None:
            wanted = {output: sample_of(self.shapes[output], sample, random) for output in outputs}
        else:
            return
        with np.errstate(all="ignore"), within_memory(self.graph.name):
            self.needed = needed_indices(self.graph, wanted, self.interpreter)

    def outputs(self) -> dict[Buffer, TensorValues]:
        """Run to the end, and return each output's values."""
        for _ in self.tiles(keep=self.graph.outputs):
            pass
        return {output: self.interpreter.tensors[output] for output in self.graph.outputs}

    def tiles(self, keep: Collection[Buffer] = ()) -> Iterator[tuple[Buffer, TensorValues]]:
        """Each tile of each tensor. One that is not in `keep` is stored only until its last reader ends."""
        with within_memory(self.graph.name):
            for buffer in keep:
                self._allocate(buffer, self.needed[buffer])
            for corner, needed in slabs(self.graph, self.needed, self.interpreter):
                yield from self._tiles_in(needed, keep, corner)

    def _allocate(self, buffer: Buffer, indices: list[Indices]) -> None:
        empty = np.empty(tuple(map(len, indices)), working_dtype(buffer.dtype))
        self.interpreter.tensors[buffer] = TensorValues(empty, None, indices)

    def _tiles_in(
        self, needed: Needed, keep: Collection[Buffer], corner: Sequence[int]
    ) -> Iterator[tuple[Buffer, TensorValues]]:
        tensors = self.interpreter.tensors
        last_reader = {buffer: tensor for tensor in self.graph.tensors for buffer in tensor.body.buffers}
        for tensor in self.graph.tensors:
            buffer = tensor.buffer
            if buffer in last_reader and buffer not in keep:
                self._allocate(buffer, needed[buffer])
            for place, tile in self._tiles_of(tensor, dict(zip(tensor.axes, needed[buffer]))):
                part = self._compute(tensor, tile)
                if buffer in keep and corner:
                    starts = [(cut.start or 0) + first for cut, first in zip(place, (*corner, 0))]
                    place = tuple([slice(start, start + n) for start, n in zip(starts, shape(tile))])
                if buffer in keep or buffer in last_reader:
                    tensors[buffer].write(place, part)
                yield buffer, part
            self.interpreter.forget_reductions()
            for source in tensor.body.buffers:
                if last_reader[source] is tensor and source not in keep and source not in self.graph.inputs:
                    del tensors[source]

    def _compute(self, tensor: Computed, tile: Domain) -> TensorValues:
        with np.errstate(all="ignore"):
            if scatters := ir.nodes_of_kind(tensor.body, ir.Scatter):
                result = scatter(self.interpreter, scatters[0], tensor, tile)
            else:
                result = self.interpreter.evaluate(tensor.body.astype(tensor.buffer.dtype), tile)
        if np.any(result.fault):
            raise index_error(self.graph.name, self.interpreter.failed_checks[np.max(result.fault) - 1])
        values = np.broadcast_to(np.asarray(result.value, working_dtype(tensor.buffer.dtype)), shape(tile))
        errors = None if result.error is None else np.broadcast_to(result.error, shape(tile))
        return TensorValues(values, errors, list(tile.values()))

    def _tiles_of(self, tensor: Computed, domain: Domain) -> Iterator[tuple[tuple[slice, ...], Domain]]:
        """A tensor's tiles. A scatter has just one, and a scan's finish each line before the next."""
        if ir.nodes_of_kind(tensor.body, ir.Scatter):
            yield (slice(None),) * len(domain), domain
        elif (axis := scan_axis(tensor)) is None:
            yield from tiles(domain)
        else:
            place, line = tensor.axes.index(axis), domain[axis]
            rows = max(TILE // max(self.shapes[tensor.buffer][place], 1), 1)
            for cuts, lines in tiles(domain, [[other for other in domain if other is not axis]], rows):
                for start in range(0, len(line), SCAN_PIECE):
                    cut = slice(start, start + SCAN_PIECE)
                    yield (*cuts[:place], cut, *cuts[place + 1 :]), lines | {axis: line[cut]}
