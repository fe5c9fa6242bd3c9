"""Assignment to tensors, with NumPy's aliasing.

Nothing is changed in place. A write defines new contents for the tensor, and through `Alias.put` for each one
that it is a view of. Other views are taken again when they are next read.
"""

from typing import Any

import numpy as np

from workbench.errors import ProgramError
from workbench.frontend.array_syntax import OPERATIONS, is_array
from workbench.frontend.arrays.creation import eye
from workbench.frontend.arrays.definition import derive
from workbench.frontend.arrays.dispatch import implements, unsupported
from workbench.frontend.arrays.elementwise import elementwise, require_same_kind
from workbench.frontend.arrays.indexing import basic_view, expanded, is_mask
from workbench.frontend.arrays.operands import (
    as_numpy,
    as_operand,
    as_tensor,
    as_type,
    element_of,
    extents_of,
    is_traced,
    type_of,
)
from workbench.frontend.arrays.shapes import at_most, require_broadcast, same_extent
from workbench.frontend.arrays.views import may_be_a_copy, reshaped
from workbench.frontend.tensors import Tensor, is_one_index
from workbench.frontend.trace_state import current_trace
from workbench.frontend.traced_values import Value
from workbench.ir import ONE


def _ancestors(tensor: Tensor) -> list[Tensor]:
    """The tensor, what it is a view of, and so on."""
    chain = [tensor]
    while alias := chain[-1].alias:
        chain.append(alias.parent)
    return chain


@implements("refresh")
def refresh(tensor: Tensor) -> None:
    """Take a view again, if what it views has been assigned to."""
    chain = _ancestors(tensor)
    if chain[-1].is_in_doubt:
        may_be_a_copy()
    for view in chain[::-1]:
        if (alias := view.alias) and alias.seen is not alias.parent.held:
            view.held, alias.seen = alias.take(Tensor(alias.parent.held)).held, alias.parent.held


def _write(target: Tensor, values: Tensor) -> None:
    """Give the target these values, which have its shape and type."""
    refresh(target)
    chain = _ancestors(target)
    if chain[-1].is_argument:
        reason, fix = "a program does not change its arguments", "assign to a .copy() of it, and return that"
        raise ProgramError("assign to", repr(chain[-1].name), reason, fix)
    if any(view.alias and view.alias.put is None for view in chain):
        reason = "broadcasts, windows and diagonals are read-only, as in NumPy"
        raise ProgramError("assign to", "this view", reason, "assign to a .copy() of it")
    new = [values.contents]
    for view in chain:
        if view.alias and view.alias.put is may_be_a_copy:
            # Either is right for as long as the tensor that it came from is not used again.
            view.alias, chain[-1].is_in_doubt = None, True
        if not (view.alias and view.alias.put):
            break
        new.append(view.alias.put(Tensor(view.alias.parent.held), Tensor(new[-1])).contents)
    variables = current_trace("an assignment").variables
    for view, contents in zip(chain, new):
        variables.withdraw(view.held.buffer)  # the variable's name goes to the new contents
        view.held = contents
    for view in chain[: len(new)]:
        if view.alias:
            view.alias.seen = view.alias.parent.held
    target.writes.count += 1


def _assign(target: Tensor, given: Any) -> None:
    """`target[...] = given`."""
    values, dtype = as_operand(given), type_of(target)
    while isinstance(values, Tensor) and values.ndim > target.ndim and values.extents[0] is ONE:
        values = reshaped(values, values.extents[1:])
    require_broadcast(extents_of(values), target.extents)
    if not isinstance(values, Tensor) or (values.extents, type_of(values)) != (target.extents, dtype):
        source, is_view = values, not isinstance(values, Tensor) or type_of(values) is dtype
        values = derive(
            target.extents, lambda at: as_type(element_of(source, at), dtype), "set", view=is_view
        )
    _write(target, values)


@implements("out")
def write_result(out: Tensor, result: Any, name: str) -> Tensor:
    """What `out=` and `+=` do."""
    result = as_tensor(result)
    require_same_kind(type_of(result), type_of(out), name)
    require_broadcast(result.extents, out.extents)
    _assign(out, result)
    return out


@implements(np.copyto)
def _copyto(dst: Any, src: Any, *, where: Any = True) -> None:
    if not isinstance(dst, Tensor):
        raise unsupported("np.copyto into a NumPy array")
    require_same_kind(type_of(dst, as_operand(src)), type_of(dst), "np.copyto")
    _assign(dst, src) if where is True else _assign_where(dst, where, src)


