"""The gallery's kernels at their benchmark sizes, with data on the GPU."""

from workbench.kernels import GALLERY
from workbench.runtime.binding import bind, placeholders
from workbench.runtime.descriptions import signature_of
from workbench.runtime.prepared_call import with_random_arrays
from workbench.runtime.steering import body_of, index_limits


def add_filters(parser):
    parser.add_argument("--kernel", action="append", choices=GALLERY, help="only this one; may be repeated")
    parser.add_argument("--size", action="append", help="only this size, such as large or awkward")


def chosen(options):
    """(kernel, size) pairs, the large sizes first. "small" is for the simulator, so it must be named."""
    pairs = [
        (name, size)
        for name in options.kernel or GALLERY
        for size in GALLERY[name].sizes
        if (size in options.size if options.size else size != "small")
    ]
    return sorted(pairs, key=lambda pair: pair[1] != "large")


def example_arguments(graph, args=(), on_gpu=False):
    """The arguments, with a random array for each spec. With none, those of the trace stand in."""
    signature = signature_of(graph)
    call = bind(signature, args or placeholders(signature), needs_data=False)
    return list(with_random_arrays(call, index_limits(body_of(graph), call.sizes), on_gpu).given)


def device_arguments(name, size):
    specs = GALLERY[name].arguments(size)
    return example_arguments(GALLERY[name].program.graph(*specs), specs, on_gpu=True)
