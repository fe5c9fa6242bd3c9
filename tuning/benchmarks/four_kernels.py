"""Four programs with hand-written schedules, which between them use every pass."""

import workbench as wb


@wb.program
def saxpy(a, X, Y):
    return wb.compute(X.shape, lambda i: a * X[i] + Y[i], name="Z")


def wide_threads(s):
    s = s.split("i", 4, into=("i", "lane")).split("i", 256, into=("block", "thread"))
    return s.bind("block", "blockIdx.x").bind("thread", "threadIdx.x").vectorize("lane")


@wb.program
def transpose(A):
    return wb.compute(A.shape[::-1], lambda i, j: A[j, i], name="T")


def shared_tile(s):
    s = s.split("i", 32, into=("bi", "i")).split("i", 8, into=("i", "ti")).split("j", 32, into=("bj", "tj"))
    s = s.reorder("bi", "bj", "i", "ti", "tj")
    return _on_a_2d_grid(s).stage("A", "shared", at="bj", pad=1)


@wb.program
def softmax(X):
    rows, cols = X.shape
    k, r = wb.axis(cols, "k"), wb.axis(cols, "r")
    M = wb.compute((rows,), lambda i: wb.max(X[i, k], k), name="M")
    S = wb.compute((rows,), lambda i: wb.sum(wb.exp(X[i, r] - M[i]), r), name="S")
    return wb.compute((rows, cols), lambda i, j: wb.exp(X[i, j] - M[i]) / S[i], name="Y")


def block_per_row(s, lanes=1):
    s = s.bind("i", "blockIdx.x").compute_at("S", "i").compute_at("M", "i")
    for loop in "krj":
        if lanes > 1:
            s = s.split(loop, lanes, into=(loop, f"{loop}_lane")).vectorize(f"{loop}_lane")
        s = s.split(loop, 256, into=(f"{loop}_step", f"{loop}_thread")).bind(f"{loop}_thread", "threadIdx.x")
    return s


@wb.program
def matmul(A, B):
    k = wb.axis(A.shape[1], "k")
    return wb.compute((A.shape[0], B.shape[1]), lambda i, j: wb.sum(A[i, k] * B[k, j], k), name="C")


def register_tile(s):
    s = s.split("i", 64, into=("bi", "i")).split("i", 4, into=("ti", "i"))
    s = s.split("j", 64, into=("bj", "j")).split("j", 4, into=("tj", "j")).split("k", 8, into=("step", "k"))
    s = _on_a_2d_grid(s.reorder("bi", "bj", "ti", "tj", "step", "k", "i", "j"))
    s = s.stage("C", "local", at="tj").stage("A", "shared", at="step").stage("B", "shared", at="step")
    return s.unroll("i").unroll("j")


def _on_a_2d_grid(s):
    s = s.bind("bi", "blockIdx.y").bind("bj", "blockIdx.x")
    return s.bind("ti", "threadIdx.y").bind("tj", "threadIdx.x")
