"""Binding a call to a signature: arguments by name, defaults, and specs in place of arrays."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from workbench import ir
from workbench.errors import ArgumentError, suggest
from workbench.frontend import Spec
from workbench.runtime.launcher.arguments import Arguments, check_arguments, outs_of
from workbench.runtime.launcher.arrays import Array, address, device_of, is_plain
from workbench.runtime.launcher.layouts import Order, as_stored, order_of, simplest_order, stored_shape
from workbench.runtime.launcher.signature import ArrayParam, Signature, extents_at, symbols_in
from workbench.runtime.launcher.structs import take_apart
from workbench.targets import WIDEST_ACCESS

_SMALL_INTEGERS = (1, 0, -1, *(2**bits for bits in range(1, 11)))


def bind(
    signature: Signature,
    args: Sequence[Any],
    named: Mapping[str, Any] | None = None,
    out: Any = None,
    needs_data: bool = True,
) -> Arguments:
    """Match the arguments to the parameters and check them. With `needs_data`, specs are refused."""
    signature, given = take_apart(signature, in_order(signature, args, named or {}))
    passed = [*zip(signature.params, given), *zip(signature.outputs, outs_of(out, signature.returns_tuple))]
    specs = {param.name: value for param, value in passed if isinstance(value, Spec)}
    for name, spec in specs.items():
        if needs_data:
            reason = f"argument {name!r} is a wb.spec, which holds no data"
            raise ArgumentError("call", signature.name, reason, "pass an array")
        if symbolic := [length for length in spec.shape if not isinstance(length, int)]:
            reason = f"argument {name!r} has the symbolic size {symbolic[0]}, and this needs a number"
            raise ArgumentError(
                "call", signature.name, reason, "pass arrays, or specs with numbers for sizes"
            )
    return check_arguments(signature, given, out, specs)


def takes(signature: Signature, args: Sequence[Any]) -> bool:
    """Whether these arrays, specs and scalars fit the signature and its preconditions."""
    with suppress(ArgumentError):
        return bool(bind(signature, args, needs_data=False))
    return False


def in_order(signature: Signature, args: Sequence[Any], named: Mapping[str, Any]) -> Sequence[Any]:
    """One argument for each parameter, whether it came by position, by name or as a default."""
    if signature.adapter:
        args, named = (), signature.adapter(signature.name, args, named)
    if len(args) == len(signature.params) and not named:
        return args
    names = [param.name for param in signature.params]
    for name in named:
        if name not in names:
            reason = f"it has no run-time parameter {name!r}, and constants are fixed when a kernel is built"
            raise ArgumentError("call", signature.name, reason, suggest(name, names))
        if name in names[: len(args)]:
            raise ArgumentError("call", signature.name, f"it got argument {name!r} twice", "pass it once")
    by_name = {**dict(signature.defaults), **dict(zip(names, args)), **named}
    missing = [name for name in names if name not in by_name]
    if missing or len(args) > len(names):
        reason = f"it takes {len(names)} argument{'s' * (len(names) != 1)} and got {len(args) + len(named)}"
        reason += f", so {missing[0]!r} is missing" if missing else ""
        raise ArgumentError("call", signature.name, reason, f"pass ({signature.params_text})")
    return [by_name[name] for name in names]


def placeholders(signature: Signature, real: float = True) -> list[Any]:
    """Arguments for a call that gives none: a spec for each array, and for each scalar its default or 1.

    A float gets `real` in place of 1. Where a precondition rules out 1, as for `bits` in 2 ** (bits - 2),
    another small integer stands in.
    """
    if signature.follows_c:
        return []  # a pointer has no shape, and a count is no mere factor
    defaults = dict(signature.defaults)

    def with_integers(number: int) -> list[Any]:
        return [
            _placeholder_spec(p)
            if isinstance(p, ArrayParam)
            else defaults.get(
                p.name, number if ir.as_dtype(p.dtype).is_integer else p.dtype == "bool" or real
            )
            for p in signature.params
        ]

    for number in _SMALL_INTEGERS if signature.preconditions else ():
        with suppress(ArgumentError):
            return list(bind(signature, with_integers(number), needs_data=False).given)
    return with_integers(True)  # True is the 1 that fits a scalar of any type


def _placeholder_spec(param: ArrayParam) -> Spec:
    """A spec of the parameter. A symbolic dimension holds its size's name, for `bind` to report."""
    shape = [next(symbols_in([extent]), None) or extents_at([extent], {})[0] for extent in param.shape]
    return Spec(tuple(shape), ir.as_dtype(param.dtype), order=param.order)


def spec_of(buffer: ir.Buffer) -> Spec:
    """A spec that traces to this buffer, with SymPy expressions for its symbolic dimensions."""
    shape = buffer.static_shape or tuple(
        [size.to_sympy() if size.variables else ir.evaluate_size(size, {}) for size in buffer.shape]
    )
    return Spec(shape, buffer.dtype)


def order_in_memory(value: Any) -> Order | None:
    """The order of an array or a spec. It is None for an array that no kernel can read in place."""
    if isinstance(value, Spec):
        return simplest_order(value.shape, value.order)
    return order_of(value)


def in_stored_order(call: Arguments) -> Arguments:
    """The call with each input's dimensions in the order that its kernel reads, as in the lowered IR."""
    if not (orders := call.signature.orders):
        return call
    given = [
        replace(arg, shape=stored_shape(arg.shape, param.order), order=()) if isinstance(arg, Spec) else arg
        for param, arg in zip(call.signature.params, call.given)
    ]
    values = {name: as_stored(value, orders.get(name, ())) for name, value in call.values.items()}
    return replace(call, given=given, values=values)


def mismatched_inputs(call: Arguments) -> dict[str, Order | None]:
    """The inputs that the call's signature cannot read in place, each with its `order_in_memory`."""
    mismatched = {}
    for param, given in zip(call.signature.params, call.given):
        if isinstance(param, ArrayParam):
            array = call.values.get(param.name, given)
            if (order := order_in_memory(array)) != simplest_order(array.shape, param.order):
                mismatched[param.name] = order
    return mismatched


def off_boundary(arrays: Mapping[str, Array]) -> frozenset[str]:
    """The names of the arrays whose address is not 16-byte aligned."""
    return frozenset([name for name, array in arrays.items() if address(array) % WIDEST_ACCESS])


def misaligned_in(call: Arguments) -> frozenset[str]:
    """The names of the arguments that are not 16-byte aligned on the GPU. Copied arrays are aligned."""
    passed, copied = in_stored_order(call).inputs | call.destinations, mismatched_inputs(call)
    uncopied = {name: x for name, x in passed.items() if device_of(x) is not None and is_plain(x)}
    specs = [(p.name, arg) for p, arg in zip(call.signature.params, call.given) if isinstance(arg, Spec)]
    return off_boundary(uncopied).union(
        name
        for name, spec in specs
        if spec.offset * spec.dtype.itemsize % WIDEST_ACCESS and name not in copied
    )


@contextmanager
def within_memory(name: str) -> Iterator[None]:
    """Turn a MemoryError into an ArgumentError that names the kernel."""
    try:
        yield
    except MemoryError as error:
        fix = "use smaller arrays; kernel.predict takes specs of any size"
        raise ArgumentError("find memory for", name, str(error).rstrip(".") or "none is left", fix) from None
