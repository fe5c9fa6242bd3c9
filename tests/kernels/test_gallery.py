import pytest

import workbench as wb
from tests.support.host import run_all_on_host, with_and_without_fusion
from tests.support.quality import assert_efficient
from tuning.benchmarks import irregular
from tuning.cases import example_arguments
from workbench.kernels import GALLERY, HAND_SCHEDULED
from workbench.runtime import expect

# Blocks must share these reductions to fill a GPU, and a repeatable result then takes a second launch.
TWO_LAUNCHES = ("column_sum", "full_sum", "conv2d")


def both_schedules(name, size, target):
    entry = GALLERY[name]
    args = entry.arguments(size)
    by_hand = [entry.schedule(entry.program.schedule(*args))] if entry.is_hand_scheduled else []
    return [s.build(target) for s in (entry.program.auto_schedule(*args, target=target), *by_hand)]


@pytest.mark.parametrize("name", GALLERY)
def test_both_schedules_pass_every_check_and_a_hand_scheduled_program_has_verdicts(name):
    args = GALLERY[name].arguments()
    for kernel in both_schedules(name, "small", "sim"):
        report = kernel.check(*args)
        assert "No faults" in str(report) and "matches the reference" in report.comparison
        if name in HAND_SCHEDULED:
            profile, lines = kernel.predict(*args), kernel.source.splitlines()
            assert 0 < profile.global_efficiency <= 1
            assert str(profile).endswith(profile.advice)
            assert all(access.code == lines[access.line - 1].strip() for access in profile.accesses)


@pytest.mark.parametrize("name", HAND_SCHEDULED)
def test_the_default_schedule_is_efficient_at_full_size(name):
    kernel = both_schedules(name, "large", "sim")[0]
    assert len(kernel.functions) == 1 + (name in TWO_LAUNCHES)
    assert_efficient(kernel, GALLERY[name].arguments("large"))


# The most launches, and the least share of a copy's predicted rate on the bytes that must move.
TARGETS = {
    ("row_cumsum", "awkward"): (1, 0.85),
    ("column_cumsum", "awkward"): (2, 0.85),
    ("full_cumsum", "large"): (2, 0.85),
    ("linear_recurrence", "awkward"): (1, 0.85),
    ("histogram", "all equal"): (2, 0.75),
    ("embedding_backward", "large"): (2, 0.6),
    ("kv_append", "large"): (4, 0.4),
    ("spmv", "banded"): (4, 0.7),
    ("spmv", "huge rows"): (4, 0.55),
    ("layer_norm", "few long rows"): (2, 0.5),
    ("masked_sum", "large"): (1, 0.8),
    ("top_logits", "large"): (2, 0.1),
    ("softmax", "few long rows"): (2, 0.55),
    ("decode_attention", "large"): (2, 0.8),
    ("plain_layer_norm", "large"): (2, 0.55),
}


@pytest.mark.parametrize(("name", "size"), TARGETS)
def test_irregular_programs_are_predicted_near_a_copy(name, size):
    profile, _, share = irregular.predicted(name, size, "sim:h100")
    launches, least_share = TARGETS[name, size]
    assert len(profile.launches) <= launches and share >= least_share and not profile.spill_bytes


def test_causal_attention_is_one_launch_that_stores_no_scores():
    profile, least, _ = irregular.predicted("causal_attention", "large", "sim:h100")
    assert len(profile.launches) == 1 and profile.bytes < 1.1 * least


@with_and_without_fusion
def test_the_cuda_text_is_right_under_the_sanitizers(fused):
    kernels = [both_schedules(name, "small", "sim")[0] for name in GALLERY]
    runs = [(kernel, example_arguments(kernel.graph, GALLERY[kernel.name].arguments())) for kernel in kernels]
    for (kernel, args), results in zip(runs, run_all_on_host(runs, fused)):
        comparison = expect(kernel.graph, args).compare(results if isinstance(results, tuple) else [results])
        assert comparison.ok, comparison.message


@pytest.mark.gpu
@pytest.mark.parametrize("name", GALLERY)
def test_both_schedules_are_right_and_repeatable_on_the_gpu(name):
    for kernel in both_schedules(name, "small", "cuda"):
        args = example_arguments(kernel.graph, GALLERY[name].arguments())
        first, second = (
            result if isinstance(result, tuple) else (result,) for result in (kernel(*args), kernel(*args))
        )
        comparison = expect(kernel.graph, args).compare(first)
        assert comparison.ok, comparison.message
        if not kernel.predict(*args).unordered:
            assert [array.tobytes() for array in first] == [array.tobytes() for array in second]


def test_an_unknown_size_lists_those_that_exist():
    with pytest.raises(wb.Error, match="did you mean 'large'"):
        GALLERY["saxpy"].arguments("larg")


def test_shapes_that_do_not_match_are_refused():
    with pytest.raises(
        wb.Error, match=r"'B': its shape is \(30, 40\), and the other arguments call for \(20, 40\)"
    ):
        GALLERY["matmul"].program.schedule(wb.spec((10, 20), "float32"), wb.spec((30, 40), "float32"))
