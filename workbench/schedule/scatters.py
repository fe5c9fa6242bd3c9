"""Normalizing scatters, so that a tensor's loops run over its updates, in any order.

    Y = X.at[I].add(V)    ->    Y_base[i] = X[i]                 which is stored in Y
                                Y: at[I[k]].add(V[k])

Where `set` may meet a cell twice, the last update must win. Two more scatters first find its number:

    Y_last_base: at[I[k]].set(-1)      Y_last: at[I[k]].max(k)
    Y: at[I[k]].set(V[k], when=Y_last[I[k]] == k)
"""

from collections.abc import Sequence
from dataclasses import replace

from workbench import ir
from workbench.arith import bounds, prove, simple_form, simplify, tells_apart
from workbench.frontend import Computed
from workbench.frontend.promotion.typed_expr import cast
from workbench.ir.names import claim_name
from workbench.schedule.indexing import ravel
from workbench.schedule.reductions import extents_of, non_unit, tensor_of

Bases = dict[str, ir.Buffer]  # for each scatter, the tensor that holds its cells before the updates


def separate_scatter(tensor: Computed, names: set[str], bases: Bases) -> list[Computed]:
    """A scatter's parts in their order, with `bases` added to. Any other tensor stands for itself."""
    target = tensor.buffer
    scatter = tensor.body.value if isinstance(tensor.body, ir.Cast) else tensor.body
    if not isinstance(scatter, ir.Scatter):
        return [tensor]

    def base_of(buffer: ir.Buffer) -> ir.Buffer:
        bases[buffer.name] = replace(buffer, name=claim_name(f"{buffer.name}_base", names))
        return bases[buffer.name]

    update = replace(scatter.update, value=cast(scatter.update.value, target.dtype), dtype=target.dtype)
    parts = [tensor_of(base_of(target), tensor.axes, cast(scatter.base, target.dtype))]
    colliding = colliding_axes(update.cell, scatter.axes)
    if update.op == "set" and not update.value.variables.isdisjoint(colliding):
        # An update's key is the part of its cell that may repeat, and the other axes which that depends on.
        places = [(i, n) for i, n in zip(update.cell, target.shape) if not i.variables.isdisjoint(colliding)]
        others = [k for k in scatter.axes if k not in colliding and any(k in i.variables for i, _ in places)]
        key, shape = (*others, *(i for i, _ in places)), (*extents_of(tuple(others)), *(n for _, n in places))
        number = simplify(ravel(colliding, extents_of(colliding)))
        dtype = ir.INT32 if bounds(number)[1] <= ir.INT32.highest else ir.INT64
        last, axes = ir.Buffer(claim_name(f"{target.name}_last", names), dtype, shape), (*others, *colliding)
        parts.append(tensor_of(base_of(last), axes, ir.Update("set", key, ir.const(-1, dtype), dtype)))
        parts.append(tensor_of(last, axes, ir.Update("max", key, number.astype(dtype), dtype)))
        update, colliding = replace(update, when=last[key].equals(number.astype(dtype))), ()
    return [*parts, tensor_of(target, scatter.axes, replace(update, is_distinct=not colliding))]


def colliding_axes(cell: Sequence[ir.Expr], axes: Sequence[ir.Var]) -> tuple[ir.Var, ...]:
    """The axes along which two updates may have one cell. The cell tells the values of all the others."""
    unknown = set(non_unit(axes))
    for _ in axes:  # an axis that is known may make another known, as in the cell (i, i + j)
        for index in cell:
            form = simple_form(_without_check(index, unknown)).involving(unknown)
            own = {axis for atom in form.terms for axis in atom.variables & unknown}
            is_whole_axis = len(own) == 1 and list(form.terms) == list(own)
            is_plain = own and not any(atom.buffers for atom in form.terms)
            if is_whole_axis or (
                is_plain and all(bounds(k)[1] < 2**62 for k in own) and tells_apart([form], own)
            ):
                unknown -= own
    return tuple([axis for axis in axes if axis in unknown])


def _without_check(index: ir.Expr, unknown: set[ir.Var]) -> ir.Expr:
    """For a checked `start + k`, just `k`. Negative indices wrap, so the run must fit in the axis."""
    match index:
        case ir.Checked(ir.Apply("add", args), extent):
            for moving, fixed in (args, args[::-1]):
                is_run = (
                    isinstance(moving, ir.Cast) and moving.value in unknown and moving.dtype.itemsize >= 4
                )
                if is_run and fixed.variables.isdisjoint(unknown) and prove(moving.operands[0] < extent):
                    return moving.operands[0]
    return index


def is_update(tensor: Computed) -> bool:
    """Whether this is the part of a scatter whose axes run over its updates."""
    return isinstance(tensor.body, ir.Update)
