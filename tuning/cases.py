"""The gallery's kernels at their benchmark sizes, with data on the GPU."""

import math

import numpy as np

from tuning.programs import PROGRAMS
from workbench.kernels import GALLERY
from workbench.runtime import load_cupy
from workbench.runtime.binding import bind, placeholders
from workbench.runtime.descriptions import signature_of
from workbench.runtime.prepared_call import with_random_arrays
from workbench.runtime.steering import body_of, index_limits


def add_filters(parser):
    parser.add_argument("--kernel", action="append", choices=GALLERY, help="only this one; may be repeated")
    parser.add_argument(
        "--irregular", action="store_true", help="only scans, scatters, ragged loops, attention and long rows"
    )
    parser.add_argument("--size", action="append", help="only this size, such as large or awkward")


def is_irregular(name, size):
    """Whether this is one of the kernels that people write by hand, as fusion alone does not give them."""
    is_long_row = name in ("softmax", "layer_norm") and size.startswith("few ")
    return is_long_row or not GALLERY[name].is_hand_scheduled


def chosen(options):
    """(kernel, size) pairs, the large sizes first. "small" is for the simulator, so it must be named."""
    pairs = [
        (name, size)
        for name in options.kernel or GALLERY
        for size in GALLERY[name].sizes
        if (size in options.size if options.size else size != "small")
        and (is_irregular(name, size) or not options.irregular)
    ]
    return sorted(pairs, key=lambda pair: pair[1] != "large")


def example_arguments(graph, args=(), on_gpu=False):
    """The arguments, with a random array for each spec. With none, those of the trace stand in."""
    signature = signature_of(graph)
    call = bind(signature, args or placeholders(signature), needs_data=False)
    return list(with_random_arrays(call, index_limits(body_of(graph), call.sizes), on_gpu).given)


def device_arguments(name, size):
    return on_device(PROGRAMS[name].program, PROGRAMS[name].arguments(size))


def on_device(program, specs):
    args = example_arguments(program.graph(*specs), specs, on_gpu=True)
    return [load_cupy().asarray(arg) if isinstance(arg, np.ndarray) else arg for arg in args]


def least_bytes(name, args):
    """The bytes that any kernel must move: each live element of an input once, and each result once."""
    graph = PROGRAMS[name].program.graph(*args)
    sizes = {t.name: math.prod(t.static_shape) * t.dtype.itemsize for t in (*graph.inputs, *graph.outputs)}
    match name:
        case "embedding":  # only the rows that it picks
            sizes["table"] = sizes["Y"]
        case "embedding_backward":
            sizes["table"] = 0
        case "kv_append":
            sizes |= {"K": 0, "V": 0, "keys": sizes["key"], "values": sizes["value"]}
        case "masked_sum":
            sizes["X"] *= args[-1].mean() / args[0].shape[1]
        case "decode_attention":
            sizes |= {cache: sizes[cache] * args[-1].mean() / args[1].shape[2] for cache in "KV"}
    return round(sum(sizes.values()))
