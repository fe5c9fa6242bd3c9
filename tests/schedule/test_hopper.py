"""The steps for Hopper: wgmma, bulk copies, producer warps, persistent grids and the order of tiles."""

import numpy as np
import pytest
import sympy

import workbench as wb
from tests.schedule.test_tensor_cores import product
from tests.support.programs import checked, matmul, whole_numbers
from workbench import cuda, ir


def on_warpgroups(s, columns=64, depth=64, groups=2, blocks=0, producer=False, result=None, **options):
    s = s.split("i", 64, into=("i", "m")).split("i", groups, into=("i", "group"))
    s = s.split("j", columns, into=("j", "n")).split("k", 16, into=("k", "k16"))
    s = s.split("k", depth // 16, into=("step", "k")).reorder("i", "j", "group", "step", "k", "m", "n", "k16")
    s = s.raster("i", "j", 2, into="tile").bind("group", "threadIdx.y").unroll("k")
    s = s.persistent("tile", blocks, into=("tile", "block")) if blocks else s.bind("tile", "blockIdx.x")
    s = s.tensorize("m", "n", "k16", instruction="wgmma")
    for name in "AB":
        s = s.stage(name, "shared", at="step", **{"swizzle": True, **options})
    s = s if result is None else s.stage("C", "shared", at="tile", **result)
    return s.specialize() if producer else s


def statements(kernel, kind):
    return [
        statement for f in kernel.functions for statement in ir.walk(f.body) if isinstance(statement, kind)
    ]


IN_BULK = {"swizzle": True, "bulk": True}
CASES = [
    (False, False, "float16", {"buffers": 3, "bulk": True, "producer": True, "blocks": 2, "result": IN_BULK}),
    (False, True, "bfloat16", {"columns": 24, "depth": 32, "buffers": 2, "bulk": True, "blocks": 3}),
    (True, False, "float16", {"columns": 48, "depth": 16, "groups": 1, "bulk": True, "producer": True}),
    (True, True, "bfloat16", {"columns": 32, "depth": 128, "buffers": 2}),
]


@pytest.mark.parametrize(("flips_a", "flips_b", "dtype", "options"), CASES)
def test_wgmma_in_every_orientation_at_sizes_that_do_not_divide(flips_a, flips_b, dtype, options):
    a, b = whole_numbers(264, 136, dtype=dtype) % 3, whole_numbers(136, 72, dtype=dtype) % 2
    arrays = (a.T.copy() if flips_a else a), (b.T.copy() if flips_b else b)
    schedule = on_warpgroups(product.schedule(*arrays, flips_a=flips_a, flips_b=flips_b), **options)
    kernel, expected = checked(schedule, *arrays), a.astype(np.float32) @ b.astype(np.float32)
    assert statements(kernel, ir.WarpgroupMultiply)
    assert bool(statements(kernel, ir.TensorCopy)) == options.get("bulk", False)
    np.testing.assert_array_equal(kernel(*arrays), expected.astype(dtype))


@pytest.mark.parametrize(("flips_a", "flips_b", "dtype", "options"), CASES[::3])
def test_the_ptx_gives_the_same(flips_a, flips_b, dtype, options):
    pytest.importorskip("cuda.bindings.nvrtc")
    a = whole_numbers(136, 136, dtype=dtype) % 3
    kernel = on_warpgroups(product.schedule(a, a, flips_a=flips_a, flips_b=flips_b), **options).build("sim")
    np.testing.assert_array_equal(kernel.with_source(kernel.source)(a, a), kernel(a, a))


@pytest.mark.parametrize(
    ("program", "shapes"),
    [
        (wb.kernels.matmul_bias_relu, [(4000, 4104), (4104, 4040), (4040,)]),
        (wb.kernels.causal_attention, [(4, 32, 4096, 128)] * 3),
    ],
)
def test_large_kernels_spill_nothing_and_are_not_serialized(program, shapes):
    pytest.importorskip("cuda.bindings.nvrtc")
    specs = [wb.spec(shape, "bfloat16") for shape in shapes]
    kernel = program.schedule_with({"instruction": "wgmma"}, *specs).build("sim")
    compiled, [kept, taken] = kernel.compile(), statements(kernel, ir.SetRegisters)
    assert compiled.arch == "sm_90a" and compiled.local_bytes == 0
    assert "serialized" not in compiled.log and "setmaxnreg" not in compiled.log
    # A warpgroup that asked for more registers than its block has would wait for ever.
    assert kept.count + 2 * taken.count <= 3 * compiled.registers


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, CASES[0][3]) for kind in (ir.WarpgroupFence, ir.WarpgroupCommit, ir.WarpgroupWait)),
        *((kind, CASES[0][3]) for kind in (ir.WaitBarrier, ir.WarpArrive, ir.ExpectBytes, ir.WaitBulkStores)),
        (ir.AsyncFence, {"buffers": 2}),
    ],
)
def test_each_fence_and_wait_is_needed(kind, options):
    def drop(function):
        return function.with_body(
            ir.map_statements(function.body, lambda s: () if isinstance(s, kind) else s)
        )

    a, b = whole_numbers(256, 256, dtype="float16"), whole_numbers(256, 128, dtype="float16")
    kernel = on_warpgroups(matmul.schedule(a, b), **options).build("sim", passes=(*wb.PIPELINE, drop))
    with pytest.raises(wb.sim.Fault):
        kernel.check(a, b)


