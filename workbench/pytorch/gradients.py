"""Backward programs, which PyTorch's autograd derives, and the node that runs one in training.

The forward pass saves only its inputs and weights. The backward program computes again what else it needs,
so the forward kernel is the same in training as in inference.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter
from typing import Any

import torch
from torch.utils import _pytree as pytree

from workbench.errors import ArgumentError, Error
from workbench.ir.names import fresh_name
from workbench.pytorch.calls import TorchCall
from workbench.pytorch.capture import Traced
from workbench.pytorch.flat import FlatProgram


def backward_signature(forward: inspect.Signature) -> inspect.Signature:
    """The results' gradient, and then the forward pass's parameters."""
    grad = Parameter(fresh_name("grad", forward.parameters), Parameter.POSITIONAL_ONLY)
    return inspect.Signature([grad, *forward.parameters.values()])


def differentiated(forward: FlatProgram, function: Traced, call: TorchCall, wrt: Sequence[str]) -> Traced:
    """The function that gives the gradient of each of `wrt`, or None for one that no result depends on."""
    grad_count = len(call.inputs) - len(forward.call.inputs)
    weights = [id(weight.tensor) for weight in forward.captured.weights]

    def backward(given: Sequence[Any], stand_ins: Mapping[int, Any]) -> tuple[Any, ...]:
        grads, inputs = given[:grad_count], given[grad_count:]
        by_name = dict(zip(forward.names, [*inputs, *[stand_ins[key] for key in weights]]))
        wanted = [by_name[name].requires_grad_() for name in wrt]
        results = list(filter(has_gradient, pytree.tree_leaves(function(inputs, stand_ins))))
        if len(grads) != len(results) or any(a.shape != b.shape for a, b in zip(grads, results)):
            reason = f"its floating-point results have the shapes {[tuple(x.shape) for x in results]}"
            raise ArgumentError("differentiate", forward.name, reason, "pass a gradient of each shape first")
        if not (pairs := [(result, grad) for result, grad in zip(results, grads) if result.requires_grad]):
            return (None,) * len(wrt)
        roots, seeds = zip(*pairs)
        return torch.autograd.grad(roots, wanted, seeds, allow_unused=True)

    return backward


def has_gradient(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


# Gives the backward program for a forward call's values and results, and the place in it of each gradient.
Derive = Callable[[Sequence[Any], Sequence[Any], tuple[bool, ...]], tuple[FlatProgram, Sequence[int | None]]]


class ProgramNode(torch.autograd.Function):
    """One call of a program, as autograd records it."""

    @staticmethod
    def forward(ctx: Any, flat: FlatProgram, derive: Derive, *values: Any) -> Any:
        saved = list(values)
        for place in flat.updated:  # the backward program needs the value from before the update
            saved[place] = torch.as_tensor(values[place]).clone()
        results = tuple(flat.run(values))
        try:
            # Traced now, since a module's mode may change before the backward pass. It is compiled only then.
            ctx.plan = derive(values, results, ctx.needs_input_grad[2:])
        except Error as error:
            ctx.plan = error
        ctx.others = [None if isinstance(value, torch.Tensor) else value for value in saved]
        ctx.is_float = [result.is_floating_point() for result in results]
        ctx.save_for_backward(*[value for value in saved if isinstance(value, torch.Tensor)])
        return results

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *incoming: Any) -> tuple[Any, ...]:
        if isinstance(ctx.plan, Error):
            raise ctx.plan
        backward, inputs, places = ctx.plan
        saved = iter(ctx.saved_tensors)
        values = [next(saved) if other is None else other for other in ctx.others]
        grads = [grad for grad, is_float in zip(incoming, ctx.is_float) if is_float]
        results = backward.run([*grads, *[values[n] for n in inputs]]) if backward.result_count else ()
        pairs = zip(places, values)
        return None, None, *[None if n is None else results[n].to(value.device) for n, value in pairs]
