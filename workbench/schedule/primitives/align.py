"""The `align` primitive: a loop over a row starts a little early, at the boundary before the row.

With rows of 4,095 floats, row 1 starts 28 bytes into a sector. Its loop then runs from -7, under a guard,
so every vector that a later `split` makes is aligned, and only the two at the ends go lane by lane.
"""

from dataclasses import dataclass
from functools import partial
from math import gcd

from workbench import ir
from workbench.arith import known_factor, simple_form, simplify
from workbench.errors import ScheduleError
from workbench.memory_system import SECTOR
from workbench.schedule.loop_nest import Guard, Loop, LoopIndices, LoopKey
from workbench.schedule.primitives.loops import require_plain
from workbench.schedule.state import State


@dataclass(frozen=True, slots=True, eq=False)
class Shift:
    """The transform `loop = shifted - start % unit`, where `start` is the offset of the row."""

    loop: Loop
    shifted: LoopKey
    start: ir.Expr  # in terms of the other axes
    axes: tuple[tuple[ir.Var, LoopKey], ...]  # those axes, with their loops
    unit: int

    def derive_extents(self, extents: dict[LoopKey, ir.Expr]) -> None:
        most = self.unit - gcd(known_factor(self.start), self.unit)
        extents[self.shifted] = simplify(extents[self.loop.key] + most)

    def recover_indices(self, indices: LoopIndices) -> None:
        row = {axis: indices.origin.get(axis, ir.ZERO) + indices.values[key] for axis, key in self.axes}
        value = simplify(indices.values[self.shifted] - ir.substitute(self.start, row) % self.unit)
        indices.values[self.loop.key] = value
        indices.overshoots.add(self.loop.key)
        indices.guards.append(Guard(simplify(value >= 0), self.loop.is_reduction))

    def derive_indices(self, indices: LoopIndices) -> None:
        """The shifted loop is no function of its own axis alone."""


def align(state: State, name: str, tensor: str) -> State:
    nest, loop = state.find("align", name)
    buffer, refusal = state.buffer("align to", tensor), partial(ScheduleError, "align", repr(name))
    require_plain("align", loop)
    [body], domain = state.expanded([nest.tensor.body]), nest.domain()
    variables = dict(zip((each.key for each in nest.loops), domain.variables))
    counter, whole = variables[loop.key], {variables[o.key]: a for a, o in nest.roots if o.key in variables}
    for access in (*ir.loads(body), nest.tensor.target):
        form = simple_form(ir.substitute(access.offset, domain.values))
        if access.buffer is buffer and form.involving([counter]).terms == {counter: 1}:
            start = (form - form.involving([counter])).expr()
            break
    else:
        reason = f"it does not step through neighbouring elements of {tensor!r}"
        raise refusal(reason, "name the loop along that tensor's rows")
    used = [var for var in start.variables if var.role is not ir.Role.SIZE]
    if start.buffers or not all(whole.get(var) in nest.tensor.axes for var in used):
        reason = f"where its row of {tensor!r} starts depends on more than the tensor's own axes"
        raise refusal(reason, "align it before the other loops are split or fused")
    axes = tuple((axis, root.key) for axis, root in nest.roots if variables.get(root.key) in used)
    shifted = nest.new_loop(loop.name, loop.is_reduction)
    shift = Shift(loop, shifted.key, ir.substitute(start, whole), axes, SECTOR // buffer.dtype.itemsize)
    return state.with_transformed_nest(nest.transformed(shift, [loop], [shifted]))
