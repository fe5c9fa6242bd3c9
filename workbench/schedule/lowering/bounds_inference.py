"""Bounds inference: the region of a tensor that a piece of a loop nest uses, and whether threads share it."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from workbench.arith import Linear, bounds, simple_form, span, tells_apart
from workbench.errors import ScheduleError
from workbench.ir import ZERO, Const, Expr, For, Role, Use, Var, substitute, variable
from workbench.schedule.indexing import ravel
from workbench.targets import THREAD_AXES

OuterLoops = tuple[For, ...]  # the loops around a place, outermost first, without their bodies
Cell = tuple[Expr, ...]  # the indices of an element


class Region(NamedTuple):
    """A box in a tensor. Its origin may depend on outer loops, and its size is fixed."""

    origin: Cell
    extents: tuple[int, ...]


def without(outer: OuterLoops, axes: Collection[str]) -> OuterLoops:
    """The loops that are not bound to these GPU axes."""
    return tuple(loop for loop in outer if loop.axis not in axes)


def cooperative_axes(uses: Sequence[Use]) -> set[str]:
    """The thread axes of the `ir.Cooperative` blocks around the uses, along which threads share work."""
    return {axis for use in uses for cooperative in use.context.cooperatives for axis in cooperative.axes}


def infer_region(uses: Sequence[Use], fixed: OuterLoops, clip: bool = False) -> Region:
    """The box that the uses of a tensor stay in during one iteration of the `fixed` loops.

    Unless it is clipped to the tensor, it also holds what they would touch without their guards.
    """
    buffer = uses[0].element.buffer
    cells = [use.element.indices for use in uses]
    cells += [(*cell[:-1], cell[-1] + use.lanes - 1) for use, cell in zip(uses, cells) if use.lanes > 1]
    varying = {var for cell in cells for index in cell for var in index.variables if var.role is Role.LOOP}
    varying -= {loop.var for loop in fixed}
    origin, extents = [], []
    for indices, size in zip(zip(*dict.fromkeys(cells)), buffer.shape):
        interval = span(indices, varying)
        if clip and isinstance(size, Const) and (interval is None or interval[1] >= size.value):
            interval = ZERO, size.value
        if interval is None:
            part = f"grows with {size}" if size.variables else "has no fixed bound"
            reason = f"one iteration needs a part of it that {part}, and a buffer has a fixed size"
            fix = "split that loop and place it further in"
            raise ScheduleError("keep", f"{buffer.name!r} on the chip", reason, fix)
        origin.append(interval[0])
        extents.append(interval[1])
    return Region(tuple(origin), tuple(extents))


def thread_ids(uses: Sequence[Use], fixed: OuterLoops, owner: str) -> tuple[dict[str, Var], list[Cell]]:
    """One variable for each thread axis that is not fixed, and each use's indices in terms of those.

    Different tensors' loops on one axis are the same thread, which their own variables do not show.
    """
    bound = [use.bound_loops for use in uses]
    ids = {}
    for axis in THREAD_AXES:
        stops = [loops[axis].stop for loops in bound if axis in loops]
        if stops and all(loop.axis != axis for loop in fixed):
            ids[axis] = variable(f"t{axis[-1]}", 0, max(stops, key=lambda stop: bounds(stop)[1]), owner)
    renamed = [{loop.var: ids[axis] for axis, loop in loops.items() if axis in ids} for loops in bound]
    return ids, [tuple(substitute(i, new) for i in use.element.indices) for use, new in zip(uses, renamed)]


def stays_in_thread(writes: Sequence[Use], reads: Sequence[Use], region: Region, fixed: OuterLoops) -> bool:
    """Whether each thread reads only the cells that it wrote, and no cell is computed for another thread."""
    ids, cells = thread_ids([*writes, *reads], fixed, "")
    axes = [axis for axis in ids if any(axis in use.bound_loops for use in writes)]
    if any(axis not in use.bound_loops for axis in axes for use in (*writes, *reads)):
        return False  # all threads along that axis make the access, and only one holds the cell
    offsets = ([index - start for index, start in zip(cell, region.origin)] for cell in cells)
    forms = [simple_form(ravel(offset, region.extents)) for offset in offsets]
    divided = [ids[axis] for axis in axes]
    others = [id for id in ids.values() if id not in divided]
    if any(form.involving(others) != Linear() for form in forms):
        return False
    return not divided or tells_apart(forms, divided)
