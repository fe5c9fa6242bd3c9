"""Splitting the axes that are read through // and %, so that the templates see linear indices.

Reshapes, groups and packed data all index that way. With `c` split by 8, `M[c // 8]` becomes `M[c]`.
"""

from collections.abc import Iterator

from workbench import ir
from workbench.arith import known_factor, linear, simplify
from workbench.auto.analysis import Computation, extent, volume
from workbench.auto.builder import AnySchedule, split_step
from workbench.schedule.loop_nest import loop_names

_MOST_SPLITS = 8  # of one tensor
_MOST_PHASES = 8  # the largest stride of a transposed convolution that gets a loop over its phases


def with_split_axes(
    schedule: AnySchedule, comp: Computation, only_spatial: bool = False
) -> tuple[AnySchedule, Computation]:
    """Split a tensor's loops until no split would remove a division from its reads."""
    for _ in range(0 if comp.is_irregular else _MOST_SPLITS):
        if not (options := [x for x in _splits(comp) if x[1] in comp.spatial or not only_spatial]):
            break
        factor, axis = max(options, key=lambda option: (option[0], volume(option[1:]), option[1].name))
        nest = schedule.state.nests[comp.name]
        name = {root: loop.name for root, loop in nest.roots}.get(axis, axis.name)
        [inner] = loop_names([f"{name}_in"], nest.loops)
        schedule = split_step(f"{comp.name}.{name}", factor, inner).take(schedule)
        comp = Computation.of(schedule.state, comp.name)
    return schedule, comp


def _splits(comp: Computation) -> Iterator[tuple[int, ir.Var]]:
    """Each factor and axis whose split takes that axis's outer part out of a division."""
    reads = [read for read in comp.reads if read.divisions]
    # With no reduction only the address matters, and in that of a plain reshape the divisions cancel.
    indices = [i for read in reads for i in (read.indices if comp.reducing else [simplify(read.offset)])]
    nodes = [(index, node) for index in indices for node in ir.postorder(index, lambda node: node.divisions)]
    for index, node in nodes:
        match node:
            case ir.Apply("floordiv" | "mod", (value, ir.Const(divisor))) if (
                divisor > 1 and not value.buffers
            ):
                has_taps = not index.variables.isdisjoint(comp.reducing) and divisor <= _MOST_PHASES
                for axis, step in linear(value).terms.items():
                    factor = divisor // abs(step)
                    if (
                        isinstance(axis, ir.Var)
                        and axis in comp.spatial + comp.reducing
                        and divisor % step == 0
                    ):
                        divides = known_factor(extent(axis)) % factor == 0
                        is_tap = (
                            has_taps
                            and axis in comp.reducing
                            and not value.variables.isdisjoint(comp.spatial)
                        )
                        fits = not is_tap if divides else has_taps and axis in comp.spatial
                        if fits and 1 < factor < volume([axis]):
                            yield factor, axis
