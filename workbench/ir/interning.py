"""Hash-consing: equal IR nodes are one object, so equality is identity and analyses can be cached."""

from __future__ import annotations

from _weakref import _remove_dead_weakref  # type: ignore[attr-defined]
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import lru_cache, partial
from operator import methodcaller
from types import MethodType
from typing import TYPE_CHECKING, Any, TypeVar, cast, dataclass_transform
from weakref import ref

from workbench.ir.records import RECIPES

_KEPT = 1 << 11  # results for each analysis, so that memory stays flat
_caches: list[Any] = []

Analysis = TypeVar("Analysis", bound=Callable[..., Any])
Node = TypeVar("Node")


class _Entry(ref):  # type: ignore[type-arg]
    """A weak reference in the intern table. A WeakValueDictionary would take a tenth of lowering's time."""

    __slots__ = ("forget",)
    forget: Callable[[], None]


_alive: dict[tuple[Any, ...], _Entry] = {}
_new = object.__new__
# Python drops an exception that is raised in a weak reference's callback, Ctrl-C included. So the callback
# is made of C functions only, in which no signal is handled. The removal is WeakValueDictionary's own.
_remove_if_dead = partial(_remove_dead_weakref, _alive)
_forget = methodcaller("forget")


class Interned:
    """The base of `@interned` classes, whose constructor returns the existing instance for equal fields.

    A new instance is a draft until it is in the table, so `__post_init__` may assign to it.
    """

    __slots__ = ("__weakref__",)
    __match_args__: tuple[str, ...] = ()

    if not TYPE_CHECKING:  # type checkers should see each dataclass's own constructor

        def __new__(cls, *args, **named):
            key = cls, args
            if not named and (entry := _alive.get(key)) is not None and (known := entry()) is not None:
                return known
            draft, fill, _, places = RECIPES[cls]
            node = _new(draft)
            if named:
                fill(node, *args, **named)
            else:
                fill(node, *args)
            node.__class__ = cls
            if len(args) != len(places) or cls.interning_key is not Interned.fields:
                key = cls, node.interning_key()
            entry = _Entry(node, _forget)
            entry.forget = MethodType(_remove_if_dead, key)
            # The notebook lowers kernels on a background thread too. Of two equal nodes, the first here wins.
            while (known := _alive.setdefault(key, entry)()) is None:
                _remove_if_dead(key)
            return known

    def fields(self) -> tuple[Any, ...]:
        return RECIPES[type(self)].values_of(self)

    interning_key = fields  # what makes two of them the same

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={getattr(self, name)!r}" for name in self.__match_args__)
        return f"{type(self).__name__}({fields})"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.fields()


@dataclass_transform(eq_default=False, frozen_default=True)
def interned(cls: type[Node]) -> type[Node]:
    """Make a subclass of `Interned` a frozen dataclass, whose fields only `Interned.__new__` sets."""
    return dataclass(frozen=True, slots=True, init=False, eq=False, repr=False)(cls)


def cached(analysis: Analysis, kept: int = _KEPT) -> Analysis:
    """Memoize an analysis in an LRU cache. Interned arguments hash by identity, so look-ups are cheap."""
    _caches.append(remembering := lru_cache(kept)(analysis))
    return cast(Analysis, remembering)


def memo(kept: int) -> Callable[[Hashable, Callable[[], Any]], Any]:
    """A cache for results whose key is not their arguments. It takes a key, and a way to get the result."""
    holder_for: Callable[[Hashable], list[Any]] = cached(lambda _: [], kept)

    def remembered(key: Hashable, make: Callable[[], Any]) -> Any:
        if not (holder := holder_for(key)):
            holder.append(make())
        return holder[0]

    return remembered


def clear_caches() -> None:
    for analysis in _caches:
        analysis.cache_clear()
