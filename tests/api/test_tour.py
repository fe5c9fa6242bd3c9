"""A first tour of the interface, on the default target: the GPU where there is one."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import workbench as wb


@wb.program
def saxpy(a, X, Y):  # traced once per signature; `a` is a run-time scalar
    return wb.compute(X.shape, lambda i: a * X[i] + Y[i], name="Z")


def tiled(s, knob):  # one function drives the widgets, the tuner and a plain build
    lanes = knob("lanes", [1, 2, 4])
    threads = knob("threads", [64, 128, 256, 512])
    return (
        s.split("i", lanes, into=("i", "lane"))
        .split("i", threads, into=("block", "thread"))
        .bind("block", "blockIdx.x")
        .bind("thread", "threadIdx.x")
        .vectorize("lane")
    )


@wb.program
def softmax(X):
    rows, cols = X.shape
    k, r = wb.axis(cols, "k"), wb.axis(cols, "r")
    M = wb.compute((rows,), lambda i: wb.max(X[i, k], k), name="M")
    S = wb.compute((rows,), lambda i: wb.sum(wb.exp(X[i, r] - M[i]), r), name="S")
    return wb.compute((rows, cols), lambda i, j: wb.exp(X[i, j] - M[i]) / S[i], name="Y")


def block_per_row(s):
    s = s.bind("i", "blockIdx.x").compute_at("S", "i").compute_at("M", "i")
    for loop in "krj":
        s = s.split(loop, 256, into=(f"{loop}_step", f"{loop}_thread")).bind(f"{loop}_thread", "threadIdx.x")
    return s


@wb.program
def transpose(A):
    return wb.compute(A.shape[::-1], lambda i, j: A[j, i], name="T")


def shared_tile(s, pad=1):
    return (
        s.split("i", 32, into=("bi", "i"))
        .split("i", 8, into=("i", "ti"))
        .split("j", 32, into=("bj", "tj"))
        .reorder("bi", "bj", "i", "ti", "tj")
        .bind("bi", "blockIdx.y")
        .bind("bj", "blockIdx.x")
        .bind("ti", "threadIdx.y")
        .bind("tj", "threadIdx.x")
        .stage("A", "shared", at="bj", pad=pad)
    )


@wb.program
def matmul(A, B):
    k = wb.axis(A.shape[1], "k")
    return wb.compute((A.shape[0], B.shape[1]), lambda i, j: wb.sum(A[i, k] * B[k, j], k), name="C")


def register_tile(s):
    return (
        s.split("i", 64, into=("bi", "i"))
        .split("i", 4, into=("ti", "i"))
        .split("j", 64, into=("bj", "j"))
        .split("j", 4, into=("tj", "j"))
        .split("k", 8, into=("step", "k"))
        .reorder("bi", "bj", "ti", "tj", "step", "k", "i", "j")
        .bind("bi", "blockIdx.y")
        .bind("bj", "blockIdx.x")
        .bind("ti", "threadIdx.y")
        .bind("tj", "threadIdx.x")
        .stage("C", "local", at="tj")
        .stage("A", "shared", at="step")
        .stage("B", "shared", at="step")
        .unroll("i")
        .unroll("j")
    )


@pytest.fixture(scope="module")
def vectors():
    return tuple(np.random.default_rng(seed).random(1_000_003).astype(np.float32) for seed in range(2))


def test_a_call_needs_no_schedule(vectors):
    x, y = vectors
    assert_allclose(saxpy(2.0, x, y), 2 * x + y)


def test_one_space_drives_the_widgets_and_the_tuner(vectors):
    x, y = vectors
    assert set(wb.explore(saxpy, 2.0, x, y, space=tiled).controls) == {"lanes", "threads"}
    result = wb.tune(saxpy, 2.0, x, y, space=tiled, trials=12)
    assert_allclose(result.best(2.0, x, y), 2 * x + y)
    assert list(result.frame.status) == ["ok"] * 12
    assert result.plot().axes
    assert "__global__" in result.best.source


def test_hand_written_schedules_check_profile_and_run():
    a = np.random.default_rng(0).random((300, 300)).astype(np.float32)
    assert "matches the reference" in str(block_per_row(softmax.schedule(a)).build().check(a))
    assert shared_tile(transpose.schedule(a)).build().profile(a).bank_conflicts == 0
    assert_allclose(register_tile(matmul.schedule(a, a)).build()(a, a), a @ a, rtol=1e-5)
