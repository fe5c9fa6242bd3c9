"""A call's arguments, taken apart into run-time inputs and compile-time constants.

Arrays are inputs, also inside tuples, lists and dicts. So are floats, unless their parameter is keyword-only.
All else is a constant, because PyTorch code uses it as a dimension, a size or a flag.
"""

import inspect
import keyword
import operator
import re
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from inspect import Parameter
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from workbench.api.parameters import constants_key
from workbench.errors import ArgumentError, ProgramError
from workbench.frontend import Spec, Tensor
from workbench.ir import as_dtype
from workbench.ir.names import claim_name
from workbench.pytorch.origins import is_users

_ANY_ARGUMENTS = inspect.signature(lambda *args, **options: None)


def signature_for(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function)
    except ValueError:  # PyTorch's built-in functions have none
        return _ANY_ARGUMENTS


def identifier(text: str) -> str:
    """A Python name for a path such as `layers.0.weight`."""
    name = re.sub(r"\W+", "_", text).strip("_") or "tensor"
    return f"layer{name}" if name[0].isdigit() else name + "_" * (keyword.iskeyword(name) or name == "out")


def is_array(value: Any) -> bool:
    return (
        isinstance(value, torch.Tensor | np.ndarray | Spec | Tensor)
        or hasattr(type(value), "__dlpack__")
        or hasattr(type(value), "__cuda_array_interface__")
    )


def without_meta(value: Any) -> Any:
    """A spec in place of a tensor on the meta device, which has no data. Other values stay as they are."""
    if isinstance(value, torch.Tensor) and value.is_meta:
        return Spec(tuple(value.shape), as_dtype(value.dtype))
    return value


@dataclass(frozen=True, slots=True)
class InputSlot:
    """Marks the place of a run-time input among a call's arguments."""

    name: str


@dataclass(frozen=True)
class TorchCall:
    """The arguments of one call."""

    signature: inspect.Signature
    arguments: dict[str, Any]  # by parameter, with an InputSlot for each input
    inputs: dict[str, Any]  # by name, in order

    @classmethod
    def of(
        cls, program: str, signature: inspect.Signature, args: Sequence[Any], named: Mapping[str, Any]
    ) -> "TorchCall":
        """Take apart the arguments that are given. Missing ones are reported when the call is traced."""
        try:
            given = signature.bind_partial(*args, **named).arguments
        except TypeError as error:
            raise ArgumentError("call", program, str(error), f"call {program}{signature}") from None
        inputs: dict[str, Any] = {}

        def slot(name: str, value: Any) -> InputSlot:
            name = claim_name(identifier(name), set(inputs))
            inputs[name] = value
            return InputSlot(name)

        def marked(name: str, value: Any) -> Any:
            if is_array(value):
                return slot(name, value)
            if isinstance(value, float | np.floating):
                is_constant = signature.parameters[name].kind is Parameter.KEYWORD_ONLY
                return float(value) if is_constant else slot(name, float(value))
            if isinstance(value, np.generic):
                return value.item()
            if not any(map(is_array, pytree.tree_leaves(value))):
                return value
            return pytree.tree_map_with_path(
                lambda path, leaf: slot(name + pytree.keystr(path), leaf) if is_array(leaf) else leaf, value
            )

        return cls(signature, {name: marked(name, value) for name, value in given.items()}, inputs)

    def with_constant_floats(self) -> "TorchCall":
        """The same call, for code that needs the values of its floats while it is traced."""
        floats = {name: value for name, value in self.inputs.items() if isinstance(value, float)}
        arguments = {
            name: floats.get(value.name, value) if isinstance(value, InputSlot) else value
            for name, value in self.arguments.items()
        }
        return TorchCall(self.signature, arguments, {n: x for n, x in self.inputs.items() if n not in floats})

    def after(self, signature: inspect.Signature, first: Any, values: Sequence[Any]) -> "TorchCall":
        """The call of a function that takes one more argument first, with these values for the inputs."""
        head = TorchCall.of("backward", signature, (first,), {})
        return TorchCall(
            signature, head.arguments | self.arguments, head.inputs | dict(zip(self.inputs, values))
        )

    def without_data(self) -> "TorchCall":
        """A copy to keep, which holds no array alive."""
        return TorchCall(self.signature, self.arguments, dict.fromkeys(self.inputs))

    def key(self, objects: list[Any] | None = None) -> Hashable:
        """Equal for calls with the same constants and slots. `objects` is as in `constants_key`."""
        return constants_key(self.arguments, objects)

    def constants(self) -> Iterator[tuple[str, Any]]:
        """The arguments that hold no input."""
        for name, value in self.arguments.items():
            if not any(isinstance(leaf, InputSlot) for leaf in pytree.tree_leaves(value)):
                yield name, value

    def apply(self, function: Callable[..., Any], inputs: Mapping[str, Any]) -> Any:
        """Call the function with these values in the places of the inputs."""
        filled = pytree.tree_map_only(InputSlot, lambda slot: _stand_in(inputs[slot.name]), self.arguments)
        filled |= pytree.tree_map(lambda x: x, dict(self.constants()), is_leaf=_is_not_list_or_dict)
        before = {name: pytree.tree_flatten(value) for name, value in filled.items()}
        bound = inspect.BoundArguments(self.signature, filled)
        result = function(*bound.args, **bound.kwargs)
        for name, (old, structure) in before.items():
            new, structure_now = pytree.tree_flatten(filled[name])
            if structure_now != structure or not all(map(operator.is_, old, new)):
                reason = "a call runs a kernel, which can change arrays but not the containers that hold them"
                raise ProgramError("change", f"the items of {name!r}", reason, "change a copy, and return it")
        return result


def _is_not_list_or_dict(value: Any) -> bool:
    return type(value) not in (list, dict)


class _RunTimeFloat(torch.SymFloat):
    """A float whose value only the kernel knows. In the user's code, `isinstance(x, float)` is still true."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        frame: Any = sys._getframe(1)
        frame = frame.f_back if frame.f_code.co_name == "__instancecheck__" else frame
        return float if is_users(frame.f_code.co_filename) else type(self)


def _stand_in(value: Any) -> Any:
    return _RunTimeFloat(value.node) if isinstance(value, torch.SymFloat) else value
