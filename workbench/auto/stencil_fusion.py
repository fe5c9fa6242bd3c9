"""Stencil fusion: decides which tensors each thread of a later stencil computes for itself, in registers.

Inlined, a tensor that is read by windows would be computed once for each cell of each window. In a launch of
its own it would go to memory and back. At a thread's tile, only the halo is computed twice.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from workbench import ir
from workbench.arith import simplify
from workbench.auto.analysis import Computation, is_symbolic, volume
from workbench.auto.builder import ScheduleBuilder
from workbench.auto.fusion import computations_of, readers_of
from workbench.auto.operands import is_tiled
from workbench.auto.sides import only_moves
from workbench.auto.templates.elementwise import is_long
from workbench.auto.templates.stencil_tiles import Stencil
from workbench.auto.windows import StencilChain, has_halo
from workbench.schedule import BaseSchedule

_LAUNCH_COST = 64  # operations that take as long as storing an element and loading it again
_LIBRARY_COST = 12  # operations, for a function such as exp
_CHEAP = frozenset(
    ("add", "sub", "mul", "fma", "neg", "abs", "min", "max", "lt", "le", "gt", "ge", "eq", "ne")
)
_MOST_PLACES = 1024  # at which one tensor's reads are followed


def read_by_windows(schedule: BaseSchedule, inlined: Collection[str]) -> set[str]:
    """Of the tensors to be `inlined`, those that do arithmetic and would be read by overlapping windows."""
    comps, kept = computations_of(schedule), set[str]()
    if all(
        isinstance(index, ir.Var | ir.Const)
        for comp in comps
        for read in comp.reads
        for index in read.indices
    ):
        return kept
    # For each tensor, its reads by each tensor that is not inlined, in terms of that one's axes.
    reads: dict[ir.Buffer, dict[Computation, dict[ir.Expr, None]]] = defaultdict(lambda: defaultdict(dict))
    for comp in reversed(comps):
        hosts = reads.pop(comp.buffer, {})
        may_stay = comp.name in inlined and comp.buffer not in schedule.graph.outputs
        if (
            may_stay
            and not only_moves(comp.body)
            and any(_overlap(host, [*own]) for host, own in hosts.items())
        ):
            kept.add(comp.name)
        if comp.name in kept or comp.name not in inlined:
            hosts = {comp: {comp.store: None}}
        for host, cells in hosts.items():
            for cell in list(cells)[:_MOST_PLACES]:
                indices = dict(zip(comp.spatial, cell.operands))
                for read in comp.reads:
                    reads[read.buffer][host][
                        read if host is comp else simplify(ir.substitute(read, indices))
                    ] = None
    return kept


def _overlap(host: Computation, reads: Sequence[ir.Expr]) -> bool:
    """Whether these reads of one tensor make a window that the host's neighbouring results share."""
    if len(reads) == 1 and reads[0].variables.isdisjoint(host.reducing):
        return False
    windows = StencilChain.of(replace(host, body=ir.call("reads", *reads))).windows
    return any(window.overlaps_along(axis) for window in windows for axis in host.spatial) and not is_tiled(
        host
    )


def plan_stencils(
    build: ScheduleBuilder, kept: Collection[str], apart: Collection[str]
) -> dict[str, list[str]]:
    """The producers of each stencil that has any. A `kept` tensor that joins none is inlined if that pays.

    The tensors in `apart` take no part.
    """
    comps = {comp.name: comp for comp in computations_of(build.schedule)}
    readers = {of.name: {comp.name for comp, _ in uses} for of, uses in readers_of([*comps.values()]).items()}
    chains: dict[str, list[str]] = {}
    root_of: dict[str, str] = {}
    for name, comp in reversed(list(comps.items())):
        own = readers.get(name, set())
        if not own or name in apart or comp.buffer in build.schedule.graph.outputs:
            continue
        root, *others = {root_of.get(reader, reader) for reader in own}
        chain = [comp, *(comps[producer] for producer in chains.get(root, []))]
        if not others and root not in apart and _joins(comps[root], chain):
            chains[root], root_of[name] = [producer.name for producer in chain], root
        elif name in kept and not comp.reducing and own.isdisjoint(root_of) and own.isdisjoint(chains):
            repeats = max(len(comps[r].reads_of[comp.buffer]) * volume(comps[r].reducing) for r in own)
            if _operations(comp) * (repeats - 1) <= _LAUNCH_COST:
                build.take("inline", name)
                comps |= {reader: Computation.of(build.schedule.state, reader) for reader in own}
                for tensor in comp.reads_of:
                    readers[tensor.name] = readers[tensor.name] - {name} | own
    return chains


def _joins(root: Computation, producers: list[Computation]) -> bool:
    """Whether the first producer is read by windows, and repeating its halo costs less than a launch."""
    new = producers[0]
    if new.cell is not None or is_long(new) or is_symbolic(new.reducing) or len(new.spatial) == 0:
        return False
    readers = [comp for comp in (root, *producers) if new.buffer in comp.reads_of]
    if not all(has_halo(reader, new.buffer) for reader in readers) or not (
        stencil := Stencil.of(root, producers)
    ):
        return False
    chain = stencil.chain
    windows = [window for window in chain.windows if window.tensor is new.buffer]
    steps = chain.steps({stencil.column: 1})
    if not chain.has_one_tile(new.buffer) or not any(steps[chain.producers[0]].values()):
        return False
    if len(producers) == 1 and not any(w.slides_along(axis) for w in windows for axis in root.spatial):
        return False
    held = {*chain.producer_of, *(window.tensor for window in stencil.inputs)}
    if any(
        read.buffer not in held and any(i.nesting for i in read.indices)
        for read in chain.producers[0].main_reads
    ):
        return False  # its loads would go one by one, a tile apart
    tile = stencil.usual_tile
    cells = math.prod(chain.tiles(tile)[chain.producers[0]][axis] for axis in new.spatial)
    results = math.prod(tile.get(axis, 1) for axis in root.spatial)
    repeats = cells * volume(root.spatial) / (results * volume(new.spatial))
    return _operations(new) * (repeats - 1) <= _LAUNCH_COST


def _operations(comp: Computation) -> int:
    """About how many instructions one element takes, apart from its indices."""
    nodes = ir.postorder(comp.body, lambda node: bool(node.buffers) and not isinstance(node, ir.Element))
    applied = [node for node in nodes if isinstance(node, ir.Apply) and node.buffers]
    cost = sum(1 if _is_cheap(node) else _LIBRARY_COST for node in applied)
    return max(cost, 1) * volume(comp.reducing)


def _is_cheap(node: ir.Apply) -> bool:
    return not node.dtype.is_float or node.op in _CHEAP or (node.op == "div" and not node.args[1].operands)
