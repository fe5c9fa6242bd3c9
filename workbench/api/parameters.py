"""The parameters of a program's Python function, and the keys under which its traces are cached."""

import dataclasses
import inspect
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from workbench.api.snapshots import is_library_class
from workbench.errors import ArgumentError, ProgramError
from workbench.frontend import Graph, Spec
from workbench.ir import DType, as_dtype
from workbench.runtime.launcher.arrays import as_array, dtype_name
from workbench.runtime.launcher.layouts import Order, order_of, simplest_order

Kind = Spec | type | DType  # a tensor, a Python scalar or a NumPy scalar
_SIMPLE = frozenset((bool, int, str, type(None)))


class ProgramParameters:
    """A function's run-time parameters, and its keyword-only ones, which are compile-time constants."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise ProgramError("trace", repr(function), "it is not a function", "put @wb.program above a def")
        self.program: str = getattr(function, "__name__", "program")
        self._signature = inspect.signature(function)
        parameters = self._signature.parameters.values()
        for param in parameters:
            if param.kind in (param.VAR_POSITIONAL, param.VAR_KEYWORD):
                reason = f"its inputs take their parameters' names, and {param} has none"
                raise ProgramError("trace", self.program, reason, "list the parameters one by one")
            if param.name == "out" and param.kind is param.KEYWORD_ONLY:
                reason = "`out` is how a call says where to put the result"
                raise ProgramError("trace", self.program, reason, "rename that parameter")
        self.names = tuple([param.name for param in parameters if param.kind is not param.KEYWORD_ONLY])
        self.constants = frozenset(self._signature.parameters).difference(self.names)
        given = {param.name: param.default for param in parameters if param.default is not param.empty}
        self.defaults = {name: value for name, value in given.items() if name in self.names}
        self.constant_defaults = {name: value for name, value in given.items() if name in self.constants}
        self._required = self.constants.difference(given)
        # A call with this many arguments and no keyword is complete as it stands.
        self.count = -1 if self._required else len(self.names)
        self._default_values = tuple(self.defaults.values())

    def split(self, args: tuple[Any, ...], named: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """A value for each run-time parameter in order, and the constants that the call gives."""
        missing = len(self.names) - len(args)
        if 0 <= missing <= len(self.defaults) and self._required <= named.keys() <= self.constants:
            return (args + self._default_values[-missing:] if missing else args), named
        try:
            bound = self.defaults | self._signature.bind(*args, **named).arguments
        except TypeError as error:
            raise ArgumentError(
                "call", self.program, str(error), f"call {self.program}{self._signature}"
            ) from None
        constants = {name: value for name, value in named.items() if name in self.constants}
        return tuple([bound[name] for name in self.names]), constants


def kind_of(value: Any, name: str, program: str) -> Kind:
    """An argument's type for tracing: a Spec for an array, else a Python scalar type or a DType."""
    if isinstance(value, Spec):
        return value
    for scalar in () if isinstance(value, np.generic) else (bool, int, float):
        if isinstance(value, scalar):
            return scalar
    array = value if isinstance(value, np.generic) else as_array(value, name)
    if array is None:
        reason = f"argument {name!r} is a {type(value).__name__}, not an array or a number"
        fix = f"pass one, or make it a compile-time constant: def {program}(..., *, {name})"
        raise ArgumentError("call", program, reason, fix)
    try:
        dtype = as_dtype(dtype_name(array))
    except ArgumentError as error:
        reason = f"argument {name!r} has {error.culprit}, which kernels do not support"
        raise ArgumentError("call", program, reason, error.fix) from None
    if isinstance(value, np.generic):
        return dtype
    return Spec(tuple(array.shape), dtype, order=order_of(array) or ())  # a sliced one is copied row by row


def orders_among(names: Sequence[str], kinds: Sequence[Kind]) -> dict[str, Order]:
    """The order in memory of each argument that is transposed or permuted, by name."""
    permuted = ((name, kind) for name, kind in zip(names, kinds) if isinstance(kind, Spec) and kind.order)
    return {name: order for name, spec in permuted if (order := simplest_order(spec.shape, spec.order))}


def layouts_of(graph: Graph, args: Sequence[Any]) -> dict[str, Order]:
    """The same for the arguments of a traced program."""
    names = [param.name for param in graph.params]
    return orders_among(names, [kind_of(value, name, graph.name) for name, value in zip(names, args)])


def constants_key(constants: Mapping[str, Any], objects: list[Any] | None = None) -> Hashable:
    """A key that is equal only for constants that trace alike, so not for 1, 1.0 and True, or 0.0 and -0.0.

    Objects whose contents the key omits are appended to `objects`, so the caller can watch them for changes.
    """
    objects = [] if objects is None else objects
    return tuple([(name, _frozen(value, objects)) for name, value in constants.items()]) or None


def _frozen(value: Any, objects: list[Any]) -> tuple[Any, ...]:
    kind: type = type(value)
    if kind in _SIMPLE:
        return kind, value
    if kind is float:
        return kind, value.hex()
    if (kind is np.ndarray or isinstance(value, np.generic)) and not value.dtype.hasobject:
        return kind, value.dtype, value.shape, value.tobytes()
    if (parts := _parts(value)) is not None:
        objects.append(kind)
        return kind, tuple([_frozen(part, objects) for part in parts])
    objects.append(value)
    # A user's own `==` may ignore an attribute that the program reads.
    return kind, value if is_library_class(kind) and isinstance(value, Hashable) else id(value)


def _parts(value: Any) -> Iterable[Any] | None:
    """All that a container or a frozen dataclass holds. None for any other object."""
    if type(value) in (list, set, frozenset) or isinstance(value, tuple):
        return value
    if type(value) is dict:
        return value.items()
    if dataclasses.is_dataclass(type(value)) and value.__dataclass_params__.frozen:
        names = getattr(value, "__dict__", None) or [field.name for field in dataclasses.fields(value)]
        return [getattr(value, name, None) for name in names]
    return None
