"""Subscripts. Integers, slices, `None` and `...` give a view, and integer arrays gather from that view."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from workbench.arith import ceil_div, facts_of_running, prove, simplify
from workbench.errors import ProgramError
from workbench.frontend.array_syntax import is_array
from workbench.frontend.arrays import shapes
from workbench.frontend.arrays.definition import Cell, depends_on_loops, derive
from workbench.frontend.arrays.dispatch import implements, shaped_by_data, unsupported
from workbench.frontend.arrays.operands import as_numpy, as_tensor, choose, element_of, is_traced
from workbench.frontend.arrays.shapes import as_offset, at_least, at_most, axis_of, replaced, require, shown
from workbench.frontend.arrays.views import as_array, maybe_view_of, ravel, view_of
from workbench.frontend.range_checks.reads import needs_data
from workbench.frontend.range_checks.requirements import Complaint
from workbench.frontend.tensors import Tensor, as_integer, is_one_index
from workbench.frontend.traced_values import Value, typed
from workbench.ir import BOOL, ONE, ZERO, Checked, Const, Expr, all_of, const

_ALL = slice(None)


class Strided(NamedTuple):
    """The positions that a slice takes from an axis."""

    start: Expr
    step: int
    length: Expr


@implements("getitem")
def getitem(a: Any, key: Any) -> Any:
    a, given = as_tensor(a), key if isinstance(key, tuple) else (key,)
    parts = [index for part in given for index in _without_masks(part)]
    if any(is_mask(part) for part in parts):
        raise shaped_by_data("indexing with a mask")
    _check_masks(given, a)
    is_together = _are_together(parts)
    parts = expanded(parts, a)
    if all(is_one_index(part) or not is_array(part) for part in parts):
        view = basic_view(a, parts)
        if any(isinstance(part, Tensor) and part.is_argument for part in parts):
            return as_array(Tensor(view.held))  # an array as an index gives a copy, even one with no axes
        return as_array(maybe_view_of(a, Tensor(view.held))) if a.may_be_scalar else view
    indices = {place: part for place, part in enumerate(parts) if is_array(part) or is_one_index(part)}
    rest = [_ALL if place in indices else part for place, part in enumerate(parts)]
    source = a if all(map(_takes_all, rest)) else basic_view(a, rest)
    return _gather(source, indices, min(indices) if is_together else 0, a.name)


def selection(a: Tensor, key: Any) -> tuple[list[Expr], Callable[[Cell], Cell]]:
    """The shape of `a[key]`, and for each of its cells the one of `a` that it reads."""
    given = key if isinstance(key, tuple) else (key,)
    parts = [index for part in given for index in _without_masks(part)]
    _check_masks(given, a)
    is_together, parts = _are_together(parts), expanded(parts, a)
    has_arrays = any(is_array(part) and not is_one_index(part) for part in parts)
    indices = {
        n: part for n, part in enumerate(parts) if has_arrays and (is_array(part) or is_one_index(part))
    }
    picks = _picks(a, [_ALL if place in indices else part for place, part in enumerate(parts)])
    if not indices:
        return _extents_of(picks), partial(_source, picks)
    extents, gathered = _gathering(_extents_of(picks), indices, min(indices) if is_together else 0, a.name)
    return extents, lambda cell: _source(picks, gathered(cell))


def _are_together(parts: Sequence[Any]) -> bool:
    """Beside an array, an integer counts as one too. A `...` separates them even if it stands for no axis."""
    places = [place for place, part in enumerate(parts) if is_array(part) or is_one_index(part)]
    return not places or places == list(range(places[0], places[-1] + 1))


def _takes_all(part: Any) -> bool:
    return isinstance(part, slice) and part.start is None and part.stop is None and part.step is None


def is_mask(part: Any) -> bool:
    return isinstance(part, Tensor) and part.dtype == bool


def _without_masks(part: Any) -> Sequence[Any]:
    """A part of a subscript, with a list as an array and a constant mask as the positions that it selects."""
    if isinstance(part, Tensor) or not is_array(part):
        return [part]
    if is_traced(part):
        return [as_tensor(part)]
    array = as_numpy(part)
    if array.dtype == bool:
        return array.nonzero()
    return [array if array.size or isinstance(part, np.ndarray) else array.astype(np.int64)]


def _check_masks(given: Sequence[Any], a: Tensor) -> None:
    """Require that each constant mask has the shape of the axes that it selects from."""
    arrays = [as_numpy(part) if is_array(part) and not is_traced(part) else part for part in given]
    masks = [part.shape if isinstance(part, np.ndarray) and part.dtype == bool else None for part in arrays]
    parts = [x for part, mask in zip(given, masks) for x in (map(const, mask) if mask else [_or_all(part)])]
    for part, extent in zip([part for part in expanded(parts, a) if part is not None], a.extents):
        if isinstance(part, Const):
            shapes.same_extent(
                part, extent, "mask with", *([const(n) for n in m] for m in masks if m), a.extents
            )


def _or_all(part: Any) -> Any:
    return part if part is None or part is ... else _ALL


def expanded(parts: Sequence[Any], a: Tensor) -> list[Any]:
    """The parts of a subscript, with slices in place of `...` and of the axes that it leaves out."""
    dots = [place for place, part in enumerate(parts) if part is ...]
    used = sum(part is not None for part in parts) - len(dots)
    if len(dots) > 1:
        raise ProgramError("index", repr(a.name), "a subscript may have one `...`", "write `:` for an axis")
    if used > a.ndim:
        culprit = f"{a.name!r} with {used} {'index' if used == 1 else 'indices'}"
        raise ProgramError("index", culprit, f"its shape is {a.shape}", "check the argument's shape")
    place = dots[0] if dots else len(parts)
    return [*parts[:place], *[_ALL] * (a.ndim - used), *parts[place + 1 :]]


def _picks(a: Tensor, parts: Sequence[Any]) -> list[Strided | Expr | None]:
    extents = iter(a.extents)
    return [
        None if part is None else (_strided if isinstance(part, slice) else _position)(part, next(extents), a)
        for part in parts
    ]


def _extents_of(picks: Sequence[Strided | Expr | None]) -> list[Expr]:
    return [ONE if pick is None else pick.length for pick in picks if not isinstance(pick, Expr)]


def _source(picks: Sequence[Strided | Expr | None], cell: Cell) -> Cell:
    """The parent's cell for a cell of a view."""
    indices, axes = [], iter(cell)
    for pick in picks:
        if isinstance(pick, Expr):
            indices.append(pick)
        elif (index := next(axes)) is not None and pick is not None:
            indices.append(index if pick[:2] == (ZERO, 1) else simplify(pick.start + index * pick.step))
    return indices


