"""Hash-consing: equal IR nodes are one object, so equality is identity and analyses can be cached."""

from __future__ import annotations

from _weakref import _remove_dead_weakref  # type: ignore[attr-defined]
from collections.abc import Callable
from functools import lru_cache, partial
from operator import methodcaller
from threading import RLock
from types import MethodType
from typing import TYPE_CHECKING, Any, TypeVar, cast
from weakref import ref

_KEPT = 1 << 11  # results for each analysis, so that memory stays flat
_caches: list[Any] = []

Analysis = TypeVar("Analysis", bound=Callable[..., Any])


class _Entry(ref):  # type: ignore[type-arg]
    """A weak reference in the intern table. A WeakValueDictionary would take a tenth of lowering's time."""

    __slots__ = ("forget",)
    forget: Callable[[], None]


_alive: dict[tuple[Any, ...], _Entry] = {}
_lock = RLock()  # the notebook lowers kernels on a background thread too
_build = type.__call__
# Python drops an exception that is raised in a weak reference's callback, Ctrl-C included. So the callback
# is made of C functions only, in which no signal is handled. The removal is WeakValueDictionary's own.
_remove_if_dead = partial(_remove_dead_weakref, _alive)
_forget = methodcaller("forget")


class _Interning(type):
    if not TYPE_CHECKING:  # type checkers should see each dataclass's own constructor

        def __call__(cls, *args, **named):
            key = cls, args
            if not named and (entry := _alive.get(key)) is not None and (known := entry()) is not None:
                return known
            node = _build(cls, *args, **named)
            if len(args) != len(cls.__match_args__) or cls.interning_key is not Interned.fields:
                key = cls, node.interning_key()
            with _lock:
                if (entry := _alive.get(key)) is not None and (known := entry()) is not None:
                    return known
                entry = _Entry(node, _forget)
                entry.forget = MethodType(_remove_if_dead, key)
                _alive[key] = entry
            return node


class Interned(metaclass=_Interning):
    """The base of frozen dataclasses whose constructor returns the existing instance for equal fields."""

    __slots__ = ("__weakref__",)
    __match_args__: tuple[str, ...] = ()

    def fields(self) -> tuple[Any, ...]:
        return tuple([getattr(self, name) for name in self.__match_args__])

    interning_key = fields  # what makes two of them the same

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.fields()


def cached(analysis: Analysis, kept: int = _KEPT) -> Analysis:
    """Memoize an analysis in an LRU cache. Interned arguments hash by identity, so look-ups are cheap."""
    _caches.append(remembering := lru_cache(kept)(analysis))
    return cast(Analysis, remembering)


def clear_caches() -> None:
    for analysis in _caches:
        analysis.cache_clear()
