"""Merging the tensors of whole-array operations into those that a person would have written.

    np.maximum(A @ B.T + b, 0)      becomes      result[i, j] = max(sum(A[i, k] * B[j, k], k) + b[j], 0)

A view is substituted into all its readers. An elementwise result that no variable holds is substituted if it
is read at one place, unless a reduction would then compute it many times over. Such a reduction is merged
into a reader that takes each of its elements once. What `wb.compute` made stays.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from workbench import ir
from workbench.arith import simplify
from workbench.frontend.arrays.shapes import product, volume
from workbench.frontend.graph import Computed
from workbench.frontend.index_recovery import recovered
from workbench.frontend.promotion.typed_expr import cast
from workbench.frontend.tensor_names import final_names, holders_of
from workbench.frontend.trace_state import TraceState, default_loops, limit_tensors
from workbench.frontend.unit_axes import simplify_reads
from workbench.ir import ONE, Apply, Buffer, Cast, Element, Expr, Reduce, Var, postorder, transform
from workbench.ir.expressions import MAX_DEPTH, MAX_NESTING
from workbench.ir.names import claim_name

_MOST_REUSE = 2
_MOST_DIVISIONS = 200  # in a view of views
_LARGEST_FORMULA = 64  # nodes, of integers or conditions that are computed again at each read


class Height(NamedTuple):
    """Bounds on a tensor's expression once all that is folded into it is there."""

    depth: int
    nesting: int
    reshapes: int  # reads with // or % in a chain. Each may multiply the length of the indices.

    def fits(self) -> bool:
        """Whether there is room left for the schedule to inline it."""
        return self.depth < MAX_DEPTH // 10 and self.nesting < MAX_NESTING // 3 and self.reshapes < 5


def fold(
    tensors: Sequence[Computed], outputs: tuple[Buffer, ...], state: TraceState
) -> tuple[list[Computed], tuple[Buffer, ...]]:
    """The tensors that remain, and the outputs, under their final names."""
    views, rest = _substitute_views(tensors, outputs, state)
    holders = holders_of(tensors, views, state)
    rest = live_tensors(rest, outputs)
    temporaries = state.origins.keys() - holders.keys() - set(outputs)
    temporaries -= {tensor.buffer for tensor in rest if _stands_alone(tensor.body)}
    folded, loops = _choose_folded(rest, temporaries, state)
    kept = {tensor.buffer: tensor for tensor in rest if tensor.buffer not in folded}
    limit_tensors(len(kept))
    names = final_names(tensors, kept, outputs, holders, state)
    buffers = {buffer: replace(buffer, name=names[buffer]) for buffer in kept if buffer in names}

    def rename(node: Expr) -> Expr:
        if isinstance(node, Element) and node.buffer in buffers:
            return Element(buffers[node.buffer], node.indices)
        return node

    result = []
    for buffer, tensor in kept.items():
        axes, body = tensor.axes, transform(_expanded(tensor.body, folded), rename)
        if buffer in names:
            axes = _named_axes(tensor, body, names[buffer], loops.get(buffer))
            body = ir.substitute(body, dict(zip(tensor.axes, axes)))
        is_as_written = buffer not in names and body is tensor.body
        result.append(
            Computed(buffers.get(buffer, buffer), axes, body if is_as_written else simplify_reads(body))
        )
    outputs = tuple([buffers.get(buffer, buffer) for buffer in outputs])
    return live_tensors(result, outputs), outputs


def live_tensors(tensors: Sequence[Computed], outputs: tuple[Buffer, ...]) -> list[Computed]:
    """Dead code elimination: the tensors that the outputs depend on."""
    needed = set(outputs)
    for tensor in reversed(tensors):
        if tensor.buffer in needed:
            needed |= tensor.body.buffers
    return [tensor for tensor in tensors if tensor.buffer in needed]


def _reads(body: Expr) -> list[Element]:
    return [node for node in postorder(body, lambda node: node.buffers) if isinstance(node, Element)]


def _reductions(body: Expr) -> list[Reduce]:
    return [node for node in postorder(body, lambda node: node.nesting) if isinstance(node, Reduce)]


def _stands_alone(body: Expr) -> bool:
    """Whether it has a loop that must stay a tensor's own."""
    return bool(ir.nodes_of_kind(body, (ir.Scan, ir.Scatter, ir.Ranked, ir.Iterate)))


def _instance(tensor: Computed, cell: Sequence[Expr]) -> Expr:
    """The tensor's expression at a cell."""
    return ir.substitute(tensor.body, dict(zip(tensor.axes, cell)))


def _tidy(node: Expr) -> Expr:
    """The node without a conversion that substitution has made needless."""
    # A rounding to 16 bits stays, as the tensor that it reads may turn out to be kept in float32.
    if isinstance(node, Cast) and node.dtype.computed_as is node.dtype:
        node = cast(node.value, node.dtype)
    return recovered(node)


def _substitute_views(
    tensors: Sequence[Computed], outputs: tuple[Buffer, ...], state: TraceState
) -> tuple[dict[Buffer, Computed], list[Computed]]:
    """The views, and the other tensors, which no longer read any view."""
    views: dict[Buffer, Computed] = {}
    rest = []

    def put_in(node: Expr) -> Expr:
        if isinstance(node, Element) and node.buffer in views:
            return transform(_instance(views[node.buffer], node.indices), _tidy)
        return _tidy(node)

    for tensor in tensors:
        if not views.keys().isdisjoint(tensor.body.buffers):
            tensor = replace(tensor, body=simplify_reads(transform(tensor.body, put_in)))
        body, origin = tensor.body, state.origins.get(tensor.buffer)
        is_formula = not (body.buffers or body.dtype.is_float) and body.size <= _LARGEST_FORMULA
        is_free = origin is not None and (origin.is_view or is_formula) and not _reductions(body)
        is_free = is_free and not _stands_alone(body)
        is_small = body.nesting < MAX_NESTING // 5 and body.divisions <= _MOST_DIVISIONS
        if is_free and is_small and tensor.buffer not in outputs:
            views[tensor.buffer] = tensor
        else:
            rest.append(tensor)
    return views, rest


