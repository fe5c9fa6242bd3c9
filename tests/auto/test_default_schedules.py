import random

import numpy as np
import pytest
import sympy

import workbench as wb
from tests.auto.programs import UNSEEN, f16, f32, group_norm, matvec, squared, unit_rows
from tests.support.quality import assert_efficient
from tests.support.random_programs import random_program
from workbench import kernels
from workbench.auto import derive
from workbench.search.space.knobs import configure, run_space
from workbench.targets import H100, T4


@pytest.mark.parametrize("name", UNSEEN)
def test_a_program_outside_the_gallery_gets_a_right_and_efficient_kernel(name):
    program, args, launches = UNSEEN[name]
    kernel = program.auto_schedule(*args, target="sim").build("sim")
    kernel.check(*args)
    assert len(kernel.functions) == launches
    assert_efficient(kernel, args, wide=name != "three_channels_last")


@pytest.mark.parametrize("seed", range(60))
def test_any_program_gets_a_right_default_schedule(seed):
    sample = random_program(random.Random(seed))
    kernel = sample.program.auto_schedule(*sample.specs, target="sim").build("sim")
    assert kernel.check(*sample.arrays).comparison, sample


@pytest.mark.parametrize("name", kernels.GALLERY)
def test_random_points_of_a_derived_space_are_right(name):
    entry, rng = kernels.GALLERY[name], random.Random(0)
    plain = entry.program.schedule(*entry.arguments())
    for _ in range(2):
        point = run_space(derive(plain.graph, H100), plain, lambda knob: rng.choice(knob.labels))
        assert point.returned.build("sim").check(*entry.arguments()).comparison, point.config


def test_the_default_point_of_the_space_is_the_default_schedule():
    args = f32(512, 4096), f32(4096)
    plain = matvec.schedule(*args)
    point = configure(derive(plain.graph, H100), plain)
    assert point.returned.steps == matvec.auto_schedule(*args, target="sim").steps
    assert {"lanes", "threads"} <= set(point.knobs)


def test_names_play_no_part():
    def steps(name, axis):
        def program(X):
            k = wb.axis(X.shape[1], axis)
            return wb.compute(X.shape[:1], lambda block: wb.sum(X[block, k], k), name=name)

        kernel = wb.program(program).auto_schedule(f32(64, 4096), target="sim").build("sim")
        return [
            (step.name, *(arg for arg in step.args if isinstance(arg, int))) for step in kernel.schedule.steps
        ]

    assert steps("softmax", "k") == steps("a.b", "thread")


def test_a_row_that_is_reduced_and_then_used_is_read_once():
    for program, args in ((kernels.softmax, [f32(256, 4096)]), (group_norm, [f32(16, 8, 8, 256)])):
        accesses = program.auto_schedule(*args, target="sim").build("sim").predict(*args).accesses
        sectors = sum(access.sectors for access in accesses if access.buffer == "X")
        assert 32 * sectors == 4 * np.prod(args[0].shape)


def test_a_tensor_that_is_both_operands_gets_two_tiles():
    a = f32(2048, 2048)
    once, twice = squared.kernel(a, target="sim"), kernels.matmul.kernel(a, a, target="sim")
    assert once.predict().sectors == twice.predict().sectors


@pytest.mark.parametrize("shapes", [((3, 512), (512, 1024)), ((1024, 512), (512, 3))])
def test_a_skinny_matmul_reads_its_large_operand_once(shapes):
    args = [f32(*shape) for shape in shapes]
    kernel = kernels.matmul.kernel(*args, target="sim")
    kernel.check(*args)
    large = "B" if shapes[0][0] == 3 else "A"
    assert (
        32 * sum(access.sectors for access in kernel.predict().accesses if access.buffer == large)
        == 4 * 512 * 1024
    )


@pytest.mark.parametrize("program", [kernels.row_sum, unit_rows])
def test_very_short_rows_give_a_block_enough_to_do(program):
    [launch] = program.kernel(f32(1 << 24, 3), target="sim").functions
    assert (1 << 24) // launch.grid[0].value >= 256
    program.kernel(f32(150_001, 3), target="sim").check()


def test_a_single_result_may_read_several_cells():
    ends = wb.program(lambda X: X[0] + X[-1])
    assert ends.kernel(f32(5), target="sim")(np.arange(1, 6, dtype=np.float32)) == 6


@pytest.mark.parametrize(
    ("step", "results", "slides"), [(1, 70_001, True), (32, 70_001, False), (1, 99, False)]
)
def test_a_long_filter_keeps_its_window_in_registers_where_that_pays(step, results, slides):
    @wb.program
    def filtered(X, W):
        k = wb.axis(len(W), "k")
        return wb.compute(results, lambda i: wb.sum(X[step * i + k] * W[k], k))

    kernel = filtered.kernel(f32(step * results + 70), f32(70), target="sim")
    assert ("X_local" in kernel.source) == slides
    kernel.check()


def test_few_long_rows_are_shared_between_blocks():
    first, _ = kernels.row_sum.auto_schedule(f32(3, 1_000_000), target="sim").build("sim").functions
    assert np.prod([extent.value for extent in first.grid]) >= H100.multiprocessors


def test_the_space_leaves_out_what_the_target_lacks():
    args = f16(256, 256), f16(256, 256), f16(256)
    plain = kernels.matmul_bias_relu.schedule(*args)
    new, old = (configure(derive(plain.graph, target), plain) for target in (H100, T4))
    assert "mma.sync" in new.returned.build("sim").source
    assert "buffers" in new.knobs
    assert "buffers" not in old.knobs
    assert "instruction" in new.knobs
    assert "instruction" not in old.knobs
    assert "cp.async" not in old.returned.build("sim:t4").source


@pytest.mark.parametrize(
    "name", ["saxpy", "transpose", "softmax", "column_sum", "full_sum", "stencil", "matmul"]
)
def test_one_default_kernel_serves_every_size(name):
    entry = kernels.GALLERY[name]
    rank = len(entry.sizes["small"])
    kernel = entry.program.auto_schedule(
        *entry.make_arguments(*sympy.symbols(f"n:{rank}")), target="sim"
    ).build("sim")
    for sizes in ((36, 40, 8), (5, 131, 67)):
        assert kernel.check(*entry.make_arguments(*sizes[:rank])).comparison
