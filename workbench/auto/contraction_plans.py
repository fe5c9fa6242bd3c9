"""Decides, for each contraction, which template takes it and what is computed in its launch."""

import math
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from workbench import ir
from workbench.auto.analysis import Computation, volume
from workbench.auto.attention_fusion import plan_attention
from workbench.auto.axis_splitting import with_split_axes
from workbench.auto.builder import ScheduleBuilder
from workbench.auto.fusion import Uses, computations_of, readers_of, with_epilogues
from workbench.auto.hosting import Hosting, best_hosting
from workbench.auto.implicit_gemm import plan_implicit_gemm
from workbench.auto.operands import OperandPlanner, is_tiled, suits_tensor_cores
from workbench.auto.sides import LEAST_REUSE, Sides
from workbench.auto.templates.attention import inlined_scores
from workbench.auto.templates.contractions import MOST_OPERANDS, Contraction
from workbench.auto.templates.convolutions import Convolution, drivers_in
from workbench.auto.templates.row_sweeps import term_reads
from workbench.errors import ScheduleError
from workbench.ir import Buffer
from workbench.ir.names import fresh_name

_MOST_FUSED_DEPTH = 256  # a deeper matmul takes so long that storing its results costs little


@dataclass
class ContractionPlans:
    """The outcome of `plan_contractions`, by the tensors' names."""

    tiled: set[str] = field(default_factory=set)
    recomputed: set[str] = field(default_factory=set)  # operands that are computed as tiles are filled
    producers: dict[str, str] = field(default_factory=dict)  # for a reduction, the contraction inside it
    kept: set[str] = field(default_factory=set)  # those of them that it also stores
    # For a convolution on boxes of pixels: the names of its row, column and depth axes.
    boxed: dict[str, tuple[str, ...]] = field(default_factory=dict)

    @property
    def names(self) -> set[str]:
        return {*self.tiled, *self.recomputed, *self.producers}


def narrow_shared_operands(build: ScheduleBuilder) -> None:
    """Round a tensor as it is stored, where several reads would each need a rounded copy for tensor cores."""
    nodes = (node for nest in build.schedule.state.nests.values() for node in ir.postorder(nest.tensor.body))
    reads = Counter(
        node.value.buffer.name
        for node in nodes
        if isinstance(node, ir.Roundable)
        and isinstance(node.value, ir.Element)
        and ir.matrix_instruction(node.to, build.target.capability)
    )
    for name in (name for name, count in reads.items() if count > 1):
        with suppress(ScheduleError):  # another read needs all its digits
            build.take("narrow", name)
            dtype = build.schedule.state.buffer("narrow", name).dtype
            build.note(f"{name} is stored as {dtype}, as in NumPy, since it is several products' operand.")


def uncover_contractions(build: ScheduleBuilder) -> None:
    """Simplify the reductions that only a mask or a factor of each result keeps from being contractions."""
    for comp in computations_of(build.schedule):
        if comp.reducing and not is_tiled(comp) and len(term_reads(comp)) > 2:
            trial = ScheduleBuilder(build.schedule, build.target, build.may_stage, build.knob, "")
            OperandPlanner(trial, comp).simplify()
            if trial.notes and is_tiled(
                with_split_axes(trial.schedule, Computation.of(trial.schedule.state, comp.name))[1]
            ):
                build.schedule = trial.schedule
                build.notes += trial.notes


def plan_contractions(build: ScheduleBuilder, comps: list[Computation], may_fuse: bool) -> ContractionPlans:
    """Prepare each contraction, last first, since an operand can become the epilogue of an earlier one."""
    plans, readers, pending = ContractionPlans(), readers_of(comps), {comp.name: comp for comp in comps}
    while pending:
        comp = pending.popitem()[1]
        if inlined_scores(comp) is not None:
            plans.producers[comp.name], planners = plan_attention(build, comp)
            plans.tiled.add(plans.producers[comp.name])
            for planner in planners:
                plans.recomputed.update(planner.recomputed)
                for name in planner.stored:
                    _add_operand(build, Computation.of(build.schedule.state, name), comp, pending, readers)
            continue
        if not is_tiled(comp):
            continue
        uses = [reader for reader, _ in readers[comp.buffer]] if may_fuse else []
        hosts = [r for r in uses if r.reducing and not is_tiled(r) and r.name not in plans.names]
        others = len(uses) + (comp.buffer in build.schedule.graph.outputs) - len(hosts)
        tails = [r for r in uses if not r.reducing and r.name not in plans.names] if others == 1 else []
        hosting, stored = _plan(build, comp, hosts, others, bool(tails), plans)
        for name in stored:
            _add_operand(build, Computation.of(build.schedule.state, name), comp, pending, readers)
        if hosting.takes_epilogue and (merged := _with_epilogue(build, comp.name, tails[0].name)):
            pending[merged.name] = merged
    return plans


def _with_epilogue(build: ScheduleBuilder, name: str, reader: str) -> Computation | None:
    """Merge a convolution into the one reader that its duplicates have left, if it stays a convolution."""
    schedule = with_epilogues(build.schedule, Computation.of_all(build.schedule.state, [name, reader]))
    schedule, merged = with_split_axes(schedule, Computation.of(schedule.state, reader))
    if name in schedule.state.nests or not Convolution.direct(merged):
        return None
    build.schedule = schedule
    return merged


