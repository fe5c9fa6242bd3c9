"""The gallery's kernels at their benchmark sizes, with data on the GPU."""

from workbench.kernels import GALLERY
from workbench.runtime.examples import example_arguments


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


def device_arguments(name, size):
    specs = GALLERY[name].arguments(size)
    return example_arguments(GALLERY[name].program.graph(*specs), specs, on_gpu=True)
