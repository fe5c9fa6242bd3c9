"""A schedule either computes what its program says or is refused. `python -m tuning.fuzz` runs many more."""

from contextlib import suppress
from random import Random

import pytest
from hypothesis import event, given, note, settings
from hypothesis import strategies as st

import workbench as wb
from tests.support.host import run_all_on_host, runs_on_host, with_and_without_fusion
from tests.support.irregular_writer import TILED_SHARE, any_program
from tests.support.plain_numpy import plain_results
from tests.support.random_attention import random_attention
from tests.support.random_schedules import HAS_ISL, Chain, is_quick
from workbench import ir
from workbench.runtime import expect
from workbench.runtime.devices import resolve_target
from workbench.schedule.steps import PRIMITIVES


def built(random, index_bits=None, tiled_share=TILED_SHARE):
    """A random program and its kernel, or None for the kernel where the schedule is refused."""
    while True:
        sample = any_program(random, tiled_share)
        if sample.is_long:
            continue
        steps = Chain(random, sample)
        try:
            steps.grow()
            kernel = steps.schedule.build("sim", index_bits=index_bits)
        except wb.ScheduleError:
            return sample, None
        if is_quick(kernel, sample):
            return sample, kernel


def assert_right(sample, kernel, results):
    comparison = expect(kernel.graph, sample.arrays).compare(
        results if kernel.graph.returns_tuple else [results]
    )
    assert comparison.ok, f"{comparison}\n{sample}\n{kernel.schedule.to_python()}"


@settings(max_examples=2 * settings.default.max_examples)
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


def test_most_chains_are_legal(batch):
    assert sum(kernel is not None for _, kernel in batch) >= 0.7 * len(batch)


def test_legal_chains_use_every_primitive(batch):
    missing = set(PRIMITIVES) - (set() if HAS_ISL else {"remap"})
    missing -= {step.name for _, kernel in batch if kernel for step in kernel.schedule.steps}
    for random in map(Random, range(len(batch), 600)):
        # Only attention has an operand to narrow.
        steps = Chain(random, (random_attention if missing == {"narrow"} else any_program)(random))
        steps.wants_bulk &= "specialize" in missing  # which takes long
        with suppress(wb.ScheduleError):
            steps.grow()
            if used := missing.intersection(step.name for step in steps.schedule.steps):
                steps.schedule.build("sim")
                missing -= used
        if not missing:
            break
    assert not missing


def test_the_reference_equals_plain_numpy():
    compared = 0
    for sample in (any_program(Random(seed)) for seed in range(40)):
        graph = sample.program.graph(*sample.specs)
        if not sample.is_long and (results := plain_results(sample, graph)) is not None:
            comparison, compared = expect(graph, sample.arrays).compare(results), compared + 1
            assert comparison.ok, f"{comparison}\n{sample}"
    assert compared >= 20


@with_and_without_fusion
def test_the_cuda_text_is_right_under_the_sanitizers(batch, fused):
    cases = [(sample, kernel) for sample, kernel in batch[:24] if kernel and runs_on_host(kernel)]
    results = run_all_on_host([(kernel, sample.arrays) for sample, kernel in cases], fused)
    for (sample, kernel), result in zip(cases, results):
        assert_right(sample, kernel, result)


def test_the_cuda_text_is_right_as_ptx(batch):
    pytest.importorskip("cuda.bindings.nvrtc")
    cases = [(sample, kernel) for sample, kernel in batch[30:] if kernel][:12]  # tuning.fuzz --ptx has more
    assert sum(bool(sample.check(kernel, as_ptx=True)) for sample, kernel in cases) >= 10


def test_chains_really_make_bulk_copies_and_wgmma():
    missing = {ir.ExpectBytes, ir.WaitBulkStores, ir.WarpgroupMultiply}
    for sample, kernel in (built(Random(seed), tiled_share=1) for seed in range(40)):
        kinds = {type(each) for f in kernel.functions for each in ir.walk(f.body)} if kernel else set()
        if kinds & missing and sample.check(kernel):
            missing -= kinds
        if not missing:
            break
    assert not missing


@pytest.mark.gpu
def test_the_kernels_are_right_on_a_gpu(batch):
    for sample, kernel in batch:
        if kernel and (runs_on_host(kernel) or resolve_target("cuda").has_wgmma):
            assert_right(sample, kernel, kernel.on("cuda")(*sample.arrays))
