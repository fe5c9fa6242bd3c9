"""The window of a tensor that a piece of a loop nest touches, and whether threads share it."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from workbench.arith import Linear, bounds, simple_form, span, tells_apart
from workbench.errors import ScheduleError
from workbench.ir import ZERO, Const, Expr, For, Role, Use, Var, substitute, variable
from workbench.targets import THREAD_AXES

Outer = tuple[For, ...]  # the loops around a place, outermost first, without their bodies


@dataclass(frozen=True, slots=True, eq=False)
class Window:
    origin: tuple[Expr, ...]
    extents: tuple[int, ...]


def without(outer: Outer, axes: Collection[str]) -> Outer:
    return tuple(loop for loop in outer if loop.axis not in axes)


def team_axes(found: Sequence[Use]) -> set[str]:
    """Thread axes along which some of the accesses are made on behalf of other threads."""
    return {axis for use in found for team in use.context.cooperatives for axis in team.axes}


def window_of(found: Sequence[Use], fixed: Outer, clip: bool = False) -> Window:
    """The box that the accesses stay in during one iteration of the `fixed` loops.

    Unless it is clipped to the tensor, it also holds what they would touch without their guards.
    """
    buffer = found[0].element.buffer
    cells = [use.element.indices for use in found]
    cells += [
        (*use.element.indices[:-1], use.element.indices[-1] + use.lanes - 1) for use in found if use.lanes > 1
    ]
    varying = {var for cell in cells for index in cell for var in index.variables if var.role is Role.LOOP}
    varying -= {loop.var for loop in fixed}
    origin, extents = [], []
    for indices, size in zip(zip(*dict.fromkeys(cells)), buffer.shape):
        interval = span(indices, varying)
        if clip and isinstance(size, Const) and (interval is None or interval[1] >= size.value):
            interval = ZERO, size.value
        if interval is None:
            reason = f"one iteration needs a part of it that grows with {size}, and a buffer has a fixed size"
            raise ScheduleError(
                "keep", f"{buffer.name!r} on the chip", reason, "split that loop and place it further in"
            )
        origin.append(interval[0])
        extents.append(interval[1])
    return Window(tuple(origin), tuple(extents))


def thread_ids(
    found: Sequence[Use], fixed: Outer, owner: str
) -> tuple[dict[str, Var], list[tuple[Expr, ...]]]:
    """One variable for each thread axis that is not fixed, and each access's indices in terms of those.

    Different tensors' loops on one axis are the same thread, which their own variables do not show.
    """
    open_axes = [axis for axis in THREAD_AXES if all(loop.axis != axis for loop in fixed)]
    loops = [{a: loop for a, loop in use.context.bound_loops.items() if a in open_axes} for use in found]
    ids = {}
    for axis in open_axes:
        if stops := [each[axis].stop for each in loops if axis in each]:
            ids[axis] = variable(f"t{axis[-1]}", 0, max(stops, key=lambda stop: bounds(stop)[1]), owner)
    renamed = [{loop.var: ids[axis] for axis, loop in each.items()} for each in loops]
    return ids, [
        tuple(substitute(i, names) for i in use.element.indices) for use, names in zip(found, renamed)
    ]


def stays_in_thread(writes: Sequence[Use], reads: Sequence[Use], window: Window, fixed: Outer) -> bool:
    """Whether each thread reads only the cells that it wrote, and no cell is computed for another thread."""
    ids, cells = thread_ids([*writes, *reads], fixed, "")
    forms = []
    for cell in cells:
        offset: Expr = ZERO
        for index, start, extent in zip(cell, window.origin, window.extents):
            offset = offset * extent + (index - start)
        forms.append(simple_form(offset))
    axes = [axis for axis in ids if any(axis in use.context.bound_loops for use in writes)]
    if any(axis not in use.context.bound_loops for axis in axes for use in (*writes, *reads)):
        return False  # all threads along that axis make the access, and only one holds the cell
    divided = [ids[axis] for axis in axes]
    others = [id for id in ids.values() if id not in divided]
    if any(form.involving(others) != Linear() for form in forms):
        return False
    return not divided or tells_apart(forms, divided)
