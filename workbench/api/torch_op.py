"""A program as a PyTorch custom operator, which autograd and torch.compile understand."""

import inspect
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import takewhile
from typing import Any, NoReturn, Protocol

import numpy as np
import sympy
import torch
from torch._functorch import eager_transforms

from workbench import ir
from workbench.api.parameters import ProgramParameters
from workbench.errors import ArgumentError, Error
from workbench.frontend import Spec
from workbench.frontend.graph import Graph
from workbench.runtime.binding import spec_of
from workbench.runtime.launcher.arrays import to_torch, torch_dtype
from workbench.runtime.steering import body_of


class Traceable(Protocol):
    """What an operator needs of a Program."""

    name: str
    function: Callable[..., Any]
    parameters: ProgramParameters

    def __call__(self, /, *args: Any, **named: Any) -> Any: ...

    def bind(self, /, *args: Any, **named: Any) -> tuple[Graph, tuple[Any, ...]]: ...

    def graph(self, /, *args: Any, **named: Any) -> Graph: ...


# A Scalar is an int or a float, so a default of 1 does not shut out 2.5.
_SCALARS = {"b": "bool", "i": "Scalar", "u": "Scalar", "f": "float"}
_ANNOTATED = {"bool": "bool", "int": "Scalar", "float": "float"}
_SYMBOLIC_SCALARS = {torch.SymBool: False, torch.SymInt: 0, torch.SymFloat: 0.0}


def register(
    program: Traceable,
    name: str,
    examples: Sequence[Any],
    backward: Traceable | None,
    constants: Mapping[str, Any],
) -> Any:
    """Define the operator and its backward pass. The parameters are those of `Program.as_torch_op`."""
    if not re.fullmatch(r"[A-Za-z_]\w*::[A-Za-z_]\w*", str(name), re.ASCII):
        fix = f'use a name such as "mylib::{program.name}"'
        raise ArgumentError("register", repr(name), "an operator's name is namespace::name", fix)
    names = program.parameters.names
    if examples:
        graph = program.graph(*examples, **constants)
        types = ["Tensor" if isinstance(p, ir.Buffer) else _SCALARS[p.dtype.kind] for p in graph.params]
        results = len(graph.outputs)
    else:
        types, results = [_declared_type(program, param) for param in names], 1
    forward = _define(program, name, types, results, constants, examples)
    if backward is not None:
        floats = [spec_of(output) for output in graph.outputs if output.dtype.is_float] if examples else []
        examples = (*floats, *program.bind(*examples, **constants)[1]) if examples else ()
        _attach_backward(forward, backward, name, types, constants, examples)
    return forward


def _declared_type(program: Traceable, name: str) -> str:
    """A parameter is a tensor unless its annotation or its default says that it is a number."""
    annotation = inspect.signature(program.function).parameters[name].annotation
    by_default = _SCALARS.get(np.dtype(type(program.parameters.defaults.get(name))).kind, "Tensor")
    return _ANNOTATED.get(str(getattr(annotation, "__name__", annotation)), by_default)


def _schema_defaults(program: Traceable) -> dict[str, Any]:
    """The trailing defaults that are finite numbers, as a schema can spell no others."""
    defaults = reversed(program.parameters.defaults.items())
    return dict(takewhile(lambda item: np.isscalar(item[1]) and np.isfinite(item[1]), defaults))


def _define(
    program: Traceable,
    name: str,
    types: Sequence[str],
    results: int | None,
    constants: Mapping[str, Any],
    examples: Sequence[Any],
) -> Any:
    """Define one operator. With `results` None it returns a list of any length."""

    def packed(tensors: Sequence[torch.Tensor]) -> Any:
        if results is not None and len(tensors) != results:
            reason = (
                f"it was registered with {results} result{'s' * (results != 1)}, and gives {len(tensors)}"
            )
            raise ArgumentError("call", name, reason, "pass example arguments to as_torch_op")
        return list(tensors) if results is None else tensors[0] if results == 1 else tuple(tensors)

    def run(*args: Any) -> Any:
        # torch.func strips the tangents before they get here, and would take the result for a constant.
        if eager_transforms.JVP_NESTING and any(map(_has_gradient, args)):
            fix = "use reverse mode, as in torch.autograd.grad, or call it outside jvp and jacfwd"
            raise ArgumentError("differentiate", name, "it has no forward mode", fix)
        with torch.no_grad():  # PyTorch records the operator as a whole
            returned = program(*args, **constants)
        return packed(
            [to_torch(array) for array in (returned if isinstance(returned, tuple) else (returned,))]
        )

    defaults = _schema_defaults(program) if results is not None else {}
    parameters = (
        f"{kind} {param if param.isascii() else f'arg{n}'}"
        + (f"={defaults[param]}" if param in defaults else "")
        for n, (kind, param) in enumerate(zip(types, program.parameters.names))
    )
    returns = "Tensor[]" if results is None else f"({', '.join(['Tensor'] * results)})"
    schema = f"({', '.join(parameters)}) -> {returns}"
    options = {}
    if hasattr(torch.Tag, "cudagraph_unsafe") and _may_wait(program, examples, constants):
        options["tags"] = (torch.Tag.cudagraph_unsafe,)
    defined = torch.library.custom_op(name, run, mutates_args=(), schema=schema, **options)

    def refuse(ctx: Any, *incoming: Any) -> NoReturn:
        if results is None:
            raise ArgumentError("differentiate", name, "a backward pass has no gradient of its own")
        fix = "write its gradient as a second program, and pass that to as_torch_op as backward="
        raise ArgumentError("differentiate", name, "it has no backward pass", fix)

    defined.register_autograd(refuse)
    defined.register_fake(lambda *args: packed(_empty_results(program, args, constants)))
    return defined


