"""Calls whose `out` is one of their inputs: which pairs those are, and spare arrays to time them on."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from workbench.runtime.launcher.arguments import Arguments, outs_of
from workbench.runtime.launcher.arrays import device_of, is_plain, is_same_view, overlap
from workbench.runtime.launcher.libraries import library_for, working_on
from workbench.runtime.launcher.signature import Signature

Pair = tuple[str, str]  # the names of an output and of an input


def given_as_out(
    signature: Signature, given: Sequence[Any], out: Any, likely: Collection[Pair]
) -> frozenset[Pair]:
    """The pairs for which the caller passed one object, such as a spec.

    One spec may stand for several arrays, as for a K and a V cache. Each output then takes an input of its
    own, and a `likely` one first.
    """
    outputs = zip(signature.outputs, outs_of(out, signature.returns_tuple))
    same = [(x.name, y.name) for (x, a), (y, b) in product(outputs, zip(signature.params, given)) if a is b]
    inputs: dict[str, str] = {}
    for output, name in sorted(same, key=lambda pair: pair not in likely):
        if name not in inputs.values():
            inputs.setdefault(output, name)
    return frozenset(inputs.items())


def updated_in_place(call: Arguments, possible: Collection[Pair]) -> set[Pair]:
    """Those of the scatters' pairs that a GPU would run in place for this call."""

    def is_one_array(output: str, name: str) -> bool:
        out = call.destinations.get(output)
        others = (array for other, array in call.inputs.items() if other != name)
        is_same = out is not None and name in call.values and is_same_view(out, call.values[name])
        return is_same and is_plain(out) and not any(overlap(out, array) for array in others)

    return {pair for pair in possible if pair in call.same_specs or is_one_array(*pair)}


def with_spare_arrays(call: Arguments) -> Arguments:
    """The call on copies of the GPU's inputs that it writes, since timing runs it many times."""
    values, destinations, copies = dict(call.values), dict(call.destinations), list[tuple[Any, Any]]()
    for name, array in call.inputs.items():
        written = [key for key, other in call.destinations.items() if is_same_view(array, other)]
        if written and device_of(array) is not None and is_plain(array):
            if not any(is_same_view(array, original) for original, _ in copies):
                with working_on(call, library := library_for(array)):
                    copies.append((array, library.copy(array)))
            values[name] = next(copy for original, copy in copies if is_same_view(array, original))
            destinations |= dict.fromkeys(written, values[name])
    return replace(call, values=values, destinations=destinations)