def basic_view(a: Tensor, parts: Sequence[Any]) -> Tensor:
    """The view for a subscript that has a slice or an integer for each axis, and any number of `None`."""
    picks = _picks(a, parts)

    def put(parent: Tensor, values: Tensor) -> Tensor:
        def element(cell: Cell) -> Any:
            inside, indices = _inverse(picks, cell)
            return choose(inside, values.element_at(indices), parent.element_at(cell))

        return derive(parent.extents, element, "updated")

    return view_of(a, _extents_of(picks), partial(_source, picks), "part", put)


def _inverse(picks: Sequence[Strided | Expr | None], cell: Cell) -> tuple[Expr, Cell]:
    """Whether a view has the parent's element at this cell, and where."""
    conditions: list[Expr] = []
    indices: list[Expr] = []
    axes = iter(cell)
    for pick in picks:
        if pick is None:
            indices.append(ZERO)
        elif isinstance(pick, Expr):
            conditions.append(next(axes).equals(pick))
        else:
            distance, step = (next(axes) - pick.start) * (1 if pick.step > 0 else -1), abs(pick.step)
            conditions += [distance >= 0, distance < pick.length * step, (distance % step).equals(0)]
            indices.append(simplify(distance // step))
    return all_of(map(simplify, conditions)), indices


def _position(given: Any, extent: Expr, a: Tensor) -> Expr:
    """One integer of a subscript. It is checked now, by each call or in the kernel: as early as can be."""
    value = as_integer(given)
    if value.expr.buffers or (value.requirements and needs_data(value.expr)):
        value = as_tensor(given).element_at(()).typed  # its own reads and its overflow get checked there
    index = a.position(value, extent)
    if needs_data(index):
        return index if isinstance(index, Checked) else Checked(index, extent, a.name)
    if not depends_on_loops(index):
        reason = f"that is outside an axis of length {extent}"
        complaint = Complaint("index", f"{a.name!r} with {given}", reason, "check the argument's shape")
        require(index, complaint)
        require(extent - 1 - index, complaint)
    return index


def _strided(part: slice, extent: Expr, a: Tensor) -> Strided:
    """What `slice.indices` gives, for an extent that may be symbolic."""
    if _takes_all(part):
        return Strided(ZERO, 1, extent)
    stride = ONE if part.step is None else as_offset(part.step, "a step")
    if not isinstance(stride, Const) or stride is ZERO:
        fix = "use a whole number other than 0, or index with wb.arange"
        raise ProgramError(
            "slice", f"{a.name!r} with the step {stride}", "a step is a constant, and not 0", fix
        )
    step = stride.value
    first, last = (ZERO, extent) if step > 0 else (extent - 1, const(-1))
    start, stop = _end(part.start, first, extent, step, True), _end(part.stop, last, extent, step, False)
    length = at_least(ceil_div(simplify(stop - start if step > 0 else start - stop), abs(step)), 0)
    if length.variables and not (most := _unclamped_length(part, step)).variables:
        # Forms that simplifying misses: a window that always fits, and min(n, 3) for X[-3:].
        running = facts_of_running(length.variables)
        length = next((x for x in (most, at_most(extent, most)) if prove(length.equals(x), running)), length)
    if depends_on_loops(length):
        fix = "pad the tensor first, or reduce over a wb.axis and mask with wb.where"
        raise ProgramError("slice", repr(a.name), f"the slice's length, {length}, changes with an index", fix)
    return Strided(start, step, length)


def _unclamped_length(part: slice, step: int) -> Expr:
    ends = [
        as_offset(0 if end is None else end, "an end of a slice", True) for end in (part.start, part.stop)
    ]
    return at_least(ceil_div(simplify((ends[1] - ends[0]) * (1 if step > 0 else -1)), abs(step)), 0)


def _end(given: Any, default: Expr, extent: Expr, step: int, is_start: bool) -> Expr:
    """An end of a slice, counted from the front. It is clamped only on the side where the slice grows."""
    if given is None:
        return simplify(default)
    end = as_offset(given, "an end of a slice", may_use_loops=True)
    running = facts_of_running(end.variables)
    is_from_end = not prove(end >= 0, running) and prove(end <= 0, running)
    margin = -1 - end if is_from_end else end
    if not prove(margin >= 0, running):
        reason = f"it must be {'negative' if is_from_end else 'at least 0'}, since its sign picks the end"
        complaint = Complaint("slice", f"at `{end}`", reason, "use an end that keeps its sign")
        if depends_on_loops(end):
            raise ProgramError(*complaint)
        require(margin, complaint)
    position = extent + end if is_from_end else end
    if is_start == (step > 0):
        return at_least(position, 0 if step > 0 else -1) if is_from_end else position
    return simplify(position) if is_from_end else at_most(position, extent if step > 0 else extent - 1)


def _index_tensor(given: Any, extent: Expr, name: str) -> Tensor:
    """An integer array for an axis. A constant one is checked now, and made to count from the front."""
    if not is_traced(given) and (array := as_numpy(given)).dtype.kind in "iu" and array.size:
        for index in (int(array.min()), int(array.max())):
            reason = f"that is outside an axis of length {extent}"
            complaint = Complaint("index", f"{name!r} with {index}", reason, "check the argument's shape")
            require(extent + index if index < 0 else extent - 1 - index, complaint)
        given = array.astype(np.int64) % extent.value if isinstance(extent, Const) else array
    indices = as_tensor(given)
    if indices.dtype.kind not in "iu":
        fix = "divide with //, or convert with astype('int64')"
        raise ProgramError("index", f"{name!r} with an array of {indices.dtype}", "it needs integers", fix)
    return indices


def _checked(indices: Tensor, cell: Cell, extent: Expr, name: str) -> Expr:
    return Checked(element_of(indices, cell).typed.expr, extent, name)


def _gathering(
    extents: shapes.Extents, given: dict[int, Any], first: int, name: str
) -> tuple[list[Expr], Callable[[Cell], Cell]]:
    """Index some axes with arrays. These are broadcast together, and their axes go at `first`."""
    indices = {axis: _index_tensor(index, extents[axis], name) for axis, index in given.items()}
    picked = shapes.broadcast(*(index.extents for index in indices.values()))
    others = [extent for axis, extent in enumerate(extents) if axis not in indices]
    last = first + len(picked)

    def source(cell: Cell) -> Cell:
        rest = iter([*cell[:first], *cell[last:]])
        return [
            _checked(indices[axis], cell[first:last], extent, name) if axis in indices else next(rest)
            for axis, extent in enumerate(extents)
        ]

    return [*others[:first], *picked, *others[first:]], source


def _gather(a: Tensor, given: dict[int, Any], first: int, name: str) -> Tensor:
    extents, source = _gathering(a.extents, given, first, name)
    return derive(extents, lambda cell: a.element_at(source(cell)), "gathered")


@implements(np.take)
def take(a: Any, indices: Any, axis: Any = None, *, mode: str = "raise") -> Tensor:
    a = ravel(a) if axis is None else as_tensor(a)
    axis = axis_of(axis or 0, a.ndim)
    if mode not in ("raise", "wrap", "clip"):
        raise unsupported(f"np.take with mode={mode!r}", "NumPy has no such mode either")
    if mode != "raise":
        complaint = Complaint(
            "take", f"from {shown(a.extents)}", "the axis is empty", "pass a non-empty array"
        )
        require(a.extents[axis] - 1, complaint)
        wide, length = _index_tensor(as_tensor(indices), ONE, a.name).astype("int64"), a.shape[axis]
        indices = wide % length if mode == "wrap" else np.clip(wide, 0, length - 1)
    (indices,) = [indices] if getattr(indices, "dtype", None) == BOOL.numpy else _without_masks(indices)
    return _gather(a, {axis: indices}, axis, a.name)


@implements(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Tensor:
    a = ravel(arr) if axis is None else as_tensor(arr)
    axis = axis_of(axis or 0, a.ndim)
    extent = a.extents[axis]
    indices = _index_tensor(indices, extent, a.name)
    if indices.ndim != a.ndim:
        culprit = f"np.take_along_axis on the shapes {shown(a.extents, indices.extents)}"
        raise ProgramError("trace", culprit, "they need equally many axes", "use keepdims=True or None")

    def element(cell: Cell) -> Any:
        return a.element_at(
            replaced(shapes.stretched(cell, a.extents), axis, _checked(indices, cell, extent, a.name))
        )

    return derive(shapes.broadcast(replaced(a.extents, axis, ONE), indices.extents), element, "gathered")


@implements(np.ix_)
def _ix(*args: Any) -> tuple[Tensor, ...]:
    vectors = [as_tensor(_without_masks(x)[0]) for x in args]
    if any(x.ndim != 1 or is_mask(x) for x in vectors):
        raise unsupported("this np.ix_", "it takes vectors of positions, or constant masks")
    return tuple([x[(*[None] * n, _ALL, *[None] * (len(args) - 1 - n))] for n, x in enumerate(vectors)])


@implements(np.unravel_index)
def _unravel_index(indices: Any, shape: Any) -> tuple[Tensor, ...]:
    extents, flat = shapes.as_extents(shape), _index_tensor(indices, ONE, "indices")

    def along(axis: int) -> Tensor:
        def element(cell: Cell) -> Any:
            position = Checked(flat.element_at(cell).typed.expr, shapes.product(extents), flat.name, False)
            return Value(typed(shapes.unflattened(position, extents)[axis]))

        return derive(flat.extents, element, "position")

    return tuple(map(along, range(len(extents))))
