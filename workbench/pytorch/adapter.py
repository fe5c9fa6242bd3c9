"""Between the parameters of PyTorch code and those of its kernel."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.utils import _pytree as pytree

from workbench.api.parameters import constants_key
from workbench.errors import ArgumentError
from workbench.pytorch.calls import InputSlot, TorchCall, is_array, without_meta


class _Verbatim(str):
    """Text that shows without quotes inside a container."""

    __repr__ = str.__str__


@dataclass(frozen=True, eq=False)
class CallAdapter:
    """Lets a kernel take the PyTorch function's own arguments, by checking constants and adding weights."""

    call: TorchCall
    names: Sequence[str]  # of the kernel's parameters: the inputs, and then the weights
    floats: frozenset[str]  # those of them that are not arrays
    readers: Sequence[Callable[[], Any]]  # one for each weight
    wrt: tuple[str, ...] | None  # as in FlatProgram

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process gets no adapter, and so needs neither the weights nor PyTorch."""
        return type(None), ()

    def as_written(self, inputs: Mapping[str, str], text_of: Callable[[Any], str]) -> tuple[list[str], str]:
        """Python for the call, given that for each input: its positional arguments, and then its keywords."""

        def written(value: Any) -> str:
            leaves, structure = pytree.tree_flatten(value)
            texts = [inputs[leaf.name] if isinstance(leaf, InputSlot) else text_of(leaf) for leaf in leaves]
            return repr(structure.unflatten(map(_Verbatim, texts)))

        bound = inspect.BoundArguments(self.call.signature, self.call.arguments)
        named = bound.kwargs | ({"wrt": self.wrt} if self.wrt else {})
        return list(map(written, bound.args)), "".join(f", {k}={written(v)}" for k, v in named.items())

    def __call__(self, kernel: str, args: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
        """The kernel's arguments by name. Those that already match its parameters are taken as they are."""
        fits = [is_array(arg) != (name in self.floats) for name, arg in zip(self.names, args)]
        if len(args) == len(self.names) and not named and all(fits):
            return dict(zip(self.names, map(without_meta, args)))
        call = TorchCall.of(kernel, self.call.signature, args, named)
        values = dict(call.inputs)
        for name, given in call.arguments.items():
            built = self.call.arguments.get(name, call.signature.parameters[name].default)
            if isinstance(built, InputSlot):
                values.setdefault(built.name, given)
                continue
            given = values.pop(given.name) if isinstance(given, InputSlot) else given
            if is_array(given) or constants_key({name: given}) != constants_key({name: built}):
                reason = f"it was built for {name}={built!r}, and that is a compile-time constant"
                raise ArgumentError("call", kernel, reason, "build a kernel for these arguments")
        for name, read in zip(self.names[len(self.call.inputs) :], self.readers):
            values[name] = read().detach()
        return {name: without_meta(value) for name, value in values.items()}
