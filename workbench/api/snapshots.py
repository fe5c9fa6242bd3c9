"""A snapshot of the Python state that a trace can read, to tell at each call whether the trace still holds.

It starts from the program's function and constants. It follows the globals and closure variables that the
code names, then the functions, classes, modules, containers, objects and arrays that these lead to. It may
hold more than the trace read: that costs a needless trace after a change, and never a wrong result.
"""

import gc
import importlib
import io
import logging
import operator
import os
import random
import sys
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from contextvars import ContextVar
from functools import lru_cache, partial
from importlib.util import resolve_name
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np

from workbench.api.free_names import Accessor, FreeName, free_names
from workbench.runtime.launcher import arrays

# Past either limit, comparing would take longer than tracing, so the program is traced at every call.
MAX_VALUES = 10_000
MAX_ARRAY_BYTES = 2**20

_ABSENT = object()
_SEPARATOR = (_ABSENT,)  # between two objects' contents, so that a value that moves across is noticed
_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, CodeType)
# These change as they are used, and a trace should not be repeated for that.
_STREAMS = (io.IOBase, logging.Logger, random.Random, np.random.Generator, np.random.RandomState)
_UNCHANGING = (np.dtype, np.number, np.bool_, *_STREAMS)
_IMMUTABLE_HOLDERS = (tuple, frozenset, MethodType, BuiltinMethodType, property, staticmethod, classmethod)
_WRITE_ONLY_METHODS = ("append", "extend", "add")
# These reach names that the bytecode does not show.
_DYNAMIC = (globals, eval, exec, __import__, importlib.import_module)
# The code of these packages is taken not to change, and not to read the user's state unless it is handed it.
_LIBRARIES = sys.stdlib_module_names | {"workbench", "numpy", "scipy", "sympy", "pandas", "torch", "cupy"}
_IMMUTABLE_LIBRARIES = ("workbench", "sympy", "typing")


def _package(module_name: object) -> str:
    return str(module_name).partition(".")[0]


@lru_cache(maxsize=1024)
def is_library_class(cls: type) -> bool:
    """Whether a library defines it. One made by `exec` or `make_dataclass` only names such a module."""
    is_builtin = not cls.__flags__ & (1 << 9)  # Py_TPFLAGS_HEAPTYPE
    is_exported = getattr(sys.modules.get(cls.__module__), cls.__name__, None) is cls
    return _package(cls.__module__) in _LIBRARIES and (is_builtin or is_exported)


def is_library_function(function: FunctionType) -> bool:
    return _package(function.__globals__.get("__name__")) in _LIBRARIES


class _UntrackableError(Exception):
    """The state is too large, on a GPU, or reached by names that the bytecode does not show."""


class StateSnapshot:
    """The state that can be reached from `roots`, as it is now. An incomplete snapshot is never current."""

    def __init__(self, roots: Iterable[Any], walk: "StateWalk | None" = None) -> None:
        self._roots = list(roots)  # kept alive, as callers know them by their ids
        # Each (function, owner, key, result): looking the key up again must give the same object.
        self._lookups: list[tuple[Callable[..., Any], Any, Any, Any]] = []
        # Each (function, argument, result): calling the function again must give an equal value.
        self._values: list[tuple[Callable[[Any], Any], Any, Any]] = []
        self._holders: list[Any] = []  # containers and objects, which must still hold the same objects
        self.is_complete = True
        try:
            (walk or StateWalk(self)).run(self._roots)
        except _UntrackableError:
            self._lookups, self._values, self._holders, self.is_complete = [], [], [], False
        self._contents = gc.get_referents(*self._holders)

    def is_current(self) -> bool:
        """Whether nothing has changed. Every call of a program runs this."""
        try:
            for look_up, owner, key, value in self._lookups:
                if look_up(owner, key, _ABSENT) is not value:
                    return False
            for read, source, value in self._values:
                if read(source) != value:
                    return False
        except Exception:
            return False  # a property now fails, or a cell was emptied; the trace reports it if it matters
        if self._holders:
            contents = gc.get_referents(*self._holders)
            return len(contents) == len(self._contents) and all(map(operator.is_, contents, self._contents))
        return self.is_complete