def _choose_folded(
    tensors: Sequence[Computed], temporaries: set[Buffer], state: TraceState
) -> tuple[dict[Buffer, Computed], dict[Buffer, Sequence[str] | None]]:
    """The tensors to substitute into their one reader, and the names of loops that are not the default."""
    reads = {tensor.buffer: _reads(tensor.body) for tensor in tensors}
    places = Counter(read.buffer for own in reads.values() for read in own)
    by_buffer = {tensor.buffer: tensor for tensor in tensors}
    loops: dict[Buffer, Sequence[str] | None] = {buffer: x.loops for buffer, x in state.origins.items()}
    folded: dict[Buffer, Computed] = {}
    heights: dict[Buffer, Height] = {}
    reducing: set[Buffer] = set()
    computing: set[Buffer] = set()
    for tensor in tensors:
        buffer, body = tensor.buffer, tensor.body
        height = Height(body.depth, body.nesting, 0)
        if (reductions := _reductions(body)) or _stands_alone(body):
            reducing.add(buffer)
        if _computes(body):
            computing.add(buffer)
        for read in reversed(reads[buffer]):
            if read.buffer not in temporaries or places[read.buffer] > 1:
                continue
            depth, nesting, reshapes = heights[read.buffer]
            merged = Height(body.depth + depth, body.nesting + nesting, reshapes + bool(read.divisions))
            if not merged.fits() or (read.buffer in computing and _is_reused(read, tensor, reductions)):
                continue
            if read.buffer in reducing:
                if buffer in reducing or buffer not in state.origins or not _is_one_to_one(read, tensor):
                    continue
                reducing.add(buffer)
                by_index = dict(zip(read.indices, loops[read.buffer] or ()))
                if by_index and not loops[buffer]:
                    loops[buffer] = [by_index.get(axis, axis.name) for axis in tensor.axes]
            if read.buffer in computing:
                computing.add(buffer)
            folded[read.buffer], height = by_buffer[read.buffer], Height(*map(max, height, merged))
        heights[buffer] = height
    return folded, loops


def _computes(body: Expr) -> bool:
    """Whether it does arithmetic on data, beyond moving, padding and converting it."""
    nodes = postorder(body, lambda node: not isinstance(node, Element))
    return any(isinstance(node, Apply) and (node.buffers or node.dtype.is_float) for node in nodes)


def _is_reused(read: Element, reader: Computed, reductions: Sequence[Reduce]) -> bool:
    """Whether a reduction reads each element many times, as it does an operand of `@`."""
    inner = [axis for node in reductions if read.buffer in node.buffers for axis in node.axes]
    steps = volume(axis.stop for axis in (*reader.axes, *inner) if axis.stop is not None)
    return bool(inner) and steps > _MOST_REUSE * volume(read.buffer.shape)


def _is_one_to_one(read: Element, reader: Computed) -> bool:
    """Whether the reader takes as many elements as there are, each by its own position."""
    uses_all = all(axis in read.variables or axis.stop is ONE for axis in reader.axes)
    is_gather = any(index.buffers for index in read.indices)
    return uses_all and not is_gather and product(read.buffer.shape) is product(reader.buffer.shape)


def _expanded(body: Expr, folded: Mapping[Buffer, Computed]) -> Expr:
    """The expression with the folded tensors in it. It goes from reader to read, so each is visited once."""
    if folded.keys().isdisjoint(body.buffers):
        return body
    done: dict[Expr, Expr] = {}
    instances: dict[Expr, Expr] = {}

    def is_folded(node: Expr) -> bool:
        return isinstance(node, Element) and node.buffer in folded

    def waiting(root: Expr) -> list[Expr]:
        return [
            x for x in postorder(root, lambda node: not is_folded(node)) if is_folded(x) and x not in done
        ]

    def finished(root: Expr) -> Expr:
        return transform(root, lambda x: done[x] if x in done else _tidy(x), lambda x: not is_folded(x))

    pending = waiting(body)  # a stack of its own, as a chain can be long
    while pending:
        read = pending[-1]
        assert isinstance(read, Element)
        if read not in instances:
            cell = [index if isinstance(index, Var) else simplify(index) for index in read.indices]
            instances[read] = _instance(folded[read.buffer], cell)
        if needed := waiting(instances[read]):
            pending += needed
        else:
            done[pending.pop()] = finished(instances[read])
    return finished(body)


def _named_axes(tensor: Computed, body: Expr, name: str, loops: Sequence[str] | None) -> tuple[Var, ...]:
    """The tensor's own axes, with names that none of its reductions has."""
    nodes = ir.nodes_of_kind(body, (Reduce, ir.Scatter))
    taken = {axis.name for node in nodes if isinstance(node, Reduce | ir.Scatter) for axis in node.axes}
    rank = len(tensor.axes)
    wanted = loops or [loop for loop in default_loops(rank + len(taken)) if loop not in taken]
    return tuple(
        [ir.variable(claim_name(x, taken), 0, axis.stop, f"{name}[]") for x, axis in zip(wanted, tensor.axes)]
    )
