"""Which tensor-core instruction a derived space uses: by the GPU, the types and the knob `instruction`."""

import pickle

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import workbench as wb
from tests.support.host import run_all_on_host
from workbench import ir
from workbench.auto import implicit_gemm

RANDOM = np.random.default_rng(0)
WGMMA = {"instruction": "wgmma"}


def half(*shape):
    return wb.spec(shape, "float16")


def families(kernel):
    return set().union(*(ir.instruction_families(function.body) for function in kernel.functions))


def extremes(dtype, *shape):
    return RANDOM.choice([np.iinfo(dtype).min, np.iinfo(dtype).max, 1, 77], shape).astype(dtype)


@wb.program
def channels_last(X, W):
    windows = sliding_window_view(np.pad(X, ((0, 0), (1, 1), (1, 1), (0, 0))), (3, 3), (1, 2))
    return np.einsum("nyxcrs,rscf->nyxf", windows, W)


ON_HOPPER = [
    (wb.kernels.matmul_bias_relu, (half(136, 72), half(72, 88), half(88))),
    (wb.program(lambda A, Q: A @ (Q.astype(np.float16) * 0.5)), (half(72, 40), wb.spec((40, 48), "int8"))),
    (
        wb.program(lambda A, B: A.astype(np.int32) @ B.T),
        (wb.spec((80, 48), "uint8"), wb.spec((48, 48), "int8")),
    ),
    (channels_last, (half(1, 14, 15, 24), half(3, 3, 24, 16))),
    (wb.kernels.causal_attention, (half(1, 1, 150, 48),) * 3),
]


@pytest.mark.parametrize(("program", "args"), ON_HOPPER)
def test_wgmma_is_offered_but_is_no_default_until_it_is_proven(program, args):
    assert families(program.kernel(*args, target="sim")) == {"mma"} <= set(ir.PROVEN_INSTRUCTIONS)
    kernel = program.schedule_with(WGMMA, *args, target="sim").build("sim")
    assert families(kernel) == {"wgmma", "bulk"}
    pickle.loads(pickle.dumps(kernel)).check(*args)  # as the tuner's workers get it


def test_a_knob_that_is_not_on_offer_is_named():
    a = half(256, 256)
    with pytest.raises(wb.ArgumentError, match="no such knob for these arguments on the A100"):
        wb.kernels.matmul.schedule_with(WGMMA, a, a, target="sim:a100")
    with pytest.raises(wb.ArgumentError, match="'mma', 'wgmma'"):
        wb.kernels.matmul.schedule_with({"instruction": "wmma"}, a, a, target="sim")


VIEWS = [
    (lambda X, W: X @ W, (3, 25, 40), (40, 16)),
    (lambda X, W: X[2:, 8:45] @ W, (70, 48), (37, 16)),
    (lambda X, W: X.reshape(128, 2, 16).transpose(1, 0, 2) @ W, (128, 32), (16, 16)),
    (lambda X, G: np.einsum("btd,bte->de", X, G), (3, 9, 72), (3, 9, 16)),
]


@pytest.mark.parametrize(("function", "first", "second"), VIEWS)
def test_slices_and_reshapes_are_copied_in_bulk_where_they_lie(backend, function, first, second):
    a, b = (RANDOM.integers(-3, 3, shape).astype(np.float16) for shape in (first, second))
    kernel = wb.program(function).schedule_with(WGMMA, a, b, target="sim").build(backend.target)
    [launch] = kernel.functions
    assert (
        len(
            {copy.cell.buffer for copy in ir.find_all(launch.body, ir.TensorCopy) if copy.barrier is not None}
        )
        == 2
    )
    np.testing.assert_array_equal(backend.numpy(kernel(backend.array(a), backend.array(b))), function(a, b))


def test_an_operand_that_many_columns_share_is_stored_for_bulk_copies():
    program, a = wb.program(lambda A, B: A[::-1] @ B), half(64, 32)
    few, many = (program.schedule_with(WGMMA, a, half(32, n), target="sim").build("sim") for n in (64, 512))
    assert (len(few.functions), len(many.functions)) == (1, 2)
    assert any("not in bulk, as it is computed" in note for note in few.schedule.notes)
    many.check(a, half(32, 512))


def test_the_tuner_finds_wgmma():
    a = half(1024, 1024)
    assert (
        wb.tune(wb.kernels.matmul, a, a, target="sim", trials=2, seed=0, progress=False).config["instruction"]
        == "wgmma"
    )


def test_bulk_copies_are_counted_as_the_bytes_that_they_move():
    a = half(4096, 4096)
    [launch] = wb.kernels.matmul.schedule_with(WGMMA, a, a).build("sim").profile(a, a).launches
    assert launch.work.dram_reads >= 2 * 4096**2 * 2 and launch.work.wgmma_share == 1
    assert launch.work.dram_writes == pytest.approx(4096**2 * 2, rel=0.05)


INTEGERS = [
    (lambda A, B: A @ B, np.int8, np.int8),
    (lambda A, B: A @ B, np.uint8, np.uint8),
    (lambda A, B: A.astype(np.int32) @ B.astype(np.int32), np.uint8, np.int8),
    (lambda A, B: A.astype(np.int64) @ B.astype(np.int64), np.int8, np.uint8),
    (lambda A, B: (A.astype(np.int32) - 128) @ B.astype(np.int32), np.uint8, np.int8),
    (lambda A, B: (A.astype(np.int32) @ B).astype(np.uint64).astype(np.float64), np.int8, np.int8),
    (lambda A, B: (A.astype(np.int32) @ B >> 9).astype(np.int8).astype(np.int32) @ B.T, np.int8, np.int8),
]


