"""Steps that save passes over memory: inlining short reductions, online sums, and stacking siblings."""

from collections.abc import Collection, Hashable
from contextlib import suppress
from functools import reduce
from operator import or_

from workbench import ir
from workbench.arith import simplify
from workbench.auto.analysis import Computation, FusionGroup, aligned_width, is_symbolic, volume
from workbench.auto.axis_splitting import with_split_axes
from workbench.auto.builder import ScheduleBuilder
from workbench.auto.fusion import Uses, computations_of, readers_of, with_epilogues
from workbench.auto.hosting import could_host, hosts_better
from workbench.auto.operands import is_tiled
from workbench.auto.row_fusion import groups_of
from workbench.auto.templates.elementwise import is_long
from workbench.auto.templates.reductions import rereads_cheaply
from workbench.auto.templates.row_sweeps import MOST_SHARING, term_reads
from workbench.errors import ScheduleError
from workbench.schedule.primitives.online import one_pass_sums
from workbench.schedule.primitives.stack import why_not_stackable
from workbench.schedule.reductions import extents_of, non_unit, reductions_in
from workbench.wording import listed

_MOST_INNER_TERMS = 16  # a longer reduction's results are so few that storing them costs little
_MOST_NESTED_TERMS = 64  # of short reductions inside each other
_MOST_REPEATS = 8  # of a short reduction that is far larger than its inputs, as all pairs' distances are


def inline_short_reductions(build: ScheduleBuilder) -> None:
    """Compute a reduction of a few terms where it is read, if that costs less than storing it."""
    if not any(map(_is_short, (nest.reduction_axes for nest in build.schedule.state.nests.values()))):
        return
    comps = computations_of(build.schedule)
    readers, inlined = readers_of(comps), dict[ir.Buffer, int]()
    by_name, hosts = {comp.name: comp for comp in comps}, set[Computation]()
    for comp in comps:
        terms = volume(comp.reducing) * max((inlined.get(read.buffer, 1) for read in comp.reads), default=1)
        uses = readers[comp.buffer] if comp.buffer not in build.schedule.graph.outputs else []
        if not (_is_short(comp.reducing) and terms <= _MOST_NESTED_TERMS and uses) or comp in hosts:
            continue
        if len(uses) == 1 and hosts_better(build, comp, uses[0][0], by_name):
            hosts.add(uses[0][0])
        elif not _pays_to_inline(comp, uses, terms) or could_host(build, comp, by_name):
            continue
        build.take("inline", comp.name)
        inlined[comp.buffer] = terms
        build.note(f"{comp.name} is computed where it is read, as it has only {terms} terms.")


def _is_short(axes: tuple[ir.Var, ...]) -> bool:
    return bool(axes) and volume(axes) <= _MOST_INNER_TERMS and not is_symbolic(axes)


def _pays_to_inline(comp: Computation, uses: Uses, terms: int) -> bool:
    """Whether only long reductions read it, and they repeat none of its work or else save much memory."""
    if any(
        reader.is_irregular or is_tiled(reader) or not is_long(reader) or read not in term_reads(reader)
        for reader, read in uses
    ):
        return False
    size = volume(comp.spatial)
    repeats = sum(volume(reader.spatial + reader.reducing) for reader, _ in uses) / size
    if all(comp.footprint(read) * MOST_SHARING <= size for read in comp.reads):
        return repeats <= _MOST_REPEATS * (len(uses) if volume(comp.reducing) <= MOST_SHARING else 0)
    # A large window saves little, so it must come in whole vectors.
    runs = [
        (read, volume(read.indices[-1].variables.intersection(comp.reducing)))
        for read in comp.main_reads
        if read.indices
    ]
    is_wide = terms <= MOST_SHARING or all(aligned_width(read.buffer) % run == 0 for read, run in runs)
    return repeats <= 1 and is_wide and not is_tiled(comp)


def share_passes(build: ScheduleBuilder, inlines_outputs: bool) -> None:
    """Take `online` and `stack` steps for the reductions whose rows would each come from memory."""
    state = build.schedule.state
    if sum(bool(nest.reduction_axes) for nest in state.nests.values()) < 2:
        return
    comps = computations_of(build.schedule)
    dependent = [comp for comp in comps if comp.reducing and not comp.is_irregular and _firsts(comp, build)]
    if not dependent and not _siblings(comps):
        return
    cached, by_name = _cached_rows(build, comps), {comp.name: comp for comp in comps}
    for comp in dependent:
        firsts = _firsts(comp, build)
        is_cached = comp.name in cached and all(cached.get(name) is cached[comp.name] for name in firsts)
        # A cached row that is written back whole is read from memory once in any case.
        is_rewritten = is_cached and volume(cached[comp.name].root.spatial) >= volume(
            comp.spatial + comp.reducing
        )
        hosts = not is_rewritten and any(could_host(build, by_name[name], by_name) for name in firsts[:1])
        if (hosts or not is_cached) and _gains_from_one_pass(build, comp):
            build.take("online", comp.name, **({"shifted": False} if hosts else {}))
            why = (
                "it can then run in the convolution's launch" if hosts else "its rows do not stay on the chip"
            )
            build.note(f"{comp.name} does not wait for {listed(firsts)}, as {why}.")
            for name in (comp.name, *firsts):
                cached.pop(name, None)
    if build.schedule.state is not state:
        build.schedule = with_epilogues(build.schedule, computations_of(build.schedule))
        comps = computations_of(build.schedule)
    for siblings in _siblings(comps, cached):
        with suppress(ScheduleError):  # an epilogue may have had its loops split
            _stack(build, [comp.name for comp in siblings], inlines_outputs)