def _may_wait(program: Traceable, examples: Sequence[Any], constants: Mapping[str, Any]) -> bool:
    """Whether a call may synchronize for an index check, which CUDA graphs cannot capture. True if unsure."""
    try:
        return not examples or _has_run_time_index(program.graph(*examples, **constants))
    except Error:  # the first call reports it
        return True


def _has_run_time_index(graph: Graph) -> bool:
    """Whether any index is checked, or depends on data or a scalar, so other shapes may need a check."""
    nodes = ir.all_nodes(body_of(graph))
    indices = [index for node in nodes if isinstance(node, ir.Element) for index in node.indices]
    return any(isinstance(node, ir.Checked) for node in nodes) or any(
        index.buffers or not index.variables.isdisjoint(graph.params) for index in indices
    )


def _attach_backward(
    forward: Any,
    backward: Traceable,
    name: str,
    types: Sequence[str],
    constants: Mapping[str, Any],
    examples: Sequence[Any],
) -> None:
    """Define `backward` as a second operator, and make it the gradient of `forward`."""
    gradients = len(backward.parameters.names) - len(types)
    if gradients < 1:
        reason = f"it takes {len(backward.parameters.names)} arguments, and the forward pass {len(types)}"
        fix = "take the gradient of each floating-point result, and then the forward pass's arguments"
        raise ArgumentError("use", f"{backward.name} as a backward pass", reason, fix)
    shared = {key: value for key, value in constants.items() if key in backward.parameters.constants}
    backward_op = _define(
        backward, f"{name}_backward", ["Tensor"] * gradients + list(types), None, shared, examples
    )

    def save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.numbers = [None if torch.is_tensor(arg) else arg for arg in inputs]
        ctx.save_for_backward(*filter(torch.is_tensor, inputs))

    def differentiate(ctx: Any, *incoming: Any) -> tuple[Any, ...]:
        saved = iter(ctx.saved_tensors)
        args = [next(saved) if number is None else number for number in ctx.numbers]
        given = backward_op(*filter(_has_gradient, incoming), *args)
        if len(given) != sum(map(_has_gradient, args)):
            reason = (
                f"it gives {len(given)} gradients for {sum(map(_has_gradient, args))} floating-point tensors"
            )
            raise ArgumentError("use", f"{backward.name} as a backward pass", reason, "return one for each")
        outgoing = [given.pop(0) if _has_gradient(arg) else None for arg in args]
        return tuple(outgoing[: len(ctx.needs_input_grad)])  # PyTorch leaves out arguments at their defaults

    forward.register_autograd(differentiate, setup_context=save)


def _has_gradient(value: Any) -> bool:
    return torch.is_tensor(value) and value.is_floating_point()


def _empty_results(
    program: Traceable, args: Sequence[Any], constants: Mapping[str, Any]
) -> list[torch.Tensor]:
    """The results' shapes and dtypes, for torch.compile. Its symbolic sizes stay symbolic where they can."""
    sizes: dict[str, Any] = {}

    def symbol(size: Any) -> Any:
        if isinstance(size, int):
            return size
        name = f"size_{len(sizes)}"
        name = next((known for known, other in sizes.items() if str(other) == str(size)), name)
        sizes[name] = size
        return sympy.Symbol(name)

    def described(convert: Any) -> list[Any]:
        return [
            Spec(tuple(map(convert, arg.shape)), ir.as_dtype(arg.dtype))
            if torch.is_tensor(arg)
            else _SYMBOLIC_SCALARS.get(type(arg), arg)
            for arg in args
        ]

    try:
        graph = program.graph(*described(symbol), **constants)
    except (Error, TypeError):  # the program's Python code needs its sizes as numbers
        graph = program.graph(*described(int), **constants)
    tensors = list(filter(torch.is_tensor, args))  # as in a real call, one on a GPU decides the device
    model = (
        min(tensors, key=lambda tensor: tensor.device.type == "cpu")
        if tensors
        else torch.empty(0, device="cpu")
    )
    return [
        model.new_empty(
            [_size(extent, sizes) for extent in output.shape], dtype=torch_dtype(output.dtype.numpy.name)
        )
        for output in graph.outputs
    ]


def _size(extent: ir.Expr, sizes: Mapping[str, Any]) -> Any:
    """Evaluate an extent on PyTorch's sizes, which may be symbolic."""
    match extent:
        case ir.Var(name):
            return sizes[name]
        case ir.Apply(op, operands) if extent.variables:
            function = getattr(torch, f"sym_{op}") if op in ("min", "max") else getattr(operator, op)
            return function(*(_size(operand, sizes) for operand in operands))
    return ir.evaluate_size(
        extent, {variable.name: int(sizes[variable.name]) for variable in extent.variables}
    )
