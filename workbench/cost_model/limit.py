"""Finds the bytes and arithmetic that a program needs under any schedule. Their time is its "limit".

Work that cannot be counted exactly is counted low, so that a kernel never seems nearer the limit than it is.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from math import gcd, prod
from typing import NamedTuple

import numpy as np

from workbench import ir
from workbench.cost_model.instructions import cost_of, count_instructions, fused_product
from workbench.cost_model.softmax_masks import Definitions
from workbench.cost_model.workload import ARITHMETIC, UsefulWork
from workbench.frontend.graph import Computed, Graph
from workbench.ir import ONE, Apply, Buffer, Element, Expr, Reduce, Select, Var
from workbench.memory_system import SECTOR
from workbench.schedule.powers import with_cheap_powers
from workbench.schedule.primitives.simplify import with_narrow_factors, with_simple_sums
from workbench.sim.lanes import Value
from workbench.sim.profiler.address_interpreter import synthetic_values
from workbench.sim.profiler.sampling import SamplingProfiler
from workbench.sim.ranges import Range, range_of, terms_of
from workbench.targets import WARP

_MOST_DISJOINT = 64  # the most reads of one tensor that are tested for overlap
_POINTS = 2**14  # the number of random points at which `wb.where` conditions are evaluated
_RUN = 8  # consecutive points along the last axis, as a sector moves if any of its elements is read


def least_work(graph: Graph, samples: Sequence[SamplingProfiler]) -> UsefulWork:
    """The work that the program needs at the sizes of these launches."""
    return _DemandAnalysis(with_cheap_powers(graph), samples).work


class _Read(NamedTuple):
    element: Element
    share: float  # the fraction of the iterations in which the read happens


class _DemandAnalysis:
    """Walks from the outputs back to the inputs, counting each tensor only where it is read."""

    def __init__(self, graph: Graph, samples: Sequence[SamplingProfiler]) -> None:
        self.samples, self.work = samples, UsefulWork()
        self.sizes = {name: size for sample in samples for name, size in sample.launch.sizes.items()}
        self.capability = samples[0].launch.function.target.capability
        self.inputs, self.outputs, self.values = graph.inputs, graph.outputs, samples[0].values
        self.random = np.random.default_rng(0)
        self.reads: dict[Buffer, list[_Read]] = defaultdict(list)
        self.definitions = Definitions(graph.tensors)
        self.rounded: set[Buffer] = set()  # the tensors that an operand of the tensor cores is computed from
        bodies = {tensor.buffer: tensor.body for tensor in graph.tensors}
        for tensor in reversed(graph.tensors):
            buffer = tensor.buffer
            if elements := prod(self._shape(buffer)):
                read = elements if buffer in graph.outputs else self._elements_read(buffer, 1)
                body = with_narrow_factors(tensor.body, bodies.get)
                simplest = replace(tensor, body=with_simple_sums(body, tensor.axes))
                self._visit(simplest, read / elements)
        self.work.writes = sum(prod(self._shape(out)) * out.dtype.itemsize for out in graph.outputs)
        self.work.reads = sum(map(self._bytes_read, graph.inputs))
        if any(ir.nodes_of_kind(tensor.body, (ir.RaggedReduce, ir.Scatter)) for tensor in graph.tensors):
            self._follow_counts()
        self._follow_early_exits()
        self.work.is_partial = any(_is_left_out(node) for x in graph.tensors for node in ir.postorder(x.body))

    def _follow_early_exits(self) -> None:
        """Data decides when such a loop ends, so take the threads' iterations, as if they filled warps."""
        for sample in self.samples:
            inside = [site for site in sample.threads if any(loop.until is not None for loop in site.loops)]
            counts = count_instructions(sample.launch, {site: sample.threads[site] / WARP for site in inside})
            for unit in ARITHMETIC if inside else ():
                self.work.instructions[unit] += counts[unit]

    def _follow_counts(self) -> None:
        """What ragged rows and updates touch depends on data, so take the bytes that the kernel moves."""
        moved: dict[tuple[str, bool], float] = defaultdict(float)
        for sample in self.samples:
            for (_, access), counts in sample.accesses.items():
                moved[access.element.buffer.name, access.writes] += counts["bytes"]
        reads, writes = (
            sum(min(moved[x.name, is_write], prod(self._shape(x)) * x.dtype.itemsize) for x in arrays)
            for is_write, arrays in ((False, self.inputs), (True, self.outputs))
        )
        self.work.reads, self.work.writes = reads, writes

    def _shape(self, buffer: Buffer) -> list[int]:
        return [ir.evaluate_size(extent, self.sizes) for extent in buffer.shape]

    def _is_axis(self, var: Var) -> bool:
        return var.stop is not None and var.name not in self.sizes

    def _range(self, axis: Var) -> range:
        assert axis.start is not None and axis.stop is not None
        return range(ir.evaluate_size(axis.start, self.sizes), ir.evaluate_size(axis.stop, self.sizes))

    def _volume(self, variables: Iterable[Var]) -> int:
        return prod(len(self._range(var)) for var in variables if self._is_axis(var))

    def _visit(self, tensor: Computed, share: float) -> None:
        """Count a tensor's operations and record its reads, each once per value of the axes that it uses."""
        nodes = ir.postorder(tensor.body)
        sums = [node.args for node in nodes if isinstance(node, Apply) and node.op in ("add", "sub")]
        sums += [node.term for node in nodes if isinstance(node, Reduce) and node.reducer.name == "sum"]
        sums.append((tensor.body,))  # a reader may add it to something
        fused = {fused_product(terms) for terms in sums}
        totals = [node for node in nodes if isinstance(node, Reduce)]
        terms_of_all = totals[0].term[0] if len(totals) == 1 else tensor.body
        unmasked = self._unmasked_share(terms_of_all, totals[0].axes if totals else tensor.axes[-1:])
        is_rounded = tensor.buffer in self.rounded and not totals
        if is_rounded or any(len(x.term) == 1 and _instruction_for(x, self.capability) for x in totals):
            self.rounded |= terms_of_all.buffers
        for node, mask in self._reached(nodes, tensor.axes[-1:]):
            runs = share * float(mask.mean())
            if isinstance(node, Element):
                if node.buffer in self.inputs and node.indices[-1:] == tensor.axes[-1:] and mask.ndim:
                    sectors = mask.reshape(-1, min(SECTOR // node.dtype.itemsize, _RUN))
                    runs = share * float(sectors.any(1).mean())
                is_skipped = node.buffer in self.inputs and totals
                self.reads[node.buffer].append(
                    _Read(node, min(runs, share * unmasked) if is_skipped else runs)
                )
                continue
            runs = min(runs, share * unmasked)
            if isinstance(node, Reduce) and len(node.term) == 1:
                terms = runs * self._volume(node.value.variables) * self._live_share(node)
                if instruction := _instruction_for(node, self.capability):
                    self.work.instructions["tensor"] += 2 * terms / instruction.flops
                    self.work.tensor_flops += 2 * terms * instruction.work / instruction.flops
                elif node.value.dtype.is_float:
                    self.work.instructions[node.value.dtype.computed_as.name] += terms / WARP
            elif isinstance(node, Apply) and node.dtype.is_float and node not in fused:
                for unit, count in (_cost_in_softmax(node) if is_rounded else cost_of(node)).items():
                    self.work.instructions[unit] += count * runs * self._volume(node.variables) / WARP

    def _unmasked_share(self, value: Expr, axes: Sequence[Var]) -> float:
        """The share of a softmax's terms that its mask lets through. It is 1 for any other value."""
        if (test := self.definitions.mask(value, axes)) is ir.TRUE:
            return 1.0
        masks = dict(self._reached([ir.TRUE, Select(test, ir.TRUE, ir.FALSE)], ()))
        return float(masks[ir.TRUE].mean())

    def _live_share(self, node: Reduce) -> float:
        """A masked reduction's terms are counted where its mask's branch is, so it adds none of its own."""
        return (
            0.0
            if isinstance(node.value, Select)
            and node.value.otherwise is node.reducer.identity[-1]
            and (isinstance(node, ir.RaggedReduce) or node.value.condition.buffers)
            else 1.0
        )

    def _reached(self, nodes: list[Expr], last: Sequence[Var]) -> Iterator[tuple[Expr, Value]]:
        """Yield each node with a mask of the random points at which the `wb.where` conditions reach it."""

        @cache
        def points(axis: Var) -> Value:
            values = self._range(axis)
            length = max(len(values), 1)
            starts = self.random.integers(length, size=_POINTS // _RUN).repeat(_RUN)
            steps = (starts // _RUN * _RUN + np.arange(_POINTS) % _RUN) % length if axis in last else starts
            return values.start + steps

        masks: dict[Expr, Value] = {nodes[-1]: np.True_}
        for node in reversed(nodes):
            yield node, (mask := masks.pop(node))
            passed = [mask] * len(node.operands)
            if isinstance(node, Select):
                holds = self._evaluate(node.condition, points)
                passed[1:] = [np.False_] * 2 if holds is None else [mask & holds, mask & ~holds]
            for operand, needed in zip(node.operands, passed):
                masks[operand] = masks.get(operand, False) | needed

    def _evaluate(self, condition: Expr, points: Callable[[Var], Value]) -> Value:
        """A condition's values on the given or synthetic inputs, or None if it needs a computed tensor."""
        condition = self.definitions.expanded(condition)
        is_plain = not any(
            isinstance(node, ir.Checked | Reduce | ir.Iterate | ir.Scan | ir.Ranked)
            for node in ir.postorder(condition)
        )
        if not is_plain or not condition.buffers.issubset(self.inputs):
            return None
        known = {
            var.name: points(var) if self._is_axis(var) else self.values.get(var.name, 1)
            for var in sorted(condition.variables, key=lambda var: var.name)
        } | self.sizes

        def loaded(node: Expr) -> Expr:
            if not isinstance(node, Element):
                return node
            offset, array = ir.evaluate(node.offset, known), self.values.get(node.buffer.name, ())
            name = f"load {len(known)}"
            if np.size(array):
                known[name] = array.take(offset, mode="clip")
            else:
                known[name] = synthetic_values(offset, node.dtype.numpy, 2**31)
            return Var(name, node.dtype)

        return ir.evaluate(ir.transform(condition, loaded), known)

    def _elements_read(self, buffer: Buffer, unit: int) -> float:
        """The elements read, in whole runs of `unit`. Reads that may overlap count as the largest."""
        shape, counted = self._shape(buffer), []
        for read in self.reads[buffer]:
            box = [self._span(index, extent) for index, extent in zip(read.element.indices, shape)]
            counted.append((self._elements(read, box, shape, unit), read.element, box))
        disjoint: list[tuple[float, Element, list[Range]]] = []
        for elements, element, box in sorted(counted, key=lambda entry: -entry[0]):
            has_room = len(disjoint) < _MOST_DISJOINT
            if has_room and all(_are_disjoint(element, box, *other[1:]) for other in disjoint):
                disjoint.append((elements, element, box))
        return min(sum(elements for elements, _, _ in disjoint), prod(shape))

    def _span(self, index: Expr, extent: int) -> Range:
        low, high = self._bounds(index)
        return max(low, 0), min(high, extent - 1)

    def _bounds(self, index: Expr) -> Range:
        ranges: dict[Var | str, Range] = {name: (size, size) for name, size in self.sizes.items()}
        for axis in filter(self._is_axis, index.variables):
            ranges[axis] = self._range(axis).start, self._range(axis).stop - 1
        return range_of(index, ranges)

    def _distinct_values(self, index: Expr) -> float:
        """An upper bound on the values that an index takes. `2 * (i // 8)` has no more than `i // 8`."""
        of_terms = prod(max(high - low + 1, 0) for low, high in map(self._bounds, terms_of(index)))
        return min(of_terms, self._volume(index.variables))

    def _elements(self, read: _Read, box: list[Range], shape: list[int], unit: int) -> float:
        """The elements that one read touches inside its bounding box, in whole runs of `unit`."""
        spans = [max(high - low + 1, 0) for low, high in box]
        counts = [min(n, self._distinct_values(index)) for n, index in zip(spans, read.element.indices)]
        if counts:  # along the last dimension, reading an element fetches its whole unit
            counts[-1] = min(counts[-1] * unit, max(spans[-1], unit), shape[-1])
        volume: float = self._volume(read.element.variables)
        if read.element.divisions:  # a mask may leave out all the reads of an element, as of shared keys
            volume = min(volume, prod(counts))
        neighbours = max(prod(counts) / max(volume, 1), 1)
        return min(prod(counts), read.share * volume * min(neighbours, unit))

    def _bytes_read(self, buffer: Buffer) -> float:
        """The bytes needed of an input. For a gather, the kernel's own count of sectors bounds them."""
        itemsize = buffer.dtype.itemsize
        most = self._elements_read(buffer, SECTOR // itemsize) * itemsize
        if not any(index.buffers for read in self.reads[buffer] for index in read.element.indices):
            return most
        counted = (item for sample in self.samples for item in sample.accesses.items())
        sectors = sum(n["sectors"] for (_, access), n in counted if access.element.buffer.name == buffer.name)
        return min(most, SECTOR * sectors)


def _is_left_out(node: Expr) -> bool:
    """Whether the analysis cannot count all of this node's arithmetic."""
    is_tuple = isinstance(node, Reduce) and len(node.term) > 1 and not node.reducer.locates
    return is_tuple or isinstance(node, ir.Iterate | ir.Scan | ir.Ranked | ir.RaggedReduce)


def _are_disjoint(first: Element, first_box: list[Range], second: Element, second_box: list[Range]) -> bool:
    """Whether two reads lie in separate boxes, or in rows that interleave, such as 2 * i and 2 * i + 1."""
    if any(a[1] < b[0] or b[1] < a[0] for a, b in zip(first_box, second_box)):
        return True
    for a, b in zip(map(terms_of, first.indices[:-1]), map(terms_of, second.indices[:-1])):
        step = gcd(*(n for terms in (a, b) for atom, n in terms.items() if atom is not ONE))
        if step and (a.get(ONE, 0) - b.get(ONE, 0)) % step:
            return True
    return False


def _indices_of(value: Expr) -> set[Expr]:
    """The value's variables. After a reshape, `j // 8` and `j % 8` count as two."""
    parts = (atom for read in ir.loads(value) for index in read.indices for atom in terms_of(index))
    return {*value.variables, *(atom for atom in parts if atom.divisions)}


def _instruction_for(node: Reduce, capability: int) -> ir.MatrixInstruction | None:
    """The tensor-core instruction for a sum of products, or None if it is not a matrix product."""
    if instruction := ir.instruction_for(node, capability):
        rows, columns = map(_indices_of, node.value.operands)
        return instruction if rows - columns and columns - rows else None
    return None


def _cost_in_softmax(node: Apply) -> dict[str, int]:
    """An operation's cost before a product on tensor cores, which can make a row's division afterwards."""
    if node.op == "div" and node.args[1].variables < node.variables:
        return {}
    return cost_of(ir.apply("fast_exp2", *node.args) if node.op == "exp" else node)
