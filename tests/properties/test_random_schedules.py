"""A schedule either computes what its program says or is refused. `python -m tuning.fuzz` runs many more."""

from random import Random

import pytest
from hypothesis import event, given, note, settings
from hypothesis import strategies as st

import workbench as wb
from tests.support.host import run_all_on_host, with_and_without_fusion
from tests.support.random_programs import random_program
from tests.support.random_schedules import HAS_ISL, Chain, is_quick
from workbench.runtime import expect
from workbench.schedule.steps import PRIMITIVES


def built(random, index_bits=None):
    """A random program and its kernel, or None for the kernel where the schedule is refused."""
    while True:
        sample = random_program(random)
        chain = Chain(random, sample)
        try:
            chain.grow()
            kernel = chain.schedule.build("sim", index_bits=index_bits)
        except wb.ScheduleError:
            return sample, None
        if is_quick(kernel, sample):
            return sample, kernel


def assert_right(sample, kernel, results):
    comparison = expect(kernel.graph, sample.arrays).compare(
        results if kernel.graph.returns_tuple else [results]
    )
    assert comparison.ok, f"{comparison}\n{sample}\n{kernel.schedule.to_python()}"


@settings(max_examples=3 * settings.default.max_examples)
@given(st.randoms(use_true_random=True), st.sampled_from([None, None, 64]))
def test_a_schedule_is_right_or_refused(random, index_bits):
    sample, kernel = built(random, index_bits=index_bits)
    event("built" if kernel else "refused")
    if kernel:
        note(f"{sample}\n{kernel.schedule.to_python()}")
        sample.check(kernel)


@given(st.randoms(use_true_random=True))
def test_a_saved_schedule_prints_and_builds_the_same(random):
    sample, kernel = built(random)
    if kernel:
        loaded = sample.program.schedule(*sample.specs).apply(kernel.schedule.to_json())
        assert str(loaded) == str(kernel.schedule) and loaded.build("sim").source == kernel.source


@pytest.fixture(scope="module")
def batch():
    return [built(Random(seed)) for seed in range(60)]


def test_most_chains_are_legal_and_they_use_every_primitive(batch):
    kernels = [kernel for _, kernel in batch if kernel]
    assert len(kernels) >= 0.8 * len(batch)
    used = {step.name for kernel in kernels for step in kernel.schedule.steps}
    assert set(PRIMITIVES) - used == (set() if HAS_ISL else {"remap"})


@with_and_without_fusion
def test_the_cuda_text_is_right_under_the_sanitizers(batch, fused):
    cases = [(sample, kernel) for sample, kernel in batch[:24] if kernel]
    results = run_all_on_host([(kernel, sample.arrays) for sample, kernel in cases], fused)
    for (sample, kernel), result in zip(cases, results):
        assert_right(sample, kernel, result)


def test_the_cuda_text_is_right_as_ptx(batch):
    pytest.importorskip("cuda.bindings.nvrtc")
    reports = [sample.check(kernel, as_ptx=True) for sample, kernel in batch[30:] if kernel]
    assert sum(map(bool, reports)) >= 20


@pytest.mark.gpu
def test_the_kernels_are_right_on_a_gpu(batch):
    for sample, kernel in batch:
        if kernel:
            assert_right(sample, kernel, kernel.on("cuda")(*sample.arrays))
