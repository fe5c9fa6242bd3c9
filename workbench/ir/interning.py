"""One object for each distinct value, so that equality is identity and analyses can be cached."""

from __future__ import annotations

from threading import RLock
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

_alive: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()
_lock = RLock()  # the notebook lowers kernels on a background thread too


class _Interning(type):
    if not TYPE_CHECKING:  # type checkers should see each dataclass's own constructor

        def __call__(cls, *args, **named):
            if not named and (known := _alive.get((cls, *args))) is not None:
                return known
            node = super().__call__(*args, **named)
            with _lock:
                return _alive.setdefault((cls, *node.identity()), node)


class Interned(metaclass=_Interning):
    """The base of frozen dataclasses that are built only once."""

    __slots__ = ("__weakref__",)
    __match_args__: tuple[str, ...] = ()

    def fields(self) -> tuple[Any, ...]:
        return tuple([getattr(self, name) for name in self.__match_args__])

    def identity(self) -> tuple[Any, ...]:
        return self.fields()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.fields()
