"""Quick construction of frozen dataclasses, of which lowering makes thousands.

A frozen dataclass sets each field through `object.__setattr__`, at several times the cost of an assignment.
So an instance starts as a draft, a subclass that allows assignments, and then takes its own class.
"""

from collections.abc import Callable
from copy import copy
from dataclasses import fields, make_dataclass
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

Record = TypeVar("Record")
_new = object.__new__


class _Recipe(NamedTuple):
    """How to take apart and make the instances of one class."""

    draft: type
    fill: Callable[..., None]  # the draft's `__init__`
    values_of: Callable[[Any], tuple[Any, ...]]
    places: dict[str, int]  # of each field among the constructor's arguments


class _Recipes(dict[type, _Recipe]):
    def __missing__(self, cls: Any) -> _Recipe:
        own: Any = [(f.name, f.type, copy(f)) for f in fields(cls)]
        hooks = {"__post_init__": cls.__post_init__} if hasattr(cls, "__post_init__") else {}
        unfrozen: Any = make_dataclass(cls.__name__, own, namespace=hooks, eq=False, repr=False)
        methods = {"__setattr__": object.__setattr__, "__delattr__": object.__delattr__}
        draft = type(cls.__name__, (cls,), {"__slots__": (), **methods})
        names = cls.__match_args__
        values_of = attrgetter(*names) if len(names) > 1 else lambda x: tuple(getattr(x, n) for n in names)
        places = {name: place for place, name in enumerate(names)}
        self[cls] = _Recipe(draft, unfrozen.__init__, values_of, places)
        return self[cls]


RECIPES = _Recipes()


def replace(record: Record, /, **changes: Any) -> Record:
    """A quicker `dataclasses.replace`."""
    return with_fields(record, changes)


def with_fields(record: Record, changes: dict[str, Any]) -> Record:
    """A copy of a dataclass's instance with some fields changed."""
    cls = type(record)
    draft, fill, values_of, places = RECIPES[cls]
    values = [*values_of(record)]
    for name in changes:
        values[places[name]] = changes[name]
    if cls.__new__ is not _new:  # an interned node, which may exist already
        return cls(*values)
    changed: Any = _new(draft)
    fill(changed, *values)
    changed.__class__ = cls
    return changed
