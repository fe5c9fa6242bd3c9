"""Chooses the launches that compute a convolution: its own, or those of the reductions that read it.

Storing a result and reading it back costs as much as about 60 multiply-adds. So a shallow convolution is
best computed in the registers of each reader, even if that computes it twice.
"""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from operator import attrgetter

from workbench.auto.analysis import Computation, is_symbolic, volume
from workbench.auto.axis_splitting import with_split_axes
from workbench.auto.builder import ScheduleBuilder
from workbench.auto.operands import suits_tensor_cores
from workbench.auto.sides import Sides
from workbench.auto.templates.convolution_costs import LAUNCH_SECONDS, least_clocks
from workbench.auto.templates.convolutions import Convolution, drivers_in, inner_axes
from workbench.targets import Target

_MOST_FUSED_TERMS = 1 << 25  # of a reader; each tile of them is a block along blockIdx.y
_SHALLOW = 400  # products for each result; beyond that, a pass over the results adds little
_STORING = 1.1  # what a launch takes if it stores the convolution too


@dataclass(frozen=True, slots=True)
class Hosting:
    """Where a convolution is computed, and the clocks that this is estimated to take."""

    hosts: tuple[Computation, ...] = ()  # the reductions that compute it
    has_own_launch: bool = True
    keeps: bool = False  # whether its one host also stores it
    takes_epilogue: bool = False  # whether its own launch is that of its one elementwise reader
    clocks: float = math.inf


def best_hosting(
    convolution: Convolution, readers: list[Computation], others: int, has_epilogue: bool, target: Target
) -> Hosting:
    """The cheapest way to serve the `readers`, which are reductions, and a number of `others`.

    `has_epilogue` says that there is one other, and that it could be the convolution's epilogue.
    """
    comp = convolution.computation
    read = _pass_clocks(comp, target)
    alone = max(least_clocks(convolution, comp, target), read) + LAUNCH_SECONDS * target.clock_hz
    # Reductions of one shape would share a launch and one read, so none of them gains by hosting.
    shapes = Counter(reader.buffer.shape for reader in readers)
    fused = {
        reader: clocks
        for reader in readers
        if shapes[reader.buffer.shape] == 1
        and (clocks := _fused_clocks(convolution, reader, target)) < math.inf
    }
    copies = [reader for reader in fused if not inner_axes(reader)]  # `duplicate` refuses the others
    cheaper = {reader: fused[reader] for reader in copies if fused[reader] < read}
    options = [Hosting(tuple(cheaper), clocks=alone + sum(cheaper.get(r, read) for r in readers))]
    if fused and not others and set(readers[:-1]) <= set(copies) and readers[-1] in fused:
        options.append(Hosting(tuple(readers), False, clocks=sum(fused.values())))
    if has_epilogue and copies and len(copies) == len(readers):  # the epilogue's own read and write are saved
        options.append(
            Hosting(tuple(readers), takes_epilogue=True, clocks=alone + sum(fused.values()) - 2 * read)
        )
    # The first reader can store it for the others, if it meets every element.
    if readers and (first := readers[0]) in copies and (others or len(readers) > 1):
        [element] = first.reads_of[comp.buffer]
        if first.cell is None and first.footprint(element) == math.prod(comp.buffer.static_shape or (0,)):
            clocks = max(_STORING * fused[first], read) + read * (len(readers) - 1)
            options.append(Hosting((first,), False, True, clocks=clocks))
    return min(options, key=attrgetter("clocks"))


def could_host(build: ScheduleBuilder, reader: Computation, tensors: Mapping[str, Computation]) -> bool:
    """Whether a reduction reads a convolution that is shallow enough to gain by being computed inside it."""
    if not (convolution := _shallow_convolution(build, reader, tensors)):
        return False
    return _fused_clocks(convolution, with_split_axes(build.schedule, reader)[1], build.target) < math.inf


def hosts_better(
    build: ScheduleBuilder, pool: Computation, reader: Computation, tensors: Mapping[str, Computation]
) -> bool:
    """Whether a convolution is best computed in the `reader` of its pooling, with that pooling inlined."""
    if not reader.reducing or not (convolution := _shallow_convolution(build, pool, tensors)):
        return False
    comp, target, trial = convolution.computation, build.target, build.schedule.inline(pool.name)
    if pool.name not in trial.state.inlined:
        return False
    chain = with_split_axes(trial, Computation.of(trial.state, reader.name))[1]
    most = _fused_clocks(convolution, with_split_axes(build.schedule, pool)[1], target)
    most += _pass_clocks(pool, target) + LAUNCH_SECONDS * target.clock_hz
    if sum(comp.buffer in other.reads_of for other in tensors.values()) > 1:  # it would be computed twice
        most = min(most, _pass_clocks(comp, target))
    return _fused_clocks(convolution, chain, target) < most < math.inf


def _shallow_convolution(
    build: ScheduleBuilder, reader: Computation, tensors: Mapping[str, Computation]
) -> Convolution | None:
    """The first direct convolution that is read, if it has few products for each result."""
    for tensor in reader.reads_of:
        if (comp := tensors.get(tensor.name)) and comp.reducing:
            comp = with_split_axes(build.schedule, comp)[1]
            convolution, sides = Convolution.direct(comp), Sides.of(comp)
            if convolution and sides and not suits_tensor_cores(sides, build.target):
                return convolution if volume(comp.reducing) <= _SHALLOW * convolution.phases else None
    return None


def _pass_clocks(comp: Computation, target: Target) -> float:
    """The clocks to write a tensor to memory, or to read it."""
    return volume(comp.spatial) * comp.buffer.dtype.itemsize / target.bandwidth * target.clock_hz


def _fused_clocks(convolution: Convolution, reader: Computation, target: Target) -> float:
    """The clocks of a reader's launch with the convolution inside it, or infinity if it cannot be there."""
    drivers = drivers_in(reader, convolution)
    if not drivers or convolution.filters not in drivers or convolution.pixels[-1].axis not in drivers:
        return math.inf
    if is_symbolic(reader.reducing) or volume(reader.reducing) > _MOST_FUSED_TERMS:
        return math.inf
    return least_clocks(convolution, reader, target)