def _add_operand(
    build: ScheduleBuilder,
    operand: Computation,
    reader: Computation,
    pending: dict[str, Computation],
    readers: dict[Buffer, Uses],
) -> None:
    """Make a stored operand the epilogue of the reduction that it reads, if it can be, and plan it next."""
    sources = [pending[b.name] for b in operand.reads_of if b.name in pending and len(readers[b]) == 1]
    build.schedule, operand = with_split_axes(build.schedule, operand)
    build.schedule = with_epilogues(build.schedule, [*sources, operand])
    build.schedule, operand = with_split_axes(
        build.schedule, Computation.of(build.schedule.state, operand.name)
    )
    merged = [pending.pop(source.name) for source in sources if source.name not in build.schedule.state.nests]
    for tensor in (tensor for source in merged for tensor in source.reads_of):
        readers[tensor] = [(operand if other in merged else other, read) for other, read in readers[tensor]]
    pending[operand.name], readers[operand.buffer] = operand, [(reader, operand.store)]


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
    build: ScheduleBuilder,
    comp: Computation,
    readers: list[Computation],
    others: int,
    has_epilogue: bool,
    plans: ContractionPlans,
) -> tuple[Hosting, list[str]]:
    """Prepare one contraction, or say why it gets no tiles. Also returns the new tensors to be stored.

    `readers` are the reductions that might compute it, and `others` counts its other uses.
    """
    before, notes, planner = build.schedule, len(build.notes), OperandPlanner(build, comp)
    try:
        boxed = _on_boxes(planner)
        hosting = Hosting() if boxed else _prepare(planner, readers, others, has_epilogue)
        is_ready = (
            boxed
            or hosting.hosts
            or Contraction.of(planner.comp.with_aliases())
            or Convolution.direct(planner.comp)
        )
        reason = "" if is_ready else f"its terms are not made of {MOST_OPERANDS} or fewer operands"
        names = _one_for_each_host(build, comp.name, hosting) if is_ready else []
    except ScheduleError as error:
        reason = error.reason
    if reason:
        build.schedule, build.notes[notes:] = before, []
        build.note(f"{comp.name} reuses its reads as a matmul does, but it gets no tiles, as {reason}.")
        return Hosting(), []
    plans.tiled.update([comp.name, *names])
    plans.boxed.update({comp.name: boxed} if boxed else {})
    plans.recomputed.update(planner.recomputed)
    plans.producers.update(zip([host.name for host in hosting.hosts], names))
    plans.kept.update(names if hosting.keeps else ())
    return hosting, planner.stored


def _one_for_each_host(build: ScheduleBuilder, name: str, hosting: Hosting) -> list[str]:
    """The name of the tensor that each host computes: a duplicate, unless no other launch computes it."""
    names = []
    for host in hosting.hosts:
        if host is hosting.hosts[-1] and not hosting.has_own_launch:
            names.append(name)
        else:
            names.append(fresh_name(f"{name}_again", build.schedule.state.names))
            build.take("duplicate", name, names[-1], reader=host.name)
            build.note(f"{name} is computed again for {host.name}, as that costs less than reading it back.")
    return names


def _on_boxes(planner: OperandPlanner) -> tuple[str, ...] | None:
    """Prepare a convolution that tensor cores can run on boxes of its image, and name its matmul's axes."""
    sides = Sides.of(planner.comp)
    on_cores = sides and sides.reuse >= LEAST_REUSE and suits_tensor_cores(sides, planner.build.target)
    convolution = Convolution.of(planner.comp) if on_cores else None
    return plan_implicit_gemm(planner, convolution) if convolution else None


def _prepare(planner: OperandPlanner, readers: list[Computation], others: int, has_epilogue: bool) -> Hosting:
    """Bring the contraction to its template's form, and choose the launches that compute it."""
    direct = Convolution.direct(planner.comp)
    if not direct or direct.phases == 1:  # the mask of a transposed convolution is what skips its zeros
        planner.simplify()
    if not (sides := Sides.of(planner.comp)):
        return Hosting()
    convolution, direct = Convolution.of(planner.comp), Convolution.direct(planner.comp)
    on_cores = suits_tensor_cores(sides, planner.build.target) and sides.reuse >= LEAST_REUSE
    is_shallow = convolution and not convolution.taps and volume(planner.comp.reducing) <= _MOST_FUSED_DEPTH
    if convolution and not on_cores and (direct or (is_shallow and len(readers) == 1 and not others)):
        hosting = best_hosting(convolution, readers, others, has_epilogue, planner.build.target)
        if hosting.hosts or (direct and hosting.clocks < math.inf):
            planner.for_convolution(convolution)
            # Weights that are now a plain read may count as the image, which changes what a host must drive.
            after = Convolution.of(planner.comp)
            if planner.comp is convolution.computation or all(
                after and drivers_in(host, after) for host in hosting.hosts
            ):
                return hosting
            return _prepare(planner, readers, others, has_epilogue)
    planner.for_matmul(sides)
    return Hosting()