@pytest.mark.parametrize(("function", "first", "second"), INTEGERS)
def test_products_of_bytes_run_on_tensor_cores_and_wrap_as_in_numpy(function, first, second):
    a, b = extremes(first, 40, 72), extremes(second, 72, 24)
    kernel = wb.program(function).kernel(a, b, target="sim")
    assert "mma" in ir.instruction_families(kernel.functions[-1].body)
    np.testing.assert_array_equal(kernel(a, b), function(a, b), strict=True)


@pytest.mark.parametrize(
    ("function", "depth"),
    [
        (lambda A, B: A.astype(np.int64) @ B.astype(np.int64), 2**17),  # 2^17 times (-128)^2 leaves int32
        (lambda A, B: (A[:, :, None] * B[None]).sum(1), 64),  # each product wraps, and their sum does not
    ],
)
def test_a_sum_of_bytes_that_int32_would_change_keeps_its_type(function, depth):
    a, b = wb.spec((32, depth), "int8"), wb.spec((depth, 32), "int8")
    assert not families(wb.program(function).kernel(a, b, target="sim"))


def test_tf32_rounds_to_ten_bits_with_ties_away_from_zero():
    x = np.array([1 + 2**-11, -1 - 2**-11, 1 + 2**-12, np.inf, np.nan, 3.4028e38, 2**-140], np.float32)
    expected = np.array([1 + 2**-10, -1 - 2**-10, 1, np.inf, np.nan, np.inf, 0], np.float32)
    np.testing.assert_array_equal(wb.tf32(x), expected, strict=True)
    np.testing.assert_array_equal(wb.program(lambda X: wb.tf32(X)).kernel(x, target="sim")(x), expected)


ROUNDED = [
    lambda A, B: wb.tf32(A) @ wb.tf32(B),
    lambda A, B: wb.tf32(A.T * 3) @ wb.tf32(B).T,
    lambda A, B: (T := wb.tf32(A + B)) @ T.T,
]


@pytest.mark.parametrize("function", ROUNDED)
def test_tf32_runs_on_tensor_cores_only_where_it_is_asked_for(function):
    a, b = RANDOM.standard_normal((2, 44, 44), np.float32)
    kernel = wb.program(function).kernel(a, b, target="sim")
    assert families(kernel) == {"mma"}
    np.testing.assert_allclose(kernel(a, b), function(a, b), atol=2e-5)
    assert not families(wb.program(lambda A, B: wb.tf32(A) @ B).kernel(a, b, target="sim"))
    assert "no tensor-core instruction" in wb.program(function).auto_schedule(a, b, target="sim:t4").notes[-1]


def test_the_cuda_for_bytes_and_tf32_agrees_under_the_sanitizers():
    cases = [(INTEGERS[2][0], (extremes(np.uint8, 20, 40), extremes(np.int8, 40, 24)))]
    cases.append((ROUNDED[0], tuple(RANDOM.standard_normal((2, 20, 20), np.float32))))
    results = run_all_on_host([(wb.program(f).kernel(*args, target="sim"), args) for f, args in cases])
    for result, (function, args) in zip(results, cases):
        np.testing.assert_allclose(result, function(*args), atol=1e-5)


@pytest.mark.parametrize(("dtype", "shape"), [("float16", "m16n8k8"), ("int8", "m8n8k16")])
def test_a_t4_does_the_same_work_with_its_own_instruction(dtype, shape):
    pytest.importorskip("cuda.bindings.nvrtc")
    a, b = (RANDOM.integers(-5, 5, size).astype(dtype) for size in ((40, 72), (72, 24)))
    kernel = wb.program(lambda A, B: A @ B).kernel(a, b, target="sim:t4")
    assert f"mma.sync.aligned.{shape}" in kernel.compile().ptx
    np.testing.assert_array_equal(kernel.with_source(kernel.source)(a, b), a @ b)


@pytest.mark.parametrize("knobs", [{}, WGMMA])
def test_a_convolution_of_halves_copies_boxes_of_a_repacked_image(knobs, monkeypatch):
    monkeypatch.setattr(implicit_gemm, "_LEAST_WORK_TO_REPACK", 0)
    program = wb.program(lambda X, W: wb.kernels.conv2d(wb.kernels.conv2d(X, W), W))
    args = half(1, 40, 15, 16), half(40, 40, 1, 3)
    schedule = program.schedule_with(knobs, *args, target="sim")
    repacks = [dict(step.options).get("rounded", False) for step in schedule.steps if step.name == "repack"]
    assert sorted(repacks) == [False, True]
    schedule.build("sim").check(*args)


def test_repack_refuses_to_round_what_numpy_would_not():
    a = wb.spec((8, 8))
    with pytest.raises(wb.ScheduleError, match="leave out `rounded`"):
        wb.kernels.matmul.schedule(a, a).repack("A", "At", (1, 0), rounded=True)
    wb.kernels.matmul.schedule(a, a).repack("A", "At", (1, 0)).build("sim").check(a, a)


@pytest.mark.parametrize(("function", "dtype"), [(ROUNDED[0], "float32"), (INTEGERS[0][0], "int8")])
def test_the_limit_counts_such_products_on_tensor_cores(function, dtype):
    a = wb.spec((4096, 4096), dtype)
    profile = wb.program(function).kernel(a, a, target="sim").predict()
    assert 0.5 * profile.predicted_ms < profile.limit_ms < profile.predicted_ms


def test_a_deep_convolution_of_a_small_image_keeps_split_k():
    notes = wb.kernels.conv2d.auto_schedule(half(1, 512, 16, 16), half(512, 512, 3, 3), target="sim").notes
    assert any("split-K" in note for note in notes)