def _gains_from_one_pass(build: ScheduleBuilder, comp: Computation) -> bool:
    """Whether `online` applies, and would not take an exponential again for each column of a product."""
    sums = one_pass_sums(build.schedule.state, comp.name).values()
    totals = [total for value in sums for total in reductions_in(value)]
    exponents = [total.term[0] for total in totals if isinstance(total.reducer, ir.ExpSumReducer)]
    rows = {var for total in totals for var in total.variables}
    if exponents and is_tiled(with_split_axes(build.schedule, comp)[1]):  # a reshape can hide the columns
        return False
    return bool(totals) and all(x.variables >= rows for x in exponents)


def _firsts(comp: Computation, build: ScheduleBuilder) -> list[str]:
    """The reductions over the same row whose results a reduction's terms need."""
    nests = build.schedule.state.nests
    lengths = extents_of(nests[comp.name].reduction_axes)
    fixed = (read.buffer.name for read in term_reads(comp) if read.variables.isdisjoint(comp.reducing))
    return [n for n in dict.fromkeys(fixed) if n in nests and extents_of(nests[n].reduction_axes) == lengths]


def _cached_rows(build: ScheduleBuilder, comps: list[Computation]) -> dict[str, FusionGroup]:
    """The group of each tensor that row fusion would put in a launch whose rows fit on the chip."""
    trial, tiled = build.schedule, set()
    for comp in comps:
        trial, comp = with_split_axes(trial, comp)
        tiled |= {comp.name} if is_tiled(comp) else set()
    cached: dict[str, FusionGroup] = {}
    for group in groups_of(trial, build.target, True, tiled):
        if group.members and rereads_cheaply(build, group):
            cached |= {comp.name: group for comp in (group.root, *group.members)}
    return cached


def _siblings(comps: list[Computation], apart: Collection[str] = ()) -> list[list[Computation]]:
    """The sets of reductions that make a large read in the same way, and do not wait for each other."""
    bits = {comp.buffer: 1 << place for place, comp in enumerate(comps)}  # sets of tensors are bit masks
    needs: dict[ir.Buffer, int] = {}  # each tensor, with all that it is computed from
    sets: list[list[Computation]] = []
    set_of: dict[Hashable, list[Computation]] = {}  # the latest that makes a read
    for comp in comps:
        needs[comp.buffer] = reduce(
            or_, (needs.get(read.buffer, 0) for read in comp.reads), bits[comp.buffer]
        )
        if not comp.reducing or comp.name in apart or comp.is_irregular or is_tiled(comp):
            continue
        waits_for = reduce(or_, (needs.get(read.buffer, 0) for read in term_reads(comp)), 0)
        keys, siblings = _large_reads(comp), [comp]
        for other in {id(set_of[key]): set_of[key] for key in keys if key in set_of}.values():
            if len(other) + len(siblings) <= MOST_SHARING and not any(
                bits[c.buffer] & waits_for for c in other
            ):
                siblings[:0], other[:] = other, []
        set_of |= {key: siblings for sibling in siblings for key in _large_reads(sibling)}
        sets.append(siblings)
    return [siblings for siblings in sets if len(siblings) > 1]


def _large_reads(comp: Computation) -> list[Hashable]:
    """A reduction's largest reads, in a form that is equal for all reductions that could share them."""
    reads = [read for read in term_reads(comp) if not read.variables.isdisjoint(comp.reducing)]
    axes, size = non_unit(comp.spatial) + comp.reducing, max(map(comp.footprint, reads), default=0)
    common = {axis: ir.variable(f"axis{place}", 0, axis.stop) for place, axis in enumerate(axes)}
    kind = extents_of(axes), len(comp.reducing), comp.buffer.dtype.is_float or comp.buffer.dtype
    return [(simplify(ir.substitute(read, common)), kind) for read in reads if comp.footprint(read) == size]


def _stack(build: ScheduleBuilder, names: list[str], inlines_outputs: bool) -> None:
    """Stack the tensors, and inline them. Outputs keep a small launch, in which the last stores them all."""
    state = build.schedule.state
    if why_not_stackable([state.nests[name] for name in names]):
        return
    build.take("stack", *names)
    buffers = [state.nests[name].tensor.buffer for name in names]
    outputs = [buffer for buffer in buffers if buffer in state.graph.outputs]
    last_of_shape = {output.shape: output for output in outputs}
    for buffer in buffers:
        if buffer not in (last_of_shape.values() if inlines_outputs else outputs):
            build.take("inline", buffer.name)
    build.note(f"{listed(names)} are computed in the same loops, as they read the same rows.")
