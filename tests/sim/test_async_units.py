"""Hopper's statements in the IR's simulator: results, and a fault for each fence or wait that is dropped."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import workbench as wb
from workbench import ir, sim

RNG = np.random.default_rng(0)
A, B = (RNG.integers(-2, 3, shape).astype(np.float16) for shape in ((200, 136), (136, 72)))


@wb.program
def matmul(A, B):
    k = wb.axis(A.shape[1], "k")
    return wb.compute(
        (A.shape[0], B.shape[1]), lambda i, j: wb.sum(A[i, k] * B[k, j], k).astype(A.dtype), name="C"
    )


@cache
def kernel_of(kind, n=32):
    """The blocks share the tiles unevenly. Threads, or one thread, or a producer warp copy the operands."""
    s = matmul.schedule(A, B).split("i", 64, into=("i", "m")).split("i", 2, into=("i", "warpgroup"))
    s = (
        s.split("j", n, into=("j", "n"))
        .split("k", 16, into=("k", "k16"))
        .split("k", 2, into=("step", "group"))
    )
    s = s.reorder("i", "j", "warpgroup", "step", "group", "m", "n", "k16").raster("i", "j", 2, into="tile")
    s = s.persistent("tile", 4 if n == 32 else 1, into=("tile", "block")).bind("warpgroup", "threadIdx.y")
    s = s.unroll("group").tensorize("m", "n", "k16", instruction="wgmma")
    for name in "AB":
        s = s.stage(name, "shared", at="step", swizzle=True, buffers=3, bulk=kind != "threads")
    s = s.stage("C", "shared", at="tile", swizzle=True, bulk=kind != "threads")
    return (s.specialize() if kind == "producer" else s).build("sim:h100")


def run(kernel, edit=lambda statement: statement):
    (function,) = kernel.functions
    return sim.simulate(function.with_body(ir.map_statements(function.body, edit)), A=A, B=B)["C"]


@pytest.mark.parametrize("kind", ["threads", "bulk", "producer"])
def test_both_simulators_give_the_product(kind):
    expected = A.astype(np.float32) @ B.astype(np.float32)
    np.testing.assert_array_equal(run(kernel_of(kind)), expected)
    pytest.importorskip("cuda.bindings.nvrtc")
    np.testing.assert_array_equal(kernel_of(kind).with_source(kernel_of(kind).source)(A, B), expected)


def test_sampled_blocks_know_all_that_a_bulk_store_writes():
    values = {"A": A, "B": B, "C": np.empty((len(A), B.shape[1]), np.float16)}
    assert sim.BlockSample(kernel_of("bulk").functions, values, ["C"]).check(values)["C"].all()


@pytest.mark.parametrize(
    ("kind", "dropped", "faults"),
    [
        ("threads", ir.AsyncFence, "missing fence"),
        ("threads", ir.WarpgroupWait, "tile in use"),
        ("bulk", ir.WarpgroupFence, "missing fence"),
        ("bulk", ir.WaitBarrier, "copy in flight"),
        ("producer", ir.WarpgroupCommit, "tile in use"),
        ("producer", ir.WarpArrive, "never finishes"),
        ("producer", ir.ExpectBytes, "never finishes"),
        ("producer", ir.InitBarrier, "uninitialized"),
        ("producer", ir.AsyncFence, "missing fence"),
        ("producer", ir.WaitBulkStores, "tile in use"),
        ("producer", ir.Barrier, "race"),
    ],
)
def test_each_kind_of_statement_is_needed(kind, dropped, faults):
    with pytest.raises(sim.Fault) as caught:
        run(kernel_of(kind), lambda statement: () if isinstance(statement, dropped) else statement)
    assert caught.value.kind == faults and caught.value.line and caught.value.fix


@pytest.mark.parametrize(
    ("kind", "field", "change", "words"),
    [
        (ir.ExpectBytes, "size", 16, "copies bring"),
        (ir.InitBarrier, "arrivals", 1, "1 of its 2 arrivals"),
        (ir.WarpgroupWait, "pending", 1, "may still be"),
        (ir.WaitBarrier, "parity", 1, r"phase 1 \(parity 1\)"),
        (ir.SetRegisters, "count", 8, "waits to have 240 registers"),
    ],
)
def test_each_number_is_checked(kind, field, change, words):
    def edit(statement):
        is_meant = isinstance(statement, kind) and "empty" not in str(statement)
        return replace(statement, **{field: getattr(statement, field) + change}) if is_meant else statement

    with pytest.raises(sim.Fault, match=words):
        run(kernel_of("producer", 256 if kind is ir.SetRegisters else 32), edit)
