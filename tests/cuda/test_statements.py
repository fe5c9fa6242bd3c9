"""Hand-built kernels: what their text says, what their PTX holds, and what they compute."""

import re
from dataclasses import replace

import numpy as np
import pytest

from tests.support.host import BadIndex, HostBuild, HostFailure, run_all_functions, run_functions
from tests.support.host_kernels import body_of, kernel, local, shared, thread, widths_in
from workbench import ir
from workbench.cuda import compile_source, render
from workbench.errors import KernelError
from workbench.ir import FLOAT32, Allocate, Barrier, Copy, Store, buffer

X, Y = buffer("X", FLOAT32, [64]), buffer("Y", FLOAT32, [64])
x = np.arange(64, dtype=np.float32)


def test_a_kernel_reads_as_a_person_would_write_it():
    A, S, total = buffer("A", FLOAT32, [256, 8]), buffer("S", FLOAT32, [256]), local("total", FLOAT32)
    a, i, k = ir.Var("a", FLOAT32, role=ir.Role.SCALAR), ir.variable("i", 0, 256), ir.variable("k", 0, 8)
    add = Store(total[()], total[()] + a * (A[i, k] - 0.1))
    function = kernel(
        [a, A, S],
        ir.Let(i, ir.gpu_variable("blockIdx.x", 2) * 128 + thread(128)),
        Allocate(total),
        Store(total[()], ir.const(0, FLOAT32)),
        ir.loop(k, add, kind="unrolled"),
        ir.If(i < 250, (Store(S[i], total[()]),), (Store(S[i], -total[()]),)),
        threads=128,
        blocks=2,
    )
    source = render(replace(function, name="rows", min_blocks=2))
    assert source.text.splitlines() == [
        'extern "C" __global__ void __launch_bounds__(128, 2)',
        "rows_kernel(float a, const float* __restrict__ A, float* __restrict__ S) {",
        "    const int bx = blockIdx.x, tx = threadIdx.x;",
        "    const int i = bx * 128 + tx;",
        "    float total = 0.0f;",
        "    #pragma unroll",
        "    for (int k = 0; k < 8; ++k) {",
        "        total += a * (A[i * 8 + k] - 0.1f);",
        "    }",
        "",
        "    if (i < 250) {",
        "        S[i] = total;",
        "    } else {",
        "        S[i] = -total;",
        "    }",
        "}",
    ]
    assert [source.line_of(statement) for statement in ir.walk(function.body)] == [4, 5, 5, 7, 8, 11, 12, 14]

    data = np.random.default_rng(0).random((256, 8), np.float32)
    expected = (2 * (data - 0.1)).sum(1) * np.where(np.arange(256) < 250, 1, -1)
    np.testing.assert_allclose(run_functions(function, a=2, A=data)["S"], expected, rtol=1e-5)


def test_lines_count_the_helpers_and_the_kernels_before():
    first, second = Store(Y[0], ir.apply("max", X[0], X[1])), Store(Y[1], X[2])
    source = render([kernel([X, Y], first), kernel([X, Y], second)])
    lines = source.text.splitlines()
    assert lines[source.line_of(first) - 1].strip() == "Y[0] = maximum(X[0], X[1]);"
    assert lines[source.line_of(second) - 1].strip() == "Y[1] = X[2];"
    assert source.entries == ("test_kernel", "test_kernel_2")
    assert "minimum" not in source.text and "#include" not in source.text


def test_ir_that_skipped_passes_still_runs():
    A, B = buffer("A", FLOAT32, [8, 8]), buffer("B", FLOAT32, [8, 8])
    i, j = thread(8), ir.variable("j", 0, 8)
    lanes = ir.loop(j, Store(B[j, i], A[i, j]), kind="vectorized", axis="blockIdx.x")
    function = kernel([A, B], ir.loop(i, ir.Cooperative(("threadIdx.x",), (lanes,))), threads=8, bits=None)
    np.testing.assert_array_equal(run_functions(function, A=x.reshape(8, 8))["B"], x.reshape(8, 8).T)


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        (ir.Invoke(ir.Call("Y", (ir.ZERO,))), "replace_calls"),
        (Store(Y[0], ir.Call("X", (ir.ZERO,), FLOAT32)), "replace_calls"),
        (
            ir.AllReduce(ir.builtin_reducer("sum", ir.FLOAT32, ir.ONE), (Y[0],), ("threadIdx.x",)),
            "lower_all_reduce",
        ),
        (Store(Y[ir.variable("i")], X[0]), "'i' is used where nothing declares it"),
        (Allocate(local("tile", FLOAT32, ir.size_variable("n"))), "'tile' has a symbolic size"),
        (Copy(Y[0], X[0], 3), "12 bytes"),
    ],
)
def test_ir_without_a_cuda_form_is_refused_with_the_reason(statement, message):
    with pytest.raises(KernelError, match=message):
        render(kernel([X, Y], statement))


