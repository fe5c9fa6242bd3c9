"""Keeping the tracer's fake tensors out of the user's objects."""

import gc
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import CellType
from typing import Any, NamedTuple

from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils import _pytree as pytree

Container = dict[Any, Any] | list[Any] | CellType


class Stores(NamedTuple):
    """The fake tensors that the code stored while it was traced."""

    assigned: dict[int, Any]  # in the place of a weight, by that weight's id
    elsewhere: list[tuple[Any, Any]]  # each with its attribute's name or its key


def is_fake(value: Any) -> bool:
    return isinstance(value, FunctionalTensor | FakeTensor)


@contextmanager
def swapped(
    in_modules: Sequence[dict[str, Any]], others: Sequence[Container], stand_ins: Mapping[int, Any]
) -> Iterator[Stores]:
    """Put stand-ins, by their tensors' ids, in modules' dicts while the code is traced.

    What it yields is filled afterwards. If the code stored a fake tensor, as in a cache, all that it stored
    is undone, to stay consistent.
    """
    originals = [(holder, _items(holder)) for holder in (*in_modules, *others)]
    for holder in in_modules:
        holder.update({key: stand_ins[id(old)] for key, old in holder.items() if id(old) in stand_ins})
    at_start = [_items(holder) for holder in in_modules] + [
        items for _, items in originals[len(in_modules) :]
    ]
    stores = Stores({}, [])
    try:
        yield stores
    finally:
        changes = [
            (key, original.get(key), new)
            for (holder, original), start in zip(originals, at_start)
            for key, new in _items(holder).items()
            if new is not start.get(key)
        ]
        for key, old, new in changes:
            if id(old) in stand_ins:
                stores.assigned[id(old)] = new
            else:
                stores.elsewhere.extend([(key, leaf) for leaf in pytree.tree_leaves(new) if is_fake(leaf)])
        if any(is_fake(leaf) for *_, new in changes for leaf in pytree.tree_leaves(new)):
            for container, original in originals:
                _restore(container, original)
        for holder, (_, original) in zip(in_modules, originals):
            holder.update({key: old for key, old in original.items() if id(old) in stand_ins})


def _items(holder: Container) -> dict[Any, Any]:
    if isinstance(holder, dict):
        return dict(holder)
    return dict(enumerate(holder if isinstance(holder, list) else gc.get_referents(holder)))


def _restore(holder: Container, items: dict[Any, Any]) -> None:
    if isinstance(holder, dict):
        for key in holder.keys() - items.keys():
            del holder[key]
        holder.update({key: old for key, old in items.items() if holder.get(key, holder) is not old})
    elif isinstance(holder, list):
        holder[:] = items.values()
    elif items:
        holder.cell_contents = items[0]
