"""Whatever users call things, the CUDA compiles and means the same."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.host import run_functions
from tests.support.host_kernels import body_of, kernel, local, thread
from workbench import ir
from workbench.cuda import compile_source, render
from workbench.cuda.helpers import HELPERS
from workbench.cuda.names import Identifiers
from workbench.ir import FLOAT32, INT32, Store, buffer

AWKWARD = [
    *["int", "int_", "threadIdx", "blockDim", "register", "min", "expf", "float4", "tx", "fault", "part"],
    *["NULL", "CUDART_VERSION", "cudaStreamDefault", "__CUDACC__", "__syncthreads", "_A", "A", "a__b", "a_b"],
    *[
        "größe",
        "α",
        "长度",
        "宽度",
        "",
        " ",
        "2x",
        "a.b",
        'say "hi"',
        "*/ x /*",
        "two\nlines",
        "back\\",
        "#if 0",
    ],
    *["\0", "\ud800", "n" * 5000, "n" * 5001, "unroll", "test_kernel", *HELPERS],
]


@pytest.mark.parametrize(
    ("name", "spelt"),
    [
        ("A_shared", "A_shared"),
        ("row_max", "row_max"),
        ("QK", "QK"),
        ("double", "double_"),
        ("INT_MAX", "INT_MAX_"),
        ("größe", "gro_e"),
        ("α", "alpha"),
        ("M.i", "M_i"),
        ("2x", "v2x"),
    ],
)
def test_a_name_changes_only_as_far_as_it_must(name, spelt):
    assert Identifiers().declare(name) == spelt


def test_awkward_names_compile_and_stay_apart():
    t, inputs = thread(4), [buffer(name, FLOAT32, [4]) for name in AWKWARD]
    Out, held, k = buffer("Out", FLOAT32, [len(inputs), 4]), local("held", FLOAT32, 4), ir.variable("k", 0, 1)
    body = [
        Store(Out[n, t], array[ir.Checked(t, array.shape[0], array.name)]) for n, array in enumerate(inputs)
    ]
    uses_built_ins = ir.apply("max", ir.apply("exp", held[ir.apply("min", t, 2)] * 0), 0.5) // 1
    body += [ir.Allocate(held), ir.Copy(held[0], inputs[0][0], 4), ir.Barrier()]
    body.append(ir.loop(k, Store(Out[0, t], Out[0, t] * uses_built_ins), kind="unrolled"))
    function = kernel([*inputs, Out], *body, threads=4)

    text = render(function).text
    assert text.isascii() and compile_source(text, "sm_75").cubin
    result = run_functions(function, **{name: np.full(4, n) for n, name in enumerate(AWKWARD)})
    assert result["Out"].T.tolist() == [list(range(len(AWKWARD)))] * 4


def test_a_kernel_may_have_the_name_of_anything_in_c():
    A, B, C = (buffer(name, INT32, [2]) for name in ("int", "threadIdx", "min"))
    i = ir.variable("register", 0, 2)
    function = kernel([A, B, C], ir.loop(i, Store(C[i], A[i] + B[i])))
    functions = [
        replace(function, name=name) for name in ("double", "main", "norm", "<lambda>", "", "double")
    ]
    source = render(functions)
    assert all(f".entry {entry}(" in compile_source(source.text, "sm_90").ptx for entry in source.entries)
    assert run_functions(functions, int=[1, 2], threadIdx=[10, 20])["min"].tolist() == [11, 22]


def test_a_name_is_used_again_only_where_it_hides_nothing():
    A = buffer("A", ir.INT64, [3, 2])
    outer, inner, later = (
        ir.variable("i", 0, 3, "A"),
        ir.variable("i", 0, 2, "B"),
        ir.variable("i", 0, 1, "C"),
    )
    again = ir.variable("A", 0, 99)
    store = Store(A[outer, inner], again.astype(ir.INT64))
    nest = ir.loop(outer, ir.loop(inner, ir.Let(again, outer), ir.Let(again, again * 10 + inner), store))
    function = kernel([A], nest, ir.loop(later, Store(A[later, 0], ir.const(-1, ir.INT64))))
    assert [line.split()[2] for line in body_of(function) if line.startswith("for")] == ["i", "i_2", "i"]
    assert run_functions(function)["A"].tolist() == [[-1, 1], [10, 11], [20, 21]]
