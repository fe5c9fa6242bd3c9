"""The node that a program's call adds to autograd's graph."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from workbench.errors import ArgumentError, Error
from workbench.pytorch.flat import FlatProgram


class BackwardPlan(NamedTuple):
    """How training runs a backward program."""

    program: FlatProgram
    saved: Sequence[int]  # the places, among the forward call's values, of those that it takes
    more_weights: Sequence[Callable[[], Any]]  # read those that only it uses, whose places follow the values
    gradients: Sequence[int | None]  # for each of the forward call's values, the place of its gradient
    constant_results: Sequence[int]  # the places of the forward call's results that have no gradient
    tracked: Sequence[int]  # the places of its values that have one once it has run
    without: Callable[[tuple[int, ...]], "BackwardPlan"]  # the plan if the results at some places are unused


# Takes a forward call's values, and whether each value needs a gradient.
Planner = Callable[[Sequence[Any], tuple[bool, ...]], BackwardPlan]


class ProgramNode(torch.autograd.Function):
    """One call of a program, as autograd records it."""

    @staticmethod
    def forward(ctx: Any, flat: FlatProgram, planner: Planner, *values: Any) -> Any:
        for place in flat.updated:
            if ctx.needs_input_grad[2 + place]:
                _refuse_update(flat, place)
        try:
            # Traced now, since a module's mode may change before the backward pass. It is compiled only then.
            ctx.plan = plan = planner(values, ctx.needs_input_grad[2:])
        except Error as error:
            ctx.plan = error.with_traceback(None)  # its frames would keep the tensors alive
            return tuple(flat.run(values))
        before = list(values)
        for place in flat.updated:
            if place in plan.tracked:
                _refuse_update(flat, place)
            if place in plan.saved:  # the backward program needs the value from before the update
                value = values[place]
                before[place] = value.clone() if isinstance(value, torch.Tensor) else value.copy()
        results = tuple(flat.run(values))
        ctx.mark_non_differentiable(*[results[place] for place in plan.constant_results])
        # Zeros for an unused result could turn into NaN, and would give weights gradients that they lack.
        ctx.set_materialize_grads(False)
        ctx.floats = [n for n, result in enumerate(results) if result.is_floating_point()]
        ctx.constants = {n: (results[n].shape, results[n].dtype) for n in plan.constant_results}
        before += [read() for read in plan.more_weights]
        saved = [before[place] for place in plan.saved]
        ctx.save_for_backward(*[value if isinstance(value, torch.Tensor) else None for value in saved])
        ctx.others = [None if isinstance(value, torch.Tensor) else value for value in saved]
        ctx.devices = [None if n is None else value.device for n, value in zip(plan.gradients, values)]
        return results

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> tuple[Any, ...]:
        if isinstance(plan := ctx.plan, Error):
            raise plan
        if torch.is_grad_enabled():
            reason, fix = "a backward program has no gradient of its own", "leave create_graph=True out"
            raise ArgumentError("differentiate", plan.program.name, reason, fix)
        if not (given := [grad for grad in incoming if grad is not None]):
            return (None,) * len(ctx.needs_input_grad)
        saved = [other if tensor is None else tensor for tensor, other in zip(ctx.saved_tensors, ctx.others)]
        grads = {n: incoming[n] for n in ctx.floats}
        for n in grads.keys() & ctx.constants.keys():  # the backward program takes these, and reads none
            grads[n] = given[0].new_empty(ctx.constants[n][0], dtype=ctx.constants[n][1])
        if unused := tuple([n for n, grad in grads.items() if grad is None]):
            whole, plan = plan.program, plan.without(unused)
            count = len(saved) - len(whole.readers)
            weights = dict(zip(whole.captured.weights, saved[count:]))
            saved[count:] = [weights[weight] for weight in plan.program.captured.weights]
        results = plan.program.run([grad for grad in grads.values() if grad is not None] + saved)
        pairs = zip(plan.gradients, ctx.devices)
        return None, None, *[None if n is None else results[n].to(device) for n, device in pairs]


def _refuse_update(flat: FlatProgram, place: int) -> NoReturn:
    reason = f"it changes {flat.names[place]!r} in place, which autograd would not see"
    fix = "change a copy instead, as with inplace=False, or call under torch.no_grad()"
    if place >= len(flat.call.inputs):
        fix = "return the new value, or store it with .detach() in a buffer, or call under torch.no_grad()"
    raise ArgumentError("differentiate", flat.name, reason, fix)