@pytest.mark.parametrize(("rows", "why"), [(67, "134 bytes long"), (sympy.Symbol("n"), "2*n bytes long")])
def test_rows_that_are_no_multiple_of_16_bytes_fall_back_with_a_note(rows, why):
    specs = wb.spec((72, rows), "float16"), wb.spec((rows, 64), "float16")
    kernel = on_warpgroups(matmul.schedule(*specs), buffers=2, bulk=True, producer=True).build("sim")
    assert {copy.cell.buffer.name for copy in statements(kernel, ir.TensorCopy)} == {"B"}
    assert any(note.startswith("A is copied by") and why in note for note in kernel.passes["schedule"].notes)
    kernel.check(wb.spec((72, 67), "float16"), wb.spec((67, 64), "float16"))


@pytest.mark.parametrize("producer", [False, True])
def test_bulk_copies_serve_a_kernel_without_tensor_cores(producer):
    x = whole_numbers(100, 72)
    s = wb.kernels.transpose.schedule(x).split("i", 32, into=("i", "y")).split("j", 32, into=("j", "x"))
    s = s.reorder("i", "j", "y", "x").bind("i", "blockIdx.x").bind("x", "threadIdx.x")
    s = s.stage("A", "shared", at="j", buffers=3, **IN_BULK).stage("T", "shared", at="j", bulk=True)
    kernel = checked(s.specialize() if producer else s, x)
    assert kernel.functions[0].block[0] is ir.const(64 if producer else 32)
    assert len(statements(kernel, ir.TensorCopy)) == (2 if producer else 3)
    assert cuda.arch_for(kernel.source, "sm_90") == "sm_90"  # so its export runs on later GPUs too
    np.testing.assert_array_equal(kernel(x), x.T)


@pytest.mark.parametrize("rows", [6, 5, sympy.Symbol("n")])
def test_a_raster_runs_down_each_band_and_meets_every_cell(rows):
    count = rows if isinstance(rows, int) else 7
    s = wb.program(lambda X: X + 1).schedule(wb.spec((rows, 3))).raster("i", "j", 2, into="cell")
    nest = next(iter(s.state.nests.values()))
    domain = nest.domain()
    cells = [
        tuple(ir.evaluate_size(domain.values[axis], {"cell": cell, "n": count}) for axis in nest.axes)
        for cell in range(3 * count)
    ]
    assert cells == sorted(np.ndindex(count, 3), key=lambda cell: (cell[0] // 2, cell[1], cell[0]))


def test_a_persistent_block_copies_no_tile_after_its_last():
    a = wb.spec((640, 64), "float16"), wb.spec((64, 64), "float16")
    frame = on_warpgroups(matmul.schedule(*a), blocks=4, bulk=True).build("sim").profile(*a).frame
    assert frame[frame.buffer == "B"].bytes.sum() == 5 * 64 * 64 * 2


def test_a_persistent_grid_with_blocks_to_spare_keeps_its_bulk_store():
    a = wb.spec((256, 64), "float16"), wb.spec((64, 64), "float16")
    kernel = checked(on_warpgroups(matmul.schedule(*a), blocks=5, result=IN_BULK), *a)
    assert len(statements(kernel, ir.TensorCopy)) == 1


def test_a_block_that_parts_a_warpgroup_is_refused():
    @wb.program
    def with_bias(A, B, X):
        E, k = wb.compute(X.shape, lambda y: wb.exp(X[y]), name="E"), wb.axis(64, "k")
        return wb.compute((128, 64), lambda i, j: wb.sum(A[i, k] * B[k, j], k) + E[j] + E[j + 128], name="C")

    s = on_warpgroups(
        with_bias.schedule(wb.spec((128, 64), "float16"), wb.spec((64, 64), "float16"), wb.spec(192))
    )
    with pytest.raises(wb.ScheduleError, match="192 long"):
        s.compute_at("E", "tile").bind("E.y", "threadIdx.x").build("sim")


def test_an_operand_whose_rows_are_shuffled_in_its_tile_is_refused():
    @wb.program
    def shuffled(A, B):
        k = wb.axis(64, "k")
        return wb.compute((64, 64), lambda i, j: wb.sum(A[i % 8 * 8 + i // 8, k] * B[k, j], k), name="C")

    a = wb.spec((64, 64), "float16")
    with pytest.raises(wb.ScheduleError, match="plain block of rows"):
        on_warpgroups(shuffled.schedule(a, a), groups=1).build("sim")


@pytest.mark.parametrize(
    ("options", "target", "message"),
    [
        ({}, "sim:a100", "lacks wgmma"),
        ({"columns": 12}, "sim", "a multiple of 8 up to 256"),
        ({"swizzle": False}, "sim", "swizzle=True"),
        ({"bulk": True, "pad": 8}, "sim", "with no gaps"),
        ({"producer": True}, "sim", "no bulk loads"),
    ],
)
def test_what_hopper_cannot_do_is_refused(options, target, message):
    a = wb.spec((128, 128), "float16")
    with pytest.raises(wb.ScheduleError, match=message):
        on_warpgroups(matmul.schedule(a, a), **options).build(target)
