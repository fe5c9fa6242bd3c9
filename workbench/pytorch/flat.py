"""The plain `Program` of one kind of call. Its parameters are the call's inputs and then the weights."""

import inspect
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from inspect import Parameter
from typing import Any

import torch

from workbench.api import Program
from workbench.api.parameters import kind_of
from workbench.errors import ArgumentError, ProgramError
from workbench.frontend import Spec, Tensor
from workbench.frontend.graph import Graph
from workbench.ir.names import claim_name
from workbench.pytorch.adapter import CallAdapter
from workbench.pytorch.calls import TorchCall, is_array, without_meta
from workbench.pytorch.capture import Captured, Traced, capture
from workbench.pytorch.interpreter import interpret
from workbench.pytorch.operators import SCATTERS
from workbench.pytorch.weights import TorchState
from workbench.runtime.binding import spec_of
from workbench.runtime.launcher.arguments import outs_of
from workbench.runtime.launcher.arrays import as_array, assign, overlap
from workbench.runtime.launcher.call_cache import remember


def kinds_for_capture(program: str, values: Mapping[str, Any]) -> tuple[Any, ...]:
    """All that PyTorch's tracer is told of each input: that it is a float, or its shape and dtype."""
    kinds: list[Any] = []
    for name, value in values.items():
        if isinstance(value, Tensor):
            kinds.append(spec_of(value.buffer))
        elif is_array(value):
            kind: Any = kind_of(without_meta(value), name, program)
            kinds.append(Spec(kind.shape, kind.dtype))
        else:
            kinds.append(float)
    return tuple(kinds)


def with_parameters(
    name: str, function: Callable[..., Any], params: Iterable[Parameter]
) -> Callable[..., Any]:
    """A function that calls `function`, and shows this name and these parameters."""
    shown: Any = partial(function)
    shown.__name__ = shown.__qualname__ = name
    shown.__signature__ = inspect.Signature(list(params))
    return shown


