"""The reference cuts a program with large inner tensors into slabs of rows, and gets the same results."""

import numpy as np
import pytest

import workbench as wb
from workbench.runtime.verify.comparison import expect
from workbench.runtime.verify.reference import ReferenceRun, slabs

Q, K = np.random.default_rng(0).standard_normal((2, 3, 50, 4), np.float32)


def attention(Q, K):
    E = np.exp(Q @ K.mT)
    return (E / E.sum(axis=-1, keepdims=True)) @ K


def one_dimensional(Q, K):
    S = Q[0] @ K[0].T
    return (S - S.max(axis=1, keepdims=True)).sum(axis=1)


def needs_all_rows(Q, K):
    S = Q[0] @ K[0].T
    return (S - S.max(axis=0)) @ K[0]


def scans_down_the_rows(Q, K):
    return np.cumsum(Q[0, :, :1] * K[0, :, 0], axis=0) @ K[0]


@pytest.mark.parametrize("sample", [None, 60])
@pytest.mark.parametrize(
    ("function", "is_cut"),
    [(attention, True), (one_dimensional, True), (needs_all_rows, False), (scans_down_the_rows, False)],
)
def test_slabs_give_the_same_values_and_bounds(monkeypatch, function, is_cut, sample):
    graph = wb.program(function).graph(Q, K)
    [whole] = expect(graph, [Q, K], sample).outputs
    monkeypatch.setattr(slabs, "SLAB", 200)
    run = ReferenceRun(graph, [Q, K])
    assert (len(list(slabs.slabs(graph, run.needed, run.interpreter))) > 1) == is_cut
    [cut] = expect(graph, [Q, K], sample).outputs
    np.testing.assert_allclose(cut.tensor.values, whole.tensor.values, rtol=1e-9, atol=1e-12)
    np.testing.assert_allclose(cut.tensor.errors, whole.tensor.errors, rtol=1e-6)


def test_a_check_in_slabs_finds_a_wrong_element(monkeypatch):
    monkeypatch.setattr(slabs, "SLAB", 200)
    kernel = wb.program(attention).kernel(Q, K, target="sim")
    kernel.check(Q, K, against=attention)

    def spoilt(Q, K):
        return attention(Q, K) + (np.arange(50) == 37)[:, None]

    with pytest.raises(wb.KernelError, match=r"\[0, 37, 0\]"):
        kernel.check(Q, K, against=spoilt)
