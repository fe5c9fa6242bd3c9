"""A PyTorch function or module with the interface of a `Program`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils import _pytree as pytree

from workbench.errors import ArgumentError, ProgramError
from workbench.frontend import Tensor
from workbench.pytorch.backward import BackwardProgram
from workbench.pytorch.calls import InputSlot, TorchCall, identifier, is_array, signature_for
from workbench.pytorch.delegation import DelegatingProgram
from workbench.pytorch.flat import FlatProgram, kinds_for_capture
from workbench.pytorch.gradients import ProgramNode
from workbench.pytorch.modes import TorchModes, gradient_modes
from workbench.pytorch.weights import TorchState
from workbench.runtime.kernel import is_compiling
from workbench.runtime.launcher.arrays import as_array, like
from workbench.runtime.launcher.call_cache import remember

_ARRAYS = frozenset((torch.Tensor, torch.nn.Parameter, np.ndarray))
_SIMPLE = frozenset((bool, int, str, type(None), torch.dtype))
_STATES_KEPT = 4  # for one kind of call, so that going back and forth between train() and eval() is free


class _Shortcut(NamedTuple):
    """How to repeat a call without taking its arguments apart."""

    flat: FlatProgram
    inputs: tuple[int, ...]  # their places among the arguments' leaves
    floats: tuple[tuple[int, str], ...]  # the place and the digits of each float that is a constant


class TorchProgram(DelegatingProgram):
    """A PyTorch function or module as a program. `wb.from_torch` makes one."""

    def __init__(self, source: Callable[..., Any]) -> None:
        if not callable(source) or isinstance(source, type):
            fix = "pass a function of tensors, or an instance of a module"
            raise ProgramError("trace", repr(source), "it is neither a function nor a module", fix)
        name = getattr(getattr(source, "func", source), "__name__", type(source).__name__)
        super().__init__(identifier(name), signature_for(source))
        self.__wrapped__ = self.source = source
        self.function = source.forward if isinstance(source, torch.nn.Module) else source
        self.__doc__ = source.__doc__
        # For each kind of call, a flat program for each state of the modules, the latest first.
        self._by_call: dict[tuple[Hashable, Hashable], list[FlatProgram]] = {}
        self._needs_floats: dict[Hashable, bool] = {}  # the calls whose floats must be constants
        self._shortcuts: dict[Hashable, _Shortcut] = {}

    def __reduce__(self) -> str | tuple[Any, ...]:
        by_name = super().__reduce__()
        return by_name if isinstance(by_name, str) else (TorchProgram, (self.source,))

    @cached_property
    def backward(self) -> BackwardProgram:
        """The program that gives the gradients: `backward(grad, *args, wrt=None)`."""
        return BackwardProgram(self)

    def __call__(self, /, *args: Any, out: Any = None, **named: Any) -> Any:
        """Run it, and record the call for autograd if a tensor or a weight needs a gradient."""
        if "torch._dynamo" in sys.modules and is_compiling():
            from workbench.runtime.graph_break import call_eagerly

            return call_eagerly(self, args, out, named)
        given: list[Any] = []
        kinds: list[Any] = []
        _take_apart((*args, *named.values()) if named else args, given, kinds)
        key = (TorchModes.of(given), *named, *kinds)
        shortcut = self._shortcuts.get(key)
        inputs = [given[n] for n in shortcut.inputs] if shortcut else []
        if (
            shortcut
            and shortcut.flat.traced.holds_for(inputs)
            and (not shortcut.floats or all(given[n].hex() == digits for n, digits in shortcut.floats))
        ):
            flat = shortcut.flat
        elif None in kinds and any(isinstance(x, FunctionalTensor) for x in pytree.tree_leaves(given)):
            return self.source(*args, **named)  # called from another PyTorch trace, so inline it
        else:
            flat, call = self._resolve(args, named)
            inputs = list(call.inputs.values())
            if any(isinstance(x, Tensor) for x in inputs):
                return flat.inlined(inputs)
            if None not in kinds:
                self._add_shortcut(key, flat, call, given, args, named)
        if flat.has_floats and not flat.plans and self._gradient_needs_floats(flat, inputs):
            return self(*args, out=out, **named)
        return self._run(flat, inputs, out)

    def make_floats_constant(self, flat: FlatProgram) -> None:
        """From now on, trace calls like this one for each value of their floats."""
        remember(self._needs_floats, flat.call.key(), True)
        self._shortcuts.clear()

    def _gradient_needs_floats(self, flat: FlatProgram, inputs: list[Any]) -> bool:
        """Find out before the first call in training, since the gradient of `x**a` asks whether `a` is 0."""
        if not torch.is_grad_enabled():
            return False
        values = inputs + [read() for read in flat.readers]
        needed = gradient_modes(values)[1:]
        try:
            if any(needed):
                self.backward.plan(flat, values, needed)
        except ProgramError:
            self.make_floats_constant(flat)
            return True
        return False

    def _run(self, flat: FlatProgram, inputs: list[Any], out: Any) -> Any:
        values = inputs + [read() for read in flat.readers]
        if flat.readers and not any(map(torch.is_tensor, inputs)) and any(map(is_array, inputs)):
            model = as_array(next(filter(is_array, inputs)), "array")  # results follow it, not the weights
            with torch.no_grad():
                results = flat.run(values, out)
            results = [like(model, result) for result in results] if out is None else results
        elif torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in values):
            if out is not None:
                fix = "leave `out` out, or call under torch.no_grad()"
                raise ArgumentError("call", self.name, "a result in `out` cannot record its gradient", fix)
            results = ProgramNode.apply(flat, partial(self.backward.plan, flat), *values)
        elif flat.returns_one:
            return flat(*values, out=out)
        else:
            results = flat.run(values, out)
        return results[0] if flat.returns_one else flat.structured(results)

    def _add_shortcut(
        self,
        key: Hashable,
        flat: FlatProgram,
        call: TorchCall,
        given: Sequence[Any],
        args: Sequence[Any],
        named: Mapping[str, Any],
    ) -> None:
        numbers = count()
        args, named = pytree.tree_map(lambda _: next(numbers), (args, named))
        inputs = []
        for name, place in self.signature.bind(*args, **named).arguments.items():
            pairs = zip(pytree.tree_leaves(call.arguments[name]), pytree.tree_leaves(place))
            inputs += [n for marked, n in pairs if isinstance(marked, InputSlot)]
        floats = [(n, x.hex()) for n, x in enumerate(given) if type(x) is float and n not in inputs]
        remember(self._shortcuts, key, _Shortcut(flat, tuple(inputs), tuple(floats)))

    def _resolve(self, args: Sequence[Any], named: Mapping[str, Any]) -> tuple[FlatProgram, TorchCall]:
        """The flat program for a call. Floats stay run-time values unless the code needs to know them."""
        call = self._call_of(args, named)
        if any(isinstance(value, float) for value in call.inputs.values()):
            if (key := call.key()) not in self._needs_floats:
                try:
                    flat = self._flat_for(call)
                    flat.graph(*flat.arguments(call.inputs.values()))
                    return flat, call
                except ProgramError:
                    self._flat_for(call.with_constant_floats())  # it raises if floats were not the cause
                    remember(self._needs_floats, key, True)
            call = call.with_constant_floats()
        return self._flat_for(call), call

    def _flat_for(self, call: TorchCall) -> FlatProgram:
        objects: list[Any] = []
        modes, inputs = TorchModes.of(call.inputs.values()), list(call.inputs.values())
        key = ((call.key(objects), modes), kinds_for_capture(self.name, call.inputs))
        flats = self._by_call.get(key, [])
        if found := next((flat for flat in flats if flat.traced.holds_for(inputs)), None):
            return found
        # A kernel with symbolic sizes needs no new trace.
        for (other, _), siblings in self._by_call.items() if self._choices else ():
            for flat in siblings if other == key[0] else ():
                if flat.traced.holds_for(inputs) and flat.has_kernel_for(inputs):
                    return flat
        state = TorchState([self.source, *objects], modes)
        flat = FlatProgram(self.name, _Forward(self.source, call, state), call, state)
        alive = [old for old in flats if all(w.read() is w.tensor for w in old.captured.weights)]
        remember(self._by_call, key, [flat, *alive][:_STATES_KEPT])
        return self._offer(flat, self._choices)

    def _flats(self) -> list[FlatProgram]:
        return [flat for flats in self._by_call.values() for flat in flats]


class _Forward:
    """The function as the tracer calls it, with one call's constants and modes.

    Unless the code asks what requires a gradient, one trace serves training and inference.
    """

    def __init__(self, source: Callable[..., Any], call: TorchCall, state: TorchState) -> None:
        self.source, self.call, self.state = source, call.without_data(), state
        self.weights = [weight.tensor for weight in state.weights.values()]
        self.gradients = gradient_modes([*call.inputs.values(), *self.weights])

    def holds_for(self, inputs: Sequence[Any]) -> bool:
        """Whether its traces are right for a call that is made now, with these inputs."""
        return self.state.is_current() and (
            not self.state.asks_autograd or self.gradients == gradient_modes([*inputs, *self.weights])
        )

    def __call__(self, inputs: Sequence[Any], stand_ins: Mapping[int, Any]) -> Any:
        is_recording, *required = self.gradients if self.state.asks_autograd else (True,)
        for x, is_required in zip([*inputs, *[stand_ins.get(id(w)) for w in self.weights]], required):
            if is_required and x is not None:
                x.requires_grad_()
        with self.state.modes.entered(), torch.set_grad_enabled(is_recording):
            return self.call.apply(self.source, dict(zip(self.call.inputs, inputs)))


def _take_apart(values: Iterable[Any], leaves: list[Any], kinds: list[Any]) -> None:
    """Add the values' leaves, and their parts of a shortcut's key: None for one that allows no shortcut."""
    for value in values:
        kind = type(value)
        if kind in _ARRAYS:
            leaves.append(value)
            kinds.append((value.shape, value.dtype))
        elif kind is tuple or kind is list:
            kinds.append((kind, len(value)))
            _take_apart(value, leaves, kinds)
        elif kind is dict and all(type(key) is str for key in value):
            kinds.append((kind, *value))
            _take_apart(value.values(), leaves, kinds)
        else:
            leaves.append(value)
            kinds.append((kind, value) if kind in _SIMPLE else float if kind is float else None)
