"""Backward programs, which PyTorch's autograd derives.

One takes only the forward pass's inputs and weights, and computes again what else it needs. So the forward
kernel is the same in training as in inference, and a kernel that was tuned for it serves both.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from functools import cache, partial
from inspect import Parameter
from itertools import compress
from typing import Any

import torch
from torch.utils import _pytree as pytree

from workbench.api import Program
from workbench.errors import ArgumentError, ProgramError, suggest
from workbench.ir.names import fresh_name
from workbench.pytorch.calls import TorchCall, is_array
from workbench.pytorch.delegation import DelegatingProgram
from workbench.pytorch.flat import FlatProgram, kinds_for_capture
from workbench.pytorch.gradients import BackwardPlan
from workbench.runtime.binding import spec_of
from workbench.runtime.launcher.arrays import as_array, like
from workbench.runtime.launcher.call_cache import remember


class BackwardProgram(DelegatingProgram):
    """A `TorchProgram`'s gradients, as a tuple. It takes the results' gradient and the forward arguments.

    `wrt` names the inputs and weights to differentiate by. By default they are the tensors that require a
    gradient, and every floating-point array or spec, since those cannot say.
    """

    def __init__(self, forward: Any) -> None:
        super().__init__(f"{forward.name}_backward", backward_signature(forward.signature))
        self.forward = forward

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.forward, "backward")

    def __call__(self, /, *args: Any, out: Any = None, **named: Any) -> Any:
        flat, call = self._resolve(args, named)
        with torch.no_grad():
            values = flat.arguments(call.inputs.values())
            results = flat.run(values, out)
        if out is None and not any(isinstance(x, torch.Tensor) for x in call.inputs.values()):
            results = [like(as_array(values[0], "grad"), result) for result in results]
        return flat.structured(results)

    def use(self, choice: Any) -> Program:
        super().use(choice)
        for forward in self.forward._flats():
            forward.plans.clear()
        return self

    def plan(self, forward: FlatProgram, values: Sequence[Any], needed: tuple[bool, ...]) -> BackwardPlan:
        """What training runs after this forward call, whose values need gradients as `needed` says."""
        if plan := forward.plans.get(needed):
            return plan
        kinds = kinds_for_capture(self.name, dict(zip(forward.names, values)))
        specs = [value if kind is float else kind for value, kind in zip(values, kinds)]
        return remember(forward.plans, needed, self._plan(forward, specs, needed, ()))

    def _plan(
        self, forward: FlatProgram, values: Sequence[Any], needed: tuple[bool, ...], unused: tuple[int, ...]
    ) -> BackwardPlan:
        """The plan for when the results at the places in `unused` get no gradient."""
        if unused and forward.state.is_complete and not forward.state.is_current():
            reason = "only some of its results are used, and its modules have changed since the call"
            raise ArgumentError("differentiate", forward.name, reason, "call backward() before that change")
        results = enumerate(forward.graph(*values).outputs[: forward.result_count])
        grads = tuple([None if n in unused else spec_of(y) for n, y in results if y.dtype.is_float])
        call = forward.call.after(self.signature, grads[0] if len(grads) == 1 else grads, values)
        wrt = tuple([name for name, is_needed in zip(forward.names, needed) if is_needed])
        wrt = self._as_chosen(forward, call, wrt)
        flat = self._flat_for(forward, call, wrt)
        more = [weight for weight in flat.captured.weights if weight not in forward.captured.weights]
        count, known = len(forward.call.inputs), [*forward.captured.weights, *more]
        saved = [*range(count), *[count + known.index(weight) for weight in flat.captured.weights]]
        computed = [name for name, leaf in zip(wrt, flat.captured.results) if leaf is torch.Tensor]
        places = [
            computed.index(name) if is_needed and name in computed else None
            for name, is_needed in zip(forward.names, needed)
        ]
        traced, readers = flat.traced, [weight.read for weight in more]
        weights = enumerate(forward.captured.weights, count)
        tracked = traced.tracked_inputs + [n for n, w in weights if w in flat.captured.tracked_weights]
        without = cache(partial(self._plan, forward, values, needed))
        return BackwardPlan(flat, saved, readers, places, traced.constant_results, tracked, without)

    def _as_chosen(self, forward: FlatProgram, call: TorchCall, wrt: tuple[str, ...]) -> tuple[str, ...]:
        """The gradients of the latest chosen kernel that fits the call and covers `wrt`, or else `wrt`."""
        for choice in reversed(self._choices):
            outputs = getattr(choice, "best", choice).signature.outputs
            given = tuple([output.name.removeprefix("grad_") for output in outputs])
            is_enough = set(wrt) <= set(given) <= set(forward.names)
            if is_enough and self._flat_for(forward, call, given).has_kernel_for(call.inputs.values()):
                return given
        return wrt

    def _resolve(self, args: Sequence[Any], named: Mapping[str, Any]) -> tuple[FlatProgram, TorchCall]:
        given, named = named, dict(named)
        wrt = named.pop("wrt", None)
        self._call_of(args, named)
        with torch.enable_grad():
            forward, call = self.forward._resolve(args[1:], named)
        values = [*call.inputs.values(), *[read() for read in forward.readers]]
        floats = {
            name: value
            for name, value in zip(forward.names, values)
            if is_array(value) and kinds_for_capture(self.name, {name: value})[0].dtype.is_float
        }
        if wrt is None:
            wrt = [name for name, value in floats.items() if getattr(value, "requires_grad", True)]
            wrt = wrt or [name for name in floats if name in call.inputs]
        wrt = (wrt,) if isinstance(wrt, str) else tuple(wrt)
        for name in wrt:
            if name not in floats:
                reason = f"{self.forward.name} reads no floating-point tensor of that name"
                raise ArgumentError("differentiate by", repr(name), reason, suggest(name, floats))
        call = forward.call.after(self.signature, args[0], values)
        try:
            return self._flat_for(forward, call, wrt), call
        except ProgramError:
            if not forward.has_floats:
                raise
        self.forward.make_floats_constant(forward)
        return self._resolve(args, given)

    def _flat_for(self, forward: FlatProgram, call: TorchCall, wrt: tuple[str, ...]) -> FlatProgram:
        key = (call.key(), kinds_for_capture(self.name, call.inputs), wrt)
        if key not in forward.backwards:
            has_grad = [leaf is not None for leaf in pytree.tree_leaves(next(iter(call.arguments.values())))]
            flat = FlatProgram(self.name, Differentiated(forward, wrt, has_grad), call, forward.state, wrt)
            remember(forward.backwards, key, self._offer(flat, self._choices))
        return forward.backwards[key]

    def _flats(self) -> list[FlatProgram]:
        return [flat for forward in self.forward._flats() for flat in forward.backwards.values()]


def backward_signature(forward: inspect.Signature) -> inspect.Signature:
    """The results' gradient, and then the forward pass's parameters."""
    grad = Parameter(fresh_name("grad", forward.parameters), Parameter.POSITIONAL_ONLY)
    return inspect.Signature([grad, *forward.parameters.values()])


class Differentiated:
    """The function to trace for the gradient of each of `wrt`. It gives None for an unused one."""

    def __init__(self, forward: FlatProgram, wrt: Sequence[str], has_grad: Sequence[bool]) -> None:
        self.forward, self.wrt = forward, wrt
        self.has_grad = has_grad  # for each floating-point result
        # What tracing finds out, for BackwardPlan:
        self.constant_results: list[int] = []
        self.tracked_inputs: list[int] = []

    def __call__(self, given: Sequence[Any], stand_ins: Mapping[int, Any]) -> tuple[Any, ...]:
        forward = self.forward
        grad_count = len(given) - len(forward.call.inputs)
        grads, inputs = given[:grad_count], given[grad_count:]
        weights = [stand_ins[id(weight.tensor)] for weight in forward.captured.weights]
        by_name = dict(zip(forward.names, [*inputs, *weights]))
        wanted = [by_name[name].requires_grad_() for name in self.wrt]
        tensors = list(filter(torch.is_tensor, pytree.tree_leaves(forward.traced(inputs, stand_ins))))
        self.constant_results = [place for place, tensor in enumerate(tensors) if not tensor.requires_grad]
        self.tracked_inputs = [place for place, x in enumerate(inputs) if getattr(x, "requires_grad", False)]
        results = [tensor for tensor in tensors if tensor.is_floating_point()]
        used = list(compress(results, self.has_grad))
        shapes = [[getattr(x, "shape", None) for x in xs] for xs in (grads, used)]
        if len(self.has_grad) != len(results) or shapes[0] != shapes[1]:
            reason = f"its floating-point results have the shapes {[tuple(x.shape) for x in results]}"
            raise ArgumentError("differentiate", forward.name, reason, "pass a gradient of each shape first")
        if not (pairs := [(result, grad) for result, grad in zip(used, grads) if result.requires_grad]):
            return (None,) * len(wanted)
        roots, seeds = zip(*pairs)
        return torch.autograd.grad(roots, wanted, seeds, allow_unused=True)