@implements(np.putmask)
def _putmask(a: Any, /, mask: Any, values: Any) -> None:
    given = as_operand(values)
    for operand in (as_tensor(mask), *([given] if extents_of(given) else [])):
        if len(extents_of(operand)) != a.ndim:
            raise unsupported("this np.putmask", "the mask needs the array's shape, and so do several values")
        for extent, wanted in zip(extents_of(operand), a.extents):
            same_extent(extent, wanted, "call np.putmask with", extents_of(operand), a.extents)
    if not isinstance(a, Tensor):
        raise unsupported("np.putmask into a NumPy array")
    _assign_where(a, mask, given)


@implements(np.fill_diagonal)
def _fill_diagonal(a: Tensor, val: Any) -> None:
    if a.ndim != 2 or len(extents_of(as_operand(val))) > 1:
        raise unsupported("this np.fill_diagonal", "it takes a matrix, and a number or a vector")
    length = at_most(*a.extents)
    _assign_where(a[:length, :length], eye(length, dtype=bool), val)


@implements("setitem")
def setitem(a: Tensor, key: Any, value: Any) -> None:
    parts = list(key) if isinstance(key, tuple) else [key]
    # A comparison of single numbers gives an element, which is a mask of no axes.
    parts = [as_tensor(x) if isinstance(x, Value) and x.dtype == bool else x for x in parts]
    if a.is_in_doubt and not a.ndim and isinstance(value, Tensor) and value.writes is a.writes:
        # `Y[...] += 1` has changed what it took from Y, and now overwrites Y. Only that view stays in doubt.
        taken, value = _ancestors(value)[-1], Tensor(value.contents)
        a.is_in_doubt, taken.is_in_doubt = False, True
    arrays = [
        place
        for place, part in enumerate(parts)
        if is_mask(part) or (is_array(part) and not is_one_index(part))
    ]
    if not arrays:
        target = basic_view(a, expanded(parts, a))
        # After `Y[1:] += 1`, Python assigns the changed view to the place where it already is.
        if not (
            isinstance(value, Tensor) and value.alias and value.alias.parent is a and _is_at(value, target)
        ):
            _assign(target, value)
        return
    place, mask = arrays[0], parts[arrays[0]]
    if len(arrays) > 1 and any(map(is_mask, parts)):
        fix = "combine the masks with &, or choose with np.where"
        raise ProgramError("assign", "through a mask and other arrays", "their lengths depend on data", fix)
    if len(arrays) > 1 or (as_tensor(mask) if is_traced(mask) else as_numpy(mask)).dtype != bool:
        return _assign(a, OPERATIONS["scatter"]("set", a, key, value))
    _assign_by_mask(a, parts[:place], as_tensor(mask), parts[place + 1 :], as_operand(value))


def _is_at(view: Tensor, target: Tensor) -> bool:
    """Whether a view of the target's parent has the same cells as the target."""
    assert view.alias is not None
    is_sure = view.alias.take is not may_be_a_copy and target.held.formula is None
    return is_sure and view.alias.take(view.alias.parent).buffer is target.buffer


def _assign_by_mask(a: Tensor, before: list[Any], mask: Tensor, after: list[Any], values: Any) -> None:
    """`a[*before, mask, *after] = values`, where every selected position gets the same values."""
    marker = slice(None)
    parts = expanded([*before, *[marker] * mask.ndim, *after], a)
    target = basic_view(a, parts)
    kept = [part for part in parts if not is_one_index(part)]
    first = next((place for place, part in enumerate(kept) if part is marker), 0)
    trailing = target.extents[first + mask.ndim :]
    for extent, wanted in zip(mask.extents, target.extents[first:]):
        same_extent(extent, wanted, "mask with", mask.extents, a.extents)
    varying = [axis for axis, n in enumerate(extents_of(values)[::-1]) if n is not ONE]
    if varying and (max(varying) >= len(trailing) or len(kept) < len(parts)):
        reason = "how many elements the mask selects is only known in the kernel"
        fix = "write Y = np.where(mask, new, Y), with `new` of Y's shape"
        raise ProgramError("assign", "several values through a mask", reason, fix)
    _assign_where(target, reshaped(mask, [*mask.extents, *[ONE] * len(trailing)]), values)


def _assign_where(target: Tensor, mask: Any, values: Any) -> None:
    def element(chosen: Any, new: Any, old: Any) -> Any:
        return np.where(chosen, as_type(new, type_of(target)), old)

    _assign(target, elementwise(element, (mask, values, target), "updated"))
