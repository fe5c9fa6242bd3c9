"""A launch that an edit leaves alone is neither lowered nor sampled again, unless its data has changed."""

import gc
import weakref

import numpy as np

import workbench as wb


@wb.program
def gathered_twice(X, at):
    G = wb.compute(at.shape, lambda i: X[at[i]], name="G")
    return wb.compute(at.shape, lambda j: 2 * G[j], name="Y")


def built(X, at, threads):
    s = gathered_twice.schedule(X, at).bind("i", "threadIdx.x")
    return s.split("j", threads, into=("j", "thread")).bind("thread", "threadIdx.x").build("sim")


def test_only_the_edited_launch_is_new():
    X, at = np.ones(1024, np.float32), np.arange(64)
    first, second = built(X, at, 32), built(X, at, 64)
    assert [a is b for a, b in zip(first.functions, second.functions)] == [True, False]
    samples = [kernel.predict(X, at).launches[0].sample for kernel in (first, second)]
    assert samples[0].accesses is samples[1].accesses


def test_indices_that_change_in_place_are_counted_anew_and_not_kept_alive():
    X, at = np.ones(1024, np.float32), np.arange(64)

    def sectors():
        return sum(row.sectors for row in built(X, at, 32).predict(X, at).accesses if row.buffer == "X")

    assert sectors() == 8
    at *= 8
    assert sectors() == 64
    alive, at = weakref.ref(at), None
    gc.collect()
    assert alive() is None