class FlatProgram(Program):
    """A PyTorch function, traced for one call's constants and one state of its modules.

    It returns the tensors among the function's results, and then the new values of what the function updates.
    A backward program updates nothing, and has in `wrt` the names of what it gives the gradients of.
    """

    def __init__(
        self,
        name: str,
        function: Traced,
        call: TorchCall,
        state: TorchState,
        wrt: tuple[str, ...] | None = None,
    ) -> None:
        self.call, self.state = call.without_data(), state
        self.traced: Any = function
        self.wrt = wrt
        kinds = kinds_for_capture(name, call.inputs)
        self.captured = captured = capture(name, function, kinds, state, {}, keeps_updates=wrt is None)
        self.readers, self.updated = [weight.read for weight in captured.weights], captured.updated
        taken = set(call.inputs)
        self.names = [*call.inputs, *[claim_name(weight.name, taken) for weight in captured.weights]]
        self.result_count = captured.results.count(torch.Tensor)
        self.returns_one = captured.structure.is_leaf() and self.result_count == 1 and not self.updated
        new_values = captured.module.graph.output_node().args[0][self.result_count :]
        self._updates_by_scatter = any(
            getattr(new.target, "overloadpacket", None) in SCATTERS for new in new_values
        )
        self.backwards: dict[Hashable, Any] = {}  # the backward programs that were derived from it
        self.plans: dict[Hashable, Any] = {}  # how training runs those, by the gradients that it needs
        weights = {name: weight.tensor for name, weight in zip(self.names[len(kinds) :], captured.weights)}
        self._captures = {kinds + kinds_for_capture(name, weights): captured}
        for place in self.updated:
            if place >= len(kinds):  # the same tensors stay in the weights' places, so once is enough
                self._refuse_alias(name, place, weights[self.names[place]], weights)
        params = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in self.names]
        floats = frozenset([name for name, kind in zip(self.names, kinds) if kind is float])
        self.has_floats = bool(floats)
        adapter = CallAdapter(self.call, self.names, floats, self.readers, wrt)
        super().__init__(with_parameters(name, self._record, params), adapter)

    def arguments(self, inputs: Iterable[Any]) -> tuple[Any, ...]:
        """The inputs and the current weights, with specs for those on the meta device."""
        return tuple(map(without_meta, [*inputs, *[read() for read in self.readers]]))

    def has_kernel_for(self, inputs: Iterable[Any]) -> bool:
        """Whether a kernel that `use` was given takes these inputs."""
        values = self.arguments(inputs)
        return self._used.kernel_for(values, self._kinds(values), self._graph_of) is not None

    def _graph_of(self, kinds: tuple[Any, ...]) -> Graph:
        return self._trace(kinds, self._traces_for({}))

    def run(self, values: Sequence[Any], out: Any = None) -> Sequence[Any]:
        """Compute the tensors among the results, and store the updates."""
        if self.returns_one:
            return (self(*values, out=out),)
        if not (self.result_count or self.updated):
            return ()
        targets = [self._update_target(values, place) for place in self.updated]
        if out is None and self._updates_by_scatter:
            out = self._room_for_results(values)
        if out is not None:
            return self(*values, out=(*outs_of(out, returns_tuple=True), *targets))[: self.result_count]
        results = self(*values)
        for target, new in zip(targets, results[self.result_count :]):
            if isinstance(target, torch.Tensor):
                target.copy_(new)
            else:
                assign(target, new)
        return results[: self.result_count]

    def _room_for_results(self, values: Sequence[Any]) -> tuple[Any, ...] | None:
        """Empty results, or None if it is not plain where they belong.

        With those the whole of `out` can be given, and a scatter then writes only its own elements.
        """
        devices = {x.device if isinstance(x, torch.Tensor) else None for x in filter(is_array, values)}
        if None in devices or len(devices) > 1:
            return None if self.result_count else ()
        captured = self._captured_for(kinds_for_capture(self.name, dict(zip(self.names, values))))
        fakes = [
            node.meta["val"] for node in captured.module.graph.output_node().args[0][: self.result_count]
        ]
        return tuple([torch.empty(x.shape, dtype=x.dtype, device=next(iter(devices))) for x in fakes])

    def inlined(self, inputs: Sequence[Any]) -> Any:
        """Its results within another program's trace."""
        if self.readers or self.updated:
            reason = "it has weights, or changes an argument, and a program has only its own parameters"
            fix = "call it on arrays, or from a function that you give to wb.from_torch"
            raise ProgramError("call", f"{self.name} inside a @wb.program", reason, fix)
        return self.structured(interpret(self.captured, inputs))

    def structured(self, tensors: Sequence[Any]) -> Any:
        """The results in the tuples, lists or dicts in which the function returns them."""
        remaining = iter(tensors)
        leaves = [next(remaining) if leaf is torch.Tensor else leaf for leaf in self.captured.results]
        return self.captured.structure.unflatten(leaves)

    def _update_target(self, values: Sequence[Any], place: int) -> Any:
        """The array that the function changes in place."""
        count, target = len(self.call.inputs), values[place]
        target = target if isinstance(target, torch.Tensor) else as_array(target, self.names[place])
        self._refuse_alias(
            self.name, place, target, dict(zip(self.names, values[:count] if place >= count else values))
        )
        return target

    def _refuse_alias(self, program: str, place: int, target: Any, others: Mapping[str, Any]) -> None:
        """The trace took an array that is changed in place to share memory with no other."""
        for name, other in others.items():
            if name != self.names[place] and is_array(other) and _share_memory(target, other, name):
                reason = f"it changes {self.names[place]!r} in place, which shares memory with {name!r}"
                raise ArgumentError("call", program, reason, "make one of them a copy")

    def _record(self, *stand_ins: Any) -> Any:
        """The program's body. It runs while the program is traced."""
        captured = self._captured_for(kinds_for_capture(self.name, dict(zip(self.names, stand_ins))))
        names = [f"grad_{x}" for x, leaf in zip(self.wrt or (), captured.results) if leaf is torch.Tensor]
        outputs = interpret(captured, stand_ins, names + [f"{self.names[n]}_new" for n in self.updated])
        return outputs[0] if self.returns_one else tuple(outputs)

    def _captured_for(self, kinds: tuple[Any, ...]) -> Captured:
        if kinds in self._captures:
            return self._captures[kinds]
        if self.state.is_complete and not self.state.is_current():
            reason = "its modules, or the Python values that it reads, have changed since the call"
            raise ProgramError("trace", f"{self.name!r} again", reason, "repeat the call")
        count, first = len(self.call.inputs), self.captured
        weights = {id(weight.tensor): kind for weight, kind in zip(first.weights, kinds[count:])}
        new = capture(
            self.name, self.traced, kinds[:count], self.state, weights, keeps_updates=self.wrt is None
        )
        if (new.weights, new.results, new.updated) != (first.weights, first.results, first.updated):
            reason = "for other shapes it uses other weights, or gives other results"
            raise ProgramError("trace", f"{self.name!r} again", reason, "call wb.from_torch again")
        return remember(self._captures, kinds, new)


def _share_memory(first: Any, second: Any, name: str) -> bool:
    are_tensors = isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor)
    if are_tensors and (first.is_meta or not torch._C._is_alias_of(first, second)):
        return False  # which is far quicker to find out than `overlap` is
    return overlap(first, as_array(second, name), exactly=True)
