from collections import Counter

import numpy as np
import pytest

from tests.support.ptx_runs import fault_of, launch
from workbench.cuda.handwritten import compile_kernel, read_source
from workbench.cuda.handwritten.tokens import tokenize
from workbench.cuda.handwritten.unset_variables import OTHER_STATEMENTS, declared_unset
from workbench.ptx import parse


@pytest.mark.parametrize(
    ("body", "names"),
    [
        ("float a, b = f(1, c), d[4][N], e(1), g{2}, *p;", ["a", "d"]),
        ("float a[2] = {1, 2}, b; if (a[0]) { unsigned long c; } else { T d; }", ["b", "c", "d"]),
        ("for (int i; i < 4; ++i) { int a; } switch (b) { case 1: { int c; } }", ["a", "c"]),
        ("int a = f<1, b, 2>(); return c; goto d; if (e) f; else g;", []),
        ("__shared__ float a[4]; static int b; extern float c[]; typedef int d;", []),
        ("union { float f; int i; } u; struct __align__(8) S { int a; }; int b;", ["b"]),
    ],
)
def test_declarations_with_no_value(body, names):
    tokens = tokenize(f"template <class T> __global__ void kernel(T x, int n) {{ {body} }}")[0]
    assert [name for _, found in declared_unset(tokens, OTHER_STATEMENTS) for name in found] == names


def test_the_fault_names_the_variable():
    source = """__global__ void kernel(float* y) {
        float4 first = {}, total;
        total.x += y[0] + first.x;  // here
        y[0] = total.x;
    }"""
    assert "`total` is read before it is given a value" in str(fault_of(source, 1, 1, np.ones(1, np.float32)))


def test_shared_memory_behind_a_macro_is_not_marked():
    source = """#define LOCAL __shared__
    __global__ void kernel(int* y) {
        LOCAL int tile[32];
        tile[threadIdx.x] = threadIdx.x;
        __syncthreads();
        y[threadIdx.x] = tile[31 - threadIdx.x];
    }"""
    launch(source, 1, 32, y := np.zeros(32, np.int32))
    assert y.tolist() == list(range(31, -1, -1))


def test_marks_add_no_work():
    pytest.importorskip("cuda.bindings.nvrtc")
    source = """__global__ void kernel(float* y, int n) {
        float in_memory[16], in_registers[2];
        for (int k = 0; k < n; ++k) in_memory[k % 16] = y[k];
        for (int k = 0; k < 2; ++k) in_registers[k] = in_memory[n % 16 / (k + 1)];
        y[0] = in_registers[0] * in_registers[1];
    }"""
    cuda = compile_kernel(read_source(source), "sm_80")
    marked, plain = (
        Counter(one.opcode for one in module.functions[cuda.entry].instructions if one.name != "mov")
        for module in (cuda.module, parse(cuda.machine_code().ptx))
    )
    assert cuda.unset and marked == plain


def test_a_variable_that_gets_its_value_in_a_branch_reaches_a_local_array():
    source = """__global__ void kernel(int* x, int n) {
        int last, seen[8];
        for (int i = 0; i < n; ++i) {
            if (x[i]) { last = x[i]; atomicAdd(x + 7, 1); }
            seen[i] = last;
        }
        x[6] = seen[x[5]];
    }"""
    launch(source, 1, 1, x := np.int32([1, 7, 9, 0, 2, 3, 0, 0]), 5)
    assert x[6] == 9