class StateWalk:
    """Walks the objects that can be reached from the roots, and records in a snapshot how to recheck each."""

    def __init__(self, snapshot: StateSnapshot) -> None:
        self.snapshot, self.max_values = snapshot, MAX_VALUES
        self.pending: list[Any] = []
        self.seen: dict[Any, Any] = {}
        self.values = self.array_bytes = 0

    def run(self, roots: list[Any]) -> None:
        self.pending += roots
        while self.pending:
            value = self.pending.pop()
            if type(value) not in _PLAIN and self._is_new(id(value), value):
                self._visit(value)

    def _is_new(self, key: Any, kept: Any) -> bool:
        is_new = key not in self.seen
        self.seen[key] = kept
        self._count(is_new)
        return is_new

    def _count(self, values: int, array_bytes: int = 0) -> None:
        self.values += values
        self.array_bytes += array_bytes
        if self.values > self.max_values or self.array_bytes > MAX_ARRAY_BYTES:
            raise _UntrackableError

    def _visit(self, value: Any) -> None:
        """Record how to notice a change in this object, and queue the objects that it leads to."""
        kind = type(value)
        if any(value is function for function in _DYNAMIC):
            raise _UntrackableError
        if value is os.getenv:
            self.pending.append(os.environ)
        elif kind is FunctionType:
            self._function(value)
        elif issubclass(kind, ModuleType):
            if _package(value.__name__) not in _LIBRARIES:
                self._namespace(vars(value), _is_special)
        elif issubclass(kind, type):
            self._class(value)
        elif _package(kind.__module__) == "sympy" and kind.__hash__ is None:  # a mutable matrix or array
            self._record(str, value)
        elif _package(kind.__module__) in _IMMUTABLE_LIBRARIES:
            self.pending.append(getattr(value, "__wrapped__", None))  # a program's function
        elif kind is BuiltinMethodType and value.__name__ in _WRITE_ONLY_METHODS:
            pass  # a log that the trace only adds to
        elif kind is ContextVar:
            self.pending.append(self._look_up(_context_value, value, None))
        elif kind is np.ufunc:  # one from np.frompyfunc holds a function of the user's
            self.pending += filter(callable, gc.get_referents(value))
        elif kind is weakref.ref:
            self.pending.append(value())
        elif not issubclass(kind, _UNCHANGING):
            self._object(value)

    def _object(self, value: Any) -> None:
        if arrays.is_torch(value) or arrays.is_cupy(value) or isinstance(value, np.ndarray | np.void):
            return self._array(value)
        kind: type = type(value)
        if not is_library_class(kind):
            self._attributes(value)
        if kind not in _IMMUTABLE_HOLDERS:
            self._hold(value)
        if isinstance(value, dict):
            self._record(tuple, value)  # the garbage collector does not list keys that are strings
        with suppress(TypeError, ValueError, BufferError), memoryview(value) as view:
            self._count(0, view.nbytes)
            self._record(bytes, value)
        # What the garbage collector sees: items, attributes, slots, the class, a partial's arguments.
        self.pending += gc.get_referents(value)

    def _attributes(self, value: Any) -> None:
        """Record an object's attributes by name, since the garbage collector lists only their values."""
        self.pending.append(_stored_attribute(value, "__dict__", None))
        for cls in type(value).__mro__:
            for name, member in vars(cls).items():
                if "__slots__" in vars(cls) and type(member) is MemberDescriptorType:
                    self._look_up(_stored_attribute, value, name)

    def _array(self, array: Any) -> None:
        if arrays.device_of(array) is not None:
            raise _UntrackableError  # to compare it would wait for the GPU, which the trace may not need to
        try:
            values = arrays.to_numpy(array)
        except (TypeError, RuntimeError):  # such as a sparse tensor
            raise _UntrackableError from None
        self._count(0, values.nbytes)
        self._record(_array_contents, array)
        self.pending += values.ravel().tolist() if values.dtype.hasobject else []
        self.pending.append(getattr(array, "__dict__", None) or None)  # a masked array keeps its mask there

    def _class(self, cls: type) -> None:
        if not is_library_class(cls):
            self._namespace(gc.get_referents(vars(cls))[0], _describes_a_class)
            self.pending += [*cls.__bases__, type(cls)]

    def _namespace(self, names: dict[str, Any], is_ignored: Callable[[str], bool]) -> None:
        self._hold(names)
        self.pending += [value for name, value in names.items() if not is_ignored(name)]

    def _function(self, function: FunctionType) -> None:
        package = _package(function.__globals__.get("__name__"))
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
        is_root = any(function is root for root in self.snapshot._roots)
        if package in _LIBRARIES and not is_root:
            if package != "workbench":  # a decorator's closure holds the user's function
                self.pending += cells.values()
            return
        # Reloading a module in a notebook swaps these in place.
        for part in ("__code__", "__defaults__", "__kwdefaults__"):
            self.pending.append(self._look_up(getattr, function, part))
        if vars(function):
            self.pending.append(vars(function))
        elif not is_root:
            self._record(len, vars(function))
        for free in free_names(function.__code__):
            self.pending.append(self._follow(self._resolve(free, function, cells), free.accesses))

    def _resolve(self, free: FreeName, function: FunctionType, cells: dict[str, CellType]) -> Any:
        """Look up a free name's current value, and record the look-up in the snapshot."""
        name = free.name
        if free.scope == "global":
            value = self._look_up(dict.get, function.__globals__, name)
            return self._look_up(dict.get, function.__builtins__, name) if value is _ABSENT else value  # type: ignore[attr-defined]
        if free.scope == "import":
            with suppress(ImportError):
                name = resolve_name(name, function.__globals__.get("__package__"))
            return tuple([self._look_up(dict.get, sys.modules, module) for module in (name, _package(name))])
        if name not in cells:
            return None  # a variable of the function itself, which a function inside it reads
        if not gc.get_referents(cells[name]):
            return cells[name]  # it is empty, so watch it for a first value
        return self._look_up(getattr, cells[name], "cell_contents")

    def _follow(self, value: Any, accesses: tuple[Accessor, ...]) -> Any:
        """Follow and record a chain of attribute and item accesses. Return the object left to walk."""
        for kind, key in accesses:
            if kind == "item":
                if type(value) is not dict:
                    break
                value = self._look_up(dict.get, value, key)
                continue
            name = str(key)
            if value is sys.modules["workbench"] or type(value) in _PLAIN:
                return None
            try:
                first, second = getattr(value, name, _ABSENT), getattr(value, name, _ABSENT)
            except Exception:
                break
            if first is second:
                value = self._look_up(getattr, value, name)
            elif isinstance(first, MethodType | BuiltinMethodType):
                return first if isinstance(first, BuiltinMethodType) else (first, value)
            elif _is_plain(first):  # worked out at each access, as an array's shape is
                return self._record(partial(_attribute_text, name), value)
            else:
                break
        return value

    def _look_up(self, function: Callable[..., Any], owner: Any, key: Any) -> Any:
        """Look a key up with a function like `getattr`, and record that the result must stay the same."""
        value = function(owner, key, _ABSENT)
        if self._is_new((function, id(owner), key), owner):
            self.snapshot._lookups.append((function, owner, key, value))
        return value

    def _record(self, read: Callable[[Any], Any], source: Any) -> None:
        self.snapshot._values.append((read, source, read(source)))

    def _hold(self, holder: Any) -> None:
        """Record that a container must go on holding the same objects."""
        if contents := gc.get_referents(holder):
            self._count(len(contents))
        if contents or gc.is_tracked(holder) or isinstance(holder, dict):
            self.snapshot._holders += [holder, _SEPARATOR]


def _is_special(name: str) -> bool:
    return name.startswith("__")


def _describes_a_class(name: str) -> bool:
    prefixes = ("__dataclass_", "__annotat", "_abc_")
    return name.startswith(prefixes) or name in ("__dict__", "__weakref__", "__repr__")


def _is_plain(value: Any) -> bool:
    return type(value) in _PLAIN or (isinstance(value, tuple) and all(map(_is_plain, value)))


def _stored_attribute(owner: Any, name: str, default: Any) -> Any:
    """As `getattr`, without running a `__getattr__` of the user's."""
    try:
        return object.__getattribute__(owner, name)
    except AttributeError:
        return default


def _attribute_text(name: str, owner: Any) -> str:
    return repr(getattr(owner, name))  # as text, 1 differs from 1.0, and NaN equals itself


def _context_value(variable: ContextVar[Any], key: None, default: Any) -> Any:
    return variable.get(default)


def _array_contents(array: Any) -> tuple[Any, ...]:
    values = arrays.to_numpy(array)
    return values.dtype, values.shape, values.tobytes()
