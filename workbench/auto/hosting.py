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
from workbench.auto.templates.convolution_costs import least_clocks
from workbench.auto.templates.convolutions import Convolution, drivers_in
from workbench.targets import Target

_MOST_FUSED_TERMS = 1 << 25  # of a reader; each tile of them is a block along blockIdx.y
_SHALLOW = 400  # products for each result; beyond that, a pass over the results adds little
_LAUNCH_SECONDS = 2e-6
_STORING = 1.1  # what a launch takes if it stores the convolution too


@dataclass(frozen=True, slots=True)
class Hosting:
    """Where a convolution is computed, and the clocks that this is estimated to take."""

    hosts: tuple[Computation, ...] = ()  # the reductions that compute it
    has_own_launch: bool = True
    keeps: bool = False  # whether its one host also stores it
    clocks: float = math.inf


def best_hosting(
    convolution: Convolution, readers: list[Computation], others: int, target: Target
) -> Hosting:
    """The cheapest way to serve the `readers`, which are reductions, and a number of `others`."""
    comp = convolution.computation
    one_pass = volume(comp.spatial) * comp.buffer.dtype.itemsize / target.bandwidth * target.clock_hz
    read = one_pass + _LAUNCH_SECONDS * target.clock_hz
    alone = max(least_clocks(convolution, comp, target), one_pass)
    # Reductions of one shape would share a launch and one read, so none of them gains by hosting.
    shapes = Counter(reader.buffer.shape for reader in readers)
    fused = {
        reader: clocks
        for reader in readers
        if shapes[reader.buffer.shape] == 1
        and (clocks := _fused_clocks(convolution, reader, target)) < math.inf
    }
    cheaper = tuple(reader for reader, clocks in fused.items() if clocks < read)
    options = [Hosting(cheaper, clocks=alone + sum(min(fused.get(r, math.inf), read) for r in readers))]
    if fused and len(fused) == len(readers) and not others:
        options.append(Hosting(tuple(readers), False, clocks=sum(fused.values())))
    # The first reader can store it for the others, if it meets every element.
    if readers and (first := readers[0]) in fused and (others or len(readers) > 1):
        [element] = first.reads_of[comp.buffer]
        if first.cell is None and first.footprint(element) == math.prod(comp.buffer.static_shape or (0,)):
            clocks = max(_STORING * fused[first], one_pass) + read * (len(readers) - 1)
            options.append(Hosting((first,), False, True, clocks))
    return min(options, key=attrgetter("clocks"))


def could_host(build: ScheduleBuilder, reader: Computation, tensors: Mapping[str, Computation]) -> bool:
    """Whether a reduction reads a convolution that is shallow enough to gain by being computed inside it."""
    for tensor in reader.reads_of:
        if (comp := tensors.get(tensor.name)) and comp.reducing:
            comp = with_split_axes(build.schedule, comp)[1]
            convolution, sides = Convolution.direct(comp), Sides.of(comp)
            if convolution and sides and not suits_tensor_cores(sides, build.target):
                is_shallow = volume(comp.reducing) <= _SHALLOW * convolution.phases
                split = with_split_axes(build.schedule, reader)[1]
                return is_shallow and _fused_clocks(convolution, split, build.target) < math.inf
    return False


def _fused_clocks(convolution: Convolution, reader: Computation, target: Target) -> float:
    """The clocks of a reader's launch with the convolution inside it, or infinity if it cannot be there."""
    drivers = drivers_in(reader, convolution)
    if not drivers or convolution.filters not in drivers or convolution.pixels[-1].axis not in drivers:
        return math.inf
    if is_symbolic(reader.reducing) or volume(reader.reducing) > _MOST_FUSED_TERMS:
        return math.inf
    return least_clocks(convolution, reader, target)
