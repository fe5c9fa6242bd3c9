"""Seeded random data to time a kernel on, for arguments that were given as specs."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from workbench.frontend.graph import Graph
from workbench.runtime.binding import bind, placeholders
from workbench.runtime.descriptions import signature_of
from workbench.runtime.devices import load_cupy
from workbench.runtime.launcher.arguments import Arguments
from workbench.runtime.launcher.arrays import cupy_dtype
from workbench.runtime.steering import body_of, index_limits

_SMALL_INTEGERS = 10


def example_arguments(
    graph: Graph, args: Sequence[Any] = (), seed: int = 0, on_gpu: bool = False
) -> list[Any]:
    """The arguments, with a random array for each spec. With none, those of the trace stand in."""
    signature = signature_of(graph)
    call = bind(signature, args or placeholders(signature), needs_data=False)
    return list(filled(call, index_limits(body_of(graph), call.sizes), seed, on_gpu).given)


def filled(call: Arguments, limits: Mapping[str, int], seed: int = 0, on_gpu: bool = False) -> Arguments:
    """The call with a random array for each spec.

    Floats lie in [0, 1), where log and sqrt are defined. Integers stay below their array's entry in `limits`.
    """
    values, given = dict(call.values), list(call.given)
    random = (load_cupy() if on_gpu else np).random.default_rng(seed)
    for position, (param, spec) in enumerate(zip(call.signature.params, call.given)):
        if param.name in values:
            continue
        count, dtype = spec.offset + math.prod(spec.shape), spec.dtype
        if dtype.is_float:
            drawn = random.random(count, dtype.computed_as.numpy)
        else:
            drawn = random.integers(
                0, max(min(limits.get(param.name, _SMALL_INTEGERS), dtype.highest + 1), 1), count
            )
        array = drawn.astype(cupy_dtype(param.dtype) if on_gpu else dtype.numpy, copy=False)
        given[position] = values[param.name] = array[spec.offset :].reshape(spec.shape)
    return replace(call, given=given, values=values)