def test_a_loop_reads_its_stop_once():
    N, k = buffer("N", ir.INT32, [1]), ir.variable("k")
    function = kernel([N], ir.For(k, ir.ZERO, N[0].astype(ir.INDEX), (Store(N[0], N[0] - 1),)))
    assert run_functions(function, N=[10])["N"] == 0


def test_indices_are_signed_and_as_wide_as_the_kernel_says():
    Out, t, b = buffer("Out", ir.INT64, [4, 3]), thread(1), ir.gpu_variable("blockIdx.x", 4)
    values = (t - 1, b * 2**30, ir.const(2**30) * 4 + ir.apply("min", b, 2))
    stores = [Store(Out[b, n], value.astype(ir.INT64)) for n, value in enumerate(values)]
    wide = kernel([Out], *stores, blocks=4, bits=64)
    assert run_functions(wide)["Out"].tolist() == [[-1, n * 2**30, 2**32 + min(n, 2)] for n in range(4)]
    with pytest.raises(HostFailure, match="signed integer overflow"):
        run_functions(replace(wide, index_bits=32))


def test_index_division_is_plain_only_where_nothing_is_negative():
    t, n = thread(64), ir.size_variable("n")
    indices = [t // 4, t % 4, (t - 1) % 5, t // (n + 1), t % n, t - (t - t // 2)]
    function = kernel([X, Y, n], *(Store(Y[t], X[index]) for index in indices), threads=64)
    assert [re.search(r"X\[(.*)\]", line)[1] for line in body_of(function)[1:]] == [
        "tx / 4",
        "tx % 4",
        "floor_mod(tx - 1, 5)",
        "tx / (n + 1)",
        "floor_mod(tx, n)",
        "tx - (tx - tx / 2)",
    ]
    assert "long long" not in render(function).text


def test_select_reads_only_the_branch_that_it_takes():
    t = thread(64)
    long_branch = X[t - 1]
    for _ in range(40):
        long_branch = long_branch + X[t - 1]
    outputs = [buffer(name, FLOAT32, [64]) for name in "PQ"]
    stores = [
        Store(output[t], ir.Select(t > 0, branch, ir.const(-1, FLOAT32)))
        for output, branch in zip(outputs, (X[t - 1], long_branch))
    ]
    result = run_functions(kernel([X, *outputs], *stores, threads=64), X=x)
    assert result["P"].tolist() == [-1, *x[:-1]]
    assert result["Q"].tolist() == [-1, *41 * x[:-1]]


def test_deep_and_much_shared_expressions_give_short_text():
    t, scalar = thread(64), ir.Var("a", FLOAT32, role=ir.Role.SCALAR)
    chain = doubled = branching = X[t]
    for _ in range(9_900):
        chain = chain + 1
    for _ in range(100):
        doubled = doubled + doubled
    for n in range(90):
        branching = ir.Select(scalar > n, branching + 1, branching - 1)
    P, Q = buffer("P", FLOAT32, [64]), buffer("Q", FLOAT32, [64])
    stores = Store(Y[t], chain), Store(P[t], doubled), Store(Q[t], branching)
    function = kernel([scalar, X, Y, P, Q], *stores, threads=64)
    assert len(render(function).text) < 150_000
    result = run_functions(function, a=50, X=x)
    np.testing.assert_array_equal([result[name] for name in "YPQ"], [x + 9_900, x * 2.0**100, x + 10])


@pytest.mark.parametrize("bits", [32, 64])
def test_an_index_from_data_is_checked_before_it_is_narrowed(bits):
    def gather(dtype, wraps=True):
        I = buffer("I", dtype, [1])  # noqa: E741
        known = Store(Y[1], X[ir.Checked(ir.ONE, ir.const(64), "other")])
        return kernel([X, I, Y], known, Store(Y[0], X[ir.Checked(I[0], X.shape[0], "X", wraps)]), bits=bits)

    cases = [
        (gather(ir.INT64), {5: 5, -1: 63, -64: 0}, [64, -65, 2**32 + 1, -(2**32) + 1, -(2**63)]),
        (gather(ir.UINT64), {63: 63}, [2**64 - 1, 2**32 + 1]),
        (gather(ir.INT8), {-2: 62}, [-128, 127]),
        (gather(ir.INT32, wraps=False), {0: 0}, [-1]),
    ]
    with HostBuild([function for function, _, _ in cases]) as build:
        for number, (_, good, bad) in enumerate(cases):
            assert {index: build.run(number, {"X": x, "I": [index]})["Y"][0] for index in good} == good
            for index in bad:
                with pytest.raises(BadIndex, match=r"^X$"):
                    build.run(number, {"X": x, "I": [index]})


def test_a_condition_never_skips_a_check_or_a_shuffle():
    t, J = thread(64), buffer("J", ir.INT32, [1])
    shuffling = kernel(
        [X, Y], ir.If((t < 5) & (ir.Shuffle(X[t], ir.ONE) > 0), (Store(Y[t], X[t]),)), threads=64
    )
    checking = kernel([X, J], ir.If((X[0] < 1) | (X[ir.Checked(J[0], X.shape[0], "X")] > 0), ()))
    with HostBuild([shuffling, checking]) as build:
        assert build.run(0, {"X": x, "Y": 0 * x})["Y"][:6].tolist() == [0, 0, 2, 3, 4, 0]
        with pytest.raises(BadIndex):
            build.run(1, {"X": x, "J": [64]})


def shuffles(threads):
    t, dtypes = thread(threads), ir.DATA_TYPES.values()
    pairs = [
        (buffer(f"A{dtype}", dtype, [threads]), buffer(f"B{dtype}", dtype, [threads])) for dtype in dtypes
    ]
    stores = [Store(B[t], ir.Shuffle(A[t], ir.ONE)) for A, B in pairs]
    return kernel([buffer for pair in pairs for buffer in pair], *stores, threads=threads)


def test_shuffles_move_every_dtype_in_whole_and_short_warps():
    counts, rng = (64, 6, 38), np.random.default_rng(0)
    inputs = [
        {
            f"A{d}": (rng.integers(-(2**62), 2**62, n) >> 50 * (d.itemsize < 8)).astype(d.numpy)
            for d in ir.DATA_TYPES.values()
        }
        for n in counts
    ]
    for count, result in zip(counts, run_all_functions(list(zip(map(shuffles, counts), inputs)))):
        for name in ir.DATA_TYPES:
            np.testing.assert_array_equal(result[f"B{name}"], result[f"A{name}"][np.arange(count) ^ 1])
    assert "shfl.sync.bfly" in compile_source(render(shuffles(38)).text, "sm_75").ptx


def staged_copy(dtype, size):
    """Global to local to shared to global."""
    lanes, t = size // dtype.itemsize, thread(32)
    A, B = buffer("A", dtype, [32 * lanes]), buffer("B", dtype, [32 * lanes])
    held, tile = local("held", dtype, lanes), shared("tile", dtype, 32 * lanes)
    copies = Copy(held[0], A[t * lanes], lanes), Copy(tile[t * lanes], held[0], lanes)
    back = Copy(B[t * lanes], tile[(31 - t) * lanes], lanes)
    return kernel([A, B], Allocate(held), Allocate(tile), *copies, Barrier(), back, threads=32)


@pytest.mark.parametrize("size", [2, 4, 8, 16])
def test_a_copy_is_one_load_and_one_store(size):
    functions = [staged_copy(dtype, size) for dtype in ir.DATA_TYPES.values() if dtype.itemsize <= size]
    compiled = compile_source(render(functions).text, "sm_90")
    assert widths_in(compiled.ptx, r"(ld|st)\.(global|shared)") == [size] * 4 * len(functions)
    assert compiled.local_bytes == 0 and "prmt" not in compiled.ptx


def test_copies_keep_their_values():
    functions = [staged_copy(dtype, size) for dtype in (ir.INT8, ir.FLOAT16, FLOAT32) for size in (4, 16)]
    cases = [(f, {"A": np.arange(f.params[0].static_shape[0]) % 101}) for f in functions]
    for result in run_all_functions(cases):
        np.testing.assert_array_equal(result["B"].reshape(32, -1), result["A"].reshape(32, -1)[::-1])


@pytest.mark.parametrize(("cells", "dynamic_bytes"), [(12_284, 0), (12_285, 49_168)])
def test_shared_memory_is_dynamic_beyond_48_kb(cells, dynamic_bytes):
    flags, tile, t = shared("flags", ir.INT8, 3), shared("tile", FLOAT32, cells), thread(64)
    fill = (
        Allocate(flags),
        Allocate(tile),
        Store(tile[cells - 1 - t], X[t]),
        Store(flags[t % 3], ir.const(2, ir.INT8)),
    )
    drain = Allocate(tile), Store(Y[t], tile[cells - 64 + t] * flags[2].astype(FLOAT32))
    function = kernel([X, Y], *fill, Barrier(), *drain, threads=64)
    source = render(function)
    assert source.dynamic_shared_bytes == (dynamic_bytes,)
    assert (compile_source(source.text, "sm_75").shared_bytes == 0) == bool(dynamic_bytes)
    np.testing.assert_array_equal(run_functions(function, X=x)["Y"], 2 * x[::-1])


def async_copies(pending):
    tile, t = shared("tile", FLOAT32, 64), thread(8)
    groups = [
        (Copy(tile[t * n + start], X[t * n + start], n, True), ir.CommitCopies())
        for start, n in ((0, 4), (32, 2), (48, 1))
    ]
    k = ir.variable("k", 0, 7)
    drain = ir.loop(k, Store(Y[k * 8 + t], tile[k * 8 + t]))
    return kernel(
        [X, Y], Allocate(tile), *sum(groups, ()), ir.WaitCopies(pending), Barrier(), drain, threads=8
    )


def test_an_asynchronous_copy_lands_at_the_wait_that_covers_it():
    for result, landed in zip(
        run_all_functions([(async_copies(n), {"X": x}) for n in range(3)]), (56, 48, 32)
    ):
        np.testing.assert_array_equal(result["Y"][:56], np.where(x < landed, x, np.nan)[:56])
    ptx = compile_source(render(async_copies(1)).text, "sm_80").ptx
    found = re.findall(r"cp\.async\.(\w+).*?(\d*);", ptx)
    assert [entry for entry in found if entry[0] != "commit_group"] == [
        ("cg", "16"),
        ("ca", "8"),
        ("ca", "4"),
        ("wait_group", "1"),
    ]


def test_the_harness_stops_what_a_gpu_might_let_pass():
    t, held, tile = thread(64), local("held", FLOAT32, 6), shared("tile", FLOAT32, 63)
    faults = {
        "heap-buffer-overflow": [Store(Y[t], X[t + 1])],
        "stack-buffer-overflow": [Allocate(held), Barrier(), Copy(held[4], X[0], 4)],
        "out of bounds": [Allocate(tile), Store(tile[t], X[t])],
        "misaligned": [Copy(Y[0], X[1], 4)],
        "part of the block": [ir.If(t < 32, (Barrier(),), (Barrier(),))],
        "mask is not the lanes that came": [ir.If(t < 7, (Store(Y[t], ir.Shuffle(X[t], ir.ONE)),))],
    }
    with HostBuild([kernel([X, Y], *body, threads=64) for body in faults.values()]) as build:
        for number, message in enumerate(faults):
            with pytest.raises(HostFailure, match=message):
                build.run(number, {"X": x})


def test_a_choice_within_a_choice_has_a_variable_of_its_own():
    t = thread(64)
    long = sum((X[(t + n) % 64] for n in range(1, 24)), X[t])
    inner = ir.Select(t % 3 < 1, long, X[0])
    function = kernel([X, Y], Store(Y[t], ir.Select(t % 2 < 1, X[1], inner)), threads=64)
    assert "float chosen_2;" in render([function]).text
    sums = sum(np.roll(x, -n) for n in range(24))
    expected = np.where(x % 2 == 0, x[1], np.where(x % 3 == 0, sums, x[0]))
    np.testing.assert_array_equal(run_functions(function, X=x)["Y"], expected)
