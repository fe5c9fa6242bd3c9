"""The names that the manual of version 0.1.0 shows, which users' programs and stored results rely on."""

from importlib import import_module

import pytest

import workbench as wb
from workbench.auto import derive
from workbench.runtime import resolve_target

NAMES = {
    "workbench": "Error Kernel PIPELINE Program Schedule ScheduleError abs arctan2 argmax argmin "
    "arith axis ceil clip compute cos erf exp exp2 explore expm1 floor ir isfinite "
    "isinf isnan kernels load_tuned log log10 log1p log2 max maximum min minimum "
    "normalize passes prod program replay rint rsqrt search show sigmoid sign sim "
    "simulate sin spec sqrt sum sweep tan tanh tune var where",
    "workbench.arith": "bounds count_divisions is_dynamic is_index known_factor length prove",
    "workbench.course": "check",
    "workbench.ir": "Allocate Apply Barrier Const Definition For Function Invoke Let ONE Store apply "
    "buffer call const function_of gpu_variable loop map_statements rewrite "
    "size_variable substitute temporary uses variable verify walk when",
    "workbench.kernels": "GALLERY bias_gelu column_sum conv2d cross_entropy embedding full_sum layer_norm "
    "matmul matmul_bias_relu rms_norm row_sum saxpy softmax stencil swiglu transpose "
    "transpose_schedule",
    "workbench.passes": "bind_axes flatten_buffers insert_barriers localize_buffers lower "
    "lower_all_reduce name_temporaries narrow_indices normalize_indices "
    "remove_gpu_loops replace_calls separate_tails start_copies_early "
    "unguard_barriers vectorize",
    "workbench.runtime": "expect time_call time_interleaved",
    "workbench.sim": "Fault simulate",
    "workbench.targets": "A100 SIMULATED Target",
}
PICTURES = "banks compare cuda diff occupancy ptx roofline sectors threads times"
# The knobs that each derived space asks for at its default point, in order.
KNOBS = {
    ("saxpy", "large"): "lanes items threads",
    ("bias_gelu", "large"): "lanes items threads",
    ("swiglu", "large"): "lanes items threads",
    ("transpose", "large"): "read_run write_run lanes threads band",
    ("row_sum", "large"): "lanes threads rows unroll",
    ("row_sum", "few long rows"): "lanes threads unroll parts",
    ("column_sum", "large"): "lanes columns threads unroll parts",
    ("full_sum", "large"): "lanes threads unroll parts",
    ("softmax", "large"): "lanes threads rows cache",
    ("layer_norm", "large"): "lanes threads rows cache",
    ("rms_norm", "large"): "lanes threads rows cache",
    ("cross_entropy", "large"): "lanes threads rows cache",
    ("embedding", "large"): "lanes items threads",
    ("stencil", "large"): "lanes rows threads",
    ("conv2d", "large"): "Y_thread_filters Y_thread_rows Y_column_threads Y_filter_threads Y_tile_channels "
    "Y_buffers",
    ("matmul", "small"): "turn_tiles tile_rows tile_columns tile_depth buffers parts thread_rows "
    "thread_columns",
    ("matmul", "large"): "turn_tiles tile_rows tile_columns tile_depth buffers thread_rows thread_columns",
    (
        "matmul_bias_relu",
        "large",
    ): "instruction tile_rows tile_columns tile_depth buffers warp_rows warp_columns",
}


@pytest.mark.parametrize("module", NAMES)
def test_modules_have_their_names(module):
    assert [name for name in NAMES[module].split() if not hasattr(import_module(module), name)] == []


def test_hand_written_kernels_have_their_names():
    assert {"from_cuda", "from_ptx", "from_ir"} <= set(dir(wb))
    assert callable(wb.from_cuda) and callable(wb.from_ptx) and callable(wb.Kernel.with_source)


def test_show_has_its_pictures():
    assert [name for name in PICTURES.split() if not hasattr(wb.show, name)] == []


@pytest.mark.parametrize(("program", "size"), KNOBS)
def test_derived_spaces_have_their_knobs(program, size):
    entry, asked = wb.kernels.GALLERY[program], {}

    def knob(name, choices, default=None):
        return asked.setdefault(name, choices[0] if default is None else default)

    schedule = entry.program.schedule(*entry.arguments(size))
    derive(schedule.graph, resolve_target("sim"))(schedule, knob)
    assert list(asked) == KNOBS[program, size].split()
