"""A hash of a reference function that is the same in every process, by which stored trials are found.

It covers the function's bytecode and all that it names: closure variables, globals, other functions and
arrays. The source text would not do, as `lambda x: factor * x` reads the same for every factor.
"""

import hashlib
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from workbench.api import Program
from workbench.api.free_names import free_names
from workbench.api.snapshots import is_library_class, is_library_function
from workbench.runtime import HandwrittenKernel, Kernel
from workbench.runtime.launcher import arrays
from workbench.search.space.labels import identifying_text

_PLAIN = (type(None), bool, int, float, complex, str, bytes)


def reference_hash(reference: Any) -> str:
    digest, pending = hashlib.sha256(), [reference]
    seen: dict[int, tuple[int, Any]] = {}  # each object is kept alive, so that its id stays its own
    while pending:
        value = pending.pop()
        if type(value) in _PLAIN:
            digest.update(f"{value!r},".encode())
        elif id(value) in seen and type(value) is not tuple:  # equal tuples may or may not be one object
            digest.update(f"object {seen[id(value)][0]},".encode())
        else:
            if type(value) is not tuple:
                seen[id(value)] = len(seen), value
            pending += (parts := _parts(value))
            digest.update(f"{type(value).__name__} of {len(parts)},".encode())
    return digest.hexdigest()[:20]


def _parts(value: Any) -> list[Any]:
    """What to hash in place of a value: its code, contents or state, but no file names or line numbers."""
    if arrays.is_torch(value) or arrays.is_cupy(value) or type(value) is np.ndarray:
        array = arrays.plain_numpy(value)
        data = array.tolist() if array.dtype.hasobject else hashlib.sha256(array.tobytes()).digest()
        return [str(array.dtype), array.shape, data]
    match value:
        case HandwrittenKernel():
            return [value.identity]
        case Kernel():  # its IR before the passes, which upgrades seldom change
            return [value.passes[0].text if value.passes else value.source]
        case Program():
            return [value.function]
        case FunctionType() if not is_library_function(value):
            return [value.__code__, value.__defaults__, value.__kwdefaults__, *_named_by(value)]
        case CodeType():
            return [value.co_code, value.co_consts, value.co_names]
        case type() if not is_library_class(value):
            members = [member for name, member in vars(value).items() if name[:2] != "__" or callable(member)]
            return [*value.__bases__, *members]
        case property():
            return [value.fget]
        case FunctionType() | type() | ModuleType():
            return [value.__name__, getattr(value, "__module__", None), getattr(value, "__wrapped__", None)]
        case tuple() | list():
            return list(value)
        case set() | frozenset():
            return sorted(value, key=identifying_text)
    try:
        state = getattr(value, "__wrapped__", None) or value.__reduce_ex__(4)  # what pickle would save
    except Exception:
        return [identifying_text(value)]
    if not isinstance(state, tuple):
        return [state]
    return [list(part) if isinstance(part, Iterator) else part for part in state]


def _named_by(function: FunctionType) -> Iterator[Any]:
    """The values of a function's globals and closure variables. For a module, only the attribute used."""
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
    for scope, name, accesses in free_names(function.__code__):
        if scope == "closure":
            value = cells[name].cell_contents if name in cells else None
        else:
            value = function.__globals__.get(name) if scope == "global" else name
        for _, key in accesses:
            if isinstance(value, ModuleType):
                value = getattr(value, str(key), None)
        yield value
