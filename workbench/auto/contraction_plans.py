"""Decides, for each contraction, which template takes it and what is computed in its launch."""

from collections.abc import Callable
from dataclasses import dataclass, field

from workbench.auto.analysis import Computation, is_symbolic, volume
from workbench.auto.axis_splitting import with_split_axes
from workbench.auto.builder import ScheduleBuilder
from workbench.auto.fusion import computations_of, readers_of, with_epilogues
from workbench.auto.operands import OperandPlanner, is_tiled
from workbench.auto.sides import LEAST_REUSE, Sides
from workbench.auto.templates.contractions import MOST_OPERANDS, Contraction
from workbench.auto.templates.convolution_tiles import TileSearch
from workbench.auto.templates.convolutions import Convolution, drivers_in, own_drivers
from workbench.errors import ScheduleError
from workbench.targets import Target

_MOST_FUSED_DEPTH = 256  # a deeper matmul takes so long that storing its results costs little
_MOST_FUSED_TERMS = 1 << 21  # of a reader; each tile of them is a block along blockIdx.y


@dataclass
class ContractionPlans:
    """The outcome of `plan_contractions`, by the tensors' names."""

    tiled: set[str] = field(default_factory=set)
    recomputed: set[str] = field(default_factory=set)  # operands that are computed as tiles are filled
    producers: dict[str, str] = field(default_factory=dict)  # for a reduction, the contraction inside it

    @property
    def names(self) -> set[str]:
        return {*self.tiled, *self.recomputed, *self.producers}


def plan_contractions(build: ScheduleBuilder, comps: list[Computation], may_fuse: bool) -> ContractionPlans:
    """Prepare each contraction, last first, since an operand can become the epilogue of an earlier one."""
    plans = ContractionPlans()
    readers, seen = readers_of(comps), set[str]()
    while comp := next((comp for comp in reversed(comps) if comp.name not in seen and is_tiled(comp)), None):
        seen.add(comp.name)
        uses = readers[comp.buffer] if may_fuse and comp.buffer not in build.schedule.graph.outputs else []
        reader = uses[0][0] if len(uses) == 1 and not is_tiled(uses[0][0]) else None
        if _plan(build, comp, None if reader and reader.name in plans.names else reader, plans):
            build.schedule = with_epilogues(build.schedule, computations_of(build.schedule), plans.names)
            comps = split_axes(build, only=lambda comp: comp.name not in plans.names)
            readers = readers_of(comps)
    return plans


def split_axes(
    build: ScheduleBuilder, only: Callable[[Computation], bool] = lambda _: True
) -> list[Computation]:
    """Split the axes of the tensors that `only` accepts, and give all the computations."""
    comps = []
    for comp in computations_of(build.schedule):
        if only(comp):
            build.schedule, comp = with_split_axes(build.schedule, comp)
        comps.append(comp)
    return comps


def _plan(
    build: ScheduleBuilder, comp: Computation, reader: Computation | None, plans: ContractionPlans
) -> bool:
    """Prepare one contraction, or say why it gets no tiles. True if an operand is to be stored."""
    before, notes, planner = build.schedule, len(build.notes), OperandPlanner(build, comp)
    try:
        planner.simplify()
        is_fused = _prepare(planner, reader, build.target)
        is_ready = is_fused or Contraction.of(planner.comp.with_aliases()) or Convolution.direct(planner.comp)
        reason = "" if is_ready else f"its terms are not made of {MOST_OPERANDS} or fewer operands"
    except ScheduleError as error:
        reason = error.reason
    if reason:
        build.schedule, build.notes[notes:] = before, []
        build.note(f"{comp.name} reuses its reads as a matmul does, but it gets no tiles, as {reason}.")
        return False
    plans.tiled.add(comp.name)
    plans.recomputed.update(planner.recomputed)
    if is_fused and reader:
        plans.producers[reader.name] = comp.name
    return bool(planner.stored)


def _prepare(planner: OperandPlanner, reader: Computation | None, target: Target) -> bool:
    """Bring the contraction to its template's form. True if it is to be computed inside its reader."""
    if not (sides := Sides.of(planner.comp)):
        return False
    convolution, direct = Convolution.of(planner.comp), Convolution.direct(planner.comp)
    on_cores = planner.suits_tensor_cores(sides) and sides.reuse >= LEAST_REUSE
    if convolution and not on_cores:
        is_shallow = not convolution.taps and volume(planner.comp.reducing) <= _MOST_FUSED_DEPTH
        own = (
            TileSearch(convolution, own_drivers(convolution), target).least_clocks
            if direct or (reader and is_shallow)
            else None
        )
        is_fused = own is not None and reader is not None and _pays_to_fuse(convolution, reader, own, target)
        if is_fused or (direct and own != float("inf")):
            planner.for_convolution(convolution)
            return is_fused
    planner.for_matmul(sides)
    return False


def _pays_to_fuse(convolution: Convolution, reader: Computation, alone: float, target: Target) -> bool:
    """Whether tiles that suit the reader cost less than the best tiles and a launch to read them back."""
    drivers, comp = drivers_in(reader, convolution), convolution.computation
    if not drivers or convolution.filters not in drivers or convolution.pixels[-1].axis not in drivers:
        return False
    if is_symbolic(reader.reducing) or volume(reader.reducing) > _MOST_FUSED_TERMS:
        return False
    seconds = 2e-6 + 1.5 * volume(comp.spatial) * comp.buffer.dtype.itemsize / target.bandwidth
    return TileSearch(convolution, drivers, target).least_clocks < alone + seconds * target.clock_hz
