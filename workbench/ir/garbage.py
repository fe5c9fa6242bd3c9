"""Sparing the garbage collector, which would scan the cached IR again and again while kernels are built."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

GC_THRESHOLD = 100_000  # new objects between garbage collections


@contextmanager
def fewer_collections() -> Iterator[None]:
    """Collect garbage less often. It would take a quarter of the time of building many kernels."""
    usual = gc.get_threshold()
    if not 0 < usual[0] < GC_THRESHOLD:  # another caller may have raised it, and will put it back
        yield
        return
    gc.set_threshold(GC_THRESHOLD, *usual[1:])
    try:
        yield
    finally:
        gc.set_threshold(*usual)
