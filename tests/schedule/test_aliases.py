import numpy as np
import pytest

import workbench as wb

A = np.arange(37 * 21, dtype=np.float32).reshape(37, 21) % 7


@wb.program
def gram(A):
    k = wb.axis(A.shape[1], "k")
    D = wb.compute(A.shape, lambda y, x: 2 * A[y, x], name="D")
    return wb.compute((len(A), len(A)), lambda i, j: wb.sum(D[i, k] * D[j, k], k), name="G")


def tiled(s, *tensors):
    s = s.split("i", 16, into=("bi", "ti")).split("j", 16, into=("bj", "tj"))
    s = s.split("k", 8, into=("step", "k")).reorder("bi", "bj", "ti", "tj", "step", "k")
    s = (
        s.bind("bi", "blockIdx.y")
        .bind("bj", "blockIdx.x")
        .bind("ti", "threadIdx.y")
        .bind("tj", "threadIdx.x")
    )
    for tensor in tensors:
        s = s.stage(tensor, "shared", at="step")
    return s


@pytest.mark.parametrize("staged", [(), ("Right",), ("D", "Right")])
def test_each_read_of_a_computed_tensor_gets_its_own_tile(staged):
    schedule = tiled(gram.schedule(A).alias("D", "Right"), *staged)
    kernel = gram.schedule(A).apply(schedule.to_json()).build("sim")
    np.testing.assert_array_equal(kernel.simulate(A), 4 * A @ A.T)
    assert kernel.source.count("_shared[128]") == len(staged)


def test_an_alias_reaches_reads_inside_inlined_tensors():
    kernel = tiled(gram.schedule(A).inline("D").alias("A", "Right"), "A", "Right").build("sim")
    np.testing.assert_array_equal(kernel.simulate(A), 4 * A @ A.T)
    assert [param.name for param in kernel.functions[0].params] == ["A", "G"]


@pytest.mark.parametrize(
    ("steps", "words"),
    [
        (lambda s: s.alias("D", "Right", 2), "counting from 0"),
        (lambda s: s.alias("A", "Right", 0, "D"), "a lone read"),
        (lambda s: s.alias("D", "A"), "a new name"),
        (lambda s: s.alias("D", "Right").inline("D"), "global memory"),
        (lambda s: s.alias("D", "Right").compute_at("D", "i"), "global memory"),
        (lambda s: s.compute_at("D", "i").alias("D", "Right"), "global memory"),
    ],
)
def test_refusals(steps, words):
    with pytest.raises(wb.Error, match=words):
        steps(gram.schedule(A))
